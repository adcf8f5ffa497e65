"""`ckarray.dask`: the whole array's values for any chunking, from a graph that is lazy, small and named by its call."""

import inspect
import os
import pickle
import subprocess
import sys
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import ckarray as ck
import ckarray.dask as ckd
import ckarray.epilogue as ep
from ckarray._problem.problems import Window
from ckarray.dask import _halos, _tasks
from tests.support import BOUNDARIES, assert_equal, random, strategies
from tests.support.chunked import check_lazy, chunked, fetched, random_chunks
from tests.support.executors import NumpyExecutor
from tests.support.random_pools import pooling
from tests.support.sampling import examples
from tests.support.strategies import filterings

HOST = NumpyExecutor()
CALLS = {
    "convolve": lambda rank: filterings(rank, separable=False),
    "correlate": lambda rank: st.booleans().flatmap(lambda up: filterings(rank, separable=False, upsampled=up)),
    "convolve_separable": lambda rank: st.booleans().flatmap(lambda up: filterings(rank, True, upsampled=up)),
    "grouped_conv": strategies.convolutions,
    "pool": strategies.poolings,
}


def x_in(chunks):
    """For `check_lazy`: x in these chunks, and the other arrays plain."""
    return lambda array, place: None if place else chunks


def explore(executor, name, count):
    @settings(max_examples=count, phases=[Phase.generate], suppress_health_check=[HealthCheck.too_slow])
    @given(st.integers(1, 3).flatmap(CALLS[name]), st.integers(0, 9999))
    def run(call, seed):
        rng = np.random.default_rng(seed)
        options = {key: value for key, value in call[1].items() if key not in ("form", "out", "store")}
        most = 40 if executor.name == "numpy" else 4  # a chunk of another shape may need another kernel

        def split(array, place):
            return None if place and rng.random() < 0.4 else random_chunks(rng, array.shape, most)

        check_lazy(executor, name, call[0], options, split)

    run()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_any_call_on_any_chunks(executor, name):
    explore(executor, name, {"numpy": examples(120), "emulator": 2, "gpu": 3}[executor.name])


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("chunks", [(1, 1, 1, 1, 1), (0, 2, 0, 3, 0), (4, 1), (0, 5)])
def test_pads_many_times_the_axis(boundary, chunks):
    x, split = random(5, "i2"), x_in((chunks,))
    check_lazy(HOST, "convolve", (x, random(23, "i2")), {"boundary": boundary, "cval": 70000}, split)
    for options in ({"return_indices": True}, {"op": "mean", "count_include_pad": True}):
        geometry = {"padding": [(17, 21)], "stride": 2, "dilation": 3, "ceil_mode": True, "boundary": boundary}
        check_lazy(HOST, "pool", (x, 3), geometry | options, split)


@pytest.mark.parametrize("boundary", ["constant", "wrap"])
@pytest.mark.parametrize("length", range(7, 13))
def test_the_overhang_of_ceil_mode_never_counts(boundary, length):
    options = {"op": "mean", "stride": 3, "padding": 1, "ceil_mode": True, "count_include_pad": True}
    for chunks in (1, 3, 4):
        check_lazy(HOST, "pool", (random(length, "f8"), 4), options | {"boundary": boundary}, x_in(chunks))


def test_the_window_that_ceil_mode_adds_is_never_a_chunk_of_its_own():
    """It would be longer than its axis, which the CPU takes and the kernels do not."""
    segments = _halos.segments(Window(length=8, taps=3, outputs=3, stride=3), (3, 3, 2), 1)
    assert [segment.outputs for segment in segments] == [range(1), range(1, 3)]


def test_axes_of_one_tap_beyond_the_limit_with_strides():
    x, w = random((7, 5, 4, 5, 6), "f8"), random((1, 1, 2, 2, 3), "f8")
    for stride in ((3, 2, 1, 2, 1), (7, 9, 1, 1, 1)):
        check_lazy(HOST, "convolve", (x, w, "same"), {"stride": stride}, x_in((2, 2, 4, 3, 6)))


