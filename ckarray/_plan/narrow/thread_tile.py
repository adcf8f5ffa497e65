"""What a thread of the narrow-group kernel computes (cuda_src/engine/groups_fma.cuh and groups_mma.cuh)."""

import math
from dataclasses import replace
from typing import ClassVar

from ..._problem import dtypes
from ..._problem.views import VECTOR_BYTES, Shape
from ..family import ceil_div, estimate_registers, round_up
from ..halo.looped import Pixels
from .layer import Layer, SpreadWindow

_MOST_SPAN = 64  # of a thread's input, on either axis, since the kernel unrolls over it
_MOST_ROW_STEP = 24  # input rows from a thread to the one below: more save few reads, and take seconds to compile
_REGISTER_LIMITS = (64, 80, 96, 128, 168, 248)
_ADDRESSING_REGISTERS = 28
_MMA_COLUMNS = 8  # of one matrix
_FEWEST_BANDED_TAPS = 20  # smaller filters are bound by memory anyway


class ThreadTile:
    """`rows` × `columns` outputs of a vector of `groups` groups, by multiply-adds."""

    header = "engine/groups_fma.cuh"
    engine = "FmaEngine"
    columns_by_rows: ClassVar[dict[int, Shape]] = {
        1: (4, 7),
        2: (3, 4, 7),
        4: (1, 2, 3, 4, 5),
        7: (3, 4),
        8: (1, 2, 3, 4),
        16: (1,),
    }
    banded = False
    whole_words = True  # whether a banded tile can read its pairs at once
    sharers = 1  # threads
    most_unrolled = 2800  # multiply-adds: more outgrow the instruction cache

    def __init__(self, layer: Layer, groups: int, rows: int, columns: int) -> None:
        self.layer, self.groups, self.rows, self.columns = layer, groups, rows, columns
        self.inputs, self.outputs = groups * layer.channels // layer.channel_planes, groups * layer.filters
        self.input_bytes = self.inputs * layer.x.dtype.itemsize
        self.row_depth = layer.windows[2].taps * layer.channels // layer.channel_planes  # K of one row of the filter
        self.store_width = self._store_width()
        self.stores = rows * columns * self.outputs // self.store_width
        self._unroll(self._take_row())
        self.registers = self._registers()
        # The thread tiles along each axis of the result, or of one residue of it.
        planes, height, width = layer.residue_outputs
        self.counts = planes, ceil_div(height, rows), ceil_div(width, self.breadth * (rows if layer.one_row else 1))

    def _store_width(self) -> int:
        if not self.layer.planar:
            return self.outputs
        return math.gcd(self.columns, self.layer.out_vector)

    def _take_row(self) -> int:
        """Notes what one row of the input and one of the filter take, and returns the multiply-adds between them."""
        layer, across = self.layer, self.layer.windows[2]
        x_components, w_components = (1 + (view.dtype.kind == "c") for view in (layer.x, layer.w))
        self.windows, self.halo_windows, self.breadth = layer.windows, layer.windows, self.columns
        self.tap_bytes = 4 * layer.real_words * w_components
        pairs, self.row_reads = across.reads(self.columns)
        self.input_words = self.row_reads * self.inputs * layer.real_words * x_components
        self.tap_words = self.row_depth * self.outputs * self.tap_bytes // 4
        self.tap_reads = self.row_depth * ceil_div(self.outputs * self.tap_bytes, VECTOR_BYTES)
        return pairs * self.inputs * layer.filters * x_components * w_components

    def _unroll(self, row_multiply_adds: int) -> None:
        """A pass takes all rows of the filter, or else one."""
        deep, down, _ = self.windows
        for self.unrolled_rows in (down.taps, 1):
            pairs, self.input_rows = down.reads(self.rows, self.unrolled_rows)
            self.multiply_adds = pairs * row_multiply_adds  # of a pass
            if self.multiply_adds <= self.most_unrolled or down.spread > 1:
                break
        self.passes = self.layer.channel_planes * deep.taps / deep.spread * down.taps / self.unrolled_rows

    def _registers(self) -> int:
        """The limit that the estimate fits under, or 0."""
        problem, down = self.layer.problem, self.windows[1]
        accumulators = self.rows * self.columns * self.outputs * problem.accumulator.itemsize // 4
        # A row of taps is live from the input row where the first row of outputs needs it, to where the last one does.
        live_rows = min(self.unrolled_rows, (self.rows - 1) * down.stride // down.dilation + 1)
        taps = live_rows * self.tap_words if self.rows > 1 else 2 * self.tap_words // self.row_depth
        varying = [d for d in self.layer.results[1:] if any(d.strides[-4:-1])]
        ds = sum(self.stores * (1 + ceil_div(self.store_width * d.dtype.itemsize, 4)) for d in varying)
        words = accumulators + max(self.input_words + taps, ds + 8 * len(problem.ds) + 2 * self.rows)
        needed = estimate_registers(4 * words, _ADDRESSING_REGISTERS)
        return next((limit for limit in _REGISTER_LIMITS if needed <= limit), 0)

    def is_legal(self) -> bool:
        _, down, across = self.layer.windows
        return (
            self.groups in self.layer.vector_groups
            and (self.groups == 1 or self.outputs * self.tap_bytes <= VECTOR_BYTES)
            and self.multiply_adds <= self.most_unrolled
            and self.registers > 0
            and self.rows % down.spread == self.columns % across.spread == 0
            and (self.rows == 1 or self.rows * down.stride <= _MOST_ROW_STEP)
            and max(down.inputs(self.rows), across.inputs(self.columns)) <= _MOST_SPAN
        )

    def pixels(self, vectors: int) -> Pixels:
        layer = self.layer
        return Pixels(layer.pixels, self.halo_windows, layer.gaps, vectors * self.groups * layer.channels, layer.planar)


class BandedTile(ThreadTile):
    """The same on the tensor cores. Four threads share it, each with two of every eight columns."""

    header = "engine/groups_mma.cuh"
    engine = "MmaEngine"
    columns_by_rows: ClassVar[dict[int, Shape]] = {4: (4, 8), 7: (4, 8)}
    banded = True
    sharers = 4
    most_unrolled = 700  # more take too long to compile

    @staticmethod
    def takes(layer: Layer) -> bool:
        problem = layer.problem
        return (
            layer.planar
            and problem.x.dtype == problem.w.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16)
            and problem.accumulator == dtypes.FLOAT32
            and math.prod(layer.w.shape[2:-1]) >= _FEWEST_BANDED_TAPS
            and layer.filters <= 2
            and all(window.spread == 1 for window in layer.windows)
            and layer.windows[2].stride == 1
            and Pixels(layer.pixels, layer.windows, layer.gaps, layer.channels, planar=True).is_realigned
        )

    def _store_width(self) -> int:
        return min(super()._store_width(), 2)

    def _take_row(self) -> int:
        layer, (deep, down, across) = self.layer, self.layer.windows
        self.whole_words = layer.x.alignment(-2) >= 4
        shift = across.left % 2 * self.whole_words  # starts the window on a word
        self.windows = deep, down, replace(across, left=across.left + shift, phase=shift)
        self.steps, matrices = ceil_div(self.windows[2].inputs(_MMA_COLUMNS), _MMA_COLUMNS), self.columns // 2
        # The band's zeros meet the columns up to a whole matrix, which must not be left to chance.
        taps, outputs = (self.steps - 1) * _MMA_COLUMNS + 1, round_up(across.outputs, _MMA_COLUMNS)
        self.halo_windows = deep, down, SpreadWindow(across.length, taps, outputs, left=across.left + shift)
        self.tap_bytes, self.breadth = 2, matrices * _MMA_COLUMNS
        self.row_reads = (matrices + self.steps - 1) * (2 - self.whole_words)
        self.input_words = 16 + 2 * matrices + self.steps * (3 * self.steps + 5)  # with copies, and the taps' masks
        self.tap_words = self.steps * layer.filters
        self.tap_reads = 2 * self.tap_words
        return ceil_div(self.steps, 2) * matrices // 2 * layer.filters
