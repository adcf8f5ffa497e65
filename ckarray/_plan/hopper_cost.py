"""The Hopper kernel's cost model. Its rates are an H100's, fitted to times from asv_benchmarks/sweep.py."""

import math
from collections.abc import Sequence

from ..epilogue._emit import cost
from . import split
from .family import LAUNCH_CYCLES, ceil_div, memory_cycles, overlapped
from .hopper_tiling import Store, StoreBy, Tiling
from .output import Output
from .tensor_maps import Images, Matrices

# What a processor does in a cycle.
_MULTIPLIED_BYTES = 3780  # multiply-adds, times an element's size
_LOADED_BYTES = 91.2
_STORED_SUMS = 118  # by both consumers
_CONSUMER_STORED_SUMS = 56.3

_IDLE_COLUMNS = 27.4  # what each wgmma costs beyond its own columns, which favours wide ones
_REQUEST_CYCLES = 1.3
_X_CONTENTION = 1.8  # more cycles for each 128 bytes of x, while all processors load
_W_CONTENTION = 1.95
_STRADDLE_REQUESTS = 3.2  # more, for a line of a box that lies across two cache lines
_LOAD_CYCLES = 1050  # from a stage's release until it is full again
_RELEASE_CYCLES = 1810  # more, if that takes both blocks of a cluster
_ROUND_CYCLES = 155  # the least that a round takes, however small
_PROMOTION_CYCLES = 215  # from one piece's last product to the next one's first
_TILE_CYCLES = 1040  # to drain the tensor cores and start again
_START_CYCLES = 500
_CLUSTER_CYCLES = 2630
_NARROW_PENALTY = 0.631  # on memory's rate, for chunks of less than a cache line
_REREAD_SHARE = 0.14  # of an operand's time in memory, for each of the first further blocks that read it
_PACKING_SLOWNESS = 1.05
_PACKING_CYCLES = 5050
# The work of storing a sum, of each of ds, and of each of the epilogue's instructions.
_TMA_WORK = 2
_ROWS_WORK = 29.6
_LANES_WORK = 18.4
_COLUMNS_WORK = 12
_D_WORK = 2
_AWAITED_D_WORK = 5  # where it is not read ahead
_EPILOGUE_WORK = 1.63


def _requests(operand: Matrices | Images, lines: int, line_bytes: int, box_lines: int) -> float:
    """What a tile asks of L2: each run of a box once, and more if it lies across two cache lines."""
    run_bytes = box_lines * operand.view.dtype.itemsize or line_bytes
    pitch = operand.view.strides[-2] if isinstance(operand, Images) else operand.axes[1][1]
    return lines * line_bytes / run_bytes * (1 + _STRADDLE_REQUESTS * (1 - math.gcd(pitch, run_bytes) / run_bytes))


def _round_cycles(tiling: Tiling, store: Store, loading: float) -> float:
    """`loading` is the share of the processors that are at work."""
    tile, arithmetic, line_bytes = tiling.tile, tiling.arithmetic, tiling.line_bytes
    slabs = tile.tile_rows // 64
    products, columns = (
        (2, 2 * tile.tile_columns) if arithmetic.stacks(tile.tile_columns) else (arithmetic.products, tile.tile_columns)
    )
    tensor = products * tile.slides * tile.tile_rows * (columns + _IDLE_COLUMNS) * line_bytes / _MULTIPLIED_BYTES
    # Sharing a tile, each consumer's pauses hide behind the other's products.
    paused = (tensor + slabs * tiling.promotions * _PROMOTION_CYCLES) / (1 if tile.ping_pong else 2)
    # A cluster halves the requests for w, but every byte still arrives.
    requests = _requests(tiling.loads.x, tile.tile_rows, line_bytes, tiling.x_box_lines)
    requests += _requests(tiling.loads.w, tiling.w_lines, line_bytes, tiling.w_box_lines) / tile.cluster
    arriving = (tile.tile_rows + tiling.w_lines) * line_bytes / _LOADED_BYTES
    # L2 serves a tile once to neighbouring blocks that ask together, as all do for a w that is one tile wide.
    w_lines = _W_CONTENTION * (1 - 1 / tiling.across) * tiling.w_lines / tile.cluster
    contended = loading * (_X_CONTENTION * tile.tile_rows + w_lines) * line_bytes / 128
    loads = max(arriving, requests * _REQUEST_CYCLES) + contended
    stages = tiling.stages(store.buffer_bytes(tiling.problem.out.dtype.itemsize))[0]
    waiting = (_LOAD_CYCLES + _RELEASE_CYCLES * (tile.cluster - 1)) / (stages - 1.5)  # one or two are being read
    return overlapped(max(tensor, paused), loads, waiting, _ROUND_CYCLES, sharpness=8)


