"""Lets a few of CuPy's functions take traced arrays, while a function is traced.

CuPy's other functions call a method or a ufunc. These accept nothing but its own arrays, and have no hook.
"""

import functools
import sys
import threading
from typing import Any

from .._front.intake import TracedOperand
from .functions import called

_NAMES = ["any", "all", "sort", "matmul", "concatenate", "stack", "zeros_like", "ones_like", "real", "imag"]
_NAMES += ["concat", "astype", "size"]
_lock = threading.Lock()
_traces = 0


class _Opened:
    """One of CuPy's functions, which it still is for any call with no traced array."""

    def __init__(self, name: str, original: Any) -> None:
        self._name, self._original = name, original

    def __call__(self, *args: Any, **options: Any) -> Any:
        for value in *args, *options.values():
            for array in value if type(value) in (list, tuple) else [value]:
                if isinstance(array, TracedOperand):
                    return called(self._name, array.tape, args, options)
        return self._original(*args, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


@functools.cache
def _functions(cupy: Any) -> tuple[dict[str, Any], dict[str, _Opened]]:
    originals = {name: getattr(cupy, name) for name in _NAMES if hasattr(cupy, name)}
    return originals, {name: _Opened(name, original) for name, original in originals.items()}


class Opening:
    """A context. Every call enters one, and a generator would take twice as long."""

    __slots__ = ("_cupy",)

    def __enter__(self) -> None:
        global _traces
        self._cupy = cupy = sys.modules.get("cupy")
        if cupy is not None:
            with _lock:
                vars(cupy).update(_functions(cupy)[1])
                _traces += 1

    def __exit__(self, *error: object) -> None:
        global _traces
        if (cupy := self._cupy) is not None:
            with _lock:
                _traces -= 1
                if not _traces:
                    vars(cupy).update(_functions(cupy)[0])
