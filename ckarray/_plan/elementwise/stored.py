"""Pointwise work whose values are stored (cuda_src/kernels/elementwise.cu)."""

from collections.abc import Sequence

from ..._problem.views import View, distinct_bytes, memory_order
from ..arguments import Record, config_struct, divisor, index_type, launch
from ..family import MAX_BLOCKS, ceil_div, round_up
from ..steps import Step
from ..target import SECTOR_BYTES
from ..workspace import Workspace
from .values import THREADS, ElementwiseFamily, grouped, in_flight_of, width_of

_MOST_VECTORS_IN_FLIGHT = 4  # more would only leave a small array to fewer SMs
_PATCH_VECTORS = 8
_PATCH_ROWS = THREADS // _PATCH_VECTORS
_MOST_PADDING = 1.5  # threads of whole patches, for each that has a vector


class StoredFamily(ElementwiseFamily):
    ops = (None,)

    def steps(self, workspace: Workspace) -> list[Step]:
        arrays, _ = grouped((*self.problem.outs, *self.problem.ds), (), range(self.problem.x.ndim))
        width = width_of(arrays)
        in_flight = min(in_flight_of(self.problem.ds, width), _MOST_VECTORS_IN_FLIGHT * (1 + (width == 1)))
        vectors, row_vectors = arrays[0].size // width, arrays[0].shape[-1] // width
        rows, row_tiles = vectors // row_vectors, ceil_div(row_vectors, _PATCH_VECTORS * in_flight)
        padded = round_up(rows, _PATCH_ROWS) * row_tiles * _PATCH_VECTORS * in_flight
        transposed = _transposed(arrays) if padded <= _MOST_PADDING * vectors else None
        if transposed:
            order, last = memory_order(transposed.without_broadcast()), transposed.ndim - 1
            arrays, _ = grouped(arrays, (), [axis for axis in order if axis != last], [last])
        tiles = ceil_div(padded if transposed else vectors, THREADS * in_flight)

        sink, index = self.sink(arrays, 0), index_type(arrays)
        config = config_struct(
            ["arch/base.cuh"],
            Index=index,
            threads=THREADS,
            in_flight=in_flight,
            patch_vectors=_PATCH_VECTORS if transposed else THREADS,
            has_rows=rows > 1,
        )
        arguments: Record = {
            "tiles": tiles,
            "vectors": vectors,
            "row_vectors": divisor(row_vectors),
            "row_tiles": divisor(row_tiles),
            "result": sink.record(),
        }
        source, blocks = config + sink.declaration(index, width), min(tiles, MAX_BLOCKS)
        summary = f"vectors of {width}{', in patches' * bool(transposed)}"
        return [launch("elementwise", source, arguments, blocks=blocks, threads=THREADS, summary=summary)]


def _transposed(arrays: Sequence[View]) -> View | None:
    """The largest in which each column has a sector to itself, and shares it with other rows."""

    def is_transposed(view: View) -> bool:
        return abs(view.strides[-1]) >= SECTOR_BYTES and any(0 < abs(step) < SECTOR_BYTES for step in view.strides)

    return max(filter(is_transposed, arrays), key=distinct_bytes, default=None)
