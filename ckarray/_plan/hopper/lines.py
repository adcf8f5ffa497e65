"""A GEMM's x that the kernel's threads copy, since its lines start off 16 bytes (cuda_src/operand/lines.cuh)."""

import math
from typing import NamedTuple

from ..._problem.views import VECTOR_BYTES, View
from ..arguments import INDEX_LIMIT, Axes, Record
from ..steps import Address
from .tensor_maps import is_mappable


class Lines(NamedTuple):
    view: View  # batch axes, the rows and K
    transposed: bool  # the rows are contiguous, and not K

    @property
    def pitch(self) -> int:
        return self.view.strides[-1 if self.transposed else -2]

    def loader(self) -> tuple[int, Record]:
        """A `LineLoader`: the rank of its batches, and its arguments."""
        view = self.view
        batches, (rows, depth) = Axes(view.shape[:-2], [view.strides[:-2]]), view.shape[-2:]
        record: Record = {"x": Address.of(view), "pitch": self.pitch, "rows": rows, "depth": depth, "batches": batches}
        return batches.rank, record


def lines(view: View) -> Lines | None:
    """`None` if TMA can read it, or if only a packing pass can."""
    inner = -1 if view.is_dense(-1) else -2
    if view.dtype.itemsize not in (2, 4) or not view.is_dense(inner) or is_mappable(view, inner, view.ndim - 2):
        return None
    # No vector that holds an element may start before the array.
    starts_aligned = math.gcd(view.slot_alignment, view.offset) == VECTOR_BYTES and min(view.strides) >= 0
    found = Lines(view, inner == -2)
    return found if starts_aligned and found.pitch and 4 * max(view.shape) < INDEX_LIMIT else None
