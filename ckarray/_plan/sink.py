"""The sink in which every product and pooling kernel ends (cuda_src/tile/sink.cuh)."""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from .._problem.dtypes import BOOL
from .._problem.problems import Fused, Product
from .._problem.program import Program
from .._problem.views import View
from ..epilogue._emit import emit, type_name
from .arguments import Axes, Record
from .steps import Address, Number


@dataclass(frozen=True)
class Sink:
    """The program's results and then its `ds`. Their axes are `batch_rank` of batches, the rows', and the columns."""

    arrays: tuple[View, ...]
    batch_rank: int
    accumulator: np.dtype | tuple[np.dtype, ...]
    program: Program
    least_batch_rank: int = 1  # as in `Axes`
    least_row_rank: int = 1

    @classmethod
    def of(cls, problem: Fused) -> Self:
        arrays, rows = (problem.out, *problem.ds), row_rank(problem)
        return cls(arrays, problem.batch_rank, problem.accumulator, problem.epilogue, least_row_rank=rows)

    @property
    def out(self) -> View:
        return self.arrays[0]

    @functools.cached_property
    def _axes(self) -> tuple[Axes, Axes]:
        first, shape, strides = self.batch_rank, self.out.shape, [array.strides for array in self.arrays]
        batches = Axes(shape[:first], [each[:first] for each in strides], least_rank=self.least_batch_rank)
        return batches, Axes(shape[first:-1], [each[first:-1] for each in strides], least_rank=self.least_row_rank)

    def by_row(self, array: View) -> bool:
        return math.prod(array.without_broadcast().shape[self.batch_rank : -1]) > 1

    def declaration(self, index: np.dtype, width: int) -> str:
        """The source of `Epilogue` and `Result`, for a kernel whose threads finish `width` columns at a time."""
        count, (batches, rows) = len(self.program.results), self._axes
        arrays = [
            (array.dtype, _columns(array, width), place < count or self.by_row(array))
            for place, array in enumerate(self.arrays)
        ]
        return _declaration(self.program, self.accumulator, index, (width, batches.rank, rows.rank), *arrays)

    def record(self) -> Record:
        batches, rows = self._axes
        return {
            "rows": math.prod(self.out.shape[self.batch_rank : -1]),
            "columns": self.out.shape[-1],
            "bases": [*map(Address.of, self.arrays)],
            "column_steps": [array.strides[-1] for array in self.arrays],
            "batch_axes": batches,
            "row_axes": rows,
            "numbers": [Number(node.inputs[0], node.dtype) for node in self.program.numbers] or [0],
        }


def row_rank(problem: Fused) -> int:
    """The least. A residue's rows merge at even lengths only."""
    return 1 + len(problem.windows) * (isinstance(problem, Product) and problem.is_residue)


@functools.lru_cache(maxsize=512)
def _declaration(
    program: Program,
    accumulator: np.dtype | tuple[np.dtype, ...],
    index: np.dtype,
    constants: tuple[int, ...],
    *arrays: tuple[np.dtype, str, bool],
) -> str:
    """Each array is its dtype, how its columns lie, and whether it varies by row."""
    count, dtypes = len(program.results), [dtype for dtype, _, _ in arrays]
    accumulators = accumulator if isinstance(accumulator, tuple) else (accumulator,)
    epilogue = emit(program, accumulators, dtypes[count:], dtypes[:count])
    types = [
        f"Strided<{'Bool' if dtype == BOOL else type_name(dtype)}, Columns::{columns}, {by_row:d}>"
        for dtype, columns, by_row in arrays
    ]
    written, read = ", ".join(types[:count]), ", ".join(types[count:])
    parameters = f"{type_name(index)}, {', '.join(map(str, constants))}, Tuple<{written}>, Tuple<{read}>"
    return f'#include "tile/sink.cuh"\n{epilogue}using Result = Sink<Epilogue, {parameters}>;\n'


def _columns(array: View, width: int) -> str:
    if array.holds_vectors(-1, width):
        return "vectors"
    return "broadcast" if array.shape[-1] == 1 or not array.strides[-1] else "strided"
