"""How each dtype runs on Hopper's tensor cores."""

from typing import NamedTuple

import numpy as np

from .._problem import dtypes
from .._problem.adjoint import Adjoint
from .._problem.problems import Product

_NAMES = {
    dtypes.FLOAT16: "f16",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT32: "tf32",
    dtypes.E4M3: "e4m3",
    dtypes.E5M2: "e5m2",
    dtypes.INT8: "s8",
    dtypes.UINT8: "u8",
    dtypes.BOOL: "u8",
}
STEP_BYTES = 32  # of the sum, in one wgmma
# Three TF32 products err by a fixed amount for each term, and a chain of multiply-adds by more the longer it is.
# From this many real terms on, the first is within twice the second.
_SHORTEST_SPLIT_SUM = 64


class Arithmetic(NamedTuple):
    x: np.dtype  # as the tensor cores take it
    w: np.dtype
    planes: int = 0  # of w in TF32: 2 for three products, 1 for one
    reals: int = 1  # in an element

    @property
    def itemsize(self) -> int:
        return self.x.itemsize

    @property
    def promotes(self) -> bool:
        """Whether each round is added on the ordinary cores, which takes a second set of registers."""
        return bool(self.planes) or self.x in dtypes.FLOAT8S

    @property
    def products(self) -> int:
        return 3 if self.planes == 2 else 1

    def macros(self, columns: int, x_transposed: bool, w_transposed: bool) -> str:
        """The instruction for cuda_src/arch/hopper.cuh, whose inputs are `accumulate`, w and x."""
        count, integer = columns // 2, dtypes.kind(self.x) <= dtypes.INTEGER

        def registers(first: int, length: int) -> str:
            return "{" + ", ".join(f"%{first + place}" for place in range(length)) + "}"

        shape = f"m64n{columns}k{STEP_BYTES // self.itemsize}.{'s32' if integer else 'f32'}"
        operands = [
            registers(0, count),
            registers(count + 2, 4) if self.planes else f"%{count + 2}",
            f"%{count + 1}",
            "p",
        ]
        operands += ["1", "1"] * (not integer) + [f"{x_transposed:d}", f"{w_transposed:d}"] * (self.itemsize == 2)
        product = f"wgmma.mma_async.sync.aligned.{shape}.{_NAMES[self.x]}.{_NAMES[self.w]} {', '.join(operands)};"
        sums = ", ".join(f'"+{"r" if integer else "f"}"(d[{place}])' for place in range(count))
        text = f"{{ .reg .pred p; setp.ne.b32 p, %{count}, 0; {product} }}"
        return f'#define CK_WGMMA "{text}"\n#define CK_WGMMA_SUMS(d) {sums}\n'


def arithmetic(problem: Product | Adjoint, depth: float) -> Arithmetic | None:
    """`depth` is the mean length of a sum."""
    x, w, accumulator = problem.x.dtype, problem.w.dtype, problem.accumulator
    if accumulator == dtypes.INT32:
        return Arithmetic(x, w) if x.itemsize == w.itemsize == 1 else None
    if accumulator == dtypes.FLOAT32 and x == w in (dtypes.FLOAT16, dtypes.BFLOAT16):
        return Arithmetic(x, w)
    if accumulator == dtypes.FLOAT32 and {x, w} <= {*dtypes.FLOAT8S} and problem.precision != "ieee":
        return Arithmetic(x, w)
    if x == w == accumulator and x in (dtypes.FLOAT32, dtypes.COMPLEX64):
        reals = x.itemsize // dtypes.FLOAT32.itemsize
        if problem.precision == "tf32":
            return Arithmetic(dtypes.FLOAT32, dtypes.FLOAT32, 1, reals)
        if problem.precision == "auto" and reals * depth >= _SHORTEST_SPLIT_SUM:
            return Arithmetic(dtypes.FLOAT32, dtypes.FLOAT32, 2, reals)
    return None
