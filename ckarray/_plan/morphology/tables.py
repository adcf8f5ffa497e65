"""Max and min over a footprint, from tables of runs in shared memory (cuda_src/kernels/pool_chords.cu)."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._problem import dtypes
from ..._problem.reductions import EXTREMES
from ..._problem.views import View
from ..arguments import INDEX_LIMIT, Record, divisor, launch
from ..family import MAX_BLOCKS, Fit, ceil_div, even_share, overlapped, round_up
from ..listing import Listing
from ..pool_pass import Pass, identity, overhangs
from ..pooling.family import PassFamily
from ..pooling.grid import Grid
from ..steps import Step
from ..target import SECTOR_BYTES, Target
from ..workspace import Workspace
from .chords import MOST_TABLES, Tables, best_tables, chords_of
from .slabs import DEPTH, ByChords, Slabs, whole_thickness

_MOST_TILES = MAX_BLOCKS // 4  # since a block may have 1024 threads
_REGISTERS = 64
_UNTABLED = Tables((1,), 0)


def _over_four_axes(problem: Pass) -> Pass:
    """Planes, rows, columns and channels. An axis that is not pooled has a window of one tap."""
    x, pooled, batch = problem.x, range(problem.batch_rank, problem.x.ndim), [*range(problem.batch_rank)]
    has_channels = batch and abs(x.strides[batch[-1]]) < abs(x.strides[-1])
    channels = batch.pop() if has_channels else None
    outer = [batch.pop() if batch else None for _ in range(3 - len(pooled))][::-1]
    *before, after = (identity(1 if axis is None else x.shape[axis]) for axis in (*outer, channels))
    return problem.arranged([*batch, *outer, *pooled, channels], (*before, *problem.windows, after))


class TablesFamily(PassFamily[ByChords]):
    takes_cval = takes_footprint = True

    def __init__(self, problem: Pass, target: Target) -> None:
        super().__init__(_over_four_axes(problem), target)
        assert problem.footprint
        self.footprint, self.rates = problem.footprint, target.rates["chords"]
        self.lanes = 2 if problem.reduction.value_bytes <= 2 else 1
        self.cell_bytes = max(problem.reduction.value_bytes, 4)

    @staticmethod
    def takes(problem: Pass) -> bool:
        is_extreme = problem.op in EXTREMES and not problem.indices and problem.x.size > 0
        return bool(problem.footprint) and is_extreme and all(w.span < INDEX_LIMIT for w in problem.windows)

    def configs(self) -> Iterator[ByChords]:
        windows = self.problem.windows
        budgets = [(self.target.shared_bytes + 1024) // blocks - 1024 for blocks in (1, 2, 3)]
        for shape in dict.fromkeys(self._shapes()):
            # A run may take an eighth of shared memory, which leaves each table room for twice its length.
            thinnest = Slabs(replace(shape, cut=1, thickness=1), windows)
            longest = budgets[0] // (8 * self.cell_bytes * thinnest.tap_cells) or 1
            for tables in best_tables(self.footprint, min(1 << longest.bit_length() - 1, windows[2].taps)):
                found = (self._in_slabs(replace(shape, tables=tables), budget) for budget in budgets)
                yield from filter(None, dict.fromkeys(found))

    def _shapes(self) -> Iterator[ByChords]:
        *outputs, all_channels = (window.outputs for window in self.problem.windows)
        tall = 64 // self.cell_bytes
        blocks = (256, 4), (256, tall), (512, tall // 2), (512, tall), (1024, tall // 2), (1024, tall)
        for (threads, stack), axis in itertools.product(blocks, range(3)):
            if outputs[axis] < min(stack, max(outputs)):
                continue
            needed = [ceil_div(n, stack if other == axis else 1) for other, n in enumerate(outputs)]
            for most_channels, across in itertools.product(
                (1, 8, 32), (32, threads) if axis == 2 else (32, 64, threads)
            ):
                channels = even_share(all_channels, most_channels)
                columns = min(across // channels, needed[2])
                rows = min(threads // (columns * channels), needed[1])
                planes = min(threads // (rows * columns * channels), needed[0])
                is_idle = 2 * planes * rows * columns * channels <= threads
                if not is_idle or (threads == across == 256 and stack == 4):
                    yield ByChords(threads, stack, axis, (planes, rows, columns, channels), _UNTABLED)

    def _in_slabs(self, whole: ByChords, most_bytes: int) -> ByChords | None:
        """The fewest that fit."""
        windows = self.problem.windows

        def nbytes(config: ByChords) -> int:
            return Slabs(config, windows).nbytes(self.cell_bytes)

        if nbytes(whole) <= most_bytes:
            return whole
        for axis in (axis for axis in range(3) if windows[axis].taps > 1):
            thin = replace(whole, cut=axis, thickness=1)
            if nbytes(thin) <= most_bytes:
                total = whole_thickness(thin, windows)
                most = bisect.bisect(range(1, total), most_bytes, key=lambda n: nbytes(replace(thin, thickness=n)))
                return replace(thin, thickness=even_share(total, most))
        return None

    def fits(self, config: ByChords) -> Iterator[Fit]:
        slabs, out = Slabs(config, self.problem.windows), self.problem.out
        tiles = math.prod(out.shape[:-4]) * math.prod(map(ceil_div, out.shape[-4:], config.tile))
        is_within = config.tables.runs[-1] <= slabs.widest_chord and config.box[3] <= out.shape[-1]
        if is_within and slabs.nbytes(self.cell_bytes) <= self.target.shared_bytes and tiles <= _MOST_TILES:
            yield TablesFit(config, self, slabs, ceil_div(tiles, self.lanes))


@dataclass
class TablesFit(Fit):
    config: ByChords
    family: TablesFamily
    slabs: Slabs
    blocks: int

    @property
    def nbytes(self) -> int:
        return self.slabs.nbytes(self.family.cell_bytes)

    def cycles(self) -> float:
        config, family, slabs = self.config, self.family, self.slabs
        problem, target, rates = family.problem, family.target, family.rates
        working = 1.0
        if config.shared:  # a warp has no taps in the slabs that its windows miss
            span = problem.windows[config.cut].span + config.thickness - 1
            working = min(span / whole_thickness(config, problem.windows), 1)
        joining, moving = self._joining_cycles(), self._moving_cycles()
        trips = slabs.count * ceil_div(slabs.lines * slabs.line_cells, config.threads * DEPTH)
        waiting = trips * rates.trip_cycles + slabs.count * (1 + len(config.tables.runs)) * rates.barrier_cycles
        waiting += rates.block_cycles + rates.trip_cycles * bool(problem.ds) * family.lanes * ceil_div(config.stack, 8)
        # A block's time with an SM to itself, whose units few warps cannot keep busy.
        alone = waiting + (joining / working + moving) * rates.lone_share * (1024 / config.threads) ** 0.5
        blocks, resident = (
            ceil_div(self.blocks, target.sms),
            target.blocks_per_sm(config.threads, _REGISTERS, self.nbytes),
        )
        sms = overlapped(blocks * (joining + moving), max(blocks / resident, 1) * alone, sharpness=2)
        return target.launch_cycles + overlapped(target.memory_cycles(*problem.views), sms)

    def _joining_cycles(self) -> float:
        """Of a block's tables and look-ups."""
        config, problem, rates, slabs = self.config, self.family.problem, self.family.rates, self.slabs
        is_integer = dtypes.kind(problem.reduction.value) <= dtypes.INTEGER
        words = self.family.cell_bytes // 4
        read = words * rates.read_cycles
        join = read if is_integer else max(rates.real_join_cycles, read)
        conflicts = math.gcd(problem.windows[2].stride, max(32 // config.box[3], 1))
        conflicts *= 1 + rates.ragged_share * (config.box[2] * config.box[3] % 32 > 0)
        look_ups = config.tables.look_ups + slabs.count / 2
        cycles = config.threads * look_ups * (config.stack * max(join, conflicts * read) + rates.look_up_cycles)
        for size, (shorter, run) in zip(slabs.sizes[1:], itertools.pairwise(config.tables.runs), strict=True):
            cycles += slabs.count * size * (read + (ceil_div(run, shorter) - 1) * join + words * rates.table_cycles)
        return cycles

    def _moving_cycles(self) -> float:
        """Of a block's loads and stores."""
        config, problem, rates, slabs = self.config, self.family.problem, self.family.rates, self.slabs
        load = rates.load_cycles * (1 if slabs.depth > 1 else 3) + rates.sector_cycles * self._sectors(problem.x)
        write = rates.write_cycles * (1 + 2 * len(problem.ds)) + 2 * rates.sector_cycles * self._sectors(problem.out)
        threads = config.threads * (rates.thread_cycles + config.stack * write)
        return self.family.lanes * (slabs.count * slabs.lines * slabs.line_cells * load + threads)

    def _sectors(self, view: View) -> float:
        """That a warp's access touches, for each element."""
        (*_, column_step, channel_step), channels = map(abs, view.strides), self.config.box[3]
        run = min(channels * channel_step, channels * SECTOR_BYTES) if channels > 1 else view.dtype.itemsize
        return max(min(column_step, round_up(run, SECTOR_BYTES)), run) / channels / SECTOR_BYTES

    def steps(self, workspace: Workspace) -> list[Step]:
        config, slabs, problem = self.config, self.slabs, self.family.problem
        first, windows, runs = problem.batch_rank, problem.windows, config.tables.runs
        axes = dict(zip(("plane", "row", "column", "channel"), range(first, first + 4), strict=True))
        walk = dict(enumerate((*[1] * first, *config.tile)))
        cells = [*[0] * first, *(pitch * w.stride for pitch, w in zip(slabs.pitches, windows, strict=True))]
        rank = max(sum(length > 1 for length in problem.out.shape), 1)
        grid = Grid(problem, walk, 1, [], axes | {"stacked": first + config.stack_axis}, cells, least_rank=rank)
        count, words = slabs.program(chords_of(self.family.footprint))
        program = Listing.of(words, workspace, grid.arguments)
        # A tile may pass the end of an axis that has no padding. Any element will do there.
        boundaries = [w.boundary if w.reads_padding else "nearest" for w in windows]
        has_overhang = any(map(overhangs, windows))
        source = grid.source(
            Boundaries=tuple(f"Boundary::{boundary}" for boundary in boundaries),
            threads=config.threads,
            stack=config.stack,
            stack_axis=config.stack_axis,
            stack_step=cells[first + config.stack_axis] * (config.box[2] if config.stack_axis == 2 else 1),
            shared_axis=config.cut if config.shared else -1,
            depth=slabs.depth,
            least=problem.op == "min",
            has_channels=windows[3].length > 1,
            has_fill=has_overhang or "constant" in boundaries,
            has_overhang=has_overhang,
            listed=program.capacity,
        )
        tables: list[Record] = [
            {"start": start, "cells": size, "step": shorter * slabs.tap_cells, "end": (run - shorter) * slabs.tap_cells}
            for start, size, shorter, run in zip(slabs.starts, slabs.sizes, (0, *runs), runs, strict=False)
        ]
        arguments: Record = grid.arguments | {
            "box": [*map(divisor, config.box)],
            "box_threads": math.prod(config.box),
            "inner_lines": divisor(slabs.inner_lines),
            "line_cells": divisor(slabs.line_cells),
            "tile_channels": divisor(config.box[3]),
            "lines": slabs.lines,
            "pitch": slabs.pitches[3],
            "tables": tables + tables[:1] * (MOST_TABLES - len(runs)),
            "slabs": count,
            "program": program.field,
        }
        summary = (
            f"tile {'x'.join(map(str, config.tile))}, {count} slabs, runs {runs}, {config.tables.look_ups} look-ups"
        )
        sizes = {"blocks": self.blocks, "threads": config.threads, "shared_bytes": self.nbytes}
        return [*program.steps, launch("pool_chords", source, arguments, summary=summary, **sizes)]
