"""How the bundled kernel divides a convolution, and lays out shared memory."""

import math
from dataclasses import dataclass, replace

from ..._problem.views import VECTOR_BYTES, Shape, View
from ..family import Config, ceil_div, estimate_registers, round_up, vector_width
from ..grouped import GroupedLayer
from ..vector_tile import VectorTile

_STEP_BYTES = 256  # of the filters, for one K step and column tile


@dataclass(frozen=True)
class Bundled(Config):
    route = "tensor cores (mma.sync on a halo tile)"

    merged: int  # groups in a bundle
    bundles: int  # in a block's channel tile
    column_tiles: int  # of a bundle, 8 filters each
    warps: int
    row_tiles: int  # of a warp, 16 pixels each
    stacked: bool  # they lie one below the other
    stages: int

    @property
    def stack(self) -> int:
        return self.row_tiles if self.stacked else 1


def pixels_adjacent(view: View) -> bool:
    """Whether neighbours along a row are nearer in memory than neighbouring channels."""
    return view.shape[-1] == 1 or (view.shape[-2] > 1 and abs(view.strides[-2]) < abs(view.strides[-1]))


class Tile:
    """What a block does with one tile of `outputs`."""

    def __init__(self, config: Bundled, layer: GroupedLayer, outputs: Shape) -> None:
        self.config, self.layer, self.pixels_adjacent = config, layer, pixels_adjacent(layer.y)
        *outer, rows, last = layer.windows
        channels = config.merged * layer.channels
        paired = config.bundles == last.dilation == 1 and last.stride == 2 and channels * layer.x.dtype.itemsize <= 8
        windows = (*outer, rows, replace(last, taps=round_up(last.taps, 2)) if paired else last)
        self.x = VectorTile(
            layer.x,
            windows,
            outputs,
            config.bundles,
            channels,
            32 * config.warps,
            config.stack,
            paired,
            config.stages > 1,
        )
        self.tap_rows, self.row_stride = (rows.taps, rows.stride) if config.stacked else (1, 1)
        self.x_rows = (config.row_tiles - 1) * self.row_stride + self.tap_rows  # that a warp reads in a K step
        # A pair of pixels counts as one tap, and so do all stacked rows.
        self.taps = (*(window.taps for window in outer), rows.taps // self.tap_rows, ceil_div(last.taps, 1 + paired))
        k_vectors = math.prod(self.taps) * self.x.bundle_vectors
        self.k_steps = ceil_div(k_vectors, 2)
        # They lie over another group's channels, the pixel beside the last tap, or the rest of the last K step.
        self.has_structural_zeros = bool(config.merged > 1 or (paired and last.taps % 2) or k_vectors % 2)
        self.busy_warps = ceil_div(math.prod(outputs), 16 * config.row_tiles)
        self.column_tiles = config.bundles * config.column_tiles
        self.count = math.prod(self.x.grid)  # of such tiles, for one channel tile
        self.filter_tiles = ceil_div(config.merged * layer.filters, 8 * config.column_tiles)  # of a bundle
        self.channel_tiles = ceil_div(layer.groups, config.merged * config.bundles) * self.filter_tiles

        # A chunk is what a warp stores at once: a run of pixels, or of channels, that fills whole sectors.
        self.chunk_rows = 32 if config.row_tiles > 1 and (self.pixels_adjacent or self.column_tiles < 4) else 16
        most = 3 if self.chunk_rows > 16 else 7 if self.column_tiles % 2 else 4
        self.chunk_columns = 8 * max(count for count in range(1, most + 1) if self.column_tiles % count == 0)
        buffers = config.warps * self.chunk_rows * 4 * (self.chunk_columns | 8)
        self.table_start = buffers + self.k_steps * self.tap_rows * self.column_tiles * _STEP_BYTES
        self.stages_start = round_up(self.table_start + 8 * (self.k_steps + 1), VECTOR_BYTES)
        self.shared_bytes = self.stages_start + config.stages * self.x.nbytes

    def registers(self) -> int:
        """That a thread needs if it is not to spill, by trial with NVRTC."""
        config = self.config
        if self.layer.x.dtype.itemsize == 4:
            fragments = 24 + config.stacked * 4 * self.x_rows * min(self.column_tiles, 2)
        else:
            fragments = config.stacked * max(self.x_rows + 6 * config.row_tiles * self.row_stride - 30, 0)
        return estimate_registers(4 * (4 * max(config.row_tiles * self.column_tiles, 4) + fragments), 64)

    def store_width(self) -> int:
        out, filters = self.layer.y, self.config.merged * self.layer.filters
        return math.gcd(filters, 4) if self.pixels_adjacent else vector_width(out, -1, math.gcd(filters, 8))
