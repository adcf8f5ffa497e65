"""The values that `grouped_conv` gives, on every executor."""

import numpy as np
import pytest

import ckarray as ck
from ckarray import epilogue as ep
from ckarray import reference
from tests.support import BOUNDARIES, FORMS, assert_equal, check, laid_out, random, strategies

INF, NAN = np.inf, np.nan
# One dtype that the tuned kernels take, and one that they leave to the general kernel.
both_routes = pytest.mark.parametrize("dtype", ["float16", "float32"])
ranks = pytest.mark.parametrize("rank", [1, 2, 3])


def operands(dtype="f4", *, n=2, inputs=(7, 9), taps=(3, 2), g=1, k=8, c=8):
    """x and w, channels last."""
    return random((n, *inputs, g * c), dtype, 1), random((g * k, *taps, c), dtype, 2)


def of_rank(rank, dtype="f4", **sizes):
    return operands(dtype, inputs=(5, 7, 6)[:rank], taps=(2, 3, 2)[:rank], **sizes)


def channels_first(array):
    return np.ascontiguousarray(np.moveaxis(array, -1, 1))


def line(executor, x, w, **options):
    """One signal and one filter."""
    x, w = (array if isinstance(array, np.ndarray) else np.float32(array) for array in (x, w))
    return check(executor, ck.grouped_conv, x[None, :, None], w[None, :, None], **options)[0, :, 0]


def bias_relu(acc, bias):
    return ep.relu(acc + bias)


@ranks
@pytest.mark.slow
def test_any_call(executor, rank):
    strategies.explore(executor, ck.grouped_conv, strategies.convolutions(rank), many=150, few=6)


@ranks
@both_routes
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_named_layouts(executor, layout, dtype, rank):
    x, w = of_rank(rank, dtype, g=2, c=16)
    if layout == "channels_first":
        x, w = channels_first(x), channels_first(w)
    options = {"stride": (2, 1, 3)[:rank], "dilation": (1, 2, 2)[:rank], "padding": [(1, 0), (2, 3), (0, 1)][:rank]}
    check(executor, ck.grouped_conv, x, w, groups=2, layout=layout, **options)


def test_x_may_lack_its_batch_axis(executor):
    x, w = operands(g=2)
    assert check(executor, ck.grouped_conv, x[0], w, groups=2, form=None).shape == (5, 8, 16)


@pytest.mark.parametrize(
    "layout",
    [
        ("NWGC", "GKXC", "NWGK"),
        ("NHWGC", "GKYXC", "NHWGK"),
        ("GNHWC", "GKYXC", "GNHWK"),
        ("NGCHW", "GKCYX", "NGKHW"),
        ("NHWC", "YXCK", "NKHW"),
        ("WCNGH", "XKGCY", "HKWNG"),
        ("NDHWGC", "GKZYXC", "NDHWGK"),
    ],
    ids="-".join,
)
def test_axis_strings(executor, layout):
    sizes = {"G": 2, "N": 3, "K": 5, "C": 4, "D": 6, "H": 7, "W": 9, "Z": 1, "Y": 2, "X": 3}
    x, w = (random([sizes[letter] for letter in word], "f4") for word in layout[:2])
    rank = sum(letter in "DHW" for letter in layout[0])
    check(executor, ck.grouped_conv, x, w, layout=layout, stride=(3, 1, 2)[-rank:], padding=1, form=None)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first", ("GNHWC", "GKYXC", "GNHWK")], ids=str)
def test_a_descriptor_stands_for_the_keywords(executor, layout):
    param = ck.ConvParam(2, 3, 5, 4, (3, 2), (7, 9), (2, 1), (1, 3), (1, 0), (2, 4))
    x, w = random(param.input_shape(layout), "f4"), random(param.weight_shape(layout), "f4")
    got = check(executor, ck.grouped_conv, x, w, param, layout=layout, boundary="mirror", form=None)
    assert got.shape == param.output_shape(layout)


@both_routes
@pytest.mark.parametrize(
    ("g", "k", "c"), [(1, 1, 1), (1, 5, 6), (1, 16, 3), (12, 1, 1), (5, 3, 1), (4, 4, 4), (2, 72, 80)]
)
def test_groups_and_widths(executor, g, k, c, dtype):
    check(executor, ck.grouped_conv, *operands(dtype, g=g, k=k, c=c), groups=g, padding=1)


@both_routes
@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (2, 0), (1, 1)])
def test_pointwise_filters(executor, stride, padding, dtype):
    check(executor, ck.grouped_conv, *operands(dtype, taps=(1, 1), c=32), stride=stride, padding=padding)


