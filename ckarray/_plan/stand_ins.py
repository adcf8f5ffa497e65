"""The same layer at other sizes, on which the search is run in a problem's place.

A stand-in keeps what decides which kernels are legal and good: dtypes, channels, filters, the order of the axes in
memory, and alignment. It is only ever scored, so its arrays need not exist.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from .._problem.adjoint import Adjoint, Fold
from .._problem.exchange import LongFilter
from .._problem.overlap_add import Overlaps
from .._problem.pooling import BinaryChain, Element, Pooling, Unpooling
from .._problem.problems import Fused, Problem, Product, Ragged, Window
from .._problem.upsampling import Upsampled
from .._problem.views import VECTOR_BYTES, Shape, View
from .pool_pass import Pass

_LONGEST_EXACT = 16  # up to here each length is a range of its own, since it decides which kernels apply
_LONGEST_EXACT_SIDE = 32  # the same for a side of a GEMM
_LONGEST_EXACT_INNER = 128  # the same for an axis that lies within a pooled one
_LONGEST_SHORT = 256  # of a pooled axis that one tile may span
# The pixels of an image, and the elements of a batch: large, middling and small images on a full card, and a small job.
_STANDARD_SIZES = ((1 << 18, 1 << 26), (3600, 1 << 25), (200, 1 << 23), (2500, 1 << 19))

Lengths = Mapping[int, int]  # by axis


def stand_in(problem: Problem) -> Problem:
    """The one that all sizes near this problem's share."""
    if isinstance(problem, Fold | Overlaps | LongFilter | BinaryChain) or not problem.x.size:
        return problem
    if isinstance(problem, Product) and not problem.windows:
        return _gemm(problem)
    x, images = problem.x, {}
    for axis in _image_axes(problem):
        vector = _vector_length(axis, x) if x.shape[axis] > 1 and x.is_dense(axis) else 1
        images[axis] = _aligned_like(x.shape[axis], _middle(x.shape[axis], 2, 1), vector)
    if isinstance(problem, Pass):
        return _pooling(problem, images)
    # A weight gradient's tile spans several small images, and so must fit their size.
    exact = _LONGEST_EXACT_SIDE if isinstance(problem, Product) and problem.is_weight_gradient else _LONGEST_EXACT
    return _resized(problem, images, lambda outputs: _middle(outputs, 2, exact))


