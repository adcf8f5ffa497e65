"""The tiled kernel's engines (cuda_src/engine/): which of them a card has for a product, and their rates."""

import functools
from dataclasses import dataclass

import numpy as np

from ..._problem import dtypes
from ..._problem.problems import Product
from ..arguments import element_name
from ..arithmetic import arithmetic_of
from ..target import H100, Target
from . import tiles
from .operands import Matrices
from .tiles import Tile

_HALVES = (dtypes.FLOAT16, dtypes.BFLOAT16)
_SINGLES = (dtypes.FLOAT32, dtypes.COMPLEX64)
_DOUBLES = (dtypes.FLOAT64, dtypes.COMPLEX128)
# In terms. A longer sum is taken in blocks, which costs shared memory and keeps its error down.
_SINGLE_CHAIN, _TF32_CHAIN, _DOUBLE_CHAIN, _ANY_CHAIN = 128, 1 << 13, 1 << 16, 1 << 31
_MMA_BYTE_CYCLES = 0.00071  # to read a byte of factors by ldmatrix, beyond what the products hide
_TF32_BYTE_CYCLES = 0.0098  # to read it and split it
_SPLIT_REGISTERS = 56  # for the TF32 parts of the factors in use, and for their products


@dataclass(frozen=True)
class Engine:
    instruction: str  # as C++ names it, with {} for a step's real terms; none for multiply-adds
    itemsize: int  # of an element in a panel
    tiles: tuple[Tile, ...]
    lean_tiles: tuple[Tile, ...]
    longest_chain: int
    multiply_adds: float  # for a processor and a cycle, if factors cost nothing
    factor_cycles: float  # to read one factor into a warp's registers
    element_tiles: tuple[Tile, ...] = ()
    spreads: bool = False  # a round is too short to make all of its copies at once
    repairs: bool = False
    takes_bools: bool = False

    @property
    def transposes(self) -> bool:
        """Whether its panels have adjacent lines, however the operands lie."""
        return not self.instruction

    def declaration(self, tile: Tile, is_complex: bool, target: Target) -> str:
        if not self.instruction:
            return '#include "engine/fma.cuh"\nusing Engine = FmaEngine<Config, XLayout, WLayout>;\n'
        headers = f"arch/{'amd' if target.is_amd else 'nvidia'}_matrix", "engine/complex_matrix", "engine/matrix"
        struct = f"MatrixEngine<Config, XLayout, WLayout, {self.instruction.format(tile.step_terms << is_complex)}>"
        return "".join(f'#include "{header}.cuh"\n' for header in headers) + f"using Engine = {struct};\n"

    def tiles_for(self, seen: Matrices) -> list[Tile]:
        """A convolution may be planned in many passes, so it tries only the tiles that it would mostly fill."""
        if self.itemsize < 4 and min(seen.x.width, seen.w.width) == 1:
            return [*self.element_tiles]
        columns = seen.columns
        lean = [tile for tile in self.lean_tiles if tile.columns <= 2 * max(columns, 4) and tile.rows <= 4 * seen.rows]
        if not (seen.x.is_matrix and seen.w.is_matrix):
            return lean or [min(self.lean_tiles, key=lambda tile: (tile.columns, tile.rows))]
        return [*self.tiles, *(tile for tile in lean if columns <= 16 and tile not in self.tiles)]

    def registers(self, tile: Tile) -> int:
        """That a thread needs for its sums and for two steps' factors."""
        if self.transposes:
            across = min(8, tile.warp_columns * self.itemsize // 16)
            factors = tile.warp_rows * across // tile.lanes + tile.warp_columns // across
        else:
            factors = (tile.warp_rows + tile.warp_columns) * tile.step_terms // tile.lanes
        sums = tile.warp_rows * tile.warp_columns // tile.lanes
        steps = 2 + self.takes_bools  # and the ones in use again, as zeros and ones
        return (sums * max(self.itemsize, 4) + steps * factors * self.itemsize) // 4 + _SPLIT_REGISTERS * self.repairs


def _reals(dtype: np.dtype) -> int:
    return 2 if dtype.kind == "c" else 1


def _complex(real: str, dtype: np.dtype, form: str) -> str:
    return f"{form}<{real}, Config::conjugate_w>" if dtype.kind == "c" else real


def _multiply_adds(dtype: np.dtype, target: Target) -> Engine:
    rates = target.peaks
    if dtype == dtypes.FLOAT32:
        return Engine("", 4, tiles.FMA_SINGLE_TILES, tiles.FMA_SINGLE_LEAN, _SINGLE_CHAIN, rates.single, 6 / 128)
    shapes = tiles.FMA_DOUBLE_TILES, tiles.FMA_DOUBLE_LEAN
    if dtype == dtypes.COMPLEX64:
        return Engine("", 8, *shapes, _SINGLE_CHAIN, rates.single / 4, 3 / 32)
    return Engine("", 8, *shapes, _DOUBLE_CHAIN, rates.double, 3 / 64)


def _mfma(dtype: np.dtype, target: Target) -> Engine:
    if dtype in _HALVES:
        shapes, small, rate = tiles.MFMA_HALF_TILES, tiles.MFMA_ELEMENT_TILES, target.peaks.half_matrix
        return Engine(f"Mfma<{element_name(dtype)}>", 2, shapes, shapes, _ANY_CHAIN, rate, 1 / 64, small)
    single, rates = dtype in _SINGLES, target.peaks
    instruction = _complex(f"Mfma<{'float' if single else 'double'}>", dtype, "InFourProducts")
    shapes = tuple(tile for tile in tiles.MFMA_WIDE_TILES if tile.round_bytes >= 8 * dtype.itemsize)
    chain, rate = (_SINGLE_CHAIN, rates.single_matrix) if single else (_DOUBLE_CHAIN, rates.double_matrix)
    return Engine(instruction, dtype.itemsize, shapes, shapes, chain, rate / _reals(dtype) ** 2, dtype.itemsize / 256)


def _mma_double(dtype: np.dtype, target: Target) -> Engine:
    rate = 140 * target.peaks.double_matrix / H100.peaks.double_matrix
    real, form = ("MmaDouble<{}>", "InOneProduct") if target.is_hopper else ("MmaDouble8x8", "InFourProducts")
    if dtype == dtypes.COMPLEX128:
        shapes = tiles.MMA_COMPLEX_TILES, tiles.MMA_COMPLEX_LEAN
        return Engine(_complex(real, dtype, form), 16, *shapes, _DOUBLE_CHAIN, rate / 4, 1 / 35)
    steps = tiles.MMA_DOUBLE_TILES
    if not target.is_hopper:
        steps = tuple(tile._replace(step_terms=4) for tile in steps)
    return Engine(real, 8, steps, tiles.MMA_DOUBLE_LEAN, _DOUBLE_CHAIN, rate, 2 / 140)


def _mma_tf32(dtype: np.dtype, products: int, target: Target) -> Engine:
    shapes = tiles.MMA_COMPLEX_TF32_TILES if dtype.kind == "c" else tiles.MMA_TF32_TILES
    instruction = _complex(f"MmaTf32<{products}>", dtype, "InOneProduct")
    rate, reading = target.peaks.tf32_matrix / products / _reals(dtype) ** 2, dtype.itemsize * _TF32_BYTE_CYCLES
    return Engine(instruction, dtype.itemsize, shapes, shapes, _TF32_CHAIN, rate, reading, spreads=True, repairs=True)


def _mma_narrow(x: np.dtype, w: np.dtype, target: Target) -> Engine:
    if x in _HALVES:
        instruction, rate = f"MmaHalf<{element_name(x)}>", target.peaks.half_matrix
    else:
        instruction, rate = f"MmaBytes<{element_name(x)}, {element_name(w)}>", target.peaks.int8_matrix
    shapes, small = (
        tuple(tile._replace(step_terms=32 // x.itemsize) for tile in each)
        for each in (tiles.MMA_HALF_TILES, tiles.MMA_ELEMENT_TILES)
    )
    if target.is_hopper:  # it stands in for wgmma, on wide layers
        shapes = tuple(tile for tile in shapes if min(tile.rows, tile.columns) >= 64)
    reading, bools = x.itemsize * _MMA_BYTE_CYCLES, dtypes.BOOL in (x, w)
    return Engine(
        instruction, x.itemsize, shapes, shapes, _ANY_CHAIN, rate, reading, small, spreads=True, takes_bools=bools
    )


@functools.cache
def engines(x: np.dtype, w: np.dtype, accumulator: np.dtype, tf32_products: int, target: Target) -> tuple[Engine, ...]:
    """A matrix engine first, where the card's rates say that it can win. Hopper has wgmma for bytes and TF32."""
    rates = target.peaks
    if accumulator == dtypes.INT32:
        takes = x.itemsize == w.itemsize == 1 and rates.int8_matrix and not target.is_hopper
        return (_mma_narrow(x, w, target),) if takes else ()
    if x == w in _HALVES and accumulator == dtypes.FLOAT32:
        if not rates.half_matrix:
            return (_multiply_adds(accumulator, target),)
        return (_mfma(x, target) if target.is_amd else _mma_narrow(x, w, target),)
    if x == w == accumulator in _SINGLES:
        plain = _multiply_adds(x, target)
        if rates.single_matrix > rates.single:
            return _mfma(x, target), plain
        if tf32_products and rates.tf32_matrix > tf32_products * rates.single and not target.is_hopper:
            return _mma_tf32(x, tf32_products, target), plain
        return (plain,)
    if x == w == accumulator in _DOUBLES:
        # complex128 has no engine of multiply-adds, so a tie is enough for it.
        if rates.double_matrix > rates.double or (x.kind == "c" and rates.double_matrix == rates.double):
            return (_mfma(x, target) if target.is_amd else _mma_double(x, target),)
        return () if x.kind == "c" else (_multiply_adds(x, target),)
    return ()


def engines_for(problem: Product, target: Target) -> tuple[Engine, ...]:
    arithmetic = arithmetic_of(problem, problem.depth)
    products = arithmetic.products if arithmetic and arithmetic.planes else 0
    return engines(problem.x.dtype, problem.w.dtype, problem.accumulator, products, target)
