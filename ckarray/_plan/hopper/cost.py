"""The Hopper kernel's cost model. Convolutions share their loads otherwise than GEMMs, and have their own rates."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ...epilogue._emit import cost
from .. import split
from ..family import ceil_div
from ..target import LINE_BYTES
from .grid import Grid, Tile, usable_sms
from .last_wave import LastWave
from .store import StoreBy
from .wgmma import MOST_COLUMNS

_STAGES_IN_USE = 1.5  # the consumers read one or two, which no load can fill meanwhile
_UNSCALING_INSTRUCTIONS = 8  # for each accumulator


def _requests(
    alignment: int, row_bytes: int, box_bytes: int, rates: Any, tile_bytes: int = 0
) -> tuple[float, float, float]:
    """The runs of adjacent bytes in a row of a tile, what they ask of L2, and how many are less than a cache line.

    Boxes start `tile_bytes` apart, if they do not follow each other.
    """
    run_bytes = box_bytes or row_bytes
    straddling, runs = 1 - math.gcd(alignment, run_bytes, tile_bytes) / run_bytes, row_bytes / run_bytes
    return runs, runs * (1 + rates.straddle_share * straddling), runs * (run_bytes < LINE_BYTES or straddling)


class Model:
    """One kernel's costs. What no size changes is worked out here once, and `cycles` does the rest."""

    def __init__(self, tile: Tile, has_gaps: bool, is_long: bool, is_wide: bool, joined: int, is_whole: bool) -> None:
        """It `is_wide` with several columns of tiles, and `is_whole` if it stores whole sums."""
        traits, target = tile.traits, tile.target
        self.tile, self.joins, self.store = tile, joined > 1, tile.store(traits.storing, has_gaps, is_long, joined > 1)
        convolves = traits.dilation or traits.interleaved
        self.rates = rates = target.rates["hopper_convolution" if convolves else "hopper_gemm"]
        self.memory_rate, self.sms = target.memory_rate * tile.sms / target.sms, target.sms
        self.setup = target.launch_cycles + rates.start_cycles + rates.cluster_cycles * (tile.sharers > 1)
        self.usable_sms, self.tile_cycles, self.wave_cycles = tile.sms, rates.tile_cycles, 0
        self.splitting = splitting = target.rates["split_k"]
        if self.joins:
            self.usable_sms, self.wave_cycles = usable_sms(target.sms, joined), splitting.cluster_wave_cycles
            received = tile.received_bytes(joined) * (1 - 1 / joined)
            self.tile_cycles += splitting.cluster_cycles + received / splitting.cluster_bytes
        self.least_adding = min(splitting.cluster_cycles, splitting.reducer_cycles)
        self._weigh_products()
        self._weigh_loads(is_wide)
        self._weigh_store(is_whole)

    @staticmethod
    def of(grid: Grid, splits: int = 1, joins: bool = False) -> "Model":
        make = _kept_model if grid.tile.target.has_fixed_rates else Model
        joined, is_whole = splits if joins else 1, joins or splits == 1
        return make(
            grid.tile, grid.gap > 0, grid.is_long(splits), grid.across * grid.config.abreast > 1, joined, is_whole
        )

    def _weigh_products(self) -> None:
        tile, config, scheme, rates = self.tile, self.tile.config, self.tile.traits.scheme, self.rates
        rows = len(scheme.products) * config.stage_taps * config.tile_rows
        columns = config.tile_columns + MOST_COLUMNS * rates.wgmma_start_share
        tensor = rows * columns * tile.row_bytes / scheme.word_terms / rates.multiplied_bytes
        promotions, copying = tile.promotions, tile.target.rates["hopper_copies"]
        if config.copies_x:  # its consumers wait for each K tile's products, as for a promotion
            tensor += config.tile_rows * (copying.single_row_cycles if scheme.slicing else copying.half_row_cycles)
            promotions = max(promotions, 1)
        # Sharing a tile, each consumer's pauses hide behind the other's products.
        pauses = config.tile_rows // 64 * promotions * rates.promotion_cycles
        paused = (tensor + pauses) / (1 if config.ping_pong else 2)
        refill = rates.load_cycles + rates.release_cycles * (tile.sharers > 1)
        waiting = refill / (tile.stages(self.store.buffer_bytes) - _STAGES_IN_USE)
        # To the 8th power, in which they overlap with the loads.
        self.multiplying, self.waiting = max(tensor, paused) ** 8 + rates.k_tile_cycles**8, waiting**8

    def _weigh_loads(self, is_wide: bool) -> None:
        """Of a K tile: for each row of x, and for all of w."""
        tile, config, traits, rates = self.tile, self.tile.config, self.tile.traits, self.rates
        row_bytes, w_row_bytes, itemsize = tile.row_bytes, tile.w_row_bytes, traits.itemsize
        x_runs, x_requests, x_narrow = _requests(traits.x_alignment, row_bytes, tile.x_box_rows * itemsize, rates)
        w_box_bytes = tile.w_box_rows * itemsize
        w_tile_bytes = config.tile_columns * itemsize if w_box_bytes and is_wide else 0
        w_runs, w_requests, w_narrow = _requests(traits.w_alignment, w_row_bytes, w_box_bytes, rates, w_tile_bytes)
        w_rows = tile.w_rows / config.cluster  # a cluster halves the requests for w, but every byte still arrives
        self.w_requests = w_rows * w_requests
        self.w_requests += rates.arriving_straddle_share * (tile.w_rows - w_rows) * (w_requests - w_runs)
        x_share = 1 / config.abreast
        self.x_requests = x_share * x_requests + rates.arriving_straddle_share * (1 - x_share) * (x_requests - x_runs)
        self.x_clipped, self.w_clipped = rates.clipped_share * x_share * x_runs, rates.clipped_share * w_rows * w_runs
        self.x_arriving, self.w_arriving = (
            row_bytes / rates.loaded_bytes,
            tile.w_rows * w_row_bytes / rates.loaded_bytes,
        )
        if config.box_channels:
            x_contention = rates.gradient_x_contention_cycles
            w_contention = shared_contention = rates.gradient_w_contention_cycles
        else:  # L2 serves a tile once to neighbouring blocks that ask together, as all do for a w that is one tile wide
            x_contention, w_contention = rates.x_contention_cycles, rates.w_contention_cycles
            shared_contention = rates.shared_contention_cycles
        w_lines = w_rows * w_row_bytes / LINE_BYTES
        self.x_contended = x_share * (x_contention * row_bytes / LINE_BYTES + rates.narrow_contention_cycles * x_narrow)
        self.w_contended = w_contention * w_lines + rates.narrow_contention_cycles * w_rows * w_narrow
        self.w_shared = (shared_contention - w_contention) * w_lines
        self.w_hot = (
            rates.hot_contention_cycles * w_rows * w_row_bytes / row_bytes
        )  # a small w is in few of L2's slices
        x_rows = 0 if config.box_channels else tile.x_rows
        self.least_load = self._load_cycles(x_rows, 0, 0)
        self.least_contended = x_rows * self.x_contended + self.w_contended + min(self.w_shared, 0)

    def _weigh_store(self, is_whole: bool) -> None:
        config, traits, store, storing = (
            self.tile.config,
            self.tile.traits,
            self.store,
            self.tile.target.rates["hopper_store"],
        )
        tma, itemsize = storing.tma_instructions, traits.storing.itemsize
        instructions = 2 * tma  # for each accumulator
        if is_whole or config.triangle:
            by_rows = max(storing.rows_instructions / store.width, tma)
            by_columns, by_spans = self.rates.columns_instructions, storing.spans_instructions
            instructions = (storing.lanes_instructions, by_rows, tma, by_columns, by_spans)[store.by]
            instructions += tma * (itemsize > 2)
            reads = traits.storing.ds * (
                storing.d_instructions if store.reads_ahead else storing.awaited_d_instructions
            )
            instructions += (reads + storing.epilogue_slowness * cost(traits.epilogue)) / traits.reals
        instructions *= 1 + config.triangle
        instructions += _UNSCALING_INSTRUCTIONS * config.is_scaled
        self.accumulator_cycles = instructions * storing.instruction_cycles
        self.accumulator_cycles *= storing.ping_pong_slowness if config.ping_pong else 1
        self.narrow_share = storing.narrow_share if store.span_columns * itemsize < LINE_BYTES else 0
        if traits.storing.splits_sectors:
            self.narrow_share += storing.split_sector_share * LINE_BYTES / (store.span_columns * itemsize)
        if config.triangle:  # a warp stores 16 elements of each row at a time
            self.narrow_share = storing.narrow_share * 2 / itemsize * (4 if itemsize == 1 else 1)

    def _load_cycles(self, x_rows: float, x_spare: float, w_spare: float) -> float:
        """With no contention. The spares are the shares of the rows that an edge cuts."""
        requests = x_rows * (self.x_requests + self.x_clipped * x_spare) + self.w_requests + self.w_clipped * w_spare
        return max(x_rows * self.x_arriving + self.w_arriving, requests * self.rates.request_cycles)

    def _k_tile_cycles(self, grid: Grid, loading: float) -> float:
        """`loading` is the share of the SMs that are at work."""
        tile, config, loads, operands = self.tile, grid.config, grid.loads, grid.operands
        x_rows = grid.rows / (grid.down * config.cluster) if config.box_channels else tile.x_rows
        x_spare = 0 if tile.traits.dilation else 1 - grid.rows / (grid.down * tile.cluster_rows)
        w_spare = 1 - loads.columns / (grid.across * config.abreast * config.tile_columns)
        if loads.channels * operands.reals % config.tile_k:
            x_spare, w_spare = max(x_spare, 1 / grid.tap_k_tiles), max(w_spare, 1 / grid.tap_k_tiles)
        contended = x_rows * self.x_contended + self.w_contended + self.w_shared / grid.across
        contended += self.w_hot / (1 + operands.w_bytes / self.memory_rate)
        load = self._load_cycles(x_rows, x_spare, w_spare) + loading * contended
        return (self.multiplying + self.waiting + load**8) ** (1 / 8)

    def _memory_cycles(self, grid: Grid) -> float:
        out, operands, rates = grid.loads.problem.out, grid.operands, self.rates
        penalty = self.narrow_share if self.store.chunk_columns < out.shape[-1] or grid.config.triangle else 0
        if self.store.by is StoreBy.COLUMNS:  # twice that where a residue leaves holes
            penalty = rates.columns_share * (1 if out.is_dense(-2) else 2)
        moved = operands.out_bytes * (1 + penalty)
        moved += operands.x_bytes * (1 + rates.reread_share * (3 if grid.across > 3 else grid.across - 1))
        moved += operands.w_bytes * (1 + rates.reread_share * (3 if grid.down > 3 else grid.down - 1))
        if grid.loads.interleaved:
            moved *= 1 + rates.interleaved_share * max(LINE_BYTES / (out.shape[-1] * out.dtype.itemsize) - 1, 0)
        return moved / self.memory_rate

    def _passes_cycles(self, grid: Grid, splits: int) -> float:
        """Of the launches before and after."""
        operands, problem, target, rates, found = grid.operands, grid.loads.problem, self.tile.target, self.rates, 0.0
        if operands.copies or operands.empty_sums:
            found += len(operands.copies) * rates.packing_cycles + len(operands.empty_sums) * target.launch_cycles
            found += (rates.packing_slowness * operands.copied_bytes + operands.empty_sum_bytes) / self.memory_rate
        if splits > 1 and not self.joins:
            found += split.reducer_cycles(problem, splits, target)
            found += 0 if problem.out.is_dense(-1) else rates.scattering_cycles * problem.out.size
        return found

    def least_cycles(self, k_tiles: float, loading: float, is_split: bool) -> float:
        """A bound on `cycles` with any store, where the busiest SM has so many K tiles."""
        k_tile = (self.multiplying + (self.least_load + loading * self.least_contended) ** 8) ** (1 / 8)
        return self.setup + self.rates.tile_cycles + is_split * self.least_adding + k_tiles * k_tile

    def cycles(self, grids: Sequence[Grid], splits: int, last_wave: LastWave | None) -> float:
        """A launch's products differ only in their taps and, a little, in their rows. The first has the most taps."""
        grid, config, tiles, k_tiles = grids[0], self.tile.config, 0, 0
        for each in grids:
            tiles, k_tiles = tiles + each.tiles, k_tiles + -(-each.k_tiles // splits) * each.tiles
        blocks = splits * tiles * self.tile.sharers
        waves = -(-blocks // self.usable_sms)
        k_tile = self._k_tile_cycles(grid, blocks / (waves * self.sms))
        main_loop = k_tile * k_tiles / tiles
        # Chunks past the result's edge are skipped.
        accumulators = min(config.tile_rows, grid.rows + 63) * min(config.tile_columns, grid.loads.columns + 63)
        epilogue = self.tile_cycles + accumulators * self.accumulator_cycles
        wave = main_loop + epilogue + self.wave_cycles
        if config.ping_pong and not self.joins:
            wave = max(main_loop, wave / 2)
        computing = k_tile * -(-grid.k_tiles // splits) + epilogue + (waves - 1) * wave
        if last_wave:  # its splits take the place of one main loop
            moving = last_wave.tile_bytes / self.splitting.last_wave_bytes
            rounds = ceil_div(last_wave.tiles * last_wave.splits * config.cluster, self.sms)
            computing += rounds * (k_tile * ceil_div(grid.k_tiles, last_wave.splits) + moving) - main_loop
            computing += self.splitting.reducer_cycles + last_wave.splits * moving
        tail = self.rates.tail_share * grid.operands.out_bytes / self.memory_rate / waves
        overlapped = (computing**4 + self._memory_cycles(grid) ** 4) ** (1 / 4)
        return self.setup + tail + self._passes_cycles(grid, splits) + overlapped


_kept_model = functools.lru_cache(maxsize=2048)(Model)
