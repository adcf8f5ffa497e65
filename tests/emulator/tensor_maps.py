"""Encodes tensor maps for models/tma.cpp, and refuses what cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col do."""

import numpy as np

from ckarray._plan.steps import Im2col, TensorMap

# The same fields as Map in models/tma.cpp.
ENCODED = np.dtype(
    [
        ("address", "u8"),
        ("strides", "u8", 5),
        ("last_indices", "u4", 5),
        ("mark", "u4"),
        ("box", "u2", 5),
        ("lower", "i2", 3),
        ("upper", "i2", 3),
        ("steps", "u1", 3),
        ("axes", "u1"),
        ("swizzle_bytes", "u1"),
        ("im2col", "u1"),
    ]
)
_MARK = 0x70616D74


class TensorMapError(ValueError):
    """The driver would refuse this map."""


def _require(condition: bool, spec: TensorMap, rule: str) -> None:
    if not condition:
        raise TensorMapError(f"{rule}: {spec}")


def _check(spec: TensorMap) -> None:
    axes = len(spec.lengths)
    _require(spec.itemsize in (1, 2, 4, 8), spec, "elements have 1, 2, 4 or 8 bytes")
    _require(1 <= axes <= 5, spec, "a map has 1 to 5 axes")
    _require(all(1 <= length <= 2**32 for length in spec.lengths), spec, "lengths go from 1 to 2^32")
    _require(len(spec.strides) == axes - 1, spec, "every axis but the first has a stride")
    _require(all(stride % 16 == 0 for stride in spec.strides), spec, "strides are multiples of 16")
    _require(all(0 <= stride < 2**40 for stride in spec.strides), spec, "strides go from 0 to below 2^40")
    if spec.im2col is None:
        _require(len(spec.box) == axes, spec, "the box has a side for every axis")
        _require(all(1 <= side <= 256 for side in spec.box), spec, "box sides go from 1 to 256")
    else:
        _check_im2col(spec, spec.im2col)
    inner_bytes = spec.box[0] * spec.itemsize
    _require(spec.swizzle_bytes in (32, 64, 128), spec, "a swizzle has 32, 64 or 128 bytes")
    _require(inner_bytes % 16 == 0, spec, "the box's inner side is a multiple of 16 bytes")
    _require(inner_bytes <= spec.swizzle_bytes, spec, "the box's inner side is at most the swizzle")


def _check_im2col(spec: TensorMap, walk: Im2col) -> None:
    rank = len(spec.lengths) - 2
    _require(rank >= 1, spec, "an im2col map has 3 to 5 axes")
    _require(all(len(field) == rank for field in walk), spec, "corners and traversal strides cover the spatial axes")
    _require(len(spec.box) == 2, spec, "an im2col box is (channels, pixels)")
    _require(1 <= spec.box[0] <= 256 and 1 <= spec.box[1] <= 1024, spec, "the box has to 256 channels and 1024 pixels")
    limit = 2 ** (16 // rank - 1)
    corners = (*walk.lower, *walk.upper)
    _require(all(-limit <= corner < limit for corner in corners), spec, f"corners go from {-limit} to {limit - 1}")
    sides = zip(spec.lengths[1:-1], walk.lower, walk.upper, strict=True)
    _require(all(length + upper > lower for length, lower, upper in sides), spec, "the bounding box is not empty")
    _require(all(1 <= step <= 8 for step in walk.strides), spec, "traversal strides go from 1 to 8")


def encode(spec: TensorMap, words: np.ndarray) -> None:
    _check(spec)
    _require(words.nbytes == 128 and words.ctypes.data % 64 == 0, spec, "a map takes 128 bytes, aligned to 64")
    data = words.view(np.uint8)
    data[:] = 0
    encoded = data[: ENCODED.itemsize].view(ENCODED)
    lower, upper, steps = spec.im2col or ((), (), ())
    lists = {
        "strides": (spec.itemsize, *spec.strides),
        "last_indices": [length - 1 for length in spec.lengths],
        "box": spec.box,
        "lower": lower,
        "upper": upper,
        "steps": steps,
    }
    for name, values in lists.items():
        encoded[name][0, : len(values)] = values
    encoded["mark"], encoded["axes"] = _MARK, len(spec.lengths)
    encoded["swizzle_bytes"], encoded["im2col"] = spec.swizzle_bytes, spec.im2col is not None
