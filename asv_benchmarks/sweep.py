"""Measures the cost model's regret: how far the config that it picks is behind the best one. Needs a GPU.

    python asv_benchmarks/sweep.py [--kinds gemm conv filter] [--seed 0] [--count 30] [--problems FILE] [--save FILE]

A problems file is a JSON list of what the functions in KINDS return.
"""

import argparse
import json
import math
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cupy as cp
from benchmarks.convolutions import DIRECTIONS
from benchmarks.gpu import EPILOGUES
from benchmarks.timing import median_seconds

import ckarray as ck

DTYPES = ["float16", "bfloat16", "float32", "float32", "float64"]


def random_gemm(rng):
    while True:
        step = rng.choice([1, 8, 8, 64])
        m, n, k = (step * max(1, round(2 ** rng.uniform(4, 15) / step)) for _ in range(3))
        batch = rng.choice([1, 1, 1, rng.randint(2, 100)])
        if 2e8 < batch * m * n * k < 2e11 and batch * (m * n + n * k + m * k) < 2e8:
            layout = rng.choice(["NN", "NT", "TN", "TT"])
            dtype = rng.choice(DTYPES)
            return {"op": "gemm", "dtype": dtype, "m": m, "n": n, "k": k, "batch": batch, "layout": layout}


def random_channels(rng):
    """The groups, and each one's inputs and outputs, of a dense, a grouped or a depthwise layer."""
    wide, other = (rng.choice([3, 8, 12, 16, 24, 32, 40, 64, 80, 128, 160, 256, 512]) for _ in range(2))
    narrow = rng.choice([2, 4, 6, 8, 16, 24, 32, 64])
    return rng.choice([(1, wide, other), (2 ** rng.randint(1, 5), narrow, narrow), (wide, 1, rng.choice([1, 1, 1, 2]))])


def random_conv(rng):
    while True:
        g, c, k = random_channels(rng)
        rank, n = rng.choice([1, 2, 2, 3]), round(2 ** rng.uniform(0, 7))
        lengths = [round(2 ** rng.uniform(*((8, 15), (3.5, 8), (3, 6.5))[rank - 1])) for _ in range(rank)]
        taps, (stride, dilation) = rng.choice([1, 3, 3, 5, 7]), rng.choice([(1, 1), (1, 1), (1, 1), (2, 1), (1, 2)])
        dtype, pixels = rng.choice(DTYPES), n * math.prod(lengths)
        most = 1e10 if dtype == "float64" else 5e10
        if 1e6 < pixels * g * max(c, k) < 1e8 and pixels * g * c * k * taps**rank < most:
            axes = {"filter": taps, "stride": stride, "dilation": dilation, "pads": taps // 2 * dilation}
            layout, direction = rng.choice(["channels_last", "channels_first"]), rng.choice([*DIRECTIONS])
            kind = {"op": "conv", "direction": direction, "dtype": dtype, "layout": layout}
            sizes = {"n": n, "g": g, "c": c, "k": k, "input": lengths}
            return kind | sizes | {name: [value] * rank for name, value in axes.items()}


def random_filter(rng):
    while True:
        rank, separable = rng.randint(1, 3), rng.random() < 0.3
        lengths = [round(2 ** (rng.uniform(19, 26) / rank)) // 4 * 4 + rng.choice([0, 0, 1]) for _ in range(rank)]
        taps = [round(2 ** rng.uniform(1.5, (11, 5.5, 3.7)[rank - 1])) | 1] * rank
        dtype = rng.choice(["float32", "float32", "float32", "float64", "complex64", "uint8"])
        if math.prod(lengths) * math.prod(taps) < 3e10:
            sizes = {"op": "stencil", "dtype": dtype, "input": lengths, "filter": taps, "separable": separable}
            return sizes | {"boundary": rng.choice(["constant", "reflect"]), "method": "auto"}


KINDS = {"gemm": random_gemm, "conv": random_conv, "filter": random_filter}


def call_of(problem, draw):
    """The function, its operands and its options."""
    dtype = problem["dtype"]
    if problem["op"] == "stencil":
        x, taps_dtype = draw(problem["input"], dtype), "float32" if "int" in dtype else dtype
        options = {"mode": "same", "boundary": problem["boundary"]}
        if problem["separable"]:
            return ck.correlate_separable, (x, [draw([taps], taps_dtype) for taps in problem["filter"]]), options
        return ck.correlate, (x, draw(problem["filter"], taps_dtype)), options | {"method": problem.get("method")}
    layout, n, k = (problem[name] for name in ("layout", "n", "k"))
    if problem["op"] == "gemm":
        a, b = (
            draw((problem["batch"], *shape), dtype)
            if order == "N"
            else draw((problem["batch"], *shape[::-1]), dtype).mT
            for order, shape in zip(layout, ((problem["m"], k), (k, n)), strict=True)
        )
        options = {name: problem[name] for name in ("out_dtype", "precision") if name in problem}
        if problem.get("epilogue"):
            options["epilogue"], kinds = EPILOGUES[problem["epilogue"]]
            shapes = {"columns": (n,), "rows": (problem["m"], 1), "whole": (problem["m"], n)}
            options["ds"] = [draw(shapes[kind], dtype) for kind in kinds]
        return ck.gemm, (a, b), options
    axes = (problem[name] for name in ("filter", "input", "stride", "dilation", "pads", "pads"))
    param = ck.ConvParam(problem["g"], n, k, problem["c"], *axes)
    function, *shapes = DIRECTIONS[problem.get("direction", "fwd")]
    options = {"param": param, "layout": layout} | ({"method": problem["method"]} if "method" in problem else {})
    return function, tuple(draw(shape(param, layout), dtype) for shape in shapes), options


def normal(shape, dtype):
    if dtype.startswith("float8"):  # CuPy cannot convert to it; with this bit clear, any byte is a small number
        return (cp.random.randint(0, 256, shape, "uint8") & 0xBF).view(dtype)
    return cp.random.standard_normal(math.prod(shape), "float32").astype(dtype).reshape(tuple(shape))


def contenders(ranked, most):
    """The best-scored configs, and the two best of each other family, unless that is the far slower general one."""
    families = {type(config): [other for other in ranked if type(other) is type(config)] for config in ranked}
    chosen = {*families.pop(type(ranked[0]))[:most]}
    chosen.update(config for kin in families.values() for config in kin[:2] if config.route != "general cores")
    return [config for config in ranked if config in chosen]


def measure(problem, most):
    """The seconds of each contender, the model's choice first. Their results must agree."""
    function, operands, options = call_of(problem, normal)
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
    return median_seconds(dict(zip(configs, calls, strict=True)), 6)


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
