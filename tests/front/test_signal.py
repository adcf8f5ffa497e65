"""`convolve`, `correlate` and their separable forms: their values on every executor, and what they refuse."""

import functools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage, signal

import ckarray as ck
from ckarray import reference
from ckarray._cpu import blocks, filters
from ckarray._front import calls
from tests.support import BOUNDARIES, FORMS, assert_equal, check, for_executor, laid_out, random, strategies
from tests.support.executors import NumpyExecutor
from tests.support.sampling import examples
from tests.support.strategies import MODES, filterings

SEPARABLE = {ck.convolve: ck.convolve_separable, ck.correlate: ck.correlate_separable}
both = pytest.mark.parametrize("function", SEPARABLE, ids=lambda function: function.__name__)


def outer(ws):
    return functools.reduce(np.multiply.outer, ws)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@both
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.slow
def test_any_call(executor, function, rank):
    strategies.explore(executor, function, filterings(rank, separable=False), many=100, few=3)


@both
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.slow
def test_any_separable_call(executor, function, rank):
    strategies.explore(executor, SEPARABLE[function], filterings(rank, separable=True), many=60, few=2)


@both
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("lengths", "taps"), [((23,), (4,)), ((23,), (5,)), ((9, 11), (4, 3)), ((5, 6, 7), (3, 2, 2))])
def test_modes_are_those_of_scipy_signal(executor, function, mode, lengths, taps):
    x, w = random(lengths, "f8"), random(taps, "f8")
    expected = getattr(signal, function.__name__)(x, w, mode, method="direct")
    assert_allclose(check(executor, function, x, w, mode, form=None), expected, rtol=0, atol=1e-13)


@both
@pytest.mark.parametrize("mode", ["full", "same"])
@pytest.mark.parametrize("lengths", [(1, 1), (2, 2), (3, 11), (9, 2)])
def test_a_filter_longer_than_x_is_centred_as_in_scipy(executor, function, mode, lengths):
    x, w = random(lengths, "f8"), random((4, 3), "f8")
    expected = getattr(signal, function.__name__)(x, w, mode, method="direct")
    assert_allclose(check(executor, function, x, w, mode, form=None), expected, rtol=0, atol=1e-13)


@both
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_boundaries_are_those_of_scipy_ndimage(executor, function, boundary):
    x, w = random((9, 11), "f8"), random((4, 3), "f8")
    origin = (-1, 0) if function is ck.convolve else 0  # ndimage.convolve centres an even filter one further on
    expected = getattr(ndimage, function.__name__)(x, w, mode=boundary, cval=2.5, origin=origin)
    got = check(executor, function, x, w, "same", boundary=boundary, cval=2.5, form=None)
    assert_allclose(got, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("mode", MODES)
def test_stride_slices_and_dilation_spreads_the_taps(executor, mode):
    x, w, spread = random((17, 20), "f8"), random((4, 3), "f8"), np.zeros((10, 5))
    spread[::3, ::2] = w
    got = check(executor, ck.convolve, x, w, mode, stride=(2, 3), dilation=(3, 2))
    assert_allclose(got, signal.convolve(x, spread, mode, method="direct")[::2, ::3], rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "axes", "shape"),
    [
        ((3, 20), (5,), -1, (3, 20)),
        ((20, 3), (5,), 0, (20, 3)),
        ((3, 20), (3, 5), -1, (3, 20)),
        ((3, 1, 20), (4, 5), -1, (3, 4, 20)),
        ((1, 1, 20), (2, 4, 5), -1, (2, 4, 20)),
        ((20, 1), (5, 4), 0, (20, 4)),
        ((8, 2, 9), (3, 3), (0, 2), (8, 2, 9)),
        ((2, 8, 2, 9), (1, 3, 1, 3), None, (2, 8, 2, 9)),
        ((1, 20), (0, 5), -1, (0, 20)),
    ],
)
def test_batches_banks_and_a_filter_per_sample(executor, x_shape, w_shape, axes, shape):
    assert check(executor, ck.convolve, random(x_shape, "f4"), random(w_shape, "f4"), "same", axes=axes).shape == shape


