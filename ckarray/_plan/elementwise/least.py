"""Pointwise work of whose rows the least values are kept (cuda_src/kernels/select_least.cu)."""

import math

from ..._problem.dtypes import INT32, INT64
from ..._problem.elementwise import Elementwise, Reducing
from ..._problem.program import Node, Program
from ..._problem.views import View
from ..arguments import INDEX_LIMIT, Record, config_struct, divisor, index_type, launch
from ..family import MAX_BLOCKS, ceil_div
from ..steps import Address, Step
from ..target import Target
from ..workspace import Workspace
from .values import ElementwiseFamily, grouped, in_flight_of

_THREADS = 128
_THREADS_PER_SM = 1024  # that keep memory busy
_LEAST_SHRINKING = 8  # a part has so many columns for each that it keeps
_INSERT_CYCLES = 0.17  # of an SM, for a thread's value and a place of the sort
_MOST_INSERTS = 64  # of the unrolled loop: a place of the sort, for each value in flight

_RANKED = 256  # columns of a part that a block ranks, each in a thread
_RANK_CYCLES = 0.17  # of an SM, for a pair of values: a dozen instructions at half rate
_STEP_CYCLES, _PLACE_CYCLES = 60, 15  # of a lone warp that inserts: for a value, and for each place of the sort


def joining(problem: Elementwise, values: View, positions: View, target: Target, workspace: Workspace) -> list[Step]:
    """Finishes `problem` from candidates, which lie along the last axis. An empty place is as `Least` leaves it."""
    program = Program((Node("array", values.dtype, (0,)), Node("array", positions.dtype, (1,))), (-2, -1))
    reducing = Reducing("least", (values.ndim - 1,))
    joined = Elementwise.of(values.shape, (values, positions), program, problem.outs, reducing)
    return LeastFamily(joined, target).steps(workspace)


class LeastFamily(ElementwiseFamily):
    ops = ("least",)

    def _ranks(self) -> bool:
        """Ranking is far more work than insertion, but few rows would leave that to a few threads, in long chains."""
        problem, count = self.problem, self.problem.out.shape[-1]
        inserting = problem.terms / self._inserted_parts() * (_STEP_CYCLES + count * _PLACE_CYCLES)
        shrinking = math.log(max(problem.terms / count, 2))
        launches = math.ceil(shrinking / math.log(_LEAST_SHRINKING)) - math.ceil(shrinking / math.log(_RANKED / count))
        return self._ranking_cycles() < inserting / 2 + launches * self.target.launch_cycles

    def _ranking_cycles(self) -> float:
        problem, parts = self.problem, ceil_div(self.problem.terms, _RANKED)
        blocks = problem.out.size // problem.out.shape[-1] * parts
        return ceil_div(blocks, self.target.sms) * _RANKED * problem.terms / parts * _RANK_CYCLES

    def _inserted_parts(self) -> int:
        columns, count = self.problem.terms, self.problem.out.shape[-1]
        filling = ceil_div(_THREADS_PER_SM * self.target.sms, self.problem.out.size // count)
        return max(min(filling, columns // (_LEAST_SHRINKING * count)), 1)

    def cycles(self) -> float:
        """In random order a thread's n-th value is inserted with a chance of count / n, and its warp waits."""
        problem, target, count = self.problem, self.target, self.problem.out.shape[-1]
        if self._ranks():
            return super().cycles() + self._ranking_cycles()
        busy = min(target.lanes * count * self._inserted_parts() / problem.terms, 1)
        inserting = problem.x.size * busy * (1 - math.log(busy)) * count * _INSERT_CYCLES
        return super().cycles() + inserting / target.sms

    def steps(self, workspace: Workspace) -> list[Step]:
        problem = self.problem
        assert problem.reducing
        (*leading, count), columns, results = problem.out.shape, problem.terms, self.unstored()
        kept = [axis for axis in range(problem.x.ndim) if axis not in problem.reducing.axes]
        rows = problem.out.size // count
        arrays, _ = grouped((*results, *problem.ds), kept, problem.reducing.axes)
        ranks = self._ranks()
        parts, threads = (ceil_div(columns, _RANKED), _RANKED) if ranks else (self._inserted_parts(), _THREADS)
        integer = results[1].dtype if results[1:] else INT32 if columns < INDEX_LIMIT else INT64
        outs, after = problem.outs, list[Step]()
        if parts > 1:
            outs = tuple(workspace.array(dtype, (*leading, count * parts)) for dtype in (problem.x.dtype, integer))
            after = joining(problem, outs[0], outs[1], self.target, workspace)

        sink, in_flight = self.sink(arrays, 0), min(in_flight_of(problem.ds, 1), _MOST_INSERTS // count)
        index = index_type(arrays, (), rows * parts, columns + (threads if ranks else in_flight) * parts)
        source = config_struct(
            ["tile/numbers.cuh"],
            Index=index,
            Value=problem.x.dtype,
            Integer=integer,
            Position=outs[1].dtype if outs[1:] else INT64,
            has_positions=len(outs) > 1,
            ranks=ranks,
            threads=threads,
            in_flight=in_flight,
            count=count,
        )
        arguments: Record = {
            "values": Address.of(outs[0]),
            "positions": Address.of(outs[-1]),
            "owners": rows * parts,
            "parts": divisor(parts),
            "result": sink.record(),
        }
        source += sink.declaration(index, 1)
        blocks = min(ceil_div(rows * parts, 1 if ranks else threads), MAX_BLOCKS)
        summary = f"the least {count}{' by rank' * ranks}, split {parts}"
        return [launch("select_least", source, arguments, blocks=blocks, threads=threads, summary=summary), *after]
