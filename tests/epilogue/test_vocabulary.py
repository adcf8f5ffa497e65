"""Every function of the epilogue's vocabulary against NumPy, at its poles, branch cuts and extremes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ckarray as ck
import ckarray.epilogue as ep
from ckarray.epilogue._vocabulary import OPERATIONS, _float_divmod
from tests.support.epilogues import (
    ANALYTIC,
    ARITHMETIC,
    EVERYTHING,
    ORDERED,
    POWER,
    REAL_ONLY,
    choice_among,
    fused,
    same,
    spelled,
)

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")  # the oracle meets inf and NaN too


def edges(dtype, subnormal=True):
    """Poles and branch points with their neighbours, where squares and exponentials leave the range, and its ends."""
    limits = np.finfo(dtype)
    eps, tiny, largest = map(float, (limits.eps, limits.tiny, limits.max))
    small = [0, *[float(limits.smallest_subnormal)] * subnormal, tiny, 1e-30, tiny**0.5 / 4, 1e-10, 1e-5]
    middle = [0.1, 0.5, 0.8, 1 - eps / 2, 1, 1 + eps, np.pi / 2, 2, 2.5, 3, np.pi, 7.25, 30, 50]
    large = [np.log(largest) + 0.25, 2.1 * np.log(largest), 1e9, 1e10, 4 * largest**0.5, largest, np.inf]
    return [sign * size for size in (*small, *middle, *large) for sign in (1.0, -1.0)] + [np.nan]


def plane(parts):
    return [complex(re, im) for re in parts for im in parts]


# No standard says which part of these complex values is infinite and which NaN, nor which sign a zero has.
BY_FORMULA = {"multiply", "square", "divide", "power", "rsqrt", "expm1", "log1p"}
EITHER_ZERO = {"maximum", "minimum", "clip", "relu"}  # NumPy's choice depends on the processor
PERIODIC = dict.fromkeys(["exp", "sinh", "cosh", "tanh"], np.imag) | dict.fromkeys(["sin", "cos", "tan"], np.real)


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


def near(got, exact, units):
    """For each real part: within `units` epsilons of the value's magnitude, or the same infinity, or both NaN."""
    limits = np.finfo(got.dtype)
    got, exact = (np.stack([value.real, value.imag]) for value in (got, exact))
    expected = exact.astype(got.dtype)
    size = np.hypot(*np.where(np.isfinite(expected), exact * limits.eps, 0))
    close = abs(got - exact) <= units * size + 200 * limits.tiny  # a flushed subnormal, times x
    return close | (got == expected) | (np.isnan(got) & np.isnan(expected))


def agrees(name, got, exact, x, y):
    """Within 4 epsilons, which is CUDA's bound on its functions; twice that if complex."""
    is_complex = np.iscomplexobj(got)
    good = near(got, exact, (8 if is_complex else 4) * amplification(name, x, y))
    if np.iscomplexobj(x) and name in BY_FORMULA:
        return good.all(0) | (~np.isfinite(exact.astype(got.dtype)) & ~np.isfinite(got))
    # The sign of a zero chooses the side of the next function's cut. C leaves signs open where there is no angle.
    signed = ~np.isnan(x) & ~np.isnan(y) & (name not in EITHER_ZERO)
    if name in PERIODIC:
        signed &= np.isfinite(PERIODIC[name](x))
    for place, part in enumerate((np.real, np.imag)[: 1 + is_complex]):
        other_sign = np.signbit(part(got)) != np.signbit(part(exact))
        good[place] &= ~(signed & other_sign & (part(exact) == 0))
        good[place] |= ~signed & is_complex & np.isinf(part(got)) & np.isinf(part(exact))
    return good.all(0)


def assert_close(results, cases, x, y):
    """To NumPy's value in a wider type, or in x's own, where its formula overflows as ours does."""
    wide = [value.astype(np.clongdouble if np.iscomplexobj(value) else np.float64) for value in (x, y)]
    faults = []
    for name, got in results.items():
        oracle = cases[name][1]
        exact = oracle(*wide).astype(wide[0].dtype)
        good = agrees(name, got, exact, *wide)
        if x.dtype.kind != "i":
            good |= agrees(name, got, oracle(x, y).astype(exact.dtype), *wide)
        faults += [f"{name}({x[at]}, {y[at]}) is {got[at]}, not {exact[at]}" for at in np.flatnonzero(~good)[:6]]
    assert not faults, "\n".join(faults)