@pytest.mark.parametrize("chunks", [(1, 4, 3), (2, 9, 5), (2, 9, 1)])
def test_chunks_that_split_groups(chunks):
    x, w, bias = random((2, 9, 12), "f4"), random((6, 3, 4), "f4"), random(6, "f4")
    options = {"groups": 3, "padding": 1, "ds": [bias, 2.0], "epilogue": lambda acc, b, s: ep.relu(acc + b) * s}
    lazy = check_lazy(HOST, "grouped_conv", (x, w), options, lambda array, place: [chunks, (5, 2, 3), 4][place])
    assert all(length % 2 == 0 for length in lazy.chunks[-1])
    assert len(lazy.chunks[-1]) > 1


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("convolve", [(0, 6), (1, 3)], {"axes": -1}),
        ("convolve", [(4, 0), (2, 3)], {"cval": 2}),
        ("grouped_conv", [(2, 6, 0), (4, 3, 0)], {"groups": 2, "epilogue": lambda acc: acc + 1}),
        ("pool", [(4, 0), 2], {"padding": 2, "return_indices": True}),
        ("pool", [(0, 6), 2], {"axes": 1, "return_indices": True}),
    ],
)
def test_empty_arrays(name, args, options):
    args = [random(args[0], "f4"), args[1] if name == "pool" else random(args[1], "f4")]
    check_lazy(HOST, name, args, options, x_in(tuple((n // 2, n - n // 2) for n in args[0].shape)))


def test_descriptors_and_the_fft():
    x, w = random((2, 20, 4), "f4"), random((6, 3, 2), "f4")
    check_lazy(HOST, "grouped_conv", (x, w, ck.ConvParam(2, 2, 3, 2, 3, 20, 2, 1, 4, 1)), {}, x_in((1, 6, 2)))
    check_lazy(HOST, "pool", (x, ck.PoolParam(3, 2, 1, 1, 2)), {"axes": 1}, x_in((1, 6, 2)))
    check_lazy(HOST, "correlate", (random(300, "c8"), random(41, "c8")), {"method": "fft"}, x_in(70))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "uint8"])
def test_lists_go_where_the_chunks_are_and_take_their_dtype(executor, dtype):
    x = np.arange(12.0).astype(dtype)
    lazy = ckd.convolve(chunked(executor, x, 6), [1, 2, 1], "same", ds=[[1] * 12], epilogue=np.add, boundary="mirror")
    expected = ck.convolve(x, [1, 2, 1], "same", ds=[[1] * 12], epilogue=np.add, boundary="mirror")
    assert lazy.dtype == expected.dtype
    assert_equal(fetched(executor, lazy), expected)


def test_bfloat16_that_has_travelled_as_raw_bytes():
    x = da.arange(8, chunks=4).astype("bfloat16")
    sent = x.map_blocks(lambda chunk: chunk.view("V2"), meta=x._meta)
    assert_equal(ckd.pool(sent, 3, stride=1, op="sum").compute(), [3, 6, 9, 12, 15, 18])


def test_the_foreign_byte_order_and_a_lazy_scalar():
    x = da.from_array(np.arange(10, dtype=">f4"), chunks=3)
    lazy = ckd.correlate(x, np.ones(3, ">f4"), "same", boundary="wrap", ds=[x.max()], epilogue=np.subtract)
    assert_equal(lazy.compute(), [1, -6, -3, 0, 3, 6, 9, 12, 15, 8])


def test_indices_past_2_to_the_32():
    x = da.map_blocks(lambda: np.eye(4, dtype="u1"), chunks=((2**17 - 4, 4),) * 2, meta=np.empty((0, 0), "u1"))
    _, indices = ckd.pool(x, 2, return_indices=True)
    assert indices.blocks[-1, -1].compute()[-1, -1] == np.ravel_multi_index((2**17 - 2,) * 2, x.shape)


@pytest.mark.parametrize(
    ("call", "chunks"),
    [
        (lambda x: ckd.convolve(x, np.ones((5, 4)), "same", boundary="wrap"), ((10, 10, 10, 1), (8, 8))),
        (lambda x: ckd.convolve(x, np.ones((3, 3)), "full"), ((10, 10, 10, 3), (8, 10))),
        (lambda x: ckd.convolve(x, np.ones((41, 1)), "same"), ((20, 11), (8, 8))),
        (
            lambda x: ckd.convolve(x[None], da.ones((5, 3), chunks=2)[:, None], axes=2),
            ((2, 2, 1), (10, 10, 10, 1), (8, 10)),
        ),
        (lambda x: ckd.pool(x, 2), ((5, 5, 5), (4, 4))),
        (lambda x: ckd.pool(x, (1, 1), padding=(0, 15)), ((10, 10, 10, 1), (8, 8, 8, 8, 14))),
    ],
)
def test_the_chunks_of_the_result_follow_those_of_x(call, chunks):
    assert call(da.ones((31, 16), chunks=(10, 8))).chunks == chunks


def graph_size(lazy):
    """Tasks, and the dependencies between them."""
    dependencies = lazy.dask.get_all_dependencies()
    return len(dependencies) + sum(map(len, dependencies.values()))


@pytest.mark.parametrize(
    "call",
    [
        lambda n: ckd.convolve(da.ones((8 * n, 32), chunks=8), np.ones((3, 3)), boundary="wrap"),
        lambda n: ckd.convolve(da.ones(8 * n, chunks=1), np.ones(2 * n + 1), "same"),  # the halo grows too
        lambda n: ckd.pool(da.ones((8 * n, 32), chunks=7), 3, stride=2, padding=1, return_indices=True)[1],
        lambda n: ckd.grouped_conv(da.ones((32, 4 * n), chunks=4), da.ones((4 * n, 3, 2), chunks=4), groups=2 * n),
    ],
)
def test_the_graph_grows_linearly(call):
    assert graph_size(call(80)) < 4.2 * graph_size(call(20))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ckd.convolve(x, np.ones((5, 5, 5)), "same", boundary="wrap"),
        lambda x: ckd.convolve(x, np.ones((3, 1, 1)), "same", dilation=40, boundary="reflect"),
        lambda x: ckd.correlate(x, np.ones((1, 1, 1)), stride=50),
        lambda x: ckd.pool(x, 3, stride=2, padding=(100, 1, 1), boundary="mirror"),
        lambda x: ckd.grouped_conv(x, np.ones((64, 3, 2)), groups=32, ds=[x[:, 2:]], epilogue=np.add),
    ],
)
def test_a_task_holds_a_few_chunks(call):
    x = da.ones((128, 64, 64), chunks=16)
    lazy = call(x)
    dependencies = lazy.dask.get_all_dependencies()
    held = dict(zip(dependencies, dask.get(lazy.dask, [*dependencies]), strict=True))

    def pinned(array):
        return array.nbytes if array.flags.owndata or 0 in array.strides else array.base.nbytes

    most = max(held[key].nbytes + sum(pinned(held[d]) for d in needed) for key, needed in dependencies.items())
    assert most <= 7 * x.blocks[0, 0, 0].nbytes


