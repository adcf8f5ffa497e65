"""One pass of a pooling, and the words and constants that all its kernels share (cuda_src/operand/pool_grid.cuh)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ..._problem import dtypes
from ..._problem.pooling import EXTREMES, Pooling
from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, Shape, View, memory_order
from ..arguments import INDEX_LIMIT, Axes, boundary_names, config_struct, divisor, element_name, index_type
from ..steps import Address, Argument, Kernel
from ..target import Target
from ..workspace import Workspace

_ALWAYS_MOVING = 0b1111  # the offsets and the place, whose steps are seldom zero


@dataclass(frozen=True)
class Rule:
    """The reduction, which is the same in every pass (cuda_src/tile/reduction.cuh)."""

    op: str
    element: np.dtype
    partial: np.dtype  # what is compared or summed
    accumulator: np.dtype  # what a sum is finished in
    note: np.dtype
    noted: bool  # a partial result has a winner's place, or a count of skipped NaNs
    skip_nan: bool
    taps: int  # of the whole window
    scaled: bool  # a partial result is a sum of squares with an exponent of its own (cuda_src/tile/squares.cuh)

    @classmethod
    def of(cls, problem: Pooling, target: Target) -> Self:
        element, partial, op = problem.x.dtype, problem.accumulator, problem.op
        if op not in EXTREMES and dtypes.kind(element) <= dtypes.INTEGER:
            largest = problem.taps * dtypes.magnitude(element) ** (2 if op in ("sumsq", "l2") else 1)
            partial = next((exact for exact in (dtypes.INT32, dtypes.INT64) if largest <= np.iinfo(exact).max), partial)
        scaled = problem.squares_leave_range
        # A double holds any float's square, and adds in one instruction where a scaled sum takes about eight.
        if scaled and partial == dtypes.FLOAT32 and 2 * target.peaks.double >= target.peaks.single:
            partial, scaled = dtypes.FLOAT64, False
        note = dtypes.INT32 if max(problem.x.size, problem.taps) < INDEX_LIMIT else dtypes.INT64
        noted = problem.indices is not None or (problem.skip_nan and op == "mean")
        return cls(op, element, partial, problem.accumulator, note, noted, problem.skip_nan, problem.taps, scaled)

    @property
    def partial_bytes(self) -> int:
        return self.partial.itemsize * (1 + self.scaled)

    @cached_property
    def cell(self) -> np.dtype:
        """A partial result in memory."""
        size = self.partial_bytes
        return np.dtype(f"V{2 * max(size, self.note.itemsize) if self.noted else size}")

    @property
    def rounds(self) -> bool:
        """Whether a long sum's errors would show in the accumulator's type."""
        return self.op not in EXTREMES and self.partial == self.accumulator and dtypes.kind(self.partial) >= dtypes.REAL

    def join_slots(self, width: int) -> float:
        """Issue slots for one lane's share of a join. Comparisons and selections run at half rate."""
        words = max(self.partial.itemsize / 4, 1)
        if self.op not in EXTREMES:
            return words + (self.element != self.partial) + 4 * self.skip_nan + 10 * self.scaled
        if dtypes.kind(self.partial) <= dtypes.INTEGER:
            return 3 * words + 6 * self.noted
        paired = self.partial.itemsize == 2 and width > 1 and not self.skip_nan
        return (3 if paired else 4 + 2 * words + 2 * (self.partial.itemsize < 4)) + 5 * self.noted


class Move(NamedTuple):
    """Steps of `outputs` each along an axis. Each also adds `own` to the kernel's own coordinate."""

    axis: int | None
    outputs: int = 1
    own: int = 0
    over_x: bool = False  # the steps count positions of a pooled axis, and move nothing but its start


