"""What a thread of the narrow-group kernel does for its patch (cuda_src/engine/patch.cuh and banded_patch.cuh)."""

import math
from dataclasses import replace
from functools import cached_property, lru_cache

from ..._problem import dtypes
from ..._problem.views import VECTOR_BYTES, Shape
from ...epilogue._emit import cost
from ..family import ceil_div, round_up
from ..target import REGISTERS
from .axes import Arrangement
from .brick import Source, Sweep

_MOST_SPAN = 64  # of a patch's window, on either axis, since the kernel unrolls over it
_MOST_LINES = 24  # from one patch to the next below it: more save few reads, and take seconds to compile
_REGISTER_LIMITS = (64, 80, 96, 128, 168, 248)
_CELL = 8  # elements of a banded patch
_FEWEST_BANDED_TAPS = 20  # smaller filters are bound by memory anyway


@lru_cache(maxsize=1024)
def _reads(sweep: Sweep, outputs: int, taps: int) -> tuple[int, int]:
    """The pairs of an output and a tap that meet an input, and the distinct inputs."""
    spots = [o * sweep.stride + t * sweep.dilation + sweep.phase for o in range(outputs) for t in range(taps)]
    met = [spot for spot in spots if spot % sweep.spread == 0]
    return len(met), len({*met})


@lru_cache(maxsize=64)
def _source(seen: Arrangement, sweeps: tuple[Sweep, ...], slab: int) -> Source:
    return Source(seen.pixels, sweeps, slab)


