"""`plan`, and calling a Plan."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._front import devices
from tests.support import laid_out


def whole(shape, seed=0, dtype="float32"):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


A, B, BIAS = whole((8, 8), 1), whole((8, 8), 2), whole(8, 3)


@pytest.fixture
def biased(executor):
    return ck.plan(ck.gemm, executor.put(A), executor.put(B), ds=[executor.put(BIAS)], epilogue=ep.add)


def test_new_arrays_need_no_new_planning(executor, biased, monkeypatch):
    monkeypatch.setattr(devices, "prepare", lambda *_: pytest.fail("planned again"))
    first = biased(executor.put(B), executor.put(A), ds=[executor.put(-BIAS)])
    second = biased(executor.put(A), executor.put(A), ds=(executor.put(BIAS),))
    assert_array_equal(executor.get(first), B @ A - BIAS)
    assert_array_equal(executor.get(second), A @ A + BIAS)


def test_other_alignment(executor, biased):
    a, b, bias = (executor.put(laid_out(array, "misaligned")) for array in (A, B, BIAS))
    assert_array_equal(executor.get(biased(a, b, ds=[bias])), A @ B + BIAS)


def test_overlap_is_checked_at_each_call(executor):
    a, b, out = map(executor.put, (A, B, A))
    for p in (ck.plan(ck.gemm, a, b, out=out), ck.plan(ck.gemm, a, b, out=a)):
        assert_array_equal(executor.get(a), A, "planning wrote to out")
        assert_array_equal(executor.get(p(a, b, out=out)), A @ B)
        both = executor.put(A)
        assert p(both, both, out=both) is both
        assert_array_equal(executor.get(both), A @ A)


def test_out_may_be_added_or_dropped(executor):
    a, b, out = map(executor.put, (A, B, np.zeros((8, 8), "float16")))
    expected = (A @ B).astype("float16")
    assert_array_equal(executor.get(ck.plan(ck.gemm, a, b, out=out)(a, b)), expected, strict=True)
    assert ck.plan(ck.gemm, a, b, out_dtype="float16")(a, b, out=out) is out
    assert_array_equal(executor.get(out), expected)


def test_a_plan_keeps_no_arrays():
    a, b, bias, out = (array.copy() for array in (A, B, BIAS, A))
    p = ck.plan(ck.gemm, a, b, ds=[bias], epilogue=ep.add, out=out)
    p(a, b, ds=[bias], out=out)
    references = [weakref.ref(array) for array in (a, b, bias, out, p(a, b, ds=[bias]))]
    del a, b, bias, out
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


def test_a_device_plan_keeps_no_arrays(device):
    a, out = device.put(A), device.put(B)
    p = ck.plan(ck.gemm, a, a, out=out)
    references = [weakref.ref(array) for array in (a, p(a, a, out=out), p(a, a))]
    del a, out
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_closed_over_numbers_are_frozen_and_scalars_in_ds_are_not(executor):
    a, b, scale = executor.put(A), executor.put(B), 2.0
    p = ck.plan(ck.gemm, a, b, ds=[1.0], epilogue=lambda acc, d: acc * scale + d)
    scale = 3.0
    for d in (5.0, np.float32(-1), 7):
        assert_array_equal(executor.get(p(a, b, ds=[d])), A @ B * 2 + d)


def test_a_scalar_of_another_kind_gives_what_the_function_would():
    a = np.ones((1, 3), "int8")
    p = ck.plan(ck.gemm, a, a.T, ds=[1], epilogue=ep.multiply)
    assert_array_equal(p(a, a.T, ds=[0.5]), np.float32([[1.5]]), strict=True)


def test_strides_must_match_on_every_axis_longer_than_one():
    p = ck.plan(ck.gemm, A[:2], B)
    with pytest.raises(ValueError, match=r"a has strides \(64, 4\), but the plan was made for \(32, 4\)"):
        p(A[:4:2], B)
    assert_array_equal(ck.plan(ck.gemm, A[:1], B)(A[::8], B), A[:1] @ B)


def test_options_are_frozen():
    window = [2, 4]
    p = ck.plan(ck.pool, A, window)
    window.reverse()
    assert_array_equal(p(laid_out(A, "misaligned")), ck.pool(A, (2, 4)))


def test_convolution_and_pooling(executor):
    x, w = whole((2, 6, 4)), whole((4, 3, 2))
    conv = ck.plan(ck.grouped_conv, executor.put(x), w=executor.put(w), groups=2, padding="same")
    got = conv(executor.put(-x), executor.put(w))
    assert_array_equal(executor.get(got), ck.grouped_conv(-x, w, groups=2, padding="same"))
    pool = ck.plan(ck.pool, executor.put(x), 2, axes=1, return_indices=True)
    for out in (None, executor.put(np.zeros((2, 3, 4), "float32"))):
        values, indices = map(executor.get, pool(executor.put(-x), out=out))
        assert_array_equal(values, (-x).reshape(2, 3, 2, 4).max(2))
        assert_array_equal(-x.ravel()[indices], values)


def test_what_a_plan_tells(device):
    a = device.put(whole((8, 1024)))
    single, split = (ck.plan(ck.gemm, a, a.T, k_batch=parts) for parts in (1, 4))
    assert (single.workspace_bytes, len(single.kernels)) == (0, 1)
    assert (split.workspace_bytes, len(split.kernels)) == (4 * 8 * 8 * 4, 2)
    assert all(word in str(split) for word in (*split.kernels, "grid", "workspace"))
    a = device.put(A)
    assert "extra pass" in str(ck.plan(ck.gemm, a, a, out=a))
    assert not ck.plan(ck.gemm, a, a, ds=[(out := device.put(B))], epilogue=ep.add, out=out).workspace_bytes


def test_a_plan_on_the_cpu():
    p = ck.plan(ck.gemm, A, B)
    assert (p.workspace_bytes, p.kernels, p.candidates) == (0, (), ())
    assert "CPU" in str(p)


def test_config_forces_a_candidate(device):
    a, b = device.put(A), device.put(B)
    chosen = ck.plan(ck.gemm, a, b)
    assert str(ck.plan(ck.gemm, a, b, config=chosen.candidates[0])) == str(chosen)
    forced = ck.plan(ck.gemm, a, b, config=chosen.candidates[-1])
    assert (str(forced) == str(chosen)) == (len(chosen.candidates) == 1)
    assert_array_equal(device.get(forced(a, b)), A @ B)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": A[:4]}, ValueError, r"a has shape \(4, 8\).*\(8, 8\)"),
        ({"b": B.T}, ValueError, r"b has strides \(4, 32\).*\(32, 4\)"),
        ({"d": BIAS.astype("f8")}, TypeError, r"ds\[0\] has dtype float64.*float32"),
        ({"d": 1.0}, TypeError, r"ds\[0\] must be an array"),
        ({"out": A.astype("f2")}, TypeError, "out has dtype float16.*float32"),
        ({"out": A[:4]}, ValueError, r"out has shape \(4, 8\)"),
    ],
)
def test_arrays_must_be_as_planned(executor, biased, changes, error, message):
    given = {"a": A, "b": B, "d": BIAS, "out": A} | changes
    a, b, d, out = (executor.put(value) if isinstance(value, np.ndarray) else value for value in given.values())
    with pytest.raises(error, match=message):
        biased(a, b, ds=[d], out=out)
    assert_array_equal(executor.get(out), given["out"])


def test_other_errors(executor, biased):
    a = executor.put(A)
    with pytest.raises(TypeError, match="takes a and b and 1 of ds"):
        biased(a, a)
    with pytest.raises(TypeError, match="takes a and b and 1 of ds"):
        biased(a, ds=[a])
    with pytest.raises(TypeError, match=r"function must be one of .*ckarray\.gemm"):
        ck.plan(np.matmul, a, a)
    with pytest.raises(ValueError, match="config must be one of the plan's candidates"):
        ck.plan(ck.gemm, a, a, config="fastest")


def test_a_plan_stays_on_its_device(device):
    with pytest.raises(TypeError, match="runs on the CPU"):
        ck.plan(ck.gemm, A, B)(device.put(A), device.put(B))
    with pytest.raises(TypeError, match=r"cupy\.asarray"):
        ck.plan(ck.gemm, device.put(A), device.put(B))(A, B)
