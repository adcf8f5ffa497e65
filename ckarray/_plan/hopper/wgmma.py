"""The text of a wgmma, whose list of registers C++ cannot generate."""

import numpy as np

from ..._problem import dtypes

_NAMES = {
    dtypes.FLOAT16: "f16",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT32: "tf32",
    dtypes.E4M3: "e4m3",
    dtypes.E5M2: "e5m2",
    dtypes.INT8: "s8",
    dtypes.UINT8: "u8",
}
STEP_BYTES = 32  # along K, in one wgmma
MOST_COLUMNS = 256
_OPERANDS = [f"%{index}" for index in range(MOST_COLUMNS // 2 + 6)]
_ACCUMULATORS = {kind: [f'"+{kind}"(d[{index}])' for index in range(MOST_COLUMNS // 2)] for kind in "fr"}


def macros(x: np.dtype, w: np.dtype, columns: int, x_in_registers: bool, transposed: tuple[bool, bool]) -> str:
    """The instruction for cuda_src/arch/hopper.cuh, whose inputs are `accumulate`, w and x."""
    count, integer = columns // 2, x.kind in "iu"
    accumulate, w_descriptor, *x_words = _OPERANDS[count : count + 6]
    x_operand = "{" + ", ".join(x_words) + "}" if x_in_registers else x_words[0]
    operands = ["{" + ", ".join(_OPERANDS[:count]) + "}", x_operand, w_descriptor, "p"]
    operands += [] if integer else ["1", "1"]  # the factors' signs
    operands += [f"{each:d}" for each in transposed[x_in_registers:]] if x.itemsize == 2 else []
    shape = f"m64n{columns}k{STEP_BYTES // x.itemsize}.{'s32' if integer else 'f32'}"
    product = f"wgmma.mma_async.sync.aligned.{shape}.{_NAMES[x]}.{_NAMES[w]} {', '.join(operands)};"
    text = f"{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; {product} }}"
    accumulators = ", ".join(_ACCUMULATORS["r" if integer else "f"][:count])
    return f'#define CK_WGMMA "{text}"\n#define CK_WGMMA_ACCUMULATORS(d) {accumulators}\n'
