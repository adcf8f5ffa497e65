"""How the narrow weight gradient shares out its accumulators and its pixels, and what that takes of an SM."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, Shape
from ..family import Config, ceil_div, estimate_registers, round_up
from ..grouped import GroupedLayer
from ..schemes import Scheme
from ..target import Target
from ..vector_tile import VectorTile, output_tile

WARPS = 8
THREADS = 32 * WARPS
_MOST_BLOCKS_PER_SM = 4
_MOST_COLUMN_TAPS = 9  # a block that meets a NaN runs once more for each
_K_TILE_PIXELS = (32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072)
_MOST_RING_BYTES = 180 << 10  # without the halos
_GATHER_REGISTERS = 58  # beside its loads
_LEAST_LOAD_REGISTERS, _MOST_LOAD_REGISTERS = 18, 68
_STEP_BYTES = 64  # of one channel, that a warp adds at a time


@dataclass(frozen=True)
class NarrowGradient(Config):
    route = "narrow weight gradient, tensor cores"

    merged: int  # groups in a bundle
    channels: int  # of each of those, like the filters
    filters: int
    bundles: int
    row_warps: int  # on one bundle
    column_warps: int
    stages: int
    column_taps: int = 1
    holds_slices: bool = False  # float32 is sliced as it enters shared memory, and not at each read


class Shifts:
    """The filter's taps as pairs: a row tap, which shifts x, and along the `moved` axes a column tap, which shifts dy.

    K then runs over every pixel at which some column tap meets dy.
    """

    def __init__(self, layer: GroupedLayer, moved: Shape) -> None:
        self.layer, self.x_windows, self.dy_windows = layer, [], []
        for axis, window in enumerate(layer.windows):
            rows = window.hop if axis in moved else window.taps
            columns, shift = ceil_div(window.taps, rows), window.hop * window.dilation // window.stride
            lead = (columns - 1) * shift
            self.x_windows.append(replace(window, taps=rows, outputs=window.outputs + lead))
            self.dy_windows.append(Window(window.outputs, columns, window.outputs + lead, 1, shift, lead, lead))
        self.row_taps = math.prod([window.taps for window in self.x_windows])
        self.column_taps = math.prod([window.taps for window in self.dy_windows])
        self.pixels = math.prod([window.outputs for window in self.x_windows])
        self._k_tiles: dict[int, Shape] = {}

    @classmethod
    def by_column_taps(cls, layer: GroupedLayer) -> dict[int, "Shifts"]:
        """For each count, the axes that waste the fewest products."""
        axes = [axis for axis, window in enumerate(layer.windows) if window.taps > window.hop]
        found = [cls(layer, moved) for count in range(3) for moved in itertools.combinations(axes, count)]
        found.sort(key=lambda each: -each.pixels * each.row_taps)
        return {each.column_taps: each for each in found if each.column_taps <= _MOST_COLUMN_TAPS}

    def k_tile(self, pixels: int) -> Shape:
        if pixels not in self._k_tiles:
            pairs = zip(self.layer.windows, self.x_windows, strict=True)
            windows = [replace(own, outputs=x.outputs) for own, x in pairs]
            self._k_tiles[pixels] = output_tile(windows, pixels, 1 if self.layer.x.is_dense(-1) else 16)
        return self._k_tiles[pixels]


class Accumulators:
    """Those of a block: for each bundle a matrix of (row tap, channel) by (column tap, filter), shared among warps."""

    def __init__(self, config: NarrowGradient, shifts: Shifts, scheme: Scheme) -> None:
        self.config, self.shifts, self.layer, self.scheme = config, shifts, (layer := shifts.layer), scheme
        self.vector_width = width = (
            VECTOR_BYTES // (scheme.slice_dtype if config.holds_slices else layer.x.dtype).itemsize
        )
        self.step_pixels = _STEP_BYTES // layer.x.dtype.itemsize
        # The warps that have the same accumulators and other pixels.
        self.slices = WARPS // (config.bundles * config.row_warps * config.column_warps)
        row_vectors = shifts.row_taps * ceil_div(config.merged * config.channels, width)
        self.row_tiles = ceil_div(row_vectors * width, 16 * config.row_warps)  # of a warp
        columns = shifts.column_taps * round_up(config.merged * config.filters, width)
        self.column_tiles = ceil_div(columns, 8 * config.column_warps)
        vector_sums = width * 8 * config.column_warps * self.column_tiles + 4
        self.nbytes = scheme.accumulator.itemsize * self.slices * config.bundles * row_vectors * vector_sums  # staged
        self.block_grid = (  # of one split
            ceil_div(layer.groups, config.bundles * config.merged),
            ceil_div(layer.channels, config.channels),
            ceil_div(layer.filters, config.filters),
        )
        self.blocks = math.prod(self.block_grid)
        self._gathering = _GATHER_REGISTERS + 8 * config.holds_slices
        self._held = (
            scheme.accumulator.itemsize * self.row_tiles * self.column_tiles + self.row_tiles + self.column_tiles
        )

    def k_tiles(self, target: Target) -> Iterator[Shape]:
        """Ever smaller ones, from the largest that may fit shared memory and still give each SM some."""
        config, vector_bytes = self.config, VECTOR_BYTES * (self.scheme.slices if self.config.holds_slices else 1)
        x, dy = (
            config.bundles * ceil_div(config.merged * n, self.vector_width) for n in (config.channels, config.filters)
        )
        x *= math.prod([min(window.stride, window.span) for window in self.shifts.x_windows])
        room = min(target.shared_bytes, _MOST_RING_BYTES) // config.stages
        most = min(room // (vector_bytes * (x + dy)), 2 * self.shifts.pixels * self.blocks // target.sms)
        counts = [pixels for pixels in reversed(_K_TILE_PIXELS) if pixels <= max(most, _K_TILE_PIXELS[2])]
        return map(self.shifts.k_tile, counts)

    def registers(self, gathers: bool = False) -> int:
        """The accumulators and their tiles' offsets, and what either the products or the loader need beside them."""
        columns, itemsize = self.column_tiles, self.scheme.accumulator.itemsize
        working = 36 + 11 * columns if self.scheme.slicing else 43 + itemsize // 2 * columns
        return estimate_registers(4 * self._held, max(working, (self._gathering + self.load_registers()) * gathers))

    def load_registers(self) -> int:
        """That a gather fills: what two blocks on an SM leave, or else one."""
        rooms = (most - self._held - self._gathering for most in (128, 232))
        return min(
            next((room for room in rooms if room >= _LEAST_LOAD_REGISTERS), _LEAST_LOAD_REGISTERS), _MOST_LOAD_REGISTERS
        )


