"""The Hopper kernel's compiled-in config and its arguments."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._problem.problems import Ragged
from .. import ragged
from ..arguments import Axes, Record, config_struct, divisor, index_type, launch, record_bytes, tile_order
from ..schemes import reals_in
from ..steps import MAP_WORDS, Address, Launch
from .grid import Grid, Tile
from .last_wave import UNUSED, LastWave
from .lines import Lines
from .store import Destination, Store, StoreBy
from .tensor_maps import NO_BATCHES, Images, Matrices
from .wgmma import macros

_BAND_ROWS = 2048  # a wave of tiles then covers a near square, which needs the fewest operand bytes
_PRODUCERS = 4
_MOST_ARGUMENT_BYTES = 32764


def _peaks(grid: Grid) -> tuple[int, Record]:
    """The rank of the batches of `Peaks`, and its arguments."""
    given, peaks = grid.loads.given, grid.operands.peaks
    count = given.out.shape[given.batch_rank]  # of the rows, images or channels that have a peak each
    lengths, steps = (count, given.rows // count), (1, 0)
    if grid.config.box_channels:
        lengths, steps = lengths[::-1], steps[::-1]
    batches = Axes(given.batch_shape, [each.strides[:-1] for each in peaks]) if peaks else NO_BATCHES
    x, w = map(Address.of, peaks) if peaks else (0, 0)
    return batches.rank, {"x": x, "w": w, "batches": batches, "rows": Axes(lengths, [steps], merge=False)}


def _x_loader(grid: Grid) -> tuple[int, Record]:
    """The rank of its batches, and its arguments."""
    if isinstance(grid.x, Lines):
        return grid.x.loader()
    if isinstance(grid.x, Matrices):
        rank, _, loader = grid.x.loader()
        return rank, loader
    loader = {"walk": grid.x.walk()}
    if grid.config.box_channels:
        loader |= {"tap_rows": divisor(grid.period), "rows": grid.rows}
    return 1, loader


def _storer(out: Matrices | Images | None) -> tuple[int, Record]:
    if isinstance(out, Images):
        return len(out.windows), {"walk": out.walk()}
    batches = out.batches() if out else NO_BATCHES
    return batches.rank, {"batches": batches}


@functools.lru_cache(maxsize=512, typed=True)
def _source(tile: Tile, store: Store, x_type: np.dtype, w_type: np.dtype, **own: Any) -> str:
    """The kernel's config up to its sink. `own` has the fields that neither the tile nor the store decides."""
    config, traits, scheme = tile.config, tile.traits, tile.traits.scheme
    source = config_struct(
        ["tile/numbers.cuh"],
        X=x_type,
        W=w_type,
        tile_rows=config.tile_rows,
        tile_columns=config.tile_columns,
        tile_k=config.tile_k,
        w_run_k=tile.w_run_k,
        ping_pong=config.ping_pong,
        cluster=config.cluster,
        abreast=config.abreast,
        joined=own.pop("joined"),
        promotions=math.ceil(tile.promotions),
        promoted_k_tiles=1 + (0 < tile.promotions < 1),
        stage_taps=config.stage_taps,
        tap_rows=tile.tap_rows,
        **_taken(own, "products", "rank", "interleaved"),
        stages=tile.stages(store.buffer_bytes),
        producers=_PRODUCERS if traits.dilation else 1,
        shared_bytes=tile.shared_bytes(store.buffer_bytes),
        x_box_rows=tile.x_box_rows,
        w_box_rows=tile.w_box_rows,
        **_taken(own, "x_batch_rank", "w_batch_rank", "w_tap_rank", "stores_pixels", "out_rank", "gaps"),
        store_by=int(store.by),
        chunk_columns=store.chunk_columns,
        span_columns=store.span_columns,
        store_width=store.width,
        reads_ahead=store.reads_ahead,
        **_taken(own, "RowDs", "ColumnDs", "WideDs", "peak_batch_rank"),
        triangle=config.triangle,
        copies_x=config.copies_x,
        **own,
    )
    is_sliced, transposed = bool(scheme.slicing), (tile.x_box_rows > 0, traits.w_transposed)
    in_registers = is_sliced or config.copies_x
    wgmma = macros(w_type if is_sliced else x_type, w_type, config.tile_columns, in_registers, transposed)
    return source + scheme.declaration() + wgmma


def _taken(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: fields.pop(name) for name in names}


