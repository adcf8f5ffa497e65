"""The bundled kernel's cost model. Its rates are an H100's, fitted to times from asv_benchmarks/sweep.py."""

import functools

from ...epilogue._emit import cost
from ..family import LAUNCH_CYCLES, ceil_div, overlapped
from .tiling import Tiling

# Cycles of a processor.
_SHARED_CYCLES = 0.863  # for 128 bytes of shared memory
_STORED_LINE_CYCLES = 2.5  # for each cache line that a warp's store touches
_PRODUCT_CYCLES = 1.66
_INSTRUCTION_CYCLES = 0.402
_FEW_WARPS = 2.1  # with this many at work on a processor, latencies double its time
# Instructions of a warp.
_COPY_SLOWNESS = 1.34  # against the tile's own count
_ELEMENT_INSTRUCTIONS = 7.76  # of a load that is no vector
_STORE_INSTRUCTIONS = 73.1
_SPLIT_INSTRUCTIONS = 2.1  # of a float32
# Latencies.
_BARRIER_CYCLES = 85
_COPY_CYCLES = 247
_GATHER_CYCLES = 467
_START_CYCLES = 6260
_FILTER_CYCLES = 18.5  # for 128 bytes of a block's filters
_REREAD_SHARE = 0.164  # of what a byte costs, when it comes again from L2
_RUN_BYTES = 2.78  # what each run of adjacent bytes costs memory beyond its own


def _box_cycles(tiling: Tiling) -> float:
    """For one box, if the processor had enough other work to hide every latency."""
    shape, problem, tile = tiling.shape, tiling.problem, tiling.tile
    itemsize, split = problem.x.dtype.itemsize, problem.x.dtype.itemsize == 4
    steps = tiling.busy_warps * tiling.steps
    reads, weights = steps * tiling.lines * shape.bundles, steps * tiling.tap_rows * tiling.slab_tiles
    products = weights * shape.row_tiles
    cells = tile.pixels * tile.cells / (32 + 32 * tile.paired)
    loads = cells * 16 / (itemsize * max(tile.copy_width, 1))
    sums = 4 * tiling.busy_warps * shape.row_tiles * tiling.slab_tiles
    stores = sums / tiling.store_width

    # Shared memory and L1 have one path between them.
    stored_lines = 2 + shape.stacked if tiling.pixels_adjacent else 32 / tiling.chunk_columns
    shared = _SHARED_CYCLES * (4 * reads + 2 * weights + steps + 4 * cells + 2 * sums)
    shared += loads + _STORED_LINE_CYCLES * sums * stored_lines

    issued = 5 * steps + 1.5 * reads + weights + products
    issued += split * (_SPLIT_INSTRUCTIONS * (4 * reads + 2 * weights) + 6 * products)
    issued += _COPY_SLOWNESS * shape.warps * tile.copy_instructions if tile.copy_width or tile.scatters else tile.pixels
    issued += loads * _ELEMENT_INSTRUCTIONS * (not tile.copy_width)
    issued += stores * _STORE_INSTRUCTIONS + sums * (2.5 + cost(problem.epilogue))
    tensor = products * (1 + 2 * split) * _PRODUCT_CYCLES * tiling.target.matrix_slowness(problem.x.dtype)
    return overlapped(shared, tensor, issued * _INSTRUCTION_CYCLES)


@functools.lru_cache(maxsize=256)
def cycles(tiling: Tiling) -> float:
    shape, problem, tile = tiling.shape, tiling.problem, tiling.tile
    on_each = ceil_div(tiling.slabs * tiling.slab_blocks, tiling.target.sms)
    together, turns = min(on_each, tiling.resident), ceil_div(tiling.boxes, tiling.slab_blocks)
    waiting = _BARRIER_CYCLES if shape.stages > 1 else _COPY_CYCLES if tile.copy_width else _GATHER_CYCLES
    turn = _box_cycles(tiling) * (together + _FEW_WARPS / tiling.busy_warps) + waiting
    start = _START_CYCLES + 2 * tiling.steps * tiling.tap_rows * tiling.slab_tiles * _FILTER_CYCLES * together
    computing = ceil_div(on_each, together) * (start + turns * turn)
    run = min(tile.cells * 16, 128) if tiling.slabs > 1 and tile.copy_width else 128
    reread = max(tiling.boxes * tile.pixels * tiling.shares * tile.x.shape[-1] / tile.x.size - 1, 0)
    memory = tiling.target.memory_cycles(problem.out, *problem.ds) + tiling.target.memory_cycles(problem.x) * (
        1 + _REREAD_SHARE * reread
    )
    memory *= 1 + _RUN_BYTES / run
    return LAUNCH_CYCLES + overlapped(computing, memory, sharpness=6)
