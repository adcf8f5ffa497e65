"""Backward-data and backward-weight."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import ckarray

from .._problem import dtypes
from ._arrays import host, operands
from ._bounds import Expected
from ._geometry import split_options
from ._operations import reference_for
from ._product import expect_product, matmul
from ._windows import Window, extended, padded, window_view


@reference_for(ckarray.grouped_conv_bwd_data)
def grouped_conv_bwd_data(dy: Any, w: Any, input_shape: Any, **options: Any) -> Expected:
    """`ckarray.grouped_conv_bwd_data` in double precision, as a scatter through indices padded by `numpy.pad`.

    Examples
    --------
    >>> from ckarray import reference
    >>> options = {"input_shape": (1, 3), "padding": 1, "boundary": "wrap", "layout": "channels_first"}
    >>> reference.grouped_conv_bwd_data([[1, 0, 0]], [[[1, 10, 100]]], **options)
    array([[ 10, 100,   1]])
    """
    (dy, w), (dy_type, w_type) = operands(dy, w)
    geometry, fused = split_options(**options)
    of_x, of_w, of_dy = geometry.layouts(dy.ndim, w.ndim)
    if (param := options["param"]) is not None:
        lengths = param.input_lengths
    else:
        lengths = of_x.spatial_lengths(host(fused["out"]).shape if input_shape is None else input_shape)
    dy, w = of_dy.unpacked(dy), of_w.unpacked(w)
    windows = geometry.windows(lengths, w.shape[3:])
    # The element that each padded position holds, or -1.
    sources = [
        extended(np.arange(n), 0, window.pads, window.boundary, -1) for n, window in zip(lengths, windows, strict=True)
    ]

    def contract(dy: np.ndarray, w: np.ndarray) -> np.ndarray:
        total = _scattered(dy, w.conj(), windows, [len(source) for source in sources])
        for window, source, length in zip(windows, sources, lengths, strict=True):
            rows = np.moveaxis(total, window.axis, 0)
            folded = np.zeros((length, *rows.shape[1:]), total.dtype)
            np.add.at(folded, source[source >= 0], rows[source >= 0])
            total = np.moveaxis(folded, 0, window.axis)
        return of_x.packed(total)

    depth = w.shape[1] * math.prod(map(_most_terms, windows, sources))
    types, space = dtypes.of_product(dy_type, w_type, depth), range(3, dy.ndim)
    return expect_product(contract, dy, w, depth, types, peak_axes=((2, *space), (1, *space)), **fused)


def _scattered(dy: np.ndarray, w: np.ndarray, windows: Sequence[Window], lengths: Sequence[int]) -> np.ndarray:
    """(G, N, C, *padded) from dy, (G, N, K, *out), and w, (G, K, C, *filter)."""
    total = np.zeros((*dy.shape[:2], w.shape[2], *lengths), dy.dtype)
    reads = [window_view(np.arange(n), [window._replace(axis=0)]) for n, window in zip(lengths, windows, strict=True)]
    flat = dy.reshape(*dy.shape[:3], math.prod(dy.shape[3:]))
    for tap in np.ndindex(w.shape[3:]):
        weights = np.ascontiguousarray(w[:, None, :, :, *tap].swapaxes(2, 3))
        positions: tuple[Any, ...] = np.ix_(*(read[:, t] for read, t in zip(reads, tap, strict=True)))
        terms = matmul(weights, flat).reshape(*total.shape[:3], *dy.shape[3:])
        if not np.isfinite(weights).all():
            # dy has zeros around it, as constant padding has, and such a weight may meet them.
            around = np.zeros_like(total)
            phase: list[Any] = [
                slice(int(read[0, t]) % window.stride, None, window.stride)
                for read, t, window in zip(reads, tap, windows, strict=True)
            ]
            around[..., *phase] = np.expand_dims((0 * weights).sum(-1), tuple(range(3, total.ndim)))
            around[..., *positions] = 0
            total += around
        total[..., *positions] += terms
    return total


def _most_terms(window: Window, source: np.ndarray) -> int:
    """The most taps that meet on one position, times a bound on the positions that hold one element."""
    meeting = np.unique(np.arange(0, window.span, window.dilation) % window.stride, return_counts=True)[1].max()
    pads = source[: window.pads[0]], source[len(source) - window.pads[1] :]
    return int(meeting * (1 + sum(np.bincount(pad[pad >= 0]).max(initial=0) for pad in pads)))


@reference_for(ckarray.grouped_conv_bwd_weight)
def grouped_conv_bwd_weight(x: Any, dy: Any, weight_shape: Any, **options: Any) -> Expected:
    """`ckarray.grouped_conv_bwd_weight` in double precision, as a matrix product for each tap of x's windows.

    Examples
    --------
    >>> from ckarray import reference
    >>> options = {"weight_shape": (1, 1, 3), "padding": 1, "boundary": "wrap", "layout": "channels_first"}
    >>> reference.grouped_conv_bwd_weight([[1, 10, 100]], [[1, 0, 0]], **options)
    array([[[100,   1,  10]]])
    """
    (x, dy), (x_type, dy_type) = operands(x, dy)
    geometry, fused = split_options(**options)
    if (param := options["param"]) is not None:
        of_x, of_w, of_dy = geometry.layouts(x.ndim, param.ndim + 2)
        taps = param.filter_lengths
    else:
        shape = host(fused["out"]).shape if weight_shape is None else weight_shape
        of_x, of_w, of_dy = geometry.layouts(x.ndim, len(shape))
        taps = of_w.spatial_lengths(shape)
    x, dy = of_x.unpacked(x), of_dy.unpacked(dy)
    windows = geometry.windows(x.shape[3:], taps)
    depth = dy.shape[1] * math.prod(dy.shape[3:])

    def rows(array: np.ndarray) -> np.ndarray:
        """(G, channels, depth) from (G, N, channels, *out)."""
        return np.ascontiguousarray(array.swapaxes(1, 2)).reshape(array.shape[0], array.shape[2], depth)

    def contract(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        view, gradients = window_view(padded(x.conj(), windows), windows), rows(dy)
        total = np.zeros((x.shape[0], dy.shape[2], x.shape[2], *taps), x.dtype)
        for tap in np.ndindex(*taps):
            total[..., *tap] = matmul(gradients, rows(view[..., *tap]).swapaxes(1, 2))
        return of_w.packed(total)

    types, terms = dtypes.of_product(x_type, dy_type, depth), (1, *range(3, x.ndim))
    return expect_product(contract, x, dy, depth, types, peak_axes=(terms, terms), **fused)
