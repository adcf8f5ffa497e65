"""Takes the fuzzer's functions to real sizes, and lists those that gain least by being fused.

    python asv_benchmarks/fuse_sweep.py [--count 100] [--elements 16000000] [--time]

With --time they are timed on this machine's card, against themselves undecorated on CuPy, and the exit status is 1 if
any is over a tenth slower. That is the wall time of calls that follow one another, so the host's cost counts.
Without, the cost model compares their passes with a pass for each operation.
"""

import argparse
import math
import random
import statistics
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # ahead of an installed ckarray

import numpy as np
from benchmarks import timing

import ckarray as ck
from ckarray._fuse.cut import Cut
from ckarray._fuse.graph import Graph
from tests.support.fused import passes_of, traced
from tests.support.random_functions import RandomFunction, RandomReducedProduct
from tests.support.samples import like

SLOWER = 1.1
_MOST_GROWTH = 16  # of a value over the arguments: a broadcast or a product could fill any memory


def enlarged(function, elements, draw):
    """Arguments like its own, in which a matrix has about so many elements."""
    scale = math.sqrt(elements / math.prod(function.lengths))
    arguments = []
    for small in function.arguments:
        shape = [round(length * scale) if length in function.lengths else length for length in small.shape]
        if small.flags.c_contiguous:
            arguments.append(draw(shape, small.dtype))
        elif small.flags.f_contiguous:
            arguments.append(draw(shape[::-1], small.dtype).T)
        else:
            arguments.append(draw([*shape[:-1], 2 * shape[-1]], small.dtype)[..., ::-2])
    return arguments


def drawn(seed, elements):
    """None for one that works only at its small size, or outgrows memory, or whose results need no large array."""
    function = RandomFunction(seed) if seed % 4 else RandomReducedProduct(seed, steps=2 + seed % 3, largest=12)
    if min(function.lengths) < 3:  # it could not be told from an axis that stays short
        return None
    try:
        trace = traced(function, *enlarged(function, elements, like))
    except ValueError:
        return None
    largest = max(math.prod(shape) for _, _, shape, *_ in trace.tape.entries)
    needed = max(math.prod(entry.shape) for entry in Graph(trace.tape.entries, trace.results).entries)
    return function if elements / 2 < needed and largest < _MOST_GROWTH * elements else None


def estimated(function, elements):
    def cycles():
        return sum(each.cycles for each in passes_of(function, *enlarged(function, elements, like)).schedules)

    fused = cycles()
    with mock.patch.object(Cut, "_takes", return_value=False):
        return fused / (cycles() or 1)


def measured(function, elements):
    """A fused function's results are new and contiguous, so the undecorated one's are made so too."""
    arguments, fused = enlarged(function, elements, timing.random), ck.fuse(function)

    def is_new(result):
        return result.flags.c_contiguous and not any(np.may_share_memory(result, each) for each in arguments)

    def undecorated():
        return [result if is_new(result) else result.copy() for result in function(*arguments)]

    fused(*arguments)
    try:
        undecorated()
    except Exception as error:
        print(f"CuPy cannot run it: {error!r}\n{function}")
        return None
    seconds = timing.wall_seconds({"fused": lambda: fused(*arguments), "undecorated": undecorated}, 0.005)
    timing.load_cupy().get_default_memory_pool().free_all_blocks()
    return seconds["fused"] / seconds["undecorated"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30), help="the first; by default a fresh one")
    parser.add_argument("--count", type=int, default=100, help="functions to compare")
    parser.add_argument("--elements", type=int, default=16_000_000, help="of a matrix among the arguments")
    parser.add_argument("--most", type=int, default=5, help="functions to list")
    parser.add_argument("--time", action="store_true", help="measure them, in place of the estimates")
    args = parser.parse_args(arguments)
    if args.time and not timing.has_gpu():
        parser.exit(1, "--time measures calls, and finds no GPU. `ckarray info` says what is missing.\n")
    compare, found, seed = measured if args.time else estimated, [], args.seed
    while len(found) < args.count:
        if (function := drawn(seed, args.elements)) and (ratio := compare(function, args.elements)) is not None:
            found.append((ratio, seed, function))
            print(f"seed {seed}: {ratio:.2f}", flush=True)
        seed += 1
    for ratio, seed, function in sorted(found, reverse=True)[: args.most]:
        print(f"\nseed {seed} takes {ratio:.2f} of its undecorated time. At its small size it is\n{function}")
    ratios = [ratio for ratio, *_ in found]
    slower = sum(ratio > SLOWER for ratio in ratios)
    print(f"\n{slower} of {len(found)} over {SLOWER} times, median {statistics.median(ratios):.2f}")
    return int(args.time and slower > 0)


if __name__ == "__main__":
    sys.exit(main())
