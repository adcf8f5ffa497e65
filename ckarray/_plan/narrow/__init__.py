"""The family for groups of one or a few channels (cuda_src/kernels/narrow_groups.cu): its kernels, and their search."""

import math
from collections.abc import Iterator
from typing import Self

from ..._problem.problems import Problem, Product
from ..family import Family, ceil_div, round_up
from ..target import Target
from .block_tile import Narrow, even_tiles
from .fit import NarrowFit
from .layer import Layer, is_layer, layer_of
from .thread_tile import BandedTile, ThreadTile

__all__ = ["Narrow", "NarrowFamily"]

_WIDTHS = {1, 2, 4, 8}  # of a group, in and out
_MOST_DEPTH = 1024  # of a sum, which is one chain
_CHANNEL_TILE_BYTES = (16, 32, 64, 128, 320)  # of a pixel
# A halo tile's kibibytes and a block's threads. The first pair is typical, and ranks the thread tiles.
_BLOCKS_3D = ((96, 256), (48, 256), (34, 128), (24, 128))
_FEW_TAPS = 9  # leave so little border that small tiles are nearly as good
_LEADERS = 4  # thread tiles, that try every channel tile


class NarrowFamily(Family[Narrow]):
    has_many_kernels = True
    most_listed = 3

    def __init__(self, layer: Layer, target: Target) -> None:
        self.layer, self.target = layer, target
        self.is_3d = layer.windows[0].taps > 1
        self.blocks = _BLOCKS_3D if self.is_3d else _plane_blocks(layer, target)
        self.engines: dict[bool, type[ThreadTile]] = {}  # by Narrow.banded
        # The stencil kernel is made for single planes.
        if not (layer.planar and layer.groups == 1 and isinstance(layer.problem, Product)):
            self.engines[False] = ThreadTile
        if target.has_mma and BandedTile.takes(layer):
            self.engines[True] = BandedTile

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not is_layer(problem):
            return None
        widths = {problem.x.shape[-1], problem.out.shape[-1]}
        # A GEMM counts as a layer if its batch lies within its rows, as the groups of a pixel do.
        is_grouped = problem.windows or (problem.batches > 1 and 0 < problem.x.strides[0] < problem.x.strides[1])
        if not widths <= (_WIDTHS if is_grouped else {1, 2}) or math.prod(problem.w.shape[2:]) > _MOST_DEPTH:
            return None
        if isinstance(problem, Product) and widths == {1} and _is_colour_image(problem):
            return None
        layer = layer_of(problem)
        return cls(layer, target) if layer else None

    def configs(self) -> Iterator[Narrow]:
        for banded in self.engines:
            for thread in self._thread_tiles(banded):
                yield from (Narrow.of(thread, vectors) for vectors in _channel_tiles(thread))

    def fits(self, config: Narrow) -> Iterator[NarrowFit]:
        if engine := self.engines.get(config.banded):
            thread = engine(self.layer, config.groups, config.rows, config.columns)
            if thread.is_legal() and config.tile_vectors in _channel_tiles(thread):
                yield from self._fits(thread, config.tile_vectors, self.blocks)

    def every_fit(self) -> Iterator[NarrowFit]:
        """Scoring all would take too long. So each thread tile tries one typical block, and only the best try all."""
        typical_bytes = 32 if self.is_3d else 96
        for banded in self.engines:
            trials: list[NarrowFit] = []
            for thread in self._thread_tiles(banded):
                _, vectors = min((abs(n * thread.input_bytes - typical_bytes), n) for n in _channel_tiles(thread))
                trials += self._fits(thread, vectors, self.blocks[:1]) or self._fits(thread, vectors, self.blocks)[:1]
            trials.sort(key=NarrowFit.cycles)
            for leader in trials[:_LEADERS]:
                for vectors in _channel_tiles(leader.thread):
                    yield from self._fits(leader.thread, vectors, self.blocks)
            yield from trials[_LEADERS:]

    def _thread_tiles(self, banded: bool) -> Iterator[ThreadTile]:
        engine, (_, down, across) = self.engines[banded], self.layer.windows
        shapes = {
            (round_up(rows, down.spread), round_up(columns, across.spread))
            for rows, choices in engine.columns_by_rows.items()
            for columns in choices
        }
        tiles = (engine(self.layer, groups, *shape) for groups in self.layer.vector_groups for shape in sorted(shapes))
        return filter(engine.is_legal, tiles)

    def _fits(self, thread: ThreadTile, vectors: int, blocks: tuple[tuple[int, int], ...]) -> list[NarrowFit]:
        config, pixels = Narrow.of(thread, vectors), thread.pixels(vectors)
        if self.target.blocks_per_sm(256, thread.registers, 0) < 2 and not self.is_3d:  # it would have an SM to itself
            blocks = tuple((size, 128) for size, _ in blocks)
        tiles = even_tiles(thread, pixels.pixel_bytes, [size << 10 for size, _ in blocks])
        shapes = dict.fromkeys(zip(tiles, [n for _, n in blocks], strict=True))
        fits = (NarrowFit(config, thread, pixels, tile, threads, self.target) for tile, threads in shapes)
        return [fit for fit in fits if fit.is_legal]


def _plane_blocks(layer: Layer, target: Target) -> tuple[tuple[int, int], ...]:
    """Two middling ones, and a large one if the SMs have work for several of those, or else a small one."""
    enough = 100 if math.prod(layer.w.shape[2:-1]) > _FEW_TAPS else 500
    is_large = layer.x.size * layer.x.dtype.itemsize > target.sms * enough << 10
    return (34, 128), (24, 128), (66, 256) if is_large else (10, 128)


def _channel_tiles(thread: ThreadTile) -> list[int]:
    """The vectors that a block may take of each pixel: all, or even shares in whole sectors."""
    vectors, size = thread.layer.groups // thread.groups, thread.input_bytes
    if thread.layer.planar:
        return [1]
    # Shares of a pixel that is not aligned to words would be copied through registers.
    found = {vectors} if vectors * size <= _CHANNEL_TILE_BYTES[-1] * (4 if vectors * size % 4 else 1) else set()
    for most in _CHANNEL_TILE_BYTES:
        if (shares := ceil_div(vectors * size, most)) > 1:
            found.add(max(1, round_up(ceil_div(vectors, shares) * size, min(most, 32)) // size))
    return sorted(found)


def _is_colour_image(problem: Product) -> bool:
    """Whose few channels share a filter. The stencil kernel takes them as columns, which measured a fifth faster."""
    x, is_sliding = problem.x, bool(problem.windows) and all(window.stride == 1 for window in problem.windows)
    return is_sliding and not problem.w.strides[0] and 1 < x.shape[0] <= 4 and x.is_dense(0)
