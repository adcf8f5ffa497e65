"""The Hopper kernel's compiled-in config and its arguments."""

from collections.abc import Sequence
from typing import Any

from ..._problem.dtypes import INT32
from ..arguments import Axes, boundary_names, config_struct, divisor, index_type, tile_order
from ..gather import gather
from ..output import Output
from ..steps import MAP_ALIGNMENT_WORDS, MAP_WORDS, Argument, Kernel, Launch, Number, TensorMap
from .tensor_maps import Images, Matrices
from .tiling import StoreBy, Tiling, stored
from .wgmma import macros

_BAND_ROWS = 2048  # a wave of tiles then covers a near square, which needs the fewest operand bytes
_PRODUCERS = 4
_MOST_WORDS = 4095  # of a kernel's arguments


def _map(operand: Matrices | Images, lines: int, terms: int, box_lines: int) -> TensorMap:
    return operand.map((box_lines, terms) if box_lines else (terms, lines))


def _repair(tiling: Tiling, merge: bool) -> tuple[dict[str, Any], list[Argument]]:
    """The config and the words of a `Repair`, which only TF32 needs."""
    if not tiling.arithmetic.planes:
        return {"Index": INT32, "Boundaries": (), "batch_rank": 1, "row_rank": 1, "term_rank": 1}, [0]
    problem = tiling.loads.given
    ranks, words = gather(problem, bool(tiling.tile.box_channels), merge)
    config = {
        "Index": index_type((problem.x, problem.w), problem.windows),
        "Boundaries": boundary_names(problem.windows) if merge else ("Boundary::constant",) * len(problem.windows),
    }
    return config | ranks, [problem.rows, problem.columns, *words]


def _x_words(tiling: Tiling) -> list[int]:
    x = tiling.x
    if isinstance(x, Matrices):
        return x.words(merge=True)
    if not tiling.tile.box_channels:
        return x.words()
    return [*x.words(), *divisor(tiling.period), tiling.lines, tiling.loads.channels]


def _described(tiling: Tiling, output: Output, first_turn: int = 0, turns: int = 0) -> tuple[str, list[Argument], int]:
    """The kernel's config for one product, the words of its `Product`, and the shared memory that it takes."""
    tile, problem, arithmetic, x, w = tiling.tile, tiling.problem, tiling.arithmetic, tiling.x, tiling.loads.w
    products = len(tiling.operands.products)
    merge = products == 1  # several share their ranks
    store_by, chunk_columns, reads_ahead, store_width = store = tiling.store(output)
    stages, shared_bytes = tiling.stages(store.buffer_bytes(output.out.dtype.itemsize))
    out = stored(output.out, output.layer_rank, chunk_columns) if store_by is StoreBy.TMA else None
    out_layers = out.batches if isinstance(out, Matrices) else Axes((), [(), ()])
    repair_config, repair_words = _repair(tiling, merge)
    config = config_struct(
        ["operand/window.cuh", "tile/numbers.cuh"],
        X=arithmetic.x,
        W=arithmetic.w,
        promotions=tiling.promotions,
        w_planes=max(arithmetic.planes, 1),
        slides=tile.slides,
        slide_lines=tiling.slide_lines,
        conjugate_w=problem.conjugate_w,
        products=products,
        rank=len(x.windows) if isinstance(x, Images) else 0,
        **{name: getattr(tile, name) for name in ("tile_rows", "tile_columns", "tile_terms", "ping_pong", "cluster")},
        interleaved=tiling.interleaved,
        stages=stages,
        producers=_PRODUCERS if problem.windows else 1,
        shared_bytes=shared_bytes,
        x_box_lines=tiling.x_box_lines,
        w_box_lines=tiling.w_box_lines,
        x_batch_rank=x.batches.rank if isinstance(x, Matrices) else 1,
        w_batch_rank=w.batches.rank,
        w_tap_rank=w.taps(merge).rank,
        stores_pixels=isinstance(out, Images),
        out_rank=len(out.windows) if isinstance(out, Images) else out_layers.rank,
        gaps=tiling.gap > 0,
        store_by=int(store_by),
        chunk_columns=chunk_columns,
        store_width=store_width,
        reads_ahead=reads_ahead,
        **repair_config,
    )
    config += macros(arithmetic, tile.tile_columns, tiling.x_box_lines > 0, w.transposed)
    config += output.declaration(index_type(output.arrays), 2 // arithmetic.reals)
    band = _BAND_ROWS // (tile.tile_rows * tile.cluster)
    arguments: list[Argument] = [
        _map(x, tiling.x_lines, tile.tile_terms, tiling.x_box_lines),
        _map(w, tile.tile_columns // tile.cluster, tile.tile_terms, tiling.w_box_lines),
        *([out.map((chunk_columns, 16))] if out else [0] * MAP_WORDS),
        *tile_order(tiling.down, tiling.across, band, problem.batches, tile.parts, tiling.rounds),
        first_turn,
        turns,
        *divisor(tiling.tap_rounds),
        tile.slides * tiling.loads.channels,
        *_x_words(tiling),
        *w.words(merge),
        *(out.words() if isinstance(out, Images) else out_layers.words),
        *divisor(tiling.period),
        problem.out.shape[-2],
        tiling.lines,
        *repair_words,
        *output.arguments(),
    ]
    return config, arguments + [0] * (-_words(arguments) % MAP_ALIGNMENT_WORDS), shared_bytes


def _words(arguments: Sequence[Argument]) -> int:
    wide = sum(isinstance(argument, Number) and argument.dtype.itemsize > 8 for argument in arguments)
    return len(arguments) + wide + (MAP_WORDS - 1) * sum(isinstance(argument, TensorMap) for argument in arguments)


def share_a_kernel(tilings: Sequence[Tiling]) -> bool:
    configs, arguments, _ = zip(*(_described(tiling, Output.of(tiling.problem)) for tiling in tilings), strict=True)
    return len(set(configs)) == 1 and sum(map(_words, arguments)) <= _MOST_WORDS


def launch_of(tilings: Sequence[Tiling], outputs: Sequence[Output]) -> Launch:
    first = tilings[0]
    tile, arithmetic = first.tile, first.arithmetic
    clusters = min(sum(tiling.tiles for tiling in tilings), first.target.sms // tile.cluster)
    # Each product starts on the block after the one where the last product ends.
    starts = [sum(tiling.tiles for tiling in tilings[:place]) % clusters for place in range(len(tilings))]
    turns = max(start + tiling.tiles for start, tiling in zip(starts, tilings, strict=True))
    products = [_described(*each, turns) for each in zip(tilings, outputs, starts, strict=True)]
    config, _, shared_bytes = products[0]
    assert all(product[0] == config for product in products)
    stages = first.stages(first.store(outputs[0]).buffer_bytes(outputs[0].out.dtype.itemsize))[0]
    summary = "transposed im2col" if tile.box_channels else "im2col" if first.problem.windows else "dense"
    summary += f" tile {tile.tile_rows}x{tile.tile_columns}x{tile.tile_terms}"
    summary += " ping-pong" * tile.ping_pong + f", {arithmetic.products} x TF32" * bool(arithmetic.planes)
    summary += f", {tile.slides} taps a round" * (tile.slides > 1)
    summary += f", {len(tilings)} residues" * (len(tilings) > 1)
    return Launch(
        Kernel("product_hopper", config),
        blocks=clusters * tile.cluster,
        threads=384,
        arguments=tuple(argument for product in products for argument in product[1]),
        shared_bytes=shared_bytes,
        summary=f"{summary}, {stages} stages, cluster {tile.cluster}, split {tile.parts}",
    )
