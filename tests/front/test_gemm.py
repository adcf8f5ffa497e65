"""The values that `gemm` gives, on every executor."""

import numpy as np
import pytest

import ckarray as ck
from ckarray import epilogue as ep
from ckarray import reference
from tests.support import FORMS, assert_equal, check, for_executor, laid_out, random, strategies

INF, NAN = np.inf, np.nan
# One dtype that the tuned kernels take, and one that they leave to the general kernel.
both_routes = pytest.mark.parametrize("dtype", ["float16", "float32"])


def operands(m, n, k, dtype):
    return random((m, k), dtype, 1), random((k, n), dtype, 2)


def bias_relu(acc, bias):
    return ep.relu(acc + bias)


@pytest.mark.slow
def test_any_call(executor):
    strategies.explore(executor, ck.gemm, strategies.gemms())


@both_routes
@pytest.mark.parametrize("size", [(1, 1, 1), (1, 72, 200), (200, 1, 72), (129, 136, 72), (67, 33, 301), (8, 8, 4104)])
def test_sizes(executor, size, dtype):
    check(executor, ck.gemm, *operands(*size, dtype))


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ((9,), (9,), ()),
        ((9,), (9, 5), (5,)),
        ((4, 9), (9,), (4,)),
        ((9,), (2, 3, 9, 5), (2, 3, 5)),
        ((2, 3, 4, 9), (9,), (2, 3, 4)),
        ((3, 4, 9), (9, 5), (3, 4, 5)),
        ((2, 1, 4, 9), (3, 9, 5), (2, 3, 4, 5)),
        ((2, 1, 2, 1, 2, 4, 9), (3, 1, 3, 1, 9, 5), (2, 3, 2, 3, 2, 4, 5)),
        ((0, 9), (9, 5), (0, 5)),
        ((4, 9), (9, 0), (4, 0)),
        ((0, 4, 9), (9, 5), (0, 4, 5)),
        ((4, 0), (0, 5), (4, 5)),
    ],
    ids=str,
)
def test_shapes_are_matmuls(executor, a, b, result):
    assert check(executor, ck.gemm, random(a, "f4"), random(b, "f4", 1), form=None).shape == result


def test_a_descriptor_may_repeat_the_shapes(executor):
    check(executor, ck.gemm, random((3, 4, 9), "f4"), random((3, 9, 5), "f4"), ck.GemmParam(4, 5, 9, batch=3))


@both_routes
def test_an_empty_sum_is_zero_and_the_epilogue_runs(executor, dtype):
    assert_equal(check(executor, ck.gemm, *operands(2, 3, 0, dtype), epilogue=lambda acc: acc + 1), 1)


@both_routes
def test_more_batches_than_a_grid_axis_holds(executor, dtype):
    if executor.name == "emulator":
        pytest.skip("70000 blocks take the emulator too long")
    check(executor, ck.gemm, random((70000, 2, 8), dtype), random((70000, 8, 8), dtype))


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float32", "float32", "float32"),
        ("float64", "float64", "float64"),
        ("complex64", "complex64", "complex64"),
        ("complex128", "complex128", "complex128"),
        ("float8_e4m3fn", "float8_e4m3fn", "float32"),
        ("float8_e5m2", "float8_e4m3fn", "float32"),
        ("bool", "bool", "int32"),
        ("int8", "int8", "int32"),
        ("uint8", "int8", "int32"),
        ("int16", "bool", "int64"),
        ("uint32", "int32", "int64"),
        ("int64", "int64", "int64"),
        ("int8", "float16", "float16"),
        ("int32", "float32", "float64"),
        ("float16", "bfloat16", "float32"),
        ("float8_e5m2", "float16", "float32"),
        ("float64", "complex64", "complex128"),
    ],
)
def test_dtype_table(executor, a, b, result):
    assert check(executor, ck.gemm, random((19, 40), a), random((40, 24), b), form=None).dtype == result


@pytest.mark.parametrize(("depth", "result"), [(33025, "int32"), (33026, "int64")])
def test_a_byte_sum_widens_before_it_can_overflow(executor, depth, result):
    full = np.full(depth, 255, "u1")
    got = check(executor, ck.gemm, full, full, form=None)
    assert (got.dtype, got) == (result, depth * 255**2)


