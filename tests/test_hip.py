"""hipRTC builds every portable kernel for AMD's cards. It needs no GPU: CKARRAY_TEST_HIPRTC names libhiprtc.so."""

import ctypes
import os

import pytest

from ckarray._plan.target import Target
from ckarray._runtime import sources

from .test_every_kernel import kernels_for

LIBRARY = os.environ.get("CKARRAY_TEST_HIPRTC")

pytestmark = pytest.mark.skipif(not LIBRARY, reason="set CKARRAY_TEST_HIPRTC to the path of libhiprtc.so")


def strings(texts):
    return len(texts), (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def complaints(kernel, arch):
    """The compiler's errors and warnings."""
    hiprtc, program, size = ctypes.CDLL(LIBRARY), ctypes.c_void_p(), ctypes.c_size_t()
    headers, source = sources.headers(kernel), sources.source(kernel).encode()
    name, names = f"{kernel.name}.cu".encode(), strings(headers.keys())[1]
    assert not hiprtc.hiprtcCreateProgram(ctypes.byref(program), source, name, *strings(headers.values()), names)
    try:
        status = hiprtc.hiprtcCompileProgram(program, *strings([f"--offload-arch={arch}", "-std=c++17"]))
        hiprtc.hiprtcGetProgramLogSize(program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value + 1)
        hiprtc.hiprtcGetProgramLog(program, log)
        return log.value.decode() + f"hipRTC returned {status}" * bool(status)
    finally:
        hiprtc.hiprtcDestroyProgram(ctypes.byref(program))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_every_kernel_builds(arch):
    found = kernels_for(Target.of(arch, processors=104))
    assert len({kernel.name for kernel in found}) >= 12
    for kernel in found:
        log = complaints(kernel, arch)
        assert not log, f"{kernel.name}: {log}"
