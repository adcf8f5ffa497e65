"""Basic indexing and reshaping: the shapes that they give, and the views."""

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._problem.views import Shape, View, merge_axes

Part = int | range | None  # of an index: a position, a run of them, or a new axis


def axes_of(given: Any, ndim: int) -> Shape:
    """One axis or several, counted from the first."""
    if type(given) is int:
        return _axes_of(ndim, given)
    return _axes_of(ndim, *map(operator.index, given if type(given) is tuple or np.iterable(given) else [given]))


@functools.lru_cache(maxsize=1024)
def _axes_of(ndim: int, *axes: int) -> Shape:
    return normalize_axis_tuple(axes, ndim)


def indexed(shape: Shape, key: Any) -> tuple[Shape, tuple[Part, ...]]:
    """The result's shape, and `key` with a part for each axis."""
    given = key if type(key) is tuple else (key,)
    spare, ellipses = len(shape), 0
    for part in given:
        spare -= part is not None and part is not ...
        ellipses += part is ...
    if spare < 0 or ellipses > 1:
        raise ValueError(f"the index {key!r} does not fit an array of shape {shape}")
    axis = 0
    lengths: Shape = ()
    parts: tuple[Part, ...] = ()
    for part in given if ellipses or not spare else (*given, ...):
        if part is None:
            lengths += (1,)
            parts += (None,)
        elif part is ...:
            lengths += shape[axis : axis + spare]
            parts += (*map(range, shape[axis : axis + spare]),)
            axis += spare
        elif type(part) is slice:
            run = range(shape[axis])[part]
            lengths += (len(run),)
            parts += (run,)
            axis += 1
        else:
            parts += (_position(part, shape[axis]),)
            axis += 1
    return lengths, parts


def _position(given: Any, length: int) -> int:
    if isinstance(given, bool) or getattr(given, "shape", ()) != () or not hasattr(given, "__index__"):
        raise TypeError(f"a fused function indexes by integers, slices, None and ..., not by {type(given).__name__}")
    position = operator.index(given)
    if not -length <= position < length:
        raise ValueError(f"the index {position} is out of bounds for an axis of length {length}")
    return position % length


def indexed_view(view: View, parts: tuple[Part, ...]) -> View:
    axes, axis = list[int | None](), 0
    for part in parts:
        if part is not None:
            view = view.selected(axis, range(part, part + 1) if isinstance(part, int) else part or range(0))
        if not isinstance(part, int):
            axes.append(None if part is None else axis)
        axis += part is not None
    return view.arranged(axes)


@functools.lru_cache(maxsize=1024)
def reshaped(shape: Shape, lengths: Shape) -> Shape:
    """`lengths`, with any -1 worked out."""
    size, known = math.prod(shape), math.prod([length for length in lengths if length >= 0])
    found = tuple([size // (known or 1) if length < 0 else length for length in lengths])
    if math.prod(found) != size or sum([length < 0 for length in lengths]) > bool(known):
        raise ValueError(f"an array of shape {shape} cannot be reshaped to {lengths}")
    return found


def reshaped_view(view: View, shape: Shape) -> View | None:
    """None if no strides can walk it so."""
    runs, strides = merge_axes(view.shape, [view.strides]), [0] * len(shape)
    left, stride = 1, 0
    for axis in reversed(range(len(shape)) if view.size else ()):
        if shape[axis] > 1:
            if left == 1:
                left, (stride,) = runs.pop()
            if left % shape[axis]:
                return None
            strides[axis], left, stride = stride, left // shape[axis], stride * shape[axis]
    return View(view.slot, view.dtype, shape, tuple(strides), view.offset, view.slot_alignment)
