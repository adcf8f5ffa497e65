"""GEMMs whose time goes into launches, a last wave or the joining of splits, beside `cupy.matmul`."""

from functools import partial

import ckarray as ck

from .timing import _Timed, has_gpu, load_cupy, median_seconds, random

# The dtype, m, n and k.
SHAPES = {
    "one wave": ("float16", 840, 472, 888),
    "few tiles": ("float16", 192, 1152, 5440),
    "many splits": ("float16", 56, 1792, 21792),
    "an awkward width": ("float16", 7168, 552, 5304),
    "three passes": ("float32", 40, 856, 9448),
    "a short sum": ("float32", 368, 29160, 40),
}


def measure(dtype, m, n, k):
    a, b = random((m, k), dtype), random((k, n), dtype)
    return median_seconds({"ckarray": partial(ck.gemm, a, b), "cupy": partial(load_cupy().matmul, a, b)}, 20)


class SmallProducts(_Timed):
    param_names = ("shape", "contender")
    params = ([*SHAPES], ["ckarray", "cupy"])

    def setup_cache(self):
        return {name: measure(*shape) for name, shape in SHAPES.items()} if has_gpu() else {}
