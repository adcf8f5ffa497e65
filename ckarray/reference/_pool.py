"""Pooling. It pads and windows the positions of x's elements, so that values and indices come from one look-up."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import ckarray

from .._problem import dtypes
from .._problem.reductions import dtypes_of
from ._arrays import asked_dtype, host, widened
from ._bounds import Ball, Expected, finite_part, sum_radius
from ._epilogue import Epilogue
from ._operations import reference_for
from ._reductions import OVERHANG, PADDING, Windows, extreme, norms, quantile, spread, summed
from ._windows import extended, make_windows, padded, pads_of, per_axis, window_view


@reference_for(ckarray.pool)
def pool(
    x: Any,
    op: str,
    count_include_pad: bool,
    out: Any,
    out_dtype: Any,
    skip_nan: bool,
    return_indices: bool,
    footprint: Any,
    cval: Any,
    q: Any,
    interpolation: str,
    ddof: int,
    ds: Any,
    epilogue: Any,
    **placement: Any,
) -> Expected:
    """`ckarray.pool` in double precision, by window views of input padded by `numpy.pad`.

    With `return_indices` it also returns the chosen elements' positions in ``x.ravel()``.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.pool([1.0, 5.0, 4.0, 2.0, 3.0], 2, ceil_mode=True, return_indices=True)
    (array([5., 4., 3.]), array([1, 2, 4]))
    """
    x = host(x)
    if footprint is not None:
        footprint = host(getattr(footprint, "mask", footprint)).astype(bool)
        placement["window"] = footprint.shape
    windows = Windows(x, _tap_positions(x.shape, **placement), footprint, cval, skip_nan)

    accumulator, natural = dtypes_of(op, x.dtype, interpolation)
    asked = asked_dtype(out, out_dtype)
    dtype = natural if asked is None else asked
    accumulator = dtypes.in_double(accumulator, dtype)
    if op in ("max", "min", "absmax"):
        pooled = extreme(windows, op, natural, dtype, return_indices)
    elif op in ("median", "quantile"):
        pooled = quantile(windows, 0.5 if op == "median" else float(q), interpolation, accumulator, dtype)
    elif op in ("var", "std"):
        pooled = spread(windows, op, ddof, accumulator, dtype)
    elif op == "l2":
        pooled = norms(windows, accumulator, dtype)
    else:
        pooled = summed(windows, op, accumulator, dtype, count_include_pad and cval is None)
    if epilogue is None:
        return pooled
    if accumulator == dtypes.UINT64 and x.itemsize < 8 and (x.dtype, op) != (dtypes.UINT32, "sumsq"):
        accumulator = dtypes.INT64  # which holds any such value
    return _through(Epilogue(epilogue, ds, accumulator), pooled, accumulator, natural, asked)


def _through(
    fused: Epilogue, pooled: Expected, accumulator: np.dtype, natural: np.dtype, asked: np.dtype | None
) -> Expected:
    def given(value: np.ndarray) -> np.ndarray:
        return value.astype(accumulator) if accumulator in (dtypes.BOOL, dtypes.INT64) else value

    value = fused(given(pooled.value))
    return Expected(
        widened(value),
        fused.result_dtype(value, natural) if asked is None else asked,
        lambda: [ball for each in pooled.balls() for ball in fused.balls(Ball(given(each.centre), each.radius))],
        pooled.indices,
        ranked=pooled.ranked,
    )


@reference_for(ckarray.pool_bwd)
def pool_bwd(
    dy: Any,
    input_shape: Any,
    indices: Any,
    op: str,
    count_include_pad: bool,
    out: Any,
    out_dtype: Any,
    **placement: Any,
) -> Expected:
    """`ckarray.pool_bwd` in double precision, by scattering dy over the positions that each window holds.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.pool_bwd([2.0, 4.0], 2, op="mean", stride=1, input_shape=(3,))
    array([1., 3., 2.])
    """
    dy, shape = host(dy), tuple(per_axis(out.shape if input_shape is None else input_shape, 1))
    accumulator, natural = dtypes_of("mean" if op == "mean" else "sum", dy.dtype)
    dtype = natural if (asked := asked_dtype(out, out_dtype)) is None else asked
    accumulator = dtypes.in_double(accumulator, dtype)
    shares = widened(dy if dtypes.kind(dy.dtype) >= dtypes.REAL else dy.astype(accumulator))
    positions = _tap_positions(shape, **placement)
    taps = tuple(range(dy.ndim, positions.ndim))
    if indices is not None:
        indices = host(indices)
        reached = (positions == np.expand_dims(indices, taps)).any(axis=taps)
        positions, taps = np.where(reached, indices, PADDING), ()
    elif op == "mean":
        divisor = ((positions >= 0) | (positions == PADDING) & count_include_pad).sum(axis=taps)
        for part in (shares.real, shares.imag) if np.iscomplexobj(shares) else (shares,):
            part /= divisor

    def scattered(terms: np.ndarray) -> np.ndarray:
        table = np.zeros(math.prod(shape) + 2, terms.dtype)  # PADDING and OVERHANG find the last two
        np.add.at(table, positions.ravel(), np.broadcast_to(np.expand_dims(terms, taps), positions.shape).ravel())
        return table[:-2].reshape(shape)

    value = scattered(shares)

    def balls() -> list[Ball]:
        if dtypes.kind(accumulator) == dtypes.INTEGER:
            return [Ball(value)]
        terms = int(scattered(np.ones(dy.shape, int)).max(initial=0))
        return [Ball(value, sum_radius(value, scattered(np.abs(finite_part(shares))), terms, accumulator))]

    return Expected(value, dtype, balls)


def _tap_positions(
    shape: tuple[int, ...],
    window: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    axes: Any,
    layout: Any,
    boundary: Any,
) -> np.ndarray:
    """The position in x that each tap reads, by the result's axes and then the window's."""
    taps = getattr(window, "window_lengths", window)
    pooled = _pooled_axes(len(shape), taps, axes, layout)
    if taps is not window:  # a PoolParam
        stride, dilation, padding = window.strides, window.dilations, pads_of(window, len(pooled))
    windows = make_windows(shape, pooled, taps, taps if stride is None else stride, dilation, padding, boundary)
    positions = padded(np.arange(math.prod(shape)).reshape(shape), windows, PADDING)
    for each in windows if ceil_mode else ():
        overhang = (each.span - positions.shape[each.axis]) % each.stride
        start = positions.shape[each.axis] + overhang - each.span - each.pads[0]
        if start < shape[each.axis]:
            positions = extended(positions, each.axis, (0, overhang), "constant", OVERHANG)
    return window_view(positions, windows)


def _pooled_axes(ndim: int, window: Any, axes: Any, layout: str | None) -> Sequence[int]:
    if axes is not None:
        return [int(axis) % ndim for axis in per_axis(axes, 1)]
    if layout is None:
        return range(ndim)
    rank = len(per_axis(window, ndim - 2))
    end = {"channels_last": ndim - 1, "channels_first": ndim}[layout]
    return range(end - rank, end)
