"""The oracle against values worked by hand and against SciPy's other routines, and `check` against planted faults."""

from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from ckarray import reference
from ckarray.reference import _arrays, _conv

INF, NAN = np.inf, np.nan


def normal(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def line(x, w, **options):
    return reference.grouped_conv([x], [[w]], layout="channels_first", **options)[0]


def returning(name, result):
    """A stand-in for one of ckarray's functions."""

    def function(*args, **options):
        return result

    function.__name__ = name
    return function


def accepts(name, result, *args, **options):
    try:
        reference.check(returning(name, result), *args, **options)
    except AssertionError:
        return False
    return True


def test_gemm_is_wide():
    assert reference.gemm(np.float16([[2048, 1]]), np.float16([1, 1])).tolist() == [2049.0]
    assert reference.gemm(np.complex64([1j]), np.complex64([1j])) == np.complex128(-1)
    assert reference.gemm(np.uint8([255, 255]), np.int8([-128, -128])).dtype == np.int64
    assert reference.gemm(np.int64([2**53, 1]), np.int64([1, 1])) == 2**53 + 1
    assert reference.gemm(np.int64([2**62, 2**62]), np.int64([1, 1])) == -(2**63)


def test_a_list_is_not_rounded():
    assert reference.gemm(np.float16([1]), [0.1]) == 0.1
    assert reference.gemm(np.float16([1]), [100000.1]) == 100000.1
    assert reference.gemm([300], np.uint8([1])) == 300
    assert reference.gemm([0.5], np.uint8([1])) == 0.5


def test_out_is_read_and_not_written():
    out = np.float32([[10]])
    assert reference.gemm([[2.0]], [[3.0]], ds=[1], epilogue=np.subtract, out=out, store="add") == 15
    assert reference.gemm([[2.0]], [[3.0]], out=out) == 6
    assert out == 10


def test_epilogue_counts_with_bools_and_wraps_only_at_64_bits():
    assert reference.gemm([2.0], [3.0], epilogue=lambda acc: (acc > 0) + (acc > 1)) == 2
    a = np.int8([64])
    assert reference.gemm(a, a, epilogue=lambda acc: acc * 2**19) == 2**31
    assert reference.gemm(a, a, ds=[np.array(2**51)], epilogue=np.multiply) == -(2**63)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [21, 32, 43]),
        ({"padding": 1}, [10, 21, 32, 43, 4]),
        ({"padding": "full", "dilation": 2}, [10, 20, 31, 42, 3, 4]),
        ({"padding": "same"}, [21, 32, 43, 4]),
        ({"padding": "same", "stride": 3}, [21, 4]),
        ({"padding": "same", "stride": 4}, [21]),
        ({"padding": "same", "dilation": 3}, [30, 41, 2, 3]),
        ({"padding": "causal"}, [10, 21, 32, 43]),
        ({"padding": [(2, 0)], "stride": 2}, [0, 21, 43]),
        ({"padding": 2, "boundary": "reflect"}, [12, 11, 21, 32, 43, 44, 34]),
        ({"padding": 2, "boundary": "mirror"}, [23, 12, 21, 32, 43, 34, 23]),
        ({"padding": 2, "boundary": "nearest"}, [11, 11, 21, 32, 43, 44, 44]),
        ({"padding": 2, "boundary": "wrap"}, [43, 14, 21, 32, 43, 14, 21]),
    ],
)
def test_conv_by_hand(options, expected):
    assert_array_equal(line([1, 2, 3, 4], [1, 10], **options), expected)


def test_conv_does_not_conjugate_and_dilation_spreads_no_nan():
    assert_array_equal(line([1j, 2], [1j]), [-1, 2j])
    assert_array_equal(line([1, NAN, 3, 4], [1, 10], dilation=2), [31, NAN])


