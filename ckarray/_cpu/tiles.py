"""Halo tiles: the input that a block of outputs reads through a block of taps, with the boundary applied."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .._plan.family import ceil_div
from .._problem.problems import Window
from .blocks import Block

Copies = list[tuple[Block, Block | None]]  # entries of a tile, and the elements that they hold, or None for the fill
_MOST_RUNS = 5  # along an axis; a pad that repeats the axis more often is gathered by index


def lattice(outputs: int, taps: int, stride: int, dilation: int) -> tuple[int, int]:
    """The step and the count of the shortest evenly spaced run that holds every `o * stride + t * dilation`."""
    step = math.gcd(stride if outputs > 1 else 0, dilation if taps > 1 else 0) or 1
    return step, ((outputs - 1) * stride + (taps - 1) * dilation) // step + 1


def tile_size(windows: Sequence[Window], outputs: Sequence[int], taps: Sequence[int]) -> int:
    """The product of the `TileAxis` lengths for this many outputs and taps."""
    axes = zip(windows, outputs, taps, strict=True)
    return math.prod(min(lattice(o, t, window.stride, window.dilation)[1], o * t) for window, o, t in axes)


@dataclass(frozen=True)
class TileAxis:
    """One axis of a tile: tap t of output o is its entry `o * stride + t * dilation`."""

    window: Window
    outputs: int
    taps: int
    stride: int
    dilation: int
    positions: range | np.ndarray  # of each entry along the input's axis, before the boundary applies

    @classmethod
    def of(cls, window: Window, outputs: slice, taps: slice) -> Self:
        o, t = outputs.stop - outputs.start, taps.stop - taps.start
        first = outputs.start * window.stride - window.left + taps.start * window.dilation
        step, count = lattice(o, t, window.stride, window.dilation)
        if count <= o * t:
            stride, dilation = window.stride // step if o > 1 else 1, window.dilation // step if t > 1 else 1
            return cls(window, o, t, stride, dilation, range(first, first + count * step, step))
        # The run would be mostly gaps, so each output gets its own copy of its taps.
        positions = first + np.add.outer(np.arange(o) * window.stride, np.arange(t) * window.dilation)
        return cls(window, o, t, t, 1, positions.ravel())

    def sources(self) -> np.ndarray:
        return sources(self.window, self.positions)

    def slices(self) -> tuple[slice, slice] | None:
        """The entries that hold elements, and those elements, if two slices can say it."""
        at = self.positions
        if not isinstance(at, range):
            return None
        start, stop = (len(range(at.start, min(at.stop, end), at.step)) for end in (0, self.window.length))
        if self.window.boundary != "constant" and stop - start < len(at):
            return None
        inside = at[start:stop]
        return slice(start, stop), slice(inside.start, inside.stop, inside.step) if inside else slice(0)

    def runs(self) -> list[tuple[slice, slice | None]] | None:
        """The entries in runs, each with the elements that it holds or `None`, if a few slices can say it."""
        at = self.positions
        if not isinstance(at, range) or at.step != 1:
            return None
        runs: list[tuple[slice, slice | None]] = []
        start = at.start
        while start < at.stop and len(runs) < _MOST_RUNS:
            count, elements = run_from(self.window, start, at.stop)
            runs.append((slice(start - at.start, start - at.start + count), elements))
            start += count
        return runs if start == at.stop else None


def sources(window: Window, positions: range | np.ndarray) -> np.ndarray:
    """The element that each position holds, or -1."""
    length, at = window.length, positions
    at = np.arange(len(at)) * at.step + at.start if isinstance(at, range) else at
    if window.boundary == "constant" or not length:
        return np.where((at >= 0) & (at < length), at, -1)
    if window.boundary == "nearest":
        folded = np.clip(at, 0, length - 1)
    elif window.boundary == "wrap":
        folded = at % length
    elif window.boundary == "reflect":
        folded = np.minimum(at % (2 * length), (-1 - at) % (2 * length))
    else:
        period = max(2 * length - 2, 1)
        folded = np.minimum(at % period, -at % period)
    return np.where(at < length + window.right, folded, -1)


def taps_reaching(window: Window, outputs: slice, positions: slice) -> slice:
    """The taps with which these outputs may read these positions. Its stop may be below its start."""
    first, last = (output * window.stride - window.left for output in (outputs.start, outputs.stop - 1))
    start, stop = ceil_div(positions.start - last, window.dilation), ceil_div(positions.stop - first, window.dilation)
    return slice(max(start, 0), min(stop, window.taps))


def run_from(window: Window, start: int, stop: int) -> tuple[int, slice | None]:
    """The count of positions from `start` that one slice of the axis fills, and that slice, which may broadcast."""
    length, end = window.length, window.length + window.right
    if 0 <= start < length:
        return min(stop, length) - start, slice(start, min(stop, length))
    count = (min(stop, 0) if start < 0 else min(stop, end) if start < end else stop) - start
    if window.boundary == "constant" or start >= end or not length:
        return count, None
    if window.boundary == "nearest" or length == 1:
        return count, slice(0, 1) if start < 0 else slice(length - 1, length)
    period = length - (window.boundary == "mirror")
    repeat, first = divmod(start, period)
    count = min(count, period - first)
    if window.boundary == "wrap" or repeat % 2 == 0:
        return count, slice(first, first + count)
    return count, slice(-1 - first, -1 - first - count, -1)


def copies(first: int, axes: Sequence[TileAxis]) -> Copies | None:
    """The slices that make a tile whose windowed `axes` start at axis `first`, if they are few."""
    runs = [along for axis in axes if (along := axis.runs())]
    if len(runs) < len(axes):
        return None
    every = (slice(None),) * (first + len(axes))
    found: Copies = [
        ((*every[:axis], entries), None)
        for axis, along in enumerate(runs, first)
        for entries, elements in along
        if elements is None
    ]
    for region in itertools.product(*([run for run in along if run[1]] for along in runs)):
        entries, elements = zip(*region, strict=True)
        found.append(((*every[:first], *entries), (*every[:first], *elements)))
    return found


def copy(x: np.ndarray, tile: np.ndarray, slices: Copies, fill: Any) -> None:
    for entries, elements in slices:
        tile[entries] = fill if elements is None else x[elements]


def axes_of(windows: Sequence[Window], outputs: Block, taps: Block) -> list[TileAxis]:
    return [TileAxis.of(*axis) for axis in zip(windows, outputs, taps, strict=True)]


def fetch(
    x: np.ndarray, first: int, axes: Sequence[TileAxis], dtype: np.dtype, order: Sequence[int], fill: Any = 0
) -> np.ndarray:
    """A new tile of `x`, whose windowed `axes` start at axis `first`, laid out in memory in `order`."""
    shape = (*x.shape[:first], *(len(axis.positions) for axis in axes), *x.shape[first + len(axes) :])
    tile = np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))
    before = (slice(None),) * first
    runs = [run for axis in axes if (run := axis.slices())]
    if not x.size:
        tile[...] = fill
    elif len(runs) == len(axes):
        entries, elements = zip(*runs, strict=True)
        inside = tile[(*before, *entries)]
        if inside.size < tile.size:
            tile[...] = fill
        inside[...] = x[(*before, *elements)]
    elif slices := copies(first, axes):
        copy(x, tile, slices, fill)
    else:
        gathered = [axis.sources() for axis in axes]
        index: tuple[Any, ...] = (*before, *np.ix_(*gathered))
        tile[...] = x[index]
        for axis, source in enumerate(gathered, first):
            np.moveaxis(tile, axis, 0)[source < 0] = fill
    return tile


def unfolded(tile: np.ndarray, first: int, axes: Sequence[TileAxis]) -> np.ndarray:
    """A view of `tile` with its windowed axes replaced by one for each axis's outputs, then one for each's taps."""
    last = first + len(axes)
    steps = list(zip(axes, tile.strides[first:last], strict=True))
    shape = (*(axis.outputs for axis in axes), *(axis.taps for axis in axes))
    strides = (*(axis.stride * step for axis, step in steps), *(axis.dilation * step for axis, step in steps))
    return np.lib.stride_tricks.as_strided(
        tile,
        (*tile.shape[:first], *shape, *tile.shape[last:]),
        (*tile.strides[:first], *strides, *tile.strides[last:]),
        writeable=False,
    )
