"""Keeps a stream busy, so that a test can tell what waits for it."""

import contextlib
import gc

_SOURCE = """
extern "C" __global__ void stall(volatile int* released) {
    for (long long start = clock64(); !*released && clock64() - start < 8000000000;) {}
}"""


@contextlib.contextmanager
def stalled(cp, stream):
    """Holds back the stream's later work until the block ends, and fails if the host has waited for it.

    Run the block's calls once before, since loading a kernel may wait for the device.
    """
    released = memoryview(cp.cuda.alloc_pinned_memory(4)).cast("B")[:4].cast("i")
    released[0] = 0
    ended = cp.cuda.Event()
    with stream:
        cp.RawKernel(_SOURCE, "stall")((1,), (1,), (released.obj.ptr,))
        ended.record()
    gc.disable()  # freeing another test's memory or kernels would wait
    try:
        yield
        assert not ended.done, "the host waited for the stream"
    finally:
        gc.enable()
        released[0] = 1
        ended.synchronize()