@pytest.mark.parametrize("boundary", ["constant", "reflect", "mirror", "nearest", "wrap"])
@pytest.mark.parametrize("length", [1, 2, 3, 5])
@pytest.mark.parametrize("pads", [(7, 7), (11, 1), (0, 13)])
def test_long_pads_hold_what_ndimage_says(boundary, length, pads):
    x = np.arange(1.0, length + 1)
    for position, value in enumerate(line(x.tolist(), [1.0], padding=[pads], boundary=boundary), -pads[0]):
        assert value == ndimage.correlate1d(x, np.arange(-20, 21) == position, mode=boundary)[0]


def test_conv_layouts_and_groups():
    x, w = normal((2, 5, 6, 3, 4), "f8"), normal((3, 2, 2, 3, 4), "f8")  # NHWGC, GKYXC
    taps = [(i, j) for i in range(2) for j in range(3)]
    expected = sum(np.einsum("nhwgc,gkc->nhwgk", x[:, i : i + 4, j : j + 4], w[:, :, i, j]) for i, j in taps)
    assert_allclose(reference.grouped_conv(x, w, layout=("NHWGC", "GKYXC", "NHWGK")), expected)
    assert_allclose(reference.grouped_conv(x.T, w.T, layout=("CGWHN", "CXYKG", "KGWHN")), expected.T)
    assert_allclose(reference.grouped_conv(x[..., 1, :], w[1], layout=("NHWC", "KYXC", "NHWK")), expected[..., 1, :])
    x, w, expected = x.reshape(2, 5, 6, 12), w.reshape(6, 2, 3, 4), expected.reshape(2, 4, 4, 6)
    assert_allclose(reference.grouped_conv(x, w, groups=3), expected)
    assert_allclose(reference.grouped_conv(x[1], w, groups=3), expected[1])
    x, w, expected = (np.moveaxis(array, -1, 1) for array in (x, w, expected))
    assert_allclose(reference.grouped_conv(x, w, groups=3, layout="channels_first"), expected)


