"""The cache of what translations make of a call's arguments."""

import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._problem import dtypes
from .._problem.views import Shape
from .arrays import to_host

_MOST_RECIPES, _MOST_KEPT_BYTES = 256, 1 << 18

KEPT: dict[Any, Any] = {}
_lock = threading.Lock()


class Like(NamedTuple):
    """What a translation knows of an array that it does not read."""

    dtype: np.dtype
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)


AS_THEY_ARE = {str, int, type(None), type, Like}  # of no two of these types are values equal


def keep(key: Any, recipe: Any) -> None:
    with _lock:
        if len(KEPT) >= _MOST_RECIPES:
            del KEPT[next(iter(KEPT))]
        KEPT[key] = recipe


def on_host(value: Any) -> Any:
    """An iterator becomes a list, since it is read twice."""
    value = [*value] if isinstance(value, Iterator) else value
    return type(value)(map(on_host, value)) if type(value) in (list, tuple) else to_host(value)


def frozen(value: Any) -> Any:
    """Equal only for arguments that mean the same, now and later."""
    kind = type(value)
    if kind in AS_THEY_ARE:
        return value
    if kind in (list, tuple):
        return kind, *map(frozen, value)
    if kind in (float, bool, complex, range):
        return kind, repr(value)  # tells the two zeros apart, and finds a NaN again
    if isinstance(value, np.dtype):
        return np.dtype, value
    is_numpy = kind is np.ndarray or isinstance(value, np.generic)
    if is_numpy and not value.dtype.hasobject and value.nbytes <= _MOST_KEPT_BYTES:
        return kind, value.dtype, value.shape, value.tobytes()
    raise TypeError


def is_narrow_float(dtype: np.dtype | None) -> bool:
    """SciPy has none of these, so float32 stands in."""
    return dtype is not None and dtypes.is_supported(dtype) and dtypes.kind(dtype) == dtypes.REAL and dtype.itemsize < 4
