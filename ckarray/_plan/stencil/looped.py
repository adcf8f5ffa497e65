"""The filter whose lengths are arguments (cuda_src/tile/looped_filter.cuh), so that a sweep shares its kernels."""

from dataclasses import replace
from typing import Any

from ..._problem.problems import Separable
from ..._problem.views import VECTOR_BYTES, View
from ..arguments import Axes, Record
from ..family import ceil_div, round_up
from ..halo import PlaneHalo
from ..steps import Address
from .axes import Arrangement
from .config import THREADS, Stencil
from .filters import Filter, sums_in_blocks

# Short filters have their lengths compiled in, since the branches would cost more instructions than looping saves.
_LONGEST_COMPILED = 7  # taps
_LONGEST_COMPILED_VECTORS = 8  # for a 1-D filter across, whose small thread tile hides its branches worst
_CHUNK = 32  # taps
_CODE_MULTIPLY_ADDS = 2048  # in all the chunks' code, which must fit in the instruction cache
_MOST_THREAD_ROWS = 8  # the cost model would take 16, which measures about a tenth slower
_WARP_ROWS = 8  # that a warp filters in place at a time, in quarters


class LoopedFilter(Filter):
    name = "looped"

    @staticmethod
    def takes(axes: Arrangement) -> bool:
        planes, rows, columns = axes.windows
        longest = _LONGEST_COMPILED if rows.taps > 1 else _LONGEST_COMPILED_VECTORS * _alignment(axes) + 1
        if axes.channels * planes.taps > 1 or max(rows.taps, columns.taps) <= longest:
            return False
        if any(window.stride > 1 or window.dilation > 1 for window in (rows, columns)):
            return False
        if isinstance(axes.problem, Separable):
            return axes.space[0].window_index is None
        return min(rows.taps, columns.taps) == 1

    @staticmethod
    def allows(config: Stencil, axes: Arrangement) -> bool:
        if config.marching or config.thread_rows > _MOST_THREAD_ROWS:
            return False
        if isinstance(axes.problem, Separable):  # with one factor it is left to its only pass
            is_one_vector = config.thread_columns * axes.accumulator_bytes == VECTOR_BYTES
            # A longer filter's halo leaves an SM so few blocks that two passes are faster.
            columns, alignment = axes.windows[2], _alignment(axes)
            is_short = max(axes.windows[1].taps, -columns.left % alignment + columns.taps) <= _CHUNK + 2 * alignment
            return is_one_vector and is_short and len(axes.ws) == 2
        # Across, a thread's rows share no inputs, so a larger thread tile would only be one more kernel.
        is_small = config.thread_tile * axes.accumulator_bytes <= 4 * VECTOR_BYTES
        return is_small or axes.windows[1].taps > 1

    def __init__(self, config: Stencil, axes: Arrangement) -> None:
        _, rows, columns = axes.windows
        self.is_separable = isinstance(axes.problem, Separable)
        goes_down, goes_across = (self.is_separable or window.taps > 1 for window in (rows, columns))
        # The halo tile starts on an aligned column, and the filter `first` columns later.
        self.alignment = _alignment(axes) if goes_across else 0
        self.first = -columns.left % self.alignment if goes_across else 0
        self.end = self.first + columns.taps
        super().__init__(config, axes)
        self.sums_in_blocks = sums_in_blocks(axes, max(rows.taps, columns.taps))
        self.multiply_adds = self.unrolled = self.inputs = self.reads = self.live_bytes = 0
        self.across_chunk = self._add_across() if goes_across else 0
        self.down_chunk = self._add_down() if goes_down else 0
        # The reads run one position ahead, of the taps and of the inputs.
        self.first_bytes = self._row_bytes(self.end + 1 if goes_across else rows.taps + 1)
        self.nbytes = self.first_bytes + self.is_separable * self._row_bytes(rows.taps + 1)
        self.halo_bytes += goes_down * self.halo.pitch

    def _halo(self) -> PlaneHalo:
        """Its rows have room for a bucket of lengths."""
        axes, config, width = self.axes, self.config, self.config.tile[1]
        if not self.alignment:
            columns = super()._halo().columns
            return PlaneHalo(axes.x, axes.windows, axes.stored, config.tile, config.thread_columns, THREADS, columns)
        room = max(_CHUNK + 2 * self.alignment, 0 if self.is_separable else width // 2)
        while room < self.end:
            room *= 2
        windows = self.planes, self.rows, replace(self.columns, taps=self.end, left=self.columns.left + self.first)
        segment = width // 4 if self.is_separable else config.thread_columns
        result_bytes = self.is_separable * width * axes.accumulator_bytes
        return PlaneHalo(
            axes.x,
            windows,
            axes.stored,
            config.tile,
            segment,
            THREADS,
            width + round_up(room, self.alignment),
            result_bytes,
        )

    def _add_across(self) -> int:
        config, axes, columns = self.config, self.axes, self.halo.segment
        rows, repeats = (1, ceil_div(self.halo.rows, _WARP_ROWS) / 4) if self.is_separable else (config.thread_rows, 1)
        least = max(self.alignment, 0 if self.is_separable else columns)
        chunk = self._chunk(rows * columns, least, 2 if self.is_separable else 3)
        inputs = repeats * rows * (columns * ceil_div(self.end, chunk) + self.end)
        self.inputs += inputs
        self.reads += inputs / self.halo.read_width
        if self.is_separable:
            self.reads += repeats * columns * axes.accumulator_bytes / VECTOR_BYTES  # the results' stores
        self.branches += repeats * (self.alignment + (self.end if self.is_separable else self.end % chunk))
        self._add_work(rows * columns, repeats * self.columns.taps, rows * (columns + 8))
        return chunk

    def _add_down(self) -> int:
        config, taps = self.config, self.rows.taps
        chunk = self._chunk(config.thread_tile, VECTOR_BYTES // self.axes.tap_bytes, 2)
        rows = (config.thread_rows - 1) * ceil_div(taps, chunk) + taps
        self.inputs += 0 if self.is_separable else rows * config.thread_columns
        self.reads += rows * (1 if self.is_separable else self._window(1, 1)[2])
        self.branches += taps if self.is_separable else taps % chunk
        self._add_work(config.thread_tile, taps, (config.thread_rows + 1) * config.thread_columns)
        return chunk

    def _chunk(self, outputs: int, least: int, copies: int) -> int:
        """The taps in a chunk, of which the code has so many copies: ragged, whole and first, or one for each axis."""
        per_tap = outputs * self.axes.real_products
        chunk = _CHUNK
        # A long sum stays in one copy, and shorter blocks would leave it more of them to add up.
        while chunk > least and copies * chunk * per_tap > _CODE_MULTIPLY_ADDS and not self.sums_in_blocks:
            chunk //= 2
        self.unrolled += chunk * per_tap * (1 if self.is_separable or self.sums_in_blocks else copies)
        return chunk

    def _add_work(self, outputs: int, taps: float, held: int) -> None:
        axes = self.axes
        self.multiply_adds += outputs * taps * axes.real_products
        input_bytes = axes.accumulator_bytes if self.is_separable else axes.input_bytes
        live_bytes = outputs * (1 + self.sums_in_blocks) * axes.accumulator_bytes + held * input_bytes
        self.live_bytes = max(self.live_bytes, live_bytes)

    def declaration(self, bank: int) -> tuple[dict[str, Any], Record]:
        axes = self.axes
        tap_rank = 1 + (bank > 1)

        def copy(w: View, taps: int, step: int) -> Record:
            steps = [(w.strides[axes.problem.batch_rank] if bank > 1 else 0, step), (self.first_bytes, axes.tap_bytes)]
            return {
                "w": Address.of(w),
                "count": bank * taps,
                "tap_axes": Axes((bank, taps), steps, least_rank=tap_rank),
            }

        if self.is_separable:
            factors = [axes.ws[axis.window_index or 0] for axis in axes.space[:0:-1]]
            copies = [copy(factor, factor.size, factor.strides[0]) for factor in factors]
        else:
            axis = axes.space[2 if self.alignment else 1]
            copies = [copy(axes.ws[0], axis.window.taps, axis.w_step)]
        fields = {
            "alignment": self.alignment,
            "across_chunk": self.across_chunk,
            "down_chunk": self.down_chunk,
            "sums_in_blocks": self.sums_in_blocks,
            "tap_rank": tap_rank,
        }
        return fields, {
            "copies": copies,
            "filter_bytes": self.first_bytes,
            "down_taps": self.rows.taps,
            "first": self.first,
            "end": self.end,
        }


def _alignment(axes: Arrangement) -> int:
    """In columns: enough for the halo tile's copies and reads, and for the reads of the taps."""
    return VECTOR_BYTES // min(axes.stored.itemsize, axes.tap_bytes)
