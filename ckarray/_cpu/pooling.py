"""Pooling a block at a time, and the ops that are reductions."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._problem import dtypes
from .._problem.pooling import Pooling
from .._problem.reductions import EXTREMES, SPREADS
from .._problem.views import Shape
from ..epilogue._evaluate import evaluate
from . import blocks
from .blocks import Block
from .pooler import Partial, Pooler, worst
from .quantiles import Quantiles
from .rounding import native, rounded
from .tiles import TileAxis

_NOTHING, _CVAL = -1, -2  # in place of an element's index


def pool(
    problem: Pooling,
    x: np.ndarray,
    ds: Sequence[np.ndarray],
    numbers: Sequence[Any],
    out: np.ndarray,
    indices: np.ndarray | None,
) -> None:
    pooler: Pooler
    if problem.op in EXTREMES:
        pooler = _Extremes(problem, x, indices)
    else:
        pooler = (Quantiles if problem.op == "quantile" else _Spreads if problem.op in SPREADS else _Sums)(problem, x)
    for block in blocks.cut(blocks.whole(out.shape), pooler.outputs):
        values = pooler.compute(block)
        if problem.epilogue:
            values = evaluate(problem.epilogue, values, [d[block] for d in ds], numbers)
        out[block] = rounded(values, out.dtype)


class _Sums(Pooler):
    def compute(self, block: Block) -> np.ndarray:
        total = self.sum(block, self._terms)
        if self.problem.op == "l2":
            return self._norms(block, total)
        if self.problem.op == "mean":
            divisor = self.elements(block, self.problem.count_include_pad)
            if self.problem.skip_nan:
                divisor = divisor - self.nans(block)
            divide(total, divisor)
        return total

    def _norms(self, block: Block, squares: np.ndarray) -> np.ndarray:
        """Sums that overflowed, or are small enough to have lost terms, are taken again from scaled elements."""
        norms = np.sqrt(squares)
        if self.problem.squares_leave_range:
            max_exponent = np.finfo(squares.dtype).maxexp
            factor = 2.0 ** (3 * max_exponent // 4 - 1)  # the least subnormal's square is then normal
            too_small = squares < 2.0 ** (-max_exponent // 2)
            for out_of_range, scale in ((too_small, factor), (np.isinf(squares), 1 / factor)):
                if out_of_range.any():
                    scaled = self.sum(block, functools.partial(self._terms, scale=scale))
                    np.copyto(norms, np.sqrt(scaled) / scale, where=out_of_range)
        return norms

    def _terms(self, tile: np.ndarray, scale: float = 1) -> np.ndarray:
        if self.problem.skip_nan:
            np.copyto(tile, 0, where=np.isnan(tile))
        if self.problem.op in ("sum", "mean"):
            return tile
        parts = (tile.real, tile.imag) if np.iscomplexobj(tile) else (tile,)
        return functools.reduce(np.add, (np.square(part if scale == 1 else part * scale) for part in parts))


class _Spreads(Pooler):
    """Of some taps: an anchor, their mean's distance from it, their squares about that mean, and their count.

    The anchor is one of the elements, so an offset in the data cancels before anything is rounded.
    """

    _SCALE = 0.25  # of anchors and means, so that no gap between finite elements overflows

    def compute(self, block: Block) -> np.ndarray:
        dtype = dtypes.arithmetic(max(dtypes.kind(self.x.dtype), dtypes.REAL), True)
        parts = (self.reduced(self._started(*each), each[1], self._joined) for each in self.halo_tiles(block, dtype))
        _, _, squares, count = functools.reduce(self._joined, parts)
        variance = squares / np.where(count > self.problem.ddof, count - self.problem.ddof, np.nan)
        return np.sqrt(variance) if self.problem.op == "std" else variance

    def _started(self, tile: np.ndarray, axes: Sequence[TileAxis]) -> Partial:
        present = self.present(axes)
        if self.problem.skip_nan:
            present = present & ~np.isnan(tile)
            np.copyto(tile, 0, where=~present)
        zeros = tile - tile  # or NaN, for an inf
        return tile * self._SCALE, zeros, np.abs(zeros), present.astype(float)

    def _joined(self, a: Partial, b: Partial) -> Partial:
        anchor = a[0] if a[3].all() else np.where(a[3] > 0, a[0], b[0])
        gap = (b[0] - anchor) + (b[1] - a[1])
        count = a[3] + b[3]
        step = gap * (b[3] / np.maximum(count, 1))
        return anchor, a[1] + step, a[2] + b[2] + (step.conj() * (a[3] / self._SCALE**2) * gap).real, count


class _Extremes(Pooler):
    def __init__(self, problem: Pooling, x: np.ndarray, indices: np.ndarray | None) -> None:
        super().__init__(problem, x)
        self.indices = indices
        self.better = np.minimum if problem.op == "min" else np.maximum
        self.dtype = self.read_dtype if dtypes.kind(x.dtype) == dtypes.COMPLEX else dtypes.native(x.dtype)
        if self.floating and x.itemsize < 4:
            self.dtype = dtypes.FLOAT32  # exact, and much faster to compare
        self.worst = worst(problem.op, self.dtype)
        # Equal values have equal bits, but for NaNs and zeros. Without those, which element won does not matter.
        self.locates = indices is not None or problem.skip_nan
        if self.floating and problem.op != "absmax" and not self.locates:
            arrays = [x, problem.cval.value[None]] if problem.cval else [x]
            self.locates = any(map(_has_nan_or_minus_zero, arrays))

    def compute(self, block: Block) -> np.ndarray:
        combine = self._first_best if self.locates else lambda a, b: (self.better(a[0], b[0]),)
        parts = (
            self.reduced(self._candidates(tile, axes), axes, combine)
            for tile, axes in self.halo_tiles(block, self.dtype, self.worst)
        )
        best, *located = functools.reduce(combine, parts)
        if not located:
            return self._as_element(best)
        flat_index = np.broadcast_to(located[0], best.shape)
        found = flat_index >= 0
        if self.problem.skip_nan:
            best = np.where(flat_index != _NOTHING, best, np.nan)
        values = self._as_element(best)
        if self.problem.cval and self.floating and self.problem.op != "absmax":
            values[flat_index == _CVAL] = self.problem.cval.value
        index: Any = -1
        if self.x.size:
            batch = np.ogrid[block][: self.first]
            position = (*batch, *unravel(np.maximum(flat_index, 0), self.x.shape[self.first :]))
            if self.floating and self.problem.op != "absmax":
                np.copyto(values, rounded(self.x[position], values.dtype), where=found)
            if self.indices is not None:
                index = sum(at * step for at, step in zip(position, self.problem.index_strides, strict=True))
        if self.indices is not None:
            self.indices[block] = np.where(found, index, -1)
        return values

    def _as_element(self, best: np.ndarray) -> np.ndarray:
        dtype = self.problem.accumulator
        if dtypes.is_float8(dtype) and dtype == dtypes.E5M2:
            return best.astype(dtype)  # so that an inf does not saturate
        return rounded(best, dtype)

    def _candidates(self, tile: np.ndarray, axes: Sequence[TileAxis]) -> Partial:
        """What to compare, and if needed each entry's index in C order over the pooled axes."""
        keys = tile
        if self.problem.op == "absmax":
            keys = np.abs(tile).view(f"u{tile.itemsize}") if tile.dtype.kind == "i" else np.abs(tile)
            if np.iscomplexobj(tile):
                keys[np.isnan(tile)] = np.nan  # np.abs prefers an infinite part
        if not self.locates:
            return (keys,)
        flat_index = np.zeros((1,) * self.first, np.int64)
        for axis in axes:
            outer, source = flat_index[..., None], axis.sources()
            flat_index = np.where((outer < 0) | (source < 0), _NOTHING, outer * axis.window.length + source)
        if self.problem.cval:
            flat_index[self.present(axes) & (flat_index < 0)] = _CVAL
        if self.problem.skip_nan:
            missing = np.isnan(tile)
            np.copyto(keys, self.worst, where=missing)
            flat_index = np.where(missing, _NOTHING, flat_index)
        return keys, flat_index

    def _first_best(self, a: Partial, b: Partial) -> Partial:
        best = self.better(a[0], b[0])
        beaten = best != a[0]
        if self.floating:
            beaten &= a[0] == a[0]  # a NaN is never beaten
        beaten |= a[1] == _NOTHING
        return best, a[1] + beaten * (b[1] - a[1])  # np.where branches, and these branches are unpredictable


def divide(total: np.ndarray, divisor: np.ndarray) -> None:
    """In place, and part by part: a complex division would spread an inf from one to the other."""
    for part in (total.real, total.imag) if np.iscomplexobj(total) else (total,):
        part /= divisor.astype(part.dtype)


def _has_nan_or_minus_zero(x: np.ndarray) -> bool:
    x = blocks.unbroadcast(x, x.ndim)
    lengths = blocks.shrink(x.shape, blocks.cached(1), order=blocks.memory_order(x))
    parts = (native(x[block]) for block in blocks.cut(blocks.whole(x.shape), lengths))
    minus_zero = 1 << (8 * x.itemsize - 1)
    return any(np.isnan(part).any() or (part.view(f"u{x.itemsize}") == minus_zero).any() for part in parts)


def unravel(flat_index: np.ndarray, shape: Shape) -> list[np.ndarray]:
    """`np.unravel_index`, several times as fast: NumPy vectorises a division by one number."""
    position = []
    for length in shape[:0:-1]:
        outer = flat_index // length
        position.append(flat_index - outer * length)
        flat_index = outer
    return [flat_index, *reversed(position)]
