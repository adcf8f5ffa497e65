"""How the depthwise weight gradient's taps, channels and pixels are shared among threads and blocks."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

from ..._problem import dtypes
from ..._problem.problems import Product, Window
from ..._problem.views import VECTOR_BYTES, Shape
from ..family import ceil_div, estimate_registers, even_share, round_up
from ..grouped import GroupedLayer, pointwise
from ..halo.unrolled import Side, Source, UnrolledHalo
from ..target import SECTOR_BYTES, Target

_MOST_COPIES = 64  # of a thread, for one operand's tile
_MOST_THREADS = 1024
_MOST_REGISTERS = 240  # by the estimate; the compiler spills before it reaches 255
_MOST_BLOCKS_PER_SM = 8
_LEAST_RESIDUE_OUTPUTS = 2, 7, 7  # by axis: fewer would leave much of a worker tile idle


class Gradient:
    """A layer as (images, planes, rows, columns, all channels), with a window for each of the middle three.

    Below three dimensions the images take the place of the next axis, so that a tile can hold several. Under a dilation
    only pixels a `spread` apart share x, so a tile takes one residue of that, and the windows are a residue's.
    """

    def __init__(self, problem: Product, layer: GroupedLayer) -> None:
        missing = 4 - len(layer.windows)
        x, dy = (view.arranged((*[None] * missing, *range(view.ndim))) for view in (layer.x, layer.y))
        self.problem, self.x, self.dy = problem, Source(x), Source(dy)
        self.groups, self.channels, self.filters = layer.groups, layer.channels, layer.filters
        windows = (*[pointwise(1)] * missing, *layer.windows)[1:]
        skipping = windows[: 3 - self.x.channels_first]  # a stride on these leaves whole sectors of x unread
        self.read_share = math.prod(min(window.taps / window.stride, 1) for window in skipping)
        self.pixel_steps = tuple([window.stride for window in windows])
        self.spreads = [self._spread(axis, window) for axis, window in enumerate(windows)]
        self.windows = [
            replace(window, outputs=ceil_div(window.outputs, spread), stride=window.stride * spread)
            for window, spread in zip(windows, self.spreads, strict=True)
        ]
        self.boundaries = [*map(_boundary, windows)]
        self.accumulator_words = problem.accumulator.itemsize // 4
        self.product_fmas = (1 + (x.dtype.kind == "c")) * (1 + (dy.dtype.kind == "c"))
        # Each tile is summed apart, and then added to the total, unless a narrow result hides a long chain's error.
        is_single = dtypes.kind(problem.accumulator) >= dtypes.REAL and not dtypes.is_wide(problem.accumulator)
        self.two_levels = is_single and problem.out.dtype.itemsize > 2

    def _spread(self, axis: int, window: Window) -> int:
        """Columns may lie apart only if each fills sectors of its own. A plane's rows may, for a tall filter's sake."""
        spread, channels_first = gapless(window)[1], self.x.channels_first or self.dy.channels_first
        is_packed = (
            channels_first or min(each.view.shape[-1] * each.itemsize for each in (self.x, self.dy)) < 2 * SECTOR_BYTES
        )
        stays_together = (False, channels_first and window.taps <= 3, is_packed)[axis] or window.taps == 1
        return 1 if stays_together or window.outputs < _LEAST_RESIDUE_OUTPUTS[axis] * spread else spread


def gapless(window: Window) -> tuple[int, int]:
    """The stride and the dilation, in a tile that leaves out the positions between those that they reach."""
    return window.hop, window.dilation * window.hop // window.stride


@dataclass(frozen=True)
class Tile:
    channels: int  # of dy, in a block: whole groups, or an even share of one
    taps: Shape  # of a set, which a worker sums
    sets: Shape  # in a block; further blocks take the rest of the filter
    worker_tile: Shape  # rows and columns
    workers: Shape
    by_mma: bool


class Work(NamedTuple):
    """What one worker tile asks of a warp."""

    instructions: int
    shared_cycles: int
    products: int  # multiply-adds, or mma instructions
    packing: int = 0  # instructions that put the mmas' operands together


class Engine(ABC):
    """A tile on one layer: its operands in shared memory, and its grids. One of cuda_src/engine/taps_*.cuh runs it."""

    header: ClassVar[str]
    lanes: ClassVar[int]  # of a worker
    partials: ClassVar[int]  # in which a worker holds each sum

    def __init__(self, gradient: Gradient, tile: Tile) -> None:
        self.gradient, self.tile, self.worker_tile = gradient, tile, (1, *tile.worker_tile)
        items = tile.channels * gradient.channels * math.prod(tile.sets) * math.prod(tile.workers)
        self.threads = items // self.width(gradient) * self.lanes
        self.warps = ceil_div(self.threads, 32)
        self.staged_partials = items * self.partials * (math.prod(tile.taps) | 1)
        x_sides, dy_sides, tile_grid, tap_grid, self.strides, self.dilations = [], [], [], [], [], []
        for axis, (window, spread) in enumerate(zip(gradient.windows, gradient.spreads, strict=True)):
            taps, sets, extent, workers = tile.taps[axis], tile.sets[axis], self.worker_tile[axis], tile.workers[axis]
            pixels, block_taps = extent * workers, taps * sets
            # x's tile leaves out the positions that none of its pixels and taps reads.
            stride, dilation = window.stride * (pixels > 1), window.dilation * (block_taps > 1)
            gap = math.gcd(stride, dilation) or 1
            stride, dilation = stride // gap or 1, dilation // gap or 1
            tile_grid.append(ceil_div(window.outputs, pixels))
            tap_grid.append(ceil_div(window.taps, block_taps))
            corner = pixels * (tile_grid[-1] > 1)
            x_corner = math.gcd(corner * window.stride, block_taps * window.dilation * (tap_grid[-1] > 1))
            x_read = math.gcd(extent * stride * (workers > 1), taps * dilation * (sets > 1), 2 * tile.by_mma)
            span = (pixels - 1) * stride + (block_taps - 1) * dilation + 1
            x_sides.append(Side(span, x_corner, x_read, window.left, gap, gradient.boundaries[axis]))
            dy_sides.append(Side(pixels, corner * spread, extent * (workers > 1), 0, spread))
            self.strides.append(stride)
            self.dilations.append(dilation)
        x_channels = ceil_div(tile.channels, gradient.filters) * gradient.channels
        self.x = UnrolledHalo(gradient.x, (*x_sides, Side(x_channels, x_channels)), tile.by_mma, self.threads)
        self.dy = UnrolledHalo(gradient.dy, (*dy_sides, Side(tile.channels, tile.channels)), tile.by_mma, self.threads)
        self.tile_grid = (gradient.dy.view.shape[0], *tile_grid, *gradient.spreads)
        self.block_grid = (*tap_grid, ceil_div(gradient.groups * gradient.filters, tile.channels))
        self.k_tiles, self.blocks = math.prod(self.tile_grid), math.prod(self.block_grid)  # blocks of one split

    @staticmethod
    @abstractmethod
    def width(gradient: Gradient) -> int:
        """A worker's channels of dy."""

    @abstractmethod
    def _live_words(self) -> tuple[int, int]:
        """Of a thread: its accumulators, and the operands that it holds beside them."""

    @abstractmethod
    def _count_work(self) -> Work: ...

    @cached_property
    def work(self) -> Work:
        return self._count_work()

    def is_legal(self) -> bool:
        channels, filters = self.tile.channels, self.gradient.filters
        return (
            not (channels % filters and filters % channels)
            and channels % self.width(self.gradient) == 0
            and self.threads <= _MOST_THREADS
            and max(self.x.copies, self.dy.copies) <= _MOST_COPIES * self.threads
        )

    def flag_offset(self, stages: int) -> int:
        """The ring, or the workers' partial sums in its place, come before the flag."""
        partial_bytes = self.staged_partials * self.gradient.accumulator_words * 4
        return max(stages * (self.x.nbytes + self.dy.nbytes), partial_bytes)

    def shared_bytes(self, stages: int) -> int:
        return self.flag_offset(stages) + 4

    def blocks_per_sm(self, stages: int, target: Target) -> int:
        accumulators, working = self._live_words()
        working += accumulators * self.gradient.two_levels
        copied = sum(halo.copies * 3 // 2 // self.threads for halo in (self.x, self.dy) if not halo.is_asynchronous)
        registers = estimate_registers(4 * (accumulators + max(working + copied * (stages > 1), copied + 24, 40)), 16)
        blocks = target.blocks_per_sm(self.threads, registers, self.shared_bytes(stages))
        return min(blocks, _MOST_BLOCKS_PER_SM) if registers <= _MOST_REGISTERS else 0


def _boundary(window: Window) -> str:
    """A tile may hang over an end whose padding no tap reads, and zeros are the cheapest to put there."""
    return window.boundary if window.reads_padding else "constant"


def block_filters(gradient: Gradient) -> Iterator[Shape]:
    """The taps that a block may take. Where they lie far apart, that can be just one on the leading axes."""
    for apart in range(4):
        last = gradient.windows[apart - 1]
        if not apart or (last.taps > 1 and (apart == 1 or last.dilation > 2)):
            yield tuple(1 if axis < apart else window.taps for axis, window in enumerate(gradient.windows))


def sets_of(filter_taps: Shape, taps: Shape, most: int) -> Shape:
    sets = [1, 1, 1]
    for axis in (2, 1, 0):
        sets[axis] = even_share(ceil_div(filter_taps[axis], taps[axis]), most // math.prod(sets))
    return tuple(sets)


def channel_tiles(gradient: Gradient, width: int = 1) -> list[int]:
    """The counts of dy's channels that a block may take."""
    group_bytes = min(gradient.channels * gradient.x.itemsize, gradient.filters * gradient.dy.itemsize)
    if gradient.x.channels_first:
        sizes, unit = [1, 2, 4, 8], 1
    else:
        sizes = [ceil_div(SECTOR_BYTES * sectors, group_bytes) for sectors in (1, 2, 4, 8)]
        aligned = math.gcd(gradient.groups * group_bytes, SECTOR_BYTES)
        unit = aligned // math.gcd(group_bytes, aligned)
        sizes.append(ceil_div(VECTOR_BYTES // 2, group_bytes) if gradient.channels > 1 else sizes[0])
    unit = math.lcm(unit, width // math.gcd(width, gradient.filters))
    found = {round_up(even_share(gradient.groups, size), unit) * gradient.filters for size in sizes}
    if gradient.filters > 8:
        found |= {max(size for size in range(1, most + 1) if gradient.filters % size == 0) for most in (8, 16, 32)}
    return sorted(found)


def worker_grid(gradient: Gradient, taps: Shape, sets: Shape, worker_tile: Shape, most: int) -> Shape:
    """The grid of at most so many workers that fetches least and leaves the fewest idle."""
    axes = [
        (ceil_div(window.outputs, extent), extent, (count - 1) * window.dilation / window.stride)
        for window, count, extent in zip(
            gradient.windows, map(operator.mul, taps, sets), (1, *worker_tile), strict=True
        )
    ]
    (planes, _, plane_halo), (down, rows, row_halo), (across, columns, column_halo) = axes
    column_halo += SECTOR_BYTES / gradient.x.itemsize * gradient.x.channels_first
    best, least = (1, 1, 1), math.inf
    for wide in _even_shares(across, most):
        for high in _even_shares(down, most // wide):
            deep = even_share(planes, most // (wide * high))
            tiles = ceil_div(planes, deep) * ceil_div(down, high) * ceil_div(across, wide)
            fetched = (deep + plane_halo) * (high * rows + row_halo) * (wide * columns + column_halo)
            if (cost := tiles * (fetched + 3 * most * rows * columns)) < least:
                best, least = (deep, high, wide), cost
    return best


def _even_shares(count: int, most: int) -> list[int]:
    """A few of at most `most`, the largest first."""
    limits = {min(ceil_div(most, divisor), count) for divisor in (1, 2, 3, 4, 6, 8, 16, 32, most)}
    return sorted({even_share(count, limit) for limit in limits}, reverse=True)
