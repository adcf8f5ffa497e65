"""One suite, three executors: a test that takes `executor` runs on NumPy, on the emulator and on a GPU."""

import collections
import functools
import gc
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from hypothesis import settings

from ckarray._front import devices
from ckarray._plan.target import H100
from ckarray._runtime import hiprtc, schedules, sources
from tests.emulator import EmulatedArray
from tests.support import sampling
from tests.support.executors import EmulatorExecutor, Executor, GpuExecutor, NumpyExecutor, UnavailableError

# The same examples on every run, and no deadline, since any example may be the one that compiles a kernel.
settings.register_profile("ckarray", derandomize=True, deadline=None, database=None)
settings.load_profile("ckarray")

COSTLY_FOLDERS = ("plan", "runtime", "project")  # most of their tests compile kernels or start processes


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--emulate", default=H100.arch, metavar="ARCH", help="the emulated card, such as sm_80 or gfx942")
    parser.addoption("--every-case", action="store_true", help="run every case, and not a sample")


def pytest_configure(config: pytest.Config) -> None:
    sampling.every_case = config.option.every_case
    if hasattr(config, "workerinput"):  # an xdist worker inherits the folder
        return
    folder = tempfile.TemporaryDirectory(prefix="ckarray-cache-")
    config.add_cleanup(folder.cleanup)
    os.environ["CKARRAY_CACHE_DIR"] = folder.name
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # from its own cache, NVRTC gives no count of spills


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Adds to `make quick` the tests that need no device, unless they are marked slow or are in a costly folder.

    The emulator builds a kernel for almost every case, so of a test's combinations it runs a sample.
    """
    sampled = collections.defaultdict(list)
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        runner = given.get("device", given.get("cp", given.get("executor", "numpy")))
        if runner == "emulator" or (runner == "numpy" and item.get_closest_marker("sampled")):
            sampled[item.function, runner].append(item)
        if not (runner != "numpy" or item.get_closest_marker("slow") or item.path.parent.name in COSTLY_FOLDERS):
            item.add_marker("quick")
    if not config.option.every_case:
        spare = {item for cases in sampled.values() for item in sampling.spare(cases)}
        config.hook.pytest_deselected(items=[*spare])
        items[:] = [item for item in items if item not in spare]


def pytest_collection_finish() -> None:
    gc.freeze()  # or each full collection walks the tests and every library that they import


@pytest.fixture(autouse=True)
def _patched_planners_answer_for_themselves(request: pytest.FixtureRequest) -> None:
    """A test that may change the planner's limits neither reads schedules from disk nor leaves any there."""
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setattr(schedules, "recalled", schedules.planned)


@functools.cache
def _executor(name: str, emulated: str) -> Executor:
    """All fixtures hand out the same object, so that each executor is plugged in once."""
    if name == "emulator":
        emulator = EmulatorExecutor(emulated)
        devices.DEVICE_OF[EmulatedArray] = emulator.device_of
        return emulator
    try:
        return NumpyExecutor() if name == "numpy" else GpuExecutor()
    except UnavailableError as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session", params=["numpy", "emulator", "gpu"])
def executor(request: pytest.FixtureRequest) -> Executor:
    return _executor(request.param, request.config.option.emulate)


@pytest.fixture(scope="session", params=["emulator", "gpu"])
def device(request: pytest.FixtureRequest) -> Executor:
    """The executors that run kernels."""
    return _executor(request.param, request.config.option.emulate)


@pytest.fixture(scope="session")
def hopper_card(device: Executor) -> Executor:
    if not device.target.is_hopper:
        pytest.skip(f"the kernel is Hopper's, and this is {device.target.arch}")
    return device


@pytest.fixture
def plant(monkeypatch: pytest.MonkeyPatch) -> Callable[[str, str, str], None]:
    """Edits a source file, for this test."""

    def edit(name: str, old: str, new: str) -> None:
        read = sources._read
        assert read(name).count(old) == 1
        monkeypatch.setattr(sources, "_read", lambda each: read(each).replace(old, new) if each == name else read(each))

    return edit


@pytest.fixture
def emulate(monkeypatch: pytest.MonkeyPatch) -> Callable[[str], Executor]:
    """Makes an emulator of another card, for this test."""

    def plugged_in(arch: str) -> Executor:
        emulator = EmulatorExecutor(arch)
        monkeypatch.setitem(devices.DEVICE_OF, EmulatedArray, emulator.device_of)
        return emulator

    return plugged_in


@pytest.fixture(scope="session")
def hiprtc_library() -> str:
    hiprtc.LIBRARY = os.environ.get("CKARRAY_TEST_HIPRTC") or hiprtc.LIBRARY
    try:
        hiprtc.version()
    except OSError as error:
        if os.environ.get("CKARRAY_TEST_HIPRTC"):
            raise
        pytest.skip(f"hipRTC is missing ({error}): set CKARRAY_TEST_HIPRTC to the path of libhiprtc.so")
    return hiprtc.LIBRARY


@pytest.fixture(params=["gpu"])
def cp(request: pytest.FixtureRequest) -> Iterator[Any]:
    """CuPy, where it has a card."""
    _executor(request.param, request.config.option.emulate)
    import cupy

    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()
