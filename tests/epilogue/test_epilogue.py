"""The epilogue's typing rules, and the tracer."""

import functools
import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import ckarray as ck
import ckarray.epilogue as ep
from ckarray import reference
from ckarray._front import devices
from ckarray.epilogue._trace import trace
from ckarray.epilogue._vocabulary import ALIASES, OPERATIONS
from tests.support.epilogues import fused
from tests.support.families import schedule


def on_host(acc, epilogue, *ds, **options):
    acc = np.asarray(acc)
    return ck.gemm(acc[..., None], np.ones(1, acc.dtype), ds=ds, epilogue=epilogue, **options)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda x: (1 + x) * (2 - x) / (3 * x) - 4 / x + (+x) - (-x),
        lambda x: x**2 + x**3 + x**4 + x**5 + x**-1 + x**0 + x**1 + abs(x) ** 0.5 + abs(x) ** 1.5 + 2**x,
        lambda x: np.float32(2) * x + ml_dtypes.bfloat16(2) * x - np.int64(3) + np.True_ * x,
        lambda x: np.where(np.float64(0) < x, np.exp(x), np.maximum(x, -1)) + np.pow(x, 2) + np.true_divide(1, x),
        lambda x: np.clip(x, 0, 1) + np.clip(x, a_min=0, a_max=None) + np.clip(x, max=1) + x.clip(-1),
        lambda x: np.fabs(x) + np.absolute(x) + special.erf(x) + special.expit(x) + ep.sqrt(2) * x,
        lambda x: np.logical_and(x > 0, np.logical_not(x > 1)) | (np.True_ & (x < -1)) | (False | (x == 3)),
        lambda x: x // 2 + 7 // x + x % -2 + 7 % x + np.mod(x, 2) + np.floor_divide(1, x) + np.hypot(x, 1),
        lambda x: np.log2(abs(x)) + np.log10(abs(x)) * np.sign(x) + np.isfinite(x) + np.isinf(x),
        lambda x: (x + 1j).conj().imag + (x * 1j).real + np.angle(x + 1j) + np.conj(x),
    ],
)
def test_spellings_mean_what_they_do_on_arrays(epilogue):
    x = np.array([-2.5, -0.5, 0.75, 3])
    assert_allclose(on_host(x, epilogue), epilogue(x), rtol=1e-14, strict=True)


