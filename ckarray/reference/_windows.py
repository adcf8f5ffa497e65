"""Padding by `numpy.pad` and windows by views, so that output lengths are found and never computed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_NUMPY_MODES: dict[str, Any] = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


class Window(NamedTuple):
    """How a window moves along one axis."""

    axis: int
    span: int
    stride: int
    dilation: int
    pads: tuple[int, int]
    boundary: str


def per_axis(value: Any, rank: int) -> list[Any]:
    if isinstance(value, str) or not np.iterable(value):
        return [value] * rank
    return list(value)


def pads_of(param: Any, rank: int) -> list[tuple[int, int]]:
    """A descriptor's pads, as `padding` would give them."""
    return list(zip(per_axis(param.left_pads, rank), per_axis(param.right_pads, rank), strict=True))


def make_windows(
    shape: Sequence[int], axes: Sequence[int], taps: Any, stride: Any, dilation: Any, padding: Any, boundary: Any
) -> list[Window]:
    options = (per_axis(option, len(axes)) for option in (taps, stride, dilation, padding, boundary))
    found = []
    for axis, count, step, spacing, pad, word in zip(axes, *options, strict=True):
        span = (int(count) - 1) * int(spacing) + 1
        found.append(Window(axis, span, int(step), int(spacing), _pads(pad, shape[axis], span, int(step)), word))
    return found


def _pads(pad: Any, length: int, span: int, stride: int) -> tuple[int, int]:
    if not isinstance(pad, str):
        left, right = per_axis(pad, 2)
        return int(left), int(right)
    last_start = (length - 1) // stride * stride
    short = max(last_start + span - length, 0)
    return {
        "valid": (0, 0),
        "full": (span - 1, span - 1),
        "causal": (span - 1, 0),
        "same": (math.floor(short / 2), math.ceil(short / 2)),
    }[pad]


def extended(array: np.ndarray, axis: int, pads: tuple[int, int], boundary: str, fill: Any) -> np.ndarray:
    if pads == (0, 0):
        return array
    widths = [pads if other == axis else (0, 0) for other in range(array.ndim)]
    if boundary == "constant":
        return np.pad(array, widths, constant_values=fill)
    return np.pad(array, widths, _NUMPY_MODES[boundary])


def padded(array: np.ndarray, windows: Sequence[Window], fill: Any = 0) -> np.ndarray:
    for window in windows:
        array = extended(array, window.axis, window.pads, window.boundary, fill)
    return array


def window_view(array: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """A view of the padded `array` with outputs in place of positions, and then an axis of taps for each window."""
    for window in windows:
        index: list[Any] = [slice(None)] * (array.ndim + 1)
        index[window.axis], index[-1] = slice(None, None, window.stride), slice(None, None, window.dilation)
        # NumPy refuses any window on an empty axis.
        array = (sliding_window_view(array, window.span, window.axis) if window.span > 1 else array[..., None])[*index]
    return array
