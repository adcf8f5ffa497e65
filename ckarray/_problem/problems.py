"""The few problems that every call comes down to."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from .program import Node, Program
from .views import Shape, View, memory_order

BOUNDARIES = ("constant", "reflect", "mirror", "nearest", "wrap")
PRECISIONS = ("auto", "ieee", "fast", "tf32")

T = TypeVar("T")


class _Derived(Generic[T]):
    """As `functools.cached_property`, whose checks and lock take longer than these values do."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._function.__name__] = self._function(instance)
        return value


@dataclass(frozen=True)
class Window:
    """One filtered or pooled axis: tap t of output o reads position `o * stride - left + t * dilation`.

    Positions in the pads hold what `boundary` says. Those past the right pad, which only `ceil_mode` reaches, hold
    nothing. With `up`, element i lies at position `i * up`, in the pads too, and a tap between two is no term.
    """

    length: int
    taps: int
    outputs: int
    stride: int = 1
    dilation: int = 1
    left: int = 0
    right: int = 0
    boundary: str = "constant"
    up: int = 1

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def hop(self) -> int:
        """Taps so far apart reach the same residue of the stride. Windows that share taps start so many apart."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def reach(self) -> int:
        """One past the last position that is read."""
        return (self.outputs - 1) * self.stride - self.left + self.span

    @property
    def reads_padding(self) -> bool:
        return self.left >= self.up or self.reach > self.length * self.up

    def simplified(self) -> Self:
        """The same window without the settings that have no effect, so that they keep no fast kernel away."""
        return replace(
            self,
            dilation=self.dilation if self.taps > 1 else 1,
            boundary=self.boundary if self.left or self.right else "constant",
        )

    def exchanged(self) -> "Window":
        """The same reads with taps and outputs in each other's place, over an axis that may be cut short.

        What a stride left unread at the end would now hold further outputs, for a kernel that counts them from the
        pads as TMA does. So it goes, unless the left pad copies elements: no such kernel takes that boundary.
        """
        length, left, right = self.length, self.left, max(self.reach - self.length, 0)
        if self.boundary == "constant" or not left:
            length, left = min(length, max(self.reach, 0)), left + min(self.reach, 0)
        return Window(
            length, self.outputs, self.taps, self.dilation, self.stride, left, right, self.boundary
        ).simplified()


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What every problem has: an input, a result, and the windows that lead from one to the other."""

    x: View
    out: View
    windows: tuple[Window, ...]
    accumulator: np.dtype
    aliased: bool = False  # out overlaps an input, other than by being exactly one of ds
    constant_slot: int | None = None  # of a filter that never changes, whose spectra may be kept between calls

    def changed(self, **fields: Any) -> Self:
        """As `dataclasses.replace`, in a fraction of the time. With nothing new, it is the same problem."""
        own = self.__dict__
        for name, value in fields.items():
            if own[name] is not value:
                problem = object.__new__(type(self))
                problem.__dict__.update({name: own[name] for name in self.__dataclass_fields__}, **fields)
                return problem
        return self

    def with_inputs(self, change: Callable[[View], View]) -> Self:
        return self.changed(x=change(self.x))

    @property
    def upsamples(self) -> bool:
        return bool(self.windows) and any(window.up > 1 for window in self.windows)


@dataclass(frozen=True, kw_only=True)
class Fused(Problem):
    """Sums over windows of x that go through an epilogue. x's axes are (b, r, position, c), and out's (b, r, o, k).

    b stands for any number of batch axes (a convolution's groups), along which a stride of 0 broadcasts. r is a
    matrix's row or an image, and there is a position and an o for each window. `ds` have out's shape.
    """

    ds: tuple[View, ...] = ()
    epilogue: Program
    precision: str = "auto"
    fill: complex = 0  # what constant padding holds; it fits the accumulator
    conjugate_w: bool = False  # set only for complex filters

    def with_inputs(self, change: Callable[[View], View]) -> Self:
        return self.changed(x=change(self.x), ds=tuple(map(change, self.ds)))

    @_Derived
    def batch_rank(self) -> int:
        return len(self.out.shape) - len(self.windows) - 2

    @property
    def batch_shape(self) -> Shape:
        return self.out.shape[: self.batch_rank]

    @_Derived
    def batches(self) -> int:
        return math.prod(self.batch_shape)

    @_Derived
    def rows(self) -> int:
        """M of the equivalent GEMM."""
        return math.prod(self.out.shape[self.batch_rank : -1])

    @property
    def columns(self) -> int:
        """N of the equivalent GEMM."""
        return self.out.shape[-1]


