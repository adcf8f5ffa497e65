"""The halo kernel's cost model."""

import math

from ..family import ceil_div, overlapped
from ..target import BANK_BYTES, SECTOR_BYTES
from .tile import BlockTile


def cycles(block: BlockTile) -> float:
    thread, config, layer, halo, target = block.thread, block.config, block.layer, block.halo, block.target
    pixels, deep, size, rates = halo.pixels, layer.windows[0], layer.x.dtype.itemsize, target.rates["halo_product"]
    warps, passes = config.threads // 32, block.stages * thread.passes * deep.taps / deep.spread
    reads, stores = passes * (thread.pixel_reads + thread.tap_reads), thread.outputs / thread.store_width
    multiplying = passes * thread.least_cycles
    moves = (thread.run - 1) * (not layer.planar) / 2  # that put a pair of pixels into neighbouring registers
    is_fma = thread.engine.block_filters == 1
    summing = (
        4 * multiplying * rates.fma_slowness + reads + 7 * thread.outputs
        if is_fma
        else 2 * reads + passes * thread.products * (1 + moves)
    )
    loading = halo.instructions + rates.tap_instructions * ceil_div(block.tap_copies, config.threads)
    others = rates.start_instructions + block.stages * loading
    others += stores * rates.store_instructions + thread.outputs * layer.finishing_instructions

    runs = 1 if pixels.x.strides[-2] * layer.gaps[2] == pixels.pixel_bytes else halo.extents[2]  # of memory, in a row
    run_sectors = ceil_div(halo.extents[2] * pixels.pixel_bytes, SECTOR_BYTES * runs)
    fetching = halo.rows * runs * (run_sectors * rates.sector_cycles + rates.run_cycles)
    fetching += block.taps_bytes / SECTOR_BYTES * rates.sector_cycles
    banks = passes * (
        thread.pixel_reads * _wavefronts(block) + thread.tap_reads * max(thread.run * size / 4 / 8**is_fma, 1)
    )
    stored_sectors = stores * _stored_sectors(block)
    busy = overlapped(
        warps * multiplying * rates.mma_slowness,
        warps * (others + summing) / 4 * rates.issue_cycles,
        (warps * (banks + stored_sectors / 4) + block.stages * block.stage_bytes / 64) * rates.bank_cycles,
        warps * (reads * thread.run + thread.outputs) * (size < thread.engine.sum_bytes == 8) * rates.conversion_cycles,
        block.stages * fetching + warps * stored_sectors * rates.stored_sector_cycles,
    )

    blocks = ceil_div(block.blocks, target.sms)
    together = min(block.blocks_per_sm, blocks)
    waves = (blocks + rates.last_wave_share * (-blocks % together)) / together
    # A stage that lands within the products of the one before costs no wait.
    waiting = rates.latency_cycles + max((block.stages - 1) * rates.latency_cycles - together * busy, 0)
    sm = blocks * busy + waves * (waiting + others * rates.stall_cycles) / together
    sm += rates.fill_share * together * block.stage_bytes * target.sms / target.memory_rate

    memory = layer.moved_bytes / target.memory_rate * rates.memory_slowness
    if layer.planar and layer.out_vector * size < SECTOR_BYTES // 2:
        memory *= rates.odd_width_slowness
    memory += rates.drain_share * together * busy
    return target.launch_cycles + rates.fixed_cycles + overlapped(sm, memory, sharpness=6)


def _stored_sectors(block: BlockTile) -> float:
    """That one store of a warp touches."""
    layer, size = block.layer, block.layer.problem.out.dtype.itemsize
    if layer.planar:
        return min(ceil_div(layer.filters, 2), 4) * (8 * block.config.columns * size / SECTOR_BYTES + 0.75)
    return 8 * ceil_div(8 * size, SECTOR_BYTES)


def _wavefronts(block: BlockTile) -> float:
    """The passes over the banks that a warp's read of the input takes."""
    size = block.layer.x.dtype.itemsize
    if block.layer.planar:
        return ceil_div(block.column_step, 4) * (1.5 if block.halo.channel_pitch % SECTOR_BYTES else 1)
    return max(math.gcd(block.column_step, BANK_BYTES), 4 * block.thread.run * size, 16) / 16