def test_the_cases_cover_the_vocabulary():
    assert EVERYTHING.keys() == {*OPERATIONS, "clip"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vocabulary_on_reals(executor, dtype):
    x, y = pairs(edges(dtype), edges(dtype), dtype)
    assert_close(all_at_once(executor, EVERYTHING, x, y, dtype), EVERYTHING, x, y)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_vocabulary_on_complex_values(executor, dtype):
    cases = ARITHMETIC | ANALYTIC | POWER
    x = np.array(plane(edges(dtype)), dtype)
    binary = {name: cases.pop(name) for name in [*cases] if OPERATIONS[name].arity > 1}
    assert_close(all_at_once(executor, cases, x, np.ones_like(x), dtype), cases, x, np.ones_like(x))

    x, y = pairs(x, [0, 1, -2, 5, 0.5, 1j, -0.3 + 2j, 1e30 - 1e30j, 1e-30j, np.inf, np.nan], dtype)
    results = all_at_once(executor, binary, x, y, dtype)
    assert_close(results, binary, x, y)
    assert_array_equal(results["power"][(x == 1j) & (y == 5)], 1j)


def test_inverse_tangents_are_finite_beside_their_poles(executor):
    z = np.complex64([1 + 1e-30j])
    assert_allclose(fused(executor, z, np.arctanh), 34.88535 + 0.7853982j, rtol=1e-6)
    assert_allclose(fused(executor, z * 1j, np.arctan), -0.7853982 + 34.88535j, rtol=1e-6)


@pytest.mark.parametrize(("operands", "dtype"), [("int8", "int32"), ("int64", "int64")])
def test_integer_arithmetic_is_that_of_int64(executor, operands, dtype):
    def truncated_power(x, y):
        return np.where(y < 0, np.where(abs(x) == 1, x ** (y % 2), 0), x ** np.maximum(y, 0))

    cases = ARITHMETIC | ORDERED | {"power": (ep.power, truncated_power)}
    cases |= spelled(overflow=lambda x, y: x + 1 > x, magnitude=lambda x, y: abs(x) >= 0)
    values = [0, 1, -1, 2, -3, 7, 200, -200, 2**24 + 1, np.iinfo(dtype).max, np.iinfo(dtype).min]
    x, y = pairs(values, values, dtype)
    for name, got in all_at_once(executor, cases, x, y, operands).items():
        assert got.dtype == np.int64
        assert_array_equal(got, cases[name][1](x.astype(np.int64), y.astype(np.int64)), name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_division_that_cupy_arrays_get_is_numpys(dtype):
    x, y = pairs(edges(dtype), edges(dtype), dtype)
    for got, expected in zip(_float_divmod(x, y), np.divmod(x, y), strict=True):
        assert_array_equal(got, expected, strict=True)
        assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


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
    x, y = pairs(*[edges(dtype, subnormal=False)] * 2, dtype)  # CuPy flushes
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


def test_exp_in_double_precision_over_its_whole_range(executor):
    x = np.concatenate([np.linspace(-760, 720, 4001), [709.78, 709.79, -745.1, -745.2, 1e300, -1e300, 1e-300]])
    got = executor.get(ck.gemm(executor.put(x[:, None]), executor.put(np.ones(1)), epilogue=np.exp))
    with np.errstate(over="ignore"):
        np.testing.assert_array_max_ulp(got, np.exp(x), 1)


def test_the_vocabulary_works_on_cupy_arrays(cp):
    x = np.linspace(0.1, 0.9, 5)
    for name in ("relu", "leaky_relu", "elu", "softplus", "sigmoid", "silu", "gelu", "gelu_tanh", "hardswish", "erf"):
        np.testing.assert_allclose(getattr(ep, name)(cp.asarray(x - 0.5)).get(), getattr(ep, name)(x - 0.5), 1e-13)


def test_division_of_cupy_arrays_is_numpys(cp):
    for dtype in ("int32", "float16", "float32", "float64"):
        x = np.array([1, -7, 0, 1000], dtype)
        for function, oracle in same("floor_divide", "remainder").values():
            for y in (0.1, -2, 0):
                assert_array_equal(function(cp.asarray(x), y).get(), oracle(x, y), strict=True)
