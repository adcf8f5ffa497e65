"""The gradient of a pooling, as a gather (cuda_src/kernels/pool_gather.cu)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from ..._problem import dtypes
from ..._problem.pooling import Unpooling
from ..._problem.problems import Problem
from ..._problem.program import Program
from ..._problem.reductions import ROWS
from ..._problem.views import VECTOR_BYTES, Shape, View
from ..arguments import only
from ..family import Config, Fit, ceil_div
from ..pool_pass import Pass, copies, overlap
from ..reduction import Reduction
from ..sink import Sink
from ..steps import Address, Step
from ..target import Target
from ..workspace import Workspace
from .direct import run_width
from .family import PassFamily, access_cycles
from .grid import Grid, Walk, tiles

_MOST_TILE_WORDS = 32
_MOST_COMPILED_VISITS = 36  # outputs that a thread visits
_MOST_COMPILED_SIZE = 16  # of a span, a stride or a pad
_MOST_SINGLE_TERMS = 1024  # a longer sum is one chain too, and so is taken in double precision


@dataclass(frozen=True)
class Gather(Config):
    route = "pooling's gradient, a thread for each tile"

    width: int
    tile: Shape  # a thread's
    compiled: bool  # the windows' geometry is


class GatherFamily(PassFamily[Gather]):
    """Its pass is that of the pooling, with dx as its x and dy as its out."""

    def __init__(self, problem: Unpooling, target: Target) -> None:
        forward, total = Pass.of(problem.forward, target).simplified(), problem.accumulator
        if dtypes.kind(total) >= dtypes.REAL and math.prod(map(overlap, problem.windows)) > _MOST_SINGLE_TERMS:
            total = dtypes.in_double(total, dtypes.FLOAT64)
        if len(forward.windows) == 1 and forward.batch_rank:  # short rows then make up whole vectors
            forward = forward.merged(forward.batch_rank - 1) or forward
        row = ROWS["mean" if problem.op == "mean" else "sum"]  # it gives each output's share of the gradient
        reduction = Reduction(row, problem.x.dtype, total, total, forward.reduction.integer)
        super().__init__(replace(forward, reduction=reduction), target)
        self.lanes = dict(map(self.problem.lanes, (VECTOR_BYTES, 8, 4)))  # by width

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        return cls(problem, target) if isinstance(problem, Unpooling) else None

    def configs(self) -> Iterator[Gather]:
        *outer, last = (window.stride for window in self.problem.windows)
        for width in self.lanes:
            vector = VECTOR_BYTES // self.problem.x.dtype.itemsize if width == 1 else 1
            yield from (Gather(width, (*[1] * len(outer), row), False) for row in sorted({1, 4, vector}))
            for row in sorted({math.lcm(last, n) for n in (1, 2, 4, vector)}):
                heights = [(outer[-1] * more,) for more in (1, 2, 4)] if outer else [()]
                yield from (Gather(width, (*outer[:-1], *height, row), True) for height in heights)

    def fits(self, config: Gather) -> Iterator[Fit]:
        windows, words = self.problem.windows, config.width * ceil_div(self.problem.reduction.value.itemsize, 4)
        if config.width not in self.lanes or len(config.tile) != len(windows):
            return
        sides = [*zip(windows, config.tile, strict=True)]
        visits = math.prod(
            min((n - 1 + w.left) // w.stride + (w.span - 1 - w.left) // w.stride + 1, w.outputs + 1) for w, n in sides
        )
        compiles = visits <= _MOST_COMPILED_VISITS and not any(
            copies(w) or n % w.stride or max(w.span, w.stride, w.left) > _MOST_COMPILED_SIZE for w, n in sides
        )
        if math.prod(config.tile) * words <= _MOST_TILE_WORDS and (compiles or not config.compiled):
            yield GatherFit(config, self, self.lanes[config.width], visits)


class _GatherGrid(Grid):
    """Its axes are those of dx, and then dy's pooled ones."""

    def ends(self) -> tuple[View, Sink]:
        problem, total = self.problem, self.problem.reduction.accumulator
        return problem.out, Sink((problem.x, *problem.ds), 0, total, problem.epilogue or Program.identity(total))

    def coordinates(self, extra: Sequence[int], sink: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        problem, first, none = self.problem, self.problem.batch_rank, [0] * len(self.problem.windows)
        starts = (only(axis, 1, len(extra)) for axis in range(first, len(extra)))
        divisors = (only(axis, w.stride, len(extra)) for axis, w in enumerate(problem.divisors) if w)
        ravel, *of_dx = ([*by, *none] for by in (problem.index_strides, *sink, *starts))
        dy, indices, *of_dy = ([*by[:first], *none, *by[first:]] for by in (problem.out.strides, extra, *divisors))
        return [dy, ravel, indices, *of_dx, *of_dy]


@dataclass
class GatherFit(Fit):
    config: Gather
    family: GatherFamily
    lanes: int | None
    visits: int  # the most outputs that reach a tile

    def _walk(self) -> Walk:
        problem = self.family.problem
        sides = dict(enumerate(self.config.tile, problem.batch_rank))
        return tiles(problem.x, {self.lanes: self.config.width, **sides})

    def _store_run(self) -> int:
        return run_width(self.family.problem.x, self.config.tile[-1]) if self.config.width == 1 else 1

    def cycles(self) -> float:
        config, family, problem, rates = self.config, self.family, self.family.problem, self.family.rates
        width, elements, indexed = config.width, math.prod(config.tile), problem.indices is not None
        planar, run, size = problem.x.is_dense(-1), self._store_run(), problem.x.dtype.itemsize
        across = config.tile[-1] / problem.windows[-1].stride if planar else width
        sizes = [view.dtype.itemsize for view in problem.results]
        loads = sum(ceil_div(width * n, VECTOR_BYTES) * access_cycles(across * n, width * n) for n in sizes)
        stores = family.store_cycles(elements // run, run * width * size, (config.tile[-1] if planar else width) * size)
        terms = elements * (math.prod(map(overlap, problem.windows)) if config.compiled else self.visits)
        lane = rates.unpack_instructions + rates.divide_instructions * (problem.op == "mean")
        visit = rates.read_instructions + width * (lane + rates.winner_instructions * indexed)
        ends = rates.gather_instructions + elements // run * rates.gather_store_instructions + elements * width
        if not config.compiled:
            visit += rates.reach_instructions + rates.tap_instructions * config.tile[-1]
            ends += rates.gather_axis_instructions * len(config.tile)
        return family.thread_cycles(
            math.prod(ceil_div(problem.x.shape[axis], side) for axis, side in self._walk().items()),
            instructions=ends + self.visits * visit + terms * width * (1 + 2 * indexed),
            cache=self.visits * loads + stores,
            trips=1 if config.compiled else self.visits,
            waste=rates.output_share * elements * width + rates.narrow_store_share / (run * width),
        )

    def steps(self, workspace: Workspace) -> list[Step]:
        config, problem = self.config, self.family.problem
        windows, total, compiled = problem.windows, problem.reduction.value, config.compiled
        ndim, run, lanes = problem.x.ndim, self._store_run(), self.lanes
        dy, indices, columns = problem.out, problem.results[-1], [ndim - 1 if run > 1 else lanes]
        steps = {"lane": lanes, "position": range(problem.batch_rank, ndim), "output": range(ndim, ndim + len(windows))}
        grid = _GatherGrid(problem, self._walk(), run * config.width, columns, steps, indices.strides)
        grid.arguments["indices"] = Address.of(indices)
        kernel = grid.launch(
            "pool_gather",
            f"tile {' x '.join(map(str, config.tile))}, width {config.width}",
            lanes=config.width,
            indexed=problem.indices is not None,
            dy_holds_vectors=lanes is None or dy.holds_vectors(lanes, config.width),
            indices_hold_vectors=lanes is None or indices.holds_vectors(lanes, config.width),
            Factor=dtypes.arithmetic(dtypes.REAL, dtypes.is_wide(total)) if total.kind == "c" else total,
            Tile=config.tile,
            elements=math.prod(config.tile),
            longest_side=max(config.tile),
            copies=any(map(copies, windows)),
            compiled=compiled,
            Spans=tuple(w.span * compiled for w in windows),
            Strides=tuple(w.stride * compiled for w in windows),
            Lefts=tuple(w.left * compiled for w in windows),
            Dilations=tuple(w.dilation if compiled else int(w.dilation > 1) for w in windows),
        )
        return [kernel]
