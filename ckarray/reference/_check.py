"""A call held against the reference, element by element."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._problem import dtypes
from ._arrays import host, stored, widened
from ._bounds import Ball, Expected
from ._operations import EXPECTATIONS

Result = TypeVar("Result")


def check(function: Callable[..., Result], *args: Any, **options: Any) -> Result:
    """Call `function`, and check every element of its result against the reference.

    Integer sums and indices must be exact, and max and min bit for bit. A floating sum may be off by a bound that
    follows its accumulator, its length and the magnitudes summed. That bound is carried through the epilogue, and
    then one rounding into the result's dtype is allowed. NaN and inf must be where plain arithmetic puts them,
    in each part of a complex sum. Under ``method="fft"`` or ``"auto"`` the bound follows the largest values of the
    whole arrays instead, and one that is not finite may reach any element.

    Parameters
    ----------
    function : callable
        One of ckarray's operations, such as `ckarray.gemm`, or a wrapper of the same ``__name__``.
    *args, **options
        Its arguments. The reference reads them first, so `out` may overlap an input.

    Returns
    -------
    object
        What `function` returned.

    Raises
    ------
    AssertionError
        If the shape, the dtype or any element is wrong. The message names the worst element.

    Examples
    --------
    >>> import numpy as np
    >>> import ckarray as ck
    >>> from ckarray import reference
    >>> reference.check(ck.pool, np.arange(6, dtype="float32"), 3, op="mean")
    array([1., 4.], dtype=float32)
    """
    name = getattr(function, "__name__", repr(function))
    if name not in EXPECTATIONS:
        raise TypeError(f"function must be one of ckarray's {', '.join(sorted(EXPECTATIONS))}, not {name}")
    try:
        expected = expect(name, *args, **options)
    except Exception:
        function(*args, **options)  # if an argument is bad, this has the better message
        raise
    result = function(*args, **options)
    compare(name, result, expected)
    return result


def expect(name: str, *args: Any, **options: Any) -> Expected:
    """What the function called `name` should give. It keeps no view of the arguments."""
    return EXPECTATIONS[name](*args, **options)


@np.errstate(all="ignore")
def compare(name: str, result: Any, expected: Expected) -> None:
    """Raise `AssertionError` unless `result` is as expected."""
    values, indices = (result, None) if expected.indices is None else result
    got = _fetched(name, values, expected.value.shape, expected.dtype)
    if expected.elements is not None:
        _compare_bits(name, got, expected.elements, expected.any_nan, expected.any_zero)
    else:
        _compare_values(name, widened(got), expected)
    if expected.indices is not None:
        _compare_indices(f"{name}'s indices", indices, expected.indices, expected.ranked)


def _fetched(name: str, array: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    got = host(array)
    if (got.shape, got.dtype) != (shape, dtype):
        raise AssertionError(f"{name}: got {got.dtype} of shape {got.shape}, expected {dtype} of shape {shape}")
    return got


def _compare_values(name: str, got: np.ndarray, expected: Expected) -> None:
    balls = expected.balls()
    wrong = ~_admits(balls[0], got, expected.dtype)
    for other in balls[1:]:
        if wrong.any():
            wrong = wrong & ~_admits(other, got, expected.dtype)
    if wrong.any():
        centre, radius = balls[0].centre, np.broadcast_to(balls[0].radius, got.shape)
        error = np.abs(got.astype(complex) - centre)
        # A narrow result's own rounding counts too, or the worst would be the element with the least radius.
        allowed = radius + np.abs(_rounded(centre, expected.dtype) - centre.astype(complex))
        at = _worst(wrong, error / np.where(allowed > 0, allowed, 1))
        allowance = f"{radius[at]:.3g} and one rounding into {expected.dtype}"
        raise _failure(name, wrong, at, got[at], centre[at], allowance)


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return stored(values, dtype) if dtypes.kind(dtype) in (dtypes.INTEGER, dtypes.REAL) else values


def _admits(ball: Ball, got: np.ndarray, dtype: np.dtype) -> np.ndarray:
    centre, radius, any_parts = ball
    if dtype == dtypes.BOOL:
        inside = np.where(got, (centre != 0) | (radius > 0), np.abs(centre) <= radius)
    elif dtypes.kind(dtype) == dtypes.COMPLEX:
        part = np.finfo(dtype).dtype
        inside = _admits(Ball(centre.real, radius), got.real, part) & _admits(Ball(centre.imag, radius), got.imag, part)
        inside |= any_parts & ~np.isfinite(centre) & ~np.isfinite(got)
    elif dtypes.kind(centre.dtype) == dtypes.INTEGER and not np.any(radius):
        inside = got == stored(centre, dtype)
    else:
        # Rounding keeps order, so the rounded ends account for subnormals, overflow and saturation alike.
        inside = (stored(centre - radius, dtype) <= got) & (got <= stored(centre + radius, dtype))
        inside |= np.isnan(centre) & np.isnan(got)
    return np.asarray(inside | np.isinf(radius))


def _compare_bits(name: str, got: np.ndarray, elements: np.ndarray, any_nan: np.ndarray | bool, any_zero: bool) -> None:
    unsigned = f"u{got.itemsize}"
    wrong = (got.view(unsigned) != elements.view(unsigned)) & ~(any_nan & np.isnan(got) & np.isnan(elements))
    wrong = wrong & ~(any_zero & (got == elements))
    if wrong.any():
        at = _worst(wrong, np.abs(got.astype(float) - elements.astype(float)))
        shown = (f"{array[at]} ({array.view(unsigned)[at]:#x})" for array in (got, elements))
        raise _failure(name, wrong, at, next(shown), next(shown), "no other bits")


def _compare_indices(name: str, indices: Any, expected: np.ndarray, ranked: Ball | None) -> None:
    got = _fetched(name, indices, expected.shape, dtypes.INT64)
    wrong = np.asarray(got != expected)
    if ranked is not None:
        # Magnitudes that differ by less than their rounding may rank either way; equal ones may not.
        gap = np.abs(ranked.centre.take(got, mode="wrap") - ranked.centre[expected])
        wrong = wrong & ~((gap > 0) & (gap <= np.take(ranked.radius, expected)))
    if wrong.any():
        at = _worst(wrong, np.zeros(wrong.shape))
        raise _failure(name, wrong, at, got[at], expected[at], "no other")


def _worst(wrong: np.ndarray, badness: np.ndarray) -> tuple[int, ...]:
    """Where the worst of the wrong elements is. A NaN counts as the very worst."""
    return tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, badness, -1)), np.shape(wrong))))


def _failure(name: str, wrong: np.ndarray, at: tuple[int, ...], got: Any, expected: Any, allowed: str) -> Exception:
    return AssertionError(
        f"{name}: {np.count_nonzero(wrong)} of {wrong.size} elements are wrong. "
        f"The worst is at {at}: got {got}, expected {expected}, allowed {allowed}"
    )
