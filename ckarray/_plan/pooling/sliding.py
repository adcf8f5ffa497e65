"""Sliding and strided windows on a tile (cuda_src/kernels/pool_sliding.cu)."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, distinct_bytes
from ..arguments import launch
from ..family import MAX_BLOCKS, Fit, ceil_div, estimate_registers, overlapped, round_up
from ..pool_pass import Pass, overlap, spacing
from ..steps import Step
from ..target import BANK_BYTES, SECTOR_BYTES, Target
from ..workspace import Workspace
from .family import PassFamily
from .grid import Grid, tiles
from .volume import Sliding, Volume, most_taps, reads

_LEAST_APART_TAPS = 10  # of windows that do not overlap; smaller ones move as fast as memory without a tile
_MOST_DILATION = 1024  # so that positions within a tile fit 32 bits


class SlidingFamily(PassFamily[Sliding]):
    has_many_kernels = takes_cval = True
    shared_slowness, most_listed = 1.05, 4

    def __init__(self, problem: Pass, target: Target) -> None:
        super().__init__(problem := _in_pairs(problem), target)
        x, inner = problem.x, problem.batch_rank - 1
        # An axis that lies within the last pooled one is a tile's channels, or else its columns.
        has_channels = inner >= 0 and x.shape[inner] > 1 and abs(x.strides[inner]) < abs(x.strides[-1])
        self.volumes = [Volume(problem, inner, as_channels=True)] if has_channels else []
        if not has_channels or len(problem.windows) < 3:
            self.volumes.append(Volume(problem, inner if has_channels else None, as_channels=False))
        self.memory_bytes = distinct_bytes(*problem.views)

    @staticmethod
    def takes(problem: Pass) -> bool:
        windows, most = problem.windows, most_taps(problem)
        slides = all(w.hop <= w.taps <= most and w.dilation <= _MOST_DILATION for w in windows)
        is_small = problem.taps < (3 if any(overlap(w) > 1 for w in windows) else _LEAST_APART_TAPS)
        return slides and not is_small and problem.x.size > 0 and any(w.outputs > 1 for w in windows)

    def configs(self) -> Iterator[Sliding]:
        return iter(dict.fromkeys(config for volume in self.volumes for config in volume.configs()))

    def every_fit(self) -> Iterator[Fit]:
        return (fit for config in self.configs() for volume in self.volumes for fit in self._fitted(config, volume))

    def fits(self, config: Sliding) -> Iterator[Fit]:
        """The kernel, widened if the rows are long, and on a small image the one near it that cuts the image evenly."""
        for volume in self.volumes:
            own = volume.widened(config)
            for each in dict.fromkeys((own, volume.evened(own))):
                yield from self._fitted(each, volume)

    def _fitted(self, config: Sliding, volume: Volume) -> Iterator[Fit]:
        if volume.holds(config) and (tile := _Tile(config, self, volume)).blocks_per_sm:
            yield from (SlidingFit(config, tile, march) for march in sorted(tile.marches()))


def _in_pairs(problem: Pass) -> Pass:
    """Bytes are compared as 16-bit integers, two of which take one instruction."""
    reduction, is_whole = problem.reduction, not (problem.takes_partials or problem.gives_partials)
    if reduction.value.char in "bB" and is_whole and not reduction.indexed:
        return replace(problem, reduction=replace(reduction, value=np.dtype(f"{reduction.value.kind}2")))
    return problem


def _joins(window: Window, count: int) -> float:
    """For `count` neighbouring windows."""
    whole = (window.taps - 1) // window.hop
    block, pieces = min(whole + 1, count), 1 + (window.taps % window.hop > 0)
    within = reads(window, count) * (1 - 1 / window.hop)
    return within + count / block * (whole + 2 * block - 3 + (block == 1)) + (pieces - 1) * count


def _conflicts(offsets: list[int], size: int) -> float:
    """Shared memory's cycles for a warp's access of `size` bytes at each of these offsets."""
    word = min(max(size, 4), VECTOR_BYTES)
    together = BANK_BYTES // word
    banks = Counter(at % together for at in {offset // word for offset in offsets[:together]})
    return max(banks.values()) * max(size // 4, 1)


@functools.lru_cache(maxsize=1024)
def _layout(least: int, size: int, distance: int, runs: int, residues: int) -> tuple[int, float]:
    """The pitch at which a warp's runs meet least in the banks, and the cycles of a read.

    A row has so many runs, `distance` elements apart, each of `residues` neighbouring elements.
    """
    places = [(lane // residues // runs, lane // residues % runs * distance + lane % residues) for lane in range(32)]
    pitches = range(least, least + (BANK_BYTES if runs * residues < 32 else 1), SECTOR_BYTES)
    cycles, pitch = min((_conflicts([row * pitch + at * size for row, at in places], size), pitch) for pitch in pitches)
    return pitch, cycles


class _Work(NamedTuple):
    """A block's, in one phase of one step."""

    issued: float  # instructions, of all threads
    serial: float  # cycles, if nothing else runs
    shared: float  # cycles of shared memory
    fetched: float  # bytes


