"""The kernel for groups of one or a few channels (cuda_src/kernels/narrow_groups.cu): its configs and its launch."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..._problem.adjoint import Adjoint
from ..._problem.problems import Problem, Product
from ..._problem.views import VECTOR_BYTES, Shape, contiguous_strides
from ..arguments import Axes, config_struct, divisor, index_type, only
from ..family import MAX_BLOCKS, Config, Varied, ceil_div, round_up
from ..output import Output
from ..steps import Address, Argument, Kernel, Launch, Step
from ..target import Target
from ..workspace import Workspace
from . import cost
from .axes import Arrangement, arrangement
from .patch import BandedPatch, Patch
from .tiling import Tiling, even_tile

_WIDTHS = {1, 2, 4, 8}  # of a group, in and out
_PATCHES = {1: (4, 7), 2: (3, 4, 7), 4: (1, 2, 3, 4, 5), 7: (3, 4), 8: (1, 2, 3, 4), 16: (1,)}  # columns by rows
_BANDED_PATCHES = {4: (4, 8), 7: (4, 8)}
_SLAB_BYTES = (16, 32, 64, 128, 320)  # of a pixel
_BRICK_BYTES = (10 << 10, 16 << 10, 24 << 10, 34 << 10, 48 << 10, 66 << 10, 96 << 10)
_THREADS = (128, 256)
_MOST_TERMS = 1024  # of a sum, which is one chain
_MOST_STEP = 32  # of a stride or a dilation


@dataclass(frozen=True)
class Narrow(Varied):
    route = "narrow groups on the brick"

    groups: int  # of a thread's patch, like the rows and the columns
    rows: int
    columns: int
    lanes: int
    tile: Shape  # in patches
    threads: int
    banded: bool  # on the tensor cores

    def _tiling(self, problem: Product | Adjoint) -> Tiling:
        seen = arrangement(problem)
        assert seen
        return _tiling(self, seen)

    @staticmethod
    def every(problem: Problem, target: Target) -> Iterator[Varied]:
        return candidates(problem, target)

    def refitted(self, problem: Product | Adjoint, target: Target) -> Iterator[Config]:
        seen = arrangement(problem)
        assert seen
        for patch in _patches(seen, self.banded) if not self.banded or BandedPatch.takes(seen) else ():
            if (patch.groups, patch.rows, patch.columns) == (self.groups, self.rows, self.columns):
                yield from (
                    _tiled(patch, self.lanes, _BRICK_BYTES, _THREADS, target) if self.lanes in _lanes(patch) else ()
                )

    def cycles(self, problem: Product | Adjoint, target: Target) -> float:
        return cost.cycles(self._tiling(problem), target)

    def steps(self, problem: Product | Adjoint, target: Target, workspace: Workspace) -> list[Step]:
        return [_launch(self._tiling(problem))]


@functools.lru_cache(maxsize=256)
def _patch(seen: Arrangement, groups: int, rows: int, columns: int, banded: bool) -> Patch:
    return (BandedPatch if banded else Patch)(seen, groups, rows, columns)


@functools.lru_cache(maxsize=1024)
def _tiling(config: Narrow, seen: Arrangement) -> Tiling:
    patch = _patch(seen, config.groups, config.rows, config.columns, config.banded)
    return Tiling(patch, config.lanes, config.tile, config.threads)


def _tile_axes(tiling: Tiling) -> Axes:
    """From a block's number to its offsets in x and w, and its first vector, layer, plane, row and column."""
    seen, lanes, images = tiling.seen, tiling.lanes, tiling.seen.x.shape[1]
    x_step, w_step = (lanes * tiling.patch.groups * view.strides[0] for view in (seen.x, seen.w))
    # Each: its length, and the seven steps.
    axes: list[Shape] = [
        (ceil_div(tiling.vectors, lanes), x_step, w_step, lanes, images * seen.planar, 0, 0, 0),
        (images, seen.x.strides[1], 0, 0, 1, 0, 0, 0),
    ]
    x_steps = [*seen.x.strides[:2]]
    for axis, (sweep, count, size) in enumerate(zip(seen.sweeps, tiling.grid, tiling.outputs, strict=True)):
        axes += [(count, *only(4 + axis, size * sweep.gap, 7)), (sweep.gap, *only(4 + axis, 1, 7))]
        x_steps += [seen.x.strides[2 + axis]] * 2
    # In x's order, so that blocks that run together read neighbouring lines, and meet in L2.
    lengths, *steps = zip(*(axes[at] for at in sorted(range(len(axes)), key=lambda at: -abs(x_steps[at]))), strict=True)
    rank = 1 + (tiling.vectors > lanes) + len(seen.problem.windows) + sum(sweep.gap > 1 for sweep in seen.sweeps)
    return Axes(lengths, steps, least_rank=rank)


