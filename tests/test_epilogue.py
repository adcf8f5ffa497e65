"""The epilogue's vocabulary, its typing rules, and the tracer."""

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
from ckarray._front import homes
from ckarray.epilogue._vocabulary import OPERATIONS

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")  # the oracle meets inf and NaN too

FINITE = [0.0, -0.0, 1e-20, -1e-5, 1e-3, 0.3, -0.5, 0.999, 1, -1, 1.001, 1.5, 2, -2, 2.5, -2.9, 3, -5, 7.25, 200, -200]
REALS = [*FINITE, -20, 80, 1e30, -1e30, np.inf, -np.inf, np.nan]
PARTS = [0.0, -0.0, 1e-5, -1e-3, 0.3, -0.5, 0.999, 1, -1, 2, -2, 7.25, -30]  # both sides of every branch cut
COMPLEXES = [*(complex(re, im) for re in PARTS for im in PARTS), 200, -200, 200j, -200j, complex(np.nan, np.nan)]


def same(*names):
    return {name: (getattr(ep, name), getattr(np, name)) for name in names}


def spelled(**functions):
    return {name: (function, function) for name, function in functions.items()}


def unary(cases):
    return {name: [lambda x, y, f=f: f(x) for f in pair] for name, pair in cases.items()}


# By name: the epilogue's form, then the oracle's.
ARITHMETIC = {
    **same("add", "subtract", "multiply"),
    **spelled(equal=operator.eq, not_equal=operator.ne),
    **unary(same("abs", "square", "conj", "isnan")),
    **unary(spelled(negative=operator.neg, positive=operator.pos, real=np.real, imag=np.imag)),
    "where": (lambda x, y: ep.where(x, y, 2), lambda x, y: np.where(x, y, 2)),
}
ORDERED = {
    **same("maximum", "minimum"),
    **spelled(less=operator.lt, less_equal=operator.le, greater=operator.gt, greater_equal=operator.ge),
    **spelled(logical_and=lambda x, y: (x > 0) & (y > 0), logical_or=lambda x, y: (x > 0) | (y > 0)),
    **unary({**spelled(logical_not=lambda x: ~(x > 0)), "relu": (ep.relu, lambda x: np.maximum(x, 0))}),
    "clip": (lambda x, y: ep.clip(x, -2, y), lambda x, y: np.clip(x, -2, y)),
}
ANALYTIC = {
    **same("divide"),
    **unary(same("sqrt", "exp", "expm1", "log", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "rint", "angle")),
    **unary(same("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh")),
    **unary({"rsqrt": (ep.rsqrt, lambda x: 1 / np.sqrt(x)), "log1p": (ep.log1p, special.log1p)}),
}
REAL_ONLY = {
    **same("arctan2"),
    **unary(same("floor", "ceil")),
    "leaky_relu": (ep.leaky_relu, lambda x, y: np.where(x < 0, x * y, x)),
    "elu": (ep.elu, lambda x, y: np.where(x < 0, y * np.expm1(x), x)),
    **unary(
        {
            "erf": (ep.erf, special.erf),
            "softplus": (ep.softplus, lambda x: np.logaddexp(x, 0)),
            "sigmoid": (ep.sigmoid, special.expit),
            "silu": (ep.silu, lambda x: x * special.expit(x)),
            "gelu": (ep.gelu, lambda x: x * special.ndtr(x)),
            "gelu_tanh": (ep.gelu_tanh, lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))),
            "hardswish": (ep.hardswish, lambda x: x * (np.clip(x + 3, 0, 6) / 6)),
        }
    ),
}
POWER = same("power")
EVERYTHING = ARITHMETIC | ORDERED | ANALYTIC | REAL_ONLY | POWER


def fused(executor, acc, epilogue, *ds, **options):
    """The epilogue on sums that equal `acc`."""
    acc = np.asarray(acc)
    ds = [executor.put(d) if isinstance(d, np.ndarray) else d for d in ds]
    a, b = executor.put(acc[..., None]), executor.put(np.ones(1, acc.dtype))
    return executor.get(ck.gemm(a, b, ds=ds, epilogue=epilogue, **options))


def choice_among(cases):
    def epilogue(acc, which, x, y):
        for place, (function, _) in enumerate(cases.values()):
            acc = ep.where(which == place, function(x, y), acc)
        return acc

    return epilogue


