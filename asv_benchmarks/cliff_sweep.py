"""Draws random calls, changes one thing in each, and reports the largest jumps in time for a unit of work.

    python asv_benchmarks/cliff_sweep.py [--count 100] [--kinds gemm conv] [--changes dtype length] [--time 10]

The times are the cost models' estimates, which need no GPU. With --time it then measures the worst on this machine's
card, and a NaN among their data, which no estimate knows of.
"""

import argparse
import collections
import math
import random
from functools import partial
from typing import NamedTuple

import numpy as np
from benchmarks import timing
from benchmarks.problems import FIRST, LAST, RANDOM_KINDS, name_of
from calls import call_of, flops
from recorder import RecordedArray, Recorder

from ckarray._front.calls import REQUESTS, Binding
from ckarray._plan import planner
from ckarray._plan.target import H100, Target
from ckarray._problem import dtypes
from ckarray._problem.problems import BOUNDARIES
from ckarray._problem.views import distinct_bytes

CLIFF = 3
DTYPES = [dtype for dtype in dtypes.KINDS if dtype != dtypes.UINT64]
LENGTHS = {
    "gemm": ["m", "n", "k", "batch"],
    "conv": ["n", "g", "c", "k", "input", "filter"],
    "stencil": ["input", "filter"],
    "pool": ["n", "c", "input", "window"],
}


def other_dtypes(problem, rng):
    """Beside the floating dtype that holds both: integers that no float holds may take longer, and are left out."""
    if problem["op"] == "pool":
        return None
    while True:
        pair = [rng.choice(DTYPES) for _ in range(2)]
        accumulator, result = dtypes.of_product(*pair, depth=1)
        if result.kind != "i":
            common = result if result.itemsize > 1 else accumulator
        elif max(dtype.itemsize for dtype in pair) <= 2:
            common = dtypes.FLOAT64
        else:
            continue
        plain = problem | {"dtype": common.name}
        return plain, plain | {"dtypes": [dtype.name for dtype in pair]}, " by ".join(map(str, pair))


def other_alignment(problem, rng):
    return problem, problem | {"offset": 1}, "operands one element off"


def other_layout(problem, rng):
    if "layout" not in problem:
        return None
    layouts = ["NN", "NT", "TN", "TT"] if problem["op"] == "gemm" else [FIRST, LAST]
    layout = rng.choice([each for each in layouts if each != problem["layout"]])
    return problem, problem | {"layout": layout}, layout


def other_length(problem, rng):
    key = rng.choice(LENGTHS[problem["op"]])
    if not isinstance(lengths := problem[key], list):
        return problem, problem | {key: lengths + 1}, f"{key} + 1"
    axis = rng.randrange(len(lengths))
    longer = [length + (place == axis) for place, length in enumerate(lengths)]
    return problem, problem | {key: longer}, f"{key}[{axis}] + 1"


def other_boundary(problem, rng):
    if problem["op"] == "gemm":
        return None
    boundary = rng.choice([each for each in BOUNDARIES if each != problem.get("boundary", "constant")])
    return problem, problem | {"boundary": boundary}, boundary


# Each gives the two problems to compare and what differs, or None if the problem has no such thing.
CHANGES = {
    "dtype": other_dtypes,
    "alignment": other_alignment,
    "layout": other_layout,
    "length": other_length,
    "boundary": other_boundary,
}


