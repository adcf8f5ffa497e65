"""Reduced GEMMs whose matrices are too large to store, as pieces that use the same workspace in turn."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from ..._problem.chain import BODY_RESULT, Chain
from ..._problem.elementwise import Elementwise
from ..._problem.problems import Problem, Product
from ..._problem.views import View, contiguous_strides
from ..elementwise.reduced import ReducedFamily, joining, reduction_of
from ..family import Config, OneWay, ceil_div
from ..pieces import even_length
from ..search import Scored
from ..steps import WORKSPACE, Address, Launch, Step, TensorMap
from ..target import Target
from ..workspace import Workspace

PIECE_BYTES = 256 << 20  # of the matrices. Against so many, a piece's launches and last waves cost little


def reduced_gemms(problem: Problem) -> tuple[Product, ...]:
    """The bodies of a chain that reduces, if all are GEMMs with the chain's own axes."""
    if (
        not (isinstance(problem, Chain) and problem.reducing and problem.x.size and problem.out.size)
        or problem.prologue
    ):
        return ()
    for body in problem.bodies:
        if type(body) is not Product or body.windows or body.out.shape != problem.x.shape:
            return ()
        if not _is_in_order(body.out):
            return ()
    return cast(tuple[Product, ...], problem.bodies)


def is_too_large(problem: Problem) -> bool:
    """Whether it reduces matrices that must not be stored whole."""
    return bool(bodies := reduced_gemms(problem)) and problem.x.size > _most_elements(bodies)


