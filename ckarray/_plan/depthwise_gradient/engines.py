"""The depthwise weight gradient's two engines: their tiles, and what those ask of a thread."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

from ..._problem import dtypes
from ..._problem.views import Shape
from ..family import ceil_div, round_up
from ..target import Target
from .box import even_share
from .tiling import Gradient, Tile, Tiling, Work, block_filters, sets_of, slabs, worker_grid

_THREADS = (128, 256)  # the most in a block
_PATCHES = ((7, 7), (8, 7), (7, 8), (4, 8), (4, 7), (4, 4), (2, 8), (2, 7), (2, 4), (1, 8), (1, 7), (1, 16), (1, 15))
_MOST_MULTIPLY_ADDS = 1600  # unrolled: more outgrow the instruction cache
_MOST_SUM_WORDS = 98
_MOST_SETS = 32  # in a block
_MOST_SPAN = 48  # of a thread's window, on any axis, since the kernel unrolls over it
_MOST_PATCH_STRIDE = 4  # beyond it pixels share so little of x that a patch may be just one
_WIDE_CYCLES = 2.1  # of a 64-bit multiply-add

_MMA_WARPS = (4, 8, 16)
_MMA_TAPS = 8, 7  # along and across
_LEAST_MMA_TAPS = 16  # in a plane: below this multiply-adds keep up with memory
_MMA_CYCLES = 7


class ByFma(Tiling):
    header, lanes, shares = "engine/taps_fma.cuh", 1, 1

    @staticmethod
    def width(gradient: Gradient) -> int:
        return 1

    @classmethod
    def shapes(cls, gradient: Gradient) -> Iterator[Tile]:
        most_taps = min(_MOST_SUM_WORDS // (gradient.sum_words * (1 + gradient.in_blocks)), 64)
        for filter_taps in block_filters(gradient):
            taps = _set_of(filter_taps, most_taps)
            sets = sets_of(filter_taps, taps, _MOST_SETS)
            for patch in _patches(gradient, taps):
                grids: dict[int, Shape] = {}
                for slab, threads in itertools.product(slabs(gradient), _THREADS):
                    if most := threads // (slab * gradient.channels * math.prod(sets)):
                        grids[most] = grids.get(most) or worker_grid(gradient, taps, sets, patch, most)
                        yield Tile(slab, taps, sets, patch, grids[most], by_mma=False)

    def _span(self, axis: int) -> int:
        """Of a thread's window in x's box."""
        return (self.patch[axis] - 1) * self.strides[axis] + (self.tile.taps[axis] - 1) * self.dilations[axis] + 1

    def _reached(self, axis: int) -> int:
        """About how many of those positions it reads."""
        return min(self._span(axis), self.patch[axis] * self.tile.taps[axis])

    @property
    def is_legal(self) -> bool:
        return max(self._span(1), self._span(2)) <= _MOST_SPAN and super().is_legal

    def registers(self) -> tuple[int, int]:
        (rows, columns), taps, words = self.tile.patch, self.tile.taps, self.gradient.sum_words
        live_rows = rows if taps[0] > 1 else min(rows, (taps[1] - 1) * self.dilations[1] // self.strides[1] + 1)
        return math.prod(taps) * words, (live_rows * columns + self._reached(2)) * words

    def _read_cycles(self) -> tuple[int, int]:
        """Of shared memory, for one load of x and for one of dy by a block's first warp."""
        tile, gradient, x_places, dy_places = self.tile, self.gradient, [], []
        pairs = tile.slab * gradient.channels
        for first in range(0, min(32, self.threads), pairs):
            worker, number = divmod(first // pairs, math.prod(tile.sets))
            pixel = [at * size for at, size in zip(_unravel(worker, tile.workers), self.patch, strict=True)]
            tap = _unravel(number, tile.sets)
            under = [pixel[a] * self.strides[a] + tap[a] * tile.taps[a] * self.dilations[a] for a in range(3)]
            for pair in range(min(pairs, 32 - first)):
                channel, dy_channel = divmod(pair, tile.slab)
                x_places.append((*under, dy_channel // gradient.filters * gradient.channels + channel))
                dy_places.append((*pixel, dy_channel))
        return self.x.read_cycles(x_places), self.dy.read_cycles(dy_places)

    def work(self) -> Work:
        gradient, (rows, columns), taps = self.gradient, self.tile.patch, math.prod(self.tile.taps)
        lines, reached = self.tile.taps[0] * self._reached(1), self._reached(2)
        x_reads, dy_reads = lines * min(self.x.reads(self._span(2)), reached), rows * self.dy.reads(columns)
        widened = lines * reached * (gradient.x.itemsize < 4) + rows * columns * (gradient.dy.itemsize < 4)
        multiplying = taps * rows * columns * gradient.weight
        x_cycles, dy_cycles = self._read_cycles()
        return Work(
            multiplying + x_reads + dy_reads + widened + taps * gradient.in_blocks,
            _WIDE_CYCLES * multiplying * dtypes.is_wide(gradient.problem.accumulator),
            x_reads * x_cycles + dy_reads * dy_cycles,
        )


def _unravel(flat: int, lengths: Shape) -> Shape:
    return flat // (lengths[1] * lengths[2]), flat // lengths[2] % lengths[1], flat % lengths[2]


@lru_cache(maxsize=64)
def _set_of(filter_taps: Shape, most: int) -> Shape:
    """The set of at most so many taps that covers the filter with the fewest multiply-adds and loads."""

    def instructions(taps: Shape) -> int:
        planes, rows, columns = taps
        loads = 32 + planes * (rows + 3) * (columns + 7)
        return math.prod(map(ceil_div, filter_taps, taps)) * (32 * math.prod(taps) + 2 * loads)

    shares = [sorted({even_share(count, size) for size in range(1, 17)}) for count in filter_taps]
    return min((taps for taps in itertools.product(*shares) if math.prod(taps) <= most), key=instructions)


def _patches(gradient: Gradient, taps: Shape) -> list[Shape]:
    """The few that waste least, on loads and past the edges."""
    _, down, across = gradient.axes

    def instructions(patch: Shape) -> float:
        rows, columns = patch
        lines, span = (rows - 1) * down.stride + taps[1], (columns - 1) * across.stride + taps[2]
        own = math.prod(taps) * rows * columns + 2 * (rows * columns + taps[0] * lines * span) + 100
        return ceil_div(down.pixels, rows) * ceil_div(across.pixels, columns) * own

    most = _MOST_MULTIPLY_ADDS // (math.prod(taps) * gradient.weight)
    fitting = sorted((patch for patch in _PATCHES if math.prod(patch) <= most), key=instructions)
    # A large patch may not fit shared memory, so each size has its own best.
    by_size: dict[int, list[Shape]] = {}
    for patch in fitting:
        by_size.setdefault((math.prod(patch) - 1).bit_length(), []).append(patch)
    is_sparse = max(down.stride, across.stride) > _MOST_PATCH_STRIDE
    return [patch for patches in by_size.values() for patch in patches[:2]] + [(1, 1)] * is_sparse


def _mma_axes(gradient: Gradient) -> tuple[int, int]:
    """Along and across."""
    return (2, 1) if gradient.x.channels_first else (1, 2)


class ByMma(Tiling):
    header, lanes, shares = "engine/taps_mma.cuh", 32, 2

    @staticmethod
    def width(gradient: Gradient) -> int:
        return 1 if gradient.x.channels_first else 8

    @classmethod
    def applies(cls, gradient: Gradient, target: Target) -> bool:
        x, dy, width = gradient.x, gradient.dy, cls.width(gradient)
        along, across = (gradient.axes[axis] for axis in _mma_axes(gradient))
        return (
            target.has_mma
            and x.view.dtype == dy.view.dtype
            and x.view.dtype.name in ("float16", "bfloat16")
            and gradient.sum_words == gradient.channels == 1
            and x.channels_first == dy.channels_first
            and math.gcd(gradient.filters, width) == min(gradient.filters, width)
            and across.stride == across.dilation == 1
            and max(along.stride, along.dilation) <= 2
            and along.taps * across.taps >= _LEAST_MMA_TAPS
        )

    @classmethod
    def shapes(cls, gradient: Gradient) -> Iterator[Tile]:
        width, order = cls.width(gradient), 1 - 2 * gradient.x.channels_first
        along, across = (gradient.axes[axis] for axis in _mma_axes(gradient))
        plane_taps = even_share(along.taps, _MMA_TAPS[0]), even_share(across.taps, _MMA_TAPS[1])
        if plane_taps[0] < along.taps:
            plane_taps = round_up(plane_taps[0], 2), plane_taps[1]  # so that every set starts on a word
        lengths = {round_up(even_share(along.pixels, most), 4) for most in ((4, 8) if width > 1 else (32, 64))}
        breadths = {even_share(across.pixels, span + 1 - plane_taps[1]) for span in (24, 40, 64)}
        widths = [slab for slab in slabs(gradient, width) if slab % width == 0]
        taps = (1, *plane_taps[::order])
        for filter_taps, slab, warps in itertools.product(block_filters(gradient), widths, _MMA_WARPS):
            if most := warps * width // slab:
                sets = sets_of(filter_taps, taps, most)
                for size in itertools.product(sorted(lengths), sorted(breadths)):
                    workers = worker_grid(gradient, taps, sets, size[::order], most // math.prod(sets))
                    yield Tile(slab, taps, sets, size[::order], workers, by_mma=True)

    def _line(self) -> tuple[int, int]:
        """The pixels of x and of dy that a lane reads in a step."""
        along, _ = _mma_axes(self.gradient)
        return (self.patch[along] - 1) * self.strides[along] + self.dilations[along] + 1, self.patch[along]

    @property
    def is_legal(self) -> bool:
        """What a dropped tap reads beyond x's box must lie in dy's, which follows it."""
        along, _ = _mma_axes(self.gradient)
        return self.dilations[along] * self.x.pitches[along] <= self.dy.nbytes and super().is_legal

    def registers(self) -> tuple[int, int]:
        width = self.width(self.gradient)
        return 4 * width, 16 + 5 * width + sum(self._line()) * width // 2

    def work(self) -> Work:
        gradient, (_, across), (inputs, length) = self.gradient, _mma_axes(self.gradient), self._line()
        steps = ceil_div(self.patch[across] + self.tile.taps[across] - 1, 8)
        products = length // 4 * self.width(gradient)
        if gradient.x.channels_first:
            reads, packing = self.x.reads(inputs) + self.dy.reads(length), 2 * products
            shared = self.x.reads(inputs) + self.dy.reads(length) * ceil_div(self.dy.read_width, 2)
        else:
            reads, packing = inputs + length, products * 2 + 4 * products // min(gradient.filters, 8)
            shared = 4 * reads
        return Work(
            steps * (products + reads + packing), steps * max(products * _MMA_CYCLES, 2 * packing), steps * shared
        )


def tiling_of(gradient: Gradient, tile: Tile) -> Tiling:
    return (ByMma if tile.by_mma else ByFma)(gradient, tile)


def tilings(gradient: Gradient, target: Target) -> Iterator[Tiling]:
    tiles = itertools.chain(ByFma.shapes(gradient), ByMma.shapes(gradient) if ByMma.applies(gradient, target) else ())
    return (tiling for tile in dict.fromkeys(tiles) if (tiling := tiling_of(gradient, tile)).is_legal)
