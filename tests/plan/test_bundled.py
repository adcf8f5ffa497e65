"""The tensor-core kernel for narrow groups and few channels."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments
from ckarray._plan.bundled import Bundled
from tests.support import BOUNDARIES, assert_equal, check, laid_out, random
from tests.support.families import forced, schedule

CONV = forced(ck.grouped_conv, Bundled)


def data(*shape, dtype="float16", form="contiguous"):
    return laid_out(random(shape, dtype), form)


def operands(layout, images, lengths, taps, groups, channels, filters, dtype="float16"):
    param = ck.ConvParam(groups, images, filters, channels, taps, lengths)
    return data(*param.input_shape(layout), dtype=dtype), data(*param.weight_shape(layout), dtype=dtype)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    ("groups", "channels", "filters", "dtype"),
    [
        (9, 4, 4, "float16"),
        (3, 12, 12, "bfloat16"),
        (3, 24, 24, "float16"),
        (1, 3, 72, "float16"),
        (1, 20, 3, "float32"),
        (11, 1, 2, "float16"),
        (5, 2, 6, "float32"),
    ],
)
def test_group_widths(device, layout, groups, channels, filters, dtype):
    x, w = operands(layout, 3, (11, 14), (3, 3), groups, channels, filters, dtype)
    check(device, CONV, x, w, groups=groups, padding=[(1, 0), (0, 2)], layout=layout)


@pytest.mark.parametrize(
    ("layout", "channels", "taps", "dtype"),
    [("channels_last", 3, 7, "float16"), ("channels_last", 4, 2, "bfloat16"), ("channels_first", 2, 3, "float32")],
)
def test_a_stem_puts_two_pixels_in_a_vector(device, layout, channels, taps, dtype):
    x, w = operands(layout, 2, (17, 21), (taps, taps), 1, channels, 16, dtype)
    x.flat[200] = np.inf  # under the zero that makes the filter's width even, too
    check(device, CONV, x, w, stride=2, padding=taps // 2, layout=layout)


@pytest.mark.parametrize(
    ("row_tiles", "stride", "dilation", "stacked"),
    [(2, 2, 1, True), (4, 1, 2, True), (8, 1, 1, True), (4, 2, 2, False)],
)
def test_row_tiles_side_by_side_or_stacked(device, row_tiles, stride, dilation, stacked):
    conv = forced(ck.grouped_conv, Bundled, row_tiles=row_tiles, stacked=stacked)
    x, w = operands("channels_last", 3, (3, 23, 13), (2, 5, 3), 1, 8, 8)
    check(device, conv, x, w, stride=stride, dilation=dilation, padding=1)


@pytest.mark.parametrize(
    ("layout", "across", "groups", "channels", "filters", "dtype", "options"),
    [
        ("channels_last", 2, 3, 12, 12, "float32", {}),
        ("channels_last", 4, 3, 2, 2, "float16", {"dilation": 2}),
        ("channels_last", 2, 1, 16, 3, "bfloat16", {"stride": 2}),
        ("channels_first", 2, 1, 3, 44, "float16", {"dilation": 2}),
        ("channels_first", 4, 3, 2, 2, "float32", {}),
    ],
)
def test_outputs_across_share_a_banded_filter(device, layout, across, groups, channels, filters, dtype, options):
    conv = forced(ck.grouped_conv, Bundled, across=across, stacked=True)
    x, w = operands(layout, 2, (14, 23), (3, 7), groups, channels, filters, dtype)
    x.flat[300] = np.inf  # under the band's zeros, too
    check(device, conv, x, w, groups=groups, padding=(1, 3), layout=layout, **options)


@pytest.mark.parametrize("lengths", [(6, 21), (7, 20), (7, 21)], ids=str)
def test_planes_whose_rows_start_in_either_half_of_a_word(device, lengths):
    conv = forced(ck.grouped_conv, Bundled, across=1, bundles=1, warps=4, row_tiles=1)
    x, w = operands("channels_first", 2, lengths, (3, 3), 2, 8, 8)
    for left in 0, 1:
        ds = [data(2, 16, lengths[0], lengths[1] + left)]  # a result of even rows is stored two pixels at a time
        check(
            device, conv, x, w, groups=2, padding=[(1, 1), (left, 2)], layout="channels_first", ds=ds, epilogue=ep.add
        )


@pytest.mark.parametrize("row_tiles", [1, 2])
@pytest.mark.parametrize(("groups", "filters"), [(7, 3), (1, 44)])
def test_planes_end_within_a_column_tile(device, groups, filters, row_tiles):
    conv = forced(ck.grouped_conv, Bundled, row_tiles=row_tiles)
    x, w = operands("channels_first", 2, (9, 13), (3, 3), groups, 2, filters)
    out = data(2, groups * filters, 7, 11)
    check(device, conv, x, w, groups=groups, layout="channels_first", out=out, store="add")


@pytest.mark.parametrize("stride", [1, 3])
def test_pointwise_groups(device, stride):
    check(device, CONV, *operands("channels_last", 2, (9, 20), (1, 1), 5, 16, 8), groups=5, stride=stride)


@pytest.mark.parametrize(
    ("layout", "stages", "dtype"),
    [
        ("channels_last", 1, "float16"),
        ("channels_last", 2, "float16"),
        ("channels_first", 1, "float16"),
        ("channels_first", 1, "float32"),
    ],
)
def test_a_block_takes_many_tiles(device, layout, stages, dtype):
    conv = forced(ck.grouped_conv, Bundled, stages=stages)
    check(
        device,
        conv,
        *operands(layout, 3, (9000,), (3,), 4, 8, 8, dtype),
        groups=4,
        padding="causal",
        stride=2,
        layout=layout,
    )


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_three_dimensions_under_each_boundary(device, boundary):
    options = {"stride": (2, 1, 3), "dilation": (2, 2, 1), "padding": (5, 2, 1), "boundary": boundary}
    check(device, CONV, *operands("channels_last", 2, (4, 7, 19), (2, 3, 4), 2, 4, 4, "float32"), groups=2, **options)


@pytest.mark.parametrize("form", ["transposed", "ragged", "reversed", "misaligned"])
def test_any_view(device, form):
    ds = [data(32, form=form), data(2, 8, 8, 32, form=form)]
    x, w = data(2, 8, 8, 16, form=form), data(32, 3, 3, 4, form=form)
    check(device, CONV, x, w, groups=4, padding=1, ds=ds, epilogue=ep.chain(ep.add, ep.silu, ep.add), form=form)


def test_adding_in_place_with_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    out = data(2, 5, 5, 16, dtype="float32")
    check(device, CONV, data(2, 7, 7, 16), data(16, 3, 3, 8), groups=2, out=out, store="add")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_non_finite_value_stays_in_its_group_and_its_window(device, dtype, value):
    x, w = operands("channels_last", 1, (9, 9), (3, 3), 8, 4, 4, dtype)
    x[0, 4, 4, 5] = value
    y = check(device, CONV, x, w, groups=8, padding=1)
    assert (np.isnan(y) if np.isnan(value) else np.isinf(y)).sum() == (~np.isfinite(y)).sum() == 9 * 4


def test_the_largest_float32_does_not_overflow(device):
    x, w = np.zeros((1, 9, 9, 32), "float32"), np.ones((32, 3, 3, 4), "float32")
    x[0, 4, 4, 5] = np.finfo("float32").max
    assert_equal(check(device, CONV, x, w, groups=8, padding=1)[0, 3:6, 3:6, 4:8], x.max())


@pytest.mark.parametrize("positive", [False, True])
def test_the_shortest_split_sum_errs_within_twice_a_chain_of_multiply_adds(device, positive):
    x, w = (abs(a) if positive else a for a in operands("channels_last", 1, (2000,), (2,), 1, 8, 16, "float32"))
    exact = ck.reference.grouped_conv(x, w)
    split, chain = check(device, CONV, x, w), check(device, ck.grouped_conv, x, w, precision="ieee")
    assert np.linalg.norm(split - exact) <= 2 * np.linalg.norm(chain - exact)


@pytest.mark.parametrize(("taps", "precision"), [(3, "auto"), (9, "ieee")])
def test_short_sums_and_ieee_stay_on_the_ordinary_cores(taps, precision):
    x, w = operands("channels_last", 1, (2000,), (taps,), 4, 4, 4, "float32")
    ranked = schedule(ck.grouped_conv, x, w, groups=4, precision=precision).candidates
    assert not any(isinstance(config, Bundled) for config in ranked)


def test_the_adjoint_takes_it_with_no_workspace():
    dy, w = laid_out(np.empty((64, 56, 56, 64), "float16"), "contiguous"), data(64, 3, 3, 8)
    plan = schedule(ck.grouped_conv_bwd_data, dy, w, input_shape=dy.shape, groups=8, padding=1)
    assert [step.kernel.name for step in plan.steps] == ["product_bundled"]
    assert not plan.workspace_bytes
