"""The kernel that fills and empties temporaries (cuda_src/kernels/copy_view.cu)."""

import math

from .._problem.views import View, memory_order, merge_axes
from .arguments import Axes, config_struct, index_type, launch
from .family import MAX_BLOCKS, ceil_div
from .steps import Address, Launch

_THREADS = 256


def copy(source: View, target: View, summary: str) -> Launch:
    """In the target's order, and in the widest units that both views are aligned for."""
    views = [view.arranged(memory_order(target)) for view in (source, target)]
    axes = merge_axes((*views[0].shape, source.dtype.itemsize), [(*view.strides, 1) for view in views])
    run = axes.pop()[0] if axes[-1][1] == (1, 1) else 1  # bytes that are adjacent in both
    starts = [start for view in views for start in (view.slot_alignment, view.offset)]
    unit = math.gcd(run, *starts, *(step for _, steps in axes for step in steps))
    lengths, steps = zip(*axes, (run // unit, (unit, unit)), strict=True)
    walk, units = Axes(lengths, [*zip(*steps, strict=True)]), math.prod(lengths)
    config = config_struct(["tile/axes.cuh"], Index=index_type(views, (), units), rank=walk.rank, unit_bytes=unit)
    return launch(
        "copy_view",
        config,
        {"source": Address.of(source), "target": Address.of(target), "units": units, "axes": walk},
        blocks=min(ceil_div(units, _THREADS), MAX_BLOCKS),
        threads=_THREADS,
        summary=f"{summary}, an extra pass over memory",
    )
