"""The disk cache: its key, its cap, and what faults and other users can do to it. No compiler is needed."""

import errno
import gc
import os
import signal
import subprocess
import sys
import time

import pytest

from ckarray._plan.steps import Kernel
from ckarray._runtime import cache, compiler, sources

pytestmark = pytest.mark.quick

KERNEL = Kernel("pool_thread", '#include "tile/complex.cuh"\n')
CODE_BYTES = 10_000

# Stands in for the compiler, as the fixture does, in a new process.
PRELUDE = f"""
import os, signal, sys
from ckarray._plan.steps import Kernel
from ckarray._runtime import cache, compiler
compiler.version = lambda *_: "1"
compiler.options = lambda *card: [*card, *compiler.OPTIONS]
compiler.build = lambda kernel, *_: compiler.Binary(kernel.config.encode().ljust({CODE_BYTES}), "")
KERNEL = {KERNEL!r}
"""


def code(kernel):
    return kernel.config.encode().ljust(CODE_BYTES)


def numbered(number):
    return KERNEL._replace(config=f"// {number}")


def fetch(kernel=KERNEL, arch="sm_80"):
    assert cache.binary(kernel, arch) == code(kernel)


def start(script):
    return subprocess.Popen([sys.executable, "-W", "error", "-c", PRELUDE + script])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CKARRAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(folder, monkeypatch):
    """What has been compiled."""
    built = []
    monkeypatch.setattr(compiler, "version", lambda *_: "1")
    monkeypatch.setattr(compiler, "options", lambda *card: [*card, *compiler.OPTIONS])
    monkeypatch.setattr(compiler, "OPTIONS", [option for option in compiler.OPTIONS if "WATCHDOG" not in option])
    monkeypatch.setattr(compiler, "build", lambda kernel, *_: built.append(kernel) or compiler.Binary(code(kernel), ""))
    return built


def test_another_process_hits_until_anything_in_the_key_changes(builds, monkeypatch):
    assert start("cache.binary(KERNEL, 'sm_80')").wait() == 0
    fetch()
    assert not builds
    fetch(arch="sm_90a")
    cache.binary(KERNEL, "sm_90a", planned_as="sm_80")
    fetch(numbered(1))
    monkeypatch.setattr(compiler, "OPTIONS", [*compiler.OPTIONS, "-DANOTHER"])
    fetch()
    monkeypatch.setattr(compiler, "version", lambda *_: "2")
    fetch()
    assert len(builds) == 5


@pytest.mark.parametrize(
    ("edited", "rebuilt"),
    [
        ("kernels/pool_thread.cu", True),
        ("arch/base.cuh", True),  # through other headers
        ("tile/complex.cuh", True),  # through the config
        ("tile/wgmma_loop.cuh", False),
    ],
)
def test_an_edit_rebuilds_the_kernels_that_include_the_file(builds, monkeypatch, edited, rebuilt):
    fetch()
    read = sources._read
    monkeypatch.setattr(sources, "_read", lambda name: read(name) + "// edited\n" * (name == edited))
    fetch()
    assert len(builds) == 1 + rebuilt


def test_a_damaged_entry_is_rebuilt(builds, folder):
    fetch(numbered(1))
    (other,) = folder.iterdir()
    fetch()
    (path,) = set(folder.iterdir()) - {other}
    whole = path.read_bytes()
    for damaged in (whole[:100], b"", whole[:64] + bytes(64) + whole[128:], other.read_bytes()):
        path.write_bytes(damaged)
        fetch()
        assert path.read_bytes() == whole
    assert len(builds) == 6


def test_the_cap_evicts_the_entry_used_longest_ago_and_no_other_file(builds, folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", int(3.5 * CODE_BYTES))
    folder.mkdir()
    (folder / "mine.cubin").write_bytes(bytes(10 * CODE_BYTES))
    for number in (0, 1, 2, 0, 3, 0, 4):
        fetch(numbered(number))
        for path in folder.iterdir():  # time passes
            os.utime(path, (path.stat().st_mtime - 1000,) * 2)
    assert len(os.listdir(folder)) == 4
    assert (folder / "mine.cubin").exists()
    for number in (0, 3, 4):
        fetch(numbered(number))
    assert len(builds) == 5


def test_processes_that_evict_each_others_entries_all_get_their_kernels(folder):
    script = f"""
cache._MAX_BYTES = 3 * {CODE_BYTES}
for number in range(600):
    config = f"// {{number % 5}}"
    assert cache.binary(KERNEL._replace(config=config), "sm_80") == config.encode().ljust({CODE_BYTES})
"""
    assert [process.wait() for process in [start(script) for _ in range(4)]] == [0] * 4
    assert {path.suffix for path in folder.iterdir()} == {".cubin"}


def test_a_killed_process_leaves_no_entry_and_its_draft_is_swept(builds, folder):
    killed = start("os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\ncache.binary(KERNEL, 'sm_80')")
    assert killed.wait() == -signal.SIGKILL
    (draft,) = folder.iterdir()
    fetch()
    assert len(builds) == 1
    assert draft.exists()  # its writer might still be at work
    os.utime(draft, (time.time() - 3600,) * 2)
    fetch(numbered(1))
    assert not draft.exists()


def test_a_write_leaves_nothing_in_memory(folder):
    def objects_after(writes):
        for _ in range(writes):
            cache.keep(folder / "entry", b"")
        gc.collect()
        return sys.getallocatedblocks()

    before = objects_after(10)
    assert objects_after(300) - before < 100


def assert_costs_one_warning(reason):
    with pytest.warns(RuntimeWarning, match=f"{reason}.*CKARRAY_CACHE_DIR") as warned:
        [fetch(numbered(number)) for number in range(3)]
    assert len(warned) == 1


def test_a_file_in_the_folders_place_costs_one_warning(builds, folder):
    folder.touch()
    assert_costs_one_warning("File exists")


def test_a_full_folder_costs_one_warning_and_keeps_no_draft(builds, folder):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (CODE_BYTES // 2, limits[1]))  # a write stops half-way
    try:
        assert_costs_one_warning("File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(folder)


def test_a_read_only_folder_still_serves_and_costs_one_warning(builds, monkeypatch):
    def refuse(*_):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    fetch()
    opened = os.open
    monkeypatch.setattr(os, "open", lambda *args: (refuse if args[1] & os.O_CREAT else opened)(*args))
    monkeypatch.setattr(os, "utime", refuse)
    fetch()
    assert len(builds) == 1
    assert_costs_one_warning("Read-only")


def test_a_new_folder_and_its_entries_are_private(builds, folder):
    umask = os.umask(0)
    try:
        fetch()
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]


def as_link(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


def as_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o600)


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


@pytest.mark.parametrize(
    "spoil", [lambda path: path.chmod(0o620), lambda path: path.chmod(0o602), give_away, as_link, as_pipe]
)
def test_an_entry_that_another_user_could_have_written_is_not_loaded(builds, folder, spoil):
    folder.mkdir()
    folder.chmod(0o777)
    fetch()
    (path,) = folder.iterdir()
    spoil(path)
    fetch()
    fetch()
    assert len(builds) == 2
