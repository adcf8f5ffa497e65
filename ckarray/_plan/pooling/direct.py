"""The kernels that read every tap of every window (cuda_src/kernels/pool_thread.cu, pool_run.cu and pool_block.cu)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, View
from ..arguments import Axes, only
from ..family import LAUNCH_CYCLES, ceil_div
from ..steps import Launch, Step
from ..target import Target
from ..workspace import Workspace
from .config import (
    OUTPUT_WASTE,
    THREADS,
    TRIP_CYCLES,
    StageConfig,
    lines_touched,
    reread_bytes,
    store_cycles,
    thread_blocks,
    thread_cycles,
    write_cost,
)
from .stage import Move, Program, Stage

_MOST_PARTIAL_BYTES = 1 << 20
_MOST_COMPILED_TAPS = 27  # a larger window is looped over, and so needs no kernel of its own
_MOST_LINE_TAPS = 16  # of such a window's last axis, which is still compiled in
_MOST_THREAD_TAPS = 1 << 14  # that two levels of a chain sum with a small error
_MOST_PLAIN_TAPS = 128  # that one level does
_MOST_RUN_BYTES = 192  # that a thread loads for one line
_MOST_PACKED_CHANNELS = 7
_NARROW_WASTE = 0.3  # of the memory's rate, if each load were of one byte
_IN_FLIGHT = 4  # loads of a thread of a group


def _levels(stage: Stage, taps: int) -> int:
    return 1 + stage.rule.rounds * ((taps > _MOST_PLAIN_TAPS) + (taps > _MOST_THREAD_TAPS))


def _compiled_taps(stage: Stage, most_in_line: int = _MOST_LINE_TAPS) -> tuple[int, ...]:
    """For each axis, or 0 where the kernel loops over a number that it is told."""
    *outer, line = (window.taps for window in stage.windows)
    small = stage.taps <= _MOST_COMPILED_TAPS
    return (*(taps * small for taps in outer), line * (small or line <= most_in_line))


def _gap(stage: Stage, lanes: int | None, width: int) -> float:
    """Bytes between what neighbouring windows read, on average over a warp of them."""
    first, spread, threads = stage.batch_rank, 0.0, 1
    for move in reversed(stage.items({lanes: width})):
        assert move.axis is not None
        count = min(stage.count(move), ceil_div(32, threads))
        step = abs(stage.x.strides[move.axis]) * (stage.windows[move.axis - first].stride if move.axis >= first else 1)
        if count > 1:
            spread, threads = count * min(step * move.outputs, max(spread, 128)), threads * count
    return spread / threads


@dataclass(frozen=True)
class ThreadPerWindow(StageConfig):
    route = "pooling, a thread for each window"

    lanes: int | None
    width: int

    def stage_cycles(self, stage: Stage, target: Target) -> float:
        taps, size, compiled = stage.taps, self.width * stage.x.dtype.itemsize, stage.taps <= _MOST_COMPILED_TAPS
        gap = _gap(stage, self.lanes, self.width)
        evicted = gap > 2 * size and not compiled  # a cache line, before its last use
        stored = (self.width * view.dtype.itemsize for view in stage.views[1:])
        return thread_cycles(
            stage,
            target,
            stage.out.size // self.width,
            slots=50 + taps * (6 + self.width * stage.rule.join_slots(self.width)) + write_cost(stage, self.width),
            lines=taps * lines_touched(gap, size) + sum(store_cycles(1, each, each) for each in stored),
            trips=1 if compiled else taps / min(stage.windows[-1].taps, 8),
            l2_bytes=reread_bytes(stage),
            waste=_NARROW_WASTE / size + 0.4 * evicted + OUTPUT_WASTE * 4 * self.width * stage.rule.noted,
        )

    def stage_steps(self, stage: Stage, target: Target, workspace: Workspace) -> list[Step]:
        program = Program(stage, stage.items({self.lanes: self.width}), self.width, self.lanes, lane=Move(self.lanes))
        kernel = program.kernel("pool_thread", Taps=_compiled_taps(stage), levels=_levels(stage, stage.taps))
        return [
            Launch(kernel, thread_blocks(program.items), THREADS, tuple(program.words), summary=f"width {self.width}")
        ]


def _lines(view: View, channels: int | None) -> View | None:
    """The view with its channels merged into its last axis, if that makes a dense one."""
    if channels is not None:
        order = [*(axis for axis in range(view.ndim) if axis != channels), channels]
        merged = view.arranged(order).merged(view.ndim - 2, view.ndim)
        return merged if merged and merged.is_dense(-1) else None
    return view if view.is_dense(-1) else None


def _widest(lines: View | None, elements: int) -> int:
    """The widest vectors into which runs of `elements` can be cut."""
    widths = (w for w in (16, 8, 4, 2) if lines and w * lines.dtype.itemsize <= VECTOR_BYTES and not elements % w)
    return next((width for width in widths if lines and lines.holds_vectors(-1, width)), 1)


@dataclass(frozen=True)
class ThreadPerRun(StageConfig):
    route = "pooling, a thread for each run of windows"

    channels: int | None  # an axis that lies within the last pooled one
    run: int

    def _pixel(self, stage: Stage) -> int:
        return 1 if self.channels is None else stage.x.shape[self.channels]

    def load_width(self, stage: Stage) -> int:
        return _widest(_lines(stage.x, self.channels), self.run * stage.windows[-1].stride * self._pixel(stage))

    def _shift(self, stage: Stage) -> int:
        return -stage.windows[-1].left * self._pixel(stage) % self.load_width(stage)

    def loads(self, stage: Stage) -> int:
        window = stage.windows[-1]
        elements = self._shift(stage) + ((self.run - 1) * window.stride + window.span) * self._pixel(stage)
        return ceil_div(elements, self.load_width(stage))

    def stage_cycles(self, stage: Stage, target: Target) -> float:
        window, outputs, itemsize = stage.windows[-1], self.run * self._pixel(stage), stage.x.dtype.itemsize
        lines, loads = stage.taps // window.taps, self.loads(stage)
        stores = [(_widest(_lines(view, self.channels), outputs), view.dtype.itemsize) for view in stage.views[1:]]
        joins = outputs * window.taps * (stage.rule.join_slots(2) + 2 * (itemsize < 4))
        return thread_cycles(
            stage,
            target,
            stage.out.size // (window.outputs * self._pixel(stage)) * ceil_div(window.outputs, self.run),
            slots=50 + lines * (6 + 5 * loads + joins) + write_cost(stage, outputs) + 3 * outputs / stores[0][0],
            lines=lines * loads * lines_touched(outputs * window.stride * itemsize, self.load_width(stage) * itemsize)
            + sum(store_cycles(outputs / width, width * size, outputs * size) for width, size in stores),
            trips=1 if stage.taps <= _MOST_COMPILED_TAPS else lines,
            l2_bytes=reread_bytes(stage),
            waste=OUTPUT_WASTE * outputs,
        )

    def stage_steps(self, stage: Stage, target: Target, workspace: Workspace) -> list[Step]:
        last, window, pixel = stage.x.ndim - 1, stage.windows[-1], self._pixel(stage)
        out, indices = (_lines(view, self.channels) for view in (stage.out, stage.indices or stage.out))
        width = _widest(out, self.run * pixel)
        walk = [
            m._replace(own=self.run * (m.axis == last)) for m in stage.items({last: self.run, self.channels: pixel})
        ]
        program = Program(stage, walk, width, None, pixel=Move(last), channel=Move(self.channels))
        kernel = program.kernel(
            "pool_run",
            Taps=_compiled_taps(stage, window.taps),
            out_holds_vectors=True,
            indices_hold_vectors=width == 1 or bool(indices and indices.holds_vectors(-1, width)),
            channels=pixel,
            run=self.run,
            stride=window.stride,
            dilation=window.dilation,
            shift=self._shift(stage),
            load_width=self.load_width(stage),
        )
        summary = f"runs of {self.run}, width {self.load_width(stage)}"
        return [Launch(kernel, thread_blocks(program.items), THREADS, tuple(program.words), summary=summary)]


@dataclass(frozen=True)
class GroupPerWindow(StageConfig):
    route = "pooling, a group of threads for each window"

    lanes: int | None
    width: int
    line_width: int  # taps in a load; it or `width` is 1
    group: int
    parts: int  # of a window, each with a group of its own

    def _has_whole_slots(self, stage: Stage) -> bool:
        w = stage.windows[-1]
        sizes = (w.taps, w.left, w.stride * (w.outputs > 1))
        aligned = stage.x.holds_vectors(-1, self.line_width) and not math.gcd(*sizes) % self.line_width
        return aligned or self.line_width == 1

    def slots(self, stage: Stage) -> list[int]:
        """Along each axis."""
        w, itemsize = stage.windows[-1], stage.x.dtype.itemsize
        grain = math.gcd(self.line_width, stage.x.alignment(-1) // itemsize, w.left, w.stride * (w.outputs > 1))
        return [*(w.taps for w in stage.windows[:-1]), ceil_div(w.taps + self.line_width - grain, self.line_width)]

    def _is_adjacent(self, stage: Stage) -> bool:
        """Whether a warp should run along the taps rather than across the windows."""
        along = abs(stage.x.strides[-1]) * stage.windows[-1].dilation
        return self.line_width > 1 or stage.out.size == self.width or along < _gap(stage, self.lanes, self.width)

    def _passes(self, stage: Stage, workspace: Workspace) -> tuple[Stage, Stage]:
        """The parts are the outputs of one more axis, which the second pass pools."""
        cells = workspace.array(stage.rule.cell, (*stage.out.shape, self.parts))
        axes = [*range(stage.x.ndim), None]
        second = replace(stage.arranged(axes, [Window(self.parts, self.parts, 1)]), x=cells).simplified()
        first = stage.arranged([None, *axes[:-1]], stage.windows)
        x = first.x.broadcast_to((self.parts, *stage.x.shape))
        out = cells.arranged([-1, *range(stage.x.ndim)])
        return replace(first, x=x, out=out, indices=None, tallies=(None,) * x.ndim), second

    def stage_cycles(self, stage: Stage, target: Target) -> float:
        rounds = ceil_div(math.prod(self.slots(stage)), self.parts * self.group * _IN_FLIGHT)
        elements = self.width * self.line_width
        size, masked = elements * stage.x.dtype.itemsize, not self._has_whole_slots(stage)
        gap: float
        if self._is_adjacent(stage):
            together, gap = self.group, abs(stage.x.strides[-1]) * stage.windows[-1].dilation * self.line_width
        else:
            together, gap = THREADS // self.group, _gap(stage, self.lanes, self.width)
        scattered = 2 * min(rounds, 3) / max(together * size, 32)  # short pieces, far apart in memory and in time
        tree = math.log2(self.group)
        slot = 4 + 12 * len(stage.windows) + 20 * masked + elements * (stage.rule.join_slots(self.width) + 2 * masked)
        cycles = thread_cycles(
            stage,
            target,
            stage.out.size // self.width * self.parts * self.group,
            slots=80 + rounds * _IN_FLIGHT * slot + tree * (8 + 10 * self.width) + write_cost(stage, self.width),
            lines=rounds * _IN_FLIGHT * max(lines_touched(gap, size), 24 / together),
            trips=rounds + tree / 8,
            l2_bytes=reread_bytes(stage) * max(32 / (together * size), 1),
            waste=_NARROW_WASTE / size + scattered + 0.02 * (rounds > 64),  # long blocks end raggedly
        )
        return cycles + (self.parts > 1) * (LAUNCH_CYCLES + (2 + self.parts / (THREADS * _IN_FLIGHT)) * TRIP_CYCLES)

    def stage_steps(self, stage: Stage, target: Target, workspace: Workspace) -> list[Step]:
        lanes, counts, windows, merge = self.lanes, self.slots(stage), stage.windows, []
        adjacent, whole, slots = self._is_adjacent(stage), self._has_whole_slots(stage), math.prod(counts)
        part_slots, walk = ceil_div(slots, self.parts), stage.items({lanes: self.width})
        if self.parts > 1:
            stage, second = self._passes(stage, workspace)
            merge = _merger(second, target).stage_steps(second, target, workspace)
            lanes = None if lanes is None else lanes + 1
            walk = [Move(0, own=part_slots), *(move for move in stage.items({lanes: self.width}) if move.axis)]
        program = Program(stage, walk, self.width, lanes, lane=Move(lanes))
        distances = [w.dilation for w in windows[:-1]] + [windows[-1].dilation * self.line_width]
        axes = Axes(counts, [only(axis, distance, len(windows)) for axis, distance in enumerate(distances)])
        x = stage.x
        vector, (begin, end) = self.line_width * x.dtype.itemsize, x.span
        kernel = program.kernel(
            "pool_block",
            group=self.group,
            group_is_adjacent=adjacent,
            line_width=self.line_width,
            whole_slots=whole,
            ragged=not whole and math.gcd(x.slot_alignment, *x.span) < vector,
            slot_rank=axes.rank,
            in_flight=_IN_FLIGHT,
            levels=_levels(stage, part_slots * self.line_width // self.group),
        )
        words = (*program.words, slots, part_slots, begin - x.offset, max(end - begin - vector + 1, 0), *axes.words)
        summary = f"groups of {self.group}, width {self.width * self.line_width}, split {self.parts}"
        return [
            Launch(kernel, thread_blocks(program.items, THREADS // self.group), THREADS, words, summary=summary),
            *merge,
        ]


def _merger(stage: Stage, target: Target) -> StageConfig:
    return min(_groups(stage, target, may_split=False), key=lambda config: config.stage_cycles(stage, target))


def _groups(stage: Stage, target: Target, may_split: bool) -> Iterator[GroupPerWindow]:
    window, widest = stage.windows[-1], VECTOR_BYTES // stage.x.dtype.itemsize
    shapes = [GroupPerWindow(*stage.lanes(), 1, 1, 1)]
    if stage.x.is_dense(-1) and window.dilation == 1 and window.boundary == "constant":
        shapes += [GroupPerWindow(None, 1, widest, 1, 1)] * (1 < widest < 2 * window.taps)
    room = _MOST_PARTIAL_BYTES // (stage.out.size * stage.rule.cell.itemsize)
    for shape in shapes:
        slots = math.prod(shape.slots(stage))
        for group in (2**power for power in range(shape.line_width == 1, 9) if 2**power < max(slots, 3)):
            yield replace(shape, group=group)
            most = min(room, slots // (group * _IN_FLIGHT))
            filling = target.sms * THREADS * shape.width / (stage.out.size * group)
            for parts in sorted({min(most, int(blocks * filling)) for blocks in (4, 24)}):
                if may_split and parts > 1 and group in (8, 32, THREADS):
                    yield replace(shape, group=group, parts=ceil_div(slots, ceil_div(slots, parts)))


def _runs(stage: Stage) -> Iterator[ThreadPerRun]:
    window, x = stage.windows[-1], stage.x
    # The kernel does not fold positions, so those far outside the line would overflow its offsets and places.
    stays_near = max(window.left, window.right) <= window.span <= window.length
    if window.boundary != "constant" or not stays_near or stage.taps > _MOST_PLAIN_TAPS:
        return
    packed = [axis for axis in range(stage.batch_rank) if x.shape[axis] <= _MOST_PACKED_CHANNELS]
    for channels in (each for each in (None, *packed) if _lines(x, each)):
        for run in (1, 2, 4, 8, 16):
            config, outputs = ThreadPerRun(channels, run), run * (1 if channels is None else x.shape[channels])
            loaded = config.loads(stage) * max(config.load_width(stage) * x.dtype.itemsize, 4)
            held = outputs * max(stage.rule.cell.itemsize, 4)
            useful = config.load_width(stage) * outputs > 1 and run < 2 * window.outputs
            if useful and max(loaded, held) <= _MOST_RUN_BYTES:
                yield config


def candidates(stage: Stage, target: Target) -> Iterator[StageConfig]:
    if stage.taps <= _MOST_THREAD_TAPS:
        narrower = (8, 4) if stage.indices or stage.out.dtype.itemsize > stage.x.dtype.itemsize else ()
        yield from (ThreadPerWindow(*lanes) for lanes in dict.fromkeys(map(stage.lanes, (VECTOR_BYTES, *narrower))))
    yield from _runs(stage)
    if stage.taps > 8:
        yield from _groups(stage, target, may_split=True)
