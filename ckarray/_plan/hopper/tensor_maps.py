"""Which views TMA can move, and the maps and loader arguments for them."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from ..._problem.dtypes import BOOL
from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, Shape, View, merge_axes
from ..arguments import INDEX_LIMIT, Axes, Record, divisor
from ..steps import Address, Im2col, TensorMap

_MAX_STRIDE = 1 << 40
_MAX_TRAVERSAL = 8
_NO_AXIS = 1, VECTOR_BYTES
_IM2COL_BITS = {1: 16, 2: 8, 3: 5}  # of a corner (signed) and of a tap's distance, by rank
NO_BATCHES, _NO_TAPS = Axes((), [(), ()]), Axes((), [()])


def is_mappable(view: View, inner: int, batch_rank: int) -> bool:
    """Whether a map can have `inner` as its contiguous axis. Only batch axes may be broadcast."""
    if view.dtype == BOOL:  # wgmma would count a byte of 255 as 255
        return False
    for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if length >= INDEX_LIMIT or (length > 1 and not (axis >= batch_rank) <= stride < _MAX_STRIDE):
            return False
    return view.is_dense(inner) and view.alignment(inner) == VECTOR_BYTES


class Matrices(NamedTuple):
    """A view as the four axes of a tiled map: the contiguous one, the other of a matrix, then taps and batches."""

    view: View
    axes: tuple[tuple[int, int], ...]  # length and stride
    transposed: bool  # the rows are contiguous, and not K
    batch_lengths: Shape
    batch_axes: tuple[int | None, ...]  # which of those each of the map's last two axes is
    tap_lengths: Shape
    tap_steps: Shape  # along the map's third axis
    first_tap: int  # along that axis, since a step may be negative

    @property
    def pitch(self) -> int:
        return self.axes[1][1]

    def map(self, box: tuple[int, int]) -> TensorMap:
        lengths, strides = zip(*self.axes, strict=True)
        itemsize = self.view.dtype.itemsize
        address = Address(self.view.slot, self.view.offset - self.first_tap * strides[2])
        return TensorMap(address, itemsize, lengths, strides[1:], (*box, 1, 1), box[0] * itemsize)

    def batches(self) -> Axes:
        """From a flat batch to the map's last two coordinates."""
        if self.batch_lengths == (1,):
            return NO_BATCHES
        rank = len(self.batch_lengths)
        return Axes(self.batch_lengths, [[int(axis == each) for axis in range(rank)] for each in self.batch_axes])

    def loader(self, merge: bool = True) -> tuple[int, int, Record]:
        """A `DenseLoader`: the ranks of its batches and of its taps, and its arguments."""
        batches, taps = (
            self.batches(),
            Axes(self.tap_lengths, [self.tap_steps], merge) if self.tap_lengths else _NO_TAPS,
        )
        rows, _ = self.axes[not self.transposed]
        return batches.rank, taps.rank, {"rows": rows, "batches": batches, "first_tap": self.first_tap, "taps": taps}


def _axis(length: int, stride: int) -> tuple[int, int]:
    return length, stride if length > 1 else VECTOR_BYTES


