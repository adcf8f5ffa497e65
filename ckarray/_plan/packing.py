"""The packing kernel (cuda_src/kernels/pack.cu): one pass that aligns, transposes, pads or splits an operand."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._problem.dtypes import BOOL, FLOAT32
from .._problem.problems import Product, Window
from .._problem.program import Program
from .._problem.views import VECTOR_BYTES, Shape, View, merge_axes
from .arguments import Axes, boundary_names, config_struct, index_type
from .family import MAX_BLOCKS, ceil_div, round_up
from .gather import gather
from .steps import Address, Argument, Kernel, Launch
from .target import LINE_BYTES
from .workspace import Workspace

_THREADS = 256
_SMALL_BYTES = 1 << 20
_TILE_ELEMENTS = {1: 8192, 2: 4096, 4: 2048, 8: 1024, 16: 512}  # by item size: 8 KB in flight for each block


def _array(workspace: Workspace, dtype: np.dtype, shape: Shape, order: Sequence[int]) -> View:
    """A small one is read again and again, so its lines are padded until no box lies across two cache lines."""
    padded, line_bytes = [*shape], shape[order[-1]] * dtype.itemsize
    if math.prod(shape) * dtype.itemsize <= _SMALL_BYTES:
        padded[order[-1]] = round_up(line_bytes, min(1 << (line_bytes - 1).bit_length(), LINE_BYTES)) // dtype.itemsize
    return replace(workspace.array(dtype, tuple(padded), order, pad_lines=True), shape=shape)


def aligned(view: View, order: Sequence[int], workspace: Workspace, summary: str) -> tuple[View, Launch]:
    """A copy with its axes in `order`, whose runs of the last of them start on vectors. What was broadcast stays so."""
    source = view.without_broadcast()
    packed = _array(workspace, view.dtype, source.shape, order)
    return packed.broadcast_to(view.shape), _launch(_bits(source.arranged(order)), packed.arranged(order), summary)


def _bits(view: View) -> View:
    """Types of one size share a kernel, but for bools, whose bytes it changes."""
    shares = view.dtype.itemsize <= 8 and view.dtype != BOOL
    return replace(view, dtype=np.dtype(f"u{view.dtype.itemsize}")) if shares else view


def padded(x: View, pads: tuple[Window, ...], order: Sequence[int], workspace: Workspace) -> tuple[View, Launch]:
    """The same for (groups, images, *space, channels), through windows of one tap. `order` keeps the pixels' order."""
    source = _bits(replace(x, shape=(x.without_broadcast().shape[0], *x.shape[1:])))
    packed = workspace.array(x.dtype, (*source.shape[:2], *(w.outputs for w in pads), x.shape[-1]), order, True)
    target = packed.merged(1, packed.ndim - 1)
    assert target is not None
    # The kernel reads x as the general one would for a product with these windows.
    one = source.arranged((None,) * x.ndim)
    identity = Program.identity(FLOAT32)
    reads = Product(
        x=source.arranged((None, *range(1, x.ndim))),
        w=one,
        out=packed.arranged((None, *range(1, x.ndim))),
        windows=pads,
        accumulator=FLOAT32,
        epilogue=identity,
    )
    lines = replace(source, shape=target.shape, strides=(source.strides[0], 0, source.strides[-1]))
    return packed.broadcast_to((x.shape[0], *packed.shape[1:])), _launch(lines, target, "pads an operand", reads=reads)


def in_tf32(w: View, batch_rank: int, planes: int, conjugate: bool, workspace: Workspace) -> tuple[View, Launch]:
    """float32 or complex64 filters as real ones, with the axes (batch, lines, taps, planes, terms)."""
    reals, first = w.dtype.itemsize // FLOAT32.itemsize, batch_rank + 1
    source = replace(w, shape=(*w.without_broadcast().shape[:batch_rank], *w.shape[batch_rank:]))
    lines, inner = reals * w.shape[batch_rank], (*w.shape[first:-1], planes, reals * w.shape[-1])
    packed = _array(workspace, FLOAT32, (*source.shape[:batch_rank], lines, *inner), range(w.ndim + 1))
    blocks = packed.split(batch_rank, w.shape[batch_rank])
    target = blocks.arranged((*range(first), *range(first + 1, blocks.ndim - 2), -1))
    summary = "splits an operand into TF32 parts" if planes > 1 else "rounds an operand to TF32"
    launch = _launch(source, target, summary, planes, conjugate, (packed.strides[-2], blocks.strides[first]))
    return packed.broadcast_to((*w.shape[:batch_rank], lines, *inner)), launch


def _launch(
    source: View,
    target: View,
    summary: str,
    planes: int = 0,
    conjugate: bool = False,
    steps: tuple[int, int] = (0, 0),
    reads: Product | None = None,
) -> Launch:
    """The target's last axis is contiguous. The other one of a tile is the source's nearest to contiguous.

    With `reads`, the views are (groups, lines, terms), and a line is a row of that product.
    """
    outer = merge_axes(source.shape[:-1], [source.strides[:-1], target.strides[:-1]])
    terms, term_step, itemsize = source.shape[-1], source.strides[-1], source.dtype.itemsize
    nearest = min(outer, key=lambda axis: abs(axis[1][0]))
    transposes = terms == 1 or (nearest[0] >= 8 and abs(nearest[1][0]) < abs(term_step))
    line_axis = nearest if transposes else max(outer)
    if reads:
        outer = [(source.shape[a], (source.strides[a], target.strides[a])) for a in (0, 1)]
        line_axis, transposes = outer[1], abs(reads.x.strides[-2]) < abs(term_step)
    lines, line_steps = line_axis
    outer.remove(line_axis)
    elements = _TILE_ELEMENTS[itemsize]
    longest = (128 // itemsize if transposes else 512) * (elements // 512 if lines == 1 else 1)
    tile_terms = min(max(1 << (terms - 1).bit_length(), VECTOR_BYTES // itemsize), longest, elements)
    tile_lines = elements // tile_terms

    axes = [(length, *strides, 0, 0) for length, strides in outer]
    axes.append((ceil_div(lines, tile_lines), *(tile_lines * step for step in line_steps), tile_lines, 0))
    axes.append((ceil_div(terms, tile_terms), tile_terms * term_step, tile_terms * itemsize, 0, tile_terms))
    lengths, *moves = zip(*axes, strict=True)
    tile_axes, tiles = Axes(lengths, moves), int(np.prod(lengths))
    overhang = tile_lines * max(map(abs, line_steps)) + tile_terms * abs(term_step)
    windows, (ranks, words) = (reads.windows, gather(reads)) if reads else ((), ({"row_rank": 1}, [0]))
    config = config_struct(
        ["operand/window.cuh", "tile/numbers.cuh"],
        Index=index_type(
            (source, target, *([reads.x] if reads else ())), windows, source.span[1] - source.span[0] + overhang
        ),
        Boundaries=boundary_names(windows),
        row_rank=ranks["row_rank"],
        Element=source.dtype,
        tile_lines=tile_lines,
        tile_terms=tile_terms,
        transposes=transposes,
        planes=planes,
        conjugate=conjugate,
        tile_rank=tile_axes.rank,
    )
    sizes = tiles, lines, terms, line_steps[0], term_step, line_steps[1], *steps
    arguments: tuple[Argument, ...] = (Address.of(source), Address.of(target), *sizes, *tile_axes.words, *words)
    return Launch(
        Kernel("pack", config),
        min(tiles, MAX_BLOCKS),
        _THREADS,
        arguments,
        summary=f"{summary}, an extra pass over memory",
    )
