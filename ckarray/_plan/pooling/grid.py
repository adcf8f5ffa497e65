"""The geometry that all pooling kernels are given (cuda_src/operand/pool_grid.cuh)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._problem import dtypes
from ..arguments import Axes, Record, boundary_names, config_struct, divisor, element_name, index_type, launch
from ..family import MAX_BLOCKS, ceil_div
from ..pool_pass import Pass, identity
from ..steps import Address, Launch

THREADS = 256
_ALWAYS_MOVING = 0b1111  # the offsets and the index, whose steps are seldom zero


class Stride(NamedTuple):
    """Steps of `outputs` each along an axis. Each also adds `extra` to the coordinate that the kernel defines."""

    axis: int | None
    outputs: int = 1
    extra: int = 0
    over_x: bool = False  # the steps count positions of a pooled axis, and move nothing but its start


def tiles(problem: Pass, lengths: Mapping[int | None, int]) -> list[Stride]:
    """The walk over tiles of these lengths, in x's order in memory."""
    order = sorted(range(problem.x.ndim), key=lambda axis: -abs(problem.x.strides[axis]))
    return [Stride(axis, lengths.get(axis, 1)) for axis in order]


def count(problem: Pass, stride: Stride) -> int:
    view = problem.x if stride.over_x else problem.out
    return 1 if stride.axis is None else ceil_div(view.shape[stride.axis], stride.outputs)


def _step(problem: Pass, stride: Stride) -> list[int]:
    """What one step adds to each coordinate of an origin."""
    axis, first = stride.axis, problem.batch_rank
    windows = (*enumerate(problem.windows, first), *enumerate(problem.divisors))
    starts = [window.stride * (a == axis) for a, window in windows if window]
    if axis is None or stride.over_x:
        return [0, 0, 0, 0, stride.extra, *(stride.outputs * (at + first == axis) for at in range(len(starts)))]
    x, ravel = (problem.x.strides[axis], problem.index_strides[axis]) if axis < first else (0, 0)
    steps = [x, problem.out.strides[axis], problem.results[-1].strides[axis], ravel, 0, *starts]
    return [stride.extra if at == 4 else step * stride.outputs for at, step in enumerate(steps)]


class Grid:
    """A kernel's config and arguments: a `Grid` whose items are `walk`, and then a `Step` for each of `steps`."""

    def __init__(
        self,
        problem: Pass,
        walk: Sequence[Stride],
        width: int,
        lanes: int | None,
        least_rank: int = 1,
        **steps: Stride | list[Stride],
    ) -> None:
        x, out, indices, reduction = problem.x, problem.out, problem.results[-1], problem.reduction
        divisors = [window for window in problem.divisors if window]
        counts = [count(problem, stride) for stride in walk]
        origins = Axes(counts, [*zip(*(_step(problem, stride) for stride in walk), strict=True)], least_rank=least_rank)
        taps = 4 * problem.taps, problem.fixed_divisor * math.prod(window.taps for window in divisors)
        index = index_type((x.without_broadcast(), *problem.results), [*problem.windows, *divisors], *taps)
        self.items = math.prod(counts)
        self.config: dict[str, Any] = {
            "Index": dtypes.INT64 if reduction.integer == dtypes.INT64 else index,
            "Element": reduction.element,
            "Partial": f"ScaledSquares<{element_name(reduction.value)}>" if reduction.scaled else reduction.value,
            "Accumulator": reduction.accumulator,
            "Note": reduction.integer,
            "Out": reduction.value if problem.gives_partials else out.dtype,
            "Boundaries": boundary_names(problem.windows),
            "op": f"Op::{reduction.op}",
            "noted": reduction.has_integer,
            "skip_nan": reduction.skip_nan,
            "takes_cells": problem.takes_partials,
            "gives_cells": problem.gives_partials,
            "tallies": len(divisors),
            "dilated": any(window.dilation > 1 for window in divisors),
            "width": width,
            "out_holds_vectors": width == 1 or (lanes is not None and out.holds_vectors(lanes, width)),
            "indices_hold_vectors": width == 1 or (lanes is not None and indices.holds_vectors(lanes, width)),
            "may_read_anywhere": x.size > 0,
            "item_rank": origins.rank,
        }
        grid: Record = {
            "x": Address.of(x),
            "out": Address.of(out),
            "indices": Address.of(indices),
            "items": self.items,
            "origins": origins,
            "windows": [_window(problem, axis) for axis in range(-len(problem.windows), 0)],
            "certain_taps": problem.fixed_divisor,
            "tallied": [
                {"taps": w.taps, "begin": w.left, "end": w.left + w.length, "dilation": divisor(w.dilation)}
                for w in divisors or [identity(1)]
            ],
        }
        self.arguments: Record = {"grid": grid}
        for name, strides in steps.items():
            each = [_step(problem, stride) for stride in (strides if isinstance(strides, list) else [strides])]
            moving = sum(any(by) << bit for bit, by in enumerate(zip(*each, strict=True)))
            self.config[f"{name}_moves"] = _ALWAYS_MOVING | moving
            self.arguments[name] = each

    def guard(self, axis: int) -> None:
        """For a kernel whose last tile reads past the end of a window's axis."""
        names = list(self.config["Boundaries"])
        names[axis] = names[axis].replace("none", "constant")
        self.config["Boundaries"] = tuple(names)

    def source(self, **config: Any) -> str:
        return config_struct(["operand/window.cuh", "tile/reduction.cuh"], **self.config | config)

    def launch(self, name: str, summary: str, item_threads: int = 1, **config: Any) -> Launch:
        """Of a kernel whose blocks loop over the items."""
        blocks = min(ceil_div(self.items * item_threads, THREADS), MAX_BLOCKS)
        return launch(name, self.source(**config), self.arguments, blocks=blocks, threads=THREADS, summary=summary)


def _window(problem: Pass, axis: int) -> Record:
    window = problem.windows[axis]
    return {
        **{name: getattr(window, name) for name in ("length", "taps", "outputs", "left", "right")},
        "step": problem.x.strides[axis],
        "ravel_step": problem.index_strides[axis],
        "stride": divisor(window.stride),
        "dilation": divisor(window.dilation),
    }
