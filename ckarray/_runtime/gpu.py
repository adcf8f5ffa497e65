"""A real GPU, through CuPy. Importing this module imports CuPy, so nothing does until it meets a GPU array."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np

from .._plan.steps import Copy, Kernel, Launch, TensorMap, Transform
from .._plan.target import Target
from .._problem.dtypes import FLOAT8S, UINT8
from .._problem.views import Shape, View
from . import cache
from .device import Device

_MAX_KERNELS = 512
_LOCKS = 64

_current_device_id, _current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
_copy = cupy.ElementwiseKernel("T source", "T target", "target = source", "ckarray_copy")


class _Current:
    """Unlike CuPy's own, it always sets the device: that gives a new thread the context that driver calls need."""

    __slots__ = ("device_id", "previous")

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id

    def __enter__(self) -> None:
        self.previous = cupy.cuda.runtime.getDevice()
        cupy.cuda.runtime.setDevice(self.device_id)

    def __exit__(self, *error: object) -> None:
        if self.previous != self.device_id:
            cupy.cuda.runtime.setDevice(self.previous)


def _card(device_id: int) -> tuple[str, Target]:
    """The architecture as the compiler wants it, and what the planner needs."""
    facts = cupy.cuda.runtime.getDeviceProperties(device_id)
    if cupy.cuda.runtime.is_hip:
        arch, shared_bytes = facts["gcnArchName"].decode(), facts["sharedMemPerBlock"]
    else:
        arch, shared_bytes = f"sm_{facts['major']}{facts['minor']}", facts["sharedMemPerBlockOptin"]
        arch += "a" * (arch == "sm_90")
    return arch, Target.of(arch.partition(":")[0], facts["multiProcessorCount"], shared_bytes, facts["warpSize"])


class Gpu(Device):
    def __init__(self, device_id: int) -> None:
        self._id = device_id
        self.arch, card = _card(device_id)
        older = os.environ.get("CKARRAY_PLAN_AS", "").strip().lower()
        self.target = card.planned_as(older) if older else card
        self._function = functools.lru_cache(_MAX_KERNELS)(self._load)
        self._loading = [threading.Lock() for _ in range(_LOCKS)]

    def current(self) -> AbstractContextManager[Any]:
        return _Current(self._id)

    def is_current(self) -> bool:
        return _current_device_id() == self._id

    def address(self, array: Any) -> int:
        return array.data.ptr

    def empty(self, shape: Shape, dtype: np.dtype) -> Any:
        if dtype.itemsize == 1 and dtype in FLOAT8S:  # CuPy has them only as views of bytes
            return cupy.ndarray(shape, UINT8).view(dtype)
        return cupy.ndarray(shape, dtype)

    def upload(self, array: np.ndarray) -> Any:
        if array.dtype in FLOAT8S:
            return cupy.asarray(array.view(UINT8)).view(array.dtype)
        return cupy.asarray(array)

    def is_capturing(self) -> bool:
        stream = _current_stream(self._id)
        return stream.ptr != 0 and stream.is_capturing()  # the null stream cannot be recorded

    def launcher(self, launch: Launch) -> Callable[[np.ndarray], None]:
        with self._loading[hash(launch.kernel) % _LOCKS]:  # threads that need one kernel compile it once
            function = self._function(launch.kernel)
        grid, block, shared_bytes = (launch.blocks,), (launch.threads,), launch.shared_bytes
        return lambda record: function(grid, block, (record,), shared_bytes)

    def _load(self, kernel: Kernel) -> Any:
        """The function holds its module, so the kernel stays loaded while a job or the cache has it."""
        module, driver = cupy.cuda.Module(), cupy.cuda.driver
        module.load(cache.binary(kernel, self.arch, self.target.arch))
        function = module.get_function(kernel.name)
        if not self.target.is_amd:  # where a block need not ask, and CuPy cannot
            # Another launch of this kernel may ask for more than this one.
            static = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.ptr)
            most = self.target.shared_bytes - static
            driver.funcSetAttribute(function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
        return function

    def tensor_map(self, spec: TensorMap, words: np.ndarray) -> Callable[[int], None]:
        from . import tensor_maps

        return tensor_maps.encode(spec, words)

    def transformer(self, step: Transform) -> tuple[Callable[[int, int], None], int]:
        from . import fft

        return fft.transformer(step, self._id)

    def copy(self, step: Copy, arrays: Sequence[Any]) -> None:
        def as_array(view: View) -> Any:
            low, high = view.span
            start = arrays[view.slot].data.ptr + low
            memory = cupy.cuda.UnownedMemory(start, high - low, arrays[view.slot], self._id)
            return cupy.ndarray(
                view.shape, view.dtype, cupy.cuda.MemoryPointer(memory, view.offset - low), view.strides
            )

        _copy(as_array(step.source), as_array(step.target))
