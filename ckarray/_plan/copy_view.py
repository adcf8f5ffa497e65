"""The kernel that fills and empties temporaries (cuda_src/kernels/copy_view.cu)."""

import math
from dataclasses import replace
from typing import NamedTuple

from .._problem.dtypes import UINT8
from .._problem.views import VECTOR_BYTES, View, memory_order, merge_axes
from .arguments import Axes, config_struct, index_type, launch
from .family import MAX_BLOCKS, ceil_div
from .steps import Address, Launch

_THREADS = 256
_IN_FLIGHT = 4  # vectors that a thread loads at once


class Conversion(NamedTuple):
    """Into a temporary of another dtype, whose lines have room for their last vector."""

    source: View
    target: View

    def launch(self) -> Launch:
        source, target = _in_lines(self.source, self.target)
        summary = f"converts an operand from {source.dtype} to {target.dtype}"
        return _launch(source, target, max(target.alignment(-1) // target.dtype.itemsize, 1), summary)


def copy(source: View, target: View, summary: str) -> Launch:
    """Bit for bit, in the widest vectors that both views are aligned for."""
    views = _in_lines(_as_bytes(source), _as_bytes(target), [*memory_order(target), target.ndim])
    if any(not view.is_dense(-1) for view in views):
        return _launch(*views, 1, summary)
    width = math.gcd(VECTOR_BYTES, views[0].shape[-1], *(view.alignment(-1) for view in views))
    return _launch(*views, width, summary)


def _as_bytes(view: View) -> View:
    return replace(view, dtype=UINT8, shape=(*view.shape, view.dtype.itemsize), strides=(*view.strides, 1))


def _in_lines(source: View, target: View, order: list[int] | None = None) -> tuple[View, View]:
    """With the fewest axes that walk both, in the target's order. The last runs along a line."""
    source, target = (view.arranged(order or memory_order(target)) for view in (source, target))
    shape, steps = zip(*merge_axes(target.shape, [source.strides, target.strides]), strict=True)
    source_strides, target_strides = zip(*steps, strict=True)
    return replace(source, shape=shape, strides=source_strides), replace(target, shape=shape, strides=target_strides)


def _launch(source: View, target: View, width: int, summary: str) -> Launch:
    *lines, length = target.shape
    steps = [(*view.strides[:-1], width * view.strides[-1]) for view in (source, target)]
    lengths = *lines, ceil_div(length, width)
    walk, vectors = Axes(lengths, [*steps, (*[0] * len(lines), width)], merge=False), math.prod(lengths)
    config = config_struct(
        ["tile/axes.cuh", "tile/numbers.cuh"],
        Index=index_type((source, target), (), vectors, source.span[1] - source.span[0] + abs(steps[0][-1])),
        From=source.dtype,
        To=target.dtype,
        width=width,
        loads_vectors=width == 1 or source.holds_vectors(-1, width),
        in_flight=_IN_FLIGHT,
        rank=walk.rank,
    )
    return launch(
        "copy_view",
        config,
        {
            "source": Address.of(source),
            "target": Address.of(target),
            "vectors": vectors,
            "line_length": length,
            "line_step": source.strides[-1],
            "axes": walk,
        },
        blocks=min(ceil_div(vectors, _THREADS * _IN_FLIGHT), MAX_BLOCKS),
        threads=_THREADS,
        summary=f"{summary}, an extra pass over memory",
    )
