"""What each of `pool`'s ops gives on windows of positions, and how far rounding may move that."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._problem import dtypes
from ._arrays import widened
from ._bounds import Ball, Expected, finite_part, from_parts, roundoff, sum_radius, tiny

PADDING, OVERHANG = -1, -2  # in place of a position
_BLOCK = 1 << 20  # taps gathered at a time


class Windows:
    """`elements` is x raveled, and then what OVERHANG and PADDING look up. `present` says which of them count."""

    def __init__(
        self, x: np.ndarray, positions: np.ndarray, footprint: np.ndarray | None, cval: Any, skip_nan: bool
    ) -> None:
        self.shape, self._positions = positions.shape[: x.ndim], positions
        self._taps = slice(None) if footprint is None else np.flatnonzero(footprint)
        self.taps = math.prod(positions.shape[x.ndim :]) if footprint is None else int(footprint.sum())
        fill = 0 if cval is None else cval if np.iscomplexobj(x) else np.real(cval)
        self.elements = np.concatenate([x.ravel(), np.zeros(1, x.dtype), np.array([fill]).astype(x.dtype)])
        self.skip_nan = skip_nan and dtypes.kind(x.dtype) >= dtypes.REAL
        self.present = np.concatenate([np.ones(x.size, bool), [False, cval is not None]])
        if self.skip_nan:
            self.present &= ~np.isnan(widened(self.elements))

    def each(self, reduce: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`reduce` takes a row of positions for each window, and gives a value for each row."""
        size, box = math.prod(self.shape), math.prod(self._positions.shape[len(self.shape) :])
        if size == 0:
            return reduce(self._positions.reshape(size, box)[:, self._taps]).reshape(self.shape)
        blocks = np.array_split(np.arange(size), min(size, math.ceil(size * box / _BLOCK)))
        rows = (self._positions[np.unravel_index(block, self.shape)].reshape(-1, box) for block in blocks)
        return np.concatenate([reduce(block[:, self._taps]) for block in rows]).reshape(self.shape)

    def sums(self, table: np.ndarray) -> np.ndarray:
        return self.each(lambda rows: table[rows].sum(axis=1))

    def terms(self, accumulator: np.dtype) -> np.ndarray:
        """The elements in a wide type of the accumulator's kind, and 0 for those that do not count."""
        floating = dtypes.kind(self.elements.dtype) >= dtypes.REAL
        return np.where(self.present, widened(self.elements if floating else self.elements.astype(accumulator)), 0)


def extreme(windows: Windows, op: str, natural: np.dtype, dtype: np.dtype, indexed: bool) -> Expected:
    wide = widened(windows.elements)
    keys = np.abs(wide) if op == "absmax" else wide
    if np.iscomplexobj(wide):
        keys = np.where(np.isnan(wide), np.nan, keys)  # even beside an infinite part
    keys = keys.astype(natural) if natural == dtypes.UINT64 else keys  # the least int64 has no other magnitude
    least, most = _limits(natural)
    worst = keys.dtype.type({"max": least, "min": most, "absmax": 0}[op])
    keys[OVERHANG] = np.nan if windows.skip_nan else worst

    def choose(rows: np.ndarray) -> np.ndarray:
        present = windows.present[rows]
        values = np.where(present, keys[rows], worst)
        best = (np.min if op == "min" else np.max)(values, axis=1, keepdims=True)
        winners = present & ((values == best) | np.isnan(values))
        return np.where(winners.any(axis=1), rows[np.arange(len(rows)), winners.argmax(axis=1)], OVERHANG)

    chosen = windows.each(choose)
    value = np.asarray(keys[chosen])
    elements, ranked, radius = None, None, np.zeros(())
    if np.iscomplexobj(wide):
        gaps = 8 * roundoff(natural) * finite_part(keys) + tiny(natural)
        ranked, radius = Ball(keys, gaps), gaps[chosen]
    elif dtype == natural != dtypes.BOOL:  # one true is as good as another
        elements = value.astype(dtype)
        if op != "absmax":
            np.copyto(elements, windows.elements[chosen], where=chosen != OVERHANG)
    any_nan = (chosen == OVERHANG) | (op == "absmax")
    indices = np.maximum(chosen, -1) if indexed else None
    return Expected(value, dtype, lambda: [Ball(value, radius)], indices, elements, any_nan, ranked)


def _limits(dtype: np.dtype) -> tuple[float, float]:
    if dtypes.kind(dtype) == dtypes.INTEGER:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return {dtypes.BOOL: (0, 1), dtypes.E4M3: (-448, 448)}.get(dtype, (-np.inf, np.inf))


def summed(windows: Windows, op: str, accumulator: np.dtype, dtype: np.dtype, counts_padding: bool) -> Expected:
    terms = windows.terms(accumulator)
    if op == "sumsq":
        terms = terms.real**2 + terms.imag**2
    total = value = windows.sums(terms)
    if op == "mean":
        counted = windows.present.copy()
        counted[PADDING] |= counts_padding
        divisor = windows.sums(counted)
        value = from_parts(total.real / divisor, total.imag / divisor) if np.iscomplexobj(total) else total / divisor
        value = np.asarray(value)

    def balls() -> list[Ball]:
        if dtypes.kind(accumulator) == dtypes.INTEGER:
            return [Ball(value)]
        radius = sum_radius(total, windows.sums(np.abs(finite_part(terms))), windows.taps, accumulator)
        if op == "mean":
            radius = radius / np.maximum(divisor, 1)
        return [Ball(value, radius + 4 * roundoff(accumulator) * np.abs(finite_part(value)) + tiny(accumulator))]

    return Expected(value, dtype, balls)


