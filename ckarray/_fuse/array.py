"""What a fused function gets in place of each GPU array: NumPy's array, as far as it can be traced."""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._front.intake import TracedOperand
from .._problem import dtypes
from .._problem.views import Shape
from ..epilogue._trace import Traced, UnsupportedError
from ..epilogue._vocabulary import ALIASES, OPERATIONS, cupy_operation, cupy_ufunc
from . import functions, indexing, reductions

_HASHABLE = (np.dtype, str, type)
_supported = functools.lru_cache(256, typed=True)(functools.partial(dtypes.supported, "astype's dtype"))
_limits = functools.cache(lambda dtype: (np.iinfo(dtype).min, np.iinfo(dtype).max))


def _in_place(function: Callable[[Any, Any], Any], symbol: str) -> Callable[..., "TracedArray"]:
    def method(self: "TracedArray", other: Any) -> "TracedArray":
        if self.is_borrowed:
            raise TypeError(f"a fused function cannot write into an argument or a view of one, as {symbol} would")
        value = function(self, other)
        if value.shape != self.shape:
            raise ValueError(f"{symbol} gives shape {value.shape}, which does not fit its array's {self.shape}")
        if dtypes.kind(value.dtype) > dtypes.kind(self.dtype) or (value.dtype.kind, self.dtype.kind) == ("i", "u"):
            raise TypeError(f"{symbol} gives {value.dtype}, which is of another kind than its array's {self.dtype}")
        self.index = value.astype(self.dtype, copy=False).index
        self._forget_others()
        return self

    return method


class _Overwritten:
    """Stands in for the tape of an array whose view or base has changed. NumPy sees that, or not, by the layout."""

    def __getattr__(self, name: str) -> NoReturn:
        raise TypeError(
            "a fused function uses an array whose view or base it has since changed; take views after the change"
        )


def _refuse_out(name: str) -> NoReturn:
    raise TypeError(
        f"{name} in a fused function cannot write into out, nor in place into an array that is not traced; "
        "take its result, as in total = total + x"
    )


def _fixed(name: str, remedy: str) -> Any:
    def refuse(self: "TracedArray", value: Any) -> NoReturn:
        raise TypeError(f"a fused function cannot assign to an array's .{name}; use {remedy}")

    return property(operator.attrgetter(f"_{name}"), refuse)


