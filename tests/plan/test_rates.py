"""The cost models' rates: our file, a card's own, and the fitter that writes one."""

import importlib
import json
import random
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan import planner, rates
from ckarray._plan.general import GeneralFamily
from ckarray._plan.target import H100
from ckarray._runtime import schedules
from tests.support.families import problem_of, schedule

ROOT = Path(__file__).parents[2]
UNITS = ("cycles", "bytes", "instructions", "share", "slowness")


def written(tmp_path, text):
    (path := tmp_path / "rates.toml").write_text(text)
    return str(path)


def test_every_rate_has_a_unit_and_a_reader():
    source = "".join(path.read_text() for path in (ROOT / "ckarray" / "_plan").rglob("*.py"))
    for table, values in rates.h100().tables.items():
        assert f'"{table}"' in source
        assert values, table
        for name in values:
            assert name.endswith(UNITS), f"{table}.{name}"
            assert "_".join(name.split("_")[-2:]) in source, f"{table}.{name}"  # some are read by a prefix


def test_a_written_file_is_read_back(tmp_path):
    tables = {table: {name: 2 * value for name, value in each.items()} for table, each in rates.h100().tables.items()}
    found = rates.from_file(written(tmp_path, rates.as_text(tables))).tables
    for table, values in tables.items():
        assert found[table] == pytest.approx(values, rel=1e-3)


def test_a_file_from_another_release_keeps_what_still_applies(tmp_path):
    found = rates.from_file(written(tmp_path, "\ufeff[card]\nlaunch_cycles = 9e3\ngone_cycles = 1\n[gone]\nx = 2\n"))
    assert (found["card"].launch_cycles, found.tables["general"]) == (9000, rates.h100().tables["general"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[card", "make tune"),
        ("card = 1", "none of our rates"),
        *((f"[card]\nlaunch_cycles = {bad}", "card.launch_cycles must be") for bad in ("0", "-1", "nan", "inf", "'9'")),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"CKARRAY_RATES.*{message}"):
        rates.from_file(written(tmp_path, text))


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"CKARRAY_RATES.*No such file"):
        rates.from_file(str(tmp_path / "absent"))


def test_other_rates_get_their_own_schedule_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CKARRAY_CACHE_DIR", str(tmp_path / "cache"))
    slow_reducer = replace(H100, rates=rates.from_file(written(tmp_path, "[split_k]\nreducer_cycles = 1e12")))
    a = np.empty((41, 70001), "float64")
    problem = problem_of(ck.gemm, a, a.T)
    launches = [len(schedules.recalled(problem, target).steps) for target in (H100, slow_reducer) * 2]
    assert launches == [2, 1, 2, 1]


def test_the_environment_names_the_rates(cp, tmp_path, monkeypatch):
    from ckarray._runtime.gpu import Gpu

    monkeypatch.setenv("CKARRAY_RATES", written(tmp_path, "[card]\nlaunch_cycles = 123"))
    monkeypatch.setenv("CKARRAY_PLAN_AS", "sm_75")
    assert Gpu(cp.cuda.Device().id).target.launch_cycles == 123


def test_the_fitter_finds_the_rates_that_made_the_times(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "asv_benchmarks")
    calls, fit_rates, problems = map(importlib.import_module, ("calls", "fit_rates", "benchmarks.problems"))
    monkeypatch.setattr(planner, "FAMILIES", (GeneralFamily,))
    changed = "[card]\nmemory_slowness = 2\n[general]\nslowness = 2.3\n[split_k]\nreducer_cycles = 20000"
    card, rng, rows = replace(H100, rates=rates.from_file(written(tmp_path, changed))), random.Random(0), []

    def estimates(problem, target):
        function, operands, options = calls.call_of(problem, np.empty)
        found = planner.fits(problem_of(function, *operands, **options), target)
        return {repr(each.fit.config): each.cycles for each in reversed(found)}

    for _ in range(24):
        problem = problems.random_gemm(rng)
        rows.append({"problem": problem, "seconds": {key: n / 1e9 for key, n in estimates(problem, card).items()}})
    facts = {"name": "a model", "hertz": 1e9, "target": [H100.arch, H100.sms], "rates": H100.rates.tables}
    (tmp_path / "times.json").write_text(json.dumps({"card": facts, "seed": 0, "rows": rows}))
    fit_rates.main([str(tmp_path / "times.json"), str(tmp_path / "fitted.toml")])

    fitted = replace(H100, rates=rates.from_file(str(tmp_path / "fitted.toml")))
    a = np.empty((3000, 3000), "int16")
    wanted, before, after = (schedule(ck.gemm, a, a, target=target).cycles for target in (card, H100, fitted))
    assert (before / wanted, after / wanted) == (pytest.approx(0.5, abs=0.05), pytest.approx(1, abs=0.05))
    assert tomllib.loads((tmp_path / "fitted.toml").read_text())["narrow"] == H100.rates.tables["narrow"]
