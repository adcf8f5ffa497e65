"""Split-K for the tiles of the last wave alone (cuda_src/tile/last_wave.cuh).

A triangle's tiles often just pass a whole number of waves, and its sums are long.
"""

from typing import NamedTuple, Self

from ..._problem.views import View
from ..arguments import Field, divisor
from ..family import ceil_div
from ..split import MOST_PARTIAL_BYTES
from ..steps import Address
from .grid import Grid

_MOST_SPLITS = 33
_SPLIT_K_TILES = 2  # about as long as it takes to store a split, and again to add it
UNUSED: Field = [0] * 6


class LastWave(NamedTuple):
    first_tile: int
    tiles: int
    splits: int
    tile_bytes: int  # of a block's accumulators
    partials: View | None = None  # once they have their place
    adds: bool = False  # for the second launch

    @classmethod
    def of(cls, grid: Grid) -> Self | None:
        """Of a triangle. `None` where no split would shorten it."""
        config, clusters = grid.config, grid.tile.target.sms // grid.config.cluster
        if grid.loads.problem.k_batch or not (tiles := grid.tiles % clusters):
            return None

        def k_tiles(splits: int) -> int:
            each = ceil_div(grid.k_tiles, splits) + _SPLIT_K_TILES
            return ceil_div(tiles * splits, clusters) * each + splits * _SPLIT_K_TILES

        tile_bytes = 4 * config.tile_rows * config.tile_columns
        most = min(_MOST_SPLITS, grid.k_tiles, MOST_PARTIAL_BYTES // (tiles * config.cluster * tile_bytes))
        best = min(range(1, most + 1), key=k_tiles, default=1)
        splits = ceil_div(grid.k_tiles, ceil_div(grid.k_tiles, best))  # none is empty
        return cls(grid.tiles - tiles, tiles, splits, tile_bytes) if splits > 1 else None

    @property
    def slots(self) -> int:
        """That the launch's clusters step through."""
        return self.tiles if self.adds else self.first_tile + self.tiles * self.splits

    def record(self, grid: Grid) -> Field:
        assert self.partials
        return {
            "partials": Address.of(self.partials),
            "first_tile": self.first_tile,
            "splits": self.splits,
            "split_k_tiles": ceil_div(grid.k_tiles, self.splits),
            "tiles": divisor(self.tiles),
        }
