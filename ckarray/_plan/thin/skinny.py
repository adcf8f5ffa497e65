"""GEMMs with a few rows or a few columns, down to dot products (cuda_src/kernels/product_skinny.cu)."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._problem.problems import Problem, Product
from ..._problem.views import VECTOR_BYTES, View, contiguous_strides
from .. import split
from ..arguments import Axes, config_struct, index_type, only
from ..family import LAUNCH_CYCLES, MAX_BLOCKS, Config, ceil_div, vector_width
from ..packing import aligned
from ..steps import Address, Argument, Kernel, Launch, Step
from ..target import LINE_BYTES, Target
from ..workspace import Workspace
from . import (
    LANES,
    LATENCY_CYCLES,
    lines_adjacent,
    patch_instructions,
    power_of_two,
    store_instructions,
    streaming_cycles,
)

_MOST_COLUMNS = 8  # with more, the products take longer than the loads
_THREADS = 128  # of a block, unless one team has more: small blocks end together, large ones need fewer parts
_TOTALS_BYTES = 32 << 10  # of shared memory for a block; more would take L1 from w
_MOST_SUMS = 32  # of a thread; more would leave too few threads to keep memory busy
_PART_TERMS = 128  # a part is a multiple of this, so that it starts on a cache line


@dataclass(frozen=True)
class Skinny(Config):
    route = "skinny product"

    row_lanes: int
    term_lanes: int
    thread_rows: int
    thread_terms: int
    width: int  # of a load from x, along its contiguous axis
    packs_w: bool = False  # so that its terms can be loaded as vectors too
    parts: int = 1

    @property
    def _threads(self) -> int:
        return max(_THREADS, self.row_lanes * self.term_lanes)

    @property
    def _teams(self) -> int:
        return self._threads // (self.row_lanes * self.term_lanes)

    def _down(self, problem: Product) -> int:
        return ceil_div(problem.rows, self.row_lanes * self.thread_rows)

    def _blocks(self, problem: Product) -> int:
        return ceil_div(self.parts * problem.batches * self._down(problem), self._teams)

    def _part_terms(self, problem: Product) -> int:
        return ceil_div(problem.depth, _PART_TERMS * self.parts) * _PART_TERMS

    def _rounds(self, problem: Product) -> int:
        return ceil_div(min(self._part_terms(problem), problem.depth), self.term_lanes * self.thread_terms)

    def _term_width(self, problem: Product) -> int:
        return 1 if lines_adjacent(problem.x) else self.width

    def _blocks_at_once(self, problem: Product) -> int:
        """On one processor, by the registers for a thread's sums and patches."""
        words = self.thread_rows * problem.columns * problem.accumulator.itemsize // 4
        for view, lines in ((problem.x, self.thread_rows), (problem.w, problem.columns)):
            words += lines * self.thread_terms * max(view.dtype.itemsize, 4 // self._term_width(problem)) // 4
        return max(1, (1 << 16) // (self._threads * (words + 2 * self.thread_rows + 32)))

    def _load_cycles(self, problem: Product) -> float:
        """That L1 spends on a warp's round: one for each cache line of each load, and for x one more to fill it."""
        x, w, term_width = problem.x, problem.w, self._term_width(problem)
        across = lines_adjacent(x)
        first = min(32, self.row_lanes if across else self.term_lanes)
        second = min(32 // first, self.term_lanes if across else self.row_lanes)
        row_lanes, term_lanes = (first, second) if across else (second, first)

        def cache_lines(view: View, *axes: tuple[int, int]) -> float:
            count, span = 1.0, 0
            batch_step = view.strides[-3] if view.ndim > 2 else 0
            for step, lanes in sorted(
                (abs(step), lanes) for lanes, step in (*axes, (32 // first // second, batch_step))
            ):
                span += (lanes - 1) * step
                count = min(count * lanes, 1 + span / LINE_BYTES) if step else count
            return count

        x_axes = (row_lanes, x.strides[-2] * self.width // term_width), (term_lanes, x.strides[-1] * term_width)
        w_step = w.dtype.itemsize if self.packs_w else w.strides[-1]
        w_width = term_width if self.packs_w or _terms_in_vectors(w, term_width) else 1
        w_lines = max(cache_lines(w, (term_lanes, w_step * term_width)), w_width * w.dtype.itemsize / 8)
        x_cycles = 2 * self.thread_rows / self.width * cache_lines(x, *x_axes)
        return self.thread_terms * (x_cycles + problem.columns / w_width * w_lines)

    def cycles(self, problem: Product, target: Target) -> float:
        problem = _upright(problem)
        blocks, rounds, sums = self._blocks(problem), self._rounds(problem), self.thread_rows * problem.columns
        loads = self.thread_rows / self.width + problem.columns / self._term_width(problem)
        term = patch_instructions(problem, target, self.thread_rows, problem.columns) + 3 * loads
        ending = 60 + sums * (5 + store_instructions(problem, 1) / self.term_lanes)
        issuing = (rounds * (10 + self.thread_terms * term) + ending) / LANES
        busy = self._threads * max(issuing, rounds * self._load_cycles(problem) / 32)
        at_once = self._blocks_at_once(problem)
        waves = ceil_div(blocks, target.sms * at_once)
        waiting = waves * (rounds + 0.5) * LATENCY_CYCLES
        # Memory idles under the last blocks, and while a block with few neighbours adds up and stores.
        idle = 0.1 * waiting / waves + waves * LATENCY_CYCLES / at_once**3
        # And it is quickest in long runs.
        lanes, axis = (self.row_lanes, -2) if lines_adjacent(problem.x) else (self.term_lanes, -1)
        run = lanes * self.width * problem.x.dtype.itemsize
        scattered = target.memory_cycles(problem.x) * 8 / run * (lanes * self.width < problem.x.shape[axis])
        streaming = streaming_cycles(problem, target, blocks, busy, waiting) + scattered + idle
        packing = self.packs_w * (LAUNCH_CYCLES + 4 * target.memory_cycles(problem.w))
        return LAUNCH_CYCLES + packing + streaming + split.reducer_cycles(problem, self.parts, target)

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        problem = _upright(problem)
        x, w, term_width = problem.x, problem.w, self._term_width(problem)
        packing: list[Step] = []
        if self.packs_w:
            w, step = aligned(w, range(w.ndim), workspace, "lays the narrow operand along the sum")
            packing.append(step)
        output, reduction = split.split_output(problem, self.parts, workspace)
        tiles = self.parts * problem.batches * self._down(problem)
        index = index_type((x, w, *output.arrays), (), tiles, problem.depth)
        tile_axes = self._tile_axes(replace(problem, w=w))
        config = config_struct(
            ["tile/numbers.cuh"],
            Index=index,
            X=x.dtype,
            W=w.dtype,
            threads=self._threads,
            row_lanes=self.row_lanes,
            term_lanes=self.term_lanes,
            thread_rows=self.thread_rows,
            thread_terms=self.thread_terms,
            columns=problem.columns,
            row_width=self.width // term_width,
            term_width=term_width,
            x_rows_adjacent=lines_adjacent(x),
            x_terms_dense=x.is_dense(-1),
            w_terms_dense=w.is_dense(-1),
            w_vectors=_terms_in_vectors(w, term_width),
            out_rows_adjacent=lines_adjacent(output.out),
            tile_rank=tile_axes.rank,
        )
        # Blocks of about the square root of a thread's share of the sum make the two levels' errors equal.
        block_rounds = ceil_div(max(128, math.isqrt(self._rounds(problem) * self.thread_terms)), self.thread_terms)
        sizes = tiles, problem.depth, self._part_terms(problem), block_rounds
        operands: list[Argument] = [Address.of(x), Address.of(w), *x.strides[-2:], *w.strides[-2:]]
        tile = f"{self.row_lanes * self.thread_rows}x{problem.columns}x{self.term_lanes * self.thread_terms}"
        launch = Launch(
            Kernel("product_skinny", config + output.declaration(index, 1)),
            blocks=min(self._blocks(problem), MAX_BLOCKS * _THREADS // self._threads),
            threads=self._threads,
            arguments=(*sizes, *operands, *tile_axes.words, *output.arguments()),
            summary=f"tile {tile}, {self._teams} to a block, split {self.parts}",
        )
        return [*packing, launch, *reduction]

    def _tile_axes(self, problem: Product) -> Axes:
        """Gives a tile's layer, row and term, and its batch's offset in x and in w."""
        lengths = self.parts, *problem.batch_shape, self._down(problem)
        rank = len(lengths)
        steps = [[*contiguous_strides(lengths[:-1], 1), 0]]
        steps += [only(rank - 1, self.row_lanes * self.thread_rows, rank), only(0, self._part_terms(problem), rank)]
        return Axes(lengths, steps + [[0, *view.strides[:-2], 0] for view in (problem.x, problem.w)])


def _upright(problem: Product) -> Product:
    """With the large operand as x."""
    return problem.transposed() if problem.rows < problem.columns else problem


def _terms_in_vectors(view: View, width: int) -> bool:
    """Terms that are left over at the end of a line are loaded singly."""
    return view.is_dense(-1) and view.alignment(-1) >= min(width * view.dtype.itemsize, VECTOR_BYTES)


def _width(problem: Product, most_rows: int) -> int:
    x = problem.x
    if lines_adjacent(x):
        return vector_width(x, -2, most_rows)
    most = min(VECTOR_BYTES // x.dtype.itemsize, 2 * VECTOR_BYTES // problem.w.dtype.itemsize, problem.depth)
    return next((width for width in (16, 8, 4, 2) if width <= most and _terms_in_vectors(x, width)), 1)


def _tilings(problem: Product) -> Iterator[Skinny]:
    across, columns = lines_adjacent(problem.x), problem.columns
    for team, row_pieces in itertools.product((_THREADS, 4 * _THREADS), (1, 4, 8)):
        most_rows = min(_MOST_SUMS, _TOTALS_BYTES // team // problem.accumulator.itemsize) // columns
        if not most_rows:
            continue
        width = _width(problem, most_rows)
        row_width, term_width = (width, 1) if across else (1, width)
        down, along = problem.rows // row_width, ceil_div(problem.depth, term_width)  # in pieces
        row_pieces = min(row_pieces, most_rows // row_width, down)
        loads = 8 if width * problem.x.dtype.itemsize >= 8 else 16  # in flight: memory's speed against registers
        w_bytes = columns * max(term_width * problem.w.dtype.itemsize, 4)
        term_pieces = max(1, min(loads // row_pieces, 256 * _THREADS // max(team // 2, _THREADS) // w_bytes))
        most_row_lanes = power_of_two(ceil_div(down, row_pieces))
        most_term_lanes = power_of_two(ceil_div(along, term_pieces if across else 1))
        for lanes in (8, 32, team) if team == _THREADS else (team,):  # along the contiguous axis
            if across:
                row_lanes = min(lanes, _THREADS, most_row_lanes)
                term_lanes = min(team // row_lanes, most_term_lanes)
            else:
                term_lanes = min(lanes, most_term_lanes)
                row_lanes = min(team // term_lanes, most_row_lanes)
            thread_terms = min(term_pieces, ceil_div(along, term_lanes)) * term_width
            yield Skinny(row_lanes, term_lanes, row_pieces * row_width, thread_terms, width)


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if not isinstance(problem, Product) or problem.windows or not problem.depth:
        return
    problem = _upright(problem)
    if problem.columns > _MOST_COLUMNS:
        return
    rounds = ceil_div(problem.depth, _PART_TERMS)
    for tiling in dict.fromkeys(_tilings(problem)):
        term_width = tiling._term_width(problem)
        packings = (False, True) if term_width > 1 and not _terms_in_vectors(problem.w, term_width) else (False,)
        slots = target.sms * max(2, tiling._blocks_at_once(problem) // 2)
        counts = split.split_counts(problem, rounds, tiling._blocks(problem), slots)
        if tiling._blocks(problem) > 2 * slots and not problem.k_batch:
            counts = [1]
        for packs_w, parts in itertools.product(packings, sorted(counts)):
            yield replace(tiling, packs_w=packs_w, parts=parts)
