"""The bundled kernel's cost model. Its rates are an H100's, fitted to times from asv_benchmarks/sweep.py."""

from ..epilogue._emit import cost
from .bundled_tiling import Tiling
from .family import LAUNCH_CYCLES, ceil_div, memory_cycles, overlapped

_SHARED_SLOWNESS = 0.807
_LINE_WAVEFRONTS = 1.74
_PRODUCT_CYCLES = 1.62
_ISSUED = 2.65
_COPY_SLOWNESS = 2.09
_ELEMENT_INSTRUCTIONS = 9.71
_STORE_INSTRUCTIONS = 60
_BOX_INSTRUCTIONS = 61.8
_WARP_CYCLES = 2.28
_BARRIER_CYCLES = 159
_COPY_CYCLES = 606
_GATHER_CYCLES = 2180
_START_CYCLES = 2360
_WORD_CYCLES = 15
_WORD_WAIT = 166
_RUN_BYTES = 4.11


def cycles(tiling: Tiling) -> float:
    shape, problem, tile = tiling.shape, tiling.problem, tiling.tile
    split, itemsize = problem.x.dtype.itemsize == 4, problem.x.dtype.itemsize
    # Of a box, in instructions of one warp.
    steps = tiling.busy_warps * tiling.steps
    reads, weights = steps * tiling.lines * shape.bundles, steps * tiling.tap_rows * tiling.slab_tiles
    products = weights * shape.row_tiles
    cells = tile.pixels * tile.cells / (32 + 32 * tile.paired)
    loads = cells * 16 / (itemsize * max(tile.copy_width, 1))
    sums = tiling.busy_warps * shape.row_tiles * tiling.slab_tiles / 2  # eight for each lane
    stores = sums * 8 / tiling.store_width

    # Shared memory and L1 share one path, which takes a cache line a cycle.
    store_lines = (
        (1 + shape.stacked) * tiling.store_width
        if tiling.pixels_adjacent
        else 32 * tiling.store_width / tiling.chunk_columns
    )
    load_lines = (
        max(4, 32 * tile.copy_width * itemsize / (16 * tile.cells)) if tile.copy_width else 2 + 4 * tile.scatters
    )
    shared = 4 * reads + 2 * weights + steps + 4 * cells + 16 * sums
    shared += _LINE_WAVEFRONTS * (loads * load_lines + stores * store_lines)
    issued = reads * (1.5 + 12 * split) + weights * (1 + 6 * split) + products * (1 + 6 * split) + 5 * steps
    issued += _COPY_SLOWNESS * shape.warps * tile.copy_instructions if tile.copy_width or tile.scatters else tile.pixels
    issued += loads * _ELEMENT_INSTRUCTIONS * (not tile.copy_width)
    issued += stores * _STORE_INSTRUCTIONS * (0.6 if tiling.pixels_adjacent else 1) + sums * (
        20 + 8 * cost(problem.epilogue)
    )
    issued += _BOX_INSTRUCTIONS * shape.warps
    tensor = products * (1 + 2 * split) * _PRODUCT_CYCLES
    busy = overlapped(_SHARED_SLOWNESS * shared, tensor, issued / _ISSUED)

    # A block alone is held up by latencies, which the others on its processor hide.
    if shape.stages > 1:
        waiting: float = _BARRIER_CYCLES
    else:
        waiting = _COPY_CYCLES if tile.copy_width else _GATHER_CYCLES * (0.5 + cells / 4 / shape.warps)
    alone = max(busy, _WARP_CYCLES * issued / tiling.busy_warps) + waiting
    on_each = ceil_div(tiling.slabs * tiling.slab_blocks, tiling.target.processors)
    together, turns = min(on_each, tiling.resident), ceil_div(tiling.boxes, tiling.slab_blocks)
    words = 2 * tiling.steps * tiling.tap_rows * tiling.slab_tiles
    start = _START_CYCLES + words * (_WORD_CYCLES * together + _WORD_WAIT / shape.warps)
    computing = ceil_div(on_each, together) * (start + turns * overlapped(together * busy, alone, sharpness=3))
    run = min(tile.cells * 16, 128) if tiling.slabs > 1 and tile.copy_width else 128
    memory = memory_cycles(problem.x, problem.out, *problem.ds) * (1 + _RUN_BYTES / run)
    return LAUNCH_CYCLES + overlapped(computing, memory, sharpness=6)