def _most_elements(bodies: Sequence[Product]) -> int:
    """A piece of half an operand's size has enough rows to pay for reading that operand again."""
    nbytes = max(PIECE_BYTES, *(view.stored_bytes // 2 for body in bodies for view in (body.x, body.w)))
    return nbytes // sum(body.out.dtype.itemsize for body in bodies)


def _is_in_order(view: View) -> bool:
    steps = zip(view.shape, view.strides, contiguous_strides(view.shape, view.dtype.itemsize), strict=True)
    return all(length == 1 or stride == step for length, stride, step in steps)


def _cut(view: View, runs: Sequence[slice]) -> View:
    for axis, run in enumerate(runs):
        view = view.cut(axis, run)
    return view


def _in_own_slots(piece: Chain) -> tuple[Chain, list[View]]:
    """With each array at the start of a slot, and those arrays."""
    slots: dict[View, int] = {}

    def moved(view: View) -> View:
        slot, alignment = slots.setdefault(view, len(slots)), math.gcd(view.slot_alignment, view.offset)
        return View(slot, view.dtype, view.shape, view.strides, 0, alignment)

    out, *more_outs = map(moved, piece.outs)
    return replace(piece.with_inputs(moved), out=out, more_outs=tuple(more_outs)), [*slots]


def _moved(step: Step, arrays: Sequence[View]) -> Launch:
    """From the slots of `_in_own_slots` to its arrays."""

    def moved(argument: Any) -> Any:
        if isinstance(argument, TensorMap):
            return argument._replace(address=moved(argument.address))
        if not isinstance(argument, Address) or argument.slot == WORKSPACE:
            return argument
        return Address(arrays[argument.slot].slot, arrays[argument.slot].offset + argument.offset)

    assert isinstance(step, Launch)
    return replace(step, late=tuple([(place, moved(argument)) for place, argument in step.late]))


@dataclass(frozen=True)
class PieceByPiece(Config):
    route = "reduced in pieces"


class PiecesFamily(OneWay):
    """A piece is a run in C order of the kept axes and then the reduced ones, and has all of the last of those."""

    config: Config = PieceByPiece()

    def __init__(self, problem: Chain, target: Target) -> None:
        assert problem.reducing
        self.problem, self.target, shape = problem, target, problem.x.shape
        self.reduced = problem.reducing.axes
        self.kept = [axis for axis in range(len(shape)) if axis not in self.reduced]
        self.lengths, most_elements = [*shape], _most_elements(reduced_gemms(problem))
        for axis in [*self.kept, *self.reduced][:-1]:
            others = math.prod(self.lengths) // shape[axis]
            self.lengths[axis] = even_length(shape[axis], max(most_elements // others, 1))
        self.counts = [*map(ceil_div, shape, self.lengths)]
        self._chosen: dict[int, Scored] = {}

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        return cls(cast(Chain, problem), target) if is_too_large(problem) else None

    @abstractmethod
    def choose(self, problem: Problem, like: Scored | None) -> Scored:
        """The planner's kernel for a pass, which is that of `like` if it is legal."""

    def cycles(self) -> float:
        first = self._piece([slice(0, length) for length in self.lengths])
        cycles = sum(self.choose(each, None).cycles for each in first.passes(Workspace().array))
        return cycles * self.problem.x.size / first.x.size

    def steps(self, workspace: Workspace) -> list[Step]:
        problem, parts = self.problem, math.prod(self.counts[axis] for axis in self.reduced)
        partials = workspace.array(reduction_of(problem).partial, (parts, *problem.out.shape)) if parts > 1 else None
        positions = contiguous_strides(tuple(problem.x.shape[axis] for axis in self.reduced), 1)
        steps: list[Step] = []
        planned: dict[tuple[Chain, int], list[Step]] = {}  # thousands of pieces differ only in where they lie
        for kept in itertools.product(*map(self._runs, self.kept)):
            for part, reduced in enumerate(itertools.product(*map(self._runs, self.reduced))):
                runs = dict(zip((*self.kept, *self.reduced), (*kept, *reduced), strict=True))
                piece = self._piece([runs[axis] for axis in sorted(runs)])
                first = 0
                if partials:
                    out = _cut(partials, (slice(part, part + 1), *kept)).arranged(range(1, partials.ndim))
                    piece = replace(piece, out=out)
                if problem.more_outs:
                    first = sum(run.start * step for run, step in zip(reduced, positions, strict=True))
                piece, arrays = _in_own_slots(piece)
                if (alike := planned.get(key := (piece, first))) is None:
                    alike = planned[key] = self._steps_of(piece, first, workspace)
                steps += [_moved(step, arrays) for step in alike]
        return steps + (joining(problem, partials, self.target, workspace) if partials else [])

    def _steps_of(self, piece: Chain, first_position: int, workspace: Workspace) -> list[Step]:
        is_partial = any(self.counts[axis] > 1 for axis in self.reduced)
        with workspace.scratch():
            *products, last = piece.passes(workspace.array)
            steps = [step for place, each in enumerate(products) for step in self._planned(place, each, workspace)]
            if not is_partial:
                return steps + self._planned(len(products), last, workspace)
            assert isinstance(last, Elementwise)
            whole = replace(self.problem, out=piece.out, more_outs=piece.more_outs)  # in the piece's slots
            return steps + ReducedFamily(last, self.target).launches(whole, workspace, first_position)

    def _planned(self, place: int, problem: Problem, workspace: Workspace) -> list[Step]:
        chosen = self._chosen[place] = self.choose(problem, self._chosen.get(place))
        with workspace.scratch():
            return chosen.fit.steps(workspace)

    def _runs(self, axis: int) -> list[slice]:
        length, step = self.problem.x.shape[axis], self.lengths[axis]
        return [slice(start, min(start + step, length)) for start in range(0, length, step)]

    def _piece(self, runs: Sequence[slice]) -> Chain:
        problem, (*batches, rows, columns) = self.problem, runs
        x = _cut(problem.x, runs)
        bodies = tuple(
            replace(
                body,
                x=_cut(body.x, (*batches, rows)),
                w=_cut(body.w, (*batches, columns)),
                out=View.contiguous(BODY_RESULT, body.out.dtype, x.shape),
                ds=tuple(_cut(d, runs) for d in body.ds),
            )
            for body in cast(tuple[Product, ...], problem.bodies)
        )
        out, *more_outs = (_cut(view, [runs[axis] for axis in self.kept]) for view in problem.outs)
        ds = tuple(_cut(d, runs) for d in problem.ds)
        return replace(problem, x=x, bodies=bodies, ds=ds, out=out, more_outs=tuple(more_outs))
