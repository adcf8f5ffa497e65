"""A tape as a graph: equal entries merged, unused ones dropped, and every value given a place where it would lie."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._problem import dtypes
from .._problem.problems import Problem, Product
from .._problem.views import VECTOR_BYTES, Shape, View, contiguous_strides
from ..epilogue._vocabulary import OPERATIONS
from .indexing import indexed_view, reshaped_view
from .reductions import unsliced

_MOST_MOVED = 16  # operations that a view goes ahead of. Each view makes them anew, so this bounds the time


class Entry(NamedTuple):
    """One value. What `details` holds follows `op`.

    input                an array of the call: its slot, its strides, its address modulo a vector's bytes, and the
                         first slot that has the same address
    number               which of the call's numbers
    a vocabulary's name  the dtypes that the operands are cast to
    astype               nothing. It also broadcasts its operand to `shape`
    view                 "transpose" and the axes, "index" and its parts, or "reshape"; in a graph, its place
    concatenate, stack   the axis
    call                 a `TracedCall`, the first of its numbers, and for a GEMM which operands it conjugates
    reduce               a `Reducing`
    empty                nothing: it has no elements, so nothing computes it
    indices              nothing: it is the second result of a call or a reduction
    """

    op: str
    inputs: tuple[int, ...]
    shape: Shape
    dtype: np.dtype
    details: Any = None

    @property
    def is_pointwise(self) -> bool:
        return self.op == "astype" or self.op in OPERATIONS

    @property
    def is_view_or_conj(self) -> bool:
        return self.op == "view" or (self.op == "conj" and self.dtype.kind == "c")

    @property
    def is_least(self) -> bool:
        return self.op == "reduce" and self.details.op == "least"


class Graph:
    """In `places`, a slot is the entry whose array it is. Each of `results` has a contiguous array to itself."""

    def __init__(self, tape: Sequence[tuple[Any, ...]], results: Sequence[int]) -> None:
        self.entries: list[Entry] = []
        self.places: list[View] = []
        self._known: dict[Entry, int] = {}
        # Of each pointwise value that has one user, its operations with those of its operands that are such.
        self._private: dict[int, int] = {}
        self._reordered: dict[int, int] = {}  # of each reshape that no strides can give, the array that it views
        used = Counter(results)
        for index in reversed(range(len(tape))):
            if index in used:
                used.update({*tape[index][1]})
        merged: dict[int, int] = {}
        plain: dict[int, tuple[int, bool]] = {}  # what `_unconjugated` has found
        # One sort serves all that are taken of a value, since the index that follows each fits a longer one too.
        sorts = [entry for index in used if (entry := Entry(*tape[index])).is_least]
        longest = {(entry.inputs, entry.details): entry.shape for entry in sorted(sorts, key=lambda entry: entry.shape)}
        for index in sorted(used):
            entry = Entry(*tape[index])
            inputs = [merged[each] for each in entry.inputs]
            if entry.is_least:
                entry = entry._replace(shape=longest[entry.inputs, entry.details])
            elif entry.op == "indices":
                entry = entry._replace(shape=self.entries[inputs[0]].shape)
            if entry.op == "call" and _is_gemm(entry.details[0].problem):
                operands = [self._unconjugated(tape, merged, plain, each) for each in entry.inputs[:2]]
                inputs[:2] = (value for value, _ in operands)
                entry = entry._replace(details=(*entry.details, *(is_conjugated for _, is_conjugated in operands)))
            entry, known = entry._replace(inputs=tuple(inputs)), len(self.entries)
            # A result is reshaped for nothing, and its work may share a kernel with other work of the old shape.
            may_move = entry.op == "view" and not (entry.details[0] == "reshape" and index in results)
            moved = self._viewed_first(inputs[0], entry) if may_move else None
            merged[index] = value = self._add(entry) if moved is None else moved
            if used[index] > 1 or (value < known and value not in inputs):
                self._private.pop(value, None)
        self.results: list[int] = []
        for result in results:
            self.results.append(self._owning(merged[result]))

    def _unconjugated(
        self, tape: Sequence[tuple[Any, ...]], merged: dict[int, int], known: dict[int, tuple[int, bool]], index: int
    ) -> tuple[int, bool]:
        """The value at `index` of the tape without the `conj`s among its views, and whether they conjugate it."""
        chain = []
        while index not in known and (entry := Entry(*tape[index])).is_view_or_conj:
            chain.append((index, entry))
            (index,) = entry.inputs
        value, is_conjugated = known.get(index, (merged[index], False))
        for index, entry in reversed(chain):
            if entry.op == "view":
                value = self._add(entry._replace(inputs=(value,)))
            is_conjugated ^= entry.op == "conj"
            known[index] = value, is_conjugated
        return value, is_conjugated

    def _viewed_first(self, value: int, view: Entry) -> int | None:
        """A view of pointwise work that has no other use, as that work on views, which need not be stored."""
        entry = self.entries[value]
        if value not in self._private or 0 in view.shape:
            return None
        inputs = []
        for each in entry.inputs:
            operand = self.entries[each]
            if operand.op == "number":
                inputs.append(each)
            elif operand.shape == entry.shape and (operand.is_pointwise or operand.op == "call"):
                if (found := self._viewed_first(each, view)) is None:
                    return None
                inputs.append(found)
            elif place := _viewed(self.places[each].broadcast_to(entry.shape), view):
                inputs.append(self._lying_at(place))
            else:
                return None
        return self._add(entry._replace(inputs=tuple(inputs), shape=view.shape))

    def _append(self, entry: Entry, place: View | None = None) -> int:
        self.places.append(place or View.contiguous(len(self.entries), entry.dtype, entry.shape))
        self.entries.append(entry)
        return len(self.entries) - 1

    def _copy(self, source: int, place: View | None = None) -> int:
        entry = self.entries[source]
        return self._append(Entry("astype", (source,), entry.shape, place.dtype if place else entry.dtype), place)

    def _add(self, entry: Entry) -> int:
        if entry not in self._known:
            self._known[entry] = self._new(entry)
        return self._known[entry]

    def _new(self, entry: Entry) -> int:
        op, inputs, shape, dtype, details = entry
        if op in ("sort", "argsort"):
            raise unsliced(op)
        if 0 in shape:
            return self._append(Entry("empty", (), shape, dtype))
        if _is_cast(entry) and (source := self.entries[inputs[0]]).op != "number" and source.dtype == dtype:
            return inputs[0]
        if op == "input":
            _, strides, address, _ = details
            alignment = math.gcd(address, VECTOR_BYTES)
            return self._append(entry, View(len(self.entries), dtype, shape, strides, slot_alignment=alignment))
        if op == "view":
            place = _viewed(self.places[inputs[0]], entry)
            return self._lying_at(place) if place else self._reshaped(self._copy(inputs[0]), shape)
        if op in ("concatenate", "stack"):
            return self._joined(entry)
        if entry.is_pointwise:
            first, *others = {each for each in inputs if self.entries[each].op != "number"} or inputs
            if not others and first in self._reordered and dtype.itemsize <= self.entries[first].dtype.itemsize:
                # The pass that copies for a reshape does this too.
                copy = self._reordered[first]
                inputs = tuple(copy if each == first else each for each in inputs)
                return self._reshaped(self._append(Entry(op, inputs, self.entries[copy].shape, dtype, details)), shape)
            operations = 1 + sum(self._private.get(each, 0) for each in inputs)
            if operations <= _MOST_MOVED:
                self._private[len(self.entries)] = operations
        return self._append(entry)

    def _reshaped(self, copy: int, shape: Shape) -> int:
        view = self._lying_at(View.contiguous(copy, self.entries[copy].dtype, shape))
        self._reordered[view] = copy
        return view

    def _lying_at(self, place: View) -> int:
        if _is_same(place, self.places[place.slot]):
            return place.slot
        entry = Entry("view", (place.slot,), place.shape, place.dtype, place)
        if entry not in self._known:
            self._known[entry] = self._append(entry, place)
        return self._known[entry]

    def _joined(self, entry: Entry) -> int:
        """Its inputs become copies of the pieces, each of which has its place within it."""
        whole, axis = View.contiguous(len(self.entries) + len(entry.inputs), entry.dtype, entry.shape), entry.details
        start, copies = 0, []
        for piece in entry.inputs:
            length = 1 if entry.op == "stack" else self.entries[piece].shape[axis]
            place = whole.cut(axis, slice(start, start + length))
            if entry.op == "stack":
                place = place.arranged(other for other in range(whole.ndim) if other != axis)
            copies.append(self._copy(piece, place))
            start += length
        return self._append(entry._replace(inputs=tuple(copies)), whole)

    def _owning(self, result: int) -> int:
        """The entry whose array is this result's, but perhaps for its shape."""
        place = self.places[result]
        dense = replace(place, strides=contiguous_strides(place.shape, place.dtype.itemsize), offset=0)
        is_whole = place.size == self.places[place.slot].size and _is_same(place, dense)
        is_free = self.entries[place.slot].op != "input" and place.slot not in self.results
        if is_whole and is_free:
            return place.slot
        # In the shape in which it is computed, one kernel can write both.
        is_computed = is_whole and self.entries[place.slot].op != "input"
        return self._copy(place.slot if is_computed else result)


def _viewed(place: View, view: Entry) -> View | None:
    """None for a reshape that needs a copy."""
    kind, *details = view.details
    if kind == "reshape":
        return reshaped_view(place, view.shape)
    return place.arranged(*details) if kind == "transpose" else indexed_view(place, *details)


def _is_cast(entry: Entry) -> bool:
    """Whether it does nothing to an operand of its own dtype."""
    if entry.op in ("conj", "real", "floor", "ceil"):
        return dtypes.kind(entry.dtype) <= (dtypes.INTEGER if entry.op in ("floor", "ceil") else dtypes.REAL)
    return entry.op in ("astype", "positive")


def _is_gemm(problem: Problem) -> bool:
    return isinstance(problem, Product) and not problem.windows


def _is_same(first: View, second: View) -> bool:
    """Whatever the strides along axes of length 1."""
    return first.broadcast_to(first.shape) == second.broadcast_to(second.shape)
