"""`ckarray.dask` on two worker processes."""

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream

import ckarray as ck
import ckarray.dask as ckd
import ckarray.epilogue as ep
from tests.support import assert_equal, random
from tests.support.chunked import check_lazy, random_chunks

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("executor", ["numpy", "gpu"], indirect=True)]


@pytest.fixture(scope="module")
def client(executor):
    # With no dashboard the scheduler still serves HTTP, by default on a port that parallel tests would fight over.
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    sending = {"serializers": ["pickle"]} if executor.name == "gpu" else {}  # dask's own way needs Numba or RMM
    cluster = LocalCluster(n_workers=2, threads_per_worker=2, host="127.0.0.1", **quiet, **sending)
    with cluster, Client(cluster, set_as_default=False, **sending) as connected:
        yield connected


def test_every_function(executor, client):
    rng, slope, most = np.random.default_rng(0), 0.25, 4 if executor.name == "gpu" else 12
    volume, images = random((12, 11, 10), "f4"), random((2, 14, 9, 8), "f2")
    volume[3, 4:8, 5] = np.nan
    layer = {"groups": 2, "padding": "same", "stride": 2, "ds": [random(6, "f4"), 3]}
    layer["epilogue"] = lambda acc, bias, scale: ep.leaky_relu(acc + bias, slope) * scale
    calls = [
        ("convolve", (volume, random((3, 5, 2), "f4"), "same"), {"boundary": ("wrap", "reflect", "constant")}),
        ("correlate", (random((1, 90), "u1"), random((4, 31), "i1")), {"axes": -1, "cval": 300, "stride": 2}),
        ("grouped_conv", (images, random((6, 3, 3, 4), "f2")), layer),
        ("pool", (volume, 3), {"stride": 2, "padding": 2, "boundary": "mirror", "return_indices": True}),
        ("pool", (volume, 4), {"op": "mean", "ceil_mode": True, "skip_nan": True}),
    ]
    with get_task_stream(client) as stream:
        for name, args, options in calls:
            check_lazy(executor, name, args, options, lambda a, _: random_chunks(rng, a.shape, most), client.get)
    assert len({task["worker"] for task in stream.data}) == 2


def test_a_pipeline_on_chunks_that_the_workers_hold(executor, client):
    values = (random((40, 36), "u1") % 4).astype(ml_dtypes.bfloat16)
    x = da.from_array(values, chunks=(16, 12))
    if executor.name == "gpu":
        import cupy

        x = x.map_blocks(cupy.asarray)
    x = client.persist(x)

    def pipeline(library, array, scale):
        edges = library.correlate(array, [[1, 0, -1]] * 3, "same", boundary="wrap", epilogue=lambda acc: acc * scale)
        return library.pool(edges, 5, op="absmax", return_indices=True)

    # The first results stay on the cluster, so the second would be given them if their names were the same.
    held = [client.persist(pipeline(ckd, x, scale)) for scale in (1, 2)]
    for scale, lazy in zip((1, 2), held, strict=True):
        for got, expected in zip(client.compute(lazy, sync=True), pipeline(ck, values, scale), strict=True):
            assert_equal(executor.get(got), expected)
