"""Grouped convolution."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import signal

from .._problem import dtypes
from ._arrays import operands
from ._bounds import Expected
from ._product import expect_product, matmul
from ._windows import Slide, padded, pads_of, slides, windows

# SciPy's direct sum takes seconds on one image of a ResNet layer. Past about a tenth of a second's worth of
# multiply-adds, a call counting as _CALL of them, the same sums are formed as a matrix product for each tap.
_SCIPY_WORK = 5_000_000
_CALL = 5_000


def grouped_conv(
    x: Any,
    w: Any,
    param: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | Sequence[str] = "channels_last",
    boundary: str | Sequence[str] = "constant",
    method: str | None = None,
    ds: Sequence[Any] = (),
    epilogue: Callable[..., Any] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    store: str = "set",
    k_batch: int | None = None,
    precision: str = "auto",
) -> np.ndarray:
    """`ckarray.grouped_conv` in double precision, by `scipy.signal.correlate` on input padded by `numpy.pad`.

    A problem too large for SciPy's direct method is summed tap by tap, as matrix products of window views.

    Parameters
    ----------
    x, w, param, stride, padding, dilation, groups, layout, boundary, method
        As for `ckarray.grouped_conv`. GPU arrays are copied to the host.
    ds, epilogue, out, out_dtype, store, k_batch, precision
        As for `ckarray.grouped_conv`. `out` is read for ``store="add"``, and never written.

    Returns
    -------
    numpy.ndarray
        float64, complex128 or int64, before any rounding into the result's dtype.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.grouped_conv([[1, 2, 3]], [[[1, 10]]], padding="causal", layout="channels_first")
    array([[10, 21, 32]])
    """
    return expect_grouped_conv(**locals()).value


@np.errstate(all="ignore")
def expect_grouped_conv(
    x: Any,
    w: Any,
    param: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    layout: str | Sequence[str],
    boundary: str | Sequence[str],
    method: str | None,
    **fused: Any,
) -> Expected:
    (x, w), (x_type, w_type) = operands(x, w)
    if param is not None:
        groups, stride, dilation, padding = param.G, param.strides, param.dilations, pads_of(param, param.ndim)
    of_x, of_w, of_result = _layouts(layout, x.ndim, w.ndim)
    x, w = of_x.unpacked(x, groups), of_w.unpacked(w, groups)
    moves = slides(x.shape, range(3, x.ndim), w.shape[3:], stride, dilation, padding, boundary)

    def contract(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return of_result.packed(correlated(padded(x, moves), w, moves))

    depth = math.prod(w.shape[2:])
    return expect_product(contract, x, w, depth, dtypes.of_product(x_type, w_type, depth), method=method, **fused)


def correlated(x: np.ndarray, w: np.ndarray, moves: Sequence[Slide]) -> np.ndarray:
    """`by_scipy`, or `by_taps` where that would be slow."""
    calls = math.prod(x.shape[:2]) * w.shape[1] * math.prod(move.dilation for move in moves)
    work = x.size * w.shape[1] * math.prod(w.shape[3:]) + calls * _CALL
    return (by_scipy if x.size and work <= _SCIPY_WORK else by_taps)(x, w, moves)


def by_scipy(x: np.ndarray, w: np.ndarray, moves: Sequence[Slide]) -> np.ndarray:
    """(G, N, K, *out) from the padded x, (G, N, C, *in), and w, (G, K, C, *filter)."""
    lengths = [x.shape[move.axis] - move.span + 1 for move in moves]
    dense = np.empty((*x.shape[:2], w.shape[1], *lengths), x.dtype)
    # Zeros between the taps would spread NaN. A dilated filter is the plain one on each interleaved part of x.
    for phase in np.ndindex(*(min(move.dilation, length) for move, length in zip(moves, lengths, strict=True))):
        part = [slice(start, None, move.dilation) for start, move in zip(phase, moves, strict=True)]
        for g, n, k in np.ndindex(dense.shape[:3]):
            image = x[g, n, :, *part]
            dense[g, n, k, *part] = signal.correlate(image, w[g, k].conj(), "valid", method="direct")[0]
    strided: list[Any] = [slice(None, None, move.stride) for move in moves]
    return dense[..., *strided]


def by_taps(x: np.ndarray, w: np.ndarray, moves: Sequence[Slide]) -> np.ndarray:
    """The same as `by_scipy`, at the speed of BLAS."""
    view = windows(x, moves)
    outputs = view.shape[3 : x.ndim]
    total = np.zeros((*x.shape[:2], w.shape[1], math.prod(outputs)), x.dtype)
    for tap in np.ndindex(w.shape[3:]):
        weights = np.ascontiguousarray(w[:, None, :, :, *tap])
        total += matmul(weights, np.ascontiguousarray(view[..., *tap]).reshape(*x.shape[:3], total.shape[-1]))
    return total.reshape(*total.shape[:3], *outputs)


class _Layout(NamedTuple):
    """An array's axes by letter, as given and in the order used here. G may be missing, and so may N."""

    given: str
    wanted: str
    grouped: str | None = None  # the axis that holds G too, as its slower part

    @property
    def letters(self) -> str:
        return self.given.replace(self.grouped, "G" + self.grouped) if self.grouped else self.given

    @property
    def missing(self) -> str:
        return "".join(letter for letter in self.wanted if letter not in self.letters)

    def unpacked(self, array: np.ndarray, groups: int) -> np.ndarray:
        shape = list(array.shape)
        if self.grouped:
            axis = self.given.index(self.grouped)
            shape[axis : axis + 1] = groups, shape[axis] // groups
        array = array.reshape([1] * len(self.missing) + shape)
        return array.transpose([(self.missing + self.letters).index(letter) for letter in self.wanted])

    def packed(self, array: np.ndarray) -> np.ndarray:
        array = array.transpose([self.wanted.index(letter) for letter in self.missing + self.letters])
        shape = list(array.shape[len(self.missing) :])
        if self.grouped:
            axis = self.given.index(self.grouped)
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        return array.reshape(shape)


def _layouts(layout: str | Sequence[str], x_ndim: int, w_ndim: int) -> list[_Layout]:
    """Those of x, w and the result."""
    rank = w_ndim - 2 if isinstance(layout, str) else sum(letter in "ZYX" for letter in layout[1])
    space, taps = "DHW"[-rank:], "ZYX"[-rank:]
    wanted = f"GNC{space}", f"GKC{taps}", f"GNK{space}"
    if not isinstance(layout, str):
        return list(map(_Layout, layout, wanted))
    n = "N" if x_ndim == w_ndim else ""
    given = {
        "channels_last": (f"{n}{space}C", f"K{taps}C", f"{n}{space}K"),
        "channels_first": (f"{n}C{space}", f"KC{taps}", f"{n}K{space}"),
    }[layout]
    return list(map(_Layout, given, wanted, "CKK"))
