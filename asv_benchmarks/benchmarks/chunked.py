"""`ckarray.dask`: building a graph, and running one on a single CPU thread beside the eager call."""

import timeit

import dask.array as da
import numpy as np

import ckarray as ck
import ckarray.dask

CALLS = {
    "convolve": lambda library, x: library.convolve(x, np.ones((3, 3, 3), "f4"), "same", boundary="reflect"),
    "pool": lambda library, x: library.pool(x, 2),
    "pool with indices": lambda library, x: library.pool(x, 3, stride=2, padding=1, return_indices=True)[1],
}


class Graph:
    params = (list(CALLS), [512, 4096])
    param_names = ("call", "chunks")
    rounds, repeat, warmup_time = 1, (2, 10, 0.3), 0

    def setup(self, call, chunks):
        self.x = da.ones((chunks, 1024, 1024), dtype="f4", chunks=(64, 128, 128))

    def time_building(self, call, chunks):
        CALLS[call](ckarray.dask, self.x)


class Throughput:
    params = (list(CALLS), ["chunked", "eager"])
    param_names = ("call", "way")
    unit = "GB/s"

    def track_input_rate(self, call, way):
        x = np.random.default_rng(0).standard_normal((128, 128, 256), np.float32)
        lazy = CALLS[call](ckarray.dask, da.from_array(x, chunks=(64, 128, 128)))
        run = (lambda: CALLS[call](ck, x)) if way == "eager" else (lambda: lazy.persist(scheduler="synchronous"))
        return x.nbytes / min(timeit.repeat(run, number=1, repeat=2)) / 1e9
