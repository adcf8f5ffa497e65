"""A thread reads every tap of its windows (cuda_src/kernels/pool_thread.cu and pool_run.cu)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..._problem.reductions import EXTREMES
from ..._problem.views import VECTOR_BYTES, View
from ..family import Config, Fit, ceil_div, vector_width
from ..pool_pass import Pass, overhangs
from ..steps import Step
from ..target import Target
from ..workspace import Workspace
from .family import PassFamily, load_cycles
from .grid import Grid, tiles

_MOST_COMPILED_TAPS = 27  # a larger window is looped over, and so needs no kernel of its own
_MOST_ROW_TAPS = 16  # of such a window's last axis, which is still compiled in
_MOST_THREAD_TAPS = 1 << 14  # that two levels of a chain sum with a small error
_MOST_PLAIN_TAPS = 128  # that one level does
_MOST_RUN_BYTES = 192  # that a thread loads for one row
_MOST_PACKED_CHANNELS = 7


def chain_levels(problem: Pass, taps: int) -> int:
    """Of the `Chain` with which one thread reduces so many taps."""
    return 1 + problem.reduction.rounds * ((taps > _MOST_PLAIN_TAPS) + (taps > _MOST_THREAD_TAPS))


def _compiled_taps(problem: Pass, most_in_row: int = _MOST_ROW_TAPS) -> tuple[int, ...]:
    """For each axis, or 0 where the kernel loops over a number that it is told."""
    *outer, row = (window.taps for window in problem.windows)
    small = problem.taps <= _MOST_COMPILED_TAPS
    return (*(taps * small for taps in outer), row * (small or row <= most_in_row))


@dataclass(frozen=True)
class ThreadPerWindow(Config):
    route = "pooling, a thread for each window"

    width: int  # windows side by side


class ThreadFamily(PassFamily[ThreadPerWindow]):
    takes_cval = True

    def __init__(self, problem: Pass, target: Target) -> None:
        super().__init__(problem, target)
        narrower = (8, 4) if problem.indices or problem.out.dtype.itemsize > problem.x.dtype.itemsize else ()
        self.lanes = dict(map(problem.lanes, (VECTOR_BYTES, *narrower)))  # by width

    @staticmethod
    def takes(problem: Pass) -> bool:
        return problem.taps <= _MOST_THREAD_TAPS

    def configs(self) -> Iterator[ThreadPerWindow]:
        return map(ThreadPerWindow, self.lanes)

    def fits(self, config: ThreadPerWindow) -> Iterator[Fit]:
        if config.width in self.lanes:
            yield ThreadFit(config, self, self.lanes[config.width])


@dataclass
class ThreadFit(Fit):
    config: ThreadPerWindow
    family: ThreadFamily
    lanes: int | None

    def cycles(self) -> float:
        family, problem, rates, width = self.family, self.family.problem, self.family.rates, self.config.width
        taps, size, gap = problem.taps, width * problem.x.dtype.itemsize, family.window_gap(width, self.lanes)
        compiled = taps <= _MOST_COMPILED_TAPS
        evicted = gap > 2 * size and not compiled  # a cache line, before its last use
        tap = rates.tap_instructions + width * problem.reduction.join_instructions(width)
        stored = (width * view.dtype.itemsize for view in problem.views[1:])
        missed = 0 if compiled else family.missed_share()
        held = 4 * width * problem.reduction.has_integer
        return family.thread_cycles(
            problem.out.size // width,
            instructions=rates.thread_instructions + taps * tap + family.write_instructions(width),
            cache=taps * load_cycles(gap, size) + sum(family.store_cycles(1, each, each) for each in stored),
            trips=1 if compiled else taps / min(problem.windows[-1].taps, 8),
            l2_bytes=family.reread_bytes(),
            waste=rates.narrow_share / size + rates.evicted_share * evicted + rates.output_share * held + missed,
        )

    def steps(self, workspace: Workspace) -> list[Step]:
        problem, width = self.family.problem, self.config.width
        grid = Grid(problem, tiles(problem.x, {self.lanes: width}), width, [self.lanes], {"lane": self.lanes})
        taps, levels = _compiled_taps(problem), chain_levels(problem, problem.taps)
        reads_anywhere = problem.op in EXTREMES and problem.x.size > 0 and not problem.cval
        return [grid.launch("pool_thread", f"width {width}", Taps=taps, levels=levels, reads_anywhere=reads_anywhere)]


def _rows(view: View, channel_axis: int | None) -> View | None:
    """The view with its channels merged into its last axis, if they merge."""
    if channel_axis is None:
        return view
    order = [*(axis for axis in range(view.ndim) if axis != channel_axis), channel_axis]
    return view.arranged(order).merged(view.ndim - 2, view.ndim)


def run_width(rows: View | None, elements: int) -> int:
    """The widest vectors into which runs of `elements` can be cut."""
    return vector_width(rows, -1, math.gcd(elements, VECTOR_BYTES)) if rows else 1


@dataclass(frozen=True)
class ThreadPerRun(Config):
    route = "pooling, a thread for each run of windows"

    channels: int  # of a pixel, along an axis that lies within the last pooled one
    run: int


class RunFamily(PassFamily[ThreadPerRun]):
    takes_cval = True

    def __init__(self, problem: Pass, target: Target) -> None:
        super().__init__(problem, target)
        x = problem.x
        packed = [axis for axis in range(problem.batch_rank) if 1 < x.shape[axis] <= _MOST_PACKED_CHANNELS]
        dense = (axis for axis in (None, *packed) if (rows := _rows(x, axis)) and rows.is_dense(-1))
        axes = {1 if axis is None else x.shape[axis]: axis for axis in dense}
        # By the count of channels: their axis, and each view's rows.
        self.layouts = {n: (axis, [_rows(view, axis) for view in problem.views]) for n, axis in axes.items()}

    @staticmethod
    def takes(problem: Pass) -> bool:
        window = problem.windows[-1]
        # The kernel does not fold positions, so those far outside the row would overflow its offsets and indices.
        stays_near = max(window.left, window.right) <= window.span <= window.length
        if problem.cval and overhangs(window):  # a vector would hold cval and nothing
            return False
        return window.boundary == "constant" and stays_near and problem.taps <= _MOST_PLAIN_TAPS

    def configs(self) -> Iterator[ThreadPerRun]:
        return (ThreadPerRun(channels, run) for channels in self.layouts for run in (1, 2, 4, 8, 16))

    def fits(self, config: ThreadPerRun) -> Iterator[Fit]:
        if config.channels not in self.layouts:
            return
        problem, window, outputs = self.problem, self.problem.windows[-1], config.run * config.channels
        channel_axis, (x, *results) = self.layouts[config.channels]
        load_width = run_width(x, outputs * window.stride)
        shift = -window.left * config.channels % load_width
        loads = ceil_div(shift + ((config.run - 1) * window.stride + window.span) * config.channels, load_width)
        loaded = loads * max(load_width * problem.x.dtype.itemsize, 4)
        held = outputs * max(problem.reduction.partial_bytes, 4)
        if load_width * outputs > 1 and config.run < 2 * window.outputs and max(loaded, held) <= _MOST_RUN_BYTES:
            yield RunFit(config, self, channel_axis, load_width, shift, loads, results)


@dataclass
class RunFit(Fit):
    config: ThreadPerRun
    family: RunFamily
    channel_axis: int | None
    load_width: int
    shift: int  # from the start of the first vector to that of the first window
    loads: int  # for each row
    results: list[View | None]  # and ds, as rows

    def cycles(self) -> float:
        config, family, problem, rates = self.config, self.family, self.family.problem, self.family.rates
        window, outputs, size = problem.windows[-1], config.run * config.channels, problem.x.dtype.itemsize
        rows, widths = problem.taps // window.taps, [run_width(each, outputs) for each in self.results]
        join = problem.reduction.join_instructions(2) + rates.unpack_instructions * (size < 4)
        row = rates.tap_instructions + rates.run_load_instructions * self.loads + outputs * window.taps * join
        writes = family.write_instructions(outputs) + rates.run_store_instructions * outputs / widths[0]
        cache = rows * self.loads * load_cycles(outputs * window.stride * size, self.load_width * size)
        for width, view in zip(widths, problem.views[1:], strict=True):
            cache += family.store_cycles(outputs / width, width * view.dtype.itemsize, outputs * view.dtype.itemsize)
        return family.thread_cycles(
            problem.out.size // (window.outputs * config.channels) * ceil_div(window.outputs, config.run),
            instructions=rates.thread_instructions + rows * row + writes,
            cache=cache,
            trips=1 if problem.taps <= _MOST_COMPILED_TAPS else rows,
            l2_bytes=family.reread_bytes(),
            waste=rates.output_share * outputs,
        )

    def steps(self, workspace: Workspace) -> list[Step]:
        config, problem = self.config, self.family.problem
        last, window, outputs = problem.x.ndim - 1, problem.windows[-1], config.run * config.channels
        width, columns = run_width(self.results[0], outputs), [last, self.channel_axis]
        if not all(self.results):
            width, columns = 1, [last]
        walk = tiles(problem.x, {last: config.run, self.channel_axis: config.channels})
        grid = Grid(problem, walk, width, columns, {"pixel": last, "channel": self.channel_axis}, overhangs=True)
        kernel = grid.launch(
            "pool_run",
            f"runs of {config.run}, width {self.load_width}",
            Taps=_compiled_taps(problem, window.taps),
            **vars(config),
            stride=window.stride,
            dilation=window.dilation,
            shift=self.shift,
            load_width=self.load_width,
        )
        return [kernel]
