"""The readings of arguments, and the steps, that all the recipes share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from .._dropin.steps import Step, step
from .._front.calls import cached
from .._front.fused import Epilogue
from .._front.pool import pool
from .._fuse import Trace
from .._problem.geometry import MAX_RANK
from ._translation import Recipe

T = TypeVar("T")
_BOUNDARIES = {"grid-constant": "constant", "grid-mirror": "reflect", "grid-wrap": "wrap"}


def boundary(mode: str) -> str:
    return _BOUNDARIES.get(mode, str(mode))


def axes_of(axes: Any, ndim: int) -> list[int]:
    """In the order given, which is the order in which SciPy filters them."""
    return [*range(ndim)] if axes is None else [int(axis) % ndim for axis in (axes if np.iterable(axes) else [axes])]


def each(value: Any, count: int) -> list[Any]:
    return [*value] if np.iterable(value) and not isinstance(value, str) else [value] * count


def along_window(value: Any, axes: Sequence[int], ndim: int) -> list[Any]:
    """One for each axis of a window that is given whole. SciPy lays those along `axes` in ascending order."""
    values = each(value, len(axes))
    return values if len(axes) == ndim else [values[axes.index(axis)] for axis in sorted(axes)]


def origins_of(origin: Any, axes: Sequence[int], ndim: int) -> list[int]:
    return [*map(int, along_window(origin, axes, ndim))]


def mirrored(origin: Any, shape: Sequence[int]) -> list[int]:
    """The origins of a window that has been reversed."""
    return [-int(value) - 1 + int(n) % 2 for value, n in zip(each(origin, len(shape)), shape, strict=True)]


def in_groups(axes: Sequence[T]) -> list[Sequence[T]]:
    """As few calls as can take these axes, and as even."""
    count = -(-len(axes) // MAX_RANK)
    return [axes[len(axes) * at // count : len(axes) * (at + 1) // count] for at in range(count)]


def copying(source: np.dtype, result: np.dtype, epilogue: Epilogue | None = None, ds: int = 0) -> Step:
    """A filter with no axes."""
    op, wraps = "sum" if source.kind == "c" else "max", epilogue is not None or not np.can_cast(source, result)
    return step(pool, 1, op=op, axes=-1, dtype=result, wraps=wraps, epilogue=epilogue, ds=ds)


def chained(steps: Sequence[Recipe]) -> Recipe:
    """Each takes the result of the one before. Only the last gets `ds` and `out`, so either may be the input."""
    *earlier, last = steps

    def run(x: Any, ds: tuple[Any, ...] = (), out: Any = None) -> Any:
        for each in earlier:
            x = each(x)
        return last(x, ds=ds, out=out)

    return run if earlier else last


def fused(function: Callable[[Any], Any], in_steps: Recipe) -> Recipe:
    """`function` as `fuse` runs it. That cannot write into `out` or lend a graph its workspace, and `in_steps` can."""

    def run(x: Any, out: Any) -> Any:
        if out is not None:
            return in_steps(x, out=out)
        if (trace := Trace(function, (x,), {}, may_write=False)).tape is None:
            return function(x)
        job = cached(trace.key, trace.new_job)
        return in_steps(x, out=None) if job.workspace_bytes and job.device.is_capturing() else trace.run(job)

    return run