def _relative_error(taps: int, accumulator: np.dtype) -> np.ndarray:
    """Of a sum of squares, and of what finishes it."""
    return sum_radius(np.ones(()), np.ones(()), taps, accumulator) + 4 * roundoff(accumulator)


def norms(windows: Windows, accumulator: np.dtype, dtype: np.dtype) -> Expected:
    """Each window is scaled by its largest part, so that neither the value nor its bound rests on a square's range."""
    terms = windows.terms(accumulator)

    def norm(rows: np.ndarray) -> np.ndarray:
        parts = np.ascontiguousarray(terms[rows]).view(np.float64)
        _, exponents = np.frexp(np.abs(finite_part(parts)).max(axis=1))
        return np.ldexp(np.sqrt(np.square(np.ldexp(parts, -exponents[:, None])).sum(axis=1)), exponents)

    value = windows.each(norm)
    radius = _relative_error(windows.taps, accumulator) * finite_part(value) + np.finfo(accumulator).smallest_subnormal
    return Expected(value, dtype, lambda: [Ball(value, radius)])


def spread(windows: Windows, op: str, ddof: int, accumulator: np.dtype, dtype: np.dtype) -> Expected:
    """In three passes: the mean, what its rounding left over, and the squares about both."""
    terms, count = windows.terms(accumulator), windows.sums(windows.present)

    def squares_about_the_mean(rows: np.ndarray) -> np.ndarray:
        present, deviations = windows.present[rows], terms[rows]
        for _ in range(2):
            mean = (deviations / np.maximum(present.sum(axis=1, keepdims=True), 1)).sum(axis=1, keepdims=True)
            deviations = np.where(present, deviations - mean, 0)
        return (deviations.real**2 + deviations.imag**2).sum(axis=1)

    squares = windows.each(squares_about_the_mean)
    variance = np.where(count > ddof, squares / (count - ddof), np.nan)
    value = np.asarray(np.sqrt(variance)) if op == "std" else variance

    def balls() -> list[Ball]:
        # An offset counts as it does in numpy.var: by the square of one rounding of the mean.
        offset = roundoff(accumulator) * np.abs(windows.sums(finite_part(terms) / windows.taps)) * windows.taps
        error = 2 * _relative_error(windows.taps, accumulator) * squares + offset**2 / count + count * tiny(accumulator)
        radius = finite_part(error / np.maximum(count - ddof, 1) + tiny(accumulator))
        if op == "std":
            radius = finite_part(np.minimum(radius / value, np.sqrt(radius)) + 2 * roundoff(accumulator) * value)
        is_finite = windows.sums(~np.isfinite(terms)) == 0
        may_overflow = is_finite & (count > ddof) & ~(4 * squares + error < float(np.finfo(accumulator).max))
        return [Ball(value, np.where(may_overflow, np.inf, radius))]

    return Expected(value, dtype, balls)


def quantile(windows: Windows, q: float, interpolation: str, accumulator: np.dtype, dtype: np.dtype) -> Expected:
    keys, count = widened(windows.elements), windows.sums(windows.present)
    places = np.argsort(np.lexsort((keys, ~windows.present)))  # in the order of all elements, the absent ones last

    def neighbour(rounded: np.ufunc) -> np.ndarray:
        def choose(rows: np.ndarray) -> np.ndarray:
            ranks = rounded(q * np.maximum(windows.present[rows].sum(axis=1) - 1, 0)).astype(int)
            each = np.arange(len(rows))
            return rows[each, np.argsort(places[rows], axis=1)[each, ranks]]

        return np.asarray(keys[windows.each(choose)])

    is_nan = (count == 0) | (windows.sums(windows.present & np.isnan(keys)) > 0)
    if interpolation != "linear":
        # An integer has no NaN for a window of nothing, and stores one as 0; a bool counts as an integer.
        nothing = np.nan if keys.dtype.kind == "f" else 0
        value = np.where(is_nan, nothing, neighbour(np.floor if interpolation == "lower" else np.ceil))
        elements = value.astype(dtype) if dtype == windows.elements.dtype != dtypes.BOOL else None
        return Expected(value, dtype, lambda: [Ball(value)], elements=elements, any_nan=True, any_zero=True)

    low, high, share = neighbour(np.floor).astype(float), neighbour(np.ceil).astype(float), q * (count - 1) % 1
    between = np.clip(low * (1 - share) + high * share, low, high)
    value = np.where(is_nan, np.nan, np.where(low == high, low, between))
    radius = 4 * roundoff(accumulator) * finite_part(np.maximum(np.abs(low), np.abs(high))) + tiny(accumulator)
    return Expected(value, dtype, lambda: [Ball(value, np.where(low == high, 0, radius))])
