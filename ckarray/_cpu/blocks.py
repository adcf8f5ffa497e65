"""Cutting work into blocks, and putting partial sums together."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from .._problem.views import Shape, View

Block = tuple[slice, ...]

BLOCK_BYTES = 8 << 20  # of one temporary: enough for BLAS to reach its speed, and a dozen may be alive at once
CHAIN = 2048  # the longest sum left to BLAS, which may add its terms one after another
_CACHE_SHARE = 32  # pointwise passes run on this fraction of a block, which stays in the cache
_SHORT_AXIS = 16  # NumPy's innermost loop is mostly overhead below this length


def capacity(itemsize: int) -> int:
    """The most elements in one temporary."""
    return max(BLOCK_BYTES // itemsize, 1)


def cached(itemsize: int) -> int:
    """The elements in a temporary that should stay in the cache."""
    return capacity(itemsize * _CACHE_SHARE)


def shrink(
    shape: Sequence[int], limit: int, cost: Callable[[Shape], int] = math.prod, order: Sequence[int] | None = None
) -> Shape:
    """A block's lengths: `shape`, halved until its `cost` is within `limit`.

    Axes are halved in `order`, but one whose halving saves little, as under a wide halo, waits for the others.
    """
    lengths = tuple(shape)
    while (now := cost(lengths)) > limit and max(lengths, default=1) > 1:
        halved = [
            (*lengths[:axis], (lengths[axis] + 1) // 2, *lengths[axis + 1 :])
            for axis in order or range(len(lengths))
            if lengths[axis] > 1
        ]
        lengths = min(halved, key=lambda option: max(cost(option), 0.7 * now))  # the first that saves 30%, or the best
    return lengths


def whole(shape: Sequence[int]) -> Block:
    return tuple(slice(0, length) for length in shape)


def shape_of(block: Block) -> Shape:
    return tuple(part.stop - part.start for part in block)


def cut(region: Block, lengths: Shape) -> Iterator[Block]:
    """The blocks of these `lengths` that cover `region`, in C order."""
    if not region:
        yield ()
        return
    # itertools.product would hold every start of every axis at once.
    first, step = region[0], max(lengths[0], 1)
    for start in range(first.start, first.stop, step):
        for rest in cut(region[1:], lengths[1:]):
            yield (slice(start, min(start + step, first.stop)), *rest)


def part_of(array: np.ndarray, block: Block) -> np.ndarray:
    """`array[block]`, where an axis of length 1 broadcasts."""
    return array[tuple(slice(None) if length == 1 else part for length, part in zip(array.shape, block, strict=False))]


def unbroadcast(array: np.ndarray, axes: int) -> np.ndarray:
    """`array` with length 1 wherever one of its first `axes` repeats."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides[:axes])]


def memory_order(array: np.ndarray | View) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    return sorted(range(array.ndim), key=lambda axis: -(abs(array.strides[axis]) or math.inf))


def loop_order(array: np.ndarray | View, shape: Shape) -> list[int]:
    """The layout for a temporary of `shape` that is filled from `array`: the same, but with short axes outermost."""
    return sorted(memory_order(array), key=lambda axis: min(shape[axis], _SHORT_AXIS))


def merged(ranges: Iterable[tuple[int, int]]) -> list[slice]:
    """The fewest slices that cover these ranges, which may overlap or be empty."""
    found: list[slice] = []
    for start, stop in sorted(each for each in ranges if each[0] < each[1]):
        if found and start <= found[-1].stop:
            start, stop = found[-1].start, max(stop, found.pop().stop)
        found.append(slice(start, stop))
    return found


def has_complex_nan(sums: np.ndarray) -> bool:
    """If so, BLAS may have made it from an infinite part, by multiplying that by the zero in 1 or in i."""
    if sums.dtype.kind != "c":
        return False
    parts = sums.ravel("K").view(sums.real.dtype)
    return math.isnan(parts.dot(parts))  # several times as fast as `isnan`, and squares cannot cancel


def blas_sums(product: Callable[[np.ndarray, np.ndarray], np.ndarray], x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """`product(x, w)`, which is bilinear. A complex sum that comes out NaN is made again from four real ones."""
    total = product(x, w)
    if has_complex_nan(total):
        lost = np.isnan(total)
        x_real, x_imag, w_real, w_imag = (part.copy("K") for part in (x.real, x.imag, w.real, w.imag))
        np.subtract(product(x_real, w_real), product(x_imag, w_imag), out=total.real, where=lost)
        np.add(product(x_real, w_imag), product(x_imag, w_real), out=total.imag, where=lost)
    return total


def pairwise_sum(terms: Iterable[np.ndarray]) -> np.ndarray:
    """Adds `terms` as a balanced tree, in their own memory, holding one for each level. No terms give a lone zero."""
    levels: list[np.ndarray] = []
    for count, term in enumerate(terms, 1):
        levels.append(term)
        while count % 2 == 0:
            last = levels.pop()
            levels[-1] += last
            count //= 2
    while len(levels) > 1:
        last = levels.pop()
        levels[-1] += last
    return levels[0] if levels else np.zeros(1)
