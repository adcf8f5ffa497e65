"""The narrow-group kernel's cost model. Its rates are an H100's, fitted to times from asv_benchmarks/sweep.py."""

import collections
import functools
import math

from ..._problem.views import VECTOR_BYTES
from ..family import LAUNCH_CYCLES, ceil_div, overlapped
from ..target import Target
from .tiling import Tiling

_ISSUE_CYCLES = 1.02  # of an instruction, on each of a processor's four schedulers
_CACHED_CODE = 1700  # multiply-adds that a loop can have before their fetching shows
_UNCACHED_PENALTY = 0.205
_LONE_CYCLES = 0.583  # that an instruction stalls for, in a warp that has its scheduler to itself
_START_INSTRUCTIONS = 36
_TAP_INSTRUCTIONS = 7.31
_MMA_CYCLES = 2.41  # of a processor
_BANDED_SLOWNESS = 2.3  # for moving operands into place, and looking for sums to repair
_BANK_CYCLES = 1.01  # of a 128-byte access to shared memory
_RUN_CYCLES = 0.338  # for each run of memory that a block reads
_SECTOR_CYCLES = 1.46  # of a processor's traffic with L2
_STORED_SECTOR_CYCLES = 0.823
_SHARED_SECTOR_PENALTY = 5.12  # where two blocks write parts of one
_LOAD_CYCLES = 1250  # until a brick lands
_WIDE_GROUP_SLOWNESS = 1.25  # the other rates are from depthwise layers
_FIXED_CYCLES = 3360
_FILL_SHARE = 0.364  # of the first blocks' loads, which nothing overlaps
_DRAIN_SHARE = 0.206  # of the last blocks' arithmetic, likewise
_LAST_WAVE_SHARE = 0.915  # that a wave takes however few blocks it has
_MEMORY_SLOWNESS = 0.901
_ODD_WIDTH_SLOWNESS = 1.3  # for stores of single elements, which split sectors
_PAGE_BYTES = 4.2  # what starting a new run of memory costs


