"""What the two GEMM families that are bound by memory, `skinny` and `tiny`, have in common."""

from ..._problem import dtypes
from ..._problem.problems import Product
from ..._problem.views import View
from ...epilogue._emit import cost
from ..family import ceil_div, overlapped
from ..target import LINE_BYTES, Target

LATENCY_CYCLES = 1100  # of a load from memory, on a busy card
LANES = 110  # instructions of single threads that a processor gets through in a cycle
_PROCESSOR_BYTES = 40  # that one processor can move in a cycle
_EXPOSED = 0.05  # the share of other work that shows even where memory sets the pace


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def lines_adjacent(view: View) -> bool:
    """Whether the last axis but one, rather than the last, is the one that runs along memory."""
    return view.shape[-2] > 1 and (view.shape[-1] == 1 or 0 < abs(view.strides[-2]) < abs(view.strides[-1]))


def patch_instructions(problem: Product, target: Target, rows: int, columns: int) -> float:
    """For one term of a thread's patch: its products, and the conversions of its factors."""
    accumulator = problem.accumulator
    product = 4 ** (accumulator.kind == "c") * 2 ** dtypes.is_wide(accumulator) * 2 ** (accumulator.kind == "i")
    x, w = (0 if v.dtype == accumulator else 7 if v.dtype == dtypes.E4M3 else 1 for v in (problem.x, problem.w))
    return rows * columns * product * target.slowness(accumulator) + rows * x + columns * w


def store_instructions(problem: Product, width: int) -> float:
    """For one element that goes through a `StackStore`."""
    return (20 + 6 * len(problem.ds)) / width + cost(problem.epilogue)


def _line_share(view: View) -> float:
    """Of each cache line that a block touches, where a batch's matrices are interleaved element by element."""
    steps = [abs(stride) * (length > 1) for length, stride in zip(view.shape, view.strides, strict=True)]
    run = min(filter(None, steps[:-2]), default=LINE_BYTES)
    return min(run / LINE_BYTES, 1) if run < max(steps[-2:]) else 1


def streaming_cycles(problem: Product, target: Target, blocks: int, busy: float, waiting: float) -> float:
    """Of `blocks` that each keep a processor `busy`, and that are `waiting` in all if nothing else holds them up."""
    memory = sum(
        target.memory_cycles(view) / _line_share(view) for view in (problem.x, problem.w, problem.out, *problem.ds)
    )
    moving = memory * target.memory_rate / blocks / _PROCESSOR_BYTES
    on_each = ceil_div(blocks, target.sms)
    return overlapped(memory, on_each * max(busy, moving), waiting) + _EXPOSED * (on_each * busy + waiting)
