"""Grouped convolution."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import signal

import ckarray

from .._problem import dtypes
from ._arrays import operands
from ._bounds import Expected
from ._geometry import split_options
from ._operations import reference_for
from ._product import expect_product, matmul
from ._windows import Window, padded, window_view

# SciPy's direct sum takes seconds on one image of a ResNet layer. Past about a tenth of a second's worth of
# multiply-adds, a call counting as _CALL of them, the same sums are formed as a matrix product for each tap.
_SCIPY_WORK = 5_000_000
_CALL = 5_000


@reference_for(ckarray.grouped_conv)
def grouped_conv(x: Any, w: Any, **options: Any) -> Expected:
    """`ckarray.grouped_conv` in double precision, by `scipy.signal.correlate` on input padded by `numpy.pad`.

    A problem too large for SciPy's direct method is summed tap by tap, as matrix products of window views.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.grouped_conv([[1, 2, 3]], [[[1, 10]]], padding="causal", layout="channels_first")
    array([[10, 21, 32]])
    """
    (x, w), (x_type, w_type) = operands(x, w)
    geometry, fused = split_options(**options)
    of_x, of_w, of_result = geometry.layouts(x.ndim, w.ndim)
    x, w = of_x.unpacked(x), of_w.unpacked(w)
    windows = geometry.windows(x.shape[3:], w.shape[3:])

    def contract(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return of_result.packed(correlated(padded(x, windows), w, windows))

    depth = math.prod(w.shape[2:])
    types, terms = dtypes.of_product(x_type, w_type, depth), tuple(range(2, x.ndim))
    return expect_product(contract, x, w, depth, types, peak_axes=(terms, terms), **fused)


def correlated(x: np.ndarray, w: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """`by_scipy`, or `by_taps` where that would be slow."""
    calls = math.prod(x.shape[:2]) * w.shape[1] * math.prod(window.dilation for window in windows)
    work = x.size * w.shape[1] * math.prod(w.shape[3:]) + calls * _CALL
    return (by_scipy if x.size and work <= _SCIPY_WORK else by_taps)(x, w, windows)


def by_scipy(x: np.ndarray, w: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """(G, N, K, *out) from the padded x, (G, N, C, *in), and w, (G, K, C, *filter)."""
    lengths = [x.shape[window.axis] - window.span + 1 for window in windows]
    dense = np.empty((*x.shape[:2], w.shape[1], *lengths), x.dtype)
    # Zeros between the taps would spread NaN. A dilated filter is the plain one on each polyphase component of x.
    for phase in np.ndindex(*(min(window.dilation, length) for window, length in zip(windows, lengths, strict=True))):
        phase_slices = [slice(start, None, window.dilation) for start, window in zip(phase, windows, strict=True)]
        for g, n, k in np.ndindex(dense.shape[:3]):
            image = x[g, n, :, *phase_slices]
            dense[g, n, k, *phase_slices] = signal.correlate(image, w[g, k].conj(), "valid", method="direct")[0]
    strided: list[Any] = [slice(None, None, window.stride) for window in windows]
    return dense[..., *strided]


def by_taps(x: np.ndarray, w: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """The same as `by_scipy`, at the speed of BLAS."""
    view = window_view(x, windows)
    outputs = view.shape[3 : x.ndim]
    total = np.zeros((*x.shape[:2], w.shape[1], math.prod(outputs)), x.dtype)
    for tap in np.ndindex(w.shape[3:]):
        weights = np.ascontiguousarray(w[:, None, :, :, *tap])
        total += matmul(weights, np.ascontiguousarray(view[..., *tap]).reshape(*x.shape[:3], total.shape[-1]))
    return total.reshape(*total.shape[:3], *outputs)
