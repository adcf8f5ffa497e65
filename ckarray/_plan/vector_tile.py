"""The halo tile that ldmatrix reads (cuda_src/operand/vector_tile.cuh): its shape, its layout and its arguments."""

import math
from collections.abc import Sequence

from .._problem.problems import Window
from .._problem.views import VECTOR_BYTES, Shape, View
from .arguments import Axes, Record, boundary_names, config_struct, divisor, only
from .family import ceil_div, even_share
from .schemes import Scheme
from .steps import Address
from .target import BANK_BYTES, LINE_BYTES

_LEAST_COPY_BYTES = 4  # of cp.async
_STRIP_INSTRUCTIONS, _ROW_INSTRUCTIONS = 36, 12
_MOST_BATCH = 6
_EXTENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


def extents_record(extents: Shape) -> Record:
    return {"lengths": [divisor(extent) for extent in extents]}


def _output_tiles(lengths: Shape, room: int) -> list[Shape]:
    """Tiles of at most `room` outputs that cut each axis evenly. The images, and the axis after, take what is left."""
    if len(lengths) == 2:
        extent = even_share(lengths[1], room)
        return [(even_share(lengths[0], room // extent), extent)]
    wanted = [most for most in _EXTENTS if most < min(room, lengths[-1])]
    extents = {even_share(lengths[-1], most) for most in (room, *wanted)}
    return [(*outer, extent) for extent in extents for outer in _output_tiles(lengths[:-1], room // extent)]


def output_tile(
    windows: Sequence[Window], pixels: int, row_pixels: int, stack: int = 1, across: int = 1, output_work: float = 2
) -> Shape:
    """The tile of at most `pixels` outputs that covers the result with the least work, idle lanes and halos included.

    An output costs as much as fetching `output_work` pixels, and starting a row `row_pixels`, which matters where they
    are adjacent in memory. The tile's rows come in whole stacks, and its columns in multiples of `across`.
    """
    axes = [(window.outputs, window.stride, window.span - window.stride) for window in windows]
    axes[-1] = (*axes[-1][:2], axes[-1][2] + row_pixels)

    def work(tile: Shape) -> tuple[float, Shape]:
        tiles = fetched = 1
        for (outputs, stride, border), count in zip(axes, tile, strict=True):
            tiles, fetched = tiles * ceil_div(outputs, count), fetched * (count * stride + border)
        return tiles * (output_work * pixels + fetched), tile

    *outer, rows, columns = (window.outputs for window in windows)
    stacks = _output_tiles((*outer, ceil_div(rows, stack), ceil_div(columns, across)), pixels // (stack * across))
    return min(((*tile[:-2], tile[-2] * stack, tile[-1] * across) for tile in stacks), key=work)


def _has_pixel_pairs(x: View, columns: Window) -> bool:
    """Whether 16-bit pixels come two to an aligned word, the same two in each channel, and all within x's span."""
    return (
        x.strides[-2] == 2
        and columns.boundary == "constant"
        and not (math.gcd(x.slot_alignment, x.strides[-1], *x.span) % 4)
    )


class VectorTile:
    """The input that a tile of `outputs` needs, for `bundles` runs of `channels`. Such channel tiles cover x's."""

    def __init__(
        self,
        x: View,  # (images, *space, all channels)
        windows: Sequence[Window],  # the images' first
        outputs: Shape,
        bundles: int,
        channels: int,
        threads: int,
        stack: int = 1,  # a lane reads for this many rows of outputs, a dilation apart
        across: int = 1,  # and each reads for this many along the row, a dilation apart
        vector_pixels: int = 1,  # that share a vector; it divides the stride times `across`, and what a lane reads
        scheme: Scheme | None = None,  # if it slices, the tile holds the slices
        registers: int = 32,  # that a thread may fill with loads
    ) -> None:
        self.x, self.windows, self.outputs, self.threads = x, windows, outputs, threads
        self.bundles, self.channels, self.vector_pixels, itemsize = bundles, channels, vector_pixels, x.dtype.itemsize
        self.grid = tuple([ceil_div(window.outputs, count) for window, count in zip(windows, outputs, strict=True)])
        self.extents = tuple([(count - 1) * w.stride + w.span for w, count in zip(windows, outputs, strict=True)])
        self.stacks = (*outputs[:-2], outputs[-2] // stack, outputs[-1] // across)
        self.pixels = math.prod(self.extents)
        self._stride, self._spacing = windows[-1].stride * across, windows[-1].dilation if across > 1 else 1
        self._slicing, self.slices, terms = (scheme.slicing, scheme.slices, scheme.word_terms) if scheme else ("", 1, 1)
        self.width = VECTOR_BYTES // itemsize * (terms if self._slicing else 1) // vector_pixels  # a vector's channels
        self.bundle_vectors = ceil_div(channels, self.width)
        self.vectors = bundles * self.bundle_vectors
        # An odd count of vectors puts any eight neighbouring pixels in other banks.
        self.pitch = (self.vectors * self.slices | 1) * VECTOR_BYTES
        self._residues = min(self._stride // vector_pixels, self.extents[-1])
        self._residue_step = ceil_div(self.extents[-1], self._stride * self._spacing) * self._spacing * self.pitch
        if self._residues in (2, 4):  # so that neighbouring pixels are stored to different banks
            self._residue_step += (BANK_BYTES // self._residues - self._residue_step) % BANK_BYTES
        self._row_spacing = windows[-2].dilation if stack > 1 else 1
        self._period = stack * windows[-2].stride * self._row_spacing if stack > 1 else 1
        self.nbytes, self._skew, *self._steps = self._layout()

        # The channels that one access moves. They go by cp.async where nothing is done to them on the way.
        self.is_dense = x.is_dense(-1)
        size = math.gcd(
            x.alignment(-1), channels * itemsize, x.shape[-1] * itemsize, self.width * itemsize, VECTOR_BYTES
        )
        self.load_width = size // itemsize if self.is_dense else 1
        copies = self.is_dense and size >= _LEAST_COPY_BYTES and self.vectors * VECTOR_BYTES <= size * threads
        self.copy_width = self.load_width * (copies and not self._slicing)
        self.load_pixels = 1 + (itemsize == 2 and not self.is_dense and _has_pixel_pairs(x, windows[-1]))
        vector_registers = ceil_div(min(channels, self.width), self.load_width) * ceil_div(
            self.load_width * itemsize, 4
        )
        most = 1 if self.is_dense else max(registers // vector_registers, 1)
        self.part_vectors = max([count for count in range(1, most + 1) if self.vectors % count == 0])
        self.batch = min(max(registers // (self.part_vectors * vector_registers + 2), 1), _MOST_BATCH)

    @property
    def parts(self) -> int:
        """That the block's threads gather, `batch` at a time."""
        return math.prod(self._cell_extents()) * self.vectors // self.part_vectors

    def _cell_extents(self) -> Shape:
        """A row may start in the second half of a word."""
        return (*self.extents[:-1], self.extents[-1] // self.load_pixels + self.load_pixels - 1)

    def _layout(self) -> Shape:
        """The tile's bytes, its skew, and each axis's step. Padding carries the banks' order on from row to row."""
        steps, size, skew, down = [self.pitch], self._residue_step * self._residues, 0, len(self.windows) - 2
        for axis in range(down, -1, -1):
            wanted, stride = math.prod(self.stacks[axis + 1 :]) * self.pitch, self.windows[axis].stride
            is_skewed = axis == down and self._period > 1
            is_padded = self.stacks[axis] > 1 and (self._row_spacing > 1 or not is_skewed)
            padded = range(size, size + BANK_BYTES, VECTOR_BYTES) if is_padded else ()
            steps.append(next((step for step in padded if (step * stride - wanted) % BANK_BYTES == 0), size))
            size = steps[-1] * self.extents[axis]
            if is_skewed:
                skew = (self._row_spacing * wanted - self._period * steps[-1]) % BANK_BYTES
                size += (self.extents[axis] - 1) // self._period * skew
        return size, skew, *reversed(steps)

    def strips(self) -> tuple[int, int]:
        """About the instructions that a thread spends on asynchronous copies, and the rows of its best strip."""
        pixel_bytes, rows = self.vectors * VECTOR_BYTES // self.vector_pixels, self.extents[-2]
        at_once = self.threads // (pixel_bytes // (self.copy_width * self.x.dtype.itemsize))

        def instructions(strip_rows: int) -> int:
            strips = self.pixels // rows * ceil_div(rows, strip_rows)
            return ceil_div(strips, at_once) * (_STRIP_INSTRUCTIONS + strip_rows * _ROW_INSTRUCTIONS)

        best = min({ceil_div(rows, cuts) for cuts in (1, 2, 3, 4, 6, 8, 16)}, key=instructions)
        return instructions(best), best

    def grid_axes(self) -> Axes:
        """From a tile's number to its first output on each axis."""
        steps = [only(axis, extent, len(self.grid)) for axis, extent in enumerate(self.outputs)]
        return Axes(self.grid, steps, merge=False)

    def declaration(self, struct: str) -> str:
        return config_struct(
            ["operand/window.cuh", "tile/numbers.cuh", "tile/slicing.cuh"],
            struct,
            Element=self.x.dtype,
            Boundaries=boundary_names(self.windows, always=True),  # a tile may hang over any end
            stride=self._stride,
            spacing=self._spacing,
            period=self._period,
            ragged=self.x.shape[-1] % (self.bundles * self.channels) > 0,
            Slicing=self._slicing or "void",
            slices=self.slices,
            width=self.width,
            vector_pixels=self.vector_pixels,
            threads=self.threads,
            bundles=self.bundles,
            channels=self.channels,
            pitch=self.pitch,
            copy_width=self.copy_width,
            is_dense=self.is_dense,
            load_width=self.load_width,
            load_pixels=self.load_pixels,
            part_vectors=self.part_vectors,
            batch=self.batch,
            probe_channels=LINE_BYTES // self.x.dtype.itemsize if self.is_dense else 1,
        )

    def record(self) -> Record:
        strip_rows = self.strips()[1] if self.copy_width else 1
        *outer, rows, columns = self.extents if self.copy_width else self._cell_extents()
        cells = (*outer, ceil_div(rows, strip_rows), columns)
        run, step = self.bundles * self.channels * self.x.dtype.itemsize, abs(self.x.strides[-2])
        is_shared = self.is_dense and self.bundles * self.channels < self.x.shape[-1]  # a line, by channel tiles
        probe_columns = 1 if is_shared else max(LINE_BYTES // max(step, 1), 1)
        *outer, columns = (
            min(count * window.stride, extent)
            for window, count, extent in zip(self.windows, self.outputs, self.extents, strict=True)
        )
        probes = (*outer, ceil_div(columns, probe_columns))
        return {
            "x": Address.of(self.x),
            "channels": self.x.shape[-1],
            "channel_step": self.x.strides[-1],
            "pixels": self.pixels,
            "residue_step": self._residue_step,
            "skew": self._skew,
            "strip_rows": strip_rows,
            "probes": math.prod(probes),
            "probe_columns": probe_columns,
            "probe_reach": run if is_shared else LINE_BYTES,
            "cells": divisor(math.prod(cells)),
            "extents": extents_record(self.extents),
            "cell_extents": extents_record(cells),
            "probe_extents": extents_record(probes),
            "axes": [
                {"length": window.length, "left": window.left, "step": step, "shared_step": shared_step}
                for window, step, shared_step in zip(self.windows, self.x.strides[:-1], self._steps, strict=True)
            ],
        }
