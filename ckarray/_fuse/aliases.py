"""Finds the arrays through which a function may write into an argument. Traced work would read that one too late.

Only the function's code can tell of such a write, so this finds the usual ones and proves nothing.
"""

import dis
import functools
import itertools
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from .._front.devices import DEVICE_OF
from .._problem.views import View
from .array import TracedArray

_WRITING_NAMES = {"at", "copyto", "fill", "fill_diagonal", "place", "put", "putmask", "set"}
_WRITING_KEYWORDS = {"out", "output"}
_INERT = {int, float, complex, bool, str, type(None), type, ModuleType, np.ndarray, np.ufunc, TracedArray}
_MOST_ITEMS = 16  # of a list, a tuple or a dict that is searched, since that takes time at every call


def exposed_arrays(function: Callable[..., Any], arguments: Iterable[Any]) -> list[Any]:
    """The GPU arrays that it holds, not counting its arguments. Empty unless it or a helper spells a write."""
    held, names, writes = _held(function)
    if not writes:
        return []
    arrays, seen = [], set()
    pending = [(value, False) for value in held] + [(value, True) for value in arguments]
    for value, is_argument in pending:
        if (kind := type(value)) in _INERT or (id(value), is_argument) in seen:
            continue
        seen.add((id(value), is_argument))
        if kind in (list, tuple, dict):
            items = value.values() if kind is dict else value
            pending += [(item, is_argument) for item in itertools.islice(items, _MOST_ITEMS)]
        elif kind in DEVICE_OF:
            arrays += [value] * (not is_argument)
        elif attributes := getattr(value, "__dict__", None):
            pending += [(attributes[name], False) for name in names if name in attributes]
    return arrays


def overlaps_any(array: Any, others: Iterable[Any]) -> bool:
    low, high = _span(array)
    return any(max(low, start) < min(high, stop) for start, stop in map(_span, others))


def _span(array: Any) -> tuple[int, int]:
    return View(0, array.dtype, array.shape, array.strides, DEVICE_OF[type(array)](array).address(array)).span


def _held(function: Any) -> tuple[list[Any], frozenset[str], bool]:
    """Of it and its helpers: the closures, defaults and globals, the names that they use, and whether one writes."""
    pending, held, names, writes, module = [function], [], frozenset[str](), False, None
    seen = set()
    for value in pending:
        if (kind := type(value)) in _INERT or id(value) in seen:
            continue
        seen.add(id(value))
        if kind is functools.partial:
            pending += value.func, *value.args, *value.keywords.values()
        elif kind is MethodType:
            pending += value.__func__, value.__self__
        elif kind is not FunctionType:
            held.append(value)
        elif "__wrapped__" in value.__dict__:
            pending.append(value.__wrapped__)
        elif value.__globals__ is (module := module or value.__globals__):
            own_names, own_writes = _read(value.__code__)
            names, writes = names | own_names, writes or own_writes
            pending += map(module.get, own_names)
            pending += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
            pending += map(_contents, value.__closure__ or ())
    return held, names, writes


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not bound yet
        return None


@functools.lru_cache(maxsize=1024)
def _read(code: CodeType) -> tuple[frozenset[str], bool]:
    """The names of its globals and attributes, and whether it spells a write. The functions inside it count too."""
    inner = [_read(each) for each in code.co_consts if type(each) is CodeType]
    names = frozenset(code.co_names).union(*(names for names, _ in inner))
    keywords = (name for each in code.co_consts if type(each) is tuple for name in each)
    calls_a_writer = not (_WRITING_NAMES.isdisjoint(names) and _WRITING_KEYWORDS.isdisjoint(keywords))
    return names, calls_a_writer or _assigns(code) or any(writes for _, writes in inner)


def _assigns(code: CodeType) -> bool:
    """To an item, or in place. `total += x` on a variable of its own is how traced arrays are summed, so not that."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            return True
        if step.opname == "BINARY_OP" and step.argrepr.endswith("="):
            target = following.argval[0] if type(following.argval) is tuple else following.argval
            if not following.opname.startswith("STORE_FAST") or target in parameters:
                return True
    return False
