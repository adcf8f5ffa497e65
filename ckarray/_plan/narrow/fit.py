"""A narrow-group kernel fitted to one size, and its launch."""

import math

from ..._problem.views import VECTOR_BYTES, Shape, contiguous_strides
from ..arguments import Axes, Record, config_struct, divisor, index_type, launch, only
from ..family import Fit, ceil_div
from ..sink import Sink
from ..steps import Address, Step
from ..workspace import Workspace
from . import cost
from .block_tile import BlockTile, Narrow


class NarrowFit(BlockTile, Fit):
    config: Narrow

    def cycles(self) -> float:
        return cost.cycles(self)

    def steps(self, workspace: Workspace) -> list[Step]:
        config, thread, layer = self.config, self.thread, self.layer
        problem, windows, results = layer.problem, thread.windows, layer.results
        sink = Sink(results, 1 + layer.planar, problem.accumulator, problem.epilogue, 1 + layer.planar)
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
            "result": sink.record(),
        }
        summary = f"tile {'x'.join(map(str, self.outputs))} of {config.tile_vectors * thread.groups} groups"
        return [
            launch(
                "narrow_groups",
                sink.declaration(index, thread.store_width) + source + self.halo.declaration(),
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
