"""A reduction over windows, and its gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from . import dtypes
from .problems import Problem
from .program import Program
from .views import Shape, View

EXTREMES = ("max", "min", "absmax")
POOL_OPS = (*EXTREMES, "sum", "mean", "sumsq", "l2")


@dataclass(frozen=True, kw_only=True)
class _OverWindows(Problem):
    """There are one to three windows, over the last axes. `ds` have out's shape."""

    indices: View | None
    index_strides: Shape  # what a step along each axis of the pooling's input adds to an index
    op: str
    count_include_pad: bool = False
    ds: tuple[View, ...] = ()
    epilogue: Program | None = None

    def with_inputs(self, change: Callable[[View], View]) -> Self:
        return replace(self, x=change(self.x), ds=tuple(map(change, self.ds)))

    @property
    def batch_rank(self) -> int:
        return self.out.ndim - len(self.windows)

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)


@dataclass(frozen=True, kw_only=True)
class Pooling(_OverWindows):
    """out[b, o] = epilogue(op over t of x[b, position(o, t)], ds[b, o]), where b stands for the unpooled axes.

    The accumulator is what is summed, or what is compared.
    """

    skip_nan: bool = False  # set only where x's dtype has NaNs

    @property
    def squares_leave_range(self) -> bool:
        """Whether it is an l2 whose squares could overflow or underflow in the accumulator, though its result fits."""
        if self.op != "l2" or dtypes.kind(self.x.dtype) < dtypes.REAL:
            return False
        return bool(2 * dtypes.limits(self.x.dtype).maxexp > dtypes.limits(self.accumulator).maxexp)


@dataclass(frozen=True, kw_only=True)
class Unpooling(_OverWindows):
    """The gradient of a `Pooling` under max, min, sum or mean. x is dy, out is dx, and the indices are an input."""

    def with_inputs(self, change: Callable[[View], View]) -> Self:
        return replace(super().with_inputs(change), indices=self.indices and change(self.indices))

    @property
    def forward(self) -> Pooling:
        """The pooling, over arrays of the same layouts. It carries the gradient's `ds` and epilogue."""
        fields: dict[str, Any] = vars(self) | {"x": self.out, "out": self.x}
        return Pooling(**fields)
