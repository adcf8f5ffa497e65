"""The narrow-group kernel's cost model."""

import functools
import math
from typing import Any

from ..._problem.views import VECTOR_BYTES
from ..family import ceil_div, overlapped
from ..target import BANK_BYTES, SECTOR_BYTES
from .block_tile import BlockTile
from .thread_tile import ThreadTile

_CACHED_MULTIPLY_ADDS = 1700  # that a loop can have before it outgrows the first instruction cache


def cycles(block: BlockTile) -> float:
    thread, layer, halo, target = block.thread, block.layer, block.halo, block.target
    pixels, rates = halo.pixels, target.rates["narrow"]
    computing = _instructions(thread, rates)
    taps = ceil_div(layer.depth * block.config.tile_vectors * thread.outputs, block.threads)
    loading = rates.start_instructions + halo.instructions + rates.tap_instructions * taps
    is_one_run = pixels.x.strides[-2] * layer.gaps[2] == pixels.pixel_bytes
    runs = 1 if is_one_run else halo.extents[2]  # of memory, in a row
    busy = _busy_cycles(block, loading, computing, runs, rates) * (
        rates.wide_group_slowness if layer.channels >= 4 else 1
    )
    waiting = rates.latency_cycles + (loading + ceil_div(block.items, block.threads) * computing) * rates.stall_cycles
    if pixels.copy_bytes < 4:  # each such copy passes through a register
        waiting += halo.rows * halo.row_copies / block.threads * rates.latency_cycles

    blocks = ceil_div(block.blocks, target.sms)
    blocks_per_sm = min(target.blocks_per_sm(block.threads, thread.registers, block.shared_bytes), blocks)
    waves = (blocks + rates.last_wave_share * (-blocks % blocks_per_sm)) / blocks_per_sm
    sm = blocks * busy + waves * waiting
    sm += rates.fill_share * blocks_per_sm * halo.nbytes * target.sms / target.memory_rate

    memory = layer.moved_bytes / target.memory_rate
    memory *= rates.memory_slowness + rates.run_bytes * runs / pixels.pixel_bytes / halo.extents[2]
    if layer.planar and layer.out_vector == 1:
        memory *= rates.odd_width_slowness
    memory += rates.drain_share * blocks_per_sm * busy
    return target.launch_cycles + rates.fixed_cycles + overlapped(sm, memory, sharpness=6)


def _instructions(thread: ThreadTile, rates: Any) -> float:
    """Of one thread tile."""
    layer = thread.layer
    conversions = thread.inputs * (layer.x.dtype.itemsize < 4 * layer.real_words)  # of each read
    tap_reads = thread.unrolled_rows * thread.tap_reads * (1 + thread.banded)  # banded ones are masked
    others = thread.input_rows * (1 + thread.row_reads * (1 + conversions)) + tap_reads + rates.pass_instructions
    each_pass = max(thread.multiply_adds + others, thread.multiply_adds * layer.real_words)
    each_store = rates.store_instructions + thread.store_width * layer.finishing_instructions
    return rates.thread_tile_instructions + thread.passes * each_pass + thread.stores * each_store


def _busy_cycles(block: BlockTile, loading: float, computing: float, runs: int, rates: Any) -> float:
    """That a block keeps the busiest unit of its SM for, given a thread's instructions."""
    thread, layer, halo, target = block.thread, block.layer, block.halo, block.target
    iterations: float = ceil_div(block.items, 32)  # of all warps
    if not thread.banded:  # whose warps skip no thread tile
        iterations *= math.prod(thread.counts) / math.prod(block.tile) / math.prod(block.grid)
    computing *= 1 + rates.uncached_share * (thread.multiply_adds > _CACHED_MULTIPLY_ADDS)
    multiplying, tensor = thread.passes * thread.multiply_adds, 0.0
    if thread.banded:
        computing *= rates.banded_slowness
        tensor = multiplying * rates.mma_cycles * target.matrix_slowness(layer.x.dtype)
    else:
        computing += multiplying * layer.real_words * (target.slowness(layer.problem.accumulator) - 1)

    reads = thread.input_rows * thread.row_reads * _wavefronts(block) * ceil_div(thread.input_bytes, VECTOR_BYTES)
    tap_bytes = min(block.abreast, 32) * min(thread.outputs * thread.tap_bytes, VECTOR_BYTES)
    reads += thread.unrolled_rows * thread.tap_reads * ceil_div(tap_bytes, BANK_BYTES)
    stored = thread.stores * _stored_sectors(block, rates)
    banks = iterations * (thread.passes * reads + max(thread.stores, stored / 4)) + halo.nbytes / 64
    run_sectors = ceil_div(halo.extents[2] * halo.pixels.pixel_bytes, SECTOR_BYTES * runs)
    fetching = halo.rows * runs * (run_sectors * rates.sector_cycles + rates.run_cycles)
    return overlapped(
        (iterations * computing + block.threads / 32 * loading) / 4 * rates.issue_cycles,
        banks * rates.bank_cycles,
        iterations * tensor,
        fetching + iterations * stored * rates.stored_sector_cycles,
    )


def _wavefronts(block: BlockTile) -> int:
    """The passes over the banks that a warp's read of the input takes."""
    size = 4 if block.thread.banded else min(block.thread.input_bytes, VECTOR_BYTES)
    row_step = block.row_step * block.halo.row_pitch % BANK_BYTES
    return _bank_passes(
        size, min(block.abreast, 32), min(block.tile[2], ceil_div(32, block.abreast)), block.column_step, row_step
    )


@functools.lru_cache(maxsize=2048)
def _bank_passes(size: int, abreast: int, across: int, step: int, row_step: int) -> int:
    unit = max(size, 4)
    row_step, together = row_step + (1 << 16), BANK_BYTES // unit
    starts = [run // across * row_step + run % across * step for run in range(ceil_div(32, abreast))]
    units = [at // unit for start in starts for at in range(start, start + abreast * size, size)]
    wavefronts = 0
    for first in range(0, 32, together):
        counts = [0] * together
        for each in {*units[first : first + together]}:
            counts[each % together] += 1
        wavefronts += max(counts)
    return wavefronts


def _stored_sectors(block: BlockTile, rates: Any) -> float:
    """That one store of a warp touches."""
    thread, layer, vectors, out = block.thread, block.layer, block.config.tile_vectors, block.layer.results[0]
    size = thread.store_width * out.dtype.itemsize
    step = thread.breadth * abs(out.strides[-1 if layer.planar else -2]) * layer.windows[2].gap
    sectors = max(size, min(step, ceil_div(block.abreast * size, SECTOR_BYTES) * SECTOR_BYTES) / block.abreast)
    if layer.planar:
        return sectors
    sectors = sectors if out.is_dense(-1) else 32 * thread.store_width
    return sectors * (rates.shared_sector_slowness if vectors < block.vectors and vectors * size % SECTOR_BYTES else 1)
