"""Filters of one channel, which have no matrix of their own to give BLAS.

A run of outputs along one axis is a banded matrix times the input under that run. The band's zeros cost less than
a pass for each tap would, or an im2col that copied the input once for each.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from .._plan.family import ceil_div
from .._problem import dtypes
from .._problem.problems import Product, Window
from .._problem.views import Shape, contiguous_strides
from . import blocks, tiles
from .blocks import Block

Sums = Iterator[tuple[Block, np.ndarray]]

_MOST_COLUMNS = 16  # a larger bank is a matrix that BLAS takes as it is
_FILTER_OUTPUTS = 4096  # where samples have their own filters, each must repay a block's overhead
_UNROLLED_TAPS = 11  # up to here numpy.correlate has unrolled loops for floats, and then a BLAS call for each output
_SMALL_WORK = 2000  # outputs, for which those calls take less than building a band
_KEPT_BLOCKS = 16  # the geometry of this many is kept from call to call
_RUNS = (1, 2, 4, 8, 16, 32, 64, 128)
# In multiply-adds of a large matrix product: copying an element, starting to copy a row, and packing an operand.
_COPY, _ROW, _PACK = 4, 300, 12


class Correlate1d:
    """One signal between zeros and one short filter, by `numpy.correlate`."""

    def __init__(self, problem: Product) -> None:
        (self.window,), self.conjugate = problem.windows, problem.conjugate_w
        self.lead, self.depth = (slice(None),) * (problem.batch_rank + 1), problem.depth

    @staticmethod
    def takes(problem: Product) -> bool:
        window, *others = problem.windows
        alone = not others and problem.out.size == window.outputs and window.length
        plain = window.stride == window.dilation == 1 and window.boundary == "constant" and not problem.fill
        unrolled = window.taps <= _UNROLLED_TAPS and dtypes.kind(problem.accumulator) != dtypes.COMPLEX
        quick = unrolled or (window.outputs <= _SMALL_WORK and window.taps <= blocks.CHAIN)
        return bool(alone and plain and quick and max(window.left, window.right) < window.taps)

    def sums(self, x: np.ndarray, w: np.ndarray, dtype: np.dtype) -> Sums:
        window, step = self.window, blocks.cached(dtype.itemsize)
        x, w = x.reshape(-1), w.reshape(-1).astype(dtype)
        w = w.conj() if self.conjugate else w
        for start in range(0, window.outputs, step):
            stop = min(start + step, window.outputs)
            yield (*self.lead, slice(start, stop), slice(None)), _correlated(x, w, start - window.left, stop - start)


def _correlated(x: np.ndarray, w: np.ndarray, first: int, count: int) -> np.ndarray:
    """A column of `count` outputs, whose windows start at position `first`."""
    segment = x[max(first, 0) : first + count + len(w) - 1].astype(w.dtype, copy=False)
    mode: Literal["valid", "full"] = "valid" if len(segment) == count + len(w) - 1 else "full"
    skipped = 0 if mode == "valid" else len(w) - 1 + min(first, 0)
    total = blocks.blas_sums(lambda x, w: np.correlate(x, w.conj(), mode), segment, w)  # NumPy conjugates w too
    return total[skipped : skipped + count, None]


class _Band(NamedTuple):
    """Runs of `run` outputs along x's `axis`. If that is x's innermost, the band multiplies rows, else columns."""

    axis: int
    run: int
    by_rows: bool


class _Strided(NamedTuple):
    """A view of a contiguous array, with strides in elements."""

    shape: Shape
    steps: Shape

    def of(self, array: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, array.dtype, array, 0, [step * array.itemsize for step in self.steps])


class _BandProduct:
    """The matrix product for a block of outputs and a block of taps: its shapes and strides."""

    def __init__(self, problem: Product, band: _Band, order: list[int], block: Block, k_tile: Block) -> None:
        self.problem, self.by_rows, self.order = problem, band.by_rows, order
        self.first = first = problem.batch_rank + 1
        self.samples = block[:first]
        self.weights: tuple[Any, ...] = (*(part.start for part in block[: first - 1]), ..., *k_tile, 0)
        self.kept: tuple[Any, ...] = (*blocks.whole(blocks.shape_of(block[:-1])), ...)
        start, along = block[band.axis].start, band.axis - first
        runs = ceil_div(block[band.axis].stop - start, band.run)
        block = (*block[: band.axis], slice(start, start + runs * band.run), *block[band.axis + 1 : -1])
        self.axes = tiles.axes_of(problem.windows, block[first:], k_tile)
        self.copies = tiles.copies(first, self.axes)
        banded, outputs, taps = self.axes[along], blocks.shape_of(block), blocks.shape_of(k_tile)
        lengths = (*outputs[:first], *(len(axis.positions) for axis in self.axes))
        self.stored, self.unordered = tuple(lengths[axis] for axis in order), _inverse(order)
        steps = [contiguous_strides(self.stored, 1)[position] for position in self.unordered]

        # Each of these is a list of (length, step) in the tile.
        strides = [1] * first + [axis.stride for axis in self.axes]
        rest = [(outputs[axis], steps[axis] * strides[axis]) for axis in order if axis != band.axis]
        others = [
            (axis.taps, step * axis.dilation)
            for position, (axis, step) in enumerate(zip(self.axes, steps[first:], strict=True))
            if position != along
        ]
        hop, span, step = band.run * banded.stride, (band.run - 1) * banded.stride + banded.taps, steps[band.axis]
        across = math.prod(taps) // banded.taps
        other_axes = [axis for axis in order if axis != band.axis]
        self.matrix = band.run * problem.columns, span * across
        tap_steps = [*contiguous_strides(taps[:along] + taps[along + 1 :], span if band.by_rows else 1)]
        tap_steps.insert(along, 1 if band.by_rows else across)
        row_steps = problem.columns * span * across + banded.stride * tap_steps[along], span * across
        self.diagonals = _Strided((band.run, problem.columns, *taps), (*row_steps, *tap_steps))
        if band.by_rows:
            self.unfolded = _Strided(*zip(*rest, (runs, hop * step), *others, (span, step), strict=True))
            result = [*other_axes, band.axis, len(order)]
        else:
            self.unfolded = _Strided(*zip((lengths[band.axis], step), *others, *rest, strict=True))
            width = math.prod(length for length, _ in rest)
            self.overlapping = _Strided((runs, span * across, width), (hop * across * width, width, 1))
            result = [band.axis, len(order), *other_axes]
        self.result, self.canonical = [(*outputs, problem.columns)[axis] for axis in result], _inverse(result)

    def sum(self, x: np.ndarray, w: np.ndarray, dtype: np.dtype) -> np.ndarray:
        x, w, fill = x[self.samples], w[self.weights], self.problem.fill
        w = w.conj() if self.problem.conjugate_w else w
        if self.copies is None:
            tile = tiles.fetch(x, self.first, self.axes, dtype, self.order, fill).transpose(self.order)
        else:
            tile = np.empty(self.stored, dtype)
            tiles.copy(x, tile.transpose(self.unordered), self.copies, fill)
        if self.problem.accumulator.kind == "i" or np.isfinite(tile).all():
            total = self._by_band(tile, w)
            if not blocks.has_complex_nan(total):
                return total[self.kept]
        return self._by_taps(tile.transpose(self.unordered), w.astype(dtype))[self.kept]

    def _by_band(self, tile: np.ndarray, w: np.ndarray) -> np.ndarray:
        matrix = np.zeros(self.matrix, tile.dtype)
        self.diagonals.of(matrix)[...] = w
        data = np.ascontiguousarray(self.unfolded.of(tile))
        total = data.reshape(-1, self.matrix[1]) @ matrix.T if self.by_rows else matrix @ self.overlapping.of(data)
        return total.reshape(self.result).transpose(self.canonical)

    def _by_taps(self, tile: np.ndarray, w: np.ndarray) -> np.ndarray:
        """The band's zeros would carry a NaN or an inf to outputs that do not read it."""
        shifted = tiles.unfolded(tile, self.first, self.axes)
        total = np.empty_like(shifted[..., *[0] * len(self.axes), None], shape=(*shifted.shape[: tile.ndim], len(w)))
        for column, taps in enumerate(w):
            total[..., column] = blocks.pairwise_sum(shifted[..., *tap] * taps[tap] for tap in np.ndindex(taps.shape))
        return total


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class Banded:
    """Any stride and boundary, and any dilation but along the band."""

    def __init__(self, problem: Product, per_sample: list[int], order: list[int], tile_k: Shape, band: _Band) -> None:
        self.problem, self.order, self.tile_k, self.band = problem, order, tile_k, band
        self.depth = math.prod(tile_k)
        self._is_split = self.depth < problem.depth
        first = problem.batch_rank + 1
        along = band.axis - first
        window, across = problem.windows[along], self.depth // tile_k[along]
        shape = [1 if axis in per_sample else length for axis, length in enumerate(problem.out.shape[:-1])]
        shape[band.axis] = ceil_div(shape[band.axis], band.run)
        limit = blocks.capacity(problem.accumulator.itemsize) // 2
        least = min(shape[band.axis], ceil_div(4 * tile_k[along], band.run))  # fewer runs would be mostly halo

        def cost(lengths: Shape) -> int:
            outputs = [*lengths]
            outputs[band.axis] = (runs := max(lengths[band.axis], least)) * band.run
            tile = math.prod(outputs[:first]) * tiles.tile_size(problem.windows, outputs[first:], tile_k)
            count = math.prod(outputs)
            copies, run = (runs, band.run) if band.by_rows else (1, runs * band.run)
            reads = copies * _span(window, run, tile_k[along])
            return max(tile, count // outputs[band.axis] * reads * across, 4 * count * problem.columns)

        lengths = [*blocks.shrink(shape, limit, cost, order)]
        lengths[band.axis] = max(lengths[band.axis], least) * band.run
        self.outputs = (*lengths, problem.columns)
        counts = zip((*problem.out.shape, *problem.w.shape[first:-1]), (*self.outputs, *tile_k), strict=True)
        few = math.prod(ceil_div(length, step) for length, step in counts) <= _KEPT_BLOCKS
        # Windows that leave gaps need arrays of indices, which are too large to keep.
        dense = all(window.stride == window.dilation == 1 for window in problem.windows)
        self._kept = [(block, [*products]) for block, products in self._blocks()] if few and dense else None

    def _blocks(self) -> Iterator[tuple[Block, Iterator[_BandProduct]]]:
        taps = blocks.whole([window.taps for window in self.problem.windows])
        for block in blocks.cut(blocks.whole(self.problem.out.shape), self.outputs):
            product = functools.partial(_BandProduct, self.problem, self.band, self.order, block)
            yield block, map(product, blocks.cut(taps, self.tile_k))

    def sums(self, x: np.ndarray, w: np.ndarray, dtype: np.dtype) -> Sums:
        x = x[..., 0]
        for block, products in self._kept or self._blocks():
            if self._is_split:  # floats that hold each part of an integer sum may not hold the whole
                accumulator = self.problem.accumulator
                partials = (product.sum(x, w, dtype).astype(accumulator, copy=False) for product in products)
                yield block, blocks.pairwise_sum(partials)
            else:
                (product,) = products
                yield block, product.sum(x, w, dtype)


def _span(window: Window, outputs: int, taps: int) -> int:
    return (outputs - 1) * min(window.stride, taps) + taps


def _cost(problem: Product, order: list[int], tile_k: Shape, band: _Band) -> float:
    """For each output, in multiply-adds."""
    along = band.axis - problem.batch_rank - 1
    window, taps = problem.windows[along], tile_k[along]
    across, rows = math.prod(tile_k) // taps, band.run * problem.columns
    depth, waste = across * _span(window, band.run, taps), 1 + -window.outputs % band.run / window.outputs
    if band.by_rows:
        copying = (depth * _COPY + across * _ROW) / rows
    else:
        copying = across * min(window.stride, taps) * (_COPY + _ROW / problem.out.shape[order[-1]]) / problem.columns
    building = depth * rows * _PACK / problem.out.size
    return waste * (depth * (1 + _PACK / rows) + copying) + building


@functools.lru_cache(maxsize=256)
def route(problem: Product) -> Correlate1d | Banded | None:
    """The quicker route for `problem`, or `None` if it is better left to im2col or to a pass for each tap.

    Each has `depth`, the most terms that it sums at once.
    """
    if not problem.windows or problem.channels != 1 or problem.columns >= _MOST_COLUMNS or not problem.x.size:
        return None
    if Correlate1d.takes(problem):
        return Correlate1d(problem)
    first, shape = problem.batch_rank + 1, problem.out.shape[:-1]
    per_sample = [axis for axis in range(first - 1) if shape[axis] > 1 and problem.w.strides[axis]]
    order = blocks.loop_order(problem.x.arranged(range(len(shape))), shape)
    filter_count = math.prod(shape[axis] for axis in per_sample)
    if per_sample and (order[-1] in per_sample or problem.out.size < _FILTER_OUTPUTS * filter_count):
        return None
    tile_k = blocks.shrink(problem.w.shape[first:-1], min(blocks.CHAIN, blocks.capacity(problem.accumulator.itemsize)))
    bands = [
        _Band(axis, run, axis == order[-1])
        for axis, window in enumerate(problem.windows, first)
        for run in _RUNS
        if window.dilation == 1 < window.taps
    ]
    best = min(bands, key=functools.partial(_cost, problem, order, tile_k), default=None)
    return best and Banded(problem, per_sample, order, tile_k, best)
