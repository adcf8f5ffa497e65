"""What convolution and pooling share in describing their axes."""

from typing import Any

from .._problem import geometry
from .._problem.problems import Window
from .._problem.views import Shape


def refuse_beside(descriptor: str, **keywords: tuple[Any, Any]) -> None:
    """Each keyword, given as (value, default), is one that the descriptor replaces."""
    for name, (value, default) in keywords.items():
        if geometry.is_sequence(value) or value != default:
            raise TypeError(f"{name}={value!r} cannot go with a {descriptor}, which already says it")


def ascending_axes(shape: Shape, axes: Any) -> Shape:
    """The `axes` argument as axes of x, counted from 0."""
    given = geometry.per_axis("axes", axes, len(axes) if geometry.is_sequence(axes) else 1, -geometry.MAX_SIZE)
    found = tuple(axis + len(shape) * (axis < 0) for axis in given)
    if not found or list(found) != [axis for axis in range(len(shape)) if axis in found]:
        raise ValueError(f"axes must be ascending axes of x, which has shape {shape}, not {axes!r}")
    return found


def make_windows(
    lengths: Shape,
    taps: Shape,
    outputs: Shape,
    strides: Shape,
    dilations: Shape,
    left_pads: Shape,
    right_pads: Shape,
    boundary: Any,
) -> tuple[Window, ...]:
    boundaries = geometry.boundaries(boundary, len(lengths))
    windows = []
    for axis in zip(lengths, taps, outputs, strides, dilations, left_pads, right_pads, boundaries, strict=True):
        window = Window(*axis)
        if not window.length and window.boundary != "constant":
            raise ValueError(f"boundary {window.boundary!r} has nothing to repeat: x has lengths {lengths}")
        windows.append(window.simplified())
    return tuple(windows)
