"""What the pooling configs share: they run one stage, and their time comes from the same few limits."""

import functools
import math
from abc import abstractmethod

from ..._problem.pooling import Pooling
from ..._problem.views import VECTOR_BYTES
from ..family import LAUNCH_CYCLES, MAX_BLOCKS, Config, ceil_div, overlapped
from ..steps import Step
from ..target import Target
from ..workspace import Workspace
from .stage import Stage, overlap

THREADS = 256
TRIP_CYCLES = 700  # from a load to its use
OUTPUT_WASTE = 0.002  # of the memory's rate, for each output of a thread: its registers leave room for fewer threads
_L2_BYTES = 3000  # in a cycle, for the whole card
_SECTOR_CYCLES = 1.6  # of one processor
_ISSUE_SLOTS = 110  # that a processor really fills in a cycle, of 128

stage_of = functools.lru_cache(maxsize=8)(Stage.of)


class StageConfig(Config):
    @abstractmethod
    def stage_cycles(self, stage: Stage, target: Target) -> float: ...

    @abstractmethod
    def stage_steps(self, stage: Stage, target: Target, workspace: Workspace) -> list[Step]: ...

    def cycles(self, problem: Pooling, target: Target) -> float:
        return self.stage_cycles(stage_of(problem, target), target)

    def steps(self, problem: Pooling, target: Target, workspace: Workspace) -> list[Step]:
        return self.stage_steps(stage_of(problem, target), target, workspace)


def thread_blocks(items: int, per_block: int = THREADS) -> int:
    return min(ceil_div(items, per_block), MAX_BLOCKS)


def lines_touched(gap: float, size: int) -> float:
    """The cache's cycles for a warp's access of `size` bytes a thread, `gap` bytes apart."""
    return max(min(size, VECTOR_BYTES) / 4, min(gap, 128) / 8, 1)


def store_cycles(count: float, size: int, gap: float) -> float:
    """The same for `count` such stores, which go on to L2 a sector at a time, however little of it they fill."""
    stores, size = count * ceil_div(size, VECTOR_BYTES), min(size, VECTOR_BYTES)
    return stores * (lines_touched(gap, size) + _SECTOR_CYCLES * min(gap, 32) * (gap > size))


def reread_bytes(stage: Stage) -> float:
    """From L2, if only neighbours along the last pooled axis share their reads."""
    return stage.x.size * stage.x.dtype.itemsize * math.prod(map(overlap, stage.windows[:-1]))


def thread_cycles(
    stage: Stage,
    target: Target,
    threads: int,
    *,
    slots: float,
    lines: float,
    trips: float,
    l2_bytes: float = 0,
    waste: float = 0,
) -> float:
    """A launch whose threads each issue `slots` and wait for memory `trips` times, and whose warps touch `lines`."""
    memory = target.memory_cycles(*stage.views) * (1 + waste)
    per_processor = ceil_div(threads, THREADS * target.sms) * min(threads, THREADS)
    waiting = max(per_processor / 1536, 1) * trips * TRIP_CYCLES
    busy = per_processor * slots / _ISSUE_SLOTS, per_processor / 32 * lines
    return LAUNCH_CYCLES + overlapped(memory, l2_bytes / _L2_BYTES, waiting, *busy, sharpness=6)


def write_cost(stage: Stage, width: int) -> float:
    """Issue slots to finish `width` windows and store them."""
    finish = 0 if stage.gives_cells else {"mean": 7, "l2": 10}.get(stage.rule.op, 0)
    return 6 + width * (finish * max(stage.rule.accumulator.itemsize // 4, 1) + 4 * stage.rule.noted)
