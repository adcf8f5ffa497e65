"""The stencil kernel's cost model. Its rates are an H100's, fitted to times from asv_benchmarks/sweep.py."""

from ..._problem import dtypes
from ..._problem.views import VECTOR_BYTES
from ...epilogue._emit import cost
from ..family import LAUNCH_CYCLES, ceil_div, overlapped
from .tiling import THREADS, Tiling

_ISSUE_CYCLES = 1.05  # of an instruction, on each of a processor's four schedulers
_START_INSTRUCTIONS = 20
_ROW_INSTRUCTIONS = 8  # to find and store a row of a patch
_STAGING_INSTRUCTIONS = 13  # for each vector that changes lanes
_CACHED_CODE = 2400  # instructions that a loop can have before their fetching shows
_UNCACHED_PENALTY = 0.27
_BANK_CYCLES = 0.96  # of a 128-byte access to shared memory
_L2_BYTES = 20  # for a processor and a cycle
_FIRST_TILE_CYCLES = 140
_STALL_SHARE = 1.1  # of a block's time, spent at barriers and waiting for results; other blocks can fill it
_UNFILLED_SHARE = 0.42
_WIDE_PATCH_PENALTY = 0.17  # on memory's rate: copies into a padded row are slower
_OVERLAP_PENALTY = 0.25  # for rows that the next tile reads again
_PAGE_BYTES = 24  # what starting a new run of memory costs


def _instructions(tiling: Tiling) -> tuple[float, float]:
    """A thread's instructions in one step, and the cycles that its warp then holds shared memory for."""
    halo, problem, (chunk_rows, chunk_columns) = tiling.halo, tiling.problem, tiling.chunk
    chunks = tiling.rows.taps / chunk_rows * tiling.columns.taps / chunk_columns
    lines, span = tiling.window(chunk_rows, chunk_columns)
    reads = chunks * lines * ceil_div(halo.shift % halo.read_width + span, halo.read_width)
    tap_reads = tiling.filter_bytes / VECTOR_BYTES / tiling.output_steps
    conversions = chunks * lines * span * (halo.stored.itemsize < tiling.input_bytes)
    slowness: float = tiling.real_bytes // 4 * (1 + (dtypes.kind(problem.accumulator) == dtypes.INTEGER))
    slowness *= tiling.target.slowness(problem.accumulator)
    computing = max(slowness * tiling.multiply_adds, tiling.multiply_adds + reads + tap_reads + 2 * conversions)
    computing *= 1 + _UNCACHED_PENALTY * (tiling.unrolled > _CACHED_CODE)

    staged = bool(tiling.staging_bytes)
    each = cost(problem.epilogue) + 2 * len(problem.ds) + (4 + _STAGING_INSTRUCTIONS * staged) / tiling.store_width
    storing = (tiling.config.thread_rows * _ROW_INSTRUCTIONS + tiling.patch * each) / tiling.output_steps
    banks = reads * max(1, halo.read_width * halo.stored.itemsize // 4) + tap_reads
    banks += staged * tiling.patch * tiling.sum_bytes / 2 / tiling.output_steps
    return tiling.bank * (computing + storing) + halo.instructions, tiling.bank * banks


def cycles(tiling: Tiling) -> float:
    halo, problem, seen = tiling.halo, tiling.problem, tiling.seen
    instructions, banks = _instructions(tiling)
    # Elements that lie apart each take a whole sector.
    read_bytes = halo.rows * halo.columns * min(32, max(abs(seen.x.strides[-1]), problem.x.dtype.itemsize))
    written_bytes = tiling.bank * THREADS * tiling.patch * min(32, abs(seen.results[0].strides[-1]))
    steps = tiling.run * tiling.output_steps + tiling.depth - 1
    busy = overlapped(
        (steps * instructions + _START_INSTRUCTIONS) * _ISSUE_CYCLES,
        steps * (THREADS // 32 * banks + halo.nbytes / 64) * _BANK_CYCLES,
        (steps * read_bytes + tiling.run * written_bytes) / _L2_BYTES,
    )
    idle, blocks = _FIRST_TILE_CYCLES + _STALL_SHARE * busy, ceil_div(tiling.blocks, tiling.target.sms)
    processor = max(
        blocks * (busy + _UNFILLED_SHARE * idle / tiling.resident), ceil_div(blocks, tiling.resident) * (busy + idle)
    )
    run_bytes = min(tiling.outputs[1], tiling.columns.outputs) * problem.out.dtype.itemsize
    memory = tiling.target.memory_cycles(problem.x, problem.out, *problem.ds)
    overlap = halo.rows / (tiling.outputs[0] * tiling.rows.stride) - 1
    memory *= (
        1 + _OVERLAP_PENALTY * max(overlap, 0) + _PAGE_BYTES / run_bytes + _WIDE_PATCH_PENALTY * (halo.spare_bytes > 0)
    )
    return LAUNCH_CYCLES + overlapped(processor, memory)