def test_a_bank_is_each_filter_in_turn(executor):
    x, bank = random((3, 20), "f4"), random((4, 5), "f4")
    expected = [[np.convolve(row, w, "same") for w in bank] for row in x]
    assert_allclose(check(executor, ck.convolve, x[:, None], bank, "same", axes=-1), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("taps", [(1, 1, 1, 1, 1), (1, 2, 1, 3, 2)])
def test_axes_of_one_tap_are_beyond_the_limit_even_with_a_stride(executor, taps):
    x, ws = random((3, 4, 5, 4, 3), "f4"), [random(count, "f4", seed) for seed, count in enumerate(taps)]
    check(executor, ck.convolve, x, outer(ws), stride=2)
    check(executor, ck.convolve_separable, x, ws, stride=2)


@both
@pytest.mark.parametrize(("x_dtype", "w_dtype"), [("c8", "c8"), ("f4", "c8"), ("c16", "f8")])
def test_complex(executor, function, x_dtype, w_dtype):
    x, w = random(30, x_dtype), random(4, w_dtype)
    expected = getattr(signal, function.__name__)(x.astype("c16"), w, "valid")
    assert_allclose(check(executor, function, x, w, cval=1 - 2j)[3:-3], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("x_dtype", "w", "dtype"),
    [
        ("u1", [[1, 2, 1]] * 3, "i4"),
        ("u1", [[1, 0, -1]] * 3, "i8"),
        ("u1", ones(3, 3) / 9, "f4"),
        ("i2", [[0.25, 0.5, 0.25]] * 3, "f8"),
        ("u2", ones(3, 3, dtype="i1"), "i8"),
        ("?", ones(3, 3, dtype="?"), "i4"),
    ],
)
def test_integer_images(executor, x_dtype, w, dtype):
    assert check(executor, ck.convolve, random((9, 11), x_dtype), w, "same", cval=-7, form=None).dtype == dtype


def test_integer_sums_allow_for_cval_and_for_every_factor(executor):
    x, w = np.full((3, 3), 255, "u1"), np.full(3, 255, "u1")
    assert check(executor, ck.convolve, x, w, axes=1, cval=2**24 + 1, form=None)[0, 0] == 255 * (2**25 + 2 + 255)
    assert check(executor, ck.convolve_separable, x, [w, w], "valid", form=None).dtype == np.int32
    x, w = np.full((12, 12), 255, "u1"), np.full(12, 255, "u1")
    assert_equal(check(executor, ck.convolve_separable, x, [w, w], "valid", form=None), 144 * 255**3)


def test_cval_is_not_rounded_to_the_dtype_of_x(executor):
    got = check(executor, ck.convolve, ones(2, dtype="f2"), ones(2, dtype="f2"), cval=1e5, out_dtype="f4")
    assert_equal(got, [100001, 2, 100001])


@both
@pytest.mark.parametrize("boundary", ["constant", ("reflect", "constant")])
@pytest.mark.parametrize("mode", MODES)
def test_separable_is_the_outer_product(executor, function, mode, boundary):
    x, ws = random((9, 11), "f8"), [random(4, "c16"), random(3, "f8")]
    expected = getattr(reference, function.__name__)(x, outer(ws), mode, boundary=boundary, cval=1.5)
    got = check(executor, SEPARABLE[function], x, ws, mode, boundary=boundary, cval=1.5)
    assert_allclose(got, expected, rtol=0, atol=1e-13)


def test_a_separable_gaussian_is_that_of_ndimage(executor):
    x, w = random((9, 10, 11), "f4"), signal.windows.gaussian(7, 1.0)
    got = check(executor, ck.convolve_separable, x, [(w / w.sum()).tolist()] * 3, "same", boundary="reflect")
    assert got.dtype == np.float32
    assert_allclose(got, ndimage.gaussian_filter(x, 1.0, radius=3), rtol=0, atol=1e-6)


def test_a_factor_of_one_tap_scales_the_sum_before_the_epilogue(executor):
    x, ws = random((4, 11), "f4"), [random(1, "c8"), random(3, "f4")]
    check(
        executor,
        ck.correlate_separable,
        x,
        ws,
        cval=2,
        ds=[random((4, 1), "f4"), 3],
        epilogue=lambda a, d, s: abs(a + d) * s,
    )


@pytest.mark.parametrize("form", FORMS)
def test_any_view(executor, form):
    x, w = laid_out(random((2, 9, 11), "f4"), form), laid_out(random((3, 3), "f4"), form)
    check(executor, ck.convolve, x, w, "same", axes=(1, 2), form=form)
    check(executor, ck.convolve_separable, x, [w[0], w[:, 1]], "same", axes=(1, 2), form=form)


def test_epilogues(executor):
    x, bank = random((1, 30), "f4"), random((3, 4), "c8")
    power = check(
        executor, ck.convolve, x, bank, axes=1, ds=[random((3, 1), "f4")], epilogue=lambda a, g: g * abs(a) ** 2
    )
    assert power.dtype == np.float32
    check(executor, ck.correlate_separable, random((9, 11), "f4"), [[1, 2, 1]] * 2, out=ones(11, 13), store="add")


@pytest.mark.parametrize(("function", "w"), [(ck.convolve, [[1, 2, 1]] * 3), (ck.convolve_separable, [[1, 2, 1]] * 2)])
def test_in_place(executor, function, w):
    x = executor.put(random((40, 70), "f4"))
    reference.check(function, x, w, "same", out=x)


@pytest.mark.parametrize(("mode", "shape"), [("full", (2, 4)), ("same", (0, 4))])
def test_an_empty_axis(executor, mode, shape):
    assert check(executor, ck.convolve, ones(0, 4), ones(3, 1), mode, cval=2).shape == shape
    assert check(executor, ck.convolve_separable, ones(0, 4), [ones(3), ones(1)], mode, cval=2).shape == shape
    assert check(executor, ck.convolve, ones(0, 4), ones(1, 3), mode, boundary="wrap").shape[0] == 0


@pytest.mark.parametrize(
    ("function", "x", "w", "options", "expected"),
    [
        (ck.convolve, np.float32([1, 2, 3, 4])[::-1], [1, 10], {}, [4, 43, 32, 21, 10]),
        (ck.correlate, np.float32([1, 2, 3, 4]), [1, 10], {"mode": "same"}, [10, 21, 32, 43]),
        (ck.convolve, np.float32([1, 2, 3, 4]), [1, 10], {"mode": "same"}, [1, 12, 23, 34]),
        (ck.correlate, np.float32([1, 2]), [1] * 7, {"mode": "same", "boundary": "reflect"}, [11, 10]),
        (ck.correlate, np.uint16([40000, 40000]), np.uint8([1, 1]), {"mode": "valid"}, [80000]),
        (ck.correlate, np.float32([1e20, 1, 1, 1, 1]), [1, 1], {"mode": "valid"}, np.float32([1e20, 2, 2, 2])),
        (ck.correlate, np.float64([1e30, 0]), [1e-30, 1], {"mode": "valid"}, [1e30 * 1e-30]),
    ],
)
def test_known_values(executor, function, x, w, options, expected):
    assert_equal(check(executor, function, x, w, **options), expected)


def test_a_strided_out(executor):
    out = executor.put(np.full((2, 4), -1, "f4"))
    ck.correlate(executor.put(np.arange(1, 10, dtype="f4").reshape(3, 3)), [[1, 1]] * 2, "valid", out=out[:, :2])
    assert_equal(executor.get(out), [[12, 16, -1, -1], [24, 28, -1, -1]])


@pytest.mark.parametrize("method", [None, "direct", "fft", "auto"])
def test_same_keeps_a_bank(executor, method):
    got = check(
        executor, ck.convolve, np.float32([[1, 2, 3, 4]]), [[1, 1, 1], [1, 0, -1]], "same", axes=-1, method=method
    )
    assert_allclose(got, [[3, 6, 9, 7], [2, 2, 2, -3]], rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*method=")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_value_stays_within_the_reach_of_the_filter(executor, bad):
    x = random(for_executor(executor, emulator=3000, otherwise=50_000), "f4")
    x[1500] = bad
    got = check(executor, ck.convolve, x, random(501, "f4"))
    assert_equal(np.flatnonzero(~np.isfinite(got)), np.arange(1500, 2001))


def test_more_samples_than_a_grid_has_rows(executor):
    x = random((70_000, 3), "f4")
    assert_equal(executor.get(ck.convolve(executor.put(x), [1, 1], "valid", axes=1)), x[:, 1:] + x[:, :-1])


@settings(max_examples=examples(150))
@given(
    st.sampled_from([64, 512, 4096]),
    st.integers(1, 3).flatmap(lambda rank: filterings(rank, separable=False)),
    st.booleans(),
)
@pytest.mark.slow
def test_block_edges_on_the_cpu(block_bytes, call, with_nan):
    (x, w, mode), options = call
    if with_nan and x.size and x.dtype.kind in "fc":
        x = x.copy()
        x.flat[x.size // 3] = np.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", block_bytes)
        patch.setattr(calls, "_jobs", {})  # a cached job would keep the blocks that it was made with
        patch.setattr(filters, "_FILTER_OUTPUTS", 2)
        patch.setattr(filters, "route", filters.route.__wrapped__)
        check(NumpyExecutor(), ck.correlate, x, w, mode, **options)


@pytest.mark.parametrize("dtype", ["f4", "c16", "u1", "i4", "i8"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((200_000,), (5,), {}),
        ((1500,), (200,), {}),
        ((6000,), (2500,), {"boundary": "mirror"}),
        ((5000, 3), (41, 1), {"stride": (3, 1), "cval": 2}),
        ((120, 130), (9, 8), {"boundary": "wrap", "dilation": (1, 3)}),
        ((2, 1, 5000), (2, 3, 20), {"axes": 2, "boundary": "nearest"}),
        ((20, 21, 22), (3, 4, 5), {"boundary": "reflect"}),
    ],
)
def test_long_runs_on_the_cpu(x_shape, w_shape, options, dtype):
    x, w = random(x_shape, dtype), random(w_shape, "i1" if dtype == "i4" else dtype)
    reference.check(ck.correlate, x, w, "same", method="direct", **options)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride"),
    [((10**8,), (501,), 100), ((4000, 4000), (31, 31), 8), ((40, 40, 4000), (30, 30, 2), 1), ((10**6,), (999_900,), 1)],
)
def test_memory_is_bounded_on_the_cpu(x_shape, w_shape, stride):
    x, w = (np.broadcast_to(np.float32(1), shape) for shape in (x_shape, w_shape))
    tracemalloc.start()
    try:
        result = ck.convolve(x, w, "valid", stride=stride, method="direct")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - result.nbytes < 64 << 20
    assert_equal(result, w.size)


def test_plans(executor):
    x, ws = executor.put(random((9, 11), "f4")), [executor.put(random(3, "f4", seed)) for seed in range(4)]
    whole, separable = ck.plan(ck.convolve, x, ws[0], axes=1), ck.plan(ck.convolve_separable, x, ws[:2])
    assert_equal(executor.get(whole(x, ws[1])), executor.get(ck.convolve(x, ws[1], axes=1)))
    assert_equal(executor.get(separable(x, ws[2:])), executor.get(ck.convolve_separable(x, ws[2:])))
    with pytest.raises(TypeError, match="takes x and the list ws"):
        separable(x, *ws[2:])
    with pytest.raises(TypeError, match=r"takes x and ws\[0\] and ws\[1\]"):
        separable(x, ws)
    with pytest.raises(ValueError, match=r"ws\[1\] has shape \(2,\)"):
        separable(x, [ws[0], ws[1][:2]])


def test_the_rows_of_an_array_are_filters():
    assert_equal(ck.convolve_separable([[1]], np.array([[1, 2], [1, 10]])), [[1, 10], [2, 20]])


@pytest.mark.parametrize(("method", "error"), [("direct", 1e-3), ("auto", 1e3)])
def test_only_an_fft_may_err_by_the_largest_value(method, error):
    x, w = np.float32([1e6, 0, 0, 1, 1]), np.float32([1, 1])

    def off_by(amount):
        return functools.wraps(ck.convolve)(lambda *args, **_: ck.convolve(*args) + np.float32([0] * 5 + [amount]))

    reference.check(off_by(error / 1e4), x, w, method=method)
    with pytest.raises(AssertionError, match=r"worst is at \(5,\)"):
        reference.check(off_by(error), x, w, method=method)


INTEGERS = {"x": ones(6, 7, dtype="u1"), "w": ones(3, 3, dtype="u1")}
REFUSED = [
    ({"mode": "reflect"}, ValueError, "mode must be one of 'full', 'same', 'valid', not 'reflect'"),
    ({"mode": 1}, TypeError, "mode must be one of"),
    ({"mode": "valid", "dilation": 3}, ValueError, r"'valid' .* spans \(7, 7\) .* lengths \(6, 7\)"),
    ({"axes": (1, 0)}, ValueError, "axes must be ascending"),
    ({"axes": (0, -2)}, ValueError, "axes must be ascending"),
    ({"axes": (0, 2)}, ValueError, r"axes .* shape \(6, 7\)"),
    ({"axes": ()}, ValueError, "axes must be"),
    ({"axes": 0.0}, TypeError, "axes must be an integer"),
    ({"x": ones(), "w": ones()}, ValueError, "x must have at least one axis"),
    ({"x": ones(2, 2, 2, 2), "w": ones(2, 2, 2, 2)}, ValueError, "4 axes are filtered, and the limit is 3"),
    ({"boundary": "symm"}, ValueError, "boundary must be one of"),
    ({"boundary": ["wrap"]}, ValueError, "boundary must be one value, or one for each of the 2 axes"),
    ({"boundary": "wrap", "x": ones(0, 7)}, ValueError, "nothing to repeat"),
    ({"stride": 0}, ValueError, "stride must be at least 1"),
    ({"dilation": (1, 1, 1)}, ValueError, "dilation must be one value"),
    ({"dilation": 2**40}, ValueError, "spans .* the limit"),
    ({"cval": 1j}, TypeError, "cval must be real.*float32"),
    ({"cval": 1j, "mode": "valid"}, TypeError, "cval must be real"),
    ({"cval": 1e300}, ValueError, "cval .* range of float32"),
    ({"cval": None}, TypeError, "cval must be a .* number, not NoneType"),
    ({"cval": ones(1)}, TypeError, "cval must be a .* number, not ndarray"),
    ({"cval": 0.5, **INTEGERS}, TypeError, "cval must be whole.*int32"),
    ({"cval": np.nan, **INTEGERS}, TypeError, "cval must be whole"),
    ({"cval": 2**63, **INTEGERS}, ValueError, "cval .* range of int64"),
    (INTEGERS | {"x": ones(6, 7, dtype="u8")}, TypeError, "uint64 to int64"),
    ({"out": ones(6, 7)}, ValueError, r"the result has shape \(8, 9\)"),
    ({"ds": [ones(7)], "epilogue": np.add}, ValueError, r"ds\[0\] has shape \(7,\)"),
    ({"precision": "high"}, ValueError, "precision must be one of"),
    ({"k_batch": 0}, ValueError, "k_batch must be at least 1"),
]


@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.parametrize(("changes", "error", "message"), REFUSED)
def test_refusals(changes, error, message, separable):
    options = {"x": ones(6, 7), "w": ones(3, 3)} | changes
    x, w = options.pop("x"), options.pop("w")
    function, w = (ck.convolve_separable, [ones(n, dtype=w.dtype) for n in w.shape]) if separable else (ck.convolve, w)
    with pytest.raises(error, match=message):
        function(x, w, **options)


@pytest.mark.parametrize(
    ("function", "w", "options", "error", "message"),
    [
        (ck.correlate, ones(3), {}, ValueError, r"w has shape \(3,\), but without axes .* axes=-1"),
        (ck.correlate, ones(2, 3, 3), {"axes": (0, 1)}, ValueError, r"more axes than x.*x\[None\]"),
        (ck.correlate, ones(4, 3), {"axes": 1}, ValueError, "do not broadcast on axis 0"),
        (ck.correlate, ones(0, 3), {}, ValueError, "at least one tap"),
        (ck.correlate, ones(3, 3), {"method": "fast"}, ValueError, "method must be one of"),
        (ck.correlate_separable, ones(3), {}, TypeError, r"ws must be a list .* shape \(3,\)"),
        (ck.correlate_separable, [1, 2], {}, ValueError, r"ws\[0\] must be a 1-D filter"),
        (ck.correlate_separable, [ones(3), ones(0)], {}, ValueError, r"ws\[1\] .* at least one tap"),
        (ck.correlate_separable, [ones(3)], {}, ValueError, r"ws has 1 filters.* axes \(0, 1\)"),
        (ck.correlate_separable, [], {}, ValueError, "ws has 0 filters"),
        (ck.correlate_separable, [ones(3)] * 2, {"method": "fft"}, TypeError, "method"),
    ],
)
def test_refused_filters(function, w, options, error, message):
    with pytest.raises(error, match=message):
        function(ones(6, 7), w, **options)
