"""Arguments as wide NumPy arrays, and wide values as a result's dtype would hold them."""

from typing import Any

import ml_dtypes
import numpy as np

from .._front import intake
from .._problem import dtypes

_WIDE = (dtypes.INT64, dtypes.INT64, dtypes.FLOAT64, dtypes.COMPLEX128)


def host(value: Any) -> np.ndarray:
    """`value` as a plain NumPy array in native byte order, which may share its memory."""
    array = intake.as_array("an argument", value)
    if array is None:
        return intake.from_list("an argument", value)
    if not isinstance(array, np.ndarray):
        # CuPy can hold float8 but not copy it.
        array = array.view("u1").get().view(array.dtype) if array.dtype in dtypes.FLOAT8S else array.get()
    return np.asarray(array).astype(dtypes.supported("an argument", array.dtype), copy=False)


def widened(array: np.ndarray) -> np.ndarray:
    """A copy in int64, float64 or complex128; uint64 stays, as nothing else holds it."""
    return array.astype(array.dtype if array.dtype == dtypes.UINT64 else _WIDE[dtypes.kind(array.dtype)], order="C")


def operands(*values: Any) -> tuple[list[np.ndarray], list[np.dtype]]:
    """A product's operands on the host, and the dtypes that they count as. A list's values are not rounded."""
    arrays = [*map(host, values)]
    listed = [intake.as_array("an argument", value) is None for value in values]
    typed = next((array.dtype for array, is_list in zip(arrays, listed, strict=True) if not is_list), None)
    return arrays, [dtypes.of_list(a, typed) if is_list else a.dtype for a, is_list in zip(arrays, listed, strict=True)]


def asked_dtype(out: Any, out_dtype: Any) -> np.dtype | None:
    """The result's dtype, if the caller chose one."""
    if out is not None:
        return host(out).dtype
    return None if out_dtype is None else dtypes.supported("out_dtype", out_dtype)


def stored(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Real wide `values` after one rounding into the integer or real `dtype`, still in a wide type."""
    if dtypes.kind(dtype) == dtypes.INTEGER:
        return _saturated(values, dtype)
    if dtype == dtypes.FLOAT64:
        return values.astype(dtype)
    # By hand, because ml_dtypes rounds a double twice, by way of float32, and does not saturate.
    info = ml_dtypes.finfo(dtype)
    largest = float(info.max)
    ulp_exponent = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
    rounded = np.ldexp(np.rint(np.ldexp(values, -ulp_exponent)), ulp_exponent)
    beyond = largest if dtype in dtypes.FLOAT8S else np.inf
    return np.where(np.abs(rounded) > largest, np.copysign(beyond, rounded), rounded)


def _saturated(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if values.dtype.kind != "f":
        own = np.iinfo(values.dtype)
        return widened(np.asarray(np.clip(values, max(least, own.min), min(most, own.max))).astype(dtype))
    rounded = np.maximum(np.rint(np.where(np.isnan(values), 0, values)), least)
    over = rounded >= float(most + 1)  # a power of two, which a double holds though it may not hold `most`
    return widened(np.where(over, dtype.type(most), np.where(over, 0, rounded).astype(dtype)))
