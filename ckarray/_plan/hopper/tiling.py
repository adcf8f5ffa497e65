"""How the Hopper kernel would divide a product, given its tile."""

import functools
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from ..._problem.problems import Product, Window
from ..._problem.views import VECTOR_BYTES, View
from ..arithmetic import Arithmetic
from ..family import ceil_div, round_up, vector_width
from ..output import Output
from ..target import Target
from . import tensor_maps
from .operands import Loads, Operands
from .tensor_maps import Images, Matrices
from .wgmma import STEP_BYTES

_BOX_BYTES = 128  # the most of a transposed tile's lines
_SMALL_RESULT = 1 << 19  # elements
_MOST_HELD = 180  # of a consumer's 232 registers; the rest are for addresses and the epilogue's own values
_FULL_BUFFERS = 32 << 10  # bytes
_FEW_STAGES, _LONG_SUM = 4, 16  # with fewer stages, a sum of this many rounds waits for its loads
_MOST_STAGES = 12  # beyond this, more loads in flight gain nothing


@dataclass(frozen=True)
class Tile:
    """In real columns and terms."""

    tile_rows: int
    tile_columns: int
    tile_terms: int
    ping_pong: bool
    cluster: int
    parts: int
    box_channels: int  # of a weight gradient's x, in one load; 0 for any other product
    slides: int  # the taps that a round takes from one tile of x: 1, or all of the last window's


class StoreBy(IntEnum):
    """As in cuda_src/tile/fragment_store.cuh."""

    LANES, ROWS, TMA, COLUMNS = range(4)


class Store(NamedTuple):
    by: StoreBy
    chunk_columns: int
    reads_ahead: bool
    width: int = 1  # of a lane's store of a row

    def buffer_bytes(self, itemsize: int) -> int:
        """For eight warps of 16 rows, with none, one or two each."""
        return 8 * min(self.by, 2) * 16 * self.chunk_columns * itemsize


def main_registers(rows: int, columns: int, ping_pong: bool, arithmetic: Arithmetic) -> int:
    """What a consumer's thread holds of sums and operands."""
    slabs = rows // (64 if ping_pong else 128) + arithmetic.promotes
    return slabs * columns // 2 + 16 * arithmetic.planes


@functools.lru_cache(maxsize=64)
def stored(out: View, layer_rank: int, chunk_columns: int) -> Matrices | Images | None:
    """The result as TMA would store it, if it can."""
    if out.shape[-1] * out.dtype.itemsize % VECTOR_BYTES:
        return None
    if flat := out.merged(layer_rank, out.ndim - 1):
        return tensor_maps.matrices(flat, layer_rank, may_transpose=False)
    if (
        layer_rank != 1 or out.ndim < 4 or (out.shape[0] > 1 and out.shape[-1] % chunk_columns)
    ):  # a group would write into the next
        return None
    return tensor_maps.groups_in_channels(out, tuple(Window(length, 1, length) for length in out.shape[2:-1]))


