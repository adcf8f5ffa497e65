"""Memory stays flat, however many calls and shapes a process meets.

CKARRAY_TEST_SOAK=1 makes a million calls and meets 100,000 shapes, which takes a few minutes.
"""

import functools
import gc
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._front import calls, devices
from tests.support.idle import IdleArray, IdleDevice
from tests.support.random_calls import NAMES, call

SOAK = bool(os.environ.get("CKARRAY_TEST_SOAK"))
CALLS, SHAPES = (1_000_000, 100_000) if SOAK else (20_000, 1500)
FILLING = calls._MAX_JOBS + 100  # shapes, after which every cache that pooling uses is full


def objects():
    sys._clear_type_cache()  # it keeps the names that were looked up
    gc.collect()
    return sys.getallocatedblocks()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def assert_flat(cp, step, warming, count):
    """Over `count` steps, where a leak of one Python object or one allocation on the card a step would show."""
    pool = cp.cuda.MemoryPool()

    def usage(steps):
        with cp.cuda.using_allocator(pool.malloc):
            for number in steps:
                step(number)
        cp.cuda.Device().synchronize()
        modules = devices.DEVICE_OF[cp.ndarray](cp.empty(1))._function.cache_info().currsize
        return np.array([objects(), resident_bytes(), pool.used_bytes(), pool.total_bytes(), modules])

    before = usage(range(warming))
    growth = usage(range(warming, warming + count)) - before
    print("objects, resident bytes, bytes in use and held on the card, kernels:", before, "grew by", growth)
    # Python 3.12 keeps the name of each schedule's file, and a third of the 1024 are still to come.
    assert (growth <= [700, 8 << 20, 0, 1 << 20, 8]).all()


def test_many_calls(cp):
    a, x = cp.ones((64, 512), "float16"), cp.ones(500, "float32")
    plan = ck.plan(ck.gemm, a, a.T, k_batch=2)
    kinds = [
        lambda number: ck.gemm(a, a.T, epilogue=lambda acc: ep.relu(acc - number)),
        lambda number: plan(a, a.T),
        lambda number: ck.pool(a, 2, return_indices=True),
    ]
    rare = [lambda number: ck.convolve(x, x, method="fft"), lambda number: ck.convolve(x, [number, 1])]
    kinds = kinds * 6 + rare
    assert_flat(cp, lambda number: kinds[number % len(kinds)](number), 1000, CALLS)


def test_many_shapes(cp):
    # Shuffled, so that the kernels for all these lengths are compiled early: the compiler keeps memory of its own.
    lengths = (1000 + np.random.default_rng(0).permutation(FILLING + SHAPES)).tolist()
    x, out = cp.ones(2 * max(lengths), "float32"), cp.empty(max(lengths), "float32")

    def step(number):
        ck.pool(x[: 2 * lengths[number]], 2, out=out[: lengths[number]])

    assert_flat(cp, step, FILLING, SHAPES)


def test_cufft_plans_leave_with_their_jobs(cp, monkeypatch):
    from ckarray._runtime import fft

    def plans():
        gc.collect()
        return sum(type(each) is fft._Plan for each in gc.get_objects())

    assert fft._plan.cache_info().maxsize
    monkeypatch.setattr(fft, "_plan", functools.lru_cache(2)(fft._Plan))
    monkeypatch.setattr(calls, "_jobs", {})
    monkeypatch.setattr(calls, "_MAX_JOBS", 1)
    before, x = plans(), cp.ones((20, 20_000), "float32")
    for rows in range(2, 20):
        with cp.cuda.Stream():
            ck.convolve(x[:rows], x[0], axes=1, method="fft").get()
    assert 0 < plans() - before <= 5


class InertDevice(IdleDevice):
    def transformer(self, step):
        return (lambda *_: None), 0


@pytest.mark.filterwarnings("ignore:an FFT would")
@pytest.mark.parametrize("kind", [np.ndarray, IdleArray], ids=["numpy", "planner"])
def test_all_that_any_function_keeps_is_in_a_bounded_cache(kind, monkeypatch, request):
    request.addfinalizer(gc.freeze)
    gc.unfreeze()  # or get_objects would miss the caches of modules that were imported with the tests
    device = InertDevice()
    monkeypatch.setitem(devices.DEVICE_OF, IdleArray, lambda array: device)
    monkeypatch.setattr(calls, "_jobs", {})

    def moved(value):
        if isinstance(value, list):
            return [*map(moved, value)]
        return value.view(kind) if isinstance(value, np.ndarray) else value

    def kept_after(variants):
        for seed in range(len(set(NAMES))):
            for variant in variants:
                function, operands, options = call(seed, variant, 0.5)
                del options["form"]
                function(*moved([*operands]), **{name: moved(value) for name, value in options.items()})
        calls._jobs.clear()
        for each in gc.get_objects():  # among them dead proxies, on which isinstance raises
            if type(each) is functools._lru_cache_wrapper and each.cache_info().maxsize:
                each.cache_clear()
        return objects()

    before = kept_after(range(4))
    assert kept_after(range(4, 12)) - before < 80  # an object for each call
