"""A narrow-group kernel fitted to one size: a block's tile, the grid, and the launch."""

import math
from dataclasses import dataclass
from typing import Self

from ..._problem.views import VECTOR_BYTES, Shape, contiguous_strides
from ..arguments import Axes, Record, config_struct, divisor, index_type, launch, only
from ..family import MAX_BLOCKS, Config, Fit, ceil_div, round_up
from ..halo import LoopedHalo, Pixels
from ..output import Output
from ..steps import Address, Step
from ..target import BANK_BYTES, Target
from ..workspace import Workspace
from . import cost
from .layer import SpreadWindow
from .thread_tile import ThreadTile

_RUN_BYTES = 96  # what starting another run of memory is worth, when a tile is shaped


@dataclass(frozen=True)
class Narrow(Config):
    route = "narrow groups"

    groups: int  # of a thread tile, like the rows and the columns
    rows: int
    columns: int
    tile_vectors: int  # a block's channel tile, in vectors of `groups`
    banded: bool  # on the tensor cores

    @classmethod
    def of(cls, thread: ThreadTile, tile_vectors: int) -> Self:
        return cls(thread.groups, thread.rows, thread.columns, tile_vectors, thread.banded)


def even_tile(thread: ThreadTile, pixel_bytes: int, halo_bytes: int) -> Shape:
    """The thread tiles along each axis of a block's tile that reads little twice, and divides the result evenly."""
    layer = thread.layer
    sizes = (1, 1, thread.rows * thread.breadth) if layer.one_row else (1, thread.rows, thread.breadth)
    axes = []
    for window, size, count, start in zip(
        layer.windows, sizes, thread.counts, (0.01, 0.1, _RUN_BYTES / pixel_bytes), strict=True
    ):
        step, border = size * window.stride / window.spread, (window.span - 1) / window.spread
        axes.append((border + start, step, border, count))
    # Extents in proportion to the borders reread least, as far as one thread tile and the whole result allow.
    limits = [(weight, step + border, count * step + border) for weight, step, border, count in axes]
    most_pixels, scale = halo_bytes / pixel_bytes / layer.channel_planes, 1.0
    for factor in (256, 16, 4, 2, 1.41, 1.19, 1.09):
        pixels = 1.0
        for weight, least, most in limits:
            extent = scale * factor * weight
            pixels *= least if extent < least else most if extent > most else extent
        scale *= factor if pixels <= most_pixels else 1
    planes, rows, columns = [
        ceil_div(count, round(count / max((scale * weight - border) / step, 1)) or 1)
        for weight, step, border, count in axes
    ]
    return round_up(planes, layer.windows[0].spread), rows, columns


