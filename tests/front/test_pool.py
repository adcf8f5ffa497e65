"""The values and indices that `pool` gives, on every executor."""

import numpy as np
import pytest

import ckarray as ck
from ckarray import reference
from tests.support import FORMS, assert_equal, check, laid_out, random, strategies
from tests.support.strategies import POOL_OPS

INF, NAN = np.inf, np.nan
EXTREMES = POOL_OPS[:3]
IMAGES = {"layout": "channels_last", "stride": 2, "padding": 1}


def images(dtype="f4", channels=8):
    return random((2, 7, 10, channels), dtype)


def pooled(executor, x, window, op="max", **options):
    """A checked call, with indices if the op has them."""
    return check(executor, ck.pool, x, window, op=op, return_indices=op in EXTREMES, **options)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.slow
def test_any_call(executor, rank):
    strategies.explore(executor, ck.pool, strategies.poolings(rank), many=200, few=6)


@pytest.mark.parametrize("op", POOL_OPS)
def test_ops(executor, op):
    assert check(executor, ck.pool, images("f4", 5), 3, op=op, form=None, **IMAGES).dtype == "f4"


@pytest.mark.parametrize(
    ("dtype", "op", "result"),
    [
        ("bool", "max", "bool"),
        ("bool", "sum", "int64"),
        ("int8", "min", "int8"),
        ("int8", "absmax", "uint8"),
        ("int8", "sumsq", "int64"),
        ("uint8", "sum", "uint64"),
        ("uint8", "mean", "float64"),
        ("int16", "l2", "float64"),
        ("int64", "sum", "int64"),
        ("int64", "absmax", "uint64"),
        ("uint64", "max", "uint64"),
        ("bfloat16", "max", "bfloat16"),
        ("bfloat16", "mean", "bfloat16"),
        ("float8_e4m3fn", "min", "float8_e4m3fn"),
        ("float8_e5m2", "sum", "float8_e5m2"),
        ("float64", "l2", "float64"),
        ("complex64", "mean", "complex64"),
        ("complex64", "absmax", "float32"),
        ("complex128", "sumsq", "float64"),
    ],
)
def test_dtype_table(executor, dtype, op, result):
    got = pooled(executor, images(dtype), 3, op, form=None, **IMAGES)
    assert (got[0] if op in EXTREMES else got).dtype == result


@pytest.mark.parametrize(
    ("x", "op", "result", "expected"),
    [
        (np.uint8([1, 2, 2, 3]), "mean", "uint8", [2, 2]),
        (np.uint8([200, 200, 1, 2]), "sum", "uint8", [255, 3]),
        (np.float16([60000, 60000]), "sum", "float32", [120000]),
        (np.float32([2**24, 1]), "sum", "float64", [2**24 + 1]),
        (np.float32([1e9, 1, NAN, 1]), "max", "int16", [32767, 0]),
    ],
)
def test_out_dtype(executor, x, op, result, expected):
    got = check(executor, ck.pool, x, 2, op=op, out_dtype=result, form=None)
    assert got.dtype == result
    assert_equal(got, expected)


def test_either_byte_order_and_lists_on_the_cpu():
    x = images()
    reference.check(ck.pool, x.astype(x.dtype.newbyteorder()), 3, return_indices=True, **IMAGES)
    assert_equal(reference.check(ck.pool, [1, 5, 4, 2], 2), [5, 4])


@pytest.mark.parametrize(
    ("x", "options", "values", "indices"),
    [
        ([1, 2, -INF, -INF], {}, [2, -INF], [1, 2]),
        ([1, NAN, 3, 2], {}, [NAN, 3], [1, 2]),
        ([NAN, NAN, -INF, NAN], {"op": "min"}, [NAN, NAN], [0, 3]),
        ([-3, 3, 1, -2], {"op": "absmax"}, [3, 2], [0, 3]),
        ([1, 2, 3], {"padding": 1, "ceil_mode": True}, [1, 3], [0, 2]),
        ([-1, -2, -3], {"ceil_mode": True}, [-1, -3], [0, 2]),
        ([-INF], {"padding": [(3, 0)]}, [-INF, -INF], [-1, 0]),
        ([INF], {"padding": [(3, 0)], "op": "min"}, [INF, INF], [-1, 0]),
        ([0], {"padding": [(3, 0)], "op": "absmax"}, [0, 0], [-1, 0]),
        ([1, 2, 9], {"padding": [(1, 0)], "boundary": "wrap"}, [9, 9], [2, 2]),
        ([NAN, -INF, NAN, NAN], {"skip_nan": True}, [-INF, NAN], [1, -1]),
    ],
    ids=str,
)
def test_extremes_by_hand(executor, x, options, values, indices):
    got = pooled(executor, np.float32(x), 2, **options)
    assert_equal(got[0], values)
    assert_equal(got[1], indices)


