"""An array that is no argument counts with the values that it has when an operation takes it."""

import functools
import operator
import sys
from types import SimpleNamespace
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


HELD = None


def _by_a_global(x):
    before = x * 2
    HELD[2:] = 0
    return before, x + 1


def _clear(array):
    array.fill(0)


def _by_a_helper(x):
    before = x * 2
    _clear(HELD)
    return before, x + 1


def _by_a_parameter(x, alias):
    before = x[1:] * 2
    alias *= 3
    return before, x[::-1] + 1


def _by_an_attribute(state, x):
    before = x * 2
    state.arrays["x"] += 1
    return before, x + 1


def _by_a_closure(alias):
    return lambda x: (x * 2, _module_of(alias).negative(alias, out=alias), x + 1)


def _by_a_default(array):
    return lambda x, alias=array: _by_a_parameter(x, alias)


ALIASES = {
    "a global": lambda x: (_by_a_global, x),
    "a helper": lambda x: (_by_a_helper, x),
    "a fused helper": lambda x: (lambda x, inner=ck.fuse(_by_a_global): inner(x), x),  # noqa: B008
    "a closure": lambda x: (_by_a_closure(x[::-2]), x),
    "a default": lambda x: (_by_a_default(x[3:]), x),
    "a partial": lambda x: (functools.partial(_by_a_parameter, alias=x), x),
    "an attribute": lambda x: (_by_an_attribute, SimpleNamespace(arrays={"x": x}), x),
}


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize("call", ALIASES.values(), ids=ALIASES)
def test_a_write_into_an_argument_by_another_name_reaches_only_the_later_operations(device, call, is_planned):
    with mock.patch.dict(globals(), HELD=X + 1):
        function, *args = call(HELD)
        right = function(*args)
    with mock.patch.dict(globals(), HELD=device.put(X + 1)):
        function, *args = call(HELD)
        fused = ck.fuse(function)
        if is_planned:
            fused = ck.plan(fused, *args)
            assert "arguments left untraced, since the function may write into them: 1" in str(fused)
            HELD[...] = device.put(X + 1)
        for found, expected in zip(fused(*args), right, strict=True):
            np.testing.assert_array_equal(device.get(found), expected)


def test_an_argument_stays_traced_unless_a_write_may_reach_it(device):
    whole = device.put(np.tile(X, 2))
    x, other = whole[:8], whole[8:]

    def reads(argument):
        total = argument * x
        total += argument
        return total

    def writes_beside_it(argument):
        other[0] = 1
        return argument * other

    for function in reads, writes_beside_it:
        assert "left untraced" not in str(ck.plan(ck.fuse(function), x))
