"""What running a schedule needs of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .._plan.steps import Copy, Launch, TensorMap, Transform
from .._plan.target import Target
from .._problem.views import Shape


class Device(ABC):
    """One GPU. Work goes to its current stream. The tests' emulator is a second implementation."""

    target: Target

    @abstractmethod
    def current(self) -> AbstractContextManager[Any]:
        """Makes this the current device; the methods below are called inside it."""

    def is_current(self) -> bool:
        """If so, `current` may be skipped around what runs prepared work."""
        return True

    @abstractmethod
    def address(self, array: Any) -> int:
        """Where the array's first element is."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: np.dtype) -> Any:
        """A new C-contiguous array, aligned to 256 bytes."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Any: ...

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether the current stream is being recorded into a graph."""

    @abstractmethod
    def launcher(self, launch: Launch) -> Callable[[np.ndarray], None]:
        """Compiles the kernel. The function returned starts it on its arguments: one opaque record, read at once."""

    @abstractmethod
    def tensor_map(self, spec: TensorMap, words: np.ndarray) -> Callable[[int], None]:
        """Encodes a map in 16 `words`, aligned to 64 bytes. The function returned points it at an address."""

    @abstractmethod
    def transformer(self, step: Transform) -> tuple[Callable[[int, int], None], int]:
        """A function that runs the step, given its address and that of a work area, and the bytes that this needs."""

    @abstractmethod
    def copy(self, step: Copy, arrays: Sequence[Any]) -> None:
        """Runs the step on the arrays that its views' slots count."""
