"""A reduction over windows."""

import math
from dataclasses import dataclass

from .problems import Problem
from .views import Shape, View

EXTREMES = ("max", "min", "absmax")
POOL_OPS = (*EXTREMES, "sum", "mean", "sumsq", "l2")


@dataclass(frozen=True, kw_only=True)
class Pooling(Problem):
    """out[b, o] = op over t of x[b, position(o, t)], where b stands for the axes that are not pooled.

    There are one to three windows. The accumulator is what is summed, or what is compared.
    """

    indices: View | None
    index_strides: Shape  # what a step along each axis of x adds to a reported index
    op: str
    count_include_pad: bool = False
    skip_nan: bool = False  # set only where x's dtype has NaNs

    @property
    def batch_rank(self) -> int:
        return self.out.ndim - len(self.windows)

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)
