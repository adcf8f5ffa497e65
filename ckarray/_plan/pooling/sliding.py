"""Sliding windows on a tile (cuda_src/kernels/pool_sliding.cu)."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ..._problem import dtypes
from ..._problem.pooling import Pooling
from ..._problem.views import VECTOR_BYTES
from ..family import LAUNCH_CYCLES, MAX_BLOCKS, Config, Varied, ceil_div, overlapped, round_up
from ..halo import Halo
from ..steps import Launch, Step
from ..target import Target
from ..workspace import Workspace
from .config import TRIP_CYCLES, StageConfig, stage_of, write_cost
from .stage import Move, Program, Stage, identity

_MOST_TAPS = 200  # along an axis; all are unrolled
_MOST_PENDING_WORDS = 72  # registers for the planes that a window has yet to leave
_MOST_THREADS = 512
_CARRIERS = {dtype.itemsize: dtype for dtype in (*(np.dtype(f"u{size}") for size in (1, 2, 4, 8)), dtypes.COMPLEX128)}


def _has_channels(stage: Stage) -> bool:
    """Whether an axis that is not pooled lies within the last pooled one."""
    inner, x = stage.batch_rank - 1, stage.x
    return inner >= 0 and x.shape[inner] > 1 and abs(x.strides[inner]) < abs(x.strides[-1])


@lru_cache(maxsize=16)
def _boxed(stage: Stage, channels: int | None) -> Stage:
    """The stage with planes, rows and columns as its last axes, and any channels before them.

    Axes that are not pooled make up the three, with windows of one tap.
    """
    first, x = stage.batch_rank, stage.x
    batch = [axis for axis in range(first) if axis != channels]
    axes: list[int | None] = [*range(first, x.ndim)]
    if channels is None and _has_channels(stage):
        axes.append(batch.pop())
    while len(axes) < 3:
        axes.insert(0, batch.pop() if batch else None)
    windows = [
        identity(1) if a is None else identity(x.shape[a]) if a < first else stage.windows[a - first] for a in axes
    ]
    return stage.arranged([*batch, channels, *axes], windows)


def _joins(taps: int, count: int) -> float:
    """For `count` neighbouring windows."""
    block = min(taps, count)
    return count / block * (taps + 2 * block - 4 + (block == 1))


@dataclass(frozen=True)
class Sliding(StageConfig, Varied):
    route = "pooling, sliding windows on a tile"

    channels: int | None  # the axis of which a tile has a slab; without one, x goes through a halo tile
    slab: int
    rows: int
    columns: int
    run: int
    stack: int
    width: int
    marches_down: bool  # or else through the planes

    @staticmethod
    def every(problem: Pooling, target: Target) -> Iterator[Varied]:
        return candidates(stage_of(problem, target), target)

    def refitted(self, problem: Pooling, target: Target) -> Iterator[Config]:
        stage = stage_of(problem, target)
        for channels in _channel_choices(stage):
            if (channels is None) == (self.channels is None):
                box, config = _boxed(stage, channels), replace(self, channels=channels)
                fits = channels is None or (self.slab, self.width) == _slab(box)
                if fits and self.marches_down <= _may_march_down(box) and _tile(config, stage, target).march:
                    yield config

    def stage_cycles(self, stage: Stage, target: Target) -> float:
        return _tile(self, stage, target).cycles

    def stage_steps(self, stage: Stage, target: Target, workspace: Workspace) -> list[Step]:
        return [_tile(self, stage, target).launch()]


class _Tile:
    """A config's sizes on a stage, with the length of a block's march that fills the card best."""

    def __init__(self, config: Sliding, box: Stage, target: Target) -> None:
        self.config, self.box, self.staged = config, box, config.channels is None
        planes, rows, columns = box.windows
        self.threads = round_up(config.rows // config.stack * config.columns * config.slab // config.width, 32)
        self.lanes = 1 if self.staged else config.width  # of the first phase
        self.band_rows = config.rows + (rows.taps - 1) * (not config.marches_down)
        self.ring_rows = round_up(config.rows + rows.taps - 1, config.stack if config.marches_down else 1)
        self.ring_pitch = round_up(config.columns * config.slab * box.rule.cell.itemsize, 128)
        carrier, bands = _CARRIERS[box.x.dtype.itemsize], replace(rows, taps=1, outputs=rows.outputs + rows.taps - 1)
        x, outputs = replace(box.x, dtype=carrier), (self.band_rows, config.columns)
        self.halo = Halo(x, (planes, bands, columns), carrier, outputs, config.run, self.threads)
        self.shared_bytes = self.ring_rows * self.ring_pitch + self.staged * self.halo.nbytes
        by_registers = 65536 // (round_up(self.threads, 128) * self._registers())
        by_memory = target.blocks_holding(self.shared_bytes)
        self.resident = min(by_registers, by_memory, target.threads // self.threads, 16) * (
            self.threads <= _MOST_THREADS
        )

        steps = ceil_div(rows.outputs, config.rows) if config.marches_down else planes.outputs
        abreast = math.prod(map(box.count, self._walk(1))) // steps
        marches = {ceil_div(steps, max(waves * self.resident * target.sms // abreast, 1)) for waves in (1, 3)}
        most = MAX_BLOCKS // ceil_div(self.threads, 256)
        sizes = [(march, blocks) for march in marches if (blocks := abreast * ceil_div(steps, march)) <= most]
        timed = ((self._cycles(*size, target), size[0]) for size in sizes if self.resident)
        self.cycles, self.march = min(timed, default=(math.inf, 0))

    def _registers(self) -> int:
        config, cell = self.config, self.box.rule.cell.itemsize
        across, down = (ceil_div(lanes * (cell if cell > 1 else 4), 4) for lanes in (self.lanes, config.width))
        working = max(config.run * across * (1.5 if self.staged else 3), config.stack * down * 1.5)
        return round_up(40 + int(working) + (self.box.windows[0].taps - 1) * config.stack * down, 8)

    def _walk(self, march: int) -> list[Move]:
        config, channels = self.config, self.box.batch_rank - 1
        lengths = (1, config.rows * march) if config.marches_down else (march, config.rows)
        tile: dict[int | None, int] = dict(enumerate((config.slab, *lengths, config.columns), channels))
        return [Move(m.axis, m.outputs, config.slab * (m.axis == channels)) for m in self.box.items(tile)]

    def _slots(self) -> tuple[float, float]:
        """What a thread issues for a run, and for a stack."""
        config, (planes, rows, columns), rule = self.config, self.box.windows, self.box.rule
        reads, size = config.run + columns.taps - 1, self.box.x.dtype.itemsize
        across = self.lanes * (
            _joins(columns.taps, config.run) * rule.join_slots(self.lanes) + 6 * rule.noted * config.run
        )
        if self.staged:
            across += (reads * size + config.run * rule.cell.itemsize) / 8 + reads * (size < 4)
        else:
            across += 10 * reads + 3 * config.run
        joins = _joins(rows.taps, config.stack) + (planes.taps - 1) * config.stack
        down = joins * config.width * rule.join_slots(config.width) + 1.5 * (config.stack + rows.taps - 1)
        return 40 + across, 30 + down + config.stack * write_cost(self.box, config.width)

    def _cycles(self, march: int, blocks: int, target: Target) -> float:
        config, box, (planes, rows, columns) = self.config, self.box, self.box.windows
        size, cell = box.x.dtype.itemsize, box.rule.cell.itemsize
        if config.marches_down:
            steps = march + ceil_div(rows.taps - 1, config.rows)
            bands, stacks = (min(march * config.rows, rows.outputs) + rows.taps - 1) / config.rows, march * self.threads
        else:
            steps = march + planes.taps - 1
            bands, stacks = steps, steps * self.threads
        runs = bands * round_up(self.band_rows * config.columns // config.run * config.slab // self.lanes, 32)
        across, down = self._slots()
        slots = runs * across + stacks * down + steps * self.threads * (20 + self.staged * self.halo.instructions)
        fetched = (steps if self.staged else bands) * self.band_rows * (config.columns + columns.taps - 1)
        fetched *= max(config.slab * size, min(abs(box.x.strides[-1]), 32))
        shared = fetched + runs * self.lanes * ((config.run + columns.taps - 1) * size + config.run * cell)
        shared += stacks * (2 * config.stack + rows.taps - 1) * max(config.width * cell, 4)

        each = ceil_div(blocks, target.sms)
        together = min(self.resident, each)
        warps = together * self.threads / 32
        if together == 1 and not self.staged:  # nothing fills its waits for x
            warps /= 2
        # Part of each halo misses L2, and short rows of a tile use less of each page of memory.
        halo = max(blocks * fetched / (box.x.size * size) - 1, 0) * (0.45 if self.staged else 0.1)
        penalty = 1.05 + halo + 16 / (config.columns * config.slab * size) * (config.columns < columns.outputs)
        memory = target.memory_cycles(*box.views) * penalty * min(each * target.sms / blocks, 1.5)
        waiting = ceil_div(each, self.resident) * steps * 2 * TRIP_CYCLES
        busy = each * slots / (128 * warps / (warps + 5)), each * shared / 128
        return LAUNCH_CYCLES + TRIP_CYCLES + overlapped(memory, waiting, blocks * fetched / 2800, *busy)

    def launch(self) -> Launch:
        config, box, channels = self.config, self.box, self.box.batch_rank - 1
        moves = {name: Move(axis) for axis, name in enumerate(("plane", "row", "column"), box.batch_rank)}
        lanes = box.x.ndim - 1 if self.staged else channels
        program = Program(box, self._walk(self.march), config.width, lanes, 3, **moves, channel=Move(channels, own=1))
        if not self.staged:
            program.guard(2)
        kernel = program.kernel(
            "pool_sliding",
            self.halo.declaration(),
            Taps=tuple(window.taps for window in box.windows),
            **{name: getattr(config, name) for name in ("slab", "rows", "columns", "run", "stack", "marches_down")},
            **{name: getattr(self, name) for name in ("threads", "ring_rows", "ring_pitch", "resident")},
            store_width=math.gcd(config.run, VECTOR_BYTES // box.rule.cell.itemsize),
        )
        words = (*program.words, box.x.shape[channels], self.march, *self.halo.arguments(0))
        summary = f"tile {config.rows} x {config.columns} x {config.slab}, {self.march} steps"
        return Launch(kernel, program.items, self.threads, words, self.shared_bytes, summary)


@lru_cache(maxsize=256)
def _tile(config: Sliding, stage: Stage, target: Target) -> _Tile:
    return _Tile(config, _boxed(stage, config.channels), target)


def _fitted(outputs: int, lengths: Iterable[int], multiple: int) -> list[int]:
    """Each length, shortened to cut a short axis evenly. A long axis then needs no kernel of its own."""
    even = (length if outputs > 4 * length else ceil_div(outputs, ceil_div(outputs, length)) for length in lengths)
    return sorted({round_up(length, multiple) for length in even})


def _slab(box: Stage) -> tuple[int, int]:
    """The channels of a tile, and of a thread."""
    size = max(box.rule.cell.itemsize, box.x.dtype.itemsize)
    width = next(n for n in (16, 8, 4, 2, 1) if n == 1 or (n * size <= VECTOR_BYTES and box.x.holds_vectors(-4, n)))
    return min(box.x.shape[-4], 128 // size), width


def _may_march_down(box: Stage) -> bool:
    planes, rows, _ = box.windows
    return planes.taps == 1 and (rows.taps > 1 or planes.outputs == 1)


def _channel_choices(stage: Stage) -> list[int | None]:
    return [stage.batch_rank - 1, None][: 1 + (len(stage.windows) < 3)] if _has_channels(stage) else [None]


def _shares(box: Stage, staged: bool) -> list[tuple[int, int, int, int]]:
    """The slab, run, stack and width that are worth a try."""
    (planes, rows, columns), cell, size = box.windows, box.rule.cell.itemsize, box.x.dtype.itemsize
    widest = VECTOR_BYTES // max(cell, size)
    if staged:
        run = min(16 if columns.taps < 40 else 32, 128 // cell) if columns.taps > 3 else max(8, widest)
        # A tall stack shares more of a long window; a wide one moves more in an access.
        stacks = (16, 8) if rows.taps > 12 else (8, 4) if rows.taps > 6 else (4, 2)
        shares = [(1, run, stack, min(max(64 // (stack * cell), 1), widest)) for stack in stacks]
    else:
        slab, width = _slab(box)
        shares = [(slab, run, stack, width) for run, stack in ((8, 8), (4, 4), (4, 2))]
    tallest = 1 << (rows.outputs.bit_length() - 1)
    shares = [(slab, run, min(stack, tallest), width) for slab, run, stack, width in shares]
    return [s for s in shares if (planes.taps - 1) * s[2] * ceil_div(s[3] * cell, 4) <= _MOST_PENDING_WORDS]


def _configs(box: Stage, channels: int | None) -> Iterator[Sliding]:
    _, rows, columns = box.windows
    for slab, run, stack, width in _shares(box, channels is None):
        stacks = ceil_div(rows.outputs, stack)
        lengths = (threads * width // slab for threads in (32, 64, 128, 256, 512) if stacks < 8 or threads < 512)
        for across in _fitted(columns.outputs, filter(None, lengths), max(run, width // slab)):
            abreast = across * slab // width
            heights = (threads // abreast * stack for threads in (128, 256, _MOST_THREADS) if threads >= abreast)
            for down in _fitted(rows.outputs, heights, stack):
                marches_down = _may_march_down(box) and down < rows.outputs
                yield Sliding(channels, slab, down, across, run, stack, width, marches_down)


def candidates(stage: Stage, target: Target) -> Iterator[Sliding]:
    windows, x = stage.windows, stage.x
    if any(w.stride > 1 or w.dilation > 1 or w.taps > _MOST_TAPS for w in windows) or all(
        w.outputs == 1 for w in windows
    ):
        return
    if not x.size or stage.taps < 4 or stage.rule.cell.itemsize > VECTOR_BYTES:
        return
    for channels in _channel_choices(stage):
        for config in dict.fromkeys(_configs(_boxed(stage, channels), channels)):
            if _tile(config, stage, target).march:
                yield config
