"""Lists and NumPy taps beside arrays: the dtype that they count as, and how far their values are rounded."""

import dask.array as da
import numpy as np
import pytest

import ckarray as ck
import ckarray.dask as ckd
from ckarray import reference
from ckarray._problem import dtypes
from tests.support import assert_equal, check, random

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
DERIVATIVE = [0.1, 0.2, -0.3]  # rounded to any of those, its sum is over 1e-4
FLAT = 256

# Each applies the taps once to three equal values.
CALLS = {
    "gemm": lambda run, x, w: run(ck.gemm, x, w),
    "gemm, list first": lambda run, x, w: run(ck.gemm, w, x),
    "convolve": lambda run, x, w: run(ck.convolve, x, w, "valid"),
    "correlate by FFT": lambda run, x, w: run(ck.correlate, x, w, "valid", method="fft"),
    "separable": lambda run, x, w: run(ck.convolve_separable, x[None], [[1.0], w], "valid"),
    "grouped_conv": lambda run, x, w: run(ck.grouped_conv, x.reshape(1, 1, 3), [[w]]),
    "bwd_data": lambda run, x, w: run(
        ck.grouped_conv_bwd_data, x.reshape(1, 1, 3), [[[tap]] for tap in w], input_shape=(1, 1, 1)
    ),
    "bwd_weight": lambda run, x, w: run(
        ck.grouped_conv_bwd_weight, x.reshape(1, 3, 1), [[[tap] for tap in w]], weight_shape=(1, 1, 1)
    ),
}


def checked(executor):
    return lambda *args, **options: check(executor, *args, form=None, **options)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", NARROW)
def test_a_derivative_of_flat_data_is_zero(executor, dtype, name):
    if executor.name == "emulator" and dtype != "float16" and name != "convolve":
        pytest.skip("the same front, and each dtype is a compile")
    result = CALLS[name](checked(executor), np.full(3, FLAT, dtypes.supported("x", dtype)), DERIVATIVE)
    assert result.dtype.name == ("float32" if "float8" in dtype else dtype)
    assert abs(result.astype(float).item()) < FLAT * 1e-6


def test_taps_too_small_for_the_datas_dtype_count(executor):
    run = checked(executor)
    assert run(ck.convolve, np.full(3, 60000, "float16"), [1e-8] * 3, "valid") == np.float16(0.0018)
    assert run(ck.convolve, np.ones(2500, dtypes.E4M3), [1 / 2500] * 2500, "valid") == pytest.approx(1, 1e-5)


def test_a_filter_of_one_tap_is_not_rounded_either(executor):
    x = np.full((1, 2), 60000, "float16")
    assert checked(executor)(ck.correlate_separable, x, [[1e-8], [1, 1]], "valid") == np.float16(0.0012)


@pytest.mark.parametrize(
    "options",
    [{"out_dtype": "float64"}, {"ds": [np.ones(1, "complex128")], "epilogue": np.multiply}],
    ids=["asked", "by the epilogue"],
)
def test_a_sum_in_double_precision_has_all_of_a_lists_bits(executor, options):
    x, given = executor.put(np.ones(1, "float32")), options | {"ds": [*map(executor.put, options.get("ds", ()))]}
    assert executor.get(ck.convolve(x, [0.1], **given)) == 0.1


def test_the_check_rejects_rounded_taps():
    def convolve(x, w, mode):
        return ck.convolve(x, np.array(w, x.dtype), mode)

    with pytest.raises(AssertionError, match="wrong"):
        reference.check(convolve, np.full(3, FLAT, "float16"), DERIVATIVE, "valid")


def test_a_plan_takes_new_lists_and_arrays_of_the_dtype_that_they_count_as(executor):
    x = executor.put(np.full(3, 60000, "float16"))
    plan = ck.plan(ck.convolve, x, [0.0] * 3, "valid")
    for taps in ([1e-8] * 3, [0, 1, 0], executor.put(np.float16([0.5, 0, 0])), [1e-8] * 3):
        expected = 60000 * sum(taps if isinstance(taps, list) else [0.5])
        assert_equal(executor.get(plan(x, taps)), np.float16(expected))


def test_dask_does_not_round_a_list():
    result = ckd.convolve(da.full(9, 60000, dtype="float16", chunks=4), [1e-8] * 3, "valid").compute()
    np.testing.assert_array_equal(result, np.full(7, 0.0018, "float16"), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", ">f4", "int8"])
def test_numpy_taps_join_the_image_and_keep_their_dtype(device, dtype):
    x, w = random((6, 7), "float32"), random((3, 4), np.dtype(dtype).name).astype(dtype)[::-1, ::2]
    for function, taps in (ck.correlate, w), (ck.convolve_separable, [w[0], w[:, 1]]):
        result = reference.check(function, device.put(x), taps, "same")
        assert device.get(result).dtype == np.result_type(x, w).newbyteorder("=")


def test_numpy_taps_are_read_at_each_call(device):
    x, w = device.put(np.ones(2, "float32")), np.ones(2, "float32")
    plan = ck.plan(ck.convolve, x, w, "valid")
    first = plan(x, w)
    w *= 3
    assert [device.get(y).item() for y in (first, plan(x, w), ck.convolve(x, w, "valid"))] == [2, 6, 6]


def test_only_taps_join_the_gpu(device):
    host = np.ones((1, 2, 1), "float32")
    there = device.put(host)
    for name, call in {
        "x": lambda: ck.convolve(host, there),
        "w": lambda: ck.grouped_conv(there, host),
        "b": lambda: ck.gemm(there, host.T),
        r"ds\[0\]": lambda: ck.convolve(there, host, ds=[host[:, :1]], epilogue=np.add),
    }.items():
        with pytest.raises(TypeError, match=rf"{name} is on the CPU.*cupy\.asarray"):
            call()
