"""The tiled kernel's engines (cuda_src/engine/), and which of them a card has for a product."""

from typing import NamedTuple

import numpy as np

from ..._problem import dtypes
from ..._problem.problems import Product
from ..arguments import element_name
from ..schemes import Scheme, scheme_of
from ..target import Target
from . import tiles
from .operands import Matrices
from .tiles import Tile, Tiles

_HALVES = (dtypes.FLOAT16, dtypes.BFLOAT16)
_SINGLES = (dtypes.FLOAT32, dtypes.COMPLEX64)
_DOUBLES = (dtypes.FLOAT64, dtypes.COMPLEX128)
# In elements of K. A longer sum is taken in blocks, which costs shared memory and keeps its error down.
_SINGLE_CHAIN, _SLICED_CHAIN, _DOUBLE_CHAIN, _ANY_CHAIN = 128, 1 << 13, 1 << 16, 1 << 31
_SLICE_BYTES = 224  # of a thread's registers, for the slices of the fragments in use and for their products


class Engine(NamedTuple):
    name: str  # as in its rate, `<name>_read_cycles`
    instruction: str  # as C++ names it, with {} for a step's real K; none for multiply-adds
    dtype: np.dtype  # of a panel's elements; x's, where the two differ
    peak: float  # of real multiply-adds, for an SM and a cycle
    longest_chain: int
    tiles: Tiles
    lean_tiles: Tiles = ()  # if they are not the same
    element_tiles: Tiles = ()
    takes_bools: bool = False
    scheme: Scheme | None = None  # if it slices its factors

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_fma(self) -> bool:
        """Its panels are never K-major, however the operands lie."""
        return not self.instruction

    @property
    def spreads(self) -> bool:
        """Whether an iteration of the main loop is too short to issue all of its copies at once."""
        return self.name in ("mma_slices", "mma_narrow")

    @property
    def loop_rates(self) -> str:
        return "tiled_fast_loop" if self.spreads else "tiled_slow_loop"

    def declaration(self, tile: Tile, is_complex: bool, target: Target) -> str:
        if self.is_fma:
            return '#include "engine/fma.cuh"\nusing Engine = FmaEngine<Config>;\n'
        headers = f"arch/{'amd' if target.is_amd else 'nvidia'}_matrix", "engine/complex_matrix", "engine/matrix"
        instruction = self.instruction.format(tile.step_k << is_complex)
        if is_complex:
            form = "InOneProduct" if self.scheme or target.is_hopper else "InFourProducts"
            instruction = f"{form}<{instruction}, Config::conjugate_w>"
        includes = "".join(f'#include "{header}.cuh"\n' for header in headers)
        includes += self.scheme.declaration() if self.scheme else ""
        return f"{includes}using Engine = MatrixEngine<Config, XLayout, WLayout, {instruction}>;\n"

    def tiles_for(self, matrices: Matrices) -> Tiles:
        """A convolution may be planned in many passes, so it tries only the tiles that it would mostly fill."""
        if self.itemsize < 4 and not matrices.holds_vectors:
            return self.element_tiles
        lean, most_rows, most_columns = self.lean_tiles or self.tiles, 4 * matrices.rows, 2 * max(matrices.columns, 4)
        filled = tuple([tile for tile in lean if tile.columns <= most_columns and tile.rows <= most_rows])
        if matrices.x.is_matrix and matrices.w.is_matrix:
            return self.tiles + filled if matrices.columns <= 16 else self.tiles
        return filled or (min(lean, key=lambda tile: (tile.columns, tile.rows)),)

    def live_bytes(self, tile: Tile) -> int:
        """Of a thread's accumulators, and of its fragments for two steps."""
        if self.is_fma:
            across = min(8, tile.warp_columns * self.itemsize // 16)
            fragments = tile.warp_rows * across // tile.lanes + tile.warp_columns // across
        else:
            fragments = (tile.warp_rows + tile.warp_columns) * tile.step_k // tile.lanes
        accumulators = tile.warp_rows * tile.warp_columns // tile.lanes
        steps = 2 + self.takes_bools  # and the ones in use again, as zeros and ones
        return (
            accumulators * max(self.itemsize, 4) + steps * fragments * self.itemsize + _SLICE_BYTES * bool(self.scheme)
        )

    def product_cycles(self, tile: Tile, target: Target) -> float:
        """For one multiply-add, with its share of reading the fragments."""
        rates = target.rates["tiled"]
        multiplying = (4 if self.dtype.kind == "c" else 1) / self.peak
        reading = getattr(rates, f"{self.name}_read_cycles") * self.itemsize
        slowness = rates.mma_double_slowness if self.name == "mma_double" else 1
        return slowness * multiplying + reading * (1 / tile.warp_rows + 1 / tile.warp_columns)


def _fma(dtype: np.dtype, target: Target) -> Engine:
    shapes = tiles.FMA_DOUBLE_TILES, tiles.FMA_DOUBLE_LEAN
    if dtype == dtypes.FLOAT64:
        return Engine("fma_double", "", dtype, target.peaks.double, _DOUBLE_CHAIN, *shapes)
    shapes = (tiles.FMA_SINGLE_TILES, tiles.FMA_SINGLE_LEAN) if dtype == dtypes.FLOAT32 else shapes
    return Engine("fma_single", "", dtype, target.peaks.single, _SINGLE_CHAIN, *shapes)


def _mfma(dtype: np.dtype, target: Target) -> Engine:
    peaks, shapes = target.peaks, tuple(tile for tile in tiles.MFMA_WIDE_TILES if tile.k_bytes >= 8 * dtype.itemsize)
    if dtype in _SINGLES:
        return Engine("mfma_wide", "Mfma<float>", dtype, peaks.single_matrix, _SINGLE_CHAIN, shapes)
    if dtype in _DOUBLES:
        return Engine("mfma_wide", "Mfma<double>", dtype, peaks.double_matrix, _DOUBLE_CHAIN, shapes)
    instruction, shapes, small = f"Mfma<{element_name(dtype)}>", tiles.MFMA_HALF_TILES, tiles.MFMA_ELEMENT_TILES
    return Engine("mfma_half", instruction, dtype, peaks.half_matrix, _ANY_CHAIN, shapes, element_tiles=small)


def _mma_double(dtype: np.dtype, target: Target) -> Engine:
    instruction, shapes, lean = "MmaDouble<{}>", tiles.MMA_DOUBLE_TILES, tiles.MMA_DOUBLE_LEAN
    if dtype.kind == "c":
        shapes, lean = tiles.MMA_COMPLEX_TILES, tiles.MMA_COMPLEX_LEAN
    if not target.is_hopper:
        instruction, shapes = "MmaDouble8x8", tuple(tile._replace(step_k=4) for tile in shapes)
    return Engine("mma_double", instruction, dtype, target.peaks.double_matrix, _DOUBLE_CHAIN, shapes, lean)


def _mma_narrow(x: np.dtype, w: np.dtype, target: Target) -> Engine:
    if x in _HALVES:
        instruction, peak = f"MmaHalf<{element_name(x)}>", target.peaks.half_matrix
    else:
        instruction, peak = f"MmaBytes<{element_name(x)}, {element_name(w)}>", target.peaks.int8_matrix
    shapes, small = (
        tuple(tile._replace(step_k=32 // x.itemsize) for tile in each)
        for each in (tiles.MMA_HALF_TILES, tiles.MMA_ELEMENT_TILES)
    )
    if target.is_hopper:  # it stands in for wgmma, on wide layers
        shapes = tuple(tile for tile in shapes if min(tile.rows, tile.columns) >= 64)
    return Engine("mma_narrow", instruction, x, peak, _ANY_CHAIN, shapes, (), small, dtypes.BOOL in (x, w))


def engines_for(problem: Product, target: Target) -> tuple[Engine, ...]:
    """A matrix engine first, where the card's peaks say that it can win. Hopper has wgmma for bytes and TF32."""
    x, w, accumulator, peaks = problem.x.dtype, problem.w.dtype, problem.accumulator, target.peaks
    if accumulator == dtypes.INT32:
        takes = x.itemsize == w.itemsize == 1 and peaks.int8_matrix and not target.is_hopper
        return (_mma_narrow(x, w, target),) if takes else ()
    if x == w in _HALVES and accumulator == dtypes.FLOAT32:
        if not peaks.half_matrix:
            return (_fma(accumulator, target),)
        return (_mfma(x, target) if target.is_amd else _mma_narrow(x, w, target),)
    if x == w == accumulator in _SINGLES:
        if peaks.single_matrix > peaks.single:
            return _mfma(x, target), _fma(x, target)
        scheme = None if target.is_hopper else scheme_of(problem, problem.depth)
        if not scheme or (peak := peaks.tf32_matrix / scheme.instructions) <= peaks.single:
            return (_fma(x, target),)
        shapes = tiles.MMA_COMPLEX_SLICED_TILES if x.kind == "c" else tiles.MMA_SLICED_TILES
        return Engine("mma_slices", "MmaSlices<Scheme>", x, peak, _SLICED_CHAIN, shapes, scheme=scheme), _fma(x, target)
    if x == w == accumulator in _DOUBLES:
        # complex128 has no engine of multiply-adds, so a tie is enough for it.
        if peaks.double_matrix > peaks.double or (x.kind == "c" and peaks.double_matrix == peaks.double):
            return (_mfma(x, target) if target.is_amd else _mma_double(x, target),)
        return () if x.kind == "c" else (_fma(x, target),)
    return ()
