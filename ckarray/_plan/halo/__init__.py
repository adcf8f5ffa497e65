"""The halo tile (cuda_src/operand/halo.cuh): its Shape and its arguments. Each layout has a module here.

A tile's axes are planes, rows, columns and channels.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._problem import dtypes
from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, View
from ..arguments import Record, config_struct, constant, divisor
from ..steps import Address

CHANNELS_FIRST, CHANNELS_LAST = (3, 0, 1, 2), (0, 1, 2, 3)  # orders in memory
# What an axis may have compiled in: its sizes, and along a dense axis its step too.
SIZES = ("extent", "pitch", "copiers")
DENSE = (*SIZES, "step")


class Axis(NamedTuple):
    """Position i of the tile holds the array's position `corner - left + i * gap`. By default the axis is absent."""

    length: int = 1
    step: int = 0
    left: int = 0
    gap: int = 1
    boundary: str = "none"
    reach: int | None = None  # the copies stop there
    extent: int = 1
    pitch: int = 0
    copiers: int = 1
    compiled: tuple[str, ...] = SIZES  # the rest are arguments
    unrolled: int = 1  # a thread's copies along it, or 0 for a loop

    @classmethod
    def under(cls, window: Window, step: int, gap: int = 1) -> "Axis":
        return cls(window.length, step, window.left, gap, window.boundary if window.reads_padding else "none")


class Halo(ABC):
    """What the layouts share. A layout is cheap to make, and leaves to `_axes` what only a launch needs."""

    x: View
    stored: np.dtype
    nbytes: int
    channels_first: bool
    copy_width: int  # elements in one copy from global memory
    read_width = 1  # and in one read of the tile
    shift = 0  # the tile starts this far left of its first window, on an aligned element
    segment, spare_bytes, swizzle = 1, 0, 1
    threads = 0  # of the block, if that is compiled in
    has_fill = False  # or else the padding is zeros

    @abstractmethod
    def _axes(self) -> Sequence[Axis]: ...

    @abstractmethod
    def _walk(self, axes: Sequence[Axis]) -> dict[str, Any]:
        """The fields of the Shape that say how the copies go."""

    @functools.cached_property
    def axes(self) -> Sequence[Axis]:
        return self._axes()

    def declaration(self, name: str = "HaloShape") -> str:
        axes = self.axes
        compiled = {each: tuple([getattr(axis, each) * (each in axis.compiled) for axis in axes]) for each in DENSE}
        walk = {"edge_width": 1, "held_copies": 0, "interleaved": 1} | self._walk(axes)
        sizes = "channels_first", "copy_width", "read_width", "shift", "segment", "spare_bytes", "swizzle", "has_fill"
        return config_struct(
            ["operand/halo.cuh"],
            name,
            Element=self.x.dtype,
            Stored=self.stored,
            Extents=compiled["extent"],
            Pitches=compiled["pitch"],
            Copiers=compiled["copiers"],
            Steps=compiled["step"],
            Gaps=tuple(axis.gap for axis in axes),
            Boundaries=tuple(f"Boundary::{axis.boundary}" for axis in axes),
            Clipped=tuple(axis.reach is not None for axis in axes),
            Unrolled=tuple(axis.unrolled for axis in axes),
            threads=self.threads,
            bytes=self.nbytes * all(compiled["extent"]),
            **{size: getattr(self, size) for size in sizes},
            **walk,
        )

    def record(self, fill: complex = 0) -> Record:
        low, high = self.x.span
        axes: list[Record] = [
            {
                "length": axis.length,
                "left": axis.left,
                "reach": axis.reach or 0,
                "step": axis.step,
                "extent": axis.extent,
                "pitch": axis.pitch,
                "copiers": divisor(axis.copiers),
            }
            for axis in self.axes
        ]
        return {
            "x": Address.of(self.x),
            "lowest": low - self.x.offset,
            "vector_starts": high - low - VECTOR_BYTES,
            "axes": axes,
            "fill": constant(fill if self.stored.kind == "c" else fill.real, self.stored),
        }


def stored_dtype(x: np.dtype, fill: complex, accumulator: np.dtype) -> np.dtype:
    """A tile holds x's elements as they are, so that it can copy them asynchronously, if `fill` is one of them."""
    real = fill.imag == 0
    with np.errstate(all="ignore"):
        if (real or x.kind == "c") and np.array(fill.real if real else fill).astype(x).item() == fill:
            return x
    kind = dtypes.kind(accumulator) if x.kind == "c" or not real else min(dtypes.kind(accumulator), dtypes.REAL)
    return dtypes.arithmetic(kind, dtypes.is_wide(accumulator))
