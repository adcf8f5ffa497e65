"""The layouts and windows of a grouped convolution, which its three directions share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ._windows import Window, make_windows, pads_of


class Layout(NamedTuple):
    """An array's axes by letter, as given and in the order used here. G may be missing, and so may N."""

    given: str
    wanted: str
    grouped: str | None = None  # the axis that holds G too, as its slower factor
    groups: int = 1

    @property
    def letters(self) -> str:
        return self.given.replace(self.grouped, "G" + self.grouped) if self.grouped else self.given

    @property
    def missing(self) -> str:
        return "".join(letter for letter in self.wanted if letter not in self.letters)

    def spatial_lengths(self, shape: Sequence[int]) -> list[int]:
        return [shape[self.given.index(letter)] for letter in self.wanted[3:]]

    def unpacked(self, array: np.ndarray) -> np.ndarray:
        shape = list(array.shape)
        if self.grouped:
            axis = self.given.index(self.grouped)
            shape[axis : axis + 1] = self.groups, shape[axis] // self.groups
        array = array.reshape([1] * len(self.missing) + shape)
        return array.transpose([(self.missing + self.letters).index(letter) for letter in self.wanted])

    def packed(self, array: np.ndarray) -> np.ndarray:
        array = array.transpose([self.wanted.index(letter) for letter in self.missing + self.letters])
        shape = list(array.shape[len(self.missing) :])
        if self.grouped:
            axis = self.given.index(self.grouped)
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        return array.reshape(shape)


class Geometry(NamedTuple):
    stride: Any
    padding: Any
    dilation: Any
    groups: int
    layout: str | Sequence[str]
    boundary: str | Sequence[str]

    def layouts(self, x_ndim: int, w_ndim: int) -> list[Layout]:
        """The layouts of x, w and the result."""
        layout = self.layout
        rank = w_ndim - 2 if isinstance(layout, str) else sum(letter in "ZYX" for letter in layout[1])
        space, taps = "DHW"[-rank:], "ZYX"[-rank:]
        wanted = f"GNC{space}", f"GKC{taps}", f"GNK{space}"
        if not isinstance(layout, str):
            return list(map(Layout, layout, wanted))
        n = "N" if x_ndim == w_ndim else ""
        given = {
            "channels_last": (f"{n}{space}C", f"K{taps}C", f"{n}{space}K"),
            "channels_first": (f"{n}C{space}", f"KC{taps}", f"{n}K{space}"),
        }[layout]
        return [Layout(*letters, self.groups) for letters in zip(given, wanted, "CKK", strict=True)]

    def windows(self, lengths: Sequence[int], taps: Sequence[int]) -> list[Window]:
        """The windows over an unpacked x, (G, N, C, *lengths)."""
        axes = range(3, 3 + len(lengths))
        return make_windows((0, 0, 0, *lengths), axes, taps, self.stride, self.dilation, self.padding, self.boundary)


def split_options(
    param: Any, stride: Any, padding: Any, dilation: Any, groups: int, layout: Any, boundary: Any, **fused: Any
) -> tuple[Geometry, dict[str, Any]]:
    """A call's geometry, from its ConvParam or its keywords, and its other options."""
    if param is not None:
        stride, padding, dilation, groups = param.strides, pads_of(param, param.ndim), param.dilations, param.G
    return Geometry(stride, padding, dilation, groups, layout, boundary), fused
