"""Which of a converted model's calls are expected to be faster on our kernels. Nothing is timed.

The rule reads only shapes and dtypes, so that `torch.compile` can trace it and a call that stays costs no planning.
Its figures are round ones, from layers timed on an H100 and an H200, for the mean of a layer's three passes.
"""

import math
from typing import Any

import torch

from ._layer import Layer, Sizes

_HOST_MICROSECONDS = 20  # more than for PyTorch's own call
# Models of images have many small layers, and often wait for the host, whose caches are then cold at each call.
_IMAGE_HOST_FACTOR = 6
_BYTES_PER_MICROSECOND = 3e6
_NARROW_CHANNELS = 32  # a group with fewer leaves most of one of cuDNN's tiles empty


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_hopper(device: Any) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def _rates(layer: Layer, w: Sizes, dtype: Any, tf32: bool, device: Any) -> tuple[float, float]:
    """Our multiply-adds in a microsecond, and PyTorch's time over ours."""
    is_volume, is_pointwise = len(w) == 5, math.prod(w[2:]) == 1
    if layer.groups > 1 and w[1] < _NARROW_CHANNELS:
        cudnn_is_tuned = layer.channels_last and w[1] == 1 and math.prod(w[2:]) <= 9
        return 15e6, 1.4 if cudnn_is_tuned else 2.5
    if not _is_hopper(device):  # without wgmma, dense layers are behind cuDNN's
        return math.inf, 0
    if dtype.itemsize == 2 or tf32:
        return 500e6 / dtype.itemsize, 1.5 if is_volume else 1
    return 200e6 / dtype.itemsize, 4 if is_volume else 1 if is_pointwise else 2


def never_gains(taps: Sizes, groups: int, biased: bool) -> bool:
    """Whatever its input, so that such a layer need not ask at each call."""
    return groups == 1 and len(taps) < 3 and math.prod(taps) == 1 and not biased


def gains(
    layer: Layer, x: Sizes, w: Sizes, transposed: bool, biased: bool, dtype: Any, tf32: bool, device: Any
) -> bool:
    rate, speedup = _rates(layer, w, dtype, tf32, device)
    reading, writing = (math.prod(shape) * dtype.itemsize / _BYTES_PER_MICROSECOND for shape in (x, layer.shape))
    positions = x if transposed else layer.shape
    arithmetic = positions[0] * math.prod(positions[2:]) * math.prod(w) / rate
    saved = (speedup - 1) * max(arithmetic, reading + writing)
    if biased:  # PyTorch adds it in a pass of its own
        saved += writing
    return saved > _HOST_MICROSECONDS * (1 if len(w) == 5 else _IMAGE_HOST_FACTOR)
