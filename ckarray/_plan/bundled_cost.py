"""The bundled kernel's cost model. Its rates are an H100's, fitted to times from asv_benchmarks/sweep.py."""

from ..epilogue._emit import cost
from .bundled_tiling import Tiling
from .family import LAUNCH_CYCLES, ceil_div, memory_cycles, overlapped


def cycles(tiling: Tiling) -> float:
    shape, problem, tile = tiling.shape, tiling.problem, tiling.tile
    split = problem.x.dtype.itemsize == 4
    steps = shape.warps * tiling.steps
    reads, products = steps * shape.row_tiles * shape.bundles, steps * shape.row_tiles * tiling.slab_tiles
    loaded, sums = tile.pixels * tile.cells / (32 + 32 * tile.paired), tiling.room * tiling.slab_tiles / 32
    pieces = 16 // (problem.x.dtype.itemsize * max(tile.copy_width, 1))
    stores = sums * 8 / tiling.store_width
    shared = 4 * reads + steps * (1 + 2 * tiling.slab_tiles) + loaded * (4 + 2 * pieces) + 16 * sums + 6 * stores
    shared += loaded * 8 * tile.scatters
    tensor = products * (4.5 if split else 1.5)
    issue = reads * (1.5 + 12 * split) + products * (1 + 6 * split) + steps * (5 + tiling.slab_tiles * (1 + 6 * split))
    issue += loaded * pieces * (30 if tile.copy_width else 5) + tile.pixels * (not tile.copy_width)
    issue += stores * (25 if tiling.pixels_adjacent else 45) + sums * (16 + 8 * cost(problem.epilogue))
    issue += 100 * shape.warps
    busy = overlapped(shared, tensor, issue / 3)
    blocks = tiling.slabs * tiling.slab_blocks
    on_each, turns = ceil_div(blocks, tiling.target.processors), ceil_div(tiling.boxes, tiling.slab_blocks)
    together = min(on_each, tiling.resident)
    waiting = 400 if shape.stages == 2 else 1200 if tile.copy_width else 1200 * max(loaded / 4 / shape.warps, 1)
    alone = overlapped(busy, 2.5 * issue / shape.warps) + waiting
    words = tiling.steps * tiling.slab_tiles * 2
    start = 2000 + words * (15 * together + 150 / shape.warps)
    computing = ceil_div(on_each, together) * (start + turns * overlapped(together * busy, alone))
    run = tile.cells * 16 if tiling.slabs > 1 and tile.copy_width else 128
    memory = memory_cycles(problem.x, problem.out, *problem.ds) * (1 + 8 / min(run, 128))
    return LAUNCH_CYCLES + overlapped(computing, memory)