@pytest.mark.parametrize(
    ("dtype", "values", "result"),
    [
        ("float32", [0.1, 2], "float32"),
        ("int8", [1, -2], "int32"),
        ("int8", [1, 200], "int64"),
        ("int8", [0.5, 1], "f8"),
    ],
)
def test_a_list_takes_the_other_dtype_if_it_fits(executor, dtype, values, result):
    assert check(executor, ck.gemm, random((3, 2), dtype), values, form=None).dtype == result


def test_either_byte_order_on_the_cpu():
    a, b = (array.astype(array.dtype.newbyteorder()) for array in operands(5, 6, 7, "f4"))
    out = np.zeros((5, 6), a.dtype)
    assert reference.check(ck.gemm, a, b, ds=[b[0]], epilogue=bias_relu, out=out) is out


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        ("float16", "float32"),
        ("float16", "float8_e4m3fn"),
        ("bfloat16", "int8"),
        ("float32", "bfloat16"),
        ("float32", "complex64"),
        ("float64", "float16"),
        ("int8", "float32"),
        ("int8", "int16"),
    ],
)
def test_out_dtype(executor, dtype, result):
    assert check(executor, ck.gemm, *operands(19, 24, 40, dtype), out_dtype=result, form=None).dtype == result


@pytest.mark.parametrize(("dtype", "result"), [("float16", "float64"), ("float32", "complex128")])
def test_a_double_result_sums_in_double(executor, dtype, result):
    """float32 cannot hold the total, so no lucky order of the terms can pass."""
    a = np.array([2**15, 2**-14, -(2**15)] * 7 + [2**15, 2**-14, 0], dtype)
    assert_equal(check(executor, ck.gemm, a, np.ones(24, dtype), out_dtype=result), 2**15 + 2**-11)


@pytest.mark.parametrize(
    ("dtype", "values", "result", "expected"),
    [
        (
            "f4",
            [0.5, 1.5, 2.5, -0.5, -1.5, 127.5, -200, INF, -INF, NAN],
            "i1",
            [0, 2, 2, 0, -2, 127, -128, 127, -128, 0],
        ),
        ("f4", [-0.6, 254.5, 255.5, 1e9, NAN], "u1", [0, 254, 255, 255, 0]),
        ("f4", [2**31, -(2**32), 2**31 - 128, NAN], "i4", [2**31 - 1, -(2**31), 2**31 - 128, 0]),
        ("f8", [2.0**63, -1e30, 2.5, NAN], "i8", [2**63 - 1, -(2**63), 2, 0]),
        ("i8", [2**40, -1, 7], "u2", [65535, 0, 7]),
        ("f4", [17, 19, 465, -INF, NAN, 3 * 2**-10], "float8_e4m3fn", [16, 20, 448, -448, NAN, 2**-8]),
        ("f4", [9, 11, 61440, INF, NAN, 2**-17], "float8_e5m2", [8, 12, 57344, 57344, NAN, 0]),
        ("f4", [2049, 2051, 65519, 65520, 3 * 2**-25], "f2", [2048, 2052, 65504, INF, 2**-23]),
        # By way of float32, each of these would land on a tie and then round down.
        ("f8", [2049 + 1e-9], "f2", [2050]),
        ("f8", [257 + 1e-9], "bfloat16", [258]),
        ("f8", [17 + 1e-9], "float8_e4m3fn", [18]),
    ],
)
def test_stores_round_once_to_even_and_saturate(executor, dtype, values, result, expected):
    column = np.array(values, dtype)[:, None]
    assert_equal(check(executor, ck.gemm, column, np.ones(1, dtype), out_dtype=result), expected)


def test_the_sum_is_not_rounded_before_the_epilogue(executor):
    a, b = np.zeros((8, 8), "f2"), np.ones((8, 8), "f2")
    a[:, :2] = 2048, 1
    assert_equal(check(executor, ck.gemm, a, b, ds=[np.full(8, -2048, "f2")], epilogue=bias_relu), 1)


@both_routes
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("which", ["a", "b", "d", "out"])
def test_views(executor, which, form, dtype):
    arrays = dict(zip("ab", operands(40, 24, 72, dtype), strict=True), d=random((40, 24), dtype))
    a, b, d = (laid_out(array, form if name == which else "contiguous") for name, array in arrays.items())
    check(executor, ck.gemm, a, b, ds=[d], epilogue=bias_relu, form=form if which == "out" else "contiguous")


