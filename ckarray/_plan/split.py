"""Split-K: the partial results go to workspace, and one reducer adds them in the accumulator's type."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._problem.problems import Fused, Problem, Product
from .._problem.program import Program
from .._problem.reductions import ROWS
from .._problem.views import View, distinct_bytes, memory_order
from .arguments import Axes, config_struct, divisor, index_type, launch, only
from .family import MAX_BLOCKS, Config, OneWay, ceil_div, round_up
from .reduction import Reduction
from .sink import Sink
from .steps import Address, Launch, Step
from .target import Target
from .workspace import Workspace

_LANES = {1: 128, 4: 32, 16: 16, 64: 8}  # the vectors of a block, by the threads that share one
_IN_FLIGHT = 8  # splits that a thread loads at once
_BUSY_THREADS = 1 << 16  # enough to hide the loads' latency without sharing any further
_MOST_UNSPLIT_TAPS = 1 << 14  # up to here a filter of one channel takes no memory but its result
_FEW_OUTPUTS = 1024
_FEW_K_TILES = 16  # of a block: with fewer, less work for the reducer may be worth idle SMs
MOST_PARTIAL_BYTES = 32 << 20  # more would no longer stay in L2 until the reducer reads it
_MOST_LARGE_SPLITS = 16  # of a symmetric product, whose partial results may be larger


def _width(problem: Fused) -> int:
    """The columns of a vector."""
    return problem.columns if problem.columns <= 2 else 4


def _vectors(problem: Fused) -> int:
    return problem.batches * problem.rows * ceil_div(problem.columns, _width(problem))


def _partial_bytes(problem: Fused) -> int:
    return problem.batches * problem.rows * round_up(problem.columns, _width(problem)) * problem.accumulator.itemsize


def _sharers(vectors: int, splits: int) -> int:
    enough = (count for count in _LANES if count * _IN_FLIGHT >= splits or count * vectors >= _BUSY_THREADS)
    return next(enough, max(_LANES))


def _is_short_filter(problem: Product) -> bool:
    """With few outputs and more taps than that, only a split can fill the card."""
    if not problem.windows or problem.channels > 1 or problem.is_weight_gradient:
        return False
    return problem.taps <= _MOST_UNSPLIT_TAPS and not problem.pixels < min(problem.taps, _FEW_OUTPUTS + 1)


def split_counts(problem: Product, k_tiles: int, tiles: int, slots: int) -> list[int]:
    """The splits worth scoring, for a main loop of `k_tiles` iterations and a card that runs `slots` tiles at once."""
    most = max(1, min(k_tiles, MOST_PARTIAL_BYTES // _partial_bytes(problem)))
    wanted = [1, 2, 3, 4, slots // tiles // 2, slots // tiles, 2 * slots // tiles]
    if problem.is_symmetric:  # its sum is often so long that full waves are worth partial results beyond L2
        large = min(k_tiles, _MOST_LARGE_SPLITS, problem.x.stored_bytes // 2 // _partial_bytes(problem))
        for limit in large // 2, large:
            wanted.append(min(range(1, limit + 1), key=lambda count: ceil_div(count * tiles, slots) / count, default=1))
        most = max(most, large)
    if problem.k_batch or _is_short_filter(problem):
        wanted = [problem.k_batch or 1]
    return [*_even_splits(k_tiles, min(most, max(wanted)), *wanted)]


@functools.lru_cache(maxsize=2048)
def _even_splits(k_tiles: int, most: int, *wanted: int) -> tuple[int, ...]:
    """The counts nearest to those wanted that leave no split empty."""
    return tuple(sorted({ceil_div(k_tiles, ceil_div(k_tiles, min(max(count, 1), most))) for count in wanted}))


def filling_split_counts(problem: Product, k_tiles: int, tiles: int, slots: int) -> list[int]:
    """Fewer of those, for a small result: the ones that fill the card, up to the first that fills its last wave."""
    counts = split_counts(problem, k_tiles, tiles, slots)
    last = next((count for count in counts if -count * tiles % slots <= slots // 8), counts[-1])
    return [n for n in counts if n < last and (3 * n * tiles > 2 * slots or k_tiles < _FEW_K_TILES * n)] + [last]


def reducer_cycles(problem: Product, splits: int, target: Target) -> float:
    if splits == 1:
        return 0
    rates = target.rates["split_k"]
    waiting = rates.split_cycles * splits / _sharers(_vectors(problem), splits)
    return rates.reducer_cycles + waiting + splits * _partial_bytes(problem) / (rates.partial_bytes * target.sms)


def split_sink(problem: Product, splits: int, workspace: Workspace) -> tuple[Sink, list[Step]]:
    """Where a kernel puts its sums, with the split as the first axis of the batches, and the steps that must follow."""
    if splits == 1:
        return Sink.of(problem), []
    shape = (splits, problem.batches, problem.rows, round_up(problem.columns, _width(problem)))
    sums = workspace.array(problem.accumulator, shape)
    return Sink((sums,), 2, problem.accumulator, Program.identity(problem.accumulator)), [_reducer(problem, sums)]


def partial_results(problem: Fused, count: int, dtype: np.dtype, workspace: Workspace) -> View:
    """For products that `joiner` then adds: so many arrays of the result's shape, laid out as it is."""
    order, shape = memory_order(problem.out), [*problem.out.shape]
    shape[order[-1]] = round_up(shape[order[-1]], _width(_in_memory_order(problem)))
    padded = workspace.array(dtype, (count, *shape), [0, *(axis + 1 for axis in order)])
    return replace(padded, shape=(count, *problem.out.shape))