@pytest.mark.parametrize("dtype", ["i8", "f8", "c16"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_large_problems_get_the_sums_that_scipy_gives(monkeypatch, rank, dtype):
    x, w = 9 * normal((2, *(7, 6, 9)[:rank], 6), "f8"), 9 * normal((4, *(3, 1, 2)[:rank], 3), "f8")
    x, w = (((1 + 2j) * array if dtype == "c16" else array).astype(dtype) for array in (x, w))
    options = {"stride": (2, 3, 1)[:rank], "dilation": (2, 1, 3)[:rank], "padding": [(3, 1)] * rank, "groups": 2}
    results = []
    for work in (INF, 0):
        monkeypatch.setattr(_conv, "_SCIPY_WORK", work)
        results.append(reference.grouped_conv(x, w, **options))
    assert_allclose(*results, atol=1e-9)


def test_descriptors_are_read_by_their_fields():
    fields = {"strides": (2,), "dilations": (1,), "left_pads": (1,), "right_pads": (0,)}
    assert_array_equal(line([1, 2, 3], [1, 10], param=SimpleNamespace(G=1, ndim=1, **fields)), [10, 32])
    assert_array_equal(reference.pool([1, 2, 3], SimpleNamespace(window_lengths=(2,), **fields), op="sum"), [1, 5])


@pytest.mark.parametrize(
    ("x", "window", "options", "values", "indices"),
    [
        ([1, 2, -INF, -INF], 2, {}, [2, -INF], [1, 2]),
        ([1, NAN, NAN, NAN], 2, {"op": "min"}, [NAN, NAN], [1, 2]),
        ([1, NAN, NAN, NAN], 2, {"skip_nan": True}, [1, NAN], [0, -1]),
        ([-3, 3, 1, -2], 2, {"op": "absmax"}, [3, 2], [0, 3]),
        ([3j, 3 + 4j], 2, {"op": "absmax"}, [5], [1]),
        ([-1, -2, -3], 2, {"padding": 1, "ceil_mode": True}, [-1, -2], [0, 1]),
        ([1, 2, 3], 2, {"ceil_mode": True}, [2, 3], [1, 2]),
        ([1, 2, 3], 1, {"stride": 4, "ceil_mode": True}, [1], [0]),
        ([5.0], 1, {"padding": [(0, 1)], "op": "min"}, [5, INF], [0, -1]),
        (np.int8([5]), 1, {"padding": [(1, 0)]}, [-128, 5], [-1, 0]),
        (np.array([5], float8_e4m3fn), 1, {"padding": [(1, 0)]}, [-448, 5], [-1, 0]),
        (np.int64([-(2**63)]), 1, {"op": "absmax"}, [2**63], [0]),
        ([1, 2, 9], 2, {"padding": [(1, 0)], "boundary": "wrap"}, [9, 9], [2, 2]),
        ([1, 9, 2, 8, 3], 2, {"dilation": 2, "stride": 1}, [2, 9, 3], [2, 1, 4]),
        ([[1, 4], [4, 2]], 2, {}, [[4]], [[1]]),
        ([[1, 4], [3, 2]], 2, {"axes": 0}, [[3, 4]], [[2, 1]]),
        ([[1, 4], [3, 2]], (2,), {"layout": "channels_first"}, [[4], [3]], [[1], [2]]),
        ([[[1, 4], [3, 2]]], (2,), {"layout": "channels_last"}, [[[3, 4]]], [[[2, 1]]]),
    ],
)
def test_extremes_by_hand(x, window, options, values, indices):
    got = reference.pool(x, window, return_indices=True, **options)
    assert_array_equal(got[0], values)
    assert_array_equal(got[1], indices)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        ([3, 6, 9, 12], {"op": "sum"}, [9, 27, 12]),
        ([3, 4, 0, 12], {"op": "sumsq"}, [25, 160, 144]),
        ([3j, 4, 3j, 12], {"op": "l2"}, [5, 13, 12]),
        ([3, 6, 9, 12], {"op": "mean"}, [4.5, 9, 12]),
        ([3, 6, 9, 12], {"op": "mean", "count_include_pad": True}, [3, 9, 6]),
        ([3, 6, 9, 12], {"op": "mean", "boundary": "nearest"}, [4, 9, 12]),
        ([3, NAN, 9, NAN], {"op": "mean", "skip_nan": True}, [3, 9, NAN]),
        ([3, NAN, 9, NAN], {"op": "sum", "skip_nan": True}, [3, 9, 0]),
    ],
)
def test_sums_by_hand(x, options, expected):
    # The windows are (pad, 0, 1), (1, 2, 3) and (3, pad, overhang).
    assert_array_equal(reference.pool(x, 3, stride=2, padding=1, ceil_mode=True, **options), expected)


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("i1", [0.5, 1.5, -2.5, 127.5, -INF, NAN], [0, 2, -2, 127, -128, 0]),
        ("i8", [2.0**63, -1e30], [2**63 - 1, -(2**63)]),
        ("u8", [-1, 2**62 + 1], [0, 2**62 + 1]),
        ("f2", [65519, 65520, 2.0**-25, 1.5 * 2.0**-24, 2049], [65504, INF, 0, 2.0**-23, 2048]),
        (bfloat16, [257, 257 + 1e-9], [256, 258]),
        (float8_e4m3fn, [17, 19, 1e9, -INF, NAN], [16, 20, 448, -448, NAN]),
        (float8_e5m2, [INF, 2.0**-16], [57344, 2.0**-16]),
    ],
)
def test_rounding_into_a_dtype(dtype, values, expected):
    assert_array_equal(_arrays.stored(np.array(values), np.dtype(dtype)), expected)


def test_check_returns_the_result_and_reads_the_inputs_first():
    def gemm(a, b, out):
        return np.matmul(a, b, out=out)

    a = normal((5, 5))
    assert reference.check(gemm, a, a, out=a) is a


