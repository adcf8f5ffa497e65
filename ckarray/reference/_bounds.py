"""What a call should give, and how far rounding may take a sum from that."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._problem import dtypes

# Additions in a row whose errors may all lean one way, as they do on constant data. Past one such block they are
# taken to grow as a random walk: the worst case, linear in the length, would hide a lost term among a few thousand.
_BLOCK = 128


class Ball(NamedTuple):
    """The values within `radius` of `centre`, element by element. An infinite radius admits anything, NaN too."""

    centre: np.ndarray
    radius: np.ndarray | float = 0.0
    any_parts: bool = False  # a complex value that is not finite stands for any other such value


@dataclass(frozen=True)
class Expected:
    value: np.ndarray  # wide, and not yet rounded into the result
    dtype: np.dtype  # the result's
    balls: Callable[[], list[Ball]]  # each element must be in one of them; put off, as only `check` needs them
    indices: np.ndarray | None = None
    elements: np.ndarray | None = None  # of max, min and ranks in x's own dtype, to be matched bit for bit
    any_nan: np.ndarray | bool = False  # where a NaN among them is no copy of one in x, so its bits are free
    ranked: Ball | None = None  # x's magnitudes, raveled, and last cval's, where the indices rest on rounded ones
    any_zero: bool = False  # either zero stands for the other among the elements


def roundoff(dtype: np.dtype) -> float:
    """The relative error of one rounding. In double precision the reference errs as much again."""
    return float(np.finfo(dtype).eps) / (1 if dtypes.is_wide(dtype) else 2)


def tiny(dtype: np.dtype) -> float:
    """The most that flushing a subnormal loses."""
    return float(np.finfo(dtype).smallest_normal)


def from_parts(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    """Unlike `real + 1j * imag`, it keeps a NaN or an inf in its own part."""
    return np.stack([real, imag], -1, dtype=float).view(complex)[..., 0]


def finite_part(values: np.ndarray) -> np.ndarray:
    if np.iscomplexobj(values):
        return from_parts(finite_part(values.real), finite_part(values.imag))
    return np.where(np.isfinite(values), values, 0)


def sum_radius(
    total: np.ndarray, magnitude: np.ndarray, terms: int, accumulator: np.dtype, truncations: float = 0
) -> np.ndarray:
    """The error of a blocked sum of `terms` rounded terms, whose absolute values add up to `magnitude`.

    `truncations` counts the tensor-core steps, each of which may lose two units in the running sum's last place.
    """
    if dtypes.kind(accumulator) == dtypes.COMPLEX:
        running, terms = math.sqrt(2) * magnitude, 2 * terms
    else:
        # In any order, a running sum stays between the sum of the negative terms and that of the positive ones.
        running = np.where(np.isfinite(total), magnitude / 2 + np.abs(total) / 2, magnitude)
    roundings = min(terms, _BLOCK + 2 * math.sqrt(terms)) + 4 * truncations
    unit = roundoff(accumulator)
    radius = unit * roundings * running + 2 * unit * magnitude + terms * tiny(accumulator)
    is_nan = np.isnan(total.real) & np.isnan(total.imag) if np.iscomplexobj(total) else np.isnan(total)
    may_overflow = (running + radius > float(np.finfo(accumulator).max)) & ~is_nan
    return np.where(may_overflow, np.inf, radius)
