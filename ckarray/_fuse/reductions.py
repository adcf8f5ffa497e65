"""NumPy's reductions and sorts of a traced array. Each has the signature of the function of its name."""

import builtins
import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._problem import dtypes
from .._problem.dtypes import BOOL, INT64, REAL
from .._problem.elementwise import MOST_LEAST, Reducing
from .._problem.reductions import dtypes_of
from .._problem.views import Shape
from .indexing import Part, axes_of

Array = Any  # a TracedArray, whose methods these are
_dtypes_of = functools.cache(dtypes_of)


def _axes(a: Array, name: str, axis: Any, out: Any) -> Shape:
    if out is not None:
        raise TypeError(f"{name} in a fused function cannot write into out; take its result")
    ndim = len(a.shape)
    is_all = axis is None or (not ndim and axis in (0, -1))  # NumPy allows those of an array with no axes
    return tuple(range(ndim) if is_all else sorted(axes_of(axis, ndim)))


@functools.lru_cache(maxsize=1024)
def _shapes(shape: Shape, axes: Shape) -> tuple[Shape, Shape, Shape]:
    """Without these axes, with a length of 1 along them, and of them alone."""
    kept = tuple(length for axis, length in enumerate(shape) if axis not in axes)
    ones = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    return kept, ones, tuple(shape[axis] for axis in axes)


def untransposed(a: Array, axes: Shape) -> tuple[Array, Shape]:
    """The computed value that `a` transposes, and its axes, if reducing those is the same: it need not be stored."""
    op, inputs, _, _, details = a.tape.entries[a.index]
    if op != "view" or details[0] != "transpose" or not (source := a.tape.value(inputs[0])).is_computed:
        return a, axes
    reduced, kept = [details[1][axis] for axis in axes], [at for axis, at in enumerate(details[1]) if axis not in axes]
    return (source, tuple(reduced)) if reduced == sorted(reduced) and kept == sorted(kept) else (a, axes)


def _reduced(a: Array, reducing: Reducing, dtype: np.dtype) -> Array:
    if dtypes.is_float8(dtype) and reducing.op not in ("min", "max"):  # a store would saturate
        return _reduced(a.astype(dtypes.FLOAT32), reducing, dtypes.FLOAT32).astype(dtype)
    shape = _shapes(a.shape, reducing.axes)[0]
    source, axes = untransposed(a, reducing.axes)
    return a.tape.add(
        "reduce", (source.index,), shape, dtype, reducing if source is a else reducing._replace(axes=axes)
    )


def _indices(value: Array) -> Array:
    return value.tape.add("indices", (value.index,), value.shape, INT64)


def _kept(value: Array, a: Array, axes: Shape, keepdims: bool) -> Array:
    if not keepdims:
        return value
    return value.tape.add("view", (value.index,), _shapes(a.shape, axes)[1], value.dtype, ("reshape",))