@dataclass(frozen=True, kw_only=True)
class Product(Fused):
    """A GEMM or a convolution; a GEMM is the one with no windows.

    out[b, r, o, k] = epilogue(Σ over t and c of x[b, r, position(o, t), c] · w[b, k, t, c], ds[b, r, o, k])
    """

    w: View
    k_batch: int | None = None
    method: str | None = "direct"  # or "fft", "auto", or None: direct, with a warning if that is far slower
    # One of a stride's several. They share a kernel, which must do without what their lengths happen to allow.
    is_residue: bool = False
    # x's channels are its rows, the images its channels, and dy is w. Its windows are the layer's, `exchanged`.
    is_weight_gradient: bool = False

    def with_inputs(self, change: Callable[[View], View]) -> Self:
        return super().with_inputs(change).changed(w=change(self.w))

    @property
    def channels(self) -> int:
        return self.x.shape[-1]

    @_Derived
    def taps(self) -> int:
        return math.prod([window.taps for window in self.windows])

    @_Derived
    def pixels(self) -> int:
        """Of an image of the result."""
        return math.prod(window.outputs for window in self.windows)

    @_Derived
    def depth(self) -> int:
        """K of the equivalent GEMM: the length of each sum."""
        return self.taps * self.channels

    @property
    def has_gradient_shape(self) -> bool:
        """A weight gradient, or a correlation with more taps than outputs, for which the same kernels are fastest."""
        return self.is_weight_gradient or self.taps > self.pixels

    @_Derived
    def is_symmetric(self) -> bool:
        """A GEMM of a matrix with its transpose. Its sums must be symmetric bit for bit, or Hermitian."""
        return not self.windows and self.x == self.w

    def transposed(self) -> Self:
        """The same GEMM with the operands' roles exchanged."""
        order = (*range(self.batch_rank), -1, -2)
        ds = tuple(d.arranged(order) for d in self.ds)
        exchanged = self.changed(x=self.w, w=self.x, out=self.out.arranged(order), ds=ds, conjugate_w=False)
        return exchanged.conjugating(x=self.conjugate_w)

    def conjugating(self, x: bool = False, w: bool = False) -> Self:
        """With these operands conjugated. A kernel can do that only to w, but Σ conj(x)·w is conj(Σ x·conj(w))."""
        if not ((x or w) and self.depth):
            return self
        head = Node("acc", self.accumulator), Node("conj", self.accumulator, (0,))
        conjugate_w = (self.conjugate_w ^ x ^ w) and self.w.dtype.kind == "c"
        return replace(self, conjugate_w=conjugate_w, epilogue=self.epilogue.after(head) if x else self.epilogue)

    def simplified(self) -> Self:
        """Where strides allow: a pointwise convolution as a GEMM, and a batch that shares w as more rows."""
        first, product = self.batch_rank, self
        if (
            self.windows
            and not (self.conjugate_w or self.is_residue)
            and all(w.span == w.stride == 1 and w.outputs == w.length and not w.left for w in self.windows)
        ):
            product = self._merged_rows(first, self.out.ndim - 1, (*range(first + 1), -1)) or self
        while not product.windows and first and (product.w.shape[first - 1] == 1 or not product.w.strides[first - 1]):
            first -= 1
            if self.is_symmetric and product.w.shape[first] > 1:
                break
            if (merged := product._merged_rows(first, first + 2, (*range(first), -2, -1))) is None:
                break
            product = merged
        return product

    def _merged_rows(self, start: int, stop: int, w_axes: Shape) -> Self | None:
        views = [merged for view in (self.x, self.out, *self.ds) if (merged := view.merged(start, stop))]
        if len(views) < 2 + len(self.ds):
            return None
        return replace(self, x=views[0], w=self.w.arranged(w_axes), out=views[1], ds=tuple(views[2:]), windows=())


@dataclass(frozen=True, kw_only=True)
class Ragged(Product):
    """A GEMM whose one batch axis is the groups, and that computes each row for its own group alone.

    x and out are broadcast along the groups. Rows past the last end count as the last group's, with an empty sum.
    """

    ends: View
    first_row: int = 0  # of x and out, among the rows that `ends` counts
    k_batch: int | None = 1

    is_symmetric = False

    def with_inputs(self, change: Callable[[View], View]) -> Self:
        return super().with_inputs(change).changed(ends=change(self.ends))

    def of_group(self, group: int, rows: slice) -> Product:
        """The plain product of these rows. The group after the last stands for the empty sum."""
        own, depth = min(group, self.batches - 1), slice(0, self.depth * (group < self.batches))
        w, *others = (view.cut(0, slice(own, own + 1)) for view in (self.w, self.x, self.out, *self.ds))
        x, out, *ds = (view.cut(1, rows) for view in others)
        fields = {name: getattr(self, name) for name in Product.__dataclass_fields__}
        return replace(Product(**fields), x=x.cut(2, depth), w=w.cut(2, depth), out=out, ds=tuple(ds))