@pytest.mark.parametrize(
    ("call", "copies"),
    [
        (lambda x: ckd.pool(x, 2), 0),
        (lambda x: ckd.convolve(x, np.ones(3), "same", axes=0, boundary="reflect"), 0),
        (lambda x: ckd.convolve(x, np.ones((3, 3)), "same", boundary="reflect"), 1),
    ],
)
def test_a_chunk_is_copied_only_to_join_its_halo(call, copies, monkeypatch):
    x, tiles = random((200, 600), "f8"), []
    lazy = call(da.map_blocks(lambda block_id: np.hsplit(x, 3)[block_id[1]], chunks=(200, (200,) * 3), meta=x))
    monkeypatch.setattr(_tasks, "run_request", lambda request: tiles.append(request.operands["input 0"]))
    tracemalloc.start()
    dask.get(lazy.dask, lazy.__dask_keys__())
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [np.shares_memory(tile, x) for tile in tiles] == [not copies] * 3
    assert allocated < (copies + 0.2) * x.nbytes


def never(*args, **options):
    raise AssertionError("computed")


def test_building_computes_nothing_and_takes_no_memory():
    x = da.map_blocks(never, chunks=((2**14,) * 4,) * 3, meta=np.empty((0, 0, 0), "f4"))  # a petabyte
    w = da.map_blocks(never, chunks=(3, 3, 3), meta=x._meta)
    with dask.config.set(scheduler=never):
        assert ckd.convolve(x, w, "same", method="auto", ds=[x], epilogue=np.add).shape == x.shape
        assert ckd.correlate(x, w, "valid", stride=2).shape == (2**15 - 1,) * 3
        assert ckd.grouped_conv(x[..., :3], w, out_dtype="f2").dtype == "f2"
        assert ckd.pool(x, 4, return_indices=True)[1].dtype == "i8"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_plain_arrays_that_are_broadcast_are_not_expanded(dtype):
    x = da.ones((2**24, 2**24), chunks=((2**24 - 2, 2),) * 2, dtype="f4")
    w, d = np.broadcast_to(np.array([1, 2], dtype), (3, 2)), np.broadcast_to(np.array(5, dtype), x.shape)
    lazy = ckd.convolve(x, w, "same", boundary="wrap", ds=[d], epilogue=np.add)
    assert len(pickle.dumps(lazy)) < 1 << 20
    assert_equal(lazy.blocks[-1, -1].compute(), np.full((2, 2), 14))


