"""How the narrow weight gradient shares out its accumulators and its pixels, and what that takes of an SM."""

import math
from dataclasses import dataclass

from ..._problem.views import VECTOR_BYTES, Shape
from ..family import Config, ceil_div, estimate_registers, round_up
from ..grouped import GroupedLayer, pointwise
from ..schemes import Scheme
from ..target import Target
from ..vector_tile import VectorTile

WARPS = 8
THREADS = 32 * WARPS
_MOST_BLOCKS_PER_SM = 4
_OVERRUN_BYTES = 256  # that idle columns may read past dy's tile


@dataclass(frozen=True)
class NarrowGradient(Config):
    route = "narrow weight gradient, tensor cores"

    merged: int  # groups in a bundle
    channels: int  # of each of those, like the filters
    filters: int
    bundles: int
    row_warps: int  # on one bundle
    column_warps: int


class Accumulators:
    """Those of a block: for each bundle a matrix of (tap, channel) by filter, which its warps share out."""

    def __init__(self, config: NarrowGradient, layer: GroupedLayer, scheme: Scheme) -> None:
        self.config, self.layer, self.scheme = config, layer, scheme
        self.vector_width = VECTOR_BYTES // layer.x.dtype.itemsize
        self.step_pixels = 16 if self.scheme.slicing else 32  # that a warp adds at a time
        # The warps that have the same accumulators and other pixels.
        self.slices = WARPS // (config.bundles * config.row_warps * config.column_warps)
        row_vectors = layer.taps * ceil_div(config.merged * config.channels, self.vector_width)
        self.row_tiles = ceil_div(row_vectors * self.vector_width, 16 * config.row_warps)  # of a warp
        self.column_tiles = ceil_div(config.merged * config.filters, 8 * config.column_warps)
        columns = 8 * config.column_warps * self.column_tiles
        self.nbytes = 4 * self.slices * config.bundles * row_vectors * (self.vector_width * columns + 4)  # staged
        self.block_grid = (  # of one split
            ceil_div(layer.groups, config.bundles * config.merged),
            ceil_div(layer.channels, config.channels),
            ceil_div(layer.filters, config.filters),
        )
        self.blocks = math.prod(self.block_grid)

    def registers(self, gathers: bool = False) -> int:
        """The accumulators and their rows' offsets, and what either the products or the loader need beside them."""
        rows, columns = self.row_tiles, self.column_tiles
        working = 36 + 12 * columns if self.scheme.slicing else 43 + 2 * columns
        return estimate_registers(4 * (4 * rows * columns + rows), max(working, 64 * gathers))


class Stage:
    """One K tile in shared memory: x's halo tile, dy's tile, and for each pixel a word that says where its x lies."""

    def __init__(self, accumulators: Accumulators, pixels: Shape) -> None:
        self.accumulators, config, layer = accumulators, accumulators.config, accumulators.layer
        self.x = VectorTile(layer.x, layer.windows, pixels, config.bundles, config.merged * config.channels, THREADS)
        windows = [pointwise(length) for length in layer.y.shape[:-1]]
        self.dy = VectorTile(layer.y, windows, pixels, config.bundles, config.merged * config.filters, THREADS)
        self.k_tiles = math.prod(self.x.grid)
        padded = round_up(self.dy.pixels, accumulators.step_pixels)
        self.table_start = self.x.nbytes + padded * self.dy.pitch
        self.nbytes = self.table_start + max(4 * padded, _OVERRUN_BYTES)

    def shared_bytes(self, stages: int) -> int:
        """The stages, or the accumulators in their place, and then a vector of zeros."""
        return max(stages * self.nbytes, self.accumulators.nbytes) + VECTOR_BYTES

    def blocks_per_sm(self, shared_bytes: int, target: Target) -> int:
        registers = self.accumulators.registers(gathers=not (self.x.copy_width and self.dy.copy_width))
        return min(target.blocks_per_sm(THREADS, registers, shared_bytes), _MOST_BLOCKS_PER_SM)
