"""The stencil kernel (cuda_src/kernels/stencil.cu): its configs and its launch."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..._problem.problems import Problem, Product, Separable
from ..._problem.views import VECTOR_BYTES, contiguous_strides
from ..arguments import Axes, config_struct, index_type
from ..family import Config, Varied, ceil_div
from ..output import Output
from ..steps import Address, Argument, Kernel, Launch, Step
from ..target import Target
from ..workspace import Workspace
from . import cost
from .axes import Arrangement, arrangements
from .tiling import THREADS, Patches, Tiling

_MOST_CHANNELS = 64  # of a group; each filter reads them all again, so wide layers are better off as a GEMM


@dataclass(frozen=True)
class Stencil(Patches, Varied):
    route = "stencil on the halo tile"

    arrangement: int

    @staticmethod
    def every(problem: Problem, target: Target) -> Iterator[Varied]:
        return candidates(problem, target)

    def refitted(self, problem: Product | Separable, target: Target) -> Iterator[Config]:
        seen = arrangements(problem)
        if self.arrangement < len(seen) and _may_march(seen[self.arrangement]) >= self.marching:
            yield from [self] * _tiling(self, seen[self.arrangement], target).is_legal()

    def cycles(self, problem: Product | Separable, target: Target) -> float:
        return cost.cycles(_tiling(self, arrangements(problem)[self.arrangement], target))

    def steps(self, problem: Product | Separable, target: Target, workspace: Workspace) -> list[Step]:
        return [_launch(_tiling(self, arrangements(problem)[self.arrangement], target))]


# A tiling is worked out once, to be found legal, scored, and scored again as a pass of a compound problem.
_tiling = functools.lru_cache(maxsize=1024)(Tiling)


def _tile_axes(tiling: Tiling) -> Axes:
    """From a block's number to its offsets in x and w, and its first layer, plane, row and column."""
    seen, problem, planes = tiling.seen, tiling.problem, tiling.planes.outputs
    layer_steps = contiguous_strides((*seen.batch_shape, tiling.filters, planes), 1)
    filter_step = problem.w.strides[problem.batch_rank] if isinstance(problem, Product) else 0
    # Each: how far apart its tiles lie in x, its length, and the six steps.
    axes = [
        (abs(axis.x_step), axis.window.length, axis.x_step, axis.w_step, step, 0, 0, 0)
        for axis, step in zip(seen.batch, layer_steps, strict=False)
    ]
    x_steps = [abs(axis.x_step) for axis in seen.space]
    axes += [
        (x_steps[0], ceil_div(planes, tiling.run), 0, 0, tiling.run, tiling.run, 0, 0),
        (x_steps[1], tiling.grid[0], 0, 0, 0, 0, tiling.outputs[0], 0),
        (x_steps[2], tiling.grid[1], 0, 0, 0, 0, 0, tiling.outputs[1]),
        (0, tiling.filters // tiling.bank, 0, tiling.bank * filter_step, tiling.bank * planes, 0, 0, 0),
    ]
    # Blocks that run together then read the same or neighbouring lines, and meet in L2.
    _, lengths, *steps = zip(*sorted(axes, key=lambda axis: -axis[0]), strict=True)
    return Axes(lengths, steps, least_rank=min(seen.problem.x.ndim - 1, 4))


def _filter(tiling: Tiling) -> tuple[dict[str, Any], list[Argument]]:
    """The config and the words of a `DenseFilter` or a `SeparableFilter`."""
    problem, space = tiling.problem, tiling.seen.space
    words: list[Argument] = []
    if isinstance(problem, Separable):
        for factor in (None if axis.place is None else problem.factors[axis.place] for axis in space):
            words += [Address.of(factor), factor.strides[0]] if factor else [0, 0]
        return {"tap_rank": 1, "filters_planes": space[0].place is not None}, words
    lengths = tiling.bank, tiling.channels, *(axis.window.taps for axis in space)
    in_w = problem.w.strides[problem.batch_rank], problem.w.strides[-1], *(axis.w_step for axis in space)
    in_shared = *contiguous_strides(lengths[:-1], tiling.line_bytes(lengths[-1])), tiling.tap_bytes
    places = Axes(lengths, [in_w, in_shared])
    return {"tap_rank": places.rank, "filters_planes": True}, [Address.of(problem.w), math.prod(lengths), *places.words]


def _launch(tiling: Tiling) -> Launch:
    config, seen, problem, windows = tiling.config, tiling.seen, tiling.problem, tiling.seen.windows
    output = Output(seen.results, len(seen.batch) + 2, problem.accumulator, problem.epilogue)
    filters = problem.factors if isinstance(problem, Separable) else (problem.w,)
    index = index_type((problem.x, *filters, *seen.results), windows)
    tiles = _tile_axes(tiling)
    filter_config, filter_words = _filter(tiling)
    text = config_struct(
        ["tile/numbers.cuh"],
        Index=index,
        W=tiling.w_dtype,
        Taps=tuple(window.taps for window in windows),
        Strides=tuple(window.stride for window in windows),
        Dilations=tuple(window.dilation for window in windows),
        conjugate_w=problem.conjugate_w,
        threads=THREADS,
        least_blocks=tiling.resident,
        across=config.across,
        thread_rows=config.thread_rows,
        thread_columns=config.thread_columns,
        chunk_rows=tiling.chunk[0],
        chunk_columns=tiling.chunk[1],
        tile_rank=tiles.rank,
        **{name: getattr(tiling, name) for name in ("separable", "channels", "depth", "bank", "stages")},
        **{name: getattr(tiling, name) for name in ("sums_in_blocks", "staging_bytes")},
        **filter_config,
    )
    text += tiling.halo.declaration() + output.declaration(index, tiling.store_width)
    sizes = tiling.planes.outputs, tiling.run, problem.x.strides[-1]
    summary = f"{'separable' if tiling.separable else 'dense'}, tile {tiling.outputs[0]}x{tiling.outputs[1]}"
    summary += f", marching {tiling.run} planes" * config.marching + f", {tiling.bank} filters a block" * (
        tiling.bank > 1
    )
    return Launch(
        Kernel("stencil", text),
        blocks=tiling.blocks,
        threads=THREADS,
        arguments=(*sizes, *tiles.words, *tiling.halo.arguments(problem.fill), *filter_words, *output.arguments()),
        shared_bytes=tiling.shared_bytes,
        summary=summary,
    )


def _shapes(seen: Arrangement) -> Iterator[tuple[int, int, int]]:
    """A thread's rows and columns, and the threads across: none whose tile is mostly outside the result."""
    _, rows, columns = seen.windows
    vector = VECTOR_BYTES // seen.problem.accumulator.itemsize
    widths = {vector, 2 * vector, 4 * vector} | ({1, ceil_div(vector, 2)} if columns.stride > 1 else set())
    for height, width, across in itertools.product((1, 2, 4, 8, 16), sorted(widths), (8, 16, 32, THREADS)):
        too_tall = height * THREADS // across >= 2 * rows.outputs and (height > 1 or across < THREADS)
        too_wide = width * across >= 2 * columns.outputs and (width > vector or across > 8)
        if not (too_wide or (too_tall and (height > 1 or width * across < columns.outputs))):
            yield height, width, across


def _may_march(seen: Arrangement) -> bool:
    planes = seen.windows[0]
    return planes.taps > 1 and planes.stride == planes.dilation == seen.problem.x.shape[-1] == 1


def candidates(problem: Problem, target: Target) -> Iterator[Varied]:
    if not isinstance(problem, (Product, Separable)) or not problem.windows or not problem.x.size:
        return
    if problem.x.shape[-1] > _MOST_CHANNELS or any(max(w.stride, w.span) >= 1 << 20 for w in problem.windows):
        return
    if isinstance(problem, Separable) and len({factor.dtype for factor in problem.factors}) > 1:
        return
    for place, seen in enumerate(arrangements(problem)):
        for shape in _shapes(seen):
            plain = Stencil(*shape, marching=False, arrangement=place)
            for config in (plain, replace(plain, marching=True))[: 1 + _may_march(seen)]:
                if _tiling(config, seen, target).is_legal():
                    yield config
