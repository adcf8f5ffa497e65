"""The halo kernel's cost model."""

import math
from typing import Any

from ..family import ceil_div, overlapped
from ..target import BANK_BYTES, LINE_BYTES, SECTOR_BYTES
from .tile import BlockTile


def cycles(block: BlockTile) -> float:
    thread, config, layer, halo, target = block.thread, block.config, block.layer, block.halo, block.target
    deep, size, rates = layer.windows[0], layer.x.dtype.itemsize, target.rates["halo_product"]
    warps, passes = config.threads // 32, block.stages * thread.passes * deep.taps / deep.spread
    # Of a warp.
    multiplying, reads = passes * thread.least_cycles, passes * (thread.pixel_reads + thread.tap_reads)
    moves = (thread.run - 1) * (not layer.planar) / 2  # that put a pair of pixels into neighbouring registers
    summing = (2 + halo.pixels.is_realigned) * reads + passes * thread.products * (1 + moves)
    loading = rates.stage_instructions + halo.instructions * rates.copy_slowness
    loading += block.tap_copies / config.threads * rates.tap_instructions
    storing = (rates.plane_store_instructions if layer.planar else rates.store_instructions) / thread.store_width
    others = (
        rates.start_instructions + block.stages * loading + thread.outputs * (storing + layer.finishing_instructions)
    )
    banks = passes * (thread.pixel_reads * _wavefronts(block) + thread.tap_reads * max(thread.run * size / 4, 1))

    # Of a block, less what lies past the result.
    used = math.prod(layer.residue_outputs) / math.prod(block.outputs) / math.prod(block.grid)
    loaded, stored = block.stages * _loaded_lines(block), used * _stored_lines(block, rates)
    tap_lines = block.stages * block.taps_bytes / LINE_BYTES
    busy = overlapped(
        warps
        * multiplying
        * (rates.half_slowness if size == 2 else rates.mma_slowness)
        * (1 - rates.skipped_share * (1 - used)),
        warps * (others + summing) / 4 * rates.issue_cycles,
        (warps * banks + 3 * (loaded + tap_lines) + stored) * rates.bank_cycles,
        warps * (reads * thread.run + thread.outputs) * (size < thread.engine.sum_bytes == 8) * rates.conversion_cycles,
        loaded * rates.loaded_line_cycles + tap_lines * rates.tap_line_cycles + stored * rates.stored_line_cycles,
    )

    blocks = ceil_div(block.blocks, target.sms)
    together = min(block.blocks_per_sm, blocks)
    # Other blocks fill the time that one waits. A stage that lands within the products of the one before costs no wait.
    waiting = rates.latency_cycles + max((block.stages - 1) * rates.latency_cycles - together * busy, 0)
    alone = busy * rates.lone_slowness + waiting + others * rates.stall_cycles
    waves, rest = divmod(blocks, together)
    sm = waves * overlapped(together * busy, alone, sharpness=3) + (
        rest and overlapped(rest * busy, alone, sharpness=3)
    )
    sm += rates.fill_share * together * block.stage_bytes * target.sms / target.memory_rate
    memory = layer.moved_bytes / target.memory_rate * rates.memory_slowness + rates.drain_share * together * busy
    return target.launch_cycles + rates.fixed_cycles + overlapped(sm, memory, sharpness=6)


def _loaded_lines(block: BlockTile) -> float:
    """The requests to L2 of one stage's halo tile."""
    halo, pixel_bytes = block.halo, block.halo.pixels.pixel_bytes
    if block.thread.has_whole_rows:
        return halo.rows * (halo.extents[2] * pixel_bytes / LINE_BYTES + 1)
    return halo.rows * halo.extents[2] * (0.75 + pixel_bytes / LINE_BYTES)


def _stored_lines(block: BlockTile, rates: Any) -> float:
    """And those of a block's stores."""
    layer, width, out = block.layer, block.thread.store_width, block.layer.results[0]
    pixels, filters, size = (
        math.prod(block.outputs) / layer.windows[0].spread,
        layer.filters / block.shares,
        out.dtype.itemsize,
    )
    if not out.is_dense(-1):
        return pixels * filters
    if layer.planar:
        runs = max(1 / (32 * width), 1 / block.outputs[2] if block.grid[2] > 1 else 0)
        return pixels * filters * (size / LINE_BYTES + runs)
    # Neighbouring pixels that a warp writes whole share a request.
    run, step = 4 * max(width, 2), abs(out.strides[-2]) * layer.gaps[2] * block.config.columns
    lines = pixels * math.ceil(filters / run) * min(max(step, run * size) / LINE_BYTES + 0.125, 1)
    return lines * (2 if width == 1 else 1) * (rates.half_sector_slowness if run * size < SECTOR_BYTES else 1)


def _wavefronts(block: BlockTile) -> float:
    """The passes over the banks that a warp's read of the input takes."""
    size = block.layer.x.dtype.itemsize
    if block.layer.planar:
        return ceil_div(block.column_step, 4) * (1.5 if block.halo.channel_pitch % SECTOR_BYTES else 1)
    return max(math.gcd(block.column_step, BANK_BYTES), 4 * block.thread.run * size, 16) / 16