@pytest.mark.parametrize(
    ("dtype", "op", "nothing"),
    [("int8", "min", 127), ("uint64", "max", 0), ("bool", "max", 0), ("float8_e4m3fn", "min", 448)],
)
def test_an_empty_window_in_a_dtype_with_no_inf(executor, dtype, op, nothing):
    values, indices = pooled(executor, np.full((1, 1, 1, 8), nothing, dtype), 3, op, **IMAGES | {"padding": 3})
    assert_equal(values, nothing)
    assert_equal(indices[0, 0], -1)
    assert_equal(indices[0, 1, 1], np.arange(8))


def test_the_magnitude_of_the_least_integer(executor):
    assert_equal(pooled(executor, np.int8([127, -128]), 2, "absmax")[0], [128])


@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("return_indices", [False, True])
def test_extremes_keep_every_bit(executor, return_indices, dtype, op):
    # Both zeros, subnormals, and quiet and signalling NaNs of either sign, with payloads.
    unsigned = f"u{np.dtype(dtype).itemsize}"
    sign, inf, nan = np.array([-0.0, INF, NAN], dtype).view(unsigned).tolist()
    patterns = np.array([0, sign] * 12 + [1, sign + 1, nan + 5, sign + nan + 9, inf + 1], unsigned)
    x = np.random.default_rng(0).choice(patterns, (2, 7, 10, 16)).view(dtype)
    check(executor, ck.pool, x, 3, op=op, return_indices=return_indices, **IMAGES)


@pytest.mark.parametrize("op", EXTREMES)
def test_the_first_of_equals_wins(executor, op):
    x = np.sign(random((2, 5, 6, 7, 8), "f2"))
    values, indices = pooled(executor, x, (2, 3, 2), op, **IMAGES)
    assert_equal(abs(x.ravel()[indices]), abs(values))


@pytest.mark.parametrize("op", POOL_OPS)
@pytest.mark.parametrize("skip_nan", [False, True])
def test_nan_and_inf(executor, skip_nan, op):
    x = images("f2", 16)
    x[0, :4, :4], x[0, 5, 5, ::3], x[1, 2, 3], x[1, 3, 3, ::2], x[1, 6, 9] = NAN, NAN, INF, -INF, -INF
    pooled(executor, x, 3, op, skip_nan=skip_nan, **IMAGES)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        ([3, 6, 9, 12], {}, [4.5, 9, 12]),
        ([3, 6, 9, 12], {"count_include_pad": True}, [3, 9, 6]),
        ([3, 6, 9, 12], {"boundary": "nearest"}, [4, 9, 12]),
        ([3, NAN, 9, NAN], {"skip_nan": True}, [3, 9, NAN]),
        ([3, NAN, 9, 12], {"skip_nan": True, "count_include_pad": True}, [1.5, 10.5, 6]),
        ([6], {"padding": [(4, 0)]}, [NAN, 6]),
        ([6], {"padding": [(4, 0)], "count_include_pad": True}, [0, 2]),
    ],
    ids=str,
)
def test_what_a_mean_divides_by(executor, x, options, expected):
    # Over four elements, the windows are (pad, 0, 1), (1, 2, 3) and (3, pad, overhang).
    options = {"stride": 2, "padding": 1, "ceil_mode": True} | options
    np.testing.assert_allclose(pooled(executor, np.float32(x), 3, "mean", **options), expected, rtol=2e-7)


def test_half_precision_sums_in_float32(executor):
    assert_equal(pooled(executor, np.ones((64, 64), "f2"), 64, "mean"), [[1]])


def test_a_large_value_leaves_no_trace_in_later_windows(executor):
    assert_equal(pooled(executor, np.float32([1e20, 1, 1, 1, 1]), 2, "sum", stride=1), np.float32([1e20, 2, 2, 2]))


def test_a_long_sum_does_not_stall(executor):
    # A plain chain of float32 additions would lose every one of the small terms.
    x = np.full(2**17, 2**-24, "f4")
    x[0] = 1
    pooled(executor, x, x.size, "sum")


