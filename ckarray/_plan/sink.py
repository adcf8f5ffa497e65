"""The sink in which every product and pooling kernel ends (cuda_src/tile/sink.cuh)."""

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

    def _axes(self) -> tuple[Axes, Axes]:
        def walk(axes: slice, least_rank: int) -> Axes:
            return Axes(self.out.shape[axes], [array.strides[axes] for array in self.arrays], least_rank=least_rank)

        first = self.batch_rank
        return walk(slice(first), self.least_batch_rank), walk(slice(first, -1), self.least_row_rank)

    def by_row(self, array: View) -> bool:
        return math.prod(array.without_broadcast().shape[self.batch_rank : -1]) > 1

    def _strided(self, array: View, width: int, by_row: bool) -> str:
        element = "Bool" if array.dtype == BOOL else type_name(array.dtype)
        return f"Strided<{element}, Columns::{_columns(array, width)}, {by_row:d}>"

    def declaration(self, index: np.dtype, width: int) -> str:
        """The source of `Epilogue` and `Result`, for a kernel whose threads finish `width` columns at a time."""
        count, (batches, rows) = len(self.program.results), self._axes()
        results, ds = self.arrays[:count], self.arrays[count:]
        accumulators = self.accumulator if isinstance(self.accumulator, tuple) else (self.accumulator,)
        epilogue = emit(self.program, accumulators, [d.dtype for d in ds], [result.dtype for result in results])
        written = ", ".join(self._strided(result, width, True) for result in results)
        read = ", ".join(self._strided(d, width, self.by_row(d)) for d in ds)
        parameters = f"{type_name(index)}, {width}, {batches.rank}, {rows.rank}, Tuple<{written}>, Tuple<{read}>"
        return f'#include "tile/sink.cuh"\n{epilogue}using Result = Sink<Epilogue, {parameters}>;\n'

    def record(self) -> Record:
        batches, rows = self._axes()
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


def _columns(array: View, width: int) -> str:
    if array.holds_vectors(-1, width):
        return "vectors"
    return "broadcast" if array.shape[-1] == 1 or not array.strides[-1] else "strided"
