"""Pooling. It is x's positions that are padded and windowed, so values and indices come from one look-up."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._problem import dtypes
from ._arrays import asked_dtype, host, widened
from ._bounds import Ball, Expected, finite_part, roundoff, sum_radius, tiny
from ._windows import Slide, extended, padded, pads_of, per_axis, slides, windows

_PADDING, _OVERHANG = -1, -2  # in place of a position
_BLOCK = 1 << 20  # taps gathered at a time


def pool(
    x: Any,
    window: Any,
    *,
    op: str = "max",
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    axes: int | Sequence[int] | None = None,
    layout: str | None = None,
    boundary: str | Sequence[str] = "constant",
    count_include_pad: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    skip_nan: bool = False,
    return_indices: bool = False,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """`ckarray.pool` in double precision, by window views of input padded by `numpy.pad`.

    Parameters
    ----------
    x, window, op, stride, padding, dilation, ceil_mode, axes, layout, boundary, count_include_pad
        As for `ckarray.pool`. A GPU array is copied to the host.
    out, out_dtype, skip_nan, return_indices
        As for `ckarray.pool`. `out` is never written.

    Returns
    -------
    values : numpy.ndarray
        float64, complex128 or int64 (uint64 where ckarray's result is), before any rounding into the result's dtype.
    indices : numpy.ndarray
        With `return_indices`, the chosen elements' positions in ``x.ravel()``.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.pool([1.0, 5.0, 4.0, 2.0, 3.0], 2, ceil_mode=True, return_indices=True)
    (array([5., 4., 3.]), array([1, 2, 4]))
    """
    expected = expect_pool(**locals())
    return expected.value if expected.indices is None else (expected.value, expected.indices)


@np.errstate(all="ignore")
def expect_pool(
    x: Any,
    window: Any,
    op: str,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    axes: int | Sequence[int] | None,
    layout: str | None,
    boundary: str | Sequence[str],
    count_include_pad: bool,
    out: Any,
    out_dtype: Any,
    skip_nan: bool,
    return_indices: bool,
) -> Expected:
    x = host(x)
    positions = _placed(x.shape, window, stride, padding, dilation, ceil_mode, axes, layout, boundary)

    accumulator, natural = dtypes.of_pooling(op, x.dtype)
    dtype = asked_dtype(out, out_dtype)
    dtype = natural if dtype is None else dtype
    skip_nan = skip_nan and dtypes.kind(x.dtype) >= dtypes.REAL
    if op in ("max", "min", "absmax"):
        return _extreme(x, positions, op, natural, dtype, skip_nan, return_indices)
    return _summed(x, positions, op, dtypes.in_double(accumulator, dtype), dtype, skip_nan, count_include_pad)


def pool_bwd(
    dy: Any,
    window: Any,
    *,
    input_shape: Sequence[int] | None = None,
    indices: Any = None,
    op: str = "max",
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    axes: int | Sequence[int] | None = None,
    layout: str | None = None,
    boundary: str | Sequence[str] = "constant",
    count_include_pad: bool = False,
    out: Any = None,
    out_dtype: Any = None,
) -> np.ndarray:
    """`ckarray.pool_bwd` in double precision, by scattering dy over the positions that each window holds.

    Parameters
    ----------
    dy, window, input_shape, indices, op, stride, padding, dilation, ceil_mode, axes, layout, boundary
        As for `ckarray.pool_bwd`. A GPU array is copied to the host.
    count_include_pad, out, out_dtype
        As for `ckarray.pool_bwd`. `out` is never written.

    Returns
    -------
    numpy.ndarray
        float64, complex128 or int64 (uint64 where ckarray's result is), before any rounding into the result's dtype.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.pool_bwd([2.0, 4.0], 2, op="mean", stride=1, input_shape=(3,))
    array([1., 3., 2.])
    """
    return expect_pool_bwd(**locals()).value


@np.errstate(all="ignore")
def expect_pool_bwd(
    dy: Any,
    input_shape: Any,
    indices: Any,
    op: str,
    count_include_pad: bool,
    out: Any,
    out_dtype: Any,
    **placement: Any,
) -> Expected:
    dy, shape = host(dy), tuple(per_axis(out.shape if input_shape is None else input_shape, 1))
    accumulator, natural = dtypes.of_pooling("mean" if op == "mean" else "sum", dy.dtype)
    dtype = asked_dtype(out, out_dtype)
    dtype = natural if dtype is None else dtype
    accumulator = dtypes.in_double(accumulator, dtype)
    shares = widened(dy if dtypes.kind(dy.dtype) >= dtypes.REAL else dy.astype(accumulator))
    targets = _placed(shape, **placement)
    taps = tuple(range(dy.ndim, targets.ndim))
    if indices is not None:
        indices = host(indices)
        reached = (targets == np.expand_dims(indices, taps)).any(axis=taps)
        targets, taps = np.where(reached, indices, _PADDING), ()
    elif op == "mean":
        divisor = ((targets >= 0) | (targets == _PADDING) & count_include_pad).sum(axis=taps)
        shares = shares.copy()
        for part in (shares.real, shares.imag) if np.iscomplexobj(shares) else (shares,):
            part /= divisor

    def scattered(terms: np.ndarray) -> np.ndarray:
        table = _table(np.zeros(shape, terms.dtype), 0)
        np.add.at(table, targets.ravel(), np.broadcast_to(np.expand_dims(terms, taps), targets.shape).ravel())
        return table[:-2].reshape(shape)

    value = scattered(shares)

    def balls() -> list[Ball]:
        if dtypes.kind(accumulator) == dtypes.INTEGER:
            return [Ball(value)]
        terms = int(scattered(np.ones(dy.shape, int)).max(initial=0))
        return [Ball(value, sum_radius(value, scattered(np.abs(finite_part(shares))), terms, accumulator))]

    return Expected(value, dtype, balls)


def _placed(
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
    param = window if hasattr(window, "window_lengths") else None
    if param is not None:
        window, stride, dilation = param.window_lengths, param.strides, param.dilations
    pooled = _pooled_axes(len(shape), window, axes, layout)
    if param is not None:
        padding = pads_of(param, len(pooled))
    moves = slides(shape, pooled, window, window if stride is None else stride, dilation, padding, boundary)
    return _positions(shape, moves, ceil_mode)


def _pooled_axes(ndim: int, window: Any, axes: Any, layout: str | None) -> Sequence[int]:
    if axes is not None:
        return [int(axis) % ndim for axis in per_axis(axes, 1)]
    if layout is None:
        return range(ndim)
    rank = len(per_axis(window, ndim - 2))
    end = {"channels_last": ndim - 1, "channels_first": ndim}[layout]
    return range(end - rank, end)


def _positions(shape: tuple[int, ...], moves: Sequence[Slide], ceil_mode: bool) -> np.ndarray:
    """What each tap reads: the result's axes, and then the window's."""
    positions = padded(np.arange(math.prod(shape)).reshape(shape), moves, _PADDING)
    for move in moves if ceil_mode else ():
        overhang = (move.span - positions.shape[move.axis]) % move.stride
        start = positions.shape[move.axis] + overhang - move.span - move.pads[0]
        if start < shape[move.axis]:
            positions = extended(positions, move.axis, (0, overhang), "constant", _OVERHANG)
    return windows(positions, moves)


def _each_window(positions: np.ndarray, ndim: int, reduce: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """`reduce` takes positions, a window a row, to a value a row."""
    shape, taps = positions.shape[:ndim], math.prod(positions.shape[ndim:])
    size = math.prod(shape)
    if size == 0 or ndim == 0:
        return reduce(positions.reshape(size, taps)).reshape(shape)
    blocks = np.array_split(np.arange(size), min(size, math.ceil(size * taps / _BLOCK)))
    rows = (positions[np.unravel_index(block, shape)].reshape(-1, taps) for block in blocks)
    return np.concatenate([reduce(block) for block in rows]).reshape(shape)


def _table(values: np.ndarray, nothing: Any) -> np.ndarray:
    """`values` raveled, such that _PADDING and _OVERHANG look up `nothing`."""
    return np.concatenate([values.ravel(), np.full(2, nothing, values.dtype)])


def _extreme(
    x: np.ndarray, positions: np.ndarray, op: str, natural: np.dtype, dtype: np.dtype, skip_nan: bool, indexed: bool
) -> Expected:
    wide = widened(x)
    keys = np.abs(wide) if op == "absmax" else wide
    if np.iscomplexobj(wide):
        keys = np.where(np.isnan(wide), np.nan, keys)  # even beside an infinite part
    keys = keys.astype(natural) if natural == dtypes.UINT64 else keys  # the least int64 has no other magnitude
    least, most = _limits(natural)
    worst = {"max": least, "min": most, "absmax": 0}[op]
    table = _table(keys, np.nan if skip_nan else worst)
    eligible = _table(~np.isnan(wide) if skip_nan else np.ones(x.shape, bool), False)

    def choose(rows: np.ndarray) -> np.ndarray:
        present = eligible[rows]
        values = np.where(present, table[rows], table.dtype.type(worst))
        best = (np.min if op == "min" else np.max)(values, axis=1, keepdims=True)
        winners = present & ((values == best) | np.isnan(values))
        return np.where(winners.any(axis=1), rows[np.arange(len(rows)), winners.argmax(axis=1)], -1)

    indices = _each_window(positions, x.ndim, choose)
    value = np.asarray(table[indices])
    elements, ranked, radius = None, None, np.zeros(())
    if dtypes.kind(x.dtype) == dtypes.COMPLEX:
        ranked, radius = table, 8 * roundoff(natural) * finite_part(value) + tiny(natural)
    elif dtype == natural != dtypes.BOOL:  # one true is as good as another
        elements = value.astype(dtype) if op == "absmax" else np.asarray(_table(x, table[-1])[indices])
    any_nan = (indices < 0) | (op == "absmax")
    balls = [Ball(value, radius)]
    return Expected(value, dtype, lambda: balls, indices if indexed else None, elements, any_nan, ranked)


def _limits(dtype: np.dtype) -> tuple[float, float]:
    if dtypes.kind(dtype) == dtypes.INTEGER:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return {dtypes.BOOL: (0, 1), dtypes.E4M3: (-448, 448)}.get(dtype, (-np.inf, np.inf))


def _summed(
    x: np.ndarray,
    positions: np.ndarray,
    op: str,
    accumulator: np.dtype,
    dtype: np.dtype,
    skip_nan: bool,
    count_include_pad: bool,
) -> Expected:
    def sums(table: np.ndarray) -> np.ndarray:
        return _each_window(positions, x.ndim, lambda rows: table[rows].sum(axis=1))

    exact = dtypes.kind(accumulator) == dtypes.INTEGER
    terms = widened(x if dtypes.kind(x.dtype) >= dtypes.REAL else x.astype(accumulator))
    kept = ~np.isnan(terms) if skip_nan else np.ones(x.shape, bool)
    terms = np.where(kept, terms, 0)
    if op == "l2":
        return _norms(terms, positions, accumulator, dtype)
    if op == "sumsq":
        terms = terms.real**2 + terms.imag**2
    total = value = sums(_table(terms, 0))
    if op == "mean":
        counted = _table(kept, False)
        counted[_PADDING] = count_include_pad
        divisor = sums(counted)
        value = np.asarray(total / divisor)

    def balls() -> list[Ball]:
        if exact:
            return [Ball(value)]
        magnitude = sums(_table(np.abs(finite_part(terms)), 0))
        radius = sum_radius(total, magnitude, math.prod(positions.shape[x.ndim :]), accumulator)
        if op == "mean":
            radius = radius / np.maximum(divisor, 1)
        return [Ball(value, radius + 4 * roundoff(accumulator) * np.abs(finite_part(value)) + tiny(accumulator))]

    return Expected(value, dtype, balls)


def _norms(x: np.ndarray, positions: np.ndarray, accumulator: np.dtype, dtype: np.dtype) -> Expected:
    """Each window is scaled by its largest part, so that neither the value nor its bound rests on a square's range."""
    table = _table(x, 0)

    def norms(rows: np.ndarray) -> np.ndarray:
        parts = table[rows].view(np.float64)
        _, exponents = np.frexp(np.abs(finite_part(parts)).max(axis=1))
        return np.ldexp(np.sqrt(np.square(np.ldexp(parts, -exponents[:, None])).sum(axis=1)), exponents)

    value, one = _each_window(positions, x.ndim, norms), np.ones(())
    relative = sum_radius(one, one, math.prod(positions.shape[x.ndim :]), accumulator) + 4 * roundoff(accumulator)
    radius = relative * finite_part(value) + float(np.finfo(accumulator).smallest_subnormal)
    return Expected(value, dtype, lambda: [Ball(value, radius)])
