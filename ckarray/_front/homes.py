"""Where arrays live, and so where a call runs."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .._problem.problems import Problem
from . import methods

# The planner, the runtime and the CPU path are most of the package, and each is loaded by the first call that needs it.
if TYPE_CHECKING:
    from .._plan.family import Config
    from .._runtime.device import Device


class Runner(Protocol):
    """A problem made ready to run. `run` returns the workspace that it used, if any."""

    kernels: tuple[str, ...]
    workspace_bytes: int

    def run(self, arrays: list[Any], addresses: list[int], numbers: Sequence[Any]) -> Any: ...


class HostHome:
    name = "the CPU (NumPy)"
    current = contextlib.nullcontext
    upload = staticmethod(np.asarray)
    empty: Any = staticmethod(np.empty)

    def is_current(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    @staticmethod
    def address(array: Any) -> int:
        try:
            return ctypes.addressof(ctypes.c_char.from_buffer(array))  # in a third of the time
        except (TypeError, ValueError):  # read-only, strided, empty, or one of ml_dtypes' types
            return array.ctypes.data

    def prepare(self, problem: Problem, config: "Config | None") -> Runner:
        if config is not None:
            raise ValueError(f"config must be one of the plan's candidates, and the CPU has none; got {config!r}")
        from .. import _cpu

        if _cpu.fft.is_missed(problem):
            methods.suggest_auto()
        return _cpu.Runner(problem)

    def candidates(self, problem: Problem) -> tuple["Config", ...]:
        return ()


class DeviceHome:
    def __init__(self, device: "Device", name: str = "a GPU") -> None:
        self.device, self.name = device, name
        self.current, self.is_current, self.is_capturing = device.current, device.is_current, device.is_capturing
        self.address, self.empty, self.upload = device.address, device.empty, device.upload

    def prepare(self, problem: Problem, config: "Config | None") -> Runner:
        from .._runtime import schedules
        from .._runtime.executable import Executable

        if config is None:
            schedule = schedules.recalled(problem, self.device.target)
        else:
            from .._plan import planner

            schedule = planner.schedule(problem, self.device.target, config)
        if schedule.misses_fft:
            methods.suggest_auto()
        return Executable(schedule, self.device)

    def candidates(self, problem: Problem) -> tuple["Config", ...]:
        from .._plan import planner

        return planner.candidates(problem, self.device.target)


Home = HostHome | DeviceHome
HOST = HostHome()

# By an array's exact type, so that a warm call finds its home in one look-up. CuPy's joins when it is first met.
HOMES: dict[type, Callable[[Any], Home]] = {np.ndarray: lambda array: HOST}
_GPU_HOMES: dict[int, DeviceHome] = {}


@functools.cache
def _gpu_home(device_id: int) -> DeviceHome:
    from .._runtime.gpu import Gpu

    # Homes are told apart by identity, and threads that miss the cache together each come here.
    return _GPU_HOMES.setdefault(device_id, DeviceHome(Gpu(device_id), f"GPU {device_id}"))


def as_cupy(array: Any) -> Any:
    """Any library's GPU array as a CuPy one, with no copy."""
    from .._runtime import foreign

    adopted = foreign.adopt(array)
    for kind in (foreign.cupy.ndarray, type(adopted)):  # beside a subclass, a list still becomes a plain array
        HOMES[kind] = lambda array: _gpu_home(array.data.device_id)
    return adopted
