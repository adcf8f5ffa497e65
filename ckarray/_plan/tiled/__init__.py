"""The tiled kernel (cuda_src/kernels/product_tiled.cu): its candidates and its launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..._problem import dtypes
from ..._problem.problems import Problem, Product
from .. import split
from ..arguments import INDEX_LIMIT, config_struct, divisor, index_type, tile_order
from ..family import LAUNCH_CYCLES, MAX_BLOCKS, Config, ceil_div
from ..steps import Kernel, Launch, Step
from ..target import Target
from ..workspace import Workspace
from . import copies, cost
from .engines import Engine, engines_for
from .operands import Matrices, matrices
from .tiles import Tile
from .tiling import Tiling

_PACKING_SLOWNESS = 1.3  # against a copy
_BAND_ROWS = 1024  # the tiles in flight then cover a near square, which needs the fewest operand bytes


@dataclass(frozen=True)
class Tiled(Config):
    route = "tiled (matrix instructions or FMA)"

    tile: Tile
    stages: int
    parts: int = 1
    packs: bool = False

    def _tiling(self, seen: Matrices, problem: Product, target: Target) -> Tiling:
        engine = engines_for(problem, target)[0 if self.tile.step_terms > 1 else -1]
        return Tiling(seen, engine, self.tile, self.stages, self.parts, target)

    def cycles(self, problem: Product, target: Target) -> float:
        if not (packed := self.packs and copies.surveyed(problem)):
            return cost.cycles(self._tiling(matrices(problem), problem, target))
        packing = len(packed.launches) * LAUNCH_CYCLES + _PACKING_SLOWNESS * packed.moved_bytes / target.memory_rate
        return packing + cost.cycles(self._tiling(packed.matrices, problem, target))

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        packed = copies.packed(problem, workspace) if self.packs else None
        tiling, tile = self._tiling(packed.matrices if packed else matrices(problem), problem, target), self.tile
        seen, engine = tiling.matrices, tiling.engine
        problem = seen.problem
        output, reduction = split.split_output(problem, self.parts, workspace)
        x_layout, x_words = seen.x.loader("XLayout", *tiling.loading(seen.x, tile.rows))
        w_layout, w_words = seen.w.loader("WLayout", *tiling.loading(seen.w, tile.columns))
        config = config_struct(
            ["tile/numbers.cuh"],
            Sum=problem.accumulator,
            conjugate_w=problem.conjugate_w,
            tile_rows=tile.rows,
            tile_columns=tile.columns,
            tile_terms=tiling.terms,
            warp_rows=tile.warp_rows,
            warp_columns=tile.warp_columns,
            blocks=tiling.register_blocks if target.is_hopper else tiling.resident,
            stages=self.stages,
            spreads=tiling.spreads,
            repairs=engine.repairs,
            blocked=tiling.is_blocked,
            rows_adjacent=tiling.rows_adjacent,
            shared_bytes=tiling.shared_bytes,
        )
        config += x_layout + w_layout + engine.declaration(tile, problem.accumulator.kind == "c", target)
        config += output.declaration(index_type(output.arrays), tiling.store_width(output.out))
        # Blocks of about the square root of the sum's length make the two levels' errors equal.
        block_terms = max(engine.longest_chain, math.isqrt(seen.depth // self.parts))
        sizes = *divisor(problem.batches if seen.interleaved else 1), seen.depth, block_terms // tiling.terms
        rounds = ceil_div(seen.depth, tiling.terms)
        order = tile_order(*tiling.grid, _BAND_ROWS // tile.rows, problem.batches, self.parts, rounds)
        launch = Launch(
            Kernel("product_tiled", config),
            blocks=tiling.tiles,
            threads=tile.threads,
            arguments=(*order, *sizes, *x_words, *w_words, *output.arguments()),
            shared_bytes=tiling.shared_bytes,
            summary=f"tile {tile.rows}x{tile.columns}x{tiling.terms}, {self.stages} stages, split {self.parts}",
        )
        return [*(packed.launches if packed else ()), launch, *reduction]


def takes_in_half_precision(problem: Product) -> bool:
    """Whether it is a convolution of 16-bit floats that both loaders can copy in whole vectors."""
    if not (problem.windows and problem.x.dtype == problem.w.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16)):
        return False
    if problem.accumulator != dtypes.FLOAT32 or max(problem.rows, problem.columns, problem.depth) >= INDEX_LIMIT:
        return False
    return min(matrices(problem).x.width, matrices(problem).w.width) > 1


def _candidates(seen: Matrices, engine: Engine, target: Target, packs: bool) -> Iterator[Tiled]:
    if max(seen.rows, seen.columns, seen.depth) >= INDEX_LIMIT:
        return
    for tile in engine.tiles_for(seen):
        whole = Tiling(seen, engine, tile, tile.stages[0], 1, target)
        tiles, slots = whole.tiles, target.sms * whole.register_blocks
        if not slots:
            continue
        for parts in sorted(split.split_counts(seen.problem, whole.rounds, tiles, slots)):
            for stages in tile.stages:
                tiling = Tiling(seen, engine, tile, stages, parts, target)
                if tiles * parts <= MAX_BLOCKS and tiling.shared_bytes <= target.shared_bytes:
                    yield Tiled(tile, stages, parts, packs)


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if not isinstance(problem, Product) or problem.fill or not problem.depth:
        return
    for engine in engines_for(problem, target):
        if engine.itemsize < 4 and target.is_hopper and not takes_in_half_precision(problem):
            continue
        yield from _candidates(matrices(problem), engine, target, packs=False)
        if engine.itemsize < 4 and (packed := copies.surveyed(problem)):
            yield from _candidates(packed.matrices, engine, target, packs=True)
