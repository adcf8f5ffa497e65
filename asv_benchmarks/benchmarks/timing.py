"""What the benchmarks share: data, timers, and asv's conventions."""

import functools
import importlib.util
import math
import statistics
import time
import timeit

import numpy as np

_FLUSH_BYTES = 512 << 20  # ten times an H100's L2, and long enough to read that the host gets ahead of the GPU


def has_gpu():
    try:
        import cupy

        cupy.cuda.runtime.getDevice()
    except (ImportError, RuntimeError):
        return False
    return True


def load_cupy():
    """Imported late, since the CPU's benchmarks run without it."""
    import cupy

    return cupy


def ndimage_peers():
    """cupyx's `ndimage`, and where cuCIM is installed its own, which is often the faster."""
    paths = {"cupyx": "cupyx.scipy.ndimage"}
    if importlib.util.find_spec("cucim"):
        paths["cuCIM"] = "cucim.skimage._vendored.ndimage"
    return {name: importlib.import_module(path) for name, path in paths.items()}


def look_up(measured, name):
    """For a benchmark's setup, which asv skips if it raises NotImplementedError."""
    if name not in measured:
        raise NotImplementedError("not measured")
    return measured[name]


def unit(name):
    def labelled(benchmark):
        benchmark.unit = name
        return benchmark

    return labelled


class _Timed:
    """A subclass's `setup_cache` gives seconds, in dicts that its parameters index in turn."""

    def setup(self, measured, *case):
        self.seconds = functools.reduce(look_up, case, measured)

    @unit("seconds")
    def track_time(self, *_):
        return self.seconds


class _AgainstPeer:
    """A subclass's `setup_cache` gives our seconds and the peer's, by name. The underscore hides this one from asv."""

    param_names = ("job",)

    def setup(self, seconds, name):
        self.ours, self.theirs = look_up(seconds, name)

    @unit("seconds")
    def track_ckarray(self, *_):
        return self.ours

    @unit("times the peer's time")
    def track_ratio(self, *_):
        return self.ours / self.theirs


@functools.cache
def _generator():
    return load_cupy().random.default_rng(0)


def random(shape, dtype="float16"):
    """Random data, since a card draws less power on zeros and so runs faster."""
    name = str(dtype)
    if name.startswith("complex"):
        return random((*shape[:-1], 2 * shape[-1]), "float32" if name == "complex64" else "float64").view(dtype)
    if name.startswith("float8"):  # CuPy holds it only as a view of bytes; without this bit, each is a small number
        return (random(shape, "int8").view("uint8") & 0xBF).view(dtype)
    values = _generator().standard_normal(math.prod(shape), dtype="float32").reshape(tuple(shape))
    if "int" in name:
        values = (40 * values).clip(-127, 127) + 127 * name.startswith("u")
    return values.astype(dtype, copy=False)


def ball(radius, rank):
    return ((np.indices([2 * radius + 1] * rank) - radius) ** 2).sum(0) <= radius**2


@functools.cache
def _flush_buffer():
    return load_cupy().ones(_FLUSH_BYTES // 4, "float32")


def median_seconds(contenders, rounds=20):
    """The median time by CUDA events of each of a dict of functions, every call starting with an empty L2.

    They take turns, in alternating order, because a busy card throttles and whoever ran last would lose.
    """
    cuda, flush = load_cupy().cuda, _flush_buffer()
    for contender in contenders.values():
        contender()  # compiles
    events = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in reversed(contenders) if turn % 2 else contenders:
            start, stop = cuda.Event(), cuda.Event()
            flush.sum()  # a read, so that no dirty lines are left for the contender to write back
            start.record()
            contenders[name]()
            stop.record()
            events[name].append((start, stop))
    cuda.get_current_stream().synchronize()
    return {
        name: statistics.median(cuda.get_elapsed_time(*pair) for pair in pairs) / 1e3 for name, pairs in events.items()
    }


def best_seconds(call):
    """The least time of a call on the CPU."""
    once = timeit.timeit(call, number=1)
    number = math.ceil(0.003 / once)
    return min(timeit.repeat(call, number=number, repeat=5 if once < 0.02 else 2)) / number


def wall_seconds(contenders, budget=0.003, rounds=3):
    """For each of a dict of functions, which take turns, the least time a call over calls that follow one another."""
    stream = load_cupy().cuda.get_current_stream()

    def sample(contender, count):
        stream.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            contender()
        stream.synchronize()
        return (time.perf_counter() - start) / count

    counts = {name: math.ceil(budget / sample(each, 1)) for name, each in contenders.items()}
    times = [{name: sample(each, counts[name]) for name, each in contenders.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in contenders}
