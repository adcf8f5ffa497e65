"""How the narrow weight gradient shares out its sums and its pixels, and what that takes of a processor."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ..._problem import dtypes
from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, Shape, View
from .. import cells
from ..cells import CellTile
from ..family import ceil_div, round_up
from ..target import REGISTERS, Target

WARPS = 8
THREADS = 32 * WARPS
_SHARES = (1, 2, 4, 8)
_SLABS = (4, 8, 16, 32, 48, 64, 96, 128)
_MOST_MERGED = 24  # channels or filters, whichever are fewer: past that, merging fills no cell that was idle
_MOST_REGISTERS = 216  # by the estimate; the compiler spills before it reaches 255
_MOST_RESIDENT = 4
_OVERRUN_BYTES = 256  # that idle columns may read past dy's tile


class Layer:
    """The convolution whose weight gradient a `Product` is. x and dy are (images, *space, all channels)."""

    def __init__(self, x: View, dy: View, windows: tuple[Window, ...], groups: int) -> None:
        self.x, self.dy, self.windows, self.groups = x, dy, cells.with_images(x.shape[0], windows), groups
        self.dy_windows = tuple(Window(length, 1, length) for length in dy.shape[:-1])
        self.channels, self.filters = x.shape[-1] // groups, dy.shape[-1] // groups
        self.taps, self.pixels = math.prod(window.taps for window in windows), math.prod(dy.shape[:-1])
        self.is_tf32, self.cell = x.dtype == dtypes.FLOAT32, VECTOR_BYTES // x.dtype.itemsize
        self.step = 16 if self.is_tf32 else 32  # the pixels that a warp adds at a time


@lru_cache(maxsize=8)
def layer_of(x: View, w: View, exchanged: tuple[Window, ...]) -> Layer | None:
    """From a `Product`'s operands and windows, if each operand's groups and channels can be walked as one axis."""
    order = (0, -1, *range(2, x.ndim - 1), 1)
    images, dy = (cells.by_channel(view.arranged(order)) for view in (x, w))
    if images is None or dy is None:
        return None
    windows = [window.exchanged() for window in exchanged]
    pointwise = [window.taps == 1 and not window.reads_padding for window in windows]
    for axis in reversed(range(len(windows))):
        if not pointwise[axis]:
            continue
        # What the stride skips is not fetched, and two such axes are one, with longer rows.
        shape, strides = list(images.shape), list(images.strides)
        shape[axis + 1], strides[axis + 1] = windows[axis].outputs, strides[axis + 1] * windows[axis].stride
        images = replace(images, shape=tuple(shape), strides=tuple(strides))
        if any(pointwise[axis + 1 : axis + 2]):
            flat_images, flat_dy = (view.merged(axis + 1, axis + 3) for view in (images, dy))
            if flat_images and flat_dy:
                images, dy = flat_images, flat_dy
                del windows[axis + 1], pointwise[axis + 1]
        windows[axis] = Window(dy.shape[axis + 1], 1, dy.shape[axis + 1])
    return Layer(images, dy, tuple(windows), x.shape[0])


class Layout(NamedTuple):
    """The sums of a block, and its warps' shares of them."""

    merged: int  # groups in a bundle
    channels: int  # of each of those, like the filters
    filters: int
    bundles: int
    row_warps: int  # on one bundle
    column_warps: int

    @property
    def slices(self) -> int:
        """The warps that have the same sums and other pixels."""
        return WARPS // (self.bundles * self.row_warps * self.column_warps)

    def row_cells(self, layer: Layer) -> int:
        return layer.taps * ceil_div(self.merged * self.channels, layer.cell)

    def warp_tiles(self, layer: Layer) -> tuple[int, int]:
        """Of 16 rows, and of 8 columns."""
        rows, columns = self.row_cells(layer) * layer.cell, self.merged * self.filters
        return ceil_div(rows, 16 * self.row_warps), ceil_div(columns, 8 * self.column_warps)

    def jobs(self, layer: Layer) -> Shape:
        """The blocks of one part, along the groups, the channels and the filters."""
        groups = ceil_div(layer.groups, self.bundles * self.merged)
        return groups, ceil_div(layer.channels, self.channels), ceil_div(layer.filters, self.filters)

    def sum_bytes(self, layer: Layer) -> int:
        """In shared memory, at the end."""
        columns = 8 * self.column_warps * self.warp_tiles(layer)[1]
        return 4 * self.slices * self.bundles * self.row_cells(layer) * (layer.cell * columns + 4)

    def registers(self, layer: Layer, gathers: bool = False) -> int:
        """The sums and their cells' offsets, and what either the products or the loader need beside them."""
        rows, columns = self.warp_tiles(layer)
        working = 36 + 12 * columns if layer.is_tf32 else 43 + 2 * columns
        return 4 * rows * columns + rows + max(working, 64 * gathers)


