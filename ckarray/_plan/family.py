"""What a kernel family gives the planner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from .._problem.views import VECTOR_BYTES, View
from .steps import Step
from .target import SECTOR_BYTES, Target
from .workspace import Workspace

LAUNCH_CYCLES = 4000  # what one more launch adds to a call, on the card
MAX_BLOCKS = (1 << 24) - 1  # of 256 threads, which HIP counts in 32 bits; a kernel loops over what is left


class Config(ABC):
    """One legal way to run a problem: a frozen dataclass, made by its family's `candidates(problem, target)`."""

    route: ClassVar[str]

    @abstractmethod
    def cycles(self, problem: Any, target: Target) -> float:
        """The cost model's estimate of the whole call."""

    @abstractmethod
    def steps(self, problem: Any, target: Target, workspace: Workspace) -> list[Step]: ...


class Varied(Config):
    """A config of a family with many kernels for one layer, of which the planner keeps to a few (stand_ins.py)."""

    is_gradient: ClassVar[bool] = False  # whether its problems are weight gradients, whose taps are the pixels

    @staticmethod
    @abstractmethod
    def every(problem: Any, target: Target) -> "Iterator[Varied]":
        """Its family's candidates."""

    @abstractmethod
    def refitted(self, problem: Any, target: Target) -> Iterator[Config]:
        """The legal configs with the same kernel, for the same layer at another size."""


def spread(view: View) -> float:
    """The bytes of sectors that a view touches, for each of its own."""
    steps = [abs(stride) for length, stride in zip(view.shape, view.strides, strict=True) if length > 1 and stride]
    return max(min(*steps, SECTOR_BYTES) / view.dtype.itemsize, 1) if steps else 1


def vector_width(view: View, axis: int, most: int = VECTOR_BYTES) -> int:
    """The most elements along `axis`, up to `most`, that one access can move."""
    fitting = (width for width in (16, 8, 4, 2) if width <= min(most, VECTOR_BYTES // view.dtype.itemsize))
    return next((width for width in fitting if view.holds_vectors(axis, width)), 1)


def overlapped(*cycles: float, sharpness: float = 4) -> float:
    """The time of units that work side by side, which never overlap perfectly."""
    return sum([each**sharpness for each in cycles]) ** (1 / sharpness)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