@pytest.mark.parametrize(
    ("operands", "epilogue", "d", "dtype"),
    [
        ("float16", ep.add, np.ones(1), "float16"),
        ("float16", ep.add, 1j, "complex64"),
        ("float32", ep.add, np.complex128(1j), "complex64"),
        ("float32", ep.add, np.ones(1, "complex128"), "complex128"),
        ("float32", operator.gt, 0, "bool"),
        ("float32", lambda acc, d: (acc > 0) * d, 2, "float32"),
        ("float32", lambda acc, d: d, np.ones(1, "int8"), "float32"),
        ("int8", ep.add, np.int64(1), "int32"),
        ("int8", ep.add, np.ones(1, "int64"), "int32"),
        ("int8", ep.add, np.float64(0.5), "float32"),
        ("int8", ep.add, np.ones(1, "float16"), "float32"),
        ("int8", ep.add, np.ones(1, "float64"), "float64"),
        ("int8", ep.divide, 2, "float32"),
        ("int8", ep.power, -1, "int64"),
        ("int8", ep.multiply, 2, "int64"),
        ("int8", lambda acc, d: acc**2 - d, 2, "int64"),
        ("int8", lambda acc, d: (acc > 0) * d, 2, "int64"),
        ("int8", lambda acc, d: acc * acc * d, 0.5, "float32"),
        ("int8", lambda acc, d: acc * acc > d, 2, "bool"),
        ("int8", lambda acc, d: ep.where(acc * d > 1, acc, 0), 0.5, "int32"),
        ("int8", lambda acc, d: abs(-acc // d) % d + ep.sign(acc), 2, "int32"),
        ("int8", operator.floordiv, 2.0, "float32"),
        ("int8", ep.hypot, 2, "float32"),
        ("complex64", lambda acc, d: np.isfinite(acc), 0, "bool"),
        ("int8", lambda acc, d: acc**-1, 0, "float32"),
        ("int16", ep.divide, 2, "float64"),
        ("int16", ep.add, 1j, "complex128"),
        ("complex64", lambda acc, d: abs(acc) + d, 1.0, "float32"),
        ("complex128", lambda acc, d: acc.imag, 1, "float64"),
    ],
)
def test_result_dtype(operands, epilogue, d, dtype):
    assert on_host(np.ones(2, operands), epilogue, d).dtype == dtype


def test_a_square_of_an_int32_sum_does_not_wrap(executor):
    x, taps = executor.put(np.full(225, 255, np.uint8)), [1] * 225
    for options, dtype in [({}, "int64"), ({"out_dtype": "f8"}, "float64")]:
        got = executor.get(reference.check(ck.convolve, x, taps, "valid", epilogue=np.square, **options))
        assert_array_equal(got, np.array([3291890625], dtype), strict=True)


MOST, LEAST = 2**31 - 1, -(2**31)


@pytest.mark.parametrize(
    ("epilogue", "options", "expected"),
    [
        (ep.add, {}, np.int32([MOST, LEAST])),
        (lambda acc, d: (acc + d) // 2, {}, np.int32([2**30 + 49, -(2**30) - 50])),
        (lambda acc, d: (acc + d) * 0.5, {}, np.float32([2**30, -(2**30)])),
        (lambda acc, d: acc + d > 0, {}, np.array([True, False])),
        (lambda acc, d: abs(d) - 1, {}, np.int32([MOST - 1, MOST])),
        (lambda acc, d: d // -1 % 1000, {}, np.int32([353, 648])),
        (lambda acc, d: d % (d // d - 2) + d % (d - d), {}, np.int32([0, 0])),
        (lambda acc, d: acc + 2**40, {"out_dtype": "int64"}, np.int64([2**40 + 100, 2**40 - 100])),
        (ep.multiply, {}, np.int64([100 * MOST, -100 * LEAST])),
        (ep.multiply, {"out_dtype": "int32"}, np.int32([MOST, MOST])),
        (lambda acc, d: d * 2**20, {"out_dtype": "int8"}, np.int8([127, -128])),
        (lambda acc, d: d * 4, {"out_dtype": "uint32"}, np.uint32([2**32 - 1, 0])),
    ],
)
def test_integers_do_not_wrap_and_stores_saturate(executor, epilogue, options, expected):
    a, b, d = map(executor.put, (np.int8([[100], [-100]]), np.int8([1]), np.int32([MOST, LEAST])))
    got = reference.check(ck.gemm, a, b, ds=[d], epilogue=epilogue, **options)
    assert_array_equal(executor.get(got), expected, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "uint32"])
@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, p, q, wide: p + q,
        lambda acc, p, q, wide: ep.where(
            p > q, ep.relu(ep.maximum(p, acc) + q), ep.clip(wide + p, -(2**40), 2**31 + 5)
        ),
        lambda acc, p, q, wide: ep.minimum(p + q + acc, wide) - p,
    ],
)
def test_a_narrow_store_saturates_the_exact_value(executor, epilogue, dtype):
    ends = np.array([LEAST, LEAST + 1, -200, -1, 0, 1, 200, MOST - 1, MOST])
    p, q, wide = np.meshgrid(ends, ends, [-(2**32), LEAST - 1, -3, 3, MOST + 1, 2**32, 2**62])
    got = fused(executor, np.full(p.shape, 5, np.int8), epilogue, np.int32(p), np.int32(q), wide, out_dtype=dtype)
    assert_array_equal(got, np.clip(epilogue(5, p, q, wide), np.iinfo(dtype).min, np.iinfo(dtype).max))


@pytest.mark.parametrize("wrapped", [np.int32([-1003076671]), np.int64([-1003076671]), np.int32([MOST])])
def test_the_reference_rejects_a_wrapped_value(wrapped):
    def convolve(*args, **options):
        return wrapped

    with pytest.raises(AssertionError, match=r"expected (int64|3291890625)"):
        reference.check(convolve, np.full(225, 255, np.uint8), [1] * 225, "valid", epilogue=np.square)


def test_the_reference_allows_for_an_overflow_that_is_only_tested_for():
    got = reference.check(ck.gemm, np.float32([[1], [100]]), np.float32([1]), epilogue=lambda x: np.isinf(np.exp(x)))
    assert_array_equal(got, [False, True])


@pytest.mark.parametrize("epilogue", [ep.relu, lambda acc: acc * 0.5 + 1.0, lambda acc: ep.where(acc, acc, 1.0)])
def test_what_cannot_overflow_takes_no_64_bit_integers(epilogue):
    a = np.zeros((8, 8), np.int8)
    (launch,) = schedule(ck.gemm, a, a, epilogue=epilogue).steps
    assert "const i64 v" not in launch.kernel.config
    assert "const float v" in launch.kernel.config or "const i32 v" in launch.kernel.config


def test_a_wide_array_widens_the_arithmetic_and_a_scalar_does_not(executor):
    one, small = np.ones(2, np.float32), 2.0**-40
    assert_array_equal(fused(executor, one, lambda acc, d: (acc + d) - acc, np.full(2, small)), small)
    assert_array_equal(fused(executor, one, lambda acc, d: (acc + d) - acc, np.float64(small)), 0)


def test_a_uint32_array_is_wide_and_a_uint64_one_is_read_as_float64(executor):
    got = fused(executor, np.float32([0]), lambda acc, d: (acc + d) - 2**24, np.uint32([2**24 + 1]))
    assert_array_equal(got, np.float32([1]), strict=True)
    got = fused(executor, np.int8([0]), ep.add, np.uint64([2**63 + 2**11]))
    assert_array_equal(got, np.float64([2**63 + 2**11]), strict=True)


def test_an_integer_is_not_rounded_before_it_is_added_to_float32(executor):
    out = executor.put(np.float32([-(2**24)]))
    assert_array_equal(fused(executor, np.int8([1]), lambda acc: acc + 2**24, out=out, store="add"), [1])


def test_a_long_integer_is_rounded_once(executor):
    tie = 2**60 + 2**52  # halfway between two bfloat16 values
    got = fused(executor, np.array([tie, tie + 1, -tie - 1, -tie]), None, out_dtype="bfloat16")
    assert_array_equal(got.astype(np.float64), np.array([2**60, 2**60 + 2**53, -(2**60) - 2**53, -(2**60)], float))


@pytest.mark.parametrize("operands", ["int8", "float32"])
def test_adding_to_int32_is_exact_and_saturates(executor, operands):
    out = executor.put(np.array([2**24 + 1, 2**31 - 2, -(2**31) + 1], np.int32))
    got = fused(executor, np.array([2, -3, 3], operands), operator.neg, out=out, store="add")
    assert_array_equal(got, [2**24 - 1, 2**31 - 1, -(2**31)])


def test_chain(executor):
    acc, rows = np.arange(-3, 3, dtype=np.float32).reshape(2, 3), np.array([[1], [2]], np.float32)
    columns = np.array([1, -2, 3], np.float32)
    chain = pickle.loads(pickle.dumps(ep.chain(ep.chain(ep.multiply, np.multiply), ep.add, ep.relu)))
    assert_array_equal(fused(executor, acc, chain, rows, columns, 1), np.maximum(acc * rows * columns + 1, 0))


def test_a_step_takes_its_required_parameters():
    steps = (lambda x, a, b, c=10: x * a + b + c, ep.leaky_relu, functools.partial(ep.elu, alpha=2), ep.clip, abs)
    assert_array_equal(on_host([1.0, 9.0], ep.chain(*steps), 2, 3, 0, 20), [15, 20])
    assert_array_equal(ep.chain(*steps)(np.array([1.0, 9.0]), 2, 3, 0, 20), [15, 20])
    assert_array_equal(on_host([1.0], ep.chain()), [1])


@pytest.mark.parametrize("step", [3, "relu", lambda: 0, max])
def test_chain_refuses_what_is_no_step(step):
    with pytest.raises(TypeError, match=r"ep\.chain"):
        ep.chain(ep.relu, step)


OFFSET = 0.0


def test_numbers_change_with_no_new_compile(executor, monkeypatch):
    def epilogue(acc, d):
        return acc * scale + OFFSET + d

    acc = np.array([1, 2], np.float32)
    for scale, offset, d in [(1.0, 0.0, 0), (2.0, 1.0, 5), (np.float32(-3), 0.5, np.int8(7)), (0.0, np.inf, 1)]:
        monkeypatch.setitem(globals(), "OFFSET", offset)
        assert_array_equal(fused(executor, acc, epilogue, d), acc * scale + offset + d)
        monkeypatch.setattr(devices, "prepare", lambda *_: pytest.fail("planned again"))


def test_a_number_may_change_its_kind_and_an_exponent_its_value():
    for number in (2, 3, 2.5, 0.5, 1j, True, 7):
        assert_allclose(on_host(np.int8([4]), lambda acc, n=number: acc**n * n), 4**number * number, rtol=1e-6)


def test_the_limits_themselves_work(executor):
    def epilogue(acc, *ds):
        return functools.reduce(ep.add, [*ds, *range(512 - len(ds))], acc)

    ds = [np.full(3, place, np.float32) for place in range(16)]
    assert_array_equal(fused(executor, np.ones(3, np.float32), epilogue, *ds), 1 + sum(range(16)) + sum(range(496)))
    with pytest.raises(ValueError, match="epilogue has more than 512"):
        on_host([1.0], lambda acc: -epilogue(acc))


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda acc: acc if acc > 0 else 0, r"ep\.where"),
        (lambda acc: max(acc, 0), r"ep\.where"),
        (lambda acc: 0 < acc < 1, r"ep\.where"),
        (lambda acc: acc * 1j > 0, r"complex.*ep\.where"),
        (lambda acc: ep.relu(acc * 1j), r"complex.*ep\.where"),
        (lambda acc: acc + np.ones(2), "in ds"),
        (lambda acc: np.ones(2) * acc, "in ds"),
        (lambda acc: np.where(np.ones(2, bool), acc, 0), "in ds"),
        (lambda acc: acc + [1, 2], "in ds"),  # noqa: RUF005
        (lambda acc: np.ones(2), "in ds"),
        (float, r"ckarray\.epilogue"),
        (round, r"round.*ckarray\.epilogue"),
        (lambda acc: acc >> 2, r">>.*ckarray\.epilogue"),
        (lambda acc: acc * 1j // 2, "floor_divide to a complex"),
        (lambda acc: acc.clip(0, 1, acc), "no options"),
        (np.sum, r"sum.*ckarray\.epilogue"),
        (np.cbrt, r"cbrt.*ckarray\.epilogue"),
        (lambda acc: np.exp(acc, dtype="f8"), "no options"),
        (lambda acc: acc.astype("f2"), r"no \.astype"),
        (lambda acc: acc & 1, "comparisons"),
        (lambda acc: None, "gave None"),
        (lambda acc: (acc, acc), "one value"),
        (lambda acc, bias: acc, "epilogue must take 1 argument.*bias"),
        (np.add, "epilogue must take 1 argument"),
        (ep.chain(ep.add), "takes 1 of ds, but was given 0"),
        ("relu", "epilogue must be a function"),
    ],
)
def test_tracing_errors(epilogue, message):
    with pytest.raises(TypeError, match=message):
        on_host([1.0, 2.0], epilogue)


def test_a_traced_value_does_not_outlive_its_call():
    kept = []
    on_host([1.0], lambda acc: kept.append(acc) or acc)
    with pytest.raises(TypeError, match="another call"):
        on_host([1.0], lambda acc: acc + kept[0])


@pytest.fixture
def cupy():
    """Tracing needs CuPy, but no card."""
    return pytest.importorskip("cupy")


def test_cupys_ufuncs_trace_as_numpys_do(cupy):
    names = [name for name in dir(np) if isinstance(getattr(np, name), np.ufunc)]
    names = [
        name for name in names if ALIASES.get(getattr(np, name).__name__, getattr(np, name).__name__) in OPERATIONS
    ]
    assert len(names) > 50
    for name in names:
        count = getattr(np, name).nin - 1
        assert trace(getattr(cupy, name), count) == trace(getattr(np, name), count), name


def test_cupys_functions_in_an_epilogue(executor, cupy):
    import cupyx.scipy.special

    def written_with(xp, functions):
        def epilogue(acc, d):
            chosen = xp.where(acc > d, xp.exp(acc), xp.maximum(0, acc)) + xp.where(acc, 1, d) + xp.clip(acc, -1, None)
            phase = xp.angle(xp.conj(acc + 1j))
            return chosen + phase + functions.erf(acc) + functions.expit(acc) + functions.log1p(abs(acc))

        return epilogue

    x, d = np.array([-2.5, 0, 0.75, 3]), np.array([1.0, -1, 2, 0])
    options = {"ds": [executor.put(d)], "epilogue": written_with(cupy, cupyx.scipy.special)}
    got = reference.check(ck.gemm, executor.put(x[:, None]), executor.put(np.ones(1)), **options)
    assert_allclose(executor.get(got), written_with(np, special)(x, d), rtol=1e-14)
    assert_allclose(fused(executor, x, ep.chain(cupy.add, cupy.tanh), d), np.tanh(x + d), rtol=1e-14)


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda cupy, acc: cupy.cbrt(acc), r"cupy_cbrt.*ckarray\.epilogue"),
        (lambda cupy, acc: cupy.exp(acc, acc), "no options"),
        (lambda cupy, acc: cupy.exp(acc, dtype="f8"), "no options"),
        (lambda cupy, acc: cupy.angle(acc, deg=True), "angle_deg"),
        (lambda cupy, acc: cupy.ElementwiseKernel("T x", "T y", "y = x", "exp")(acc), "cannot use exp"),
        (lambda cupy, acc: cupy.real(acc), r"\.real and \.imag"),
        (lambda cupy, acc: cupy.asarray(acc), "cannot become a CuPy array"),
    ],
)
def test_tracing_errors_of_cupys_functions(cupy, epilogue, message):
    with pytest.raises(TypeError, match=message):
        on_host([1.0, 2.0], functools.partial(epilogue, cupy))


