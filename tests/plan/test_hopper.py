"""The TMA + wgmma kernel: every tile, loader and store, on the emulator and on a Hopper card."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import hopper
from ckarray._plan.hopper import Hopper
from ckarray._plan.hopper.store import StoreBy
from ckarray._plan.schemes import SCHEMES
from tests.support import assert_equal, check, laid_out, random
from tests.support.families import forced, matching, schedule, taking
from tests.support.hopper import CONV, GEMM, operands

NAMED = {scheme.name: scheme for scheme in SCHEMES}
TILES = [("float16", *tile) for tile in hopper.tile_shapes(NAMED["float16"])]
TILES += [("float32", *tile) for tile in hopper.tile_shapes(NAMED["6 x bfloat16"]) if tile[1] % 32 == 0]


@pytest.mark.parametrize(("dtype", "rows", "columns", "ping_pong"), TILES)
@pytest.mark.sampled(16)
def test_each_tile_with_ragged_edges_and_more_k_tiles_than_stages(hopper_card, dtype, rows, columns, ping_pong):
    gemm = forced(
        ck.gemm, Hopper, tile_rows=rows, tile_columns=columns, ping_pong=ping_pong, cluster=2, transposed=False
    )
    check(hopper_card, gemm, *operands(4 * rows + 8, 2 * columns + 8, 376, dtype=dtype), k_batch=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("tile", [{"tile_rows": 256, "tile_columns": 128, "cluster": 2}, {"tile_columns": 64}], ids=str)
def test_operand_layouts(hopper_card, layout, dtype, tile):
    check(hopper_card, forced(ck.gemm, Hopper, **tile), *operands(264, 200, 136, layout, dtype))


@pytest.mark.parametrize(("layout", "dtype"), [("NT", "bfloat16"), ("TN", "float16"), ("NT", "int8")])
@pytest.mark.parametrize(("rows", "columns", "cluster"), [(128, 160, 2), (64, 128, 2), (128, 96, 1)])
def test_blocks_abreast_share_x(hopper_card, layout, dtype, rows, columns, cluster):
    gemm = forced(ck.gemm, Hopper, tile_rows=rows, tile_columns=columns, cluster=cluster, abreast=2, transposed=False)
    a, b = operands(2 * rows + 16, 2 * columns + 16, 912, layout, dtype, batch=(2,))
    check(hopper_card, gemm, a, b, k_batch=1 + (cluster == 1))


@pytest.mark.parametrize(("columns", "cluster"), [(48, 2), (96, 2), (160, 1), (160, 2)])
def test_the_last_box_of_a_transposed_w_reaches_past_its_tile(hopper_card, columns, cluster):
    gemm = forced(ck.gemm, Hopper, tile_rows=128, tile_columns=columns, cluster=cluster, transposed=False)
    check(hopper_card, gemm, *operands(264, 2 * columns + 8, 376, "NN"), k_batch=1)


@pytest.mark.parametrize("layout", ["NT", "TN"])
@pytest.mark.parametrize(("k", "tile_k"), [(8, 16), (24, 32), (96, 32)])
def test_short_k_tiles(hopper_card, k, tile_k, layout):
    check(hopper_card, forced(ck.gemm, Hopper, tile_k=tile_k, tile_columns=128), *operands(136, 136, k, layout))


@pytest.mark.parametrize("ping_pong", [False, True])
def test_a_block_takes_many_tiles(hopper_card, ping_pong):
    gemm = forced(ck.gemm, Hopper, tile_rows=128, tile_columns=64, ping_pong=ping_pong, cluster=2)
    check(hopper_card, gemm, *operands(2440 if hopper_card.name == "emulator" else 40008, 136, 72))


@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((3,), (3,)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (4,)), ((2, 1, 2), (1, 3, 1))]
)
def test_batches_broadcast_with_no_copy(hopper_card, a_batch, b_batch):
    a, b = operands(72, 40, 64, batch=a_batch)[0], operands(72, 40, 64, batch=b_batch)[1]
    check(hopper_card, GEMM, a, b, k_batch=1)
    config = next(c for c in schedule(ck.gemm, a, b, k_batch=1).candidates if isinstance(c, Hopper))
    assert schedule(ck.gemm, a, b, k_batch=1, config=config).workspace_bytes == 0


@pytest.mark.parametrize("k_batch", [2, 3, 7, 1000])
@pytest.mark.parametrize("ping_pong", [False, True])
def test_split_sums_run_the_epilogue_once(hopper_card, k_batch, ping_pong):
    gemm = forced(ck.gemm, Hopper, ping_pong=ping_pong, tile_rows=128, tile_columns=64, cluster=1)
    a, b = operands(130, 70, 840, batch=(2,))
    check(
        hopper_card,
        gemm,
        a,
        b,
        ds=[random(70, "float16")],
        epilogue=lambda acc, bias: ep.relu(acc + bias),
        k_batch=k_batch,
    )


@pytest.mark.parametrize(
    ("dtype", "splits", "tile"),
    [
        ("float16", 2, {"tile_rows": 256, "tile_columns": 64, "ping_pong": False, "transposed": False}),
        ("float32", 3, {"tile_rows": 128, "tile_columns": 64, "ping_pong": False, "transposed": False}),
        ("int8", 4, {"tile_rows": 64, "tile_columns": 64, "transposed": True}),
    ],
)
def test_a_cluster_adds_its_splits_with_no_reducer(hopper_card, dtype, splits, tile):
    gemm = forced(ck.gemm, Hopper, joins=True, splits=splits, **tile)
    a, b = operands(40 if tile["transposed"] else 120, 56, 1488, dtype=dtype, batch=(5,) * (splits == 2))
    check(hopper_card, gemm, a, b, ds=[random(56, dtype)], epilogue=lambda acc, bias: ep.relu(acc + bias))


@pytest.mark.parametrize(("columns", "ping_pong"), [(128, True), (96, False)])
def test_aligned_16_bit_ds_are_read_in_whole_vectors(hopper_card, columns, ping_pong):
    gemm = forced(
        ck.gemm, Hopper, tile_rows=128 >> ping_pong, tile_columns=columns, ping_pong=ping_pong, transposed=False
    )
    ds = [random(200, "float16"), random((150, 200), "float16", 2), random((150, 200), "bfloat16", 3)]
    check(hopper_card, gemm, *operands(150, 200, 72), ds=ds, epilogue=lambda acc, b, g, r: (acc + b) * g + r, k_batch=1)


def test_partial_results_meet_in_float32(hopper_card):
    column = np.zeros((8192, 8), "bfloat16")
    column[0], column[1], column[-1] = 256, 1, -256
    for k_batch in (1, 2, 16):
        assert_equal(check(hopper_card, GEMM, np.ones((64, 8192), "bfloat16"), column, k_batch=k_batch), 1)


@pytest.mark.parametrize("out_dtype", ["float32", "bfloat16", "int8", "int64", "float8_e4m3fn", "complex64", "bool"])
def test_result_dtypes(hopper_card, out_dtype):
    check(hopper_card, GEMM, *operands(136, 144, 64), out_dtype=out_dtype)


@pytest.mark.parametrize("form", ["transposed", "sliced", "ragged", "stepped", "reversed", "misaligned"])
def test_any_out_and_ds(hopper_card, form):
    ds = [laid_out(random((136, 72), "float32"), form), laid_out(random(72, "float16"), form), random((136, 1), "int8")]
    check(hopper_card, GEMM, *operands(136, 72, 64), ds=ds, epilogue=lambda acc, r, b, s: acc * s + b + r, form=form)


@pytest.mark.parametrize("layout", ["NN", "NT"])
def test_a_few_hundred_rows_can_be_the_columns_of_the_tiles(hopper_card, layout):
    gemm = forced(ck.gemm, Hopper, tile_rows=256, tile_columns=160, transposed=True)
    ds = [random(520, "float16"), random((312, 520), "float16")]
    check(hopper_card, gemm, *operands(312, 520, 136, layout), ds=ds, epilogue=lambda acc, b, r: acc + b + r, k_batch=1)


@pytest.mark.parametrize(
    ("out_dtype", "width", "columns", "ping_pong"),
    [
        ("float16", 531, 256, False),
        ("float16", 264, 128, True),
        ("bfloat16", 334, 160, False),
        ("float32", 323, 160, False),
        ("int8", 203, 160, False),
    ],
)
def test_rows_that_start_within_a_sector_are_stored_in_spans(hopper_card, out_dtype, width, columns, ping_pong):
    tile = {"tile_rows": 128, "tile_columns": columns, "ping_pong": ping_pong, "transposed": False}
    a, b = operands(141, width, 40, batch=(2,))
    ds = [random((141, 1), "float32"), random((2, 1, width), "float16")]
    options = {"ds": ds, "epilogue": lambda acc, row, column: acc * row + column, "out_dtype": out_dtype, "k_batch": 1}
    config = matching(schedule(ck.gemm, a, b, **options).candidates, Hopper, tile)[0]
    assert f"store_by = {StoreBy.SPANS:d}" in schedule(ck.gemm, a, b, config=config, **options).steps[-1].kernel.config
    check(hopper_card, forced(ck.gemm, Hopper, **vars(config)), a, b, **options)


def test_the_real_result_of_a_complex_product_is_stored_in_spans(hopper_card):
    tile = {"tile_rows": 128, "tile_columns": 128, "ping_pong": False, "transposed": False}
    a, b = operands(141, 101, 64, dtype="complex64")
    options = {"epilogue": ep.abs, "out_dtype": "float32", "k_batch": 1}
    config = matching(schedule(ck.gemm, a, b, **options).candidates, Hopper, tile)[0]
    assert f"store_by = {StoreBy.SPANS:d}" in schedule(ck.gemm, a, b, config=config, **options).steps[-1].kernel.config
    check(hopper_card, forced(ck.gemm, Hopper, **vars(config)), a, b, **options)


def test_adding_to_out_needs_no_workspace(hopper_card):
    a, b = operands(200, 136, 72)
    check(hopper_card, GEMM, a, b, out=random((200, 136), "float16"), store="add", k_batch=1)
    out = hopper_card.put(laid_out(random((200, 136), "float16"), "contiguous"))
    assert (
        ck.plan(ck.gemm, hopper_card.put(a), hopper_card.put(b), out=out, store="add", k_batch=1).workspace_bytes == 0
    )


@pytest.mark.parametrize("form", ["contiguous", "transposed", "stepped", "reversed", "misaligned"])
def test_what_tma_cannot_read_is_packed(hopper_card, form):
    a, b = (laid_out(random(shape, "float16"), form) for shape in ((131, 77), (77, 67)))
    check(hopper_card, GEMM, a, b)


def unaligned(shape, dtype, is_transposed, gap=0):
    """Its lines follow each other, but for `gap` NaNs."""
    *batch, lines, length = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
    whole = laid_out(np.full((*batch, lines, length + gap), np.nan, dtype), "contiguous")
    whole[..., :length] = random((*batch, lines, length), dtype)
    return whole[..., :length].mT if is_transposed else whole[..., :length]


@pytest.mark.parametrize(
    ("dtype", "layout", "columns", "cluster"),
    [
        ("float16", "NN", 64, 1),
        ("bfloat16", "TT", 48, 2),
        ("float32", "NT", 48, 2),
        ("float32", "TN", 32, 1),
    ],
)
def test_threads_copy_an_x_whose_lines_start_anywhere(hopper_card, dtype, layout, columns, cluster):
    gemm = forced(ck.gemm, Hopper, copies_x=True, tile_columns=columns, cluster=cluster, transposed=False)
    for rows, depth, gap in ((259, 715, 0), (133, 67, 2), (130, 66, 0), (256, 128, 1)):
        a = unaligned((2, rows, depth), dtype, layout[0] == "T", gap)
        check(hopper_card, gemm, a, operands(8, 72, depth, layout, dtype, (2,))[1], k_batch=1)


def test_a_copied_x_can_be_split_and_change_places_with_w(hopper_card):
    gemm = forced(ck.gemm, Hopper, copies_x=True, transposed=True, tile_columns=48, splits=3, joins=True)
    check(hopper_card, gemm, unaligned((39, 1487), "float16", False), unaligned((1487, 121), "float16", True))


def test_a_large_unaligned_operand_of_a_thin_product_is_not_packed():
    a, b = (laid_out(np.empty(shape, "float16"), "contiguous") for shape in ((20001, 777), (777, 40)))
    assert [step.kernel.name for step in schedule(ck.gemm, a, b).steps] == ["product_hopper"]


def test_a_long_epilogue_is_called_not_inlined(hopper_card):
    def epilogue(acc):
        for _ in range(12):
            acc = acc + ep.tanh(acc) / 8  # a bare tanh would lead every sum to one fixed point
        return acc

    a, b = operands(136, 72, 64)
    for function, is_called in ((ep.tanh, False), (epilogue, True)):
        (launch,) = schedule(ck.gemm, a, b, epilogue=function, k_batch=1).steps
        assert ("CK_OUTLINED" in launch.kernel.config) == is_called
    check(hopper_card, GEMM, a, b, epilogue=epilogue)


def test_non_finite_values_stay_in_their_row_and_column(hopper_card):
    a, b = operands(136, 72, 72)
    a[5, 71], b[0, 9] = np.inf, np.nan
    finite = np.isfinite(check(hopper_card, GEMM, a, b))
    assert finite.sum() == 135 * 71


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((3, 100, 64), (72, 5, 64), {"stride": 3, "padding": [(4, 1)], "dilation": 2}),
        ((3, 13, 11, 64), (40, 3, 3, 64), {"padding": 1}),
        ((2, 14, 15, 128), (64, 3, 2, 128), {"stride": (2, 1), "padding": [(2, 0), (0, 3)], "dilation": (1, 3)}),
        ((2, 9, 9, 64), (64, 1, 1, 64), {"stride": 2}),
        ((2, 9, 9, 64), (64, 1, 1, 64), {"padding": 2}),
        ((2, 17, 16, 24), (16, 4, 4, 24), {"stride": 8, "padding": "same"}),
        ((2, 5, 6, 7, 32), (24, 2, 3, 2, 32), {"padding": (0, 1, 2), "stride": (1, 2, 1), "dilation": (2, 1, 1)}),
        ((2, 1, 1, 72), (64, 3, 3, 72), {"padding": "full"}),
        ((2, 20, 20, 3), (64, 7, 7, 3), {"stride": 2, "padding": 3}),
        ((2, 9, 10, 96), (48, 3, 3, 32), {"groups": 3, "padding": 1}),
        ((2, 9, 10, 64), (20, 3, 3, 16), {"groups": 4}),
        ((2, 48, 9, 10), (32, 48, 3, 3), {"layout": "channels_first", "padding": 1}),
        ((3, 2, 9, 10, 32), (3, 24, 3, 3, 32), {"layout": ("GNHWC", "GKYXC", "GNHWK"), "padding": 1}),
        ((2, 9, 10, 64), (3, 3, 64, 128), {"layout": ("NHWC", "YXCK", "NHWK"), "padding": 1}),
        ((1, 7, 7, 192), (64, 3, 3, 192), {"padding": 1, "k_batch": 5}),
        ((2, 40, 3, 16), (16, 2, 1, 16), {"dilation": (128, 1), "padding": [(128, 0), (0, 0)]}),
    ],
)
def test_im2col(hopper_card, x_shape, w_shape, options):
    x, w = (laid_out(random(shape, "float16"), "contiguous") for shape in (x_shape, w_shape))
    check(hopper_card, CONV, x, w, **options)


@settings(max_examples=15)
@given(st.data())
def test_im2col_on_any_geometry(hopper_card, data):
    def pair(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * 2))

    taps, dilation, padding = pair(1, 4), pair(1, 3), [pair(0, 5), pair(0, 5)]
    spare = pair(0, 12)
    lengths = [max((t - 1) * d + 1 - sum(p), 1) + s for t, d, p, s in zip(taps, dilation, padding, spare, strict=True)]
    x, w = (laid_out(random(shape, "bfloat16"), "contiguous") for shape in ((3, *lengths, 32), (40, *taps, 32)))
    conv = forced(ck.grouped_conv, Hopper, tile_rows=64, tile_columns=64, cluster=1)
    check(hopper_card, conv, x, w, stride=pair(1, 4), dilation=dilation, padding=padding, k_batch=1)


def test_an_infinity_stays_in_its_group(hopper_card):
    x, w = (laid_out(random(shape, "float16"), "contiguous") for shape in ((1, 8, 8, 96), (32, 3, 3, 48)))
    x[0, 4, 4, 48] = np.inf
    assert np.isfinite(check(hopper_card, CONV, x, w, groups=2)[..., :16]).all()


@pytest.mark.parametrize("options", [{"stride": 9}, {"dilation": 130, "padding": 130}], ids=str)
def test_walks_that_tma_cannot_make_go_elsewhere(options):
    x, w = (laid_out(random(shape, "float16"), "contiguous") for shape in ((2, 40, 40, 64), (64, 3, 3, 64)))
    assert not any(isinstance(c, Hopper) for c in schedule(ck.grouped_conv, x, w, **options).candidates)


def test_it_is_chosen_unasked(hopper_card):
    check(hopper_card, taking(ck.gemm, "product_hopper"), *operands(512, 256, 256, "NN"))
    x, w = (laid_out(random(shape, "float16"), "contiguous") for shape in ((4, 16, 16, 64), (64, 3, 3, 64)))
    check(hopper_card, taking(ck.grouped_conv, "product_hopper"), x, w, padding=1)
