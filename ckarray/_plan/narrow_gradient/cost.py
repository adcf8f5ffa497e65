"""The narrow weight gradient's cost model."""

from ..family import ceil_div, overlapped
from ..target import Target
from ..vector_tile import VectorTile
from .tile import THREADS, WARPS, Accumulators, Stage


def _step_cycles(accumulators: Accumulators, target: Target) -> tuple[float, float, float]:
    """Of the tensor cores, shared memory and the schedulers, for one step of every warp."""
    rates, rows, columns = target.rates["narrow_gradient"], accumulators.row_tiles, accumulators.column_tiles
    products = 2 * rows * columns * accumulators.scheme.instructions
    others = 4 * rows + columns
    if accumulators.scheme.slicing:  # additions that promote the sums, and a load and the slices of each factor
        others = 4 * rows * columns + (8 * rows + 4 * columns) * (1 + 2 * accumulators.scheme.slices)
    tensor = rates.mma_cycles * products * target.matrix_slowness(accumulators.layer.x.dtype)
    shared = rates.shared_cycles * (8 * rows + 4 * columns + 2)
    return WARPS * tensor, WARPS * shared, WARPS * rates.issue_cycles * (products + others + 12)


def rough_cycles(accumulators: Accumulators, target: Target) -> float:
    """With no K tile chosen: enough to tell which kernels are worth fitting."""
    rates, config, layer = target.rates["narrow_gradient"], accumulators.config, accumulators.layer
    pixels, step_pixels = layer.y.size / layer.y.shape[-1], accumulators.step_pixels * accumulators.slices
    products = overlapped(*_step_cycles(accumulators, target), sharpness=2) / step_pixels
    halo = (1 + 0.15 * layer.taps**0.5) * layer.x.size / layer.x.shape[-1] / pixels
    fetched = 0.0
    for view, count, reads in (layer.x, config.channels, halo), (layer.y, config.filters, 1):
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


def _k_tile_cycles(stage: Stage, target: Target) -> tuple[float, float]:
    """For which a K tile keeps an SM busy, and the times that its block waits for a gather."""
    rates, accumulators = target.rates["narrow_gradient"], stage.accumulators
    steps = ceil_div(stage.dy.pixels, accumulators.step_pixels * accumulators.slices)
    tensor, shared, issue = (steps * each for each in _step_cycles(accumulators, target))
    fetched = waits = 0.0
    for tile in stage.x, stage.dy:
        vectors = tile.pixels * tile.vectors
        if tile.copy_width:
            issue += rates.copy_cycles * vectors * accumulators.vector_width / tile.copy_width / 32
        else:
            issue += (rates.gather_cycles * tile.bundles * tile.channels + rates.pixel_cycles) * tile.pixels / 32
            waits += ceil_div(tile.pixels, THREADS * max(4 // tile.vectors, 1)) * ceil_div(tile.vectors, 4)
        shared += rates.shared_cycles * vectors / 8
        fetched += _fetched_bytes(tile, rates.run_bytes)
    units = tensor, shared, issue + rates.k_tile_cycles, fetched / rates.l2_bytes
    return overlapped(*units, sharpness=1.43), waits  # they overlap poorly


def cycles(stage: Stage, stages: int, blocks_per_sm: int, splits: int, target: Target) -> float:
    """Without the reducer."""
    rates, accumulators = target.rates["narrow_gradient"], stage.accumulators
    busy, waits = _k_tile_cycles(stage, target)
    blocks, k_tiles = ceil_div(splits * accumulators.blocks, target.sms), ceil_div(stage.k_tiles, splits)
    alone = busy + rates.barrier_cycles + rates.latency_cycles * (waits + (stages == 1))
    working = k_tiles * overlapped(blocks * busy, ceil_div(blocks, blocks_per_sm) * alone)
    memory = target.memory_cycles(stage.x.x, stage.dy.x)
    ends = rates.start_cycles + blocks * accumulators.nbytes / rates.ending_bytes
    return target.launch_cycles + overlapped(working, memory) + ends
