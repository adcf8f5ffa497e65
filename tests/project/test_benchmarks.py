"""The asv suite and the performance page, by the Makefile's own recipes in a copy of the checkout, with no GPU."""

import functools
import importlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ckarray._plan import planner
from tests.support import sampling

ROOT = Path(__file__).parents[2]
BASELINE = ROOT / "asv_benchmarks" / "baseline"


class Checkout:
    def __init__(self, root):
        self.root = root
        for folder in ("ckarray", "asv_benchmarks"):
            shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("baseline"))
        (root / "docs").mkdir()
        for name in ("Makefile", ".gitignore", "README.md", "docs/performance.md"):
            shutil.copy(ROOT / name, root / name)
        self.run("git", "init")
        self.commit()

    def run(self, *command):
        no_gpu = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
        here = dict.fromkeys(["HOME", "ASV_PYTHONPATH"], str(self.root))  # asv keeps a file at home
        done = subprocess.run(command, cwd=self.root, env=os.environ | no_gpu | here, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def make(self, *arguments):
        return self.run("make", "--old-file=install", f"BIN={Path(sys.executable).parent}", *arguments)

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "commit", "--message=Change")

    def results(self, machine):
        (path,) = (self.root / ".asv" / "results" / machine).glob("*-existing.json")
        return {name: values for name, (values, *_) in json.loads(path.read_text())["results"].items()}

    def invent_a_gpu_run(self, problems):
        """ckarray takes 100 µs and its best peer 200, but the first problem loses and the second fails."""
        records = [
            {
                "name": name,
                "seconds": {"ckarray": 1e-4, "near": 2e-4, "far": 1},
                "failed": {},
                "flops": 0,
                "bytes": 47e6,
            }
            for name in problems.PROBLEMS
        ]
        records[0]["seconds"]["ckarray"] = 4e-4
        records[1]["failed"] = {"ckarray": "wrong"}
        lines = [{"card": "invented card", "copy rate": 1e12, "versions": {"CUDA": "13.0"}}, *records]
        (self.root / ".asv" / "gpu.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))

    def invent_whole_jobs(self, kinds):
        """Each takes 100 µs, and its peer 500."""
        (path,) = (self.root / ".asv/results/h100").glob("*-existing.json")
        run = json.loads(path.read_text())
        for benchmarks, _ in kinds.values():
            for name, value in ("ckarray", 1e-4), ("ratio", 0.2):
                values = run["results"][f"{benchmarks}.track_{name}"][0]
                values[:] = [value] * len(values)
        path.write_text(json.dumps(run))


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.fixture
def suite(monkeypatch):
    """Imports a module of the suite."""
    monkeypatch.syspath_prepend(ROOT / "asv_benchmarks")
    return importlib.import_module


def test_a_quick_pass_measures_the_cpu_and_skips_the_rest_and_becomes_a_page(checkout, suite):
    # asv starts a process for each case, if only to skip it, and there are hundreds in the GPU's tables of problems.
    cases = "." if sampling.every_case else r"^(?!gpu\.(Time|Memory|Arithmetic))|bfloat16"
    checkout.make("bench", "MACHINE=h100", f"BENCH=--quick --bench '{cases}'")
    results = checkout.results("h100")
    assert {*results, "version"} == {*json.loads((checkout.root / ".asv/results/benchmarks.json").read_text())}
    modules = {path.stem for path in ROOT.glob("asv_benchmarks/benchmarks/*.py")} - {"__init__", "problems", "timing"}
    assert {name.split(".")[0] for name in results} == modules
    for name, values in results.items():
        needs_a_gpu = not name.startswith(("chunked.", "cpu.")) and "import" not in name
        assert all(math.isnan(value) if needs_a_gpu else value > 0 for value in values), name
    assert (checkout.root / ".asv/html/index.html").exists()

    checkout.invent_a_gpu_run(suite("benchmarks.problems"))
    checkout.invent_whole_jobs(suite("page").JOBS)
    checkout.make("baseline", "MACHINE=h100")
    page = (checkout.root / "docs/performance.md").read_text("utf-8")
    assert "| bfloat16 8192×8192×8192 NT | 400 | 200 | 50.0 | 0.50× | near |" in page
    assert "| float16 4096×4096×4096 NN | – | – | – | – | ckarray failed |" in page
    assert "| 16-bit GEMM | 7 of 8 | 122 | 200 | 50.0 | 1.64× | 0.50× | 1 |" in page
    assert "from 1.64× (16-bit GEMM) to 2.00×" in (checkout.root / "README.md").read_text("utf-8")
    assert "1.64×" in (checkout.root / "docs/performance.svg").read_text("utf-8")
    assert "| SSIM | 100 | 500 | 5.00× |" in page
    assert all(kind in (checkout.root / "docs/jobs.svg").read_text("utf-8") for kind in suite("page").JOBS)
    for path in (checkout.root / "asv_benchmarks/baseline").iterdir():
        assert not re.search(r'"[^"]*[/_]bin[/_]', path.read_text()), f"{path.name} names the interpreter"


SLOW_DOWN = """
_gemm = gemm

def gemm(*operands):
    return [_gemm(*operands) for _ in range(10)][-1]
"""


def test_compare_flags_a_planted_slow_down(checkout):
    two_cases = "BENCH=--bench Route.time_gemm --bench Route.time_conv"
    checkout.make("bench", "MACHINE=h100", two_cases)
    (checkout.root / ".asv/results/h100").rename(checkout.root / "asv_benchmarks/baseline")
    shutil.rmtree(checkout.root / ".asv")
    checkout.commit()

    with (checkout.root / "ckarray/__init__.py").open("a") as source:
        source.write(SLOW_DOWN)
    checkout.commit()
    rows = re.findall(r"^\| (.) .*\| +~?([\d.]+) +\| cpu\.Route\.(\w+)", checkout.make("compare", two_cases), re.M)
    marks, ratios = ({row[2]: row[column] for row in rows} for column in range(2))
    assert marks["time_gemm"] == "+"
    assert float(ratios["time_gemm"]) > 2 * float(ratios["time_conv"])


@pytest.mark.skipif(not BASELINE.exists(), reason="no run is kept")
def test_the_pages_hold_the_baseline(suite):
    page = suite("page")
    for name, blocks in page.Run(BASELINE).pages().items():
        text = (ROOT / name).read_text("utf-8")
        assert text == page.filled(text, blocks), "run python asv_benchmarks/page.py"


def test_no_two_problems_share_a_name(suite):
    problems = suite("benchmarks.problems")
    assert len(problems.PROBLEMS) == sum(map(len, problems.CLASSES.values()))


def test_only_right_answers_are_timed(cp, suite, monkeypatch):
    contest, problem = suite("contest"), suite("benchmarks.problems").gemm("float32", 64, 64, 64, "NN")

    def peers(problem, a, b):
        yield "right", lambda: a @ b
        yield "wrong", lambda: a @ b.T
        yield "broken", lambda: a @ b[1:]

    monkeypatch.setattr(contest, "torch_peers", functools.cache(lambda: None))
    monkeypatch.setattr(contest, "peers_of", lambda problem, operands, options: peers(problem, *operands))
    record = contest.measure(problem)
    assert (record["seconds"].keys(), record["failed"].keys()) == ({"right", "ckarray"}, {"wrong", "broken"})

    function, operands, options = contest.calls.call_of(problem, contest.random)
    right, failed, _ = contest.right_ones(problem, lambda a, b: 1.0001 * function(a, b), operands, options, False)
    assert "ckarray" not in right
    assert "errors" in failed["ckarray"]


def test_the_cliff_sweep_finds_the_cliffs_that_conversion_mends(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "asv_benchmarks")
    sweep = importlib.import_module("cliff_sweep")

    def cliffs():
        sweep.main(["--seed", "0", "--count", "6", "--kinds", "gemm"])
        found = re.findall(r"^(\w+): (\d) of 6 over 3 times", capsys.readouterr().out, re.MULTILINE)
        assert {change for change, _ in found} == {"dtype", "alignment", "layout", "length"}
        return int(dict(found)["dtype"])

    assert cliffs() == 0
    monkeypatch.setattr(planner, "FAMILIES", tuple(kind for kind in planner.FAMILIES if kind is not planner.Converting))
    assert cliffs() >= 3
