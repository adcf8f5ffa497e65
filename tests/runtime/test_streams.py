"""Streams, graphs and threads, on a real card."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._front import calls
from ckarray._plan.steps import Launch
from ckarray._runtime import compiler
from tests.support import assert_equal
from tests.support.busy import stalled
from tests.support.families import schedule

# Each: a function, its operands' shapes and its options. Every element of the result is the same.
CALLS = {
    "split sum": (ck.gemm, [(64, 4096), (4096, 64)], {"k_batch": 4}),
    "packed": (ck.gemm, [(768, 767), (767, 768)], {"k_batch": 2}),
    "fft": (ck.convolve, [(400_000,), (399_000,)], {"mode": "valid", "method": "fft"}),  # long enough for a work area
    "pooling": (ck.pool, [(300_000,)], {"window": 4096, "stride": 1, "op": "sum"}),
}
each_call = pytest.mark.parametrize("name", CALLS)


def prepared(cp, name):
    """The call as a function of its arrays, the arrays, and what each unit in the first one adds to the result."""
    function, shapes, options = CALLS[name]
    arrays = [cp.ones(shape, "float32") for shape in shapes]
    return function, arrays, options, options.get("window") or shapes[1][0]


def assert_all(result, value):
    np.testing.assert_allclose(result.get(), value, rtol=1e-5)


@pytest.mark.parametrize(("name", "kernel"), [("split sum", "reduce_splits"), ("packed", "pack"), ("fft", "fft_pad")])
def test_the_calls_are_what_their_names_say_on_an_h100(name, kernel):
    function, shapes, options = CALLS[name]
    steps = schedule(function, *(np.empty(shape, "float32") for shape in shapes), **options).steps
    assert kernel in {step.kernel.name for step in steps if isinstance(step, Launch)}


@each_call
def test_a_call_follows_the_current_stream_and_never_waits(cp, name):
    function, arrays, options, terms = prepared(cp, name)
    arrays[0].fill(3), function(*arrays, **options).get()
    with cp.cuda.Stream(non_blocking=True) as stream:  # which the call has never met
        with stalled(cp, stream):
            arrays[0].fill(2)
            result = function(*arrays, **options)
        assert_all(result, 2 * terms)


def test_lists_copies_and_new_shapes_never_wait(cp):
    def work(length):
        x = cp.ones((8, length), "float32")
        misaligned = cp.ndarray(x.shape, x.dtype, cp.empty(x.nbytes + 1, "uint8").data + 1)
        ck.gemm([[1] * 8] * 8, x, ds=[[0.5]], epilogue=ep.add, out=x)
        return ck.pool(ck.gemm([[1] * 8] * 8, x, out=misaligned), 2)

    with cp.cuda.Stream(non_blocking=True) as stream:
        calls._jobs.clear()  # so that none is evicted, with its kernels
        work(1000).get()
        with stalled(cp, stream):
            result = work(1008)
        assert_equal(result.get(), 68)


@each_call
def test_two_streams_share_no_workspace(cp, name):
    function, arrays, options, terms = prepared(cp, name)
    plan = ck.plan(function, *arrays, **options)
    streams, taken = [cp.cuda.Stream(non_blocking=True) for _ in range(2)], [[], []]
    inputs = [arrays, [2 * arrays[0], *arrays[1:]]]
    outs = [plan(*arrays) for _ in streams]
    plan(*arrays, out=outs[0]).get()
    assert plan.workspace_bytes

    def recording(size):
        memory = cp.get_default_memory_pool().malloc(size)
        taken[streams.index(cp.cuda.get_current_stream())].append(range(memory.ptr, memory.ptr + size))
        return memory

    gate = cp.cuda.Event()
    with stalled(cp, streams[0]), cp.cuda.using_allocator(recording):
        gate.record(streams[0]), streams[1].wait_event(gate)  # so that they start together
        for stream, operands, out in [*zip(streams, inputs, outs, strict=True)] * 5:
            with stream:
                plan(*operands, out=out)
    assert [*map(len, taken)] == [5, 5]
    assert all(a.stop <= b.start or b.stop <= a.start for a in taken[0] for b in taken[1])
    for factor, (stream, out) in enumerate(zip(streams, outs, strict=True), 1):
        with stream:
            assert_all(out, factor * terms)


@each_call
def test_a_graph_of_a_plans_first_call_keeps_all_that_it_needs(cp, name):
    from ckarray._runtime import fft

    function, arrays, options, terms = prepared(cp, name)
    out = function(*arrays, **options)
    plan = ck.plan(function, *arrays, out=out, **options)
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        plan(*arrays, out=out)
        graph = stream.end_capture()
        fft._plan.cache_clear(), calls._jobs.clear()
        bystander = cp.zeros(plan.workspace_bytes, "uint8")
        for value in (2, 3):
            arrays[0].fill(value)
            graph.launch()
            assert_all(out, value * terms)
        assert not bystander.any()


@each_call
def test_a_graph_under_the_async_pool_can_be_launched_again(cp, name):
    function, arrays, options, terms = prepared(cp, name)
    out = function(*arrays, **options)
    plan = ck.plan(function, *arrays, out=out, **options)
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        with cp.cuda.using_allocator(cp.cuda.MemoryAsyncPool().malloc):
            stream.begin_capture()
            plan(*arrays, out=out)
            graph = stream.end_capture()
        for value in (2, 3, 4):
            arrays[0].fill(value)
            graph.launch()
            assert_all(out, value * terms)


@each_call
def test_a_function_that_needs_workspace_is_refused_in_a_graph(cp, name):
    function, arrays, options, _ = prepared(cp, name)
    out = function(*arrays, **options)
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(TypeError, match=r"workspace.*graph.*ckarray\.plan"):
            function(*arrays, out=out, **options)
        stream.end_capture()


@pytest.mark.parametrize("taps", [[1, 2], np.float32([1, 2])], ids=["list", "numpy"])
def test_taps_on_the_host_are_refused_in_a_graph(cp, taps):
    x, out = cp.ones(8, "float32"), cp.zeros(9, "float32")
    plan = ck.plan(ck.convolve, x, taps, out=out)
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(TypeError, match=r"w is a list.*NumPy.*graph.*cupy\.asarray"):
            plan(x, taps, out=out)
        stream.end_capture()


@pytest.mark.parametrize("name", ["split sum", "fft"])
def test_threads_on_a_cold_cache_compile_once_and_each_get_their_own_result(cp, name, monkeypatch, tmp_path):
    built, build, start = [], compiler.build, threading.Barrier(8)
    monkeypatch.setenv("CKARRAY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "build", lambda kernel, *rest: built.append(kernel) or build(kernel, *rest))

    def work(thread):
        with cp.cuda.Stream(non_blocking=True):
            function, arrays, options, terms = prepared(cp, name)
            arrays[0].fill(thread)
            options = options | {"epilogue": lambda acc: abs(abs(acc) / terms) + 8 * thread}  # no other test's
            start.wait(60)
            return cp.stack([function(*arrays, **options) for _ in range(30)]).get()

    with ThreadPoolExecutor(8) as threads:
        for thread, results in enumerate(threads.map(work, range(8))):
            np.testing.assert_allclose(results, 9 * thread, rtol=1e-5)
    assert 0 < len(built) == len(set(built))


def test_a_thread_that_has_made_no_cuda_call_can_run_a_plan(cp):
    a, out = cp.ones((256, 256), "float16"), cp.zeros((256, 256), "float16")
    plan = ck.plan(ck.gemm, a, a, out=out)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(plan, a, a, out=out).result()
    assert_equal(out.get(), 256)


@each_call
def test_out_of_memory_leaves_out_untouched_and_the_next_call_works(cp, name):
    function, arrays, options, terms = prepared(cp, name)
    out = function(*arrays, **options)
    out.fill(-1)
    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc):
        pool.set_limit(ck.plan(function, *arrays, out=out, **options).workspace_bytes - 1)
        with pytest.raises(cp.cuda.memory.OutOfMemoryError):
            function(*arrays, out=out, **options)
        assert_equal(out.get(), -1)
        pool.set_limit(0)
        assert_all(function(*arrays, out=out, **options), terms)