@dataclass(frozen=True)
class Stage:
    """The views share their axes, of which the last are pooled. A pass before the last gives cells to the next."""

    x: View
    out: View
    indices: View | None
    ravel: Shape  # what a step along each axis of x adds to a reported index
    windows: tuple[Window, ...]
    tallies: tuple[Window | None, ...]  # for each axis, the window whose share of a mean's divisor varies along it
    rule: Rule
    count_include_pad: bool

    def __hash__(self) -> int:
        """Quicker than that of every field, and the planner's caches ask often."""
        return hash((self.x.shape, self.out.shape, self.rule.op))

    @staticmethod
    def tallies_of(problem: Pooling) -> tuple[Window | None, ...]:
        def varies(window: Window) -> bool:
            begin, end = _counted(window, problem.count_include_pad)
            return problem.op == "mean" and (begin > 0 or window.reach + window.left > end)

        return (None,) * problem.batch_rank + tuple(w if varies(w) else None for w in problem.windows)

    @classmethod
    def of(cls, problem: Pooling, target: Target, simplify: bool = True) -> Self:
        views, tallies = (problem.x, problem.out, problem.indices), cls.tallies_of(problem)
        stage = cls(
            *views, problem.index_strides, problem.windows, tallies, Rule.of(problem, target), problem.count_include_pad
        )
        return stage.simplified() if simplify else stage

    @cached_property
    def batch_rank(self) -> int:
        return self.x.ndim - len(self.windows)

    @cached_property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def takes_cells(self) -> bool:
        return self.x.dtype.kind == "V" and self.x.dtype not in dtypes.KINDS

    @cached_property
    def gives_cells(self) -> bool:
        return self.out.dtype.kind == "V" and self.out.dtype not in dtypes.KINDS

    @property
    def views(self) -> tuple[View, ...]:
        return (self.x, self.out) if self.indices is None else (self.x, self.out, self.indices)

    def arranged(self, axes: Sequence[int | None], windows: Sequence[Window]) -> Self:
        """As `View.arranged`, with these windows over the last axes."""
        return replace(
            self,
            x=self.x.arranged(axes),
            out=self.out.arranged(axes),
            indices=self.indices and self.indices.arranged(axes),
            ravel=tuple(0 if axis is None else self.ravel[axis] for axis in axes),
            tallies=tuple(None if axis is None else self.tallies[axis] for axis in axes),
            windows=tuple(windows),
        )

    def simplified(self) -> Self:
        """With the fewest axes, and those that are not pooled in x's order."""
        first = self.batch_rank
        batch = [a for a in memory_order(self.x) if a < first and (self.x.shape[a] > 1 or self.tallies[a])]
        stage = self.arranged([*batch, *range(first, self.x.ndim)], self.windows)
        for axis in reversed(range(stage.x.ndim - 1)):
            if axis != stage.batch_rank - 1:
                stage = stage.merged(axis) or stage
        return stage

    def merged(self, axis: int) -> Self | None:
        """`axis` and the next as one, if the same elements then meet in the same order."""
        windows, place = list(self.windows), axis - self.batch_rank
        if place >= -1:
            outer, inner = (identity(self.x.shape[axis]), *windows)[place + 1 : place + 3]
            n = inner.length
            if (
                inner.left
                or inner.reach != n
                or inner.dilation > 1
                or (inner.outputs > 1 and inner.stride != inner.taps)
            ):
                return None
            if place == -1:
                windows[0] = Window(outer.length * n, inner.taps, outer.length * inner.outputs, inner.taps)
            elif inner.outputs == outer.dilation == 1 and outer.boundary == "constant" and overlap(outer) == 1:
                sizes = (outer.length * n, outer.taps * n, outer.outputs, outer.stride * n)
                windows[place : place + 2] = [Window(*sizes, left=outer.left * n, right=outer.right * n)]
            else:
                return None
        ravel = replace(self.x, strides=self.ravel) if self.indices or self.rule.noted else self.x
        views = [view.merged(axis, axis + 2) for view in (ravel, *self.views)]
        if self.tallies[axis + 1] or (self.tallies[axis] and self.out.shape[axis + 1] > 1) or None in views:
            return None
        ravel, x, out, *indices = filter(None, views)
        tallies = self.tallies[: axis + 1] + self.tallies[axis + 2 :]
        merged = replace(self, x=x, out=out, ravel=ravel.strides, windows=tuple(windows), tallies=tallies)
        return replace(merged, indices=indices[0]) if indices else merged

    def into_cells(self, windows: Sequence[Window], workspace: Workspace) -> Self:
        """A pass over the same x, with these windows on its last axes, into a temporary."""
        shape = (*self.x.shape[: self.x.ndim - len(windows)], *(window.outputs for window in windows))
        cells = workspace.array(self.rule.cell, shape, memory_order(self.x))
        return replace(self, out=cells, indices=None, windows=tuple(windows), tallies=(None,) * len(shape))

    def halves(self) -> "list[Stage]":
        """Of a stage that takes cells, along its longest axis that is not pooled. The cut keeps vectors whole."""
        axis = max(range(self.batch_rank), key=lambda axis: self.x.shape[axis], default=None)
        if axis is None or not (middle := self.x.shape[axis] // (2 * VECTOR_BYTES) * VECTOR_BYTES):
            return [self]

        def part(start: int, stop: int) -> Stage:
            x, out, *indices = (view.cut(axis, slice(start, stop)) for view in self.views)
            tallies = [*self.tallies]
            if tally := tallies[axis]:
                skipped = start * tally.stride
                tallies[axis] = replace(tally, outputs=stop - start, left=tally.left - skipped)
            return replace(self, x=x, out=out, indices=next(iter(indices), None), tallies=tuple(tallies))

        return [part(0, middle), part(middle, self.x.shape[axis])]

    def lanes(self, most_bytes: int = VECTOR_BYTES) -> tuple[int | None, int]:
        """An axis that is not pooled along which x can be read in vectors, and their width."""
        for width in (16, 8, 4, 2):
            if width * self.x.dtype.itemsize <= most_bytes and width * self.rule.partial_bytes <= 64:
                for axis in range(self.batch_rank):
                    if self.x.holds_vectors(axis, width):
                        return axis, width
        return None, 1

    def items(self, tile: Mapping[int | None, int]) -> list[Move]:
        """The walk over tiles of these lengths, in x's order in memory."""
        order = sorted(range(self.x.ndim), key=lambda axis: -abs(self.x.strides[axis]))
        return [Move(axis, tile.get(axis, 1)) for axis in order]

    def count(self, move: Move) -> int:
        view = self.x if move.over_x else self.out
        return 1 if move.axis is None else -(-view.shape[move.axis] // move.outputs)

    def step(self, move: Move) -> list[int]:
        """What one step adds to each coordinate of an origin."""
        axis, first = move.axis, self.batch_rank
        starts = [w.stride * (a == axis) for a, w in (*enumerate(self.windows, first), *enumerate(self.tallies)) if w]
        if axis is None or move.over_x:
            return [0, 0, 0, 0, move.own, *(move.outputs * (place + first == axis) for place in range(len(starts)))]
        x, ravel = (self.x.strides[axis], self.ravel[axis]) if axis < first else (0, 0)
        steps = [x, self.out.strides[axis], (self.indices or self.out).strides[axis], ravel, 0, *starts]
        return [move.own if place == 4 else step * move.outputs for place, step in enumerate(steps)]

    @cached_property
    def index(self) -> np.dtype:
        windows = [*self.windows, *filter(None, self.tallies)]
        return (
            dtypes.INT64
            if self.rule.note == dtypes.INT64
            else index_type((self.x.without_broadcast(), *self.views[1:]), windows, 4 * self.taps)
        )


def identity(length: int) -> Window:
    return Window(length, 1, length)


def overlap(window: Window) -> float:
    """How often an element is read."""
    return max(min(window.taps / window.stride, window.outputs), 1)


def _counted(window: Window, count_include_pad: bool) -> tuple[int, int]:
    """The part of the padded axis that counts in a mean."""
    if count_include_pad or window.boundary != "constant":
        return 0, window.left + window.length + window.right
    return window.left, window.left + window.length


class Program:
    """A kernel's config and arguments: a `Grid` whose items are `walk`, and then a `Step` for each of `steps`."""

    def __init__(
        self,
        stage: Stage,
        walk: Sequence[Move],
        width: int,
        lanes: int | None,
        least_rank: int = 1,
        **steps: Move | list[Move],
    ) -> None:
        x, out, rule, first = stage.x, stage.out, stage.rule, stage.batch_rank
        indices, tallies = stage.indices or out, [window for window in stage.tallies if window]
        counts = [*map(stage.count, walk)]
        origins = Axes(counts, [*zip(*map(stage.step, walk), strict=True)], least_rank=least_rank)
        self.items = math.prod(counts)
        self.config: dict[str, Any] = {
            "Index": stage.index,
            "Element": rule.element,
            "Partial": f"ScaledSquares<{element_name(rule.partial)}>" if rule.scaled else rule.partial,
            "Accumulator": rule.accumulator,
            "Note": rule.note,
            "Out": rule.partial if stage.gives_cells else out.dtype,
            "Boundaries": boundary_names(stage.windows),
            "op": f"Op::{rule.op}",
            "noted": rule.noted,
            "skip_nan": rule.skip_nan,
            "takes_cells": stage.takes_cells,
            "gives_cells": stage.gives_cells,
            "tallies": len(tallies),
            "dilated": any(window.dilation > 1 for window in tallies),
            "width": width,
            "out_holds_vectors": width == 1 or (lanes is not None and out.holds_vectors(lanes, width)),
            "indices_hold_vectors": width == 1 or (lanes is not None and indices.holds_vectors(lanes, width)),
            "may_read_anywhere": x.size > 0,
            "item_rank": origins.rank,
        }
        self.words: list[Argument] = [*map(Address.of, (x, out, indices)), self.items, *origins.words]
        for w, step, ravel in zip(stage.windows, x.strides[first:], stage.ravel[first:], strict=True):
            self.words += [w.length, w.taps, w.outputs, w.left, w.right, step, ravel]
            self.words += [*divisor(w.stride), *divisor(w.dilation)]
        self.words.append(rule.taps // math.prod(window.taps for window in tallies))
        for w in tallies or [identity(1)]:
            self.words += [w.taps, *_counted(w, stage.count_include_pad), *divisor(w.dilation)]
        for name, moves in steps.items():
            each = [*map(stage.step, moves if isinstance(moves, list) else [moves])]
            moving = sum(any(by) << bit for bit, by in enumerate(zip(*each, strict=True)))
            self.config[f"{name}_moves"] = _ALWAYS_MOVING | moving
            self.words += [word for step in each for word in step]

    def guard(self, axis: int) -> None:
        """For a kernel whose last tile reads past the end of a window's axis."""
        names = list(self.config["Boundaries"])
        names[axis] = names[axis].replace("none", "constant")
        self.config["Boundaries"] = tuple(names)

    def kernel(self, name: str, declarations: str = "", **config: Any) -> Kernel:
        text = config_struct(["operand/window.cuh", "tile/reduction.cuh"], **self.config | config)
        return Kernel(name, text + declarations.removeprefix("#pragma once\n"))
