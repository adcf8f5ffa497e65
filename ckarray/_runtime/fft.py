"""cuFFT or hipFFT, through CuPy's plans, but with the work area taken from each call's workspace.

CuPy would give every plan a work area for life. Without one a plan holds only its tables, so keeping it costs little.
"""

import ctypes
import functools
import math
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import cupy
from cupy.cuda import cufft

from .._plan.steps import Transform
from .._problem.views import Shape

_MAX_PLANS = 256  # a call needs up to five

# The one function that CuPy does not wrap, from the library that it has loaded.
if cupy.cuda.runtime.is_hip:
    _set_work_area = ctypes.CDLL(cufft.__file__).hipfftSetWorkArea
    _set_work_area.argtypes = ctypes.c_void_p, ctypes.c_void_p
else:
    from cuda import pathfinder

    _set_work_area = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cufft").abs_path).cufftSetWorkArea
    _set_work_area.argtypes = ctypes.c_int, ctypes.c_void_p

_KINDS = {"FF": "C2C", "fF": "R2C", "Ff": "C2R", "DD": "Z2Z", "dD": "D2Z", "Dd": "Z2D"}


class _Layout(NamedTuple):
    device_id: int
    lengths: Shape
    blocks: int
    source: str  # the dtypes' characters
    target: str


class _Plan:
    def __init__(self, layout: _Layout) -> None:
        _, lengths, blocks, source, target = layout

        def side(dtype: str) -> tuple[Any, ...]:
            row = lengths[-1] if source == target else (lengths[-1] // 2 + 1) * (1 + dtype.islower())
            return (*lengths[:-1], row), 1, math.prod(lengths[:-1]) * row

        def placeholder(size: int) -> Any:
            self.work_bytes = size
            return allocate(min(size, 1))

        self.work_bytes, allocate = 0, cupy.cuda.get_allocator()
        with cupy.cuda.using_allocator(placeholder):
            if cupy.cuda.runtime.is_hip:  # where CuPy has no plans with 64-bit sizes
                kind = getattr(cufft, f"CUFFT_{_KINDS[source + target]}")
                self._plan = cufft.PlanNd(lengths, *side(source), *side(target), kind, blocks, "C", -1, None)
            else:
                arguments = lengths, *side(source), source, *side(target), target, blocks, source.upper()
                self._plan = cufft.XtPlanNd(*arguments, order="C", last_axis=-1, last_size=None)
        self._lock = threading.Lock()

    def __call__(self, address: int, work_area: int, direction: int) -> None:
        array = SimpleNamespace(data=SimpleNamespace(ptr=address))  # all that CuPy reads of one
        with self._lock:
            if self.work_bytes:
                cufft.check_result(_set_work_area(self._plan.handle, work_area))
            self._plan.fft(array, array, direction)


# Streams may overlap on one plan, since each call brings its own work area.
_plan = functools.lru_cache(_MAX_PLANS)(_Plan)


def transformer(step: Transform, device_id: int) -> tuple[Callable[[int, int], None], int]:
    spectrum = step.dtype.char
    signal = spectrum.lower() if step.real else spectrum
    source, target = (spectrum, signal) if step.inverse else (signal, spectrum)
    layout = _Layout(device_id, step.lengths, step.blocks, source, target)
    direction = cufft.CUFFT_INVERSE if step.inverse else cufft.CUFFT_FORWARD
    # Making a plan waits for the device and may fail, and a graph needs it later, so the step has it from the start.
    plan = _plan(layout)
    return functools.partial(plan, direction=direction), plan.work_bytes
