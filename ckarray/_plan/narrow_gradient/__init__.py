"""The weight gradient of narrow groups and narrow layers on mma.sync (cuda_src/kernels/narrow_gradient.cu)."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ..._problem.dtypes import FLOAT64
from ..._problem.problems import Problem, Product
from ..._problem.views import VECTOR_BYTES, Shape, View
from .. import split
from ..arguments import Axes, Record, config_struct, index_type, launch, only
from ..family import MAX_BLOCKS, Family, Fit, ceil_div, round_up
from ..grouped import GroupedLayer
from ..schemes import Scheme, warp_scheme_of
from ..sink import Sink
from ..steps import Step
from ..target import Target
from ..vector_tile import extents_record
from ..workspace import Workspace
from . import cost
from .tile import THREADS, WARPS, Accumulators, NarrowGradient, Shifts, Stage, moved_axes

_LEAST_DEPTH = 64  # of the smallest K tile
_MOST_WIDTH = 96  # of the channels or the filters, whichever are fewer; a wider layer is a GEMM's work
_MOST_MERGED = 24  # channels or filters, whichever are fewer: past that, merging fills no vector that was idle
_MOST_REGISTERS = 216  # by the estimate; the compiler spills before it reaches 255
_CHANNEL_TILES = (4, 8, 16, 32, 48, 64, 96, 128)
# Of bundles, rows and columns.
_WARP_GRIDS = [grid for grid in itertools.product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4)) if math.prod(grid) <= WARPS]
_FITTED_CONFIGS = 6  # the best by a rough estimate
_FITTED_K_TILES = 3
_DOUBLES = Scheme("float64", (FLOAT64,), FLOAT64)


class NarrowGradientFamily(Family[NarrowGradient]):
    has_many_kernels = True

    def __init__(self, problem: Product, layer: GroupedLayer, scheme: Scheme, target: Target) -> None:
        self.problem, self.layer, self.scheme, self.target = problem, layer, scheme, target
        channels = _channel_tiles(layer.channels, VECTOR_BYTES // layer.x.dtype.itemsize, layer.groups)
        self._cuts = [*itertools.product(channels, _channel_tiles(layer.filters, 8, layer.groups))]
        self._moved_axes = moved_axes(layer)
        self._shifts: dict[int, Shifts] = {}
        # Slicing on the way in is not worth giving up asynchronous copies.
        self._may_hold_slices = scheme.slices > 1 and not (layer.x.is_dense(-1) and layer.y.is_dense(-1))

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not (target.has_mma and isinstance(problem, Product) and _takes(problem)):
            return None
        is_double = target.is_hopper and problem.x.dtype == problem.w.dtype == problem.accumulator == FLOAT64
        scheme = _DOUBLES if is_double else warp_scheme_of(problem)
        return cls(problem, layer, scheme, target) if scheme and (layer := GroupedLayer.of_gradient(problem)) else None

    def configs(self) -> Iterator[NarrowGradient]:
        found = map(self._accumulators, self._every_config())
        legal = [each for each in found if each.registers() <= _MOST_REGISTERS]
        legal.sort(key=lambda each: cost.rough_cycles(each, self.target))
        for holds_slices in False, True:
            for config in [each.config for each in legal if each.config.holds_slices == holds_slices][:_FITTED_CONFIGS]:
                yield from (replace(config, stages=stages) for stages in (1, 2))

    def _accumulators(self, config: NarrowGradient) -> Accumulators:
        if (taps := config.column_taps) not in self._shifts:
            self._shifts[taps] = Shifts(self.layer, self._moved_axes[taps])
        return Accumulators(config, self._shifts[taps], self.scheme)

    def _every_config(self) -> Iterator[NarrowGradient]:
        groups, whole = self.layer.groups, (self.layer.channels, self.layer.filters)
        merging = [(count, *whole) for count in (2, 4, 8) if count < 2 * groups and count * min(whole) <= _MOST_MERGED]
        for merged, channels, filters in [(1, *cut) for cut in self._cuts] + merging:
            available = ceil_div(groups, merged) if (channels, filters) == whole else 1
            for (bundles, rows, columns), taps in itertools.product(_WARP_GRIDS, sorted(self._moved_axes)):
                if bundles < 2 * available and 8 * (columns - 1) < taps * merged * filters:
                    for holds_slices in (False, True)[: 1 + self._may_hold_slices]:
                        yield NarrowGradient(merged, channels, filters, bundles, rows, columns, 1, taps, holds_slices)

    def fits(self, config: NarrowGradient) -> Iterator[Fit]:
        problem, layer, target, cut = self.problem, self.layer, self.target, (config.channels, config.filters)
        if cut != (layer.channels, layer.filters) and (config.merged * config.bundles > 1 or cut not in self._cuts):
            return
        if config.column_taps not in self._moved_axes or (config.holds_slices and not self._may_hold_slices):
            return
        if (accumulators := self._accumulators(config)).registers() > _MOST_REGISTERS:
            return
        stages = (Stage(accumulators, pixels) for pixels in accumulators.k_tiles(target))
        fitting = ((stage, blocks) for stage in stages if (blocks := stage.blocks_per_sm(stage.shared_bytes, target)))
        for stage, blocks_per_sm in itertools.islice(fitting, _FITTED_K_TILES):
            slots = blocks_per_sm * target.sms
            for splits in split.filling_split_counts(problem, stage.k_tiles, accumulators.blocks, slots):
                yield NarrowGradientFit(config, problem, target, stage, blocks_per_sm, splits)


@dataclass
class NarrowGradientFit(Fit):
    config: NarrowGradient
    problem: Product
    target: Target
    stage: Stage
    blocks_per_sm: int
    splits: int

    def cycles(self) -> float:
        kernel = cost.cycles(self.stage, self.blocks_per_sm, self.splits, self.target)
        return kernel + split.reducer_cycles(self.problem, self.splits, self.target)

    def steps(self, workspace: Workspace) -> list[Step]:
        config, problem, accumulators, stage = self.config, self.problem, self.stage.accumulators, self.stage
        sink, reduction = split.split_sink(problem, self.splits, workspace)
        counts = problem.depth, stage.k_tiles + 2 * self.splits
        index = index_type(
            (problem.x, problem.w, *sink.arrays), (*problem.windows, *stage.x.windows, *stage.dy.windows), *counts
        )
        source = stage.x.declaration("XShape") + stage.dy.declaration("DyShape") + accumulators.scheme.declaration()
        source += config_struct(
            [],
            Index=index,
            taps=accumulators.layer.taps,
            row_taps=accumulators.shifts.row_taps,
            column_taps=config.column_taps,
            merged=config.merged,
            stages=config.stages,
            row_tiles=accumulators.row_tiles,
            column_tiles=accumulators.column_tiles,
            row_warps=config.row_warps,
            column_warps=config.column_warps,
            slices=accumulators.slices,
            blocks_per_sm=stage.blocks_per_sm(0, self.target),  # shared bytes vary within a kernel
        )
        pixels = "x".join(map(str, stage.x.outputs))
        product = launch(
            "narrow_gradient",
            source + sink.declaration(index, problem.columns if problem.columns <= 2 else 4),
            self._arguments(sink),
            blocks=self.splits * accumulators.blocks,
            threads=THREADS,
            shared_bytes=stage.shared_bytes,
            summary=f"{config.column_taps} column taps, K tile {pixels}, {config.stages} stages, split {self.splits}",
        )
        return [product, *reduction]

    def _arguments(self, sink: Sink) -> Record:
        config, layer, stage = self.config, self.stage.accumulators.layer, self.stage
        firsts = 1, config.bundles * config.merged, config.channels, config.filters
        block_steps = [only(axis, step, 4) for axis, step in enumerate(firsts)]
        return {
            "x": stage.x.record(),
            "dy": stage.dy.record(),
            "k_tiles": stage.k_tiles,
            "splits": self.splits,
            "groups": layer.groups,
            "channels": layer.channels,
            "filters": layer.filters,
            "steps": stage.steps,
            # Asynchronous copies need time to land.
            "late_step": stage.steps // 3 if stage.is_asynchronous and config.stages > 1 else stage.steps,
            "x_start": stage.table_bytes,
            "dy_start": stage.table_bytes + stage.x.nbytes,
            "stage_bytes": stage.nbytes,
            "lasting_start": stage.lasting_start,
            "block_axes": Axes((self.splits, *stage.accumulators.block_grid), block_steps, merge=False),
            "tile_axes": stage.x.grid_axes(),
            "pixels": extents_record(stage.x.outputs),
            "filter_taps": extents_record(tuple(window.taps for window in layer.windows)),
            "row_taps": extents_record(tuple(window.taps for window in stage.x.windows)),
            "column_taps": extents_record(tuple(window.taps for window in stage.dy.windows)),
            "strides": [window.stride for window in layer.windows],
            "dilations": [window.dilation for window in layer.windows],
            "shifts": [window.dilation for window in stage.dy.windows],
            "result": sink.record(),
        }


def _takes(problem: Product) -> bool:
    """A weight gradient's x has the layer's channels as rows."""
    if not (problem.windows and problem.has_gradient_shape):
        return False
    channels = problem.x.shape[1]
    return (
        problem.depth >= _LEAST_DEPTH
        and (channels > 1 or problem.columns > 2 or _has_odd_rows(problem.x) or _has_odd_rows(problem.w))
        and min(channels, problem.columns) <= _MOST_WIDTH
        and problem.batches * channels * ceil_div(problem.columns, 8) <= MAX_BLOCKS
    )


def _has_odd_rows(view: View) -> bool:
    """Of 16-bit planes, which the depthwise kernel would copy an element at a time."""
    return view.dtype.itemsize == 2 and view.is_dense(-2) and view.alignment(-2) == 2


def _channel_tiles(count: int, least: int, groups: int) -> Shape:
    """A group's channels or filters, and even cuts of them in multiples of `least` that stay within the group."""
    cuts = {round_up(ceil_div(count, ceil_div(count, most)), least) for most in _CHANNEL_TILES if least <= most < count}
    whole = {count} if count <= _CHANNEL_TILES[-1] else set()
    return tuple(whole | {cut for cut in cuts if groups == 1 or count % cut == 0})