def joining_cycles(problem: Fused, partials: View, target: Target) -> float:
    moved = distinct_bytes(partials, problem.out, *problem.ds)
    return target.rates["split_k"].reducer_cycles + moved / target.memory_rate


def joiner(problem: Fused, partials: View, shifts: Sequence[int] = (0,), made_for: Fused | None = None) -> Launch:
    """The partial results fall into equal runs, one for each of `shifts`: the bits by which integers move up."""
    return _reducer(_in_memory_order(problem, made_for), partials, shifts)


def _in_memory_order(problem: Fused, model: Fused | None = None) -> Fused:
    out, *ds = (view.arranged(memory_order((model or problem).out)) for view in (problem.out, *problem.ds))
    return replace(problem, out=out, ds=tuple(ds))


def _reducer(problem: Fused, sums: View, shifts: Sequence[int] = (0,)) -> Launch:
    splits, accumulator = sums.shape[0], problem.accumulator
    sink, width, vectors = Sink.of(problem), _width(problem), _vectors(problem)
    index, sharers = index_type(sink.arrays), _sharers(vectors, splits)
    lanes, reduction = _LANES[sharers], Reduction(ROWS["sum"], sums.dtype, accumulator, accumulator)
    lengths = problem.batches, problem.rows, ceil_div(problem.columns, width)
    axes = Axes(lengths, [only(0, 1, 3), only(1, 1, 3), only(2, width, 3)])
    config = config_struct(
        ["tile/axes.cuh"],
        Index=index,
        vector_rank=axes.rank,
        lanes=lanes,
        sharers=sharers,
        in_flight=_IN_FLIGHT,
        shifts=len(shifts),
    )
    return launch(
        "reduce_splits",
        config + reduction.declaration() + sink.declaration(index, width),
        {
            "partials": Address.of(sums) if splits else 0,
            "splits": splits,
            "vectors": vectors,
            "splits_per_shift": divisor(max(splits // len(shifts), 1)),
            "shifts": shifts,
            "vector_axes": axes,
            "result": sink.record(),
        },
        blocks=min(ceil_div(vectors, lanes), MAX_BLOCKS),
        threads=lanes * sharers,
        shared_bytes=lanes * sharers * width * accumulator.itemsize * (sharers > 1),
        summary=f"adds {splits} splits and runs the epilogue",
    )


@dataclass(frozen=True)
class EmptySum(Config):
    """A sum of no terms is the reducer with no splits."""

    route = "the epilogue alone"


class EmptySumFamily(OneWay):
    config = EmptySum()

    def __init__(self, problem: Product, target: Target) -> None:
        self.problem, self.target = problem, target

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        return cls(problem, target) if isinstance(problem, Product) and not problem.depth else None

    def cycles(self) -> float:
        return self.target.launch_cycles + self.target.memory_cycles(self.problem.out, *self.problem.ds)

    def steps(self, workspace: Workspace) -> list[Step]:
        return split_sink(self.problem, 0, workspace)[1]
