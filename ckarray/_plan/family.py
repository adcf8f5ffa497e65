"""What a kernel family gives the planner: its kernels, and how each fits a problem."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

from numpy.typing import ArrayLike

from .._problem.views import VECTOR_BYTES, View
from .steps import Step
from .target import SECTOR_BYTES, Target
from .workspace import Workspace

MAX_BLOCKS = (1 << 24) - 1  # of 256 threads, which HIP counts in 32 bits; a kernel loops over what is left


class Config:
    """One of a family's kernels: a frozen dataclass of the choices that are compiled in. It holds no size."""

    route: ClassVar[str]


class Fit(ABC):
    """A kernel fitted to one problem: its grid, its split and whatever else is an argument. Arithmetic alone."""

    config: Config

    @property
    def is_split(self) -> bool:
        """Whether blocks share each tile's sum. Only a family that counts its tiles need say."""
        return False

    @abstractmethod
    def cycles(self) -> float:
        """The cost model's estimate of the whole call."""

    @abstractmethod
    def steps(self, workspace: Workspace) -> list[Step]: ...


C = TypeVar("C", bound=Config)


class Family(ABC, Generic[C]):
    """One problem as a family sees it on one card. What all its fits share is worked out here, once."""

    # With dozens of nearly equal kernels, each image size would compile another. The search then keeps to a few.
    has_many_kernels: ClassVar[bool] = False
    # How far behind the best a kernel that other sizes use too may be, before a size compiles one of its own.
    shared_slowness: ClassVar[float] = 1.2
    most_listed: ClassVar[float] = math.inf  # of its kernels in a shortlist; few will do if sizes hardly reorder them

    @classmethod
    @abstractmethod
    def of(cls, problem: Any, target: Target) -> Self | None:
        """`None`, and quickly, for a problem that the family does not take."""

    @abstractmethod
    def configs(self) -> Iterator[C]:
        """The kernels that are worth a try at this size."""

    @abstractmethod
    def fits(self, config: C) -> Iterator[Fit]:
        """The legal ones, if any. `config` may come from the same layer at any other size, stride or alignment."""

    def tiles(self, config: C) -> int:
        """How many the result has, in a microsecond or two, if their waves decide the kernel's time. Otherwise 0."""
        return 0

    @classmethod
    def tile_counter(cls, configs: Sequence[C]) -> Callable[[Self], ArrayLike]:
        """Gives `tiles` of each of these. A family with a hundred kernels counts them all at once."""
        return lambda family: [*map(family.tiles, configs)]

    def fits_within(self, config: C, cycles: float) -> Iterator[Fit]:
        """`fits`, less any that plainly cannot take fewer cycles."""
        return self.fits(config)

    def every_fit(self) -> Iterator[Fit]:
        return (fit for config in self.configs() for fit in self.fits(config))


class OneWay(Family[Config], Fit):
    """A family with nothing to choose, which is its own fit."""

    def configs(self) -> Iterator[Config]:
        yield self.config

    def fits(self, config: Config) -> Iterator[Fit]:
        yield self


def estimate_registers(live_bytes: float, addressing: int) -> int:
    """Of a thread that keeps `live_bytes` of values at once, beside `addressing` registers of indices and pointers."""
    return round_up(addressing + math.ceil(live_bytes / 4), 8)


def spread(view: View) -> float:
    """The bytes of sectors that a view touches, for each of its own."""
    steps = [abs(stride) for length, stride in zip(view.shape, view.strides, strict=True) if length > 1 and stride]
    return max(min(*steps, SECTOR_BYTES) / view.dtype.itemsize, 1) if steps else 1


def vector_width(view: View, axis: int, most: int = VECTOR_BYTES) -> int:
    """The most elements along `axis`, up to `most`, that one access can move."""
    if not view.is_dense(axis):
        return 1
    widest = min(most, view.alignment(axis) // view.dtype.itemsize) or 1
    return math.gcd(view.shape[axis], 1 << widest.bit_length() - 1)


def overlapped(*cycles: float, sharpness: float = 4) -> float:
    """The time of units that work side by side, which never overlap perfectly."""
    total = 0.0
    for each in cycles:
        total += each**sharpness
    return total ** (1 / sharpness)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal shares, of at most `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))
