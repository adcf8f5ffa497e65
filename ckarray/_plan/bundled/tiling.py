"""How the bundled kernel would divide a convolution, and lay out shared memory."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from ..._problem.problems import Product, Window
from ..._problem.views import VECTOR_BYTES, View
from .. import cells
from ..family import ceil_div, round_up
from ..target import REGISTERS, Target

_OTHER_REGISTERS = 64  # of a thread, beside its sums and factors
_STEP_BYTES = 256  # of the filters, for one step and column tile


@dataclass(frozen=True)
class Shape:
    merged: int  # groups in a bundle
    bundles: int  # in a slab
    column_tiles: int  # of a bundle, 8 filters each
    warps: int
    row_tiles: int  # of a warp, 16 pixels each
    stacked: bool  # they lie one below the other
    stages: int


@lru_cache(maxsize=4)
def as_convolution(problem: Product) -> Product:
    """A batch of GEMMs as a pointwise convolution with that many groups, and the stride of one tap as a view of x."""
    x, windows = problem.x, [*problem.windows]
    if not windows:
        x, w, out, *ds = (view.arranged((0, None, 1, 2)) for view in (x, problem.w, problem.out, *problem.ds))
        window = Window(problem.rows, 1, problem.rows)
        return replace(problem, x=x, w=w.arranged((0, 2, 1, 3)), out=out, ds=tuple(ds), windows=(window,))
    shape, strides = [*x.shape], [*x.strides]
    for axis, window in enumerate(problem.windows):
        if window.taps == 1 and not window.reads_padding:
            windows[axis] = Window(window.outputs, 1, window.outputs)
            shape[2 + axis], strides[2 + axis] = window.outputs, strides[2 + axis] * window.stride
            x = replace(x, offset=x.offset - window.left * x.strides[2 + axis])
    return replace(problem, x=replace(x, shape=tuple(shape), strides=tuple(strides)), windows=tuple(windows))


@lru_cache(maxsize=4)
def images_of(problem: Product) -> tuple[View, ...] | None:
    """x, out and ds, each with one axis for all of its channels, if strides allow."""
    views = tuple(found for view in (problem.x, problem.out, *problem.ds) if (found := cells.by_channel(view)))
    return views if len(views) == 2 + len(problem.ds) else None


def pixels_adjacent(view: View) -> bool:
    """Whether neighbours along a row are nearer in memory than neighbouring channels."""
    return view.shape[-1] == 1 or (view.shape[-2] > 1 and abs(view.strides[-2]) < abs(view.strides[-1]))


class Tiling:
    def __init__(self, shape: Shape, problem: Product, target: Target) -> None:
        views = images_of(problem := as_convolution(problem))
        assert views is not None
        self.shape, self.problem, self.target, self.results = shape, problem, target, views[1:]
        x, out = views[:2]
        self.pixels_adjacent = pixels_adjacent(out)
        windows, self.room = cells.with_images(x.shape[0], problem.windows), 16 * shape.warps * shape.row_tiles
        channels, last = shape.merged * problem.channels, windows[-1]
        paired = shape.bundles == last.dilation == 1 and last.stride == 2 and channels * x.dtype.itemsize <= 8
        stack, rows = shape.row_tiles if shape.stacked else 1, windows[-2]
        self.tap_rows, self.row_stride = (rows.taps, rows.stride) if shape.stacked else (1, 1)
        self.lines = min((shape.row_tiles - 1) * self.row_stride + self.tap_rows, shape.row_tiles * self.tap_rows)
        self.windows = windows
        self.tap_box = (*(w.taps for w in windows[:-2]), rows.taps // self.tap_rows, ceil_div(last.taps, 1 + paired))
        self.tap_steps = (*(w.dilation for w in windows[:-1]), last.dilation + paired)
        self.taps = math.prod(self.tap_box)
        windows = (*windows[:-1], replace(last, taps=round_up(last.taps, 1 + paired)))
        box = cells.best_box(windows, self.room, 16 if pixels_adjacent(x) or self.pixels_adjacent else 2, stack)
        self.tile = cells.CellTile(
            x, windows, box, shape.bundles, channels, 32 * shape.warps, stack, paired, shape.stages > 1
        )
        self.busy_warps = ceil_div(math.prod(box), 16 * shape.row_tiles)
        self.grid = cells.grid(windows, box)
        self.boxes = math.prod(self.grid)
        self.steps = ceil_div(self.taps * self.tile.bundle_cells, 2)
        self.slab_tiles = shape.bundles * shape.column_tiles
        self.shares = ceil_div(shape.merged * problem.columns, 8 * shape.column_tiles)
        self.slabs = ceil_div(problem.batches, shape.merged * shape.bundles) * self.shares

        # A chunk is what a warp stores at once: a run of pixels, or of channels, that fills whole sectors.
        self.chunk_rows = 32 if shape.row_tiles > 1 and (self.pixels_adjacent or self.slab_tiles < 4) else 16
        most = 3 if self.chunk_rows > 16 else 7 if self.slab_tiles % 2 else 4
        self.chunk_columns = 8 * max(count for count in range(1, most + 1) if self.slab_tiles % count == 0)
        buffers = shape.warps * self.chunk_rows * 4 * (self.chunk_columns | 8)
        self.table_at = buffers + self.steps * self.tap_rows * self.slab_tiles * _STEP_BYTES
        self.tiles_at = round_up(self.table_at + 8 * (self.steps + 1), VECTOR_BYTES)
        self.shared_bytes = self.tiles_at + shape.stages * self.tile.nbytes

        self.register_blocks = REGISTERS // (self.tile.threads * self._registers)
        self.resident = min(self.register_blocks, target.blocks_holding(self.shared_bytes))

    @property
    def is_legal(self) -> bool:
        return bool(self.resident and (self.shape.stages == 1 or self.tile.copy_width or self.tile.scatters))

    @property
    def _registers(self) -> int:
        """That a thread needs if it is not to spill, by trial with NVRTC."""
        shape = self.shape
        if self.problem.x.dtype.itemsize == 4:
            factors = 24 + shape.stacked * 4 * self.lines * min(self.slab_tiles, 2)
        else:
            factors = shape.stacked * max(self.lines + 6 * shape.row_tiles * self.row_stride - 30, 0)
        return _OTHER_REGISTERS + 4 * max(shape.row_tiles * self.slab_tiles, 4) + factors

    @property
    def slab_blocks(self) -> int:
        """As few as take the same number of turns on a full card."""
        most = max(self.resident * self.target.sms // self.slabs, 1)
        return ceil_div(self.boxes, ceil_div(self.boxes, most))

    @property
    def store_width(self) -> int:
        out, filters = self.results[0], self.shape.merged * self.problem.columns
        if self.pixels_adjacent:
            return math.gcd(filters, 4)
        widest = math.gcd(filters, 8, VECTOR_BYTES // out.dtype.itemsize)
        return next((width for width in (8, 4, 2) if width <= widest and out.holds_vectors(-1, width)), 1)