def test_a_bias_one_element_into_its_buffer(executor):
    ones, bias = laid_out(np.ones((64, 64), "f2"), "contiguous"), laid_out(np.ones(64, "f2"), "misaligned")
    assert_equal(check(executor, ck.gemm, ones, ones, ds=[bias], epilogue=bias_relu), 65)


@both_routes
@pytest.mark.parametrize("held", [(1, 16, 24), (3, 1, 24), (3, 16, 1), (1, 1, 1)], ids=str)
def test_broadcast_operands(executor, held, dtype):
    spread, whole = np.broadcast_to(random(held, dtype), (3, 16, 24)), random((3, 24, 16), dtype)
    check(executor, ck.gemm, spread, whole)
    check(executor, ck.gemm, whole, spread)


def test_one_matrix_broadcast_a_thousand_times(executor):
    a = np.broadcast_to(np.float32([[1, 2], [3, 4]]), (1000, 2, 2))
    assert_equal(check(executor, ck.gemm, a, np.ones((2, 1), "f4")), [[[3], [7]]] * 1000)


@both_routes
def test_ds_broadcast_each_in_its_own_way(executor, dtype):
    ds = [random((40, 1), "f4"), random(24, "bfloat16"), random((2, 1, 1), "i1"), random((), "f2"), 0.25]
    a, b = random((2, 40, 72), dtype), random((72, 24), dtype)
    check(executor, ck.gemm, a, b, ds=ds, epilogue=lambda acc, r, c, z, s, t: acc * r * s + c + z * t)


@pytest.mark.parametrize(
    ("a", "b", "d"), [((9,), (2, 9, 5), (2, 5)), ((2, 4, 9), (9,), (4,)), ((9,), (9,), ())], ids=str
)
def test_ds_follow_a_result_that_lacks_an_axis(executor, a, b, d):
    check(executor, ck.gemm, random(a, "f4"), random(b, "f4", 1), ds=[random(d, "f4")], epilogue=bias_relu)


@both_routes
def test_squaring_a_matrix_into_itself(executor, dtype):
    size = for_executor(executor, emulator=160, otherwise=512)
    a = executor.put(np.ones((size, size), dtype))
    assert ck.gemm(a, a, out=a) is a
    assert_equal(executor.get(a), size)


OVERLAPS = {
    "a": lambda a, b, d: {"out": a[:-8]},
    "b transposed": lambda a, b, d: {"out": b.T},
    "a, shifted": lambda a, b, d: {"out": a[8:]},
    "d": lambda a, b, d: {"out": d[:-8], "ds": [d[:-8]]},
    "d, added to": lambda a, b, d: {"out": d[:-8], "ds": [d[:-8]], "store": "add"},
    "d, split": lambda a, b, d: {"out": d[:-8], "ds": [d[:-8]], "k_batch": 2},
    "d, shifted": lambda a, b, d: {"out": d[8:], "ds": [d[:-8]]},
    "d transposed": lambda a, b, d: {"out": d[:-8], "ds": [d[:-8].T]},
    "a row of it is d": lambda a, b, d: {"out": d[:-8], "ds": [d[0]]},
    "a, added to": lambda a, b, d: {"out": a[:-8], "store": "add"},
}


@both_routes
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_out_may_overlap_an_input(executor, overlap, dtype):
    a, b, d = (executor.put(random((rows, 136), dtype, seed)) for seed, rows in enumerate([144, 136, 144]))
    options = {"ds": [0.5]} | OVERLAPS[overlap](a, b, d)
    assert reference.check(ck.gemm, a[:-8], b, epilogue=bias_relu, **options) is options["out"]


def test_a_d_may_be_the_transpose_of_out(executor):
    """It starts at out's address, as a d that is out does. The result takes several blocks on the CPU too."""
    a, out = executor.put(random((400, 8), "f4")), executor.put(random((400, 400), "f4"))
    assert reference.check(ck.gemm, a, a.T, ds=[out.T], epilogue=np.add, out=out) is out


@pytest.mark.parametrize(
    ("dtype", "result", "k_batch"),
    [("f2", "f2", 1), ("f2", "f4", 3), ("f4", "f4", 3), ("c8", "c8", 1), ("i1", "i2", 1)],
)
def test_store_add(executor, k_batch, dtype, result):
    a, b = operands(19, 24, 400, dtype)
    check(executor, ck.gemm, a, b, out=random((19, 24), result), store="add", k_batch=k_batch, form="sliced")


