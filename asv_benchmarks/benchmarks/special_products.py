"""Gram matrices and ragged groups, beside a general product of the same shape and what a CuPy user would write."""

from functools import partial

import numpy as np

import ckarray as ck

from .timing import _Timed, has_gpu, load_cupy, median_seconds, random


def gram(shape, dtype):
    x, y = random(shape, dtype), random(shape, dtype)
    return {"ckarray": partial(ck.gemm, x.T, x), "general": partial(ck.gemm, x.T, y), "cupy": lambda: x.T @ x}


def hermitian(shape, dtype):
    def product(x, y):
        return x.conj().transpose(0, 2, 1) @ y

    x, y, fused = random(shape, dtype), random(shape, dtype), ck.fuse(product)
    return {"ckarray": partial(fused, x, x), "general": partial(fused, x, y), "cupy": partial(product, x, x)}


def ragged(rows, groups, side, dtype):
    cupy, a, b = load_cupy(), random((rows, side), dtype), random((groups, side, side), dtype)
    ends = [*np.sort(np.random.default_rng(0).integers(rows, size=groups - 1)).tolist(), rows]

    def loop():
        return cupy.concatenate([a[start:end] @ w for start, end, w in zip([0, *ends], ends, b, strict=False)])

    ours = partial(ck.grouped_gemm, a, b, cupy.asarray(ends, "int32"))
    return {"ckarray": ours, "general": partial(ck.gemm, a, b[0]), "cupy": loop}


JOBS = {
    "Gram float16": partial(gram, (8192, 8192), "float16"),
    "Gram float32": partial(gram, (100_000, 2048), "float32"),
    "Gram float64": partial(gram, (50_000, 2048), "float64"),
    "Hermitian Gram complex64": partial(hermitian, (64, 4096, 512), "complex64"),
    "64 ragged groups float16": partial(ragged, 32768, 64, 1024, "float16"),
    "64 ragged groups float32": partial(ragged, 32768, 64, 1024, "float32"),
}


class SpecialProducts(_Timed):
    param_names = ("job", "contender")
    params = ([*JOBS], ["ckarray", "general", "cupy"])

    def setup_cache(self):
        return {name: median_seconds(job(), 6) for name, job in JOBS.items()} if has_gpu() else {}

    setup_cache.timeout = 600
