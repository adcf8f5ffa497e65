"""The store's conversion: one rounding, which saturates in integers and float8."""

import numpy as np

from .._problem import dtypes


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values`, of at least one dimension, as `dtype` in native byte order."""
    dtype = dtypes.native(dtype)
    if values.dtype == dtype == dtypes.BOOL:
        return values.view(np.uint8) != 0  # a copy would keep a byte of 255
    if dtypes.native(values.dtype) == dtype:
        return values.astype(dtype, copy=False)
    source = dtypes.kind(values.dtype)
    if source == dtypes.REAL and values.itemsize < 4:
        values = values.astype(np.float32)
    if dtype == dtypes.BOOL:
        return values != 0
    if dtypes.kind(dtype) == dtypes.INTEGER:
        return _saturated(values, dtype)
    if dtype.itemsize >= 4:
        return values.astype(dtype)
    single = _single_rounded_to_odd(values)
    if dtypes.is_float8(dtype):
        largest = float(dtypes.limits(dtype).max)
        single = np.clip(single, -largest, largest)
    return single.astype(dtype)


def native(values: np.ndarray) -> np.ndarray:
    """`values` in native byte order, and a bool's bytes as 0 or 1."""
    return rounded(values, values.dtype)


def _saturated(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(dtype)
    if values.dtype.kind == "b":
        return values.astype(dtype)
    if values.dtype.kind in "iu":
        source_limits = np.iinfo(values.dtype)
        return np.clip(values, max(limits.min, source_limits.min), min(limits.max, source_limits.max)).astype(dtype)
    # The largest integer may not be a float; the power of two above it is.
    whole, above = np.rint(values), float(limits.max + 1)
    result = np.maximum(whole, float(limits.min)).astype(dtype)
    result[whole >= above] = limits.max
    result[np.isnan(whole)] = 0
    return result


def _single_rounded_to_odd(values: np.ndarray) -> np.ndarray:
    """float32 with the last bit set where it is inexact, so that rounding it again is like rounding `values` once."""
    if values.dtype.kind == "f" and values.itemsize == 4:
        return values
    if values.dtype.kind in "iu" and values.itemsize == 8:
        # The same trick gets an integer of more than 53 bits into float64.
        low = values & 0x7FF
        sticky = (values - low) | ((low + 0x7FF) & 0x800)
        values = np.where(np.abs(values.astype(np.float64)) < 2.0**53, values, sticky)
    double = values.astype(np.float64, copy=False)
    single = double.astype(np.float32)
    inexact, bits = single != double, single.view(np.uint32)
    bits -= np.abs(single) > np.abs(double)
    bits |= inexact
    return single
