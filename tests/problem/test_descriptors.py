"""ConvParam, PoolParam and GemmParam."""

import dataclasses
import pickle

import numpy as np
import pytest

from ckarray import ConvParam, GemmParam, PoolParam

CONV = ConvParam(2, 3, 5, 7, (3, 2), (11, 13), strides=(2, 1), dilations=(1, 3), left_pads=(1, 0), right_pads=2)
POOL = PoolParam((3, 2), strides=2, left_pads=(1, 0))
GEMM = GemmParam(2, 3, 5, batch=7)


@pytest.mark.parametrize(("param", "field"), [(CONV, "N"), (POOL, "strides"), (PoolParam(2), "strides"), (GEMM, "K")])
def test_descriptors_are_values(param, field):
    assert pickle.loads(pickle.dumps(param)) == eval(repr(param)) == dataclasses.replace(param) == param
    assert len({param, pickle.loads(pickle.dumps(param)), dataclasses.replace(param, **{field: 9})}) == 2
    assert b"_problem" not in pickle.dumps(param)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(param, field, 9)
    with pytest.raises(ValueError, match=f"{field} must be at least"):
        dataclasses.replace(param, **{field: -1})


def test_any_integers_and_sequences_give_the_same_descriptor():
    conv = ConvParam(np.int8(2), 3, np.uint64(5), 7, [3, 2], np.array([11, 13]), range(2, 0, -1), [1, 3], [1, 0], 2)
    assert repr(conv) == repr(CONV)
    assert repr(PoolParam(np.array([3, 2]), np.int16(2), left_pads=[1, 0])) == repr(POOL)
    assert GemmParam(*[np.int16(30000)] * 3).flops == 2 * 30000**3


def test_conv_sizes():
    assert (CONV.ndim, CONV.output_lengths, CONV.right_pads) == (2, (6, 12), (2, 2))
    assert CONV.flops == 2 * (2 * 3 * 5 * 7) * (6 * 12) * (3 * 2)
    x, w, y = 3 * 11 * 13 * 14, 10 * 3 * 2 * 7, 3 * 6 * 12 * 10
    assert (CONV.input_bytes("bfloat16"), CONV.weight_bytes(np.int8), CONV.output_bytes(float)) == (2 * x, w, 8 * y)
    assert CONV.total_bytes("float16") == 2 * (x + w + y)
    assert CONV.total_bytes("float16", "float8_e4m3fn", out_dtype="float32") == 2 * x + w + 4 * y
    assert ConvParam(1, 0, 1, 1, 3, 10).output_shape() == (0, 8, 1)


@pytest.mark.parametrize(
    ("layout", "x", "w", "y"),
    [
        ("channels_last", (3, 11, 13, 14), (10, 3, 2, 7), (3, 6, 12, 10)),
        ("channels_first", (3, 14, 11, 13), (10, 7, 3, 2), (3, 10, 6, 12)),
        (("NHWGC", "GKYXC", "NHWGK"), (3, 11, 13, 2, 7), (2, 5, 3, 2, 7), (3, 6, 12, 2, 5)),
        (["WCNGH", "XKCYG", "KHGWN"], (13, 7, 3, 2, 11), (2, 5, 7, 3, 2), (5, 6, 2, 12, 3)),
    ],
)
def test_shapes_in_each_layout(layout, x, w, y):
    assert (CONV.input_shape(layout), CONV.weight_shape(layout), CONV.output_shape(layout)) == (x, w, y)
    options = {"stride": (2, 1), "dilation": (1, 3), "padding": [(1, 2), (0, 2)], "layout": layout}
    assert ConvParam.from_shapes(x, w, groups=2 if isinstance(layout, str) else 1, **options) == CONV


def test_other_ranks_and_missing_axes():
    assert ConvParam.from_shapes((9, 4), (6, 3, 4)) == ConvParam(1, 1, 6, 4, 3, 9)
    assert ConvParam(1, 2, 6, 4, 3, 9).weight_shape(("NCW", "XCK", "NKW")) == (3, 4, 6)
    assert ConvParam(1, 2, 6, 4, 3, (7, 8, 9)).output_shape(("NDHWC", "KZYXC", "WHDNK")) == (7, 6, 5, 2, 6)


@pytest.mark.parametrize(
    ("padding", "stride", "pads", "outputs"),
    [
        ("valid", 1, (0, 0), 7),
        ("full", 1, (3, 3), 13),
        ("causal", 1, (3, 0), 10),
        ("same", 1, (1, 2), 10),
        ("same", 3, (1, 2), 4),
        ("same", 5, (0, 0), 2),
        (2, 1, (2, 2), 11),
        ([2], 1, (2, 2), 11),
        ([(2, 0)], 1, (2, 0), 9),
        (np.array([[2, 0]]), 1, (2, 0), 9),
    ],
)
def test_padding(padding, stride, pads, outputs):
    param = ConvParam.from_shapes((1, 10, 1), (1, 4, 1), padding=padding, stride=stride)
    assert (param.left_pads + param.right_pads, param.output_lengths) == (pads, (outputs,))


