"""The gradient of pooling: its values on every executor, each of its routes, and its errors."""

import numpy as np
import pytest
from hypothesis import strategies as st

import ckarray as ck
from ckarray import reference
from ckarray._cpu import blocks
from ckarray._plan.pooling.compound import AsPooling
from ckarray._plan.pooling.gradient import Gather
from ckarray._plan.pooling.scatter import Scatter
from tests.support import BOUNDARIES, assert_equal, check, laid_out, random, strategies
from tests.support.families import forced, schedule
from tests.support.samples import like

STEM = {"stride": 2, "padding": 1, "layout": "channels_last"}


def gradient_of(x, window, op, **options):
    """The arguments and the options of `pool_bwd` for this pooling, with a random dy."""
    if op in ("max", "min"):
        y, indices = ck.pool(x, window, op=op, return_indices=True, **options)
        options["indices"] = laid_out(indices, "contiguous")
    else:
        y = ck.pool(x, window, op=op, **options)
    return (laid_out(random(y.shape, x.dtype, 1), "contiguous"), window), options | {"op": op, "input_shape": x.shape}


@st.composite
def gradients(draw):
    (x, window), options = draw(st.integers(1, 3).flatmap(strategies.poolings))
    op = draw(st.sampled_from(["max", "min", "sum", "mean"][2 * (x.dtype.kind == "c") :]))
    later = {name: options.pop(name) for name in ("form", "out_dtype")}
    options |= {"op": op, "count_include_pad": draw(st.booleans())}
    del options["skip_nan"], options["return_indices"]
    (dy, _), options = gradient_of(x, window, **options)
    if "indices" in options:
        stray = draw(st.lists(st.integers(-2, x.size + 1), min_size=1, max_size=4))
        mixed = np.where(random(dy.shape, "uint8") < 64, np.resize(stray, dy.shape), options["indices"])
        options["indices"] = laid_out(mixed, draw(strategies.forms(dy.ndim)))
    return (draw(strategies.arrays(dy.shape, x.dtype.name)), window), options | later


@pytest.mark.slow
def test_any_call(executor):
    strategies.explore(executor, ck.pool_bwd, gradients(), many=60, few=2)


@pytest.mark.parametrize("op", ["max", "mean"])
@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.slow
def test_block_edges_on_the_cpu(monkeypatch, boundary, op):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2048)
    options = {"stride": (2, 1), "dilation": (1, 2), "padding": [(9, 2), (3, 30)], "ceil_mode": True, "axes": (1, 2)}
    args, options = gradient_of(random((2, 40, 23), "f4"), (13, 4), op, boundary=boundary, **options)
    reference.check(ck.pool_bwd, *args, **options)


def test_a_window_of_mostly_padding_costs_little_on_the_cpu():
    far = 10**12 - 5
    assert_equal(ck.pool_bwd(np.ones((2, 2)), far + 5, op="sum", padding=far, stride=far, input_shape=(5, 5)), 4)


@pytest.mark.parametrize("op", ["max", "min", "sum", "mean"])
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_the_reference_is_the_adjoint_of_pool(boundary, op):
    x = random((9, 11), "f8")
    options = {"stride": (2, 1), "padding": [(2, 1), (3, 3)], "boundary": boundary, "ceil_mode": True}
    (dy, window), more = gradient_of(x, (3, 4), op, **options)
    dx = reference.pool_bwd(dy, window, **more)
    assert np.vdot(dx, x) == pytest.approx(np.vdot(dy, ck.pool(x, window, op=op, **options)))


