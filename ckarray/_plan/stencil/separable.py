"""A separable filter in one pass that marches along its outermost axis (cuda_src/kernels/separable.cu)."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..._problem.problems import BOUNDARIES, Problem, Product, Separable
from ..._problem.views import VECTOR_BYTES
from ..arguments import Axes, Record, config_struct, constant, divisor, launch, only
from ..family import MAX_BLOCKS, Config, Family, Fit, ceil_div, estimate_registers, even_share, overlapped, round_up
from ..launches import best_march, following_memory
from ..sink import Sink
from ..steps import Address, Step
from ..target import SECTOR_BYTES, Target
from ..workspace import Workspace
from .axes import Arrangement, Axis, arrangements

# The longest filter of each kernel. A volume's lengths are compiled in, since a spare tap would take a register for
# each of a thread's points.
_BUCKETS, _VOLUME_BUCKETS = (9, 17, 25, 33, 49), tuple(range(1, 34))
_NARROW_TILE_HALOS = {1: 8, 2: 8, 4: 24}  # the longest for 128 threads, by x's item size
_LONGEST_MARCH = 1024  # slices, whose offsets a block keeps in shared memory
_VOLUME_RUN = 8  # the rows, or the columns, that a thread filters at a time
_MOST_REGISTERS = 248


@dataclass(frozen=True)
class Marching(Config):
    route = "separable filter, marching"

    threads: int
    columns: int  # of a cross-section, with its halo
    points: int  # of the cross-section, for each thread
    slices: int  # cross-sections in each step
    arrangement: int  # an index into `arrangements`

    @property
    def rows(self) -> int:
        return self.threads // self.columns * self.points


class Cascade:
    """An arrangement as the kernel sees it: the axis of the march, the rows of a cross-section, and its columns."""

    def __init__(self, axes: Arrangement) -> None:
        planes, rows, columns = axes.space
        self.axes, self.is_volume = axes, planes.window_index is not None
        self.space = axes.space if self.is_volume else (rows, planes, columns)
        self.windows = tuple(axis.window for axis in self.space)
        self.taps = [axis.window.taps * (axis.window_index is not None) for axis in self.space]
        buckets = _VOLUME_BUCKETS if self.is_volume else _BUCKETS
        self.least, self.most = zip(*(_bucket(taps, buckets) for taps in self.taps), strict=True)
        self.has_fill = any(window.reads_padding and window.boundary == "constant" for window in self.windows)
        self.taps_at = 0, *itertools.accumulate(round_up(taps * axes.tap_bytes, VECTOR_BYTES) for taps in self.most)
        self.halos = [window.span - 1 for window in self.windows]

    @property
    def image_threads(self) -> int:
        """The fewest whose tile holds a whole row, or is mostly outputs. With no choice, a sweep shares more."""
        halo = max(self.most[2] - 1, 0) * self.axes.interleaved
        if (row := self.windows[2].outputs + halo) <= 64:
            return 64
        # Narrow elements wait for arithmetic, some of which the halo wastes. Wide ones wait for memory.
        most = _NARROW_TILE_HALOS.get(self.axes.x.dtype.itemsize, 32)
        return 128 if halo <= most or row <= 128 else 256 if halo <= 96 else 512

    @property
    def is_legal(self) -> bool:
        problem, dilations = self.axes.problem, (1, 1, self.axes.interleaved)
        order = tuple(axis.window_index for axis in self.space if axis.window_index is not None)
        if problem.order not in ((), order) if isinstance(problem, Separable) else len(order) > 1:
            return False
        return self.taps[0] > 0 and all(
            taps <= most and window.stride == 1 and (taps <= 1 or window.dilation == dilation)
            for taps, most, window, dilation in zip(self.taps, self.most, self.windows, dilations, strict=True)
        )


def _bucket(taps: int, longest: tuple[int, ...]) -> tuple[int, int]:
    """The fewest and the most taps of the kernel that serves so many. If none does, both are 0."""
    return next(
        ((below + 1, most) for below, most in itertools.pairwise((0, *longest)) if below < taps <= most), (0, 0)
    )


class MarchingFamily(Family[Marching]):
    has_many_kernels = True
    shared_slowness = 1.05

    def __init__(self, problem: Product | Separable, target: Target) -> None:
        self.target = target
        self.cascades = {at: each for at, each in enumerate(map(Cascade, arrangements(problem))) if each.is_legal}

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if isinstance(problem, Separable):
            is_taken = len({factor.dtype for factor in problem.factors}) == 1
        elif type(problem) is Product:  # a 1-D filter down the columns
            longest = max((window.taps for window in problem.windows), default=0)
            is_taken = problem.channels == problem.columns == 1 and problem.taps == longest <= _BUCKETS[-1]
        else:
            return None
        return cls(problem, target) if is_taken and problem.windows and problem.x.size else None

    def configs(self) -> Iterator[Marching]:
        for index, cascade in self.cascades.items():
            vector = VECTOR_BYTES // cascade.axes.accumulator_bytes
            if cascade.is_volume:
                slices = (2, 4) if vector >= 4 else (2,)  # four halve the barriers, but gain nothing in float64
                shapes = [*itertools.product((256, 512), (32, 64, 128), (2, 3, 4, 5, 6, 8, 10, 12), slices)]
            else:
                threads = cascade.image_threads
                shapes = [(threads, threads, 1, 4 * vector)]
            yield from (Marching(*shape, index) for shape in shapes)

    def fits(self, config: Marching) -> Iterator[Fit]:
        cascade = self.cascades.get(config.arrangement)
        if not cascade or not (cascade.is_volume or config.threads == cascade.image_threads):
            return
        if (fit := MarchingFit(config, cascade, self.target)).is_legal:
            yield fit


class MarchingFit(Fit):
    config: Marching

    def __init__(self, config: Marching, cascade: Cascade, target: Target) -> None:
        self.config, self.cascade, self.target, self.is_legal = config, cascade, target, False
        axes, size, most = cascade.axes, cascade.axes.accumulator_bytes, cascade.most
        room = config.rows - cascade.halos[1], config.columns - cascade.halos[2]
        if min(room) < 1 or (config.rows % _VOLUME_RUN if cascade.is_volume else config.rows > 1):
            return
        self.run = _VOLUME_RUN if cascade.is_volume else config.slices
        self.pitch = config.columns * size + VECTOR_BYTES
        # A run's spare outputs and spare taps read on past the last row.
        slack = (self.run + most[1] - cascade.least[1]) * self.pitch * cascade.is_volume
        slack += round_up(most[2] * axes.interleaved * size, VECTOR_BYTES)
        self.buffer_bytes = config.slices * config.rows * self.pitch + slack

        fetched = config.slices * size
        kept = config.points * ((most[0] - 1) * size + fetched + 4)
        passing = max(config.points * config.slices, (2 * self.run + 4) * bool(most[2])) * size
        extras = cascade.has_fill + len(axes.problem.ds) + (axes.epilogue_instructions > 0)
        registers = estimate_registers(kept + max(passing, 128 * bool(most[1])), 19 + 8 * extras)
        self.least_blocks = target.blocks_per_sm(config.threads, registers, 0)
        self.blocks_per_sm = target.blocks_per_sm(config.threads, registers, self._shared_bytes(_LONGEST_MARCH))
        if not self.blocks_per_sm or registers > _MOST_REGISTERS:
            return

        outputs = [window.outputs for window in cascade.windows]
        unit = SECTOR_BYTES // size if room[1] >= 96 else 1  # so that aligned rows are written in whole sectors
        across = ceil_div(outputs[2], room[1] // unit * unit)
        rows, columns = even_share(outputs[1], room[0]), round_up(ceil_div(outputs[2], across), unit)
        self.sections = math.prod(axes.batch_shape) * ceil_div(outputs[1], rows) * ceil_div(outputs[2], columns)
        slots, step = target.sms * self.blocks_per_sm, config.slices
        lead = target.rates["separable"].lead_share * cascade.halos[0] + 2 * step
        march = best_march(outputs[0], self.sections, slots, step=step, longest=_LONGEST_MARCH, lead=lead, tries=8)
        self.tile = march, rows, columns
        self.blocks = self.sections * ceil_div(outputs[0], self.tile[0])
        self.is_legal = self.blocks <= MAX_BLOCKS

    def _shared_bytes(self, march: int) -> int:
        offsets = march + self.cascade.most[0] + 3 * self.config.slices
        return self.cascade.taps_at[3] + 2 * self.buffer_bytes + offsets * self.cascade.axes.index.itemsize

    def cycles(self) -> float:
        config, cascade, target, axes = self.config, self.cascade, self.target, self.cascade.axes
        problem, rates, (march, rows, columns) = axes.problem, target.rates["separable"], self.tile
        slowness = axes.real_products * axes.real_bytes // 4 * target.slowness(problem.accumulator)
        inputs = round_up(columns + cascade.halos[2], 32)
        counts = config.rows * inputs, round_up(rows, self.run) * inputs, rows * round_up(columns, self.run)
        overheads = rates.along_instructions, rates.down_instructions, rates.across_instructions
        along, down, across = (
            count * (taps * slowness + overhead) * bool(taps)
            for count, taps, overhead in zip(counts, cascade.taps, overheads, strict=True)
        )
        storing = config.rows * round_up(columns, 32) * (rates.store_instructions + axes.epilogue_instructions)
        stepping = config.threads * rates.step_instructions / config.slices
        busy = ((march + cascade.halos[0]) * along + march * (down + across + storing + stepping)) / 128
        idle = (march + cascade.halos[0]) / config.slices * rates.step_cycles + rates.start_cycles
        blocks = ceil_div(self.blocks, target.sms)
        sm_cycles = overlapped(
            blocks * busy * rates.issue_cycles, ceil_div(blocks, self.blocks_per_sm) * (busy + idle), sharpness=2
        )
        # Elements that lie apart each take a whole sector.
        spreads = [
            min(max(abs(view.strides[-1]) / view.dtype.itemsize, 1), SECTOR_BYTES / view.dtype.itemsize)
            for view in (axes.x, axes.results[0])
        ]
        memory = target.memory_cycles(problem.x) * (1 + cascade.halos[0] / march) * spreads[0]
        memory += target.memory_cycles(problem.out, *problem.ds) * spreads[1]
        in_flight = min(blocks, self.blocks_per_sm) * config.slices * config.rows * inputs * axes.accumulator_bytes
        memory *= 1 + rates.page_bytes / (columns * problem.out.dtype.itemsize) + rates.waiting_bytes / in_flight
        return target.launch_cycles + overlapped(sm_cycles, memory)

    def steps(self, workspace: Workspace) -> list[Step]:
        config, cascade, axes = self.config, self.cascade, self.cascade.axes
        problem, tile_axes = axes.problem, self._tile_axes()
        corners = tuple(view.arranged((*range(len(axes.batch)), None, None)) for view in axes.results)
        sink = Sink(corners, len(axes.batch), problem.accumulator, problem.epilogue)
        source = config_struct(
            ["tile/numbers.cuh"],
            Index=axes.index,
            Element=problem.x.dtype,
            Input=axes.input_dtype,
            W=axes.ws[0].dtype,
            conjugate_w=problem.conjugate_w,
            has_fill=cascade.has_fill,
            pads_anew=isinstance(problem, Separable) and bool(problem.order),
            repeats_epilogue=isinstance(problem, Separable) and problem.repeats_epilogue,
            LeastTaps=cascade.least,
            MostTaps=cascade.most,
            goes_down=cascade.taps[1] > 0,
            goes_across=cascade.taps[2] > 0,
            TapsAt=cascade.taps_at[:3],
            buffers_at=cascade.taps_at[3],
            interleaved=axes.interleaved,
            threads=config.threads,
            blocks_per_sm=self.least_blocks,
            columns=config.columns,
            points=config.points,
            slices=config.slices,
            down_width=max(8 // axes.accumulator_bytes, 1),
            run=self.run,
            pitch=self.pitch,
            buffer_bytes=self.buffer_bytes,
            tile_rank=tile_axes.rank,
        )
        fill = problem.fill if axes.input_dtype.kind == "c" else problem.fill.real
        arguments: Record = {
            "x": Address.of(axes.x),
            "axes": [*map(self._axis, cascade.space, self.tile)],
            "tile_axes": tile_axes,
            "tile_rows": divisor(self.tile[1]),
            "fill": constant(fill, axes.input_dtype),
            "result": sink.record(),
        }
        return [
            launch(
                "separable",
                source + sink.declaration(axes.index, 1),
                arguments,
                blocks=self.blocks,
                threads=config.threads,
                shared_bytes=self._shared_bytes(self.tile[0]),
                summary=f"tile {self.tile[1]}x{self.tile[2]}, marching {self.tile[0]} slices",
            )
        ]

    def _axis(self, axis: Axis, tile: int) -> Record:
        axes, window = self.cascade.axes, axis.window
        is_factor = isinstance(axes.problem, Separable)
        w = axes.ws[(axis.window_index or 0) * is_factor]
        return {
            "length": window.length,
            "left": window.left,
            "outputs": window.outputs,
            "tile": tile,
            "step": axis.x_step,
            "boundary": 1 + BOUNDARIES.index(window.boundary),
            "w": Address.of(w),
            "taps": window.taps,
            "w_step": w.strides[0] if is_factor else axis.w_step,
            "result_steps": [*axis.out_steps],
        }

    def _tile_axes(self) -> Axes:
        """From a block's number to its offsets in x and w, and its first batch, slice, row and column."""
        tiles = [
            (axis.x_step, ceil_div(axis.window.outputs, tile), only(3 + at, tile, 6))
            for at, (axis, tile) in enumerate(zip(self.cascade.space, self.tile, strict=True))
        ]
        return following_memory([*self.cascade.axes.batch_walk(1), *tiles], least_rank=4)
