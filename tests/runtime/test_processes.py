"""Worker processes: forked before their first GPU call, on one cold cache, and given pickled descriptions."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import multiprocessing, os, sys
import cupy, numpy as np
import ckarray as ck, ckarray.epilogue as ep
from ckarray._runtime import cache, compiler

built, build = [], compiler.build
compiler.build = lambda *args: built.append(args) or build(*args)


def work(xp, value, param, epilogue):
    x, w = (xp.asarray(np.full(shape, value, "f4")) for shape in (param.input_shape(), param.weight_shape()))
    return ck.grouped_conv(x, w, param, ds=[-1], epilogue=epilogue).tolist() == [[[6 * value**2 - 1] * 2] * 6]


def on_the_gpu(*args):
    return work(cupy, *args), len(built)


def in_new_workers(count):
    with multiprocessing.get_context("fork").Pool(count) as workers:
        results = workers.starmap(on_the_gpu, [(value + 1, *described) for value in range(count)], 1)
    assert all(right for right, _ in results), results
    return sum(builds for _, builds in results)


described = ck.ConvParam(1, 1, 2, 2, 3, (8,)), ep.chain(ep.add, ep.relu)
assert work(np, 1, *described)  # the parent may use the CPU
assert in_new_workers(4) > 0
(entry,) = cache.cache_dir().glob("*.cubin")
assert in_new_workers(1) == 0
os.truncate(entry, 100)
assert in_new_workers(1) == 1
assert entry.stat().st_size > 100
"""


def test_forked_workers_share_a_cold_cache_and_rebuild_a_damaged_entry(cp, tmp_path):
    environment = os.environ | {"CKARRAY_CACHE_DIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", SCRIPT], check=True, cwd=Path(__file__).parents[2], env=environment, timeout=120
    )
