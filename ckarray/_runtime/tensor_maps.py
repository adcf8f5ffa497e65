"""Encodes TMA descriptors through the driver."""

import ctypes
import functools
import operator
import struct

import numpy as np
from cuda.bindings import driver

from .._plan.steps import TensorMap
from .._problem.views import Shape
from .driver import address_of, checked, entry_point

_PLACEHOLDER = 1 << 32  # any aligned address: each call puts in its own
_POINTER = ctypes.c_void_p(_PLACEHOLDER)
_SMALL_BYTES = 128 << 10


@functools.lru_cache(maxsize=256)
def _array(code: str, values: Shape) -> bytes:
    """ctypes passes bytes as a pointer, and its own arrays are slow to make."""
    return struct.pack(f"{len(values)}{code}", *values)


@functools.cache
def _enumerators(itemsize: int, swizzle_bytes: int) -> tuple[int, ...]:
    found = (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return tuple(map(int, found))


def encode(spec: TensorMap, words: np.ndarray) -> None:
    """Into `words`, which are aligned. Encoding takes longer than a launch, so calls replace only the address."""
    _, itemsize, lengths, strides, box, swizzle_bytes, im2col = spec
    unsigned, *manner = _enumerators(itemsize, swizzle_bytes)
    tensor = unsigned, len(lengths), _POINTER, _array("Q", lengths), _array("Q", strides)
    if im2col:
        name = "cuTensorMapEncodeIm2col"
        walk = [_array("i", im2col.lower), _array("i", im2col.upper), *box, _array("I", (1, *im2col.strides, 1))]
    else:
        name, walk = "cuTensorMapEncodeTiled", [_array("I", box), _array("I", (1,) * len(lengths))]
    # The driver asks for a map aligned to 64 bytes, and those that cuda-bindings makes are not.
    if status := entry_point(name)(ctypes.c_void_p(address_of(words)), *tensor, *walk, *manner):
        checked((driver.CUresult(status),))

    # Drivers up to CUDA 13.1 set a bit that can fault on a small tensor; CUTLASS clears it in the same case.
    reach = lengths[0] * itemsize + sum(map(operator.mul, lengths[1:], strides)) - sum(strides)
    if reach < _SMALL_BYTES and checked(driver.cuDriverGetVersion()) <= 13010:
        words[1] &= ~np.uint64(1 << 21)

    # Calls write this word themselves, which is all that cuTensorMapReplaceAddress does.
    if words.item(0) != _PLACEHOLDER:
        raise RuntimeError("this CUDA driver does not keep a tensor map's address in its first word, as ckarray needs")
