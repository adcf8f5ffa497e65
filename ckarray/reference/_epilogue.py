"""An epilogue called on wide NumPy arrays, and how far its own rounding and the sum's can move its value."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._problem import dtypes
from ..epilogue._vocabulary import compute, cupy_operation
from ._arrays import host, widened
from ._bounds import Ball, finite_part, roundoff, tiny

# Roundings that an operation may be off by: device libraries promise their functions to four units in the last place.
_SLACK = 8
_ON_BOOLS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.logical_and, np.logical_or, np.logical_not)
_PRODUCTS = (np.multiply, np.square, np.power)
_BY_PARTS = (np.add, np.subtract, np.negative, np.positive, np.conjugate)

Perturb = Callable[[int, np.ndarray], np.ndarray]


class Epilogue:
    """A caller's function and its `ds`, copied. It is evaluated in 64 bits, whatever its own width."""

    def __init__(self, function: Callable[..., Any] | None, ds: Sequence[Any], accumulator: np.dtype) -> None:
        self.function = function
        given = [d.item() if isinstance(d, np.generic) else d if np.isscalar(d) else host(d) for d in ds]
        arrays = [d for d in given if isinstance(d, np.ndarray)]
        self.wide = any(map(dtypes.is_wide, [accumulator, *(d.dtype for d in arrays)]))
        self.real = dtypes.arithmetic(dtypes.REAL, self.wide)
        floating = dtypes.kind(accumulator) >= dtypes.REAL
        self.long = dtypes.UINT64 if accumulator == dtypes.UINT64 else dtypes.INT64
        self.least = dtypes.FLOAT64 if floating else self.long
        self.integer_ufuncs: set[np.ufunc] = set()  # those that have given an integer
        self.non_finite_ufuncs: set[np.ufunc] = set()  # those that have given a complex value that is not finite
        whole = range(np.iinfo(self.long).min, np.iinfo(self.long).max + 1)
        types = (None if type(d) is not int else self.long if d in whole else dtypes.FLOAT64 for d in given)
        self.ds = [self._widened(np.asarray(d, dtype)) for d, dtype in zip(given, types, strict=True)]

    def result_dtype(self, value: np.ndarray, natural: np.dtype) -> np.dtype:
        """For a `value` that this epilogue gave, where the sum alone would be stored as `natural`."""
        kind = dtypes.kind(value.dtype)
        has_product = natural == dtypes.INT32 and self.integer_ufuncs.intersection(_PRODUCTS)
        if kind == dtypes.INTEGER and (has_product or natural == dtypes.BOOL):
            return dtypes.INT64
        return natural if kind == dtypes.kind(natural) else dtypes.arithmetic(kind, self.wide)

    def _lifted(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self.least) if array.dtype.kind == "i" else self._widened(array)

    def _widened(self, array: np.ndarray) -> np.ndarray:
        """As in NumPy, no integer holds both uint64 and a signed one."""
        if dtypes.kind(array.dtype) == dtypes.INTEGER:
            return array.astype(self.long if np.can_cast(array.dtype, self.long) else dtypes.FLOAT64)
        return array.copy() if array.dtype == dtypes.BOOL else widened(array)

    def __call__(self, acc: np.ndarray, perturb: Perturb | None = None) -> np.ndarray:
        """The value at `acc`. `perturb` gets each operand of each floating operation, numbered, and may change it."""
        if self.function is None:
            return acc
        watched = _watched_type(self.least, self.long, perturb, self.integer_ufuncs, self.non_finite_ufuncs)
        arguments = [self._widened(value).view(watched) for value in (acc, *self.ds)]
        return np.broadcast_to(self._lifted(np.asarray(self.function(*arguments))), acc.shape)

    def balls(self, acc: Ball) -> list[Ball]:
        """Where the value may be, to first order, when the accumulator is anywhere in `acc`."""
        if self.function is None:
            return [acc]
        operands: list[int] = []

        def count(number: int, operand: np.ndarray) -> np.ndarray:
            operands.append(number)
            return operand

        value = widened(self(acc.centre, count))
        radius = np.where(np.isinf(acc.radius), np.inf, np.zeros(value.shape))

        def moved(*others: np.ndarray) -> np.ndarray:
            return np.max([_distance(widened(other), value) for other in others], axis=0)

        if np.any(acc.radius):
            for step in (acc.radius, 1j * acc.radius) if np.iscomplexobj(acc.centre) else (acc.radius,):
                # Zero is where the poles and the kinks are. Twice, since `_nudge` leaves exact operands alone,
                # and those are rounded after all once the sum has moved.
                nearest_zero = np.where(np.abs(acc.centre) <= acc.radius, 0, acc.centre)
                radius += 2 * moved(self(acc.centre - step), self(acc.centre + step), self(nearest_zero))
        # One operand at a time, so that the errors of large values that cancel are all counted.
        slack = _SLACK * roundoff(self.real)
        for number in operands:
            radius += moved(*(self(acc.centre, _nudge(number, sign * slack)) for sign in (-1, 1)))
        if dtypes.kind(value.dtype) >= dtypes.REAL:
            radius += slack * np.abs(finite_part(value)) + tiny(self.real)
        values = value, widened(self(acc.centre, self._within_range))
        # Which part of a complex product or function turns NaN, and which inf, depends on its formula.
        any_parts = acc.any_parts or not self.non_finite_ufuncs.issubset(_BY_PARTS)
        return [Ball(each, radius, any_parts) for each in values]

    def _within_range(self, _: int, operand: np.ndarray) -> np.ndarray:
        """Overflow and flush, as the epilogue's own width does."""
        narrow = operand.astype(dtypes.arithmetic(dtypes.kind(operand.dtype), self.wide))
        return np.where(np.isinf(narrow), narrow, np.where(np.abs(operand) < tiny(self.real), 0, operand))