class NarrowFit(Fit):
    """A block of `threads` takes a `tile` of thread tiles, for each vector of its channel tile."""

    config: Narrow

    def __init__(
        self, config: Narrow, thread: ThreadTile, pixels: Pixels, tile: Shape, threads: int, target: Target
    ) -> None:
        self.config, self.thread, self.tile, self.threads, self.target = config, thread, tile, threads, target
        self.layer = layer = thread.layer
        deep, down, across = layer.windows
        self.vectors = layer.groups // thread.groups
        planes, rows, columns = tile[0], tile[1] * thread.rows, tile[2] * thread.breadth
        self.outputs = (1, 1, rows * columns) if layer.one_row else (planes, rows, columns)
        # In the halo tile, from one thread tile to the next: rows down, and bytes across.
        self.row_step = thread.rows * down.stride // down.spread
        self.column_step = thread.breadth * across.stride // across.spread * pixels.pixel_bytes
        self.abreast = config.tile_vectors * thread.sharers  # threads that read neighbouring bytes
        self.items = round_up(math.prod(tile) * self.abreast, 32 if thread.banded else 1)
        wraps = tile[1] > 1 and tile[2] * self.abreast % 32 and pixels.pixel_bytes < BANK_BYTES
        covered = tile[2] * self.column_step + VECTOR_BYTES * thread.banded
        extents = tuple(map(SpreadWindow.inputs, thread.halo_windows, self.outputs))
        self.halo = LoopedHalo(pixels, extents, threads, (self.row_step, covered) if wraps else None, layer.one_row)
        self.grid = tuple(map(ceil_div, thread.counts, tile))
        self.blocks = layer.x.shape[1] * ceil_div(self.vectors, config.tile_vectors) * math.prod(self.grid)
        self.blocks *= deep.gap * down.gap * across.gap
        # The taps of one k. An odd count of vectors keeps the stores of consecutive k in different banks.
        self.k_bytes = (config.tile_vectors | 1) * thread.outputs * thread.tap_bytes
        self.taps_bytes = round_up(layer.depth * self.k_bytes, BANK_BYTES)
        self.shared_bytes = self.taps_bytes + self.halo.nbytes

    @property
    def is_legal(self) -> bool:
        return self.shared_bytes <= self.target.shared_bytes and self.blocks <= MAX_BLOCKS and self.halo.is_legal

    def cycles(self) -> float:
        return cost.cycles(self)

    def steps(self, workspace: Workspace) -> list[Step]:
        config, thread, layer = self.config, self.thread, self.layer
        problem, windows, results = layer.problem, thread.windows, layer.results
        output = Output(results, 1 + layer.planar, problem.accumulator, problem.epilogue, 1 + layer.planar)
        tiles, taps, (low, high) = self._tile_axes(), self._tap_axes(), layer.x.span
        padding = sum((abs(w.left) + abs(w.reach)) * abs(layer.x.strides[at]) for at, w in enumerate(windows, 2))
        index = index_type((layer.x, layer.w, *results), windows, padding + high - low)
        steps = [[view.strides[axis] * (view.shape[axis] > 1) for view in results] for axis in (-4, -3, -2)]
        is_whole = results[0].holds_vectors(-1, thread.store_width)
        tap_count = layer.depth * config.tile_vectors * thread.outputs
        source = config_struct(
            [thread.header],
            Index=index,
            X=problem.x.dtype,
            W=problem.w.dtype,
            Taps=tuple(window.taps for window in windows),
            Strides=tuple(window.stride for window in windows),
            Dilations=tuple(window.dilation for window in windows),
            Spreads=tuple(window.spread for window in windows),
            Phases=tuple(window.phase for window in windows),
            VariesDown=tuple(map(bool, steps[1])),
            VariesAcross=tuple(map(bool, steps[2])),
            conjugate_w=problem.conjugate_w,
            dense_out=results[0].is_dense(-1),
            piece_width=math.gcd(thread.store_width, VECTOR_BYTES // problem.out.dtype.itemsize if is_whole else 1),
            taps_in_flight=next((n for n in (1, 2) if tap_count <= 128 * n), 4),
            most_threads=128 * self.target.blocks_per_sm(128, thread.registers, 0),
            tile_rank=tiles.rank,
            tap_rank=taps.rank,
            tile_vectors=config.tile_vectors,
            column_elements=self.halo.pixels.column_elements,
            k_bytes=self.k_bytes,
            taps_bytes=self.taps_bytes,
            **{name: getattr(layer, name) for name in ("planar", "one_row", "channels", "filters")},
            **{name: getattr(thread, name) for name in ("groups", "rows", "columns", "breadth")},
            **{name: getattr(thread, name) for name in ("unrolled_rows", "whole_words")},
        )
        source += f"using Engine = {thread.engine}<Config, Epilogue::Accumulator>;\n"
        arguments: Record = {
            "w": Address.of(layer.w),
            "vectors": self.vectors,
            "vector_taps": layer.depth * thread.outputs,
            "thread_tiles": math.prod(self.tile),
            "items": self.items,
            "outputs": [window.outputs for window in windows],
            "row_pitch": self.tile[2] * self.column_step if layer.one_row else self.halo.row_pitch,
            "across": divisor(self.tile[2]),
            "down": divisor(self.tile[1]),
            "tiles": tiles,
            "taps": taps,
            "steps": steps,
            "halo": self.halo.record(),
            "result": output.record(),
        }
        summary = f"tile {'x'.join(map(str, self.outputs))} of {config.tile_vectors * thread.groups} groups"
        return [
            launch(
                "narrow_groups",
                output.declaration(index, thread.store_width) + source + self.halo.declaration(),
                arguments,
                blocks=self.blocks,
                threads=self.threads,
                shared_bytes=self.shared_bytes,
                summary=summary + ", on the tensor cores" * thread.banded,
            )
        ]

    def _tile_axes(self) -> Axes:
        """From a block's number to its offsets in x and w, and its first vector, batch, plane, row and column."""
        layer, vectors, images = self.layer, self.config.tile_vectors, self.layer.x.shape[1]
        x_step, w_step = (vectors * self.thread.groups * view.strides[0] for view in (layer.x, layer.w))
        # Each: its length, and the seven steps.
        axes: list[Shape] = [
            (ceil_div(self.vectors, vectors), x_step * layer.planar, w_step, vectors, images * layer.planar, 0, 0, 0),
            (images, layer.x.strides[1], 0, 0, 1, 0, 0, 0),
        ]
        x_steps = [*layer.x.strides[:2]]
        for axis, (window, count, size) in enumerate(zip(layer.windows, self.grid, self.outputs, strict=True)):
            axes += [(count, *only(4 + axis, size * window.gap, 7)), (window.gap, *only(4 + axis, 1, 7))]
            x_steps += [layer.x.strides[2 + axis]] * 2
        # In x's order, so that blocks that run together read neighbouring cache lines, and meet in L2.
        order = sorted(range(len(axes)), key=lambda at: -abs(x_steps[at]))
        lengths, *steps = zip(*(axes[at] for at in order), strict=True)
        rank = 1 + (self.vectors > vectors) + len(layer.problem.windows) + sum(w.gap > 1 for w in layer.windows)
        return Axes(lengths, steps, least_rank=rank)

    def _tap_axes(self) -> Axes:
        """From a channel tile's taps, in w's order, to offsets in w and in shared memory."""
        thread, w = self.thread, self.layer.w
        k = w.arranged((5, 2, 3, 4) if self.layer.planar else (2, 3, 4, 5))
        vectors = self.config.tile_vectors, thread.groups, w.shape[1]
        in_w = thread.groups * w.strides[0], *w.strides[:2], *k.strides
        in_shared = *contiguous_strides(vectors, thread.tap_bytes), *contiguous_strides(k.shape, self.k_bytes)
        return Axes((*vectors, *k.shape), [in_w, in_shared])
