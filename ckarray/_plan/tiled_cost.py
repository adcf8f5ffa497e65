"""The tiled kernel's cost model. Its rates are an H100's, fitted to times from asv_benchmarks/sweep.py."""

from ..epilogue._emit import cost
from . import split
from .family import LAUNCH_CYCLES, ceil_div, overlapped
from .target import Target
from .tiled_tiling import Tiling

# For a processor and a cycle; an engine has two more rates.
_L2_BYTES = 46
_ELEMENT_CYCLES, _SCATTER_CYCLES, _FOLD_CYCLES = 1 / 28, 2, 0.1
_EPILOGUE_BYTES = 400  # of sums, through one instruction of the epilogue
_MEMORY_SLOWNESS = 1.08  # against a copy
_LOAD_CYCLES = 1200  # from a copy's start until it lands
_ROUND_CYCLES = 30  # that a block idles at each barrier
_TILE_CYCLES = 3300  # that a block idles before its first round and in its epilogue


def cycles(tiling: Tiling, target: Target) -> float:
    seen, engine, tile = tiling.matrices, tiling.engine, tiling.tile
    problem, itemsize = seen.problem, seen.problem.accumulator.itemsize
    rounds, area = tiling.rounds, tile.rows * tile.columns
    on_each = ceil_div(tiling.tiles, target.processors)
    together = min(on_each, tiling.resident(target))

    feeding = 1 + engine.factor_cost * (1 / tile.warp_rows + 1 / tile.warp_columns)
    multiplying = area * feeding / engine.multiply_adds
    fetching = 0.0
    for (operand, lines), whole in zip(tiling.operands, (seen.rows, seen.columns), strict=True):
        unrolled, width = tiling.loading(operand, lines)
        if unrolled:
            each = max(_ELEMENT_CYCLES * max(itemsize, 8 / width), _SCATTER_CYCLES * operand.scatter)
            fetching += lines * (each + _FOLD_CYCLES * operand.folds * len(operand.padded))
        else:
            fetching += min(lines, whole) * itemsize / _L2_BYTES
    each_round = engine.tile_terms * overlapped(multiplying, fetching)
    instructions = 12 + (2 * cost(problem.epilogue) + 4 * len(problem.ds)) * (tiling.parts == 1)
    busy = rounds * each_round + area * itemsize * instructions / _EPILOGUE_BYTES

    # One block's idle time is another's turn, though never all of it.
    waiting = max(_LOAD_CYCLES / (tiling.stages - 1) - each_round, 0)
    idle = _TILE_CYCLES + rounds * _ROUND_CYCLES + max(rounds - tiling.stages, 0) * waiting
    waves = ceil_div(on_each, together)
    computing = max(on_each * busy + waves * idle / together, waves * (busy + idle))
    memory = _MEMORY_SLOWNESS * seen.memory_cycles
    return LAUNCH_CYCLES + overlapped(computing, memory) + split.reducer_cycles(problem, tiling.parts, target)
