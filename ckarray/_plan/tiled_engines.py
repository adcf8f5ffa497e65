"""The tiled kernel's engines (cuda_src/engine/): their tiles and their rates, for each dtype."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._problem import dtypes
from .target import Target


class Tile(NamedTuple):
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    mma_terms: int  # of a matrix instruction, if there is one: more make fewer of them, and take more registers
    blocks: int  # that a processor's registers must hold: more hide more latency, until the sums spill
    stages: tuple[int, ...]  # more cover more of memory's latency, and leave room for fewer blocks

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)


@dataclass(frozen=True)
class Engine:
    header: str
    struct: str
    tile_terms: int
    tiles: tuple[Tile, ...]
    lean_tiles: tuple[Tile, ...]  # for unrolled operands, whose loader needs registers too, and for few columns
    transposes: bool  # its panels have adjacent lines, however the operands lie
    longest_chain: int  # a longer sum is taken in blocks, which costs shared memory and keeps its error down
    multiply_adds: float  # for a processor and a cycle, if factors cost nothing
    factor_cost: float  # of reading one factor into a warp's registers, in multiply-adds

    def tiles_for(self, rows: int, columns: int, unrolled: bool) -> list[Tile]:
        """A convolution may be planned in many passes, so it tries only the tiles that it would mostly fill."""
        lean = [tile for tile in self.lean_tiles if tile.columns <= 2 * max(columns, 4) and tile.rows <= 4 * rows]
        if unrolled:
            return lean or [min(self.lean_tiles, key=lambda tile: (tile.columns, tile.rows))]
        return [*self.tiles, *(tile for tile in lean if columns <= 16 and tile not in self.tiles)]

    def registers(self, tile: Tile, itemsize: int) -> int:
        """That a thread needs for its sums and for two steps' factors."""
        if itemsize == 2:
            return tile.warp_rows * tile.warp_columns // 32 + (tile.warp_rows + tile.warp_columns) // 2
        if self.transposes:
            across = min(8, tile.warp_columns * itemsize // 16)
            factors = tile.warp_rows * across // 32 + tile.warp_columns // across
        else:
            factors = (tile.warp_rows + tile.warp_columns) // 8
        return (tile.warp_rows * tile.warp_columns // 32 + 2 * factors) * itemsize // 4

    def padding(self, line_bytes: int, terms_adjacent: bool) -> int:
        """Of a panel, in bytes for each term."""
        return 16 if self.transposes else 32 * (not terms_adjacent and line_bytes % 128 > 0)


_MMA_REAL_TILES = (
    Tile(64, 128, 64, 32, 8, 2, (3, 4)),
    Tile(128, 64, 32, 32, 4, 2, (2, 4)),
    Tile(64, 128, 32, 32, 4, 2, (2, 4)),
    Tile(64, 64, 32, 32, 8, 3, (4,)),
    Tile(64, 64, 32, 32, 4, 4, (2, 3)),
    Tile(64, 64, 32, 16, 4, 3, (2, 4)),
    Tile(128, 32, 32, 32, 4, 4, (2, 3)),
    Tile(32, 128, 32, 32, 4, 4, (2, 3)),
    Tile(64, 32, 32, 16, 8, 4, (2, 4)),
    Tile(32, 64, 32, 16, 8, 4, (2, 4)),
    Tile(32, 32, 16, 16, 8, 6, (2, 4)),
    Tile(64, 16, 16, 16, 8, 6, (2, 4)),
    Tile(16, 64, 16, 16, 8, 6, (2, 4)),
)
_MMA_COMPLEX_TILES = (
    Tile(64, 64, 32, 32, 8, 2, (4,)),
    Tile(64, 32, 16, 32, 8, 3, (2, 4)),
    Tile(32, 64, 16, 32, 8, 3, (2, 4)),
    Tile(32, 32, 16, 16, 8, 4, (2, 4)),
    Tile(64, 16, 16, 16, 8, 4, (2, 4)),
    Tile(16, 64, 16, 16, 8, 4, (2, 4)),
)
_FMA_SINGLE_TILES = (
    Tile(128, 128, 32, 64, 1, 2, (2,)),
    Tile(64, 128, 32, 64, 1, 3, (3,)),
    Tile(64, 64, 32, 32, 1, 4, (4,)),
    Tile(128, 32, 32, 32, 1, 4, (3,)),
    Tile(32, 128, 32, 32, 1, 4, (3,)),
    Tile(64, 32, 16, 32, 1, 6, (4,)),
    Tile(16, 128, 16, 32, 1, 6, (3,)),
    Tile(32, 32, 16, 32, 1, 8, (4,)),
)
_FMA_DOUBLE_TILES = (
    Tile(64, 64, 32, 32, 1, 3, (3,)),
    Tile(64, 32, 16, 32, 1, 4, (4,)),
    Tile(32, 64, 16, 32, 1, 4, (4,)),
    Tile(64, 16, 16, 16, 1, 6, (4,)),
    Tile(16, 64, 16, 16, 1, 6, (4,)),
)
_MMA_REAL_LEAN = (
    Tile(64, 64, 32, 32, 4, 3, (3,)),
    Tile(128, 32, 32, 32, 4, 3, (3,)),
    Tile(32, 32, 16, 16, 4, 6, (3,)),
    Tile(128, 16, 32, 16, 4, 4, (2,)),
    Tile(16, 16, 16, 16, 4, 16, (3,)),
    Tile(128, 8, 32, 8, 4, 5, (2,)),
    Tile(16, 8, 16, 8, 4, 16, (3,)),
)
_MMA_COMPLEX_LEAN = (
    Tile(64, 32, 16, 32, 8, 3, (4,)),
    Tile(32, 32, 16, 16, 8, 4, (4,)),
    Tile(64, 16, 16, 16, 8, 4, (4,)),
    Tile(64, 8, 16, 8, 8, 6, (3,)),
)
_FMA_SINGLE_LEAN = (
    Tile(128, 64, 32, 64, 1, 3, (3,)),
    Tile(64, 64, 32, 32, 1, 4, (3,)),
    Tile(128, 32, 32, 32, 1, 4, (2,)),
    Tile(32, 32, 16, 32, 1, 8, (3,)),
    Tile(128, 16, 32, 16, 1, 6, (2,)),
    Tile(32, 16, 32, 16, 1, 16, (3,)),
    Tile(128, 8, 64, 8, 1, 8, (2,)),
)
_FMA_DOUBLE_LEAN = (*_FMA_DOUBLE_TILES[:2], Tile(64, 16, 16, 16, 1, 6, (4,)), Tile(128, 8, 32, 8, 1, 5, (3,)))
_MMA_HALF_TILES = (
    Tile(128, 128, 64, 32, 16, 1, (3, 4)),
    Tile(128, 64, 32, 32, 16, 2, (2, 4)),
    Tile(64, 64, 32, 32, 16, 3, (3,)),
)

_MMA, _FMA = ("engine/mma_double.cuh", "MmaDoubleEngine"), ("engine/fma.cuh", "FmaEngine")
_ON_ANY_CARD = {
    dtypes.FLOAT32: Engine(*_FMA, 16, _FMA_SINGLE_TILES, _FMA_SINGLE_LEAN, True, 128, multiply_adds=128, factor_cost=6),
    dtypes.COMPLEX64: Engine(*_FMA, 8, _FMA_DOUBLE_TILES, _FMA_DOUBLE_LEAN, True, 128, multiply_adds=32, factor_cost=3),
    dtypes.FLOAT64: Engine(
        *_FMA, 8, _FMA_DOUBLE_TILES, _FMA_DOUBLE_LEAN, True, 1 << 16, multiply_adds=64, factor_cost=3
    ),
}
_ON_HOPPER = _ON_ANY_CARD | {
    dtypes.FLOAT64: Engine(
        *_MMA, 16, _MMA_REAL_TILES, _MMA_REAL_LEAN, False, 1 << 16, multiply_adds=140, factor_cost=2
    ),
    dtypes.COMPLEX128: Engine(
        *_MMA, 8, _MMA_COMPLEX_TILES, _MMA_COMPLEX_LEAN, False, 1 << 16, multiply_adds=35, factor_cost=1
    ),
}
_MMA_HALF = Engine(
    "engine/mma_half.cuh",
    "MmaHalfEngine",
    64,
    _MMA_HALF_TILES,
    _MMA_HALF_TILES,
    False,
    1 << 31,
    multiply_adds=1200,
    factor_cost=10,
)


def engine_for(dtype: np.dtype, target: Target) -> Engine | None:
    """For operands of that dtype."""
    if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16):
        return _MMA_HALF if target.has_mma else None
    return (_ON_HOPPER if target.is_hopper else _ON_ANY_CARD).get(dtype)
