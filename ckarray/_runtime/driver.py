"""How the compiler and the driver fail, and the driver's own functions."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any


class UnsupportedCardError(RuntimeError):
    """The compiler cannot build anything that this card runs."""


def address_of(array: Any) -> int:
    """Of a writable NumPy array. `array.ctypes.data` takes several times as long."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def checked(result: tuple[Any, ...]) -> Any:
    """A call of `cuda-bindings` returns its status, then any value."""
    if result[0]:
        raise RuntimeError(f"a CUDA call failed with {result[0].name}")
    return result[-1]


@functools.cache
def entry_point(name: str) -> Callable[..., int]:
    """A function of NVIDIA's driver, which takes ctypes' values and returns its status."""
    from cuda.bindings import driver

    status, address, _ = driver.cuGetProcAddress(name.encode(), 12000, 0)
    if not checked((status, address)):
        raise RuntimeError(f"this CUDA driver has no {name}")
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
