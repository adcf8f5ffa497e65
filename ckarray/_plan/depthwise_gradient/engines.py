"""The depthwise weight gradient's two engines: their tiles, and what those ask of a thread."""

import itertools
import math
from collections.abc import Iterator

from ..._problem.views import Shape
from ..family import ceil_div, even_share, round_up
from ..target import Target
from .tile import Engine, Gradient, Tile, Work, block_filters, channel_tiles, gapless, sets_of, worker_grid

_THREADS = (128, 256)  # the most in a block
_THREAD_TILE_COLUMNS = {7: (7, 8), 8: (7,), 4: (8, 7, 4), 2: (8, 7, 4), 1: (8, 7, 16, 15)}  # by the rows
_MOST_MULTIPLY_ADDS = 1600  # unrolled: more outgrow the instruction cache
_MOST_ACCUMULATOR_WORDS = 98
_MOST_SETS = 32  # in a block
_MOST_SPAN = 48  # of a thread's window, on any axis, since the kernel unrolls over it
_MOST_SHARING_STRIDE = 4  # beyond it pixels share so little of x that a thread may take just one

_MMA_WARPS = (4, 8, 16)
_MMA_TAPS = 8, 7  # along and across
_LEAST_MMA_TAPS = 16  # in a plane: below this multiply-adds keep up with memory


