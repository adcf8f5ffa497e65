"""The tiled kernel (cuda_src/kernels/product_tiled.cu): its candidates and its launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from .._problem import dtypes
from .._problem.problems import Problem, Product
from .._problem.views import VECTOR_BYTES
from . import split, tiled_cost
from .arguments import INDEX_LIMIT, config_struct, divisor, index_type, tile_order
from .family import MAX_BLOCKS, Config, ceil_div
from .steps import Kernel, Launch, Step
from .target import Target
from .tiled_engines import Tile, engine_for
from .tiled_operands import matrices
from .tiled_tiling import Tiling
from .workspace import Workspace

_BAND_ROWS = 1024  # the tiles in flight then cover a near square, which needs the fewest operand bytes


@dataclass(frozen=True)
class Tiled(Config):
    route = "tiled (cp.async + mma.sync or FMA)"

    tile: Tile
    stages: int
    parts: int = 1

    def _tiling(self, problem: Product, target: Target) -> Tiling:
        engine = engine_for(problem.x.dtype, target)
        assert engine is not None
        return Tiling(matrices(problem), engine, self.tile, self.stages, self.parts)

    def cycles(self, problem: Product, target: Target) -> float:
        return tiled_cost.cycles(self._tiling(problem, target), target)

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        tiling, tile = self._tiling(problem, target), self.tile
        seen, engine = tiling.matrices, tiling.engine
        problem = seen.problem
        output, reduction = split.split_output(problem, self.parts, workspace)
        x_layout, x_words = seen.x.loader("XLayout", *tiling.loading(seen.x, tile.rows))
        w_layout, w_words = seen.w.loader("WLayout", *tiling.loading(seen.w, tile.columns))
        config = config_struct(
            [engine.header],
            Element=problem.x.dtype,
            conjugate_w=problem.conjugate_w,
            tile_rows=tile.rows,
            tile_columns=tile.columns,
            tile_terms=engine.tile_terms,
            warp_rows=tile.warp_rows,
            warp_columns=tile.warp_columns,
            mma_terms=tile.mma_terms,
            blocks=tiling.register_blocks if target.is_hopper else tiling.resident(target),
            stages=self.stages,
            blocked=tiling.is_blocked,
            rows_adjacent=tiling.rows_adjacent,
            shared_bytes=tiling.shared_bytes,
        )
        config += f"{x_layout}{w_layout}using Engine = {engine.struct}<Config, XLayout, WLayout>;\n"
        width = VECTOR_BYTES // problem.accumulator.itemsize
        width = width if tiling.rows_adjacent or output.out.holds_vectors(-1, width) else 1
        config += output.declaration(index_type(output.arrays), width)
        # Blocks of about the square root of the sum's length make the two levels' errors equal.
        block_terms = max(engine.longest_chain, math.isqrt(seen.depth // self.parts))
        sizes = *divisor(problem.batches if seen.interleaved else 1), seen.depth, block_terms // engine.tile_terms
        rounds = ceil_div(seen.depth, engine.tile_terms)
        order = tile_order(*tiling.grid, _BAND_ROWS // tile.rows, problem.batches, self.parts, rounds)
        launch = Launch(
            Kernel("product_tiled", config),
            blocks=tiling.tiles,
            threads=tile.threads,
            arguments=(*order, *sizes, *x_words, *w_words, *output.arguments()),
            shared_bytes=tiling.shared_bytes,
            summary=f"tile {tile.rows}x{tile.columns}x{engine.tile_terms}, {self.stages} stages, split {self.parts}",
        )
        return [launch, *reduction]


def takes_in_half_precision(problem: Product) -> bool:
    """Whether it is a convolution of 16-bit floats that both loaders can copy in whole vectors."""
    if not (problem.windows and problem.x.dtype == problem.w.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16)):
        return False
    if problem.accumulator != dtypes.FLOAT32 or max(problem.rows, problem.columns, problem.depth) >= INDEX_LIMIT:
        return False
    return min(matrices(problem).x.width, matrices(problem).w.width) > 1


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if not isinstance(problem, Product) or problem.fill or not problem.depth:
        return
    engine = engine_for(problem.x.dtype, target)
    if engine is None or max(problem.rows, problem.columns, problem.depth) >= INDEX_LIMIT:
        return
    if not (problem.x.dtype == problem.w.dtype == problem.accumulator or takes_in_half_precision(problem)):
        return
    seen, rounds = matrices(problem), ceil_div(problem.depth, engine.tile_terms)
    for tile in engine.tiles_for(seen.rows, seen.columns, not (seen.x.is_matrix and seen.w.is_matrix)):
        whole = Tiling(seen, engine, tile, tile.stages[0], 1)
        tiles, slots = whole.tiles, target.processors * whole.register_blocks
        if not slots:
            continue
        for parts in sorted(split.part_counts(seen.problem, rounds, tiles, slots)):
            for stages in tile.stages:
                tiling = Tiling(seen, engine, tile, stages, parts)
                if tiles * parts <= MAX_BLOCKS and tiling.shared_bytes <= target.shared_bytes:
                    yield Tiled(tile, stages, parts)
