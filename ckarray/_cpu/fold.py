"""Backward-data under a boundary that copies elements: each block of the result gathers the sums that belong to it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .._problem.adjoint import Adjoint
from .._problem.problems import Window
from . import blocks, tiles
from .blocks import Block
from .product import finish


def fold(
    problem: Adjoint,
    sums_of: Callable[[Block], np.ndarray],
    ds: Sequence[np.ndarray],
    numbers: Sequence[Any],
    out: np.ndarray,
) -> None:
    """`sums_of` computes a region of the padded gradient."""
    first, windows = problem.batch_rank + 1, problem.folded_windows
    limit, order = blocks.capacity(problem.accumulator.itemsize), blocks.memory_order(out)
    for block in blocks.cut(blocks.whole(out.shape), blocks.shrink(out.shape, limit, order=order)):
        total = np.zeros_like(out[block], problem.accumulator)
        for copies in itertools.product(*map(_copies_of, windows, block[first:-1])):
            region = (*block[:first], *copies, block[-1])
            # Twice the limit, so that short pads do not cut a block in two.
            for part in blocks.cut(region, blocks.shrink(blocks.shape_of(region), 2 * limit, order=order)):
                sums = sums_of(part)
                target = [slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, block, strict=True)]
                for axis, window in enumerate(windows, first):
                    sums, elements = _folded(sums, axis, window, part[axis])
                    target[axis] = slice(elements.start - block[axis].start, elements.stop - block[axis].start)
                total[*target] += sums
        finish(problem, total, [blocks.part_of(d, block) for d in ds], numbers, out[block])


def _images(window: Window, elements: slice) -> Iterator[tuple[int, int]]:
    """Ranges of positions that hold `elements`. They may overlap, and pass the ends of the pads."""
    length, start, stop = window.length, elements.start, elements.stop
    if window.boundary in ("constant", "nearest") or stop - start == length:
        yield start - window.left * (start == 0), stop + window.right * (stop == length)
        return
    period = length if window.boundary == "wrap" else 2 * (length - (window.boundary == "mirror"))
    for origin in range(-window.left // period * period, length + window.right + period, period):
        yield origin + start, origin + stop
        if window.boundary != "wrap":
            end = origin + (window.boundary == "mirror")
            yield end - stop, end - start


def _copies_of(window: Window, elements: slice) -> list[slice]:
    """The fewest slices of the padded axis that hold exactly the copies of `elements`."""
    end = window.length + window.right
    return blocks.merged((max(start, -window.left), min(stop, end)) for start, stop in _images(window, elements))


def _folded(sums: np.ndarray, axis: int, window: Window, positions: slice) -> tuple[np.ndarray, slice]:
    """`sums`, whose `axis` has these `positions`, added up by the element that each holds; and those elements."""
    start, stop = positions.start, positions.stop
    inside = slice(*(min(max(end, 0), window.length) for end in (start, stop)))
    if inside == positions:
        return sums, positions
    rows = np.moveaxis(sums, axis, 0)
    pads = [pad for pad in (range(start, min(stop, 0)), range(max(start, window.length), stop)) if pad]
    sources = [tiles.sources(window, pad) for pad in pads]
    low, high = min(int(elements.min()) for elements in sources), max(int(elements.max()) for elements in sources) + 1
    if inside.start < inside.stop:
        low, high = min(low, inside.start), max(high, inside.stop)
    folded = np.zeros_like(rows, shape=(high - low, *rows.shape[1:]))
    if inside.start < inside.stop:
        folded[inside.start - low : inside.stop - low] = rows[inside.start - start : inside.stop - start]
    for pad, elements in zip(pads, sources, strict=True):
        np.add.at(folded, elements - low, rows[pad.start - start : pad.stop - start])
    return np.moveaxis(folded, 0, axis), slice(low, high)