@functools.lru_cache(maxsize=4)
def slid(x: Images) -> Images:
    """With one tap along the last axis, whose outputs cover all that its taps read.

    What they read past a row's end may be the next row's left pad.
    """
    *outer, last = x.windows
    read = last.left + last.reach
    period = max(last.outputs, min(last.left + last.length, read), read - last.left)
    window = replace(last, taps=1, outputs=period, dilation=1, right=period - last.left - last.length)
    return x._replace(windows=(*outer, window), group_pixels=x.group_pixels // last.outputs * period)


@functools.lru_cache(maxsize=4)
def _by_taps(gradient: Product) -> Product:
    """With the result's rows in the order of the tiles' lines."""
    out, *ds = (view.arranged((0, *range(2, view.ndim - 1), 1, -1)) for view in (gradient.out, *gradient.ds))
    return replace(gradient, out=out, ds=tuple(ds))


class Tiling:
    def __init__(self, tile: Tile, loads: Loads, operands: Operands, target: Target) -> None:
        self.tile, self.loads, self.operands, self.target = tile, loads, operands, target
        self.arithmetic = arithmetic = operands.arithmetic
        self.problem = problem = _by_taps(loads.given) if tile.box_channels else loads.given
        used = problem.out.shape[-2]
        self.x, self.slide_lines = loads.x, 0
        self.period = round_up(used, tile.box_channels or 1)  # in lines, of which the rest are no rows
        if tile.slides > 1:
            assert isinstance(loads.x, Images)
            self.x, self.slide_lines = slid(loads.x), loads.x.windows[-1].dilation
            self.period = self.x.windows[-1].outputs
        self.gap = self.period - used
        self.x_lines = tile.tile_rows + (tile.slides - 1) * self.slide_lines
        self.lines = problem.rows // used * self.period
        self.down = ceil_div(self.lines, tile.tile_rows * tile.cluster)  # in clusters
        self.across = ceil_div(problem.columns * arithmetic.reals, tile.tile_columns)
        self.tiles = tile.parts * problem.batches * self.down * self.across
        self.tap_rounds = ceil_div(loads.channels * arithmetic.reals, tile.tile_terms)
        self.rounds = loads.taps // tile.slides * self.tap_rounds
        self.part_rounds = ceil_div(self.rounds, tile.parts)
        self.line_bytes = tile.tile_terms * arithmetic.itemsize
        self.w_lines = tile.slides * tile.tile_columns * max(arithmetic.planes, 1)
        widest, shared = _BOX_BYTES // arithmetic.itemsize, tile.tile_columns // tile.cluster
        self.x_box_lines = tile.box_channels or widest * (isinstance(loads.x, Matrices) and loads.x.transposed)
        self.w_box_lines = min(widest, shared & -shared) * loads.w.transposed

    @property
    def interleaved(self) -> bool:
        """Whether the batches lie side by side within each row of x or of the result."""
        given = self.loads.given
        if given.batches == 1 or self.tile.box_channels:
            return False
        first = given.batch_rank
        return any(0 < view.strides[first - 1] < view.strides[-2] for view in (given.x, given.out))

    @property
    def promotions(self) -> int:
        """Of each round. On data of one sign, truncation biases a round of three TF32 products by 1.3e-7.

        A result too small to fill the card is summed in short chains by any library, which err by half that. So there a
        round is added in two halves, which costs little. A weight gradient's sums are long in any library.
        """
        size = sum(loads.given.out.size for loads in self.operands.products)
        small = size <= _SMALL_RESULT and not self.tile.box_channels
        piece_bytes = STEP_BYTES * (2 if small and self.arithmetic.planes == 2 else 4)
        return self.arithmetic.promotes * ceil_div(self.tile.slides * self.line_bytes, piece_bytes)

    def store(self, output: Output) -> Store:
        """A chunk is a line of 128 bytes, or less where that leaves the registers to read ds ahead."""
        out, columns, reals = output.out, self.tile.tile_columns, self.arithmetic.reals
        itemsize = out.dtype.itemsize
        chunk = min(columns & -columns, 64, 128 // itemsize * reals) // reals
        spare = _MOST_HELD - main_registers(self.tile.tile_rows, columns, self.tile.ping_pong, self.arithmetic)
        # In a chunk of 16 columns a thread has two pairs of each of two rows. Two chunks are held at once.
        varying = [d for d in output.arrays[1:] if d.strides[-1]]
        held = sum(2 * max(d.dtype.itemsize, 2) * (1 + output.by_row(d)) for d in varying)
        spare -= sum(d.dtype.itemsize for d in output.arrays[1:] if not d.strides[-1])
        fitting = [
            size for size in (chunk, chunk // 2, chunk // 4) if size * held <= 16 * spare and size * itemsize >= 32
        ]
        reads_ahead = len(output.arrays) > 1 and bool(fitting)
        chunk = fitting[0] if reads_ahead else chunk
        # A long sum is better served by a fourth stage than by buffers, if its lanes can store whole sectors.
        starved = self.stages(_FULL_BUFFERS)[0] < _FEW_STAGES <= self.stages(0)[0] and self.part_rounds >= _LONG_SUM
        starved = starved and itemsize >= 4 and len(self.operands.products) == 1
        if itemsize > 8 or chunk * itemsize < 32 or starved:
            return Store(StoreBy.LANES, chunk, reads_ahead)
        if not out.is_dense(-1):
            along_rows = abs(out.strides[-2]) < abs(out.strides[-1])
            return Store(StoreBy.COLUMNS if along_rows else StoreBy.LANES, chunk, reads_ahead)
        if not self.gap and stored(out, output.layer_rank, chunk):
            return Store(StoreBy.TMA, chunk, reads_ahead)
        return Store(StoreBy.ROWS, chunk, reads_ahead, vector_width(out, -1))

    def stages(self, buffer_bytes: int) -> tuple[int, int]:
        """As many as fit beside the store's buffers, and the shared memory that the kernel then takes."""
        barriers = 16
        stage = sum(round_up(lines * self.line_bytes, 1024) for lines in (self.x_lines, self.w_lines)) + barriers
        fixed = buffer_bytes + barriers
        stages = min(_MOST_STAGES, (self.target.shared_bytes - fixed) // stage)
        return stages, fixed + stages * stage
