"""Pointwise work whose values are summed or compared along some axes (cuda_src/kernels/reduce.cu)."""

import math
from dataclasses import replace

import numpy as np

from ..._problem import dtypes
from ..._problem.dtypes import INT32, INT64
from ..._problem.elementwise import Elementwise, Reducing
from ..._problem.program import Node, Program
from ..._problem.reductions import ROWS, SPREADS
from ..._problem.views import View, contiguous_strides
from ..arguments import INDEX_LIMIT, Axes, Record, config_struct, divisor, index_type, launch
from ..family import MAX_BLOCKS, ceil_div, round_up
from ..reduction import Reduction
from ..steps import Address, Step
from ..target import Target
from ..workspace import Workspace
from .values import THREADS, ElementwiseFamily, grouped, in_flight_of, width_of

_THREAD_BITS = 8
_LINE_BITS = 5  # a warp's worth of owners lie side by side
_LEAST_TERMS, _LEAST_PART_TERMS = 8, 16  # of a thread, before more threads share an owner, and before more blocks do
_MOST_TERMS = 1024  # that one thread adds in a chain
_BLOCKS_PER_SM = 8  # that keep memory busy
_MOST_KEPT_BYTES = 64  # of a thread's partial results


def reduction_of(problem: Elementwise) -> Reduction:
    assert problem.reducing
    op, _, ddof = problem.reducing
    row, element = ROWS[op], problem.x.dtype
    value = problem.accumulator if row.degree else element
    integer = INT32 if problem.terms < INDEX_LIMIT else INT64
    if op in SPREADS:
        real = dtypes.arithmetic(dtypes.REAL, dtypes.is_wide(value))
        return Reduction(row, element, value, real, options=(int(op == "std"), ddof))
    return Reduction(row, element, value, value, integer, indexed=bool(problem.more_outs))


def joining(
    problem: Elementwise, partials: View, target: Target, workspace: Workspace, outs: tuple[View, ...] = ()
) -> list[Step]:
    """Finishes `problem` from its partial results, whose first axis is of parts and whose others are the result's.

    `outs` stand in for the problem's own.
    """
    assert problem.reducing
    program, reducing = Program((Node("array", partials.dtype, (0,)),)), Reducing(problem.reducing.op, (0,))
    joined = Elementwise.of(partials.shape, (partials,), program, outs or problem.outs, reducing)
    return ReducedFamily(joined, target).launches(problem, workspace)


def destination(problem: Elementwise, values: View, position_step: int = 1) -> Record:
    """A `ReducedResults`. `values` are the problem's own, or partial ones."""
    indices = Address.of(problem.outs[-1])
    return {"values": Address.of(values), "indices": indices, "count": problem.terms, "position_step": position_step}


class ReducedFamily(ElementwiseFamily):
    ops = ("sum", "mean", "var", "std", "min", "max")

    def steps(self, workspace: Workspace) -> list[Step]:
        return self.launches(self.problem, workspace)

    def _arranged(self) -> tuple[list[View], int, bool]:
        """The results' places in elements, then the sink's arrays; their batch rank; whether the columns are kept."""
        problem, shape = self.problem, self.problem.x.shape
        assert problem.reducing
        reduced = [*problem.reducing.axes]
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        steps = dict(zip(kept, contiguous_strides(problem.out.shape, 1), strict=True))
        places = replace(problem.x, strides=tuple(steps.get(axis, 0) for axis in range(len(shape))))
        largest = max(problem.ds, key=lambda d: d.distinct_size * d.dtype.itemsize, default=problem.x)
        distances = [(shape[axis] > 1 and abs(stride)) or math.inf for axis, stride in enumerate(largest.strides)]
        kept.sort(key=lambda axis: -distances[axis])
        if not problem.more_outs:  # a position counts in C order
            reduced.sort(key=lambda axis: -distances[axis])
        views = places, *self.unstored(), *problem.ds
        if kept and distances[kept[-1]] < min((distances[axis] for axis in reduced), default=math.inf):
            arrays, (batch_rank, row_rank) = grouped(views, kept, reduced)
            order = *range(batch_rank - 1), *range(batch_rank, batch_rank + row_rank), batch_rank - 1
            return [view.arranged(order) for view in arrays], batch_rank - 1, True
        arrays, (batch_rank, _) = grouped(views, kept, reduced)
        return arrays, batch_rank, False

    def launches(self, whole: Elementwise, workspace: Workspace, first_position: int = 0) -> list[Step]:
        """This problem is `whole`, or a run of its terms. Its x and its out may each be of whole's partial results."""
        problem, reduction, is_resumed = self.problem, reduction_of(whole), self.problem.x.dtype.type is np.void
        (places, *arrays), batch_rank, keeps_columns = self._arranged()
        width = 1 if is_resumed else min(width_of(arrays), max(_MOST_KEPT_BYTES // reduction.partial_bytes, 1))
        sink, row_vectors = self.sink(arrays, batch_rank), places.shape[-1] // width
        owners = problem.out.size // (width if keeps_columns else 1)
        terms = problem.terms // (1 if keeps_columns else width)

        sharer_bits = min((terms // _LEAST_TERMS).bit_length(), _THREAD_BITS)
        if keeps_columns:
            sharer_bits = min(sharer_bits, _THREAD_BITS - min((owners - 1).bit_length(), _LINE_BITS))
        sharers, bands = 1 << sharer_bits, ceil_div(owners, THREADS >> sharer_bits)
        filling = min(_BLOCKS_PER_SM * self.target.sms // bands, terms // (sharers * _LEAST_PART_TERMS))
        parts = max(filling, ceil_div(terms, sharers * _MOST_TERMS), 1)
        part_terms = round_up(ceil_div(terms, parts), sharers) or 1
        parts = ceil_div(terms, part_terms) or 1
        values, after = problem.out, list[Step]()
        if parts > 1:
            values = workspace.array(reduction.partial, (parts, *problem.out.shape))
            after = joining(whole, values, self.target, workspace, problem.outs)

        index = index_type(arrays, (), parts * problem.out.size, terms + part_terms)
        batch_places = Axes(places.shape[:batch_rank], [places.strides[:batch_rank]])
        # A thread computes all that it has in flight, even past the last term.
        in_flight = min(in_flight_of(problem.ds, width), 1 << max(terms - 1, 1).bit_length())
        gives_partials = values.dtype.type is np.void
        source = reduction.declaration(is_resumed, gives_partials) + config_struct(
            [],
            Index=index,
            Out="Partial" if gives_partials else values.dtype,
            in_flight=in_flight,
            keeps_columns=keeps_columns,
            has_rows=places.ndim > batch_rank + 1,
            is_indexed=reduction.indexed,
            is_resumed=is_resumed,
            batch_rank=batch_places.rank,
        )
        arguments: Record = {
            "destination": destination(whole, values),
            "tiles": bands * parts,
            "owners": owners,
            "terms": terms,
            "part_terms": part_terms,
            "sharer_bits": sharer_bits,
            "part_step": problem.out.size,
            "column_step": places.strides[-1],
            "first_position": first_position,
            "parts": divisor(parts),
            "row_vectors": divisor(row_vectors or 1),
            "batch_places": batch_places,
            "result": sink.record(),
        }
        summary = f"{'joins the parts' if is_resumed else f'vectors of {width}'}, split {parts}"
        source, blocks = source + sink.declaration(index, width), min(bands * parts, MAX_BLOCKS)
        return [launch("reduce", source, arguments, blocks=blocks, threads=THREADS, summary=summary), *after]
