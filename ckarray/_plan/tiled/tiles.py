"""The tiled kernel's tiles. Lean ones are for few columns, and for unrolled operands, which need registers."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    step_k: int  # of a matrix instruction, or 1: a longer one makes fewer instructions, and takes more registers
    blocks_per_sm: int  # the launch bound: more hide more latency, until the accumulators spill
    stages: tuple[int, ...]  # more cover more of memory's latency, and leave room for fewer blocks
    k_bytes: int = 128  # of a K tile, in each row: more need fewer barriers, and make a stage larger
    lanes: int = 32

    @property
    def threads(self) -> int:
        return self.lanes * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)


Tiles = tuple[Tile, ...]

MMA_DOUBLE_TILES: Tiles = (
    Tile(64, 128, 64, 32, 8, 2, (3, 4)),
    Tile(128, 64, 32, 32, 4, 2, (2, 4)),
    Tile(64, 64, 32, 32, 8, 3, (4,)),
    Tile(64, 64, 32, 32, 4, 4, (2, 3)),
    Tile(128, 32, 32, 32, 4, 4, (2, 3)),
    Tile(32, 128, 32, 32, 4, 4, (2, 3)),
    Tile(64, 32, 32, 16, 8, 4, (2, 4)),
    Tile(32, 64, 32, 16, 8, 4, (2, 4)),
    Tile(32, 32, 16, 16, 8, 6, (2, 4)),
    Tile(64, 16, 16, 16, 8, 6, (2, 4)),
    Tile(16, 64, 16, 16, 8, 6, (2, 4)),
)
MMA_COMPLEX_TILES: Tiles = (
    Tile(64, 64, 32, 32, 4, 2, (4,)),
    Tile(64, 32, 16, 32, 4, 3, (2, 4)),
    Tile(32, 64, 16, 32, 4, 3, (2, 4)),
    Tile(32, 32, 16, 16, 4, 4, (2, 4)),
    Tile(64, 16, 16, 16, 4, 4, (2, 4)),
    Tile(16, 64, 16, 16, 4, 4, (2, 4)),
)
FMA_SINGLE_TILES: Tiles = (
    Tile(128, 128, 32, 64, 1, 2, (2,), 64),
    Tile(64, 128, 32, 64, 1, 3, (3,), 64),
    Tile(64, 64, 32, 32, 1, 4, (4,), 64),
    Tile(128, 32, 32, 32, 1, 4, (3,), 64),
    Tile(32, 128, 32, 32, 1, 4, (3,), 64),
    Tile(64, 32, 16, 32, 1, 6, (4,), 64),
    Tile(16, 128, 16, 32, 1, 6, (3,), 64),
    Tile(32, 32, 16, 32, 1, 8, (4,), 64),
)
FMA_DOUBLE_TILES: Tiles = (
    Tile(64, 64, 32, 32, 1, 3, (3,), 64),
    Tile(64, 32, 16, 32, 1, 4, (4,), 64),
    Tile(32, 64, 16, 32, 1, 4, (4,), 64),
    Tile(64, 16, 16, 16, 1, 6, (4,), 64),
    Tile(16, 64, 16, 16, 1, 6, (4,), 64),
)
MMA_DOUBLE_LEAN: Tiles = (
    Tile(64, 64, 32, 32, 4, 3, (3,)),
    Tile(128, 32, 32, 32, 4, 3, (3,)),
    Tile(32, 32, 16, 16, 4, 6, (3,)),
    Tile(128, 16, 32, 16, 4, 4, (2,)),
    Tile(16, 16, 16, 16, 4, 16, (3,)),
    Tile(128, 8, 32, 8, 4, 5, (2,)),
    Tile(16, 8, 16, 8, 4, 16, (3,)),
)
MMA_COMPLEX_LEAN: Tiles = (
    Tile(64, 32, 16, 32, 4, 3, (4,)),
    Tile(32, 32, 16, 16, 4, 4, (4,)),
    Tile(64, 16, 16, 16, 4, 4, (4,)),
    Tile(64, 8, 16, 8, 4, 6, (3,)),
)
FMA_SINGLE_LEAN: Tiles = (
    Tile(128, 64, 32, 64, 1, 3, (3,), 64),
    Tile(64, 64, 32, 32, 1, 4, (3,), 64),
    Tile(128, 32, 32, 32, 1, 4, (2,), 64),
    Tile(32, 32, 16, 32, 1, 8, (3,), 64),
    Tile(128, 16, 32, 16, 1, 6, (2,), 64),
    Tile(32, 16, 32, 16, 1, 16, (3,), 64),
    Tile(128, 8, 64, 8, 1, 8, (2,), 64),
)
FMA_DOUBLE_LEAN: Tiles = (
    *FMA_DOUBLE_TILES[:2],
    Tile(64, 16, 16, 16, 1, 6, (4,), 64),
    Tile(128, 8, 32, 8, 1, 5, (3,), 64),
)
MMA_HALF_TILES: Tiles = (
    Tile(128, 256, 64, 64, 16, 1, (3,)),
    Tile(256, 128, 64, 64, 16, 1, (3,)),
    Tile(128, 128, 64, 64, 16, 2, (5,), 64),
    Tile(128, 128, 64, 64, 16, 2, (2,)),
    Tile(128, 64, 64, 32, 16, 3, (2, 3)),
    Tile(64, 128, 32, 64, 16, 3, (2, 3)),
    Tile(64, 64, 32, 32, 16, 3, (3,)),
    Tile(128, 32, 32, 32, 16, 3, (2,)),
    Tile(32, 64, 16, 32, 16, 4, (4,)),
    Tile(128, 16, 32, 16, 16, 4, (2,)),
    Tile(16, 64, 16, 16, 16, 4, (4, 5)),
)
# For elements under a word that are copied one by one, each through a register.
MMA_ELEMENT_TILES: Tiles = (Tile(64, 64, 32, 16, 16, 2, (2,), 64), Tile(64, 16, 16, 16, 16, 3, (2,), 64))
MMA_SLICED_TILES: Tiles = (
    Tile(64, 64, 32, 32, 16, 3, (3,)),
    Tile(128, 32, 32, 32, 16, 2, (3,)),
    Tile(32, 32, 16, 16, 16, 4, (3,)),
)
MMA_COMPLEX_SLICED_TILES: Tiles = (
    Tile(64, 32, 16, 32, 8, 2, (3,)),
    Tile(32, 32, 16, 16, 8, 4, (3,)),
)
# AMD's copies are not asynchronous, so further stages would hide nothing.
MFMA_HALF_TILES: Tiles = (
    Tile(128, 128, 64, 64, 16, 1, (2,), 128, 64),
    Tile(128, 64, 64, 32, 16, 2, (2,), 64, 64),
    Tile(64, 64, 32, 32, 16, 2, (2,), 128, 64),
    Tile(128, 16, 32, 16, 16, 2, (2,), 64, 64),
    Tile(16, 64, 16, 16, 16, 2, (2,), 128, 64),
)
MFMA_ELEMENT_TILES: Tiles = (Tile(64, 64, 32, 32, 16, 2, (2,), 64, 64), Tile(64, 16, 16, 16, 16, 2, (2,), 64, 64))
MFMA_WIDE_TILES: Tiles = (
    Tile(128, 64, 64, 32, 4, 2, (2,), 64, 64),
    Tile(64, 64, 32, 32, 4, 2, (2,), 64, 64),
    Tile(64, 32, 16, 32, 4, 2, (2,), 128, 64),
    Tile(64, 16, 16, 16, 4, 2, (2,), 128, 64),
    Tile(16, 64, 16, 16, 4, 2, (2,), 128, 64),
)
