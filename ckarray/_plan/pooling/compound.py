"""Sliding windows as several passes, each of which the search plans as a problem of its own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ..._problem.pooling import Unpooling
from ..._problem.problems import Problem, Window
from ..._problem.views import VECTOR_BYTES, memory_order
from .. import search
from ..family import Config, Fit, OneWay, ceil_div
from ..pool_pass import Pass, copies, identity, overlap
from ..search import Families, Scored
from ..steps import Address, Step
from ..target import Target
from ..workspace import Workspace
from .direct import RunFamily, ThreadFamily
from .family import PassFamily, access_cycles
from .gradient import GatherFamily
from .grid import Grid, tiles
from .group import GroupFamily, SplitGroupFamily
from .sliding import SlidingFamily

# How often windows must read each element before they count as sliding, and may take a temporary.
_LEAST_SLIDING_OVERLAP, _LEAST_STRIDED_OVERLAP = 16, 64
_TILED_TAPS = 32  # along each of two axes: up to here a tile fits any card, and one pass beats two
_RUN = 8


def _best(families: Families, problem: Problem, target: Target) -> Scored:
    chosen = search.best(families, problem, target)
    assert chosen, "a thread or a group takes any window"
    return chosen


def _steps(families: Families, problem: Problem, target: Target, workspace: Workspace) -> list[Step]:
    with workspace.scratch():
        return _best(families, problem, target).fit.steps(workspace)


@dataclass(frozen=True)
class ByAxes(Config):
    """The later axes go first, because the first among equals is the first in C order."""

    route = "pooling, in passes over its axes"

    cut: int  # the windows before it wait for the second pass


class ByAxesFamily(PassFamily[ByAxes]):
    @staticmethod
    def takes(problem: Pass) -> bool:
        windows = problem.windows
        is_tiled = len(windows) == 2 and max(w.taps for w in windows) <= _TILED_TAPS and SlidingFamily.takes(problem)
        least = _LEAST_STRIDED_OVERLAP if any(w.stride > 1 for w in windows) else _LEAST_SLIDING_OVERLAP
        return len(windows) > 1 and not is_tiled and math.prod(map(overlap, windows)) > least

    def configs(self) -> Iterator[ByAxes]:
        return map(ByAxes, range(1, len(self.problem.windows)))

    def fits(self, config: ByAxes) -> Iterator[Fit]:
        x, out, cut = self.problem.x, self.problem.out, self.problem.batch_rank + config.cut
        if cut < x.ndim and 0 < math.prod(x.shape[:cut] + out.shape[cut:]) <= max(x.size, out.size):
            yield ByAxesFit(config, self.problem, self.target)


@dataclass
class ByAxesFit(Fit):
    config: ByAxes
    problem: Pass
    target: Target

    def _passes(self, problem: Pass, workspace: Workspace) -> list[tuple[Families, Pass]]:
        cut, axes = self.config.cut, range(problem.x.ndim)
        first = problem.into_partials(problem.windows[cut:], workspace)
        waiting = axes[problem.batch_rank : problem.batch_rank + cut]
        order = [*(axis for axis in axes if axis not in waiting), *waiting]
        second = replace(problem, x=first.out).arranged(order, problem.windows[:cut])
        return [(_ALL_AXES_AT_ONCE, first.simplified()), (POOLING, second.simplified())]

    def cycles(self) -> float:
        return sum(_best(*each, self.target).cycles for each in self._passes(self.problem, Workspace()))

    def steps(self, workspace: Workspace) -> list[Step]:
        steps = []
        # Where x is a temporary already, a second whole one would leave no room for a long window's own.
        for half in self.problem.halves() if self.problem.takes_partials else [self.problem]:
            with workspace.scratch():
                for each in self._passes(half, workspace):
                    steps += _steps(*each, self.target, workspace)
        return steps


@dataclass(frozen=True)
class LongWindow(Config):
    """One pass reduces whole runs of x, and a window `_RUN` times shorter slides over those (pool_long.cu)."""

    route = "pooling, a long sliding window"


class LongWindowFamily(PassFamily[Config], OneWay):
    config = LongWindow()

    def __init__(self, problem: Pass, target: Target) -> None:
        super().__init__(problem, target)
        self.earlier = self._earlier_passes(Workspace())
        width, lanes = problem.lanes(VECTOR_BYTES * problem.x.dtype.itemsize // max(problem.reduction.partial_bytes, 2))
        self.width, self.lanes = (width, lanes) if lanes is None or self.earlier[1].out.is_dense(lanes) else (1, None)

    @staticmethod
    def takes(problem: Pass) -> bool:
        window, *others = problem.windows
        slides = window.stride == window.dilation == 1 and window.taps >= 8 * _RUN and window.outputs > _RUN
        runs = ceil_div(window.outputs, _RUN) + window.taps // _RUN - 1
        return slides and not others and runs <= window.length

    def _earlier_passes(self, workspace: Workspace) -> tuple[Pass, Pass]:
        """The first gives each run's total, and the second what the windows of a run share."""
        (window,) = self.problem.windows
        runs, whole = ceil_div(window.outputs, _RUN), window.taps // _RUN - 1
        totals = self.problem.into_partials([replace(window, taps=_RUN, stride=_RUN, outputs=runs + whole)], workspace)
        # The last kernel adds the batch's share of an index.
        totals = replace(totals, index_strides=(*[0] * totals.batch_rank, totals.index_strides[-1]))
        later = totals.out.cut(totals.out.ndim - 1, slice(1, runs + whole))
        return totals, replace(totals, x=later).into_partials([Window(runs + whole - 1, whole, runs)], workspace)

    def cycles(self) -> float:
        problem, width, rates, (window,) = self.problem, self.width, self.rates, self.problem.windows
        reads = 2 * _RUN + window.taps % _RUN
        # The bytes of each array's access, and those between neighbouring threads.
        sizes = [(width * view.dtype.itemsize, _RUN if view.is_dense(-1) else 1) for view in problem.views]
        (size, gap), *stores = ((size, size * apart) for size, apart in sizes)
        joins = (reads + _RUN) * width * problem.reduction.join_instructions(width)
        writes = _RUN * self.write_instructions(width)
        return sum(_best(POOLING, each, self.target).cycles for each in self.earlier) + self.thread_cycles(
            problem.out.size // (window.outputs * width) * ceil_div(window.outputs, _RUN),
            instructions=rates.gather_instructions + rates.read_instructions * reads + joins + writes,
            cache=reads * access_cycles(gap, size) + sum(self.store_cycles(_RUN, *each) for each in stores),
            trips=3,
            l2_bytes=problem.out.size * problem.x.dtype.itemsize * reads / _RUN,
        )

    def steps(self, workspace: Workspace) -> list[Step]:
        problem, (totals, middles) = self.problem, self._earlier_passes(workspace)
        steps = [step for each in (totals, middles) for step in _steps(POOLING, each, self.target, workspace)]
        last, (*strides, middle_step) = problem.x.ndim - 1, middles.out.strides
        walk = tiles(problem.x, {self.lanes: self.width, last: _RUN})
        grid = Grid(problem, walk, self.width, [self.lanes], {"lane": self.lanes, "window": last}, [*strides, 0])
        grid.guard_last_axis()
        middle_end = problem.taps // _RUN * _RUN
        grid.arguments |= {"middle": Address.of(middles.out), "middle_step": middle_step, "middle_end": middle_end}
        return [*steps, grid.launch("pool_long", f"width {self.width}", run=_RUN)]