class _Tile:
    """A kernel's sizes on a volume."""

    def __init__(self, config: Sliding, family: SlidingFamily, volume: Volume) -> None:
        self.config, self.family, self.volume, self.problem = config, family, volume, volume.problem
        (planes, rows, columns), size = self.problem.windows, self.problem.x.dtype.itemsize
        self.columns, (self.sweeps, self.row_threads) = volume.columns(config), volume.sweeps(config)
        self.pixels = (self.columns - 1) * columns.stride + columns.span
        self.band_rows = config.rows * rows.hop if config.marches_down else reads(rows, config.rows)
        self.together = rows.hop * math.gcd(config.stack, max(8 // rows.hop, 1))
        self.ring_rows = round_up(reads(rows, config.rows), self.together if config.marches_down else 1)
        self.row_runs = config.runs * spacing(columns) * config.vectors
        self.found_bytes = config.lanes * self.problem.reduction.partial_bytes

        self.pitch, self.read_cycles = SECTOR_BYTES, max(config.lanes * size / 4, 1.0)
        if config.is_staged:
            least = round_up(
                self.pixels * config.channels * size + SECTOR_BYTES - min(size, VECTOR_BYTES), SECTOR_BYTES
            )
            distance = config.run * spacing(columns) * columns.stride * config.channels
            self.pitch, self.read_cycles = _layout(least, size, distance, config.runs, self.row_runs // config.runs)
        self.stage_bytes = config.is_staged * self.band_rows * self.pitch
        self.row_vectors = self.pitch // VECTOR_BYTES
        sharing = max(config.threads // self.band_rows, min(self.row_vectors // 4, 32), 4)
        self.copiers = 1 << (min(sharing, config.threads).bit_length() - 1)
        ring_bytes = self.ring_rows * self.row_runs * config.run * self.found_bytes
        outputs = config.rows * self.sweeps * self.row_threads
        kept_bytes = config.scans_planes * (planes.taps - 1) * outputs * self.found_bytes
        self.shared_bytes = config.stages * self.stage_bytes + ring_bytes + kept_bytes

        self.join = config.lanes * self.problem.reduction.join_instructions(config.lanes)
        self.words = ceil_div(self.found_bytes, 4)
        working = max(config.run * (1.25 if config.is_staged else 3), config.stack * 1.5)
        registers = estimate_registers(4 * (working * self.words + volume.pending_words(config)), 40)
        self.blocks_per_sm = family.target.blocks_per_sm(config.threads, registers, self.shared_bytes)
        self.band, self.descent = self._band(), self._descent()

        deep, down = ceil_div(planes.outputs, spacing(planes)), ceil_div(rows.outputs, config.rows * spacing(rows))
        self.length, others = (
            (down, deep) if config.marches_down else (deep, down)
        )  # of the march, and of the other axis
        *batch, channels = self.problem.x.shape[:-3]
        across = ceil_div(channels, config.channels) * ceil_div(columns.outputs, self.columns)
        self.beside = math.prod(batch) * across * others * spacing(planes) * spacing(rows)

    def blocks(self, march: int) -> int:
        return self.beside * ceil_div(self.length, march)

    def marches(self) -> set[int]:
        """The lengths of a block's march that fill the card."""
        slots, most = self.blocks_per_sm * self.family.target.sms, MAX_BLOCKS // ceil_div(self.config.threads, 256)
        lengths = (ceil_div(self.length, max(waves * slots // self.beside, 1)) for waves in (1, 4))
        return {march for march in lengths if self.blocks(march) <= most}

    def _band(self) -> _Work:
        """To fetch a step's rows and reduce them across."""
        config, rates, x, columns = self.config, self.family.rates, self.problem.x, self.problem.windows[2]
        runs, loads, fetch = self.band_rows * self.row_runs, reads(columns, config.run), 0.0
        read, shared = rates.read_instructions, loads * self.read_cycles + config.run * self.words
        if config.is_staged:
            read, shared = 2 * config.lanes - 1, shared + (config.lanes - 1) * loads * self.read_cycles
            copies = 4 * self.row_vectors if self.volume.is_dense else 2 * rates.read_instructions * self.pixels
            padded = min(2 * self.columns / columns.outputs, 1) * columns.reads_padding  # of the tiles
            fetch = rates.row_instructions + padded * rates.padding_instructions + copies / self.copiers
        read += rates.run_index_instructions * self.problem.reduction.has_integer * config.lanes
        run = rates.run_instructions + _joins(columns, config.run) * self.join + loads * read + config.run
        copiers, rounds = self.band_rows * self.copiers, ceil_div(runs, config.threads)
        pixel_bytes = max(config.channels * x.dtype.itemsize, min(abs(x.strides[-1]), SECTOR_BYTES))
        fetched = self.band_rows * (self.pixels * pixel_bytes + SECTOR_BYTES)
        waiting = rounds * rates.run_cycles
        if config.is_staged:
            waiting = (rates.stage_cycles + fetched / rates.stage_bytes) / config.stages**2
        serial = (ceil_div(copiers, config.threads) * fetch + rounds * run) * rates.serial_cycles + waiting
        return _Work(
            copiers * fetch + round_up(runs, 32) * run, serial, fetched / BANK_BYTES + runs * shared / 32, fetched
        )

    def _descent(self) -> _Work:
        """To reduce a step's rows down, and write them."""
        config, rates, (planes, rows, _) = self.config, self.family.rates, self.problem.windows
        write, threads = self.family.write_instructions, round_up(self.row_threads * config.stacks, 32)
        written = (config.lanes * write(1) if config.is_staged else write(config.lanes)) / planes.hop
        joins = 3 if config.scans_planes else (planes.taps - 1) // planes.hop + 2 * (planes.hop > 1)
        accesses = reads(rows, config.stack) + 4 * config.scans_planes * config.stack
        stack = (_joins(rows, config.stack) + joins * config.stack) * self.join + accesses + config.stack * written
        stack = rates.stack_instructions + self.sweeps * stack
        shared = self.sweeps * (accesses * self.words + config.stack * config.lanes / planes.hop)
        return _Work(threads * stack, stack * rates.serial_cycles, threads * shared / 32, 0)

    def cycles(self, march: int) -> float:
        blocks = self.blocks(march)
        config, target, rates, problem = self.config, self.family.target, self.family.rates, self.problem
        (planes, rows, columns), x, band, descent = problem.windows, problem.x, self.band, self.descent
        # What hangs over the ends of the axes is not fetched, and costs about half of the other work.
        used = columns.outputs / round_up(columns.outputs, self.columns)
        if config.marches_down:
            bands = reads(rows, min(march * config.rows, ceil_div(rows.outputs, spacing(rows)))) / self.band_rows
            steps, descents, useful = march + ceil_div(rows.taps - rows.hop, self.band_rows), march, march
        else:
            bands = steps = descents = reads(planes, march)
            used, useful = used * rows.outputs / round_up(rows.outputs, config.rows), march * planes.hop
        fetched, each = blocks * used * bands * band.fetched, ceil_div(blocks, target.sms)
        used = 1 - (1 - used) / 2
        issued = (
            used * (bands * band.issued + descents * descent.issued) + steps * config.threads * rates.step_instructions
        )
        issue = issued / 128 * rates.sliding_issue_slowness
        serial = (
            bands * band.serial + descents * descent.serial + steps * rates.step_cycles + rates.own_issue_share * issue
        )
        waves = each / min(each, self.blocks_per_sm)
        waves += rates.last_wave_share * (math.ceil(waves) - waves)

        reading = x.distinct_size * x.dtype.itemsize / self.family.memory_bytes
        row_bytes = self.columns * config.channels * x.dtype.itemsize if self.columns < columns.outputs else math.inf
        row_bytes = row_bytes if config.is_staged else config.channels * x.dtype.itemsize
        memory = rates.sliding_slowness + rates.halo_share * max(fetched / self.family.memory_bytes - reading, 0)
        memory += reading * (
            rates.warm_up_share * max(bands / useful - 1, 0) + rates.read_row_bytes / (row_bytes * columns.stride)
        )
        memory += (1 - reading) * rates.written_row_bytes / row_bytes + rates.single_wave_share / waves
        memory *= self.family.memory_bytes / target.memory_rate * max(target.sms / blocks, 1) ** 0.5
        shared = used * (bands * band.shared + descents * descent.shared) * rates.bank_slowness
        limits = memory, waves * serial, each * issue, each * shared, fetched / (rates.sliding_l2_bytes * target.sms)
        ramp = min(rates.ramp_cycles, rates.ramp_share * max(memory, each * issue))
        return target.launch_cycles + rates.trip_cycles + ramp + overlapped(*limits)

    def launch(self, march: int) -> Step:
        config, problem, windows = self.config, self.problem, self.problem.windows
        channels, (deep, down, _) = problem.batch_rank - 1, map(spacing, windows)
        lengths = (deep, config.rows * march * down) if config.marches_down else (march * deep, config.rows * down)
        walk = tiles(problem.x, dict(enumerate((config.channels, *lengths, self.columns), channels)))
        steps = {name: axis for axis, name in enumerate(("plane", "row", "column"), problem.batch_rank)}
        width = 1 if config.is_staged else config.lanes
        grid = Grid(problem, walk, width, [channels], steps | {"channel": channels}, least_rank=3)
        if not config.is_staged:
            grid.guard(-1)
        sizes = "columns sweeps row_threads ring_rows together pitch stage_bytes copiers blocks_per_sm"
        source = grid.source(
            Taps=tuple(window.taps for window in windows),
            Strides=tuple(window.stride for window in windows),
            Dilations=tuple(window.dilation for window in windows),
            Spacings=tuple(map(spacing, windows)),
            **vars(config),
            rows=config.rows,
            is_dense=self.volume.is_dense,
            **{name: getattr(self, name) for name in sizes.split()},
        )
        lowest, highest = (end - problem.x.offset for end in problem.x.span)
        return launch(
            "pool_sliding",
            source,
            grid.arguments | {"march": march, "tile": {"lowest": lowest, "highest": highest}},
            blocks=grid.items * deep * down,
            threads=config.threads,
            shared_bytes=self.shared_bytes,
            summary=f"tile {config.rows} x {self.columns} x {config.channels}, {march} steps",
        )


@dataclass
class SlidingFit(Fit):
    config: Sliding
    tile: _Tile
    march: int  # a block's planes of outputs, or its tiles of rows

    def cycles(self) -> float:
        return self.tile.cycles(self.march)

    def steps(self, workspace: Workspace) -> list[Step]:
        return [self.tile.launch(self.march)]
