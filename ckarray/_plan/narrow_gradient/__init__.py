"""The weight gradient of narrow groups and narrow layers on mma.sync (cuda_src/kernels/narrow_gradient.cu)."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ..._problem import dtypes
from ..._problem.problems import Problem, Product
from ..._problem.views import Shape
from .. import cells, split
from ..arguments import Axes, boundary_names, config_struct, index_type, only
from ..family import MAX_BLOCKS, Config, Varied, ceil_div
from ..gather import gather
from ..steps import Argument, Kernel, Launch, Step
from ..target import Target
from ..workspace import Workspace
from . import cost
from .tiling import THREADS, Layer, Layout, Tiling, layer_of, layouts, tiling_of

_LEAST_TERMS = 64  # from here on three TF32 products are about as accurate as a chain of multiply-adds
_MOST_WIDTH = 96  # of the channels or the filters, whichever are fewer; a wider layer is a GEMM's work
_PIXELS = (64, 128, 256, 512, 1024, 2048)  # of a box
_LAYOUTS = 8  # that are scored in full


@dataclass(frozen=True)
class NarrowGradient(Varied):
    route = "narrow weight gradient, tensor cores"
    is_gradient = True

    layout: Layout
    box: Shape
    stages: int
    parts: int

    def _tiling(self, problem: Product, target: Target) -> Tiling:
        return tiling_of(layer_of(problem.x, problem.w, problem.windows), self.layout, self.box, self.stages, target)

    @staticmethod
    def every(problem: Problem, target: Target) -> Iterator[Varied]:
        return candidates(problem, target)

    def refitted(self, problem: Product, target: Target) -> Iterator[Config]:
        layer = layer_of(problem.x, problem.w, problem.windows)
        assert layer
        return _boxed(problem, layer, [self.layout], target)

    def cycles(self, problem: Product, target: Target) -> float:
        kernel = cost.cycles(self._tiling(problem, target), self.parts, target)
        return kernel + split.reducer_cycles(problem, self.parts, target)

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        tiling, layout, rank = self._tiling(problem, target), self.layout, len(self.box)
        layer, (output, reduction) = tiling.layer, split.split_output(problem, self.parts, workspace)
        firsts = 1, layout.bundles * layout.merged, layout.channels, layout.filters
        block_axes = Axes(
            (self.parts, *layout.jobs(layer)), [only(axis, step, 4) for axis, step in enumerate(firsts)], merge=False
        )
        box_axes = Axes(tiling.grid, [only(axis, step, rank) for axis, step in enumerate(self.box)], merge=False)
        counts = problem.depth, tiling.boxes + self.stages * self.parts
        index = index_type((problem.x, problem.w, *output.arrays), layer.windows, *counts)
        ranks, operands = gather(problem, merge=False)
        row_tiles, column_tiles = layout.warp_tiles(layer)
        config = tiling.x.declaration("XShape") + tiling.dy.declaration("DyShape")
        config += config_struct(
            [],
            Index=index,
            Boundaries=boundary_names(problem.windows),
            taps=layer.taps,
            row_tiles=row_tiles,
            column_tiles=column_tiles,
            resident=tiling.register_blocks,
            block_rank=block_axes.rank,
            box_rank=box_axes.rank,
            **{name: getattr(layout, name) for name in ("merged", "row_warps", "column_warps", "slices")},
            **ranks,
        )
        arguments: list[Argument] = [*tiling.x.arguments(), *tiling.dy.arguments()]
        arguments += [tiling.boxes, self.parts, layer.groups, layer.channels, layer.filters]
        arguments += [self.stages, tiling.x.nbytes, tiling.table_start, tiling.stage_bytes]
        arguments += [*block_axes.words, *box_axes.words, *cells.box_words(tuple(each.taps for each in layer.windows))]
        arguments += [*(each.stride for each in layer.windows), *(each.dilation for each in layer.windows)]
        arguments += [problem.rows, problem.columns, *operands] if layer.is_tf32 else [0]
        launch = Launch(
            Kernel("narrow_gradient", config + output.declaration(index, layer.filters if layer.filters <= 2 else 4)),
            blocks=self.parts * tiling.jobs,
            threads=THREADS,
            arguments=(*arguments, *output.arguments()),
            shared_bytes=tiling.shared_bytes,
            summary=f"box {'x'.join(map(str, self.box))}, {self.stages} stages, split {self.parts}",
        )
        return [launch, *reduction]


def _takes(problem: Product) -> bool:
    """A weight gradient has more taps than outputs. Its x has the layer's channels as rows."""
    if not (problem.windows and problem.batch_rank == 1 and problem.x.size) or problem.fill:
        return False
    dtype, channels = problem.x.dtype, problem.x.shape[1]
    return (
        (problem.precision != "ieee" if dtype == dtypes.FLOAT32 else dtype in (dtypes.FLOAT16, dtypes.BFLOAT16))
        and problem.w.dtype == dtype
        and problem.accumulator == dtypes.FLOAT32
        and problem.taps >= problem.pixels
        and problem.depth >= _LEAST_TERMS
        and (channels > 1 or problem.columns > 2)
        and min(channels, problem.columns) <= _MOST_WIDTH
        and problem.batches * channels * ceil_div(problem.columns, 8) <= MAX_BLOCKS
    )


def _part_counts(problem: Product, tiling: Tiling, target: Target) -> set[int]:
    """Those that give each processor one block, and that fill it; or several waves, where one would be uneven."""
    most = min(problem.k_batch or tiling.boxes, tiling.boxes)
    blocks = 1, tiling.resident, *[3 * tiling.resident] * (2 * tiling.jobs > target.sms)
    wanted = (min(max(count * target.sms // tiling.jobs, 1), most) for count in blocks)
    return {ceil_div(tiling.boxes, ceil_div(tiling.boxes, count)) for count in wanted}


def _boxed(problem: Product, layer: Layer, chosen: list[Layout], target: Target) -> Iterator[NarrowGradient]:
    """These layouts with each box, count of stages and split, none of which is compiled in."""
    row_pixels = 1 if layer.x.is_dense(-1) else 16
    for box in dict.fromkeys(cells.best_box(layer.windows, pixels, row_pixels) for pixels in _PIXELS if chosen):
        for layout, stages in itertools.product(chosen, (1, 2)):
            if (tiling := tiling_of(layer, layout, box, stages, target)).resident:
                for parts in sorted(_part_counts(problem, tiling, target)):
                    yield NarrowGradient(layout, box, stages, parts)


def candidates(problem: Problem, target: Target) -> Iterator[Varied]:
    if not (target.has_mma and isinstance(problem, Product) and _takes(problem)):
        return
    if not (layer := layer_of(problem.x, problem.w, problem.windows)):
        return
    ranked = sorted(layouts(layer), key=lambda layout: cost.rough_cycles(layer, layout, target))
    yield from _boxed(problem, layer, ranked[:_LAYOUTS], target)