@dataclass(frozen=True)
class AsPooling(Config):
    """A sliding sum is its own adjoint. A divisor that varies comes first, and padding's copies are folded last."""

    route = "pooling's gradient, as a sliding sum"


class AsPoolingFamily(OneWay):
    config = AsPooling()

    def __init__(self, problem: Unpooling, target: Target) -> None:
        self.problem, self.target = problem, target

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not isinstance(problem, Unpooling) or problem.indices or any(w.stride > 1 for w in problem.windows):
            return None
        return cls(problem, target) if problem.taps > 9 else None

    def _passes(self, workspace: Workspace) -> list[tuple[Families, Problem]]:
        problem, forward = self.problem, Pass.of(self.problem.forward, self.target)
        dy, dx, total, op = problem.x, problem.out, problem.accumulator, problem.op
        plain = replace(problem.forward, x=dy, count_include_pad=True, ds=(), epilogue=None)
        before, after = [], []
        if any(forward.divisors):
            dy, op = workspace.array(total, dy.shape, memory_order(dy)), "sum"
            divided = Pass.of(replace(plain, out=dy, windows=(identity(dy.shape[-1]),)), self.target)
            before = [replace(divided, fixed_divisor=forward.fixed_divisor, divisors=forward.divisors)]
        sums, folds = [], []
        for w in problem.windows:
            if copies(w) or max(w.left, w.right) >= w.span:
                folds.append(replace(w, taps=1, dilation=1, outputs=w.left + w.length + w.right))
                w = replace(w, length=folds[-1].outputs, left=0, right=0)
            else:
                folds.append(identity(w.length))
            sums.append(Window(w.outputs, w.taps, w.length, 1, w.dilation, w.span - 1 - w.left, w.span - 1 - w.right))
        if any(w.outputs != w.length for w in folds):
            dx = workspace.array(total, (*dx.shape[: -len(sums)], *(w.outputs for w in sums)), memory_order(dx))
            after = [replace(problem, x=dx, windows=tuple(folds), op="sum")]
        else:
            plain = replace(plain, ds=problem.ds, epilogue=problem.epilogue)
        summed = Pass.of(replace(plain, x=dy, out=dx, windows=tuple(sums), op=op), self.target)
        passes: list[tuple[Families, Problem]] = [(POOLING, each.simplified()) for each in (*before, summed)]
        return passes + [((GatherFamily,), each) for each in after]

    def cycles(self) -> float:
        return sum(_best(*each, self.target).cycles for each in self._passes(Workspace()))

    def steps(self, workspace: Workspace) -> list[Step]:
        return [step for each in self._passes(workspace) for step in _steps(*each, self.target, workspace)]


_ALL_AXES_AT_ONCE: Families = (ThreadFamily, RunFamily, GroupFamily, SplitGroupFamily, SlidingFamily, LongWindowFamily)
POOLING: Families = (*_ALL_AXES_AT_ONCE, ByAxesFamily)
UNPOOLING: Families = (GatherFamily, AsPoolingFamily)