def _tap_axes(tiling: Tiling) -> Axes:
    """From a slab's taps, in w's order, to offsets in w and in shared memory."""
    patch, w = tiling.patch, tiling.seen.w
    terms = w.arranged((5, 2, 3, 4) if tiling.seen.planar else (2, 3, 4, 5))
    vectors = tiling.lanes, patch.groups, w.shape[1]
    in_w = patch.groups * w.strides[0], *w.strides[:2], *terms.strides
    in_shared = *contiguous_strides(vectors, patch.tap_bytes), *contiguous_strides(terms.shape, tiling.term_bytes)
    return Axes((*vectors, *terms.shape), [in_w, in_shared])


def _launch(tiling: Tiling) -> Launch:
    patch, seen, brick = tiling.patch, tiling.seen, tiling.brick
    problem, sweeps, results = seen.problem, patch.sweeps, seen.results
    output = Output(results, 1 + seen.planar, problem.accumulator, problem.epilogue, 1 + seen.planar)
    tiles, taps = _tile_axes(tiling), _tap_axes(tiling)
    padded = sum((abs(s.left) + abs(s.reach)) * abs(step) for s, step in zip(sweeps, seen.x.strides[2:5], strict=True))
    index = index_type((seen.x, seen.w, *results), sweeps, padded + seen.x.span[1] - seen.x.span[0])
    steps = [[view.strides[axis] * (view.shape[axis] > 1) for view in results] for axis in (-4, -3, -2)]
    whole = results[0].holds_vectors(-1, patch.store_width)
    config = config_struct(
        [patch.engine[0]],
        Index=index,
        X=problem.x.dtype,
        W=problem.w.dtype,
        Taps=tuple(sweep.taps for sweep in sweeps),
        Strides=tuple(sweep.stride for sweep in sweeps),
        Dilations=tuple(sweep.dilation for sweep in sweeps),
        Spreads=tuple(sweep.spread for sweep in sweeps),
        Phases=tuple(sweep.phase for sweep in sweeps),
        VariesDown=tuple(map(bool, steps[1])),
        VariesByPart=tuple(map(bool, steps[2])),
        conjugate_w=problem.conjugate_w,
        dense_out=results[0].is_dense(-1),
        piece_width=math.gcd(patch.store_width, VECTOR_BYTES // problem.out.dtype.itemsize if whole else 1),
        taps_in_flight=next((n for n in (1, 2) if tiling.terms * tiling.lanes * patch.outputs <= 128 * n), 4),
        tile_rank=tiles.rank,
        tap_rank=taps.rank,
        **{name: getattr(seen, name) for name in ("planar", "channels", "filters")},
        **{name: getattr(patch, name) for name in ("groups", "rows", "columns", "breadth")},
        **{name: getattr(patch, name) for name in ("unrolled_rows", "whole_words", "most_threads")},
        **{name: getattr(tiling, name) for name in ("lanes", "term_bytes", "taps_bytes")},
    )
    stretch = tiling.tile[2] * tiling.patch_bytes
    arguments: list[Argument] = [Address.of(seen.w), tiling.vectors, tiling.terms * patch.outputs]
    arguments += [math.prod(tiling.tile), tiling.items, *(sweep.outputs for sweep in sweeps)]
    arguments += [stretch if seen.one_line else brick.pitches[2], *divisor(tiling.tile[2]), *divisor(tiling.tile[1])]
    arguments += [*tiles.words, *taps.words, *itertools.chain(*steps), *brick.arguments(), *output.arguments()]
    config += f"template <class C, class I, class S>\nusing Patch = {patch.engine[1]}<C, I, S>;\n"
    text = config + brick.source.declaration(seen.one_line) + output.declaration(index, patch.store_width)
    return Launch(
        Kernel("narrow_groups", text),
        blocks=tiling.blocks,
        threads=tiling.threads,
        arguments=tuple(arguments),
        shared_bytes=tiling.shared_bytes,
        summary=f"tile {'x'.join(map(str, tiling.outputs))} of {tiling.lanes * patch.groups} groups"
        + ", on the tensor cores" * tiling.banded,
    )


def _patches(seen: Arrangement, banded: bool) -> Iterator[Patch]:
    _, down, across = seen.sweeps
    table = _BANDED_PATCHES if banded else _PATCHES
    shapes = {
        (round_up(rows, down.spread), round_up(columns, across.spread)) for rows in table for columns in table[rows]
    }
    for groups in (1,) if seen.planar else (1, 2, 4):
        for rows, columns in sorted(shapes):
            patch = _patch(seen, groups, rows, columns, banded)
            if patch.input_bytes > 2 * VECTOR_BYTES or not seen.pixels.holds_vectors(-1, patch.inputs):
                break
            if (groups == 1 or patch.outputs * patch.tap_bytes <= VECTOR_BYTES) and patch.is_legal():
                yield patch


def _lanes(patch: Patch) -> set[int]:
    """Whole pixels, or slabs of whole sectors that waste little."""
    vectors, size = patch.seen.groups // patch.groups, patch.input_bytes
    if patch.seen.planar:
        return {1}
    # Slabs of a pixel that is not aligned to words would be copied through registers.
    found = {vectors} if vectors * size <= _SLAB_BYTES[-1] * (4 if vectors * size % 4 else 1) else set()
    for slab in _SLAB_BYTES:
        if (parts := ceil_div(vectors * size, slab)) > 1:
            found.add(max(1, round_up(ceil_div(vectors, parts) * size, min(slab, 32)) // size))
    return found


def _tiled(patch: Patch, lanes: int, sizes: Shape, blocks: Shape, target: Target) -> Iterator[Narrow]:
    """With bricks of about these sizes, in blocks of so many threads. Neither is compiled in."""
    for tile, threads in itertools.product({even_tile(patch, lanes * patch.input_bytes, n) for n in sizes}, blocks):
        config = Narrow(patch.groups, patch.rows, patch.columns, lanes, tile, threads, isinstance(patch, BandedPatch))
        tiling = _tiling(config, patch.seen)
        if threads > _THREADS[0] and tiling.items <= threads * 3 // 4 and len(blocks) > 1:
            continue
        if tiling.shared_bytes <= target.shared_bytes and tiling.blocks <= MAX_BLOCKS and tiling.brick.is_legal:
            yield config


@functools.lru_cache(maxsize=16)
def _search(seen: Arrangement, banded: bool, target: Target) -> list[Narrow]:
    """All combinations would take too long to score. So the best patches try each slab, and the best then each tile."""
    found: dict[Narrow, None] = {}

    def score(patch: Patch, lanes: int, sizes: Shape, blocks: Shape) -> float:
        configs = [*_tiled(patch, lanes, sizes, blocks, target)]
        found.update(dict.fromkeys(configs))
        return min((cost.cycles(_tiling(config, seen), target) for config in configs), default=math.inf)

    deep = seen.sweeps[0].taps > 1
    sizes, blocks = (_BRICK_BYTES[-3:], _THREADS[-1:]) if deep else (_BRICK_BYTES[1:4], _THREADS[:1])

    def first_score(patch: Patch) -> float:
        lanes = min(_lanes(patch), key=lambda count: abs(count * patch.input_bytes - (32 if deep else 96)))
        return score(patch, lanes, sizes[-1:], blocks)

    slabs = [(patch, lanes) for patch in sorted(_patches(seen, banded), key=first_score)[:4] for lanes in _lanes(patch)]
    for patch, lanes in sorted(slabs, key=lambda slab: score(slab[0], slab[1], sizes[::2], blocks))[:3]:
        score(patch, lanes, _BRICK_BYTES, _THREADS)
    return list(found)


def candidates(problem: Problem, target: Target) -> Iterator[Varied]:
    if not (isinstance(problem, (Product, Adjoint)) and problem.batch_rank == 1 and problem.x.size) or problem.fill:
        return
    if isinstance(problem, Product) and problem.is_residue:  # it takes them all at once
        return
    widths = {problem.x.shape[-1], problem.out.shape[-1]}
    if not widths <= (_WIDTHS if problem.windows else {1, 2}) or math.prod(problem.w.shape[2:]) > _MOST_TERMS:
        return
    if isinstance(problem, Adjoint) and (problem.folds or all(window.stride == 1 for window in problem.windows)):
        return
    if not (seen := arrangement(problem)) or max(max(s.stride, s.dilation, s.spread) for s in seen.sweeps) > _MOST_STEP:
        return
    # The stencil kernel is made for single planes.
    if not (seen.planar and seen.groups == 1 and isinstance(problem, Product)):
        yield from _search(seen, False, target)
    if target.has_mma and BandedPatch.takes(seen):
        yield from _search(seen, True, target)