def test_parse():
    assert ConvParam.parse(" 2, 2 3 5 7,3,2  11 13\t2 1  1 3  1 0  2 2\n") == CONV


def test_pool_lengths():
    assert PoolParam(3).strides == 3
    assert PoolParam(3).output_lengths(7) == (2,)
    assert PoolParam(3).output_lengths([7, 9, 11], ceil_mode=True) == (3, 3, 4)
    assert PoolParam(2, 1, dilations=3).output_lengths([7]) == (4,)
    assert PoolParam(2, left_pads=1, right_pads=1).output_lengths(3, ceil_mode=True) == (2,)  # no window of padding
    assert POOL.output_lengths((8, 8)) == POOL.output_lengths(8) == (4, 4)


def test_gemm_sizes():
    assert GEMM.flops == 2 * 2 * 3 * 5 * 7
    assert GEMM.total_bytes("float16") == 7 * 2 * (10 + 15 + 6)
    assert GEMM.total_bytes("int8", "int16", "int32") == 7 * (10 + 2 * 15 + 4 * 6)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ConvParam(0, 1, 1, 1, 3, 9), ValueError, "G must be at least 1, not 0"),
        (lambda: ConvParam(1, 1.0, 1, 1, 3, 9), TypeError, "N must be an integer, not 1.0"),
        (lambda: ConvParam(1, 1, True, 1, 3, 9), TypeError, "K must be an integer"),
        (lambda: ConvParam(1, 1, 1, 1, 0, 9), ValueError, "filter_lengths must be at least 1"),
        (lambda: ConvParam(1, 1, 1, 1, (3, 3), 9), ValueError, r"filter_lengths .* not \(3, 3\)"),
        (lambda: ConvParam(1, 1, 1, 1, 3, (9,) * 4), ValueError, "input_lengths must have 1 to 3 axes, not 4"),
        (lambda: ConvParam(1, 1, 1, 1, 3, ()), ValueError, "input_lengths must have 1 to 3 axes, not 0"),
        (lambda: ConvParam(1, 1, 1, 1, 3, 4, dilations=2), ValueError, r"filter spans \(5,\).*\(4,\)"),
        (lambda: ConvParam(1, 1, 1, 1, 3, 9, strides=2**63), ValueError, "strides must be at most"),
        (lambda: ConvParam.parse("2 1 1 1 1 3 3"), ValueError, "7 integers, but rank 2 needs 17"),
        (lambda: ConvParam.parse("1 1 1 1 1 3 9.5 1 1 0 0"), ValueError, "text must be integers"),
        (lambda: ConvParam.parse(""), ValueError, "text must be integers"),
        (lambda: ConvParam.parse("4 1 1 1 1"), ValueError, "1 to 3 axes, not 4"),
        (lambda: ConvParam.parse([1, 2]), TypeError, "text must be a string"),
        (lambda: ConvParam.from_shapes(9, (1, 3, 1)), TypeError, "x_shape must be a sequence"),
        (lambda: CONV.input_shape("NHWC"), ValueError, "layout.*channels_last.*not 'NHWC'"),
        (lambda: CONV.input_shape(("NHWC", "KYXC", "NHWK")), ValueError, "G axis for 2 groups"),
        (lambda: CONV.input_shape(("NWGC", "GKXC", "NWGK")), ValueError, "2-D convolution"),
        (lambda: CONV.total_bytes("float31"), TypeError, "^dtype must be .* not 'float31'"),
        (lambda: CONV.total_bytes("f4", out_dtype=str), TypeError, "^out_dtype"),
        (lambda: PoolParam(0), ValueError, "window_lengths must be at least 1"),
        (lambda: PoolParam(2, ()), ValueError, "strides must have at least one axis"),
        (lambda: PoolParam((2, 2), (1, 1, 1)), ValueError, "strides .* 2 axes"),
        (lambda: PoolParam(2, left_pads=-1), ValueError, "left_pads must be at least 0"),
        (lambda: POOL.output_lengths((8, 8, 8)), ValueError, "input_lengths .* 2 axes"),
        (lambda: PoolParam(5).output_lengths(4, ceil_mode=True), ValueError, "window spans"),
        (lambda: GemmParam(1, "2", 3), TypeError, "N must be an integer, not '2'"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()
