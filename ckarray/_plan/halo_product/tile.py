"""What four threads of the halo kernel compute, and what a block of them takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..._problem.views import VECTOR_BYTES, Shape
from ..family import MAX_BLOCKS, Config, ceil_div, estimate_registers, even_share, round_up, vector_width
from ..halo.looped import LoopedHalo, Pixels
from ..narrow.layer import Layer, SpreadWindow
from ..target import BANK_BYTES, LINE_BYTES, Target

_MOST_UNROLLED = 800  # products of a pair of pixels
_MOST_SPAN = 64  # of a thread's input, on either axis, since the kernel unrolls over it
_REGISTER_LIMITS = (96, 128, 168, 248)
_ADDRESSING_REGISTERS = 46
_LINE_CYCLES = 1.5  # what reading or writing some of a cache line is worth, when a tile is shaped


@dataclass(frozen=True)
class HaloProduct(Config):
    route = "halo tile in stages"

    rows: int  # of a thread tile
    columns: int
    filters: int  # of a block, in eights
    channels: int  # of a stage
    threads: int


class Engine(NamedTuple):
    """One of cuda_src/engine/quads.cuh."""

    name: str
    sum_bytes: int
    term_cycles: float  # of an SM at best, for a warp's product with one channel of each thread


_DOUBLE = Engine("DoubleQuads", 8, 4)
_HALF = Engine("HalfQuads", 4, 0.38)


class ThreadTile:
    def __init__(self, layer: Layer, config: HaloProduct) -> None:
        self.layer, self.config, (_, down, across) = layer, config, layer.windows
        rows, columns, size = config.rows, config.columns, layer.x.dtype.itemsize
        self.is_legal = (
            layer.channels % config.channels == rows % (2 * down.spread) == columns % across.spread == 0
            and max(down.inputs(rows), across.inputs(columns)) <= _MOST_SPAN
        )
        if not self.is_legal:
            return
        self.engine = engine = _HALF if size == 2 else _DOUBLE
        self.pixels = pixels = Pixels(layer.pixels, layer.windows, layer.gaps, config.channels, layer.planar)
        self.has_whole_rows = pixels.x.strides[-2] * layer.gaps[2] == pixels.pixel_bytes  # each one run of memory
        if engine is _HALF:
            self.run = 1 if config.channels <= 4 else 2 if config.channels <= 8 else 4
        else:
            self.run = 2 if config.channels % 8 == 0 and not layer.planar else 1
        self.run = self.run if layer.planar else min(self.run, pixels.aligned_bytes // size)
        self.passes = ceil_div(config.channels, 4 * self.run)

        # Of one pass over one plane of the filter.
        (rows_met, input_rows), (columns_met, input_columns) = down.reads(rows // 2), across.reads(columns)
        blocks = config.filters // 8
        self.products = rows_met * columns_met * blocks
        self.pixel_reads = 2 * input_rows * input_columns * (self.run if layer.planar else 1)
        self.tap_reads = down.taps * across.taps * blocks
        self.least_cycles = self.products * engine.term_cycles * max(self.run, 4 // size)

        self.outputs = rows * columns * 2 * blocks  # of a thread
        reached = min(down.taps / down.spread, 1) * min(across.taps / across.spread, 1)
        operand_bytes = max(size * self.run, 4) if engine is _HALF else engine.sum_bytes * self.run
        operands = 2 * min(input_rows, rows // 2 + 3) + 4
        live = self.outputs * max(engine.sum_bytes * reached, size) + operands * operand_bytes
        needed = estimate_registers(live, _ADDRESSING_REGISTERS + 12 * layer.planar + 8 * len(layer.problem.ds))
        self.registers = next((limit for limit in _REGISTER_LIMITS if needed <= limit), 0)
        self.is_legal = self.registers > 0 and self.products <= _MOST_UNROLLED
        neighbours = columns if layer.planar else math.gcd(layer.filters, 2 * blocks)
        out, most = layer.results[0], max(VECTOR_BYTES // layer.results[0].dtype.itemsize, 1)
        self.store_width = math.gcd(neighbours, vector_width(out, -1, most), most)
        self.shape = (1, 1, rows * columns) if layer.one_row else (layer.windows[0].spread, rows, columns)
        self.counts = tuple(map(ceil_div, layer.residue_outputs, self.shape))

    def block_tile(self) -> Shape:
        """The thread tiles along each axis of the block's tile that wastes least: idle threads, borders, short runs."""
        layer, config, (planes, rows, columns) = self.layer, self.config, self.counts
        (deep, down, across), most, pixels = layer.windows, config.threads // 4, self.pixels
        # The cycles of one stage.
        work = self.least_cycles * self.passes * deep.taps / deep.spread * most / 8
        row_runs = config.channels if layer.planar else 1
        run_bytes = pixels.pixel_bytes if self.has_whole_rows else max(pixels.pixel_bytes, LINE_BYTES)
        stored_runs = layer.planar * self.shape[1] * config.filters * config.channels / layer.channels
        (depth, height, breadth), found = self.shape, []
        for x in {even_share(columns, min(n, most)) for n in (4, 6, 8, 10, 16, 32, most)}:
            row_lines, room = row_runs * (across.inputs(x * breadth) * run_bytes / LINE_BYTES + 1), most // x
            for y in {even_share(rows, room), even_share(rows, min(room, 2)), 1}:
                z = even_share(planes, room // y)
                lines = row_lines * down.inputs(y * height) * deep.inputs(z * depth) + stored_runs * y * z
                blocks = ceil_div(planes, z) * ceil_div(rows, y) * ceil_div(columns, x)
                found.append((blocks * (work + _LINE_CYCLES * lines), (z, y, x)))
        return min(found)[1]


class BlockTile:
    def __init__(self, thread: ThreadTile, target: Target) -> None:
        self.thread, self.target, self.config, self.layer = thread, target, thread.config, thread.layer
        config, layer, pixels = thread.config, thread.layer, thread.pixels
        (deep, down, across), size = layer.windows, layer.x.dtype.itemsize
        self.tile = tile = thread.block_tile()
        self.outputs = tuple(count * length for count, length in zip(tile, thread.shape, strict=True))
        # In the halo tile, from one thread tile to the next: rows down, and bytes across.
        self.row_step = config.rows * down.stride // down.spread
        self.column_step = config.columns * across.stride // across.spread * pixels.pixel_bytes
        steps = (self.row_step, tile[2]), (deep.stride, tile[1] * tile[2])
        wraps = [(apart, quads * self.column_step) if quads % 8 else None for apart, quads in steps]
        extents = tuple(map(SpreadWindow.inputs, layer.windows, self.outputs))
        self.halo = LoopedHalo(pixels, extents, config.threads, wraps, layer.one_row, skews=layer.planar)
        self.grid = tuple(map(ceil_div, thread.counts, tile))
        self.shares, self.stages = ceil_div(layer.filters, config.filters), layer.channels // config.channels
        self.blocks = layer.groups * layer.x.shape[1] * self.shares * math.prod((*self.grid, *layer.gaps, deep.spread))

        # The padding keeps the copies of neighbours in w in different banks.
        taps, tap_elements = deep.taps * down.taps * across.taps, thread.passes * 4 * thread.run * config.filters
        is_dense = layer.w.is_dense(-1) and not (layer.planar and thread.run > 1)
        most = math.gcd(layer.w.alignment(-1), VECTOR_BYTES) // size if is_dense else 1
        self.tap_width = math.gcd(most, config.channels, 4 * thread.run)
        self.tap_pitch = (tap_elements + thread.run * (4 if is_dense else 1)) * size
        self.tap_copies = taps * tap_elements // self.tap_width
        self.taps_bytes = round_up(taps * self.tap_pitch + VECTOR_BYTES, BANK_BYTES)  # ending in a vector of zeros
        self.stage_bytes = self.taps_bytes + round_up(self.halo.nbytes, BANK_BYTES)
        # The padding keeps the sums of four threads in different banks.
        total = layer.problem.accumulator.itemsize
        self.totals_pitch = config.threads // 4 * config.rows * config.columns * total + 4 * total * config.columns
        self.shared_bytes = max(
            min(self.stages, 2) * self.stage_bytes, layer.planar * config.filters * self.totals_pitch
        )
        self.blocks_per_sm = target.blocks_per_sm(config.threads, thread.registers, self.shared_bytes)
        self.is_legal = self.blocks_per_sm > 0 and self.blocks <= MAX_BLOCKS and self.halo.is_legal
