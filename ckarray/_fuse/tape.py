"""The record of one call of a fused function. Every call traces afresh, so this is written for speed."""

import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from .._front import intake
from .._front.calls import Binding, cached, check_numbers, keep_for_graphs, options_key
from .._front.devices import DEVICE_OF, AnyDevice
from .._problem import dtypes
from .._problem.views import VECTOR_BYTES, Shape
from ..epilogue._trace import NUMBER_KINDS, as_number, small_power
from .array import TracedArray
from .promotion import typed
from .snapshots import Snapshot
from .traced_calls import traced_call

MAX_ENTRIES = 4096
_LAYOUT, _INDEX = operator.attrgetter("dtype", "shape"), operator.attrgetter("index")


class Tape:
    """The entries, and beside them the arrays and numbers that they count, which may change from call to call.

    An entry is a plain tuple with the fields of graph.py's `Entry`.
    """

    def __init__(self, device: AnyDevice, is_planned: bool) -> None:
        self.device, self._is_planned = device, is_planned
        self.entries: list[tuple[str, tuple[int, ...], Shape, np.dtype, Any]] = []
        self.arrays: list[Any] = []
        self.addresses: list[int] = []
        self.numbers: list[Any] = []
        self.copies: list[tuple[Snapshot, Any]] = []  # each with its memory
        self._first_slots: dict[int, int] = {}  # at each address
        self._constants: dict[int, tuple[Any, int]] = {}

    def add(self, op: str, inputs: tuple[int, ...], shape: Shape, dtype: np.dtype, details: Any = None) -> TracedArray:
        entries = self.entries
        if len(entries) >= MAX_ENTRIES:
            raise ValueError(
                f"a fused function has over {MAX_ENTRIES} arrays, numbers and operations, which is the limit"
            )
        entries.append((op, inputs, shape, dtype, details))
        return TracedArray(self, len(entries) - 1, shape, dtype)

    def value(self, index: int) -> TracedArray:
        return TracedArray(self, index, *self.entries[index][2:4])

    def input(self, name: str, array: Any, may_change: bool = False) -> TracedArray:
        device = DEVICE_OF[type(array)](array)
        if device is not self.device:
            raise TypeError(
                f"{name} is on {device.name}, but the fused function's first array is on {self.device.name}; "
                f"move it with cupy.asarray, while {self.device.name} is the current device"
            )
        dtype, strides, address = _supported(name, array.dtype), array.strides, device.address(array)
        if may_change and array.size:
            layout = device, dtype, array.shape, strides, math.gcd(address, VECTOR_BYTES)
            snapshot = cached((Snapshot, *layout), Snapshot, *layout)
            strides, address = snapshot.strides, self._copied(snapshot, address)
        slot = len(self.arrays)
        self.arrays.append(array)
        self.addresses.append(address)
        details = slot, strides, address % VECTOR_BYTES, self._first_slots.setdefault(address, slot)
        value = self.add("input", (), array.shape, dtype, details)
        value.is_borrowed = True
        return value

    def _copied(self, snapshot: Snapshot, address: int) -> int:
        if not self._is_planned and self.device.is_capturing():  # before the graph has a write into freed memory
            keep_for_graphs(snapshot, snapshot.nbytes)
        try:
            memory, address = snapshot.take(address)
        except MemoryError as error:
            error.add_note("A fused function copies an array at each use, unless that is one of its arguments.")
            raise
        self.copies.append((snapshot, memory))
        return address

    def number(self, number: Any, dtype: np.dtype) -> int:
        if type(number) is int and abs(number) > sys.float_info.max:
            raise ValueError(f"an int of {number.bit_length()} bits meets an array, and is too large for any dtype")
        if dtype.kind in "iu" and number not in _range(dtype):
            raise ValueError(
                f"the number {number} does not fit {dtype}, in which it meets an array; give it as a float"
            )
        self.entries.append(("number", (), (), dtype, len(self.numbers)))
        # A kernel takes a float32, and would round it a second time.
        self.numbers.append(float(np.float16(number)) if dtype.char == "e" else number)
        return len(self.entries) - 1

    def operand(self, value: Any) -> Any:
        """A traced array, or a Python number."""
        if type(value) is np.ndarray and not value.ndim:
            value = np.asarray(value, dtypes.supported("a number", value.dtype))[()]
        if isinstance(value, np.generic):
            dtype = _supported("a number", value.dtype)
            return TracedArray(self, self.number(as_number(value), dtype), (), dtype)
        number = as_number(value)
        return self.array_like("an operand", value) if number is None else number

    def array_like(self, name: str, value: Any) -> TracedArray:
        """As `numpy.asarray` takes it: a Python number has its default dtype."""
        if type(value) is TracedArray and value.tape is self:
            return value
        if type(value) in NUMBER_KINDS or isinstance(value, np.generic):
            return self.operand(np.asarray(value))
        if type(value) not in (list, tuple):
            return self.array(name, value)
        if self.device.is_capturing():
            raise TypeError(f"{name} is a list, whose upload a CUDA graph cannot record; use cupy.asarray beforehand")
        return self.input(name, self.device.upload(intake.from_list(name, value)))

    def array(self, name: str, value: Any, is_constant: bool = False) -> TracedArray:
        """A traced array, or one that the function closes over. Nothing can write into one that `is_constant`."""
        if type(value) is TracedArray:
            return value if value.tape is self else value.tape.refuse_stale()
        if is_constant and (found := self._constants.get(id(value))):
            return self.value(found[1])
        if not (type(value) in DEVICE_OF or isinstance(value, np.ndarray) or intake.is_on_gpu(value)):
            raise TypeError(
                f"{name} in a fused function must be a GPU array, not {type(value).__name__}; see cupy.asarray"
            )
        array = self.input(name, intake.as_array(name, value), may_change=not is_constant)
        if is_constant:
            self._constants[id(value)] = value, array.index  # kept, so that nothing else gets its id
        return array

    def record(self, name: str, operands: Sequence[Any], ufunc: np.ufunc | None = None) -> TracedArray:
        """One of the vocabulary's operations."""
        first, last = operands[0], operands[-1]
        # Most have one array, or two of one shape, so this saves time.
        if type(first) is type(last) is TracedArray and first.tape is last.tape is self:
            shape = first.shape
            if len(operands) == 1:
                loop, dtype = typed(name, ufunc, first.dtype)
                return self.add(name, (first.index,), shape, dtype, loop)
            if len(operands) == 2 and shape == last.shape:
                loop, dtype = typed(name, ufunc, first.dtype, last.dtype)
                return self.add(name, (first.index, last.index), shape, dtype, loop)
        values, types = [], []
        for given in operands:
            is_ready = given.tape is self if type(given) is TracedArray else type(given) in NUMBER_KINDS
            values.append(value := given if is_ready else self.operand(given))
            types.append(value.dtype if type(value) is TracedArray else NUMBER_KINDS[type(value)])
        loop, dtype = typed(name, ufunc, *types)
        shape = ()
        inputs: tuple[int, ...] = ()
        for value, cast in zip(values, loop, strict=True):
            if type(value) is TracedArray:
                inputs += (value.index,)
                shape = value.shape if not shape or shape == value.shape else _broadcast(shape, value.shape)
            else:
                inputs += (self.number(value, cast),)
        return self.add(name, inputs, shape, dtype, loop)

    def power(self, base: Any, exponent: Any) -> Any:
        if type(base) is TracedArray and type(exponent) in (int, float):
            _, dtype = typed("power", None, base.dtype, NUMBER_KINDS[type(exponent)])
            if exponent < 0 and dtype.kind in "iu":
                raise ValueError(f"{base.dtype} has no negative power; give the exponent as a float, {exponent:.1f}")
            if (found := small_power(base.astype(dtype, copy=False), exponent)) is not None:
                return found
        return self.record("power", (base, exponent))

    def call(self, binding: Binding, options: tuple[Any, ...] | None) -> Any:
        """One of ckarray's operations."""
        if binding.out is not None:
            raise TypeError("a call in a fused function cannot write into an array (out or output); take its result")
        request, arrays, numbers = binding.request, binding.arrays, binding.numbers
        uploads: dict[int, intake.Upload] = {}
        lists: tuple[int, ...] = ()
        for each in arrays:
            if type(each) is not TracedArray or each.tape is not self:
                arrays, uploads = self._operands(binding)
                lists = tuple([slot for slot, upload in uploads.items() if upload.dtype != upload.values.dtype])
                break
        if request.check_ends:
            request.check_ends(arrays[0], arrays[len(request.operands) - 1])
        call = traced_call(request, options or options_key(request), (*map(_LAYOUT, arrays),), binding.kinds, lists)
        for slot, upload in uploads.items():
            arrays[slot] = self.input("a list", binding.uploaded(slot, upload, self.device, call.stored_dtypes[slot]))
        details = call, len(self.numbers) if numbers else 0
        if numbers:
            check_numbers(call.numbers, numbers)
            self.numbers += numbers
        first = call.results[0]
        value = self.add("call", (*map(_INDEX, arrays),), first.shape, first.dtype, details)
        return (value, self.add("indices", (value.index,), first.shape, dtypes.INT64)) if call.results[1:] else value

    def _operands(self, binding: Binding) -> tuple[list[Any], dict[int, intake.Upload]]:
        """A call's arrays, each traced or among the uploads."""
        given, uploads = binding.arrays, dict[int, intake.Upload]()
        if not all(type(each) in DEVICE_OF and type(each) is not np.ndarray for each in given):
            given, uploads = self._gathered(binding)
        distinct = {id(each): each for each in given if type(each) is not intake.Upload}  # so that each is copied once
        traced = {key: self.array("an operand", each) for key, each in distinct.items()}
        return [traced.get(id(each), each) for each in given], uploads

    def _gathered(self, binding: Binding) -> tuple[list[Any], dict[int, intake.Upload]]:
        """As any call takes its lists and other libraries' arrays, with an empty array for each traced one."""
        given = binding.arrays
        stand_ins = [self.device.empty((0,), each.dtype) if type(each) is TracedArray else each for each in given]
        _, found = binding.gathered(stand_ins)
        uploads = {slot: each for slot, each in enumerate(found) if type(each) is intake.Upload}
        return [own if type(own) is TracedArray else each for own, each in zip(given, found, strict=True)], uploads

    def refuse(self, name: str) -> NoReturn:
        raise TypeError(f"a fused function cannot use {name} in this way; the guide to fuse lists what it can use")

    def refuse_stale(self) -> NoReturn:
        raise TypeError("a fused function uses a traced array that it kept from another call")


@functools.cache
def _supported(name: str, dtype: np.dtype) -> np.dtype:
    intake.refuse_foreign_order(name, dtype)
    return dtypes.supported(name, dtype)


@functools.cache
def _range(dtype: np.dtype) -> range:
    return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


@functools.lru_cache(maxsize=1024)
def _broadcast(first: Shape, second: Shape) -> Shape:
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        raise ValueError(f"shapes {first} and {second} meet in a fused function, and do not broadcast") from None
