"""The tensor-core kernel for narrow groups (cuda_src/kernels/product_bundled.cu): its configs and its launch."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..._problem import dtypes
from ..._problem.problems import Problem, Product
from .. import cells
from ..arguments import INDEX_LIMIT, Axes, boundary_names, config_struct, divisor, index_type, only
from ..family import MAX_BLOCKS, Config, Varied, ceil_div
from ..gather import gather
from ..output import Output, row_rank
from ..steps import Address, Argument, Kernel, Launch, Step
from ..target import Target
from ..workspace import Workspace
from . import cost
from .tiling import Shape, Tiling, as_convolution, images_of

_MOST_CHANNELS = 128  # of a group: a wider one leaves no room for a box
_MOST_STRIDE = 64  # and dilation
_MOST_STACKED_TAPS = 11
_MOST_SUM_TILES = 16  # of a warp, four registers each
_WARP_ROWS = ((8, 8), (8, 4), (8, 2), (4, 8), (4, 4), (4, 2), (4, 1))  # warps, and the row tiles of each
# Each step's three TF32 products are added at once, and from this many terms on their error is within twice that of a
# chain of multiply-adds.
_SHORTEST_SPLIT_SUM = 16
_KEPT = 24  # candidates, by the model's order


@dataclass(frozen=True)
class Bundled(Shape, Varied):
    route = "tensor cores (mma.sync on a halo tile)"

    @staticmethod
    def every(problem: Problem, target: Target) -> Iterator[Varied]:
        return candidates(problem, target)

    def refitted(self, problem: Product, target: Target) -> Iterator[Config]:
        yield from [self] * _tiling(self, problem, target).is_legal

    def cycles(self, problem: Product, target: Target) -> float:
        return cost.cycles(_tiling(self, problem, target))

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        tiling = _tiling(self, problem, target)
        problem, tile, windows, rank = tiling.problem, tiling.tile, tiling.windows, len(tiling.grid)
        w, output = (
            problem.w,
            Output(tiling.results, 0, problem.accumulator, problem.epilogue, least_row_rank=row_rank(problem)),
        )
        overhang = 2 * math.prod(map(math.prod, zip(tiling.grid, tile.outputs, strict=True)))
        index = index_type((problem.x, problem.w, *tiling.results), windows, overhang)
        box_axes = Axes(
            tiling.grid, [only(axis, extent, rank) for axis, extent in enumerate(tile.outputs)], merge=False
        )
        ranks, operands = gather(problem, merge=False)
        config = tile.declaration("TileShape") + config_struct(
            [],
            Index=index,
            Boundaries=boundary_names(problem.windows, always=True),
            channels=problem.channels,
            filters=problem.columns,
            tap_rows=tiling.tap_rows,
            row_stride=tiling.row_stride,
            box_rank=rank,
            resident=tiling.register_blocks,
            unrolled=1 + (self.row_tiles * tiling.slab_tiles * tiling.tap_rows <= 8),
            **{name: getattr(self, name) for name in ("merged", "row_tiles", "column_tiles", "stacked", "stages")},
            **{name: getattr(tiling, name) for name in ("pixels_adjacent", "chunk_rows", "chunk_columns")},
            **ranks,
        )
        arguments: list[Argument] = [Address.of(w), w.strides[0], w.strides[1], w.strides[-1]]
        arguments += [tiling.boxes, tiling.slab_blocks, problem.batches, problem.depth, tiling.taps]
        arguments += [
            tiling.steps,
            tiling.table_at,
            tiling.tiles_at,
            tile.nbytes,
            *divisor(tiling.slabs),
            *divisor(tiling.shares),
        ]
        arguments += [*box_axes.words, *cells.box_words(tiling.tap_box)]
        for window, *steps in zip(windows, tiling.tap_steps, (0, *w.strides[2:-1]), strict=True):
            arguments += [window.stride, window.taps, *steps]
        arguments += [
            *tile.arguments(),
            math.prod(tile.stacks),
            *cells.box_words(tile.stacks),
            *(window.outputs for window in windows),
        ]
        arguments += [problem.rows, problem.columns, *operands, *output.arguments()]
        box = "x".join(map(str, tile.outputs))
        launch = Launch(
            Kernel("product_bundled", config + output.declaration(index, tiling.store_width)),
            blocks=tiling.slabs * tiling.slab_blocks,
            threads=tile.threads,
            arguments=tuple(arguments),
            shared_bytes=tiling.shared_bytes,
            summary=f"box {box}, {self.bundles} bundles of {self.merged} groups, {self.stages} stages",
        )
        return [launch]


_tiling = functools.lru_cache(maxsize=256)(Tiling)


def _takes(problem: Product) -> bool:
    if problem.batch_rank != 1 or not (problem.x.size and (problem.windows or problem.batches > 1)) or problem.fill:
        return False
    if problem.x.dtype != problem.w.dtype or problem.accumulator != dtypes.FLOAT32:
        return False
    splits = problem.precision != "ieee" and problem.depth >= _SHORTEST_SPLIT_SUM
    return (
        (splits if problem.x.dtype == dtypes.FLOAT32 else problem.x.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16))
        and problem.batches * problem.channels > 1
        and problem.channels <= _MOST_CHANNELS
        and problem.batches * problem.columns < min(MAX_BLOCKS, INDEX_LIMIT // _MOST_CHANNELS)
        and all(max(window.stride, window.dilation) <= _MOST_STRIDE for window in problem.windows)
        and images_of(as_convolution(problem)) is not None
    )


def _slabs(problem: Product) -> Iterator[tuple[int, int, int]]:
    """Merged groups, bundles and column tiles. Merging fills cells and column tiles that one group would not."""
    cell, groups = 16 // problem.x.dtype.itemsize, problem.batches

    def work(merged: int) -> float:
        """For a group: reading its cells, multiplying them, and storing its column tiles."""
        tiles = ceil_div(merged * problem.columns, 8)
        return (ceil_div(merged * problem.channels, cell) * (4 + tiles) + tiles) / merged

    for merged in {1, min((count for count in (1, 2, 4, 8) if count < 2 * groups), key=work)}:
        tiles = ceil_div(merged * problem.columns, 8)
        for column_tiles in {ceil_div(tiles, ceil_div(tiles, most)) for most in (8, 4, 2)}:
            for bundles in (1, 2, 4, 8) if column_tiles == tiles else (1,):
                if bundles * column_tiles <= 8 and bundles < 2 * ceil_div(groups, merged):
                    yield merged, bundles, column_tiles


def _stacks(problem: Product, row_tiles: int) -> bool:
    """Whether rows of outputs share enough rows of input, and few enough to unroll."""
    if len(problem.windows) < 2 or row_tiles == 1:
        return False
    rows = problem.windows[-2]
    return rows.dilation == 1 and rows.stride < rows.taps <= _MOST_STACKED_TAPS and rows.stride <= 2


def candidates(problem: Problem, target: Target) -> Iterator[Varied]:
    if not (target.has_mma and isinstance(problem, Product) and _takes(problem)):
        return
    found = []
    for slab, (warps, row_tiles) in itertools.product(_slabs(problem), _WARP_ROWS):
        if row_tiles * math.prod(slab[1:]) > _MOST_SUM_TILES:
            continue
        for stacked, stages in itertools.product((False, True)[: 1 + _stacks(problem, row_tiles)], (1, 2)):
            config = Bundled(*slab, warps, row_tiles, stacked, stages)
            tiling = _tiling(config, problem, target)
            if tiling.is_legal:
                found.append((cost.cycles(tiling), config))
    yield from (config for _, config in sorted(found, key=lambda pair: pair[0])[:_KEPT])
