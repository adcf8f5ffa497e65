"""A reduction of cuda_src/tile/reduction.cuh, with its types settled."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .._problem import dtypes
from .._problem.pooling import EXTREMES, Pooling
from .arguments import INDEX_LIMIT
from .target import Target


@dataclass(frozen=True)
class Reduction:
    op: str
    element: np.dtype
    value: np.dtype  # what is compared or summed
    accumulator: np.dtype  # what a sum is finished in
    integer: np.dtype  # of an index or a count
    has_integer: bool  # a partial result has a winner's index, or a count of skipped NaNs
    skip_nan: bool
    scaled: bool  # a partial result is a sum of squares with an exponent of its own (cuda_src/tile/squares.cuh)

    @classmethod
    def of(cls, problem: Pooling, target: Target) -> Self:
        element, value, op = problem.x.dtype, problem.accumulator, problem.op
        if op not in EXTREMES and dtypes.kind(element) <= dtypes.INTEGER:
            largest = problem.taps * dtypes.magnitude(element) ** (2 if op in ("sumsq", "l2") else 1)
            value = next((exact for exact in (dtypes.INT32, dtypes.INT64) if largest <= np.iinfo(exact).max), value)
        scaled = problem.squares_leave_range
        # A double holds any float's square, and adds in one instruction where a scaled sum takes about eight.
        if scaled and value == dtypes.FLOAT32 and 2 * target.peaks.double >= target.peaks.single:
            value, scaled = dtypes.FLOAT64, False
        integer = dtypes.INT32 if max(problem.x.size, problem.taps) < INDEX_LIMIT else dtypes.INT64
        has_integer = problem.indices is not None or (problem.skip_nan and op == "mean")
        return cls(op, element, value, problem.accumulator, integer, has_integer, problem.skip_nan, scaled)

    @property
    def value_bytes(self) -> int:
        return self.value.itemsize * (1 + self.scaled)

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
        return self.op not in EXTREMES and self.value == self.accumulator and dtypes.kind(self.value) >= dtypes.REAL

    def join_instructions(self, width: int) -> float:
        """For each of `width` lanes. Comparisons and selections run at half rate, and so count twice."""
        words = max(self.value.itemsize / 4, 1)
        if self.op not in EXTREMES:
            return words + (self.element != self.value) + 4 * self.skip_nan + 10 * self.scaled
        if dtypes.kind(self.value) <= dtypes.INTEGER:
            return 3 * words + 6 * self.has_integer
        paired = self.value.itemsize == 2 and width > 1 and not self.skip_nan
        return (3 if paired else 4 + 2 * words + 2 * (self.value.itemsize < 4)) + 5 * self.has_integer

    @property
    def finish_instructions(self) -> int:
        return {"mean": 7, "l2": 10}.get(self.op, 0) * max(self.accumulator.itemsize // 4, 1)
