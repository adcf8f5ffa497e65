"""What running a schedule needs of a device."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .._plan.steps import Launch, TensorMap, Transform
from .._plan.target import Target
from .._problem.dtypes import UINT8
from .._problem.views import Shape


class Device(ABC):
    """One GPU. Work goes to its current stream. The tests' emulator is a second implementation."""

    name = "a GPU"  # in messages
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

    def allocator(self, shape: Shape, dtype: np.dtype) -> Callable[[], Any]:
        """`empty` with its arguments bound, for warm calls."""
        return functools.partial(self.empty, shape, dtype)

    def workspace(self, nbytes: int) -> tuple[Any, int]:
        """Memory as `empty` gives it: its owner and its address."""
        array = self.empty((nbytes,), UINT8)
        return array, self.address(array)

    def kept_for_graph(self, workspace: Any) -> Any:
        """What must outlive the graph, of a workspace that was taken during its capture."""
        return workspace

    @abstractmethod
    def upload(self, array: np.ndarray) -> Any: ...

    def stream(self) -> Hashable:
        """Tells the current stream from every other, for as long as it is kept."""
        return None

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether the current stream is being recorded into a graph."""

    def is_capturing_here(self) -> bool | None:
        """`is_capturing`, or None unless `is_current`. A warm call asks both."""
        return self.is_capturing() if self.is_current() else None

    @abstractmethod
    def launcher(self, launch: Launch, record: np.ndarray) -> Callable[[], None]:
        """Compiles the kernel. The function returned starts it on the arguments that `record` then holds."""

    @abstractmethod
    def tensor_map(self, spec: TensorMap, words: np.ndarray) -> None:
        """Encodes a map in 16 `words`, aligned to 64 bytes. The first is the address, which is left to the caller."""

    @abstractmethod
    def transformer(self, step: Transform) -> tuple[Callable[[int, int], None], int]:
        """A function that runs the step, given its address and that of a work area, and the bytes that this needs."""
