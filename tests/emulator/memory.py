"""The emulator's global memory: host buffers, and the list of those that a kernel may touch."""

import ctypes
import math
import weakref
from typing import TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

ALIGNMENT = 256
POISON = 0xFF  # a NaN in every floating type

Array = TypeVar("Array", bound=np.ndarray)


class EmulatedArray(np.ndarray):
    """An array on the emulated device."""


# The first byte and the one after the last, by the id of the array that owns them.
_live: dict[int, tuple[int, int]] = {}


def _owner(array: np.ndarray) -> np.ndarray:
    owner = link = array
    while (link := getattr(link, "base", None)) is not None:  # as_strided puts a non-array in the chain
        if isinstance(link, np.ndarray):
            owner = link
    return owner


def _bounds(owner: np.ndarray) -> tuple[int, int]:
    if id(owner) in _live:
        return _live[id(owner)]
    return byte_bounds(owner) if owner.size else (owner.ctypes.data,) * 2


def _register(owner: np.ndarray, bounds: tuple[int, int]) -> None:
    if id(owner) not in _live:
        _live[id(owner)] = bounds
        weakref.finalize(owner, _live.pop, id(owner))


def _allocate(size: int, residue: int, kind: type) -> tuple[np.ndarray, int]:
    """A poisoned buffer, and the offset in it of `size` bytes whose address is `residue` modulo the alignment."""
    # The slack keeps buffers apart, so that a short overrun cannot land in a neighbour.
    buffer = np.full(size + 3 * ALIGNMENT, POISON, np.uint8)
    start = ALIGNMENT + (residue - buffer.ctypes.data) % ALIGNMENT
    if kind is EmulatedArray:
        _register(buffer, (buffer.ctypes.data + start, buffer.ctypes.data + start + size))
    return buffer, start


def empty(shape: tuple[int, ...], dtype: np.dtype) -> EmulatedArray:
    buffer, start = _allocate(math.prod(shape) * np.dtype(dtype).itemsize, 0, EmulatedArray)
    return EmulatedArray(shape, dtype, buffer, start)


def whole_buffer(array: np.ndarray) -> tuple[np.ndarray, int]:
    """A copy of all the bytes of the array's base, and the offset in them of its first element."""
    if not array.size:
        return np.empty(0, np.uint8), 0
    low, high = _bounds(_owner(array))
    return np.frombuffer(ctypes.string_at(low, high - low), np.uint8), array.ctypes.data - low


def clone(array: np.ndarray, kind: type[Array]) -> Array:
    """The same view of a copy of the array's base, at the same address modulo the alignment."""
    data, first = whole_buffer(array)
    buffer, start = _allocate(data.size, array.ctypes.data - first, kind)
    buffer[start : start + data.size] = data
    return kind(array.shape, array.dtype, buffer, start + first, array.strides)


def address(array: EmulatedArray) -> int:
    if not isinstance(array, EmulatedArray):
        raise TypeError(f"a {type(array).__name__} is not on the emulated device")
    owner = _owner(array)
    _register(owner, _bounds(owner))  # NumPy itself allocates the results of .copy() and the like
    return array.ctypes.data


def at(address: int, size: int) -> np.ndarray:
    """These bytes, which must lie within one buffer."""
    if not any(low <= address <= high - size for low, high in _live.copy().values()):
        raise IndexError(f"{size} bytes at {address:#x} are in no buffer")
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def live_buffers() -> np.ndarray:
    """A row of (first byte, byte after the last) for each buffer, in order of address."""
    return np.array(sorted(_live.copy().values()), np.uint64).reshape(-1, 2)