def _product(
    grid: Grid,
    destination: Destination,
    store: Store,
    first_slot: int = 0,
    splits: int = 1,
    slots: int = 0,
    joins: bool = False,
    last_wave: LastWave | None = None,
) -> tuple[str, Record]:
    """The kernel's config for one product, and the arguments of its `Product`."""
    config, tile, loads, operands, sink = grid.config, grid.tile, grid.loads, grid.operands, destination.sink
    merge = len(operands.products) == 1  # several share their ranks
    out = destination.mapped if store.by is StoreBy.TMA else None
    (x_batch_rank, x_loader), (w_batch_rank, w_tap_rank, w_loader) = _x_loader(grid), loads.w.loader(merge)
    (out_rank, storer), (peak_batch_rank, peaks) = _storer(out), _peaks(grid)
    source = _source(
        tile,
        store,
        loads.x.view.dtype,
        loads.w.view.dtype,
        joined=splits if joins else 1,
        products=len(operands.products),
        rank=len(grid.x.windows) if isinstance(grid.x, Images) else 0,
        interleaved=loads.interleaved,
        x_batch_rank=x_batch_rank,
        w_batch_rank=w_batch_rank,
        w_tap_rank=w_tap_rank,
        stores_pixels=isinstance(out, Images),
        out_rank=out_rank,
        gaps=grid.gap > 0,
        **destination.listed_ds(store),
        peak_batch_rank=peak_batch_rank,
        hermitian=config.triangle and loads.given.conjugate_w,
        complex_rows=loads.rows > loads.given.rows,
        last_wave=1 + last_wave.adds if last_wave else 0,
        **ragged.config_fields(loads.given),
    )
    source += sink.declaration(index_type(sink.arrays), 2 // reals_in(loads.given.accumulator))
    band = _BAND_ROWS // (config.tile_rows * config.cluster)
    return source, {
        "x_map": [0] * MAP_WORDS if isinstance(grid.x, Lines) else grid.x.map(tile.x_box()),
        "w_map": loads.w.map(tile.w_box()),
        "out_map": out.map((store.chunk_columns, 16)) if out else [0] * MAP_WORDS,
        "order": tile_order(*grid.walked, band, loads.batches, splits, grid.k_tiles),
        "first_slot": first_slot,
        "slots": slots,
        "tap_k_tiles": divisor(grid.tap_k_tiles + isinstance(loads.given, Ragged)),  # and one of zeros
        "x": x_loader,
        "w": w_loader,
        "out": storer,
        "row_map": {"period": divisor(grid.period), "used": grid.period - grid.gap, "count": grid.rows},
        "peaks": peaks,
        "result": sink.record(),
        "groups": ragged.order(loads.given, grid.across, band),
        "last_wave": last_wave.record(grid) if last_wave else UNUSED,
    }


def share_a_kernel(grids: Sequence[Grid]) -> bool:
    products = [_product(each, each.loads.destination, each.store(each.loads.destination, 1)) for each in grids]
    sources, records = zip(*products, strict=True)
    return len(set(sources)) == 1 and record_bytes({"products": records}) <= _MOST_ARGUMENT_BYTES


@functools.lru_cache(maxsize=512)
def _summary(tile: Tile, store: Store, products: int) -> str:
    config, scheme = tile.config, tile.traits.scheme
    summary = "transposed im2col" if config.box_channels else "im2col" if tile.traits.dilation else "dense"
    summary += f" tile {config.tile_rows}x{config.tile_columns}x{config.tile_k}" + " ping-pong" * config.ping_pong
    summary += f", {scheme.name}" if scheme.slicing else ""
    summary += f", {config.stage_taps} taps a stage" if config.stage_taps > 1 else ""
    summary += ", x copied by threads" * config.copies_x
    summary += ", one triangle" * config.triangle
    summary += f", {products} residues" if products > 1 else ""
    return f"{summary}, {tile.stages(store.buffer_bytes)} stages, cluster {config.cluster}" + f"x{config.abreast}" * (
        config.abreast > 1
    )


def launch_of(
    grids: Sequence[Grid], destinations: Sequence[Destination], splits: int, joins: bool, last_wave: LastWave | None
) -> Launch:
    first = grids[0]
    tiles = [last_wave.slots] if last_wave else [splits * grid.tiles for grid in grids]
    clusters = sum(tiles) if joins else min(sum(tiles), first.tile.sms // first.tile.sharers)
    # Each product starts on the block after the one where the last product ends.
    starts = [before % clusters for before in itertools.accumulate(tiles[:-1], initial=0)]
    slots = max(map(operator.add, starts, tiles))
    sources, records = set(), []
    for grid, destination, start in zip(grids, destinations, starts, strict=True):
        store = grid.store(destination, splits, joins)
        source, record = _product(grid, destination, store, start, splits, slots, joins, last_wave)
        sources.add(source)
        records.append(record)
    (source,) = sources
    summary = f"{_summary(first.tile, store, len(grids))}, split {splits}"
    if last_wave:
        split_tiles = f"the last {last_wave.tiles} tiles' {last_wave.splits} splits"
        summary = f"adds {split_tiles} and runs the epilogue" if last_wave.adds else f"{summary} but for {split_tiles}"
    return launch(
        "product_hopper",
        source,
        {"products": records},
        blocks=clusters * first.tile.sharers,
        threads=384,
        shared_bytes=first.tile.shared_bytes(store.buffer_bytes),
        summary=summary + " within a cluster" * joins,
    )
