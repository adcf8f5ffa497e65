"""GEMM and convolution: BLAS on blocks of im2col or on bands, or a pass for each tap where neither suits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._problem import dtypes
from .._problem.kept import Kept
from .._problem.problems import Fused, Product
from .._problem.views import Shape
from ..epilogue._evaluate import evaluate
from . import blocks, fft, filters, tiles
from .blocks import Block
from .rounding import native, rounded

_LONG_CHAIN = 8192  # in place of blocks.CHAIN for a handful of outputs, where short blocks would be all overhead
_FEW_OUTPUTS = 16
_PASS_OUTPUTS = 4096  # a pass for each tap repays Python's overhead from this many outputs
_WIDE_CHANNELS = 16  # from here im2col copies runs of channels; below, runs of pixels


class Multiplier:
    """A product with the choices made that do not depend on its values."""

    def __init__(self, problem: Product) -> None:
        self.problem, self.spectral, self.filtering = problem, fft.route(problem), filters.route(problem)
        self.floating = dtypes.kind(problem.accumulator) >= dtypes.REAL
        last = problem.epilogue.nodes[-1]
        self.plain = last.op == "acc" and last.dtype == problem.accumulator == problem.out.dtype

    def __call__(
        self,
        x: np.ndarray,
        w: np.ndarray,
        ds: Sequence[np.ndarray],
        numbers: Sequence[Any],
        out: np.ndarray,
        kept: Kept | None,
    ) -> None:
        for block, total in self._sums(x, w, kept):
            if self.plain:
                out[block] = total
            else:
                finish(self.problem, total, [blocks.part_of(d, block) for d in ds], numbers, out[block])
            del total  # so that the next block gets this memory, which is in the cache

    def _sums(self, x: np.ndarray, w: np.ndarray, kept: Kept | None) -> filters.Sums:
        """Each block of the result with its sums, which broadcast to it. Integers may come as floats that hold them."""
        problem, spectral, filtering = self.problem, self.spectral, self.filtering
        if spectral and self.floating:
            return spectral.sums(x, w, kept)
        if spectral and spectral.error_bound(_largest_term(problem, x, w)) < 0.5:
            return ((block, np.rint(total)) for block, total in spectral.sums(x, w))
        if filtering:
            dtype = problem.accumulator if self.floating else _blas_dtype(problem, x, w, filtering.depth)
            if dtype.kind != "i" or isinstance(filtering, filters.Correlate1d):
                return filtering.sums(x, w, dtype)
        return _general_sums(problem, *(blocks.unbroadcast(operand, problem.batch_rank) for operand in (x, w)))


def _general_sums(problem: Product, x: np.ndarray, w: np.ndarray) -> filters.Sums:
    one_channel = problem.windows and problem.channels == problem.columns == 1
    route = (_ByTaps if one_channel and problem.out.size >= _PASS_OUTPUTS else _ByMatrices)(problem, x, w)
    depth = blocks.whole(w.shape[problem.batch_rank + 1 :])
    for block in blocks.cut(blocks.whole(problem.out.shape), route.outputs):
        *batches, rows, columns = block
        if problem.is_symmetric and columns.start > rows.start:
            continue
        total = blocks.pairwise_sum(route.sum(block, k_tile) for k_tile in blocks.cut(depth, route.tile_k))
        if problem.is_symmetric and rows == columns:  # BLAS may sum the two halves in different orders
            total = np.where(np.tri(total.shape[-1], dtype=bool), total, total.mT)
        elif problem.is_symmetric:
            yield (*batches, columns, rows), total.mT
        yield block, total
        del total


def finish(
    problem: Fused, total: np.ndarray, ds: Sequence[np.ndarray], numbers: Sequence[Any], target: np.ndarray
) -> None:
    """The epilogue and the rounding, which are runs of pointwise passes and so want to stay in the cache."""
    acc = np.broadcast_to(total.astype(problem.accumulator, copy=False), target.shape)
    piece = blocks.cached(problem.accumulator.itemsize)
    lengths = blocks.shrink(target.shape, piece, order=blocks.memory_order(target))
    for part in blocks.cut(blocks.whole(target.shape), lengths):
        value = evaluate(problem.epilogue, acc[part], [native(blocks.part_of(d, part)) for d in ds], numbers)
        target[part] = rounded(np.atleast_1d(value), target.dtype)


class _ByTaps:
    """Depthwise and dilated filters: a shifted tile times one weight, for each tap."""

    def __init__(self, problem: Product, x: np.ndarray, w: np.ndarray) -> None:
        self.problem, self.x, self.w = problem, x, w
        first, itemsize = problem.batch_rank + 1, problem.accumulator.itemsize
        limit, cached = blocks.capacity(itemsize), blocks.cached(itemsize)
        self.tile_k = blocks.shrink(w.shape[first:], min(blocks.CHAIN, limit))

        def cost(lengths: Shape) -> int:
            tile = math.prod(lengths[:first]) * tiles.tile_size(problem.windows, lengths[first:-1], self.tile_k[:-1])
            return max(tile, math.prod(lengths) * (limit // cached))

        self.outputs = blocks.shrink(problem.out.shape, limit, cost, blocks.memory_order(x))
        self.order = blocks.loop_order(x, self.outputs)

    def sum(self, block: Block, k_tile: Block) -> np.ndarray:
        first, dtype = self.problem.batch_rank + 1, self.problem.accumulator
        axes = tiles.axes_of(self.problem.windows, block[first:-1], k_tile[:-1])
        tile = tiles.fetch(blocks.part_of(self.x, block[:first]), first, axes, dtype, self.order, self.problem.fill)
        shifted = tiles.unfolded(tile, first, axes)
        weights = blocks.part_of(self.w, (*block[: first - 1], block[-1], *k_tile))
        weights = np.expand_dims(weights, tuple(range(first, first + len(axes))))
        # Taps first, so that one tap's weights are contiguous.
        tap_axes = range(-1 - len(axes), -1)
        shifted, weights = (np.moveaxis(array, tap_axes, range(len(axes))) for array in (shifted, weights))
        weights = weights.astype(dtype, order="C")
        weights = weights.conj() if self.problem.conjugate_w else weights
        return blocks.pairwise_sum(shifted[tap] * weights[tap] for tap in np.ndindex(weights.shape[: len(axes)]))


class _ByMatrices:
    """A batched matrix product for each block."""

    def __init__(self, problem: Product, x: np.ndarray, w: np.ndarray) -> None:
        self.problem, self.x, self.w = problem, x, w
        rank, limit = problem.batch_rank, blocks.capacity(problem.accumulator.itemsize)
        chain = _LONG_CHAIN if problem.out.size <= _FEW_OUTPUTS else blocks.CHAIN
        self.tile_k = blocks.shrink(w.shape[rank + 1 :], min(chain, limit))
        depth = math.prod(self.tile_k)
        self.dtype = _blas_dtype(problem, x, w, depth)
        (columns,) = blocks.shrink([problem.columns], limit // max(depth, min(problem.rows, math.isqrt(limit))))

        def cost(lengths: Shape) -> int:
            rows = math.prod(lengths[rank:])
            return math.prod(lengths[:rank]) * max(rows * depth, columns * depth, rows * columns)

        if problem.is_symmetric:  # in square blocks
            (columns,) = blocks.shrink([columns], math.isqrt(limit))
            batches = blocks.shrink(problem.batch_shape, limit, lambda lengths: cost((*lengths, columns)))
            self.outputs = (*batches, columns, columns)
        else:
            self.outputs = (*blocks.shrink(problem.out.shape[:-1], limit, cost), columns)

    def sum(self, block: Block, k_tile: Block) -> np.ndarray:
        rank = self.problem.batch_rank
        weights = blocks.part_of(self.w, (*block[:rank], block[-1], *k_tile))
        right = self._matrices(weights, 1, by_rows=len(k_tile) > 1 or _lies_by_rows(weights))
        right = right.conj() if self.problem.conjugate_w else right
        total = blocks.blas_sums(np.matmul, self._left(block, k_tile), right.mT)
        total = total.astype(self.problem.accumulator, copy=False)
        return total.reshape(*total.shape[:rank], *blocks.shape_of(block[rank:]))

    def _left(self, block: Block, k_tile: Block) -> np.ndarray:
        first, windows = self.problem.batch_rank + 1, self.problem.windows
        x = blocks.part_of(self.x, block[:first])[..., k_tile[-1]]
        if not windows:
            return self._matrices(x, 1, _lies_by_rows(x))
        by_rows = x.shape[-1] >= _WIDE_CHANNELS
        order = list(range(x.ndim))
        if not by_rows:
            order.insert(first - 1, order.pop())
        axes = tiles.axes_of(windows, block[first:-1], k_tile[:-1])
        tile = tiles.fetch(x, first, axes, self.dtype, order, self.problem.fill)
        return self._matrices(tiles.unfolded(tile, first, axes), 1 + len(axes), by_rows)

    def _matrices(self, array: np.ndarray, row_axes: int, by_rows: bool) -> np.ndarray:
        """`array` as a batch of dense matrices, stored by rows or by columns, whichever is the cheaper copy."""
        rank = self.problem.batch_rank
        rows = math.prod(array.shape[rank : rank + row_axes])
        if by_rows:
            return np.require(array, self.dtype, ["C", "A"]).reshape(*array.shape[:rank], rows, -1)
        array = np.moveaxis(array, range(rank, rank + row_axes), range(-row_axes, 0))
        return np.require(array, self.dtype, ["C", "A"]).reshape(*array.shape[:rank], -1, rows).mT


def _lies_by_rows(matrices: np.ndarray) -> bool:
    return abs(matrices.strides[-1]) <= abs(matrices.strides[-2])


def _blas_dtype(problem: Product, x: np.ndarray, w: np.ndarray, depth: int) -> np.dtype:
    """What to multiply in. BLAS has no integers, but a float whose significand holds every partial sum is as good."""
    accumulator = problem.accumulator
    if dtypes.kind(accumulator) >= dtypes.REAL:
        return accumulator
    if x.itemsize == w.itemsize == 1 and depth * max(255, abs(problem.fill)) * 255 <= 2**24:
        return dtypes.FLOAT32
    largest = depth * _largest_term(problem, x, w)
    return dtypes.FLOAT32 if largest <= 2**24 else dtypes.FLOAT64 if largest <= 2**53 else accumulator


def _largest_term(problem: Product, x: np.ndarray, w: np.ndarray) -> float:
    return max(_magnitude(x), abs(problem.fill)) * _magnitude(w)


def _magnitude(array: np.ndarray) -> int:
    distinct = blocks.unbroadcast(array, array.ndim)
    return max(-int(distinct.min(initial=0)), int(distinct.max(initial=0)))
