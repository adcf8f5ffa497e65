"""How the depthwise weight gradient's taps, channels and pixels are shared among threads and blocks."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

from ..._problem import dtypes
from ..._problem.problems import Product, Window
from ..._problem.views import VECTOR_BYTES, Shape, View
from ..family import ceil_div, round_up
from ..target import SECTOR_BYTES, Target
from .box import Box, Side, Source, even_share

_MOST_COPIES = 64  # of a thread, for one box
_SCHEDULER_REGISTERS = 512  # for each lane, shared by its warps


class Axis(NamedTuple):
    """An axis in the forward convolution's words."""

    pixels: int  # of dy
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    left: int = 0
    boundary: str = "constant"

    @classmethod
    def of(cls, exchanged: Window) -> "Axis":
        boundary = exchanged.boundary if exchanged.reads_padding else "constant"
        dilation = exchanged.stride if exchanged.outputs > 1 else 1
        return cls(exchanged.taps, exchanged.outputs, exchanged.dilation, dilation, exchanged.left, boundary)


def by_channel(view: View) -> View | None:
    """(groups, channels, *space, images) as (images, planes, rows, columns, all channels), if strides allow.

    Below three dimensions the images take the place of the next axis, so that a tile can hold several.
    """
    return view.arranged((*[None] * (6 - view.ndim), -1, *range(2, view.ndim - 1), 0, 1)).merged(4, 6)


class Gradient:
    """A Product seen as a weight gradient."""

    def __init__(self, problem: Product, x: View, dy: View) -> None:
        self.problem, self.x, self.dy = problem, Source(x), Source(dy)
        self.images, self.groups = dy.shape[0], problem.batches
        self.channels, self.filters = problem.x.shape[1], problem.columns
        outer = dy.shape[1 : 4 - len(problem.windows)]
        self.axes = (*map(Axis, outer), *map(Axis.of, problem.windows))
        skipping = self.axes[: 3 - self.x.channels_first]  # a stride on these leaves whole sectors of x unread
        self.read_share = math.prod(min(axis.taps / axis.stride, 1) for axis in skipping)
        self.sum_words = problem.accumulator.itemsize // 4
        self.weight = (1 + (x.dtype.kind == "c")) * (1 + (dy.dtype.kind == "c"))  # multiply-adds in a term
        is_single = dtypes.kind(problem.accumulator) >= dtypes.REAL and not dtypes.is_wide(problem.accumulator)
        self.in_blocks = is_single and problem.out.dtype.itemsize > 2  # a narrower result hides a long chain's error


@dataclass(frozen=True)
class Tile:
    slab: int  # a block's channels of dy: whole groups, or an even share of one
    taps: Shape  # of a set, which a worker sums
    sets: Shape  # in a block; further blocks take the rest of the filter
    patch: Shape  # a worker's rows and columns
    workers: Shape
    by_mma: bool


class Work(NamedTuple):
    """What one patch asks of a warp."""

    instructions: float
    arithmetic_cycles: float
    shared_cycles: float


