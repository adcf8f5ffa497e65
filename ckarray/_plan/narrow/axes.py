"""How the narrow-group kernel sees a convolution or its adjoint: as images of planes, rows and columns."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._problem.adjoint import Adjoint
from ..._problem.problems import Product, Window
from ..._problem.views import Shape, View, distinct_bytes
from ..target import SECTOR_BYTES
from .brick import Sweep

_LONG_LINE_BYTES = 4096  # shorter signals share a tile, as its rows
_SKIPPED_BYTES = 64  # the least that memory reads


class _Axis(NamedTuple):
    sweep: Sweep
    w_step: int
    steps: Shape  # of x, the result and each of ds


@dataclass(frozen=True, eq=False)
class Arrangement:
    problem: Product | Adjoint
    sweeps: tuple[Sweep, ...]
    x: View  # (groups, images, planes, rows, columns, channels)
    w: View  # (groups, filters, planes, rows, columns, channels)
    results: tuple[View, ...]  # out and ds, as `Output` takes them: the last axis is the channels, or else the columns
    planar: bool  # a channel's elements lie together, and not a pixel's

    @property
    def groups(self) -> int:
        return self.x.shape[0]

    @property
    def channels(self) -> int:
        return self.x.shape[-1]

    @property
    def filters(self) -> int:
        return self.w.shape[1]

    @functools.cached_property
    def pixels(self) -> View:
        """x as a brick's `Source`."""
        if self.planar:
            return self.x.arranged((0, 1, 5, 2, 3, 4, None))
        merged = self.x.arranged((1, None, 2, 3, 4, 0, 5)).merged(5, 7)
        assert merged
        return merged

    @functools.cached_property
    def moved_bytes(self) -> float:
        out = self.results[0]
        gaps = min(abs(out.strides[-1]), SECTOR_BYTES) / out.dtype.itemsize  # a sector is written whole
        return distinct_bytes(self.x, *self.results[1:]) + max(gaps, 1) * distinct_bytes(out)

    @functools.cached_property
    def one_line(self) -> bool:
        return self.sweeps[0] == self.sweeps[1] == _plain(1)


def _plain(length: int) -> Sweep:
    return Sweep(length, 1, length)


def _is_pointwise(sweep: Sweep) -> bool:
    return sweep.taps == sweep.spread == 1 and not (sweep.left or sweep.reads_padding)


def _adjoint(window: Window) -> Sweep:
    """The flipped filter over the gradient, spread out by the stride."""
    left, phase = divmod(window.span - 1 - window.left + window.stride - 1, window.stride)
    sizes = window.outputs, window.taps, window.length, 1, window.dilation, left
    return Sweep(*sizes, spread=window.stride, phase=window.stride - 1 - phase)


def _simplified(axes: list[_Axis], pixel_bytes: int) -> list[_Axis]:
    """An axis steps over what a stride or a dilation skips, unless that shares its sectors. Unfiltered ones merge."""
    axes = [axis for axis in axes if axis.sweep.outputs > 1 or not _is_pointwise(axis.sweep)]
    kept: list[_Axis] = []
    for axis in axes:
        sweep, (x_step, *steps) = axis.sweep, axis.steps
        skips = axis is not axes[-1] or pixel_bytes >= _SKIPPED_BYTES
        if _is_pointwise(sweep) and (skips or sweep.stride == 1):
            axis = _Axis(_plain(sweep.outputs), 0, (x_step * sweep.stride, *steps))
            outer = kept[-1].sweep.length if kept else 0
            if kept and kept[-1] == _Axis(_plain(outer), 0, tuple(step * sweep.outputs for step in axis.steps)):
                kept.pop()
                axis = axis._replace(sweep=_plain(outer * sweep.outputs))
        elif skips and sweep.stride == sweep.spread == 1:
            axis = axis._replace(sweep=replace(sweep, dilation=1, gap=sweep.dilation))
        kept.append(axis)
    return kept


@functools.lru_cache(maxsize=16)
def arrangement(problem: Product | Adjoint) -> Arrangement | None:
    """`None` unless x is dense along its channels or along its last axis."""
    x, w, arrays = problem.x, problem.w, (problem.x, problem.out, *problem.ds)
    if isinstance(problem, Adjoint):
        sweeps = [_adjoint(window) for window in problem.windows]
        last_tap = sum((taps - 1) * step for taps, step in zip(w.shape[2:-1], w.strides[2:-1], strict=True))
        w_steps, w = [-step for step in w.strides[2:-1]], replace(w, offset=w.offset + last_tap)
    else:
        sweeps, w_steps = [Sweep(**vars(window)) for window in problem.windows], [*w.strides[2:-1]]
    x_pixel, *pixels = (view.arranged((0, -1)).merged(0, 2) for view in arrays)
    planar = not (x_pixel and x_pixel.is_dense(0) and all(pixels))
    if x.shape[0] * x.shape[-1] == 1:
        planar = problem.out.shape[-1] == 1 or not problem.out.is_dense(-1)
    pixel_bytes = x.dtype.itemsize * (1 if planar else x.shape[0] * x.shape[-1])

    steps = zip(*(view.strides[1:-1] for view in arrays), strict=True)
    axes = _simplified(list(map(_Axis, [_plain(x.shape[1]), *sweeps], [0, *w_steps], steps)), pixel_bytes)
    absent = _Axis(_plain(1), 0, (0,) * len(arrays))
    if len(axes) == 2 and axes[0].sweep == _plain(axes[0].sweep.length):
        axes[1:1] = [absent, absent] * (axes[1].sweep.length * min(pixel_bytes, SECTOR_BYTES) >= _LONG_LINE_BYTES)
    axes = [*[absent] * 4, *axes][-4:]
    space = axes[1:]

    def arranged(at: int, view: View) -> View:
        lengths = (axis.sweep.outputs if at else axis.sweep.length for axis in axes)
        strides = view.strides[0], *(axis.steps[at] for axis in axes), view.strides[-1]
        return replace(view, shape=(view.shape[0], *lengths, view.shape[-1]), strides=strides)

    x, *results = (arranged(at, view) for at, view in enumerate(arrays))
    if planar:
        if not x.is_dense(-2) or x.shape[-2] == 1:
            return None
        results = [view.arranged((0, 1, 2, 3, 5, 4)) for view in results]
    else:
        results = [merged for view in results if (merged := view.arranged((1, 2, 3, 4, 0, 5)).merged(4, 6))]
    w = replace(
        w,
        shape=(*w.shape[:2], *(axis.sweep.taps for axis in space), w.shape[-1]),
        strides=(*w.strides[:2], *(axis.w_step for axis in space), w.strides[-1]),
    )
    return Arrangement(problem, tuple(axis.sweep for axis in space), x, w, tuple(results), planar)
