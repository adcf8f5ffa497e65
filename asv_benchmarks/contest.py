"""One problem on the GPU: ckarray and its peers, each checked against double precision and then timed."""

import functools
import importlib
import importlib.util
import platform

import calls
import cupy as cp
import cupy_peers
import numpy as np
from benchmarks.timing import median_seconds, random

import ckarray as ck

OURS = "ckarray"

# By the result's dtype: the relative error within which a peer counts, and that which counts as plain rounding.
PEER_ERROR = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "complex64": 1e-4}
ROUNDING = {"float32": 2e-7, "complex64": 2e-7, "float64": 5e-14, "complex128": 5e-14}

TIMING_SECONDS = 0.08  # for all of a problem's contenders together


@functools.cache
def torch_peers():
    """The module, or None without PyTorch. A process that only compiles ckarray's kernels never pays for it."""
    return importlib.util.find_spec("torch") and importlib.import_module("torch_peers")


def start():
    """Imports PyTorch, which takes seconds."""
    torch_peers()


def arrays_in(value):
    if isinstance(value, list | tuple):
        return [array for item in value for array in arrays_in(item)]
    return [value] if isinstance(value, cp.ndarray) else []


def wide(value):
    """Arrays in double precision, in lists too."""
    if isinstance(value, list | tuple):
        return [wide(item) for item in value]
    if not isinstance(value, cp.ndarray):
        return value
    if value.dtype.name.startswith("float8"):  # CuPy cannot convert it
        return cp.asarray(np.arange(256, dtype="uint8").view(value.dtype).astype("float64"))[value.view("uint8")]
    return value.astype("complex128" if value.dtype.kind == "c" else "float64", order="C", copy=False)


def peers_of(problem, operands, options):
    libraries = filter(None, [cupy_peers, torch_peers()])
    return (peer for library in libraries for peer in getattr(library, problem["op"])(problem, *operands, **options))


def as_cupy(result):
    return result if isinstance(result, cp.ndarray) else torch_peers().as_cupy(result)


def exact_result(problem, operands, options):
    """That of the first peer, in double precision. None if no installed library has one."""
    peer = next(peers_of(problem, wide(operands), options | {"ds": wide(options.get("ds", ()))}), None)
    return peer and wide(as_cupy(peer[1]()))


def errors_against(exact):
    """A function that gives the norm of a result's error and its largest element, each relative to the exact one's."""

    def sizes(array):
        magnitudes = abs(array)
        return np.array([float(cp.square(magnitudes).sum()) ** 0.5, float(magnitudes.max())])

    def errors(result):
        if result.shape != exact.shape:
            raise ValueError(f"the shape is {result.shape}, not {exact.shape}")
        return sizes(wide(result) - exact) / scale

    scale = sizes(exact)
    return errors


def autotune(on):
    if torch_peers():
        torch_peers().autotune(on)


def right_ones(problem, function, operands, options, autotuned):
    """The calls whose results are right, why each of the others is left out, and the bytes that a call must move."""
    # Tuning for the exact result takes long, but in double precision the peer itself inherits cuDNN's choice.
    autotune(autotuned and problem["dtype"] in ("float64", "complex128"))
    exact = exact_result(problem, operands, options)
    autotune(autotuned)
    ours = functools.partial(function, *operands, **options)
    result, *indices = results = arrays_in(ours())
    moved = sum(array.nbytes for array in arrays_in([operands, [*options.values()], results]))
    if exact is None:
        return {OURS: ours}, {"the check": "no peer is installed"}, moved

    errors, right, failed = errors_against(exact), {}, {}
    tolerance, worst = PEER_ERROR.get(result.dtype.name, 1e-10), np.full(2, ROUNDING.get(result.dtype.name, 0.0))
    for name, call in peers_of(problem, operands, options):
        try:
            found = errors(as_cupy(call()))
            if not found[0] <= tolerance:
                raise ValueError(f"its error is {found[0]:.1e}")
            right[name], worst = call, np.maximum(worst, found)
        except Exception as error:
            failed[name] = summary(error)

    found, allowed = errors(result), worst * (2, 4) if right else tolerance
    if not (found <= allowed).all():
        failed[OURS] = f"its errors are {found}, where {allowed} are allowed"
    elif indices and not (operands[0].ravel()[indices[0]] == result).all():
        failed[OURS] = "its indices do not point at its values"
    else:
        right[OURS] = ours
    return right, failed, moved


def summary(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def timed(contenders):
    """The seconds of each. A peer that is far behind another is timed only once."""
    once = median_seconds(contenders, 1)
    best_peer = min((seconds for name, seconds in once.items() if name != OURS), default=0)
    close = {name: call for name, call in contenders.items() if name == OURS or once[name] < 3 * best_peer + 3e-4}
    rounds = round(TIMING_SECONDS / sum(once[name] for name in close))
    return once | median_seconds(close, min(max(rounds, 4), 30))


def freeing_memory(task):
    """CuPy and PyTorch each keep what they free, and other processes share the card."""

    @functools.wraps(task)
    def run(*arguments):
        try:
            return task(*arguments)
        finally:
            cp.fft.config.get_plan_cache().clear()
            cp.get_default_memory_pool().free_all_blocks()
            if torch_peers.cache_info().currsize and torch_peers():
                torch_peers().free_memory()

    return run


@freeing_memory
def compile_ours(problem):
    function, operands, options = calls.call_of(problem, random)
    ck.plan(function, *operands, **options)
    wide(operands)  # CuPy compiles a kernel for each dtype and layout


@freeing_memory
def compile_peers(problem):
    right_ones(problem, *calls.call_of(problem, random), autotuned=False)


@freeing_memory
def measure(problem):
    function, operands, options = calls.call_of(problem, random)
    contenders, failed, moved = right_ones(problem, function, operands, options, autotuned=True)
    return {
        "seconds": {name: float(f"{seconds:.4g}") for name, seconds in timed(contenders).items()},
        "failed": failed,
        "flops": calls.flops(problem),
        "bytes": moved,
        "workspace": ck.plan(function, *operands, **options).workspace_bytes,
    }


@freeing_memory
def machine():
    """The card, the bytes that it reads and writes in a second as it copies, and the versions."""
    runtime, size = cp.cuda.runtime, 512 << 20
    source, target = (random((size // 4,), "float32").data for _ in range(2))
    seconds = median_seconds({"copy": lambda: target.copy_from_device_async(source, size)})["copy"]
    versions = {
        "ckarray": ck.__version__,
        "Python": platform.python_version(),
        "HIP" if runtime.is_hip else "CUDA": ".".join(map(str, cp.cuda.nvrtc.getVersion())),
        "CuPy": cp.__version__,
    }
    return {
        "card": runtime.getDeviceProperties(runtime.getDevice())["name"].decode(),
        "copy rate": round(2 * size / seconds),
        "versions": versions | (torch_peers().versions() if torch_peers() else {}),
    }
