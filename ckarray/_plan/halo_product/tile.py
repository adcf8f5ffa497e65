"""What four threads of the halo kernel compute, and what a block of them takes."""

import math
from dataclasses import dataclass

from ..._problem.views import VECTOR_BYTES, Shape
from ..family import MAX_BLOCKS, Config, ceil_div, estimate_registers, even_share, round_up
from ..halo import LoopedHalo, Pixels
from ..narrow.layer import Layer, SpreadWindow
from ..target import BANK_BYTES, Target

_MOST_UNROLLED = 800  # matrix instructions
_MOST_SPAN = 64  # of a thread's input, on either axis, since the kernel unrolls over it
_REGISTER_LIMITS = (80, 96, 128, 168, 248)
_ADDRESSING_REGISTERS = 44
_RUN_BYTES = 32  # what starting another run of memory is worth, when a tile is shaped
_CYCLE_BYTES = 48  # and a cycle of the tensor cores


@dataclass(frozen=True)
class HaloProduct(Config):
    route = "halo tile, in double precision"

    rows: int  # of a thread tile
    octets: int  # of a block's filters
    channels: int  # of a stage
    threads: int


class ThreadTile:
    def __init__(self, layer: Layer, config: HaloProduct) -> None:
        self.layer, self.config, (_, down, across) = layer, config, layer.windows
        rows, columns, size = config.rows, across.spread, layer.x.dtype.itemsize
        self.pixels = pixels = Pixels(layer.pixels, layer.windows, layer.gaps, config.channels, layer.planar)
        self.run = 1 + (config.channels % 8 == 0 and not layer.planar and not pixels.is_realigned)
        self.is_legal = (
            layer.channels % config.channels == rows % (2 * down.spread) == 0
            and max(down.inputs(rows), across.inputs(columns)) <= _MOST_SPAN
        )
        if not self.is_legal:
            return
        # For four channels of one plane of the filter.
        (meetings, input_rows), (_, input_columns) = down.reads(rows), across.reads(columns)
        self.products = meetings // 2 * across.taps * config.octets
        self.pixel_reads, self.tap_reads = input_rows * input_columns, down.taps * across.taps * config.octets
        self.sums = rows * columns * 2 * config.octets  # of a thread
        reached = min(down.taps / down.spread, 1) * min(across.taps / across.spread, 1)
        live = self.sums * max(8 * reached, size) + 8 * self.run * (2 * min(input_rows, rows + 2) + 2)
        needed = estimate_registers(live, _ADDRESSING_REGISTERS + 8 * len(layer.problem.ds))
        self.registers = next((limit for limit in _REGISTER_LIMITS if needed <= limit), 0)
        self.is_legal = self.registers > 0 and self.products <= _MOST_UNROLLED
        neighbours = columns if layer.planar else math.gcd(layer.filters, 2)
        self.store_width = math.gcd(neighbours, layer.out_vector, VECTOR_BYTES // layer.problem.out.dtype.itemsize)
        self.shape = (1, 1, rows * columns) if layer.one_row else (layer.windows[0].spread, rows, columns)
        self.counts = tuple(map(ceil_div, layer.residue_outputs, self.shape))

    def block_tile(self) -> Shape:
        """The thread tiles along each axis of the block's tile that wastes least, in idle threads and in borders."""
        layer, most, (planes, rows, columns) = self.layer, self.config.threads // 4, self.counts
        (deep, down, across), size = layer.windows, layer.x.dtype.itemsize
        start = _RUN_BYTES / self.pixels.pixel_bytes
        work = _CYCLE_BYTES * self.products * deep.taps / deep.spread * most / 8 / size  # in pixels
        found = []
        for x in {even_share(columns, min(n, most)) for n in (4, 5, 6, 8, 10, 16, 21, 32, 64, most)}:
            width, room = across.inputs(x * self.shape[2]) + start, most // x
            for y in {even_share(rows, min(n, room)) for n in (1, 2, 4, room)}:
                z = even_share(planes, room // y)
                pixels = width * down.inputs(y * self.shape[1]) * deep.inputs(z * self.shape[0])
                blocks = ceil_div(planes, z) * ceil_div(rows, y) * ceil_div(columns, x)
                found.append((blocks * (work + pixels), (z, y, x)))
        return min(found)[1]


class BlockTile:
    def __init__(self, thread: ThreadTile, target: Target) -> None:
        self.thread, self.target, self.config, self.layer = thread, target, thread.config, thread.layer
        config, layer, pixels = thread.config, thread.layer, thread.pixels
        (deep, down, across), size = layer.windows, layer.x.dtype.itemsize
        self.tile = tile = thread.block_tile()
        self.outputs = tuple(count * length for count, length in zip(tile, thread.shape, strict=True))
        self.column_step = across.stride * pixels.pixel_bytes  # in the halo tile, from one thread tile to the next
        wrap = (config.rows * down.stride // down.spread, tile[2] * self.column_step) if tile[2] % 8 else None
        extents = tuple(map(SpreadWindow.inputs, layer.windows, self.outputs))
        self.halo = LoopedHalo(pixels, extents, config.threads, wrap, layer.one_row, skews=layer.planar)
        self.grid = tuple(map(ceil_div, thread.counts, tile))
        self.shares, self.stages = ceil_div(layer.filters, 8 * config.octets), layer.channels // config.channels
        self.blocks = layer.groups * layer.x.shape[1] * self.shares * math.prod((*self.grid, *layer.gaps, deep.spread))

        # The padding keeps the copies of neighbours in w in different banks.
        taps, run_bytes = deep.taps * down.taps * across.taps, thread.run * size
        self.tap_width = math.gcd(layer.w.alignment(-1), VECTOR_BYTES) // size if layer.w.is_dense(-1) else 1
        self.tap_pitch = config.channels * 8 * config.octets * size + run_bytes * (4 if layer.w.is_dense(-1) else 1)
        self.tap_copies = taps * config.channels * 8 * config.octets // self.tap_width
        self.taps_bytes = round_up(taps * self.tap_pitch, BANK_BYTES)
        self.stage_bytes = self.taps_bytes + round_up(self.halo.nbytes, BANK_BYTES)
        self.shared_bytes = min(self.stages, 2) * self.stage_bytes
        self.blocks_per_sm = target.blocks_per_sm(config.threads, thread.registers, self.shared_bytes)
        self.is_legal = self.blocks_per_sm > 0 and self.blocks <= MAX_BLOCKS and self.halo.is_legal