class Patch:
    """What a thread does for `rows` × `columns` outputs of `groups` groups."""

    engine = "engine/patch.cuh", "PlainPatch"
    whole_words = True  # whether a banded patch can read its pairs at once
    sharers = 1  # threads
    most_unrolled = 2800  # multiply-adds: more outgrow the instruction cache

    def __init__(self, seen: Arrangement, groups: int, rows: int, columns: int) -> None:
        self.seen, self.groups, self.rows, self.columns = seen, groups, rows, columns
        problem, across = seen.problem, seen.sweeps[2]
        self.sheets = seen.channels if seen.planar else 1
        self.inputs, self.outputs = groups * seen.channels // self.sheets, groups * seen.filters
        self.input_bytes = self.inputs * problem.x.dtype.itemsize
        self.real_words = problem.accumulator.itemsize // 4 // (1 + (problem.accumulator.kind == "c"))
        self.x_parts, self.w_parts = (1 + (view.dtype.kind == "c") for view in (problem.x, problem.w))
        self.tap_bytes = 4 * self.real_words * self.w_parts

        self.sweeps, self.breadth = seen.sweeps, columns
        self.row_terms = across.taps * seen.channels // self.sheets

        pairs, self.line_reads = _reads(across, columns, across.taps)
        self.conversions = self.inputs * (problem.x.dtype.itemsize < 4 * self.real_words)  # of each read
        self.line_words = self.line_reads * self.inputs * self.real_words * self.x_parts
        self.row_words = self.row_terms * self.outputs * self.tap_bytes // 4  # of a row of taps
        self.row_tap_reads = self.row_terms * ceil_div(self.outputs * self.tap_bytes, VECTOR_BYTES)
        self._unroll(pairs * self.inputs * seen.filters * self.x_parts * self.w_parts)

    def _unroll(self, multiply_adds: int) -> None:
        """All rows of the filter or one, given the instructions for a row of sums and a row of taps."""
        deep, down, _ = self.sweeps
        fits = _reads(down, self.rows, down.taps)[0] * multiply_adds <= self.most_unrolled
        self.unrolled_rows = down.taps if fits or down.spread > 1 else 1
        pairs, self.lines = _reads(down, self.rows, self.unrolled_rows)
        self.multiply_adds = pairs * multiply_adds  # of a pass
        self.passes = self.sheets * deep.taps / deep.spread * down.taps / self.unrolled_rows

    @cached_property
    def store_width(self) -> int:
        if not self.seen.planar:
            return self.outputs
        out = self.seen.results[0]
        return next(n for n in (4, 2, 1) if n == 1 or (self.columns % n == 0 and out.holds_vectors(-1, n)))

    @property
    def stores(self) -> int:
        return self.rows * self.columns * self.outputs // self.store_width

    @cached_property
    def registers(self) -> int:
        """The limit that an estimate fits under, or 0."""
        problem, down = self.seen.problem, self.seen.sweeps[1]
        sums = self.rows * self.columns * self.outputs * problem.accumulator.itemsize // 4
        # A row of taps is kept from the line where the patch's first row needs it, to that where its last one does.
        kept = min(self.unrolled_rows, (self.rows - 1) * down.stride // down.dilation + 1)
        taps = kept * self.row_words if self.rows > 1 else 2 * self.row_words // self.row_terms
        varying = [d for d in self.seen.results[1:] if any(d.strides[-4:-1])]
        ds = sum(self.stores * (1 + ceil_div(self.store_width * d.dtype.itemsize, 4)) for d in varying)
        needed = 28 + sums + max(self.line_words + taps, ds + 8 * len(problem.ds) + 2 * self.rows)
        return next((limit for limit in _REGISTER_LIMITS if needed <= limit), 0)

    @property
    def most_threads(self) -> int:
        return REGISTERS // self.registers // 128 * 128

    @cached_property
    def instructions(self) -> float:
        problem = self.seen.problem
        tap_reads = self.unrolled_rows * self.row_tap_reads * (1 + (self.sharers > 1))  # banded ones are masked
        others = self.lines * (1 + self.line_reads * (1 + self.conversions)) + tap_reads + 12
        each_pass = max(self.multiply_adds + others, self.multiply_adds * self.real_words)
        finishing = self.store_width * (cost(problem.epilogue) + len(problem.ds) + (problem.out.dtype.itemsize < 4) / 2)
        return 70 + self.passes * each_pass + self.stores * (4 + finishing)

    @cached_property
    def counts(self) -> Shape:
        """The patches along each axis of the result, or of one residue of it."""
        planes, rows, columns = (ceil_div(sweep.outputs, sweep.gap) for sweep in self.seen.sweeps)
        stretches = self.rows if self.seen.one_line else 1
        return planes, ceil_div(rows, self.rows), ceil_div(columns, self.breadth * stretches)

    def is_legal(self) -> bool:
        _, down, across = self.seen.sweeps
        return (
            self.multiply_adds <= self.most_unrolled
            and self.registers > 0
            and self.rows % down.spread == self.columns % across.spread == 0
            and (self.rows == 1 or self.rows * down.stride <= _MOST_LINES)
            and max(down.inputs(self.rows), across.inputs(self.columns)) <= _MOST_SPAN
        )

    def source(self, lanes: int) -> Source:
        return _source(self.seen, self.sweeps, lanes * self.inputs)


class BandedPatch(Patch):
    """Four threads share it, each with a pair of columns in every cell."""

    engine = "engine/banded_patch.cuh", "BandedPatch"
    sharers = 4
    most_unrolled = 700  # more take too long to compile

    def __init__(self, seen: Arrangement, groups: int, rows: int, columns: int) -> None:
        super().__init__(seen, groups, rows, columns)
        deep, down, across = seen.sweeps
        self.whole_words = seen.pixels.alignment(-2) >= 4
        shift = across.left % 2 * self.whole_words  # starts the window on a word
        self.sweeps = deep, down, replace(across, left=across.left + shift, phase=shift)
        self.steps, cells = ceil_div(self.sweeps[2].inputs(_CELL), _CELL), columns // 2
        self.tap_bytes, self.breadth = 2, cells * _CELL
        self.line_reads = (cells + self.steps - 1) * (2 - self.whole_words)
        self.line_words = 16 + 2 * cells + self.steps * (3 * self.steps + 5)  # with their copies, and the taps' masks
        self.row_words = self.steps * seen.filters
        self.row_tap_reads = 2 * self.row_words
        self._unroll(ceil_div(self.steps, 2) * cells // 2 * seen.filters)

    @staticmethod
    def takes(seen: Arrangement) -> bool:
        problem = seen.problem
        return (
            seen.planar
            and problem.x.dtype == problem.w.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16)
            and problem.accumulator == dtypes.FLOAT32
            and math.prod(seen.w.shape[2:-1]) >= _FEWEST_BANDED_TAPS
            and seen.filters <= 2
            and all(sweep.spread == 1 for sweep in seen.sweeps)
            and seen.sweeps[2].stride == 1
            and _source(seen, seen.sweeps, 1).in_cells
        )

    @cached_property
    def store_width(self) -> int:
        return min(super().store_width, 2)

    def source(self, lanes: int) -> Source:
        """Weights of zero meet the rest of each cell, which must not be left to chance."""
        deep, down, across = self.sweeps
        taps, outputs = (self.steps - 1) * _CELL + 1, round_up(across.outputs, _CELL)
        return _source(self.seen, (deep, down, Sweep(across.length, taps, outputs, left=across.left)), lanes)
