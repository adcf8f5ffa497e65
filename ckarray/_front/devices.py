"""The device that holds a call's arrays, and so runs it: the host or a GPU."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from .._problem.kept import Kept
from .._problem.problems import Problem
from .._problem.views import Shape
from . import methods

# The planner, the runtime and the CPU path are most of the package, and each is loaded by the first call that needs it.
if TYPE_CHECKING:
    from .._plan.family import Config
    from .._runtime.device import Device


class Runner(Protocol):
    """A problem made ready to run. `run` returns the workspace that it used, if any."""

    kernels: tuple[str, ...]
    workspace_bytes: int

    def run(self, arrays: list[Any], addresses: list[int], numbers: Sequence[Any], kept: Kept | None) -> Any: ...


class Host:
    """The CPU, with as much of a `Device` as a call needs."""

    name = "the CPU (NumPy)"
    current = contextlib.nullcontext
    upload = staticmethod(np.asarray)
    empty: Any = staticmethod(np.empty)

    def allocator(self, shape: Shape, dtype: np.dtype) -> Callable[[], Any]:
        return functools.partial(np.empty, shape, dtype)

    def is_current(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    is_capturing_here = is_capturing

    @staticmethod
    def address(array: Any) -> int:
        try:
            return ctypes.addressof(ctypes.c_char.from_buffer(array))  # in a third of the time
        except (TypeError, ValueError):  # read-only, strided, empty, or one of ml_dtypes' types
            return array.ctypes.data


AnyDevice: TypeAlias = "Host | Device"
HOST = Host()

# By an array's exact type, so that a warm call finds its device in one look-up. CuPy's joins when it is first met.
DEVICE_OF: dict[type, Callable[[Any], AnyDevice]] = {np.ndarray: lambda array: HOST}


class _Gpus(dict[int, "Device"]):
    def __missing__(self, device_id: int) -> "Device":
        from .._runtime.gpu import Gpu

        # Devices are told apart by identity, and threads that miss together each come here.
        return self.setdefault(device_id, Gpu(device_id))


_GPUS = _Gpus()


def gpu_of(array: Any) -> "Device":
    return _GPUS[array.data.device_id]


@functools.cache
def foreign() -> Any:
    """`_runtime.foreign`, and with it CuPy."""
    from .._runtime import foreign

    DEVICE_OF[foreign.cupy.ndarray] = gpu_of
    return foreign


def as_cupy(array: Any) -> Any:
    """Any library's GPU array as a CuPy one, with no copy."""
    adopted = foreign().adopt(array)
    DEVICE_OF[type(adopted)] = gpu_of
    return adopted


def prepare(device: AnyDevice, problem: Problem, config: "Config | None") -> Runner:
    if isinstance(device, Host):
        if config is not None:
            raise ValueError(f"config must be one of the plan's candidates, and the CPU has none; got {config!r}")
        from .. import _cpu

        if _cpu.fft.is_missed(problem):
            methods.suggest_auto()
        return _cpu.Runner(problem)
    from .._runtime import schedules
    from .._runtime.executable import Executable

    if config is None:
        schedule = schedules.recalled(problem, device.target)
    else:
        schedule = schedules.planned(problem, device.target, config)
    if schedule.misses_fft:
        methods.suggest_auto()
    return Executable(schedule, device)


def candidates(device: AnyDevice, problem: Problem) -> tuple["Config", ...]:
    if isinstance(device, Host):
        return ()
    from .._plan import planner

    return planner.candidates(problem, device.target)