def _truncated_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """Of integers. NumPy refuses a negative exponent, under which only 1 and -1 do not give 0."""
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, np.power(base, np.abs(exponent)))


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if np.iscomplexobj(a):
        parts = np.array([_distance(a.real, b.real), _distance(a.imag, b.imag)])
        return np.hypot(*np.where(np.isfinite(a) | np.isfinite(b), parts, finite_part(parts)))
    alike = (a == b) | (np.isnan(a) & np.isnan(b))
    gap = np.abs(a - b).astype(float)
    return np.where(alike, 0, np.where(np.isnan(gap), np.inf, gap))


def _nudge(chosen: int, by: float) -> Perturb:
    def perturb(number: int, operand: np.ndarray) -> np.ndarray:
        if number != chosen:
            return operand
        # What float32 holds was not rounded. Moving it would leave `d == 3` and `floor(d)` undecided.
        exact = operand == operand.astype(dtypes.arithmetic(dtypes.kind(operand.dtype), False))
        step = by + 1j * abs(by) if np.iscomplexobj(operand) else by
        return np.where(exact, operand, operand + finite_part(operand) * step)

    return perturb


def _watched_type(
    least: np.dtype,
    long: np.dtype,
    perturb: Perturb | None,
    integer_ufuncs: set[np.ufunc],
    non_finite_ufuncs: set[np.ufunc],
) -> type[np.ndarray]:
    """An array type that counts with bools as numbers of dtype `least`, and shows `perturb` its floating operands."""
    numbered = 0

    def plain(value: Any) -> Any:
        return np.asarray(value) if isinstance(value, np.ndarray) else value

    class Watched(np.ndarray):
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
            nonlocal numbered
            call = getattr(ufunc, method)
            operands = [plain(value) for value in inputs]
            if method == "__call__" and ufunc not in _ON_BOOLS:
                whole = long if ufunc in (np.floor_divide, np.remainder) else least
                operands = [np.asarray(v, whole) if np.result_type(v).kind in "bi" else v for v in operands]
                if ufunc is np.fabs:
                    call = np.absolute
                if ufunc is np.power and np.result_type(*operands) == dtypes.INT64:
                    call = _truncated_power
                if ufunc in (np.floor, np.ceil):  # float functions here, though NumPy leaves an integer alone
                    operands = [1.0 * operands[0]]
                kinds = {np.result_type(value).kind for value in operands}
                # An integer is rounded too, when it meets a float, a division or a float function.
                if perturb and (kinds & {"f", "c"} or call(*operands).dtype.kind == "f"):
                    floats = [np.asarray(v, complex if np.iscomplexobj(v) else float) for v in operands]
                    operands = [perturb(numbered + i, value) for i, value in enumerate(floats)]
                    numbered += len(operands)
            if "out" in options:
                options["out"] = tuple(map(plain, options["out"]))
            result = np.asarray(call(*operands, **options))
            if result.dtype.kind == "i":
                integer_ufuncs.add(ufunc)
            elif result.dtype.kind == "c" and not np.isfinite(result).all():
                non_finite_ufuncs.add(ufunc)
            return result.view(Watched)

        def __cupy_override_elementwise_kernel__(self, kernel: Any, *operands: Any) -> Any:
            if (name := cupy_operation(kernel.name)) is None:
                raise TypeError(f"an epilogue cannot use {kernel.name}; it can use what ckarray.epilogue has")
            return compute(name, *operands)

        def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
            result = super().__array_function__(func, types, args, kwargs)
            return result.view(Watched) if isinstance(result, np.ndarray) else result

    return Watched
