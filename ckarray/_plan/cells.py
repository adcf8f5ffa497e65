"""The tile of 16-byte cells (cuda_src/operand/cells.cuh): its box, its place in shared memory, and its arguments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from .._problem.problems import Window
from .._problem.views import VECTOR_BYTES, Shape, View
from .arguments import boundary_names, config_struct, divisor
from .family import ceil_div
from .steps import Address, Argument
from .target import BANK_BYTES

_LEAST_COPY_BYTES = 4  # of cp.async
_STRIP_INSTRUCTIONS, _ROW_INSTRUCTIONS = 36, 12
_EXTENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


def by_channel(view: View) -> View | None:
    """(groups, images, *space, channels) as (images, *space, all channels), if strides allow."""
    return view.arranged((*range(1, view.ndim - 1), 0, -1)).merged(view.ndim - 2, view.ndim)


def with_images(images: int, windows: Sequence[Window]) -> tuple[Window, ...]:
    return Window(images, 1, images), *windows


def spans(windows: Sequence[Window], outputs: Shape) -> Shape:
    """What a box of outputs reads."""
    return tuple((count - 1) * window.stride + window.span for window, count in zip(windows, outputs, strict=True))


def grid(windows: Sequence[Window], outputs: Shape) -> Shape:
    """The boxes along each axis."""
    return tuple(ceil_div(window.outputs, count) for window, count in zip(windows, outputs, strict=True))


def box_words(extents: Shape) -> list[int]:
    """A `Box`."""
    return [word for extent in extents for word in divisor(extent)]


@lru_cache(maxsize=1024)
def _boxes(lengths: Shape, room: int) -> list[Shape]:
    """Boxes of at most `room` outputs that cut each axis evenly. The images, and the axis after, take what is left."""
    if not lengths:
        return [()]
    wanted = [room, *(extent for extent in _EXTENTS if extent < room and len(lengths) > 2)]
    extents = {ceil_div(lengths[-1], ceil_div(lengths[-1], most)) for most in wanted}
    return [(*outer, extent) for extent in extents for outer in _boxes(lengths[:-1], room // extent)]


@lru_cache(maxsize=32)
def best_box(windows: tuple[Window, ...], pixels: int, row_pixels: int, stack: int = 1) -> Shape:
    """The box of at most `pixels` outputs that covers the result with the least work, idle places and halos included.

    Starting a row costs as much as `row_pixels` of it, which matters where its pixels are adjacent in memory. The
    box's rows come in whole stacks.
    """

    axes = [(window.outputs, window.stride, window.span - window.stride) for window in windows]
    axes[-1] = (*axes[-1][:2], axes[-1][2] + row_pixels)

    def work(box: Shape) -> int:
        boxes = fetched = 1
        for (outputs, stride, border), count in zip(axes, box, strict=True):
            boxes, fetched = boxes * ceil_div(outputs, count), fetched * (count * stride + border)
        return boxes * (2 * pixels + fetched)

    *outer, rows, columns = (window.outputs for window in windows)
    stacks = _boxes((*outer, ceil_div(rows, stack), columns), pixels // stack)
    return min(((*box[:-2], box[-2] * stack, box[-1]) for box in stacks), key=lambda box: (work(box), box))


@dataclass(frozen=True)
class CellTile:
    """The input that a box of `outputs` needs, for `bundles` runs of `channels`. Slabs tile x's channels."""

    x: View  # (images, *space, all channels)
    windows: tuple[Window, ...]  # the images' first
    outputs: Shape
    bundles: int
    channels: int
    threads: int
    stack: int = 1  # neighbouring lanes read outputs this many rows apart
    paired: bool = False  # two neighbouring pixels share a cell, for a stride of 2 and an even span
    may_scatter: bool = False  # where vectors cannot be copied, 4-byte elements are, despite their bank conflicts

    @cached_property
    def bundle_cells(self) -> int:
        return ceil_div(self.channels * self.x.dtype.itemsize, VECTOR_BYTES)

    @property
    def cells(self) -> int:
        return self.bundles * self.bundle_cells

    @property
    def pitch(self) -> int:
        """Of a pixel: an odd number of cells, so that any eight neighbours fall in different banks."""
        return (self.cells | 1) * VECTOR_BYTES

    @property
    def stacks(self) -> Shape:
        return *self.outputs[:-2], self.outputs[-2] // self.stack, self.outputs[-1]

    @cached_property
    def extents(self) -> Shape:
        return spans(self.windows, self.outputs)

    @cached_property
    def pixels(self) -> int:
        return math.prod(self.extents)

    @cached_property
    def copy_width(self) -> int:
        """Elements in one asynchronous copy, or 0 if they must be gathered through registers."""
        itemsize = self.x.dtype.itemsize
        size = math.gcd(self.x.alignment(-1), self.channels * itemsize, self.x.shape[-1] * itemsize)
        copies = self.x.is_dense(-1) and size >= _LEAST_COPY_BYTES and self.cells * VECTOR_BYTES <= size * self.threads
        return size // itemsize * copies

    @property
    def scatters(self) -> bool:
        return self.may_scatter and not self.copy_width and self.x.dtype.itemsize >= _LEAST_COPY_BYTES

    @property
    def _pixels_at_once(self) -> int:
        cell_bytes = VECTOR_BYTES // (1 + self.paired)
        lanes = self.cells * cell_bytes // (self.copy_width * self.x.dtype.itemsize) if self.copy_width else 1
        return self.threads // lanes

    def _copy_instructions(self, strip_rows: int) -> int:
        strips = self.pixels // self.extents[-2] * ceil_div(self.extents[-2], strip_rows)
        return ceil_div(strips, self._pixels_at_once) * (_STRIP_INSTRUCTIONS + strip_rows * _ROW_INSTRUCTIONS)

    @cached_property
    def _strip_rows(self) -> int:
        return min({ceil_div(self.extents[-2], cuts) for cuts in (1, 2, 3, 4, 6, 8, 16)}, key=self._copy_instructions)

    @property
    def copy_instructions(self) -> int:
        """Roughly, what each thread spends on addresses for asynchronous copies."""
        return self._copy_instructions(self._strip_rows)

    @property
    def _residue_step(self) -> int:
        return VECTOR_BYTES // 2 if self.paired else ceil_div(self.extents[-1], self.windows[-1].stride) * self.pitch

    @cached_property
    def _steps(self) -> Shape:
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

    @property
    def nbytes(self) -> int:
        return self._steps[0]

    def declaration(self, struct: str) -> str:
        return config_struct(
            ["operand/window.cuh", "tile/numbers.cuh"],
            struct,
            Element=self.x.dtype,
            Boundaries=boundary_names(self.windows, always=True),  # a box may hang over any end
            stride=self.windows[-1].stride,
            ragged=self.x.shape[-1] % (self.bundles * self.channels) > 0,
            cell_bytes=VECTOR_BYTES // (1 + self.paired),
            **{
                name: getattr(self, name)
                for name in ("threads", "bundles", "channels", "pitch", "copy_width", "scatters")
            },
        )

    def arguments(self) -> list[Argument]:
        strips = (*self.extents[:-2], ceil_div(self.extents[-2], self._strip_rows), self.extents[-1])
        words = [self.x.shape[-1], self.x.strides[-1], self.pixels, self._residue_step]
        words += [math.prod(strips), self._strip_rows, *box_words(self.extents), *box_words(strips)]
        for window, step, shared_step in zip(self.windows, self.x.strides[:-1], self._steps[1:], strict=True):
            words += [window.length, window.left, step, shared_step]
        return [Address.of(self.x), *words]
