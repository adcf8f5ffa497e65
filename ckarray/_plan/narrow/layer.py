"""How the narrow-group and halo kernels see a convolution or its adjoint: as images of planes, rows and columns."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from ..._problem.adjoint import Adjoint
from ..._problem.problems import Problem, Product, Window
from ..._problem.views import VECTOR_BYTES, Shape, View, distinct_bytes
from ...epilogue._emit import cost
from ..arguments import Axes, index_type, only
from ..family import ceil_div
from ..sink import Sink
from ..target import SECTOR_BYTES

_LONG_ROW_BYTES = 4096  # shorter signals share a tile, as its rows
_SKIPPED_BYTES = 64  # the least that memory reads
_MOST_STEP = 32  # of a stride or a dilation


@dataclass(frozen=True)
class SpreadWindow(Window):
    """A window as these kernels see it."""

    spread: int = 1  # an adjoint's stride: the input's elements lie this far apart
    phase: int = 0  # and the first tap starts this far past one of them
    gap: int = 1  # a dilation that is taken a residue at a time, and so no longer counts as one

    def inputs(self, outputs: int) -> int:
        """The positions from the first that these consecutive outputs read to the last."""
        return ((outputs - 1) * self.stride + self.span - 1 + self.phase) // self.spread + 1

    def reads(self, outputs: int, taps: int = 0) -> tuple[int, int]:
        """The pairs of an output and one of the first taps that meet an input, and the distinct inputs."""
        return _reads(outputs, taps or self.taps, self.stride, self.dilation, self.spread, self.phase)

    @property
    def reach(self) -> int:
        return self.inputs(self.outputs) + (self.taps - 1) * (self.gap - 1) - self.left


@functools.lru_cache(maxsize=1024)
def _reads(outputs: int, taps: int, stride: int, dilation: int, spread: int, phase: int) -> tuple[int, int]:
    positions = (output * stride + tap * dilation + phase for output in range(outputs) for tap in range(taps))
    met = [position for position in positions if position % spread == 0]
    return len(met), len({*met})


class _Axis(NamedTuple):
    window: SpreadWindow
    w_step: int
    steps: Shape  # of x, the result and each of ds


class Layer:
    """What all the family's kernels share of one problem."""

    def __init__(
        self,
        problem: Product | Adjoint,
        windows: tuple[SpreadWindow, ...],
        x: View,
        w: View,
        results: list[View],
        planar: bool,
    ) -> None:
        self.problem, self.windows = problem, windows
        self.x = x  # (groups, images, planes, rows, columns, channels)
        self.w = w  # (groups, filters, planes, rows, columns, channels)
        self.results = tuple(results)  # out and ds, for `Sink`: the last axis is the channels, or else the columns
        self.planar = planar  # a channel's elements lie together, and not a pixel's
        self.groups, self.channels, self.filters = x.shape[0], x.shape[-1], w.shape[1]
        self.channel_planes, self.depth = self.channels if planar else 1, math.prod(w.shape[2:])
        self.one_row = windows[0] == windows[1] == _plain(1)
        self.residue_outputs = [ceil_div(window.outputs, window.gap) for window in windows]
        pixels = x if planar else x.arranged((1, 2, 3, 4, 0, 5)).merged(4, 6)
        assert pixels
        self.pixels, self.gaps = pixels, tuple(window.gap for window in windows)  # as the halo tile takes them
        # The counts of groups that a thread can read of a pixel, by one or two vectors.
        counts = (n for n in (1, 2, 4) if n * self.channels * x.dtype.itemsize <= 2 * VECTOR_BYTES)
        self.vector_groups = [1] if planar else [n for n in counts if self.pixels.holds_vectors(-1, n * self.channels)]

        out, *ds = results
        self.out_vector = next(n for n in (4, 2, 1) if n == 1 or out.holds_vectors(-1, n))
        self.real_words = problem.accumulator.itemsize // 4 // (1 + (problem.accumulator.kind == "c"))
        self.finishing_instructions = cost(problem.epilogue) + len(ds) + (out.dtype.itemsize < 4) / 2  # of an output
        gaps = min(abs(out.strides[-1]), SECTOR_BYTES) / out.dtype.itemsize  # a sector is written whole
        self.moved_bytes = distinct_bytes(x, *ds) + max(gaps, 1) * distinct_bytes(out)

    def sink(self) -> Sink:
        return Sink(self.results, 1 + self.planar, self.problem.accumulator, self.problem.epilogue, 1 + self.planar)

    def result_steps(self) -> list[list[int]]:
        """Of the result and ds: by plane, by row, and by column or planar filter."""
        return [[view.strides[axis] * (view.shape[axis] > 1) for view in self.results] for axis in (-4, -3, -2)]

    def index_type(self, windows: Sequence[SpreadWindow]) -> np.dtype:
        low, high = self.x.span
        padding = sum((abs(w.left) + abs(w.reach)) * abs(self.x.strides[at]) for at, w in enumerate(windows, 2))
        return index_type((self.x, self.w, *self.results), windows, padding + high - low)

    def window_fields(self, windows: Sequence[SpreadWindow]) -> dict[str, Any]:
        """Of a kernel's config, for cuda_src/operand/spread_window.cuh."""
        sizes = zip(*((w.taps, w.stride, w.dilation, w.spread, w.phase) for w in windows), strict=True)
        fields = dict(zip(("Taps", "Strides", "Dilations", "Spreads", "Phases"), sizes, strict=True))
        return fields | {"planar": self.planar, "one_row": self.one_row}

    def tile_axes(self, grid: Shape, outputs: Shape) -> list[tuple[int, Shape]]:
        """Of the images and of a grid of tiles. Each has the step in x that orders it, and then its length and its
        steps: in x and w, and by channel, batch, plane, row and column.
        """
        axes: list[tuple[int, Shape]] = [(self.x.strides[1], (self.x.shape[1], self.x.strides[1], 0, 0, 1, 0, 0, 0))]
        for axis, (window, count, size) in enumerate(zip(self.windows, grid, outputs, strict=True)):
            for length, step in (count, size * window.gap), (window.gap, 1):
                axes.append((self.x.strides[2 + axis], (length, *only(4 + axis, step, 7))))
        return axes

    def in_memory_order(self, axes: list[tuple[int, Shape]], others: int) -> Axes:
        """`tile_axes` and so many others, so that blocks that run together read neighbouring lines, and meet in L2."""
        lengths, *steps = zip(*(axis for _, axis in sorted(axes, key=lambda axis: -abs(axis[0]))), strict=True)
        return Axes(lengths, steps, least_rank=1 + others + len(self.problem.windows) + sum(n > 1 for n in self.gaps))


