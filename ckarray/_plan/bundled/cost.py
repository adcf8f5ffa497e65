"""The bundled kernel's cost model."""

from ..._problem.problems import Product
from ..._problem.views import View
from ...epilogue._emit import cost
from ..family import ceil_div, overlapped
from ..schemes import Scheme
from ..target import LINE_BYTES, Target
from ..vector_tile import VectorTile
from .tile import Tile, pixels_adjacent, plane_pixels


def _fetch_work(x: VectorTile, target: Target) -> tuple[float, float]:
    """The cycles for which one tile's loads hold L1, and the instructions that bring it in."""
    rates, itemsize, step = target.rates["bundled"], x.x.dtype.itemsize, abs(x.x.strides[-2])
    channels = x.bundles * x.channels
    if x.is_dense:
        lines = x.pixels * max(channels * itemsize, min(step, LINE_BYTES)) / LINE_BYTES
        lines *= 1 if x.copy_width else min(x.width, x.channels) / x.load_width
    else:
        lines = x.pixels * channels * (min(step / LINE_BYTES, 1) + 1 / (32 * x.load_pixels) + 1 / x.extents[-1])
    loading, elements = rates.loaded_line_cycles * lines, x.pixels * channels / 32
    if x.copy_width:
        copying = rates.copy_cycles * elements / x.copy_width
        return loading + copying, rates.copy_slowness * x.threads / 32 * x.strips()[0]
    each = rates.load_instructions / (x.load_width * x.load_pixels) + rates.slicing_instructions * (x.slices - 1)
    return loading, x.parts / 32 * rates.part_instructions + elements * each


def _tile_cycles(tile: Tile, problem: Product, scheme: Scheme, target: Target) -> tuple[float, float]:
    """For one tile: if the SM had enough other work to hide every latency, and if its block ran alone."""
    rates, config, x = target.rates["bundled"], tile.config, tile.x
    # Each of these counts the instructions of all warps.
    steps = tile.busy_warps * (tile.k_steps - tile.has_half_step / 2)
    reads, weights = steps * tile.x_rows * config.bundles * x.slices, steps * tile.tap_rows * tile.column_tiles
    products = weights * config.row_tiles * len(scheme.products)
    accumulators = 4 * tile.busy_warps * config.row_tiles * tile.column_tiles
    loading, fetching = _fetch_work(x, target)

    # Shared memory and L1 have one path between them.
    y, width = tile.layer.y, tile.store_width()
    if tile.pixels_adjacent:
        width = plane_pixels(tile.layer)
        stored_lines = min(32 * abs(y.strides[-2]) / LINE_BYTES, 32) + 1 / width + 32 * (x.grid[-1] > 1) / x.outputs[-1]
    else:
        run = min(config.bundles * min(config.merged * tile.layer.filters, config.pixel_columns), tile.chunk_columns)
        stored_lines = 32 / run * min(abs(y.strides[-2]) / LINE_BYTES, 1)
    reading = rates.shared_cycles * (4 * reads + 2 * weights * x.slices + steps)
    moving = rates.shared_cycles * (x.pixels * x.vectors * x.slices / min(8 * x.vector_pixels, 16) + 2 * accumulators)
    moving += loading + rates.stored_line_cycles * accumulators * stored_lines

    if tile.pixels_adjacent:
        finishing = (
            rates.plane_store_instructions + rates.pixel_instructions * config.across / tile.column_tiles / 8
        ) / width
    else:
        finishing = rates.store_instructions / width
    finishing += rates.accumulator_instructions + cost(problem.epilogue)
    others = rates.issue_cycles * (fetching + accumulators * finishing + config.warps * rates.tile_instructions)
    looping = rates.issue_cycles * (5 * steps + reads + weights * x.slices + products * (1 + bool(scheme.slicing)))
    tensor = products * rates.mma_cycles * target.matrix_slowness(problem.x.dtype)

    multiplying = overlapped(reading, tensor, looping) * (1 + rates.lone_loop_slowness / tile.busy_warps)
    alone = multiplying + overlapped(moving, others * (1 + rates.lone_warp_slowness / config.warps))
    return overlapped(reading + moving, tensor, looping + others), alone


def _run_slowness(tile: Tile, view: View, target: Target) -> float:
    """Memory is slower where the tiles cut x or the result into short runs."""
    rates, pixel_step = target.rates["bundled"], max(abs(view.strides[-2]), 1)
    if pixels_adjacent(view):
        return 1 + rates.cut_bytes * (tile.x.grid[-1] - 1) / (view.shape[-2] * pixel_step)
    tiles = tile.channel_tiles // (tile.filter_tiles if view is tile.layer.x else 1)
    return 1 + rates.run_bytes * (tiles - 1) / (view.shape[-1] * view.dtype.itemsize)


def _memory_cycles(tile: Tile, target: Target) -> float:
    rates, layer, x = target.rates["bundled"], tile.layer, tile.x
    reread = max(tile.count * x.pixels * tile.filter_tiles * layer.x.shape[-1] / layer.x.size - 1, 0)
    reading = target.memory_cycles(layer.x) * (1 + rates.reread_share * reread)
    writing = target.memory_cycles(layer.y, *layer.ds)
    return reading * _run_slowness(tile, layer.x, target) + writing * _run_slowness(tile, layer.y, target)


def cycles(tile: Tile, blocks_per_sm: int, tile_step: int, problem: Product, scheme: Scheme, target: Target) -> float:
    rates = target.rates["bundled"]
    blocks = ceil_div(tile.channel_tiles * tile_step, target.sms)  # of the busiest SM
    at_once = min(blocks, blocks_per_sm)
    x, (busy, alone) = tile.x, _tile_cycles(tile, problem, scheme, target)
    if not x.copy_width:
        alone += rates.gather_cycles * ceil_div(x.parts, x.threads * x.batch)
    alone += rates.barrier_cycles if tile.config.stages > 1 else rates.refill_cycles
    iteration = overlapped(at_once * busy, alone, sharpness=2)
    filters = 16 * tile.k_steps * tile.tap_rows * tile.column_tiles  # in vectors
    start = rates.start_cycles + filters * (rates.filter_cycles * at_once + rates.filter_wait_cycles / x.threads)
    computing = ceil_div(blocks, at_once) * (start + ceil_div(tile.count, tile_step) * iteration)
    return target.launch_cycles + overlapped(computing, _memory_cycles(tile, target), sharpness=6)