def test_check_names_the_worst_element():
    a = np.ones((3, 4), "f4")
    result = a @ a.T
    result[0, 1], result[2, 1] = 4.5, 7
    with pytest.raises(AssertionError, match=r"2 of 9 .* at \(2, 1\): got 7.0, expected 4.0, allowed \d"):
        reference.check(returning("gemm", result), a, a.T)


def test_check_refuses_another_shape_dtype_or_function():
    a = np.ones((2, 2), "f4")
    assert not accepts("gemm", (a @ a)[:1], a, a)
    assert not accepts("gemm", (a @ a).astype("f8"), a, a)
    with pytest.raises(TypeError, match=r"one of ckarray's .*gemm, grouped_conv, .*pool"):
        reference.check(np.matmul, a, a)


@pytest.mark.parametrize("epilogue", [None, lambda acc: np.maximum(acc * 1e-6 + 1e-3, 0)])
def test_check_sees_one_term_lost_among_thousands(epilogue):
    a, b = normal((1, 4096)), normal((4096, 1), seed=1)
    a[0, -1] = b[-1, 0] = 0.3
    finish = epilogue or (lambda acc: acc)
    assert accepts("gemm", finish(a @ b), a, b, epilogue=epilogue)
    assert not accepts("gemm", finish(a[:, :-1] @ b[:-1]), a, b, epilogue=epilogue)


@pytest.mark.parametrize("depth", [100, 256, 4096, 65536])
def test_check_allows_blocked_sums_whose_errors_lean_one_way(depth):
    a = np.repeat(np.linspace(1, 2, 50, dtype="f4")[:, None], depth, axis=1)
    blocks = np.cumsum(a.reshape(50, -1, min(depth, 256)), axis=2)[..., -1]
    assert accepts("gemm", np.cumsum(blocks, axis=1)[:, -1], a, np.ones(depth, "f4"), precision="ieee")


def test_check_allows_tensor_cores_to_truncate():
    a = np.abs(normal(16384, "f2"))
    total = np.float32(0)
    for part in (a.astype("f8") ** 2).reshape(-1, 16).sum(axis=1):
        total = np.float32(total + part)
        total -= 2 * np.spacing(total)
    assert accepts("gemm", total, a, a, out_dtype="f4")


def test_check_allows_tf32_only_when_asked():
    a, one = np.float32([1 + 2**-12]), np.float32([1])
    assert accepts("gemm", np.float32(1), a, one, precision="tf32")
    assert not accepts("gemm", np.float32(1), a, one)
    assert not accepts("gemm", np.float32(1), a, one, precision="fast")


def test_check_lets_fast_lose_only_what_is_tiny_within_its_own_row():
    a, b = np.float32([[1, 2**-40], [0, 2**-40]]), np.float32([0, 1])
    assert accepts("gemm", np.float32([0, 2**-40]), a, b, precision="fast")
    assert not accepts("gemm", np.float32([0, 2**-40]), a, b)
    assert not accepts("gemm", np.float32([0, 0]), a, b, precision="fast")


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, d: (acc + 1000) - 1000,
        lambda acc, d: (acc + d) - d,
        lambda acc, d: np.where(acc > 0, acc + d, d) - d,
        lambda acc, d: np.floor(acc * d),
        lambda acc, d: np.sqrt(acc) + 1 / acc,
        lambda acc, d: np.log1p(np.exp(30 * acc)),
        lambda acc, d: acc * 3 > 1,
    ],
)
def test_check_allows_an_epilogue_its_own_rounding(epilogue):
    a, b, d = normal((200, 8)), normal((8, 200), seed=1), 1e4 * normal(200)
    with np.errstate(all="ignore"):
        assert accepts("gemm", epilogue(a @ b, d), a, b, ds=[d], epilogue=epilogue)
        assert not accepts("gemm", epilogue(a @ b + np.float32(0.01), d), a, b, ds=[d], epilogue=epilogue)


