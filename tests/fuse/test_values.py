"""A fused function gives what the undecorated one does."""

import collections
import contextlib
import gc
import itertools
import weakref

import numpy as np
import pytest
import scipy.special

import ckarray as ck
import ckarray.epilogue as ep
import ckarray.ndimage as ndi
from ckarray import signal
from ckarray._fuse.promotion import typed
from ckarray._problem import dtypes
from tests.support import FORMS, laid_out, random
from tests.support.fused import check_fused, launches_of, traced

NUMPY_DTYPES = [dtype for dtype in dtypes.KINDS if dtype.type.__module__ == "numpy"]


def whole(*shape, dtype="float32", most=9):
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype(dtype)


def test_on_the_host_it_is_the_function():
    result = object()
    assert ck.fuse(lambda x, y=None: result)(np.ones(2), y=[1]) is result


@pytest.mark.parametrize("name", ["add", "divide", "floor_divide", "power", "maximum", "hypot", "less"])
def test_the_dtypes_are_numpys(name):
    for pair in itertools.product([*NUMPY_DTYPES, 0, 1, 2], NUMPY_DTYPES):
        if dtypes.COMPLEX not in [dtypes.kind(each) for each in pair if isinstance(each, np.dtype)] or name == "add":
            operands = [np.ones(1, each) if isinstance(each, np.dtype) else (True, 1, 1.0)[each] for each in pair]
            assert typed(name, None, *pair)[1] == getattr(np, name)(*operands).dtype, pair


@pytest.mark.parametrize("function", [np.add, lambda x, y: np.stack([x, y]), lambda x, y: np.where(x > 0, x, y)])
def test_narrow_floats_meet_other_dtypes_as_on_numpy(function):
    for pair in itertools.product(dtypes.KINDS, [*dtypes.FLOAT8S, dtypes.BFLOAT16]):
        operands = [np.ones(1, each) for each in pair]
        with contextlib.suppress(TypeError):  # NumPy has no rule
            wanted = function(*operands).dtype
            trace = traced(function, *operands)
            assert trace.tape.entries[trace.results[0]][3] == wanted, pair


def test_float8_overflows_as_on_numpy(device):
    def function(x):
        short, long = x.astype("float8_e4m3fn"), x.astype("float8_e5m2")
        results = short, long, np.maximum(long, 0), long[:8].sum()
        return *(each.astype("float32") for each in results), short[:2] @ short[:2]

    check_fused(device, function, np.array([1, 2, 464, -465, 61439, -61440, -np.inf, 0, np.nan, np.inf], "float32"))


def test_a_number_is_rounded_once(device):
    check_fused(device, lambda x: x * (1 + 2**-11 + 2**-30), np.ones(16, "float16"))


def test_a_list_goes_where_the_arrays_are(device):
    check_fused(device, lambda x: (x * [1, 2, 3], (x + 1) @ (0.5, 0.25, 2)), whole(4, 3))


def test_integers_wrap_and_casts_truncate(device):
    def function(a, b, x):
        return a * a + 100, -b // 3, (a + b) ** 2, abs(a), x.astype("int16"), (x * 9).astype("int32").astype("uint8")

    check_fused(device, function, random(64, "int8"), random(64, "uint32"), 30 * random(64, "float32"))


def test_integers_compare_by_value(device):
    signed, unsigned = np.array([-1, 2**62, 2**62 + 1, 0]), np.array([2**64 - 1, 2**62 + 1, 2**62 + 1, 0], "uint64")
    function = lambda a, b, c: (a < b, b <= a, a == b, c < 1000, c > -1, b == 2**64 - 1)  # noqa: E731
    check_fused(device, function, signed, unsigned, random(4, "uint8"))


