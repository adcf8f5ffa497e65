"""Which of a convolution's axes become a stencil's planes, rows and columns."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._problem.problems import Product, Separable, Window
from ..._problem.views import Shape, View

_SHORTEST_COLUMNS = 16  # an unfiltered axis shorter than this would leave most of a warp idle


class Axis(NamedTuple):
    window: Window
    x_step: int
    w_step: int  # between taps; on an axis with no filter, between the filters of its positions
    out_steps: Shape  # of the result, then of each of ds
    place: int | None = None  # among the problem's windows


@dataclass(frozen=True, eq=False)
class Arrangement:
    """A problem as the stencil kernel sees it."""

    batch: tuple[Axis, ...]
    space: tuple[Axis, Axis, Axis]
    problem: Product | Separable

    @functools.cached_property
    def windows(self) -> tuple[Window, ...]:
        return tuple(axis.window for axis in self.space)

    @property
    def batch_shape(self) -> Shape:
        return tuple(axis.window.length for axis in self.batch)

    @functools.cached_property
    def x(self) -> View:
        """With the axes (batch, channel, planes, rows, columns)."""
        x = self.problem.x
        shape = (*self.batch_shape, x.shape[-1], *(window.length for window in self.windows))
        strides = (*(axis.x_step for axis in self.batch), x.strides[-1], *(axis.x_step for axis in self.space))
        return replace(x, shape=shape, strides=strides)

    @functools.cached_property
    def results(self) -> tuple[View, ...]:
        """The result and ds, with the axes (batch, filter of the bank, planes, rows, columns)."""
        shape = (*self.batch_shape, self.problem.out.shape[-1], *(window.outputs for window in self.windows))

        def arranged(at: int, view: View) -> View:
            batch, space = ([axis.out_steps[at] for axis in axes] for axes in (self.batch, self.space))
            return replace(view, shape=shape, strides=(*batch, view.strides[-1], *space))

        return tuple(arranged(at, view) for at, view in enumerate((self.problem.out, *self.problem.ds)))


def _plain(length: int) -> Window:
    return Window(length, 1, length)


def _axes(problem: Product | Separable) -> tuple[list[Axis], list[Axis]]:
    """The filtered axes, and the others with as many merged as can be; each from the shortest stride in x up."""
    x, first, filtered = problem.x, problem.batch_rank + 1, []
    plain: list[Axis] = []
    w_strides = [*problem.w.strides[:-1]] if isinstance(problem, Product) else [0] * x.ndim
    w_strides[first - 1] = 0  # there w has its filters, and x its images
    for at in sorted(range(x.ndim - 1), key=lambda at: abs(x.strides[at])):
        window = problem.windows[at - first] if at >= first else _plain(x.shape[at])
        steps = tuple(view.strides[at] for view in (problem.out, *problem.ds))
        if at >= first and (window != _plain(window.length) or isinstance(problem, Separable)):
            filtered.append(Axis(window, x.strides[at], w_strides[at], steps, at - first))
        elif window.length > 1:
            axis = Axis(window, x.strides[at], w_strides[at] * (at < first), steps)
            if plain and _continues(plain[-1], axis):
                plain[-1] = plain[-1]._replace(window=_plain(plain[-1].window.length * window.length))
            else:
                plain.append(axis)
    return filtered, plain


def _continues(inner: Axis, outer: Axis) -> bool:
    steps = [(axis.x_step, axis.w_step, *axis.out_steps) for axis in (inner, outer)]
    return all(step * inner.window.length == following for step, following in zip(*steps, strict=True))


@functools.lru_cache(maxsize=8)
def arrangements(problem: Product | Separable) -> tuple[Arrangement, ...]:
    """The columns are the filtered axis with the shortest stride, or an unfiltered one with a shorter still."""
    filtered, plain = _axes(problem)
    # A tile has one filter, so an axis can lie in it only if its positions share theirs.
    shared = [axis for axis in plain if not axis.w_step]
    choices = [filtered] if filtered else []
    nearest = min((abs(axis.x_step) for axis in filtered), default=math.inf)
    if len(filtered) < 3 and shared and abs(shared[0].x_step) < nearest:
        choices += [[shared[0], *filtered]] * (shared[0].window.length >= _SHORTEST_COLUMNS)
    absent = Axis(_plain(1), 0, 0, (0,) * (1 + len(problem.ds)))
    found = []
    for space in choices:
        if len(space) == 1:  # short signals then share a tile
            space = [*space, *[axis for axis in shared if axis is not space[0]][:1]]
        columns, rows, planes = [*space, absent, absent][:3]
        batch = tuple(axis for axis in reversed(plain) if not any(axis is taken for taken in space))
        found.append(Arrangement(batch, (planes, rows, columns), problem))
    return tuple(found)
