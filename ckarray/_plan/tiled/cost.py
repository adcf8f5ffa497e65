"""The tiled kernel's cost model. Its rates are an H100's, fitted to times from asv_benchmarks/sweep.py."""

from typing import NamedTuple

from ...epilogue._emit import cost
from .. import split
from ..family import LAUNCH_CYCLES, ceil_div, overlapped
from .tiling import Tiling

# For a processor and a cycle; an engine has two more rates, and a `_Pace` has others.
_MEMORY_SLOWNESS = 1.08  # against a copy
_ELEMENT_CYCLES = 0.08  # to move one that is too narrow for an asynchronous copy
_SHORT_COPY_CYCLES = 2.5  # for a warp to copy less than a vector each of a float32 matrix, between its multiply-adds
_SCATTERED_STORE_CYCLES = 3.1  # for a row that is shorter than a sector

# Of an unrolled operand.
_COPY_CYCLES = 2.6  # to issue a warp's copy, which the products must wait for
_FOLD_CYCLES = 3  # more, for each axis that folds
_BYTE_CYCLES = 0.024  # on its way through L1
_SCATTER_CYCLES = 1.1  # for each cache line that a copy touches
_SITE_CYCLES = 0.12  # for each thread that finds a line's site
_UNROLLED_ROUND_CYCLES = 2.4  # for each warp


class _Pace(NamedTuple):
    l2_bytes: float
    epilogue_bytes: float  # of sums, through one instruction of the epilogue
    load_cycles: float  # from a copy's start until it lands
    busy_load_cycles: float  # more, while memory is kept busy
    round_cycles: float  # that a block idles at each barrier
    tile_cycles: float  # that a block idles before its first round and in its epilogue
    unrolled_tile_cycles: float  # more, for each unrolled operand
    unrolling: float  # the share of the costs above that does not hide between the products
    fill_cycles: float  # that a byte's way into shared memory takes from the products
    barrier_cycles: float  # that each warp's barrier takes from them
    split_sectors: float  # the slowness of fetching runs that start within a sector


_WIDE = _Pace(46, 400, 1200, 0, 30, 3300, 1300, 1, 0, 0, 1)
_NARROW = _Pace(65, 380, 1000, 530, 16, 5600, 280, 0.12, 0.00092, 10, 2.6)  # of mma.sync, in all but float64


def cycles(tiling: Tiling) -> float:
    seen, engine, tile, target = tiling.matrices, tiling.engine, tiling.tile, tiling.target
    problem, itemsize = seen.problem, seen.problem.x.dtype.itemsize
    pace = _NARROW if engine.spreads else _WIDE
    rounds, area = tiling.rounds, tile.rows * tile.columns
    on_each = ceil_div(tiling.tiles, target.sms)
    together = min(on_each, tiling.resident)

    feeding = engine.factor_cycles * (1 / tile.warp_rows + 1 / tile.warp_columns)
    issuing, fetching, starting, idle = area * (1 / engine.multiply_adds + feeding), 0.0, 0.0, pace.tile_cycles
    ahead = tiling.stages - 1  # the rounds that a copy has to land
    for (operand, lines), whole in zip(tiling.operands, (seen.rows, seen.columns), strict=True):
        unrolled, width, held = tiling.loading(operand, lines)
        ahead = 1 if held else ahead
        issuing += lines * itemsize * pace.fill_cycles
        if width * itemsize < 4:
            issuing += lines * _ELEMENT_CYCLES
        elif tiling.gathers_bytes(operand):
            issuing += area / (tile.warp_columns if operand is seen.x else tile.warp_rows) * _ELEMENT_CYCLES / 2
        if unrolled:
            copies, folding = lines / (32 * width), _FOLD_CYCLES * operand.folds * len(operand.padded)
            unrolling = copies * _COPY_CYCLES + tile.threads / 32 * _UNROLLED_ROUND_CYCLES / tiling.terms
            issuing += pace.unrolling * unrolling + copies * folding
            scatter = max(operand.scatter, 1 / 8 if engine.transposes and operand.terms_adjacent else 0)
            touched = lines * scatter * min(1, seen.depth / tiling.terms)
            fetching += overlapped(lines * itemsize * _BYTE_CYCLES, touched * _SCATTER_CYCLES, sharpness=2)
            holders = tiling.terms / width if operand.terms_adjacent else tile.threads / 32
            starting += lines * holders * _SITE_CYCLES
            idle += pace.unrolled_tile_cycles
        else:
            if itemsize == 4 and width < 4 and not engine.spreads:
                issuing += _SHORT_COPY_CYCLES * lines / (32 * width)
            slowness = pace.split_sectors if operand.splits_sectors else 1
            fetching += slowness * min(lines, whole) * itemsize / pace.l2_bytes
    each_round = tiling.terms * overlapped(issuing, fetching) + tile.threads / 32 * pace.barrier_cycles
    instructions = 12 + (2 * cost(problem.epilogue) + 4 * len(problem.ds)) * (tiling.parts == 1)
    busy = starting + rounds * each_round + area * problem.accumulator.itemsize * instructions / pace.epilogue_bytes
    if seen.interleaved and not tiling.rows_adjacent and seen.columns * itemsize < 32:
        busy += tile.rows * _SCATTERED_STORE_CYCLES

    # One block's idle time is another's turn, though never all of it.
    memory = _MEMORY_SLOWNESS * seen.moved_bytes / target.memory_rate
    loading = pace.load_cycles + pace.busy_load_cycles * min(memory / (on_each * busy), 1)
    waiting = max(loading / ahead - each_round, 0)
    idle += rounds * pace.round_cycles + max(rounds - tiling.stages, 0) * waiting
    waves = ceil_div(on_each, together)
    computing = max(on_each * busy + waves * idle / together, waves * (busy + idle))
    return LAUNCH_CYCLES + overlapped(computing, memory) + split.reducer_cycles(problem, tiling.parts, target)
