"""SciPy's convolutions and correlations."""

import math
from typing import Any

import numpy as np

from .. import epilogue as ep
from .._dropin.arrays import device_of, to_device
from .._dropin.names import NotOursError, drop_in
from .._dropin.recipes import Like, is_narrow_float
from .._dropin.steps import is_whole, step
from .._front import signal
from .._front.devices import DEVICE_OF, AnyDevice
from .._problem import dtypes
from .._problem.geometry import MAX_RANK
from ._translation import Recipe, floating, kept, rehearsed, taps_on

_BY_FFT = ("fftconvolve", "oaconvolve")
_BOUNDARIES = {"fill": "constant", "pad": "constant", "symm": "reflect", "symmetric": "reflect"}  # the rest wrap
_LONG_FILTER = 512  # taps, from which whole numbers take an FFT: if it is asked for, or else if it is exact
_EXACT_SUM = 1 << 44  # leaves an FFT in double precision room for its rounding errors


@drop_in
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """The convolution of two arrays. See `scipy.signal.convolve`."""
    return _run("convolve", in1, in2, mode, method)


@drop_in
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """The cross-correlation of two arrays. See `scipy.signal.correlate`."""
    return _run("correlate", in1, in2, mode, method)


@drop_in
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """The convolution along `axes`, by an FFT where that is faster. See `scipy.signal.fftconvolve`."""
    return _run("fftconvolve", in1, in2, mode, axes)


@drop_in
def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """The same as `fftconvolve`, which takes a long axis in blocks too. See `scipy.signal.oaconvolve`."""
    return _run("oaconvolve", in1, in2, mode, axes)


@drop_in
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """The convolution of two images, with a boundary. See `scipy.signal.convolve2d`."""
    return _run("convolve2d", in1, in2, mode, boundary, fillvalue)


@drop_in
def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """The cross-correlation of two images, with a boundary. See `scipy.signal.correlate2d`."""
    return _run("correlate2d", in1, in2, mode, boundary, fillvalue)


def _run(name: str, x: Any, w: Any, *options: Any) -> Any:
    if type(x) is not type(w) or type(x) not in DEVICE_OF or type(x) is np.ndarray:
        device = device_of(x, w, *options)
        x, w = to_device("in1", x, device), taps_on(device, "in2", w)
    try:
        recipe = kept(_recipe, name, Like(x.dtype, x.shape), Like(w.dtype, w.shape), *options)
    except NotOursError:
        raise NotOursError(in1=x, in2=w) from None  # cupyx takes no lists
    return recipe(x, w)


def _empty(device: AnyDevice, dtype: np.dtype) -> Any:
    with device.current():
        return device.empty((0,), dtype)


def _small(x: Like, other: Like) -> Like:
    """Along each axis it is still empty, 1 long or longer, and compares with `other` as before."""
    rivals = (*other.shape, *x.shape[other.ndim :])
    return x._replace(shape=tuple(min(n, 2 + (n > m > 1)) for n, m in zip(x.shape, rivals, strict=False)))


def _result(name: str, x: Like, w: Like, *options: Any) -> np.dtype:
    """The dtype of SciPy's result. `fftconvolve` has `oaconvolve`'s, and its checks too."""
    by_fft = name in _BY_FFT
    found = np.asarray(rehearsed(_BY_FFT[0] if by_fft else name, x, w, *options, takes_half=by_fft)).dtype
    if not by_fft and (is_narrow_float(x.dtype) or is_narrow_float(w.dtype)):
        return dtypes.of_product(x.dtype, w.dtype, 1)[1]
    return found


