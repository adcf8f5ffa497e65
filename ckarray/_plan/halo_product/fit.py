"""A halo kernel fitted to one size, and its launch."""

import math

from ..._problem.views import Shape
from ..arguments import Axes, Record, config_struct, divisor, element_name, launch
from ..family import Fit
from ..steps import Address, Step
from ..workspace import Workspace
from . import cost
from .tile import BlockTile, HaloProduct

_MOST_REPEATS = 8


class HaloProductFit(BlockTile, Fit):
    config: HaloProduct

    def cycles(self) -> float:
        return cost.cycles(self)

    def steps(self, workspace: Workspace) -> list[Step]:
        config, thread, layer = self.config, self.thread, self.layer
        sink, index, tiles = layer.sink(), layer.index_type(layer.windows), self._tile_axes()
        taps, (repeats, repeat_step, *repeat_steps) = self._tap_axes()
        source = config_struct(
            ["engine/quads.cuh"],
            Index=index,
            **layer.window_fields(layer.windows),
            rows=config.rows,
            columns=config.columns,
            filters=config.filters,
            channels=config.channels,
            run=thread.run,
            ragged=layer.filters % config.filters > 0,
            most_threads=128 * self.target.blocks_per_sm(128, thread.registers, 0),
            tile_rank=tiles.rank,
            tap_rank=taps.rank,
            pixel_bytes=thread.pixels.pixel_bytes,
            column_elements=thread.pixels.column_elements,
            tap_copies=self.tap_copies,
            tap_repeats=repeats,
            RepeatSteps=tuple(repeat_steps),
            tap_copy_bytes=self.tap_width * layer.w.dtype.itemsize,
            tap_pitch=self.tap_pitch,
            taps_bytes=self.taps_bytes,
            totals_pitch=self.totals_pitch,
        )
        source += f"using Engine = {thread.engine.name}<{element_name(layer.x.dtype)}, {thread.run}>;\n"
        row_pitch = self.tile[2] * self.column_step if layer.one_row else self.halo.row_pitch
        arguments: Record = {
            "w": Address.of(layer.w),
            "filters": layer.filters,
            "thread_tiles": math.prod(self.tile),
            "stages": self.stages,
            "stage_bytes": self.stage_bytes,
            "x_step": config.channels * layer.x.strides[-1],
            "w_step": config.channels * layer.w.strides[-1],
            "repeat_step": repeat_step,
            "outputs": [window.outputs for window in layer.windows],
            "row_pitch": row_pitch,
            "half_pitch": row_pitch * self.row_step // 2,
            "across": divisor(self.tile[2]),
            "down": divisor(self.tile[1]),
            "tiles": tiles,
            "taps": taps,
            "steps": layer.result_steps(),
            "halo": self.halo.record(),
            "result": sink.record(),
        }
        tile = f"tile {'x'.join(map(str, self.outputs))} of {config.filters} filters"
        return [
            launch(
                "product_halo",
                sink.declaration(index, thread.store_width) + source + self.halo.declaration(),
                arguments,
                blocks=self.blocks,
                threads=config.threads,
                shared_bytes=self.shared_bytes,
                summary=f"{tile}, {config.rows}x{config.columns} a thread, {config.channels} channels a stage",
            )
        ]

    def _tile_axes(self) -> Axes:
        """From a block's number to the offsets that the kernel lists."""
        layer, filters, x, w = self.layer, self.config.filters, self.layer.x, self.layer.w
        channel, batch = (0, x.shape[1]) if layer.planar else (layer.filters, 0)
        axes = [
            (x.strides[0], (layer.groups, x.strides[0], w.strides[0], channel, batch, 0, 0, 0, 0)),
            *((x_step, (*axis, 0)) for x_step, axis in layer.tile_axes(self.grid, self.outputs)),
            (0, (layer.windows[0].spread, 0, 0, 0, 0, 1, 0, 0, 0)),
            (0, (self.shares, 0, filters * w.strides[1], filters, 0, 0, 0, 0, filters)),
        ]
        return layer.in_memory_order(axes, (layer.groups > 1) + (self.shares > 1) + (layer.windows[0].spread > 1))

    def _tap_axes(self) -> tuple[Axes, Shape]:
        """From a stage's copies, in w's order, to offsets in w and in shared memory, filters and channels.

        The outermost axis that is long enough gives up a factor: how often a thread repeats a copy, and at what steps.
        """
        w, filters, width, run = self.layer.w, self.config.filters, self.tap_width, self.thread.run
        size, (_, _, _, rows, columns, _) = w.dtype.itemsize, w.shape
        pitches = rows * columns * self.tap_pitch, columns * self.tap_pitch, self.tap_pitch
        # Each: a length, and its step in channels and in shared memory.
        within = [(run, 4, 1), (4, 1, run)] if self.layer.planar and run > 1 else [(4 * run // width, width, width)]
        channels = [(self.thread.passes, 4 * run, 4 * run * filters), *within]
        axes: list[Shape] = [
            (filters, w.strides[1], 4 * run * size, 1, 0),
            *((*tap, 0, 0) for tap in zip(w.shape[2:5], w.strides[2:5], pitches, strict=True)),
            *((length, step * w.strides[5], shared * size, 0, step) for length, step, shared in channels),
        ]
        axes.sort(key=lambda axis: -abs(axis[1]))
        factors = [max(n for n in range(1, _MOST_REPEATS + 1) if axis[0] % n == 0) for axis in axes]
        at = max(range(len(axes)), key=lambda at: min(factors[at], _MOST_REPEATS // 2))
        (length, *moves), repeats = axes[at], factors[at]
        axes[at] = length // repeats, *moves
        lengths, *steps = zip(*axes, strict=True)
        return Axes(lengths, steps), (repeats, *(move * length // repeats for move in moves))
