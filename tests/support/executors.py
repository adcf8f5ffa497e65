"""The places where a test's arrays can live."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from ckarray._front import devices
from ckarray._plan.target import H100, Target
from tests.emulator import EmulatedArray, EmulatedDevice
from tests.emulator.device import SMALL_H100
from tests.emulator.memory import ALIGNMENT, clone, whole_buffer


class UnavailableError(Exception):
    """This machine cannot run the executor."""


class Executor(ABC):
    name: str
    target: Target | None = None  # what its calls are planned for

    @abstractmethod
    def put(self, array: np.ndarray) -> Any:
        """A copy with the same shape, strides and address modulo 256, inside a copy of all of the array's base."""

    @abstractmethod
    def owns(self, array: Any) -> bool:
        """Whether this is the executor's type of array."""

    def get(self, array: Any) -> np.ndarray:
        """The values, in a new plain ndarray."""
        assert self.owns(array), f"the {self.name} executor does not own this {type(array).__name__}"
        return self._download(array)

    def _download(self, array: Any) -> np.ndarray:
        return np.array(array)

    def __repr__(self) -> str:
        return self.name


class NumpyExecutor(Executor):
    name = "numpy"

    def put(self, array: np.ndarray) -> np.ndarray:
        return clone(np.asarray(array), np.ndarray)

    def owns(self, array: Any) -> bool:
        return type(array) is np.ndarray


class EmulatorExecutor(Executor):
    name = "emulator"

    def __init__(self, arch: str = H100.arch) -> None:
        self.target = replace(Target.of(arch, H100.sms), sms=SMALL_H100.sms)
        self.device = EmulatedDevice(self.target)

    def device_of(self, array: EmulatedArray) -> EmulatedDevice:
        """For `devices.DEVICE_OF`, which can hold one emulated card at a time."""
        return self.device

    def put(self, array: np.ndarray) -> EmulatedArray:
        return clone(np.asarray(array), EmulatedArray)

    def owns(self, array: Any) -> bool:
        return type(array) is EmulatedArray


def _carrier(dtype: np.dtype) -> np.dtype:
    """A dtype of the same size that CuPy can allocate and copy, which it cannot do for float8."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.itemsize <= 8 else dtype


class GpuExecutor(Executor):
    name = "gpu"

    def __init__(self) -> None:
        try:
            import cupy
        except ImportError as error:
            raise UnavailableError(f"CuPy is missing: {error}") from None
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise UnavailableError(f"no GPU: {error}") from None
        if not count:
            raise UnavailableError("no GPU")

        from ckarray._runtime import compiler

        compiler.OPTIONS.append("-DCK_WATCHDOG=20000000000")  # clock cycles: about ten seconds
        self._cupy = cupy
        self.target = devices._GPUS[cupy.cuda.runtime.getDevice()].target

    def put(self, array: np.ndarray) -> Any:
        array = np.asarray(array)
        data, first = whole_buffer(array)
        memory = self._cupy.empty(data.size + ALIGNMENT, np.uint8)
        start = (array.ctypes.data - first - memory.data.ptr) % ALIGNMENT
        memory[start : start + data.size].set(data)
        carried = self._cupy.ndarray(array.shape, _carrier(array.dtype), memory.data + (start + first), array.strides)
        return carried.view(array.dtype)

    def owns(self, array: Any) -> bool:
        return type(array) is self._cupy.ndarray

    def _download(self, array: Any) -> np.ndarray:
        return array.view(_carrier(array.dtype)).get().view(array.dtype)