def all_at_once(executor, cases, x, y, operands):
    """Every case from one kernel. x and y come by way of ds, since a sum would lose the sign of a zero."""
    which, sums = np.arange(len(cases), dtype=np.int8)[:, None], np.zeros((len(cases), x.size), operands)
    return dict(zip(cases, fused(executor, sums, choice_among(cases), which, x, y), strict=True))


def pairs(first, second, dtype):
    return [grid.ravel() for grid in np.meshgrid(np.array(first, dtype), np.array(second, dtype))]


def amplification(name, x, y):
    """How many times over a function passes on the rounding of its inner argument."""
    if name in ("gelu", "gelu_tanh"):
        tail = np.clip(-x, 0, 40)
        return 1 + (tail**2 / 2 if name == "gelu" else tail + tail**3 / 20)
    if name == "power" and np.iscomplexobj(x):
        return 1 + np.nan_to_num(abs(y * np.log(x)), posinf=0)
    return 1


def assert_close(results, cases, x, y):
    """Within 4 epsilons of the value's magnitude, which is CUDA's bound on its functions; twice that if complex."""
    x, y = (value.astype(np.result_type(value, np.float64)) for value in (x, y))
    faults = []
    for name, got in results.items():
        limits, exact = np.finfo(got.dtype), cases[name][1](x, y)
        expected = exact.astype(got.dtype)
        units = (8 if np.iscomplexobj(got) else 4) * amplification(name, x, y)
        bound = units * limits.eps * abs(exact.astype(x.dtype)) + 200 * limits.tiny  # a flushed subnormal, times x
        if np.iscomplexobj(got):  # which part of a value that is not finite is NaN differs among math libraries
            special_ok = ~np.isfinite(got)
        else:
            special_ok = (got == expected) | (np.isnan(got) & np.isnan(expected))
        good = np.where(np.isfinite(expected), abs(got - exact) <= bound, special_ok)
        faults += [f"{name}({x[at]}, {y[at]}) is {got[at]}, not {exact[at]}" for at in np.flatnonzero(~good)[:3]]
    assert not faults, "\n".join(faults)


