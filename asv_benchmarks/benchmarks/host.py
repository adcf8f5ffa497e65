"""What the host pays: for a warm call, for a first one, and for the import."""

import itertools
import os
import subprocess
import sys
import tempfile
import time

import ckarray as ck
from ckarray import epilogue as ep

from .gpu import random, unit
from .timing import require_cupy


def host_seconds(contenders, bursts=30, calls=100):
    """The least time for a call of each of a dict of functions. A burst is too short to fill the launch queue."""
    stream, least = require_cupy().cuda.get_current_stream(), {}
    for _ in range(bursts):
        for name, contender in contenders.items():
            stream.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                contender()
            seconds = (time.perf_counter() - start) / calls
            least[name] = min(seconds, least.get(name, seconds))
    return least


def buffers(*shape):
    """A function that gives another array each time."""
    return itertools.cycle([random(shape) for _ in range(7)]).__next__


def warm_calls():
    """Problems so small that the GPU never holds the host up. Each takes one launch."""
    a, x, w, bias = buffers(128, 128), buffers(1, 16, 16, 64), buffers(64, 3, 3, 64), buffers(64)
    planned = ck.plan(ck.gemm, a(), a())
    return {
        "cupy.matmul": lambda: a() @ a(),
        "gemm": lambda: ck.gemm(a(), a()),
        "planned gemm": lambda: planned(a(), a()),
        "planned gemm into out": lambda: planned(a(), a(), out=a()),
        "pool": lambda: ck.pool(x(), 2, layout="channels_last"),
        "grouped_conv with a lambda": lambda: ck.grouped_conv(
            x(), w(), padding=1, ds=[bias()], epilogue=lambda acc, b: ep.relu(acc + b), k_batch=1
        ),
    }


class WarmCall:
    param_names = ("call",)
    params = (["gemm", "planned gemm", "planned gemm into out", "pool", "grouped_conv with a lambda"],)

    def setup(self, name):
        calls = warm_calls()
        self.seconds = host_seconds({each: calls[each] for each in (name, "cupy.matmul")})

    @unit("microseconds")
    def track_host(self, name):
        return self.seconds[name] * 1e6

    @unit("times cupy.matmul's time")
    def track_against_matmul(self, name):
        return self.seconds[name] / self.seconds["cupy.matmul"]


class FurtherLaunch:
    def setup(self):
        self.a, self.b = buffers(128, 4096), buffers(4096, 128)

    @unit("microseconds")
    def track_split_sum(self):
        """The reducer's launch, with the workspace that it needs."""
        plans = [ck.plan(ck.gemm, self.a(), self.b(), k_batch=parts) for parts in (1, 8)]
        seconds = host_seconds({len(p.kernels): lambda p=p: p(self.a(), self.b()) for p in plans})
        return (seconds[2] - seconds[1]) * 1e6

    @unit("microseconds")
    def track_copy_into_an_input(self):
        a, zeros = random((128, 128)), require_cupy().zeros((128, 128), "float16")
        seconds = host_seconds({1: lambda: ck.gemm(zeros, zeros, out=a), 2: lambda: ck.gemm(zeros, a, out=a)})
        return (seconds[2] - seconds[1]) * 1e6


def fresh_seconds(setup, statement, **variables):
    """The time of a statement in a new process."""
    script = f"import time\n{setup}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return float(subprocess.check_output([sys.executable, "-c", script], env=environment))


FIRST_CALLS = {
    "gemm": "ck.gemm(a, a)",
    "grouped_conv": "ck.grouped_conv(x, w, padding=1)",
    "depthwise": "ck.grouped_conv(x, w[..., :1], padding=1, groups=64)",
    "convolve": "ck.convolve(image, taps, 'same')",
    "pool": "ck.pool(x, 2, layout='channels_last')",
}
FIRST_ARRAYS = """
import cupy, ckarray as ck
a, x, w = (cupy.zeros(shape, "float16") for shape in [(1024, 1024), (8, 56, 56, 64), (64, 3, 3, 64)])
image, taps = (cupy.zeros(shape, "float32") for shape in [(1024, 1024), (5, 5)])
cupy.cuda.Device().synchronize()
"""


class FirstCall:
    """In a process that has a CUDA context, and has imported ckarray."""

    param_names = ("call",)
    params = (list(FIRST_CALLS),)

    def setup(self, _):
        require_cupy()
        self.cache = tempfile.TemporaryDirectory()

    def teardown(self, _):
        self.cache.cleanup()

    def seconds(self, name):
        return fresh_seconds(FIRST_ARRAYS, FIRST_CALLS[name], CKARRAY_CACHE_DIR=self.cache.name)

    @unit("seconds")
    def track_compiling(self, name):
        return self.seconds(name)

    @unit("seconds")
    def track_from_the_disk_cache(self, name):
        self.seconds(name)
        return min(self.seconds(name) for _ in range(3))


@unit("seconds")
def track_import_after_numpy():
    return min(fresh_seconds("import numpy", "import ckarray") for _ in range(5))