class TracedArray(Traced, TracedOperand):
    __slots__ = ("__weakref__", "_dtype", "_shape", "_sharing", "is_borrowed")
    shape: Shape = _fixed("shape", "reshape")
    dtype: np.dtype = _fixed("dtype", "astype")

    def __init__(self, tape: Any, index: int, shape: Shape, dtype: np.dtype) -> None:
        self.tape, self.index, self._shape, self._dtype = tape, index, shape, dtype
        self.is_borrowed = False  # its memory is not the function's own
        self._sharing: list[weakref.ref[TracedArray]] | None = None  # all that lie in its memory, if any other does

    def __repr__(self) -> str:
        return f"<traced array of {self.dtype} and shape {self.shape}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no len()")
        return self.shape[0]

    def __iter__(self) -> Iterator["TracedArray"]:
        return map(self.__getitem__, range(len(self)))

    @property
    def is_computed(self) -> bool:
        return self.tape.entries[self.index][0] not in ("input", "view")

    def concrete(self, name: str) -> Any:
        op, *_, details = self.tape.entries[self.index]
        if op != "input":
            raise TypeError(f"{name} is read on the host, so a fused function cannot compute it; pass it as it is")
        return self.tape.arrays[details[0]]

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> "TracedArray":  # type: ignore[override]
        """Nothing that can be traced tells one `order` from another."""
        if dtype is not self.dtype:
            dtype = _supported(dtype) if isinstance(dtype, _HASHABLE) else dtypes.supported("astype's dtype", dtype)
        return self if dtype == self.dtype and not copy else self.tape.add("astype", (self.index,), self.shape, dtype)

    def copy(self, order: str = "C") -> "TracedArray":
        return self.astype(self.dtype)

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> Any:
        if self.dtype.kind in "iu":  # NumPy lets a bound lie outside the dtype's range
            least, most = _limits(self.dtype)
            min = least if type(min) is int and min < least else min
            max = most if type(max) is int and max > most else max
        return self.copy() if min is None and max is None else super().clip(min, max, out)

    def conj(self) -> "TracedArray":
        return self.tape.record("conj", (self,)) if self.dtype.kind == "c" else self

    conjugate = conj

    @property
    def real(self) -> "TracedArray":
        return self.lent(self.tape.record("real", (self,))) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> "TracedArray":
        return self.lent(self.tape.record("imag", (self,)))

    def lent(self, view: "TracedArray") -> "TracedArray":
        """Marks an array that in NumPy would share this one's memory."""
        self._sharing = self._sharing or [weakref.ref(self)]
        self._sharing.append(weakref.ref(view))
        view.is_borrowed, view._sharing = self.is_borrowed, self._sharing
        return view

    def _forget_others(self) -> None:
        for reference in self._sharing or ():
            if (other := reference()) is not None and other is not self:
                other.tape = _Overwritten()
        self._sharing = None

    def _view(self, shape: Shape, *details: Any) -> "TracedArray":
        return self.lent(self.tape.add("view", (self.index,), shape, self.dtype, details))

    def transpose(self, *axes: Any) -> "TracedArray":
        given = axes[0] if len(axes) == 1 and (axes[0] is None or np.iterable(axes[0])) else axes or None
        if given is None:
            return self.T
        if len(order := indexing.axes_of(given, self.ndim)) != self.ndim:
            raise ValueError(f"transpose needs an axis for each of shape {self.shape}, not {given}")
        return self._transposed(order)

    def _transposed(self, order: Shape) -> "TracedArray":
        return self._view((*map(self.shape.__getitem__, order),), "transpose", order)

    @property
    def T(self) -> "TracedArray":
        shape = self.shape
        return self._view(shape[::-1], "transpose", (*reversed(range(len(shape))),))

    def swapaxes(self, axis1: int, axis2: int) -> "TracedArray":
        order = [*range(self.ndim)]
        first, second = normalize_axis_index(axis1, len(order)), normalize_axis_index(axis2, len(order))
        order[first], order[second] = second, first
        return self._transposed((*order,))

    @property
    def mT(self) -> "TracedArray":
        return self.swapaxes(-2, -1)

    def reshape(self, *shape: Any, order: str = "C", copy: None = None) -> "TracedArray":
        if order != "C" or copy is not None:
            self.tape.refuse("reshape")
        lengths = shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape
        return self._view(indexing.reshaped(self.shape, tuple(map(operator.index, lengths))), "reshape")

    def ravel(self, order: str = "C") -> "TracedArray":
        return self.reshape(-1) if order == "C" else self.tape.refuse("ravel")

    def __getitem__(self, key: Any) -> "TracedArray":
        shape, parts = indexing.indexed(self.shape, key)
        if reductions.is_long_sort(self):
            return self.lent(reductions.indexed_sort(self, shape, parts))
        return self._view(shape, "index", parts)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("a fused function cannot assign to part of an array; use where or concatenate")

    def __matmul__(self, other: Any) -> "TracedArray":
        return functions.matmul(self, other)

    def __rmatmul__(self, other: Any) -> "TracedArray":
        return functions.matmul(other, self)

    __iadd__, __isub__ = _in_place(operator.add, "+="), _in_place(operator.sub, "-=")
    __imul__, __itruediv__ = _in_place(operator.mul, "*="), _in_place(operator.truediv, "/=")
    __ifloordiv__, __imod__ = _in_place(operator.floordiv, "//="), _in_place(operator.mod, "%=")
    __iand__, __ior__ = _in_place(operator.and_, "&="), _in_place(operator.or_, "|=")
    __ipow__, __imatmul__ = _in_place(operator.pow, "**="), _in_place(operator.matmul, "@=")

    sum, mean, var, std = reductions.sum, reductions.mean, reductions.var, reductions.std
    min, max, argmin, argmax = reductions.min, reductions.max, reductions.argmin, reductions.argmax
    any, all, argsort = reductions.any, reductions.all, reductions.argsort

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a fused function cannot branch on an array's value (if, and, or, max, min); "
            "use where, & and |, maximum or minimum"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("an array in a fused function has no value yet, so it cannot become a Python number")

    __int__ = __index__ = __complex__ = __float__

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("an array in a fused function has no values yet; the guide to fuse lists what can take it")

    __cupy_get_ndarray__ = __array__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(
            f"a fused function cannot use an array's .{name}; the guide to fuse lists what it can use"
        )

    def _elementwise(self, called: str, name: str | None, ufunc: Any, operands: Any, has_options: bool) -> Any:
        if name not in OPERATIONS or has_options or len(operands) != OPERATIONS[name].arity:
            self.tape.refuse(called)
        return self.tape.power(*operands) if name == "power" else self.tape.record(name, operands, ufunc)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name, has_options = ufunc.__name__, method != "__call__" or bool(options)
        if "out" in options:
            _refuse_out(name)
        if ufunc is np.matmul and not has_options:
            return functions.matmul(*operands)
        return self._elementwise(name, ALIASES.get(name, name), ufunc, operands, has_options)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *operands: Any, **options: Any) -> Any:
        name = kernel.name
        if "out" in options or len(operands) > kernel.nin:
            _refuse_out(name)
        return self._elementwise(name, cupy_operation(name), cupy_ufunc(name), operands, bool(options))

    def __array_function__(self, function: Any, types: Any, operands: tuple[Any, ...], options: Any) -> Any:
        if function.__name__ in functions.BY_NAME:
            return functions.called(function.__name__, self.tape, operands, options)
        return super().__array_function__(function, types, operands, options)
