"""ConvParam, PoolParam and GemmParam. Users pickle them, so the names of their fields are fixed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import DTypeLike

from . import dtypes, geometry, layouts
from .layouts import ConvLayout
from .views import Shape, View

Sizes = int | Sequence[int]
Layout = str | Sequence[str]
Padding = int | str | Sequence[Sizes]


def _itemsize(name: str, dtype: DTypeLike | None, default: DTypeLike | None = None) -> int:
    return dtypes.supported(name, default if dtype is None else dtype).itemsize


def _shape(name: str, shape: Any) -> Shape:
    if not geometry.is_sequence(shape):
        raise TypeError(f"{name} must be a sequence of integers, not {shape!r}")
    return geometry.per_axis(name, shape, len(shape), 0)


@dataclass(frozen=True, init=False)
class ConvParam:
    """The sizes of a grouped convolution, as in Composable Kernel.

    Parameters
    ----------
    G, N : int
        The number of groups and of images.
    K, C : int
        The output and the input channels of one group.
    filter_lengths, input_lengths, strides, dilations, left_pads, right_pads : int or sequence of int
        A scalar stands for every axis. `input_lengths` gives the rank, 1 to 3.

    Examples
    --------
    >>> param = ConvParam(1, 8, 64, 3, 7, (224, 224), strides=2, left_pads=3, right_pads=3)
    >>> param.output_shape()
    (8, 112, 112, 64)
    >>> param == ConvParam.parse("2  1 8 64 3  7 7  224 224  2 2  1 1  3 3  3 3")
    True
    """

    G: int
    N: int
    K: int
    C: int
    filter_lengths: Shape
    input_lengths: Shape
    strides: Shape
    dilations: Shape
    left_pads: Shape
    right_pads: Shape

    def __init__(
        self,
        G: int,
        N: int,
        K: int,
        C: int,
        filter_lengths: Sizes,
        input_lengths: Sizes,
        strides: Sizes = 1,
        dilations: Sizes = 1,
        left_pads: Sizes = 0,
        right_pads: Sizes = 0,
    ) -> None:
        rank = len(input_lengths) if geometry.is_sequence(input_lengths) else 1  # type: ignore[arg-type]
        geometry.check_rank("input_lengths", rank)
        vars(self).update(
            G=geometry.integer("G", G, 1),
            N=geometry.integer("N", N, 0),
            K=geometry.integer("K", K, 0),
            C=geometry.integer("C", C, 0),
            filter_lengths=geometry.per_axis("filter_lengths", filter_lengths, rank, 1),
            input_lengths=geometry.per_axis("input_lengths", input_lengths, rank, 0),
            strides=geometry.per_axis("strides", strides, rank, 1),
            dilations=geometry.per_axis("dilations", dilations, rank, 1),
            left_pads=geometry.per_axis("left_pads", left_pads, rank, 0),
            right_pads=geometry.per_axis("right_pads", right_pads, rank, 0),
        )
        _ = self.output_lengths  # refuses a filter that does not fit

    @classmethod
    def from_shapes(
        cls,
        x_shape: Sequence[int],
        w_shape: Sequence[int],
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: Layout = layouts.DEFAULT,
    ) -> Self:
        """The descriptor of `grouped_conv` on arrays of these shapes, with these keywords.

        Examples
        --------
        >>> param = ConvParam.from_shapes((8, 56, 56, 64), (128, 3, 3, 16), stride=2, padding=1, groups=4)
        >>> param.K, param.C, param.output_lengths
        (32, 16, (28, 28))
        """
        x_shape, w_shape = _shape("x_shape", x_shape), _shape("w_shape", w_shape)
        orders = ConvLayout.of_shapes(layout, x_shape, w_shape)
        groups = _groups(orders, x_shape, w_shape, geometry.integer("groups", groups, 1))
        _, images, *lengths, channels = orders.x.to_canonical(View.contiguous(0, dtypes.UINT8, x_shape), groups).shape
        _, filters, *taps, taken = orders.w.to_canonical(View.contiguous(0, dtypes.UINT8, w_shape), groups).shape
        if channels != taken:
            raise ValueError(
                f"x, of shape {x_shape}, has {channels} channels in each of its {groups} groups, but w, of shape "
                f"{w_shape}, takes {taken}; check groups, and that the layout is {layout!r}"
            )
        if 0 in taps:
            raise ValueError(f"w has shape {w_shape}, but a filter's lengths must be at least 1")
        strides = geometry.per_axis("stride", stride, orders.rank, 1)
        dilations = geometry.per_axis("dilation", dilation, orders.rank, 1)
        pads = geometry.pads(padding, tuple(lengths), geometry.spans(tuple(taps), dilations), strides)
        return cls(groups, images, filters, channels, taps, lengths, strides, dilations, *pads)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read Composable Kernel's order, apart by spaces or commas.

        That is the rank; G, N, K and C; then for each axis the filter, input, strides, dilations, left and right pads.

        Examples
        --------
        >>> ConvParam.parse("1  2 8 4 3  5  100  1  1  2  2").output_shape()
        (8, 100, 8)
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a string of integers, not {text!r}")
        order = "rank, G N K C, then for each axis the filter, input, strides, dilations, left pads and right pads"
        try:
            rank, *sizes = map(int, text.replace(",", " ").split())
        except ValueError:
            raise ValueError(f"text must be integers ({order}), not {text!r}") from None
        geometry.check_rank("the convolution in text", rank)
        if len(sizes) != 4 + 6 * rank:
            raise ValueError(f"text has {1 + len(sizes)} integers, but rank {rank} needs {5 + 6 * rank}: {order}")
        groups, images, filters, channels = sizes[:4]
        return cls(groups, images, filters, channels, *(sizes[at : at + rank] for at in range(4, len(sizes), rank)))

    @property
    def ndim(self) -> int:
        """The number of filtered axes."""
        return len(self.input_lengths)

    @property
    def output_lengths(self) -> Shape:
        """The result's length on each filtered axis."""
        spans = geometry.spans(self.filter_lengths, self.dilations)
        return geometry.output_lengths(
            "filter", self.input_lengths, spans, self.strides, self.left_pads, self.right_pads
        )

    @property
    def flops(self) -> int:
        """Two for each multiply-add."""
        return 2 * self.C * math.prod(self.filter_lengths) * math.prod(self.output_shape())

    def input_shape(self, layout: Layout = layouts.DEFAULT) -> Shape:
        """The shape of x."""
        return self._orders(layout).x.shape((self.G, self.N, *self.input_lengths, self.C))

    def weight_shape(self, layout: Layout = layouts.DEFAULT) -> Shape:
        """The shape of w."""
        return self._orders(layout).w.shape((self.G, self.K, *self.filter_lengths, self.C))

    def output_shape(self, layout: Layout = layouts.DEFAULT) -> Shape:
        """The shape of the result."""
        return self._orders(layout).out.shape((self.G, self.N, *self.output_lengths, self.K))

    def input_bytes(self, dtype: DTypeLike) -> int:
        """The size of x."""
        return math.prod(self.input_shape()) * _itemsize("dtype", dtype)

    def weight_bytes(self, dtype: DTypeLike) -> int:
        """The size of w."""
        return math.prod(self.weight_shape()) * _itemsize("dtype", dtype)

    def output_bytes(self, dtype: DTypeLike) -> int:
        """The size of the result."""
        return math.prod(self.output_shape()) * _itemsize("dtype", dtype)

    def total_bytes(
        self, dtype: DTypeLike, weight_dtype: DTypeLike | None = None, out_dtype: DTypeLike | None = None
    ) -> int:
        """The size of all three arrays; a dtype left out is `dtype`."""
        data = self.input_bytes(dtype)
        weights = math.prod(self.weight_shape()) * _itemsize("weight_dtype", weight_dtype, dtype)
        result = math.prod(self.output_shape()) * _itemsize("out_dtype", out_dtype, dtype)
        return data + weights + result

    def _orders(self, layout: Layout) -> ConvLayout:
        orders = ConvLayout.of_rank(layout, self.ndim)
        if self.G > 1 and not orders.is_named and "G" not in orders.x.letters:
            raise ValueError(f"layout {layout!r} needs a G axis for {self.G} groups")
        return orders


