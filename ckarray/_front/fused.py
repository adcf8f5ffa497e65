"""What every product shares: its dtypes, `ds`, the epilogue, `store`, `k_batch` and `precision`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np

from .._problem import dtypes, geometry
from .._problem.problems import PRECISIONS, Product, Window
from .._problem.program import Program
from .._problem.views import Shape, View
from ..epilogue._trace import NO_EPILOGUE, Trace, as_number, trace
from ..epilogue._typing import build_program
from .calls import MAX_DS, Call, Description, check_ds

Epilogue = Callable[..., Any]
_program = functools.lru_cache(maxsize=256)(build_program)  # all sizes of a call share it


class FusedOptions(TypedDict):
    out_dtype: Any
    store: Any
    k_batch: Any
    precision: Any


def traced(ds: Sequence[Any], epilogue: Epilogue | None) -> Trace:
    if type(ds) not in (tuple, list) or len(ds) > MAX_DS:  # which spares a warm call a function
        check_ds(ds)
    if epilogue is not None:
        return trace(epilogue, len(ds))
    if ds:
        raise TypeError("ds needs an epilogue that says what to do with it, such as epilogue=lambda acc, b: acc + b")
    return NO_EPILOGUE


def k_batch_of(fused: FusedOptions) -> int | None:
    return None if fused["k_batch"] is None else geometry.integer("k_batch", fused["k_batch"], 1)


def is_complex(view: View) -> bool:
    return dtypes.kind(view.dtype) == dtypes.COMPLEX


def describe_product(
    call: Call,
    x: View,
    w: View,
    windows: tuple[Window, ...],
    shape: Shape,
    to_canonical: Callable[[View], View],
    fused: FusedOptions,
    cval: Any = 0,
    **fields: Any,
) -> Description:
    """x and w are in a Product's order. `to_canonical` brings a view of the result's `shape` to it."""
    shared, out = fused_fields(call, x, [w], windows, shape, to_canonical, fused, cval)
    return Description(Product(w=w, k_batch=k_batch_of(fused), **shared | fields), (out,))


def fused_fields(
    call: Call,
    x: View,
    factors: Sequence[View],
    windows: tuple[Window, ...],
    shape: Shape,
    to_canonical: Callable[[View], View],
    fused: FusedOptions,
    cval: Any,
) -> tuple[dict[str, Any], View]:
    """The fields of a `Fused` whose terms are x times an element of each of `factors`, and the user's result."""
    adds = geometry.word("store", fused["store"], ("set", "add")) == "add"
    precision = geometry.word("precision", fused["precision"], PRECISIONS)
    k_batch_of(fused)  # checked even where no sum is split
    check_broadcasts(call.ds, shape)
    ds = [*call.ds]
    if adds:
        if call.out is None:
            raise TypeError('store="add" needs out, the array to add to')
        ds.append(call.out)

    depth = x.shape[-1] * math.prod(window.taps for window in windows)
    if (number := as_number(cval)) is None:
        raise TypeError(f"cval must be a Python or NumPy number, not {type(cval).__name__}")
    accumulator, natural = _types_of_sum(x.dtype, tuple([w.dtype for w in factors]), depth, number)
    accumulator, program, dtype = final_types(call, accumulator, natural, ds, adds, fused["out_dtype"])
    pads = any(window.boundary == "constant" and window.reads_padding for window in windows)
    fill = _fill(number, accumulator) if pads or number else 0  # checked even where nothing is padded
    out = call.destination(shape, dtype)
    arrays = tuple(to_canonical(d.broadcast_to(shape)) for d in ds if isinstance(d, View))
    fields = {"x": x, "out": to_canonical(out), "ds": arrays, "windows": windows, "fill": fill if pads else 0}
    return fields | {"accumulator": accumulator, "epilogue": program, "precision": precision}, out


def check_broadcasts(ds: Sequence[View | int], shape: Shape) -> None:
    for index, d in enumerate(ds):
        if isinstance(d, View) and not _broadcasts(d.shape, shape):
            raise ValueError(f"ds[{index}] has shape {d.shape}, which does not broadcast to the result's {shape}")


def _broadcasts(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


@functools.lru_cache(maxsize=256, typed=True)
def _types_of_sum(x: np.dtype, factors: tuple[np.dtype, ...], depth: int, cval: complex) -> tuple[np.dtype, np.dtype]:
    """The accumulator's and the result's dtype, before the epilogue or `out` changes them."""
    operands = [x, *factors]
    if max(map(dtypes.kind, operands)) >= dtypes.REAL:
        # Floating ones first, so that no two integers meet and widen each other.
        result, *others = sorted(operands, key=dtypes.kind, reverse=True)
        for other in others:
            accumulator, result = dtypes.of_product(result, other, depth)
        return accumulator, result
    if dtypes.UINT64 in operands:
        names = " and ".join(map(str, operands))
        raise TypeError(f"the operands are {names}, but integers sum in int64; convert uint64 to int64 or float64")
    largest = depth * math.prod(map(dtypes.magnitude, factors)) * max(dtypes.magnitude(x), abs(cval))
    narrow = all(dtype.itemsize == 1 for dtype in operands) and largest <= np.iinfo(dtypes.INT32).max
    return (dtypes.INT32, dtypes.INT32) if narrow else (dtypes.INT64, dtypes.INT64)


def _fill(cval: complex, accumulator: np.dtype) -> complex:
    """`cval` as the accumulator holds it."""
    kind, real = dtypes.kind(accumulator), cval.real
    if cval.imag and kind < dtypes.COMPLEX:
        raise TypeError(f"cval must be real, as the sum is in {accumulator}, not {cval}; or make the filter complex")
    if kind == dtypes.INTEGER:
        if isinstance(real, float) and not real.is_integer():
            raise TypeError(f"cval must be whole, as the sum is in {accumulator}, not {cval}; or give a float filter")
        if np.iinfo(accumulator).min <= real <= np.iinfo(accumulator).max:
            return int(real)
    elif all(not float(np.finfo(accumulator).max) < abs(part) < math.inf for part in (real, cval.imag)):
        return accumulator.type(cval if kind == dtypes.COMPLEX else real).item()
    raise ValueError(f"cval must be within the range of {accumulator}, which the sum is in, not {cval}")


def final_types(
    call: Call, accumulator: np.dtype, natural: np.dtype, ds: Sequence[View | int], adds: bool, out_dtype: Any
) -> tuple[np.dtype, Program, np.dtype]:
    """The accumulator's dtype, the epilogue and the result's dtype."""
    types = tuple([d.dtype if isinstance(d, View) else d for d in ds])
    program, multiplies_integers = _program(call.entries, call.result, accumulator, types, adds)
    value = program.nodes[-1].dtype
    result = call.asked_dtype(out_dtype, value)
    if result is None:
        result = natural if dtypes.kind(value) == dtypes.kind(natural) else value
        if result == dtypes.INT32 and multiplies_integers:
            result = dtypes.INT64
    accumulator = dtypes.in_double(accumulator, result)
    return accumulator, _program(call.entries, call.result, accumulator, types, adds).program, result