def test_numpy_scalars_widen_and_python_numbers_do_not(device):
    function = lambda x: (x * 0.1, x * np.float64(0.1), x + np.array(3, "int32"), np.float32(2) / x, x * 1j)  # noqa: E731
    check_fused(device, function, random(16, "float16"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_floats_are_rounded_at_each_step_and_summed_in_float32(device, dtype):
    x = random((3, 4096), dtype)
    found = ck.fuse(lambda x: (x * x + x, abs(x).sum(1)))(device.put(x))
    np.testing.assert_array_equal(device.get(found[0]), x * x + x, strict=True)
    np.testing.assert_array_equal(device.get(found[1]), abs(x).astype("f8").sum(1).astype(dtype), strict=True)


def test_scipys_ufuncs_keep_their_own_dtypes(device):
    function = lambda n: (scipy.special.erf(n), scipy.special.expit(n), ep.erf(n), np.fabs(n))  # noqa: E731
    check_fused(device, function, whole(8, dtype="int32", most=2), tolerance=1e-6)


def test_a_value_has_the_same_bits_at_every_use(device):
    """One kernel finds the maximum, and another computes the product again, where a multiply-add would fit."""

    def function(x, y):
        value = x * y + 1
        return value == value.max(1, keepdims=True), x * y - (x * y).min()

    assert check_fused(device, function, random((40, 32), "f4"), random(32, "f4"))[0].any(1).all()


@pytest.mark.parametrize("form", FORMS)
def test_any_view(device, form):
    x = laid_out(whole(6, 8), form)
    check_fused(device, lambda x: (x + 1, x.sum(0)), x)


def test_views_of_what_it_computes(device):
    def function(x):
        y = x * 2
        return y[1:] - y[:-1], y.T.reshape(-1), y[None, ::-2, 3], y.mT, x, x[..., 0], y.reshape(2, -1), y, y

    check_fused(device, function, whole(6, 4))


def test_joins(device):
    def function(x, n):
        return np.stack([x, x * 2, np.zeros_like(x)], -1), np.concatenate([n[:1], x.sum(0)[None], n], 0)

    check_fused(device, function, whole(4, 8), whole(4, 8, dtype="int8"))


def test_numbers_may_be_stacked_and_clipped(device):
    check_fused(device, lambda x: (np.stack([x[0], 1, np.float32(2)]), np.clip(3, x, 4)), whole(4))


def test_empty_arrays(device):
    def function(x):
        return x + 1, x.sum(0), x.sum(1), x.T @ x, x.any(0), x.all(0), np.concatenate([x, x.sum(0)[None]])

    check_fused(device, function, np.zeros((0, 4), "float32"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_empty_values_in_between(device):
    def function(x):
        return x.mean(0), np.exp(x.T @ x) @ x.T, (x @ x.T).sum(), ndi.uniform_filter(x * x, 3).sum(0), np.sort(x.T)

    check_fused(device, function, np.zeros((0, 3), "float32"))


@pytest.mark.parametrize(("shape", "axis"), [((9000, 4), 0), ((4, 9000), 1), ((3, 5, 8), (0, 2)), ((36000,), None)])
def test_sums_in_one_part_or_many(device, shape, axis):
    check_fused(device, lambda x: (x * x).sum(axis), whole(*shape))


@pytest.mark.parametrize(("shape", "axis"), [((9000, 4), 0), ((4, 9000), 1), ((50, 60), None)])
@pytest.mark.parametrize("name", ["argmin", "argmax"])
def test_the_first_of_equals_wins_and_nan_before_it(device, shape, axis, name):
    x = whole(*shape, most=2)
    check_fused(device, lambda x: getattr(x.T, name)(axis), x.T)
    x.flat[[2001, 2999]] = np.nan
    check_fused(device, lambda x: (getattr(x.T, name)(axis), getattr(x.T, name[3:])(axis)), x.T)


def test_a_variance_is_stable_under_an_offset(device):
    x = 1e4 + random((2, 9000), "float32")
    found = ck.fuse(lambda x: (x.var(1), x.std(1, ddof=1), x[:, :2].var(1, ddof=2)))(device.put(x))
    wanted = x.astype("f8").var(1), x.astype("f8").std(1, ddof=1), np.full(2, np.inf)
    np.testing.assert_allclose([*map(device.get, found)], wanted, 1e-5)


@pytest.mark.parametrize("shape", [(3, 7), (3, 3000), (700, 7), (200, 150)])
def test_sorts_are_stable_with_nan_last(device, shape):
    x = whole(*shape, most=2)
    x[0, 1:], x[1, ::3], x[2, 3] = np.nan, -0.0, -np.inf

    def function(x):
        return np.sort(x, kind="stable")[:, :7], x.argsort(kind="stable")[..., 1:7]

    values, _ = check_fused(device, function, x)
    np.testing.assert_array_equal(np.signbit(values), np.signbit(function(x)[0]))


@pytest.mark.parametrize("columns", [33, 257, 2100])
def test_a_short_sort_keeps_the_greatest_integers(device, columns):
    x = np.full(columns, 255, "uint8")
    x[5::90] = 3
    check_fused(device, lambda x: (np.sort(x)[:32], x.argsort(kind="stable")[:32]), x)


@pytest.mark.parametrize("shape", [(61, 253), (2, 45, 244)])
def test_transposed_arrays_are_read_in_patches(device, shape):
    x, y = whole(*shape), np.asfortranarray(random(shape, "float32"))
    assert "in patches" in launches_of(np.subtract, x, y)[0].summary
    check_fused(device, lambda x, y: x - y, x, y)


@pytest.mark.parametrize("dtype", ["int8", "uint64", "bool"])
def test_products_of_integers_wrap(device, dtype):
    a, b = (
        random(shape, dtype).astype(dtype) != 0 if dtype == "bool" else random(shape, dtype)
        for shape in ((5, 3), (3, 4))
    )
    check_fused(device, lambda a, b: (a @ b, (a @ b) @ b[0]), a, b)


def test_calls_keep_their_own_rules(device):
    def function(x, w):
        saturated = ck.gemm(
            x, w, ds=[9.0, w[0]], epilogue=lambda acc, scale, bias: acc * scale + bias, out_dtype="int8"
        )
        peaks, where = ck.pool(x * 2, 2, return_indices=True)
        return saturated + 100, peaks + 1, where, ck.convolve(x, [0.5, 1], axes=1) * 3

    check_fused(device, function, whole(6, 4), whole(4, 4))


def test_a_layer_takes_the_work_that_follows_it(device):
    def function(x, w, bias):
        return np.maximum(ck.grouped_conv(x, w, padding=1, groups=2, layout="channels_first") + bias[:, None, None], 0)

    check_fused(device, function, whole(2, 4, 5, 6), whole(6, 2, 3, 3), whole(6))


def test_an_integer_filter_is_cut_on_each_axis_whatever_follows(device):
    check_fused(device, lambda x: ndi.gaussian_filter(x, 1) * 2, random((12, 16), "uint8"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ~ndi.binary_opening(x > -7, iterations=2),
        lambda x: signal.savgol_filter(x, 5, 2, axis=0) * 2,
        lambda x: signal.resample_poly(x, 3, 2, padtype="mean") + 1,
    ],
)
def test_scipys_functions_that_take_several_steps(device, function):
    check_fused(device, function, whole(12, 16), tolerance=1e-5)


def test_a_footprint_may_be_an_argument(device):
    function = lambda x, shape: x - ndi.minimum_filter(x, footprint=shape)  # noqa: E731
    check_fused(device, function, whole(8, 9), np.tri(3, dtype=bool))
    check_fused(device, function, whole(8, 9), np.tri(3, dtype=bool).T)


def test_what_it_closes_over_counts_at_each_call(device):
    state = {"scale": 2.0, "bias": device.put(np.ones(4, "float32"))}
    function, x = (
        ck.fuse(lambda x, shift: x * state["scale"] + state["bias"] + shift),
        device.put(np.ones(4, "float32")),
    )
    assert device.get(function(x, 0.0))[0] == 3
    state |= {"scale": 5.0, "bias": device.put(np.full(4, 10, "float32"))}
    assert device.get(function(x, shift=100.0))[0] == 115


def test_arguments_in_containers_nested_functions_and_named_results(device):
    Pair = collections.namedtuple("Pair", "low high")
    inner = ck.fuse(lambda x: x * 2)
    function = ck.fuse(lambda arrays, *, more: Pair(inner(arrays[0]), inner(more["x"]) + arrays[1]))
    x = device.put(whole(4))
    found = function([x, x], more={"x": x})
    np.testing.assert_array_equal([device.get(found.low), device.get(found.high)], [2 * whole(4), 3 * whole(4)])
    assert ck.plan(ck.fuse(lambda pair: pair.low + pair.high), found).kernels == ("elementwise",)


def test_a_method_can_be_fused_and_planned(device):
    class Doubler:
        factor = 2
        apply = ck.fuse(lambda self, x: x * self.factor)

    x = device.put(whole(4))
    np.testing.assert_array_equal(device.get(ck.plan(Doubler().apply, x)(x)), 2 * whole(4))


def test_every_array_is_freed_with_no_help_from_the_collector(device):
    def function(x):
        y = x * arrays[1]
        y += y[::-1]
        return y

    arrays = [device.put(whole(8)), device.put(whole(8))]
    gc.disable()
    try:
        plan = ck.plan(ck.fuse(function), arrays[0])
        arrays += plan(arrays[0]), ck.fuse(function)(arrays[0])
        references = [*map(weakref.ref, arrays)]
        arrays.clear()
        assert all(reference() is None for reference in references)
    finally:
        gc.enable()


def test_work_in_place_is_seen_under_every_name(device):
    def function(x):
        total = same = x * 2
        before = total + 0
        total += x
        total /= 2
        view = (x * 3).reshape(2, 4)[::-1]
        view -= 1
        return same, before, view

    check_fused(device, function, whole(8))


def test_cupys_own_functions(cp):
    def function(x):
        joined = cp.stack([cp.sum(x, 0), cp.max(x, 1)]), cp.concatenate([cp.zeros_like(x), cp.ones_like(x)])
        ordered = cp.sort(x)[:, :3], cp.argsort(x)[:, :3], cp.argmin(cp.where(x > 0.5, x, 2), 1)
        products = cp.matmul(cp.transpose(x), cp.exp(x)), cp.eye(64, dtype="f4") @ x, cp.ones(64) + x, cp.real(x * 1j)
        joined += cp.ravel(x), cp.copy(x), cp.astype(x, "f8") / cp.size(x), cp.concat([x, x])
        return *joined, *ordered, *products, cp.any(x > 0.5), cp.var(x), cp.clip(cp.reshape(x, -1), 0.2, 0.3)

    x, stack = cp.asarray(random((64, 64), "float32")), cp.stack
    for found, wanted in zip(ck.fuse(function)(x), function(x), strict=True):
        np.testing.assert_allclose(found.get(), wanted.get(), 1e-4, 1e-4, strict=True)
    assert cp.stack is stack


def test_a_plan_can_be_captured_in_a_graph(cp):
    function = ck.fuse(lambda x: ndi.gaussian_filter(x - x.mean(), 1).max(0))
    x = cp.asarray(random((200, 300), "float32"))
    with cp.cuda.Stream(non_blocking=True) as stream:
        plan = ck.plan(function, x)
        stream.begin_capture()
        with pytest.raises(TypeError, match=r"ckarray\.plan"):
            function(x)
        result = plan(x)
        graph = stream.end_capture()
        x *= 3
        graph.launch(stream)
        np.testing.assert_array_equal(result.get(), function(x).get())
