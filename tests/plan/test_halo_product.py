"""The kernel for convolutions from a halo tile, whose channels come in stages."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments
from ckarray._plan.halo_product import HaloProduct
from tests.support import BOUNDARIES, check, laid_out, random
from tests.support.families import forced, schedule

CONV, ADJOINT = (forced(function, HaloProduct) for function in (ck.grouped_conv, ck.grouped_conv_bwd_data))
FIRST = {"layout": "channels_first"}
FUSED = ep.chain(ep.add, ep.silu, ep.add)


def data(*shape, dtype="float64", form="contiguous"):
    return laid_out(random(shape, dtype), form)


@pytest.mark.parametrize(("dtype", "channels", "filters", "share"), [("float64", 4, 20, 16), ("float32", 8, 3, 8)])
def test_stages_and_shares_of_groups_over_ragged_edges(device, dtype, channels, filters, share):
    conv = forced(ck.grouped_conv, HaloProduct, channels=channels, filters=share)
    x, w = data(2, 19, 21, 80, dtype=dtype), data(2 * filters, 3, 2, 40, dtype=dtype)
    check(device, conv, x, w, groups=2, padding=[(1, 0), (0, 2)])


@pytest.mark.parametrize("form", ["contiguous", "misaligned"])
def test_planar_stages_with_a_bias_and_a_residual(device, form):
    x, w = data(2, 48, 13, 23, dtype="float32", form=form), data(24, 24, 3, 3, dtype="float32")
    ds = [data(24, 1, 1, dtype="float32"), data(2, 24, 7, 12, dtype="float32")]
    conv = forced(ck.grouped_conv, HaloProduct, channels=4, columns=2)
    check(device, conv, x, w, groups=2, stride=2, padding=1, ds=ds, epilogue=FUSED, **FIRST)


def test_a_long_planar_signal_is_padded_in_every_stretch(device):
    check(device, CONV, data(2, 4, 601), data(8, 4, 5), padding=[(2, 200)], **FIRST)


@pytest.mark.parametrize("padding", [(0, 700), (700, 0)])
def test_a_tile_of_nothing_but_padding_reads_nothing_outside_x(device, padding):
    x, w = data(2, 4, 3, 7, dtype="float32"), data(4, 4, 1, 3, dtype="float32")
    check(device, CONV, x, w, padding=[(0, 0), padding], **FIRST)


def test_three_dimensions_under_boundaries_and_dilations(device):
    options = {"stride": (1, 2, 1), "dilation": (2, 2, 3), "padding": (5, 2, 4), "boundary": BOUNDARIES[2:]}
    check(device, CONV, data(2, 4, 7, 9, 8), data(8, 2, 3, 3, 8), **options)


def test_a_long_signal_added_in_place_with_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    check(device, CONV, data(2, 1003, 8), data(10, 3, 8), padding="causal", out=data(2, 1003, 10), store="add")


def test_any_view_of_w_out_and_ds(device):
    x, w, ds = data(2, 8, 8, 8, form="sliced"), data(6, 3, 3, 8, form="ragged"), [data(2, 8, 8, 6, form="transposed")]
    check(device, CONV, x, w, padding=1, ds=ds, epilogue=ep.add, form="ragged")


@pytest.mark.parametrize(("dtype", "channels", "axis"), [("float64", 3, 1), ("float32", 3, 3)])
def test_an_infinity_stays_in_its_group_and_its_window(device, dtype, channels, axis):
    x, w = data(1, 9, 9, 2 * channels, dtype=dtype), data(8, 3, 3, channels, dtype=dtype)
    x[0, 3, 8, channels] = np.inf  # next in memory to the other group, or to the following row's left padding
    x, w = (np.ascontiguousarray(np.moveaxis(each, 3, axis)) for each in (x, w))
    y = check(device, CONV, x, w, groups=2, padding=1, **(FIRST if axis == 1 else {}))
    assert (~np.isfinite(y)).sum() == 3 * 2 * 4


def test_a_strided_adjoint_of_a_volume_in_one_pass(device):
    options = {"stride": (2, 3, 2), "dilation": (1, 2, 1), "padding": [(1, 1), (0, 3), (4, 0)]}
    check(
        device, ADJOINT, data(2, 3, 6, 5, 16), data(16, 3, 2, 4, 6), input_shape=(2, 6, 17, 9, 12), groups=2, **options
    )


@pytest.mark.parametrize(("taps", "width"), [(1, 13), (3, 14)])
def test_an_adjoint_keeps_an_infinite_tap_from_other_residues(device, taps, width):
    dy, w = data(2, 8, 9, 7, dtype="float32"), data(8, 8, taps, taps, dtype="float32")
    w[0, 0, taps // 2, taps // 2] = np.inf
    dx = check(device, ADJOINT, dy, w, input_shape=(2, 8, 17, width), stride=2, padding=taps // 2, **FIRST)
    assert (~np.isfinite(dx)).sum() == 2 * 9 * 7


@pytest.mark.parametrize(("dtype", "channels", "axis"), [("float16", 12, 1), ("bfloat16", 20, 3), ("float16", 8, 3)])
def test_a_16_bit_adjoint_keeps_an_infinity_in_its_group(device, dtype, channels, axis):
    dy, w = data(1, 9, 7, 2 * channels, dtype=dtype), data(2 * channels, 3, 3, 16, dtype=dtype)
    dy[0, 3, 6, channels] = np.inf
    dy, w = (np.ascontiguousarray(np.moveaxis(each, 3, axis)) for each in (dy, w))
    options = FIRST | {"input_shape": (1, 32, 17, 13)} if axis == 1 else {"input_shape": (1, 17, 13, 32)}
    adjoint = forced(ck.grouped_conv_bwd_data, HaloProduct, channels=channels, filters=16)
    assert (~np.isfinite(check(device, adjoint, dy, w, groups=2, stride=2, padding=1, **options))).sum() == 3 * 2 * 16


@pytest.mark.parametrize(("channels", "filters", "is_taken"), [(48, 96, False), (12, 12, True)])
def test_a_16_bit_adjoint_with_many_taps_to_copy_is_left_to_wgmma(channels, filters, is_taken):
    dy, w = np.empty((32, filters, 60, 50), "f2"), np.empty((filters, channels, 3, 3), "f2")
    options = {"input_shape": (32, channels, 120, 100), "stride": 2, "padding": 1, **FIRST}
    assert isinstance(schedule(ck.grouped_conv_bwd_data, dy, w, **options).candidates[0], HaloProduct) == is_taken


@pytest.mark.parametrize(("precision", "is_offered"), [("auto", True), ("ieee", False)])
def test_float32_is_widened_only_where_the_precision_allows(precision, is_offered):
    x, w = np.empty((8, 64, 64, 12), "f4"), np.empty((12, 3, 3, 12), "f4")
    found = schedule(ck.grouped_conv, x, w, precision=precision).candidates
    assert any(isinstance(config, HaloProduct) for config in found) == is_offered