def sum(a: Array, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Array:
    axes = _axes(a, "sum", axis, out)
    a = a.astype(_dtypes_of("sum", a.dtype)[1] if dtype is None else dtype, copy=False)
    return _kept(_reduced(a, Reducing("max" if a.dtype == BOOL else "sum", axes), a.dtype), a, axes, keepdims)


def _floating(a: Array, name: str, dtype: Any) -> Array:
    a = a.astype(_dtypes_of("mean", a.dtype)[1] if dtype is None else dtype, copy=False)
    if dtypes.kind(a.dtype) < REAL:
        raise TypeError(f"{name} in a fused function needs a floating dtype, not {a.dtype}")
    return a


def mean(a: Array, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Array:
    axes, a = _axes(a, "mean", axis, out), _floating(a, "mean", dtype)
    return _kept(_reduced(a, Reducing("mean", axes), a.dtype), a, axes, keepdims)


def _spread(op: str, a: Array, axis: Any, dtype: Any, out: None, ddof: int, keepdims: bool) -> Array:
    if a.dtype.kind == "c" and dtype is not None:
        raise TypeError(f"{op} of a complex array in a fused function takes no dtype; use astype first")
    if ddof != int(ddof):
        raise TypeError(f"{op} in a fused function takes a whole ddof, not {ddof}")
    axes, a, ddof = _axes(a, op, axis, out), _floating(a, op, dtype), int(ddof)
    has_freedom = math.prod(_shapes(a.shape, axes)[2]) > ddof
    value = _reduced(a, Reducing(op, axes, ddof * has_freedom), _dtypes_of(op, a.dtype)[1])
    return _kept(value if has_freedom else value / 0, a, axes, keepdims)


def var(
    a: Array, axis: Any = None, dtype: Any = None, out: None = None, ddof: int = 0, keepdims: bool = False
) -> Array:
    return _spread("var", a, axis, dtype, out, ddof, keepdims)


def std(
    a: Array, axis: Any = None, dtype: Any = None, out: None = None, ddof: int = 0, keepdims: bool = False
) -> Array:
    return _spread("std", a, axis, dtype, out, ddof, keepdims)


def _check_order(a: Array, name: str) -> None:
    if a.dtype.kind == "c":
        raise TypeError(f"{name} needs real values, which have an order, not {a.dtype}; apply it to abs() or .real")


def _extreme(name: str, a: Array, axis: Any, out: None, keepdims: bool) -> Array:
    _check_order(a, name)
    axes = _axes(a, name, axis, out)
    if 0 in _shapes(a.shape, axes)[2]:
        raise ValueError(f"{name} needs an element, but an array of shape {a.shape} has none along axes {axes}")
    value = _reduced(a, Reducing(name[-3:], axes), a.dtype)
    return _kept(_indices(value) if name.startswith("arg") else value, a, axes, keepdims)


def min(a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    return _extreme("min", a, axis, out, keepdims)


def max(a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    return _extreme("max", a, axis, out, keepdims)


def _position(name: str, a: Array, axis: Any, out: None, keepdims: bool, dtype: Any) -> Array:
    """CuPy's functions also pass a dtype."""
    found = _extreme(name, a, axis if axis is None else operator.index(axis), out, keepdims)
    return found if dtype is None else found.astype(dtype)


def argmin(a: Array, axis: Any = None, out: None = None, *, keepdims: bool = False, dtype: Any = None) -> Array:
    return _position("argmin", a, axis, out, keepdims, dtype)


def argmax(a: Array, axis: Any = None, out: None = None, *, keepdims: bool = False, dtype: Any = None) -> Array:
    return _position("argmax", a, axis, out, keepdims, dtype)


def _logical(op: str, name: str, a: Array, axis: Any, out: None, keepdims: bool) -> Array:
    axes = _axes(a, name, axis, out)
    return _kept(_reduced(a.astype(BOOL, copy=False), Reducing(op, axes), BOOL), a, axes, keepdims)


def any(a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    return _logical("max", "any", a, axis, out, keepdims)


def all(a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    return _logical("min", "all", a, axis, out, keepdims)


def sort(a: Array, axis: Any = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
    return _sorted("sort", a, axis)


def argsort(a: Array, axis: Any = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
    return _sorted("argsort", a, axis)


def _sorted(name: str, a: Array, axis: Any) -> Array:
    """A long sort stays an entry that cannot run, until an index takes its first elements."""
    _check_order(a, name)
    if axis is None:
        a = a.ravel()
    elif normalize_axis_index(axis, a.ndim) != a.ndim - 1:
        raise TypeError(f"{name} in a fused function goes along the last axis, not axis {axis}; transpose first")
    if a.shape[-1] <= MOST_LEAST:
        return _least(name, a, a.shape[-1])
    return a.tape.add(name, (a.index,), a.shape, INT64 if name == "argsort" else a.dtype)


def _least(name: str, a: Array, count: int) -> Array:
    source, axes = untransposed(a, (a.ndim - 1,))
    value = a.tape.add("reduce", (source.index,), (*a.shape[:-1], count), a.dtype, Reducing("least", axes))
    return _indices(value) if name == "argsort" else value


def is_long_sort(a: Array) -> bool:
    return a.tape.entries[a.index][0] in ("sort", "argsort")


def indexed_sort(a: Array, shape: Shape, parts: tuple[Part, ...]) -> Array:
    """As much of a long sort as this index reaches. An index of whole rows goes before the sort, which stays long."""
    name, inputs, *_ = a.tape.entries[a.index]
    source = a.tape.value(inputs[0])
    if parts[-1] == range(a.shape[-1]):
        rows = a.tape.add("view", inputs, shape, source.dtype, ("index", parts))
        return a.tape.add(name, (rows.index,), shape, a.dtype)
    last = next(part for part in reversed(parts) if part is not None)
    count = 1 + (last if isinstance(last, int) else builtins.max(last[0], last[-1]) if last else 0)
    if count > MOST_LEAST:
        raise unsliced(name)
    least = _least(name, source, count)
    return a.tape.add("view", (least.index,), shape, a.dtype, ("index", parts))


def unsliced(name: str) -> TypeError:
    return TypeError(
        f"{name} in a fused function must be sliced to its first {MOST_LEAST} elements or fewer, as in [..., :10]; "
        "for the greatest, sort the negated values"
    )
