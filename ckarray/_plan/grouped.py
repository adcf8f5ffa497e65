"""A grouped convolution with one axis for the channels of all groups, so that a tile can span several groups."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from .._problem.problems import Product, Window
from .._problem.views import View


class GroupedLayer:
    """Its views are (images, *space, all channels), and its windows those of the forward pass, the images' first."""

    def __init__(self, groups: int, views: Sequence[View], windows: Sequence[Window]) -> None:
        views, self.windows = _with_plain_pointwise_axes(views, [pointwise(views[0].shape[0]), *windows])
        self.x, self.y, *self.ds = views  # y is the result, or for a weight gradient dy
        self.groups, self.channels, self.filters = groups, self.x.shape[-1] // groups, self.y.shape[-1] // groups
        self.taps = math.prod([window.taps for window in self.windows])

    @classmethod
    def forward(cls, problem: Product) -> Self | None:
        """A batch of GEMMs is a pointwise convolution of one image."""
        views = problem.x, problem.out, *problem.ds
        if not problem.windows:
            return cls._of(problem, views, (None, 1, 0, 2), [pointwise(problem.rows)])
        return cls._of(problem, views, (*range(1, problem.x.ndim - 1), 0, -1), problem.windows)

    @classmethod
    def of_gradient(cls, problem: Product) -> Self | None:
        """The layer whose weight gradient `problem` is."""
        if not (problem.windows and problem.has_gradient_shape):
            return None
        windows = [window.exchanged() for window in problem.windows]
        return cls._of(problem, (problem.x, problem.w), (-1, *range(2, problem.x.ndim - 1), 0, 1), windows)

    @classmethod
    def _of(
        cls, problem: Product, views: Sequence[View], order: Sequence[int | None], windows: Sequence[Window]
    ) -> Self | None:
        """`order` ends in the groups and their channels, which one stride must walk. Padding must hold no `fill`."""
        if problem.batch_rank != 1 or problem.fill or not problem.x.size:
            return None
        merged = _merged([view.arranged(order) for view in views], len(order) - 2)
        return cls(problem.batches, merged, windows) if merged else None


def pointwise(length: int) -> Window:
    return Window(length, 1, length)


def _merged(views: Sequence[View], axis: int) -> list[View] | None:
    """With `axis` and the next as one, if the strides of all allow it."""
    found = [merged for view in views if (merged := view.merged(axis, axis + 2))]
    return found if len(found) == len(views) else None


def _with_plain_pointwise_axes(
    views: Sequence[View], windows: list[Window]
) -> tuple[Sequence[View], tuple[Window, ...]]:
    """Along an axis of one tap, x leaves out what is not read. Two such axes become one, which has longer rows."""
    for axis in reversed(range(1, len(windows))):
        window, x = windows[axis], views[0]
        if window.taps > 1 or window.reads_padding:
            continue
        x = x.cut(axis, slice(-window.left, window.outputs - window.left))
        strides = (*x.strides[:axis], x.strides[axis] * window.stride, *x.strides[axis + 1 :])
        views = [replace(x, strides=strides), *views[1:]]
        if any(each == pointwise(each.length) for each in windows[axis + 1 : axis + 2]) and (
            merged := _merged(views, axis)
        ):
            views = merged
            del windows[axis + 1]
        windows[axis] = pointwise(views[0].shape[axis])
    return views, tuple(windows)
