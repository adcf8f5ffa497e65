"""Times the leading kernels of random problems on this machine's card, for fit_rates.py.

It also prints the regret: how far the kernel that the planner picks is behind the fastest.
"""

import argparse
import collections
import json
import random
import statistics
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from benchmarks import timing
from benchmarks.problems import RANDOM_KINDS, name_of
from calls import call_of

import ckarray as ck
from ckarray._front import intake
from ckarray._plan import planner

MOST_SLOWNESS = 3  # of a contender's estimate, against the best
RIVALS = 2  # of each family but the leading one
OVERLAPPED_PROBLEMS = 4  # whose kernels are compiled together


def contenders(problem, target, most):
    """The planner's choice, and then the best-scored kernels of each family."""
    (chosen, *others), taken = planner.fits(problem, target), collections.defaultdict(list)
    for each in chosen, *others:
        kin = taken[each.family]
        has_room = len(kin) < (most if each.family is chosen.family else RIVALS)
        if has_room and each.cycles < MOST_SLOWNESS * chosen.cycles and each.fit.config not in kin:
            kin.append(each.fit.config)
    return [config for kin in taken.values() for config in kin]


def compiling(problem, most, threads):
    """By config, the future of a function that makes the call."""
    function, operands, options = call_of(problem, timing.random)
    inputs = {name: options[name] for name in ("ds", "indices") if name in options}
    arrays = operands[:1] if problem["op"] == "pool" else operands

    def prepared(config):
        return partial(ck.plan(function, *operands, config=config, **options), *arrays, **inputs)

    job = ck.plan(function, *operands, **options)._job
    return {config: threads.submit(prepared, config) for config in contenders(job.problem, job.device.target, most)}


def measure(problem, futures):
    """The seconds of each contender. Their results must agree."""
    calls = {config: future.result() for config, future in futures.items()}
    expected = None
    for config, call in calls.items():
        values = result[0] if isinstance(result := call(), tuple) else result
        expected = values if expected is None else expected
        if not float(abs(values - expected).max()) <= 0.02 * float(abs(expected).max()):
            raise AssertionError(f"{config} disagrees with {next(iter(calls))} on {problem}")
    return timing.median_seconds(calls, 6)


def card():
    cupy = timing.load_cupy()
    device, _ = intake.take(["x"], [cupy.empty(1)])
    facts, target = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id), device.target
    return {
        "name": facts["name"].decode(),
        "hertz": 1e3 * cupy.cuda.Device().attributes["ClockRate"],
        "target": [target.arch, target.sms, target.shared_bytes, target.lanes],
        "rates": target.rates.tables,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("times", type=Path, help="the JSON file to write")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30), help="by default a fresh one")
    parser.add_argument("--count", type=int, default=60, help="random problems of each kind")
    parser.add_argument("--kinds", nargs="+", choices=RANDOM_KINDS, default=[*RANDOM_KINDS])
    parser.add_argument("--most", type=int, default=10, help="kernels of the leading family to time")
    args = parser.parse_args()
    if not timing.has_gpu():
        parser.exit(1, "The sweep times kernels, and finds no GPU. `ckarray info` says what is missing.\n")
    rng = random.Random(args.seed)
    problems = [RANDOM_KINDS[kind](rng) for _ in range(args.count) for kind in args.kinds]

    saved, regrets = {"card": card(), "seed": args.seed, "rows": []}, []
    with ThreadPoolExecutor() as threads:  # the compiler releases the GIL
        for first in range(0, len(problems), OVERLAPPED_PROBLEMS):
            batch = problems[first : first + OVERLAPPED_PROBLEMS]
            futures = [compiling(problem, args.most, threads) for problem in batch]
            wait([future for each in futures for future in each.values()])  # loading a kernel would upset the timing
            for problem, times in zip(batch, map(measure, batch, futures), strict=True):
                best = min(times.values())
                regrets.append(next(iter(times.values())) / best - 1)
                print(f"{regrets[-1]:4.0%} behind {best * 1e6:7.1f} us  {name_of(problem)}", flush=True)
                saved["rows"].append({"problem": problem, "seconds": {repr(key): each for key, each in times.items()}})
            args.times.write_text(json.dumps(saved))
    print(f"regret: mean {statistics.mean(regrets):.1%}, worst {max(regrets):.1%}")


if __name__ == "__main__":
    main()