@functools.lru_cache(maxsize=256)
def _plain(length: int) -> SpreadWindow:
    return SpreadWindow(length, 1, length)


def _is_pointwise(window: SpreadWindow) -> bool:
    return window.taps == window.spread == 1 and not (window.left or window.reads_padding)


def _adjoint(window: Window) -> SpreadWindow:
    """The flipped filter over the gradient, spread out by the stride."""
    left, phase = divmod(window.span - 1 - window.left + window.stride - 1, window.stride)
    sizes = window.outputs, window.taps, window.length, 1, window.dilation, left
    return SpreadWindow(*sizes, spread=window.stride, phase=window.stride - 1 - phase)


def _simplified(axes: list[_Axis], pixel_bytes: int) -> list[_Axis]:
    """An axis steps over what a stride or a dilation skips, unless that shares its sectors. Unfiltered ones merge."""
    axes = [axis for axis in axes if axis.window.outputs > 1 or not _is_pointwise(axis.window)]
    kept: list[_Axis] = []
    for axis in axes:
        window, (x_step, *steps) = axis.window, axis.steps
        skips = axis is not axes[-1] or pixel_bytes >= _SKIPPED_BYTES
        if _is_pointwise(window) and (skips or window.stride == 1):
            axis = _Axis(_plain(window.outputs), 0, (x_step * window.stride, *steps))
            outer = kept[-1].window.length if kept else 0
            if kept and kept[-1] == _Axis(_plain(outer), 0, tuple(step * window.outputs for step in axis.steps)):
                kept.pop()
                axis = axis._replace(window=_plain(outer * window.outputs))
        elif skips and window.stride == window.spread == 1 < window.dilation:
            axis = axis._replace(window=replace(window, dilation=1, gap=window.dilation))
        kept.append(axis)
    return kept


