"""Measures the cost model's regret: how far the config that it picks is behind the best one. Needs a GPU.

    python asv_benchmarks/sweep.py [--kinds gemm conv filter] [--seed 0] [--count 30] [--problems FILE] [--save FILE]

A problems file is a JSON list of what the functions in KINDS return.
"""

import argparse
import json
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import timing
from benchmarks.problems import random_conv, random_filter, random_gemm
from calls import call_of

import ckarray as ck

KINDS = {"gemm": random_gemm, "conv": random_conv, "filter": random_filter}


def contenders(ranked, most):
    """The best-scored configs, and the two best of each other family, unless that is the far slower general one."""
    families = {type(config): [other for other in ranked if type(other) is type(config)] for config in ranked}
    chosen = {*families.pop(type(ranked[0]))[:most]}
    chosen.update(config for kin in families.values() for config in kin[:2] if config.route != "general cores")
    return [config for config in ranked if config in chosen]


def measure(problem, most):
    """The seconds of each contender, the model's choice first. Their results must agree."""
    function, operands, options = call_of(problem, timing.random)
    ranked = ck.plan(function, *operands, **options).candidates
    configs = contenders(ranked, most)
    with ThreadPoolExecutor() as threads:  # the compiler releases the GIL
        plans = list(threads.map(lambda config: ck.plan(function, *operands, config=config, **options), configs))
    calls = [partial(plan, *operands, ds=options.get("ds", ())) for plan in plans]
    expected = calls[0]()
    allowed = 0.01 * float(abs(expected).max())
    for config, call in zip(configs, calls, strict=True):
        if not float(abs(call() - expected).max()) <= allowed:
            raise AssertionError(f"{config} disagrees with {configs[0]} on {problem}")
    return timing.median_seconds(dict(zip(configs, calls, strict=True)), 6)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=30, help="random problems of each kind")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--problems", type=Path, help="a JSON file of further problems")
    parser.add_argument("--most", type=int, default=40, help="configs of the chosen family to time")
    parser.add_argument("--save", type=Path, help="where to write every time, as JSON")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    problems = json.loads(args.problems.read_text()) if args.problems else []
    problems += [KINDS[kind](rng) for kind in args.kinds for _ in range(args.count)]

    regrets, saved = [], []
    for problem in problems:
        times = measure(problem, args.most)
        chosen, best = next(iter(times)), min(times, key=times.get)
        regrets.append(times[chosen] / times[best] - 1)
        print(f"{regrets[-1]:4.0%} behind {times[best] * 1e6:7.1f} us", *problem.values(), flush=True)
        saved.append({"problem": problem, "seconds": {repr(config): seconds for config, seconds in times.items()}})
        if args.save:
            args.save.write_text(json.dumps(saved))
    print(f"regret: mean {statistics.mean(regrets):.1%}, worst {max(regrets):.1%}")


if __name__ == "__main__":
    main()
