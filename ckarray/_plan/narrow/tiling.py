"""How a block of the narrow-group kernel would take a tile of patches."""

import math

from ..._problem.views import VECTOR_BYTES, Shape
from ..family import ceil_div, round_up
from .brick import Brick
from .patch import BandedPatch, Patch

_RUN_BYTES = 96  # what starting another run of memory costs


def even_tile(patch: Patch, pixel_bytes: int, brick_bytes: int) -> Shape:
    """The patches along each axis of a tile that reads little twice, and divides the result evenly."""
    sweeps = patch.seen.sweeps
    sizes = (1, 1, patch.rows * patch.breadth) if patch.seen.one_line else (1, patch.rows, patch.breadth)
    steps = [size * sweep.stride / sweep.spread for size, sweep in zip(sizes, sweeps, strict=True)]
    borders = [(sweep.span - 1) / sweep.spread for sweep in sweeps]
    # Extents in proportion to the borders reread least, as far as one patch and the whole result allow.
    weights = borders[0] + 0.01, borders[1] + 0.1, borders[2] + _RUN_BYTES / pixel_bytes
    axes = [*zip(weights, steps, borders, patch.counts, strict=True)]
    volume, scale = brick_bytes / pixel_bytes / patch.sheets, 1.0
    for factor in (256, 16, 4, 2, 1.41, 1.19, 1.09):
        extents = [min(max(scale * factor * w, step + b), count * step + b) for w, step, b, count in axes]
        scale *= factor if math.prod(extents) <= volume else 1
    parts = (max(1, round(count / max((scale * w - b) / step, 1))) for w, step, b, count in axes)
    planes, rows, columns = map(ceil_div, patch.counts, parts)
    return round_up(planes, sweeps[0].spread), rows, columns


class Tiling:
    """A block of `threads`, on a `tile` of patches for each of `lanes` vectors of groups."""

    def __init__(self, patch: Patch, lanes: int, tile: Shape, threads: int) -> None:
        seen, source = patch.seen, patch.source(lanes)
        self.patch, self.seen, self.tile, self.threads = patch, seen, tile, threads
        self.lanes, self.vectors = lanes, seen.groups // patch.groups
        planes, rows, columns = tile[0], tile[1] * patch.rows, tile[2] * patch.breadth
        self.outputs = (1, 1, rows * columns) if seen.one_line else (planes, rows, columns)
        _, down, across = seen.sweeps
        self.patch_lines = patch.rows * down.stride // down.spread
        self.patch_bytes = patch.breadth * across.stride // across.spread * source.pixel_bytes
        self.banded, self.warp_lanes = isinstance(patch, BandedPatch), lanes * patch.sharers  # which read side by side
        self.items = round_up(math.prod(tile) * self.warp_lanes, 32 if self.banded else 1)
        wraps = tile[1] > 1 and tile[2] * self.warp_lanes % 32 and source.pixel_bytes < 128
        covered = tile[2] * self.patch_bytes + VECTOR_BYTES * self.banded
        wrap = (self.patch_lines, covered) if wraps else None
        self.brick = Brick(source, self.outputs, threads, wrap)
        self.grid = tuple(map(ceil_div, patch.counts, tile))
        self.blocks = seen.x.shape[1] * ceil_div(self.vectors, self.lanes) * math.prod(self.grid)
        self.blocks *= math.prod(sweep.gap for sweep in seen.sweeps)
        self.terms = math.prod(seen.w.shape[2:])
        # An odd count of vectors keeps the stores of consecutive taps in different banks.
        self.term_bytes = (self.lanes | 1) * patch.outputs * patch.tap_bytes
        self.taps_bytes = round_up(self.terms * self.term_bytes, 128)
        self.shared_bytes = self.taps_bytes + self.brick.nbytes
