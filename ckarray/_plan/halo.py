"""The halo tile (cuda_src/operand/halo.cuh): its three layouts in shared memory, its Shape and its arguments.

A tile's axes are planes, rows, columns and channels.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._problem import dtypes
from .._problem.problems import Window
from .._problem.views import VECTOR_BYTES, Shape, View
from .arguments import INDEX_LIMIT, Record, config_struct, constant, divisor
from .family import ceil_div, even_share, round_up
from .steps import Address
from .target import BANK_BYTES, LINE_BYTES

_COLUMNS = 2
_CHANNELS_FIRST, _CHANNELS_LAST = (3, 0, 1, 2), (0, 1, 2, 3)  # orders in memory
# What an axis may have compiled in: its sizes, and along a dense axis its step too.
_SIZES = ("extent", "pitch", "copiers")
_DENSE = (*_SIZES, "step")
_REGISTERS_IN_FLIGHT = 24  # of a thread's copies that cannot be asynchronous


class _Axis(NamedTuple):
    """Position i of the tile holds the array's position `corner - left + i * gap`. By default the axis is absent."""

    length: int = 1
    step: int = 0
    left: int = 0
    gap: int = 1
    boundary: str = "none"
    reach: int | None = None  # the copies stop there
    extent: int = 1
    pitch: int = 0
    copiers: int = 1
    compiled: tuple[str, ...] = _SIZES  # the rest are arguments
    unrolled: int = 1  # a thread's copies along it, or 0 for a loop

    @classmethod
    def under(cls, window: Window, step: int, gap: int = 1) -> "_Axis":
        return cls(window.length, step, window.left, gap, window.boundary if window.reads_padding else "none")


class Halo(ABC):
    """What the layouts share. A layout is cheap to make, and leaves to `_axes` what only a launch needs."""

    x: View
    stored: np.dtype
    nbytes: int
    channels_first: bool
    copy_width: int  # elements in one copy from global memory
    read_width = 1  # and in one read of the tile
    shift = 0  # the tile starts this far left of its first window, on an aligned element
    segment, spare_bytes, swizzle = 1, 0, 1
    threads = 0  # of the block, if that is compiled in
    has_fill = False  # or else the padding is zeros

    @abstractmethod
    def _axes(self) -> Sequence[_Axis]: ...

    @abstractmethod
    def _walk(self, axes: Sequence[_Axis]) -> dict[str, Any]:
        """The fields of the Shape that say how the copies go."""

    @functools.cached_property
    def axes(self) -> Sequence[_Axis]:
        return self._axes()

    def declaration(self, name: str = "HaloShape") -> str:
        axes = self.axes
        compiled = {each: tuple([getattr(axis, each) * (each in axis.compiled) for axis in axes]) for each in _DENSE}
        walk = {"edge_width": 1, "held_copies": 0, "interleaved": 1} | self._walk(axes)
        sizes = "channels_first", "copy_width", "read_width", "shift", "segment", "spare_bytes", "swizzle", "has_fill"
        return config_struct(
            ["operand/halo.cuh"],
            name,
            Element=self.x.dtype,
            Stored=self.stored,
            Extents=compiled["extent"],
            Pitches=compiled["pitch"],
            Copiers=compiled["copiers"],
            Steps=compiled["step"],
            Gaps=tuple(axis.gap for axis in axes),
            Boundaries=tuple(f"Boundary::{axis.boundary}" for axis in axes),
            Clipped=tuple(axis.reach is not None for axis in axes),
            Unrolled=tuple(axis.unrolled for axis in axes),
            threads=self.threads,
            bytes=self.nbytes * all(compiled["extent"]),
            **{size: getattr(self, size) for size in sizes},
            **walk,
        )

    def record(self, fill: complex = 0) -> Record:
        low, high = self.x.span
        axes: list[Record] = [
            {
                "length": axis.length,
                "left": axis.left,
                "reach": axis.reach or 0,
                "step": axis.step,
                "extent": axis.extent,
                "pitch": axis.pitch,
                "copiers": divisor(axis.copiers),
            }
            for axis in self.axes
        ]
        return {
            "x": Address.of(self.x),
            "lowest": low - self.x.offset,
            "vector_starts": high - low - VECTOR_BYTES,
            "axes": axes,
            "fill": constant(fill if self.stored.kind == "c" else fill.real, self.stored),
        }


