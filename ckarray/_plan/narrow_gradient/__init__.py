"""The weight gradient of narrow groups and narrow layers on mma.sync (cuda_src/kernels/narrow_gradient.cu)."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..._problem.problems import Problem, Product
from ..._problem.views import VECTOR_BYTES, Shape
from .. import split
from ..arguments import Axes, Record, config_struct, index_type, launch, only
from ..family import MAX_BLOCKS, Family, Fit, ceil_div, round_up
from ..grouped import GroupedLayer
from ..schemes import Scheme, warp_scheme_of
from ..sink import Sink
from ..steps import Step
from ..target import Target
from ..vector_tile import extents_record, output_tile
from ..workspace import Workspace
from . import cost
from .tile import THREADS, WARPS, Accumulators, NarrowGradient, Stage

_LEAST_DEPTH = 64  # of the smallest K tile
_MOST_WIDTH = 96  # of the channels or the filters, whichever are fewer; a wider layer is a GEMM's work
_MOST_MERGED = 24  # channels or filters, whichever are fewer: past that, merging fills no vector that was idle
_MOST_REGISTERS = 216  # by the estimate; the compiler spills before it reaches 255
_CHANNEL_TILES = (4, 8, 16, 32, 48, 64, 96, 128)
_K_TILE_PIXELS = (64, 128, 256, 512, 1024, 2048)
_FITTED_CONFIGS = 8  # the best by a rough estimate


class NarrowGradientFamily(Family[NarrowGradient]):
    has_many_kernels = True

    def __init__(self, problem: Product, layer: GroupedLayer, scheme: Scheme, target: Target) -> None:
        self.problem, self.layer, self.scheme, self.target = problem, layer, scheme, target
        channels = _channel_tiles(layer.channels, VECTOR_BYTES // layer.x.dtype.itemsize, layer.groups)
        self._cuts = [*itertools.product(channels, _channel_tiles(layer.filters, 8, layer.groups))]
        row_pixels = 1 if layer.x.is_dense(-1) else 16
        self._k_tiles = dict.fromkeys(output_tile(layer.windows, pixels, row_pixels) for pixels in _K_TILE_PIXELS)

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not (target.has_mma and isinstance(problem, Product) and _takes(problem)):
            return None
        scheme = warp_scheme_of(problem)
        return cls(problem, layer, scheme, target) if scheme and (layer := GroupedLayer.of_gradient(problem)) else None

    def configs(self) -> Iterator[NarrowGradient]:
        found = (Accumulators(config, self.layer, self.scheme) for config in self._every_config())
        legal = [each for each in found if each.registers() <= _MOST_REGISTERS]
        legal.sort(key=lambda each: cost.rough_cycles(each, self.target))
        return (each.config for each in legal[:_FITTED_CONFIGS])

    def _every_config(self) -> Iterator[NarrowGradient]:
        groups, whole = self.layer.groups, (self.layer.channels, self.layer.filters)
        merging = [(count, *whole) for count in (2, 4, 8) if count < 2 * groups and count * min(whole) <= _MOST_MERGED]
        for merged, channels, filters in [(1, *cut) for cut in self._cuts] + merging:
            available = ceil_div(groups, merged) if (channels, filters) == whole else 1
            for bundles, rows, columns in itertools.product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4)):
                if (
                    bundles * rows * columns <= WARPS
                    and bundles < 2 * available
                    and 8 * (columns - 1) < merged * filters
                ):
                    yield NarrowGradient(merged, channels, filters, bundles, rows, columns)

    def fits(self, config: NarrowGradient) -> Iterator[Fit]:
        problem, layer, target, cut = self.problem, self.layer, self.target, (config.channels, config.filters)
        if cut != (layer.channels, layer.filters) and (config.merged * config.bundles > 1 or cut not in self._cuts):
            return
        if (accumulators := Accumulators(config, layer, self.scheme)).registers() > _MOST_REGISTERS:
            return
        for pixels in self._k_tiles:
            stage = Stage(accumulators, pixels)
            single, double = (stage.blocks_per_sm(stage.shared_bytes(stages), target) for stages in (1, 2))
            if not single:
                return
            stages = 2 if double == single else 1  # another block hides more than a second stage does
            for splits in split.filling_split_counts(problem, stage.k_tiles, accumulators.blocks, single * target.sms):
                yield NarrowGradientFit(config, problem, target, stage, stages, single, splits)


@dataclass
class NarrowGradientFit(Fit):
    config: NarrowGradient
    problem: Product
    target: Target
    stage: Stage
    stages: int
    blocks_per_sm: int
    splits: int

    def cycles(self) -> float:
        kernel = cost.cycles(self.stage, self.stages, self.blocks_per_sm, self.splits, self.target)
        return kernel + split.reducer_cycles(self.problem, self.splits, self.target)

    def steps(self, workspace: Workspace) -> list[Step]:
        config, problem, accumulators, stage = self.config, self.problem, self.stage.accumulators, self.stage
        sink, reduction = split.split_sink(problem, self.splits, workspace)
        counts = problem.depth, stage.k_tiles + self.stages * self.splits
        index = index_type((problem.x, problem.w, *sink.arrays), (*problem.windows, *stage.x.windows), *counts)
        source = stage.x.declaration("XShape") + stage.dy.declaration("DyShape") + accumulators.scheme.declaration()
        source += config_struct(
            [],
            Index=index,
            taps=accumulators.layer.taps,
            merged=config.merged,
            row_tiles=accumulators.row_tiles,
            column_tiles=accumulators.column_tiles,
            row_warps=config.row_warps,
            column_warps=config.column_warps,
            slices=accumulators.slices,
            blocks_per_sm=stage.blocks_per_sm(0, self.target),  # shared bytes vary within a kernel
        )
        product = launch(
            "narrow_gradient",
            source + sink.declaration(index, problem.columns if problem.columns <= 2 else 4),
            self._arguments(sink),
            blocks=self.splits * accumulators.blocks,
            threads=THREADS,
            shared_bytes=stage.shared_bytes(self.stages),
            summary=f"K tile {'x'.join(map(str, stage.x.outputs))}, {self.stages} stages, split {self.splits}",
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
            "stages": self.stages,
            "dy_start": stage.x.nbytes,
            "table_start": stage.table_start,
            "stage_bytes": stage.nbytes,
            "block_axes": Axes((self.splits, *stage.accumulators.block_grid), block_steps, merge=False),
            "tile_axes": stage.x.grid_axes(),
            "filter_taps": extents_record(tuple(window.taps for window in layer.windows)),
            "strides": [window.stride for window in layer.windows],
            "dilations": [window.dilation for window in layer.windows],
            "result": sink.record(),
        }


def _takes(problem: Product) -> bool:
    """A weight gradient's x has the layer's channels as rows."""
    if not (problem.windows and problem.has_gradient_shape):
        return False
    channels = problem.x.shape[1]
    return (
        problem.depth >= _LEAST_DEPTH
        and (channels > 1 or problem.columns > 2)
        and min(channels, problem.columns) <= _MOST_WIDTH
        and problem.batches * channels * ceil_div(problem.columns, 8) <= MAX_BLOCKS
    )


def _channel_tiles(count: int, least: int, groups: int) -> Shape:
    """A group's channels or filters, and even cuts of them in multiples of `least` that stay within the group."""
    cuts = {round_up(ceil_div(count, ceil_div(count, most)), least) for most in _CHANNEL_TILES if least <= most < count}
    whole = {count} if count <= _CHANNEL_TILES[-1] else set()
    return tuple(whole | {cut for cut in cuts if groups == 1 or count % cut == 0})
