"""Split sums: the parts go to a workspace in the accumulator's type, and one reducer adds them and ends the call."""

from collections.abc import Iterator
from dataclasses import dataclass

from .._problem.problems import Problem, Product
from .._problem.program import Program
from .._problem.views import View
from .arguments import Axes, config_struct, index_type, only
from .family import LAUNCH_CYCLES, MAX_BLOCKS, Config, ceil_div, round_up
from .output import Output
from .steps import Address, Kernel, Launch, Step
from .target import Target
from .workspace import Workspace

_LANES = {1: 128, 4: 32, 16: 16, 64: 8}  # the vectors of a block, by the threads that share one
_IN_FLIGHT = 8  # parts that a thread loads at once
_BUSY_THREADS = 1 << 16  # enough to hide the loads' latency without sharing any further
_MOST_UNSPLIT_TAPS = 1 << 14  # up to here a filter of one channel takes no memory but its result
_MOST_GRADIENT_OUTPUTS = 1024
_MOST_PART_BYTES = 32 << 20  # more would no longer stay in L2 until the reducer reads it
# The cost model: to start the reducer, for each of a thread's parts, and the bytes that a processor writes and reads
# back in a cycle.
_REDUCER_CYCLES = 7020
_PART_CYCLES = 30
_PART_BYTES = 5.83


def _width(problem: Product) -> int:
    """The columns of a vector."""
    return problem.columns if problem.columns <= 2 else 4


def _vectors(problem: Product) -> int:
    return problem.batches * problem.rows * ceil_div(problem.columns, _width(problem))


def _part_bytes(problem: Product) -> int:
    return _vectors(problem) * _width(problem) * problem.accumulator.itemsize


def _sharers(vectors: int, parts: int) -> int:
    enough = (count for count in _LANES if count * _IN_FLIGHT >= parts or count * vectors >= _BUSY_THREADS)
    return next(enough, max(_LANES))


def _is_short_filter(problem: Product) -> bool:
    """A weight gradient over one image has one channel too, but few outputs, and more taps than that."""
    is_gradient = problem.pixels <= _MOST_GRADIENT_OUTPUTS and problem.taps > problem.pixels
    return bool(problem.windows) and problem.channels == 1 and problem.taps <= _MOST_UNSPLIT_TAPS and not is_gradient


def part_counts(problem: Product, rounds: int, tiles: int, slots: int) -> set[int]:
    """The splits worth scoring, for a sum of `rounds` indivisible steps and a card that runs `slots` tiles at once."""
    most = max(1, min(rounds, _MOST_PART_BYTES // _part_bytes(problem)))
    wanted = [1, 2, 3, 4, slots // tiles // 2, slots // tiles, 2 * slots // tiles]
    if problem.k_batch or _is_short_filter(problem):
        wanted = [problem.k_batch or 1]
    return {ceil_div(rounds, ceil_div(rounds, min(max(count, 1), most))) for count in wanted}


def reducer_cycles(problem: Product, parts: int, target: Target) -> float:
    if parts == 1:
        return 0
    waiting = _PART_CYCLES * parts / _sharers(_vectors(problem), parts)
    return _REDUCER_CYCLES + waiting + parts * _part_bytes(problem) / (_PART_BYTES * target.processors)


def split_output(problem: Product, parts: int, workspace: Workspace) -> tuple[Output, list[Step]]:
    """Where a kernel puts its sums, with the part as the first axis of the layers, and the steps that must follow."""
    if parts == 1:
        return Output.of(problem), []
    shape = (parts, problem.batches, problem.rows, round_up(problem.columns, _width(problem)))
    sums = workspace.array(problem.accumulator, shape)
    return Output((sums,), 2, problem.accumulator, Program.identity(problem.accumulator)), [_reducer(problem, sums)]


def _reducer(problem: Product, sums: View) -> Launch:
    parts, layers, rows, columns = sums.shape
    output, width, vectors = Output.of(problem), _width(problem), _vectors(problem)
    index, sharers = index_type(output.arrays), _sharers(vectors, parts)
    lanes = _LANES[sharers]
    axes = Axes((layers, rows, columns // width), [only(0, 1, 3), only(1, 1, 3), only(2, width, 3)])
    config = config_struct(
        ["tile/axes.cuh"], Index=index, vector_rank=axes.rank, lanes=lanes, sharers=sharers, in_flight=_IN_FLIGHT
    )
    return Launch(
        Kernel("reduce_parts", config + output.declaration(index, width)),
        blocks=min(ceil_div(vectors, lanes), MAX_BLOCKS),
        threads=lanes * sharers,
        arguments=(Address.of(sums) if parts else 0, parts, vectors, *axes.words, *output.arguments()),
        shared_bytes=lanes * sharers * width * sums.dtype.itemsize * (sharers > 1),
        summary=f"adds {parts} parts and runs the epilogue",
    )


@dataclass(frozen=True)
class EmptySum(Config):
    """A sum of no terms is the reducer with no parts."""

    route = "the epilogue alone"

    def cycles(self, problem: Product, target: Target) -> float:
        return LAUNCH_CYCLES + target.memory_cycles(problem.out, *problem.ds)

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        return split_output(problem, 0, workspace)[1]


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if isinstance(problem, Product) and not problem.depth:
        yield EmptySum()
