"""Stands in for the parts of CuPy's ROCm build that ckarray uses. The real hipRTC builds, and the emulator runs.

It refuses what that build refuses: function attributes, cuFFT's Xt plans, and NVIDIA's device properties.
"""

import contextlib
import ctypes
import math
import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from ckarray._plan.steps import Launch, Transform
from ckarray._plan.target import Target
from ckarray._runtime import compiler
from tests.emulator import EmulatedArray, EmulatedDevice, build, memory
from tests.support.builds import noted
from tests.support.executors import Executor

ARCH = "gfx90a:sramecc+:xnack-"
PROPERTIES = {
    "name": b"AMD Instinct MI210",
    "gcnArchName": ARCH.encode(),
    "major": 9,  # which would pass for a Hopper
    "minor": 0,
    "multiProcessorCount": 4,
    "sharedMemPerBlock": 64 << 10,
    "warpSize": 64,
}
DEVICE = EmulatedDevice(Target.of("gfx90a", sms=4))

built = {}  # each kernel, by the code that hipRTC made of it
functions = []  # the code of each handle
STREAM = 7


class ndarray(EmulatedArray):
    def __new__(cls, shape, dtype):
        return memory.empty(shape, dtype).view(cls)

    @property
    def data(self):
        return SimpleNamespace(ptr=memory.address(self), device_id=0)

    def __dlpack_device__(self):
        return 10, 0


class Module:
    def load(self, code):
        assert f"amdgcn-amd-amdhsa--{ARCH}".encode() in code
        self._code = code

    def get_function(self, name):
        assert f"{name}.kd".encode() in self._code
        functions.append(self._code)
        return SimpleNamespace(ptr=len(functions) - 1)


def launch_kernel(function, blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes, stream, parameters, extra):
    assert (grid_y, grid_z, block_y, block_z, stream, extra) == (1, 1, 1, 1, STREAM, 0)
    code = functions[function]
    size = noted(code.partition(b"by_value")[0], ".size")
    record = np.frombuffer(ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, size), np.uint8)
    DEVICE.launcher(Launch(built[code], blocks, threads, (), shared_bytes), record)()


class PlanNd:
    """Takes only the layouts that hipFFT allows for a transform in place."""

    def __init__(self, shape, inembed, istride, idist, onembed, ostride, odist, fft_type, batch, order, axis, size):
        self._real, self._inverse = fft_type[0] != fft_type[2], fft_type in ("C2R", "Z2D")
        half = (*shape[:-1], shape[-1] // 2 + 1)
        sides = [(*half[:-1], 2 * half[-1]), half] if self._real else [shape, shape]
        assert [inembed, onembed] == sides[:: -1 if self._inverse else 1]
        assert (istride, ostride, idist, odist) == (1, 1, math.prod(inembed), math.prod(onembed))
        self._layout = np.dtype("F" if "C" in fft_type else "D"), shape, batch, self._real
        self._work_area = ctypes.c_void_p()
        self.handle = ctypes.addressof(self._work_area)  # a pointer, where cuFFT's is an int
        allocators[-1](DEVICE.transformer(Transform(None, *self._layout, False))[1])

    def fft(self, array, out, direction):
        assert array.data.ptr == out.data.ptr
        run, _ = DEVICE.transformer(Transform(None, *self._layout, self._inverse if self._real else direction == 1))
        run(array.data.ptr, self._work_area.value)


allocators = [lambda size: None]


@contextlib.contextmanager
def using_allocator(allocator):
    allocators.append(allocator)
    yield
    allocators.pop()


def _module(name, **members):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(members)
    return module


def install():
    """Puts the stand-in in CuPy's place, for the rest of this process."""
    set_work_area = 'extern "C" int hipfftSetWorkArea(void** plan, void* area) { return *plan = area, 0; }'
    cufft = _module(
        "cupy.cuda.cufft",
        __file__=str(build.library({"hipfft.cpp": set_work_area}, "hipfft.cpp")),
        PlanNd=PlanNd,
        CUFFT_FORWARD=-1,
        CUFFT_INVERSE=1,
        check_result=lambda status: np.testing.assert_equal(status, 0),
        **{f"CUFFT_{kind}": kind for kind in ("C2C", "R2C", "C2R", "Z2Z", "D2Z", "Z2D")},
    )
    runtime = SimpleNamespace(
        is_hip=True, getDevice=lambda: 0, setDevice=lambda _: None, getDeviceProperties=lambda _: PROPERTIES
    )
    cuda = _module(
        "cupy.cuda",
        runtime=runtime,
        driver=SimpleNamespace(launchKernel=launch_kernel),
        alloc=lambda size: SimpleNamespace(owner=(array := ndarray((size,), np.dtype(np.uint8))), ptr=array.data.ptr),
        cufft=cufft,
        Module=Module,
        get_current_stream=lambda *_: SimpleNamespace(ptr=STREAM, is_capturing=lambda: False),
        get_allocator=lambda: allocators[-1],
        using_allocator=using_allocator,
    )
    _module(
        "cupy",
        cuda=cuda,
        ndarray=ndarray,
        asarray=lambda array: DEVICE.upload(array).view(ndarray),
    )

    def noting(kernel, *card, real=compiler.build):
        binary = real(kernel, *card)
        built[binary.code] = kernel
        return binary

    compiler.build = noting


class RocmExecutor(Executor):
    name = "rocm"

    def put(self, array):
        return memory.clone(np.asarray(array), EmulatedArray).view(ndarray)

    def owns(self, array):
        return type(array) is ndarray