@pytest.mark.parametrize(
    ("dy", "indices", "expected"),
    [
        ([1, 1], [1, 1], [0, 2, 0]),
        ([1, 10], [2, 0], [0, 0, 0]),  # each is in the other's window
        ([np.nan, 10], [-1, 2], [0, 0, 10]),
        ([1, np.inf], [2**32, 1], [0, np.inf, 0]),
    ],
    ids=str,
)
def test_where_a_maximum_sends_its_gradient(executor, dy, indices, expected):
    dx = check(executor, ck.pool_bwd, np.float32(dy), 2, stride=1, input_shape=(3,), indices=np.int64(indices))
    assert_equal(dx, expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "op", "options", "fields"),
    [
        ((2, 9, 12, 8), "f2", "max", STEM, {"width": 4}),
        ((2, 3, 9, 12), "f4", "mean", STEM | {"layout": "channels_first"}, {"tile": (2, 4)}),
    ],
    ids=["channels last", "channels first"],
)
def test_thread_tiles(device, shape, dtype, op, options, fields, compiled):
    (dy, window), options = gradient_of(random(shape, dtype), 3, op, **options)
    dy.flat[::37] = np.nan
    if not compiled and "tile" in fields:
        fields = {"tile": (1, 4)}
    check(device, forced(ck.pool_bwd, Gather, compiled=compiled, **fields), dy, window, **options)


@pytest.mark.parametrize("op", ["min", "sum"])
def test_copies_in_the_padding(device, op):
    options = {"stride": (2, 1), "padding": [(7, 2), (3, 12)], "dilation": (1, 2), "boundary": ("mirror", "nearest")}
    args, options = gradient_of(random((5, 9), "f4"), (6, 3), op, ceil_mode=True, **options)
    check(device, forced(ck.pool_bwd, Gather), *args, **options)


def test_a_sliding_mean_goes_as_a_sliding_sum(device):
    options = {"stride": 1, "padding": [(3, 2), (4, 1)], "boundary": ("constant", "reflect")}
    args, options = gradient_of(random((20, 24), "f4"), (6, 5), "mean", **options)
    check(device, forced(ck.pool_bwd, AsPooling), *args, **options)


def test_a_strided_mean_goes_as_a_sliding_sum(device):
    options = {"stride": (2, 1), "padding": [(15, 14), (4, 1)], "boundary": ("constant", "wrap"), "ceil_mode": True}
    args, options = gradient_of(random((20, 24), "f4"), (12, 5), "mean", **options)
    check(device, forced(ck.pool_bwd, AsPooling), *args, **options)


def test_an_edges_many_copies_are_summed_before_they_are_folded(device):
    options = {"stride": 1, "padding": [(20, 1), (0, 15)], "boundary": "nearest"}
    args, options = gradient_of(random((6, 9), "f4"), (5, 4), "sum", **options)
    assert len(schedule(ck.pool_bwd, *args, config=AsPooling(), **options).steps) == 4
    check(device, forced(ck.pool_bwd, AsPooling), *args, **options)


@pytest.mark.parametrize("boundary", [("constant", "mirror"), ("nearest", "wrap"), ("reflect", "constant")], ids=str)
def test_a_scatter_takes_just_the_indices_that_each_window_reaches(device, boundary):
    rng, shape = np.random.default_rng(0), (2, 7, 30, 2)
    for padding in ([(2, 3), (9, 8)], [(17, 9), (40, 3)]):
        options = {"axes": (1, 2), "stride": (1, 2), "dilation": (2, 3), "padding": padding, "ceil_mode": True}
        (dy, window), options = gradient_of(random(shape, "f4"), (5, 9), "max", boundary=boundary, **options)
        indices = options["indices"]
        indices[0], indices[1, ::2] = rng.integers(-9, 500, indices[0].shape), indices[1, ::2] + 2**32
        check(device, forced(ck.pool_bwd, Scatter), dy, window, **options)


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int8"])
def test_a_scatter_rounds_each_sum_once(device, dtype):
    if dtype == "int8":
        sums = [([-128, -128, 5], -251), ([127, 127], 254)]
    else:
        real = np.finfo(dtype)
        ulp, least, inf = real.eps, real.smallest_subnormal, np.inf
        finite = [([1 + ulp], 1 + ulp), ([1, *[ulp / 8] * 8], 1 + ulp), ([least, -4 * least], -3 * least)]
        finite += [([real.max, real.max, -real.max], real.max), ([-3, 3], 0), ([real.max] * 2, inf)]
        sums = [*finite, ([1, inf, inf], inf), ([-inf, 2], -inf), ([inf, 0, -inf], np.nan), ([1, np.nan], np.nan)]
    dy, indices = np.zeros((len(sums), 20), dtype), np.full((len(sums), 20), -1)
    expected = np.zeros((len(sums), 39), "int64" if dtype == "int8" else dtype)
    for row, (terms, total) in enumerate(sums):
        places = slice(0, 2 * len(terms), 2)  # so that they meet within a thread's run, and between runs
        dy[row, places], indices[row, places], expected[row, 19] = terms, 39 * row + 19, total
    if dtype == "complex128":
        dy.imag, expected.imag[:, 19] = 1, [len(terms) for terms, _ in sums]
    options = {"axes": 1, "stride": 1, "input_shape": expected.shape, "indices": device.put(indices)}
    assert_equal(device.get(forced(ck.pool_bwd, Scatter)(device.put(dy), 20, **options)), expected)