@both_routes
@pytest.mark.parametrize("padding", [2, (0, 3), [(4, 0), (1, 2)], 12, "valid", "same", "full", "causal"], ids=str)
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), ((2, 4), (2, 3))], ids=str)
def test_padding(executor, stride, dilation, padding, dtype):
    check(executor, ck.grouped_conv, *operands(dtype, n=1), padding=padding, stride=stride, dilation=dilation)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": "same"}, [21, 32, 43, 4]),
        ({"padding": "same", "stride": 3}, [21, 4]),
        ({"padding": "causal", "method": "direct"}, [10, 21, 32, 43]),
        ({"padding": [(2, 0)], "stride": 2}, [0, 21, 43]),
        ({"padding": "full", "dilation": 2}, [10, 20, 31, 42, 3, 4]),
        ({"padding": 2, "boundary": "reflect"}, [12, 11, 21, 32, 43, 44, 34]),
        ({"padding": 2, "boundary": "mirror"}, [23, 12, 21, 32, 43, 34, 23]),
    ],
    ids=str,
)
def test_by_hand(executor, options, expected):
    assert_equal(line(executor, [1, 2, 3, 4], [1, 10], **options), expected)


@pytest.mark.parametrize("boundary", [*BOUNDARIES, ("wrap", "constant"), ("nearest", "mirror")], ids=str)
def test_boundaries(executor, boundary):
    check(executor, ck.grouped_conv, *operands("f2"), padding=[(2, 1), (1, 3)], boundary=boundary)


def test_a_boundary_for_each_of_three_axes(executor):
    check(executor, ck.grouped_conv, *of_rank(3, n=1), padding=2, stride=2, boundary=["reflect", "constant", "wrap"])


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("length", [1, 2, 3])
def test_pads_longer_than_the_axis(executor, length, boundary):
    line(executor, random(length, "f4"), random(5, "f4"), padding=[(11, 8)], boundary=boundary)


def test_a_filter_longer_than_the_axis(executor):
    assert_equal(line(executor, [1, 2], [1] * 7, padding="same", boundary="reflect"), [11, 10])


@pytest.mark.parametrize(
    ("x", "w", "result"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float64", "float64", "float64"),
        ("complex64", "complex64", "complex64"),
        ("float32", "complex128", "complex128"),
        ("float8_e4m3fn", "float8_e5m2", "float32"),
        ("uint8", "int8", "int32"),
        ("bool", "int64", "int64"),
        ("uint8", "float32", "float32"),
    ],
)
def test_dtype_table(executor, x, w, result):
    got = check(executor, ck.grouped_conv, operands(x)[0], operands(w)[1], padding=1, form=None)
    assert got.dtype == result


@pytest.mark.parametrize(("dtype", "result"), [("float16", "float32"), ("float32", "uint8"), ("float32", "float64")])
def test_out_dtype(executor, dtype, result):
    assert check(executor, ck.grouped_conv, *operands(dtype), padding=1, out_dtype=result, form=None).dtype == result


def test_integer_sums_are_wide(executor):
    assert_equal(line(executor, np.uint16([40000, 40000]), np.uint8([1, 1]), padding="valid"), [80000])


def test_taps_count_toward_widening_a_byte_sum(executor):
    full = np.full((1, 4, 8257), 255, "u1")
    got = check(executor, ck.grouped_conv, full, full, form=None)
    assert (got.dtype, got.item()) == ("int64", full.size * 255**2)


def test_a_list_of_weights(executor):
    assert check(executor, ck.grouped_conv, random((2, 9, 1), "f4"), [[[0.1], [2]]], form=None).dtype == "f4"


@both_routes
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("which", ["x", "w", "d", "out"])
def test_views(executor, which, form, dtype):
    arrays = dict(zip("xw", operands(dtype, g=2, c=16), strict=True), d=random((2, 7, 9, 16), dtype))
    x, w, d = (laid_out(array, form if name == which else "contiguous") for name, array in arrays.items())
    form = form if which == "out" else "contiguous"
    check(executor, ck.grouped_conv, x, w, padding="same", groups=2, ds=[d], epilogue=bias_relu, form=form)


@both_routes
@pytest.mark.parametrize("axis", range(4))
def test_broadcast_operands(executor, axis, dtype):
    x, w = operands(dtype)
    spread_x, spread_w = (np.broadcast_to(array.take([0], axis), array.shape) for array in (x, w))
    check(executor, ck.grouped_conv, spread_x, w, padding=1)
    check(executor, ck.grouped_conv, x, spread_w, padding=1)


def test_reversed_signal_and_filter(executor):
    x, w = np.float32([1, 2, 3, 4]), np.float32([1, 10])
    assert_equal(line(executor, x[::-1], w[::-1], padding="full"), [4, 43, 32, 21, 10])