def test_an_epilogue_cannot_close_over_a_cupy_array(cp):
    bias = cp.ones(2)
    for epilogue in (lambda acc: bias + acc, lambda acc: acc + bias, lambda acc: cp.maximum(bias, acc)):
        with pytest.raises(TypeError, match="in ds"):
            ck.gemm(cp.eye(2), cp.eye(2), epilogue=epilogue)


@pytest.mark.parametrize(
    ("ds", "epilogue", "expected"),
    [
        ([3, 2], lambda acc, d, e: acc - d * e, np.int64(-3)),
        ([1, 0], lambda acc, d, e: acc + d // e, np.int32(3)),
        ([2**40], lambda acc, d: acc + d * d, np.int64(3)),
        ([True], lambda acc, d: ep.where(~d, acc, 0), np.int32(0)),
        ([-3], lambda acc, d: acc**d + 10 * (2 - acc) ** d, np.int64(-10)),
        ([], lambda acc: np.fabs(-acc), np.int32(3)),
        ([], lambda acc: ep.leaky_relu(-acc, 2), np.float32(-6)),
    ],
)
def test_the_reference_takes_scalars_and_integers_as_the_kernels_do(ds, epilogue, expected):
    ones = np.ones(3, "uint8")
    got = reference.check(ck.gemm, ones, ones, ds=ds, epilogue=epilogue)
    assert (got, got.dtype) == (expected, expected.dtype)


def test_a_remainder_of_integers_is_exact_after_a_floating_sum(executor):
    x, index = np.ones(2, "float32"), np.int32([2**24 + 1, 2**24 + 2])
    got = reference.check(
        ck.convolve, executor.put(x), [1], ds=[executor.put(index)], epilogue=lambda acc, i: acc * (i % 2) + i // 0
    )
    assert executor.get(got).tolist() == [1, 0]


def test_the_sign_of_a_huge_complex_value(executor):
    got = executor.get(ck.convolve(executor.put(np.complex64([3e38 + 3e38j])), [1], epilogue=np.sign))
    np.testing.assert_allclose(got, (1 + 1j) / np.sqrt(2), rtol=1e-6)