def stored_dtype(x: np.dtype, fill: complex, accumulator: np.dtype) -> np.dtype:
    """A tile holds x's elements as they are, so that it can copy them asynchronously, if `fill` is one of them."""
    real = fill.imag == 0
    with np.errstate(all="ignore"):
        if (real or x.kind == "c") and np.array(fill.real if real else fill).astype(x).item() == fill:
            return x
    kind = dtypes.kind(accumulator) if x.kind == "c" or not real else min(dtypes.kind(accumulator), dtypes.REAL)
    return dtypes.arithmetic(kind, dtypes.is_wide(accumulator))


class PlaneHalo(Halo):
    """One plane's input for `outputs` (rows, columns), of which a thread takes `thread_columns` in a row.

    The last three axes of x are the planes, the rows and the columns. A row of the tile is cut into a segment for each
    thread. A segment of an even number of vectors is followed by a spare one, so that reads fall in different banks.

    With `most_columns`, for which a row has room, the extents are arguments.
    With `interleaved`, so many neighbouring columns are the channels of a pixel, which the boundary copies whole.
    `is_listed` is for operand/listed_halo.cuh, whose threads each make `listed_copies` of single elements.
    """

    channels_first = has_fill = True

    def __init__(
        self,
        x: View,
        windows: Sequence[Window],
        stored: np.dtype,
        outputs: Shape,
        thread_columns: int,
        threads: int,
        most_columns: int = 0,
        interleaved: int = 1,
        is_listed: bool = False,
    ) -> None:
        self.x, self.windows, self.stored, self.threads, self.most_columns = x, windows, stored, threads, most_columns
        (_, down, across), size = windows, stored.itemsize
        self.interleaved = interleaved
        aligned = x.alignment(-1) // x.dtype.itemsize if x.is_dense(-1) and not is_listed else 1
        self.copy_width = math.gcd(aligned, outputs[1] * across.stride, VECTOR_BYTES // size)
        self.shift, self.segment = -across.left % self.copy_width, thread_columns * across.stride
        self.read_width = math.gcd(self.segment, VECTOR_BYTES // size)
        self.spare_bytes = VECTOR_BYTES * (self.segment * size % (2 * VECTOR_BYTES) == 0)
        self.rows = (outputs[0] - 1) * down.stride + down.span
        needed = self.shift + (outputs[1] - 1) * across.stride + across.span
        self.columns = round_up(needed, max(self.copy_width, self.read_width))
        # What the compiled choices go by.
        self._typical_rows, self._room = (outputs[0], most_columns) if most_columns else (self.rows, self.columns)
        self.pitch = round_up(self._room * size + (self._room - 1) // self.segment * self.spare_bytes, VECTOR_BYTES)
        self.nbytes = self.rows * self.pitch
        # Fewer threads along a row spread its address arithmetic over more copies, but must fill half a cache line.
        least = min(32, LINE_BYTES // 2 // (self.copy_width * x.dtype.itemsize))
        choices = (count for count in (8, 16, 32, 64, 128, 256) if least <= count <= threads)
        self.row_copiers = min(choices, key=lambda count: self._instructions(self._typical_rows, count))
        self.instructions = self._instructions(self.rows, self.row_copiers)
        self.listed_copies = ceil_div(self.nbytes, threads * size) * is_listed
        if is_listed:
            self.nbytes = self.listed_copies * threads * size
            self.instructions = 20 + self.listed_copies * (5 if stored == x.dtype else 6)

    def _instructions(self, rows: int, row_copiers: int) -> int:
        """Roughly, what a thread spends on fetching one tile."""
        copies = ceil_div(self._room, self.copy_width * row_copiers)
        each = 3 if self.stored == self.x.dtype and self.copy_width * self.stored.itemsize >= 4 else 5
        return 50 + ceil_div(rows * row_copiers, self.threads) * (16 + each * copies)

    def _axes(self) -> Sequence[_Axis]:
        (planes, down, across), steps, is_dense = self.windows, self.x.strides[-3:], self.x.is_dense(-1)
        compiled = _SIZES[1:] if self.most_columns else _SIZES
        rows = _Axis.under(down, steps[1])._replace(
            reach=down.reach,
            extent=self.rows,
            pitch=self.pitch,
            copiers=self.threads // self.row_copiers,
            compiled=compiled,
            unrolled=0,
        )
        columns = _Axis.under(across, self.x.dtype.itemsize if is_dense else steps[2])._replace(
            left=across.left + self.shift,
            reach=across.reach,
            extent=self.columns,
            pitch=self.stored.itemsize,
            copiers=self.row_copiers,
            compiled=(*compiled, "step") if is_dense else compiled,
            unrolled=ceil_div(self._room, self.copy_width * self.row_copiers),
        )
        return _Axis.under(planes, steps[0]), rows, columns, _Axis()

    def _walk(self, axes: Sequence[_Axis]) -> dict[str, Any]:
        across = max(self.threads // self._typical_rows, 1)  # the edges are narrow, so all their rows go at once
        edge_copiers = 1, self.threads // across, across, 1
        in_flight = _REGISTERS_IN_FLIGHT // ceil_div(self.copy_width * self.x.dtype.itemsize, 4)
        down = ceil_div(self._typical_rows, axes[1].copiers)
        return {
            "copying": "Copying::trimmed",
            "Loops": _CHANNELS_FIRST,
            "EdgeCopiers": edge_copiers,
            "interleaved": self.interleaved,
            "listed_copies": self.listed_copies,
            "copies_in_flight": in_flight,
            "band_copies": even_share(down, max(in_flight // axes[2].unrolled, 1)),
        }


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
        self.order = _CHANNELS_FIRST if self.channels_first else _CHANNELS_LAST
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

    def _axes(self) -> Sequence[_Axis]:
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
            compiled = _DENSE if level >= 4 - dense else _SIZES
            array = self.x.shape[1 + axis], steps[axis], left, side.gap, side.boundary
            axes.append(_Axis(*array, None, *sizes, compiled, ceil_div(counts[level], grid[level])))
        return axes

    def _walk(self, axes: Sequence[_Axis]) -> dict[str, Any]:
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


class Pixels:
    """x as a `LoopedHalo` takes it: `channels` of each pixel, under windows that hold every gap-th position.

    The last four axes of x are the tile's. With `planar`, each channel is a plane of its own.
    """

    def __init__(self, x: View, windows: Sequence[Window], gaps: Shape, channels: int, planar: bool) -> None:
        self.x, self.windows, self.gaps, self.channels, self.planar = x, windows, gaps, channels, planar
        size, (low, high) = x.dtype.itemsize, x.span
        self.pixel_bytes = size if planar else channels * size
        self.aligned_bytes = math.gcd(x.alignment(-1), self.pixel_bytes, x.shape[-1] * size)
        self.is_realigned = (
            self.aligned_bytes < VECTOR_BYTES <= high - low
            and x.strides[-2] == self.pixel_bytes
            and gaps[2] == 1
            and (planar or channels == x.shape[-1])
            and all(window.boundary == "constant" or not window.reads_padding for window in windows)
        )
        self.copy_bytes = VECTOR_BYTES if self.is_realigned else self.aligned_bytes
        # A realigned tile counts its columns in elements, and has no axis for interleaved channels.
        self.column_elements = self.pixel_bytes // size if self.is_realigned else 1


class LoopedHalo(Halo):
    """A tile in either order whose `extents` are arguments: only a pixel's size is compiled in.

    `wraps` are for warps that read several rows, and then planes, at once: how many apart, and how many bytes they
    cover of each.
    `one_row` compiles in that the array is a single row. With `skews`, four planar channels start in different
    quarters of the banks.
    """

    def __init__(
        self,
        pixels: Pixels,
        extents: Shape,
        threads: int,
        wraps: Sequence[tuple[int, int] | None] = (None, None),
        one_row: bool = False,
        skews: bool = False,
    ) -> None:
        x, is_realigned, (planes, rows, columns) = pixels.x, pixels.is_realigned, extents
        self.pixels, self.extents, self.one_row, self.x, self.stored = pixels, extents, one_row, x, x.dtype
        self.channels_first, self.copy_width = pixels.planar or is_realigned, pixels.copy_bytes // x.dtype.itemsize
        channel_planes, row_bytes = pixels.channels if pixels.planar else 1, columns * pixels.pixel_bytes
        self.rows = channel_planes * planes * rows
        self.row_copies = ceil_div(row_bytes, pixels.copy_bytes) + is_realigned
        # No two rows share a vector.
        size = round_up(row_bytes, VECTOR_BYTES) + VECTOR_BYTES * is_realigned
        pitches: list[int] = []
        steps = x.strides[-3] * pixels.gaps[1], x.strides[-4] * pixels.gaps[0], x.strides[-1] * pixels.planar
        for count, step, wrap in zip((rows, planes, channel_planes), steps, (*wraps, None), strict=True):
            size += (step - size) % VECTOR_BYTES * is_realigned
            if wrap:
                size += _wrapping(size % BANK_BYTES, wrap[0], wrap[1] % BANK_BYTES)
            if skews and len(pitches) == 2:
                size += (BANK_BYTES // 4 - size + size % VECTOR_BYTES) % (BANK_BYTES // 2)
            pitches.append(size)
            size *= count
        self.row_pitch, self.plane_pitch, self.channel_pitch = pitches
        self.nbytes = size + VECTOR_BYTES * is_realigned

        pixel_copies = 1 if self.channels_first else pixels.pixel_bytes // pixels.copy_bytes
        self.pixel_copiers = even_share(pixel_copies, 32)
        self.plane_copiers = math.gcd(channel_planes, 8)  # of planar channels
        self.channel_loops = channel_planes // self.plane_copiers * ceil_div(pixel_copies, self.pixel_copiers)
        counts = planes, rows, self.row_copies // pixel_copies
        instructions, self.copiers = _looped_copiers(counts, self.pixel_copiers, threads // self.plane_copiers)
        self.instructions = self.channel_loops * instructions

    @property
    def is_legal(self) -> bool:
        """Distances within it are 32-bit, and a thread's last step may go as far again."""
        return all(2 * extent * gap < INDEX_LIMIT for extent, gap in zip(self.extents, self.pixels.gaps, strict=True))

    def _axes(self) -> Sequence[_Axis]:
        pixels, size, scale = self.pixels, self.x.dtype.itemsize, self.pixels.column_elements
        pitches = self.plane_pitch, self.row_pitch, pixels.pixel_bytes // scale
        planes, rows, columns = (
            _Axis.under(window, step, gap)._replace(
                reach=window.reach, extent=extent, pitch=pitch, copiers=copiers, compiled=(), unrolled=0
            )
            for window, step, gap, extent, pitch, copiers in zip(
                pixels.windows, self.x.strides[-4:-1], pixels.gaps, self.extents, pitches, self.copiers, strict=True
            )
        )
        columns = columns._replace(compiled=("pitch",))
        if pixels.is_realigned:
            in_elements = {name: getattr(columns, name) * scale for name in ("length", "left", "reach", "extent")}
            columns = columns._replace(**in_elements, step=size, compiled=("pitch", "step"))
        unrolled = int(self.channel_loops == 1)
        channels = _Axis(self.x.shape[-1], self.x.strides[-1], extent=pixels.channels, unrolled=unrolled)
        if pixels.planar:
            channels = channels._replace(
                pitch=self.channel_pitch, copiers=self.plane_copiers, compiled=("extent", "copiers")
            )
        elif pixels.is_realigned:
            channels = _Axis()
        else:
            channels = channels._replace(
                step=size, reach=channels.length, pitch=size, copiers=self.pixel_copiers, compiled=_DENSE
            )
        return (_Axis(), _Axis(), columns, channels) if self.one_row else (planes, rows, columns, channels)

    def _walk(self, axes: Sequence[_Axis]) -> dict[str, Any]:
        """The rows are the innermost loop, since going down a column takes the least arithmetic."""
        if not self.pixels.is_realigned:
            return {"copying": "Copying::whole", "Loops": (3, 2, 0, 1)}
        edge_width = self.pixels.aligned_bytes // self.x.dtype.itemsize
        return {"copying": "Copying::realigned", "Loops": (2, 3, 0, 1), "edge_width": edge_width}


@functools.lru_cache(maxsize=2048)
def _wrapping(pitch: int, apart: int, covered: int) -> int:
    """The padding with which a warp's reads go on in the banks where they left off."""
    return min(((apart * (pitch + pad) - covered) % BANK_BYTES, pad) for pad in range(0, BANK_BYTES, VECTOR_BYTES))[1]


@functools.lru_cache(maxsize=2048)
def _looped_copiers(counts: Shape, pixel_copiers: int, threads: int) -> tuple[int, Shape]:
    """The fewest instructions that a thread can spend, and the grid of threads. A warp's copies fill sectors."""
    (planes, rows, columns), most, found = counts, threads // pixel_copiers, []
    choices = ceil_div(8, pixel_copiers), *(max(n // pixel_copiers, 1) for n in (16, 32, 64)), most
    for across in {min(columns, n, most) for n in choices}:
        down = min(most // across, rows)
        deep = most // across // down
        each_column = 22 + ceil_div(planes, deep) * (14 + 13 * ceil_div(rows, down))  # as counted in the machine code
        found.append((ceil_div(columns, across) * each_column, (deep, down, across)))
    return min(found)
