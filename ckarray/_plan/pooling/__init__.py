"""The pooling family: the kernels that take a stage whole, and the two ways to cut a sliding one into passes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ..._problem.pooling import Pooling
from ..._problem.problems import Problem, Window
from ..family import Config, ceil_div
from ..steps import Address, Launch, Step
from ..target import Target
from ..workspace import Workspace
from . import direct, sliding
from .config import (
    THREADS,
    StageConfig,
    lines_touched,
    stage_of,
    store_cycles,
    thread_blocks,
    thread_cycles,
    write_cost,
)
from .stage import Move, Program, Stage, overlap

# How often windows must read each element before they count as sliding, and may take a temporary.
_LEAST_SLIDING_OVERLAP, _LEAST_STRIDED_OVERLAP = 16, 64
_RUN = 8


@lru_cache(maxsize=32)
def best(stage: Stage, target: Target, whole: bool = False) -> tuple[float, StageConfig]:
    """The fewest cycles, and the config that takes them. With `whole`, one that does not go an axis at a time."""
    configs = (config for config in stage_candidates(stage, target) if not (whole and isinstance(config, ByAxes)))
    return min(((config.stage_cycles(stage, target), config) for config in configs), key=lambda pair: pair[0])


def best_steps(stage: Stage, target: Target, workspace: Workspace, whole: bool = False) -> list[Step]:
    with workspace.scratch():
        return best(stage, target, whole)[1].stage_steps(stage, target, workspace)


@dataclass(frozen=True)
class ByAxes(StageConfig):
    """The later axes go first, because the first among equals is the first in C order."""

    route = "pooling, in passes over its axes"

    cut: int  # the windows before it wait for the second pass

    def passes(self, stage: Stage, workspace: Workspace) -> tuple[Stage, Stage]:
        first = stage.into_cells(stage.windows[self.cut :], workspace)
        axes = range(stage.x.ndim)
        waiting = axes[stage.batch_rank : stage.batch_rank + self.cut]
        order = [*(axis for axis in axes if axis not in waiting), *waiting]
        return first.simplified(), replace(stage, x=first.out).arranged(order, stage.windows[: self.cut]).simplified()

    def stage_cycles(self, stage: Stage, target: Target) -> float:
        first, second = self.passes(stage, Workspace())
        return best(first, target, True)[0] + best(second, target)[0]

    def stage_steps(self, stage: Stage, target: Target, workspace: Workspace) -> list[Step]:
        steps = []
        # Where x is a temporary already, a second whole one would leave no room for a long window's own.
        for part in stage.halves() if stage.takes_cells else [stage]:
            with workspace.scratch():
                first, second = self.passes(part, workspace)
                steps += best_steps(first, target, workspace, True) + best_steps(second, target, workspace)
        return steps


@dataclass(frozen=True)
class LongWindow(StageConfig):
    """One pass reduces whole runs of x, and a window `_RUN` times shorter slides over those (pool_long.cu)."""

    route = "pooling, a long sliding window"

    lanes: int | None
    width: int

    @staticmethod
    def passes(stage: Stage, workspace: Workspace) -> tuple[Stage, Stage]:
        (window,) = stage.windows
        runs, whole = ceil_div(window.outputs, _RUN), window.taps // _RUN - 1
        totals = stage.into_cells([replace(window, taps=_RUN, stride=_RUN, outputs=runs + whole)], workspace)
        cells = totals.out
        later = replace(cells, shape=(*cells.shape[:-1], runs + whole - 1), offset=cells.offset + cells.strides[-1])
        return totals, replace(totals, x=later).into_cells([Window(runs + whole - 1, whole, runs)], workspace)

    def stage_cycles(self, stage: Stage, target: Target) -> float:
        window, reads = stage.windows[0], 2 * _RUN + stage.windows[0].taps % _RUN
        sizes = [self.width * view.dtype.itemsize for view in stage.views]
        accesses = [(size, size * _RUN ** view.is_dense(-1)) for size, view in zip(sizes, stage.views, strict=True)]
        joins = (reads + _RUN) * self.width * stage.rule.join_slots(self.width)
        return sum(best(each, target)[0] for each in self.passes(stage, Workspace())) + thread_cycles(
            stage,
            target,
            stage.out.size // (window.outputs * self.width) * ceil_div(window.outputs, _RUN),
            slots=60 + 10 * reads + joins + _RUN * write_cost(stage, self.width),
            lines=reads * lines_touched(accesses[0][1], sizes[0])
            + sum(store_cycles(_RUN, *pair) for pair in accesses[1:]),
            trips=3,
            l2_bytes=stage.out.size * stage.x.dtype.itemsize * reads / _RUN,
        )

    def stage_steps(self, stage: Stage, target: Target, workspace: Workspace) -> list[Step]:
        totals, middles = self.passes(stage, workspace)
        steps = [step for each in (totals, middles) for step in best_steps(each, target, workspace)]
        last, strides = stage.x.ndim - 1, middles.out.strides
        walk = [
            move._replace(own=strides[move.axis or 0] * (1 if move.axis == last else move.outputs))
            for move in stage.items({self.lanes: self.width, last: _RUN})
        ]
        program = Program(stage, walk, self.width, self.lanes, lane=Move(self.lanes), window=Move(last))
        program.guard(0)
        words = (*program.words, Address.of(middles.out), stage.taps // _RUN * _RUN)
        blocks = thread_blocks(program.items)
        return [
            *steps,
            Launch(program.kernel("pool_long", run=_RUN), blocks, THREADS, words, summary=f"width {self.width}"),
        ]


def _long_windows(stage: Stage) -> Iterator[LongWindow]:
    window = stage.windows[0]
    if window.stride == window.dilation == 1 and window.taps >= 8 * _RUN and window.outputs > _RUN and stage.x.size:
        totals, middles = LongWindow.passes(stage, Workspace())
        lanes, width = stage.lanes(16 * stage.x.dtype.itemsize // max(stage.rule.cell.itemsize, 2))
        if totals.out.size <= stage.x.size:
            yield LongWindow(lanes, width) if lanes is None or middles.out.is_dense(lanes) else LongWindow(None, 1)


def stage_candidates(stage: Stage, target: Target) -> Iterator[StageConfig]:
    yield from direct.candidates(stage, target)
    yield from sliding.candidates(stage, target)
    windows = stage.windows
    least = _LEAST_STRIDED_OVERLAP if any(window.stride > 1 for window in windows) else _LEAST_SLIDING_OVERLAP
    if len(windows) == 1:
        yield from _long_windows(stage)
    elif math.prod(map(overlap, windows)) > least:
        for config in map(ByAxes, range(1, len(windows))):
            if 0 < config.passes(stage, Workspace())[0].out.size <= max(stage.x.size, stage.out.size):
                yield config


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if isinstance(problem, Pooling):
        yield from stage_candidates(stage_of(problem, target), target)