def _slabs(layer: Layer, count: int, least: int) -> set[int]:
    """A group's channels or filters, and even cuts of them in multiples of `least` that stay within the group."""
    cuts = {round_up(ceil_div(count, ceil_div(count, most)), least) for most in _SLABS if least <= most < count}
    whole = {count} if count <= _SLABS[-1] else set()
    return whole | {cut for cut in cuts if layer.groups == 1 or count % cut == 0}


def layouts(layer: Layer) -> Iterator[Layout]:
    whole = layer.channels, layer.filters
    cuts = itertools.product(_slabs(layer, layer.channels, layer.cell), _slabs(layer, layer.filters, 8))
    bundles = [(1, *cut) for cut in cuts]
    bundles += [
        (count, *whole) for count in _SHARES[1:] if count < 2 * layer.groups and count * min(whole) <= _MOST_MERGED
    ]
    for merged, channels, filters in bundles:
        available = ceil_div(layer.groups, merged) if (channels, filters) == whole else 1
        for count, rows, columns in itertools.product(_SHARES, repeat=3):
            if count * rows * columns <= WARPS and count < 2 * available and 8 * (columns - 1) < merged * filters:
                layout = Layout(merged, channels, filters, count, rows, columns)
                if layout.registers(layer) <= _MOST_REGISTERS:
                    yield layout


class Tiling:
    """A layout with a box of pixels. A stage holds x's tile, dy's, and a word for each pixel."""

    def __init__(self, layer: Layer, layout: Layout, box: Shape, stages: int, target: Target) -> None:
        self.layer, self.layout, self.stages, self.grid = layer, layout, stages, cells.grid(layer.windows, box)
        self.x = _cell_tile(layer, False, box, layout.bundles, layout.merged * layout.channels)
        self.dy = _cell_tile(layer, True, box, layout.bundles, layout.merged * layout.filters)
        self.boxes, self.jobs = math.prod(self.grid), math.prod(layout.jobs(layer))
        pixels = round_up(self.dy.pixels, layer.step)
        self.table_start = self.x.nbytes + pixels * self.dy.pitch
        self.stage_bytes = self.table_start + max(4 * pixels, _OVERRUN_BYTES)
        self.sum_bytes = layout.sum_bytes(layer)
        self.shared_bytes = max(stages * self.stage_bytes, self.sum_bytes) + VECTOR_BYTES  # the cell of zeros
        gathers = not (self.x.copy_width and self.dy.copy_width)
        self.register_blocks = min(REGISTERS // (THREADS * layout.registers(layer, gathers)), _MOST_RESIDENT)
        self.resident = min(self.register_blocks, target.blocks_holding(self.shared_bytes))


@lru_cache(maxsize=256)
def _cell_tile(layer: Layer, of_dy: bool, box: Shape, bundles: int, channels: int) -> CellTile:
    view, windows = (layer.dy, layer.dy_windows) if of_dy else (layer.x, layer.windows)
    return CellTile(view, windows, box, bundles, channels, THREADS)


tiling_of = lru_cache(maxsize=256)(Tiling)
