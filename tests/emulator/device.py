"""The `Device` that runs kernels on the CPU."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.fft

from ckarray._plan.steps import Launch, TensorMap, Transform
from ckarray._plan.target import H100, Target
from ckarray._problem.views import Shape
from ckarray._runtime import sources
from ckarray._runtime.device import Device

from . import build, memory, tensor_maps
from .memory import EmulatedArray

# With so few SMs, a persistent kernel loops over several tiles even in a small test.
SMALL_H100 = replace(H100, sms=4)


class KernelFault(RuntimeError):
    """A kernel did what would hang a GPU, trap, or corrupt memory."""


class Grid(ctypes.Structure):
    """The same fields as Grid in models/machine.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "arguments", "buffers")),
        *((name, ctypes.c_int64) for name in ("buffer_count", "argument_bytes", "blocks", "threads")),
        *((name, ctypes.c_int64) for name in ("shared_bytes", "most_shared_bytes", "most_milliseconds", "lanes")),
    )


def _loaded(path: Path) -> int:
    """The address of the shared object's `emulator::Kernel`."""
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.PyDLL(str(path)), "emulated_kernel"))


class EmulatedDevice(Device):
    """Work is done by the time that a call returns. A launch that takes `patience` CPU seconds counts as hung."""

    def __init__(self, target: Target = SMALL_H100, patience: float = 120) -> None:
        self.target = target
        self.patience = patience

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def address(self, array: EmulatedArray) -> int:
        return memory.address(array)

    def empty(self, shape: Shape, dtype: np.dtype) -> EmulatedArray:
        return memory.empty(shape, dtype)

    def upload(self, array: np.ndarray) -> EmulatedArray:
        uploaded = memory.empty(array.shape, array.dtype)
        uploaded[...] = array
        return uploaded

    def is_capturing(self) -> bool:
        return False

    def launcher(self, launch: Launch, record: np.ndarray) -> Callable[[], None]:
        start = self.source_launcher(launch, sources.source(launch.kernel), sources.headers(launch.kernel))
        return functools.partial(start, record)

    def source_launcher(self, launch: Launch, source: str, headers: Mapping[str, str]) -> Callable[[np.ndarray], None]:
        """Compiles a kernel given as text. The function returned starts it on a record of arguments."""
        built = functools.partial(build.kernel, launch.kernel.name, source, headers, self.target)
        kernel = _loaded(built())
        run = build.models().emulator_launch
        run.restype = ctypes.c_char_p

        def start(record: np.ndarray) -> None:
            arguments = self.upload(np.frombuffer(record.tobytes(), np.uint8))  # aligned, as the driver's copy is
            if self.target.is_amd and (arguments.size > 4096 or launch.blocks * launch.threads >> 32):
                raise KernelFault(f"{launch.kernel.name}: HIP takes 4 KB of arguments, and fewer than 2^32 threads")
            buffers = memory.live_buffers()
            grid = Grid(
                kernel=kernel,
                arguments=arguments.ctypes.data,
                argument_bytes=arguments.size,
                buffers=buffers.ctypes.data,
                buffer_count=len(buffers),
                blocks=launch.blocks,
                threads=launch.threads,
                shared_bytes=launch.shared_bytes,
                most_shared_bytes=self.target.shared_bytes,
                most_milliseconds=round(1000 * self.patience),
                lanes=self.target.lanes,
            )
            if message := run(ctypes.byref(grid)):
                # The second run starts from what the first left in memory, so it may end otherwise.
                fault, path = message.decode().partition("\n")[0], built(explains=True)
                grid.kernel = _loaded(path)
                again = build.with_source_lines((run(ctypes.byref(grid)) or b"no fault").decode(), path)
                report = again if again.startswith(fault) else f"{fault}\nwhen run again: {again}"
                raise KernelFault(f"{launch.kernel.name}: {report}")

        return start

    def tensor_map(self, spec: TensorMap, words: np.ndarray) -> None:
        tensor_maps.encode(spec, words)

    def transformer(self, step: Transform) -> tuple[Callable[[int, int], None], int]:
        """Like cuFFT at its greediest, it overwrites a work area as large as its data."""
        *outer, last = step.lengths
        shape, axes = (step.blocks, *outer, last // 2 + 1 if step.real else last), range(-len(step.lengths), 0)
        size = math.prod(shape) * step.dtype.itemsize

        def run(address: int, work_area: int) -> None:
            spectra = memory.at(address, size).view(step.dtype).reshape(shape)
            memory.at(work_area, size).fill(memory.POISON)
            if not step.real:
                transform = scipy.fft.ifftn if step.inverse else scipy.fft.fftn
                spectra[...] = transform(spectra, axes=axes, norm="forward" if step.inverse else "backward")
                return
            signals = spectra.view(spectra.real.dtype)
            if step.inverse:
                signals[..., :last] = scipy.fft.irfftn(spectra, step.lengths, axes, norm="forward")
                signals[..., last:] = np.nan
            else:
                spectra[...] = scipy.fft.rfftn(signals[..., :last], axes=axes)

        return run, size
