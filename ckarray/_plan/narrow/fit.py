"""A narrow-group kernel fitted to one size, and its launch."""

import math

from ..._problem.views import VECTOR_BYTES, contiguous_strides
from ..arguments import Axes, Record, config_struct, divisor, launch
from ..family import Fit, ceil_div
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
        sink, index, steps = layer.sink(), layer.index_type(windows), layer.result_steps()
        tiles, taps = self._tile_axes(), self._tap_axes()
        is_whole = results[0].holds_vectors(-1, thread.store_width)
        tap_count = layer.depth * config.tile_vectors * thread.outputs
        source = config_struct(
            [thread.header],
            Index=index,
            X=problem.x.dtype,
            W=problem.w.dtype,
            **layer.window_fields(windows),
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
            **{name: getattr(layer, name) for name in ("channels", "filters")},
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
        shares = ceil_div(self.vectors, vectors), x_step * layer.planar, w_step, vectors, images * layer.planar, 0, 0, 0
        axes = [(layer.x.strides[0], shares), *layer.tile_axes(self.grid, self.outputs)]
        return layer.in_memory_order(axes, self.vectors > vectors)

    def _tap_axes(self) -> Axes:
        """From a channel tile's taps, in w's order, to offsets in w and in shared memory."""
        thread, w = self.thread, self.layer.w
        k = w.arranged((5, 2, 3, 4) if self.layer.planar else (2, 3, 4, 5))
        vectors = self.config.tile_vectors, thread.groups, w.shape[1]
        in_w = thread.groups * w.strides[0], *w.strides[:2], *k.strides
        in_shared = *contiguous_strides(vectors, thread.tap_bytes), *contiguous_strides(k.shape, self.k_bytes)
        return Axes((*vectors, *k.shape), [in_w, in_shared])
