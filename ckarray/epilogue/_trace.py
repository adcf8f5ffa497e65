"""Runs an epilogue on stand-in values and records what it does.

Every call traces its epilogue afresh, which takes microseconds. That is how a number that the function closes over
can change between calls: the graph holds its index and kind, and its value travels beside the graph.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._problem.dtypes import BOOL, COMPLEX, INTEGER, LOGICAL, REAL, is_supported, kind
from ._vocabulary import ALIASES, OPERATIONS, compute, cupy_operation

MAX_OPERATIONS = 512
NUMBER_KINDS = {bool: LOGICAL, int: INTEGER, float: REAL, complex: COMPLEX}
_PYTHON_TYPES = tuple(NUMBER_KINDS)

# Values are numbered: the accumulator, then ds, then one for each entry, ("number", kind) or (operation, *values).
Entry = tuple[Any, ...]


class Trace(NamedTuple):
    entries: tuple[Entry, ...]
    result: int
    numbers: tuple[Any, ...]  # one for each "number" entry


NO_EPILOGUE = Trace((), 0, ())


def as_number(value: Any) -> Any:
    """A Python or NumPy scalar as a Python number; `None` for anything else."""
    if type(value) in NUMBER_KINDS:
        return value
    if isinstance(value, np.generic):
        return _PYTHON_TYPES[kind(value.dtype)](value) if is_supported(value.dtype) else None
    return next((base(value) for base in _PYTHON_TYPES if isinstance(value, base)), None)


class _Tape:
    __slots__ = ("entries", "inputs", "numbers")

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.entries: list[Entry] = []
        self.numbers: list[Any] = []

    def index_of(self, value: Any) -> int:
        if type(value) is Traced:
            if value.tape is not self:
                raise TypeError("epilogue uses a traced value that it kept from another call")
            return value.index
        # NumPy turns its scalars into 0-d arrays before it hands an operation over.
        number = as_number(value[()] if type(value) is np.ndarray else value)
        if number is None:
            if hasattr(value, "shape") or isinstance(value, list):
                raise TypeError("epilogue closes over an array; pass the array in ds and take it as an argument")
            raise TypeError(f"epilogue must compute one value from its arguments and numbers, but gave {value!r}")
        self.numbers.append(number)
        self.entries.append(("number", NUMBER_KINDS[type(number)]))
        return self.inputs + len(self.entries) - 1

    def record(self, name: str, operands: tuple[Any, ...]) -> "Traced":
        entries = self.entries
        if len(entries) - len(self.numbers) >= MAX_OPERATIONS:
            raise ValueError(f"epilogue has more than {MAX_OPERATIONS} operations, which is the limit")
        entry: Entry = (name,)
        for operand in operands:
            entry += (operand.index if type(operand) is Traced and operand.tape is self else self.index_of(operand),)
        entries.append(entry)
        return Traced(self, self.inputs + len(entries) - 1)

    def power(self, base: Any, exponent: Any) -> "Traced":
        number = as_number(exponent)
        if isinstance(base, Traced) and (found := small_power(base, number)) is not None:
            return found
        return self.record("power", (base, float(number) if type(number) is int and number < 0 else exponent))

    def refuse(self, name: str) -> NoReturn:
        raise TypeError(
            f"an epilogue cannot use {name} in this way; it can use what ckarray.epilogue has, with no options"
        )


def _method(name: str) -> Callable[..., "Traced"]:
    return lambda *operands: operands[0].tape.record(name, operands)


def _reflected(name: str) -> Callable[..., "Traced"]:
    return lambda self, other: self.tape.record(name, (other, self))


def _refused(symbol: str) -> Callable[..., NoReturn]:
    return lambda self, *operands: self.tape.refuse(symbol)


class Traced:
    """What an epilogue gets in place of the accumulator and of each of `ds`."""

    __slots__ = ("index", "tape")

    def __init__(self, tape: Any, index: int) -> None:
        self.tape = tape  # an epilogue's, or a fused function's
        self.index = index

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _method("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _method("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _method("remainder"), _reflected("remainder")
    __and__, __rand__ = _method("logical_and"), _reflected("logical_and")
    __or__, __ror__ = _method("logical_or"), _reflected("logical_or")
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "abs", "logical_not"))
    __lt__, __le__, __gt__, __ge__ = map(_method, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]
    __rpow__ = _reflected("power")
    __xor__ = __rxor__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refused("^, << or >>")
    __round__ = _refused("round")
    conj = conjugate = _method("conj")
    real, imag = property(_method("real")), property(_method("imag"))

    def __pow__(self, exponent: Any) -> "Traced":
        return apply("power", self, exponent)

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> "Traced":
        if out is not None:  # cupy.clip always passes it
            self.tape.refuse("clip")
        return clip(self, min, max)

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        """cupy.where asks this of its condition."""
        if np.dtype(dtype) != BOOL:
            raise TypeError(f"a traced value in an epilogue has no .astype({dtype!r}), only to bool; use out_dtype")
        return self.tape.record("truth", (self,))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "an epilogue cannot branch on a traced value (if, and, or, max, min); "
            "use ep.where, & and |, ep.maximum or ep.minimum"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("a traced value in an epilogue is no Python number; use the functions in ckarray.epilogue")

    __int__ = __index__ = __complex__ = __float__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(
            f"a traced value in an epilogue has no .{name}; it has .real, .imag, .conj() and .clip()"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Traced":
        name = ALIASES.get(ufunc.__name__, ufunc.__name__)
        if name not in OPERATIONS or method != "__call__" or options:
            self.tape.refuse(ufunc.__name__)
        return apply(name, *operands)

    def __array_function__(self, function: Any, types: Any, operands: tuple[Any, ...], options: Any) -> "Traced":
        name = function.__name__
        if name == "clip":
            return clip(*operands, **{key.removeprefix("a_"): value for key, value in options.items()})
        if function is not getattr(np, name, None):  # such as numpy.emath.sqrt, whose dtype follows the values
            self.tape.refuse(f"{function.__module__}.{name}")
        if name not in OPERATIONS or len(operands) != OPERATIONS[name].arity or options:
            self.tape.refuse(name)
        return apply(name, *operands)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *operands: Any, **options: Any) -> "Traced":
        name = cupy_operation(kernel.name)
        if name is None or len(operands) != OPERATIONS[name].arity or options:
            return self.tape.refuse(kernel.name)
        return apply(name, *operands)

    def __cupy_get_ndarray__(self) -> NoReturn:
        raise TypeError(
            "a traced value in an epilogue cannot become a CuPy array; use the functions in ckarray.epilogue, "
            "and .real and .imag in place of cupy.real and cupy.imag"
        )


class UnsupportedError(TypeError, AttributeError):
    """A TypeError to the user, while `hasattr` still answers no."""


def apply(name: str, *operands: Any) -> Any:
    """Records the operation if an operand is traced, and otherwise computes it."""
    for operand in operands:
        if isinstance(operand, Traced):
            return operand.tape.power(*operands) if name == "power" else operand.tape.record(name, operands)
    return compute(name, *operands)


def small_power(base: Traced, number: Any) -> Any:
    """Compiles in the common exponents, for which pow() is slower and less exact. None for any other."""
    if type(number) is int and 2 <= number <= 4:
        square = base.tape.record("square", (base,))
        return square if number == 2 else square * (base if number == 3 else square)
    return base.tape.record("sqrt", (base,)) if type(number) is float and number == 0.5 else None


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def trace(epilogue: Callable[..., Any], count: int) -> Trace:
    """What `epilogue` does with the accumulator and `count` further arguments."""
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function of the accumulator and each of ds, not {epilogue!r}")
    tape = _Tape(1 + count)
    arguments = [Traced(tape, index) for index in range(1 + count)]
    if isinstance(epilogue, np.ufunc) and epilogue.nin != len(arguments):  # it would take a surplus one as its out
        raise _count_error(count, f"{epilogue.__name__} takes {epilogue.nin}")
    try:
        value = epilogue(*arguments)
    except TypeError:
        _check_signature(epilogue, count)
        raise
    result = value.index if type(value) is Traced and value.tape is tape else tape.index_of(value)
    return tuple.__new__(Trace, (tuple(tape.entries), result, tuple(tape.numbers)))  # in half the time of Trace()


def _check_signature(epilogue: Callable[..., Any], count: int) -> None:
    try:
        inspect.signature(epilogue).bind(*range(1 + count))
    except TypeError as mismatch:
        raise _count_error(count, str(mismatch)) from None
    except ValueError:  # a builtin with no signature: its own error stands
        pass


def _count_error(count: int, reason: str) -> TypeError:
    return TypeError(f"epilogue must take {1 + count} arguments, the accumulator and the {count} of ds: {reason}")
