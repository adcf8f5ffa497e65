"""The SciPy-shaped filters."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import signal

import ckarray

from .._problem import dtypes
from ._arrays import operands, widened
from ._bounds import Expected
from ._conv import correlated
from ._operations import reference_for
from ._product import expect_product
from ._windows import Window, make_windows, padded, per_axis


@reference_for(ckarray.convolve)
def convolve(**arguments: Any) -> Expected:
    """`ckarray.convolve` in double precision, by SciPy on input padded by `numpy.pad`.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.convolve([1, 2, 3], [1, 10], cval=5)
    array([51, 12, 23, 35])
    """
    return _expect_whole(flip=True, **arguments)


@reference_for(ckarray.correlate)
def correlate(**arguments: Any) -> Expected:
    """`ckarray.correlate` in double precision, by SciPy on input padded by `numpy.pad`.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.correlate([1, 2, 3], [1, 10], "same")
    array([10, 21, 32])
    """
    return _expect_whole(flip=False, **arguments)


@reference_for(ckarray.convolve_separable)
def convolve_separable(**arguments: Any) -> Expected:
    """`ckarray.convolve_separable` in double precision, as one convolution with the outer product of `ws`.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.convolve_separable([[1, 2], [3, 4]], [[1, 1], [1, 10]], "valid")
    array([[46]])
    """
    return _expect_separable(flip=True, **arguments)


@reference_for(ckarray.correlate_separable)
def correlate_separable(**arguments: Any) -> Expected:
    """`ckarray.correlate_separable` in double precision, as one correlation with the outer product of `ws`.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.correlate_separable([[1, 2], [3, 4]], [[1, 1], [1, 10]], "valid")
    array([[64]])
    """
    return _expect_separable(flip=False, **arguments)


def _expect_whole(x: Any, w: Any, axes: Any, **options: Any) -> Expected:
    (x, w), counted = operands(x, w)
    filtered = _filtered(x.ndim, axes)
    if w.ndim == len(filtered):
        w = np.expand_dims(w, [axis for axis in range(x.ndim) if axis not in filtered])
    w = np.array(w, ndmin=x.ndim)
    taps = math.prod(w.shape[axis] for axis in filtered)
    return _expect(x, w, filtered, taps, _types(counted, taps, options["cval"]), **options)


def _expect_separable(x: Any, ws: Sequence[Any], axes: Any, **options: Any) -> Expected:
    (x, *factors), counted = operands(x, *ws)
    filtered = _filtered(x.ndim, axes)
    # Integer taps may wrap in their product only where the sum is an integer too.
    taps = [widened(factor) for factor in factors]
    if max(map(dtypes.kind, counted)) >= dtypes.REAL:
        taps = [each.astype(np.result_type(each, np.float64)) for each in taps]
    w = functools.reduce(np.multiply.outer, taps)
    w = np.expand_dims(w, [axis for axis in range(x.ndim) if axis not in filtered])
    types = _types(counted, w.size, options["cval"])
    # Each pass rounds at the size of its own sums, which a later pass may cancel. So each tap counts twice.
    depth = 2 * sum(factor.size for factor in factors)
    return _expect(x, w, filtered, depth, types, in_passes=len(factors) > 1, **options)


def _filtered(ndim: int, axes: Any) -> list[int]:
    return list(range(ndim)) if axes is None else [int(axis) % ndim for axis in per_axis(axes, 1)]


def _types(given: Sequence[np.dtype], taps: int, cval: complex) -> tuple[np.dtype, np.dtype]:
    """The accumulator's and the result's dtype, from x's and the filters'."""
    floating = [dtype for dtype in given if dtypes.kind(dtype) >= dtypes.REAL]
    if floating:
        result = functools.reduce(lambda a, b: dtypes.of_product(a, b, 1)[1], [*floating, *given])
        return dtypes.of_product(result, result, 1)
    data, *weights = map(dtypes.magnitude, given)
    worst = max(data, abs(int(cval.real))) * math.prod(weights) * taps
    narrow = max(dtype.itemsize for dtype in given) == 1 and worst < 2**31
    return (dtypes.INT32, dtypes.INT32) if narrow else (dtypes.INT64, dtypes.INT64)


def _expect(
    x: np.ndarray,
    w: np.ndarray,
    filtered: list[int],
    depth: int,
    types: tuple[np.dtype, np.dtype],
    flip: bool,
    mode: str,
    boundary: str | Sequence[str],
    cval: Any,
    stride: Any,
    dilation: Any,
    up: Any,
    **fused: Any,
) -> Expected:
    w = np.flip(w, tuple(filtered)) if flip else w.conj() if np.iscomplexobj(w) else w
    windows = make_windows(x.shape, filtered, [w.shape[axis] for axis in filtered], stride, dilation, "full", boundary)
    windows = [window._replace(pads=_pads(mode, window.span)) for window in windows]
    ups = [int(factor) for factor in per_axis(up, len(filtered))]
    if max(ups) > 1:
        return _expect_upsampled(x, w, windows, ups, mode, cval, depth=depth, types=types, **fused)
    # An axis with no outputs has no windows to view, so it is worked out for one element, which is then dropped.
    empty = [window.axis for window in windows if x.shape[window.axis] + sum(window.pads) < window.span]
    if empty:
        x = np.zeros([1 if axis in empty else length for axis, length in enumerate(x.shape)], x.dtype)
    kept = tuple(slice(0 if axis in empty else None) for axis in range(x.ndim))

    # Zeros are added only as each sum is formed, since a non-finite weight may skip them; a cval is data like x.
    def extend(x: np.ndarray) -> np.ndarray:
        return padded(x, windows, x.dtype.type(cval if np.iscomplexobj(x) else cval.real)) if cval else x

    def contract(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return _sums(x if cval else padded(x, windows), w, windows)[kept]

    return expect_product(contract, x, w, depth, types, extend=extend, **fused)


def _expect_upsampled(
    x: np.ndarray, w: np.ndarray, windows: Sequence[Window], ups: Sequence[int], mode: str, cval: Any, **fused: Any
) -> Expected:
    """Each tap adds its multiple of the extended x to every `up`-th place of the result, so no zero is multiplied."""
    places, extending = [], []
    for window, up in zip(windows, ups, strict=True):
        count, (left, right) = x.shape[window.axis], window.pads
        end = right + (count * up if mode == "same" else max((count - 1) * up + 1, 0))
        places.append(range(-left, end))  # with x's first sample at 0
        samples = places[-1][left % up :: up]
        extending.append(window._replace(pads=(left // up, len(samples) - left // up - count)))

    def extend(x: np.ndarray) -> np.ndarray:
        return padded(x, extending, x.dtype.type(cval if np.iscomplexobj(x) else cval.real)) if cval else x

    def contract(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        axes, rank = [window.axis for window in windows], len(windows)
        x, w = (np.moveaxis(each, axes, range(rank)) for each in (x if cval else padded(x, extending), w))
        lengths = [len(along) + window.span - 1 for along, window in zip(places, windows, strict=True)]
        full = np.zeros((*lengths, *np.broadcast_shapes(x.shape[rank:], w.shape[rank:])), x.dtype)
        for tap in np.ndindex(w.shape[:rank]):
            starts = (
                each.span - 1 - t * each.dilation + each.pads[0] % u
                for each, t, u in zip(windows, tap, ups, strict=True)
            )
            full[*(slice(s, s + n * u, u) for s, n, u in zip(starts, x.shape, ups, strict=False))] += x * w[tap]
        kept = (slice(each.span - 1, len(along), each.stride) for each, along in zip(windows, places, strict=True))
        return np.moveaxis(full[*kept], range(rank), axes)

    return expect_product(contract, x, w, extend=extend, **fused)


def _pads(mode: str, span: int) -> tuple[int, int]:
    if mode != "same":
        return (span - 1, span - 1) if mode == "full" else (0, 0)
    # SciPy says which element of the full result comes first.
    (first,) = signal.convolve([1], np.arange(span), "same", method="direct").tolist()
    return span - 1 - first, first


def _sums(x: np.ndarray, w: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """The correlation of the padded x with w, each pair that broadcasting makes being a group of its own."""
    axes, rank = [window.axis for window in windows], len(windows)
    x, w = (np.moveaxis(array, axes, range(-rank, 0)) for array in (x, w))
    batch = np.broadcast_shapes(x.shape[:-rank], w.shape[:-rank])
    x, w = (
        np.broadcast_to(array, batch + array.shape[-rank:]).reshape(math.prod(batch), 1, 1, *array.shape[-rank:])
        for array in (x, w)
    )
    sums = correlated(x, w, [window._replace(axis=axis) for axis, window in enumerate(windows, 3)])
    return np.moveaxis(sums.reshape(batch + sums.shape[3:]), range(-rank, 0), axes)
