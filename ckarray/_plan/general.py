"""The general product kernel (cuda_src/kernels/product_general.cu): any dtype, view and boundary, on any card."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from .._problem import dtypes
from .._problem.problems import Problem, Product
from .._problem.views import View
from . import split
from .arguments import Axes, boundary_names, config_struct, constant, index_type, only
from .family import LAUNCH_CYCLES, MAX_BLOCKS, Config, ceil_div, overlapped
from .gather import gather
from .steps import Kernel, Launch, Step
from .target import Target
from .workspace import Workspace

_TERMS = 16  # of the sum, in a round
_SLOWNESS = 1.15  # of the model's count, as measured
_GATHERING = (1, 1.15, 1.5, 1.55)  # a further slowness, by the number of windows
_WIDE_GATHERING = 1.2  # and in double precision
_BLOCKS_AT_ONCE = 4  # on one processor
# A block's rows and columns, and a thread's. The narrow ones waste less on few filters and on small matrices.
_TILES = {(64, 64): (4, 4), (64, 16): (4, 1), (16, 16): (1, 1), (128, 4): (1, 4), (128, 1): (1, 1)}


@dataclass(frozen=True)
class General(Config):
    route = "general cores"

    tile_rows: int
    tile_columns: int
    parts: int = 1
    transposed: bool = False

    def _grid(self, problem: Product) -> tuple[int, int]:
        rows, columns = (problem.columns, problem.rows) if self.transposed else (problem.rows, problem.columns)
        return ceil_div(rows, self.tile_rows), ceil_div(columns, self.tile_columns)

    def cycles(self, problem: Product, target: Target) -> float:
        tiles = self.parts * problem.batches * math.prod(self._grid(problem))
        rounds = ceil_div(problem.depth, _TERMS * self.parts) + 1  # the epilogue takes about as long as one
        multiplies = self.tile_rows * self.tile_columns / 64 * (problem.accumulator.itemsize // 4) ** 1.5
        busy = _TERMS * (multiplies * target.slowness(problem.accumulator) + 0.3 * (self.tile_rows + self.tile_columns))
        on_each = ceil_div(tiles, target.processors)
        round_cycles = max(on_each * busy, ceil_div(on_each, _BLOCKS_AT_ONCE) * (busy + 1000))  # or memory's latency
        if problem.windows:
            round_cycles *= _GATHERING[len(problem.windows)] * (
                _WIDE_GATHERING if problem.accumulator.itemsize > 4 else 1
            )
        memory = target.memory_cycles(problem.x, problem.w, problem.out, *problem.ds)
        return (
            LAUNCH_CYCLES
            + _SLOWNESS * overlapped(rounds * round_cycles, memory)
            + split.reducer_cycles(problem, self.parts, target)
        )

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        down, across = self._grid(problem)
        problem = problem.transposed() if self.transposed else problem
        output, reduction = split.split_output(problem, self.parts, workspace)
        thread_rows, thread_columns = _TILES[self.tile_rows, self.tile_columns]
        tiles = self.parts * problem.batches * down * across
        index = index_type((problem.x, problem.w, *output.arrays), problem.windows, tiles, problem.depth)
        part_rounds = ceil_div(ceil_div(problem.depth, _TERMS), self.parts)
        tile_axes = self._tile_axes(problem, down, across)
        ranks, operands = gather(problem)
        config = config_struct(
            ["tile/numbers.cuh", "operand/window.cuh"],
            Index=index,
            X=problem.x.dtype,
            W=problem.w.dtype,
            Boundaries=boundary_names(problem.windows),
            complex_fill=bool(problem.fill.imag),
            conjugate_w=problem.conjugate_w,
            tile_rows=self.tile_rows,
            tile_columns=self.tile_columns,
            thread_rows=thread_rows,
            x_terms_adjacent=_terms_adjacent(problem.x, -2, problem.channels),
            w_terms_adjacent=_terms_adjacent(problem.w, problem.batch_rank, problem.depth),
            tile_rank=tile_axes.rank,
            **ranks,
        )
        # Blocks of about the square root of the sum's length make the two levels' errors equal.
        exact = dtypes.kind(problem.accumulator) == dtypes.INTEGER
        block_rounds = 1 << 20 if exact else max(4, math.isqrt(part_rounds // _TERMS))
        sizes = tiles, problem.depth, problem.columns, part_rounds * _TERMS, block_rounds
        launch = Launch(
            Kernel("product_general", config + output.declaration(index, thread_columns)),
            blocks=min(tiles, MAX_BLOCKS),
            threads=self.tile_rows // thread_rows * self.tile_columns // thread_columns,
            arguments=(
                *sizes,
                *tile_axes.words,
                *operands,
                *constant(problem.fill, problem.accumulator),
                *output.arguments(),
            ),
            summary=f"tile {self.tile_rows}x{self.tile_columns}x{_TERMS}, split {self.parts}",
        )
        return [launch, *reduction]

    def _tile_axes(self, problem: Product, down: int, across: int) -> Axes:
        """Gives a tile's layer, batch, part, row and column."""
        lengths = [self.parts, problem.batches, down, across]
        steps = [[problem.batches, 1, 0, 0], only(1, 1, 4), only(0, 1, 4)]
        steps += [only(2, self.tile_rows, 4), only(3, self.tile_columns, 4)]
        # Groups that interleave in memory run together, so that each line of x is fetched once.
        interleaved = problem.batch_rank and abs(problem.x.strides[problem.batch_rank - 1]) < abs(problem.x.strides[-2])
        order = (0, 2, 1, 3) if interleaved else (0, 1, 2, 3)
        return Axes([lengths[axis] for axis in order], [[step[axis] for axis in order] for step in steps])


def _terms_adjacent(operand: View, line_axis: int, run: int) -> bool:
    """Whether a warp reads more of each cache line by going along the sum than across the lines."""
    return run > 1 and (operand.shape[line_axis] == 1 or abs(operand.strides[-1]) <= abs(operand.strides[line_axis]))


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if not isinstance(problem, Product) or not problem.depth:
        return
    transposed = not problem.windows and problem.rows < min(problem.columns, 64)
    rounds, slots = ceil_div(problem.depth, _TERMS), target.processors * _BLOCKS_AT_ONCE
    for tile in _TILES:
        tiles = problem.batches * math.prod(General(*tile, transposed=transposed)._grid(problem))
        for parts in sorted(split.part_counts(problem, rounds, tiles, slots)):
            yield General(*tile, parts, transposed)
