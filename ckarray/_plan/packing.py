"""The packing kernel (cuda_src/kernels/pack.cu): one pass that aligns, transposes, pads or slices an operand."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._problem.dtypes import BOOL, FLOAT32
from .._problem.problems import Product, Window
from .._problem.program import Program
from .._problem.views import VECTOR_BYTES, Shape, View, merge_axes
from .arguments import Axes, Record, boundary_names, config_struct, index_type, launch
from .family import MAX_BLOCKS, ceil_div, round_up
from .gather import gather
from .schemes import Scheme
from .steps import Address, Launch
from .target import LINE_BYTES
from .workspace import Workspace

_THREADS = 256
_STEP_BYTES = 32  # of each slice, along K
_SMALL_BYTES = 1 << 20
_TILE_ELEMENTS = {1: 8192, 2: 4096, 4: 2048, 8: 1024, 16: 512}  # by item size: 8 KB in flight for each block


class Copy(NamedTuple):
    """One pass, which a cost model can weigh before its launch is built. `packed` then stands for the operand."""

    packed: View
    source: View
    target: View  # contiguous along its last axis, K. The source has the same axes before that, and K as all the rest
    summary: str
    scheme: Scheme | None = None
    conjugate: bool = False
    peaks: View | None = None  # with the target's axes before K, if the scheme scales
    imaginary_step: int = 0
    reads: Product | None = None  # with this the views are (groups, rows, K), and a row is one of that product's

    def launch(self) -> Launch:
        """A tile's other axis is the source's nearest to contiguous."""
        source, target, reads = self.source, self.target, self.reads
        scheme, last = self.scheme, target.ndim - 1
        steps = source.strides[:last], target.strides[:last], self.peaks.strides if self.peaks else (0,) * last
        outer, depth_axes = merge_axes(source.shape[:last], steps), Axes(source.shape[last:], [source.strides[last:]])
        depth, k_step, itemsize = math.prod(source.shape[last:]), source.strides[-1], source.dtype.itemsize
        # The bytes of the source and of the target that make the shortest tile.
        least_bytes, made_bytes = _step_bytes(scheme) if scheme else (VECTOR_BYTES, VECTOR_BYTES)
        nearest = min(outer, key=lambda axis: abs(axis[1][0]))
        transposes = depth == 1 or (nearest[0] >= 8 and abs(nearest[1][0]) < abs(k_step))
        row_axis = nearest if transposes else max(outer)
        if reads:
            outer = [(source.shape[a], (source.strides[a], target.strides[a], 0)) for a in (0, 1)]
            row_axis, transposes = outer[1], abs(reads.x.strides[-2]) < abs(k_step)
        rows, row_steps = row_axis
        outer.remove(row_axis)
        elements = _TILE_ELEMENTS[itemsize]
        longest = (LINE_BYTES // itemsize if transposes else 512) * (elements // 512 if rows == 1 else 1)
        tile_k = min(max(1 << (depth - 1).bit_length(), least_bytes // itemsize), longest, elements)
        tile_rows = elements // tile_k

        axes = [(length, *strides, 0, 0) for length, strides in outer]
        axes.append((ceil_div(rows, tile_rows), *(tile_rows * step for step in row_steps), tile_rows, 0))
        axes.append((ceil_div(depth, tile_k), 0, tile_k * itemsize // least_bytes * made_bytes, 0, 0, tile_k))
        lengths, *tile_steps = zip(*axes, strict=True)
        tile_axes, tiles = Axes(lengths, tile_steps), math.prod(lengths)
        reach = source.span[1] - source.span[0] + tile_rows * max(map(abs, row_steps)) + tile_k * abs(k_step)
        windows, (ranks, padded) = (reads.windows, gather(reads)) if reads else ((), ({}, 0))
        config = config_struct(
            ["operand/window.cuh", "tile/numbers.cuh", *(["tile/slicing.cuh"] if scheme else [])],
            Index=index_type((source, self.packed.without_broadcast(), *([reads.x] if reads else ())), windows, reach),
            Boundaries=boundary_names(windows),
            Element=source.dtype,
            tile_rows=tile_rows,
            tile_k=tile_k,
            transposes=transposes,
            Slicing=scheme.slicing if scheme else "void",
            slices=scheme.slices if scheme else 1,
            word_terms=scheme.word_terms if scheme else 1,
            is_scaled=bool(self.peaks),
            conjugate=self.conjugate,
            tile_rank=tile_axes.rank,
            depth_rank=depth_axes.rank,
            **ranks,
        )
        arguments: Record = {
            "source": Address.of(source),
            "peaks": Address.of(self.peaks) if self.peaks else 0,
            "target": Address.of(target),
            "tiles": tiles,
            "rows": rows,
            "depth": depth,
            "source_row_step": row_steps[0],
            "target_row_step": row_steps[1],
            "peak_row_step": row_steps[2],
            "imaginary_step": self.imaginary_step,
            "tile_axes": tile_axes,
            "depth_axes": depth_axes,
            "padded": padded,
        }
        summary = f"{self.summary}, an extra pass over memory"
        return launch("pack", config, arguments, blocks=min(tiles, MAX_BLOCKS), threads=_THREADS, summary=summary)


def _step_bytes(scheme: Scheme) -> tuple[int, int]:
    """Of the float32 values in one wgmma's K, and of their slices."""
    return _STEP_BYTES * scheme.word_terms, _STEP_BYTES * scheme.slices


