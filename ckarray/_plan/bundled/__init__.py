"""The tensor-core kernel for narrow groups (cuda_src/kernels/product_bundled.cu): its configs and its launch."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..._problem.problems import Problem, Product, Window
from ..._problem.views import VECTOR_BYTES, Shape
from ..arguments import INDEX_LIMIT, Record, config_struct, divisor, index_type, launch
from ..family import MAX_BLOCKS, Family, Fit, ceil_div, vector_width
from ..grouped import GroupedLayer
from ..schemes import Scheme, warp_scheme_of
from ..sink import Sink, row_rank
from ..steps import Address, Step
from ..target import REGISTERS, Target
from ..vector_tile import extents_record, output_tile
from ..workspace import Workspace
from . import cost
from .tile import Bundled, Tile, operand_dtype, pixels_adjacent, plane_pixels, row_vectors

_MOST_CHANNELS = 512  # of a group: a wider one leaves no room for a halo tile
_NARROW_CHANNELS, _MOST_WIDE_WEIGHTS = 128, 1 << 16  # a wider group pays only if one block holds all of its filters
_MOST_STRIDE = 64  # and dilation
_MOST_STACKED_TAPS = 11
_MOST_SPACING = 4  # of stacked rows, or of outputs across
_BANDED_SHARE = 0.92  # of the work, under which outputs across are worth a try
_COUNTED_TERMS_LIMIT = 1 << 13  # of cuda_src/tile/structural_zeros.cuh
_MOST_ACCUMULATOR_TILES = 16  # of a warp, four registers each
_ROW_BYTES = 256  # what it costs memory that a tile cuts a row of a plane
_PRODUCTS_PER_LOAD = 150  # that take as long as fetching an element
_WARP_ROWS = ((8, 8), (8, 4), (8, 2), (8, 1), (4, 8), (4, 4), (4, 2), (4, 1))  # warps, and the row tiles of each


class BundledFamily(Family[Bundled]):
    has_many_kernels = True
    most_listed = 8

    def __init__(self, problem: Product, layer: GroupedLayer, scheme: Scheme, target: Target) -> None:
        self.problem, self.layer, self.scheme, self.target = problem, layer, scheme, target
        is_planar = pixels_adjacent(layer.x) or pixels_adjacent(layer.y)
        self._row_pixels = _ROW_BYTES // layer.x.dtype.itemsize if is_planar else 2
        products = layer.taps * max(layer.filters, 8) * scheme.instructions  # for each element of x
        self._output_work = 1 + layer.filters / layer.channels + products / _PRODUCTS_PER_LOAD
        self._plane_pixels = plane_pixels(layer)
        self._outputs: dict[tuple[int, int, int], Shape] = {}  # by a block's pixels, and the multiples of its sides

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not (target.has_mma and isinstance(problem, Product) and _takes(problem)):
            return None
        scheme = warp_scheme_of(problem, is_stepwise=True)
        return cls(problem, layer, scheme, target) if scheme and (layer := GroupedLayer.forward(problem)) else None

    def configs(self) -> Iterator[Bundled]:
        for channel_tile, (warps, row_tiles) in itertools.product(self._channel_tiles(), _WARP_ROWS):
            if row_tiles * math.prod(channel_tile[2:]) <= _MOST_ACCUMULATOR_TILES:
                for stacked, stages in itertools.product((False, True) if row_tiles > 1 else (False,), (1, 2)):
                    yield Bundled(*channel_tile, warps, row_tiles, stacked, stages)

    def _channel_tiles(self) -> Iterator[tuple[int, int, int, int]]:
        """Merged groups, outputs across, bundles and column tiles. The first two fill what one output would not."""
        layer, last = self.layer, self.layer.windows[-1]
        width = VECTOR_BYTES // operand_dtype(layer, self.scheme).itemsize

        def least_work(across: int) -> tuple[float, int]:
            """For an output of a group: reading its vectors, multiplying them and storing; and the groups to merge."""
            found = []
            for merged in (count for count in (1, 2, 4, 8) if count < 2 * layer.groups):
                vectors, _ = row_vectors(last, merged * layer.channels, across, width)
                tiles = ceil_div(across * merged * layer.filters, 8)
                found.append(((vectors * (2 + tiles) + tiles / 2) / (merged * across), merged))
            return min(found)

        least, merged = least_work(1)
        shares = {(1, 1), (merged, 1)}
        for across in (2, 4) if _shares_input(last) else ():
            work, merged = least_work(across)
            if work < _BANDED_SHARE * least:
                least = work
                shares.add((merged, across))
        for merged, across in sorted(shares):
            tiles = ceil_div(across * merged * layer.filters, 8)
            for column_tiles in {ceil_div(tiles, ceil_div(tiles, most)) for most in (8, 4, 2)}:
                for bundles in (1, 2, 4):
                    if bundles * column_tiles <= 8 and bundles < 2 * ceil_div(layer.groups, merged):
                        yield merged, across, bundles, column_tiles

    def fits(self, config: Bundled) -> Iterator[Fit]:
        layer, (rows, last) = self.layer, self.layer.windows[-2:]
        if config.bundles > 1 and config.pixel_columns < config.merged * layer.filters:
            return
        if (config.stages > 1 and pixels_adjacent(layer.y)) or (config.across > 1 and not _shares_input(last)):
            return
        if config.stacked and not (_shares_input(rows) and rows.taps <= _MOST_STACKED_TAPS):  # which are unrolled
            return
        stack = config.row_tiles * rows.dilation if config.stacked else 1
        across = config.across * last.dilation if config.across > 1 else self._plane_pixels
        pixels = 16 * config.warps * config.row_tiles * config.across
        if (key := (pixels, stack, across)) not in self._outputs:
            self._outputs[key] = output_tile(layer.windows, pixels, self._row_pixels, stack, across, self._output_work)
        tile = Tile(config, layer, self.scheme, self._outputs[key])
        if tile.has_structural_zeros and self.problem.depth >= _COUNTED_TERMS_LIMIT:
            return
        blocks_per_sm = self.target.blocks_per_sm(tile.x.threads, tile.registers(), tile.shared_bytes)
        if blocks_per_sm and (config.stages == 1 or tile.x.copy_width):
            # As few blocks as take the same number of iterations on a full card.
            most = max(blocks_per_sm * self.target.sms // tile.channel_tiles, 1)
            tile_step = ceil_div(tile.count, ceil_div(tile.count, most))
            yield BundledFit(config, self.problem, self.scheme, self.target, tile, blocks_per_sm, tile_step)


@dataclass
class BundledFit(Fit):
    config: Bundled
    problem: Product
    scheme: Scheme
    target: Target
    tile: Tile
    blocks_per_sm: int
    tile_step: int  # the blocks that share out one channel tile's pixels

    def cycles(self) -> float:
        return cost.cycles(self.tile, self.blocks_per_sm, self.tile_step, self.problem, self.scheme, self.target)

    def steps(self, workspace: Workspace) -> list[Step]:
        config, problem, tile, layer = self.config, self.problem, self.tile, self.tile.layer
        sink = Sink((layer.y, *layer.ds), 0, problem.accumulator, problem.epilogue, least_row_rank=row_rank(problem))
        overhang = 2 * tile.count * math.prod(tile.x.outputs)
        index = index_type((problem.x, problem.w, *sink.arrays), (*problem.windows, *layer.windows), overhang)
        blocks_per_sm = self.target.blocks_per_sm(tile.x.threads, tile.registers(), 0)  # shared bytes vary by size
        at_once = tile.products_at_once(REGISTERS // (blocks_per_sm * tile.x.threads))
        source = tile.x.declaration("XShape") + self.scheme.declaration()
        source += config_struct(
            [],
            Index=index,
            Operand=tile.operand,
            channels=layer.channels,
            filters=layer.filters,
            w_width=vector_width(problem.w, -1),
            merged=config.merged,
            across=config.across,
            column_spacing=layer.windows[-1].dilation if config.across > 1 else 1,
            plane_columns=tile.plane_columns(),
            row_tiles=config.row_tiles,
            column_tiles=config.column_tiles,
            stacked=config.stacked,
            stages=config.stages,
            tap_rows=tile.tap_rows,
            row_stride=tile.row_stride,
            row_spacing=tile.row_spacing,
            holds_filters=tile.holds_filters,
            has_half_step=tile.has_half_step,
            blocks_per_sm=blocks_per_sm,
            products_at_once=at_once,
            unrolled=min(max(min(at_once, 16) // (config.row_tiles * tile.column_tiles * tile.tap_rows), 1), 4),
            pixels_adjacent=tile.pixels_adjacent,
            plane_pixels=plane_pixels(layer),
            chunk_rows=tile.chunk_rows,
            chunk_columns=tile.chunk_columns,
            has_structural_zeros=tile.has_structural_zeros,
        )
        extents = "x".join(map(str, tile.x.outputs))
        bundles = f"{config.bundles} bundles of {config.merged} groups and {config.across} outputs"
        product = launch(
            "product_bundled",
            source + sink.declaration(index, tile.store_width()),
            self._arguments(sink),
            blocks=tile.channel_tiles * self.tile_step,
            threads=tile.x.threads,
            shared_bytes=tile.shared_bytes,
            summary=f"tile {extents}, {bundles}, {config.stages} stages",
        )
        return [product]

    def _arguments(self, sink: Sink) -> Record:
        problem, w, tile, windows = self.problem, self.problem.w, self.tile, self.tile.layer.windows
        # The layer may have merged axes of one tap, but it keeps the others in their order.
        filtered = (step for taps, step in zip(w.shape[2:-1], w.strides[2:-1], strict=True) if taps > 1)
        w_steps = [next(filtered) if window.taps > 1 else 0 for window in windows]
        tap_steps = *(window.dilation for window in windows[:-1]), windows[-1].dilation * tile.x.vector_pixels
        return {
            "w": Address.of(w),
            "group_step": w.strides[0],
            "filter_step": w.strides[1],
            "channel_step": w.strides[-1],
            "tiles": tile.count,
            "tile_step": self.tile_step,
            "groups": problem.batches,
            "k_vectors": tile.k_vectors,
            "k_steps": tile.k_steps,
            "table_start": tile.table_start,
            "stages_start": tile.stages_start,
            "stage_bytes": tile.x.nbytes,
            "channel_tiles": divisor(tile.channel_tiles),
            "filter_tiles": divisor(tile.filter_tiles),
            "half_steps": divisor(2 * tile.k_steps),
            "tile_axes": tile.x.grid_axes(),
            "tap_extents": extents_record(tile.taps),
            "windows": [
                {"stride": window.stride, "taps": window.taps, "tap_step": tap_step, "w_step": w_step}
                for window, tap_step, w_step in zip(windows, tap_steps, w_steps, strict=True)
            ],
            "x": tile.x.record(),
            "store": {
                "pixels": math.prod(tile.x.stacks),
                "extents": extents_record(tile.x.stacks),
                "tile_extents": extents_record(tile.x.outputs),
                "outputs": [window.outputs for window in windows],
            },
            "result": sink.record(),
        }


def _shares_input(window: Window) -> bool:
    """Whether outputs a dilation apart share enough of it to be stacked, or to lie across."""
    return (
        window.stride < window.taps
        and window.dilation <= (_MOST_SPACING if window.stride == 1 else 1)
        and window.stride <= 2
    )


def _takes(problem: Product) -> bool:
    return (
        (bool(problem.windows) or problem.batches > 1)
        and problem.batches * problem.channels > 1
        and problem.channels <= _MOST_CHANNELS
        and (problem.channels <= _NARROW_CHANNELS or problem.depth * problem.columns <= _MOST_WIDE_WEIGHTS)
        and problem.batches * problem.columns < min(MAX_BLOCKS, INDEX_LIMIT // _MOST_CHANNELS)
        and all(max(window.stride, window.dilation) <= _MOST_STRIDE for window in problem.windows)
    )
