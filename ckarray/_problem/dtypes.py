"""Which dtypes are supported, what they accumulate in, and what a result gets."""

from typing import TYPE_CHECKING, Any

import numpy as np

BOOL = np.dtype(bool)
INT8, INT16, INT32, INT64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
COMPLEX64, COMPLEX128 = np.dtype("c8"), np.dtype("c16")

# Kinds, in the order that arithmetic raises them.
LOGICAL, INTEGER, REAL, COMPLEX = range(4)
_NUMPY_KINDS: dict[np.dtype, int] = {
    BOOL: LOGICAL,
    **dict.fromkeys((INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64), INTEGER),
    **dict.fromkeys((FLOAT16, FLOAT32, FLOAT64), REAL),
    **dict.fromkeys((COMPLEX64, COMPLEX128), COMPLEX),
}
_CANONICAL = {dtype: dtype for dtype in _NUMPY_KINDS}
_ML_NAMES = ("float8_e4m3fn", "float8_e5m2", "bfloat16")
_ARITHMETIC = ((BOOL, BOOL), (INT32, INT64), (FLOAT32, FLOAT64), (COMPLEX64, COMPLEX128))
_WIDE = (UINT32, INT64, UINT64, FLOAT64, COMPLEX128)

# These wait for their first use, since ml_dtypes can take most of a second to load. The functions below need none.
BFLOAT16: np.dtype
E4M3: np.dtype
E5M2: np.dtype
FLOAT8S: tuple[np.dtype, np.dtype]
KINDS: dict[np.dtype, int]
DEVICE_NAMES: dict[np.dtype, str]  # as cuda_src/tile/numbers.cuh calls them


def _load_ml_dtypes() -> None:
    global BFLOAT16, E4M3, E5M2, FLOAT8S, KINDS, DEVICE_NAMES
    import ml_dtypes

    E4M3, E5M2, BFLOAT16 = (np.dtype(getattr(ml_dtypes, name)) for name in _ML_NAMES)
    FLOAT8S = E4M3, E5M2
    KINDS = _NUMPY_KINDS | dict.fromkeys((E4M3, E5M2, BFLOAT16), REAL)
    DEVICE_NAMES = {
        BOOL: "bool",
        **{dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype, kind in KINDS.items() if kind == INTEGER},
        **{E4M3: "E4M3", E5M2: "E5M2", FLOAT16: "Half", BFLOAT16: "BFloat16", FLOAT32: "float", FLOAT64: "double"},
        **{COMPLEX64: "Complex<float>", COMPLEX128: "Complex<double>"},
    }


if not TYPE_CHECKING:  # mypy would take any name for an attribute

    def __getattr__(name: str) -> Any:
        if name.isupper():
            _load_ml_dtypes()
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]


def native(dtype: np.dtype) -> np.dtype:
    """In this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder()


def is_supported(dtype: np.dtype) -> bool:
    return dtype in _NUMPY_KINDS or (dtype.type.__name__ in _ML_NAMES and dtype.isnative)


def is_float8(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and kind(dtype) == REAL


def is_narrow_float(dtype: np.dtype) -> bool:
    return dtype.itemsize < 4 and kind(dtype) == REAL


def supported(name: str, given: Any) -> np.dtype:
    """`given` as a dtype in native byte order, or the error for argument `name`."""
    if isinstance(given, np.dtype) and given in _CANONICAL:
        return _CANONICAL[given]
    if isinstance(given, str) and given in _ML_NAMES:
        _load_ml_dtypes()
    try:
        dtype = np.dtype(given)
    except (TypeError, ValueError, SyntaxError):  # NumPy reads a name with commas as Python
        raise TypeError(f"{name} must be a dtype or the name of one, not {given!r}") from None
    if not is_supported(native(dtype)):
        names = ", ".join([*map(str, _NUMPY_KINDS), *_ML_NAMES])
        raise TypeError(f"{name} has dtype {dtype}; the supported ones are {names}")
    return _CANONICAL.get(dtype := native(dtype), dtype)  # drops aliases such as longlong


def kind(dtype: np.dtype) -> int:
    """Of a supported dtype, in either byte order."""
    return _NUMPY_KINDS.get(dtype if dtype.isnative else native(dtype), REAL)


def is_wide(dtype: np.dtype) -> bool:
    """Whether arithmetic on it needs 64 bits."""
    return dtype in _WIDE


def arithmetic(of_kind: int, wide: bool) -> np.dtype:
    return _ARITHMETIC[of_kind][wide]


def limits(dtype: np.dtype) -> Any:
    """Its `iinfo` or `finfo`."""
    if dtype in _NUMPY_KINDS:
        return np.iinfo(dtype) if kind(dtype) == INTEGER else np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def magnitude(dtype: np.dtype) -> int:
    """The largest absolute value of a bool or an integer."""
    return 1 if dtype == BOOL else max(-int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def in_double(accumulator: np.dtype, result: np.dtype) -> np.dtype:
    """A double-precision result makes floating data sum in double precision."""
    asked = result in (FLOAT64, COMPLEX128) and kind(accumulator) >= REAL
    return arithmetic(kind(accumulator), True) if asked else accumulator


def of_list(values: np.ndarray, other: np.dtype | None) -> np.dtype:
    """What a list counts as: the other operand's dtype, if that is of its kind or a wider one and holds its range."""
    if other is None or not is_supported(other) or (values.size and kind(other) < kind(values.dtype)):
        return values.dtype
    if other in (BOOL, values.dtype):
        return other
    parts = np.stack([values.real, values.imag]) if values.dtype.kind == "c" else values
    if other.type.__name__ == "float8_e4m3fn" and np.isinf(parts).any():  # it has no infinity
        return values.dtype
    finite, bounds = parts[np.isfinite(parts)], limits(other)
    exact = int if kind(other) == INTEGER else float
    holds = not finite.size or (exact(bounds.min) <= finite.min().item() and finite.max().item() <= exact(bounds.max))
    return other if holds else values.dtype


def of_product(a: np.dtype, b: np.dtype, depth: int) -> tuple[np.dtype, np.dtype]:
    """The accumulator's and the result's dtype for sums of `depth` products."""
    if kind(a) <= INTEGER and kind(b) <= INTEGER:
        narrow = a.itemsize == b.itemsize == 1 and depth * magnitude(a) * magnitude(b) <= np.iinfo(INT32).max
        return (INT32, INT32) if narrow else (INT64, INT64)
    pair = [FLOAT32 if is_float8(dtype) else dtype for dtype in (a, b)]
    try:
        result = np.result_type(*pair)
    except np.exceptions.DTypePromotionError:
        result = np.result_type(*(FLOAT32 if dtype.name == "bfloat16" else dtype for dtype in pair))
    return arithmetic(kind(result), is_wide(result)), result
