"""What kernels are told: compile-time constants as a config struct, and the rest as a record of named arguments."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._problem.dtypes import BOOL, DEVICE_NAMES, INT32, INT64
from .._problem.problems import Window
from .._problem.views import View, merge_axes
from .steps import MAP_ALIGNMENT_WORDS, Kernel, LateArgument, Launch, TensorMap, word_count

INDEX_LIMIT = (1 << 31) - (1 << 20)  # leaves room for a tile that hangs over the end


def element_name(dtype: np.dtype) -> str:
    """The C++ type of an array's elements."""
    return "Bool" if dtype == BOOL else DEVICE_NAMES[dtype]


def _literal(value: Any) -> str:
    if isinstance(value, int):
        return str(value).lower()
    if isinstance(value, np.dtype):
        return element_name(value)
    if isinstance(value, tuple):
        return f"Sequence<{', '.join(map(_literal, value))}>"
    return str(value)


def config_struct(includes: Sequence[str], struct: str = "Config", /, **fields: Any) -> str:
    """A capitalised name is a type: a dtype, or a tuple of constants. A string is an enumerator's name."""
    values = [value if type(value) in (int, bool) else _literal(value) for value in fields.values()]
    return _struct_text((*includes,), struct, (*fields,), *values)


@functools.lru_cache(maxsize=1024, typed=True)  # so that 1 and True stay apart
def _struct_text(includes: tuple[str, ...], struct: str, names: tuple[str, ...], *values: Any) -> str:
    lines = [f'#include "{header}"' for header in includes]
    lines.append(f"struct {struct} {{")
    for name, value in zip(names, values, strict=True):
        lines.append(f"  {'using' if name[0].isupper() else 'static constexpr auto'} {name} = {_literal(value)};")
    return "\n".join(["#pragma once", *lines, "};", ""])


def boundary_names(windows: Iterable[Window], always: bool = False) -> tuple[str, ...]:
    """An axis whose padding is not read goes unchecked, unless the kernel must check `always`."""
    return tuple(f"Boundary::{window.boundary if always or window.reads_padding else 'none'}" for window in windows)


def index_type(views: Iterable[View], windows: Iterable[Window] = (), *counts: int) -> np.dtype:
    """int32 if every count, position and byte offset fits it."""
    sizes = [*counts]
    for view in views:
        low, high = view.span
        sizes += view.size, high - low
    for w in windows:
        sizes.append(2 * w.length + abs(w.left) + w.right + w.stride + w.span)
    return INT32 if max(sizes) < INDEX_LIMIT else INT64


def divisor(value: int) -> list[int]:
    """A `Divisor`: its value, then the multiplier and the shift that divide any i32 by it."""
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    return [value, multiplier | shift << 32]


_BY_ONE = divisor(1)


def constant(value: complex, dtype: np.dtype) -> list[int]:
    """A `Number` whose value is known when the call is planned."""
    words = np.zeros(-(-dtype.itemsize // 8), INT64)
    words.view(dtype)[0] = value
    return words.tolist()


def tile_order(down: int, across: int, band: int, batches: int, splits: int, k_tiles: int) -> "Record":
    """A `TileOrder` over batches of `down` × `across` tiles, in bands of at most `band` rows of them."""
    band = min(band, down)
    return {
        "tiles": splits * batches * down * across,
        "whole_bands": down // band,
        "band_height": divisor(band),
        "last_band_height": divisor(down % band or band),
        "k_tiles": k_tiles,
        "split_k_tiles": -(-k_tiles // splits),
        "batch_tiles": divisor(down * across),
        "band_tiles": divisor(band * across),
        "batches": divisor(batches),
    }


class Axes:
    """An `Axes` struct that walks `lengths` in C order. `steps` has, for each offset, its step along each axis.

    The rank is compiled in. With a `least_rank`, a length that happens to be 1 does not make another kernel.
    """

    def __init__(
        self, lengths: Sequence[int], steps: Sequence[Sequence[int]], merge: bool = True, least_rank: int = 1
    ) -> None:
        merged = merge_axes(lengths, steps) if merge else [*zip(lengths, zip(*steps, strict=True), strict=True)]
        self.rank = max(len(merged), least_rank)
        self.words = [*_BY_ONE, *[0] * len(steps)] * (self.rank - len(merged))
        for length, moves in merged:
            self.words += divisor(length) if length > 1 else _BY_ONE
            self.words += moves


def only(axis: int, step: int, rank: int) -> list[int]:
    """Steps for an offset that follows one axis."""
    return [step * (other == axis) for other in range(rank)]


# A C++ struct by its fields' names, in their order. A list is an array, or the words of a `Divisor` or a `Number`.
Record: TypeAlias = "dict[str, Field]"
Field: TypeAlias = "int | LateArgument | Axes | Record | Sequence[Field]"


class _Layout:
    """A record's words. Its `outline` holds no value, so all sizes share the offsets that are made of that."""

    def __init__(self, record: Record) -> None:
        self.words: list[int] = []
        self.late: list[tuple[int, LateArgument]] = []
        self.outline: list[Any] = []  # of each field: its name or index, its first word, its own fields, and None
        self._last_tensor_map = -1
        self._add(record.items())

    def _add(self, fields: Iterable[tuple[str | int, Any]]) -> None:
        words, outline, start = self.words, self.outline, len(self.words)
        for name, field in fields:
            kind, place = type(field), len(words)
            outline += name, place
            if kind is int:
                words.append(field)
            elif kind is dict:
                self._add(field.items())
            elif kind is Axes:
                words += field.words
            elif kind is not list and isinstance(field, LateArgument):
                self.late.append((place, field))
                words += [0] * word_count(field)
                self._last_tensor_map = place if kind is TensorMap else self._last_tensor_map
            elif isinstance(field, int):
                words.append(field)
            elif {*map(type, field)} == {int}:
                words += field
            else:
                self._add(enumerate(field))
            outline.append(None)
        if self._last_tensor_map >= start:  # its alignment pads the struct
            words += [0] * (-len(words) % MAP_ALIGNMENT_WORDS)


@functools.lru_cache(maxsize=512)
def _kernel(name: str, config: str, outline: tuple[Any, ...], words: int) -> Kernel:
    offsets, path, entries = [], list[str](), iter(outline)
    for entry in entries:
        if entry is None:
            path.pop()
        elif isinstance(entry, int):
            path.append(f"[{entry}]")
            next(entries)
        else:
            path.append(f".{entry}" if path else entry)
            offsets.append(("".join(path), 8 * next(entries)))
    return Kernel(name, config, (*offsets, ("", 8 * words)))


def record_bytes(record: Record) -> int:
    return 8 * len(_Layout(record).words)


def launch(
    name: str, config: str, arguments: Record, *, blocks: int, threads: int, shared_bytes: int = 0, summary: str
) -> Launch:
    """Of cuda_src/kernels/<name>.cu. The compiler checks each of `arguments` against the kernel's `Arguments`."""
    layout = _Layout(arguments)
    kernel = _kernel(name, config, tuple(layout.outline), len(layout.words))
    return Launch(kernel, blocks, threads, tuple(layout.words), shared_bytes, summary, tuple(layout.late))
