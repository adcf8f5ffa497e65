"""What a CuPy user would write for each problem. Each function yields the names and the calls of its peers."""

import functools
import itertools
import math

import cupy as cp
from benchmarks.problems import LAST, is_filter
from cupyx.scipy import ndimage, signal

MOST_DIRECT_TAPS = 4000  # past this a direct sum takes long, and is never the best


def gemm(problem, a, b, epilogue=None, ds=(), **_):
    if a.dtype.char in "efdFD":
        yield "cupy.matmul", (lambda: epilogue(a @ b, *ds)) if epilogue else (lambda: a @ b)


def conv(problem, x, w, **_):
    if not is_filter(problem):
        return
    axes = tuple(range(2, x.ndim))
    flipped = cp.ascontiguousarray(cp.flip(w, axes)).swapaxes(0, 1)
    geometry = zip(problem["pads"], problem["input"], problem["stride"], strict=True)
    same = (..., *(slice(pad, pad + length, stride) for pad, length, stride in geometry))
    yield "cupyx fftconvolve", lambda: signal.fftconvolve(x, flipped, axes=axes)[same]
    if len(axes) == 1:
        yield "cupyx oaconvolve", lambda: signal.oaconvolve(x, flipped, axes=axes)[same]
    if len(w) == 1 and w.size <= MOST_DIRECT_TAPS:
        yield "cupyx ndimage", lambda: ndimage.correlate(x[0, 0], w[0, 0], mode="constant")[None, None]


def stencil(problem, x, w, boundary, **_):
    def along(y, axis):
        return ndimage.correlate1d(y, w[axis], axis, w[axis].dtype, boundary)

    if problem["separable"]:
        yield "cupyx ndimage", lambda: functools.reduce(along, range(x.ndim), x)
    else:
        yield "cupyx ndimage", lambda: ndimage.correlate(x, w, w.dtype, boundary)


def pool(problem, x, window, op, stride, **_):
    if problem["indices"] or problem["direction"] != "fwd":
        return
    box = [1, *window, 1] if problem["layout"] == LAST else [1, 1, *window]
    if window == stride:
        yield from _blocks(x, box, op)
    elif max(stride) == 1 and x.dtype != "float16":
        function, mode = (ndimage.maximum_filter, "nearest") if op == "max" else (ndimage.uniform_filter, "constant")
        yield "cupyx ndimage", lambda: function(x, box, mode=mode)


def _blocks(x, box, op):
    blocks = x.reshape([part for length, side in zip(x.shape, box, strict=True) for part in (length // side, side)])
    axes = tuple(range(1, blocks.ndim, 2))
    yield "CuPy, reshaped", lambda: cp.sqrt(cp.square(blocks).sum(axes)) if op == "l2" else getattr(blocks, op)(axes)
    if op == "max" and math.prod(box) <= 16:
        starts = itertools.product(*map(range, box))
        slices = [x[tuple(map(slice, start, x.shape, box))] for start in starts]
        names = [f"x{index}" for index in range(len(slices))]
        body = "y = x0;" + "".join(f"if ({name} > y) y = {name};" for name in names[1:])
        largest = cp.ElementwiseKernel(", ".join(f"T {name}" for name in names), "T y", body)
        yield "CuPy, elementwise", lambda: largest(*slices)
