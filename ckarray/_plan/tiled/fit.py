"""One of the tiled kernel's tiles on one product: its shared memory and occupancy, its cost and its launch."""

import copy
import math
from dataclasses import dataclass
from typing import Self

from ..._problem.problems import Product, Ragged
from ..._problem.views import VECTOR_BYTES, View
from ...epilogue._emit import cost
from .. import ragged, split, triangle
from ..arguments import config_struct, index_type, launch, tile_order
from ..family import Config, Fit, ceil_div, estimate_registers, overlapped
from ..steps import Step
from ..target import SECTOR_BYTES, Target
from ..workspace import Workspace
from .copies import packed
from .engines import Engine
from .loaders import Loader
from .operands import Matrices
from .tiles import Tile

_BAND_ROWS = 1024  # the tiles in flight then cover a near square, which needs the fewest operand bytes
_ADDRESSING_REGISTERS = 24


@dataclass(frozen=True)
class Tiled(Config):
    route = "tiled (matrix instructions or FMA)"

    tile: Tile
    stages: int
    packs: bool = False  # it reads copies of the operands
    triangle: bool = False  # it computes half of a symmetric product


class TiledFit(Fit):
    config: Tiled
    splits = 1

    def __init__(self, config: Tiled, problem: Product, target: Target, matrices: Matrices, engine: Engine) -> None:
        self.config, self.problem, self.target, self.matrices, self.engine = config, problem, target, matrices, engine
        tile = config.tile
        self.tile_k = tile.k_bytes // engine.itemsize
        self.grid = ceil_div(matrices.rows, tile.rows), ceil_div(matrices.columns, tile.columns)
        if config.triangle:
            self.grid = triangle.rectangle(matrices.rows, tile.rows, tile.columns)
        self.loaders = [
            Loader(operand, rows, self.tile_k, tile.threads, engine, target)
            for operand, rows in ((matrices.x, tile.rows), (matrices.w, tile.columns))
        ]
        # A tile's own occupancy is known not to spill, as long as the loaders hold nothing in registers.
        loading = sum(loader.registers for loader in self.loaders)
        self.registers = estimate_registers(engine.live_bytes(tile) if loading else 0, _ADDRESSING_REGISTERS + loading)

    def split(self, splits: int) -> Self:
        fit = copy.copy(self)
        fit.splits = splits
        return fit

    @property
    def tiles(self) -> int:
        if isinstance(self.problem, Ragged):
            return ragged.expected_height(self.problem, self.config.tile.rows) * self.grid[1]
        return self.splits * self.matrices.batches * math.prod(self.grid)

    @property
    def k_tiles(self) -> int:
        """Of one split."""
        return ceil_div(self.matrices.depth, self.tile_k * self.splits)

    @property
    def is_blocked(self) -> bool:
        return self.k_tiles * self.tile_k > self.engine.longest_chain

    @property
    def rows_adjacent(self) -> bool:
        """Whether the totals are read down their columns."""
        return self.config.triangle or (self.splits == 1 and self.matrices.rows_adjacent)

    @property
    def shared_bytes(self) -> int:
        tile, (x, w) = self.config.tile, self.loaders
        ring = self.config.stages * (x.panel_bytes + w.panel_bytes) + x.table_bytes + w.table_bytes
        totals = tile.rows * (tile.columns * self.problem.accumulator.itemsize + VECTOR_BYTES * self.rows_adjacent)
        return ring + totals if self.is_blocked else max(ring, totals)

    def blocks_per_sm(self, shared_bytes: int) -> int:
        tile = self.config.tile
        return min(tile.blocks_per_sm, self.target.blocks_per_sm(tile.threads, self.registers, shared_bytes))

    @property
    def is_split(self) -> bool:
        return self.splits > 1

    def cycles(self) -> float:
        matrices, target, problem, stages = self.matrices, self.target, self.problem, self.config.stages
        tile, k_tiles, (x, w) = self.config.tile, self.k_tiles, self.loaders
        rates, loop = target.rates["tiled"], target.rates[self.engine.loop_rates]
        area, blocks = tile.rows * tile.columns, ceil_div(self.tiles, target.sms)

        issuing, fetching = area * self.engine.product_cycles(tile, target), 0.0
        for loader, warp_rows in (x, tile.warp_columns), (w, tile.warp_rows):
            issuing += loader.issue_cycles(target, area / warp_rows)
            fetching += loader.fetch_cycles(target)
        k_tile = self.tile_k * overlapped(issuing, fetching) + tile.threads / 32 * loop.warp_barrier_cycles
        instructions = rates.store_instructions
        if self.splits == 1:
            instructions += rates.epilogue_slowness * cost(problem.epilogue) + rates.d_instructions * len(problem.ds)
        if self.config.triangle:  # it stores single elements, in two places
            instructions *= 2 * VECTOR_BYTES / max(problem.accumulator.itemsize, 8)
        busy = k_tiles * k_tile + area * problem.accumulator.itemsize * instructions / loop.epilogue_bytes
        busy += (x.decodes + w.decodes) * rates.decode_cycles
        if matrices.interleaved and not self.rows_adjacent and matrices.columns * x.itemsize < SECTOR_BYTES:
            busy += tile.rows * rates.short_row_cycles

        memory = rates.memory_slowness * matrices.moved_bytes / target.memory_rate
        latency = loop.latency_cycles + loop.busy_latency_cycles * min(memory / (blocks * busy), 1)
        in_flight = 1 if x.held or w.held else stages - 1
        idle = loop.tile_cycles + (x.unrolled + w.unrolled) * loop.unrolled_tile_cycles + k_tiles * loop.barrier_cycles
        idle += max(k_tiles - stages, 0) * max(latency / in_flight - k_tile, 0)
        # The other blocks of an SM hide a block's idle time, though never all of it.
        together = min(blocks, self.blocks_per_sm(self.shared_bytes))
        waves, rest = divmod(blocks, together)
        computing = waves * max(together * busy + idle / together, busy + idle)
        computing += rest and max(rest * busy + idle / rest, busy + idle)
        if self.engine.name == "mma_double" and problem.windows and not problem.is_weight_gradient:
            computing *= rates.double_convolution_slowness
        packing = rates.packing_slowness * matrices.packing_bytes / target.memory_rate
        launching = (1 + len(matrices.packing)) * target.launch_cycles
        reducing = split.reducer_cycles(matrices.problem, self.splits, target)
        return launching + packing + overlapped(computing, memory) + reducing

    def steps(self, workspace: Workspace) -> list[Step]:
        matrices, engine, target = self.matrices, self.engine, self.target
        if self.config.packs:  # again, since the copies now need their place in the real workspace
            copies = packed(self.problem, Matrices(self.problem), workspace)
            assert copies
            matrices = copies
        problem, tile, stages, (x, w) = matrices.problem, self.config.tile, self.config.stages, self.loaders
        sink, reduction = split.split_sink(problem, self.splits, workspace)
        x_layout, x_record = x.arguments("XLayout", matrices.x.view)
        w_layout, w_record = w.arguments("WLayout", matrices.w.view)
        source = config_struct(
            ["tile/numbers.cuh"],
            Accumulator=problem.accumulator,
            conjugate_w=problem.conjugate_w,
            tile_rows=tile.rows,
            tile_columns=tile.columns,
            tile_k=self.tile_k,
            warp_rows=tile.warp_rows,
            warp_columns=tile.warp_columns,
            blocks_per_sm=self.blocks_per_sm(0 if target.is_hopper else self.shared_bytes),
            stages=stages,
            # The last piece of a K tile's copies needs a further iteration to land.
            spreads=engine.spreads and stages > 2 and not (x.held or w.held),
            interleaved=matrices.interleaved,
            blocked=self.is_blocked,
            rows_adjacent=self.rows_adjacent,
            triangle=self.config.triangle,
            shared_bytes=self.shared_bytes,
            **ragged.config_fields(problem),
        )
        source += x_layout + w_layout + engine.declaration(tile, problem.accumulator.kind == "c", target)
        k_tiles = ceil_div(matrices.depth, self.tile_k)
        slots = target.sms * self.blocks_per_sm(self.shared_bytes)
        product = launch(
            "product_tiled",
            source + sink.declaration(index_type(sink.arrays), self._store_width(sink.out)),
            {
                "order": tile_order(*self.grid, _BAND_ROWS // tile.rows, matrices.batches, self.splits, k_tiles),
                "depth": matrices.depth,
                # Blocks of about the square root of the sum's length make the two levels' errors equal.
                "block_k_tiles": max(engine.longest_chain, math.isqrt(matrices.depth // self.splits)) // self.tile_k,
                "x": x_record,
                "w": w_record,
                "result": sink.record(),
                "groups": ragged.order(problem, self.grid[1], _BAND_ROWS // tile.rows),
            },
            blocks=min(self.tiles, slots) if isinstance(problem, Ragged) else self.tiles,
            threads=tile.threads,
            shared_bytes=self.shared_bytes,
            summary=f"tile {tile.rows}x{tile.columns}x{self.tile_k}, {stages} stages, split {self.splits}"
            + ", one triangle" * self.config.triangle,
        )
        return [*(copy.launch() for copy in matrices.packing), product, *reduction]

    def _store_width(self, out: View) -> int:
        """The columns that a thread finishes at once. Fast products need the cheaper stores of whole vectors."""
        width, tile = VECTOR_BYTES // self.problem.accumulator.itemsize, self.config.tile
        if self.rows_adjacent:
            return 1 if self.config.triangle else width
        doubles = max(self.engine.itemsize, out.dtype.itemsize) < 4 and tile.rows * tile.columns >= 8 * tile.threads
        return next((each for each in (width << doubles, width) if out.holds_vectors(-1, each)), 1)
