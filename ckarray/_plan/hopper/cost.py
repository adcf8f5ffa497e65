"""The Hopper kernel's cost model. Its rates are an H100's, fitted to times from asv_benchmarks/sweep.py."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...epilogue._emit import cost
from .. import split
from ..family import LAUNCH_CYCLES, ceil_div, overlapped
from ..output import Output
from .tensor_maps import Images, Matrices
from .tiling import Store, StoreBy, Tiling


class Rates(NamedTuple):
    """The defaults are fitted to GEMMs. Convolutions share their loads otherwise, and have their own."""

    # What a processor does in a cycle.
    multiplied_bytes: float = 3780  # multiply-adds, times an element's size
    loaded_bytes: float = 73

    idle_columns: float = 27.4  # what each wgmma costs beyond its own columns, which favours wide ones
    request_cycles: float = 1.3
    straddle_requests: float = 3.2  # more, for a line of a box that lies across two cache lines
    clipped_requests: float = 0  # more, for a line that the tensor's edge cuts or drops
    # More cycles for each 128 bytes, while all processors load.
    x_contention: float = 1.8
    w_contention: float = 1.95
    shared_contention: float = 0  # for a w that all read together
    gradient_x_contention: float = 0
    gradient_w_contention: float = 0
    hot_contention: float = 0  # for each request of w, over the cycles that all of w would take from memory
    narrow_contention: float = 0  # for each request of less than that
    load_cycles: float = 1050  # from a stage's release until it is full again
    release_cycles: float = 1810  # more, if that takes both blocks of a cluster
    round_cycles: float = 155  # the least that a round takes, however small
    promotion_cycles: float = 215  # from one piece's last product to the next one's first
    tile_cycles: float = 1040  # to drain the tensor cores and start again
    start_cycles: float = 500
    cluster_cycles: float = 2630
    columns_penalty: float = 0.631  # on memory's rate, for a channels-first result
    interleaved_penalty: float = 0  # for groups narrower than a cache line, for each further one that it holds
    tail_share: float = 0  # of the last wave's stores, which nothing hides
    reread_share: float = 0.14  # of an operand's time in memory, for each of the first further blocks that read it
    packing_slowness: float = 1.05
    packing_cycles: float = 5050
    scattering_cycles: float = 0.03  # for each element that the reducer stores apart from its neighbours
    columns_work: float = 15  # of storing a sum in a channels-first result


GEMM = Rates()
CONVOLUTION = Rates(
    multiplied_bytes=4310,
    loaded_bytes=139,
    idle_columns=19.8,
    request_cycles=0.917,
    straddle_requests=2.06,
    clipped_requests=0.33,
    x_contention=3.24,
    w_contention=1.11,
    shared_contention=0.179,
    gradient_x_contention=3.27,
    gradient_w_contention=2.25,
    hot_contention=50.6,
    narrow_contention=0.196,
    load_cycles=1410,
    release_cycles=573,
    round_cycles=284,
    promotion_cycles=249,
    tile_cycles=255,
    start_cycles=2850,
    cluster_cycles=3440,
    columns_penalty=1.87,
    interleaved_penalty=0.301,
    tail_share=1.86,
    reread_share=0.0387,
    packing_slowness=0.998,
    packing_cycles=5490,
    scattering_cycles=0.00719,
    columns_work=7.89,
)
_STORED_SUMS = 118  # in a cycle, by both consumers
_CONSUMER_STORED_SUMS = 56.3
_NARROW_PENALTY = 0.631  # on memory's rate, for chunks of less than a cache line
# The work of storing a sum, of each of ds, and of each of the epilogue's instructions.
_TMA_WORK = 2
_ROWS_WORK = 29.6
_LANES_WORK = 18.4
_D_WORK = 2
_AWAITED_D_WORK = 5  # where it is not read ahead
_EPILOGUE_WORK = 1.63


def _requests(
    operand: Matrices | Images, line_bytes: int, box_lines: int, clipped: float, rates: Rates
) -> tuple[float, float]:
    """What a line of a tile asks of L2, and how much of that is in pieces of less than a cache line."""
    run_bytes = box_lines * operand.view.dtype.itemsize or line_bytes
    pitch = operand.view.strides[-2] if isinstance(operand, Images) else operand.axes[1][1]
    straddling, runs = 1 - math.gcd(pitch, run_bytes) / run_bytes, line_bytes / run_bytes
    requests = runs * (1 + rates.straddle_requests * straddling + rates.clipped_requests * clipped)
    return requests, runs * (run_bytes < 128 or straddling)


def _load_cycles(tiling: Tiling, loading: float, rates: Rates) -> float:
    """Of a round. `loading` is the share of the processors that are at work."""
    tile, loads, line_bytes = tiling.tile, tiling.loads, tiling.line_bytes
    reals = tiling.arithmetic.reals
    short = bool(loads.channels * reals % tile.tile_terms) / tiling.tap_rounds
    spare = 1 - tiling.problem.columns * reals / (tiling.across * tile.tile_columns)
    x_requests, x_narrow = _requests(loads.x, line_bytes, tiling.x_box_lines, short, rates)
    w_requests, w_narrow = _requests(loads.w, line_bytes, tiling.w_box_lines, max(short, spare), rates)
    # A cluster halves the requests for w, but every byte still arrives.
    x_lines = tiling.lines / (tiling.down * tile.cluster) if tile.box_channels else tiling.x_lines
    w_lines = tiling.w_lines / tile.cluster
    requests = x_lines * x_requests + w_lines * w_requests
    arriving = (x_lines + tiling.w_lines) * line_bytes / rates.loaded_bytes
    # L2 serves a tile once to neighbouring blocks that ask together, as all do for a w that is one tile wide.
    w_contention = rates.w_contention * (1 - 1 / tiling.across) + rates.shared_contention / tiling.across
    x_contention = rates.x_contention
    if tile.box_channels:
        x_contention, w_contention = rates.gradient_x_contention, rates.gradient_w_contention
    contended = (x_contention * x_lines + w_contention * w_lines) * line_bytes / 128
    contended += rates.narrow_contention * (x_lines * x_narrow + w_lines * w_narrow)
    w_cycles = tiling.operands.traffic.w / tiling.target.memory_rate
    contended += rates.hot_contention * w_lines / (1 + w_cycles)  # a small w is in few of L2's slices
    return max(arriving, requests * rates.request_cycles) + loading * contended


def _round_cycles(tiling: Tiling, store: Store, loading: float, rates: Rates) -> float:
    tile, arithmetic = tiling.tile, tiling.arithmetic
    columns = tile.tile_columns + rates.idle_columns
    tensor = arithmetic.products * tile.slides * tile.tile_rows * columns * tiling.line_bytes / rates.multiplied_bytes
    # Sharing a tile, each consumer's pauses hide behind the other's products.
    paused = (tensor + tile.tile_rows // 64 * tiling.promotions * rates.promotion_cycles) / (1 if tile.ping_pong else 2)
    stages = tiling.stages(store.buffer_bytes(tiling.problem.out.dtype.itemsize))[0]
    waiting = (rates.load_cycles + rates.release_cycles * (tile.cluster - 1)) / (stages - 1.5)  # one or two are in use
    loads = _load_cycles(tiling, loading, rates)
    return overlapped(max(tensor, paused), loads, waiting, rates.round_cycles, sharpness=8)


def _epilogue_cycles(tiling: Tiling, store: Store, rates: Rates) -> float:
    tile, problem = tiling.tile, tiling.problem
    if tile.parts > 1:
        work: float = 2 * _TMA_WORK
    else:
        works = _LANES_WORK, max(_ROWS_WORK / store.width, _TMA_WORK), _TMA_WORK, rates.columns_work
        work = works[store.by] + _TMA_WORK * (problem.out.dtype.itemsize > 2)
        d_work = _D_WORK if store.reads_ahead else _AWAITED_D_WORK
        work += (d_work * len(problem.ds) + _EPILOGUE_WORK * cost(problem.epilogue)) / tiling.arithmetic.reals
    columns = min(tile.tile_columns, problem.columns * tiling.arithmetic.reals + 63)  # chunks past the edge are skipped
    sums = min(tile.tile_rows, tiling.lines + 63) * columns
    return rates.tile_cycles + sums * work / (_CONSUMER_STORED_SUMS if tile.ping_pong else _STORED_SUMS)


def _memory_cycles(tiling: Tiling, store: Store, rates: Rates) -> float:
    out, traffic = tiling.problem.out, tiling.operands.traffic
    narrow = store.chunk_columns * out.dtype.itemsize < 128 and store.chunk_columns < out.shape[-1]
    penalty = _NARROW_PENALTY * narrow
    if store.by is StoreBy.COLUMNS:  # twice that where a residue leaves holes
        penalty = rates.columns_penalty * (1 + (not out.is_dense(-2)))
    found = traffic.out * (1 + penalty)
    for once, readers in ((traffic.x, tiling.across), (traffic.w, tiling.down)):
        found += once * (1 + rates.reread_share * min(readers - 1, 3))
    groups_in_line = max(128 / (out.shape[-1] * out.dtype.itemsize), 1) if tiling.interleaved else 1
    return found / tiling.target.memory_rate * (1 + rates.interleaved_penalty * (groups_in_line - 1))


def _passes_cycles(tiling: Tiling, rates: Rates) -> float:
    """Of the launches before and after."""
    operands, problem, parts = tiling.operands, tiling.problem, tiling.tile.parts
    starting = len(operands.packing) * rates.packing_cycles + len(operands.empty_sums) * LAUNCH_CYCLES
    moving = (
        rates.packing_slowness * operands.traffic.packing + operands.traffic.empty_sums
    ) / tiling.target.memory_rate
    scattered = problem.out.size if parts > 1 and not problem.out.is_dense(-1) else 0
    return starting + moving + split.reducer_cycles(problem, parts, tiling.target) + rates.scattering_cycles * scattered


def cycles(tilings: Sequence[Tiling]) -> float:
    """The products of a launch differ only in their taps and, a little, in their rows. The first has the most taps."""
    tiling = tilings[0]
    tile, processors = tiling.tile, tiling.target.sms
    rates = CONVOLUTION if tiling.problem.windows or tiling.interleaved else GEMM
    tiles = sum(each.tiles for each in tilings)
    waves = ceil_div(tiles * tile.cluster, processors)
    store = tiling.store(Output.of(tiling.problem))
    each_round = _round_cycles(tiling, store, tiles * tile.cluster / (waves * processors), rates)
    main = each_round * sum(each.part_rounds * each.tiles for each in tilings) / tiles
    epilogue = _epilogue_cycles(tiling, store, rates)
    following = max(main, (main + epilogue) / 2) if tile.ping_pong else main + epilogue
    computing = each_round * tiling.part_rounds + epilogue + (waves - 1) * following
    setup = LAUNCH_CYCLES + rates.start_cycles + rates.cluster_cycles * (tile.cluster - 1)
    setup += rates.tail_share * tiling.operands.traffic.out / tiling.target.memory_rate / waves
    return setup + _passes_cycles(tiling, rates) + overlapped(computing, _memory_cycles(tiling, store, rates))
