"""Times ckarray beside its peers on a GPU, and prints a line of JSON for the machine and one for each problem.

    python asv_benchmarks/measure.py [PATTERN]

PATTERN is a regular expression that picks problems by their class or name. asv's GPU benchmarks report these lines.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor

import contest
from benchmarks.problems import CLASSES, F16, conv, is_filter, name_of

MOST_COMPILERS = 16  # each has a context and a problem's arrays on the card
WARM_UP = conv(F16, 2, [8, 8], 16, 16, 3, epilogue="bias, SiLU")  # starts cuDNN and torch.compile


def processes(count):
    """CUDA does not survive a fork."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def compile_peers(problems):
    for problem in problems:
        with contextlib.suppress(Exception):
            contest.compile_peers(problem)


def has_compiled_peers(problem):
    return problem["op"] == "pool" or is_filter(problem) or "epilogue" in problem


def fill_caches(problems):
    """Compiles on every core, into the libraries' disk caches. What fails here is tried again when it is measured."""
    count, compiled = min(os.cpu_count(), MOST_COMPILERS), [*filter(has_compiled_peers, problems)]
    shares = min((count + 1) // 2, len(compiled))  # PyTorch is slow to start, so only some of the processes do
    with processes(count) as compilers:
        for share in range(shares):
            compilers.submit(compile_peers, compiled[share::shares])
        for problem in problems:
            compilers.submit(contest.compile_ours, problem)


def records(problems):
    """One process has the card to itself. A fault can spoil its context, so after any error another takes over."""
    timer = processes(1)
    timer.submit(contest.start)
    if any(map(has_compiled_peers, problems)):
        timer.submit(compile_peers, [WARM_UP])
    fill_caches(problems)
    yield timer.submit(contest.machine).result()
    for problem in problems:
        try:
            record = timer.submit(contest.measure, problem).result()
        except Exception as error:
            record = {"seconds": {}, "failed": {contest.OURS: contest.summary(error)}}
            timer.shutdown()
            timer = processes(1)
        yield {"name": name_of(problem)} | record
    timer.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile)
    pattern = parser.parse_args().pattern
    problems = [each for kind, kin in CLASSES.items() for each in kin if pattern.search(f"{kind}: {name_of(each)}")]
    if not problems:
        parser.error(f"no problem matches {pattern.pattern!r}")
    start = time.monotonic()
    for record in records(problems):
        print(json.dumps(record | {"elapsed": round(time.monotonic() - start, 1)}), flush=True)


if __name__ == "__main__":
    main()
