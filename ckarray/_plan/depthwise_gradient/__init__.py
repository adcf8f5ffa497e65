"""The weight gradient of depthwise convolutions and very narrow groups (cuda_src/kernels/depthwise_gradient.cu)."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

from ..._problem.problems import Problem, Product
from .. import split
from ..arguments import Axes, config_struct, index_type, only
from ..family import MAX_BLOCKS, Config, Varied
from ..steps import Argument, Kernel, Launch, Step
from ..target import Target
from ..workspace import Workspace
from .cost import Cost
from .engines import ByMma, tiling_of, tilings
from .tiling import Gradient, Tile, Tiling, by_channel

_MOST_CHANNELS = 8  # of x, in a group
_MOST_PAIRS = 256  # of a group's channels, in and out
_LEAST_TERMS = 4  # of a sum, for each tap: a product with fewer is no weight gradient
_FEW_TILES = 16
_MOST_STEP = 1 << 16  # of a stride or a dilation, which are compiled in


def _gradient(problem: Problem) -> Gradient | None:
    if not (isinstance(problem, Product) and problem.windows and problem.batch_rank == 1 and problem.x.size):
        return None
    channels, taps = problem.x.shape[1], problem.pixels
    if problem.fill or channels > _MOST_CHANNELS or channels * problem.columns > _MOST_PAIRS:
        return None
    if problem.depth < _LEAST_TERMS * taps or max(max(w.stride, w.dilation) for w in problem.windows) > _MOST_STEP:
        return None
    x, dy = by_channel(problem.x), by_channel(problem.w)
    return Gradient(problem, x, dy) if x and dy else None


@dataclass(frozen=True)
class DepthwiseGradient(Tile, Varied):
    route = "depthwise weight gradient"
    is_gradient = True

    stages: int
    parts: int
    estimate: float = field(compare=False, repr=False)

    @staticmethod
    def every(problem: Problem, target: Target) -> Iterator[Varied]:
        return candidates(problem, target)

    def refitted(self, problem: Product, target: Target) -> Iterator[Config]:
        gradient = _gradient(problem)
        assert gradient
        tile = Tile(self.slab, self.taps, self.sets, self.patch, self.workers, self.by_mma)
        if self.by_mma and not (ByMma.applies(gradient, target) and self.slab % ByMma.width(gradient) == 0):
            return
        if (tiling := tiling_of(gradient, tile)).is_legal:
            yield from (config for config in _split(gradient, [tiling], target) if config.stages == self.stages)

    def cycles(self, problem: Product, target: Target) -> float:
        return self.estimate

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        gradient = _gradient(problem)
        assert gradient
        tiling, x, dy = tiling_of(gradient, self), gradient.x.view, gradient.dy.view
        output, reduction = split.split_output(problem, self.parts, workspace)
        first_taps = [only(1 + axis, self.taps[axis] * self.sets[axis], 5) for axis in range(3)]
        block_axes = Axes(
            (self.parts, *tiling.block_grid), [*first_taps, only(4, self.slab, 5), only(0, 1, 5)], least_rank=2
        )
        first_pixels = [only(1 + axis, tiling.patch[axis] * self.workers[axis], 4) for axis in range(3)]
        tile_axes = Axes(
            tiling.tile_grid, [*first_pixels, only(0, x.strides[0], 4), only(0, dy.strides[0], 4)], least_rank=3
        )
        overhang = 2 * max(side.extent * side.gap for side in tiling.x.sides) + max(
            window.reach + window.left for window in problem.windows
        )
        index = index_type((x, dy, *output.arrays), problem.windows, overhang, self.stages * tiling.tiles)
        _, taps, strides, dilations, *_ = zip(*gradient.axes, strict=True)
        config = config_struct(
            [tiling.header],
            Index=index,
            Taps=self.taps,
            Patch=tiling.patch,
            Sets=self.sets,
            Workers=self.workers,
            Strides=tuple(tiling.strides),
            Dilations=tuple(tiling.dilations),
            PixelSteps=strides,
            TapSteps=dilations,
            threads=tiling.threads,
            resident=tiling.resident(self.stages, target),
            slab=self.slab,
            channels=gradient.channels,
            filters=gradient.filters,
            stages=self.stages,
            flag_offset=tiling.flag_offset(self.stages),
            in_blocks=gradient.in_blocks,
            conjugate_dy=problem.conjugate_w,
            block_rank=block_axes.rank,
            tile_rank=tile_axes.rank,
        )
        config += tiling.x.declaration("XShape", tiling.threads) + tiling.dy.declaration("DyShape", tiling.threads)
        arguments: list[Argument] = [*tiling.x.arguments(), *tiling.dy.arguments(), tiling.tiles, self.parts]
        arguments += [gradient.groups, *taps, *block_axes.words, *tile_axes.words]
        launch = Launch(
            Kernel("depthwise_gradient", config + output.declaration(index, 1)),
            blocks=self.parts * tiling.blocks,
            threads=tiling.threads,
            arguments=(*arguments, *output.arguments()),
            shared_bytes=tiling.shared_bytes(self.stages),
            summary=f"{self.slab} channels a block, {math.prod(self.taps)} taps a worker",
        )
        return [launch, *reduction]


def _split(gradient: Gradient, found: Iterable[Tiling], target: Target) -> Iterator[DepthwiseGradient]:
    """Each tiling with each count of stages that fits, and its best split."""
    product = gradient.problem
    reducing = cache(lambda parts: split.reducer_cycles(product, parts, target))

    @cache
    def splits(tiles: int, blocks: int, slots: int) -> list[int]:
        """Those that fill the card, and none, which spares a small job the reducer."""
        counts = split.split_counts(product, tiles, blocks, slots)
        return [n for n in counts if 3 * n * blocks > slots or n == max(counts) or (n == 1 and tiles < _FEW_TILES)]

    for tiling in found:
        depths = (2, 3) if tiling.x.is_asynchronous or tiling.dy.is_asynchronous else (2,)
        fitting = {stages: resident for stages in (1, *depths) if (resident := tiling.resident(stages, target))}
        if not fitting or tiling.blocks > MAX_BLOCKS // 2:
            continue
        cost = Cost(tiling, target)
        for stages, resident in fitting.items():
            estimate, parts = min(
                (cost.cycles(stages, resident, parts) + reducing(parts), parts)
                for parts in splits(tiling.tiles, tiling.blocks, resident * target.sms)
            )
            yield DepthwiseGradient(**vars(tiling.tile), stages=stages, parts=parts, estimate=estimate)


def candidates(problem: Problem, target: Target) -> Iterator[Varied]:
    if gradient := _gradient(problem):
        yield from _split(gradient, tilings(gradient, target), target)
