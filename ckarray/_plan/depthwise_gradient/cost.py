"""The cost model of the depthwise weight gradient. Its rates are in cycles, fitted to an H100."""

import math

from ..family import LAUNCH_CYCLES, ceil_div, overlapped
from ..target import SECTOR_BYTES, Target
from .box import Box
from .tiling import Tiling

_TILE_INSTRUCTIONS = 38  # of a thread, around its patch
_COPY_INSTRUCTIONS = 10.3
_PASSING_INSTRUCTIONS = 7.39  # for a copy through registers
_ISSUE_CYCLES = 1.18  # of an instruction
_LONE_CYCLES = 0.076  # further ones, which only a scheduler's other warps can hide
_MMA_LONE_CYCLES = 0.95  # the same where each product waits for its loads and their packing
_SHARED_SLOWNESS = 1.04
_COPY_SHARED_CYCLES = 3.4  # of a warp's copy, beyond those for its bytes
_SECTOR_CYCLES = 0.067  # from L2 to a processor
_LINE_CYCLES = 0.5  # for each cache line that a piece touches
_MEMORY_SLOWNESS = 0.9  # against a copy
_SHORT_RUN_SLOWNESS = 0.2  # more, where the pieces are single sectors
_BARRIER_CYCLES = 324  # in a round, which only other blocks can hide
_LATENCY_CYCLES = 163
_BLOCKED_SHARE = 0.29  # of a fetch, for which the warps that started it cannot compute
_LOCKSTEP_SHARE = 0.23  # of the time in which blocks of one stage all fetch, or all compute
_START_CYCLES = 4470
_COLD_CYCLES = 1.17  # to bring in an instruction
_FINISH_CYCLES = 0.02  # for each of the workers' sums
_TAIL_SHARE = 0.11  # of the first tile's fetch or the last one's arithmetic, which nothing overlaps


def _fetch_cycles(box: Box, tiles: tuple[int, ...]) -> float:
    """Padding is not fetched, and a piece brings whole sectors."""
    elements = 1.0
    for side, extent, length, count in zip(box.sides, box.extents, box.source.view.shape[1:], tiles, strict=True):
        overlap = max(extent - side.corner_step / side.gap, 0) * (count - 1)
        elements *= min(extent, (length / side.gap + overlap) / count) if side.corner_step or count == 1 else extent
    run = box.run_bytes
    sectors = (run + SECTOR_BYTES - math.gcd(run, 2 * box.copy_bytes, SECTOR_BYTES)) / SECTOR_BYTES
    return elements * box.source.itemsize / run * (_SECTOR_CYCLES * sectors + _LINE_CYCLES * (sectors + 3) / 4)


def _moved_bytes(box: Box, share: float) -> float:
    slowness = _MEMORY_SLOWNESS + _SHORT_RUN_SLOWNESS * SECTOR_BYTES / max(box.run_bytes, SECTOR_BYTES)
    return box.source.nbytes * share * slowness


class Cost:
    """What one tile asks of a processor's units."""

    def __init__(self, tiling: Tiling, target: Target) -> None:
        self._tiling, work, boxes = tiling, tiling.work(), (tiling.x, tiling.dy)
        copying = sum(b.copies * (_COPY_INSTRUCTIONS if b.is_asynchronous else _PASSING_INSTRUCTIONS) for b in boxes)
        self._instructions = _TILE_INSTRUCTIONS + work.instructions + copying / tiling.threads
        problem, self._processors = tiling.gradient.problem, target.sms
        slowness = (
            target.matrix_slowness(problem.x.dtype) if tiling.tile.by_mma else target.slowness(problem.accumulator)
        )
        self._issuing = overlapped(self._instructions, work.arithmetic_cycles * slowness, sharpness=8)  # for a warp
        writing = sum(box.copies / 32 * (_COPY_SHARED_CYCLES + box.copy_bytes / 4) for box in boxes)
        self._shared = _SHARED_SLOWNESS * (tiling.warps * work.shared_cycles + writing)
        self._fetching = sum(_fetch_cycles(box, (*tiling.tile_grid[1:], 1)) for box in boxes)
        moved = _moved_bytes(tiling.x, tiling.gradient.read_share) + _moved_bytes(tiling.dy, 1)
        self._memory = moved / target.memory_rate  # in all

    def cycles(self, stages: int, resident: int, parts: int) -> float:
        """Without the reducer."""
        tiling = self._tiling
        blocks = ceil_div(tiling.blocks * parts, self._processors)  # of the busiest processor
        resident = min(resident, blocks)
        waves, rounds = ceil_div(blocks, resident), ceil_div(tiling.tiles, parts)
        busy = blocks / waves
        # The times of one round, in which each resident block takes a tile.
        warps = ceil_div(tiling.warps * resident, 4)
        lone = _MMA_LONE_CYCLES if tiling.tile.by_mma else _LONE_CYCLES
        issuing = self._issuing * (_ISSUE_CYCLES * warps * busy / resident + lone)
        computing = overlapped(issuing, self._shared * busy) + _BARRIER_CYCLES / busy
        fetching = overlapped(self._fetching * busy, self._memory / (waves * rounds), sharpness=8)
        if stages == 1:
            alone = _LATENCY_CYCLES + (computing + fetching) * (_LOCKSTEP_SHARE + (1 - _LOCKSTEP_SHARE) / busy)
        else:
            alone = (_LATENCY_CYCLES + self._fetching) / (stages - 1)
            computing += _BLOCKED_SHARE * self._fetching
        streaming = rounds * overlapped(computing, fetching, alone)
        ends = _START_CYCLES + _TAIL_SHARE * min(computing, fetching) + _FINISH_CYCLES * tiling.staged_sums * busy
        return LAUNCH_CYCLES + _COLD_CYCLES * self._instructions + waves * (streaming + ends)
