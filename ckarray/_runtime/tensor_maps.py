"""Encodes TMA descriptors through the driver."""

import ctypes

import numpy as np
from cuda.bindings import driver

from .._plan.steps import TensorMap
from .driver import checked

_PLACEHOLDER = 1 << 32  # any aligned address: each call puts in its own
_SMALL_BYTES = 128 << 10


def encode(spec: TensorMap, words: np.ndarray) -> None:
    """Encoding takes longer than a launch, so it is done once, and calls replace only the address."""
    unsigned = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * spec.itemsize}")
    lengths, strides = ([*map(driver.cuuint64_t, sizes)] for sizes in (spec.lengths, spec.strides))
    tensor = unsigned, len(lengths), _PLACEHOLDER, lengths, strides
    manner = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{spec.swizzle_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if spec.im2col:
        lower, upper, steps = spec.im2col
        traversal = [*map(driver.cuuint32_t, (1, *steps, 1))]
        encoded = checked(driver.cuTensorMapEncodeIm2col(*tensor, [*lower], [*upper], *spec.box, traversal, *manner))
    else:
        box, traversal = [*map(driver.cuuint32_t, spec.box)], [driver.cuuint32_t(1)] * len(lengths)
        encoded = checked(driver.cuTensorMapEncodeTiled(*tensor, box, traversal, *manner))
    ctypes.memmove(words.ctypes.data, encoded.getPtr(), words.nbytes)

    # Drivers up to CUDA 13.1 set a bit that can fault on a small tensor; CUTLASS clears it in the same case.
    reach = sum((length - 1) * step for length, step in zip(spec.lengths, (spec.itemsize, *spec.strides), strict=True))
    if reach + spec.itemsize < _SMALL_BYTES and checked(driver.cuDriverGetVersion()) <= 13010:
        words[1] &= ~np.uint64(1 << 21)

    # Calls write this word themselves, which is all that cuTensorMapReplaceAddress does.
    if words[0] != _PLACEHOLDER:
        raise RuntimeError("this CUDA driver does not keep a tensor map's address in its first word, as ckarray needs")
