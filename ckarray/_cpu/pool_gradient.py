"""The gradient of a pooling, a block of the result at a time. Sums spread an axis at a time, by the pooling's tree."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .._problem import dtypes
from .._problem.pooling import Unpooling
from .._problem.problems import Window
from . import blocks
from .blocks import Block
from .patches import Reach
from .pooling import counted_taps, divide, reduce_axis, unravel
from .rounding import rounded


def unpool(problem: Unpooling, dy: np.ndarray, indices: np.ndarray | None, dx: np.ndarray) -> None:
    windows, first = problem.windows, dx.ndim - len(problem.windows)
    limit = blocks.capacity(4 * max(problem.accumulator.itemsize, dtypes.INT64.itemsize))
    halos = [n - 1 for n in blocks.shrink([max(min(w.span - w.stride, w.length), 0) + 1 for w in windows], limit // 8)]

    def cost(lengths: Sequence[int]) -> int:
        return math.prod(lengths[:first]) * math.prod(n + halo for n, halo in zip(lengths[first:], halos, strict=True))

    lengths = blocks.shrink(dx.shape, limit, cost, blocks.memory_order(dx))
    rooms = [n + halo for n, halo in zip(lengths[first:], halos, strict=True)]
    for block in blocks.cut(blocks.whole(dx.shape), lengths):
        pieces = ((*block[:first], *each) for each in itertools.product(*map(_reaching, windows, block[first:], rooms)))
        if indices is None:
            parts = (_spread(problem, dy[piece], piece[first:], block[first:], rooms) for piece in pieces)
        else:
            parts = (_scattered(problem, dy[piece], indices[piece], piece, block) for piece in pieces)
        total = blocks.pairwise_sum(parts)
        dx[block] = 0 if total is None else rounded(total, dx.dtype)


def _is_copied(window: Window, target: slice) -> bool:
    """Whether the padding may hold some of these positions."""
    pad = max(window.left, window.right)
    return window.boundary != "constant" and (target.start <= pad or target.stop >= window.length - pad)


def _reaching(window: Window, target: slice, room: int) -> Iterator[slice]:
    """The outputs that may read these positions, in pieces whose starts lie within about `room` of each other."""

    def starting_before(end: int) -> int:
        return min(max(-(-(end + window.left) // window.stride), 0), window.outputs)

    ranges = [(starting_before(target.start - window.span + 1), starting_before(target.stop))]
    if _is_copied(window, target):
        ranges += [(0, starting_before(0)), (starting_before(window.length - window.span + 1), window.outputs)]
    merged: list[slice] = []
    for start, stop in sorted(ranges):
        joins = merged and start <= merged[-1].stop
        merged.append(slice(merged[-1].start, max(merged.pop().stop, stop)) if joins else slice(start, stop))
    return (piece for each in merged for (piece,) in blocks.cut((each,), (room // window.stride + 1,)))


def _reaches(window: Window, outputs: slice, target: slice, room: int) -> Iterator[Reach]:
    """The taps with which these outputs may read the target, in pieces."""
    taps = slice(0, window.taps)
    if not _is_copied(window, target):
        first, last = (output * window.stride - window.left for output in (outputs.start, outputs.stop - 1))
        start, stop = (
            -((origin - end) // window.dilation) for origin, end in ((last, target.start), (first, target.stop))
        )
        taps = slice(max(start, 0), min(stop, window.taps))
    return (Reach.of(window, outputs, piece) for (piece,) in blocks.cut((taps,), (room // window.dilation + 2,)))


def _spread(problem: Unpooling, dy: np.ndarray, outputs: Block, targets: Block, rooms: Sequence[int]) -> np.ndarray:
    shares = dy.astype(problem.accumulator)
    if problem.op == "mean":
        counts = (counted_taps(w, o, problem.count_include_pad) for w, o in zip(problem.windows, outputs, strict=True))
        divide(shares, functools.reduce(np.multiply.outer, counts))
    for axis, window in reversed(list(enumerate(problem.windows))):
        target, place = targets[axis], axis - len(targets)
        lines = np.moveaxis(shares, place, 0)
        sums = np.zeros_like(lines, shape=(target.stop - target.start, *lines.shape[1:]))
        for reach in _reaches(window, outputs[axis], target, rooms[axis]):
            entries, sources = _entries(lines, reach), reach.sources() - target.start
            kept = np.flatnonzero((sources >= 0) & (sources < len(sums)))
            if not kept.size:
                continue
            if isinstance(reach.positions, range) and not _is_copied(window, target):
                sums[sources[kept[0]] : sources[kept[-1]] + 1 : reach.positions.step] += entries[kept[0] : kept[-1] + 1]
            else:
                np.add.at(sums, sources[kept], entries[kept])
        shares = np.moveaxis(sums, 0, place)
    return shares


def _entries(lines: np.ndarray, reach: Reach) -> np.ndarray:
    """For each entry of the reach, the sum of the outputs that read it."""
    if reach.dilation == 1 and (reach.stride == reach.taps or reach.outputs == 1):
        return np.repeat(lines, reach.taps, axis=0)
    lead, count = (reach.taps - 1) * reach.dilation, len(reach.positions)
    spaced = np.zeros_like(lines, shape=(count + lead, *lines.shape[1:]))
    spaced[lead : count : reach.stride] = lines
    return reduce_axis((spaced,), 0, replace(reach, outputs=count, stride=1), lambda a, b: (a[0] + b[0],))[0]


def _scattered(problem: Unpooling, dy: np.ndarray, indices: np.ndarray, outputs: Block, block: Block) -> np.ndarray:
    shape, first = problem.out.shape, dy.ndim - len(problem.windows)
    order = sorted(range(dy.ndim), key=lambda axis: (-problem.index_strides[axis], shape[axis] == 1))
    kept = (indices >= 0) & (indices < problem.out.size)
    positions = dict(zip(order, unravel(np.where(kept, indices, 0), tuple(shape[a] for a in order)), strict=True))
    place = np.zeros((), np.int64)
    for axis, (output, target) in enumerate(zip(np.ogrid[outputs], block, strict=True)):
        at = positions[axis]
        kept &= at == output if axis < first else _reads(problem.windows[axis - first], output, at)
        kept &= (at >= target.start) & (at < target.stop)
        place = place * (target.stop - target.start) + (at - target.start)
    # One window's worth of terms may meet in an element, in a single chain.
    sums = np.zeros(blocks.shape_of(block), dtypes.in_double(problem.accumulator, dtypes.FLOAT64))
    np.add.at(sums.reshape(-1), place[kept], dy[kept].astype(sums.dtype))
    return sums


def _reads(window: Window, output: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Whether each output's window holds that position of the data, or a copy of it."""
    start, length = output * window.stride - window.left, window.length
    stop = np.minimum(start + window.span, length + window.right)

    def holds(begin: np.ndarray | int, end: np.ndarray | int) -> np.ndarray:
        """A tap from `begin` up to `end`."""
        first = np.maximum(begin, start)
        return first + (start - first) % window.dilation < np.minimum(end, stop)

    if window.boundary == "constant":
        return holds(position, position + 1)
    if window.boundary == "nearest" or length == 1:
        return holds(np.where(position == 0, start, position), np.where(position == length - 1, stop, position + 1))
    period = length if window.boundary == "wrap" else 2 * (length - (window.boundary == "mirror"))
    images = (position,) if window.boundary == "wrap" else (position, -position - (window.boundary == "reflect"))
    found = np.zeros(position.shape, bool)
    for image in images:
        first = start + (image - start) % period
        # After `dilation` periods the copies meet the taps in the same way again.
        for turn in range(min(window.span // period + 1, window.dilation)):
            found |= holds(first + turn * period, first + turn * period + 1)
    return found
