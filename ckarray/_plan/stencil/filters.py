"""The ways in which a thread applies its taps (cuda_src/tile/filters.cuh), with the work and the room of each."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ..._problem import dtypes
from ..._problem.views import VECTOR_BYTES, contiguous_strides
from ..arguments import Axes, Record
from ..family import ceil_div, round_up
from ..halo.plane import PlaneHalo
from ..steps import Address
from .axes import Arrangement
from .config import THREADS, Stencil

_CHUNK_MULTIPLY_ADDS = 2100  # more would reread fewer inputs, but outgrow the instruction cache
_MOST_CHUNK_ROWS = 40  # more save few reads, and take far longer to compile
_MOST_ROWS_PAST_TAPS = 8  # of a thread tile that holds its taps; 16 measured no faster, and at times half as fast
_ROWS_READ_AHEAD = 2  # by the compiler in so tall a tile, even if it must spill
_CHUNK_ROW_BYTES = 128  # of taps
_LONG_SUM = 512  # taps, from which the sum is taken in blocks
_LONG_LAYER_SUM = 129  # likewise over several channels into float32, which a GEMM would round as finely


class Filter(ABC):
    """Its counts are a thread's, for one input plane and one filter of a bank."""

    name: ClassVar[str]
    multiply_adds: float  # real ones
    unrolled: int  # multiply-adds in the kernel's code
    inputs: float  # elements that it reads from the halo tile
    reads: float  # the vectors that they come in
    live_bytes: int  # in registers
    nbytes: int  # of its taps in shared memory
    branches: float = 0

    def __init__(self, config: Stencil, axes: Arrangement) -> None:
        self.config, self.axes = config, axes
        self.planes, self.rows, self.columns = axes.windows
        self.depth = self.planes.taps if config.marching else 1  # planes of accumulators
        self.halo = self._halo()
        self.halo_bytes = self.halo.nbytes

    @staticmethod
    def allows(config: Stencil, axes: Arrangement) -> bool:
        return axes.may_march or not config.marching

    def _halo(self) -> PlaneHalo:
        axes, config = self.axes, self.config
        sizes = config.tile, config.thread_columns, THREADS
        stored = axes.input_dtype if config.marching and axes.x.dtype.itemsize < 4 else axes.stored
        return PlaneHalo(axes.x, axes.windows, stored, *sizes, interleaved=axes.interleaved, is_listed=config.marching)

    @abstractmethod
    def declaration(self, bank: int) -> tuple[dict[str, Any], Record]:
        """Its fields of the kernel's config, and its arguments."""

    def _row_bytes(self, taps: int) -> int:
        return round_up(taps * self.axes.tap_bytes, VECTOR_BYTES)

    def _window(self, chunk_rows: int, chunk_columns: int) -> tuple[int, int, int]:
        """The distinct input rows that a thread reads for a chunk of taps, and the elements and vectors of each."""
        config, rows, columns, width = self.config, self.rows, self.columns, self.halo.read_width
        height = (config.thread_rows - 1) * rows.stride + (chunk_rows - 1) * rows.dilation + 1
        span = (config.thread_columns - 1) * columns.stride + (chunk_columns - 1) * columns.dilation + 1
        span = min(span, config.thread_columns * chunk_columns * width)
        return min(height, config.thread_rows * chunk_rows), span, ceil_div(self.halo.shift % width + span, width)


