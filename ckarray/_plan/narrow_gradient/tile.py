"""How the narrow weight gradient shares out its accumulators and its pixels, and what that takes of an SM."""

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
_GATHER_REGISTERS, _SLICING_REGISTERS = 58, 14  # beside a gather's loads
_USABLE_REGISTERS = 128, 232  # with two blocks on an SM, and with one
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


def moved_axes(layer: GroupedLayer) -> dict[int, Shape]:
    """For each count of column taps, the axes whose taps give it and waste the fewest products."""
    choices: list[tuple[float, int, Shape]] = [(1, 1, ())]
    for axis, window in enumerate(layer.windows):
        if window.taps > (hop := window.hop):
            taps = ceil_div(window.taps, hop)
            work = taps * hop / window.taps * (1 + (taps - 1) * hop * window.dilation / window.stride / window.outputs)
            choices += [(work * before, taps * count, (*axes, axis)) for before, count, axes in choices]
    return {count: axes for _, count, axes in sorted(choices, reverse=True) if count <= _MOST_COLUMN_TAPS}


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
            self.x_windows.append(replace(window, taps=rows, outputs=window.outputs + lead) if lead else window)
            self.dy_windows.append(Window(window.outputs, columns, window.outputs + lead, 1, shift, lead, lead))
        self.row_taps = math.prod([window.taps for window in self.x_windows])
        self.column_taps = math.prod([window.taps for window in self.dy_windows])
        self.pixels = math.prod([window.outputs for window in self.x_windows])
        self._k_tiles: dict[int, Shape] = {}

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
        stored = scheme.slice_dtype if config.holds_slices else layer.x.dtype
        self.vector_width = width = VECTOR_BYTES // stored.itemsize
        self.step_pixels = _STEP_BYTES // layer.x.dtype.itemsize
        # The warps that have the same accumulators and other pixels.
        self.slices = WARPS // (config.bundles * config.row_warps * config.column_warps)
        self._vectors = [ceil_div(config.merged * count, width) for count in (config.channels, config.filters)]
        row_vectors, column_vectors = shifts.row_taps * self._vectors[0], shifts.column_taps * self._vectors[1]
        self.row_tiles = ceil_div(row_vectors * width, 16 * config.row_warps)  # of a warp
        self.column_tiles = ceil_div(column_vectors * width, 8 * config.column_warps)
        vector_sums = width * 8 * config.column_warps * self.column_tiles + 4
        self.nbytes = scheme.accumulator.itemsize * self.slices * config.bundles * row_vectors * vector_sums  # staged
        self.block_grid = (  # of one split
            ceil_div(layer.groups, config.bundles * config.merged),
            ceil_div(layer.channels, config.channels),
            ceil_div(layer.filters, config.filters),
        )
        self.blocks = math.prod(self.block_grid)
        rows, columns = self.row_tiles, self.column_tiles
        self._held = scheme.accumulator.itemsize * rows * columns + rows + columns  # registers, with the tiles' offsets
        self._gathering = _GATHER_REGISTERS + _SLICING_REGISTERS * config.holds_slices

    def k_tiles(self, target: Target) -> Iterator[Shape]:
        """Ever smaller ones, from the largest that may fit shared memory and still give each SM some."""
        config, slices = self.config, self.scheme.slices if self.config.holds_slices else 1
        x, dy = (VECTOR_BYTES * (config.bundles * slices * count | 1) for count in self._vectors)
        room, shifts = target.shared_bytes // config.stages, self.shifts
        side = (room / (x + dy)) ** (1 / max(len(shifts.x_windows) - 1, 1))  # of a tile with no halo
        pixel_bytes = x * _read_share(shifts.x_windows, side) + dy * _read_share(shifts.dy_windows, side)
        most = min(room / pixel_bytes, 2 * shifts.pixels * self.blocks / target.sms)
        counts = _K_TILE_PIXELS[:: 1 + (len(shifts.x_windows) > 3)]  # a volume's tiles take long to choose
        return (shifts.k_tile(pixels) for pixels in reversed(counts) if pixels <= max(most, _K_TILE_PIXELS[2]))

    def registers(self, gathers: bool = False) -> int:
        """The accumulators, and what either the products or the loader need beside them."""
        columns, itemsize = self.column_tiles, self.scheme.accumulator.itemsize
        working = 42 + 11 * max(columns, 3) if self.scheme.slicing else 43 + itemsize // 2 * columns
        return estimate_registers(4 * self._held, max(working, (self._gathering + self.load_registers()) * gathers))

    def load_registers(self) -> int:
        """That a gather fills: what two blocks on an SM leave, or else one."""
        rooms = [most - self._held - self._gathering for most in _USABLE_REGISTERS] + [_LEAST_LOAD_REGISTERS]
        return min(next(room for room in rooms if room >= _LEAST_LOAD_REGISTERS), _MOST_LOAD_REGISTERS)


def _read_share(windows: list[Window], side: float) -> float:
    """The pixels of a halo tile, for each of its outputs."""
    return math.prod([each.stride + (each.span - each.stride) / side for each in windows])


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
        lasting_bytes = VECTOR_BYTES * self.x.slices + 4 + 4 * layer.taps
        self.shared_bytes = self.lasting_start + round_up(lasting_bytes, VECTOR_BYTES)

    def blocks_per_sm(self, shared_bytes: int, target: Target) -> int:
        registers = self.accumulators.registers(gathers=not self.is_asynchronous)
        return min(target.blocks_per_sm(THREADS, registers, shared_bytes), _MOST_BLOCKS_PER_SM)
