"""Times each function of ckarray.ndimage and ckarray.signal that runs on our kernels against cupyx's, from 64 x 64 up.

    python asv_benchmarks/drop_in_sweep.py [PATTERN]

PATTERN is a regular expression that picks functions. It prints a line of JSON for each function, dtype and size.
The time is the wall time of calls that follow one another, so on a small image it is the host's.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import json
import math
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

from benchmarks.drop_in import ARGUMENTS
from benchmarks.timing import load_cupy, random, wall_seconds

DTYPES, SIDES = ("uint8", "uint16", "float32", "float64"), (64, 512, 4096)
MOST_PROCESSES = 16  # each has a context on the card


def calls(name, dtype, side):
    """Ours, and cupyx's unless it refuses the dtype. Each has run once."""
    module, function = name.split(".")
    cupy, image = load_cupy(), random((side, side), dtype)
    options = {key: cupy.asarray(value) if hasattr(value, "shape") else value for key, value in ARGUMENTS[name].items()}
    leading = [options.pop("h")] if "h" in options else []
    ours, theirs = (
        functools.partial(getattr(importlib.import_module(f"{package}.{module}"), function), *leading, image, **options)
        for package in ("ckarray", "cupyx.scipy")
    )
    ours()
    try:
        theirs()
    except (KeyError, TypeError, ValueError):
        return {"ckarray": ours}
    return {"ckarray": ours, "cupyx": theirs}


def compile_all(cases):
    for case in cases:
        calls(*case)
        load_cupy().get_default_memory_pool().free_all_blocks()
    load_cupy().cuda.get_current_stream().synchronize()


def measure_all(cases):
    return [wall_seconds(calls(*case)) for case in cases]


def records(names):
    """The processes compile their shares at once. Then each times its own, with the card and the cores to itself."""
    kinds = [*itertools.product(names, DTYPES)]
    count = min(os.cpu_count(), MOST_PROCESSES, len(kinds))
    shares = [[(*kind, side) for kind in kinds[first::count] for side in SIDES] for first in range(count)]
    with contextlib.ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        workers = {stack.enter_context(ProcessPoolExecutor(1, spawning)): share for share in shares}
        for compiling in [worker.submit(compile_all, share) for worker, share in workers.items()]:
            compiling.result()
        for worker, share in workers.items():
            for (name, dtype, side), seconds in zip(share, worker.submit(measure_all, share).result(), strict=True):
                ratio = seconds["ckarray"] / seconds.get("cupyx", math.inf)
                yield {"name": name, "dtype": dtype, "side": side, "seconds": seconds, "ratio": ratio}
            worker.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile)
    pattern = parser.parse_args().pattern
    if not (names := [*filter(pattern.search, ARGUMENTS)]):
        parser.error(f"no function matches {pattern.pattern!r}")
    for record in records(names):
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