def _array(workspace: Workspace, dtype: np.dtype, shape: Shape, order: Sequence[int]) -> View:
    """A small one is read again and again, so its rows are padded until no TMA box lies across two cache lines."""
    padded, row_bytes = [*shape], shape[order[-1]] * dtype.itemsize
    if math.prod(shape) * dtype.itemsize <= _SMALL_BYTES:
        padded[order[-1]] = round_up(row_bytes, min(1 << (row_bytes - 1).bit_length(), LINE_BYTES)) // dtype.itemsize
    return replace(workspace.array(dtype, tuple(padded), order, pad_lines=True), shape=shape)


def _bits(view: View) -> View:
    """Types of one size share a kernel, but for bools, whose bytes it changes."""
    shares = view.dtype.itemsize <= 8 and view.dtype != BOOL
    return replace(view, dtype=np.dtype(f"u{view.dtype.itemsize}")) if shares else view


def aligned_copy(view: View, order: Sequence[int], workspace: Workspace, summary: str = "packs an operand") -> Copy:
    """With its axes in `order`, and each run of the last of them starting on a vector. What was broadcast stays so."""
    source = view.without_broadcast()
    packed = _array(workspace, view.dtype, source.shape, order)
    return Copy(packed.broadcast_to(view.shape), _bits(source.arranged(order)), packed.arranged(order), summary)


def padded_copy(x: View, pads: tuple[Window, ...], order: Sequence[int], workspace: Workspace) -> Copy:
    """The same for (groups, images, *space, channels), through windows of one tap. `order` keeps the pixels' order."""
    source = _bits(replace(x, shape=(x.without_broadcast().shape[0], *x.shape[1:])))
    packed = workspace.array(x.dtype, (*source.shape[:2], *(w.outputs for w in pads), x.shape[-1]), order, True)
    target = packed.merged(1, packed.ndim - 1)
    assert target is not None
    # The kernel reads x as the general one would for a product with these windows.
    reads = Product(
        x=source.arranged((None, *range(1, x.ndim))),
        w=source.arranged((None,) * x.ndim),
        out=packed.arranged((None, *range(1, x.ndim))),
        windows=pads,
        accumulator=FLOAT32,
        epilogue=Program.identity(FLOAT32),
    )
    rows = replace(source, shape=target.shape, strides=(source.strides[0], 0, source.strides[-1]))
    return Copy(packed.broadcast_to((x.shape[0], *packed.shape[1:])), rows, target, "pads an operand", reads=reads)


def sliced_copy(
    w: View, batch_rank: int, k_rank: int, scheme: Scheme, conjugate: bool, peaks: View | None, workspace: Workspace
) -> Copy:
    """float32 or complex64 filters as real slices: (batch, rows, taps, K), where K is w's last `k_rank` axes.

    `peaks` has the axes (batch, rows).
    """
    reals, first, last = w.dtype.itemsize // FLOAT32.itemsize, batch_rank + 1, w.ndim - k_rank
    source = replace(w, shape=(*w.without_broadcast().shape[:batch_rank], *w.shape[batch_rank:]))
    step_bytes, made_bytes = _step_bytes(scheme)
    k = ceil_div(math.prod(w.shape[last:]) * w.dtype.itemsize, step_bytes) * made_bytes // scheme.slice_dtype.itemsize
    matrix = reals * w.shape[batch_rank], *w.shape[first:last], k
    packed = _array(workspace, scheme.slice_dtype, (*source.shape[:batch_rank], *matrix), range(last + 1))
    pairs = packed.split(batch_rank, w.shape[batch_rank])
    return Copy(
        packed.broadcast_to((*w.shape[:batch_rank], *matrix)),
        source,
        pairs.arranged((*range(first), *range(first + 1, pairs.ndim))),
        f"slices an operand for {scheme.name}",
        scheme,
        conjugate,
        peaks and peaks.arranged((*range(first), *[None] * (last - first))),
        imaginary_step=pairs.strides[first],
    )
