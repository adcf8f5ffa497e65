"""How the stencil kernel would divide a problem, given each thread's patch."""

import math
from dataclasses import dataclass
from functools import cached_property

from ..._problem import dtypes
from ..._problem.problems import Separable
from ..._problem.views import VECTOR_BYTES
from ..family import MAX_BLOCKS, ceil_div, round_up
from ..halo import Halo, stored_dtype
from ..target import Target
from .axes import Arrangement

THREADS = 128
_CODE_MULTIPLY_ADDS = 2100  # unrolled: more would reread fewer inputs, but outgrow the instruction cache
_MOST_UNROLLED = 7000  # where a filter cannot be cut smaller; compiling takes seconds beyond it
_MOST_CHUNK_ROWS = 40  # more save few reads, and take far longer to compile
_MOST_REGISTERS = 240
_BANK_BYTES = 20 << 10  # of taps in one block
_LONG_SUM = 512  # taps, from which the sum is taken in blocks
_LONG_LAYER_SUM = 129  # likewise over several channels into float32, which a GEMM would round as finely


@dataclass(frozen=True)
class Patches:
    thread_rows: int
    thread_columns: int
    across: int  # threads
    marching: bool


class Tiling:
    """All that follows from a choice of patches: the tile, the chunks, registers, shared memory and the grid."""

    def __init__(self, config: Patches, seen: Arrangement, target: Target) -> None:
        problem = seen.problem
        self.config, self.seen, self.problem, self.target = config, seen, problem, target
        self.planes, self.rows, self.columns = seen.windows
        self.separable = isinstance(problem, Separable)
        self.w_dtype = problem.factors[0].dtype if isinstance(problem, Separable) else problem.w.dtype
        self.channels, self.filters = problem.x.shape[-1], problem.out.shape[-1]
        self.depth = self.planes.taps if config.marching else 1
        self.output_steps = 1 if config.marching else self.channels * self.planes.taps
        self.patch = config.thread_rows * config.thread_columns
        self.outputs = THREADS // config.across * config.thread_rows, config.across * config.thread_columns
        stored = stored_dtype(problem.x.dtype, problem.fill, problem.accumulator)
        self.halo = Halo(seen.x, seen.windows, stored, self.outputs, config.thread_columns, THREADS)
        self.sum_bytes = problem.accumulator.itemsize
        self.real_bytes = self.sum_bytes // (1 + (problem.accumulator.kind == "c"))
        self.input_bytes, self.tap_bytes = (self.real_bytes * (1 + (t.kind == "c")) for t in (stored, self.w_dtype))
        self.weight = self.input_bytes * self.tap_bytes // self.real_bytes**2  # real multiply-adds in one
        taps = self.channels * self.planes.taps * self.rows.taps * self.columns.taps
        is_single_layer = self.channels > 1 and problem.out.dtype in (dtypes.FLOAT32, dtypes.COMPLEX64)
        is_long = taps >= (_LONG_LAYER_SUM if is_single_layer else _LONG_SUM)
        self.sums_in_blocks = is_long and not self.separable and dtypes.kind(problem.accumulator) >= dtypes.REAL

    def line_bytes(self, taps: int) -> int:
        return round_up(taps * self.tap_bytes, VECTOR_BYTES)

    @cached_property
    def chunk(self) -> tuple[int, int]:
        """The rows and columns of the filter that are unrolled together."""
        rows, columns = self.rows.taps, self.columns.taps
        if self.separable:
            return rows, columns
        # The next chunk must start on a segment of the tile, and on a cell of the taps.
        segment = self.halo.segment
        multiple = math.lcm(segment // math.gcd(segment, self.columns.dilation), VECTOR_BYTES // self.tap_bytes)
        longest = round_up(128 // self.tap_bytes // self.columns.dilation + 1, multiple) - multiple or multiple
        columns = columns if columns <= longest + 1 else longest
        # A ragged last chunk is code of its own, on either axis.
        row_code = self.depth * self.patch * (columns + self.columns.taps % columns) * self.weight
        fitting = min(rows, _MOST_CHUNK_ROWS, _CODE_MULTIPLY_ADDS // row_code)
        return next((count for count in range(fitting, 1, -1) if count + rows % count <= fitting), 1), columns

    @property
    def unrolled(self) -> int:
        """Multiply-adds in the kernel's code."""
        (rows, columns), taps = self.chunk, self.rows.taps * self.columns.taps
        return self.multiply_adds * (rows + self.rows.taps % rows) * (columns + self.columns.taps % columns) // taps

    def window(self, chunk_rows: int, chunk_columns: int) -> tuple[int, int]:
        """The distinct input rows that a thread reads for a chunk, and the elements of each."""
        config, rows, columns = self.config, self.rows, self.columns
        lines = min(
            config.thread_rows * chunk_rows,
            (config.thread_rows - 1) * rows.stride + (chunk_rows - 1) * rows.dilation + 1,
        )
        span = (config.thread_columns - 1) * columns.stride + (chunk_columns - 1) * columns.dilation + 1
        return lines, min(span, config.thread_columns * chunk_columns * self.halo.read_width)

    @cached_property
    def multiply_adds(self) -> int:
        """Of a thread in a step, for one filter."""
        if not self.separable:
            return self.depth * self.patch * self.rows.taps * self.columns.taps * self.weight
        across = self.window(*self.chunk)[0] * self.config.thread_columns * self.columns.taps
        return (across + self.patch * (self.rows.taps + self.depth * (self.planes.taps > 1))) * self.weight

    @cached_property
    def registers(self) -> int:
        (rows, columns), thread_rows = self.chunk, self.config.thread_rows
        span = self.window(rows, columns)[1]
        if self.separable:
            sums = self.patch * (self.depth + 3 * (self.planes.taps > 1))
            held = span * self.input_bytes + (rows + columns) * self.tap_bytes
        else:
            sums = self.patch * self.depth * (1 + self.sums_in_blocks)
            lines = min(thread_rows + 1, self.window(rows, columns)[0])
            live = lines * span if rows > 1 or self.depth > 1 else lines * min(span, self.halo.segment + 8)
            held = live * self.input_bytes + min(columns, 16) * self.tap_bytes
        return 36 + (sums * self.sum_bytes + held) // 4 + 12 * len(self.problem.ds)

    @cached_property
    def store_width(self) -> int:
        out, most = self.seen.results[0], min(self.config.thread_columns, VECTOR_BYTES // self.sum_bytes)
        return next(width for width in (4, 2, 1) if width == 1 or (width <= most and out.holds_vectors(-1, width)))

    @property
    def staging_bytes(self) -> int:
        """A thread's share, an odd number of cells if it is several."""
        own = self.config.thread_columns * self.sum_bytes
        return 0 if self.store_width == self.config.thread_columns else own + VECTOR_BYTES * (own > VECTOR_BYTES)

    @cached_property
    def filter_bytes(self) -> int:
        if self.separable:
            return sum(self.line_bytes(window.taps) for window in self.seen.windows)
        return self.channels * self.planes.taps * self.rows.taps * self.line_bytes(self.columns.taps)

    @cached_property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.rows.outputs, self.outputs[0]), ceil_div(self.columns.outputs, self.outputs[1])

    @cached_property
    def plane_tiles(self) -> int:
        return math.prod(self.seen.batch_shape) * math.prod(self.grid) * self.filters

    @cached_property
    def bank(self) -> int:
        """The filters that one block applies to its tile, while there are still blocks enough for the card."""
        if self.depth * self.output_steps > 1:
            return 1
        most = min(_BANK_BYTES // self.filter_bytes, self.plane_tiles * self.planes.outputs // (16 * self.target.sms))
        return max((count for count in range(2, min(most, self.filters) + 1) if self.filters % count == 0), default=1)

    @cached_property
    def stages(self) -> int:
        """Enough to keep 16 KB in flight."""
        return 1 if self.depth * self.output_steps == 1 else min(1 + ceil_div(16 << 10, self.halo.nbytes), 4)

    @cached_property
    def shared_bytes(self) -> int:
        return self.stages * self.halo.nbytes + THREADS * self.staging_bytes + self.bank * self.filter_bytes

    @cached_property
    def resident(self) -> int:
        """Blocks on one processor."""
        by_registers = (64 << 10) // (THREADS * round_up(self.registers, 8))
        return max(1, min(8, by_registers, self.target.blocks_holding(self.shared_bytes)))

    @cached_property
    def run(self) -> int:
        """Output planes to a block: long runs refetch fewer planes, and short ones fill the last wave."""
        if self.stages == 1:
            return 1
        slots, planes = self.target.sms * self.resident, self.planes.outputs
        runs = {ceil_div(planes, count) for count in range(1, 1 + min(planes, 4 * slots), 1 + planes // 512)}

        def steps(run: int) -> float:
            waves = self.plane_tiles * ceil_div(planes, run) / slots
            return (math.ceil(waves) + waves) * (run * self.output_steps + self.depth + 1)

        return min(sorted(runs), key=steps)

    @property
    def blocks(self) -> int:
        return self.plane_tiles // self.bank * ceil_div(self.planes.outputs, self.run)

    def is_legal(self) -> bool:
        return (
            self.halo.nbytes <= self.target.shared_bytes
            and self.unrolled <= _MOST_UNROLLED
            and self.registers <= _MOST_REGISTERS
            and self.shared_bytes <= self.target.shared_bytes
            and self.blocks <= MAX_BLOCKS
        )
