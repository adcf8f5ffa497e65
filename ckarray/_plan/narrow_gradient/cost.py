"""The narrow weight gradient's cost model, fitted on an H100. Times are in cycles of one processor."""

from functools import lru_cache

from ..cells import CellTile
from ..family import LAUNCH_CYCLES, ceil_div, overlapped
from ..target import Target
from .tiling import THREADS, WARPS, Layer, Layout, Tiling

_MMA_CYCLES = 1.0
_SHARED_CYCLES = 0.749  # for 128 bytes
_ISSUE_CYCLES = 0.312  # of a warp's instruction among the products
_COPY_CYCLES = 2.38  # for a warp to copy a vector
_GATHER_CYCLES = 2.55  # for a warp to gather an element
_PIXEL_CYCLES = 11.0  # and to find the pixel of those elements
_BOX_CYCLES = 411
_L2_BYTES = 26.5  # in a cycle
_LINE_BYTES = 12.3  # what starting a run of adjacent bytes costs
_LATENCY_CYCLES = 140  # of memory, where other warps do not hide it
_ROUND_CYCLES = 308
_START_CYCLES = 3810
_SUM_BYTES = 51.9  # that a block finishes in a cycle
_SHARPNESS = 1.43  # of the units' overlap, which is poor


def _step_cycles(layer: Layer, layout: Layout, target: Target) -> tuple[float, float, float]:
    """Of the tensor cores, shared memory and the schedulers, for one step of every warp."""
    rows, columns = layout.warp_tiles(layer)
    products = rows * columns * (6 if layer.is_tf32 else 2)
    others = 4 * rows * columns + 32 * rows + 16 * columns if layer.is_tf32 else 4 * rows + columns
    tensor = _MMA_CYCLES * products * target.matrix_slowness(layer.x.dtype)
    shared = _SHARED_CYCLES * (8 * rows + 4 * columns + 2)
    return WARPS * tensor, WARPS * shared, WARPS * _ISSUE_CYCLES * (products + others + 12)


def rough_cycles(layer: Layer, layout: Layout, target: Target) -> float:
    """With no box: enough to tell which layouts are worth one."""
    products = overlapped(*_step_cycles(layer, layout, target), sharpness=2) / (layer.step * layout.slices)
    halo = (1 + 0.15 * layer.taps**0.5) * layer.x.size / layer.x.shape[-1] / layer.pixels
    fetched = 0.0
    for view, count, reads in (layer.x, layout.channels, halo), (layer.dy, layout.filters, 1):
        run = max(layout.bundles * layout.merged * count, layer.cell) * view.dtype.itemsize
        fetched += reads * (run + _LINE_BYTES * (abs(view.strides[-2]) > run))
    groups, channels, filters = layout.jobs(layer)
    pixels = groups * channels * filters * layer.pixels / target.sms
    return pixels * (products + fetched / _L2_BYTES) + 4 * layout.sum_bytes(layer) / _SUM_BYTES / layout.slices**0.5


def _fetched_bytes(tile: CellTile) -> float:
    run = tile.bundles * tile.channels * tile.x.dtype.itemsize
    if tile.x.is_dense(-1):
        return tile.pixels * (run + _LINE_BYTES / (1 if abs(tile.x.strides[-2]) > run else tile.extents[-1]))
    pixel_bytes = min(abs(tile.x.strides[-2]), _LINE_BYTES)
    return tile.pixels * tile.bundles * tile.channels * (pixel_bytes + _LINE_BYTES / tile.extents[-1])


@lru_cache(maxsize=256)
def _box_cycles(tiling: Tiling, target: Target) -> tuple[float, float]:
    """For which a box keeps a processor busy, and the times that its block waits for a gather."""
    layer, layout = tiling.layer, tiling.layout
    steps = ceil_div(tiling.dy.pixels, layer.step * layout.slices)
    tensor, shared, issue = (steps * each for each in _step_cycles(layer, layout, target))
    fetched = waits = 0.0
    for tile in tiling.x, tiling.dy:
        cells, fetched = tile.pixels * tile.cells, fetched + _fetched_bytes(tile)
        if tile.copy_width:
            issue += _COPY_CYCLES * cells * layer.cell / tile.copy_width / 32
        else:
            issue += (_GATHER_CYCLES * tile.bundles * tile.channels + _PIXEL_CYCLES) * tile.pixels / 32
            waits += ceil_div(tile.pixels, THREADS * max(4 // tile.cells, 1)) * ceil_div(tile.cells, 4)
        shared += _SHARED_CYCLES * cells / 8
    units = tensor, shared, issue + _BOX_CYCLES, fetched / _L2_BYTES
    return overlapped(*units, sharpness=_SHARPNESS), waits


def cycles(tiling: Tiling, parts: int, target: Target) -> float:
    busy, waits = _box_cycles(tiling, target)
    blocks, rounds = ceil_div(parts * tiling.jobs, target.sms), ceil_div(tiling.boxes, parts)
    alone = busy + _ROUND_CYCLES + _LATENCY_CYCLES * (waits + (tiling.stages == 1))
    working = rounds * overlapped(blocks * busy, ceil_div(blocks, tiling.resident) * alone)
    memory = target.memory_cycles(tiling.layer.x, tiling.layer.dy)
    return LAUNCH_CYCLES + _START_CYCLES + overlapped(working, memory) + blocks * tiling.sum_bytes / _SUM_BYTES
