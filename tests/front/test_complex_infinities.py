"""An infinite complex term gives what its four real products give. BLAS alone would make both parts NaN."""

import numpy as np
import pytest

import ckarray as ck
from ckarray import reference
from tests.support import assert_equal, check

VALID = {"mode": "valid", "method": "direct"}
CALLS = {
    "gemm": ("gemm", (70, 64), (64, 72), {}),
    "a row": ("gemm", (1, 2), (2, 2), {}),
    "a vector": ("gemm", (40, 33), (33,), {}),
    "a dot": ("gemm", (33,), (33,), {}),
    "batches": ("gemm", (3, 9, 20), (20, 5), {}),
    "a layer": ("grouped_conv", (2, 9, 8, 6), (5, 3, 3, 6), {}),
    "a large layer": ("grouped_conv", (2, 30, 30, 32), (32, 3, 3, 32), {}),
    "a data gradient": (
        "grouped_conv_bwd_data",
        (2, 4, 4, 6),
        (6, 2, 2, 5),
        {"input_shape": (2, 8, 8, 5), "stride": 2},
    ),
    "a weight gradient": ("grouped_conv_bwd_weight", (2, 6, 6, 5), (2, 4, 4, 6), {"weight_shape": (6, 3, 3, 5)}),
    "a short signal": ("convolve", (200,), (15,), VALID),
    "a long signal": ("convolve", (9000,), (15,), VALID),
    "an image": ("convolve", (90, 100), (5, 5), VALID),
}


def _whole_numbers(shape, dtype, seed):
    """No part is zero, since a weight of zero may be skipped."""
    real, imag = np.random.default_rng(seed).choice([-2, -1, 1, 2], (2, *shape))
    return (real + 1j * imag).astype(dtype)


def _by_parts(name, x, w, options):
    def part(x_part, w_part):
        return getattr(reference, name)(x_part, w_part, **options)

    x, w = x.conj() if name.endswith("bwd_weight") else x, w.conj() if name.endswith("bwd_data") else w
    with np.errstate(invalid="ignore"):
        return part(x.real, w.real) - part(x.imag, w.imag), part(x.real, w.imag) + part(x.imag, w.real)


@pytest.mark.parametrize("infinite", [0, 1], ids=["first", "second"])
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize(("name", "x_shape", "w_shape", "options"), CALLS.values(), ids=CALLS)
def test_an_infinity_stays_one(executor, name, x_shape, w_shape, options, dtype, infinite):
    operands = _whole_numbers(x_shape, dtype, 0), _whole_numbers(w_shape, dtype, 1)
    operands[infinite].flat[operands[infinite].size // 2] = complex(np.inf, 1)
    real, imag = _by_parts(name, *operands, options)
    assert np.isinf(real).any()
    for got in check(executor, getattr(ck, name), *operands, **options), getattr(reference, name)(*operands, **options):
        assert_equal(got.real, real)
        assert_equal(got.imag, imag)


def test_an_overflow_leaves_the_other_part(executor):
    a, b = np.full((8, 4), 2.0**100, "complex64"), np.full((4, 8), 2.0**100 + 1j, "complex64")
    got = executor.get(ck.gemm(executor.put(a), executor.put(b)))
    assert_equal(got.real, np.inf)
    assert_equal(got.imag, 2.0**102)


@pytest.mark.parametrize("shape", [(200,), (9000,), (90, 100)], ids=str)
def test_a_filter_that_overflows_leaves_the_other_part(executor, shape):
    x, w = np.full(shape, 2.0**100, "complex64"), np.full((4,) * len(shape), 2.0**100 + 1j, "complex64")
    got = executor.get(ck.correlate(executor.put(x), executor.put(w), **VALID))
    assert_equal(got.real, np.inf)
    assert_equal(got.imag, -w.size * 2.0**100)


def test_an_epilogue_sees_the_infinity_beside_a_row_of_nan(executor):
    a, b = np.complex64([[np.inf, 1], [np.nan, 1], [1, 0]]), np.complex64([[3 + 4j, 4 - 3j], [1, 1]])
    assert_equal(check(executor, ck.gemm, a, b, epilogue=abs), [[np.inf] * 2, [np.nan] * 2, [5, 5]])