@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((4096, 4096), 61, {}),
        ((10**7,), 100_001, {"dilation": 2}),
        ((10**7,), 5001, {"op": "mean", "stride": 2, "boundary": "reflect"}),
        ((4096, 4096), 201, {"op": "sum", "stride": 3, "dilation": 2}),
    ],
    ids=str,
)
def test_a_large_window_costs_about_what_its_forward_pass_does(shape, window, options):
    options, has_indices = {"stride": 1, "padding": "same"} | options, "op" not in options
    forward = schedule(ck.pool, like(shape, "f4"), window, return_indices=has_indices, **options)
    dy, indices = (like(forward.problem.out.shape, dtype) for dtype in ("f4", "i8"))
    backward = schedule(ck.pool_bwd, dy, window, input_shape=shape, indices=indices if has_indices else None, **options)
    assert backward.cycles < 5 * forward.cycles


def test_a_divisor_past_2_to_the_31_is_counted_in_64_bits():
    options = {"op": "mean", "stride": 1, "padding": 1, "input_shape": (50000, 50000), "config": AsPooling()}
    divides = schedule(ck.pool_bwd, np.ones((103, 103), "f4"), 49900, **options).steps[0]
    assert "Index = i64" in divides.kernel.config


def test_plans_lists_and_an_out_that_is_dy(executor):
    dy, indices = executor.put(np.float32([1, 10, 100])), executor.put(np.int64([1, 1, 2]))
    options = {"stride": 1, "padding": [(0, 1)]}
    plan = ck.plan(ck.pool_bwd, dy, 2, indices=indices, out=dy, **options)
    assert_equal(executor.get(ck.pool_bwd(dy, 2, indices=[0, 2, 2], input_shape=3, **options)), [1, 0, 110])
    assert_equal(executor.get(plan(dy, indices=[0, 1, 2])), [1, 10, 100])
    assert_equal(executor.get(plan(dy, indices=indices, out=dy)), [0, 11, 100])
    with pytest.raises(TypeError, match="takes dy and indices"):
        plan(dy)
    with pytest.raises(TypeError, match="takes x, and no indices"):
        ck.plan(ck.pool, dy, 1)(dy, indices=indices)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"op": "absmax"}, ValueError, "op must be one of 'max', 'min', 'sum', 'mean', not 'absmax'"),
        ({"indices": None}, TypeError, "op='max' needs indices"),
        ({"op": "mean"}, ValueError, "indices need op to be 'max' or 'min'"),
        ({"indices": np.zeros((2, 3), "i4")}, TypeError, "indices must be int64.* not int32"),
        ({"indices": np.zeros(6, "i8")}, ValueError, r"indices has shape \(6,\), but dy has shape \(2, 3\)"),
        ({"input_shape": None}, TypeError, "input_shape must be given, or else out"),
        ({"input_shape": (6,)}, ValueError, "input_shape must be the whole shape of x"),
        ({"input_shape": (4, -6)}, ValueError, "input_shape must be at least 0"),
        ({"input_shape": (4, 8)}, ValueError, r"dy has shape \(2, 3\), but .* gives shape \(2, 4\)"),
        ({"input_shape": (1, 6)}, ValueError, "does not fit"),
        ({"out": np.zeros((5, 6))}, ValueError, r"out has shape \(5, 6\), but the result has shape \(4, 6\)"),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=message):
        ck.pool_bwd(np.ones((2, 3)), 2, **{"input_shape": (4, 6), "indices": np.zeros((2, 3), "i8")} | changes)