def test_store_add_rounds_once(executor):
    a, b = np.zeros((8, 8), "f2"), np.ones((8, 8), "f2")
    a[:, :2] = 2048, 1
    assert_equal(check(executor, ck.gemm, a, b, out=np.full((8, 8), -2048, "f2"), store="add"), 1)


def test_store_add_saturates(executor):
    ones = np.ones((2, 2), "i1")
    assert_equal(check(executor, ck.gemm, ones, ones, out=np.full((2, 2), 2**31 - 1, "i4"), store="add"), 2**31 - 1)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize("k_batch", [None, 1, 2, 7, 10**6])
def test_k_batch(executor, k_batch, dtype):
    check(executor, ck.gemm, random((2, 9, 1000), dtype), random((1000, 16), dtype), k_batch=k_batch)


@pytest.mark.parametrize("k_batch", [None, 1, 2, 3, 64])
def test_parts_meet_in_the_accumulators_type(executor, k_batch):
    b = np.zeros((8192, 8), "bfloat16")
    b[0], b[1], b[-1] = 256, 1, -256
    assert_equal(check(executor, ck.gemm, np.ones((8, 8192), "bfloat16"), b, k_batch=k_batch), 1)


@both_routes
@pytest.mark.parametrize("k_batch", [None, 1, 2, 3, 64])
def test_the_epilogue_sees_the_whole_sum(executor, k_batch, dtype):
    a, b = np.ones((8, 8192), dtype), np.ones((8192, 8), dtype)
    b[4096:] = -1
    assert_equal(check(executor, ck.gemm, a, b, ds=[np.ones(8, dtype)], epilogue=bias_relu, k_batch=k_batch), 1)


def test_the_same_bits_every_time(executor):
    depth, runs = (65536, 50) if executor.name == "gpu" else (8192, 3)
    a, b = map(executor.put, operands(16, 16, depth, "f2"))
    first = executor.get(reference.check(ck.gemm, a, b)).tobytes()
    assert all(executor.get(ck.gemm(a, b)).tobytes() == first for _ in range(runs))


def test_a_long_sum_does_not_stall(executor):
    # A plain chain of float32 additions would lose every one of the small terms.
    a = np.full(2**17, 2**-24, "f4")
    a[0] = 1
    check(executor, ck.gemm, a, np.ones_like(a), k_batch=1, precision="ieee")


@pytest.mark.parametrize("precision", ["auto", "ieee", "fast", "tf32"])
def test_precision(executor, precision):
    check(executor, ck.gemm, *operands(40, 24, 520, "f4"), precision=precision)


def test_float32_is_not_cut_to_tf32_unasked(executor):
    size = for_executor(executor, emulator=128, otherwise=1024)
    a = np.full((size, size), 1 + 2**-12, "f4")
    assert_equal(executor.get(ck.gemm(executor.put(a), executor.put(np.eye(size, dtype="f4")))), a)


@pytest.mark.parametrize("bits", [0x7F800001, 0x7FFFFFFF, 0x7F800000, 0x7F7FFFFF], ids=hex)
def test_float32_keeps_nan_inf_and_its_largest_value(executor, bits):
    size = for_executor(executor, emulator=128, otherwise=1024)
    a, b = np.ones((2, size, size), "f4")
    a.view("u4")[0, 0] = bits
    got = executor.get(ck.gemm(executor.put(a), executor.put(b)))
    assert_equal(got[0], a[0, 0])
    assert_equal(got[1:], size)


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
@pytest.mark.parametrize("k_batch", [1, 2])
def test_nan_and_inf_stay_in_their_rows_and_columns(executor, k_batch, dtype):
    a, b = operands(21, 24, 136, dtype)
    a[3, 0], a[20, -1], a[7, 5], a[7, 130], b[-1, 23], b[0, 2] = NAN, INF, INF, -INF, NAN, -INF
    expected = np.ones((21, 24), bool)
    expected[[3, 7, 20]] = expected[:, [2, 23]] = False
    assert_equal(np.isfinite(check(executor, ck.gemm, a, b, k_batch=k_batch)), expected)


@pytest.mark.parametrize(("epilogue", "expected"), [(ep.softplus, [0, np.log(2), 200]), (ep.sigmoid, [0, 0.5, 1])])
def test_activations_do_not_overflow(executor, epilogue, expected):
    got = check(executor, ck.gemm, np.float32([[-200], [0], [200]]), np.ones(1, "f4"), epilogue=epilogue)
    np.testing.assert_allclose(got, expected, rtol=3e-7)