def _groups(orders: ConvLayout, x_shape: Shape, w_shape: Shape, groups: int) -> int:
    if orders.is_named:
        for name, shape, count in (("x", x_shape, orders.x.length(x_shape, "c")), ("w", w_shape, w_shape[0])):
            if count % groups:
                raise ValueError(f"groups={groups} must divide the {count} channels of {name}, of shape {shape}")
        return groups
    if groups != 1:
        raise TypeError(f"groups={groups} cannot go with axis strings, whose G axis gives the groups")
    in_x, in_w = orders.x.length(x_shape, "G"), orders.w.length(w_shape, "G")
    if in_x != in_w:
        raise ValueError(f"x, of shape {x_shape}, has {in_x} groups, but w, of shape {w_shape}, has {in_w}")
    return in_x


@dataclass(frozen=True, init=False)
class PoolParam:
    """A pooling window.

    Parameters
    ----------
    window_lengths, strides, dilations, left_pads, right_pads : int or sequence of int
        A scalar stands for every axis. If all are scalars they stay so, and the descriptor fits any rank.
        `strides` defaults to the window.

    Examples
    --------
    >>> PoolParam(3, strides=2, left_pads=1, right_pads=1).output_lengths((112, 112))
    (56, 56)
    """

    window_lengths: int | Shape
    strides: int | Shape
    dilations: int | Shape
    left_pads: int | Shape
    right_pads: int | Shape

    def __init__(
        self,
        window_lengths: Sizes,
        strides: Sizes | None = None,
        dilations: Sizes = 1,
        left_pads: Sizes = 0,
        right_pads: Sizes = 0,
    ) -> None:
        given: dict[str, Any] = {
            "window_lengths": window_lengths,
            "strides": window_lengths if strides is None else strides,
            "dilations": dilations,
            "left_pads": left_pads,
            "right_pads": right_pads,
        }
        rank = next((len(value) for value in given.values() if geometry.is_sequence(value)), None)
        for name, value in given.items():
            if geometry.is_sequence(value) and not rank:
                raise ValueError(f"{name} must have at least one axis, not {value!r}")
            sizes = geometry.per_axis(name, value, rank or 1, 0 if name.endswith("pads") else 1)
            vars(self)[name] = sizes if rank else sizes[0]

    def output_lengths(self, input_lengths: Sizes, ceil_mode: bool = False) -> Shape:
        """The result's length on each pooled axis. `ceil_mode` is as in `pool`."""
        sizes: tuple[Any, ...] = (self.window_lengths, input_lengths)
        rank = next((len(value) for value in sizes if geometry.is_sequence(value)), 1)
        lengths = geometry.per_axis("input_lengths", input_lengths, rank, 0)
        taps, strides, dilations, left, right = (
            geometry.per_axis(name, value, rank, 0) for name, value in vars(self).items()
        )
        spans, ceil_mode = geometry.spans(taps, dilations), geometry.flag("ceil_mode", ceil_mode)
        return geometry.output_lengths("window", lengths, spans, strides, left, right, ceil_mode)


@dataclass(frozen=True)
class GemmParam:
    """The sizes of `batch` products of an M × K matrix and a K × N one.

    Parameters
    ----------
    M, N, K : int
    batch : int
        The number of products, over all the batch axes.

    Examples
    --------
    >>> GemmParam(4096, 4096, 1024).flops
    34359738368
    """

    M: int
    N: int
    K: int
    batch: int = 1

    def __post_init__(self) -> None:
        vars(self).update({name: geometry.integer(name, value, 0) for name, value in vars(self).items()})

    @property
    def flops(self) -> int:
        """Two for each multiply-add."""
        return 2 * self.batch * self.M * self.N * self.K

    def total_bytes(
        self, dtype: DTypeLike, weight_dtype: DTypeLike | None = None, out_dtype: DTypeLike | None = None
    ) -> int:
        """The size of a, of b (in `weight_dtype`) and of the result; a dtype left out is `dtype`."""
        a = self.M * self.K * _itemsize("dtype", dtype)
        b = self.K * self.N * _itemsize("weight_dtype", weight_dtype, dtype)
        return self.batch * (a + b + self.M * self.N * _itemsize("out_dtype", out_dtype, dtype))