def test_check_allows_one_rounding_and_no_more():
    a, one = np.float32([1 + 2**-11 + 2**-16]), np.float32([1])
    assert accepts("gemm", np.float16(1 + 2**-10), a, one, out_dtype="f2")
    assert not accepts("gemm", np.float16(1), a, one, out_dtype="f2")
    assert accepts("gemm", np.float16(INF), 1e5 * a, one, out_dtype="f2")
    assert not accepts("gemm", np.float16(65504), 1e5 * a, one, out_dtype="f2")
    assert accepts("gemm", np.int8(127), 1e5 * a, one, out_dtype="i1")
    assert not accepts("gemm", np.int64(2**60), np.int64([2**60 + 1]), np.int64([1]))


def test_check_sees_a_wrong_edge():
    x, w = normal((1, 20, 20, 8)), normal((4, 3, 3, 8))
    result = reference.grouped_conv(x, w, padding=1).astype("f4")
    assert accepts("grouped_conv", result, x, w, padding=1)
    result[0, -1, 7] = reference.grouped_conv(x, w, padding=1, boundary="nearest")[0, -1, 7]
    assert not accepts("grouped_conv", result, x, w, padding=1)


def test_check_wants_nan_and_inf_in_place():
    a, b = np.float32([[NAN], [INF], [1]]), np.float32([2])
    assert accepts("gemm", np.float32([NAN, INF, 2]), a, b)
    for wrong in [0, INF, 2], [NAN, NAN, 2], [NAN, -INF, 2], [NAN, INF, NAN], [NAN, INF, INF]:
        assert not accepts("gemm", np.float32(wrong), a, b)
    assert not accepts("gemm", np.float32([0, INF, 2]), a, b, epilogue=lambda acc: np.maximum(acc, 0))


def test_check_lets_zero_weights_and_constant_padding_be_skipped():
    def takes(result, x, w, **options):
        x, w = np.float32([x]), np.float32([[w]])
        return accepts("grouped_conv", np.float32([result]), x, w, layout="channels_first", **options)

    assert [takes([value], [INF, 3], [0, 2]) for value in (NAN, 6, 0, INF)] == [True, True, False, False]
    assert [takes([value], [3], [INF, 2], padding="causal") for value in (NAN, 6, INF)] == [True, True, False]
    assert not takes([6], [0, 3], [INF, 2])


def test_check_wants_the_very_element_and_its_index():
    x = np.float32([-0.0, 0.0, 1, NAN])
    x.view("u4")[3] += 5
    assert accepts("pool", (x[[0, 3]], np.int64([0, 3])), x, 2, return_indices=True)
    assert not accepts("pool", (x[[0, 3]], np.int64([1, 3])), x, 2, return_indices=True)
    for wrong in x[[1, 3]], x[[0, 2]], np.float32([-0.0, NAN]):
        assert not accepts("pool", wrong, x, 2)


def test_check_sees_a_wrong_divisor_and_a_running_sum():
    assert not accepts("pool", np.float32([0.5]), np.float32([1]), 2, op="mean", padding="causal")
    assert not accepts("pool", np.float32([1e20, 0]), np.float32([1e20, 1, 1]), 2, op="sum", stride=1)


def test_check_divides_a_means_allowance_too():
    x = np.ones(100, "f4")
    assert accepts("pool", np.float32([1 + 2**-23]), x, 100, op="mean")
    assert not accepts("pool", np.float32([1 + 2**-14]), x, 100, op="mean")


def test_check_allows_store_add_only_its_own_rounding():
    one, options = np.float32([[1]]), {"out": np.float32([[1023]]), "store": "add"}
    assert accepts("gemm", np.float32([[1024 + 2**-13]]), one, one, **options)
    assert not accepts("gemm", np.float32([[1024 + 2**-11]]), one, one, **options)


