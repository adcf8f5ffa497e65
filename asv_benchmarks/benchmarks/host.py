"""What the host pays: for a warm call, for a first one, and for the import."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ckarray as ck
from ckarray import epilogue as ep

from .timing import has_gpu, load_cupy, look_up, random, unit


def host_seconds(contenders, bursts=30, calls=100):
    """The least time for a call of each of a dict of functions. A burst is too short to fill the launch queue."""
    stream, least = load_cupy().cuda.get_current_stream(), {}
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
    planned, matmul = ck.plan(ck.gemm, a(), a()), load_cupy().matmul
    return {
        "cupy.matmul": lambda: matmul(a(), a()),
        "gemm": lambda: ck.gemm(a(), a()),
        "planned gemm": lambda: planned(a(), a()),
        "planned gemm into out": lambda: planned(a(), a(), out=a()),
        "pool": lambda: ck.pool(x(), 2, layout="channels_last"),
        "grouped_conv with a lambda": lambda: ck.grouped_conv(
            x(), w(), padding=1, ds=[bias()], epilogue=lambda acc, b: ep.relu(acc + b), k_batch=1
        ),
    }


def further_launches():
    """Pairs of calls, of which the second takes one launch more."""
    a, b = buffers(128, 4096), buffers(4096, 128)
    whole, split = (ck.plan(ck.gemm, a(), b(), k_batch=parts) for parts in (1, 8))
    out, zeros = random((128, 128)), load_cupy().zeros((128, 128), "float16")
    return {
        "split sum": (lambda: whole(a(), b()), lambda: split(a(), b())),
        "copy into an input": (lambda: ck.gemm(zeros, zeros, out=out), lambda: ck.gemm(zeros, out, out=out)),
    }


class WarmCall:
    param_names = ("call",)
    params = (["gemm", "planned gemm", "planned gemm into out", "pool", "grouped_conv with a lambda"],)

    def setup_cache(self):
        return host_seconds(warm_calls()) if has_gpu() else {}

    def setup(self, seconds, name):
        self.seconds = look_up(seconds, name)

    @unit("seconds")
    def track_host(self, *_):
        return self.seconds

    @unit("times cupy.matmul's time")
    def track_against_matmul(self, seconds, _):
        return self.seconds / seconds["cupy.matmul"]


class FurtherLaunch:
    param_names = ("launch",)
    params = (["split sum", "copy into an input"],)

    def setup_cache(self):
        pairs = further_launches() if has_gpu() else {}
        return {name: host_seconds(dict(enumerate(pair))) for name, pair in pairs.items()}

    def setup(self, seconds, name):
        self.seconds = look_up(seconds, name)

    @unit("seconds")
    def track_host(self, *_):
        return self.seconds[1] - self.seconds[0]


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
    "convolve by FFT": "ck.convolve(image, image[:63, :63], 'same', method='fft')",
    "pool": "ck.pool(x, 2, layout='channels_last')",
}
FIRST_ARRAYS = """
import cupy, ckarray as ck
a, x, w = (cupy.zeros(shape, "float16") for shape in [(1024, 1024), (8, 56, 56, 64), (64, 3, 3, 64)])
image, taps = (cupy.zeros(shape, "float32") for shape in [(1024, 1024), (5, 5)])
cupy.cuda.Device().synchronize()
"""


def first_seconds(call):
    """With empty disk caches, and with those that this leaves. The driver's serves NVRTC and cuFFT."""
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as drivers:
        return [fresh_seconds(FIRST_ARRAYS, call, CKARRAY_CACHE_DIR=ours, CUDA_CACHE_PATH=drivers) for _ in range(2)]


class FirstCall:
    """In a process that has a CUDA context, and has imported ckarray."""

    param_names = ("call",)
    params = (list(FIRST_CALLS),)

    def setup_cache(self):
        return {name: first_seconds(call) for name, call in FIRST_CALLS.items()} if has_gpu() else {}

    setup_cache.timeout = 600

    def setup(self, seconds, name):
        self.compiling, self.cached = look_up(seconds, name)

    @unit("seconds")
    def track_compiling(self, *_):
        return self.compiling

    @unit("seconds")
    def track_from_the_disk_cache(self, *_):
        return self.cached


GAUSSIANS = """
for sigma in numpy.geomspace(0.5, 20, 30):
    taps = cupy.zeros(2 * int(4 * sigma + 0.5) + 1, "float32")
    ck.convolve_separable(image, [taps, taps], "same", boundary="reflect")
"""


class SweepOfGaussians:
    """Thirty filters of 5 to 161 taps, with an empty disk cache."""

    def setup_cache(self):
        if not has_gpu():
            return {}
        arrays = 'import cupy, numpy, ckarray as ck\nimage = cupy.zeros((4096, 4096), "float32")'
        with tempfile.TemporaryDirectory() as ours:
            fresh_seconds(arrays, GAUSSIANS, CKARRAY_CACHE_DIR=ours)
            return {"compiles": len(list(Path(ours).rglob("*.cubin")))}

    setup_cache.timeout = 600

    def setup(self, counts):
        self.compiles = look_up(counts, "compiles")

    @unit("kernels")
    def track_compiles(self, _):
        return self.compiles


@unit("seconds")
def track_import_after_numpy():
    return min(fresh_seconds("import numpy", "import ckarray") for _ in range(5))
