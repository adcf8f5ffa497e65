"""A real GPU, through CuPy. Importing this module imports CuPy, so nothing does until it meets a GPU array."""

import ctypes
import functools
import operator
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from types import ModuleType
from typing import Any

import cupy
import numpy as np

from .._plan import rates
from .._plan.steps import Kernel, Launch, TensorMap, Transform
from .._plan.target import Target
from .._problem.dtypes import FLOAT8S, UINT8
from .._problem.views import Shape
from . import cache
from .device import Device
from .driver import address_of

_MAX_KERNELS = 512
_LOCKS = 64

_current_device_id, _set_device = cupy.cuda.runtime.getDevice, cupy.cuda.runtime.setDevice
# A new thread has a device but no context, which driver calls need. CuPy cannot ask HIP for one.
_current_context = _current_device_id if cupy.cuda.runtime.is_hip else cupy.cuda.driver.ctxGetCurrent
_launch = cupy.cuda.driver.launchKernel


class _Current:
    """Unlike CuPy's own, it always sets the device, which gives a new thread its context."""

    __slots__ = ("device_id", "previous")

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id

    def __enter__(self) -> None:
        self.previous = _current_device_id()
        _set_device(self.device_id)

    def __exit__(self, *error: object) -> None:
        if self.previous != self.device_id:
            _set_device(self.previous)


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
    _current_stream = staticmethod(cupy.cuda.get_current_stream)  # of a device
    address: Any = staticmethod(operator.attrgetter("data.ptr"))

    def __init__(self, device_id: int) -> None:
        self._id, self.name = device_id, f"GPU {device_id}"
        self.arch, card = _card(device_id)
        if tuned := os.environ.get("CKARRAY_RATES"):
            card = replace(card, rates=rates.from_file(tuned))
        older = os.environ.get("CKARRAY_PLAN_AS", "").strip().lower()
        self.target = card.planned_as(older) if older else card
        with self.current():
            self._context = _current_context()
        self._function = functools.lru_cache(_MAX_KERNELS)(self._load)
        self._loading = [threading.Lock() for _ in range(_LOCKS)]

    def current(self) -> AbstractContextManager[Any]:
        return _Current(self._id)

    def is_current(self) -> bool:
        return _current_context() == self._context

    def empty(self, shape: Shape, dtype: np.dtype) -> Any:
        return self.allocator(shape, dtype)()

    def allocator(self, shape: Shape, dtype: np.dtype) -> Callable[[], Any]:
        if dtype in FLOAT8S:  # CuPy has them only as views of bytes
            return lambda: cupy.ndarray(shape, UINT8).view(dtype)
        return functools.partial(cupy.ndarray, shape, dtype)

    def workspace(self, nbytes: int) -> tuple[Any, int]:
        memory = cupy.cuda.alloc(nbytes)  # in a third of an array's time
        return memory, memory.ptr

    def kept_for_graph(self, workspace: Any) -> Any:
        # The graph has recorded a stream-ordered allocation, and can be launched twice only if it records the free too.
        return None if workspace is None or isinstance(workspace.mem, cupy.cuda.MemoryAsync) else workspace

    def upload(self, array: np.ndarray) -> Any:
        if array.dtype in FLOAT8S:
            return cupy.asarray(array.view(UINT8)).view(array.dtype)
        return cupy.asarray(array)

    def stream(self) -> Hashable:
        stream = self._current_stream(self._id)
        return threading.current_thread() if stream.ptr == cupy.cuda.runtime.streamPerThread else stream

    def is_capturing(self) -> bool:
        stream = self._current_stream(self._id)
        return stream.ptr != 0 and stream.is_capturing()  # the null stream cannot be recorded

    def is_capturing_here(self) -> bool | None:
        if _current_context() != self._context:
            return None
        return self._current_stream(self._id).ptr != 0 and self.is_capturing()

    def launcher(self, launch: Launch, record: np.ndarray) -> Callable[[], None]:
        with self._loading[hash(launch.kernel.config) % _LOCKS]:  # threads that need one kernel compile it once
            function = self._function(launch.kernel)
        pointers = ctypes.c_void_p(address_of(record))  # the list of the kernel's one parameter
        handle, parameters, device_id = function.ptr, ctypes.addressof(pointers), self._id
        if not self.target.is_amd and self._dependent_launch.applies(launch.kernel.name, self.target.arch):
            stream = functools.partial(self._current_stream, device_id)
            return self._dependent_launch.launcher(launch, handle, parameters, stream, (function, pointers, record))
        blocks, threads, shared_bytes = launch.blocks, launch.threads, launch.shared_bytes
        stream_of = self._current_stream

        # Calling the function itself takes half as long again, most of it to convert the record.
        def start(kept_alive: Any = (function, pointers, record)) -> None:
            _launch(handle, blocks, 1, 1, threads, 1, 1, shared_bytes, stream_of(device_id).ptr, parameters, 0)

        return start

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

    # These two modules need NVIDIA's packages. An import statement is too slow to repeat for each new size.
    @functools.cached_property
    def _dependent_launch(self) -> ModuleType:
        from . import dependent_launch

        return dependent_launch

    @functools.cached_property
    def _tensor_maps(self) -> ModuleType:
        from . import tensor_maps

        return tensor_maps

    def tensor_map(self, spec: TensorMap, words: np.ndarray) -> None:
        self._tensor_maps.encode(spec, words)

    def transformer(self, step: Transform) -> tuple[Callable[[int, int], None], int]:
        from . import fft

        return fft.transformer(step, self._id)
