"""Batches of tiny GEMMs, and a tall matrix by a tiny one (cuda_src/kernels/product_tiny.cu)."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._problem.problems import Problem, Product
from ..._problem.views import VECTOR_BYTES, View
from ..arguments import Axes, config_struct, index_type, only
from ..family import LAUNCH_CYCLES, MAX_BLOCKS, Config, ceil_div, round_up, vector_width
from ..output import Output
from ..steps import Address, Argument, Kernel, Launch, Step
from ..target import BANK_BYTES, Target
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

_MOST_SIDE = 32  # beyond it the products take longer than the loads
_THREADS = 128
_STACK_BYTES = (12 << 10, 24 << 10)  # of a block: small ones overlap each other better, large ones decode less
_MOST_SHARED_BYTES = 48 << 10
_PATCHES = ((1, 4), (2, 2), (2, 4), (4, 4))  # a thread's rows and columns: fewer loads against more threads


@dataclass(frozen=True)
class _Layout:
    """How an operand's stack gets to shared memory and lies there: the constants of the kernel's `Stack`."""

    Element: np.dtype
    count: int  # 1 if all matrices are the same
    lines: int
    thread_lines: int
    lines_adjacent: bool
    flat: bool  # copied as one run, so that short or odd runs still move in vectors
    copy_width: int
    line_width: int
    term_width: int
    run_bytes: int
    matrix_bytes: int
    bytes: int


def _layout(view: View, count: int, lines: int, thread_lines: int) -> _Layout:
    size, depth, adjacent = view.dtype.itemsize, view.shape[-1], lines_adjacent(view)
    count = count if view.without_broadcast().size > math.prod(view.without_broadcast().shape[-2:]) else 1
    run, runs = (lines, depth) if adjacent else (depth, lines)
    run_bytes, vector = run * size, VECTOR_BYTES // size
    width = math.gcd(run, vector, thread_lines if adjacent else 4)

    flat = False
    if run_bytes % VECTOR_BYTES and (lines == view.shape[-2] or not adjacent):
        ordered = view.arranged((*range(view.ndim - 2), -1, -2)) if adjacent else view
        whole = ordered.merged(0 if count > 1 else view.ndim - 2, view.ndim)
        flat = whole is not None and whole.is_dense(-1) and whole.alignment(-1) >= VECTOR_BYTES
        flat = flat and count * runs * run % vector == 0
    if not flat and not adjacent and run_bytes % (2 * VECTOR_BYTES) == 0:
        run_bytes += VECTOR_BYTES  # spreads the lines over the banks
    matrix_bytes = runs * run_bytes
    if not flat and matrix_bytes % (BANK_BYTES // 2) == 0:  # each matrix starts on the banks after the last one's
        used = ceil_div(lines, thread_lines) * (width * size if adjacent else run_bytes)
        matrix_bytes += round_up((used - matrix_bytes) % BANK_BYTES, VECTOR_BYTES)
    copy_width = vector if flat else vector_width(view, -2 if adjacent else -1, run & -run)
    widths = (width, 1) if adjacent else (1, width)
    total = round_up(count * matrix_bytes, VECTOR_BYTES)
    return _Layout(
        view.dtype, count, lines, thread_lines, adjacent, flat, copy_width, *widths, run_bytes, matrix_bytes, total
    )


@dataclass(frozen=True)
class Tiny(Config):
    route = "tiny matrices"

    count: int  # of matrices in a block
    tile_rows: int  # all of them, unless count is 1
    thread_rows: int
    thread_columns: int

    def _layouts(self, problem: Product) -> tuple[_Layout, _Layout]:
        x = _layout(problem.x, self.count, self.tile_rows, self.thread_rows)
        return x, _layout(problem.w, self.count, problem.columns, self.thread_columns)

    def _grid(self, problem: Product) -> tuple[int, int]:
        return ceil_div(problem.batches, self.count), ceil_div(problem.rows, self.tile_rows)

    def _sum_pitch(self, problem: Product) -> int:
        """Elements from one matrix's sums to the next one's, padded to spread them over the banks."""
        size, itemsize = self.tile_rows * problem.columns, problem.accumulator.itemsize
        return size + (VECTOR_BYTES // itemsize if size * itemsize % (BANK_BYTES // 2) == 0 else 0)

    def _shared_bytes(self, problem: Product) -> int:
        sums = self.count * self._sum_pitch(problem) * problem.accumulator.itemsize
        return sums + sum(layout.bytes for layout in self._layouts(problem))

    def cycles(self, problem: Product, target: Target) -> float:
        problem = _upright(problem)
        layouts, depth, blocks = self._layouts(problem), problem.depth, math.prod(self._grid(problem))
        patches = self.count * math.prod(ceil_div(each.lines, each.thread_lines) for each in layouts)
        sums = self.count * self.tile_rows * problem.columns
        copies = sum(each.count * each.lines * depth / each.copy_width * (4 if each.flat else 12) for each in layouts)
        loads = sum(each.thread_lines / each.line_width / each.term_width for each in layouts)
        patch = 30 + depth * (loads + patch_instructions(problem, target, self.thread_rows, self.thread_columns))
        storing = sums * (1 + store_instructions(problem, _store_width(problem)))
        issuing = (80 * _THREADS + copies + round_up(patches, 32) * patch + storing) / LANES
        # Lanes that read the same words share a cycle of shared memory, but no load takes less than one.
        words = sum(each.thread_lines * each.Element.itemsize / 4 for each in layouts)
        shared = self._shared_bytes(problem)
        banks = ceil_div(patches, 32) * depth * max(loads, words / 2) + 3 * shared / BANK_BYTES
        sum_words = self.thread_rows * self.thread_columns * problem.accumulator.itemsize // 4
        registers = 36 + sum_words + min(depth, 4) * words
        at_once = min((1 << 16) // (_THREADS * registers), target.shared_bytes // (shared + 1024))
        waves = ceil_div(blocks, target.sms * max(1, int(at_once)))
        alone = (1.5 + bool(problem.ds)) * LATENCY_CYCLES + 2 * ceil_div(patches, _THREADS) * patch
        for each in layouts:
            if each.copy_width * each.Element.itemsize < 4:  # each such copy passes through a register, and waits
                alone += each.count * each.lines * depth / (each.copy_width * _THREADS) * LATENCY_CYCLES
        return LAUNCH_CYCLES + streaming_cycles(problem, target, blocks, max(issuing, banks), waves * alone)

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        problem = _upright(problem)
        output, grid = Output.of(problem), self._grid(problem)
        tiles, tile_axes = math.prod(grid), Axes(grid, [only(0, self.count, 2), only(1, self.tile_rows, 2)])
        index = index_type((problem.x, problem.w, *output.arrays))
        config = config_struct(
            ["tile/numbers.cuh"],
            Index=index,
            threads=_THREADS,
            count=self.count,
            depth=problem.depth,
            sum_pitch=self._sum_pitch(problem),
            out_rows_adjacent=lines_adjacent(problem.out),
            tile_rank=tile_axes.rank,
        )
        operands: list[Argument] = []
        for name, view, layout in zip("XW", (problem.x, problem.w), self._layouts(problem), strict=True):
            batches = Axes(problem.batch_shape, [view.strides[:-2]])
            config += config_struct([], f"{name}Layout", **vars(layout), batch_rank=batches.rank)
            operands += [Address.of(view), *view.strides[-2:], *batches.words]
        launch = Launch(
            Kernel("product_tiny", config + output.declaration(index, _store_width(problem))),
            blocks=min(tiles, MAX_BLOCKS),
            threads=_THREADS,
            arguments=(tiles, problem.batches, *tile_axes.words, *operands, *output.arguments()),
            shared_bytes=self._shared_bytes(problem),
            summary=f"tile {self.tile_rows}x{problem.columns}x{problem.depth}, {self.count} to a block",
        )
        return [launch]


def _upright(problem: Product) -> Product:
    """With any long side as the rows."""
    return problem.transposed() if problem.columns > _MOST_SIDE else problem


def _store_width(problem: Product) -> int:
    return 1 if lines_adjacent(problem.out) else vector_width(problem.out, -1, 4)


def _stacks(problem: Product) -> Iterator[tuple[int, int]]:
    """A block's matrices and rows. They depend on no count of matrices, so that a new one compiles nothing."""
    row_bytes = problem.depth * problem.x.dtype.itemsize + problem.columns * problem.accumulator.itemsize
    w_bytes = problem.depth * problem.columns * problem.w.dtype.itemsize
    for budget in _STACK_BYTES:
        rows = power_of_two(budget // row_bytes + 1) // 2
        if problem.rows > max(rows // 2, _MOST_SIDE) or (problem.rows > _MOST_SIDE and problem.batches == 1):
            yield 1, rows
        else:
            yield max(1, power_of_two(budget // (problem.rows * row_bytes + w_bytes) + 1) // 2), problem.rows


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if not isinstance(problem, Product) or problem.windows:
        return
    problem = _upright(problem)
    if not 0 < problem.depth <= _MOST_SIDE or problem.columns > _MOST_SIDE:
        return
    found = []
    for (count, rows), patch in itertools.product(_stacks(problem), _PATCHES):
        # The least patch that needs no more threads than this one.
        sides = (
            ceil_div(side, ceil_div(side, most)) for side, most in zip((rows, problem.columns), patch, strict=True)
        )
        found.append(Tiny(count, rows, *sides))
    yield from (config for config in dict.fromkeys(found) if config._shared_bytes(problem) <= _MOST_SHARED_BYTES)
