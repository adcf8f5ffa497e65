"""A box of pixels and channels in shared memory (cuda_src/operand/box.cuh): its shape, and its arguments."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..._problem.views import VECTOR_BYTES, Shape, View
from ..arguments import Record, config_struct
from ..family import ceil_div, round_up
from ..steps import Address
from ..target import BANK_BYTES

_COLUMNS = 2


class Side(NamedTuple):
    """One axis of a box. Its position i holds the array's position `corner - left + i * gap`."""

    extent: int
    corner_step: int  # divides every corner
    read_step: int = 0  # divides the first position of every thread's reads
    left: int = 0
    gap: int = 1
    boundary: str = "constant"


class Source:
    """An array of (images, planes, rows, columns, channels), and what every box of it has in common."""

    def __init__(self, view: View) -> None:
        self.view, self.itemsize = view, view.dtype.itemsize
        *_, column_step, channel_step = (
            abs(step) if length > 1 else math.inf for length, step in zip(view.shape, view.strides, strict=True)
        )
        self.channels_first = column_step < channel_step
        self.order = (3, 0, 1, 2) if self.channels_first else (0, 1, 2, 3)
        self.nbytes = view.without_broadcast().size * self.itemsize
        inner = 1 + self.order[-1]
        self.is_dense = view.is_dense(inner)
        self.widest = math.gcd(view.alignment(inner) // self.itemsize, view.shape[inner]) if self.is_dense else 1


class Box:
    """With `in_cells`, eight neighbouring columns (rows, if channels come first) lie in different banks."""

    def __init__(self, source: Source, sides: tuple[Side, ...], in_cells: bool) -> None:
        self.source, self.sides = source, sides
        size, inner = source.itemsize, sides[source.order[-1]]
        is_plain = inner.gap == 1 and inner.boundary == "constant"
        self.copy_width = math.gcd(source.widest, inner.corner_step) if is_plain else 1
        self.shift = -inner.left % self.copy_width  # the box starts this far early, on an aligned element
        self.read_width = math.gcd(VECTOR_BYTES // size, inner.read_step) if source.channels_first else 1
        planes, rows, columns, channels = (side.extent for side in sides)
        if source.channels_first:
            columns = round_up(self.shift + columns, self.copy_width)
            line = round_up(columns, self.read_width) * size
            line = _odd_cells(line) if in_cells else line
            self.pitches, self.swizzle = (rows * line, line, size, _odd_cells(planes * rows * line)), 1
            self.nbytes = round_up(channels * self.pitches[3], BANK_BYTES)
        else:
            pixel = channels * size
            self.pitches = rows * columns * pixel, columns * pixel, pixel, size
            self.swizzle = ceil_div(math.gcd(pixel, BANK_BYTES), VECTOR_BYTES) if in_cells else 1
            self.nbytes = round_up(planes * self.pitches[0], BANK_BYTES)
        self.extents = planes, rows, columns, channels
        self.copy_bytes = self.copy_width * size
        self.copies = math.prod(self.extents) // self.copy_width

    @property
    def is_asynchronous(self) -> bool:
        return self.copy_bytes >= 4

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

    def read_cycles(self, places: Iterable[Shape]) -> int:
        """Of shared memory, for one load by a warp whose threads are at these places."""
        p, r, c, k = self.pitches
        cell = max(self.read_width * self.source.itemsize, 4)
        cells = {(plane * p + row * r + column * c + channel * k) // cell for plane, row, column, channel in places}
        return max(*Counter(at % (BANK_BYTES // cell) for at in cells).values(), cell // 8)

    @property
    def _dense_from(self) -> int:
        """The level of the memory's order, one of the last two or none, from which the box is a copy of the array."""
        for level in (3, 2):
            axis = self.source.order[level]
            side, step = self.sides[axis], self.source.view.strides[1 + axis]
            if side.gap > 1 or side.boundary != "constant" or step != self.pitches[axis]:
                return level + 1
        return 2

    def _copiers(self, threads: int) -> Shape:
        """The grid of threads, by level of the memory's order, that takes the fewest instructions."""
        *outer, inner = (self.extents[axis] for axis in self.source.order)
        units, dense_from = (*outer, inner // self.copy_width), self._dense_from

        def grids(level: int, most: int) -> Iterator[Shape]:
            least = min(units[3], BANK_BYTES // self.copy_bytes, 32, most) if level == 3 else 1
            counts = {even_share(units[level], count) for count in range(least if level else most, most + 1)}
            for count in sorted(counts, reverse=True):
                yield from ((*rest, count) for rest in (grids(level - 1, most // count) if level else [()]))

        def instructions(grid: Shape) -> int:
            rounds = list(map(ceil_div, units, grid))
            return 2 * math.prod(rounds) + 3 * math.prod(rounds[:dense_from]) + sum(rounds)

        return min(grids(3, threads), key=instructions)

    def declaration(self, name: str, threads: int) -> str:
        order, grid = self.source.order, self._copiers(threads)
        levels = [order.index(axis) for axis in range(4)]
        copiers = tuple(grid[level] for level in levels)
        reaches = [count * (self.copy_width if axis == order[-1] else 1) for axis, count in enumerate(copiers)]
        return config_struct(
            ["operand/window.cuh", "tile/numbers.cuh"],
            name,
            Element=self.source.view.dtype,
            Order=order,
            Extents=self.extents,
            Pitches=self.pitches,
            Gaps=tuple(side.gap for side in self.sides),
            Boundaries=tuple(f"Boundary::{side.boundary}" for side in self.sides),
            Copiers=copiers,
            CopierSteps=tuple(math.prod(grid[level + 1 :]) for level in levels),
            copiers=math.prod(grid),
            copies=math.prod(map(ceil_div, self.extents, reaches)),
            swizzle=self.swizzle,
            dense_from=self._dense_from,
            bytes=self.nbytes,
            shift=self.shift,
            copy_width=self.copy_width,
            read_width=self.read_width,
        )

    def record(self) -> Record:
        view = self.source.view
        lefts = [side.left + self.shift * (axis == _COLUMNS) for axis, side in enumerate(self.sides)]
        axes = zip(view.shape[1:], lefts, view.strides[1:], strict=True)
        return {"base": Address.of(view), "axes": [{"length": n, "left": left, "step": step} for n, left, step in axes]}


def _odd_cells(nbytes: int) -> int:
    """A pitch that puts eight neighbours in different banks."""
    return (ceil_div(nbytes, VECTOR_BYTES) | 1) * VECTOR_BYTES


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal shares, of at most `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))