def varied_call(problem, draw):
    """As `call_of`, with the keys that only the changes set. A filter's later factors have the second dtype."""
    names, offset = iter(problem.get("dtypes", ())), problem.get("offset", 0)

    def varied(shape, dtype):
        dtype = next(names, problem["dtypes"][-1]) if "dtypes" in problem else dtype
        flat = draw([offset + math.prod(shape)], dtype)
        if problem.get("nan") and dtypes.kind(flat.dtype) >= dtypes.REAL and flat.itemsize > 1:
            flat[flat.size // 3] = math.nan
        return flat[offset:].reshape(shape)

    return call_of(problem, varied)


class Estimate(NamedTuple):
    cycles: float
    flops: int
    nbytes: int
    kernels: str


def estimate(problem, target):
    function, operands, options = varied_call(problem, RecordedArray)
    binding = Binding(REQUESTS[function](*operands, **options))
    described = binding.request.described(binding.call()).problem
    planned = planner.schedule(described, target)
    names = dict.fromkeys(step.kernel.name if hasattr(step, "kernel") else "FFT" for step in planned.steps)
    nbytes = distinct_bytes(described.x, getattr(described, "w", described.x), described.out)
    return Estimate(planned.cycles, flops(problem), nbytes, " + ".join(names))


def extra_work(a, b):
    """How many times b's time a may take: its multiply-adds' share or its bytes', whichever is larger."""
    return max(a.flops / b.flops if b.flops else 0, a.nbytes / b.nbytes)


class Jump(NamedTuple):
    ratio: float  # of the slow call's time for a unit of work to the quick one's
    change: str
    text: str
    slow: dict
    quick: dict
    work: float


def jumps(problem, changes, rng, target):
    known = {}

    def remembered(each):
        return known.get(repr(each)) or known.setdefault(repr(each), estimate(each, target))

    for change in changes:
        if not (found := CHANGES[change](problem, rng)):
            continue
        *pair, what = found
        try:
            before, after = estimates = [*map(remembered, pair)]
        except ValueError:  # such as a window that is now longer than its axis
            continue
        # Another dtype may well be quicker than the one that holds it.
        slow, quick = (1, 0) if change == "dtype" or after.cycles > before.cycles else (0, 1)
        work = extra_work(estimates[slow], estimates[quick])
        text = f"{name_of(pair[0])} -> {what} ({'slower' if slow else 'quicker'}): {before.kernels} -> {after.kernels}"
        yield Jump(estimates[slow].cycles / estimates[quick].cycles / work, change, text, pair[slow], pair[quick], work)


def measured(jump):
    """The jump by the card's times, and that of a NaN in each operand of the quicker call."""
    calls = {}
    for name, problem in ("slow", jump.slow), ("quick", jump.quick), ("nan", jump.quick | {"nan": True}):
        function, operands, options = varied_call(problem, timing.random)
        calls[name] = partial(function, *operands, **options)
    seconds = timing.median_seconds(calls, 4)
    return seconds["slow"] / seconds["quick"] / jump.work, seconds["nan"] / seconds["quick"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30), help="by default a fresh one")
    parser.add_argument("--count", type=int, default=100, help="random problems of each kind")
    parser.add_argument("--kinds", nargs="+", choices=RANDOM_KINDS, default=[*RANDOM_KINDS])
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=[*CHANGES])
    parser.add_argument("--arch", default=H100.arch, help="of the card to plan for")
    parser.add_argument("--most", type=int, default=10, help="jumps to list for each change")
    parser.add_argument("--time", type=int, default=0, help="measure so many of the worst")
    args = parser.parse_args(arguments)
    if args.time and not timing.has_gpu():
        parser.exit(1, "--time measures calls, and finds no GPU. `ckarray info` says what is missing.\n")
    rng, target = random.Random(args.seed), Target.of(args.arch, H100.sms)
    Recorder(target)
    problems = [RANDOM_KINDS[kind](rng) for _ in range(args.count) for kind in args.kinds]
    found = [jump for problem in problems for jump in jumps(problem, args.changes, rng, target)]
    found.sort(key=lambda jump: -jump.ratio)

    by_change = collections.defaultdict(list)
    for jump in found:
        by_change[jump.change].append(jump)
    print(f"seed {args.seed}")
    for change, kin in by_change.items():
        cliffs, median = sum(jump.ratio > CLIFF for jump in kin), np.median([jump.ratio for jump in kin])
        print(f"{change}: {cliffs} of {len(kin)} over {CLIFF} times, median {median:.2f}")
        for jump in kin[: args.most]:
            print(f"{jump.ratio:7.1f}  {jump.text}")
    for jump in found[: args.time]:
        ratio, nan_ratio = measured(jump)
        print(f"measured {ratio:.1f}, estimated {jump.ratio:.1f}, with a NaN {nan_ratio:.1f}: {jump.text}", flush=True)


if __name__ == "__main__":
    main()
