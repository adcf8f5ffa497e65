"""The boxed kernel (cuda_src/kernels/product_boxed.cu): its candidates and its launch."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from .._problem import dtypes
from .._problem.problems import Problem, Product
from .._problem.views import Shape, View, contiguous_strides
from . import boxed_cost, split
from .arguments import INDEX_LIMIT, Axes, config_struct, divisor, index_type
from .boxed_tiling import ITEMSIZE, WARPS, Side, Staged, Tiling, box_count, most_blocks, patch_of, sides_of
from .family import MAX_BLOCKS, Config, ceil_div, round_up
from .steps import Address, Argument, Kernel, Launch, Step
from .target import Target
from .tiled_operands import matrices
from .workspace import Workspace

_LONGEST_CHAIN = 1 << 16  # a longer sum is left to a kernel that takes it in blocks
_MOST_ROUND_WEIGHTS = 4096
_EXTENTS = (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64, 128, 256)

_tiling = functools.lru_cache(maxsize=256)(Tiling)


@dataclass(frozen=True)
class Boxed(Config):
    route = "float64 tensor cores on a halo tile"

    lines: Shape
    terms: Shape
    tile_columns: int
    parts: int = 1

    def cycles(self, problem: Product, target: Target) -> float:
        return boxed_cost.cycles(_tiling(problem, self.lines, self.terms, self.tile_columns), self.parts, target)

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        tiling, seen, first = (
            _tiling(problem, self.lines, self.terms, self.tile_columns),
            matrices(problem),
            problem.batch_rank,
        )
        (lines, terms, _), x, w = tiling.sides, tiling.x, tiling.w
        output, reduction = split.split_output(problem, self.parts, workspace)
        batches = Axes(problem.batch_shape, [problem.x.strides[:first], problem.w.strides[:first]])
        boundaries = "constant", *(window.boundary for window in problem.windows), "constant"
        overhang = patch_of(lines, _covered(lines, self.lines), terms, _covered(terms, self.terms))
        x_layout, x_words = _loader("XLayout", problem.x, x, boundaries, overhang)
        w_overhang = round_up(problem.columns, self.tile_columns), *_covered(terms, self.terms)[1:]
        w_layout, w_words = _loader("WLayout", problem.w, w, ("constant",) * len(boundaries), w_overhang)
        config = config_struct(
            ["operand/window.cuh"],
            LineOrder=lines.order,
            TermOrder=terms.order,
            tile_rows=tiling.tile_rows,
            tile_columns=self.tile_columns,
            warp_rows=tiling.warp_rows,
            slices=tiling.slices,
            blocks=tiling.register_blocks,
            rows_adjacent=self.parts == 1 and seen.rows_adjacent,
            batch_rank=batches.rank,
        )
        config += x_layout + w_layout + output.declaration(index_type(output.arrays), 2)
        sizes = [tiling.rounds, ceil_div(tiling.rounds, self.parts), tiling.steps, tiling.stage_bytes]
        sizes += [x.size * ITEMSIZE, (x.size + w.size) * ITEMSIZE, w.extents[0]]
        sizes += [0, *(window.left for window in problem.windows), 0]
        tile = f"tile {_named(self.lines[:-1])} by {self.tile_columns} by {_named(self.terms[1:])}"
        launch = Launch(
            Kernel("product_boxed", config),
            blocks=self.parts * problem.batches * math.prod(tiling.grid),
            threads=tiling.threads,
            arguments=(
                *sizes,
                *self._blocks(tiling, seen.interleaved),
                *batches.words,
                *_boxes(lines, self.lines, x, contiguous_strides(lines.lengths, 1)),
                *_boxes(terms, self.terms, x, tuple(pitch * ITEMSIZE for pitch in w.pitches)),
                *x_words,
                *w_words,
                *output.arguments(),
            ),
            shared_bytes=tiling.shared_bytes(self.parts),
            summary=f"{tile}, split {self.parts}",
        )
        return [launch, *reduction]

    def _blocks(self, tiling: Tiling, interleaved: bool) -> list[int]:
        """Blocks that read the same cache lines are neighbours."""
        batches, (down, across) = tiling.problem.batches, tiling.grid
        part, batch = [*divisor(self.parts), batches, 0, 1, 0, 0], [*divisor(batches), 1, 1, 0, 0, 0]
        line, column = [*divisor(down), 0, 0, 0, 1, 0], [*divisor(across), 0, 0, 0, 0, self.tile_columns]
        return part + (line + batch if interleaved else batch + line) + column


def _named(box: Shape) -> str:
    return "x".join(map(str, box))


def _covered(side: Side, box: Shape) -> Shape:
    return tuple(map(round_up, side.lengths, box))


def _boxes(side: Side, box: Shape, x: Staged, other_steps: Shape) -> list[int]:
    words = [math.prod(box), *(word for count in (*map(ceil_div, side.lengths, box), *box) for word in divisor(count))]
    for length, distance, pitch, step in zip(side.lengths, side.distances, x.pitches, other_steps, strict=True):
        words += [length, distance * pitch * ITEMSIZE, step, distance]
    return words


def _loader(
    struct: str, view: View, box: Staged, boundaries: tuple[str, ...], reach: Shape
) -> tuple[str, list[Argument]]:
    """The layout and the words of a `BoxLoader` whose boxes span `reach` between them."""
    lengths = view.shape[-len(reach) :]
    steps = [stride // ITEMSIZE for stride in view.strides[-len(reach) :]]
    span = sum(max(length, far) * abs(step) for length, far, step in zip(lengths, reach, steps, strict=True))
    sweep = box.sweep
    names = tuple(f"Boundary::{boundary}" for boundary in boundaries)
    layout = config_struct(
        [],
        struct,
        Index=index_type((), (), span),
        Order=box.order,
        Boundaries=names,
        width=box.width,
        swept=sweep.axis,
        sweep=sweep.copies,
    )
    leap = sweep.counts[sweep.axis] * (box.width if sweep.axis == box.order[-1] else 1)
    words: list[Argument] = [Address.of(view), math.prod(sweep.counts), box.extents[sweep.axis], leap]
    words += [word for count in sweep.counts for word in divisor(count)]
    for length, step, pitch in zip(lengths, steps, box.pitches, strict=True):
        words += [length, step, pitch * ITEMSIZE]
    return layout, words


def _evened(length: int, most: int, multiple: int = 1) -> int:
    """The least extent that cuts `length` into as few boxes as `most` does."""
    most = max(most // multiple * multiple or most, 1)
    return min(round_up(ceil_div(length, ceil_div(length, most)), multiple), most, length)


def _tap_box(side: Side, channels: int, room: int) -> Shape:
    """So many channels, or all of them, with as many taps as fit."""
    *space, channel = side.order
    box = [1] * len(side.lengths)
    box[channel] = _evened(side.lengths[channel], channels, 4)
    for axis in reversed(space):
        box[axis] = _evened(side.lengths[axis], room // math.prod(box))
    return tuple(box)


@functools.lru_cache(maxsize=256)
def _pixel_box(side: Side, room: int, taps: Side, tap_box: Shape) -> Shape:
    """The box that wastes least, in pixels that do not exist and in the halo."""
    boxes = [(1,) * len(side.lengths)]
    for depth, axis in reversed([*enumerate(side.order)]):
        length, multiple = side.lengths[axis], 4 if axis == side.order[-1] else 1
        boxes = [
            (*box[:axis], extent, *box[axis + 1 :])
            for box in boxes
            for most in [room // math.prod(box)]
            for extent in {_evened(length, each, multiple) for each in (most, *_EXTENTS * (depth > 1)) if each <= most}
        ]

    def waste(box: Shape) -> tuple[float, Shape]:
        *outer, inner = patch_of(side, box, taps, tap_box)[1:-1]
        patch = box[side.order[0]] * math.prod(outer) * (inner + 4)
        return box_count(side, box) * (room * (math.prod(tap_box[1:-1]) + 4) + 3 * patch), box

    return min(boxes, key=waste)


def _cuts(problem: Product, columns: int) -> Iterator[tuple[Shape, Shape]]:
    """Boxes of lines and of terms."""
    lines, terms, is_gradient = sides_of(problem)
    most_lines = 16 * WARPS * most_blocks(columns)
    if is_gradient:
        taps = math.prod(lines.lengths[1:])
        for room in (most_lines // 2, most_lines):
            box = _tap_box(lines, max(room // taps, 4), room)
            for pixels in (32, 64, 128, 256):
                yield box, _pixel_box(terms, pixels, lines, (1, *box[1:]))
    else:
        for channels in (4, 8, 16, 32):
            box = _tap_box(terms, channels, _MOST_ROUND_WEIGHTS // columns)
            for pixels in (64, 128, 256):
                if pixels <= most_lines:
                    yield _pixel_box(lines, pixels, terms, (*box[:-1], 1)), box


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if not (isinstance(problem, Product) and problem.windows and problem.depth and problem.x.size and target.is_hopper):
        return
    if problem.fill or not problem.x.dtype == problem.w.dtype == problem.accumulator == dtypes.FLOAT64:
        return
    sizes = (4 * (w.length + w.left + w.right + w.stride + w.span) for w in problem.windows)
    if max(2 * problem.rows, problem.columns, problem.depth, *sizes) >= INDEX_LIMIT:
        return
    columns = _evened(round_up(problem.columns, 8), 32, 8)
    for lines, terms in dict.fromkeys(_cuts(problem, columns)):
        tiling = _tiling(problem, lines, terms, columns)
        tiles, slots = problem.batches * math.prod(tiling.grid), target.processors * tiling.resident(1, target)
        for parts in sorted(split.part_counts(problem, tiling.rounds, tiles, slots)) if slots else ():
            is_useful = parts == 1 or problem.k_batch or tiles * parts <= 4 * slots
            if is_useful and tiles * parts <= MAX_BLOCKS and problem.depth <= parts * _LONGEST_CHAIN:
                yield Boxed(lines, terms, columns, parts)