class Stage:
    """One K tile in shared memory: the halo tiles of x and dy. A table before the stages has two words a pixel."""

    def __init__(self, accumulators: Accumulators, pixels: Shape) -> None:
        self.accumulators, config, layer = accumulators, accumulators.config, accumulators.layer
        shifts, bundles, merged = accumulators.shifts, config.bundles, config.merged
        scheme = accumulators.scheme if config.holds_slices else None
        registers = accumulators.load_registers()
        self.x, self.dy = (
            VectorTile(view, windows, pixels, bundles, merged * count, THREADS, scheme=scheme, registers=registers)
            for view, windows, count in (
                (layer.x, shifts.x_windows, config.channels),
                (layer.y, shifts.dy_windows, config.filters),
            )
        )
        self.k_tiles, self.steps = math.prod(self.x.grid), ceil_div(math.prod(pixels), accumulators.step_pixels)
        self.table_bytes = 8 * self.steps * accumulators.step_pixels
        self.nbytes = self.x.nbytes + self.dy.nbytes
        self.is_asynchronous = bool(self.x.copy_width and self.dy.copy_width)
        # After the stages, or the accumulators in their place, come vectors of zeros, a flag, and a word for each tap.
        self.lasting_start = max(self.table_bytes + config.stages * self.nbytes, accumulators.nbytes)
        self.shared_bytes = self.lasting_start + round_up(
            VECTOR_BYTES * self.x.slices + 4 + 4 * layer.taps, VECTOR_BYTES
        )

    def blocks_per_sm(self, shared_bytes: int, target: Target) -> int:
        registers = self.accumulators.registers(gathers=not self.is_asynchronous)
        return min(target.blocks_per_sm(THREADS, registers, shared_bytes), _MOST_BLOCKS_PER_SM)