def test_out_as_part_of_a_wider_array(executor):
    x, w = np.arange(1, 10, dtype="f4").reshape(1, 3, 3), np.ones((1, 1, 2, 2), "f4")
    wider = executor.put(np.full((1, 2, 4), -1, "f4"))
    ck.grouped_conv(executor.put(x), executor.put(w), padding="valid", layout="channels_first", out=wider[..., :2])
    assert_equal(executor.get(wider)[0], [[12, 16, -1, -1], [24, 28, -1, -1]])


@both_routes
def test_an_empty_batch(executor, dtype):
    assert check(executor, ck.grouped_conv, *operands(dtype, n=0), padding=1, form=None).shape == (0, 7, 10, 8)


@both_routes
@pytest.mark.parametrize("d", [(16,), (2, 1, 1, 1), (7, 1, 1), (9, 1), (2, 1, 9, 16), ()], ids=str)
def test_ds_broadcast_to_the_result(executor, d, dtype):
    options = {"padding": "same", "groups": 2, "ds": [random(d, dtype)], "epilogue": bias_relu}
    check(executor, ck.grouped_conv, *operands(dtype, g=2, c=16), **options)


@pytest.mark.parametrize("batched", [True, False])
def test_a_bias_with_channels_first(executor, batched):
    x, w = map(channels_first, operands(inputs=(8, 8), g=2, k=4))
    options = {"padding": "same", "groups": 2, "ds": [random((8, 1, 1), "f4")], "epilogue": bias_relu}
    check(executor, ck.grouped_conv, x if batched else x[0], w, layout="channels_first", **options)


@both_routes
def test_a_residual_block_in_place(executor, dtype):
    x, w = map(executor.put, operands(dtype, inputs=(12, 12), taps=(3, 3), k=16, c=16))
    scale, shift, skip = (executor.put(random(*made)) for made in [(16, "f4", 1), (16, "f4", 2), (x.shape, dtype)])
    epilogue = ep.chain(ep.multiply, ep.add, ep.add, ep.relu)
    for residual in skip, x:
        reference.check(ck.grouped_conv, x, w, padding=1, ds=[scale, shift, residual], epilogue=epilogue, out=residual)


@both_routes
@pytest.mark.parametrize("store", ["set", "add"])
def test_out_may_overlap_x(executor, store, dtype):
    x, w = map(executor.put, operands(dtype, n=3, inputs=(12, 12)))
    reference.check(ck.grouped_conv, x, w, padding="same", out=x, store=store)
    reference.check(ck.grouped_conv, x[:2], w, padding="same", out=x[1:], store=store)


def test_out_may_overlap_w(executor):
    x, w = map(executor.put, operands(n=8, inputs=(5, 3)))
    reference.check(ck.grouped_conv, x, w, out=w)


@both_routes
@pytest.mark.parametrize("k_batch", [1, 2, 5, 1000])
def test_k_batch(executor, k_batch, dtype):
    x, w = operands(dtype, n=1, g=2, c=72)
    options = {"ds": [random(16, dtype)], "epilogue": bias_relu, "out": random((1, 7, 9, 16), dtype), "store": "add"}
    check(executor, ck.grouped_conv, x, w, padding="same", groups=2, k_batch=k_batch, **options)


@both_routes
@pytest.mark.parametrize("axis", "nkcg")
def test_more_than_a_grid_axis_holds(executor, axis, dtype):
    if executor.name == "emulator" and axis == "g":
        pytest.skip("70000 blocks take the emulator too long")
    sizes = {"n": 1, "k": 1, "c": 1, "g": 1} | {axis: 70000}
    check(executor, ck.grouped_conv, *operands(dtype, inputs=(3,), taps=(2,), **sizes), groups=sizes["g"])


@both_routes
@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("c", [4, 24])
def test_a_non_finite_value_stays_in_its_windows_and_its_group(executor, c, value, dtype):
    x, w = operands(dtype, taps=(3, 3), g=4, c=c)
    x[1, 0, 4, c] = value
    reached = np.zeros((2, 7, 9, 32), bool)
    reached[1, 0:3:2, 2:7:2, 8:16] = True
    assert_equal(~np.isfinite(check(executor, ck.grouped_conv, x, w, groups=4, padding=2, dilation=2)), reached)


@both_routes
def test_a_non_finite_weight_stays_in_its_channel(executor, dtype):
    x, w = operands(dtype, g=2)
    w[3, 0, 0, 0], w[8, 2, 1, 7] = INF, NAN
    got = check(executor, ck.grouped_conv, x, w, groups=2, padding=1)
    assert np.isfinite(np.delete(got, [3, 8], axis=-1)).all()


def test_a_long_filter_spreads_no_nan(executor):
    x = random(3000, "f4")
    x[1500] = NAN
    assert_equal(np.flatnonzero(np.isnan(line(executor, x, random(257, "f4")))), np.arange(1244, 1501))