class Tiling(ABC):
    """A tile's boxes and grids. An engine (cuda_src/engine/taps_*.cuh) derives from it."""

    header: ClassVar[str]
    lanes: ClassVar[int]  # of a worker
    shares: ClassVar[int]  # in which a worker holds each sum

    def __init__(self, gradient: Gradient, tile: Tile) -> None:
        self.gradient, self.tile = gradient, tile
        self.patch = (1, *tile.patch)
        self.items = tile.slab * gradient.channels * math.prod(tile.sets)
        self.threads = self.items // self.width(gradient) * self.lanes * math.prod(tile.workers)
        self.warps = ceil_div(self.threads, 32)
        x_sides, dy_sides, tile_grid, tap_grid, self.strides, self.dilations = [], [], [], [], [], []
        for axis, taps, sets, patch, workers in zip(
            gradient.axes, tile.taps, tile.sets, self.patch, tile.workers, strict=True
        ):
            pixels, block_taps = patch * workers, taps * sets
            gap = _gap(axis, pixels, block_taps)
            stride, dilation = axis.stride // gap * (pixels > 1) or 1, axis.dilation // gap * (block_taps > 1) or 1
            tile_grid.append(ceil_div(axis.pixels, pixels))
            tap_grid.append(ceil_div(axis.taps, block_taps))
            corner = pixels * (tile_grid[-1] > 1)
            x_corner = math.gcd(corner * axis.stride, block_taps * axis.dilation * (tap_grid[-1] > 1))
            x_read = math.gcd(patch * stride * (workers > 1), taps * dilation * (sets > 1), 2 * tile.by_mma)
            extent = (pixels - 1) * stride + (block_taps - 1) * dilation + 1
            x_sides.append(Side(extent, x_corner, x_read, axis.left, gap, axis.boundary))
            dy_sides.append(Side(pixels, corner, patch * (workers > 1)))
            self.strides.append(stride)
            self.dilations.append(dilation)
        x_slab = ceil_div(tile.slab, gradient.filters) * gradient.channels
        self.x = Box(gradient.x, (*x_sides, Side(x_slab, x_slab)), tile.by_mma)
        self.dy = Box(gradient.dy, (*dy_sides, Side(tile.slab, tile.slab)), tile.by_mma)
        self.tile_grid = (gradient.images, *tile_grid)
        self.block_grid = (*tap_grid, ceil_div(gradient.groups * gradient.filters, tile.slab))
        self.tiles, self.blocks = math.prod(self.tile_grid), math.prod(self.block_grid)  # of a part
        self.staged_sums = self.items * math.prod(tile.workers) * self.shares * (math.prod(tile.taps) | 1)

    @staticmethod
    @abstractmethod
    def width(gradient: Gradient) -> int:
        """A worker's channels of dy."""

    @abstractmethod
    def registers(self) -> tuple[int, int]:
        """Those that hold a thread's sums, and the further ones that a patch needs."""

    @abstractmethod
    def work(self) -> Work: ...

    @property
    def is_legal(self) -> bool:
        return max(self.x.copies, self.dy.copies) <= _MOST_COPIES * self.threads

    def _register_warps(self, stages: int) -> int:
        """As many as a processor's registers hold."""
        sums, working = self.registers()
        working += sums * self.gradient.in_blocks
        passing = sum(box.copies * 3 // 2 // self.threads for box in (self.x, self.dy) if not box.is_asynchronous)
        most = max(working + passing * (stages > 1), passing + 24, 40)
        registers = round_up(16 + sums + most, 8)
        return 4 * min(_SCHEDULER_REGISTERS // registers, 8) * (registers <= 240)

    def flag_offset(self, stages: int) -> int:
        """The ring, or the workers' sums in its place, come before the flag."""
        sums = self.staged_sums * self.gradient.sum_words * 4
        return max(stages * (self.x.nbytes + self.dy.nbytes), sums)

    def shared_bytes(self, stages: int) -> int:
        return self.flag_offset(stages) + 4

    def resident(self, stages: int, target: Target) -> int:
        """The blocks that share a processor."""
        fitting = target.blocks_holding(self.shared_bytes(stages))
        return min(self._register_warps(stages) // self.warps, fitting, 8)


def _gap(axis: Axis, pixels: int, taps: int) -> int:
    """A box leaves out the positions that none of its pixels and taps reads."""
    return math.gcd(axis.stride * (pixels > 1), axis.dilation * (taps > 1)) or 1


def block_filters(gradient: Gradient) -> Iterator[Shape]:
    """The taps that a block may take. Where they lie far apart, that can be just one on the leading axes."""
    for apart in range(4):
        last = gradient.axes[apart - 1]
        if not apart or (last.taps > 1 and (apart == 1 or last.dilation > 2)):
            yield tuple(1 if number < apart else axis.taps for number, axis in enumerate(gradient.axes))


def sets_of(filter_taps: Shape, taps: Shape, most: int) -> Shape:
    sets = [1, 1, 1]
    for axis in (2, 1, 0):
        sets[axis] = even_share(ceil_div(filter_taps[axis], taps[axis]), most // math.prod(sets))
    return tuple(sets)


def slabs(gradient: Gradient, width: int = 1) -> list[int]:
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


def worker_grid(gradient: Gradient, taps: Shape, sets: Shape, patch: Shape, most: int) -> Shape:
    """The grid of at most so many that fetches least and leaves the fewest idle."""
    options = []
    for axis, count, size in zip(gradient.axes, map(operator.mul, taps, sets), (1, *patch), strict=True):
        patches, halo = ceil_div(axis.pixels, size), (count - 1) * axis.dilation / axis.stride
        options.append((patches, size, halo))
    (planes, _, plane_halo), (down, rows, row_halo), (across, columns, column_halo) = options
    column_halo += SECTOR_BYTES / gradient.x.itemsize * gradient.x.channels_first
    best, least = (1, 1, 1), math.inf
    for wide in _shares(across, most):
        for high in _shares(down, most // wide):
            deep = even_share(planes, most // (wide * high))
            tiles = ceil_div(planes, deep) * ceil_div(down, high) * ceil_div(across, wide)
            fetched = (deep + plane_halo) * (high * rows + row_halo) * (wide * columns + column_halo)
            if (cost := tiles * (fetched + 3 * most * rows * columns)) < least:
                best, least = (deep, high, wide), cost
    return best


@lru_cache(maxsize=1024)
def _shares(count: int, most: int) -> list[int]:
    return sorted({even_share(count, ceil_div(most, parts)) for parts in (1, 2, 3, 4, 6, 8, 16, 32, most)})[::-1]
