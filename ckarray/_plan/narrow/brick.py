"""The brick (cuda_src/operand/brick.cuh): its shape in shared memory, and its arguments."""

import math
from dataclasses import dataclass

from ..._problem.problems import Window
from ..._problem.views import VECTOR_BYTES, Shape, View
from ..arguments import INDEX_LIMIT, Record, boundary_names, config_struct, divisor
from ..family import ceil_div, round_up
from ..steps import Address
from ..target import BANK_BYTES

_PIECE_INSTRUCTIONS, _PLANE_INSTRUCTIONS, _COPY_INSTRUCTIONS = 22, 14, 13


@dataclass(frozen=True)
class SpreadWindow(Window):
    """A window as a brick sees it."""

    spread: int = 1  # an adjoint's stride: the input's elements lie this far apart
    phase: int = 0  # and the first tap starts this far past one of them
    gap: int = 1  # a dilation that is taken a residue at a time, and so no longer counts as one

    def inputs(self, outputs: int) -> int:
        """The positions from the first that these consecutive outputs read to the last."""
        return ((outputs - 1) * self.stride + self.span - 1 + self.phase) // self.spread + 1

    @property
    def reach(self) -> int:
        return self.inputs(self.outputs) + (self.taps - 1) * (self.gap - 1) - self.left


class Source:
    """x as bricks take it, `slab` elements of each pixel at a time."""

    def __init__(self, x: View, windows: tuple[SpreadWindow, ...], slab: int) -> None:
        self.x, self.windows = x, windows  # (any others, sheets, planes, rows, columns, the elements of a pixel)
        self.pixel_bytes = slab * x.dtype.itemsize
        self.grain_bytes = math.gcd(x.alignment(-1), self.pixel_bytes, x.shape[-1] * x.dtype.itemsize)
        self.in_cells = (
            self.grain_bytes < VECTOR_BYTES
            and x.strides[-2] == self.pixel_bytes
            and windows[2].gap == 1
            and slab == x.shape[-1]
            and x.span[1] - x.span[0] >= VECTOR_BYTES
            and all(window.boundary == "constant" or not window.reads_padding for window in windows)
        )
        self.piece_bytes = VECTOR_BYTES if self.in_cells else self.grain_bytes

    def declaration(self, one_line: bool) -> str:
        sizes = {name: getattr(self, name) for name in ("pixel_bytes", "piece_bytes", "grain_bytes", "in_cells")}
        return config_struct(
            ["operand/window.cuh"],
            "BrickShape",
            Boundaries=boundary_names(self.windows),
            Gaps=tuple(window.gap for window in self.windows),
            sheets=self.x.shape[-5],
            one_line=one_line,
            **sizes,
        )


class Brick:
    """The input of a tile of `outputs`, as a block of `threads` fetches it.

    `wrap` is for warps that read several lines at once: how many lines apart, and how many bytes they cover of each.
    """

    def __init__(self, source: Source, outputs: Shape, threads: int, wrap: tuple[int, int] | None) -> None:
        self.source = source
        self.extents = planes, rows, columns = tuple(map(SpreadWindow.inputs, source.windows, outputs))
        sheets, line = source.x.shape[-5], columns * source.pixel_bytes
        self.lines, self.pieces = sheets * planes * rows, ceil_div(line, source.piece_bytes) + source.in_cells
        # No two lines share a cell.
        size, self.pitches = round_up(line, VECTOR_BYTES) + VECTOR_BYTES * source.in_cells, [source.pixel_bytes]
        gaps = source.windows[1].gap, source.windows[0].gap, 1
        for count, step, gap in zip((rows, planes, sheets), source.x.strides[-3:-6:-1], gaps, strict=True):
            size += (step * gap - size) % VECTOR_BYTES * source.in_cells
            if wrap and len(self.pitches) == 1:
                size += _spare_bytes(size % BANK_BYTES, wrap[0], wrap[1] % BANK_BYTES)
            self.pitches.insert(0, size)
            size *= count
        self.nbytes = size + VECTOR_BYTES * source.in_cells
        instructions, self.copiers = _copiers(planes, rows, self.pieces, threads)
        self.instructions = sheets * instructions

    @property
    def is_legal(self) -> bool:
        """Distances within it are 32-bit, and a thread's last step may go as far again."""
        return all(
            2 * n * window.gap < INDEX_LIMIT for n, window in zip(self.extents, self.source.windows, strict=True)
        )

    def record(self) -> Record:
        x = self.source.x
        low, high = x.span
        axes: list[Record] = [
            {"length": w.length, "left": w.left, "reach": w.reach, "step": x.strides[axis - 4]}
            | {"extent": self.extents[axis], "pitch": self.pitches[axis + 1], "copiers": divisor(self.copiers[axis])}
            for axis, w in enumerate(self.source.windows)
        ]
        return {
            "x": Address.of(x),
            "lowest": low - x.offset,
            "cell_starts": high - low - VECTOR_BYTES,
            "sheet_step": x.strides[-5],
            "sheet_pitch": self.pitches[0],
            "axes": axes,
        }


def _spare_bytes(pitch: int, lines: int, covered: int) -> int:
    """What to add to a pitch, so that a warp's reads go on in the banks where they left off in the line before."""
    return min(range(0, BANK_BYTES, VECTOR_BYTES), key=lambda spare: (lines * (pitch + spare) - covered) % BANK_BYTES)


def _copiers(planes: int, rows: int, pieces: int, threads: int) -> tuple[int, Shape]:
    """The fewest instructions that a thread can spend, and how the threads then lie. A warp's copies fill sectors."""
    found = []
    for across in {min(pieces, threads), *(count for count in (8, 16, 32, 64) if count < min(pieces, threads))}:
        down = min(threads // across, rows)
        deep = threads // across // down
        each_plane = _PLANE_INSTRUCTIONS + _COPY_INSTRUCTIONS * ceil_div(rows, down)
        each_piece = _PIECE_INSTRUCTIONS + ceil_div(planes, deep) * each_plane
        found.append((ceil_div(pieces, across) * each_piece, (deep, down, across)))
    return min(found)
