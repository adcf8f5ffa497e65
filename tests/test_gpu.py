"""What only a real card can show: streams, graphs, threads, other libraries' arrays, and great sizes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan.hopper import Hopper
from ckarray._plan.tiled import Tiled

from .families import forced
from .support import assert_equal, random

pytestmark = pytest.mark.parametrize("device", ["gpu"], indirect=True)


@pytest.fixture
def cp(device):
    import cupy

    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


def stall(cp):
    """Keeps the current stream busy for a while."""
    source = 'extern "C" __global__ void stall() { for (long long t = clock64(); clock64() - t < 400000000;); }'
    cp.RawKernel(source, "stall")((1,), (1,), ())


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_calls_follow_the_current_stream_and_never_wait(cp, dtype):
    a, b = cp.zeros((256, 511), dtype), cp.zeros((511, 256), dtype)

    def calls():
        a.fill(1), b.fill(2)
        return ck.pool(ck.gemm(a, b, k_batch=2), 2, op="mean")

    with cp.cuda.Stream(non_blocking=True) as stream:
        calls()  # loading a kernel may wait
        a.fill(0), b.fill(0)
        stall(cp)
        result = calls()
        assert not stream.done
        stream.synchronize()
        assert_equal(result.get(), 1022)


def test_threads_on_a_cold_cache_each_get_their_own_result(cp):
    def work(thread):
        with cp.cuda.Stream(non_blocking=True):
            a, ones = cp.full((136, 520), thread, "float16"), cp.ones((520, 72), "float16")
            results = [ck.gemm(a, ones, k_batch=2, epilogue=lambda acc: abs(acc / 520) - thread * 2) for _ in range(50)]
            return cp.stack(results).get()

    with ThreadPoolExecutor(8) as threads:
        for thread, results in enumerate(threads.map(work, range(8))):
            assert_equal(results, -thread)


def test_a_thread_that_has_made_no_cuda_call_can_run_a_plan(cp):
    a, out = cp.ones((256, 256), "float16"), cp.zeros((256, 256), "float16")
    plan = ck.plan(ck.gemm, a, a, out=out)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(plan, a, a, out=out).result()
    assert_equal(out.get(), 256)


def test_a_plan_in_a_graph_keeps_its_workspace(cp):
    a, b, out = cp.ones((64, 4097), "float16"), cp.ones((4097, 64), "float16"), cp.zeros((64, 64), "float32")
    plan = ck.plan(ck.gemm, a, b, out=out, k_batch=4)
    assert plan.workspace_bytes
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        plan(a, b, out=out)
        stream.begin_capture()
        plan(a, b, out=out)
        graph = stream.end_capture()
        bystander = cp.zeros(plan.workspace_bytes, "uint8")
        a.fill(2)
        graph.launch()
        assert_equal(out.get(), 8194)
        assert not bystander.any()


def test_split_sums_repeat_their_bits(cp, device):
    a, b = device.put(random((16, 65536), "float16")), device.put(random((65536, 16), "float16"))
    assert "reduce_parts" in ck.plan(ck.gemm, a, b).kernels
    assert len({ck.gemm(a, b, out_dtype="float32").get().tobytes() for _ in range(50)}) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64"])
def test_torch_tensors_are_taken_without_a_copy(cp, dtype):
    torch = pytest.importorskip("torch")
    a = torch.full((64, 32), 2, dtype=getattr(torch, dtype), device="cuda")
    out = torch.zeros((64, 64), dtype=a.dtype, device="cuda")
    result = ck.gemm(a, a.T, ds=[out[0]], epilogue=ep.add)
    assert isinstance(result, cp.ndarray)
    assert ck.gemm(a, a.T, ds=[result], epilogue=ep.add, out=out) is out
    assert (out == 256).all()


def test_the_cuda_array_interface_is_enough(cp):
    class Foreign:
        def __init__(self, array, read_only):
            self.array = array
            self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"data": (array.data.ptr, read_only)}

    x = cp.arange(6.0)
    assert_equal(ck.pool(Foreign(x, True), 2).get(), [1, 3, 5])
    with pytest.raises(ValueError, match="out must be writable"):
        ck.pool(x, 2, out=Foreign(cp.zeros(3), True))


def test_the_vocabulary_works_on_cupy_arrays(cp):
    x = np.linspace(0.1, 0.9, 5)
    for name in ("relu", "leaky_relu", "elu", "softplus", "sigmoid", "silu", "gelu", "gelu_tanh", "hardswish", "erf"):
        np.testing.assert_allclose(getattr(ep, name)(cp.asarray(x - 0.5)).get(), getattr(ep, name)(x - 0.5), 1e-13)


@pytest.fixture
def roomy(cp):
    if cp.cuda.Device().mem_info[1] < 40 << 30:
        pytest.skip("the card has too little memory")
    return cp


def test_the_general_kernel_past_2_to_the_31(roomy):
    x, w = roomy.ones((1, 2, 33000, 33000), "float16"), roomy.ones((2, 1, 3, 3), "float16")
    y = ck.grouped_conv(x, w, padding=1, groups=2, layout="channels_first", out=roomy.zeros_like(x))[0]
    assert_equal(y[:, ::32999, ::32999].get(), 4)
    assert_equal(y[:, ::32999, 1:-1].get(), 6)
    assert_equal(y[:, 1:-1, ::32999].get(), 6)
    assert (y[:, 1:-1, 1:-1] == 9).all()


@pytest.mark.parametrize("family", [Hopper, Tiled])
def test_70000_images_past_2_to_the_31_in_three_directions(roomy, hopper_card, family):
    x, w = roomy.zeros((70000, 22, 22, 64), "float16"), roomy.ones((64, 3, 3, 64), "float16")
    x[0], x[-1] = 1, 2
    taps = np.outer(*[[2, *[3] * 20, 2]] * 2)[..., None]
    for y in (
        forced(ck.grouped_conv, family)(x, w, padding=1),
        ck.grouped_conv_bwd_data(x, w, input_shape=x.shape, padding=1),
    ):
        assert_equal(y[-1].get(), np.broadcast_to(128 * taps, (22, 22, 64)))
        assert not y[1:-1].any()
    dw = forced(ck.grouped_conv_bwd_weight, family)(x, x, weight_shape=w.shape, padding=1, out_dtype="float32")
    assert_equal(dw.get(), np.broadcast_to(5 * np.outer(*[[21, 22, 21]] * 2)[..., None], w.shape))


def test_the_hopper_kernel_past_2_to_the_31(roomy):
    rows = (1 << 25) + 1000
    a = roomy.zeros((rows, 64), "float16")
    a[:, 0] = marks = (roomy.arange(rows) % 1999).astype("float16")
    b = roomy.ones((64, 64), "float16")
    assert (ck.gemm(a, b, ds=[a], epilogue=ep.subtract)[:, 1:] == marks[:, None]).all()
    y = ck.grouped_conv(a.reshape(8, -1, 64), b.reshape(64, 1, 64), padding=1)
    assert (y[:, 1:-1] == marks.reshape(8, -1, 1)).all()


@pytest.mark.parametrize("window", [4096, (1 << 31) + 8192])
def test_pooling_past_2_to_the_31(roomy, window):
    x = roomy.zeros((1 << 31) + 8192, "uint8")
    x[-5] = 7
    values, indices = ck.pool(x, window, return_indices=True)
    assert (int(values.sum()), int(values[-1]), int(indices[-1])) == (7, 7, x.size - 5)


@pytest.mark.parametrize(
    ("columns", "window", "stride"), [(4096, 2, 2), (4096, 5, 1), (1, (1001, 1), 1)], ids=["runs", "tile", "long"]
)
def test_each_way_to_pool_past_2_to_the_31(roomy, columns, window, stride):
    x = roomy.zeros((((1 << 31) + (1 << 16)) // columns, columns), "uint8")
    x[-1, -1] = 7
    y = ck.pool(x, window, stride=stride)
    assert (int(y[-1, -1]), int(y.sum())) == (7, 7)


def test_the_gradient_of_pooling_past_2_to_the_31(roomy):
    shape = ((1 << 19) + 16, 4096)
    dy = roomy.ones((shape[0] // 4, 1024), "float16")
    indices = roomy.full(dy.shape, -1)
    indices[-1, -1] = shape[0] * shape[1] - 2
    dx = ck.pool_bwd(dy, 4, input_shape=shape, indices=indices)
    assert (float(dx[-1, -2]), float(dx.sum(dtype="float32"))) == (1, 1)


def test_packing_and_tf32_past_2_to_the_31(roomy, hopper_card):
    rows = (1 << 25) + 1000
    a = roomy.zeros((rows, 65), "float32")  # rows that TMA cannot read
    a[:, 64] = marks = (roomy.arange(rows) % 1999).astype("float32")
    product = forced(ck.gemm, Hopper)(a, roomy.ones((65, 8), "float32"))
    assert (product == marks[:, None]).all()
