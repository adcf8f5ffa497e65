"""NumPy's functions of traced arrays, beyond the vocabulary."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._front.gemm import gemm
from .._front.intake import TracedOperand
from .._problem import dtypes
from .._problem.dtypes import BOOL, FLOAT32, INT64, UINT64
from .._problem.views import Shape
from . import reductions
from .promotion import arithmetic_type, common_type, typed
from .reductions import Array


def _tape(values: Sequence[Any]) -> Any:
    if isinstance(values[0], TracedOperand):
        return values[0].tape
    return next(value for value in values if isinstance(value, TracedOperand)).tape


def _traced(name: str, values: Sequence[Any]) -> list[Array]:
    tape, name = _tape(values), f"an operand of {name}"
    return [tape.array_like(name, value) for value in values]


def matmul(left: Any, right: Any) -> Array:
    a, b = _traced("@", (left, right))
    _, dtype = typed("multiply", None, a.dtype, b.dtype)
    dtype = FLOAT32 if dtypes.is_float8(dtype) else dtype
    for matrix, vector, axis in (a, b, -1), (b, a, -2):
        if matrix.ndim > 1 and (found := _by_vector(matrix, vector, axis, dtype)) is not None:
            return found
    if UINT64 in (a.dtype, b.dtype):  # int64 wraps to the same bits
        a, b = (each.astype(INT64 if dtype == UINT64 else dtype) for each in (a, b))
    return gemm(a, b).astype(dtype, copy=False)


def _by_vector(matrix: Array, vector: Array, axis: int, dtype: np.dtype) -> Array | None:
    """A computed matrix by a vector, a column or a row, as a sum, so that it need not be stored. Otherwise None."""
    length = matrix.shape[axis]
    if vector.shape not in ((length,), (length, 1) if axis == -1 else (1, length)):
        return None
    source, (summed,) = reductions.untransposed(matrix, (matrix.ndim + axis,))
    if not source.is_computed:
        return None
    wide, shape = dtype if dtype == BOOL else arithmetic_type(dtype), (length, *[1] * (matrix.ndim - 1 - summed))
    terms = source.astype(wide, copy=False) * (vector if vector.shape == shape else vector.reshape(shape))
    total = terms.sum(summed, wide).astype(dtype, copy=False)
    return total if vector.ndim == 1 else total[..., None] if axis == -1 else total[..., None, :]


def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Array:
    pieces = _traced("concatenate", [*arrays])
    if axis is None:
        pieces, axis = [piece.ravel() for piece in pieces], 0
    first = pieces[0]
    axis = normalize_axis_index(axis, first.ndim)
    if len(pieces) == 1:
        return first.copy()
    shape = _joined_shape(axis, *[piece.shape for piece in pieces])
    return first.tape.add("concatenate", tuple([piece.index for piece in pieces]), shape, _common_dtype(pieces), axis)


@functools.lru_cache(maxsize=256)
def _joined_shape(axis: int, *shapes: Shape) -> Shape:
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"arrays of shapes {[*shapes]} cannot be joined along axis {axis}")
    return *shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]


def stack(arrays: Sequence[Any], axis: int = 0) -> Array:
    pieces = _traced("stack", [*arrays])
    first = pieces[0]
    if len({piece.shape for piece in pieces}) > 1:
        raise ValueError(f"stack needs arrays of one shape, not {[piece.shape for piece in pieces]}")
    axis = normalize_axis_index(axis, first.ndim + 1)
    shape = (*first.shape[:axis], len(pieces), *first.shape[axis:])
    if len(pieces) == 1:
        return first.copy().reshape(shape)
    return first.tape.add("stack", tuple([piece.index for piece in pieces]), shape, _common_dtype(pieces), axis)


def _common_dtype(pieces: Sequence[Array]) -> np.dtype:
    distinct = dict.fromkeys([piece.dtype for piece in pieces])
    return common_type(distinct) if len(distinct) > 1 else pieces[0].dtype


def _full_like(value: int, a: Array, dtype: Any = None) -> Array:
    dtype = a.dtype if dtype is None else dtypes.supported("dtype", dtype)
    return a.tape.add("astype", (a.tape.number(value, dtype),), a.shape, dtype)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    bounds = (min if a_min is None else a_min), (max if a_max is None else a_max)
    return _tape((a, *bounds)).array_like("an operand of clip", a).clip(*bounds)


_REDUCTIONS = ("sum", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all", "sort", "argsort")
BY_NAME: dict[str, Callable[..., Any]] = {name: getattr(reductions, name) for name in _REDUCTIONS} | {
    "amin": reductions.min,
    "amax": reductions.max,
    "matmul": matmul,
    "concatenate": concatenate,
    "concat": concatenate,
    "stack": stack,
    "zeros_like": functools.partial(_full_like, 0),
    "ones_like": functools.partial(_full_like, 1),
    "clip": _clip,
    "angle": lambda z: z.tape.record("angle", (z,)) if z.dtype.kind == "c" else np.arctan2(0, z),
    "real": lambda val: val.real,
    "imag": lambda val: val.imag,
    "transpose": lambda a, axes=None: a.transpose(axes),
    "swapaxes": lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    "matrix_transpose": lambda x: x.mT,
    "reshape": lambda a, shape, order="C": a.reshape(shape, order=order),
    "ravel": lambda a, order="C": a.ravel(order),
    "astype": lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    "copy": lambda a, order="K": a.copy(),
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a, axis=None: a.size if axis is None else a.shape[axis],
    "iscomplexobj": lambda x: x.dtype.kind == "c",
}


def called(name: str, tape: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Options that ours lacks are refused under the name that the user knows."""
    try:
        return BY_NAME[name](*args, **options)
    except TypeError:
        if not (unknown := options.keys() - inspect.signature(BY_NAME[name]).parameters.keys()):
            raise
    return tape.refuse(f"{name} with {min(unknown)}=")
