"""The two pooling kernels (cuda_src/kernels/pool_thread.cu and pool_block.cu), which take any dtype and view."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._problem import dtypes
from .._problem.pooling import Pooling
from .._problem.problems import Problem
from .._problem.views import VECTOR_BYTES
from .arguments import Axes, boundary_names, config_struct, divisor, index_type, only
from .family import LAUNCH_CYCLES, MAX_BLOCKS, Config, ceil_div, round_up
from .steps import Address, Argument, Kernel, Launch, Step
from .target import Target
from .workspace import Workspace

_THREADS = 256
_MOST_COMPILED_TAPS = 27  # a larger window is looped over, and so needs no kernel of its own
_MOST_THREAD_TAPS = 1 << 14  # that one thread sums: 256 blocks of 64, which keeps the rounding error small
_LATENCY_CYCLES = 150  # of a tap, with four loads in flight


def _vectors(problem: Pooling) -> tuple[int | None, int]:
    """An axis that is not pooled along which x can be read in vectors, and their width."""
    for width in (16, 8, 4, 2):
        if width * problem.x.dtype.itemsize <= VECTOR_BYTES and width * problem.accumulator.itemsize <= 64:
            for axis in range(problem.batch_rank):
                if problem.x.holds_vectors(axis, width):
                    return axis, width
    return None, 1


def _pooled(problem: Pooling, lanes: int | None, width: int, parts: int = 1) -> tuple[dict[str, Any], list[Argument]]:
    """The config and the words of a `Pooled`, whose vectors run along the axis `lanes`."""
    x, out, windows, first = problem.x, problem.out, problem.windows, problem.batch_rank
    indices, unpooled = problem.indices or out, (0,) * len(windows)
    steps = [x.strides[:first] + unpooled, out.strides, indices.strides, problem.index_strides[:first] + unpooled]
    lane_steps = [0 if lanes is None else step[lanes] for step in steps[1:]]
    steps += [tuple(only(first + axis, window.stride, x.ndim)) for axis, window in enumerate(windows)]
    order = sorted(range(x.ndim), key=lambda axis: (axis == lanes, -abs(x.strides[axis])))
    scale = [width if axis == lanes else 1 for axis in range(x.ndim)]
    origins = Axes([out.shape[a] // scale[a] for a in order], [[step[a] * scale[a] for a in order] for step in steps])

    config = {
        "Index": index_type((x, out, indices), windows, problem.taps, out.size * parts),
        "In": x.dtype,
        "Accumulator": problem.accumulator,
        "Out": out.dtype,
        "Boundaries": boundary_names(windows),
        "op": f"Op::{problem.op}",
        "skip_nan": problem.skip_nan,
        "count_include_pad": problem.count_include_pad and problem.op == "mean",
        "with_indices": problem.indices is not None,
        "width": width,
        "out_holds_vectors": lanes is None or out.holds_vectors(lanes, width),
        "indices_hold_vectors": lanes is None or indices.holds_vectors(lanes, width),
        "may_read_anywhere": x.size > 0,  # a tap on padding then reads some element, which needs no branch
        "output_rank": origins.rank,
    }
    words: list[Argument] = [*map(Address.of, (x, out, indices)), out.size // width, *lane_steps, *origins.words]
    for w, step, flat_step in zip(windows, x.strides[first:], problem.index_strides[first:], strict=True):
        words += [w.length, w.taps, w.dilation, w.left, w.right, step, flat_step]
    return config, words


def _kernel(name: str, config: dict[str, Any]) -> Kernel:
    return Kernel(name, config_struct(["operand/window.cuh", "tile/reduction.cuh"], **config))


@dataclass(frozen=True)
class ThreadPerWindow(Config):
    route = "pooling, a thread for each window"

    lanes: int | None
    width: int

    def cycles(self, problem: Pooling, target: Target) -> float:
        warps = ceil_div(problem.out.size // self.width, 32 * target.processors)
        # Along the pooled axis itself, a warp's loads touch more cache lines the further apart its windows are.
        spread = min(32, problem.windows[-1].stride * problem.x.dtype.itemsize / 4) if problem.x.is_dense(-1) else 1
        return LAUNCH_CYCLES + problem.taps * max(_LATENCY_CYCLES, warps * max(4 + self.width, spread))

    def steps(self, problem: Pooling, target: Target, workspace: Workspace) -> list[Step]:
        config, words = _pooled(problem, self.lanes, self.width)
        config["Taps"] = tuple(window.taps * (problem.taps <= _MOST_COMPILED_TAPS) for window in problem.windows)
        blocks = min(ceil_div(problem.out.size // self.width, _THREADS), MAX_BLOCKS)
        return [Launch(_kernel("pool_thread", config), blocks, _THREADS, tuple(words), summary=f"width {self.width}")]


@dataclass(frozen=True)
class BlockPerWindow(Config):
    route = "pooling, a block for each window"

    lanes: int | None
    width: int
    parts: int

    def cycles(self, problem: Pooling, target: Target) -> float:
        blocks = ceil_div(problem.out.size // self.width * self.parts, target.processors)
        taps = ceil_div(problem.taps, self.parts * _THREADS)
        busy = taps * 8 * (10 + self.width if problem.x.is_dense(-1) else 32) + 300 * self.width  # and the tree
        return LAUNCH_CYCLES * min(self.parts, 2) + max(blocks * busy, taps * _LATENCY_CYCLES + 1500)

    def steps(self, problem: Pooling, target: Target, workspace: Workspace) -> list[Step]:
        config, words = _pooled(problem, self.lanes, self.width, self.parts)
        outputs, windows = problem.out.size // self.width, problem.windows
        distances = [only(axis, window.dilation, len(windows)) for axis, window in enumerate(windows)]
        taps = Axes([window.taps for window in windows], distances)
        part_bytes = round_up(self.width * (2 * problem.accumulator.itemsize + 8) + 8, VECTOR_BYTES)
        config |= {"tap_rank": taps.rank, "part_bytes": part_bytes}
        parts = workspace.array(dtypes.UINT8, (outputs * self.parts * part_bytes,)) if self.parts > 1 else None
        words += [Address.of(parts) if parts else 0, problem.taps, ceil_div(problem.taps, self.parts)]
        words += [*divisor(self.parts), *taps.words]

        def launch(merges_parts: bool, blocks: int, summary: str) -> Launch:
            kernel = _kernel("pool_block", config | {"merges_parts": merges_parts})
            return Launch(kernel, min(blocks, MAX_BLOCKS), _THREADS, tuple(words), summary=summary)

        scan = launch(False, outputs * self.parts, f"width {self.width}, split {self.parts}")
        return [scan, launch(True, outputs, f"merges {self.parts} parts")] if parts else [scan]


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if not isinstance(problem, Pooling):
        return
    lanes, width = _vectors(problem)
    if problem.taps <= _MOST_THREAD_TAPS:
        yield ThreadPerWindow(lanes, width)
    if problem.taps > _MOST_COMPILED_TAPS:
        fewest = ceil_div(problem.taps, _THREADS * _MOST_THREAD_TAPS)
        filling = min(8 * target.processors * width // problem.out.size, problem.taps // _THREADS)
        for parts in sorted({fewest, max(fewest, filling)}):
            yield BlockPerWindow(lanes, width, ceil_div(problem.taps, ceil_div(problem.taps, parts)))
