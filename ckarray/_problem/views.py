"""Strided views: all that is known of an array once the front has dealt with its layout."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, Self

import numpy as np

Shape = tuple[int, ...]
VECTOR_BYTES = 16  # the widest access, and so the largest alignment worth knowing


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple([itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


@dataclass(slots=True, unsafe_hash=True)  # a frozen one takes four times as long to make
class View:
    """Element `index` lies `offset + index · strides` bytes from the first element of the call's array `slot`."""

    slot: Final[int]
    dtype: Final[np.dtype]
    shape: Final[Shape]
    strides: Final[Shape]
    offset: Final[int] = 0
    slot_alignment: Final[int] = VECTOR_BYTES

    def _laid_out(self, shape: Shape, strides: Shape, offset: int | None = None) -> Self:
        """As `dataclasses.replace`, in a third of the time: planning makes hundreds of views."""
        offset = self.offset if offset is None else offset
        return type(self)(self.slot, self.dtype, shape, strides, offset, self.slot_alignment)

    @classmethod
    def contiguous(cls, slot: int, dtype: np.dtype, shape: Shape, offset: int = 0) -> Self:
        return cls(slot, dtype, shape, contiguous_strides(shape, dtype.itemsize), offset)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct_size(self) -> int:
        if 0 not in self.strides:
            return math.prod(self.shape)
        return math.prod(
            [length for length, stride in zip(self.shape, self.strides, strict=True) if stride or not length]
        )

    @property
    def span(self) -> tuple[int, int]:
        """The first byte that the view touches, and the one after its last."""
        if not self.size:
            return self.offset, self.offset
        low = high = self.offset
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low, high + self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        """About what it takes up in memory: less than its elements, where they overlap."""
        return min(self.size * self.dtype.itemsize, self.span[1] - self.span[0])

    def alignment(self, along: int | None = None) -> int:
        """The power of two that divides the address of every element, or of every line's start `along` an axis."""
        steps = [*self.strides]
        if along is not None:
            steps[along] = 0
        for axis, length in enumerate(self.shape):
            if length <= 1:
                steps[axis] = 0
        return math.gcd(self.slot_alignment, self.offset, *steps)

    def is_dense(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == self.dtype.itemsize

    def holds_vectors(self, axis: int, width: int) -> bool:
        """Whether `axis` can be accessed as aligned vectors of `width` elements."""
        needed = min(width * self.dtype.itemsize, VECTOR_BYTES)
        return self.is_dense(axis) and self.shape[axis] % width == 0 and self.alignment(axis) >= needed

    def arranged(self, axes: Iterable[int | None]) -> Self:
        """These axes in this order. `None` adds an axis of length 1, and an axis left out stays at index 0."""
        shape: Shape = ()
        strides: Shape = ()
        for axis in axes:
            shape += (1 if axis is None else self.shape[axis],)
            strides += (0 if axis is None else self.strides[axis],)
        return self._laid_out(shape, strides)

    def cut(self, axis: int, part: slice) -> Self:
        shape = (*self.shape[:axis], part.stop - part.start, *self.shape[axis + 1 :])
        return self._laid_out(shape, self.strides, self.offset + part.start * self.strides[axis])

    def selected(self, axis: int, indices: range) -> Self:
        stride = self.strides[axis]
        return self._laid_out(
            (*self.shape[:axis], len(indices), *self.shape[axis + 1 :]),
            (*self.strides[:axis], stride * indices.step, *self.strides[axis + 1 :]),
            self.offset + indices.start * stride,
        )

    def flipped(self, axes: Shape) -> Self:
        """Running backward along `axes`."""
        view = self
        for axis in axes:
            if self.shape[axis] > 1:
                view = view.selected(axis, range(self.shape[axis])[::-1])
        return view

    def split(self, axis: int, outer: int) -> Self:
        """`axis` as two axes, the first of length `outer`."""
        axis %= self.ndim
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        return self._laid_out(
            (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            (*self.strides[:axis], inner * stride, stride, *self.strides[axis + 1 :]),
        )

    def merged(self, start: int, stop: int) -> Self | None:
        """Axes `start` to `stop` as one, or `None` where one stride cannot walk them."""
        axes = merge_axes(self.shape[start:stop], [self.strides[start:stop]])
        if len(axes) > 1:
            return None
        length, (stride,) = axes[0]
        return self._laid_out(
            (*self.shape[:start], length, *self.shape[stop:]),
            (*self.strides[:start], stride, *self.strides[stop:]),
        )

    def broadcast_to(self, shape: Shape) -> Self:
        if shape == self.shape and 1 not in shape:
            return self
        kept = (stride if length != 1 else 0 for length, stride in zip(self.shape, self.strides, strict=True))
        return self._laid_out(shape, (0,) * (len(shape) - self.ndim) + tuple(kept))

    def retyped(self, dtype: np.dtype) -> Self:
        """The same elements of a copy of the contiguous array `slot` in another dtype."""
        offset, *strides = (nbytes // self.dtype.itemsize * dtype.itemsize for nbytes in (self.offset, *self.strides))
        return type(self)(self.slot, dtype, self.shape, tuple(strides), offset, self.slot_alignment)

    def without_broadcast(self) -> Self:
        """Each distinct element once: broadcast axes get length 1."""
        lengths = (
            length if stride else min(length, 1) for length, stride in zip(self.shape, self.strides, strict=True)
        )
        return self._laid_out(tuple(lengths), self.strides)


def memory_order(view: View) -> list[int]:
    """The axes, from the one with the longest stride to the one with the shortest."""
    return sorted(range(view.ndim), key=lambda axis: (view.shape[axis] > 1, -abs(view.strides[axis])))


def distinct_bytes(*views: View) -> int:
    total = 0
    for view in views:
        total += view.distinct_size * view.dtype.itemsize
    return total


def merge_axes(lengths: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, Shape]]:
    """The fewest axes, at least one, that walk several operands in the same order: (length, a stride for each)."""
    axes: list[tuple[int, Shape]] = []
    for length, *steps in zip(lengths, *strides, strict=True) if lengths else ():
        if length == 1:
            continue
        if axes and axes[-1][1] == tuple(length * step for step in steps):
            length *= axes.pop()[0]
        axes.append((length, tuple(steps)))
    return axes or [(1, (0,) * len(strides))]
