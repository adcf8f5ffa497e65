"""The planner's answers on disk."""

import itertools
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan import search
from ckarray._plan.target import H100
from ckarray._runtime import schedules
from ckarray._runtime.schedules import planned, recalled
from tests.support.families import problem_of

pytestmark = pytest.mark.quick

# Prints whether the planner was loaded, and then the schedule.
SCRIPT = """
import sys, numpy as np, ckarray as ck
from ckarray._front.calls import REQUESTS, Binding
from ckarray._plan.target import H100
from ckarray._runtime import schedules
x, w = np.ones((2, 20, 20, 16), "f2"), np.ones((16, 3, 3, 1), "f2")
request = REQUESTS[ck.grouped_conv](x, w, groups=16, ds=[2.0], epilogue=lambda acc, d: acc * d)
answer = schedules.recalled(request.describe(Binding(request).call(), **request.options).problem, H100)
print("ckarray._plan.planner" in sys.modules, answer)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CKARRAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(search, "count", itertools.count().__next__)  # as if every problem needed a search
    monkeypatch.setattr(schedules, "_last_needed_search", True)
    return tmp_path / "cache"


def pooling(length):
    return problem_of(ck.pool, np.ones(length, "float32"), 2)


def test_another_process_needs_no_planner_until_its_source_changes(folder, tmp_path):
    package = shutil.copytree(Path(ck.__file__).parent, tmp_path / "ckarray")

    def run():
        return subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, text=True).split(maxsplit=1)

    loaded, schedule = run()
    assert (loaded, run()) == ("True", ["False", schedule])
    source = package / "_plan" / "pooling" / "__init__.py"
    status = source.stat()
    source.write_text(source.read_text().replace(" ", "_", 1))  # in its docstring
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))  # as where installers fix the time
    assert run() == ["True", schedule]


def test_problems_and_cards_that_share_a_file_get_their_own_answers(folder, monkeypatch):
    monkeypatch.setattr(schedules, "_SLOTS", 2)
    questions = [(pooling(length), target) for length in (8, 9, 4000) for target in (H100, replace(H100, arch="sm_80"))]
    for question in questions * 2:
        assert recalled(*question) == planned(*question)
    assert len(os.listdir(folder)) <= 2


def test_a_damaged_answer_is_made_again(folder):
    expected = recalled(pooling(8), H100)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:100] + whole[101:])
    assert recalled(pooling(8), H100) == expected
    assert path.read_bytes() == whole


def test_a_file_that_others_could_have_written_is_not_unpickled(folder, monkeypatch):
    expected = recalled(pooling(8), H100)
    next(folder.iterdir()).chmod(0o666)
    monkeypatch.setattr(schedules.pickle, "loads", lambda _: pytest.fail("it was trusted"))
    assert recalled(pooling(8), H100) == expected


def test_a_recalled_answer_still_tells_of_the_fft(folder):
    problem = problem_of(ck.convolve, np.empty(50_000_000, "float32"), np.empty(40_001, "float32"))
    assert [recalled(problem, H100).misses_fft for _ in range(2)] == [True, True]


def test_a_stream_of_new_sizes_leaves_the_disk_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("CKARRAY_CACHE_DIR", str(tmp_path))
    for length in (40_000, 40_008):
        recalled(pooling(length), H100)
    monkeypatch.setattr(schedules, "_entry", lambda *_: pytest.fail("it went to the disk"))
    assert recalled(pooling(40_016), H100) == planned(pooling(40_016), H100)
