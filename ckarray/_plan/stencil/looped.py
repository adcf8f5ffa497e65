"""The 1-D filter whose length is an argument (cuda_src/tile/looped_filter.cuh), so that a sweep shares its kernels."""

from dataclasses import replace
from typing import Any

from ..._problem.views import VECTOR_BYTES
from ..arguments import Axes, Record
from ..family import ceil_div, round_up
from ..halo.plane import PlaneHalo
from ..steps import Address
from .axes import Arrangement
from .config import THREADS, Stencil
from .filters import Filter, sums_in_blocks

# Short filters have their lengths compiled in, since the branches would cost more instructions than looping saves.
_LONGEST_COMPILED = 7  # taps
_LONGEST_COMPILED_VECTORS = 8  # for a filter across, whose small thread tile hides its branches worst
_CHUNK = 32  # taps
_CODE_MULTIPLY_ADDS = 2048  # in all the chunks' code, which must fit in the instruction cache
_MOST_THREAD_ROWS = 8  # the cost model would take 16, which measures about a tenth slower


class LoopedFilter(Filter):
    name = "looped"

    @staticmethod
    def takes(axes: Arrangement) -> bool:
        planes, rows, columns = axes.windows
        longest = _LONGEST_COMPILED if rows.taps > 1 else _LONGEST_COMPILED_VECTORS * _alignment(axes) + 1
        if axes.channels * planes.taps * min(rows.taps, columns.taps) > 1 or max(rows.taps, columns.taps) <= longest:
            return False
        return rows.stride == columns.stride == rows.dilation == 1 and columns.dilation == axes.interleaved

    @staticmethod
    def allows(config: Stencil, axes: Arrangement) -> bool:
        if config.marching or config.thread_rows > _MOST_THREAD_ROWS:
            return False
        # Across, a thread's rows share no inputs, so on long rows more of them would only be one more kernel.
        is_small = config.thread_tile * axes.accumulator_bytes <= 4 * VECTOR_BYTES
        is_small &= config.thread_rows == 1 or config.threads_across < 32
        return is_small or axes.windows[1].taps > 1

    def __init__(self, config: Stencil, axes: Arrangement) -> None:
        self.goes_across = axes.windows[2].taps > 1
        self.axis = axes.space[1 + self.goes_across]
        window, rows, columns = self.axis.window, config.thread_rows, config.thread_columns
        # The halo tile starts on an aligned column, and the filter `first` taps later.
        self.alignment = _alignment(axes) if self.goes_across else 1
        self.first = -(window.left // window.dilation) % self.alignment
        self.end = self.first + window.taps
        super().__init__(config, axes)
        self.sums_in_blocks = sums_in_blocks(axes, window.taps)
        self.multiply_adds = config.thread_tile * window.taps * axes.real_products
        # The reads run one position ahead, of the taps and of the inputs.
        self.nbytes = self._row_bytes(self.end + 1)
        if self.goes_across:
            self._choose_chunk(max(self.alignment, columns), 3)
            self.inputs = rows * (columns * ceil_div(self.end, self.chunk) + self.end * window.dilation)
            self.reads, held = self.inputs / self.halo.read_width, rows * (columns + 8)
        else:
            self._choose_chunk(VECTOR_BYTES // axes.tap_bytes, 2)
            lines = (rows - 1) * ceil_div(self.end, self.chunk) + self.end
            self.inputs, self.reads, held = lines * columns, lines * self._window(1, 1)[2], (rows + 1) * columns
            self.halo_bytes += self.halo.pitch
        self.branches = self.alignment * self.goes_across + self.end % self.chunk
        sums = config.thread_tile * (1 + self.sums_in_blocks)
        self.live_bytes = sums * axes.accumulator_bytes + held * axes.input_bytes

    def _halo(self) -> PlaneHalo:
        """Its rows have room for a bucket of lengths."""
        axes, config, across, width = self.axes, self.config, self.columns, self.config.tile[1]
        if self.goes_across:
            room = max(_CHUNK + 2 * self.alignment, width // 2)
            while room < self.end * across.dilation:
                room *= 2
            across = replace(across, taps=self.end, left=across.left + self.first * across.dilation)
            most_columns = width + round_up(room, self.alignment)
        else:
            most_columns = super()._halo().columns
        sizes = config.tile, config.thread_columns, THREADS, most_columns
        return PlaneHalo(axes.x, (self.planes, self.rows, across), axes.stored, *sizes, interleaved=axes.interleaved)

    def _choose_chunk(self, least: int, copies: int) -> None:
        """The code has so many copies of a chunk: ragged, whole and perhaps first."""
        per_tap, self.chunk = self.config.thread_tile * self.axes.real_products, _CHUNK
        # A long sum stays in one copy, and shorter blocks would leave it more of them to add up.
        while self.chunk > least and copies * self.chunk * per_tap > _CODE_MULTIPLY_ADDS and not self.sums_in_blocks:
            self.chunk //= 2
        self.unrolled = self.chunk * per_tap * (1 if self.sums_in_blocks else copies)

    def declaration(self, bank: int) -> tuple[dict[str, Any], Record]:
        axes, (w,), taps, tap_rank = self.axes, self.axes.ws, self.axis.window.taps, 1 + (bank > 1)
        in_w = w.strides[axes.problem.batch_rank] if bank > 1 else 0, self.axis.w_step
        tap_axes = Axes((bank, taps), [in_w, (self.nbytes, axes.tap_bytes)], least_rank=tap_rank)
        fields = {
            "goes_across": self.goes_across,
            "alignment": self.alignment,
            "chunk": self.chunk,
            "sums_in_blocks": self.sums_in_blocks,
            "tap_rank": tap_rank,
        }
        copy: Record = {"w": Address.of(w), "count": bank * taps, "tap_axes": tap_axes}
        return fields, {"copy": copy, "filter_bytes": self.nbytes, "first": self.first, "end": self.end}


def _alignment(axes: Arrangement) -> int:
    """In columns: enough for the halo tile's copies and reads, and for the reads of the taps."""
    return VECTOR_BYTES // min(axes.stored.itemsize, axes.tap_bytes)