def test_later_changes_to_the_arguments_do_not_count():
    w, scale, stride = np.ones(2), [2.0], [1]
    lazy = ckd.convolve(da.ones(4, chunks=2), w, "valid", stride=stride, epilogue=lambda acc: acc * scale[0])
    w[:], scale[0], stride[0] = 5, 7, 3
    assert_equal(lazy.compute(), [4, 4, 4])


NAMED = """
import dask.array as da, ml_dtypes, numpy as np, ckarray.dask as ckd
x, w = da.ones((8, 8), chunks=4), np.arange(9.0).reshape(3, 3)
def scaled(number):
    return lambda acc: acc * number
bits = np.full((3, 3), 60, "u1")
calls = [
    *(ckd.convolve(x, each) for each in (w, w.T, w[::-1], w + 1, w.astype("f4"), da.ones((3, 3)), da.zeros((3, 3)))),
    *(ckd.convolve(x, bits.view(dtype)) for dtype in ("u1", "float8_e4m3fn", "float8_e5m2")),
    *(ckd.convolve(x, w, epilogue=scaled(number)) for number in (2, 2.0, 3.0, 0.0, -0.0)),
    *(ckd.convolve(x, w, ds=[d], epilogue=f) for d in (2, 3, w[:1, :1], w[1:2, :1]) for f in (np.add, np.multiply)),
    *(ckd.convolve(x, w, **{key: value}) for key, value in dict(mode="same", boundary="wrap", cval=1, stride=2,
        dilation=2, method="fft", out_dtype="f4", k_batch=2, precision="tf32").items()),
    ckd.convolve(x + 1, w), ckd.convolve(x.rechunk(2), w), ckd.correlate(x, w), ckd.pool(x, 3), ckd.pool(x, 2),
    *(ckd.pool(x, 3, op="mean", stride=2, padding=1, **{key: True})
      for key in ("ceil_mode", "skip_nan", "count_include_pad")),
    *ckd.pool(x, 3, return_indices=True),
]
names = [call.name for call in calls]
keys = sorted(str(key) for call in calls for key in call.dask)
"""


def test_names_are_the_same_in_every_process_and_differ_with_the_call():
    exec(NAMED, here := {})
    assert len(set(here["names"])) == len(here["names"])
    there = subprocess.run([sys.executable, "-c", f"{NAMED}print(keys)"], capture_output=True, text=True, check=True)
    assert there.stdout.strip() == str(here["keys"])


@pytest.mark.parametrize("printing", [{"threshold": 0, "edgeitems": 1}, {"precision": 1}, {"legacy": "1.13"}], ids=str)
def test_names_do_not_depend_on_how_numpy_prints(printing):
    x = da.from_array(random((6, 6, 6), "f8"), chunks=3)

    def calls():
        return [
            *(ckd.pool(x, np.array(window)) for window in ([2, 2, 2], [2, 3, 2])),
            *(ckd.pool(x, 2, stride=np.array(stride)) for stride in ([1, 2, 1], [1, 3, 1])),
            *(ckd.convolve(x, np.ones(2), axes=0, cval=np.float64(cval)) for cval in (1, 1 + 2**-52)),
        ]

    with np.printoptions(**printing):
        names = [call.name for call in calls()]
    assert len(set(names)) == len(names)
    assert names == [call.name for call in calls()]


@pytest.mark.parametrize("name", CALLS)
def test_the_signatures_are_the_eager_ones(name):
    assert inspect.signature(getattr(ck.dask, name)) == inspect.signature(getattr(ck, name))


@pytest.mark.parametrize(
    ("name", "second", "options"),
    [
        ("convolve", np.ones((9, 1)), {"mode": "valid"}),
        ("convolve", np.ones(3), {}),
        ("convolve", [[1], [1, 2]], {}),
        ("convolve", np.array([["a"]]), {}),
        ("convolve", np.ma.ones((1, 1)), {}),
        ("convolve", [[1]], {"cval": 0.5}),
        ("convolve", [[1]], {"method": "fft"}),
        ("convolve", [[1]], {"store": "subtract"}),
        ("convolve", [[1]], {"window": 3}),
        ("correlate", [[1]], {"ds": [2**70], "epilogue": np.add}),
        ("correlate", [[1]], {"ds": [1.0, np.ones(5)], "epilogue": lambda acc, a, b: acc}),
        ("correlate", [[1]], {"ds": np.ones(6), "epilogue": np.add}),
        ("correlate", [[1]], {"epilogue": lambda acc: acc + da.ones(6)}),
        ("grouped_conv", np.ones((4, 3, 2)), {"groups": 4}),
        ("pool", 2, {"op": "sum", "return_indices": True}),
        ("pool", 9, {}),
    ],
)
def test_bad_arguments_get_the_eager_error_at_once(name, second, options):
    x = np.ones((8, 6), "i1")
    with pytest.raises((TypeError, ValueError)) as eager:
        getattr(ck, name)(x, second, **options)
    with pytest.raises(eager.type) as lazy:
        getattr(ckd, name)(da.map_blocks(never, chunks=((4, 4), (6,)), meta=x), second, **options)
    assert str(lazy.value) == str(eager.value)