@functools.lru_cache(maxsize=4096)
def _bank_rounds(lanes: int, size: int, step: int, across: int, line_step: int) -> int:
    """Of a warp that reads runs of `lanes` × `size` bytes, `across` of them `step` apart and then on further lines."""
    size, together, rounds = min(size, VECTOR_BYTES), 128 // max(min(size, VECTOR_BYTES), 4), 0
    runs = [run // across * line_step + run % across * step for run in range(ceil_div(32, lanes))]
    units = [(start + lane * size) // max(size, 4) for start in runs for lane in range(lanes)]
    for first in range(0, 32, together):
        rounds += max(collections.Counter(unit % together for unit in {*units[first : first + together]}).values())
    return rounds


def _sectors(lanes: int, size: int, step: int) -> float:
    """That a warp touches, where runs of `lanes` × `size` bytes start `step` apart."""
    return max(size, min(step / lanes, ceil_div(lanes * size, 32) * 32 / lanes))


def _processor_cycles(tiling: Tiling, warp_loading: float, runs: int, target: Target) -> float:
    """That a block keeps the busiest unit of its processor for."""
    patch, seen, brick, lanes = tiling.patch, tiling.seen, tiling.brick, tiling.warp_lanes
    across, out, patches = seen.sweeps[2], seen.results[0], math.prod(tiling.tile)
    turns: float = ceil_div(tiling.items, 32)
    if not tiling.banded:  # whose warps skip no patch
        turns *= math.prod(patch.counts) / patches / math.prod(tiling.grid)
    instructions = patch.instructions * (1 + _UNCACHED_PENALTY * (patch.multiply_adds > _CACHED_CODE))
    multiplying, tensor = patch.passes * patch.multiply_adds, 0.0
    if tiling.banded:
        instructions *= _BANDED_SLOWNESS
        tensor = multiplying * _MMA_CYCLES * target.matrix_slowness(seen.x.dtype)
    else:
        instructions += multiplying * patch.real_words * (target.slowness(seen.problem.accumulator) - 1)

    line_step = tiling.patch_lines * brick.pitches[2]
    wrap = (tiling.tile[2], line_step % 128 + (1 << 16)) if tiling.tile[2] * lanes < 32 else (32, 0)
    rounds = _bank_rounds(min(lanes, 32), 4 if tiling.banded else patch.input_bytes, tiling.patch_bytes, *wrap)
    reads = patch.lines * patch.line_reads * rounds * ceil_div(patch.input_bytes, VECTOR_BYTES)
    reads += (
        patch.unrolled_rows
        * patch.row_tap_reads
        * ceil_div(min(lanes, 32) * min(patch.outputs * patch.tap_bytes, VECTOR_BYTES), 128)
    )
    column_step = abs(out.strides[-1 if seen.planar else -2]) * across.gap
    stored = patch.stores * _sectors(lanes, patch.store_width * out.dtype.itemsize, patch.breadth * column_step)
    if not (seen.planar or out.is_dense(-1)):
        stored = patch.stores * 32 * patch.store_width
    if not seen.planar and tiling.lanes < tiling.vectors and tiling.lanes * patch.outputs * out.dtype.itemsize % 32:
        stored *= _SHARED_SECTOR_PENALTY
    banks = turns * (patch.passes * reads + max(patch.stores, stored / 4)) + brick.nbytes / 64
    fetched = brick.lines * runs * ceil_div(brick.extents[2] * brick.source.pixel_bytes, 32 * runs)
    return overlapped(
        (turns * instructions + tiling.threads / 32 * warp_loading) / 4 * _ISSUE_CYCLES,
        banks * _BANK_CYCLES,
        turns * tensor,
        fetched * _SECTOR_CYCLES + brick.lines * runs * _RUN_CYCLES + turns * stored * _STORED_SECTOR_CYCLES,
    )


@functools.lru_cache(maxsize=2048)
def cycles(tiling: Tiling, target: Target) -> float:
    patch, seen, brick, source = tiling.patch, tiling.seen, tiling.brick, tiling.brick.source
    taps = ceil_div(tiling.terms * tiling.lanes * patch.outputs, tiling.threads)
    loading = _START_INSTRUCTIONS + brick.instructions + _TAP_INSTRUCTIONS * taps
    runs = 1 if source.x.strides[-2] * seen.sweeps[2].gap == source.pixel_bytes else brick.extents[2]  # of a line
    busy = _processor_cycles(tiling, loading, runs, target) * (_WIDE_GROUP_SLOWNESS if seen.channels >= 4 else 1)
    turns = ceil_div(tiling.items, tiling.threads)
    waiting = _LOAD_CYCLES + (loading + turns * patch.instructions) * _LONE_CYCLES
    if source.piece_bytes < 4:  # each such copy passes through a register
        waiting += brick.lines * brick.pieces / tiling.threads * _LOAD_CYCLES

    blocks = ceil_div(tiling.blocks, target.sms)
    by_shared = target.blocks_holding(tiling.shared_bytes)
    resident = min(patch.most_threads // tiling.threads, by_shared, blocks)
    waves = blocks / resident + _LAST_WAVE_SHARE * (-blocks % resident) / resident
    processor = blocks * busy + waves * waiting
    processor += _FILL_SHARE * resident * brick.nbytes * target.sms / target.memory_rate

    memory = seen.moved_bytes / target.memory_rate
    memory *= _MEMORY_SLOWNESS + _PAGE_BYTES * runs / source.pixel_bytes / brick.extents[2]
    if seen.planar and not seen.results[0].holds_vectors(-1, 2):
        memory *= _ODD_WIDTH_SLOWNESS
    memory += _DRAIN_SHARE * resident * busy
    return LAUNCH_CYCLES + _FIXED_CYCLES + overlapped(processor, memory, sharpness=6)
