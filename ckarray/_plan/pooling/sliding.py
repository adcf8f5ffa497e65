"""Sliding windows on a tile (cuda_src/kernels/pool_sliding.cu)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..._problem import dtypes
from ..._problem.views import VECTOR_BYTES
from ..arguments import launch
from ..family import MAX_BLOCKS, Config, Fit, ceil_div, estimate_registers, overlapped, round_up
from ..halo import PlaneHalo
from ..pool_pass import Pass, identity
from ..steps import Step
from ..target import BANK_BYTES, LINE_BYTES, SECTOR_BYTES, Target
from ..workspace import Workspace
from .family import PassFamily
from .grid import Grid, tiles

_MOST_TAPS = 200  # along an axis; all are unrolled
_MOST_PENDING_WORDS = 72  # registers for the planes that a window has yet to leave
_MOST_THREADS = 512
_LONG_AXIS_TILES = 4  # an axis of more is not worth a kernel that cuts it evenly
_CARRIERS = {dtype.itemsize: dtype for dtype in (*(np.dtype(f"u{size}") for size in (1, 2, 4, 8)), dtypes.COMPLEX128)}


@dataclass(frozen=True)
class Sliding(Config):
    route = "pooling, sliding windows on a tile"

    channels: int  # of a tile; with 1, x goes through a halo tile
    rows: int
    columns: int
    run: int
    stack: int
    width: int
    marches_down: bool  # or else through the planes

    @property
    def row_threads(self) -> int:
        return self.columns * self.channels // self.width

    @property
    def threads(self) -> int:
        return round_up(self.rows // self.stack * self.row_threads, 32)


class _Volume:
    """The pass with planes, rows and columns as its last axes, and before them the channels, or an axis of length 1.

    Axes that are not pooled make up the three, with windows of one tap.
    """

    def __init__(self, problem: Pass, inner: int | None, as_channels: bool) -> None:
        first, x = problem.batch_rank, problem.x
        batch = [axis for axis in range(first) if axis != inner]
        axes: list[int | None] = [*range(first, x.ndim), *[inner] * (inner is not None and not as_channels)]
        while len(axes) < 3:
            axes.insert(0, batch.pop() if batch else None)
        by_axis = [*map(identity, x.shape[:first]), *problem.windows]
        windows = [identity(1) if axis is None else by_axis[axis] for axis in axes]
        self.problem = problem.arranged([*batch, inner if as_channels else None, *axes], windows)
        x, (planes, rows, columns) = self.problem.x, windows
        size = max(problem.reduction.partial_bytes, x.dtype.itemsize)
        self.channels = min(x.shape[-4], LINE_BYTES // size)  # of a tile
        widths = (n for n in (16, 8, 4, 2) if n * size <= VECTOR_BYTES and (not as_channels or x.holds_vectors(-4, n)))
        self.widest = next(widths, 1)
        self.may_march_down = planes.taps == 1 and (rows.taps > 1 or planes.outputs == 1)
        self.halo_x = replace(x, dtype=_CARRIERS[x.dtype.itemsize])
        self.halo_windows = planes, replace(rows, taps=1, outputs=rows.outputs + rows.taps - 1), columns

    def thread_tiles(self) -> list[tuple[int, int, int]]:
        """The run, stack and width that are worth a try."""
        (planes, rows, columns), size = self.problem.windows, self.problem.reduction.partial_bytes
        if self.channels == 1:
            run = min(16 if columns.taps < 40 else 32, 128 // size) if columns.taps > 3 else max(8, self.widest)
            # A tall stack shares more of a long window; a wide one moves more in an access.
            stacks = (16, 8) if rows.taps > 12 else (8, 4) if rows.taps > 6 else (4, 2)
            found = [(run, stack, min(max(64 // (stack * size), 1), self.widest)) for stack in stacks]
        else:
            found = [(run, stack, self.widest) for run, stack in ((8, 8), (4, 4), (4, 2))]
        tallest = 1 << (rows.outputs.bit_length() - 1)
        found = [(run, min(stack, tallest), width) for run, stack, width in found]
        return [t for t in found if (planes.taps - 1) * t[1] * ceil_div(t[2] * size, 4) <= _MOST_PENDING_WORDS]

    def tile(self, run: int, stack: int, width: int, columns: int, threads: int) -> Sliding:
        """Of at most so many columns and threads, and less where that cuts a small image evenly."""
        outputs = [window.outputs for window in self.problem.windows]
        columns = _even(outputs[2], columns, max(run, width // self.channels))
        rows = _even(outputs[1], max(threads * width // (columns * self.channels), 1) * stack, stack)
        return Sliding(self.channels, rows, columns, run, stack, width, self.may_march_down and rows < outputs[1])


def _even(outputs: int, length: int, multiple: int) -> int:
    cuts = ceil_div(outputs, length)
    return round_up(length if cuts > _LONG_AXIS_TILES else ceil_div(outputs, cuts), multiple)


def _joins(taps: int, count: int) -> float:
    """For `count` neighbouring windows."""
    block = min(taps, count)
    return count / block * (taps + 2 * block - 4 + (block == 1))


class SlidingFamily(PassFamily[Sliding]):
    has_many_kernels = True

    def __init__(self, problem: Pass, target: Target) -> None:
        super().__init__(problem, target)
        x, inner = problem.x, problem.batch_rank - 1
        # An axis that lies within the last pooled one is a tile's channels, or else its columns.
        has_channels = inner >= 0 and x.shape[inner] > 1 and abs(x.strides[inner]) < abs(x.strides[-1])
        volumes = [_Volume(problem, inner, as_channels=True)] if has_channels else []
        if not has_channels or len(problem.windows) < 3:
            volumes.append(_Volume(problem, inner if has_channels else None, as_channels=False))
        self.volumes = {volume.channels: volume for volume in volumes}

    @staticmethod
    def takes(problem: Pass) -> bool:
        windows = problem.windows
        slides = all(w.stride == w.dilation == 1 and w.taps <= _MOST_TAPS for w in windows)
        is_worthwhile = problem.taps >= 4 and problem.x.size > 0 and any(w.outputs > 1 for w in windows)
        return slides and is_worthwhile and problem.reduction.partial_bytes <= VECTOR_BYTES

    def configs(self) -> Iterator[Sliding]:
        found = (
            volume.tile(run, stack, width, row_threads * width // volume.channels, threads)
            for volume in self.volumes.values()
            for run, stack, width in volume.thread_tiles()
            for threads in (128, 256, _MOST_THREADS)
            for row_threads in (32, 64, 128, 256, 512)
            if row_threads * width >= volume.channels
            and (row_threads < 512 or volume.problem.windows[1].outputs <= 7 * stack)
        )
        return iter(dict.fromkeys(found))

    def every_fit(self) -> Iterator[Fit]:
        return (fit for config in self.configs() for fit in self._fitted(config))

    def fits(self, config: Sliding) -> Iterator[Fit]:
        """The kernel itself, and on a small image the kernel of about its size that cuts the image evenly."""
        if not (volume := self.volumes.get(config.channels)):
            return
        outputs = volume.problem.windows[2].outputs
        cuts = max(round(outputs / config.columns), 1)
        columns = config.columns if cuts > _LONG_AXIS_TILES else ceil_div(outputs, cuts)
        even = volume.tile(config.run, config.stack, config.width, columns, 1 << (config.threads - 1).bit_length())
        for each in dict.fromkeys((config, even)):
            yield from self._fitted(each)

    def _fitted(self, config: Sliding) -> Iterator[Fit]:
        volume = self.volumes[config.channels]
        is_legal = config.width <= volume.widest and config.marches_down <= volume.may_march_down
        if is_legal and config.threads <= _MOST_THREADS:
            tile = _Tile(config, self, volume)
            yield from (SlidingFit(config, tile, march) for march in tile.marches)


class _Tile:
    """A kernel's sizes on a volume, and the lengths of a block's march that fill the card."""

    def __init__(self, config: Sliding, family: SlidingFamily, volume: _Volume) -> None:
        self.config, self.family, self.problem, self.has_halo = config, family, volume.problem, config.channels == 1
        problem, target, threads = volume.problem, family.target, config.threads
        (planes, rows, columns), size = problem.windows, problem.reduction.partial_bytes
        self.lanes = 1 if self.has_halo else config.width  # of the first phase
        self.band_rows = config.rows + (rows.taps - 1) * (not config.marches_down)
        self.ring_rows = round_up(config.rows + rows.taps - 1, config.stack if config.marches_down else 1)
        self.ring_pitch = round_up(config.columns * config.channels * size, BANK_BYTES)
        x, outputs = volume.halo_x, (self.band_rows, config.columns)
        self.halo = PlaneHalo(x, volume.halo_windows, x.dtype, outputs, config.run, threads)
        self.shared_bytes = self.ring_rows * self.ring_pitch + (self.halo.nbytes if self.has_halo else 0)
        self.blocks_per_sm = target.blocks_per_sm(threads, self._registers(), self.shared_bytes)

        down = ceil_div(rows.outputs, config.rows)
        steps, beside = (down, planes.outputs) if config.marches_down else (planes.outputs, down)
        beside *= math.prod(x.shape[:-4]) * ceil_div(x.shape[-4], config.channels)
        beside *= ceil_div(columns.outputs, config.columns)
        slots, most = self.blocks_per_sm * target.sms, MAX_BLOCKS // ceil_div(threads, 256)
        lengths = (ceil_div(steps, max(waves * slots // beside, 1)) for waves in (1, 3) if slots)
        # By the steps of a block's march, the blocks.
        self.marches = {march: blocks for march in lengths if (blocks := beside * ceil_div(steps, march)) <= most}

    def _registers(self) -> int:
        config, size = self.config, self.problem.reduction.partial_bytes
        across, down = (round_up(lanes * (size if size > 1 else 4), 4) for lanes in (self.lanes, config.width))
        working = max(config.run * across * (1.5 if self.has_halo else 3), config.stack * down * 1.5)
        return estimate_registers(working + (self.problem.windows[0].taps - 1) * config.stack * down, 40)

    def _instructions(self, runs: float, stacks: float, steps: float) -> float:
        """For so many runs, stacks and steps of single threads."""
        config, rates, reduction = self.config, self.family.rates, self.problem.reduction
        (planes, rows, columns), size = self.problem.windows, self.problem.x.dtype.itemsize
        reads = config.run + columns.taps - 1
        run = _joins(columns.taps, config.run) * reduction.join_instructions(self.lanes)
        run += rates.run_index_instructions * reduction.has_integer * config.run
        run = rates.run_instructions + self.lanes * run
        if self.has_halo:
            run += (reads * size + config.run * reduction.partial_bytes) * rates.byte_instructions + reads * (size < 4)
        else:
            run += rates.read_instructions * reads + rates.run_store_instructions * config.run
        joins = _joins(rows.taps, config.stack) + (planes.taps - 1) * config.stack
        stack = rates.stack_instructions + joins * config.width * reduction.join_instructions(config.width)
        stack += rates.ring_instructions * (config.stack + rows.taps - 1)
        stack += config.stack * self.family.write_instructions(config.width)
        step = rates.step_instructions + (self.halo.instructions if self.has_halo else 0)
        return runs * run + stacks * stack + steps * step

    def cycles(self, march: int, blocks: int) -> float:
        config, target, rates, x = self.config, self.family.target, self.family.rates, self.problem.x
        (planes, rows, columns), threads = self.problem.windows, config.threads
        size, partial = x.dtype.itemsize, self.problem.reduction.partial_bytes
        if config.marches_down:
            steps = march + ceil_div(rows.taps - 1, config.rows)
            bands, stacks = (min(march * config.rows, rows.outputs) + rows.taps - 1) / config.rows, march * threads
        else:
            steps = march + planes.taps - 1
            bands, stacks = steps, steps * threads
        runs = bands * round_up(self.band_rows * config.columns // config.run * config.channels // self.lanes, 32)
        issued = self._instructions(runs, stacks, steps * threads)
        fetched = (steps if self.has_halo else bands) * self.band_rows * (config.columns + columns.taps - 1)
        fetched *= max(config.channels * size, min(abs(x.strides[-1]), SECTOR_BYTES))
        shared = fetched + runs * self.lanes * ((config.run + columns.taps - 1) * size + config.run * partial)
        shared += stacks * (2 * config.stack + rows.taps - 1) * max(config.width * partial, 4)

        each = ceil_div(blocks, target.sms)
        together = min(self.blocks_per_sm, each)
        warps = together * threads / 32
        if together == 1 and not self.has_halo:  # nothing fills its waits for x
            warps /= 2
        missed = rates.halo_share if self.has_halo else rates.border_share
        halo = missed * max(blocks * fetched / (x.size * size) - 1, 0)
        paging = rates.tile_row_bytes / (config.columns * config.channels * size) * (config.columns < columns.outputs)
        memory = target.memory_cycles(*self.problem.views)
        memory *= (rates.sliding_slowness + halo + paging) * min(each * target.sms / blocks, rates.tail_slowness)
        waiting = ceil_div(each, self.blocks_per_sm) * steps * 2 * rates.trip_cycles
        busy = each * issued / 128 * (1 + rates.lone_warp_share / warps), each * shared / BANK_BYTES
        l2 = blocks * fetched / (rates.sliding_l2_bytes * target.sms)
        return target.launch_cycles + rates.trip_cycles + overlapped(memory, waiting, l2, *busy)

    def launch(self, march: int) -> Step:
        config, problem = self.config, self.problem
        channels = problem.batch_rank - 1
        lengths = (1, config.rows * march) if config.marches_down else (march, config.rows)
        walk = tiles(problem.x, dict(enumerate((config.channels, *lengths, config.columns), channels)))
        steps = {name: axis for axis, name in enumerate(("plane", "row", "column"), problem.batch_rank)}
        lanes = [steps["column"] if self.has_halo else channels]
        grid = Grid(problem, walk, config.width, lanes, steps | {"channel": channels}, overhangs=True, least_rank=3)
        if not self.has_halo:
            grid.guard_last_axis()
        source = grid.source(
            Taps=tuple(window.taps for window in problem.windows),
            **vars(config),
            threads=config.threads,
            **{name: getattr(self, name) for name in ("ring_rows", "ring_pitch", "blocks_per_sm")},
            store_width=math.gcd(config.run, VECTOR_BYTES // problem.reduction.partial_bytes),
        )
        return launch(
            "pool_sliding",
            source + self.halo.declaration().removeprefix("#pragma once\n"),
            grid.arguments | {"steps": march, "halo": self.halo.record(0)},
            blocks=grid.items,
            threads=config.threads,
            shared_bytes=self.shared_bytes,
            summary=f"tile {config.rows} x {config.columns} x {config.channels}, {march} steps",
        )


@dataclass
class SlidingFit(Fit):
    config: Sliding
    tile: _Tile
    march: int  # the steps of a block

    def cycles(self) -> float:
        return self.tile.cycles(self.march, self.tile.marches[self.march])

    def steps(self, workspace: Workspace) -> list[Step]:
        return [self.tile.launch(self.march)]
