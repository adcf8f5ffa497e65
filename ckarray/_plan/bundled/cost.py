"""The bundled kernel's cost model."""

from ..._problem.problems import Product
from ...epilogue._emit import cost
from ..family import ceil_div, overlapped
from ..schemes import Scheme
from ..target import LINE_BYTES, Target
from .tile import Tile


def _tile_cycles(tile: Tile, problem: Product, scheme: Scheme, target: Target) -> float:
    """For one tile, if the SM had enough other work to hide every latency."""
    rates, config, x = target.rates["bundled"], tile.config, tile.x
    itemsize, slice_products = problem.x.dtype.itemsize, scheme.instructions
    # Each of these counts the instructions of all warps.
    steps = tile.busy_warps * tile.k_steps
    reads, weights = steps * tile.x_rows * config.bundles, steps * tile.tap_rows * tile.column_tiles
    products = weights * config.row_tiles
    vectors = x.pixels * x.vectors / (32 + 32 * x.paired)
    loads = vectors * 16 / (itemsize * max(x.copy_width, 1))
    accumulators = 4 * tile.busy_warps * config.row_tiles * tile.column_tiles

    # Shared memory and L1 have one path between them.
    stored_lines = 2 + config.stacked if tile.pixels_adjacent else 32 / tile.chunk_columns
    shared = rates.shared_cycles * (4 * reads + 2 * weights + steps + 4 * vectors + 2 * accumulators)
    shared += loads + rates.stored_line_cycles * accumulators * stored_lines

    issued = 5 * steps + 1.5 * reads + weights + products
    if scheme.slicing:  # each product of slices, and four additions to promote their sum
        issued += rates.slicing_instructions * scheme.slices * (4 * reads + 2 * weights)
        issued += (slice_products + 3) * products
    issued += rates.copy_slowness * config.warps * x.strips()[0] if x.copy_width or x.scatters else x.pixels
    issued += loads * rates.element_instructions * (not x.copy_width)
    storing = rates.plane_store_instructions if tile.pixels_adjacent else rates.store_instructions
    finishing = storing / tile.store_width() + rates.accumulator_instructions
    issued += accumulators * (finishing + cost(problem.epilogue))
    tensor = products * slice_products * rates.mma_cycles * target.matrix_slowness(problem.x.dtype)
    return overlapped(shared, tensor, issued * rates.issue_cycles)


def _memory_cycles(tile: Tile, target: Target) -> float:
    rates, layer, x = target.rates["bundled"], tile.layer, tile.x
    run = min(x.vectors * 16, LINE_BYTES) if tile.channel_tiles > 1 and x.copy_width else LINE_BYTES
    reread = max(tile.count * x.pixels * tile.filter_tiles * layer.x.shape[-1] / layer.x.size - 1, 0)
    reading = target.memory_cycles(layer.x) * (1 + rates.reread_share * reread)
    return (reading + target.memory_cycles(layer.y, *layer.ds)) * (1 + rates.run_bytes / run)


def cycles(tile: Tile, blocks_per_sm: int, tile_step: int, problem: Product, scheme: Scheme, target: Target) -> float:
    rates = target.rates["bundled"]
    blocks = ceil_div(tile.channel_tiles * tile_step, target.sms)  # of the busiest SM
    at_once = min(blocks, blocks_per_sm)
    latency = rates.copy_cycles if tile.x.copy_width else rates.gather_cycles
    iteration = _tile_cycles(tile, problem, scheme, target) * (at_once + rates.lone_warp_slowness / tile.busy_warps)
    iteration += rates.barrier_cycles if tile.config.stages > 1 else latency
    start = rates.start_cycles + 2 * tile.k_steps * tile.tap_rows * tile.column_tiles * rates.filter_cycles * at_once
    computing = ceil_div(blocks, at_once) * (start + ceil_div(tile.count, tile_step) * iteration)
    return target.launch_cycles + overlapped(computing, _memory_cycles(tile, target), sharpness=6)
