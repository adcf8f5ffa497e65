"""A reduction over windows, and its gradient."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from . import dtypes
from .problems import Allocate, Compound, Problem
from .program import Program
from .views import Shape, View

INTERPOLATIONS = ("linear", "lower", "higher")
MAX_FOOTPRINT_SIZE = 1 << 20  # of its box: a disk 1023 across, or a ball 101 across


@dataclass(frozen=True)
class Footprint:
    """Which taps of a box belong to the window. It is equal to, and hashes as, any other of the same contents."""

    shape: Shape
    flags: bytes  # 0 or 1 for each tap, in C order

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls(array.shape, array.astype(bool).tobytes())

    @property
    def mask(self) -> np.ndarray:
        """Read-only bools."""
        return np.frombuffer(self.flags, bool).reshape(self.shape)

    @cached_property
    def count(self) -> int:
        return len(self.flags) - self.flags.count(0)

    @cached_property
    def chords(self) -> np.ndarray:
        """The runs of taps along the last axis, in C order. Each row has the first tap's position, then the length."""
        edges = np.argwhere(np.diff(self.mask, prepend=False, append=False))
        return np.column_stack([edges[::2], edges[1::2, -1] - edges[::2, -1]])


@dataclass(frozen=True)
class Element:
    """A number by its bits, so that a NaN is equal to itself and the two zeros differ."""

    dtype: np.dtype
    bits: bytes

    @classmethod
    def of(cls, number: complex, dtype: np.dtype) -> Self:
        return cls(dtype, np.array(number, dtype).tobytes())

    @property
    def value(self) -> Any:
        """A NumPy scalar."""
        return np.frombuffer(self.bits, self.dtype)[0]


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
        """Of the window's box, a footprint's holes included."""
        return math.prod(window.taps for window in self.windows)


@dataclass(frozen=True, kw_only=True)
class Pooling(_OverWindows):
    """out[b, o] = epilogue(op over t of x[b, position(o, t)], ds[b, o]), where b stands for the unpooled axes.

    The accumulator is what is summed or compared, and what the epilogue is given. A median is stated as a quantile.
    """

    skip_nan: bool = False  # set only where x's dtype has NaNs
    footprint: Footprint | None = None  # with an axis for each window, and a hole
    # What constant padding holds, if some is read. It then counts in a mean. ceil_mode's overhang still holds nothing.
    cval: Element | None = None
    q: float = 0.5  # a quantile reads the n sorted elements at q * (n - 1), a product in double precision
    interpolation: str = "linear"
    ddof: int = 0

    @property
    def count(self) -> int:
        """The elements of a window that lies within x."""
        return self.footprint.count if self.footprint else self.taps

    @property
    def squares_leave_range(self) -> bool:
        """Whether it is an l2 whose squares could overflow or underflow in the accumulator, though its result fits."""
        if self.op != "l2" or dtypes.kind(self.x.dtype) < dtypes.REAL:
            return False
        return bool(2 * dtypes.limits(self.x.dtype).maxexp > dtypes.limits(self.accumulator).maxexp)


@dataclass(frozen=True, kw_only=True)
class BinaryChain(Problem, Compound):
    """Maxima and minima of bools, each of the one before, as in an iterated erosion or an opening.

    All keep x's shape, pool the same axes with constant padding, and have no epilogue. Their own arrays do not count.
    """

    poolings: tuple[Pooling, ...]

    def passes(self, allocate: Allocate) -> list[Problem]:
        spares = itertools.cycle([allocate(dtypes.BOOL, self.x.shape) for _ in self.poolings[1:3]])
        arrays = itertools.pairwise([self.x, *itertools.islice(spares, len(self.poolings) - 1), self.out])
        return [replace(each, x=x, out=out) for each, (x, out) in zip(self.poolings, arrays, strict=True)]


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
