"""The boxed kernel's cost model. Its rates are an H100's, fitted to times from asv_benchmarks/sweep.py."""

import math

from ..epilogue._emit import cost
from . import split
from .boxed_tiling import ITEMSIZE, STEP_TERMS, WARPS, Tiling
from .family import LAUNCH_CYCLES, ceil_div, overlapped
from .target import Target
from .tiled_operands import matrices

# For a processor and a cycle. Other instructions hardly overlap with the matrix ones, so their times add.
_MULTIPLY_ADDS = 142
_ISSUE_CYCLES = 0.27  # of a warp's instruction
_SHARED_CYCLES = 0.81  # of 128 bytes
_LINE_CYCLES = 0.95  # of each cache line that a copy touches
_L2_BYTES = 23
_MEMORY_SLOWNESS = 1.05  # against a copy
_START_INSTRUCTIONS = 35  # of a warp
_ROUND_INSTRUCTIONS = 82
_STORE_INSTRUCTIONS = 20  # for a pair of sums
_ROUND_CYCLES = 930  # that a block idles at each barrier
_TILE_CYCLES = 2700  # that a block idles before its first round and in its epilogue
_FIRST_BYTES = 6.5  # of the first copies, which no work hides


def cycles(tiling: Tiling, parts: int, target: Target) -> float:
    problem, rows, columns, warps = tiling.problem, tiling.warp_rows, tiling.tile_columns, tiling.threads // 32
    rounds, steps = ceil_div(tiling.rounds, parts), tiling.steps * warps

    shared = steps * (1 + (rows * tiling.x.conflicts + columns * tiling.w.conflicts) / 4) * _SHARED_CYCLES
    instructions = steps * (2 + (rows + columns) / 4) + warps * _ROUND_INSTRUCTIONS
    fetched = 0.0
    for box in (tiling.x, tiling.w):
        elements = math.prod(box.extents)
        shared += elements / 16 * _SHARED_CYCLES + elements / box.run * ceil_div(box.run, 16) * _LINE_CYCLES
        instructions += box.sweep.instructions
        fetched += elements / box.run * max(box.run * ITEMSIZE + 24 * (box.width == 1), 32)  # in whole sectors
    issuing = steps * rows * columns * STEP_TERMS / _MULTIPLY_ADDS + instructions * _ISSUE_CYCLES
    each_round = overlapped(issuing, shared, fetched / _L2_BYTES)
    finishing = (
        _STORE_INSTRUCTIONS + 4 * tiling.slices + (4 * cost(problem.epilogue) + 8 * len(problem.ds)) * (parts == 1)
    )
    ends = warps * _START_INSTRUCTIONS + tiling.tile_rows * columns / 64 * finishing
    busy = rounds * each_round + ends * _ISSUE_CYCLES
    alone = busy * WARPS / warps + rounds * _ROUND_CYCLES + _TILE_CYCLES

    # One block's idle time is another's turn, though never all of it.
    on_each = ceil_div(parts * problem.batches * math.prod(tiling.grid), target.processors)
    together = tiling.resident(parts, target)
    waves, rest = divmod(on_each, together)
    computing = waves * overlapped(together * busy, alone) + (overlapped(rest * busy, alone) if rest else 0)
    computing += min(on_each, together) * fetched / _FIRST_BYTES
    memory = _MEMORY_SLOWNESS * matrices(problem).memory_cycles
    return LAUNCH_CYCLES + overlapped(computing, memory) + split.reducer_cycles(problem, parts, target)
