"""What is particular to the CPU path: its blocks, its memory, byte orders and the store's one rounding."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckarray as ck
from ckarray import reference
from ckarray._cpu import blocks, fft, product
from ckarray._front import calls
from tests.support import BOUNDARIES, DTYPES, assert_equal, random
from tests.support.sampling import examples

OPS = ["max", "min", "absmax", "sum", "mean", "sumsq", "l2"]


@st.composite
def windows(draw):
    """The input's lengths, the taps, and the keywords that convolution and pooling share."""
    rank = draw(st.integers(1, 3))
    lengths, taps, stride, dilation = (
        draw(st.lists(st.integers(1, most), min_size=rank, max_size=rank)) for most in (24 // rank, 12 // rank, 5, 3)
    )
    padding = []
    for length, count, step in zip(lengths, taps, dilation, strict=True):
        left = draw(st.integers(0, 6))
        padding.append((left, max(draw(st.integers(0, 6)), (count - 1) * step + 1 - length - left)))
    boundary = [draw(st.sampled_from(["constant"] * 3 + BOUNDARIES)) for _ in lengths]
    return lengths, taps, {"stride": stride, "dilation": dilation, "padding": padding, "boundary": boundary}


def check_in_small_blocks(block_bytes, function, *args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", block_bytes)
        patch.setattr(blocks, "_CACHE_SHARE", 2)
        patch.setattr(product, "_PASS_OUTPUTS", 8)
        reference.check(function, *args, **options)


block_sizes = st.sampled_from([128, 512, 4096])


@settings(max_examples=60)
@given(block_sizes, st.tuples(*[st.integers(1, 19)] * 3), st.sampled_from(["float32", "complex128", "int8", "int64"]))
@pytest.mark.slow
def test_gemm_block_edges(block_bytes, sizes, dtype):
    m, n, k = sizes
    a, b, d = random((2, 1, m, k), dtype), random((3, n, k), dtype).mT, random((m, 1), dtype)
    check_in_small_blocks(block_bytes, ck.gemm, a, b, ds=[d], epilogue=np.add)


@settings(max_examples=examples(150))
@given(
    block_sizes,
    windows(),
    st.sampled_from([(1, 1, 1), (3, 1, 1), (2, 3, 1), (2, 2, 3), (1, 3, 17)]),
    st.sampled_from(["float32", "int16"]),
)
@pytest.mark.slow
def test_conv_block_edges(block_bytes, geometry, counts, dtype):
    (lengths, taps, options), (groups, k, c) = geometry, counts
    x, w = random((2, *lengths, groups * c), dtype), random((groups * k, *taps, c), dtype)
    bias = random(groups * k, dtype)
    check_in_small_blocks(block_bytes, ck.grouped_conv, x, w, groups=groups, ds=[bias], epilogue=np.add, **options)


@settings(max_examples=examples(300))
@given(
    block_sizes,
    windows(),
    st.sampled_from(OPS),
    st.sampled_from([[0, 1, 2], [0.0, -0.0, -1.0], [1.0, 2.0, -3.0], [1.0, -np.inf, np.nan, -np.nan]]),
    st.fixed_dictionaries(
        dict.fromkeys(["ceil_mode", "count_include_pad", "skip_nan", "return_indices"], st.booleans())
    ),
)
@pytest.mark.slow
def test_pool_block_edges(block_bytes, geometry, op, values, flags):
    lengths, taps, options = geometry
    x = np.random.default_rng(0).choice(values, (2, *lengths, 3))  # few values, so that most windows have ties
    flags["return_indices"] &= op in OPS[:3]
    check_in_small_blocks(block_bytes, ck.pool, x, taps, op=op, layout="channels_last", **options, **flags)


def ones(*shape, dtype=np.float32):
    """A huge operand that takes no memory."""
    return np.broadcast_to(np.ones((), dtype), shape)


def long_epilogue(acc):
    terms = [acc + float(term) for term in range(100)]
    return sum(terms[1:], terms[0])


# Each would take from 400 MB to terabytes if an operand were expanded, padded or unfolded whole.
HUGE = {
    "im2col": (ck.grouped_conv, (ones(1, 300, 300, 16), ones(2, 9, 9, 16)), {}, 1296),
    "depthwise": (ck.grouped_conv, (ones(1, 2000, 1000, 64), ones(64, 2, 2, 1)), {"groups": 64, "stride": 9}, 4),
    "dilation": (ck.grouped_conv, (ones(1, 10**5, 10**5, 1), ones(1, 3, 3, 1)), {"dilation": 49_950}, 9),
    "conv pads": (
        ck.grouped_conv,
        (ones(1, 5, 5, 2), ones(2, 3, 3, 2)),
        {"padding": 10**9, "stride": 10**8, "dilation": 10**7, "boundary": "reflect"},
        18,
    ),
    "long sum": (ck.gemm, (ones(2**26, dtype=np.int8), ones(2**26, dtype=np.float64)), {}, 2**26),
    "broadcast batch": (ck.gemm, (ones(2000, 200, 300), ones(300, 1)), {}, 300),
    "long epilogue": (ck.gemm, (ones(1500, 1), ones(1, 1000)), {"epilogue": long_epilogue}, 5050),
    "global pool": (ck.pool, (ones(8192, 8192, dtype=np.float64), 8192), {"op": "sum"}, 2**26),
    "sliding pool": (ck.pool, (ones(1200, 1200, dtype=np.complex128), 400), {"op": "mean", "stride": 1}, 1),
    "located": (ck.pool, (ones(6000, 6000, dtype=np.float64), 3000), {"skip_nan": True}, 1),
    "pool pads": (ck.pool, (ones(5, 5), 10**12), {"op": "sum", "padding": 10**12 - 5, "stride": 10**12 - 5}, 25),
    "wrapped pads": (ck.pool, (ones(5, 5), 3), {"padding": 10**9, "stride": 10**8, "boundary": "wrap"}, 1),
}


@pytest.mark.parametrize("case", HUGE)
def test_memory_is_bounded(case):
    function, args, options, expected = HUGE[case]
    tracemalloc.start()
    try:
        result = function(*args, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - result.nbytes < 128 << 20  # half of what is promised
    assert_equal(result, expected)


def test_long_sums_do_not_drift():
    tenths = np.broadcast_to(np.float32(0.1), (2**22, 3))
    np.testing.assert_allclose(ck.gemm(ones(2**22), tenths), 0.1 * 2**22, rtol=3e-4)  # a running sum is 4% off
    np.testing.assert_allclose(ck.pool(tenths, 2**22 - 1, op="mean", axes=0), 0.1, rtol=1e-6)


@pytest.mark.parametrize("largest", [2**12, 2**12 + 1, 2**26, 2**27 + 1, 2**62 + 1])
@pytest.mark.parametrize("depth", [1, 3])
def test_integers_stay_exact_around_the_limits_of_floats(largest, depth):
    a = np.full((2, depth), largest)
    assert_equal(ck.gemm(a, -a.T), a @ -a.T)


@pytest.fixture
def transforms(monkeypatch):
    """The FFT routes that have run. Every call chooses its route afresh, and takes an FFT where it may."""
    taken, sums = [], fft.Spectral.sums
    monkeypatch.setattr(calls, "_jobs", {})
    monkeypatch.setattr(fft, "_choice", fft._choice.__wrapped__)
    monkeypatch.setattr(fft, "_direct_nanoseconds", lambda problem: np.inf)
    monkeypatch.setattr(fft.Spectral, "sums", lambda route, *args: taken.append(route) or sums(route, *args))
    return taken


@pytest.mark.parametrize("block_bytes", [1024, 1 << 20], ids=["in parts", "whole"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float32", "complex128"])
@pytest.mark.parametrize(
    ("function", "x_shape", "w_shape", "options"),
    [
        (ck.convolve, (900,), (301,), {"cval": 3}),
        (ck.correlate, (40, 50), (21, 12), {"boundary": "reflect", "stride": (1, 2), "dilation": (2, 1)}),
        (ck.convolve, (1, 500), (3, 99), {"axes": 1, "ds": [2], "epilogue": np.multiply, "out_dtype": "complex128"}),
        (ck.grouped_conv, (2, 200, 6), (4, 90, 3), {"groups": 2, "padding": "same"}),
    ],
)
def test_transforms(transforms, monkeypatch, block_bytes, dtype, function, x_shape, w_shape, options):
    monkeypatch.setattr(fft, "_BLOCK_BYTES", block_bytes)
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-100, 100, shape).astype(dtype) for shape in (x_shape, w_shape))
    exact = x.dtype.kind in "biu"
    reference.check(function, x, w, method="auto" if exact else "fft", **options)
    assert transforms
    if exact:
        assert_equal(function(x, w, method="auto", **options), function(x, w, method="direct", **options))


def test_integers_take_an_fft_only_while_it_is_exact(transforms):
    rng, taken = np.random.default_rng(0), []
    for bits in range(10, 32):
        x, w = (2**bits - rng.integers(0, 3, length) for length in (3000, 700))  # the norms are at their bounds
        transforms.clear()
        assert_equal(ck.convolve(x, w, method="auto"), np.convolve(x, w))
        taken.append(bool(transforms))
    assert taken == sorted(taken, reverse=True)
    assert taken[0]
    assert not taken[-1]


@pytest.mark.parametrize("options", [{}, {"method": "direct"}, {"method": "auto", "cval": 2**50 + 1}])
def test_integers_take_no_fft_unasked_or_beside_a_large_cval(transforms, options):
    x = np.arange(500) % 7
    reference.check(ck.convolve, x, x[:99], **options)
    assert not transforms


def test_a_warm_call_chooses_no_route(monkeypatch):
    x = random(300, "float32")
    expected = ck.convolve(x, x[:5], method="auto")
    for module in (fft, product.filters):
        monkeypatch.setattr(module, "route", lambda problem: pytest.fail("chose again"))
    assert_equal(ck.convolve(x, x[:5], method="auto"), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [1, 2])
def test_broadcast_arrays_results_are_read_without_a_warning(rows):
    x, _ = np.broadcast_arrays(np.arange(4.0), np.ones((rows, 1)))
    assert_equal(ck.convolve(x, [[1, 1]], "valid"), [[1, 3, 5]] * rows)


def foreign(array):
    """The same values in the other byte order, one byte off their alignment."""
    result = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype.newbyteorder()).reshape(array.shape)
    result[...] = array
    return result


@pytest.mark.parametrize("dtype", [name for name in DTYPES if np.dtype(name).itemsize > 1 and name != "uint64"])
def test_foreign_byte_order_and_misaligned_bytes(dtype):
    x, w, bias = random((2, 40, 30, 2), dtype), random((2, 3, 3, 2), dtype), random(2, dtype)
    cases = [
        lambda f, **out: ck.gemm(f(x), f(w[0, 0].T), **out),
        lambda f, **out: ck.grouped_conv(f(x), f(w), boundary="wrap", padding=1, ds=[f(bias)], epilogue=np.add, **out),
        lambda f, **out: ck.grouped_conv(f(x), f(w[..., :1]), groups=2, **out),
        lambda f, **out: ck.pool(f(x), 3, op="mean", axes=(1, 2), **out),
        lambda f, **out: ck.pool(f(x), 3, op="absmax", axes=(1, 2), padding=1, **out),
    ]
    if x.dtype.kind != "c":
        cases.append(lambda f, **out: ck.pool(f(x), 3, axes=(1, 2), return_indices=True, **out)[0])
    for call in cases:
        expected = call(np.asarray)
        out = foreign(np.zeros_like(expected))
        assert call(foreign, out=out) is out
        assert_equal(out.astype(expected.dtype), expected)


def stored(values, dtype):
    """`values`, through a product that leaves them as they are."""
    values = np.asarray(values)
    return ck.gemm(values[:, None], np.ones(1, values.dtype), out_dtype=dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_float64_is_rounded_once(dtype):
    dtype = np.dtype(dtype)
    unsigned = f"u{dtype.itemsize}"
    top = int(np.array(ml_dtypes.finfo(dtype).max, dtype).view(unsigned))
    every = np.arange(top + 1, dtype=unsigned).view(dtype).astype(np.float64)
    below, above = every[:-1], every[1:]
    middle = (below + above) / 2
    for sign in (1, -1):
        # Through float32, both neighbours of a tie would become the tie.
        assert_equal(stored(sign * np.nextafter(middle, 0), dtype), sign * below)
        assert_equal(stored(sign * np.nextafter(middle, np.inf), dtype), sign * above)
        assert_equal(stored(sign * middle, dtype), sign * np.where(np.arange(top) % 2, above, below))


def test_int64_is_rounded_once():
    tie = 2**60 + 2**52
    expected = np.array([2.0**60, 2.0**60, 2.0**60 + 2.0**53])
    for sign in (1, -1):
        assert_equal(stored(sign * np.array([tie - 1, tie, tie + 1]), "bfloat16"), sign * expected)


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [name for name in DTYPES if "int" in name])
def test_integer_stores_round_to_even_and_saturate(source, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([0.5, 1.5, 2.5, -1.5, np.nan, np.inf, -np.inf, 1e30, -1e30, float(most + 1)], source)
    assert stored(values, dtype).tolist() == [0, 2, 2, max(-2, least), 0, most, least, most, least, most]
    wide = [-(2**63), -1, 2**63 - 1]
    assert stored(wide, dtype).tolist() == [min(max(value, least), most) for value in wide]


def test_other_stores():
    values = [0.0, 1e-300, 1e300, -np.inf, np.nan]
    assert_equal(stored(values, bool), [False, True, True, True, True])
    assert_equal(stored(values, "float8_e4m3fn"), [0, 0, 448, -448, np.nan])
    assert_equal(stored(values, "float8_e5m2"), [0, 0, 57344, -57344, np.nan])
    assert_equal(stored(values, "bfloat16"), [0, 0, np.inf, -np.inf, np.nan])


def test_no_floating_point_error_escapes():
    x = np.array([np.inf, -np.inf, 1e38, 1e38, 1e-30, np.nan], np.float32)
    with np.errstate(all="raise"):
        ck.gemm(x[:, None], x[None], epilogue=np.log, out_dtype=np.int8)
        for op in OPS:
            ck.pool(x, 2, op=op, padding=2, out_dtype=np.float16)
