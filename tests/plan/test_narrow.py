"""The kernel for depthwise convolutions and groups of a few channels."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments
from ckarray._plan.narrow import Narrow
from ckarray._runtime import compiler
from tests.support import BOUNDARIES, Form, assert_equal, check, laid_out, random
from tests.support.builds import assert_builds_cleanly
from tests.support.families import forced, matching, schedule

CONV, BANDED = (forced(ck.grouped_conv, Narrow, banded=banded) for banded in (False, True))
ADJOINT = forced(ck.grouped_conv_bwd_data, Narrow)
FIRST = {"layout": "channels_first"}
FUSED = ep.chain(ep.add, ep.silu, ep.add)


def data(*shape, dtype="float16", form="contiguous"):
    return laid_out(random(shape, dtype), form)


@pytest.mark.parametrize(("groups", "rows", "columns"), [(1, 8, 1), (4, 2, 7)])
def test_thread_tiles_over_ragged_edges(device, groups, rows, columns):
    conv = forced(ck.grouped_conv, Narrow, groups=groups, rows=rows, columns=columns)
    check(device, conv, data(2, 41, 37, 36), data(36, 3, 2, 1), groups=36, padding=[(1, 0), (0, 2)])


@pytest.mark.parametrize(("channels", "filters"), [(2, 1), (4, 4)])
def test_group_widths(device, channels, filters):
    check(device, CONV, data(2, 9, 9, 20 * channels), data(20 * filters, 3, 3, channels), groups=20, stride=2)


def test_planar_channels_with_a_bias_and_a_residual(device):
    ds = [data(6, 1, 1), data(2, 6, 35, 22)]
    check(device, CONV, data(2, 6, 35, 22), data(6, 2, 3, 3), groups=3, padding=1, ds=ds, epilogue=FUSED, **FIRST)


@pytest.mark.parametrize("form", ["misaligned", Form((0, 1, 2, 3), (1, -1, -1, 1), gap=3)])
def test_rows_of_any_alignment_and_their_neighbours_poison(device, form):
    check(device, CONV, data(2, 3, 45, 29, form=form), data(3, 1, 5, 3), groups=3, padding=[(2, 2), (4, 1)], **FIRST)


@pytest.mark.parametrize("boundary", ["constant", "mirror"])
def test_three_interleaved_channels(device, boundary):
    check(device, CONV, data(2, 19, 23, 3), data(3, 3, 3, 1), groups=3, padding=2, dilation=2, boundary=boundary)


def test_channels_in_uneven_channel_tiles(device):
    check(device, CONV, data(2, 9, 30, 263, dtype="float32"), data(263, 1, 3, 1, dtype="float32"), groups=263)


@pytest.mark.parametrize("boundary", [BOUNDARIES[:3], BOUNDARIES[2:]])
def test_three_dimensions_under_each_boundary(device, boundary):
    options = {"stride": (1, 2, 1), "dilation": (2, 2, 3), "padding": (5, 2, 4), "boundary": boundary}
    x, w = data(2, 4, 7, 9, 16, dtype="float32"), data(16, 2, 3, 3, 1, dtype="float32")
    check(device, CONV, x, w, groups=16, **options)


def test_a_dilation_longer_than_the_result(device):
    check(device, CONV, data(1, 40, 80, 32), data(32, 3, 3, 1), groups=32, dilation=(18, 36))


@pytest.mark.parametrize(("gap", "is_offered"), [(1 << 16, True), (1 << 23, False)])
def test_a_halo_tile_spans_no_more_positions_than_an_int_holds(gap, is_offered):
    options = {"groups": 8, "dilation": (gap, 1, 1), "padding": "causal", "boundary": "wrap"}
    found = schedule(ck.grouped_conv, data(1, 3, 2, 2, 8), data(8, 257, 1, 2, 1), **options).candidates
    assert any(isinstance(config, Narrow) for config in found) == is_offered


def test_a_filter_too_large_to_unroll(device):
    check(device, CONV, data(1, 20, 21, 8), data(8, 31, 31, 1), groups=8, padding="same")


@pytest.mark.parametrize(("dtype", "length"), [("bfloat16", 1003), ("int8", 37)])
def test_a_causal_filter(device, dtype, length):
    x, w, ds = data(3, length, 20, dtype=dtype), data(20, 4, 1, dtype=dtype), [data(3, length, 20, dtype=dtype)]
    check(device, CONV, x, w, groups=20, padding="causal", ds=ds, epilogue=ep.add)


def test_a_long_planar_signal(device):
    check(device, CONV, data(2, 3, 9001), data(6, 1, 5), groups=3, stride=2, padding=2, **FIRST)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_pointwise_filter(device, stride):
    check(device, CONV, data(2, 9, 11, 40), data(80, 1, 1, 1), groups=40, stride=stride)


@pytest.mark.parametrize("form", ["transposed", "ragged"])
def test_any_view_of_w_out_and_ds(device, form):
    ds = [data(32, form=form), data(2, 8, 8, 32, form=form)]
    x, w = data(2, 8, 8, 32, form="sliced"), data(32, 3, 3, 1, form=form)
    check(device, CONV, x, w, groups=32, padding=1, ds=ds, epilogue=FUSED, form=form)


def test_adding_in_place_with_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    check(device, CONV, data(2, 7, 7, 5), data(5, 3, 3, 1), groups=5, padding=1, out=data(2, 7, 7, 5), store="add")


def test_an_infinity_stays_in_its_group_and_its_window(device):
    x = data(1, 9, 9, 6)
    x[0, 3, 8, 5] = np.inf  # next in memory to the following row's left padding
    assert (~np.isfinite(check(device, CONV, x, data(6, 3, 3, 2), groups=3, padding=1))).sum() == 3 * 2 * 2


def test_a_volume_in_bfloat16_on_the_tensor_cores(device):
    x, w = data(2, 2, 4, 13, 19, dtype="bfloat16"), data(4, 1, 2, 2, 5, dtype="bfloat16")
    x[1, 0, 0, 4, 18] = np.inf
    y = check(device, BANDED, x, w, groups=2, padding=[(0, 0), (1, 0), (2, 2)], **FIRST)
    assert (~np.isfinite(y)).sum() == 2 * 3 * 2


@pytest.mark.parametrize(("width", "channels", "dilation"), [(38, 1, 1), (37, 2, 2)])
def test_odd_and_even_widths_on_the_tensor_cores(device, width, channels, dilation):
    x, w, ds = data(2, 3 * channels, 20, width), data(3 * channels, channels, 3, 11), [data(3 * channels, 1, 1)]
    x[1, 0, 9, 15] = np.nan
    options = {"groups": 3, "padding": "same", "dilation": dilation, "ds": ds, "epilogue": ep.add}
    assert np.isnan(check(device, BANDED, x, w, **options, **FIRST)).sum() == 33 * channels


def test_a_strided_adjoint_in_one_pass_conjugates(device):
    dy, w = data(2, 3, 6, 5, 16, dtype="complex64"), data(16, 3, 2, 4, 1, dtype="complex64")
    options = {"stride": (2, 3, 2), "dilation": (1, 2, 1), "padding": [(1, 1), (0, 3), (4, 0)]}
    check(device, ADJOINT, dy, w, input_shape=(2, 6, 17, 9, 8), groups=8, **options)


def test_an_adjoint_keeps_an_infinite_tap_from_other_residues(device):
    w = data(3, 1, 3, 3)
    w[0, 0, 1, 1] = np.inf
    dx = check(device, ADJOINT, data(2, 3, 9, 7), w, input_shape=(2, 3, 17, 13), groups=3, stride=2, padding=1, **FIRST)
    assert (~np.isfinite(dx)).sum() == 2 * 9 * 7


@pytest.mark.parametrize(("taps", "expected"), [([2], [2, 0, 2, 0]), ([1, 2, 3], [1, 2, 4, 2, 3])])
def test_an_adjoint_writes_every_residue(device, taps, expected):
    dy, w = np.ones((1, 2, 1), "float32"), np.array(taps, "float32").reshape(1, -1, 1)
    assert_equal(check(device, ADJOINT, dy, w, input_shape=(1, len(expected), 1), stride=2).ravel(), expected)


@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_depthwise_layers_take_it_in_both_directions(taps, stride):
    param = ck.ConvParam(96, 32, 1, 1, taps, (56, 56), strides=stride, left_pads=taps // 2, right_pads=taps // 2)
    x, w, dy = (np.empty(shape, "f4") for shape in (param.input_shape(), param.weight_shape(), param.output_shape()))
    for function, operand in ((ck.grouped_conv, x), (ck.grouped_conv_bwd_data, dy)):
        assert [step.kernel.name for step in schedule(function, operand, w, param).steps] == ["narrow_groups"]


@pytest.mark.parametrize(
    ("groups", "channels", "stride", "dilation", "fields"),
    [(16, 1, 1, 2, {"groups": 2, "rows": 1}), (16, 1, 1, 2, {"groups": 2, "rows": 2}), (32, 2, 2, 1, {"rows": 2})],
)
def test_a_large_filter_with_several_outputs_does_not_spill(groups, channels, stride, dilation, fields):
    param = ck.ConvParam(groups, 32, 2, channels, (7, 7), (150, 202), stride, dilation, 3, 3)
    call = ck.grouped_conv, np.empty(param.input_shape(), "f4"), np.empty(param.weight_shape(), "f4"), param
    config = matching(schedule(*call).candidates, Narrow, fields)[0]
    assert_builds_cleanly(schedule(*call, config=config).steps[0].kernel, "sm_90a")


@pytest.mark.parametrize(("dtype", "taps", "dilation"), [("f4", 11, 1), ("f8", 7, 4)])
def test_a_tall_thread_tile_is_unrolled_whole(dtype, taps, dilation):
    pytest.importorskip("cuda.bindings.nvrtc")
    param = ck.ConvParam(32, 8, 1, 1, taps, (200, 200), 1, dilation, taps // 2 * dilation, taps // 2 * dilation)
    x, w = (np.empty(shape("channels_first"), dtype) for shape in (param.input_shape, param.weight_shape))
    config = matching(schedule(ck.grouped_conv, x, w, param, **FIRST).candidates, Narrow, {"rows": 16})[0]
    (launch,) = schedule(ck.grouped_conv, x, w, param, config=config, **FIRST).steps
    ptx = compiler.build(launch.kernel, "sm_99").code  # a card that NVRTC does not know
    assert ptx.count(b"fma.rn") == 16 * taps**2


def test_pointwise_groups_of_four_channels(device):
    check(device, forced(ck.grouped_conv, Narrow), random((2, 9, 11, 12), "f4"), random((12, 1, 1, 4), "f4"), groups=3)
