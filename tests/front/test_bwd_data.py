"""`grouped_conv_bwd_data`: its values on every executor, its passes, and what it refuses."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckarray as ck
from ckarray import epilogue as ep
from ckarray import reference
from ckarray._cpu import blocks
from ckarray._plan.steps import Launch
from ckarray._problem import adjoint
from tests.support import BOUNDARIES, assert_equal, check, laid_out, random, strategies
from tests.support.families import schedule
from tests.support.sampling import examples
from tests.support.strategies import forward_calls, strided

bwd_data = ck.grouped_conv_bwd_data
bias_relu = ep.chain(ep.add, ep.relu)
# One boundary whose passes write the result, and one whose passes are folded into it.
both_routes = pytest.mark.parametrize("boundary", ["constant", "reflect"])


def operands(param, dtype="f4", layout="channels_last"):
    """dy, w and the descriptor."""
    return random(param.output_shape(layout), dtype, 1), random(param.weight_shape(layout), dtype, 2), param


def line(executor, dy, w, length, **options):
    """One signal and one filter."""
    dy, w = (array if isinstance(array, np.ndarray) else np.float32(array) for array in (dy, w))
    got = check(executor, bwd_data, dy[None, :, None], w[None, :, None], input_shape=(1, length, 1), **options)
    return got[0, :, 0]


def launches(*args, **options):
    return [step.kernel.name for step in schedule(bwd_data, *args, **options).steps if isinstance(step, Launch)]


@st.composite
def calls(draw, rank):
    x, w, options, shape = draw(forward_calls(rank))
    dy = draw(strategies.arrays(shape, x.dtype))
    return (dy, w), options | {"input_shape": x.shape} | draw(strategies.fused(x.shape, dy, w))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.slow
def test_any_call(executor, rank):
    strategies.explore(executor, bwd_data, calls(rank), many=120, few=3)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.slow
def test_any_call_in_small_blocks_and_shared_passes(monkeypatch, rank):
    monkeypatch.setattr(adjoint, "_MOST_PASSES", 0)

    @settings(max_examples=examples(60))
    @given(calls(rank), st.sampled_from([64, 256, 1024]))
    def run(call, block_bytes):
        (dy, w), options = call
        monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes * 8 ** (rank - 1))
        options.pop("form")
        reference.check(bwd_data, dy, w, **options)

    run()


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.slow
def test_it_and_the_weight_gradient_are_the_adjoints(executor, rank):
    """Small whole numbers make the inner products exact."""

    def whole(shape, seed):
        return executor.put(np.rint(2 * random(shape, "c16", seed)))

    @settings(max_examples=examples(100) if executor.name == "numpy" else 2)
    @given(forward_calls(rank))
    def run(call):
        x, w, options, shape = call
        x, w, y = whole(x.shape, 1), whole(w.shape, 2), whole(shape, 3)
        forward, backward = ck.grouped_conv(x, w, **options), bwd_data(y, w, input_shape=x.shape, **options)
        dw = ck.grouped_conv_bwd_weight(x, y, weight_shape=w.shape, **options)
        x, w, y, forward, backward, dw = map(executor.get, (x, w, y, forward, backward, dw))
        assert np.vdot(y, forward) == np.vdot(backward, x) == np.vdot(dw, w)

    run()


@pytest.mark.parametrize(
    ("dy", "w", "options", "expected"),
    [
        ([1, 1], [2], {"stride": 2}, [2, 0, 2, 0]),
        ([1, 1], [1, 2, 3], {"stride": 2}, [1, 2, 4, 2, 3]),
        ([1, 2], [1, 10], {"stride": 2, "dilation": 2}, [1, 0, 12, 0, 20, 0]),
        ([1, 2, 3, 4], [1], {"padding": [(2, 1)]}, [3]),
        ([1, 2], [1], {"padding": 1, "stride": 2}, [0]),
        ([1, 0, 0], [1, 10, 100], {"padding": 1, "boundary": "wrap"}, [10, 100, 1]),
        ([1, 0, 0], [1, 10, 100], {"padding": 1, "boundary": "mirror"}, [10, 101, 0]),
        ([1, 0, 0], [1, 10, 100], {"padding": 1, "boundary": "reflect"}, [11, 100, 0]),
    ],
    ids=str,
)
def test_by_hand(executor, dy, w, options, expected):
    assert_equal(line(executor, dy, w, len(expected), **options), expected)


def test_a_width_that_is_no_multiple_of_a_vector(executor):
    dy, w = np.ones((2, 4, 4, 5), "f2"), np.ones((5, 1, 1, 6), "f2")
    assert_equal(check(executor, bwd_data, dy, w, input_shape=(2, 4, 4, 6)), 5)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_pads_longer_than_the_axis(executor, boundary):
    for length in 1, 2, 3, 40:
        line(executor, random(length + 15, "f4"), random(5, "f4"), length, padding=[(11, 8)], boundary=boundary)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_a_boundary_for_each_of_three_axes(executor, layout):
    param = ck.ConvParam(2, 1, 1, 4, (2, 3, 3), (6, 7, 18), left_pads=(1, 2, 2), right_pads=1)
    check(executor, bwd_data, *operands(param, layout=layout), layout=layout, boundary=["nearest", "wrap", "mirror"])


@both_routes
@pytest.mark.parametrize("k_batch", [None, 3])
def test_the_epilogue_runs_once_everywhere_and_in_place(executor, k_batch, boundary):
    param = strided(k=40)
    dy, w = map(executor.put, operands(param)[:2])
    out = executor.put(random(param.input_shape(), "f4"))
    options = {"boundary": boundary, "k_batch": k_batch, "out": out, "store": "add"}
    reference.check(bwd_data, dy, w, param, ds=[out], epilogue=bias_relu, **options)


def test_folded_sums_are_rounded_once(executor):
    dy = np.float32([256, 1, 0, -256]).astype("bfloat16")
    assert_equal(line(executor, dy, np.ones(1, "bfloat16"), 1, padding=[(2, 1)], boundary="nearest"), [1])


def test_copies_count_toward_widening_a_byte_sum(executor):
    dy, w = np.full((1, 4, 8257), 255, "u1"), np.full((8257, 1, 1), 255, "u1")
    got = check(executor, bwd_data, dy, w, input_shape=(1, 1, 1), padding=[(3, 0)], boundary="wrap", form=None)
    assert (got.dtype, got.item()) == ("int64", dy.size * 255**2)


@both_routes
def test_out_may_overlap_dy(executor, boundary):
    dy, w = executor.put(random((2, 9, 8), "f4")), executor.put(random((8, 3, 8), "f4"))
    reference.check(bwd_data, dy, w, padding=1, boundary=boundary, out=dy)


@both_routes
def test_reversed_views(executor, boundary):
    dy, w, param = operands(strided())
    check(
        executor, bwd_data, laid_out(dy, "reversed"), laid_out(w, "reversed"), param, boundary=boundary, form="reversed"
    )


@both_routes
@pytest.mark.parametrize("empty", "nkc")
def test_empty_axes(executor, empty, boundary):
    got = check(executor, bwd_data, *operands(strided(**{empty: 0})), boundary=boundary, epilogue=lambda acc: acc + 1)
    assert_equal(got, 1)


@both_routes
@pytest.mark.parametrize("which", [0, 1], ids=["dy", "w"])
def test_a_non_finite_value_stays_in_its_windows_and_its_group(executor, which, boundary):
    args = operands(strided(g=2))
    args[which][1, 1, 1, 0] = np.inf
    got = check(executor, bwd_data, *args, boundary=boundary)
    assert np.isfinite(got[..., 8:]).all()
    assert not np.isfinite(got[..., :8]).all()


def test_the_batch_axis_may_be_missing(executor):
    dy, w, param = operands(strided(n=1))
    assert check(executor, bwd_data, dy[0], w, param, form=None).shape == (7, 9, 8)


def test_a_plan_remembers_the_shape_that_out_gave(executor):
    dy, w = (executor.put(np.float32(values)[None, :, None]) for values in ([1, 1], [1, 2, 3]))
    planned = ck.plan(bwd_data, dy, w, stride=2, out=executor.put(np.empty((1, 6, 1), "f4")))
    assert_equal(executor.get(planned(dy, w)).ravel(), [1, 2, 4, 2, 3, 0])


@pytest.mark.parametrize(("stride", "boundary"), [(1, "constant"), (2, "constant"), (2, "wrap")])
def test_float16_takes_the_hopper_kernel(executor, stride, boundary):
    args = operands(ck.ConvParam(1, 2, 64, 64, 3, (12, 12), stride, left_pads=1, right_pads=1), "f2")
    first, *rest = launches(*args, boundary=boundary, k_batch=1)
    assert first == "product_hopper"
    assert rest[-1:] == ["fold_padding"] * (boundary != "constant")
    check(executor, bwd_data, *args, boundary=boundary, k_batch=1)


@pytest.mark.parametrize(
    ("param", "most"),
    [
        (ck.ConvParam(1, 2, 32, 16, 8, (16, 24), 8), 8),
        (ck.ConvParam(2, 2, 32, 16, 8, (16, 24), 8), 8),
        (ck.ConvParam(1, 1, 16, 16, (34, 34), (68, 34), 34), 1),
        (ck.ConvParam(1, 1, 1, 1, 2500, 9000, 1000, left_pads=70), 5),
        (ck.ConvParam(1, 1, 1, 1, 1, (90, 100), 40), 5),
        (ck.ConvParam(1, 1, 1, 1, 3, 50, 2**40), 4),
    ],
    ids=range(6),
)
def test_large_strides_take_few_passes(executor, param, most):
    args = operands(param, "f2")
    assert len(launches(*args, k_batch=1)) <= most
    check(executor, bwd_data, *args, k_batch=1)


@pytest.mark.parametrize(
    ("param", "layout"),
    [
        (ck.ConvParam(1, 2, 8, 1, 70, 300, 32, left_pads=5), "channels_first"),
        (ck.ConvParam(2, 1, 4, 3, (5, 9), (11, 30), (2, 8), right_pads=2), "channels_last"),
    ],
    ids=["1-D", "2-D"],
)
def test_residues_as_columns_keep_a_nan_in_its_window(param, layout):
    """Neither filter is a multiple of its stride."""
    dy, w, _ = operands(param, layout=layout)
    dy.flat[dy.size // 2] = np.nan
    reference.check(bwd_data, dy, w, param, layout=layout)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_a_large_stride_costs_about_a_gemm(layout):
    param = ck.ConvParam(1, 8, 1026, 1, 1024, 999 * 256 + 1024, 256)
    dy, w = (np.empty(shape, "f4") for shape in (param.output_shape(layout), param.weight_shape(layout)))
    gemm = schedule(ck.gemm, np.empty((8000, 1026), "f4"), np.empty((1026, 1024), "f4"))
    assert schedule(bwd_data, dy, w, param, layout=layout).cycles < 1.5 * gemm.cycles


def test_planning_does_not_go_through_the_residues():
    stride = 2**36
    dy, w = np.ones((1, 2, 1), "f4"), np.broadcast_to(np.float32(1), (1, stride - 5, 1))
    assert len(launches(dy, w, input_shape=(1, 2 * stride - 5, 1), stride=stride, ds=[dy[0, :1]], epilogue=ep.add)) <= 3


@pytest.mark.parametrize(("groups", "images", "channels"), [(1, 5, 1), (5, 1, 1), (1, 1, 5)])
def test_a_padded_gradient_is_folded_in_pieces(device, monkeypatch, groups, images, channels):
    monkeypatch.setattr(adjoint, "_SMALL_SUMS_BYTES", 0)
    param = ck.ConvParam(groups, images, 1, channels, 2, (7,), left_pads=9, right_pads=9, dilations=19)
    args = operands(param, "f2")
    assert schedule(bwd_data, *args, boundary="wrap").steps[3].kernel.name == "fold_padding"
    check(device, bwd_data, *args, boundary="wrap", out=random(param.input_shape(), "f2"), store="add")


def test_the_pads_of_small_images_keep_within_the_workspace_limit():
    param = ck.ConvParam(512, 2048, 1, 1, 7, (7, 7), strides=2, left_pads=3, right_pads=3)
    dy, w = np.empty(param.output_shape(), "f2"), np.empty(param.weight_shape(), "f2")
    assert schedule(bwd_data, dy, w, param, boundary="reflect").workspace_bytes <= 3 * param.total_bytes("f2")


def test_the_cpu_never_holds_the_whole_padded_gradient():
    dy, w = np.broadcast_to(np.int8(1), (1, 1, 6002, 6002)), np.ones((1, 1, 1, 1), "i1")
    options = {"padding": 1, "boundary": "nearest", "layout": "channels_first", "out_dtype": "i1"}
    tracemalloc.start()
    try:
        got = bwd_data(dy, w, input_shape=(1, 1, 6000, 6000), **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - got.nbytes < 128 << 20  # half of what is promised
    assert (got.sum(), got[0, 0, -1, -1]) == (dy.size, 4)


@pytest.mark.parametrize(
    ("boundary", "mode"),
    [("constant", "constant"), ("mirror", "reflect"), ("nearest", "replicate"), ("wrap", "circular")],
)
def test_agreement_with_torch(executor, boundary, mode):
    torch = pytest.importorskip("torch")
    param = strided(g=2)
    dy, w, _ = operands(param, "c16", "channels_first")
    x = torch.zeros(param.input_shape("channels_first"), dtype=torch.complex128, requires_grad=True)
    padded = torch.nn.functional.pad(x, (2, 1, 1, 2), mode)
    torch.nn.functional.conv2d(padded, torch.tensor(w), stride=param.strides, groups=2).backward(torch.tensor(dy))
    got = bwd_data(executor.put(dy), executor.put(w), param, layout="channels_first", boundary=boundary)
    np.testing.assert_allclose(executor.get(got), x.grad.numpy(), rtol=0, atol=1e-12)


PARAM = ck.ConvParam(1, 2, 5, 4, 3, (6, 7))
FIRST = {
    "dy": np.ones((2, 5, 4, 5)),
    "w": np.ones((5, 4, 3, 3)),
    "input_shape": (2, 4, 6, 7),
    "layout": "channels_first",
}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input_shape": None}, TypeError, "one of param, input_shape and out"),
        ({"input_shape": 6}, TypeError, "input_shape must be the input's whole shape"),
        ({"input_shape": (2, 6, 7.0, 4)}, TypeError, "input_shape must be an integer"),
        ({"input_shape": (2, -6, 7, 4)}, ValueError, "input_shape must be at least 0"),
        ({"input_shape": (6, 7)}, ValueError, r"\(N, H, W, G·C\).*from input_shape"),
        ({"input_shape": (2, 6, 7, 3)}, ValueError, "has 3 channels.*takes 4.*from input_shape"),
        ({"input_shape": (2, 6, 8, 4)}, ValueError, r"dy has shape \(2, 4, 5, 5\), but must have \(2, 4, 6, 5\)"),
        ({"input_shape": None, "out": np.ones((3, 6, 7, 4))}, ValueError, r"must have \(3, 4, 5, 5\).*from out"),
        ({"dy": np.ones((4, 5, 5))}, ValueError, r"dy has shape \(4, 5, 5\), but must have \(2, 4, 5, 5\)"),
        ({"out": np.ones((2, 6, 8, 4))}, ValueError, r"out has shape.*\(2, 6, 7, 4\)"),
        ({"stride": 0}, ValueError, "stride must be at least 1, not 0$"),
        ({"boundary": "edge"}, ValueError, "boundary must be one of"),
        ({"param": (2, 6, 7, 4)}, TypeError, "param must be a ConvParam, not tuple"),
        ({"param": PARAM}, TypeError, r"input_shape=.*already says \(2, 6, 7, 4\)"),
        ({"param": PARAM, "input_shape": None, "stride": 2}, TypeError, "stride=2 cannot go with"),
        ({"param": PARAM, "input_shape": None, "w": np.ones((5, 3, 2, 4))}, ValueError, r"w has.*\(5, 3, 3, 4\)"),
        ({"param": PARAM, "input_shape": None, "dy": np.ones((2, 4, 5, 6))}, ValueError, r"\(2, 4, 5, 5\).*param"),
        ({"ds": [np.ones(5)], "epilogue": ep.add}, ValueError, r"ds\[0\] has shape \(5,\).*\(2, 6, 7, 4\)"),
        (FIRST | {"ds": [np.ones(7)], "epilogue": ep.add}, ValueError, r"d\.reshape\(4, 1, 1\)"),
        ({"store": "add"}, TypeError, "needs out"),
    ],
)
def test_errors(changes, error, message):
    good = {"dy": np.ones((2, 4, 5, 5)), "w": np.ones((5, 3, 3, 4)), "input_shape": (2, 6, 7, 4)}
    with pytest.raises(error, match=message):
        bwd_data(**good | changes)
