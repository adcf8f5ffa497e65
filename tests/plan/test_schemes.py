"""Every family that slices float32 does so as the table of schemes says."""

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan.bundled import Bundled
from ckarray._plan.hopper import Hopper
from ckarray._plan.narrow_gradient import NarrowGradient
from ckarray._plan.schemes import scheme_of
from tests.support import assert_equal, check
from tests.support.families import forced, problem_of

FINE = 1 + 2.0**-12  # one TF32 slice rounds it to 1, and three in bfloat16 hold it


@pytest.mark.parametrize(
    ("x", "w", "depth", "precision", "name"),
    [
        ("float32", "float32", 64, "auto", "6 x bfloat16"),
        ("float32", "float32", 63, "auto", None),
        ("complex64", "complex64", 32, "auto", "6 x bfloat16"),
        ("complex64", "float32", 64, "auto", None),
        ("float32", "float32", 2, "tf32", "1 x TF32"),
        ("float32", "float32", 64, "ieee", None),
        ("float16", "bfloat16", 64, "auto", None),
        ("bool", "int8", 64, "ieee", "8-bit integers"),
        ("float8_e4m3fn", "float8_e5m2", 64, "auto", "float8"),
        ("float8_e4m3fn", "float8_e5m2", 64, "ieee", None),
    ],
)
def test_the_row_that_a_product_takes(x, w, depth, precision, name):
    problem = problem_of(ck.gemm, np.empty((8, depth), x), np.empty((depth, 8), w), precision=precision)
    assert getattr(scheme_of(problem, depth), "name", None) == name


CALLS = {  # each sum has 64 terms
    "hopper": (forced(ck.gemm, Hopper), (72, 64), (64, 16), {}),
    "bundled": (forced(ck.grouped_conv, Bundled), (1, 40, 16), (16, 8, 8), {"groups": 2}),
    "gradient": (
        forced(ck.grouped_conv_bwd_weight, NarrowGradient),
        (1, 66, 8),
        (1, 64, 8),
        {"weight_shape": (8, 3, 8)},
    ),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("precision", "factor"), [("auto", FINE), ("tf32", 1)])
def test_each_family_keeps_the_schemes_bits_and_its_non_finite_values(device, name, precision, factor):
    function, x_shape, w_shape, options = CALLS[name]
    x, w = np.full(x_shape, FINE, "float32"), np.ones(w_shape, "float32")
    assert_equal(check(device, function, x, w, precision=precision, **options), 64 * factor)
    x.flat[0] = np.inf
    x.view("uint32").flat[-1] = 0x7FFFFFFF  # a NaN that rounding would carry into zero
    found = check(device, function, x, w, precision=precision, **options)
    assert np.isinf(found).any()
    assert np.isnan(found).any()
