"""Every problem on the GPU, beside its peers. `measure.py` times them all at once, and the benchmarks look them up.

CKARRAY_BENCH_ONLY is a pattern for `measure.py`; the problems that it leaves out are skipped.
"""

import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

from .problems import CLASSES, PROBLEMS, is_random, name_of
from .timing import has_gpu, look_up, unit

_SUITE = Path(__file__).parents[1]
_RECORDS = _SUITE.parent / ".asv" / "gpu.jsonl"  # asv keeps only numbers, and the page needs names and versions too
CAP = 20  # so that one problem with a hopeless peer cannot carry its class


def read_records(path):
    """What `measure.py` says of the machine, and of each problem by its name."""
    machine, *records = map(json.loads, path.read_text("utf-8").splitlines())
    return machine, {record["name"]: record for record in records}


def our_seconds(record):
    if "ckarray" in record["failed"]:
        raise RuntimeError(f"{record['name']}: {record['failed']['ckarray']}")
    return record["seconds"]["ckarray"]


def best_peer(record):
    """Its seconds and its name."""
    peers = [(seconds, name) for name, seconds in record["seconds"].items() if name != "ckarray"]
    return min(peers, default=(math.nan, "none"))


def capped_mean(ratios):
    return statistics.geometric_mean(min(ratio, CAP) for ratio in ratios)


def setup_cache():
    if not has_gpu():
        return {}
    _RECORDS.parent.mkdir(exist_ok=True)
    with _RECORDS.open("w") as lines:
        command = [sys.executable, _SUITE / "measure.py", os.environ.get("CKARRAY_BENCH_ONLY", "")]
        subprocess.run(command, stdout=lines, check=True)
    return read_records(_RECORDS)[1]


setup_cache.timeout = 3600


class _ByProblem:
    param_names = ("problem",)

    def setup(self, records, name):
        self.record = look_up(records, name)


class Time(_ByProblem):
    params = (list(PROBLEMS),)

    @unit("seconds")
    def track_ckarray(self, *_):
        return our_seconds(self.record)

    @unit("seconds")
    def track_best_peer(self, *_):
        return best_peer(self.record)[0]


_CHOSEN = [name_of(each) for kind, problems in CLASSES.items() if not is_random(kind) for each in problems]


class Arithmetic(_ByProblem):
    params = ([name for name in _CHOSEN if PROBLEMS[name]["op"] != "pool"],)

    @unit("TFLOP/s")
    def track_rate(self, *_):
        return self.record["flops"] / our_seconds(self.record) / 1e12


class Memory(_ByProblem):
    params = (_CHOSEN,)

    @unit("GB/s")
    def track_rate(self, *_):
        return self.record["bytes"] / our_seconds(self.record) / 1e9

    @unit("bytes")
    def track_workspace(self, *_):
        return self.record["workspace"]


class Class:
    param_names = ("class",)
    params = (list(CLASSES),)

    def setup(self, records, kind):
        self.records = [look_up(records, name_of(problem)) for problem in CLASSES[kind]]

    @unit("times the best peer's time")
    def track_against_peers(self, *_):
        return 1 / capped_mean(best_peer(record)[0] / our_seconds(record) for record in self.records)
