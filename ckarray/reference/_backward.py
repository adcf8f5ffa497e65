"""Backward-data and backward-weight."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._problem import dtypes
from ._arrays import host, operands
from ._bounds import Expected
from ._conv import _layouts
from ._product import expect_product, matmul
from ._windows import Slide, extended, padded, pads_of, slides, windows


def grouped_conv_bwd_data(
    dy: Any,
    w: Any,
    param: Any = None,
    *,
    input_shape: Sequence[int] | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | Sequence[str] = "channels_last",
    boundary: str | Sequence[str] = "constant",
    ds: Sequence[Any] = (),
    epilogue: Callable[..., Any] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    store: str = "set",
    k_batch: int | None = None,
    precision: str = "auto",
) -> np.ndarray:
    """`ckarray.grouped_conv_bwd_data` in double precision, as a scatter through indices padded by `numpy.pad`.

    Parameters
    ----------
    dy, w, param, input_shape, stride, padding, dilation, groups, layout, boundary
        As for `ckarray.grouped_conv_bwd_data`. GPU arrays are copied to the host.
    ds, epilogue, out, out_dtype, store, k_batch, precision
        As for `ckarray.grouped_conv_bwd_data`. `out` gives the shape and is read for ``store="add"``, never written.

    Returns
    -------
    numpy.ndarray
        float64, complex128 or int64, before any rounding into the result's dtype.

    Examples
    --------
    >>> from ckarray import reference
    >>> options = {"input_shape": (1, 3), "padding": 1, "boundary": "wrap", "layout": "channels_first"}
    >>> reference.grouped_conv_bwd_data([[1, 0, 0]], [[[1, 10, 100]]], **options)
    array([[ 10, 100,   1]])
    """
    return expect_grouped_conv_bwd_data(**locals()).value


@np.errstate(all="ignore")
def expect_grouped_conv_bwd_data(
    dy: Any,
    w: Any,
    param: Any,
    input_shape: Sequence[int] | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    layout: str | Sequence[str],
    boundary: str | Sequence[str],
    **fused: Any,
) -> Expected:
    (dy, w), (dy_type, w_type) = operands(dy, w)
    of_x, of_w, of_dy = _layouts(layout, dy.ndim, w.ndim)
    if param is not None:
        groups, stride, dilation, padding = param.G, param.strides, param.dilations, pads_of(param, param.ndim)
        lengths = param.input_lengths
    else:
        shape = host(fused["out"]).shape if input_shape is None else input_shape
        lengths = [shape[of_x.given.index(letter)] for letter in of_x.wanted[3:]]
    dy, w = of_dy.unpacked(dy, groups), of_w.unpacked(w, groups)
    moves = slides((0, 0, 0, *lengths), range(3, dy.ndim), w.shape[3:], stride, dilation, padding, boundary)
    # The element that each padded position holds, or -1.
    holds = [extended(np.arange(n), 0, move.pads, move.boundary, -1) for n, move in zip(lengths, moves, strict=True)]

    def contract(dy: np.ndarray, w: np.ndarray) -> np.ndarray:
        total = _scattered(dy, w.conj(), moves, [len(held) for held in holds])
        for move, held, length in zip(moves, holds, lengths, strict=True):
            lines = np.moveaxis(total, move.axis, 0)
            folded = np.zeros((length, *lines.shape[1:]), total.dtype)
            np.add.at(folded, held[held >= 0], lines[held >= 0])
            total = np.moveaxis(folded, 0, move.axis)
        return of_x.packed(total)

    depth = w.shape[1] * math.prod(map(_most_terms, moves, holds))
    return expect_product(contract, dy, w, depth, dtypes.of_product(dy_type, w_type, depth), **fused)


def _scattered(dy: np.ndarray, w: np.ndarray, moves: Sequence[Slide], lengths: Sequence[int]) -> np.ndarray:
    """(G, N, C, *padded) from dy, (G, N, K, *out), and w, (G, K, C, *filter)."""
    total = np.zeros((*dy.shape[:2], w.shape[2], *lengths), dy.dtype)
    reads = [windows(np.arange(n), [move._replace(axis=0)]) for n, move in zip(lengths, moves, strict=True)]
    flat = dy.reshape(*dy.shape[:3], math.prod(dy.shape[3:]))
    for tap in np.ndindex(w.shape[3:]):
        weights = np.ascontiguousarray(w[:, None, :, :, *tap].swapaxes(2, 3))
        places: tuple[Any, ...] = np.ix_(*(read[:, t] for read, t in zip(reads, tap, strict=True)))
        terms = matmul(weights, flat).reshape(*total.shape[:3], *dy.shape[3:])
        if not np.isfinite(weights).all():
            # dy has zeros around it, as constant padding has, and such a weight may meet them.
            around = np.zeros_like(total)
            phase: list[Any] = [
                slice(int(read[0, t]) % m.stride, None, m.stride) for read, t, m in zip(reads, tap, moves, strict=True)
            ]
            around[..., *phase] = np.expand_dims((0 * weights).sum(-1), tuple(range(3, total.ndim)))
            around[..., *places] = 0
            total += around
        total[..., *places] += terms
    return total


def _most_terms(move: Slide, held: np.ndarray) -> int:
    """The most taps that meet on one position, times a bound on the positions that hold one element."""
    meeting = np.unique(np.arange(0, move.span, move.dilation) % move.stride, return_counts=True)[1].max()
    pads = held[: move.pads[0]], held[len(held) - move.pads[1] :]
    return int(meeting * (1 + sum(np.bincount(pad[pad >= 0]).max(initial=0) for pad in pads)))


def grouped_conv_bwd_weight(
    x: Any,
    dy: Any,
    param: Any = None,
    *,
    weight_shape: Sequence[int] | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | Sequence[str] = "channels_last",
    boundary: str | Sequence[str] = "constant",
    ds: Sequence[Any] = (),
    epilogue: Callable[..., Any] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    store: str = "set",
    k_batch: int | None = None,
    precision: str = "auto",
) -> np.ndarray:
    """`ckarray.grouped_conv_bwd_weight` in double precision, as a matrix product for each tap of x's windows.

    Parameters
    ----------
    x, dy, param, weight_shape, stride, padding, dilation, groups, layout, boundary
        As for `ckarray.grouped_conv_bwd_weight`. GPU arrays are copied to the host.
    ds, epilogue, out, out_dtype, store, k_batch, precision
        As for `ckarray.grouped_conv_bwd_weight`. `out` gives the shape and is read for ``store="add"``, never written.

    Returns
    -------
    numpy.ndarray
        float64, complex128 or int64, before any rounding into the result's dtype.

    Examples
    --------
    >>> from ckarray import reference
    >>> options = {"weight_shape": (1, 1, 3), "padding": 1, "boundary": "wrap", "layout": "channels_first"}
    >>> reference.grouped_conv_bwd_weight([[1, 10, 100]], [[1, 0, 0]], **options)
    array([[[100,   1,  10]]])
    """
    return expect_grouped_conv_bwd_weight(**locals()).value


@np.errstate(all="ignore")
def expect_grouped_conv_bwd_weight(
    x: Any,
    dy: Any,
    param: Any,
    weight_shape: Sequence[int] | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    layout: str | Sequence[str],
    boundary: str | Sequence[str],
    **fused: Any,
) -> Expected:
    (x, dy), (x_type, dy_type) = operands(x, dy)
    if param is not None:
        groups, stride, dilation, padding = param.G, param.strides, param.dilations, pads_of(param, param.ndim)
        of_x, of_w, of_dy = _layouts(layout, x.ndim, param.ndim + 2)
        taps = param.filter_lengths
    else:
        shape = host(fused["out"]).shape if weight_shape is None else weight_shape
        of_x, of_w, of_dy = _layouts(layout, x.ndim, len(shape))
        taps = [shape[of_w.given.index(letter)] for letter in of_w.wanted[3:]]
    x, dy = of_x.unpacked(x, groups), of_dy.unpacked(dy, groups)
    moves = slides(x.shape, range(3, x.ndim), taps, stride, dilation, padding, boundary)
    depth = dy.shape[1] * math.prod(dy.shape[3:])

    def rows(array: np.ndarray) -> np.ndarray:
        """(G, channels, terms) from (G, N, channels, *out)."""
        return np.ascontiguousarray(array.swapaxes(1, 2)).reshape(array.shape[0], array.shape[2], depth)

    def contract(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        view, gradients = windows(padded(x.conj(), moves), moves), rows(dy)
        total = np.zeros((x.shape[0], dy.shape[2], x.shape[2], *taps), x.dtype)
        for tap in np.ndindex(*taps):
            total[..., *tap] = matmul(gradients, rows(view[..., *tap]).swapaxes(1, 2))
        return of_w.packed(total)

    return expect_product(contract, x, dy, depth, dtypes.of_product(x_type, dy_type, depth), **fused)