@functools.lru_cache(maxsize=64)  # an operand is mapped for each form, and often outlasts the other's size
def matrices(view: View, batch_rank: int, may_transpose: bool = True) -> Matrices | None:
    """`view` has batch axes, one of rows, any of taps, and K. `None` if it must be packed first."""
    first, flat, taps, first_tap = batch_rank + 1, view, _NO_AXIS, 0
    tap_lengths = tap_steps = view.shape[first:-1]
    if tap_lengths:  # they lie on one axis of the map, which takes their greatest common step
        strides = [stride * (length > 1) for length, stride in zip(tap_lengths, view.strides[first:-1], strict=True)]
        unit = math.gcd(*strides)
        tap_steps = tuple(stride // (unit or 1) for stride in strides)
        extent = 1 + sum((length - 1) * abs(step) for length, step in zip(tap_lengths, tap_steps, strict=True))
        shape = (*view.shape[:first], extent, view.shape[-1])
        flat = replace(view, shape=shape, strides=(*view.strides[:first], unit, view.strides[-1]))
        taps = _axis(extent, unit)
        first_tap = sum((1 - length) * min(step, 0) for length, step in zip(tap_lengths, tap_steps, strict=True))
    transposed = not is_mappable(flat, -1, batch_rank)
    if transposed and not (may_transpose and is_mappable(flat, batch_rank, batch_rank)):
        return None
    rows, k = _axis(view.shape[batch_rank], view.strides[batch_rank]), _axis(view.shape[-1], view.strides[-1])
    inner = (rows, k) if transposed else (k, rows)
    if not batch_rank:
        return Matrices(
            view, (*inner, taps, _NO_AXIS), transposed, (1,), (None, None), tap_lengths, tap_steps, first_tap
        )
    batches = merge_axes(view.shape[:batch_rank], [view.strides[:batch_rank]])
    moving = [axis for axis, (_, (stride,)) in enumerate(batches) if stride]
    if len(moving) + (taps[0] > 1) > 2:
        return None
    # Batches fill the last two axes from the end; the taps, or nothing, take what is left.
    outer = [*(taps, _NO_AXIS)[: 2 - len(moving)], *[(batches[axis][0], batches[axis][1][0]) for axis in moving]]
    axes = (*inner, *outer)
    lengths = tuple([length for length, _ in batches])
    return Matrices(view, axes, transposed, lengths, (None, None, *moving)[-2:], tap_lengths, tap_steps, first_tap)


def _corners(window: Window) -> tuple[int, int]:
    """The first and the last position where a window starts, against the first and the last element."""
    return -window.left, window.right - (window.span - 1)


def im2col_steps(windows: tuple[Window, ...]) -> bool:
    """Whether TMA's im2col mode can take these strides and reach these taps."""
    bits = _IM2COL_BITS.get(len(windows), 0)
    return bits > 0 and all(w.length and w.stride <= _MAX_TRAVERSAL and w.span <= 1 << bits for w in windows)


def im2col_pads(window: Window, rank: int) -> bool:
    """Whether it can supply this padding."""
    limit = 1 << _IM2COL_BITS[rank] - 1
    return window.boundary == "constant" and all(-limit <= corner < limit for corner in _corners(window))


def im2col_walks(windows: tuple[Window, ...]) -> bool:
    return im2col_steps(windows) and all(im2col_pads(window, len(windows)) for window in windows)


class Images(NamedTuple):
    """A channels-last view (images, *space, channels), in which each group starts some channels or pixels further."""

    view: View
    windows: tuple[Window, ...]
    group_channels: int = 0
    group_pixels: int = 0

    def map(self, box: tuple[int, int]) -> TensorMap:
        view, windows = self.view, self.windows[::-1]
        lengths, strides = zip(*map(_axis, view.shape[-2::-1], view.strides[-2::-1]), strict=True)
        lower, upper = zip(*map(_corners, windows), strict=True)
        walk = Im2col(lower, upper, tuple(window.stride for window in windows))
        itemsize = view.dtype.itemsize
        return TensorMap(Address.of(view), itemsize, (view.shape[-1], *lengths), strides, box, box[0] * itemsize, walk)

    def walk(self) -> Record:
        """An `ImageWalk`."""
        windows: list[Record] = [
            {
                "outputs": divisor(window.outputs),
                "taps": divisor(window.taps),
                "stride": window.stride,
                "dilation": window.dilation,
                "left": window.left,
            }
            for window in reversed(self.windows)
        ]
        return {"group_channels": self.group_channels, "group_pixels": self.group_pixels, "windows": windows}


def groups_in_channels(view: View, windows: tuple[Window, ...]) -> Images | None:
    """`view` is (groups, images, *space, channels). A box that hangs over a group's channels meets the next group."""
    step = view.strides[0] // view.dtype.itemsize if view.shape[0] > 1 else 0
    channels = (view.shape[0] - 1) * step + view.shape[-1]
    if not (is_mappable(view, -1, 1) and im2col_walks(windows) and channels < INDEX_LIMIT):
        return None
    return Images(replace(view, shape=(*view.shape[1:-1], channels), strides=view.strides[1:]), windows, step)


def groups_in_pixels(view: View, windows: tuple[Window, ...]) -> Images | None:
    """The same, but it is a box that hangs over a group's last pixel that meets the next group."""
    groups, images = view.shape[:2]
    if groups == 1 or not view.strides[0]:
        return groups_in_channels(view, windows)
    pixels = images * math.prod(window.outputs for window in windows)
    if not (is_mappable(view, -1, 1) and groups * pixels < INDEX_LIMIT):
        return None
    if merged := view.merged(0, 2):
        view = merged
    else:  # the groups are the map's images, and the images a further axis of space
        windows = (Window(images, 1, images), *windows)
    return Images(view, windows, group_pixels=pixels) if im2col_walks(windows) else None