X = da.ones(8, chunks=3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ckd.pool(X[X > 0], 2), ValueError, r"x has chunks of unknown size.*x\.compute_chunk_sizes\(\)"),
        (lambda: ckd.convolve(X, X[X > 0]), ValueError, r"w\.compute_chunk_sizes"),
        (lambda: ckd.convolve(X, [1], ds=[1, X[X > 0]], epilogue=ep.clip), ValueError, r"ds\[1\]\.compute_chunk"),
        (lambda: ckd.pool(X, 2, out=np.empty(4)), TypeError, "out cannot.*to_zarr"),
        (lambda: ckd.convolve(X, [1], store="add", out=np.empty(8)), TypeError, 'store="add".*in ds'),
        (lambda: ckd.pool(np.ones(8), 2), TypeError, "x must be a dask array.*from_array.*ckarray.pool"),
        (
            lambda: ckd.pool(X.map_blocks(np.float32, meta=X._meta), 2).compute(),
            ValueError,
            "float32.*declares float64",
        ),
        (lambda: ckd.pool(X.map_blocks(np.diff, meta=X._meta), 2).compute(), ValueError, "chunk of x .* declares"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("place", range(3), ids=["x", "w", "ds"])
def test_masked_chunks_are_refused_until_they_are_filled(place, declared):
    def total(x, w, d):
        return ckd.convolve(x, w, "same", boundary="wrap", ds=[d], epilogue=np.add).compute()

    arrays = [X, X, X]
    arrays[place] = da.ma.masked_less(X, 2) if declared else X.map_blocks(np.ma.masked_less, 2, meta=X._meta)
    with pytest.raises(TypeError, match=r"chunk of (\S+) is a masked array.*dask\.array\.ma\.filled\(\1, value\)"):
        total(*arrays)
    arrays[place] = da.ma.filled(arrays[place], 0)
    assert_equal(total(*arrays), [8 if place == 2 else 1] * 8)


def test_query_planning_is_refused_by_name():
    script = "import dask.array as da; print('imported'); import ckarray.dask as ckd; ckd.pool(da.ones(8), 2)"
    variables = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    if not done.stdout:
        pytest.skip(f"dask {dask.__version__} does not import its own arrays with query planning")
    assert "RuntimeError: ckarray.dask cannot build dask's array expressions; set array.query-planning" in done.stderr


def test_a_mix_of_devices_is_refused(device):
    w = np.ones(3)
    with pytest.raises(TypeError, match=r"w is on the CPU.*x is on a GPU.*cupy\.asarray\(w\)"):
        ckd.grouped_conv(chunked(device, w.reshape(1, 3, 1), 2), w.reshape(1, 3, 1))
    with pytest.raises(TypeError, match=r"x is on the CPU.*ds\[0\] is on a GPU.*x\.map_blocks\(cupy\.asarray\)"):
        ckd.convolve(X, w, "same", ds=[device.put(w[:1])], epilogue=np.add)


def test_filters_on_a_device_never_share_a_name(device):
    x, w = chunked(device, np.ones(4), 2), device.put(np.ones(3))
    first = ckd.convolve(x, w)
    w += 1
    assert ckd.convolve(x, w).name != first.name


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_building_gives_the_gpu_no_work(device):
    import cupy

    x, w = chunked(device, random((9, 9), "f4"), 4), device.put(random((3, 3), "f4"))
    previous = cupy.cuda.get_allocator()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.set_allocator(never)
        stream.begin_capture()  # under which a transfer or a wait is an error
        try:
            ckd.convolve(x, w, ds=[[1.0]], epilogue=np.add, out_dtype="float8_e5m2")
            ckd.pool(x, 2, return_indices=True)
        finally:
            cupy.cuda.set_allocator(previous)
            graph = stream.end_capture()
    assert "node" not in graph.debug_dot_str()


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_pooling_with_any_op_footprint_cval_and_ds(first):
    for seed in range(first, first + 20):
        rng, (x, options) = np.random.default_rng(seed), pooling(seed)
        check_lazy(HOST, "pool", [x], options, lambda array, _, rng=rng: random_chunks(rng, array.shape, 8))
