"""A reduction's types on one problem, its costs, and its declaration in a kernel."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .._problem import dtypes
from .._problem.dtypes import DEVICE_NAMES, INT32, INT64
from .._problem.pooling import Pooling
from .._problem.reductions import ROWS, SPREADS, Row
from .arguments import INDEX_LIMIT, element_name
from .target import Target

_EXACT_VARIANCE = Row("ExactVariance", degree=2, values=2, finish_instructions=14, divides=True, header="variance")
_VARIANCE_JOIN_INSTRUCTIONS = 14


@dataclass(frozen=True)
class Reduction:
    row: Row
    element: np.dtype
    value: np.dtype  # what is compared or summed
    accumulator: np.dtype  # what the sink is given
    integer: np.dtype = INT32  # of an index or a count
    indexed: bool = False
    skip_nan: bool = False
    scaled: bool = False  # a value is a sum of squares with an exponent of its own (cuda_src/tile/squares.cuh)
    counted: bool = False  # a partial result counts the elements, for a row that divides
    options: tuple[int, ...] = ()  # the struct's further parameters

    @classmethod
    def of(cls, problem: Pooling, target: Target) -> Self:
        row, element, value = ROWS[problem.op], problem.x.dtype, problem.accumulator
        is_exact = row.degree and dtypes.kind(element) <= dtypes.INTEGER
        options: tuple[int, ...] = ()
        if problem.op in SPREADS:
            is_exact = is_exact and (problem.taps * dtypes.magnitude(element)) ** 2 <= np.iinfo(INT64).max
            row = _EXACT_VARIANCE if is_exact else row
            value = dtypes.arithmetic(max(dtypes.kind(element), dtypes.REAL), dtypes.is_wide(value))
            options = int(problem.op == "std"), problem.ddof
        if is_exact:
            largest = problem.taps * dtypes.magnitude(element) ** row.degree
            value = next((exact for exact in (INT32, INT64) if largest <= np.iinfo(exact).max), value)
        scaled = problem.squares_leave_range
        # A double holds any float's square, and adds in one instruction where a scaled sum takes about eight.
        if scaled and value == dtypes.FLOAT32 and 2 * target.peaks.double >= target.peaks.single:
            value, scaled = dtypes.FLOAT64, False
        integer = INT32 if max(problem.x.size, problem.taps) < INDEX_LIMIT else INT64
        indexed = problem.indices is not None
        return cls(
            row, element, value, problem.accumulator, integer, indexed, problem.skip_nan, scaled, options=options
        )

    @property
    def has_integer(self) -> bool:
        return self.indexed or self.counted or (self.skip_nan and bool(self.row.counting_nans))

    @property
    def is_ordered(self) -> bool:
        """Whether the first among equals can be told from the others: by its index, or as a zero or a NaN."""
        return self.indexed or (self.row.struct in ("Max", "Min") and dtypes.kind(self.element) == dtypes.REAL)

    @property
    def value_bytes(self) -> int:
        return self.row.values * self.value.itemsize * (1 + self.scaled)

    @property
    def partial_bytes(self) -> int:
        return 2 * max(self.value_bytes, self.integer.itemsize) if self.has_integer else self.value_bytes

    @property
    def partial(self) -> np.dtype:
        """Of an array of partial results."""
        return np.dtype((np.void, self.partial_bytes))

    @property
    def rounds(self) -> bool:
        """Whether a long sum's errors would show in the accumulator's type."""
        is_wider = dtypes.is_wide(self.value) > dtypes.is_wide(self.accumulator)
        return self.row.degree > 0 and dtypes.kind(self.value) >= dtypes.REAL and not is_wider

    def join_instructions(self, width: int) -> float:
        """For each of `width` lanes. Comparisons and selections run at half rate, and so count twice."""
        words = max(self.row.values * self.value.itemsize / 4, 1)
        if self.row.struct == "Variance":
            return _VARIANCE_JOIN_INSTRUCTIONS * words / self.row.values
        if self.row.degree:
            return words + self.counted + (self.element != self.value) + 4 * self.skip_nan + 10 * self.scaled
        if dtypes.kind(self.value) <= dtypes.INTEGER:
            return 1 if self.value.itemsize == 2 and width > 1 and not self.indexed else 3 * words + 6 * self.indexed
        paired = self.value.itemsize == 2 and width > 1 and not self.skip_nan
        return (3 if paired else 4 + 2 * words + 2 * (self.value.itemsize < 4)) + 5 * self.indexed

    def declaration(self, takes_partials: bool = False, gives_partials: bool = False) -> str:
        """The source of `Reduction` and `Partial`."""
        value = f"ScaledSquares<{DEVICE_NAMES[self.value]}>" if self.scaled else element_name(self.value)
        types = element_name(self.element), value, DEVICE_NAMES[self.accumulator], DEVICE_NAMES[self.integer]
        counts_nans = self.skip_nan and self.row.counting_nans and not self.counted
        parameters = f"Types<{', '.join(types)}, {self.skip_nan:d}>", *map(str, self.options)
        struct = f"{self.row.counting_nans if counts_nans else self.row.struct}<{', '.join(parameters)}>"
        wrappers = {
            "Indexed": self.indexed,
            "Counted": self.counted,
            "Resumed": takes_partials,
            "Unfinished": gives_partials,
        }
        for wrapper, wanted in wrappers.items():
            struct = f"{wrapper}<{struct}>" if wanted else struct
        return f"""#include "tile/{self.row.header}.cuh"
using Reduction = {struct};
using Partial = Reduction::Partial;
static_assert(sizeof(Partial) == {self.partial_bytes});
"""
