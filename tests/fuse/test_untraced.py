"""An array that is no argument counts with the values that it has when an operation takes it."""

import operator
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import ckarray as ck
from tests.support import FORMS, laid_out, random


def _module_of(array):
    """NumPy does not pass a ufunc's `at` on to CuPy."""
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


X = np.arange(8, dtype="float32")
WRITES = {
    "in place": lambda w: operator.imul(w, 2),
    "an item of a view": lambda w: operator.setitem(w[::-1], 3, 0),
    "out": lambda w: np.negative(w, out=w),
    "copyto": lambda w: np.copyto(w, w[::-1].copy()),
    "at": lambda w: _module_of(w).add.at(w, [1, 1, 5], 3),
    "our out": lambda w: ck.pool(w, 3, stride=1, padding="same", out=w),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_reaches_only_the_later_operations(device, write):
    def function(x, w):
        before = x * w
        write(w)
        after = x * w
        write(w)
        return before, after

    right, w = X + 1, device.put(X + 1)
    found = ck.fuse(lambda x: function(x, w))(device.put(X))
    np.testing.assert_array_equal([*map(device.get, (*found, w))], [*function(X, right), right])


def test_a_filter_may_be_rewritten_between_calls(device):
    def function(x, put):
        w, total = put(np.ones(3, "float32")), 0
        for step in range(3):
            total = total + ck.convolve(x, w, "same")
            w[step] = -step
        return total

    np.testing.assert_array_equal(device.get(ck.fuse(function)(device.put(X), device.put)), function(X, np.array))


@pytest.mark.parametrize("form", FORMS)
def test_any_view_is_copied(device, form):
    w = laid_out(random((6, 8), "float32"), form)
    closed_over = device.put(w)
    np.testing.assert_array_equal(device.get(ck.fuse(lambda x: x + closed_over)(device.put(X))), X + w)


@pytest.mark.parametrize("strides", [(0, 4), (4, 4), (0, 64)])
def test_a_copy_holds_each_element_once_and_the_plan_counts_it(device, strides):
    w = as_strided(random(1024, "float32"), (57, 8), strides)
    closed_over, x = device.put(w), device.put(X)
    plan = ck.plan(ck.fuse(lambda x: x + closed_over), x)
    assert (plan.kernels, plan.workspace_bytes) == (("copy_view", "elementwise"), 256)
    assert "copies of untraced arrays, made first: 1, of 256 bytes" in str(plan)
    np.testing.assert_array_equal(device.get(plan(x)), X + w)


def test_only_a_plan_can_own_a_copy_that_a_graph_records(emulate, monkeypatch):
    emulator = emulate("sm_90")
    x, w = emulator.put(X), emulator.put(X)
    function = ck.fuse(lambda x: x * w)
    plan, kept = ck.plan(function, x), []
    monkeypatch.setattr(emulator.device, "is_capturing", lambda: True)
    monkeypatch.setattr(emulator.device, "kept_for_graph", lambda memory: memory is None or kept.append(memory))
    with pytest.raises(TypeError, match=r"ckarray\.plan"):
        function(x)
    plan(x)
    np.testing.assert_array_equal([memory.view("float32")[:8] for memory in kept], [X])


def test_running_out_of_memory_names_the_copies(emulate, monkeypatch):
    emulator = emulate("sm_90")
    w = emulator.put(X)
    monkeypatch.setattr(emulator.device, "workspace", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError, match="one of its arguments"):
        ck.fuse(lambda x: x * w)(emulator.put(X))


def test_a_graph_repeats_the_copy_which_the_plan_keeps(cp):
    x, w = cp.asarray(X), cp.ones(8, "float32")
    function = ck.fuse(lambda x: x * w)
    with cp.cuda.Stream(non_blocking=True) as stream:
        plan = ck.plan(function, x)
        stream.begin_capture()
        with pytest.raises(TypeError, match=r"ckarray\.plan"):
            function(x)
        result = plan(x)
        graph = stream.end_capture()
        w *= 3
        others = [cp.zeros(8, "float32") for _ in range(4)]
        graph.launch(stream)
        np.testing.assert_array_equal(result.get(), 3 * X)
        assert not any(each.any() for each in others)