def _recipe(name: str, x: Like, w: Like, mode: str, *options: Any) -> Recipe:
    small = _small(x, w), _small(w, x)
    try:
        result = kept(_result, name, *small, mode, *options)
    except ValueError as error:  # which may quote the stand-ins' shapes
        quoted = f"{small[0].shape} and {small[1].shape}"
        raise type(error)(str(error).replace(quoted, f"{x.shape} and {w.shape}")) from None
    if name in _BY_FFT and 0 in (*x.shape, *w.shape):
        return lambda x, w: _empty(DEVICE_OF[type(x)](x), result)
    if 0 in w.shape:
        raise NotOursError
    if name.endswith("2d"):
        padding = {} if mode == "valid" else _padding(result, *options)
        return _filtering(name, x, w, mode, result, [0, 1], "direct", **padding)
    (choice,) = options
    asked = range(x.ndim) if name not in _BY_FFT or choice is None else np.ravel(choice) % x.ndim
    # Where an operand is 1 long, the two broadcast.
    axes = [axis for axis in range(x.ndim) if axis in asked and 1 not in (x.shape[axis], w.shape[axis])]
    if len(axes) > MAX_RANK:
        raise NotOursError
    return _filtering(name, x, w, mode, result, axes, "auto" if name in _BY_FFT else choice)


def _padding(result: np.dtype, boundary: str, fillvalue: Any) -> dict[str, Any]:
    """`fillvalue` counts as an element of the result would."""
    if (boundary := _BOUNDARIES.get(boundary, "wrap")) != "constant":
        return {"boundary": boundary}
    fill = np.ravel(fillvalue)
    fill = (fill if result.kind == "c" else fill.real).astype(result)
    return {"cval": (fill.view(dtypes.INT64) if result == dtypes.UINT64 else fill).item()}


def _filtering(
    name: str, x: Like, w: Like, mode: str, result: np.dtype, axes: list[int], method: str, **padding: Any
) -> Recipe:
    """`axes` are filtered, and the operands broadcast along the others."""
    flips = "convolve" in name
    exchanges = mode == "valid" and any(w.shape[axis] > x.shape[axis] for axis in axes)
    of_x, of_w = ([slice(None)] * x.ndim for _ in "xw")
    for axis, (length, count) in enumerate(zip(x.shape, w.shape, strict=True)):
        if axis in axes:
            if exchanges and not flips:
                of_x[axis] = of_w[axis] = slice(None, None, -1)
        elif mode == "same" and length == 1:  # SciPy keeps the middle of every axis
            middle = (count - 1) // 2 if flips else count // 2
            of_w[axis] = slice(middle, middle + 1)
        elif not flips and length == 1:
            of_w[axis] = slice(None, None, -1)
    is_viewed = not axes or any(part != slice(None) for part in (*of_x, *of_w))

    taps = min(math.prod(each.shape[axis] for axis in axes) for each in (x, w))
    by_rounding = is_whole(result) and method != "direct" and taps > _LONG_FILTER
    if by_rounding and method == "auto":
        by_rounding = taps * dtypes.magnitude(x.dtype) * dtypes.magnitude(w.dtype) < _EXACT_SUM
    origins = [each % 2 - 1 for each in w.shape if each > 1] if name == "correlate2d" and mode == "same" else []
    # Where it exchanges the operands, SciPy's correlate2d conjugates the first.
    conjugates = exchanges and name == "correlate" and result.kind == "c"
    filtering = step(
        signal.convolve if flips else signal.correlate,
        None,
        mode if axes else "full",
        axes=tuple(axes) or -1,
        method="fft" if by_rounding else "direct" if is_whole(result) or method == "direct" else "auto",
        dtype=result,
        wraps=result != dtypes.BOOL,
        origins=origins,
        epilogue=ep.rint if by_rounding else ep.conj if conjugates else None,
        **padding,
    )

    is_floating = by_rounding or not (is_whole(result) or is_narrow_float(result))
    converts = is_floating and is_whole((x if exchanges else w).dtype)
    if not (is_viewed or exchanges or converts or result == dtypes.UINT64):
        return filtering

    def run(x: Any, w: Any) -> Any:
        if is_viewed:
            added = (None,) * (not axes)
            x, w = x[*of_x, *added], w[*of_w, *added]
        if exchanges:
            x, w = w, x
        if is_floating:
            w = floating(w, dtypes.FLOAT64 if by_rounding else result)
        elif result == dtypes.UINT64:  # whose sums wrap as those of int64 do
            x, w = (each.view(dtypes.INT64) if each.dtype == result else each for each in (x, w))
        return filtering(x, w) if axes else filtering(x, w)[..., 0]

    return run