def is_layer(problem: Problem) -> TypeGuard[Product | Adjoint]:
    """An adjoint counts if it has a stride. Its residues do not, since the kernels take them all at once."""
    if isinstance(problem, Adjoint):
        is_taken = not problem.folds and any(window.stride > 1 for window in problem.windows)
    elif isinstance(problem, Product):
        is_taken = not problem.is_residue
    else:
        return False
    return is_taken and problem.batch_rank == 1 and problem.x.size > 0 and not problem.fill


def layer_of(problem: Product | Adjoint) -> Layer | None:
    """`None` unless x is dense along its channels or along its last axis, and the steps are short."""
    x, w, arrays = problem.x, problem.w, (problem.x, problem.out, *problem.ds)
    if isinstance(problem, Adjoint):
        windows = [_adjoint(window) for window in problem.windows]
        last_tap = sum((taps - 1) * step for taps, step in zip(w.shape[2:-1], w.strides[2:-1], strict=True))
        w_steps, w = [-step for step in w.strides[2:-1]], replace(w, offset=w.offset + last_tap)
    else:
        windows, w_steps = [SpreadWindow(**vars(window)) for window in problem.windows], [*w.strides[2:-1]]
    x_pixel, *pixels = (view.arranged((0, -1)).merged(0, 2) for view in arrays)
    planar = not (x_pixel and x_pixel.is_dense(0) and all(pixels))
    if x.shape[0] * x.shape[-1] == 1:
        planar = problem.out.shape[-1] == 1 or not problem.out.is_dense(-1)
    pixel_bytes = x.dtype.itemsize * (1 if planar else x.shape[0] * x.shape[-1])

    steps = zip(*(view.strides[1:-1] for view in arrays), strict=True)
    axes = _simplified(list(map(_Axis, [_plain(x.shape[1]), *windows], [0, *w_steps], steps)), pixel_bytes)
    absent = _Axis(_plain(1), 0, (0,) * len(arrays))
    if len(axes) == 2 and axes[0].window == _plain(axes[0].window.length):
        axes[1:1] = [absent, absent] * (axes[1].window.length * min(pixel_bytes, SECTOR_BYTES) >= _LONG_ROW_BYTES)
    axes = [*[absent] * 4, *axes][-4:]
    space = axes[1:]
    if max(max(axis.window.stride, axis.window.dilation, axis.window.spread) for axis in space) > _MOST_STEP:
        return None

    def arranged(at: int, view: View) -> View:
        lengths = (axis.window.outputs if at else axis.window.length for axis in axes)
        strides = view.strides[0], *(axis.steps[at] for axis in axes), view.strides[-1]
        shape = view.shape[0], *lengths, view.shape[-1]
        return View(view.slot, view.dtype, shape, strides, view.offset, view.slot_alignment)

    x, *results = (arranged(at, view) for at, view in enumerate(arrays))
    if planar:
        if not x.is_dense(-2) or x.shape[-2] == 1:
            return None
        results = [view.arranged((0, 1, 2, 3, 5, 4)) for view in results]
    else:
        results = [merged for view in results if (merged := view.arranged((1, 2, 3, 4, 0, 5)).merged(4, 6))]
    w = replace(
        w,
        shape=(*w.shape[:2], *(axis.window.taps for axis in space), w.shape[-1]),
        strides=(*w.strides[:2], *(axis.w_step for axis in space), w.strides[-1]),
    )
    return Layer(problem, tuple(axis.window for axis in space), x, w, results, planar)
