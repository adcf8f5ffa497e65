"""The text of a wgmma, whose list of registers C++ cannot generate."""

from ..._problem import dtypes
from ..arithmetic import Arithmetic

_NAMES = {
    dtypes.FLOAT16: "f16",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT32: "tf32",
    dtypes.E4M3: "e4m3",
    dtypes.E5M2: "e5m2",
    dtypes.INT8: "s8",
    dtypes.UINT8: "u8",
}
STEP_BYTES = 32  # of the sum, in one wgmma


def macros(arithmetic: Arithmetic, columns: int, x_transposed: bool, w_transposed: bool) -> str:
    """The instruction for cuda_src/arch/hopper.cuh, whose inputs are `accumulate`, w and x."""
    count, integer = columns // 2, dtypes.kind(arithmetic.x) <= dtypes.INTEGER

    def registers(first: int, length: int) -> str:
        return "{" + ", ".join(f"%{first + place}" for place in range(length)) + "}"

    shape = f"m64n{columns}k{STEP_BYTES // arithmetic.itemsize}.{'s32' if integer else 'f32'}"
    operands = [
        registers(0, count),
        registers(count + 2, 4) if arithmetic.planes else f"%{count + 2}",
        f"%{count + 1}",
        "p",
    ]
    operands += ["1", "1"] * (not integer) + [f"{x_transposed:d}", f"{w_transposed:d}"] * (arithmetic.itemsize == 2)
    product = (
        f"wgmma.mma_async.sync.aligned.{shape}.{_NAMES[arithmetic.x]}.{_NAMES[arithmetic.w]} {', '.join(operands)};"
    )
    sums = ", ".join(f'"+{"r" if integer else "f"}"(d[{place}])' for place in range(count))
    text = f"{{ .reg .pred p; setp.ne.b32 p, %{count}, 0; {product} }}"
    return f'#define CK_WGMMA "{text}"\n#define CK_WGMMA_SUMS(d) {sums}\n'