def test_the_cases_cover_the_vocabulary():
    assert EVERYTHING.keys() == {*OPERATIONS, "clip"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vocabulary_on_reals(executor, dtype):
    x, y = pairs(REALS, REALS, dtype)
    assert_close(all_at_once(executor, EVERYTHING, x, y, dtype), EVERYTHING, x, y)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_vocabulary_on_complex_values(executor, dtype):
    cases = ARITHMETIC | ANALYTIC | POWER
    x, y = pairs(COMPLEXES, [0, 1, -2, 5, 0.5, 1j, -0.3 + 2j], dtype)
    results = all_at_once(executor, cases, x, y, dtype)
    assert_close(results, cases, x, y)
    assert_array_equal(results["power"][(x == 1j) & (y == 5)], 1j)


@pytest.mark.parametrize(("operands", "dtype"), [("int8", "int32"), ("int64", "int64")])
def test_integer_arithmetic_is_exact_and_wraps(executor, operands, dtype):
    def truncated_power(x, y):
        return np.where(y < 0, np.where(abs(x) == 1, x ** (y % 2), 0), x ** np.maximum(y, 0))

    cases = ARITHMETIC | ORDERED | {"power": (ep.power, truncated_power)}
    cases |= spelled(overflow=lambda x, y: x + 1 > x, magnitude=lambda x, y: abs(x) >= 0)
    values = [0, 1, -1, 2, -3, 7, 200, -200, 2**24 + 1, np.iinfo(dtype).max, np.iinfo(dtype).min]
    x, y = pairs(values, values, dtype)
    for name, got in all_at_once(executor, cases, x, y, operands).items():
        assert got.dtype == dtype
        assert_array_equal(got, cases[name][1](x, y), name)


@pytest.mark.parametrize(("operands", "dtype"), [("int8", "float32"), ("int64", "float64")])
def test_float_functions_of_integers(executor, operands, dtype):
    x, y = pairs(*[[0, 1, -1, 2, -3, 7, 127, -128]] * 2, operands)
    results = all_at_once(executor, ANALYTIC | REAL_ONLY, x, y, operands)
    assert results["exp"].dtype == dtype
    assert_close(results, EVERYTHING, x, y)


def test_activations_do_not_overflow(executor):
    x = np.array([-200, 0, 200], np.float32)
    assert_allclose(fused(executor, x, ep.softplus), [0, 0.6931472, 200], rtol=2e-7)
    assert_array_equal(fused(executor, x, ep.sigmoid), [0, 0.5, 1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_on_plain_arrays(executor, dtype):
    if executor.name == "emulator":
        pytest.skip("its arrays do NumPy's arithmetic")
    x, y = pairs(REALS, REALS, dtype)
    results = {name: executor.get(pair[0](executor.put(x), executor.put(y))) for name, pair in EVERYTHING.items()}
    assert {result.dtype.name for result in results.values()} == {dtype, "bool"}
    assert_close({name: result.astype(dtype) for name, result in results.items()}, EVERYTHING, x, y)


@pytest.mark.parametrize("name", ["erf", "softplus", "sigmoid", "silu", "gelu", "gelu_tanh", "hardswish"])
def test_activations_on_plain_narrow_arrays(name):
    x, (function, oracle) = np.array([-128, -2, 0, 3, 127]), REAL_ONLY[name]
    for given, dtype in [("int8", "float32"), ("float16", "float16"), ("bfloat16", "bfloat16")]:
        got = function(x.astype(given), None)
        assert got.dtype == dtype
        assert_allclose(got.astype(float), oracle(x, None), rtol=4 * float(ml_dtypes.finfo(dtype).eps), atol=1e-38)


def test_defaults_and_keywords():
    x = np.array([-2.0, 3.0])
    assert_allclose(ep.leaky_relu(x), [-0.02, 3])
    assert_allclose(ep.leaky_relu(x, slope=0.5), [-1, 3])
    assert_allclose(ep.elu(x), [np.expm1(-2), 3])
    assert_allclose(ep.elu(x, alpha=2), [2 * np.expm1(-2), 3])
    assert_array_equal(ep.clip(x, None, 1), [-2, 1])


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
        ("int8", ep.power, -1, "int32"),
        ("int8", lambda acc, d: acc**-1, 0, "float32"),
        ("int16", ep.divide, 2, "float64"),
        ("int16", ep.add, 1j, "complex128"),
        ("complex64", lambda acc, d: abs(acc) + d, 1.0, "float32"),
        ("complex128", lambda acc, d: acc.imag, 1, "float64"),
    ],
)
def test_result_dtype(operands, epilogue, d, dtype):
    assert on_host(np.ones(2, operands), epilogue, d).dtype == dtype


def test_a_wide_array_widens_the_arithmetic_and_a_scalar_does_not(executor):
    one, small = np.ones(2, np.float32), 2.0**-40
    assert_array_equal(fused(executor, one, lambda acc, d: (acc + d) - acc, np.full(2, small)), small)
    assert_array_equal(fused(executor, one, lambda acc, d: (acc + d) - acc, np.float64(small)), 0)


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
        for home in (homes.HostHome, homes.DeviceHome):
            monkeypatch.setattr(home, "prepare", lambda *_: pytest.fail("planned again"))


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
        (lambda acc: acc // 2, r"//.*ckarray\.epilogue"),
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


def test_exp_in_double_precision_over_its_whole_range(executor):
    x = np.concatenate([np.linspace(-760, 720, 4001), [709.78, 709.79, -745.1, -745.2, 1e300, -1e300, 1e-300]])
    got = executor.get(ck.gemm(executor.put(x[:, None]), executor.put(np.ones(1)), epilogue=np.exp))
    with np.errstate(over="ignore"):
        np.testing.assert_array_max_ulp(got, np.exp(x), 1)


def test_the_vocabulary_works_on_cupy_arrays(cp):
    x = np.linspace(0.1, 0.9, 5)
    for name in ("relu", "leaky_relu", "elu", "softplus", "sigmoid", "silu", "gelu", "gelu_tanh", "hardswish", "erf"):
        np.testing.assert_allclose(getattr(ep, name)(cp.asarray(x - 0.5)).get(), getattr(ep, name)(x - 0.5), 1e-13)
