"""How the Hopper kernel's accumulators reach the result (cuda_src/tile/fragment_store.cuh)."""

import math
from enum import IntEnum
from typing import NamedTuple

from ..._problem.dtypes import COMPLEX64
from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, View
from ..family import vector_width
from ..sink import Sink
from ..target import LINE_BYTES, SECTOR_BYTES
from . import tensor_maps
from .tensor_maps import Images, Matrices

_WIDE_COLUMNS = 32  # in a vector of 16-bit elements for each of a row's four lanes
_SPAN_BYTES = 512  # a vector for each lane


class StoreBy(IntEnum):
    LANES, ROWS, TMA, COLUMNS, SPANS = range(5)


class Store(NamedTuple):
    by: StoreBy
    chunk_columns: int
    reads_ahead: bool
    width: int  # of a lane's store of a row
    buffer_bytes: int
    span_columns: int  # of a row, that leave together


class Storing(NamedTuple):
    """What the choice of a store needs to know of a `Sink`. It holds no size."""

    itemsize: int
    ds: int
    chunk_registers: int  # that reading the matrices among ds ahead takes for 16 columns
    row_registers: int  # that those with a value for each row take, for 64 rows
    column_registers: int  # that those with a value for each column take, for 64 columns
    splits_sectors: bool  # its rows are longer than a cache line, and some start within a sector
    is_mapped: bool
    group_columns: int  # a power of two that divides each group's, which TMA must not overrun; 0 if it cannot
    is_by_columns: bool
    without_tma: StoreBy
    width: int

    def store(self, chunk: int, span: int, spare_registers: int, has_gaps: bool, is_unbuffered: bool) -> Store:
        """A chunk is a cache line of at most `chunk` columns, or less where that leaves registers to read ds ahead.
        The buffers have room for a `span` of columns.
        """
        itemsize, reads_ahead = self.itemsize, False
        chunk, span = min(chunk, LINE_BYTES // itemsize), min(span, _SPAN_BYTES // itemsize)
        for size in (chunk, chunk // 2, chunk // 4) if self.ds else ():
            has_room = size * self.chunk_registers <= 16 * spare_registers
            if has_room and size * itemsize >= SECTOR_BYTES:
                chunk, reads_ahead = size, True
                break
        by = StoreBy.TMA if self.is_mapped and not (has_gaps or self.group_columns % chunk) else self.without_tma
        if itemsize > 8 or chunk * itemsize < SECTOR_BYTES or is_unbuffered:
            by = StoreBy.LANES
        elif self.splits_sectors and span * itemsize > LINE_BYTES:
            pitch = span * itemsize + (32 if itemsize > 2 else 48)
            return Store(StoreBy.SPANS, chunk, reads_ahead, self.width, 8 * 16 * pitch, span)
        buffer_bytes = 8 * min(by, 2) * 16 * chunk * itemsize  # eight warps of 16 rows, with none, one or two each
        return Store(by, chunk, reads_ahead, self.width if by is StoreBy.ROWS else 1, buffer_bytes, chunk)


class Destination:
    """Where one product's sums go, whatever the tile."""

    def __init__(self, sink: Sink, is_ragged: bool = False) -> None:
        out, *ds = sink.arrays
        self.sink, self.mapped = sink, _mapped(out, sink.batch_rank)
        self._row_ds: tuple[int, ...] = ()
        self._column_ds: tuple[int, ...] = ()
        chunk_registers = row_registers = column_registers = 0
        for index, d in enumerate(ds):
            pair_registers = max(d.dtype.itemsize // 2, 1)
            if not d.strides[-1]:
                self._row_ds += (index,)
                row_registers += 2 * pair_registers
            elif not sink.by_row(d):
                self._column_ds += (index,)
                column_registers += pair_registers
            else:  # in a chunk a thread has two pairs of each of two rows, and it holds two chunks at once
                chunk_registers += 8 * pair_registers
        is_dense = out.is_dense(-1)
        is_long = is_dense and out.shape[-1] * out.dtype.itemsize > LINE_BYTES
        is_by_columns = not is_dense and abs(out.strides[-2]) < abs(out.strides[-1])
        # Warps that pass a ragged group's end would miss the barrier of a store by columns.
        strided = StoreBy.COLUMNS if is_by_columns and not is_ragged else StoreBy.LANES
        has_groups = isinstance(self.mapped, Images) and out.shape[0] > 1
        self.storing = Storing(
            out.dtype.itemsize,
            len(ds),
            chunk_registers,
            row_registers,
            column_registers,
            is_long and not is_ragged and math.gcd(*out.strides[:-1]) % SECTOR_BYTES > 0,
            self.mapped is not None,
            math.gcd(out.shape[-1], LINE_BYTES) * has_groups,
            is_by_columns,
            StoreBy.ROWS if is_dense else strided,
            vector_width(out, -1),
        )

    def listed_ds(self, store: Store) -> dict[str, tuple[int, ...]]:
        """The kernel's lists of those that it reads in a way of their own."""
        rows, columns = (self._row_ds, self._column_ds) if store.reads_ahead else ((), ())
        return {"RowDs": rows, "ColumnDs": columns, "WideDs": self._wide_ds(store)}

    def _wide_ds(self, store: Store) -> tuple[int, ...]:
        """Those that a lane reads a whole vector of."""
        if not store.reads_ahead or store.chunk_columns % _WIDE_COLUMNS or self.sink.accumulator == COMPLEX64:
            return ()
        ds = enumerate(self.sink.arrays[1:])
        return tuple(i for i, d in ds if d.dtype.itemsize == 2 and self.sink.by_row(d) and d.holds_vectors(-1, 8))


def _mapped(out: View, batch_rank: int) -> Matrices | Images | None:
    """The result as TMA would store it, if it can."""
    if out.shape[-1] * out.dtype.itemsize % VECTOR_BYTES:
        return None
    if flat := out if out.ndim == batch_rank + 2 else out.merged(batch_rank, out.ndim - 1):
        return tensor_maps.matrices(flat, batch_rank, may_transpose=False)
    if batch_rank != 1:
        return None
    return tensor_maps.groups_in_channels(out, tuple(Window(length, 1, length) for length in out.shape[2:-1]))
