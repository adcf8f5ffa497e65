"""What `pool` reduces its windows with: `op` and its options, `footprint` and `cval`, checked."""

import math
from typing import Any

import numpy as np

from .._problem import dtypes, geometry
from .._problem.pooling import INTERPOLATIONS, MAX_FOOTPRINT_SIZE, Element, Footprint
from .._problem.reductions import RANKS, ROWS, SPREADS, SUMS
from ..epilogue._trace import as_number
from . import intake


def read_footprint(given: Any) -> Footprint:
    """From any array or list, on the host or not."""
    if type(given) is Footprint:
        return given
    array = intake.as_array("footprint", given)
    array = intake.from_list("footprint", given) if array is None else array
    dtypes.supported("footprint", array.dtype)
    if array.size > MAX_FOOTPRINT_SIZE:
        raise ValueError(
            f"footprint has shape {array.shape}, and the limit is 2**20 elements, its zeros included; "
            "for a box, give window"
        )
    footprint = Footprint.of(intake.to_host("footprint", array))
    if not footprint.shape:
        raise ValueError("footprint must have an axis for each pooled one, but has shape ()")
    if not footprint.count:
        raise ValueError(f"footprint must have an element that is not 0, but its {array.size} hold none")
    return footprint


def op_fields(x: np.dtype, op: Any, q: Any, interpolation: Any, ddof: Any) -> dict[str, Any]:
    """Those of a `Pooling`."""
    op = geometry.word("op", op, (*ROWS,))
    interpolation = geometry.word("interpolation", interpolation, INTERPOLATIONS)
    ddof = geometry.integer("ddof", ddof, 0)
    for name, value, default, ops in (
        ("q", q, None, ("quantile",)),
        ("interpolation", interpolation, "linear", RANKS),
        ("ddof", ddof, 0, SPREADS),
    ):
        if op not in ops and (value is not None if default is None else value != default):
            raise ValueError(f"{name}={value!r} needs op to be {' or '.join(map(repr, ops))}, not {op!r}")
    if (op in RANKS or ROWS[op].result == "element") and dtypes.kind(x) == dtypes.COMPLEX:
        raise TypeError(f"x is {x}, which has no order for op={op!r}; 'absmax' compares magnitudes")
    if op in RANKS:
        return {"op": "quantile", "q": 0.5 if op == "median" else _fraction(q), "interpolation": interpolation}
    return {"op": op, "ddof": ddof}


def _fraction(q: Any) -> float:
    if type(number := as_number(q)) not in (int, float):
        raise TypeError(f"op='quantile' needs q, one number from 0 to 1, not {q!r}")
    if not 0 <= number <= 1:
        raise ValueError(f"q must be from 0 to 1, not {number}")
    return float(number)


def whole_range(dtype: np.dtype) -> tuple[int, int]:
    """The least and the greatest value of a bool or an integer."""
    return (0, 1) if dtype == dtypes.BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def element_of(cval: Any, dtype: np.dtype) -> Element:
    """`cval` as x's dtype holds it."""
    if (number := as_number(cval)) is None:
        raise TypeError(f"cval must be None, or a Python or NumPy number, not {type(cval).__name__}")
    kind, real = dtypes.kind(dtype), number.real
    if number.imag and kind < dtypes.COMPLEX:
        raise TypeError(f"cval must be real, as x is {dtype}, not {number}")
    if kind <= dtypes.INTEGER:
        if isinstance(real, float) and not real.is_integer():
            raise TypeError(f"cval must be whole, as x is {dtype}, not {number}")
        least, most = whole_range(dtype)
        if least <= int(real) <= most:
            return Element.of(int(real), dtype)
    elif all(_is_held(part, dtype) for part in (real, number.imag)):
        return Element.of(complex(number) if kind == dtypes.COMPLEX else float(real), dtype)
    raise ValueError(f"cval must be within the range of x's dtype, {dtype}, not {number}")


def _is_held(part: float, dtype: np.dtype) -> bool:
    """Whether it is rounded to a finite value, or else is one of the dtype's infinities or NaN."""
    if abs(part) == math.inf:
        return dtype.name != "float8_e4m3fn"
    limits = dtypes.limits(dtype)
    half_step = 2 ** (int(limits.maxexp) - int(limits.nmant) - 2)
    return not abs(part) >= int(float(limits.max)) + half_step


def acts_as_nothing(cval: Element, op: str, has_indices: bool, skip_nan: bool) -> bool:
    """Whether padding that holds it gives what padding that is no element gives, but for a mean's divisor."""
    value, dtype = cval.value, cval.dtype
    if op in SUMS:
        return not any(cval.bits)
    if has_indices or skip_nan or op not in ("max", "min"):
        return False
    if dtypes.kind(dtype) == dtypes.REAL:
        return float(value) == (-math.inf if op == "max" else math.inf)
    return bool(value == whole_range(dtype)[op == "min"])
