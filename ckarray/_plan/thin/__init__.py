"""What the two GEMM families that are bound by memory, `skinny` and `tiny`, have in common."""

from ..._problem import dtypes
from ..._problem.problems import Product
from ..._problem.views import View
from ...epilogue._emit import cost
from ..family import ceil_div, overlapped
from ..target import LINE_BYTES, Target


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def rows_adjacent(view: View) -> bool:
    """Whether the last axis but one, rather than the last, is the one that runs along memory."""
    return view.shape[-2] > 1 and (view.shape[-1] == 1 or 0 < abs(view.strides[-2]) < abs(view.strides[-1]))


def _line_share(view: View) -> float:
    """Of each cache line that a block touches, where a batch's matrices are interleaved element by element."""
    steps = [abs(stride) * (length > 1) for length, stride in zip(view.shape, view.strides, strict=True)]
    run = min(filter(None, steps[:-2]), default=LINE_BYTES)
    return min(run / LINE_BYTES, 1) if run < max(steps[-2:]) else 1


class Thin:
    """A product, with what both cost models say of it."""

    def __init__(self, problem: Product, target: Target) -> None:
        self.problem, self.target, accumulator = problem, target, problem.accumulator
        views = problem.x, problem.w, problem.out, *problem.ds
        self._memory_cycles = sum(target.memory_cycles(view) / _line_share(view) for view in views)
        instructions = (
            4 ** (accumulator.kind == "c") * 2 ** dtypes.is_wide(accumulator) * 2 ** (accumulator.kind == "i")
        )
        self._product = instructions * target.slowness(accumulator)
        self._conversions = [0 if v.dtype == accumulator else 7 if v.dtype == dtypes.E4M3 else 1 for v in views[:2]]
        self._epilogue = cost(problem.epilogue)

    def product_instructions(self, rows: int, columns: int) -> float:
        """For one element of K in a thread tile: its products, and the conversions of its factors."""
        return rows * columns * self._product + rows * self._conversions[0] + columns * self._conversions[1]

    def store_instructions(self, target: Target, width: int) -> float:
        """For one element of the result."""
        rates = target.rates["thin"]
        return (rates.store_instructions + rates.d_instructions * len(self.problem.ds)) / width + self._epilogue

    def streaming_cycles(self, target: Target, blocks: int, busy: float, waiting: float) -> float:
        """Of `blocks` that each keep an SM `busy`, and that are `waiting` in all if nothing else holds them up."""
        rates, memory, on_each = target.rates["thin"], self._memory_cycles, ceil_div(blocks, target.sms)
        moving = memory * target.memory_rate / blocks / rates.sm_bytes
        exposed = rates.exposed_share * (on_each * busy + waiting)
        return target.launch_cycles + overlapped(memory, on_each * max(busy, moving), waiting) + exposed
