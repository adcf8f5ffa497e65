"""The gradient of a pooling: a gather (cuda_src/kernels/pool_gather.cu), or a sliding sum over dy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ..._problem import dtypes
from ..._problem.pooling import Pooling, Unpooling
from ..._problem.problems import Problem, Window
from ..._problem.views import VECTOR_BYTES, Shape, memory_order
from ..family import Config, ceil_div
from ..steps import Launch, Step
from ..target import Target
from ..workspace import Workspace
from . import best, best_steps
from .config import OUTPUT_WASTE, THREADS, lines_touched, store_cycles, thread_blocks, thread_cycles
from .stage import Move, Program, Rule, Stage, identity, overlap

_MOST_PATCH_WORDS = 32
_MOST_COMPILED_READS = 36  # outputs that a thread visits
_MOST_COMPILED_SIZE = 16  # of a span, a stride or a pad
_MOST_SINGLE_TERMS = 1024  # a longer sum is one chain too, and so is taken in double precision


@lru_cache(maxsize=8)
def _stage(problem: Unpooling, target: Target) -> Stage:
    """That of the pooling, with dx as its x and dy as its out."""
    stage, total = Stage.of(problem.forward, target), problem.accumulator
    if dtypes.kind(total) >= dtypes.REAL and math.prod(map(overlap, problem.windows)) > _MOST_SINGLE_TERMS:
        total = dtypes.in_double(total, dtypes.FLOAT64)
    if len(stage.windows) == 1 and stage.batch_rank:  # short lines then make up whole vectors
        stage = stage.merged(stage.batch_rank - 1) or stage
    return replace(stage, rule=replace(stage.rule, element=problem.x.dtype, partial=total, accumulator=total))


def _copies(window: Window) -> bool:
    return window.reads_padding and window.boundary != "constant"


def _visits(stage: Stage, patch: Shape) -> int:
    """The most outputs that reach a patch."""
    pairs = zip(stage.windows, patch, strict=True)
    return math.prod(
        min((n - 1 + w.left) // w.stride + (w.span - 1 - w.left) // w.stride + 1, w.outputs + 1) for w, n in pairs
    )


@dataclass(frozen=True)
class Gather(Config):
    route = "pooling's gradient, a thread for each patch"

    lanes: int | None
    width: int
    patch: Shape
    compiled: bool  # the windows' geometry is

    def _walk(self, stage: Stage) -> list[Move]:
        sides = dict(enumerate(self.patch, stage.batch_rank))
        walk = stage.items({self.lanes: self.width})
        return [Move(m.axis, sides[m.axis], over_x=True) if m.axis in sides else m for m in walk]

    def _store_run(self, stage: Stage) -> int:
        runs = (n for n in (16, 8, 4, 2) if n * stage.x.dtype.itemsize <= VECTOR_BYTES and not self.patch[-1] % n)
        return next((run for run in runs if self.width == 1 and stage.x.holds_vectors(-1, run)), 1)

    def cycles(self, problem: Unpooling, target: Target) -> float:
        stage = _stage(problem, target)
        visits, elements, noted = _visits(stage, self.patch), math.prod(self.patch), stage.rule.noted
        planar, stores = stage.x.is_dense(-1), elements // self._store_run(stage)
        across = self.patch[-1] / stage.windows[-1].stride if planar else self.width
        sizes = [view.dtype.itemsize for view in stage.views[1:]]
        loads = sum(
            ceil_div(self.width * size, VECTOR_BYTES) * lines_touched(across * size, self.width * size)
            for size in sizes
        )
        itemsize = stage.x.dtype.itemsize
        gap = (self.patch[-1] if planar else self.width) * itemsize
        terms = elements * (math.prod(map(overlap, stage.windows)) if self.compiled else visits)
        visit = 10 + self.width * (2 + 6 * (problem.op == "mean") + 8 * noted)
        visit += 0 if self.compiled else 30 + 6 * self.patch[-1]
        slots = 60 + visits * visit + terms * self.width * (1 + 2 * noted) + stores * 8 + elements * self.width
        return thread_cycles(
            stage,
            target,
            math.prod(map(stage.count, self._walk(stage))),
            slots=slots + 40 * len(self.patch) * (not self.compiled),
            lines=visits * loads + store_cycles(stores, elements // stores * self.width * itemsize, gap),
            trips=1 if self.compiled else visits,
            waste=OUTPUT_WASTE * elements * self.width + 0.1 * stores / (elements * self.width),
        )

    def steps(self, problem: Unpooling, target: Target, workspace: Workspace) -> list[Step]:
        stage = _stage(problem, target)
        windows, total = stage.windows, stage.rule.partial
        outputs = [Move(axis) for axis in range(stage.batch_rank, stage.x.ndim)]
        program = Program(stage, self._walk(stage), self.width, self.lanes, lane=Move(self.lanes), output=outputs)
        kernel = program.kernel(
            "pool_gather",
            Out=stage.x.dtype,
            Factor=dtypes.arithmetic(dtypes.REAL, dtypes.is_wide(total)) if total.kind == "c" else total,
            Patch=self.patch,
            elements=math.prod(self.patch),
            longest_side=max(self.patch),
            store_run=self._store_run(stage),
            copies=any(map(_copies, windows)),
            compiled=self.compiled,
            Spans=tuple(w.span * self.compiled for w in windows),
            Strides=tuple(w.stride * self.compiled for w in windows),
            Lefts=tuple(w.left * self.compiled for w in windows),
            Dilations=tuple(w.dilation if self.compiled else int(w.dilation > 1) for w in windows),
        )
        summary = f"patch {' x '.join(map(str, self.patch))}, width {self.width}"
        return [Launch(kernel, thread_blocks(program.items), THREADS, tuple(program.words), summary=summary)]


def _gathers(stage: Stage) -> Iterator[Gather]:
    windows, words = stage.windows, ceil_div(stage.rule.partial.itemsize, 4)
    small = not any(_copies(w) or max(w.span, w.stride, w.left) > _MOST_COMPILED_SIZE for w in windows)
    vector = VECTOR_BYTES // stage.x.dtype.itemsize
    for lanes, width in dict.fromkeys(map(stage.lanes, (VECTOR_BYTES, 8, 4))):
        for line in sorted({1, 4, vector if lanes is None else 1}):
            if line * width * words <= _MOST_PATCH_WORDS:
                yield Gather(lanes, width, (*(1 for _ in windows[1:]), line), False)
        lines = {math.lcm(windows[-1].stride, n) for n in (1, 2, 4, vector if lanes is None else 1)}
        for line, more in ((line, more) for line in sorted(lines) for more in (1, 2, 4) if small):
            patch = (*(w.stride for w in windows[:-2]), *(w.stride * more for w in windows[-2:-1]), line)
            if math.prod(patch) * width * words <= _MOST_PATCH_WORDS and _visits(stage, patch) <= _MOST_COMPILED_READS:
                yield Gather(lanes, width, patch, True)


@dataclass(frozen=True)
class AsPooling(Config):
    """A sliding sum is its own adjoint. A divisor that varies comes first, and padding's copies are folded last."""

    route = "pooling's gradient, as a sliding sum"

    @staticmethod
    def _passes(problem: Unpooling, target: Target, workspace: Workspace) -> tuple[list[Stage], Unpooling | None]:
        dy, dx, total, stages, op = problem.x, problem.out, problem.accumulator, [], problem.op
        plain = replace(problem.forward, x=dy, count_include_pad=True)
        tallies = Stage.tallies_of(problem.forward)
        if any(tallies):
            dy, op = workspace.array(total, dy.shape, memory_order(dy)), "sum"
            scaled = Stage.of(replace(plain, out=dy, windows=(identity(dy.shape[-1]),)), target, simplify=False)
            rule = replace(scaled.rule, taps=problem.forward.taps, note=Rule.of(problem.forward, target).note)
            stages.append(
                replace(scaled, tallies=tallies, rule=rule, count_include_pad=problem.count_include_pad).simplified()
            )
        sums, folds = [], []
        for w in problem.windows:
            if _copies(w) or max(w.left, w.right) >= w.span:
                folds.append(replace(w, taps=1, dilation=1, outputs=w.left + w.length + w.right))
                w = replace(w, length=folds[-1].outputs, left=0, right=0)
            else:
                folds.append(identity(w.length))
            sums.append(Window(w.outputs, w.taps, w.length, 1, w.dilation, w.span - 1 - w.left, w.span - 1 - w.right))
        fold = None
        if any(w.outputs != w.length for w in folds):
            dx = workspace.array(total, (*dx.shape[: -len(sums)], *(w.outputs for w in sums)), memory_order(dx))
            fold = replace(problem, x=dx, windows=tuple(folds), op="sum")
        summed: Pooling = replace(plain, x=dy, out=dx, windows=tuple(sums), op=op)
        return [*stages, Stage.of(summed, target)], fold

    def cycles(self, problem: Unpooling, target: Target) -> float:
        stages, fold = self._passes(problem, target, Workspace())
        return sum(best(stage, target)[0] for stage in stages) + (
            _best(fold, target).cycles(fold, target) if fold else 0
        )

    def steps(self, problem: Unpooling, target: Target, workspace: Workspace) -> list[Step]:
        stages, fold = self._passes(problem, target, workspace)
        steps = [step for stage in stages for step in best_steps(stage, target, workspace)]
        return steps + (_best(fold, target).steps(fold, target, workspace) if fold else [])


def _best(problem: Unpooling, target: Target) -> Gather:
    return min(_gathers(_stage(problem, target)), key=lambda config: config.cycles(problem, target))


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if isinstance(problem, Unpooling):
        yield from dict.fromkeys(_gathers(_stage(problem, target)))
        if problem.indices is None and problem.forward.taps > 9 and all(w.stride == 1 for w in problem.windows):
            yield AsPooling()
