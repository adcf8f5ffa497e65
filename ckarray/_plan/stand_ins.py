"""A layer at a few standard sizes.

Some families have dozens of kernels that are nearly as good as each other, and each size would pick another. Those
that win at these sizes serve the layer at all others, so a stream of images compiles few kernels.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from .._problem.adjoint import Adjoint
from .._problem.pooling import Pooling
from .._problem.problems import Fused, Problem, Product, Window
from .._problem.views import VECTOR_BYTES, View, memory_order

# The pixels of an image, and the elements of a batch: large, middling and small images on a full card, and a small job.
_SIZES = ((1 << 18, 1 << 26), (3600, 1 << 25), (200, 1 << 23), (2500, 1 << 19))


def stand_ins(problem: Problem, is_gradient: bool) -> Iterator[Problem]:
    """They depend on the layer, and on whether its rows are aligned, but not on the problem's own size."""
    x, rank = problem.x, len(problem.windows)
    first = x.ndim - rank - isinstance(problem, Fused)
    space = range(first, first + rank)
    images = [x.ndim - 1] if is_gradient else _image_axes(problem, space)
    channels = max(
        math.prod(length for axis, length in enumerate(view.shape) if axis not in (*images, *space))
        for view in (x, getattr(problem, "w" if is_gradient else "out"))
    )
    # The array whose lengths the windows slide over.
    slid = problem.out if isinstance(problem, Adjoint) else x
    for pixels, elements in _SIZES:
        count = max(elements // (channels * pixels), 1) if images else 1
        extent = round(max(pixels, 0 if images else elements // channels) ** (1 / rank))
        windows = tuple(_window(w, extent, slid, axis, is_gradient) for axis, w in enumerate(problem.windows, first))
        batch = dict.fromkeys(images, 1) | dict.fromkeys(images[-1:], count)
        lengths, taps, outputs = (
            batch | {axis: getattr(window, name) for axis, window in enumerate(windows, first)}
            for name in ("length", "taps", "outputs")
        )
        if isinstance(problem, Adjoint):
            lengths, outputs = outputs, lengths
        yield _resized(replace(problem, windows=windows), lengths, taps if is_gradient else outputs, is_gradient)


def _image_axes(problem: Problem, space: range) -> list[int]:
    """Those that lie outside the windows' axes in memory, and share their filters."""
    x, w = problem.x, getattr(problem, "w", None)
    outermost = max(abs(x.strides[axis]) for axis in space)
    axes = [axis for axis in range(space.start) if x.shape[axis] == 1 or abs(x.strides[axis]) >= outermost]
    if not isinstance(problem, Fused):
        return axes
    shared = (axis for axis in axes if axis < problem.batch_rank and not (w and w.shape[axis] > 1 and w.strides[axis]))
    return [*shared, problem.batch_rank]


def _window(window: Window, extent: int, slid: View, axis: int, is_gradient: bool) -> Window:
    """With about `extent` outputs."""
    if is_gradient:
        return _window(window.exchanged(), extent, slid, axis, False).exchanged()
    pad = max(window.left, 0)
    length = extent * window.stride + max(window.span - 1 - 2 * pad, 0)
    if abs(slid.strides[axis]) == slid.dtype.itemsize:
        vector = VECTOR_BYTES // slid.dtype.itemsize
        length += -length % vector if window.length % vector == 0 else 1 - length % 2
    outputs = (length + 2 * pad - window.span) // window.stride + 1
    return replace(window, length=length, outputs=outputs, left=pad, right=pad)


def _resized(problem: Problem, inputs: Mapping[int, int], results: Mapping[int, int], is_gradient: bool) -> Problem:
    x = _dense(problem.x, inputs)
    if isinstance(problem, Pooling):
        ravel = _dense(replace(problem.x, strides=problem.index_strides), inputs).strides
        indices = problem.indices and _dense(problem.indices, results)
        return replace(problem, x=x, out=_dense(problem.out, results), indices=indices, index_strides=ravel)
    assert isinstance(problem, Fused)
    if isinstance(problem, Product | Adjoint):
        shared = {axis: 1 for axis in inputs if axis < problem.batch_rank}
        problem = replace(problem, w=_dense(problem.w, results if is_gradient else shared))
    if is_gradient:
        return replace(problem, x=x)
    return replace(problem, x=x, out=_dense(problem.out, results), ds=tuple(_dense(d, results) for d in problem.ds))


def _dense(view: View, lengths: Mapping[int, int]) -> View:
    """With these axes' lengths changed, in the same order in memory. What was broadcast still is."""
    shape = tuple(lengths.get(axis, length) for axis, length in enumerate(view.shape))
    is_whole = view.distinct_size == view.size
    order = [axis for axis in reversed(memory_order(view)) if view.strides[axis] or is_whole]
    step, strides = abs(view.strides[order[0]]) if order else 0, [0] * view.ndim
    for axis in order:
        strides[axis], step = step, step * shape[axis]
    return replace(view, shape=shape, strides=tuple(strides), offset=view.offset % VECTOR_BYTES)
