"""A reduction over windows, and its gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from . import dtypes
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

    @property
    def squares_leave_range(self) -> bool:
        """Whether it is an l2 whose squares could overflow or underflow in the accumulator, though its result fits."""
        if self.op != "l2" or dtypes.kind(self.x.dtype) < dtypes.REAL:
            return False
        return bool(2 * dtypes.limits(self.x.dtype).maxexp > dtypes.limits(self.accumulator).maxexp)


@dataclass(frozen=True, kw_only=True)
class Unpooling(Problem):
    """The gradient of a `Pooling` under max, min, sum or mean. x is dy, and out is dx."""

    indices: View | None  # an input, as the pooling gave it
    index_strides: Shape
    op: str
    count_include_pad: bool = False

    def with_inputs(self, change: Callable[[View], View]) -> Self:
        return replace(self, x=change(self.x), indices=self.indices and change(self.indices))

    @property
    def forward(self) -> Pooling:
        """The pooling, over arrays of the same layouts."""
        fields: dict[str, Any] = vars(self) | {"x": self.out, "out": self.x}
        return Pooling(**fields)