class ByFma(Engine):
    header, lanes, partials = "engine/taps_fma.cuh", 1, 1

    @staticmethod
    def width(gradient: Gradient) -> int:
        return 1

    @classmethod
    def tiles(cls, gradient: Gradient) -> Iterator[Tile]:
        most_taps = min(_MOST_ACCUMULATOR_WORDS // (gradient.accumulator_words * (1 + gradient.two_levels)), 64)
        blocks = [*itertools.product(channel_tiles(gradient), _THREADS)]
        for filter_taps in block_filters(gradient):
            taps = _set_of(filter_taps, most_taps)
            sets = sets_of(filter_taps, taps, _MOST_SETS)
            for thread_tile in _thread_tiles(gradient, taps):
                grids: dict[int, Shape] = {}
                for channels, threads in blocks:
                    if most := threads // (channels * gradient.channels * math.prod(sets)):
                        grids[most] = grids.get(most) or worker_grid(gradient, taps, sets, thread_tile, most)
                        yield Tile(channels, taps, sets, thread_tile, grids[most], by_mma=False)

    def _span(self, axis: int) -> int:
        """Of a thread's window in x's tile."""
        return (self.worker_tile[axis] - 1) * self.strides[axis] + (self.tile.taps[axis] - 1) * self.dilations[axis] + 1

    def _reached(self, axis: int) -> int:
        """About how many of those positions it reads."""
        return min(self._span(axis), self.worker_tile[axis] * self.tile.taps[axis])

    def is_legal(self) -> bool:
        return max(self._span(1), self._span(2)) <= _MOST_SPAN and super().is_legal()

    def _live_words(self) -> tuple[int, int]:
        (rows, columns), taps, words = self.tile.worker_tile, self.tile.taps, self.gradient.accumulator_words
        live_rows = rows if taps[0] > 1 else min(rows, (taps[1] - 1) * self.dilations[1] // self.strides[1] + 1)
        return math.prod(taps) * words, (live_rows * columns + self._reached(2)) * words

    def _read_cycles(self) -> tuple[int, int]:
        """Of shared memory, for one load of x and for one of dy by a block's first warp."""
        tile, gradient, in_x, in_dy = self.tile, self.gradient, [], []
        pairs = tile.channels * gradient.channels
        for first in range(0, min(32, self.threads), pairs):
            worker, number = divmod(first // pairs, math.prod(tile.sets))
            pixel = [at * size for at, size in zip(_unravel(worker, tile.workers), self.worker_tile, strict=True)]
            tap = _unravel(number, tile.sets)
            under = [pixel[a] * self.strides[a] + tap[a] * tile.taps[a] * self.dilations[a] for a in range(3)]
            for pair in range(min(pairs, 32 - first)):
                channel, dy_channel = divmod(pair, tile.channels)
                in_x.append((*under, dy_channel // gradient.filters * gradient.channels + channel))
                in_dy.append((*pixel, dy_channel))
        return self.x.read_cycles(in_x), self.dy.read_cycles(in_dy)

    def _count_work(self) -> Work:
        gradient, (rows, columns), taps = self.gradient, self.tile.worker_tile, math.prod(self.tile.taps)
        x_rows, reached = self.tile.taps[0] * self._reached(1), self._reached(2)
        x_reads, dy_reads = x_rows * min(self.x.reads(self._span(2)), reached), rows * self.dy.reads(columns)
        widened = x_rows * reached * (gradient.x.itemsize < 4) + rows * columns * (gradient.dy.itemsize < 4)
        products = taps * rows * columns * gradient.product_fmas
        x_cycles, dy_cycles = self._read_cycles()
        instructions = products + x_reads + dy_reads + widened + taps * gradient.two_levels
        return Work(instructions, x_reads * x_cycles + dy_reads * dy_cycles, products)


def _unravel(flat: int, lengths: Shape) -> Shape:
    return flat // (lengths[1] * lengths[2]), flat // lengths[2] % lengths[1], flat % lengths[2]


def _set_of(filter_taps: Shape, most: int) -> Shape:
    """The set of at most so many taps that covers the filter with the fewest multiply-adds and loads."""

    def instructions(taps: Shape) -> int:
        planes, rows, columns = taps
        loads = 32 + planes * (rows + 3) * (columns + 7)
        return math.prod(map(ceil_div, filter_taps, taps)) * (32 * math.prod(taps) + 2 * loads)

    shares = [sorted({even_share(count, size) for size in range(1, 17)}) for count in filter_taps]
    return min((taps for taps in itertools.product(*shares) if math.prod(taps) <= most), key=instructions)


def _thread_tiles(gradient: Gradient, taps: Shape) -> list[Shape]:
    """The few that waste least, on loads and past the edges."""
    _, down, across = gradient.windows

    def instructions(tile: Shape) -> float:
        rows, columns = tile
        x_rows, span = (rows - 1) * down.hop + taps[1], (columns - 1) * across.hop + taps[2]
        each = math.prod(taps) * rows * columns + 2 * (rows * columns + taps[0] * x_rows * span) + 100
        return ceil_div(down.outputs, rows) * ceil_div(across.outputs, columns) * each

    most = _MOST_MULTIPLY_ADDS // (math.prod(taps) * gradient.product_fmas)
    tiles = [(rows, columns) for rows, choices in _THREAD_TILE_COLUMNS.items() for columns in choices]
    # A large one may not fit shared memory, so each size has its own best.
    by_size: dict[int, list[Shape]] = {}
    for tile in sorted((tile for tile in tiles if math.prod(tile) <= most), key=instructions):
        by_size.setdefault((math.prod(tile) - 1).bit_length(), []).append(tile)
    is_sparse = max(down.hop, across.hop) > _MOST_SHARING_STRIDE
    return [tile for tiles in by_size.values() for tile in tiles[:2]] + [(1, 1)] * is_sparse


def _mma_axes(gradient: Gradient) -> tuple[int, int]:
    """Along and across."""
    return (2, 1) if gradient.x.channels_first else (1, 2)


class ByMma(Engine):
    header, lanes, partials = "engine/taps_mma.cuh", 32, 2

    @staticmethod
    def width(gradient: Gradient) -> int:
        return 1 if gradient.x.channels_first else 8

    @classmethod
    def applies(cls, gradient: Gradient, target: Target) -> bool:
        x, dy, width = gradient.x, gradient.dy, cls.width(gradient)
        along, across = (gradient.windows[axis] for axis in _mma_axes(gradient))
        return (
            target.has_mma
            and along.taps * across.taps >= _LEAST_MMA_TAPS
            and x.view.dtype == dy.view.dtype
            and x.view.dtype.name in ("float16", "bfloat16")
            and gradient.accumulator_words == gradient.channels == 1
            and x.channels_first == dy.channels_first
            and math.gcd(gradient.filters, width) == min(gradient.filters, width)
            and gapless(across) == (1, 1)
            and max(gapless(along)) <= 2
        )

    @classmethod
    def tiles(cls, gradient: Gradient) -> Iterator[Tile]:
        width, order = cls.width(gradient), 1 - 2 * gradient.x.channels_first
        along, across = (gradient.windows[axis] for axis in _mma_axes(gradient))
        plane_taps = even_share(along.taps, _MMA_TAPS[0]), even_share(across.taps, _MMA_TAPS[1])
        if plane_taps[0] < along.taps:
            plane_taps = round_up(plane_taps[0], 2), plane_taps[1]  # so that every set starts on a word
        # Whole steps suit images of any size, so only a small image gets a worker tile of its own.
        lengths = {min(round_up(along.outputs, 4), most) for most in ((4, 8) if width > 1 else (16, 32, 64))}
        breadths = {min(across.outputs, span + 1 - plane_taps[1]) for span in (24, 40, 64)}
        counts = [count for count in channel_tiles(gradient, width) if count % width == 0]
        taps = (1, *plane_taps[::order])
        for filter_taps, channels, warps in itertools.product(block_filters(gradient), counts, _MMA_WARPS):
            if most := warps * width // channels:
                sets = sets_of(filter_taps, taps, most)
                for size in itertools.product(sorted(lengths), sorted(breadths)):
                    workers = worker_grid(gradient, taps, sets, size[::order], most // math.prod(sets))
                    yield Tile(channels, taps, sets, size[::order], workers, by_mma=True)

    def _run_lengths(self) -> tuple[int, int]:
        """The pixels of x and of dy that a lane reads in a step."""
        along, _ = _mma_axes(self.gradient)
        length = self.worker_tile[along]
        return (length - 1) * self.strides[along] + self.dilations[along] + 1, length

    def is_legal(self) -> bool:
        along, across = _mma_axes(self.gradient)
        return (
            super().is_legal()
            # A tile that was made for the other layout has its axes exchanged.
            and self.tile.taps[across] <= _MMA_TAPS[1]
            and self.worker_tile[along] % 4 == 0
            and (self.x.read_width > 1 or not self.gradient.x.channels_first)
            # What a dropped tap reads beyond x's tile must lie in dy's, which follows it.
            and self.dilations[along] * self.x.pitches[along] <= self.dy.nbytes
        )

    def _live_words(self) -> tuple[int, int]:
        width = self.width(self.gradient)
        return 4 * width, 16 + 5 * width + sum(self._run_lengths()) * width // 2

    def _count_work(self) -> Work:
        gradient, (_, across), (inputs, length) = self.gradient, _mma_axes(self.gradient), self._run_lengths()
        steps = ceil_div(self.worker_tile[across] + self.tile.taps[across] - 1, 8)
        products = length // 4 * self.width(gradient)
        if gradient.x.channels_first:
            reads, packing = self.x.reads(inputs) + self.dy.reads(length), 2 * products
            shared = self.x.reads(inputs) + self.dy.reads(length) * ceil_div(self.dy.read_width, 2)
        else:
            reads, packing = inputs + length, products * 2 + 4 * products // min(gradient.filters, 8)
            shared = 4 * reads
        return Work(steps * (products + reads + packing), steps * shared, steps * products, steps * packing)
