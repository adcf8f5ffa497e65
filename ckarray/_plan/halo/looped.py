"""The narrow and halo kernels' halo tile, whose extents are arguments."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, Shape, View
from ..arguments import INDEX_LIMIT
from ..family import ceil_div, even_share, round_up
from ..target import BANK_BYTES
from . import DENSE, Axis, Halo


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

    def _axes(self) -> Sequence[Axis]:
        pixels, size, scale = self.pixels, self.x.dtype.itemsize, self.pixels.column_elements
        pitches = self.plane_pitch, self.row_pitch, pixels.pixel_bytes // scale
        planes, rows, columns = (
            Axis.under(window, step, gap)._replace(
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
        channels = Axis(self.x.shape[-1], self.x.strides[-1], extent=pixels.channels, unrolled=unrolled)
        if pixels.planar:
            channels = channels._replace(
                pitch=self.channel_pitch, copiers=self.plane_copiers, compiled=("extent", "copiers")
            )
        elif pixels.is_realigned:
            channels = Axis()
        else:
            channels = channels._replace(
                step=size, reach=channels.length, pitch=size, copiers=self.pixel_copiers, compiled=DENSE
            )
        return (Axis(), Axis(), columns, channels) if self.one_row else (planes, rows, columns, channels)

    def _walk(self, axes: Sequence[Axis]) -> dict[str, Any]:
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
