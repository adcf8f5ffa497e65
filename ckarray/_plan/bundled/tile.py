"""How the bundled kernel divides a convolution, and lays out shared memory."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, Shape, View
from ..family import Config, ceil_div, estimate_registers, round_up, vector_width
from ..grouped import GroupedLayer
from ..schemes import Scheme
from ..vector_tile import VectorTile

_STEP_BYTES = 256  # of the filters, for one K step, column tile and slice
_STEP_PADDING = 8
_LOAD_REGISTERS = 42  # the accumulators are free while a tile is fetched


@dataclass(frozen=True)
class Bundled(Config):
    route = "tensor cores (mma.sync on a halo tile)"

    merged: int  # groups in a bundle
    across: int  # neighbouring outputs along a row that share a row of the product, under a banded filter
    bundles: int  # in a block's channel tile
    column_tiles: int  # of a bundle, 8 columns each
    warps: int
    row_tiles: int  # of a warp, 16 pixels each
    stacked: bool  # they lie one below the other
    stages: int

    @property
    def stack(self) -> int:
        return self.row_tiles if self.stacked else 1

    @property
    def pixel_columns(self) -> int:
        """Of a bundle, for each of the outputs across."""
        return 8 * self.column_tiles // self.across


def pixels_adjacent(view: View) -> bool:
    """Whether neighbours along a row are nearer in memory than neighbouring channels."""
    return view.shape[-1] == 1 or (view.shape[-2] > 1 and abs(view.strides[-2]) < abs(view.strides[-1]))


def operand_dtype(layer: GroupedLayer, scheme: Scheme) -> np.dtype:
    return scheme.slice_dtype if scheme.slicing else layer.x.dtype


def row_vectors(window: Window, channels: int, across: int, width: int) -> tuple[int, int]:
    """The fewest vectors of `width` elements that hold what so many outputs read of a row, and the pixels in each."""
    stride, pixels = window.stride * across, window.taps + (across - 1) * window.stride
    counts = (1, 2, 4) if across > 1 or window.dilation == 1 else (1,)
    return min([(ceil_div(pixels, n) * ceil_div(channels * n, width), n) for n in counts if stride % n == 0])


def plane_pixels(layer: GroupedLayer) -> int:
    """Of a channels-first result, that one store can take."""
    return 1 + (pixels_adjacent(layer.y) and layer.y.holds_vectors(-2, 2) and layer.windows[-1].dilation != 3)


class Tile:
    """What a block does with one tile of `outputs`."""

    def __init__(self, config: Bundled, layer: GroupedLayer, scheme: Scheme, outputs: Shape) -> None:
        self.config, self.layer, self.pixels_adjacent = config, layer, pixels_adjacent(layer.y)
        *outer, rows, last = layer.windows
        self.operand = operand_dtype(layer, scheme)
        channels = config.merged * layer.channels
        vectors, vector_pixels = row_vectors(last, channels, config.across, VECTOR_BYTES // self.operand.itemsize)
        beside = (config.across - 1) * last.stride  # the taps that the first output's window lacks
        read = round_up(last.taps + beside, vector_pixels)
        windows = (*outer, rows, last if read == last.taps + beside else replace(last, taps=read - beside))
        self.row_spacing = rows.dilation if config.stacked else 1
        self.x = VectorTile(
            layer.x,
            windows,
            outputs,
            config.bundles,
            channels,
            32 * config.warps,
            config.stack,
            config.across,
            vector_pixels,
            scheme,
            _LOAD_REGISTERS,
        )
        self.tap_rows, self.row_stride = (rows.taps, rows.stride) if config.stacked else (1, 1)
        self.x_rows = (config.row_tiles - 1) * self.row_stride + self.tap_rows  # that a warp reads in a K step
        # A vector's pixels count as one tap, and so do all stacked rows.
        self.taps = (*(window.taps for window in outer), rows.taps // self.tap_rows, read // vector_pixels)
        self.k_vectors = math.prod(self.taps[:-1]) * vectors
        self.k_steps = ceil_div(self.k_vectors, 2)
        self.has_half_step = bool(self.k_vectors % 2) and scheme.slices > 1
        # They lie over another group's channels, pixels outside the window, or the rest of the last K step.
        self.has_structural_zeros = bool(
            config.merged > 1 or read > last.taps or self.k_vectors % 2 > self.has_half_step
        )
        # Of the filters or the rows of x, a K step holds whichever take fewer registers.
        w_words, x_words = 2 * self.tap_rows * config.column_tiles, 4 * config.row_tiles * self.row_stride
        self.holds_filters, self._held_words = w_words <= x_words, min(w_words, x_words) * scheme.slices
        self.busy_warps = ceil_div(math.prod(outputs), 16 * config.row_tiles * config.across)
        self.column_tiles = config.bundles * config.column_tiles
        self.count = math.prod(self.x.grid)  # of such tiles, for one channel tile
        self.filter_tiles = ceil_div(config.merged * layer.filters, config.pixel_columns)  # of a bundle
        self.channel_tiles = ceil_div(layer.groups, config.merged * config.bundles) * self.filter_tiles

        # A chunk is what a warp stores at once: a run of channels that fills whole sectors.
        self.chunk_rows = 32 if config.row_tiles > 1 and self.column_tiles < 4 else 16
        most = 3 if self.chunk_rows > 16 else 7 if self.column_tiles % 2 else 4
        self.chunk_columns = 8 * max(count for count in range(1, most + 1) if self.column_tiles % count == 0)
        buffers = config.warps * self.chunk_rows * 4 * (self.chunk_columns | 8) * (not self.pixels_adjacent)
        sums = 32 * self.column_tiles * (16 * config.warps * config.row_tiles + 4) * self.pixels_adjacent
        step_bytes = self.tap_rows * self.column_tiles * scheme.slices * _STEP_BYTES + _STEP_PADDING
        self.table_start = buffers + self.k_steps * step_bytes
        self.stages_start = round_up(self.table_start + 8 * (self.k_steps + 1), VECTOR_BYTES)
        self.shared_bytes = self.stages_start + max(config.stages * self.x.nbytes, sums)

    def registers(self) -> int:
        """That a thread needs if it is not to spill, by trial with NVRTC."""
        sums = 4 * self.config.row_tiles * self.column_tiles
        operands = self._held_words + 8 * self.x.slices + 8 * (self.layer.x.dtype.itemsize == 4)
        return estimate_registers(4 * max(sums + max(operands, 32), _LOAD_REGISTERS + 8), 32)

    def products_at_once(self, registers: int) -> int:
        """Among which the compiler may reorder. More keep the tensor cores busier, and take more registers."""
        if self.layer.x.dtype.itemsize == 4:
            return 8 if registers >= self.registers() + 8 else 4
        is_tight = self.config.row_tiles * self.column_tiles > 12 and (self.holds_filters or self.config.bundles > 1)
        return 16 if is_tight else 1 << 16

    def plane_columns(self) -> int:
        """That a thread stores at once, where they lie in different planes."""
        return max(
            count for count in range(2, 24 // plane_pixels(self.layer) + 1, 2) if self.config.pixel_columns % count == 0
        )

    def store_width(self) -> int:
        out, filters = self.layer.y, self.config.merged * self.layer.filters
        return (
            math.gcd(filters, 2)
            if self.pixels_adjacent
            else vector_width(out, -1, math.gcd(filters, 8, self.config.pixel_columns))
        )