def _epilogue_cycles(tiling: Tiling, store: Store) -> float:
    tile, problem = tiling.tile, tiling.problem
    if tile.parts > 1:
        work: float = 2 * _TMA_WORK
    else:
        work = {
            StoreBy.TMA: _TMA_WORK,
            StoreBy.ROWS: _ROWS_WORK,
            StoreBy.LANES: _LANES_WORK,
            StoreBy.COLUMNS: _COLUMNS_WORK,
        }[store.by]
        work = max(work / store.width, _TMA_WORK)
        work += _TMA_WORK * (problem.out.dtype.itemsize > 2)
        d_work = _D_WORK if store.reads_ahead else _AWAITED_D_WORK
        work += (d_work * len(problem.ds) + _EPILOGUE_WORK * cost(problem.epilogue)) / tiling.arithmetic.reals
    columns = min(tile.tile_columns, problem.columns * tiling.arithmetic.reals + 63)  # chunks past the edge are skipped
    sums = min(tile.tile_rows, tiling.lines + 63) * columns
    return _TILE_CYCLES + sums * work / (_CONSUMER_STORED_SUMS if tile.ping_pong else _STORED_SUMS)


def cycles(tilings: Sequence[Tiling]) -> float:
    """The products of a launch differ only in their taps and, a little, in their rows. The first has the most taps."""
    tiling = tilings[0]
    tile, problem, operands, target = tiling.tile, tiling.problem, tiling.operands, tiling.target
    tiles = sum(each.tiles for each in tilings)
    blocks = tiles * tile.cluster
    waves = ceil_div(blocks, target.processors)
    store = tiling.store(Output.of(problem))
    each_round = _round_cycles(tiling, store, blocks / (waves * target.processors))
    main = each_round * sum(each.part_rounds * each.tiles for each in tilings) / tiles
    epilogue = _epilogue_cycles(tiling, store)
    following = max(main, (main + epilogue) / 2) if tile.ping_pong else main + epilogue
    computing = each_round * tiling.part_rounds + epilogue + (waves - 1) * following
    narrow = store.chunk_columns * problem.out.dtype.itemsize < 128 and store.chunk_columns < problem.columns
    memory = sum(memory_cycles(each.problem.out, *each.problem.ds) for each in tilings) * (1 + _NARROW_PENALTY * narrow)
    readers = (tiling.across, tiling.down) if not tile.box_channels else (1, 1)
    for operand, count in zip((tiling.loads.x, tiling.loads.w), readers, strict=True):
        memory += memory_cycles(operand.view) * (1 + _REREAD_SHARE * min(count - 1, 3))
    packing = len(operands.packing) * _PACKING_CYCLES + _PACKING_SLOWNESS * memory_cycles(*operands.packed_views)
    empty = sum(LAUNCH_CYCLES + memory_cycles(each.out, *each.ds) for each in operands.empty_sums)
    setup = LAUNCH_CYCLES + _START_CYCLES + _CLUSTER_CYCLES * (tile.cluster - 1)
    return setup + packing + empty + overlapped(computing, memory) + split.reducer_cycles(problem, tile.parts, target)
