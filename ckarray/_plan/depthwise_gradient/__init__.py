"""The weight gradient of depthwise convolutions and very narrow groups (cuda_src/kernels/depthwise_gradient.cu)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..._problem.problems import Problem, Product
from .. import split
from ..arguments import Axes, Record, config_struct, index_type, launch, only
from ..family import MAX_BLOCKS, Config, Family, Fit
from ..grouped import GroupedLayer
from ..sink import Sink
from ..steps import Step
from ..target import Target
from ..workspace import Workspace
from . import cost
from .engines import ByFma, ByMma
from .tile import Engine, Gradient, Tile

_MOST_CHANNELS = 8  # of x, in a group
_MOST_PAIRS = 256  # of a group's channels, in and out
_MOST_STEP = 1 << 16  # of a stride or a dilation, which are compiled in


@dataclass(frozen=True)
class DepthwiseGradient(Tile, Config):
    route = "depthwise weight gradient"

    stages: int


class DepthwiseGradientFamily(Family[DepthwiseGradient]):
    has_many_kernels = True

    def __init__(self, gradient: Gradient, target: Target) -> None:
        self.gradient, self.target = gradient, target
        self._takes_mma = ByMma.applies(gradient, target)
        self._engines: dict[Tile, Engine] = {}  # each serves every count of stages

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not isinstance(problem, Product) or not (layer := GroupedLayer.of_gradient(problem)):
            return None
        is_narrow = layer.channels <= _MOST_CHANNELS and layer.channels * layer.filters <= _MOST_PAIRS
        step = max(max(window.stride, window.dilation) for window in layer.windows)
        return cls(Gradient(problem, layer), target) if is_narrow and step <= _MOST_STEP else None

    def configs(self) -> Iterator[DepthwiseGradient]:
        tiles = [*ByFma.tiles(self.gradient), *(ByMma.tiles(self.gradient) if self._takes_mma else ())]
        return (DepthwiseGradient(**vars(tile), stages=stages) for tile in dict.fromkeys(tiles) for stages in (1, 2))

    def fits(self, config: DepthwiseGradient) -> Iterator[Fit]:
        if config.by_mma and not self._takes_mma:
            return
        tile = Tile(config.channels, config.taps, config.sets, config.worker_tile, config.workers, config.by_mma)
        if not (engine := self._engines.get(tile)):
            engine = self._engines[tile] = (ByMma if tile.by_mma else ByFma)(self.gradient, tile)
        if not (engine.is_legal() and engine.blocks <= MAX_BLOCKS // 2):
            return
        if blocks_per_sm := engine.blocks_per_sm(config.stages, self.target):
            slots = blocks_per_sm * self.target.sms
            for splits in split.filling_split_counts(self.gradient.problem, engine.k_tiles, engine.blocks, slots):
                yield DepthwiseGradientFit(config, engine, self.target, blocks_per_sm, splits)


@dataclass
class DepthwiseGradientFit(Fit):
    config: DepthwiseGradient
    engine: Engine
    target: Target
    blocks_per_sm: int
    splits: int

    def cycles(self) -> float:
        kernel = cost.cycles(self.engine, self.config.stages, self.blocks_per_sm, self.splits, self.target)
        return kernel + split.reducer_cycles(self.engine.gradient.problem, self.splits, self.target)

    def steps(self, workspace: Workspace) -> list[Step]:
        config, engine, gradient = self.config, self.engine, self.engine.gradient
        sink, reduction = split.split_sink(gradient.problem, self.splits, workspace)
        block_axes, tile_axes = self._block_axes(), self._tile_axes()
        arguments: Record = {
            "x": engine.x.record(),
            "dy": engine.dy.record(),
            "k_tiles": engine.k_tiles,
            "splits": self.splits,
            "groups": gradient.groups,
            "filter_taps": [window.taps for window in gradient.windows],
            "block_axes": block_axes,
            "tile_axes": tile_axes,
            "result": sink.record(),
        }
        product = launch(
            "depthwise_gradient",
            self._source(sink, block_axes.rank, tile_axes.rank),
            arguments,
            blocks=self.splits * engine.blocks,
            threads=engine.threads,
            shared_bytes=engine.shared_bytes(config.stages),
            summary=f"{config.channels} channels a block, {math.prod(config.taps)} taps a worker",
        )
        return [product, *reduction]

    def _block_axes(self) -> Axes:
        config = self.config
        first_taps = [only(1 + axis, config.taps[axis] * config.sets[axis], 5) for axis in range(3)]
        steps = [*first_taps, only(4, config.channels, 5), only(0, 1, 5)]
        return Axes((self.splits, *self.engine.block_grid), steps, least_rank=2)

    def _tile_axes(self) -> Axes:
        engine = self.engine
        first_pixels = [
            [*only(1 + axis, side.extent * side.gap, 4), *only(axis, 1, 3)]
            for axis, side in enumerate(engine.dy.sides[:3])
        ]
        images = [only(0, source.view.strides[0], 7) for source in (engine.gradient.x, engine.gradient.dy)]
        return Axes(engine.tile_grid, [*first_pixels, *images], least_rank=3)

    def _source(self, sink: Sink, block_rank: int, tile_rank: int) -> str:
        config, engine, gradient = self.config, self.engine, self.engine.gradient
        views, windows = (gradient.x.view, gradient.dy.view, *sink.arrays), gradient.problem.windows
        overhang = 2 * max(side.extent * side.gap for side in engine.x.sides) + max(w.reach + w.left for w in windows)
        index = index_type(views, windows, overhang, config.stages * engine.k_tiles)
        source = config_struct(
            [engine.header],
            Index=index,
            Taps=config.taps,
            WorkerTile=engine.worker_tile,
            Sets=config.sets,
            Workers=config.workers,
            Strides=tuple(engine.strides),
            Dilations=tuple(engine.dilations),
            PixelSteps=gradient.pixel_steps,
            TapSteps=tuple(window.dilation for window in gradient.windows),
            threads=engine.threads,
            blocks_per_sm=self.blocks_per_sm,
            tile_channels=config.channels,
            channels=gradient.channels,
            filters=gradient.filters,
            stages=config.stages,
            flag_offset=engine.flag_offset(config.stages),
            two_levels=gradient.two_levels,
            conjugate_dy=gradient.problem.conjugate_w,
            block_rank=block_rank,
            tile_rank=tile_rank,
        )
        source += engine.x.declaration("XShape") + engine.dy.declaration("DyShape")
        return source + sink.declaration(index, 1)
