"""The depthwise gradient's halo tile, whose extents are all compiled in."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..._problem.views import VECTOR_BYTES, Shape, View
from ..family import ceil_div, even_share, round_up
from ..target import BANK_BYTES
from . import CHANNELS_FIRST, CHANNELS_LAST, DENSE, SIZES, Axis, Halo

_COLUMNS = 2


class Side(NamedTuple):
    """One axis of an `UnrolledHalo`. Its position i holds the array's position `corner - left + i * gap`."""

    extent: int
    corner_step: int  # divides every corner
    read_step: int = 0  # divides the first position of every thread's reads
    left: int = 0
    gap: int = 1
    boundary: str = "constant"


class Source:
    """An array of (images, planes, rows, columns, channels), and what every `UnrolledHalo` of it has in common."""

    def __init__(self, view: View) -> None:
        self.view, self.itemsize = view, view.dtype.itemsize
        *_, column_step, channel_step = (
            abs(step) if length > 1 else math.inf for length, step in zip(view.shape, view.strides, strict=True)
        )
        self.channels_first = column_step < channel_step
        self.order = CHANNELS_FIRST if self.channels_first else CHANNELS_LAST
        self.nbytes = view.without_broadcast().size * self.itemsize
        inner = 1 + self.order[-1]
        self.is_dense = view.is_dense(inner)
        self.widest = math.gcd(view.alignment(inner) // self.itemsize, view.shape[inner]) if self.is_dense else 1


class UnrolledHalo(Halo):
    """A tile in either order whose extents are all compiled in, so that a copy costs an address and a predicate.

    All of it is written, with zeros past the array. With `for_mma`, eight neighbouring columns (rows, if the channels
    come first) lie in different banks.
    """

    def __init__(self, source: Source, sides: tuple[Side, ...], for_mma: bool, threads: int) -> None:
        self.source, self.sides, self.threads = source, sides, threads
        self.x, self.stored, self.channels_first = source.view, source.view.dtype, source.channels_first
        size, inner = source.itemsize, sides[source.order[-1]]
        is_plain = inner.gap == 1 and inner.boundary == "constant"
        self.copy_width = math.gcd(source.widest, inner.corner_step) if is_plain else 1
        self.shift = -inner.left % self.copy_width
        planes, rows, columns, channels = (side.extent for side in sides)
        if source.channels_first:
            self.read_width = math.gcd(VECTOR_BYTES // size, inner.read_step)
            columns = round_up(self.shift + columns, self.copy_width)
            row = round_up(columns, self.read_width) * size
            row = _odd_vectors(row) if for_mma else row
            self.pitches = rows * row, row, size, _odd_vectors(planes * rows * row)
            self.nbytes = round_up(channels * self.pitches[3], BANK_BYTES)
        else:
            pixel = channels * size
            self.pitches = rows * columns * pixel, columns * pixel, pixel, size
            self.swizzle = ceil_div(math.gcd(pixel, BANK_BYTES), VECTOR_BYTES) if for_mma else 1
            self.nbytes = round_up(planes * self.pitches[0], BANK_BYTES)
        self.extents = planes, rows, columns, channels
        self.copy_bytes, self.copies = self.copy_width * size, math.prod(self.extents) // self.copy_width
        self.is_asynchronous = self.copy_bytes >= 4

    @property
    def run_bytes(self) -> int:
        """Of the pieces that lie together in global memory."""
        source, inner = self.source, self.source.order[-1]
        if not source.is_dense or self.sides[inner].gap > 1:
            return source.itemsize
        run, axis = self.extents[inner] * source.itemsize, source.order[-2]
        is_whole = self.extents[inner] >= source.view.shape[1 + inner] and self.sides[axis].gap == 1
        return run * self.extents[axis] if is_whole else run

    def reads(self, columns: int) -> int:
        """The loads that a run of columns takes."""
        return ceil_div(self.shift % self.read_width + columns, self.read_width)

    def read_cycles(self, positions: Iterable[Shape]) -> int:
        """Of shared memory, for one load by a warp whose threads are at these positions."""
        p, r, c, k = self.pitches
        size = max(self.read_width * self.source.itemsize, 4)
        reads = {(plane * p + row * r + column * c + channel * k) // size for plane, row, column, channel in positions}
        return max(*Counter(at % (BANK_BYTES // size) for at in reads).values(), size // 8)

    def _axes(self) -> Sequence[Axis]:
        order, steps, dense = self.source.order, self.x.strides[1:], 0
        # The innermost axes, at most two, along which the tile is a copy of the array. Their steps are compiled in.
        for axis in order[:1:-1]:
            if self.sides[axis][-2:] != (1, "constant") or steps[axis] != self.pitches[axis]:
                break
            dense += 1
        *outer, inner = (self.extents[axis] for axis in order)
        counts = *outer, inner // self.copy_width
        grid = _unrolled_copiers(counts, dense, min(BANK_BYTES // self.copy_bytes, 32), self.threads)
        axes = []
        for axis, side in enumerate(self.sides):
            level, left = order.index(axis), side.left + self.shift * (axis == _COLUMNS)
            sizes = self.extents[axis], self.pitches[axis], grid[level]
            compiled = DENSE if level >= 4 - dense else SIZES
            array = self.x.shape[1 + axis], steps[axis], left, side.gap, side.boundary
            axes.append(Axis(*array, None, *sizes, compiled, ceil_div(counts[level], grid[level])))
        return axes

    def _walk(self, axes: Sequence[Axis]) -> dict[str, Any]:
        held = 0 if self.is_asynchronous else math.prod(axis.unrolled for axis in axes)
        return {"copying": "Copying::whole", "Loops": self.source.order, "held_copies": held}


def _odd_vectors(nbytes: int) -> int:
    """A pitch that puts eight neighbours in different banks."""
    return (ceil_div(nbytes, VECTOR_BYTES) | 1) * VECTOR_BYTES


def _unrolled_copiers(counts: Shape, dense: int, least_inner: int, threads: int) -> Shape:
    """The grid of threads that takes the fewest instructions. `counts` are of copies, by axis in memory's order."""

    def grids(level: int, most: int) -> Iterator[Shape]:
        least = min(counts[3], least_inner, most) if level == 3 else 1 if level else most
        for count in sorted({even_share(counts[level], n) for n in range(least, most + 1)}, reverse=True):
            yield from ((*rest, count) for rest in (grids(level - 1, most // count) if level else [()]))

    def instructions(grid: Shape) -> int:
        copies = list(map(ceil_div, counts, grid))
        return 2 * math.prod(copies) + 3 * math.prod(copies[: 4 - dense]) + sum(copies)

    return min(grids(3, threads), key=instructions)
