"""What a block of the narrow-group kernel takes: its tile, its halo tile and its shared memory."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from ..._problem.views import VECTOR_BYTES, Shape
from ..family import MAX_BLOCKS, Config, ceil_div, round_up
from ..halo.looped import LoopedHalo, Pixels
from ..target import BANK_BYTES, Target
from .layer import SpreadWindow
from .thread_tile import ThreadTile

_RUN_BYTES = 96  # what starting another run of memory is worth, when a tile is shaped


@dataclass(frozen=True)
class Narrow(Config):
    route = "narrow groups"

    groups: int  # of a thread tile, like the rows and the columns
    rows: int
    columns: int
    tile_vectors: int  # a block's channel tile, in vectors of `groups`
    banded: bool  # on the tensor cores

    @classmethod
    def of(cls, thread: ThreadTile, tile_vectors: int) -> Self:
        return cls(thread.groups, thread.rows, thread.columns, tile_vectors, thread.banded)


def even_tiles(thread: ThreadTile, pixel_bytes: int, halo_sizes: Iterable[int]) -> Iterator[Shape]:
    """For each count of bytes, the thread tiles along each axis of a tile that rereads little, and divides evenly."""
    layer = thread.layer
    sizes = (1, 1, thread.rows * thread.breadth) if layer.one_row else (1, thread.rows, thread.breadth)
    axes, limits = [], []
    for window, size, count, start in zip(
        layer.windows, sizes, thread.counts, (0.01, 0.1, _RUN_BYTES / pixel_bytes), strict=True
    ):
        step, border = size * window.stride / window.spread, (window.span - 1) / window.spread
        axes.append((border + start, step, border, count))
        limits.append((border + start, step + border, count * step + border))
    # Extents in proportion to the borders reread least, as far as one thread tile and the whole result allow.
    for halo_bytes in halo_sizes:
        most_pixels, scale = halo_bytes / pixel_bytes / layer.channel_planes, 1.0
        for factor in (256, 16, 4, 2, 1.41, 1.19, 1.09):
            pixels, trial = 1.0, scale * factor
            for weight, least, most in limits:
                extent = trial * weight
                pixels *= least if extent < least else most if extent > most else extent
            scale = trial if pixels <= most_pixels else scale
        planes, rows, columns = [
            ceil_div(count, round(count / max((scale * weight - border) / step, 1)) or 1)
            for weight, step, border, count in axes
        ]
        yield round_up(planes, layer.windows[0].spread), rows, columns


class BlockTile:
    """A block of `threads` takes a `tile` of thread tiles, for each vector of its channel tile."""

    def __init__(
        self, config: Narrow, thread: ThreadTile, pixels: Pixels, tile: Shape, threads: int, target: Target
    ) -> None:
        self.config, self.thread, self.tile, self.threads, self.target = config, thread, tile, threads, target
        self.layer = layer = thread.layer
        deep, down, across = layer.windows
        self.vectors = layer.groups // thread.groups
        planes, rows, columns = tile[0], tile[1] * thread.rows, tile[2] * thread.breadth
        self.outputs = (1, 1, rows * columns) if layer.one_row else (planes, rows, columns)
        # In the halo tile, from one thread tile to the next: rows down, and bytes across.
        self.row_step = thread.rows * down.stride // down.spread
        self.column_step = thread.breadth * across.stride // across.spread * pixels.pixel_bytes
        self.abreast = config.tile_vectors * thread.sharers  # threads that read neighbouring bytes
        self.items = round_up(math.prod(tile) * self.abreast, 32 if thread.banded else 1)
        wraps: list[tuple[int, int] | None] = [None, None]
        if pixels.pixel_bytes < BANK_BYTES:
            covered = tile[2] * self.column_step + VECTOR_BYTES * thread.banded
            if tile[1] > 1 and tile[2] * self.abreast % 32:
                wraps[0] = self.row_step, covered
            if tile[0] > 1 and tile[1] * tile[2] * self.abreast % 32:
                wraps[1] = deep.stride, tile[1] * covered
        extents = tuple(map(SpreadWindow.inputs, thread.halo_windows, self.outputs))
        self.halo = LoopedHalo(pixels, extents, threads, wraps, layer.one_row)
        self.grid = tuple(map(ceil_div, thread.counts, tile))
        self.blocks = layer.x.shape[1] * ceil_div(self.vectors, config.tile_vectors) * math.prod(self.grid)
        self.blocks *= deep.gap * down.gap * across.gap
        # The taps of one k. An odd count of vectors keeps the stores of consecutive k in different banks.
        self.k_bytes = (config.tile_vectors | 1) * thread.outputs * thread.tap_bytes
        self.taps_bytes = round_up(layer.depth * self.k_bytes, BANK_BYTES)
        self.shared_bytes = self.taps_bytes + self.halo.nbytes

    @property
    def is_legal(self) -> bool:
        return self.shared_bytes <= self.target.shared_bytes and self.blocks <= MAX_BLOCKS and self.halo.is_legal
