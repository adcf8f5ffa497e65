"""The cost model of the depthwise weight gradient."""

import math

from ..._problem import dtypes
from ..family import ceil_div, overlapped
from ..halo.unrolled import UnrolledHalo
from ..target import SECTOR_BYTES, Target
from .tile import Engine


def _fetch_cycles(halo: UnrolledHalo, tile_counts: tuple[int, ...], target: Target) -> float:
    """For one tile to come from L2. Padding is not fetched, and a run of adjacent bytes brings whole sectors."""
    rates, elements = target.rates["depthwise_gradient"], 1.0
    for side, extent, length, count in zip(
        halo.sides, halo.extents, halo.source.view.shape[1:], tile_counts, strict=True
    ):
        overlap = max(extent - side.corner_step / side.gap, 0) * (count - 1)
        elements *= min(extent, (length / side.gap + overlap) / count) if side.corner_step or count == 1 else extent
    run = halo.run_bytes
    sectors = (run + SECTOR_BYTES - math.gcd(run, 2 * halo.copy_bytes, SECTOR_BYTES)) / SECTOR_BYTES
    run_cycles = rates.sector_cycles * sectors + rates.line_cycles * (sectors + 3) / 4
    return elements * halo.source.itemsize / run * run_cycles


def _issue_cycles(engine: Engine, instructions: float, target: Target) -> float:
    """For one warp's share of a tile."""
    rates, work, problem = target.rates["depthwise_gradient"], engine.work, engine.gradient.problem
    if engine.tile.by_mma:
        arithmetic = max(work.products * rates.mma_cycles, 2 * work.packing) * target.matrix_slowness(problem.x.dtype)
    elif dtypes.is_wide(problem.accumulator):
        arithmetic = work.products * rates.wide_fma_cycles * target.slowness(problem.accumulator)
    else:
        return instructions
    return overlapped(instructions, arithmetic, sharpness=8)


def cycles(engine: Engine, stages: int, blocks_per_sm: int, splits: int, target: Target) -> float:
    """Without the reducer."""
    rates = target.rates["depthwise_gradient"]
    # What one tile asks of an SM's units, and what the whole call asks of memory.
    instructions = rates.tile_instructions + engine.work.instructions
    shared, fetch, memory = engine.warps * engine.work.shared_cycles, 0.0, 0.0
    for halo, read_share in (engine.x, engine.gradient.read_share), (engine.dy, 1):
        copy_instructions = rates.copy_instructions if halo.is_asynchronous else rates.register_copy_instructions
        instructions += halo.copies * copy_instructions / engine.threads
        shared += halo.copies / 32 * (rates.copy_shared_cycles + halo.copy_bytes / 4)
        fetch += _fetch_cycles(halo, (*engine.tile_grid[1:4], 1), target)
        slowness = rates.memory_slowness + rates.short_run_slowness * SECTOR_BYTES / max(halo.run_bytes, SECTOR_BYTES)
        memory += halo.source.nbytes * read_share * slowness / target.memory_rate

    blocks = ceil_div(engine.blocks * splits, target.sms)  # of the busiest SM
    at_once = min(blocks_per_sm, blocks)
    waves, k_tiles = ceil_div(blocks, at_once), ceil_div(engine.k_tiles, splits)
    busy = blocks / waves
    # One iteration of the main loop, in which each of the SM's blocks takes a tile.
    scheduler_warps = ceil_div(engine.warps * at_once, 4) * busy / at_once
    stall = rates.mma_stall_cycles if engine.tile.by_mma else rates.stall_cycles
    issuing = _issue_cycles(engine, instructions, target) * (rates.issue_cycles * scheduler_warps + stall)
    computing = overlapped(issuing, rates.shared_slowness * shared * busy) + rates.barrier_cycles / busy
    fetching = overlapped(fetch * busy, memory / (waves * k_tiles), sharpness=8)
    if stages == 1:
        serial_share = rates.lockstep_share + (1 - rates.lockstep_share) / busy
        latency = rates.latency_cycles + (computing + fetching) * serial_share
    else:
        latency = rates.latency_cycles + fetch
        computing += rates.blocked_share * fetch
    main_loop = k_tiles * overlapped(computing, fetching, latency)
    ends = rates.start_cycles + rates.tail_share * min(computing, fetching)
    ends += rates.partial_cycles * engine.staged_partials * busy
    return target.launch_cycles + rates.cold_cycles * instructions + waves * (main_loop + ends)