@pytest.mark.parametrize("op", ["max", "mean"])
@pytest.mark.parametrize("padding", [0, (2, 1), [(0, 4), (3, 1)], "valid", "same", "full", "causal"], ids=str)
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_padding(executor, ceil_mode, padding, op):
    options = {"stride": (3, 2), "dilation": (1, 2), "padding": padding, "ceil_mode": ceil_mode}
    pooled(executor, images(), (2, 3), op, layout="channels_last", count_include_pad=op == "mean", **options)


@pytest.mark.parametrize("op", ["max", "mean"])
@pytest.mark.parametrize("boundary", [("constant", "reflect"), ("mirror", "nearest"), "wrap"], ids=str)
def test_boundaries(executor, boundary, op):
    options = {"padding": [(16, 2), (1, 12)], "boundary": boundary, "ceil_mode": True}
    pooled(executor, images(), (2, 3), op, layout="channels_last", **options)


@pytest.mark.parametrize(
    ("shape", "window", "options", "result"),
    [
        ((6, 8, 9), 2, {}, (3, 4, 4)),
        ((2, 6, 3, 8, 5), (1, 2, 1, 4, 1), {}, (2, 3, 3, 2, 5)),
        ((3, 4), 1, {}, (3, 4)),
        ((6, 8, 9), 3, {"axes": 0}, (2, 8, 9)),
        ((6, 8, 9), 3, {"axes": -1}, (6, 8, 3)),
        ((2, 6, 3, 8, 5), (3, 2), {"axes": (1, -2)}, (2, 2, 3, 4, 5)),
        ((2, 6, 8, 4), 2, {"layout": "channels_first"}, (2, 6, 4, 2)),
        ((2, 6, 8, 4, 3), 2, {"layout": "channels_last"}, (2, 3, 4, 2, 3)),
        ((6, 8, 4), (2,), {"layout": "channels_last"}, (6, 4, 4)),
        ((6, 8, 4), (2, 2), {"layout": "channels_last"}, (3, 4, 4)),
        ((6, 8, 4), (2, 2), {"layout": "channels_first"}, (6, 4, 2)),
        ((2, 7, 7, 16), 7, {"layout": "channels_last"}, (2, 1, 1, 16)),
        ((0, 6, 8, 4), 2, {"layout": "channels_last"}, (0, 3, 4, 4)),
        ((2, 6, 8, 0), 2, {"layout": "channels_last"}, (2, 3, 4, 0)),
    ],
    ids=str,
)
def test_which_axes_are_pooled(executor, shape, window, options, result):
    assert pooled(executor, random(shape, "f4"), window, form=None, **options)[0].shape == result


@pytest.mark.parametrize("fields", [(3,), ((3, 2),), ((3, 2), (2, 1), (1, 3), (1, 0), (2, 4))], ids=str)
def test_a_descriptor_stands_for_the_keywords(executor, fields):
    param = ck.PoolParam(*fields)
    values, _ = pooled(executor, images(), param, layout="channels_last", ceil_mode=True)
    assert values.shape[1:3] == param.output_lengths((7, 10), ceil_mode=True)


@pytest.mark.parametrize("op", ["max", "mean"])
@pytest.mark.parametrize("form", FORMS)
def test_views(executor, form, op):
    x = images("f2", 16)
    pooled(executor, laid_out(x, form), 3, op, **IMAGES)
    pooled(executor, x, 3, op, form=form, **IMAGES)


@pytest.mark.parametrize("axis", range(4))
def test_indices_count_a_broadcast_input_in_full(executor, axis):
    x = images("f2", 16)
    pooled(executor, np.broadcast_to(x.take([0], axis), x.shape), 3, **IMAGES)


@pytest.mark.parametrize("op", ["max", "mean"])
def test_out_may_overlap_x(executor, op):
    x = executor.put(random((3, 20, 20, 8), "f4"))
    options = {"op": op, "layout": "channels_last", "return_indices": op == "max"}
    reference.check(ck.pool, x, 3, stride=1, padding="same", out=x, **options)
    reference.check(ck.pool, x, 2, out=x[::-1, 10:, 10:], **options)


@pytest.mark.parametrize("shape", [(70000, 2, 1), (1, 2, 70000), (1, 140000, 1)], ids=str)
def test_more_than_a_grid_axis_holds(executor, shape):
    pooled(executor, random(shape, "f4"), (2,), layout="channels_last")


def test_an_empty_axis_that_is_left_as_it_is(executor):
    assert check(executor, ck.pool, np.ones((0, 6)), (1, 2)).shape == (0, 3)
