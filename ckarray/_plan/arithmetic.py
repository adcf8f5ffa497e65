"""How tensor cores would take a product's dtypes, as far as its `precision` lets them."""

from typing import NamedTuple

import numpy as np

from .._problem import dtypes
from .._problem.adjoint import Adjoint
from .._problem.problems import Product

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


def arithmetic_of(problem: Product | Adjoint, depth: float) -> Arithmetic | None:
    """`depth` is the mean length of a sum."""
    x, w, accumulator = problem.x.dtype, problem.w.dtype, problem.accumulator
    if accumulator == dtypes.INT32:
        x, w = (dtypes.UINT8 if dtype == dtypes.BOOL else dtype for dtype in (x, w))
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