def at_standard_sizes(problem: Problem) -> Iterator[Problem]:
    """They depend on the layer and its alignment alone, so the kernels that win there serve a stream of images."""
    if isinstance(problem, Pass) and not _image_axes(problem):  # one image shares its kernels with a batch
        problem = problem.arranged([None, *range(problem.x.ndim)], problem.windows)
    images, space = _image_axes(problem), _space(problem)
    views = problem.x, problem.w if isinstance(problem, Product) and problem.is_weight_gradient else problem.out
    channels = max(math.prod(n for axis, n in enumerate(view.shape) if axis not in (*images, *space)) for view in views)
    for pixels, elements in _STANDARD_SIZES:
        count = max(elements // (channels * pixels), 1)
        side = round(max(pixels, 0 if images else elements // channels) ** (1 / len(space)))
        counts = dict.fromkeys(images, 1) | dict.fromkeys(images[-1:], count)
        yield _resized(problem, counts, lambda _, side=side: side)  # type: ignore[misc]


def _middle(length: int, octaves: int, longest_exact: int) -> int:
    """Of the range that holds `length`. Past the exact lengths, each range spans so many octaves."""
    if length <= longest_exact:
        return length
    ranges_below = ((length // longest_exact).bit_length() - 1) // octaves
    middle = longest_exact * 2 ** (octaves * (ranges_below + 0.5))
    return math.ceil(0.96 * middle)  # off a power of two, which every tile would divide


def _vector_length(axis: int, *views: View) -> int:
    """The elements along `axis` after which its alignment repeats."""
    return VECTOR_BYTES // math.gcd(VECTOR_BYTES, *[view.strides[axis] for view in views])


def _aligned_like(length: int, near: int, vector: int) -> int:
    """The first length from `near` on that is as far a multiple of `vector`, a power of two, as `length` is."""
    step = math.gcd(length, vector)
    return near + (step - near) % min(2 * step, vector)


def _side(length: int, vector: int) -> int:
    if length <= _LONGEST_EXACT_SIDE:
        return length
    return _aligned_like(length, _middle(length, 1, _LONGEST_EXACT_SIDE), vector)


def _gemm(problem: Product) -> Product:
    x, w, out, is_symmetric = problem.x, problem.w, problem.out, problem.is_symmetric
    columns = _side(problem.columns, max(_vector_length(-2, w), 2 * _vector_length(-1, out)))  # stores go by sectors
    rows = columns if is_symmetric else _side(problem.rows, _vector_length(-2, x, out))
    depth = _side(problem.channels, _vector_length(-1, x, w))
    batch = [_middle(length, 1, 2) for length in problem.batch_shape]
    x, w = _with_shape(x, (*batch, rows, depth)), _with_shape(w, (*batch, columns, depth))
    out = _with_shape(out, (*batch, rows, columns))
    if isinstance(problem, Ragged):
        problem = problem.changed(ends=_with_lengths(problem.ends, {0: batch[0]}), first_row=0)
    if x.slot == w.slot and x == w and not is_symmetric:  # two parts of one array
        w = replace(w, slot=w.slot + 1)
    return problem.changed(x=x, w=w, out=out, ds=tuple([_with_shape(d, out.shape) for d in problem.ds]))


def _pooling(problem: Pass, images: Lengths) -> Problem:
    def inner(length: int) -> int:  # an axis that an earlier pass pooled follows the image's size
        return _aligned_like(length, _middle(length, 2, _LONGEST_EXACT_INNER), VECTOR_BYTES)

    def outputs(length: int) -> int:  # a tile that is cut to a short axis should span most of its range
        is_short = _LONGEST_EXACT < length <= _LONGEST_SHORT
        return math.ceil(0.9 * 2 ** (length - 1).bit_length()) if is_short else _middle(length, 2, _LONGEST_EXACT)

    batch = {axis: images.get(axis) or inner(problem.x.shape[axis]) for axis in range(problem.batch_rank)}
    problem = replace(problem, cval=problem.cval and Element.of(0, problem.cval.dtype))
    return _resized(replace(problem, fixed_divisor=1, divisors=(None,) * problem.x.ndim), batch, outputs)


def _space(problem: Problem) -> range:
    stop = problem.x.ndim - isinstance(problem, Fused)
    return range(stop - len(problem.windows), stop)


def _image_axes(problem: Problem) -> list[int]:
    """Those that lie outside the windows' axes in memory, and share their filters."""
    x, w, space = problem.x, getattr(problem, "w", None), _space(problem)
    if isinstance(problem, Product) and problem.is_weight_gradient:
        return [x.ndim - 1]
    outermost = max(abs(x.strides[axis]) for axis in space)
    axes = [axis for axis in range(space.start) if x.shape[axis] == 1 or abs(x.strides[axis]) >= outermost]
    if not isinstance(problem, Fused):
        return axes
    shared = (axis for axis in axes if axis < problem.batch_rank and not (w and w.shape[axis] > 1 and w.strides[axis]))
    return [*shared, problem.batch_rank]


def _with_outputs(window: Window, least: int, vectors: tuple[int, int]) -> Window:
    """With at least so many outputs. Its length and outputs stay as far multiples of `vectors` as they are."""
    if least == window.outputs:
        return window
    if window.up > 1:  # its kernels take any alignment
        return replace(window, length=least * window.stride // window.up + 1, outputs=least)
    wanted = tuple(map(math.gcd, (window.length, window.outputs), vectors))
    overhang = window.span - window.stride - window.left - window.right
    sizes = (
        (max(outputs * window.stride + overhang, 1) + unread, outputs)
        for outputs in range(least, least + max(vectors))
        for unread in range(min(window.stride, vectors[0]))
    )
    plain = max(least * window.stride + overhang, 1), least
    length, outputs = next((size for size in sizes if tuple(map(math.gcd, size, vectors)) == wanted), plain)
    return replace(window, length=length, outputs=outputs)


def _resized(problem: Problem, images: Lengths, outputs_for: Callable[[int], int]) -> Problem:
    """With these counts of images, and along each window's axis about `outputs_for` its present outputs."""
    is_gradient = isinstance(problem, Product) and problem.is_weight_gradient
    # The fields whose arrays have the windows' lengths, and those that have the forward pass's outputs.
    inputs, results = ["x"], ["w"] if is_gradient else ["out", "ds", "indices"]
    if isinstance(problem, Adjoint | Unpooling):
        inputs, results = ["out", "ds"], ["x", "indices"]
    windows, lengths, outputs = [], {**images}, {**images}
    for axis, window in zip(_space(problem), problem.windows, strict=True):
        window = window.exchanged() if is_gradient else window
        vectors = _vector_length(axis, getattr(problem, inputs[0])), _vector_length(axis, getattr(problem, results[0]))
        window = _with_outputs(window, outputs_for(window.outputs), vectors)
        outputs[axis], window = window.outputs, window.exchanged() if is_gradient else window
        lengths[axis] = window.length
        windows.append(window)

    fields: dict[str, Any] = {"windows": tuple(windows)}
    for names, sizes in (inputs, lengths), (results, outputs):
        for name in names:
            if isinstance(views := getattr(problem, name, None), View):
                fields[name] = _with_lengths(views, sizes)
            elif views:
                fields[name] = tuple(_with_lengths(view, sizes) for view in views)
    if isinstance(problem, Product | Adjoint | Upsampled) and not is_gradient:
        fields["w"] = _with_lengths(problem.w, {axis: n for axis, n in images.items() if axis < problem.batch_rank})
    if isinstance(problem, Pooling | Unpooling):
        ravel = replace(getattr(problem, inputs[0]), strides=problem.index_strides)
        fields["index_strides"] = _with_lengths(ravel, lengths, 1).strides
    return problem.changed(**fields)


def _with_lengths(view: View, lengths: Lengths, itemsize: int = 0) -> View:
    return _with_shape(view, tuple([lengths.get(axis, length) for axis, length in enumerate(view.shape)]), itemsize)


def _with_shape(view: View, shape: Shape, itemsize: int = 0) -> View:
    """In the same order in memory. An axis that was broadcast, reversed or after a gap still is, and is as aligned."""
    lengths, steps, strides = view.shape, view.strides, [0] * len(shape)
    old_extent = extent = itemsize or view.dtype.itemsize
    is_whole = 0 not in steps or view.distinct_size == view.size
    for is_one, step, _, axis in sorted([(n == 1, abs(steps[axis]), -axis, axis) for axis, n in enumerate(lengths)]):
        if lengths[axis] <= 1:
            step = old_extent * is_whole
        if not step or (is_one and shape[axis] == 1):
            continue
        if step != old_extent:
            extent += -extent % VECTOR_BYTES + math.gcd(step, VECTOR_BYTES)
        strides[axis] = -extent if steps[axis] < 0 else extent
        old_extent, extent = step * lengths[axis], extent * shape[axis]
    return View(view.slot, view.dtype, shape, tuple(strides), view.offset % VECTOR_BYTES, view.slot_alignment)
