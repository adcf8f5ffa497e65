"""The stencils' halo tile: one plane, cut into a segment for each thread."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, Shape, View
from ..family import ceil_div, even_share, round_up
from ..target import LINE_BYTES
from . import CHANNELS_FIRST, SIZES, Axis, Halo

_REGISTERS_IN_FLIGHT = 24  # of a thread's copies that cannot be asynchronous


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

    def _axes(self) -> Sequence[Axis]:
        (planes, down, across), steps, is_dense = self.windows, self.x.strides[-3:], self.x.is_dense(-1)
        compiled = SIZES[1:] if self.most_columns else SIZES
        rows = Axis.under(down, steps[1])._replace(
            reach=down.reach,
            extent=self.rows,
            pitch=self.pitch,
            copiers=self.threads // self.row_copiers,
            compiled=compiled,
            unrolled=0,
        )
        columns = Axis.under(across, self.x.dtype.itemsize if is_dense else steps[2])._replace(
            left=across.left + self.shift,
            reach=across.reach,
            extent=self.columns,
            pitch=self.stored.itemsize,
            copiers=self.row_copiers,
            compiled=(*compiled, "step") if is_dense else compiled,
            unrolled=ceil_div(self._room, self.copy_width * self.row_copiers),
        )
        return Axis.under(planes, steps[0]), rows, columns, Axis()

    def _walk(self, axes: Sequence[Axis]) -> dict[str, Any]:
        across = max(self.threads // self._typical_rows, 1)  # the edges are narrow, so all their rows go at once
        edge_copiers = 1, self.threads // across, across, 1
        in_flight = _REGISTERS_IN_FLIGHT // ceil_div(self.copy_width * self.x.dtype.itemsize, 4)
        down = ceil_div(self._typical_rows, axes[1].copiers)
        return {
            "copying": "Copying::trimmed",
            "Loops": CHANNELS_FIRST,
            "EdgeCopiers": edge_copiers,
            "interleaved": self.interleaved,
            "listed_copies": self.listed_copies,
            "copies_in_flight": in_flight,
            "band_copies": even_share(down, max(in_flight // axes[2].unrolled, 1)),
        }
