"""A convolution of many channels into a few, with taps in the columns that its filters would leave idle.

Each tap of the first axes counts as a filter of its own. An overlap-add then shifts their sums into place.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from .._problem.overlap_add import Overlaps
from .._problem.problems import Problem, Product, Window
from .._problem.program import Program
from .._problem.views import View, memory_order
from .copy_view import copy
from .family import Config, Family, Fit
from .grouped import pointwise
from .overlaps import OverlapsFamily
from .search import Scored
from .steps import Step
from .target import Target
from .workspace import Workspace

_MOST_FILTERS = 16
_MOST_COLUMNS = 128
_LEAST_CHANNELS = 32
_MARGIN = 1.1  # by which it must be expected to win, since it takes a workspace and two more launches


@dataclass(frozen=True)
class TapsAsFilters(Config):
    route = "taps as filters, then overlap-add"

    axes: int
    config: Config
    family: type[Family] = field(repr=False)

    def fitted(self, product: Product, target: Target) -> Fit | None:
        family = self.family.of(product, target)
        return min(family.fits(self.config), key=lambda fit: fit.cycles(), default=None) if family else None


class FewFiltersFamily(Family[TapsAsFilters]):
    most_listed = 1

    def __init__(self, problem: Product, target: Target) -> None:
        self.problem, self.target = problem, target

    @abstractmethod
    def choose(self, problem: Problem) -> Scored:
        """The planner's kernel for a restated product."""

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if type(problem) is not Product or problem.columns > _MOST_FILTERS or problem.channels < _LEAST_CHANNELS:
            return None
        if problem.fill or problem.k_batch or problem.is_residue or problem.has_gradient_shape or not problem.x.size:
            return None
        if problem.x.dtype.itemsize <= 2 and problem.x.is_dense(-1):  # the tensor cores take it with no workspace
            return None
        return cls(problem, target) if problem.windows and problem.accumulator.kind == "f" else None

    def configs(self) -> Iterator[TapsAsFilters]:
        for axes in filter(self._can_move, range(1, len(self.problem.windows) + 1)):
            best = self.choose(self.passes(axes, Workspace())[1])
            yield TapsAsFilters(axes, best.fit.config, best.family)

    def fits(self, config: TapsAsFilters) -> Iterator[Fit]:
        if self._can_move(config.axes):
            (filters, product, overlaps), target = self.passes(config.axes, Workspace()), self.target
            others = target.launch_cycles + target.memory_cycles(filters) + OverlapsFamily(overlaps, target).cycles()
            if fit := config.fitted(product, target):
                yield FewFiltersFit(config, self, others + fit.cycles())

    def _can_move(self, axes: int) -> bool:
        problem, moved = self.problem, self.problem.windows[:axes]
        # The sums of a pixel must not take much more memory than its channels do.
        room = 2 * problem.channels * problem.x.dtype.itemsize // problem.accumulator.itemsize
        return problem.columns * math.prod(window.taps for window in moved) <= min(room, _MOST_COLUMNS) and all(
            each.stride == 1 < each.taps and each.boundary == "constant" and each.left < each.span <= each.length
            for each in moved
        )

    def passes(self, count: int, workspace: Workspace) -> tuple[View, Product, Overlaps]:
        """Where w is copied to, the product with that copy, and the sum of its shifted results."""
        problem = self.problem
        first, w, out, rank = problem.batch_rank, problem.w, problem.out, len(problem.windows)
        moved, kept = problem.windows[:count], problem.windows[count:]
        taps, stop = tuple(window.taps for window in moved), first + 1 + count

        order = *range(first), *range(first + 1, stop), first, *range(stop, w.ndim)
        filters = workspace.array(w.dtype, w.shape, order)
        columns = problem.columns * math.prod(taps)
        shape = (*w.shape[:first], columns, *[1] * count, *w.shape[stop:])
        bank = View.contiguous(filters.slot, w.dtype, shape, filters.offset)
        shape = (*problem.x.shape[:stop], *out.shape[stop:-1], columns)
        sums = workspace.array(problem.accumulator, shape, memory_order(out), pad_lines=out.is_dense(-1))
        windows = (*(pointwise(window.length) for window in moved), *kept)
        identity = Program.identity(problem.accumulator)
        product = replace(problem, w=bank, out=sums, ds=(), windows=windows, epilogue=identity, method="direct")

        for length in (*taps, *[1] * len(kept)):
            sums = sums.split(-1, length)
        overlaps = Overlaps(
            x=sums.flipped(tuple(range(first + 1 + rank, stop + rank))),
            out=out,
            ds=problem.ds,
            windows=(*map(_scattering, moved), *(pointwise(window.outputs) for window in kept)),
            accumulator=problem.accumulator,
            epilogue=problem.epilogue,
        )
        return filters, product.simplified(), overlaps


@dataclass
class FewFiltersFit(Fit):
    config: TapsAsFilters
    family: FewFiltersFamily
    total: float

    def cycles(self) -> float:
        return _MARGIN * self.total

    def steps(self, workspace: Workspace) -> list[Step]:
        family, (filters, product, overlaps) = self.family, self.family.passes(self.config.axes, workspace)
        fit = self.config.fitted(product, family.target)
        assert fit
        laying = copy(family.problem.w, filters, "lays the taps out as filters")
        return [laying, *fit.steps(workspace), *OverlapsFamily(overlaps, family.target).steps(workspace)]


def _scattering(window: Window) -> Window:
    """The one whose adjoint this is, if the taps run backward."""
    return Window(window.outputs, window.taps, window.length, 1, window.dilation, window.span - 1 - window.left)