@pytest.mark.parametrize(("second", "may_win"), [(5j, False), (5j - 2**-21 * 1j, True), (4.999j, False)])
def test_check_lets_a_later_complex_magnitude_win_only_by_rounding(second, may_win):
    x, options = np.complex64([3 + 4j, second]), {"op": "absmax", "return_indices": True}
    assert accepts("pool", (np.float32([5]), np.int64([0])), x, 2, **options)
    assert accepts("pool", (np.float32([5]), np.int64([1])), x, 2, **options) == may_win


def _taken_parts(name, *args, **options):
    """Of the complex values whose parts are 6, an infinity or NaN, those that pass as the one result."""
    shape, parts = getattr(reference, name)(*args, **options).shape, (6, INF, -INF, NAN)
    found = [complex(real, imag) for real in parts for imag in parts]
    return {str(each) for each in found if accepts(name, np.full(shape, each, "c8"), *args, **options)}


@pytest.mark.parametrize(
    ("x", "w", "options", "taken"),
    [
        ([INF + 0j], [2 - 1j], {}, {"(inf-infj)"}),
        ([2 - 1j], [INF + 0j], {}, {"(inf-infj)"}),
        ([INF + 0j, INF + 0j], [1 + 1j, 1 - 1j], {}, {"(inf+nanj)"}),
        ([NAN + 0j], [2 - 1j], {}, {"(nan+nanj)"}),
        ([3 + 0j], [INF + 2j], {}, {"(inf+nanj)"}),
        ([3.0], [INF + 2j], {}, {"(inf+nanj)", "(inf+6j)"}),
        ([INF + 2j], [3.0], {}, {"(inf+nanj)", "(inf+6j)"}),
        ([INF + 0j, 3 + 3j], [0j, 2 + 0j], {}, {"(6+6j)", "(6+nanj)", "(nan+6j)", "(nan+nanj)"}),
        ([INF + 0j], [2 - 1j], {"epilogue": lambda acc: 0.1j - acc.conj()}, {"(-inf-infj)"}),
        ([INF + 0j], [2 - 1j], {"ds": [0.1j], "epilogue": lambda acc, d: acc + d * d}, {"(inf-infj)"}),
    ],
)
def test_check_wants_each_part_of_a_complex_sum(x, w, options, taken):
    x, w = (np.array(each, "c8" if np.iscomplexobj(each) else "f4") for each in (x, w))
    assert _taken_parts("gemm", x, w, **options) == taken


def test_check_conjugates_an_infinity_where_the_call_does():
    x, w = np.complex64([[[INF]]]), np.complex64([[[2 - 1j]]])
    assert _taken_parts("grouped_conv_bwd_data", x, w, input_shape=(1, 1, 1)) == {"(inf+infj)"}
    assert _taken_parts("grouped_conv_bwd_weight", w, x, weight_shape=(1, 1, 1)) == {"(inf+infj)"}
    assert _taken_parts("correlate", x, w) == {"(inf+infj)"}


@pytest.mark.parametrize("options", [{}, {"epilogue": lambda acc: acc + 0}], ids=["plain", "epilogue"])
@pytest.mark.parametrize(("real", "taken"), [(INF, "(inf+6j)"), (NAN, "(nan+6j)")])
def test_check_holds_a_means_finite_part_to_its_value(real, taken, options):
    x = np.complex64([complex(real, 11.9), 0.1j])
    assert _taken_parts("pool", x, 2, op="mean", **options) == {taken}
    assert not accepts("pool", np.complex64([complex(real, 6.01)]), x, 2, op="mean", **options)


def test_check_leaves_the_parts_open_where_an_infinity_is_multiplied_again():
    x, w = np.complex64([[INF]]), np.complex64([2 - 1j])
    in_passes, scaled = _taken_parts("convolve_separable", x, [w, w]), _taken_parts("gemm", x, w, epilogue=np.square)
    assert in_passes == scaled
    assert len(scaled) == 15
    assert "(6+6j)" not in scaled
