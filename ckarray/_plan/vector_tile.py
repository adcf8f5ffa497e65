"""The halo tile that ldmatrix reads (cuda_src/operand/vector_tile.cuh): its shape, its layout and its arguments."""

import math
from collections.abc import Sequence

from .._problem.problems import Window
from .._problem.views import VECTOR_BYTES, Shape, View
from .arguments import Axes, Record, boundary_names, config_struct, divisor, only
from .family import ceil_div
from .steps import Address
from .target import BANK_BYTES

_LEAST_COPY_BYTES = 4  # of cp.async
_STRIP_INSTRUCTIONS, _ROW_INSTRUCTIONS = 36, 12
_EXTENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


def extents_record(extents: Shape) -> Record:
    return {"lengths": [divisor(extent) for extent in extents]}


def _output_tiles(lengths: Shape, room: int) -> list[Shape]:
    """Tiles of at most `room` outputs that cut each axis evenly. The images, and the axis after, take what is left."""
    if not lengths:
        return [()]
    wanted = [room, *(extent for extent in _EXTENTS if extent < room)] if len(lengths) > 2 else [room]
    extents = {ceil_div(lengths[-1], ceil_div(lengths[-1], most)) for most in wanted}
    return [(*outer, extent) for extent in extents for outer in _output_tiles(lengths[:-1], room // extent)]


def output_tile(windows: Sequence[Window], pixels: int, row_pixels: int, stack: int = 1) -> Shape:
    """The tile of at most `pixels` outputs that covers the result with the least work, idle lanes and halos included.

    Starting a row costs as much as `row_pixels` of it, which matters where its pixels are adjacent in memory. The
    tile's rows come in whole stacks.
    """
    axes = [(window.outputs, window.stride, window.span - window.stride) for window in windows]
    axes[-1] = (*axes[-1][:2], axes[-1][2] + row_pixels)

    def work(tile: Shape) -> tuple[int, Shape]:
        tiles = fetched = 1
        for (outputs, stride, border), count in zip(axes, tile, strict=True):
            tiles, fetched = tiles * ceil_div(outputs, count), fetched * (count * stride + border)
        return tiles * (2 * pixels + fetched), tile

    *outer, rows, columns = (window.outputs for window in windows)
    stacks = _output_tiles((*outer, ceil_div(rows, stack), columns), pixels // stack)
    return min(((*tile[:-2], tile[-2] * stack, tile[-1]) for tile in stacks), key=work)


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
        stack: int = 1,  # neighbouring lanes read outputs this many rows apart
        paired: bool = False,  # two neighbouring pixels share a vector, for a stride of 2 and an even span
        may_scatter: bool = False,  # where vectors cannot be copied, 4-byte elements are, despite their bank conflicts
    ) -> None:
        self.x, self.windows, self.outputs, self.threads = x, windows, outputs, threads
        self.bundles, self.channels, self.paired, itemsize = bundles, channels, paired, x.dtype.itemsize
        self.grid = tuple([ceil_div(window.outputs, count) for window, count in zip(windows, outputs, strict=True)])
        self.extents = tuple([(count - 1) * w.stride + w.span for w, count in zip(windows, outputs, strict=True)])
        self.stacks = (*outputs[:-2], outputs[-2] // stack, outputs[-1])
        self.pixels = math.prod(self.extents)
        self.bundle_vectors = ceil_div(channels * itemsize, VECTOR_BYTES)
        self.vectors = bundles * self.bundle_vectors
        self.pitch = (self.vectors | 1) * VECTOR_BYTES  # an odd count puts any eight neighbouring pixels in other banks
        # The elements of one asynchronous copy, or 0 if they must go one by one.
        size = math.gcd(x.alignment(-1), channels * itemsize, x.shape[-1] * itemsize)
        copies = x.is_dense(-1) and size >= _LEAST_COPY_BYTES and self.vectors * VECTOR_BYTES <= size * threads
        self.copy_width = size // itemsize * copies
        self.scatters = may_scatter and not copies and itemsize >= _LEAST_COPY_BYTES
        columns = ceil_div(self.extents[-1], windows[-1].stride)  # of one residue of the stride
        self._residue_step = VECTOR_BYTES // 2 if paired else columns * self.pitch
        self.nbytes, *self._steps = self._layout()

    def _layout(self) -> Shape:
        """The tile's bytes, then a step on each axis. Padding carries the banks' order on from one row to the next."""
        residues = self.extents[-1] if self.paired else min(self.windows[-1].stride, self.extents[-1])
        steps, size = [self.pitch], self._residue_step * residues
        for axis in reversed(range(len(self.windows) - 1)):
            wanted, stride = math.prod(self.stacks[axis + 1 :]) * self.pitch, self.windows[axis].stride
            stride *= self.outputs[axis] // self.stacks[axis]
            padded = range(size, size + BANK_BYTES, VECTOR_BYTES) if self.stacks[axis] > 1 else ()
            steps.append(next((step for step in padded if (step * stride - wanted) % BANK_BYTES == 0), size))
            size = steps[-1] * self.extents[axis]
        return size, *reversed(steps)

    def strips(self) -> tuple[int, int]:
        """About the instructions that a thread spends on asynchronous copies, and the rows of its best strip."""
        pixel_bytes, rows = self.vectors * VECTOR_BYTES // (1 + self.paired), self.extents[-2]
        at_once = self.threads // (pixel_bytes // (self.copy_width * self.x.dtype.itemsize) if self.copy_width else 1)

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
            ["operand/window.cuh", "tile/numbers.cuh"],
            struct,
            Element=self.x.dtype,
            Boundaries=boundary_names(self.windows, always=True),  # a tile may hang over any end
            stride=self.windows[-1].stride,
            ragged=self.x.shape[-1] % (self.bundles * self.channels) > 0,
            vector_bytes=VECTOR_BYTES // (1 + self.paired),
            threads=self.threads,
            bundles=self.bundles,
            channels=self.channels,
            pitch=self.pitch,
            copy_width=self.copy_width,
            scatters=self.scatters,
        )

    def record(self) -> Record:
        _, strip_rows = self.strips()
        strips = (*self.extents[:-2], ceil_div(self.extents[-2], strip_rows), self.extents[-1])
        return {
            "x": Address.of(self.x),
            "channels": self.x.shape[-1],
            "channel_step": self.x.strides[-1],
            "pixels": self.pixels,
            "residue_step": self._residue_step,
            "strips": math.prod(strips),
            "strip_rows": strip_rows,
            "extents": extents_record(self.extents),
            "strip_extents": extents_record(strips),
            "axes": [
                {"length": window.length, "left": window.left, "step": step, "shared_step": shared_step}
                for window, step, shared_step in zip(self.windows, self.x.strides[:-1], self._steps, strict=True)
            ],
        }
