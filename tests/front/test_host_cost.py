"""What keeps the host's cost low, counted in modules and in Python calls so that no clock is needed."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._front import calls, devices
from ckarray._plan.steps import Address, TensorMap
from tests.support import assert_equal
from tests.support.idle import IdleArray, IdleDevice


def loaded_by(statement):
    script = f"import sys, numpy as np, ckarray as ck\n{statement}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


SLOW_TO_LOAD = {"cupy", "cuda", "dask", "scipy", "ml_dtypes", "ckarray.reference", "ckarray._runtime"}


def test_the_import_loads_only_the_front():
    loaded = loaded_by("import ckarray.epilogue")
    assert "ckarray._front" in loaded
    assert not loaded & {*SLOW_TO_LOAD, "ckarray._plan", "ckarray._cpu"}


def test_calls_on_the_cpu_load_only_its_path():
    loaded = loaded_by(
        "x = np.ones((4, 4), 'f2'); ck.pool(x, 2)\n"
        "ck.convolve(x, [[1, 2]]); ck.gemm(x, x, ds=[x[0, 0]], epilogue=np.add)"
    )
    assert "ckarray._cpu" in loaded
    assert not loaded & {*SLOW_TO_LOAD, "ckarray._plan.planner"}


@pytest.mark.parametrize(
    "statement",
    [
        "assert ck.gemm([[3.0]], [[300.0]], out_dtype='float8_e4m3fn') == 448",
        "from ml_dtypes import bfloat16; assert ck.gemm(np.ones(3, bfloat16), [1, 2, 3]).dtype == bfloat16",
    ],
)
def test_ml_dtypes_works_though_it_is_loaded_late(statement):
    assert "ml_dtypes" in loaded_by(statement)


@pytest.fixture
def idle(monkeypatch):
    device = IdleDevice()
    monkeypatch.setitem(devices.DEVICE_OF, IdleArray, lambda array: device)
    monkeypatch.setattr(calls, "_jobs", {})
    monkeypatch.setattr(calls, "_captured_jobs", set())
    return device


def half(*shape):
    return IdleArray(shape, "float16")


def python_calls(function, *args, **options):
    """The names of the functions that it enters, other than the test's own."""
    entered = []

    def note(frame, event, _):
        if event == "call" and not frame.f_globals.get("__name__", "").startswith("tests."):
            entered.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        function(*args, **options)
    finally:
        sys.setprofile(None)
    return entered


def layer():
    x, w, bias = half(1, 16, 16, 64), half(64, 3, 3, 64), half(64)
    return python_calls(ck.grouped_conv, x, w, ds=[bias], epilogue=lambda acc, b: ep.relu(acc + b), k_batch=1)


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda _: python_calls(ck.gemm, half(128, 128), half(128, 128), out_dtype=np.dtype("float16")), 13),
        (lambda plan: python_calls(plan, half(128, 128), half(128, 128)), 9),
        (lambda _: python_calls(ck.pool, half(128, 128), ck.PoolParam((2, 2))), 13),
        (lambda _: layer(), 30),
    ],
    ids=["gemm", "plan", "pool", "grouped_conv"],
)
def test_a_warm_call_on_new_buffers_enters_few_functions(idle, call, most):
    plan = ck.plan(ck.gemm, half(128, 128), half(128, 128))
    call(plan)
    assert len(entered := call(plan)) <= most, entered
    assert idle.launches == 2


def test_jobs_leave_a_full_cache_unless_a_graph_recorded_them(idle, monkeypatch):
    monkeypatch.setattr(calls, "_MAX_JOBS", 2)
    jobs = []
    for length in range(2, 7):
        idle.capturing = length == 3
        ck.pool(half(length), 2)
        jobs.append(weakref.ref([*calls._jobs.values()][-1]))
    gc.collect()
    assert [job() is not None for job in jobs] == [False, True, False, True, True]


def test_a_graph_takes_workspace_only_from_a_plan_which_keeps_it(idle, monkeypatch):
    a, taken = half(64, 4096), []
    plan = ck.plan(ck.gemm, a, a.T, k_batch=4)

    def workspace(nbytes):
        taken.append(weakref.ref(memory := half(nbytes)))
        return memory, 0

    monkeypatch.setattr(idle, "workspace", workspace)
    idle.capturing = True
    with pytest.raises(TypeError, match=r"workspace.*ckarray\.plan"):
        ck.gemm(a, a.T, k_batch=4)
    assert not taken
    assert not idle.launches
    plan(a, a.T)
    assert taken[0]() is not None
    del plan
    assert taken[0]() is None


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_a_graph_outlives_the_caches(device):
    import cupy

    a, out = cupy.ones((64, 64), "float16"), cupy.zeros((64, 64), "float16")
    with cupy.cuda.Stream() as stream:
        ck.gemm(a, a, epilogue=lambda acc: -abs(acc) / 4, out=cupy.empty_like(out))
        stream.begin_capture()
        ck.gemm(a, a, epilogue=lambda acc: -abs(acc) / 4, out=out)
        graph = stream.end_capture()
        calls._jobs.clear()
        devices.DEVICE_OF[cupy.ndarray](a)._function.cache_clear()
        gc.collect()
        graph.launch()
        assert_equal(out.get(), -16)


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("rows", [8, 4096])
def test_pointing_a_tensor_map_does_what_the_driver_does(device, hopper_card, rows):
    from cuda.bindings import driver

    from ckarray._runtime import executable, tensor_maps

    array = device.put(np.zeros((rows + 1, 64), "float16"))
    spec = TensorMap(Address(0, 0), 2, (64, rows), (128,), (64, 8), 128)
    ours, drivers = (executable._aligned_words(16).view(np.uint64) for _ in range(2))
    tensor_maps.encode(spec, ours)
    ours[0] = array.data.ptr + 16
    tensor_maps.encode(spec, drivers)
    assert not driver.cuTensorMapReplaceAddress(driver.CUtensorMap(_ptr=drivers.ctypes.data), array.data.ptr + 16)[0]
    assert_equal(ours, drivers)