def is_symmetric(problem: Problem) -> bool:
    return isinstance(problem, Product) and problem.is_symmetric


Allocate = Callable[[np.dtype, Shape], View]  # gives a C-contiguous temporary


class Compound(ABC):
    """A problem that can be done as simpler ones, each right on every executor."""

    @abstractmethod
    def passes(self, allocate: Allocate) -> "list[Problem]":
        """They run in order. None is aliased or has an empty result."""


@dataclass(frozen=True, kw_only=True)
class Separable(Fused, Compound):
    """A convolution of one channel (c and k have length 1) with the outer product of a 1-D filter for each window."""

    factors: tuple[View, ...]
    # If given, the windows are filtered in this order, and each pads the sums before it with `fill` anew.
    order: Shape = ()
    repeats_epilogue: bool = False  # with an order and no ds: every axis's sums go through the epilogue

    def with_inputs(self, change: Callable[[View], View]) -> Self:
        return super().with_inputs(change).changed(factors=tuple(map(change, self.factors)))

    def passes(self, allocate: Allocate) -> "list[Problem]":
        """An axis at a time, in `order`, or else the one that shrinks most first. A volume's planes stay whole.

        Filtered padding is no longer `fill`. So with no `order`, an axis that is yet to come carries one element of
        its constant padding at each end through the earlier passes, and then repeats that element.
        """
        doublings = [round(math.log2(max(window.outputs, 1) / max(window.length, 1))) for window in self.windows]
        order = sorted(range(len(self.windows)), key=doublings.__getitem__)
        order, carries = [*self.order] or order, self.fill and not self.order
        between = self.epilogue if self.repeats_epilogue else Program.identity(self.accumulator)
        first, x = self.batch_rank + 1, self.x
        passes: list[Problem] = []
        waiting = list(self.windows)
        for axis in order:
            windows = [Window(length, 1, length) for length in x.shape[first:-1]]
            windows[axis] = waiting[axis]
            for other in order[1:] if axis == order[0] and carries else ():
                if waiting[other].boundary == "constant":
                    windows[other], waiting[other] = carrying_padding(waiting[other])
            taps = self.factors[axis].arranged((None, *(0 if a == axis else None for a in range(len(order))), None))
            product = Product(
                x=x,
                w=taps.broadcast_to((*self.batch_shape, *taps.shape)),
                out=self.out,
                ds=self.ds,
                windows=tuple(windows),
                accumulator=self.accumulator,
                epilogue=self.epilogue,
                precision=self.precision,
                fill=self.fill,
                conjugate_w=self.conjugate_w and taps.dtype.kind == "c",
            )
            if axis != order[-1]:
                # The sums lie in the result's order, so that a pixel's channels stay together.
                shape, nesting = (*x.shape[:first], *(window.outputs for window in windows), 1), memory_order(self.out)
                x = allocate(between.nodes[-1].dtype, tuple(shape[at] for at in nesting))
                x = x.arranged(map(nesting.index, range(x.ndim)))
                product = replace(product, out=x, ds=(), epilogue=between)
            passes.append(product)
            if order[0] == 0 and len(order) == 3:
                passes.append(self._in_planes(x, tuple(waiting[1:])))
                break
        return [each for each in passes if each.out.size]

    def _in_planes(self, x: View, windows: tuple[Window, ...]) -> Self:
        """What is left once the first of three axes has been filtered into `x`. That axis joins the batch."""
        first = self.batch_rank
        axes = *range(first), first + 1, first, *range(first + 2, x.ndim)
        x, out, *ds = (view.arranged(axes) for view in (x, self.out, *self.ds))
        order = tuple(axis - 1 for axis in self.order[1:])
        return replace(self, x=x, out=out, ds=tuple(ds), windows=windows, factors=self.factors[1:], order=order)


def carrying_padding(window: Window) -> tuple[Window, Window]:
    """A window that only pads by one element where `window` pads, and `window` as it then applies."""
    left, right = int(window.left >= window.up), int(window.reach > window.length * window.up)
    length = window.length + left + right
    pads = window.left - left * window.up, max(window.right - right * window.up, 0)
    later = replace(window, length=length, left=pads[0], right=pads[1], boundary="nearest")
    return Window(window.length, 1, length, left=left, right=right), later