class DenseFilter(Filter):
    name = "dense"

    def __init__(self, config: Stencil, axes: Arrangement) -> None:
        super().__init__(config, axes)
        rows, columns = self.rows.taps, self.columns.taps
        per_tap = self.depth * config.thread_tile * axes.real_products
        self.chunk = chunk_rows, chunk_columns = self._chunk(per_tap)
        self.multiply_adds = per_tap * rows * columns
        self.unrolled = per_tap * (chunk_rows + rows % chunk_rows) * (chunk_columns + columns % chunk_columns)
        self.nbytes = axes.channels * self.planes.taps * rows * self._row_bytes(columns)
        self.sums_in_blocks = sums_in_blocks(axes, axes.channels * self.planes.taps * rows * columns)

        height, span, vectors = self._window(*self.chunk)
        row_reads = rows / chunk_rows * columns / chunk_columns * height
        self.inputs, self.reads = row_reads * span, row_reads * vectors
        # Inputs that only one row of taps meets need not all be held at once.
        held = span if chunk_rows > 1 or self.depth > 1 else min(span, self.halo.segment + 8)
        with_rows = min(config.thread_rows + 1, height) * held * axes.input_bytes
        with_rows += min(chunk_columns, 16) * axes.tap_bytes
        with_taps = span * axes.input_bytes + chunk_rows * chunk_columns * axes.tap_bytes
        self.holds_taps = self.depth == 1 and with_taps < with_rows and config.thread_rows <= _MOST_ROWS_PAST_TAPS
        self.live_bytes = config.thread_tile * self.depth * (1 + self.sums_in_blocks) * axes.accumulator_bytes
        self.live_bytes += with_taps if self.holds_taps else with_rows
        if self.holds_taps and config.thread_rows == _MOST_ROWS_PAST_TAPS:
            self.live_bytes += _ROWS_READ_AHEAD * span * axes.input_bytes

    def _chunk(self, per_tap: int) -> tuple[int, int]:
        """The rows and columns of taps that are unrolled together."""
        rows, columns, dilation = self.rows.taps, self.columns.taps, self.columns.dilation
        # The next chunk must start on a segment of the halo tile, and on a vector of the taps.
        segment, tap_bytes = self.halo.segment, self.axes.tap_bytes
        multiple = math.lcm(segment // math.gcd(segment, dilation), VECTOR_BYTES // tap_bytes)
        longest = max(_CHUNK_ROW_BYTES // tap_bytes // dilation // multiple, 1) * multiple
        width = columns if columns <= longest + 1 else longest
        # A ragged last chunk is code of its own, on either axis.
        fitting = min(rows, _MOST_CHUNK_ROWS, _CHUNK_MULTIPLY_ADDS // (per_tap * (width + columns % width)))
        return next((count for count in range(fitting, 1, -1) if count + rows % count <= fitting), 1), width

    def declaration(self, bank: int) -> tuple[dict[str, Any], Record]:
        axes, (w,) = self.axes, self.axes.ws
        lengths = bank, axes.channels, *(window.taps for window in axes.windows)
        in_w = w.strides[axes.problem.batch_rank], w.strides[-1], *(axis.w_step for axis in axes.space)
        in_shared = *contiguous_strides(lengths[:-1], self._row_bytes(lengths[-1])), axes.tap_bytes
        tap_axes = Axes(lengths, [in_w, in_shared])
        fields = {
            "chunk_rows": self.chunk[0],
            "chunk_columns": self.chunk[1],
            "holds_taps": self.holds_taps,
            "sums_in_blocks": self.sums_in_blocks,
        }
        copy: Record = {"w": Address.of(w), "count": math.prod(lengths), "tap_axes": tap_axes}
        return fields | {"Lengths": lengths[2:], "tap_rank": tap_axes.rank}, {"copy": copy}


class SeparableFilter(Filter):
    name = "separable"

    def __init__(self, config: Stencil, axes: Arrangement) -> None:
        super().__init__(config, axes)
        rows, columns, has_planes = self.rows.taps, self.columns.taps, self.planes.taps > 1
        height, span, vectors = self._window(rows, columns)
        products = height * config.thread_columns * columns + config.thread_tile * (rows + self.depth * has_planes)
        self.multiply_adds = self.unrolled = products * axes.real_products
        self.inputs, self.reads = height * span, height * vectors
        self.nbytes = sum([self._row_bytes(window.taps) for window in axes.windows])
        self.live_bytes = (
            config.thread_tile * (self.depth + 3 * has_planes) * axes.accumulator_bytes
            + span * axes.input_bytes
            + (rows + columns) * axes.tap_bytes
        )

    def declaration(self, bank: int) -> tuple[dict[str, Any], Record]:
        factors = [None if axis.window_index is None else self.axes.ws[axis.window_index] for axis in self.axes.space]
        records: list[Record] = [
            {"taps": Address.of(factor), "step": factor.strides[0]} if factor else {"taps": 0, "step": 0}
            for factor in factors
        ]
        lengths = tuple(window.taps for window in self.axes.windows)
        return {"Lengths": lengths, "filters_planes": factors[0] is not None}, {"factors": records}


def sums_in_blocks(axes: Arrangement, depth: int) -> bool:
    is_single_layer = axes.channels > 1 and axes.problem.out.dtype in (dtypes.FLOAT32, dtypes.COMPLEX64)
    is_long = depth >= (_LONG_LAYER_SUM if is_single_layer else _LONG_SUM)
    return is_long and dtypes.kind(axes.problem.accumulator) >= dtypes.REAL
