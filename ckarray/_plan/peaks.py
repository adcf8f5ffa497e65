"""The passes that find the largest finite magnitude in each row of an operand (cuda_src/kernels/peaks.cu)."""

import math
from dataclasses import replace
from typing import NamedTuple

from .._problem.dtypes import FLOAT32
from .._problem.views import View, merge_axes
from .arguments import Axes, Record, config_struct, divisor, index_type, launch
from .family import MAX_BLOCKS, ceil_div
from .steps import Address, Launch
from .workspace import Workspace

_THREAD_BITS = 8
_LINE_BITS, _SECTOR_BITS = 5, 3  # of the float32 values in a cache line, and in a sector
_IN_FLIGHT = 8  # a thread's loads
_ENOUGH_BLOCKS = 768  # to keep memory busy, in one wave
_LEAST_PART_LOADS = 16  # of each thread


class PeakPass(NamedTuple):
    """A pass, which a cost model can weigh before its launch is built."""

    source: View  # its last axes are the terms
    packed: View  # (parts, *the source's other axes), dense
    row_bits: int
    rows_are_nearer: bool

    def launch(self) -> Launch:
        source, (parts, *shape) = self.source, self.packed.shape
        rank, rows, terms = len(shape), math.prod(shape), math.prod(source.shape[len(shape) :])
        row_axes, term_axes = Axes(shape, [source.strides[:rank]]), Axes(source.shape[rank:], [source.strides[rank:]])
        tiles, sharers = parts * ceil_div(rows, 1 << self.row_bits), 1 << _THREAD_BITS - self.row_bits
        config = config_struct(
            ["arch/base.cuh"], Index=index_type([source]), row_rank=row_axes.rank, term_rank=term_axes.rank
        )
        arguments: Record = {
            "source": Address.of(source),
            "target": Address.of(self.packed),
            "tiles": tiles,
            "rows": rows,
            "terms": terms,
            "part_terms": ceil_div(terms, parts * sharers) * sharers,
            "row_bits": self.row_bits,
            "rows_are_nearer": int(self.rows_are_nearer),
            "parts": divisor(parts),
            "row_axes": row_axes,
            "term_axes": term_axes,
        }
        blocks, summary = min(tiles, MAX_BLOCKS), "finds an operand's scales, an extra pass over memory"
        return launch("peaks", config, arguments, blocks=blocks, threads=1 << _THREAD_BITS, summary=summary)


def _pass(view: View, rank: int, may_split: bool, workspace: Workspace) -> PeakPass:
    shape, row_strides = view.shape[:rank], view.strides[:rank]
    nearest_last = sorted(range(rank, view.ndim), key=lambda axis: -abs(view.strides[axis]))
    source = view.arranged((*range(rank), *nearest_last))
    run, (row_step,) = merge_axes(shape, [row_strides])[-1]
    _, (term_step,) = merge_axes(source.shape[rank:], [source.strides[rank:]])[-1]
    rows, terms = math.prod(shape), math.prod(view.shape[rank:])
    rows_are_nearer = run > 1 and abs(row_step) < abs(term_step)
    sharer_bits = min((ceil_div(terms, _IN_FLIGHT) - 1).bit_length(), _THREAD_BITS)
    if rows_are_nearer:
        row_bits = max(min((rows - 1).bit_length(), _LINE_BITS), _THREAD_BITS - sharer_bits)
    else:
        row_bits = _THREAD_BITS - max(sharer_bits, _SECTOR_BITS)
    loads = terms >> _THREAD_BITS - row_bits
    parts = min(_ENOUGH_BLOCKS // ceil_div(rows, 1 << row_bits), loads // _LEAST_PART_LOADS) if may_split else 1
    return PeakPass(source, workspace.array(FLOAT32, (max(parts, 1), *shape)), row_bits, rows_are_nearer)


def find_peaks(view: View, rank: int, workspace: Workspace) -> tuple[View, list[PeakPass]]:
    """Over all but the first `rank` axes, and both parts of a complex element. The last of those axes is dense.

    A few long rows are cut into parts, whose peaks a second pass joins.
    """
    distinct = view.without_broadcast().shape
    source = replace(view, shape=(*distinct[: rank - 1], view.shape[rank - 1], *distinct[rank:]))
    if view.dtype.kind == "c":
        source = replace(source, dtype=FLOAT32, shape=(*source.shape, 2), strides=(*view.strides, FLOAT32.itemsize))
    passes = [_pass(source, rank, True, workspace)]
    if passes[0].packed.shape[0] > 1:
        passes.append(_pass(passes[0].packed.arranged((*range(1, rank + 1), 0)), rank, False, workspace))
    return passes[-1].packed.arranged(range(1, rank + 1)).broadcast_to(view.shape[:rank]), passes
