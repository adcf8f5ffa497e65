"""What every sum of products shares: its dtypes, its error, the epilogue and the store."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._problem import dtypes
from ._arrays import asked_dtype, host, widened
from ._bounds import Ball, Expected, finite_part, from_parts, roundoff, sum_radius, tiny
from ._epilogue import Epilogue

# Takes wide arrays shaped as the data and the weights to the sums of their products, shaped as the result.
Contraction = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Of the data and of the weights, the axes along which "fast" scales all elements alike. `None` stands for them all.
PeakAxes = tuple[tuple[int, ...] | None, tuple[int, ...] | None]


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`numpy.matmul`, with integers sent through BLAS where doubles hold every sum exactly."""
    if a.dtype == dtypes.INT64 and a.size and b.size:
        left, right = a.astype(float), b.astype(float)
        if np.abs(left).max() * np.abs(right).max() * a.shape[-1] < 2**53:
            return np.asarray(left @ right).astype(a.dtype)
    total = np.asarray(a @ b)
    if np.iscomplexobj(total) and np.isnan(total).any():  # complex BLAS can turn an inf into NaN
        total.real, total.imag = a.real @ b.real - a.imag @ b.imag, a.real @ b.imag + a.imag @ b.real
    return total


def expect_product(
    contract: Contraction,
    x: np.ndarray,
    w: np.ndarray,
    depth: int,
    types: tuple[np.dtype, np.dtype],
    *,
    ds: Sequence[Any],
    epilogue: Callable[..., Any] | None,
    out: Any,
    out_dtype: Any,
    store: str,
    k_batch: int | None,  # the bound holds for any split
    precision: str,
    method: str | None = None,  # every method has the same exact value, but not the same error
    extend: Callable[[np.ndarray], np.ndarray] = np.asarray,
    peak_axes: PeakAxes = (None, None),
    in_passes: bool = False,
) -> Expected:
    """The outcome of the sums of `depth` products that `contract` forms.

    `types` are the accumulator's and the result's. `extend` adds to the wide x what x's own dtype could not hold.
    A sum made `in_passes` multiplies its products again, and so may turn either part of a complex infinity into NaN.
    """
    accumulator, natural = types
    dtype = asked_dtype(out, out_dtype)
    if dtype is not None:
        accumulator = dtypes.in_double(accumulator, dtype)
    itemsize, is_x_real = max(x.itemsize, w.itemsize), not np.iscomplexobj(x)
    common = dtypes.arithmetic(dtypes.kind(accumulator), True)
    x, w = extend(x.astype(common, order="C")), w.astype(common, order="C")
    fused = Epilogue(epilogue, ds, accumulator)
    before = widened(host(out)) if store == "add" else None

    total = contract(x, w)
    value = fused(total)
    if dtype is None:
        dtype = fused.result_dtype(value, natural)

    def balls() -> list[Ball]:
        sums = [Ball(total)]
        if dtypes.kind(accumulator) >= dtypes.REAL:
            totals = [total]
            if not np.isfinite(total).all():
                totals += _with_zeros_skipped(contract, x, w, total, is_x_real)
                if in_passes and np.iscomplexobj(total):
                    totals.append(np.where(np.isfinite(total), total, complex(np.nan, np.nan)))
            radii = _radii(contract, x, w, totals, depth, accumulator, itemsize, precision, peak_axes)
            if method in ("fft", "auto"):
                radii = [radius + _transform_radius(x, w, depth, accumulator) for radius in radii]
            sums = [Ball(each, radius, in_passes) for each, radius in zip(totals, radii, strict=True)]
        values = [ball for acc in sums for ball in fused.balls(acc)]
        return values if before is None else [_added(ball, before, fused.real) for ball in values]

    return Expected(widened(value) if before is None else _added(Ball(value), before, fused.real).centre, dtype, balls)


