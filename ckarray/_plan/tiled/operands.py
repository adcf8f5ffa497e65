"""A product as the tiled kernel sees it: two matrices of lines and terms, each of which may run over several axes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._problem.problems import Product, Window
from ..._problem.views import VECTOR_BYTES, Shape, View, distinct_bytes, memory_order, merge_axes
from ..arguments import Axes, boundary_names, config_struct, divisor, index_type
from ..family import round_up
from ..steps import Address, Argument
from ..target import LINE_BYTES, SECTOR_BYTES

_MARK_BITS = 31  # that `ZeroEdges` has for its fields

Walk = list[tuple[int, Shape]]  # nested axes: a length, with a step in bytes and then one on each padded axis


class Padded(NamedTuple):
    window: Window
    step: int

    @property
    def pads(self) -> tuple[int, int]:
        """As far as they are read."""
        return max(self.window.left, 0), max(self.window.reach - self.window.length, 0)


@dataclass(frozen=True)
class Operand:
    view: View
    batch_rank: int
    lines: Walk
    terms: Walk
    padded: tuple[Padded, ...] = ()
    packed: bool = False  # so its runs of adjacent elements end in zeros, up to a whole vector

    @functools.cached_property
    def is_matrix(self) -> bool:
        return len(self.lines) == len(self.terms) == 1 and not self.padded

    @functools.cached_property
    def folds(self) -> bool:
        """Whether it needs `FoldedEdges`."""
        bits = sum(pad.bit_length() + 1 for axis in self.padded for pad in axis.pads if pad)
        return bits > _MARK_BITS or any(axis.window.boundary != "constant" for axis in self.padded)

    @functools.cached_property
    def terms_adjacent(self) -> bool:
        """Whether neighbouring threads share more cache lines by going along the terms than along the lines."""
        if self.is_matrix:
            return runs_along_last(self._unrolled)
        return _scatter(self.terms) <= _scatter(self.lines)

    @functools.cached_property
    def scatter(self) -> float:
        """The cache lines that neighbouring threads touch, for each element."""
        return _scatter(self.terms if self.terms_adjacent else self.lines)

    @functools.cached_property
    def _unrolled(self) -> View:
        """With the padding where it would lie, were the axes longer."""
        walk, first = self.lines + self.terms, self.batch_rank
        return replace(
            self.view,
            shape=(*self.view.shape[:first], *(length for length, _ in walk)),
            strides=(*self.view.strides[:first], *(steps[0] for _, steps in walk)),
            offset=self.view.offset - sum(axis.window.left * axis.step for axis in self.padded),
        )

    @functools.cached_property
    def width(self) -> int:
        """The most elements that one copy can take."""
        width = VECTOR_BYTES // self.view.dtype.itemsize
        walk, axis = (self.terms, -1) if self.terms_adjacent else (self.lines, -1 - len(self.terms))
        whole = not any(walk[-1][1][1:]) and all(axis.step % VECTOR_BYTES == 0 for axis in self.padded)
        view = self._unrolled
        if self.packed and len(walk) == 1:
            view = view.cut(axis % view.ndim, slice(0, round_up(view.shape[axis], width)))
        return width if whole and view.holds_vectors(axis, width) else 1

    @functools.cached_property
    def _extent(self) -> int:
        low, high = self._unrolled.span
        return max(high - low, self.view.span[1] - self.view.span[0]) // self.view.dtype.itemsize

    @functools.cached_property
    def index(self) -> np.dtype:
        """Of an `UnrolledLoader`."""
        return index_type((), [axis.window for axis in self.padded], self._extent)

    @functools.cached_property
    def splits_sectors(self) -> bool:
        """Whether its runs start within sectors, which asynchronous copies then fetch twice."""
        walk = self.lines if self.terms_adjacent else self.terms
        return walk[-1][1][0] % SECTOR_BYTES > 0

    @property
    def site_bytes(self) -> int:
        return self.index.itemsize * (2 + len(self.padded) * self.folds)

    def loader(self, struct: str, unrolled: bool, width: int, held: bool) -> tuple[str, list[Argument]]:
        """The layout and the words of an `UnrolledLoader` or a `StridedLoader`."""
        view, windows = self.view, [axis.window for axis in self.padded]
        batches = Axes(view.shape[: self.batch_rank], [view.strides[: self.batch_rank]])
        layout = config_struct(
            ["operand/window.cuh", "tile/numbers.cuh"],
            struct,
            Element=view.dtype,
            Index=index_type((), windows, self._extent * unrolled),
            Boundaries=boundary_names(windows, always=True),
            unrolled=unrolled,
            folds=self.folds,
            terms_adjacent=self.terms_adjacent,
            width=width,
            held=held,
            batch_rank=batches.rank,
            line_rank=len(self.lines),
            term_rank=len(self.terms),
        )
        lines = math.prod(length for length, _ in self.lines)
        if not unrolled:
            return layout, [Address.of(view), lines, *self._unrolled.strides[-2:], *batches.words]
        walks = []
        for length, (step, *moves) in self.lines + self.terms:
            along_pads = sum(move * axis.step for move, axis in zip(moves, self.padded, strict=True))
            walks += [*divisor(length), (step - along_pads * self.folds) // view.dtype.itemsize, *moves]
        origin = 0 if self.folds else self._unrolled.offset - view.offset
        return layout, [Address.of(view), origin, lines, *batches.words, *walks, *self._edges()]

    def _edges(self) -> list[int]:
        if self.folds:
            size = self.view.dtype.itemsize
            return [word for window, step in self.padded for word in (window.length, window.left, step // size)]
        guards, unit, words = 0, 1, []
        for axis in self.padded:
            window = axis.window
            words += [*axis.pads, window.length + window.left - window.span, window.span - 1]
            for pad in axis.pads:
                words.append(unit)
                if pad:
                    guards |= unit << pad.bit_length()
                    unit <<= pad.bit_length() + 1
        return [guards, *(words or [0] * 6)]


@dataclass(frozen=True)
class Matrices:
    x: Operand
    w: Operand
    problem: Product  # for its result, whose rows are in the order of x's lines
    interleaved: bool  # neighbouring batches share cache lines

    @functools.cached_property
    def rows(self) -> int:
        return self.problem.rows

    @property
    def columns(self) -> int:
        return self.problem.columns

    @functools.cached_property
    def depth(self) -> int:
        return self.problem.depth

    @functools.cached_property
    def rows_adjacent(self) -> bool:
        """In the result."""
        out, rows = self.problem.out, slice(self.problem.batch_rank, -1)
        _, (step,) = merge_axes(out.shape[rows], [out.strides[rows]])[-1]
        return self.columns > 1 and 0 < abs(step) < abs(out.strides[-1])

    @functools.cached_property
    def moved_bytes(self) -> float:
        """A stride that steps over whole cache lines leaves them unread."""
        x, read = self.x.view, 1.0
        for window, step in zip(self.problem.windows, x.strides[self.x.batch_rank + 1 :], strict=False):
            read *= min(1, max(window.taps, LINE_BYTES / max(abs(step), 1)) * window.outputs / max(window.length, 1))
        return read * distinct_bytes(x) + distinct_bytes(self.w.view, self.problem.out, *self.problem.ds)


def runs_along_last(view: View) -> bool:
    """Whether, of its last two axes, the last is the one along which neighbours share cache lines."""
    before, last = (abs(view.strides[axis]) if view.shape[axis] > 1 else 0 for axis in (-2, -1))
    return not before or 0 < last <= before


def _scatter(walk: Walk) -> float:
    offsets = [0]
    for length, steps in reversed(walk):
        offsets = [offset + i * steps[0] for i in range(min(length, 16)) for offset in offsets][:16]
    least = min(offsets)
    return len({(offset - least) // LINE_BYTES for offset in offsets}) / len(offsets)


def _walk(axes: Sequence[tuple[int, Shape]], least_rank: int = 1) -> Walk:
    merged = merge_axes([length for length, _ in axes], list(zip(*(steps for _, steps in axes), strict=True)))
    return [(1, (0,) * len(axes[0][1]))] * (least_rank - len(merged)) + merged


@functools.lru_cache(maxsize=64)
def matrices(problem: Product, packed: tuple[View, ...] = ()) -> Matrices:
    """Lines and terms both follow x's order in memory."""
    if not problem.windows and not problem.conjugate_w and not runs_along_last(problem.out):
        problem = problem.transposed()  # whole vectors can then be stored
    x, w, windows, first = problem.x, problem.w, problem.windows, problem.batch_rank
    last = x.ndim - 1
    x = x.broadcast_to(x.shape)  # an axis of one element may have any stride, yet its pads are stepped over
    padded = {
        axis: window for axis, window in enumerate(windows, first + 1) if window.reads_padding or problem.is_residue
    }

    def along(axis: int, length: int, distance: int) -> tuple[int, Shape]:
        return length, (distance * x.strides[axis], *(distance * (axis == other) for other in padded))

    lines = {first: along(first, x.shape[first], 1)}
    terms = {last: along(last, problem.channels, 1)}
    for axis, window in enumerate(windows, first + 1):
        lines[axis], terms[axis] = along(axis, window.outputs, window.stride), along(axis, window.taps, window.dilation)
    order = memory_order(x)
    line_order, term_order = ([axis for axis in order if axis in axes] for axes in (lines, terms))
    x_terms = [terms[axis] for axis in term_order]
    w_terms: Walk = [(w.shape[axis], (w.strides[axis],)) for axis in term_order]

    pads = tuple(Padded(window, x.strides[axis]) for axis, window in padded.items())
    out, *ds = (view.arranged((*range(first), *line_order, last)) for view in (problem.out, *problem.ds))
    steps = [abs(stride) for stride in x.strides]
    rank = len(terms) if problem.is_residue else 1
    return Matrices(
        Operand(
            x, first, _walk([lines[axis] for axis in line_order], rank), _walk(x_terms, rank), pads, problem.x in packed
        ),
        Operand(w, first, _walk([(problem.columns, (w.strides[first],))]), _walk(w_terms, rank), packed=w in packed),
        replace(problem, out=out, ds=tuple(ds)),
        interleaved=any(0 < step < max(steps[first:]) for step in steps[:first]),
    )
