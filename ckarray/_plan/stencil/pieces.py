"""A filter too large for shared memory, as a launch for each piece of its taps. Each adds to the sums of the last."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ..._problem.problems import Problem, Product
from ..._problem.program import Node, Program
from ..._problem.views import Shape, View, memory_order
from ..family import Config, Family, Fit, ceil_div
from ..steps import Step
from ..target import Target
from ..workspace import Workspace
from .config import Stencil
from .whole import MOST_CHANNELS, StencilFamily

_TILE_SIDE = 32  # of a typical block's outputs
_LARGE_SHARE = 0.5  # of shared memory: a filter and halo that take more leave an SM a single block
_LEAST_BYTES = 40 << 10  # of a piece and its halo, for halving it to be worth a try
_COLUMN_TAPS = 16  # pieces start so many apart along the columns, so that all are aligned alike and share kernels


@dataclass(frozen=True)
class InPieces(Config):
    route = "stencil on the halo tile, in pieces of the filter"

    config: Stencil
    counts: Shape  # of the pieces along each window


class PiecesFamily(Family[InPieces]):
    def __init__(self, problem: Product, target: Target) -> None:
        self.problem, self.target = problem, target
        steps = problem.x.strides[problem.batch_rank + 1 : -1]
        self.order = sorted(range(len(steps)), key=lambda index: -abs(steps[index]))  # the columns come last
        self._typical: dict[Shape, StencilFamily | None] = {}

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not (isinstance(problem, Product) and problem.windows and problem.x.size) or problem.is_weight_gradient:
            return None
        family = cls(problem, target)
        return family if problem.channels <= MOST_CHANNELS and family._is_large else None

    @property
    def _is_large(self) -> bool:
        return self._shared_bytes([window.taps for window in self.problem.windows]) > self._most_bytes

    @property
    def _most_bytes(self) -> float:
        return _LARGE_SHARE * self.target.shared_bytes

    def _spans(self, taps: list[int]) -> list[int]:
        """Of the windows that are a tile's rows and columns."""
        return [(taps[index] - 1) * self.problem.windows[index].dilation + 1 for index in self.order[-2:]]

    def _shared_bytes(self, taps: list[int]) -> int:
        """Roughly, for a piece with these taps."""
        halo = math.prod(_TILE_SIDE + span for span in self._spans(taps))
        return (halo + self.problem.channels * math.prod(taps)) * self.problem.accumulator.itemsize

    def _cuts(self, index: int, count: int) -> list[slice]:
        """The taps of each piece along a window, the longer pieces first."""
        taps, unit = self.problem.windows[index].taps, self._unit(index)
        shorter, longer_count = divmod(ceil_div(taps, unit), count)
        starts = (unit * (piece * shorter + min(piece, longer_count)) for piece in range(count))
        return [*itertools.starmap(slice, itertools.pairwise((*starts, taps)))]

    def _unit(self, index: int) -> int:
        return _COLUMN_TAPS if index == self.order[-1] else 1

    def _longest(self, counts: Shape) -> list[int]:
        return [
            min(ceil_div(window.taps, self._unit(index) * count) * self._unit(index), window.taps)
            for index, (window, count) in enumerate(zip(self.problem.windows, counts, strict=True))
        ]

    def _counts(self) -> Iterator[Shape]:
        """Ever smaller pieces. The columns are cut last, since pieces that differ there compile more kernels."""
        windows, counts = self.problem.windows, [1] * len(self.problem.windows)
        # The last piece along the columns keeps a whole unit, so that it stays a filter.
        most = [max(window.taps // (2 * self._unit(index) - 1), 1) for index, window in enumerate(windows)]
        while self._shared_bytes(taps := self._longest(tuple(counts))) > _LEAST_BYTES:
            *rows, columns = self._spans(taps)
            order = self.order if not rows or 4 * rows[0] > columns else [*self.order[:-2], *self.order[:-3:-1]]
            if (index := next((index for index in order if counts[index] < most[index]), None)) is None:
                return
            counts[index] = min(2 * counts[index], most[index])
            if self._shared_bytes(self._longest(tuple(counts))) <= self._most_bytes:
                yield tuple(counts)

    def typical(self, counts: Shape) -> StencilFamily | None:
        """Of the longest piece, as it runs after another."""
        if counts not in self._typical:
            sums = _sums(self.problem, Workspace())
            piece = _piece(self.problem, [slice(0, taps) for taps in self._longest(counts)], sums, False, False)
            self._typical[counts] = StencilFamily.of(piece, self.target)
        return self._typical[counts]

    def pieces(self, counts: Shape, workspace: Workspace) -> Iterator[Product]:
        sums, last = _sums(self.problem, workspace), math.prod(counts) - 1
        for place, taps in enumerate(itertools.product(*itertools.starmap(self._cuts, enumerate(counts)))):
            yield _piece(self.problem, [*taps], sums, place == 0, place == last)

    def configs(self) -> Iterator[InPieces]:
        for counts in self._counts():
            if family := self.typical(counts):
                yield from (InPieces(config, counts) for config in family.configs())

    def fits(self, config: InPieces) -> Iterator[Fit]:
        family = self.typical(config.counts)
        return (PiecesFit(config, self, fit) for fit in (family.fits(config.config) if family else ()))


@dataclass
class PiecesFit(Fit):
    config: InPieces
    family: PiecesFamily
    typical: Fit

    def cycles(self) -> float:
        return math.prod(self.config.counts) * self.typical.cycles()

    def steps(self, workspace: Workspace) -> list[Step]:
        steps: list[Step] = []
        for piece in self.family.pieces(self.config.counts, workspace):
            family = StencilFamily(piece, self.family.target)
            # The last piece has the caller's ds, whose registers may rule this kernel out.
            fit = next(family.fits(self.config.config), None) or min(family.every_fit(), key=lambda fit: fit.cycles())
            steps += fit.steps(workspace)
        return steps


def _sums(problem: Product, workspace: Workspace) -> View:
    """The result can hold them, unless it is narrower or one of ds, which any of them may turn out to be."""
    out = problem.out
    if out.dtype == problem.accumulator and not problem.ds:
        return out
    return workspace.array(problem.accumulator, out.shape, memory_order(out))


def _piece(problem: Product, taps: list[slice], sums: View, is_first: bool, is_last: bool) -> Product:
    """Its left pads may be negative, which the stencil alone allows."""
    w, windows, dtype = problem.w, [], problem.accumulator
    for axis, (window, part) in enumerate(zip(problem.windows, taps, strict=True), problem.batch_rank + 1):
        w = w.cut(axis, part)
        windows.append(replace(window, taps=part.stop - part.start, left=window.left - part.start * window.dilation))
    piece = replace(problem, w=w, windows=tuple(windows))
    if not is_last:
        piece = replace(piece, out=sums, ds=(), epilogue=Program.identity(dtype))
    if is_first:
        return piece
    head = Node("acc", dtype), Node("array", dtype, (len(piece.ds),)), Node("add", dtype, (0, 1))
    return replace(piece, ds=(*piece.ds, sums), epilogue=piece.epilogue.after(head))
