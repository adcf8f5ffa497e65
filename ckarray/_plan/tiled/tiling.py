"""How one config of the tiled kernel cuts a problem: what both its launch and its cost follow from."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..._problem.views import VECTOR_BYTES, View
from ..family import ceil_div, round_up
from ..target import REGISTERS, Target
from .engines import Engine
from .operands import Matrices, Operand
from .tiles import Tile

# What a thread needs beyond its engine's and its lines' sites: in any case, to copy single elements, and to fold.
_BASE_REGISTERS, _COPY_REGISTERS, _FOLD_REGISTERS = 24, 12, 16
_BYTE_REGISTERS = 44  # to put words together from single bytes


class Loading(NamedTuple):
    unrolled: bool  # it takes an `UnrolledLoader`
    width: int  # the elements in a copy
    held: bool  # copies pass through registers


@dataclass(frozen=True)
class Tiling:
    matrices: Matrices
    engine: Engine
    tile: Tile
    stages: int
    parts: int
    target: Target

    @property
    def terms(self) -> int:
        """Of a round."""
        return self.tile.round_bytes // self.engine.itemsize

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.matrices.rows, self.tile.rows), ceil_div(self.matrices.columns, self.tile.columns)

    @property
    def tiles(self) -> int:
        return self.parts * self.matrices.problem.batches * math.prod(self.grid)

    @property
    def rounds(self) -> int:
        """Of one part."""
        return ceil_div(self.matrices.depth, self.terms * self.parts)

    @property
    def is_blocked(self) -> bool:
        return self.rounds * self.terms > self.engine.longest_chain

    @property
    def rows_adjacent(self) -> bool:
        return self.parts == 1 and self.matrices.rows_adjacent

    def store_width(self, out: View) -> int:
        """The columns that a thread finishes at once. Fast products need the cheaper stores of whole vectors."""
        width, tile = VECTOR_BYTES // self.matrices.problem.accumulator.itemsize, self.tile
        if self.rows_adjacent:
            return width
        doubles = max(self.engine.itemsize, out.dtype.itemsize) < 4 and tile.rows * tile.columns >= 8 * tile.threads
        return next((each for each in (width << doubles, width) if out.holds_vectors(-1, each)), 1)

    @property
    def operands(self) -> tuple[tuple[Operand, int], ...]:
        """Each with its lines in a tile."""
        return (self.matrices.x, self.tile.rows), (self.matrices.w, self.tile.columns)

    def loading(self, operand: Operand, lines: int) -> Loading:
        transposes = operand.terms_adjacent and self.engine.transposes
        width = 1 if transposes or operand.view.dtype.itemsize != self.engine.itemsize else operand.width
        # A `StridedLoader` needs a thread for each place, and to transpose a warp for each eight.
        least_threads = 4 * self.terms if transposes else 0 if operand.terms_adjacent else lines // width
        held = not self.target.has_mma or width * operand.view.dtype.itemsize < 4
        return Loading(not operand.is_matrix or self.tile.threads < least_threads, width, held)

    def gathers_bytes(self, operand: Operand) -> bool:
        """ldmatrix transposes only 16-bit elements."""
        return self.engine.itemsize == 1 and not operand.terms_adjacent

    @property
    def spreads(self) -> bool:
        """The last piece of a round's copies needs a further round to land."""
        return self.engine.spreads and self.stages > 2 and not any(self.loading(*each).held for each in self.operands)

    @functools.cached_property
    def shared_bytes(self) -> int:
        tile, ring = self.tile, 0
        for operand, lines in self.operands:
            ring += self.stages * self.terms * (lines * self.engine.itemsize + VECTOR_BYTES * self.engine.transposes)
            ring += 2 * tile.threads * operand.site_bytes if self.loading(operand, lines).unrolled else 0
        totals = tile.rows * (
            tile.columns * self.matrices.problem.accumulator.itemsize + VECTOR_BYTES * self.rows_adjacent
        )
        return ring + totals if self.is_blocked else max(ring, totals)

    @functools.cached_property
    def register_blocks(self) -> int:
        """The blocks that a processor's registers must hold: as many as the tile asks for, unless they would spill."""
        tile, sites = self.tile, 0
        for operand, lines in self.operands:
            unrolled, width, held = self.loading(operand, lines)
            if held:
                sites += ceil_div(lines * self.terms, width * tile.threads) * ceil_div(
                    width * operand.view.dtype.itemsize, 4
                )
            if self.gathers_bytes(operand):
                sites += _BYTE_REGISTERS
            if unrolled:
                run = 8 if self.engine.transposes else min(self.terms // width, 32)
                at_once = tile.threads // run if operand.terms_adjacent else 32 * width
                sites += ceil_div(lines, at_once) * operand.site_bytes // 4
                sites += _COPY_REGISTERS * (width == 1) + _FOLD_REGISTERS * operand.folds
                sites += _COPY_REGISTERS * (self.engine.spreads and operand.index.itemsize > 4)
            elif width == 1 and self.engine.repairs:  # the other engines' tiles have room for this
                sites += _COPY_REGISTERS
        if not sites:
            return tile.blocks
        needed = round_up(self.engine.registers(tile) + _BASE_REGISTERS + sites, 8)
        return min(tile.blocks, REGISTERS // (tile.threads * needed)) if needed <= 256 else 0

    @property
    def resident(self) -> int:
        """The blocks that a processor holds at once."""
        room = self.target.blocks_holding(self.shared_bytes)
        return min(self.register_blocks, room, self.target.threads // self.tile.threads)
