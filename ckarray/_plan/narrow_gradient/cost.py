"""The narrow weight gradient's cost model."""

from ..family import ceil_div, overlapped
from ..target import Target
from ..vector_tile import VectorTile
from .tile import THREADS, WARPS, Accumulators, Stage

_SHARPNESS = 3.6  # with which an SM's units overlap


def _step_cycles(accumulators: Accumulators, target: Target) -> tuple[float, float, float]:
    """Of the tensor cores, shared memory and the schedulers, for one step of every warp."""
    rates, rows, columns = target.rates["narrow_gradient"], accumulators.row_tiles, accumulators.column_tiles
    products = 2 * rows * columns * accumulators.scheme.instructions
    others, read = 4 * rows + 2 * columns, 8 * rows + 4 * columns
    if accumulators.config.holds_slices:  # additions promote the sums
        others, read = 4 * rows * columns + 4 * rows + 2 * columns, 12 * (rows + ceil_div(columns, 2))
    elif accumulators.scheme.slicing:  # and each factor has a load and its slices
        others = 4 * rows * columns + read * (1 + 2 * accumulators.scheme.slices)
    tensor = rates.mma_cycles * products * target.matrix_slowness(accumulators.layer.x.dtype)
    if accumulators.scheme.accumulator.itemsize == 8:
        tensor = rates.double_mma_cycles * rows * columns
    shared = rates.shared_cycles * (read + 3)
    return WARPS * tensor, WARPS * shared, WARPS * rates.issue_cycles * (products + others + 12)


def rough_cycles(accumulators: Accumulators, target: Target) -> float:
    """With no K tile chosen: enough to tell which kernels are worth fitting."""
    rates, config, layer = target.rates["narrow_gradient"], accumulators.config, accumulators.layer
    shifts, step_pixels = accumulators.shifts, accumulators.step_pixels * accumulators.slices
    products = overlapped(*_step_cycles(accumulators, target), sharpness=2) / step_pixels
    pixels, fetched = shifts.pixels, 0.0
    for view, count, taps in (layer.x, config.channels, shifts.row_taps), (layer.y, config.filters, shifts.column_taps):
        reads = (0.85 + 0.15 * taps**0.7) * view.size / view.shape[-1] / pixels
        run = max(config.bundles * config.merged * count, accumulators.vector_width) * view.dtype.itemsize
        fetched += reads * (run + rates.run_bytes * (abs(view.strides[-2]) > run))
    ending = 4 * accumulators.nbytes / rates.ending_bytes / accumulators.slices**0.5
    return accumulators.blocks * pixels / target.sms * (products + fetched / rates.l2_bytes) + ending


def _fetched_bytes(tile: VectorTile, run_bytes: float) -> float:
    channels, pixel_step = tile.bundles * tile.channels, abs(tile.x.strides[-2])
    if tile.x.is_dense(-1):
        run = channels * tile.x.dtype.itemsize
        return tile.pixels * (run + run_bytes / (1 if pixel_step > run else tile.extents[-1]))
    return tile.pixels * channels * (min(pixel_step, run_bytes) + run_bytes / tile.extents[-1])


def _fetch_cycles(stage: Stage, target: Target) -> tuple[float, float, float, float]:
    """Of shared memory, the schedulers and L2 for one K tile, and the times that a thread waits for a gather."""
    rates, width = target.rates["narrow_gradient"], stage.accumulators.vector_width
    shared, issue, fetched, waits = 0.0, rates.k_tile_cycles, 0.0, 0
    for tile in stage.x, stage.dy:
        vectors = tile.pixels * tile.vectors / 32  # for a whole warp
        if tile.copy_width:
            issue += rates.copy_cycles * vectors * width / tile.copy_width
            shared += rates.copy_shared_cycles * vectors * width / tile.copy_width
        else:
            loads = tile.pixels * tile.bundles * tile.channels / (32 * tile.load_width * tile.load_pixels)
            issue += rates.gather_cycles * loads + rates.part_cycles * tile.parts / 32
            issue += rates.slicing_cycles * vectors * (tile.slices > 1)
            shared += rates.gather_shared_cycles * loads * max(tile.load_width * tile.x.dtype.itemsize / 4, 1)
            shared += rates.store_shared_cycles * vectors * tile.slices
            waits += ceil_div(tile.parts, THREADS * tile.batch)
        fetched += _fetched_bytes(tile, rates.run_bytes)
    return shared, issue, fetched / rates.l2_bytes, waits


def cycles(stage: Stage, blocks_per_sm: int, splits: int, target: Target) -> float:
    """Without the reducer."""
    rates, accumulators = target.rates["narrow_gradient"], stage.accumulators
    blocks, k_tiles = ceil_div(splits * accumulators.blocks, target.sms), ceil_div(stage.k_tiles, splits)
    waves = ceil_div(blocks, blocks_per_sm)
    at_once = blocks / waves
    # What one K tile asks of an SM's units, which overlap poorly.
    steps = ceil_div(stage.steps, accumulators.slices)
    tensor, shared, issue = (steps * each for each in _step_cycles(accumulators, target))
    fetch_shared, fetch_issue, l2, waits = _fetch_cycles(stage, target)
    memory = rates.memory_slowness * target.memory_cycles(stage.x.x, stage.dy.x) / (blocks * k_tiles)
    multiplying = overlapped(tensor, shared, issue, sharpness=_SHARPNESS)
    fetching = overlapped(fetch_shared, fetch_issue, l2, memory, sharpness=_SHARPNESS)
    busy = overlapped(tensor, shared + fetch_shared, issue + fetch_issue, l2, sharpness=_SHARPNESS)
    # What it takes of a block that has the SM to itself.
    waiting = rates.latency_cycles * stage.is_asynchronous + rates.gather_latency_cycles * waits
    if accumulators.config.stages == 1:
        alone = fetching + waiting + multiplying
    elif stage.is_asynchronous:
        alone = fetching + waiting
    else:
        alone = waiting + rates.staggered_share * (fetching + multiplying)
    period = overlapped((at_once + rates.lone_share / at_once) * busy, at_once * memory, alone) + rates.barrier_cycles
    ends = waiting + at_once * rates.ramp_share * (fetching + multiplying) + accumulators.nbytes / rates.ending_bytes
    return target.launch_cycles + rates.start_cycles + waves * ((k_tiles - 1) * period + ends)