def _radii(
    contract: Contraction,
    x: np.ndarray,
    w: np.ndarray,
    totals: list[np.ndarray],
    depth: int,
    accumulator: np.dtype,
    itemsize: int,
    precision: str,
    peak_axes: PeakAxes,
) -> list[np.ndarray]:
    x, w = np.abs(finite_part(x)), np.abs(finite_part(w))
    magnitude = contract(x, w)
    truncations, product_error = 0.0, 0.0
    if not dtypes.is_wide(accumulator):
        if itemsize == 1 and precision != "ieee":
            product_error = 2.0**-8  # float8: within each 128 terms, tensor cores keep 14 bits of the running sum
        elif itemsize <= 2:
            truncations = depth / 16 + 1
        elif precision == "tf32":
            truncations, product_error = depth / 8 + 1, 2.0**-9  # both factors cut to ten bits
        elif precision != "ieee":
            product_error = 2.0**-21  # the products of slices that are left out, and under "fast" their rounding
    extra = product_error * magnitude
    slicing = precision if itemsize >= 4 and not dtypes.is_wide(accumulator) else "ieee"
    lost_x, lost_w = (_lost(each, axes, accumulator, slicing) for each, axes in zip((x, w), peak_axes, strict=True))
    if lost_x.any() or lost_w.any():
        extra = extra + contract(lost_x, w) + contract(x, lost_w)
    return [sum_radius(total, magnitude, depth, accumulator, truncations) + extra for total in totals]


def _lost(sizes: np.ndarray, peak_axes: tuple[int, ...] | None, accumulator: np.dtype, precision: str) -> np.ndarray:
    """What each factor may lose, however small it is: subnormal values or slices, and what scaling pushes out."""
    least = tiny(accumulator)
    lost = np.where(sizes < least * (1 if precision == "ieee" else 2**23), np.minimum(sizes, least), 0)
    if precision == "fast":
        lost = lost + (sizes > 0) * 2.0**-39 * sizes.max(peak_axes, keepdims=True, initial=0)
    return lost


def _transform_radius(x: np.ndarray, w: np.ndarray, depth: int, accumulator: np.dtype) -> float:
    """An FFT rounds at each of its stages, at the size of the largest sum anywhere, and spreads a NaN or an inf."""
    if not (np.isfinite(x).all() and np.isfinite(w).all()):
        return np.inf
    weights = np.abs(w)
    largest = np.abs(x).max(initial=0) * min(weights.sum(), depth * weights.max(initial=0))
    return float(roundoff(accumulator) * (4 + math.log2(x.size + w.size + 1)) * largest)


def _with_zeros_skipped(
    contract: Contraction, x: np.ndarray, w: np.ndarray, plain: np.ndarray, is_x_real: bool
) -> list[np.ndarray]:
    """The sums without zero weights on non-finite data and non-finite weights on constant padding.

    A complex term is four real ones, and either part of its sum may be without them. So may the imaginary zeros that a
    real x was given.
    """
    is_complex = np.iscomplexobj(plain)

    def parts(values: np.ndarray) -> np.ndarray:
        return np.stack([values.real, values.imag][: 1 + is_complex])

    def count(data: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For each part of the sum, the real terms whose factors are both marked."""
        counts = np.zeros((len(data), *plain.shape))
        for i, j in np.ndindex(len(data), len(weights)):
            if data[i].any() and weights[j].any():
                counts[i ^ j] += contract(data[i].astype(float), weights[j].astype(float))
        return counts

    def signed(data: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return parts(contract(from_parts(*data), from_parts(*weights)) if is_complex else contract(*data, *weights))

    x, w = parts(x), parts(w)
    present = np.ones(x.shape, bool)
    present[1:] = x[1:] != 0 if is_x_real else True
    nans = count(np.isnan(x), w != 0) + count(present, np.isnan(w)) + count(present & (x == 0), np.isinf(w))
    sign_x, sign_w = finite_part(np.sign(x)), finite_part(np.sign(w))
    infinities = count(np.isinf(x), sign_w != 0) + count(sign_x != 0, np.isinf(w))
    net_sign = signed(sign_x * np.isinf(x), sign_w) + signed(sign_x, sign_w * np.isinf(w))
    total = np.where(infinities, np.copysign(np.inf, net_sign), signed(finite_part(x), finite_part(w)))
    total = np.where((nans > 0) | (np.abs(net_sign) < infinities), np.nan, total)
    if not is_complex:
        return [total[0, ...]]
    return [from_parts(*total), from_parts(total[0], plain.imag), from_parts(plain.real, total[1])]


def _added(value: Ball, before: np.ndarray, real: np.dtype) -> Ball:
    total = np.asarray(widened(value.centre) + before)
    if dtypes.kind(total.dtype) == dtypes.INTEGER:
        return Ball(total, value.radius)
    magnitude = np.abs(finite_part(value.centre)) + np.abs(finite_part(before))
    return Ball(total, value.radius + 2 * roundoff(real) * magnitude + 2 * tiny(real), value.any_parts)
