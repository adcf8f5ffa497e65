"""A pooling as the sliding kernel sees it, and the kernels that are worth a try on it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES
from ..family import Config, ceil_div, even_share, vector_width
from ..pool_pass import Pass, identity, spacing
from ..target import LINE_BYTES

_MOST_STAGED_CHANNELS = 32
_MOST_THREAD_WORDS = 64  # of a run or a stack
_MOST_PENDING_WORDS = 72  # registers for the planes that a window has yet to leave
_LEAST_SCANNED_TAPS = 5
_TALL_TAPS = 48  # beyond which a ring is worth narrower tiles and larger blocks
_MOST_SWEEPS = 64
_MOST_TAPS = 320, 112  # along an axis, of a plain reduction and of one with long joins
_LONG_JOIN_INSTRUCTIONS = 10
_LONG_AXIS_TILES = 4  # an axis of more is not worth a kernel that cuts it evenly
_BAND_BYTES = 18 << 10, 40 << 10  # what a step fetches, at most


@dataclass(frozen=True)
class Sliding(Config):
    route = "pooling, sliding windows on a tile"

    is_staged: bool  # x goes through shared memory; otherwise threads read vectors of channels from it
    channels: int
    lanes: int
    run: int
    runs: int  # in a row, for each lane and residue
    stack: int
    stacks: int
    threads: int
    stages: int
    marches_down: bool  # or else through the planes
    scans_planes: bool  # in shared memory; otherwise each joins the open windows in registers

    @property
    def rows(self) -> int:
        return self.stack * self.stacks

    @property
    def vectors(self) -> int:
        """The threads that share a pixel."""
        return self.channels if self.is_staged else self.channels // self.lanes


def reads(window: Window, count: int) -> int:
    """The taps of so many windows."""
    return (count - 1) * window.hop + window.taps


def most_taps(problem: Pass) -> int:
    """All are unrolled, so this bounds the time to compile them."""
    reduction = problem.reduction
    return _MOST_TAPS[reduction.has_integer or reduction.join_instructions(2) >= _LONG_JOIN_INSTRUCTIONS]


class Volume:
    """The pass with planes, rows and columns as its last axes, and before them the channels, or an axis of length 1.

    Axes that are not pooled make up the three, with windows of one tap. `inner` is one that lies within the others.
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
        self.is_dense = x.is_dense(-4) and (x.shape[-1] == 1 or x.strides[-1] == x.shape[-4] * x.dtype.itemsize)
        self.may_march_down = planes.taps == 1 and (rows.taps > 1 or planes.outputs == 1)
        self.most_reads = 3 * most_taps(problem)  # of a thread, in one phase

        # By whether a kernel is staged: its channels, and its most lanes.
        self.sources: dict[bool, tuple[int, int]] = {}
        size = max(problem.reduction.partial_bytes, x.dtype.itemsize)
        if not as_channels or (self.is_dense and x.shape[-4] <= _MOST_STAGED_CHANNELS):
            self.sources[True] = x.shape[-4], 2 if size <= 4 else 1
        if as_channels and (len(problem.windows) > 1 or columns.stride == 1):  # long strides leave L1 between two reads
            self.sources[False] = min(x.shape[-4], LINE_BYTES // size), vector_width(x, -4, VECTOR_BYTES // size)

    def columns(self, config: Sliding) -> int:
        return config.runs * config.run * spacing(self.problem.windows[2]) * (config.lanes if config.is_staged else 1)

    def sweeps(self, config: Sliding) -> tuple[int, int]:
        """How many columns a thread of the second phase has, and how many such threads a row has."""
        columns = config.runs * config.run * spacing(self.problem.windows[2])
        together = even_share(columns, max(config.threads // config.stacks // config.vectors, 1))
        return ceil_div(columns, together), together * config.vectors

    def pending_words(self, config: Sliding) -> int:
        planes, words = self.problem.windows[0], ceil_div(config.lanes * self.problem.reduction.partial_bytes, 4)
        kept = 1 if config.scans_planes else (planes.taps - 1) // planes.hop + (planes.hop > 1)
        return kept * config.stack * self.sweeps(config)[0] * words

    def holds(self, config: Sliding) -> bool:
        channels, lanes = self.sources.get(config.is_staged, (0, 0))
        if config.channels != channels or config.lanes > lanes or config.marches_down > self.may_march_down:
            return False
        (sweeps, row_threads), (planes, rows, columns) = self.sweeps(config), self.problem.windows
        if config.scans_planes and (planes.hop > 1 or planes.taps == 1):
            return False
        unrolled = max(sweeps * reads(rows, config.stack), reads(columns, config.run) * config.lanes**config.is_staged)
        is_small = sweeps <= _MOST_SWEEPS and unrolled <= self.most_reads
        fits_block = row_threads * config.stacks <= config.threads
        return is_small and fits_block and self.pending_words(config) <= _MOST_PENDING_WORDS

    def evened(self, config: Sliding) -> Sliding:
        """The kernel of about its size that cuts a small image evenly."""
        _, rows, columns = self.problem.windows
        runs = _even(ceil_div(columns.outputs, self.columns(config) // config.runs), config.runs)
        stacks = _even(ceil_div(rows.outputs, config.stack * spacing(rows)), config.stacks)
        marches_down = self.may_march_down and stacks * config.stack * spacing(rows) < rows.outputs
        if (runs, stacks, marches_down) == (config.runs, config.stacks, config.marches_down):
            return config
        return replace(config, runs=runs, stacks=stacks, marches_down=marches_down)

    def widened(self, config: Sliding) -> Sliding:
        """On long rows, a kernel that was evened for short ones gets back its whole warps and sectors."""
        runs = 1 << (config.runs - 1).bit_length()
        is_long = self.problem.windows[2].outputs * config.runs > _LONG_AXIS_TILES * self.columns(config) * runs
        return replace(config, runs=runs) if is_long and runs > config.runs else config

    def configs(self) -> Iterator[Sliding]:
        planes, rows, columns = self.problem.windows
        scans = (False, True) if planes.hop == 1 and planes.taps >= _LEAST_SCANNED_TAPS else (False,)
        for is_staged, (channels, lanes) in self.sources.items():
            if is_staged and self.problem.reduction.partial_bytes != 2:  # only pairs join together
                lanes = 1
            most = _MOST_THREAD_WORDS // ceil_div(lanes * self.problem.reduction.partial_bytes, 4)
            most //= 1 if is_staged else 2  # its loads wait in registers too
            stacks = {
                min(each, 1 << (rows.outputs.bit_length() - 1)) for each in _counts(rows, most, 2 + (planes.taps > 1))
            }
            runs = {self._odd(run) if is_staged else run for run in _counts(columns, most, 2)}
            blocks = (128, 256, 512) if rows.taps > _TALL_TAPS or not is_staged else (128, 256)
            for run, stack, threads, scan in itertools.product(runs, stacks, blocks, scans):
                yield from self._tiles(Sliding(is_staged, channels, lanes, run, 1, stack, 1, threads, 1, False, scan))

    def _odd(self, run: int) -> int:
        """About `run`, so that neighbouring runs start an odd number of words apart, and so in different banks."""
        stride, size = self.problem.windows[2].stride, self.problem.x.dtype.itemsize
        multiple = max(4 // math.gcd(4, size * stride), 1)
        return max(run - multiple, 1) if run > 2 * multiple else run - (multiple == 1 and run == 2)

    def _tiles(self, thread: Sliding) -> Iterator[Sliding]:
        """With its run and its stack, in every shape that keeps its threads busy."""
        (planes, rows, columns), size = self.problem.windows, self.problem.x.dtype.itemsize
        # A volume's planes take room, so that few blocks share an SM and hide each other's loads.
        stages = (1, 2) if thread.is_staged and self.is_dense and planes.taps > 1 else (1,)
        for runs in (2**power for power in range(10)):
            config = replace(thread, runs=runs)
            tile_columns = self.columns(config)
            row_bytes = tile_columns * columns.stride * config.channels * size
            if tile_columns >= 2 * columns.outputs and runs > 1:
                return
            if row_bytes < LINE_BYTES * (1 + (rows.taps <= _TALL_TAPS)) and tile_columns < columns.outputs:
                continue
            filling = max(config.threads // self.sweeps(config)[1], 1)
            for most_bytes in _BAND_BYTES if config.is_staged else [8 * _BAND_BYTES[-1]]:
                stacks = min(filling, most_bytes // (row_bytes * config.stack * rows.hop))
                yield from (self.evened(replace(config, stacks=stacks, stages=n)) for n in stages if stacks)


def _counts(window: Window, most: int, choices: int) -> set[int]:
    """Of neighbouring windows, that a thread might take. More of them share more of their taps."""
    overlap = ceil_div(window.taps, window.hop)
    longest = min(max(1 << (2 * overlap - 1).bit_length(), 16 // window.hop), 32, most, max(96 // window.hop, 1))
    longest = 1 << (max(longest, 1).bit_length() - 1)
    return {max(longest >> halvings, 1) for halvings in range(choices)} | ({1} if overlap == 1 else set())


def _even(count: int, share: int) -> int:
    cuts = ceil_div(count, share)
    return share if cuts > _LONG_AXIS_TILES else ceil_div(count, cuts)
