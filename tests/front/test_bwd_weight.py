"""`grouped_conv_bwd_weight`: its values on every executor, its plans, and what it refuses."""

import cProfile
import itertools
import pstats

import numpy as np
import pytest
from hypothesis import strategies as st

import ckarray as ck
from ckarray import epilogue as ep
from ckarray import reference
from ckarray._plan.hopper import Hopper
from tests.support import BOUNDARIES, assert_equal, check, random, strategies
from tests.support.families import forced, schedule
from tests.support.strategies import forward_calls, strided

bwd_weight = ck.grouped_conv_bwd_weight


def operands(param, dtype="f4", layout="channels_last"):
    """x, dy and the descriptor."""
    return random(param.input_shape(layout), dtype, 1), random(param.output_shape(layout), dtype, 2), param


@st.composite
def calls(draw, rank):
    x, w, options, shape = draw(forward_calls(rank))
    dy = draw(strategies.arrays(shape, w.dtype))
    return (x, dy), options | {"weight_shape": w.shape} | draw(strategies.fused(w.shape, x, dy))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.slow
def test_any_call(executor, rank):
    strategies.explore(executor, bwd_weight, calls(rank), many=200, few=3)


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.slow
def test_every_small_line(boundary):
    """One channel has routes of its own on the CPU."""
    for length, taps, stride, gap, left, right in itertools.product(
        (1, 2, 5), (1, 2, 5), (1, 2, 4), (1, 2), *[(0, 1, 6)] * 2
    ):
        if (taps - 1) * gap < left + length + right:
            param = ck.ConvParam(1, 1, 1, 1, taps, (length,), stride, gap, left, right)
            reference.check(bwd_weight, *operands(param), boundary=boundary)


@pytest.mark.parametrize(
    ("x", "dy", "options", "expected"),
    [
        ([1, 2, 3, 4, 5, np.nan], [1, 10], {"stride": 2}, [31, 42, 53]),
        ([1, 2, 3, 4], [1, 10], {"dilation": 2}, [21, 43]),
        ([1, 10, 100], [1, 0, 0], {"padding": 1, "boundary": "wrap"}, [100, 1, 10]),
        # The pad copies an element that no window reaches.
        ([1, 2, 3], [1], {"padding": [(1, 0)], "stride": 2, "boundary": "wrap"}, [3, 1, 2]),
        # Only padding is read.
        ([7], [1], {"padding": [(3, 0)], "stride": 4}, [0, 0]),
    ],
    ids=str,
)
def test_by_hand(executor, x, dy, options, expected):
    x, dy = (np.float32(values)[None, :, None] for values in (x, dy))
    assert_equal(check(executor, bwd_weight, x, dy, weight_shape=(1, len(expected), 1), **options).ravel(), expected)


@pytest.mark.parametrize("types", [("c8", "c8"), ("c8", "f4"), ("f4", "c8")], ids=str)
def test_x_is_conjugated_before_the_epilogue(executor, types):
    param = strided()
    x, dy = random(param.input_shape(), types[0]), random(param.output_shape(), types[1])
    check(executor, bwd_weight, x, dy, param, ds=[2j, random(8, "c8")], epilogue=lambda acc, s, d: acc * s + d)


def test_a_split_sum_updates_the_weights_in_place(executor):
    x, dy, param = operands(strided(n=9))
    w = executor.put(random(param.weight_shape(), "f4"))
    options = {"out": w, "store": "add", "ds": [w], "epilogue": ep.chain(ep.add, ep.relu), "k_batch": 3}
    reference.check(bwd_weight, executor.put(x), executor.put(dy), param, **options)


@pytest.mark.parametrize("empty", "nkc")
def test_empty_axes_give_zeros(executor, empty):
    assert_equal(check(executor, bwd_weight, *operands(strided(**{empty: 0})), boundary="reflect"), 0)


@pytest.mark.parametrize("which", [0, 1], ids=["x", "dy"])
def test_a_non_finite_value_stays_in_its_group(executor, which):
    args = operands(strided(g=2))
    args[which][1, 1, 1, 0] = np.inf
    got = check(executor, bwd_weight, *args)
    assert np.isfinite(got[8:]).all()
    assert not np.isfinite(got[:8]).all()


def test_a_flat_d_follows_numpy_and_the_batch_axis_may_be_missing(executor):
    x, dy, param = operands(strided(n=1), layout="channels_first")
    check(executor, bwd_weight, x[0], dy[0], param, layout="channels_first", ds=[random(2, "f4")], epilogue=ep.add)


def test_a_plan_remembers_the_shape_that_out_gave(executor):
    x, dy = (executor.put(np.float32(values)[None, :, None]) for values in ([1, 2, 3, 4, 5], [1, 10]))
    planned = ck.plan(bwd_weight, x, dy, stride=2, out=executor.put(np.empty((1, 3, 1), "f4")))
    assert_equal(executor.get(planned(x, dy)).ravel(), [31, 42, 53])


@pytest.mark.parametrize(("left", "right"), [(0, 0), (1, 1), (1, 3)])
def test_tma_walks_no_further_than_the_filter(hopper_card, left, right):
    """The stride leaves the end of x, or of the right pad, unread."""
    param = ck.ConvParam(1, 32, 32, 16, 3, (13, 14), 3, left_pads=left, right_pads=right)
    check(hopper_card, forced(bwd_weight, Hopper), *operands(param, "f2"))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    "param",
    [
        ck.ConvParam(1, 64, 64, 3, 7, (224, 224), 2, 1, 3, 3),
        ck.ConvParam(1, 64, 64, 64, 3, (56, 56), 1, 1, 1, 1),
        ck.ConvParam(1, 64, 128, 64, 1, (56, 56), 2),
        ck.ConvParam(32, 64, 1, 1, 3, (112, 112), 1, 1, 1, 1),
        ck.ConvParam(1, 2, 32, 32, 3, (32, 64, 64), 1, 1, 1, 1),
    ],
    ids=["stem", "3x3", "1x1", "depthwise", "3-D"],
)
@pytest.mark.slow
def test_large_layers_plan_quickly_and_split_their_sums(param, layout, dtype):
    x, dy = np.empty(param.input_shape(layout), dtype), np.empty(param.output_shape(layout), dtype)
    with cProfile.Profile() as profile:
        planned = schedule(bwd_weight, x, dy, param, layout=layout)
    assert pstats.Stats(profile).total_calls < 600_000  # under half a second, and the same on a busy machine
    assert planned.workspace_bytes <= 3 * param.total_bytes(dtype) + (64 << 20)
    assert planned.steps[-1].kernel.name == "reduce_splits"


@pytest.mark.parametrize(
    ("boundary", "mode"),
    [("constant", "constant"), ("mirror", "reflect"), ("nearest", "replicate"), ("wrap", "circular")],
)
def test_agreement_with_torch(executor, boundary, mode):
    torch = pytest.importorskip("torch")
    param = strided(g=2)
    x, dy, _ = operands(param, "c16", "channels_first")
    w = torch.zeros(param.weight_shape("channels_first"), dtype=torch.complex128, requires_grad=True)
    padded = torch.nn.functional.pad(torch.tensor(x), (2, 1, 1, 2), mode)
    torch.nn.functional.conv2d(padded, w, stride=param.strides, groups=2).backward(torch.tensor(dy))
    got = bwd_weight(executor.put(x), executor.put(dy), param, layout="channels_first", boundary=boundary)
    np.testing.assert_allclose(executor.get(got), w.grad.numpy(), rtol=0, atol=1e-12)


PARAM = ck.ConvParam(1, 2, 5, 4, 3, (6, 7))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight_shape": None}, TypeError, "one of param, weight_shape and out"),
        ({"weight_shape": 3}, TypeError, "weight_shape must be the weight's whole shape"),
        ({"weight_shape": (5, 3, 3.0, 4)}, TypeError, "weight_shape must be an integer"),
        ({"weight_shape": (5, -3, 3, 4)}, ValueError, "weight_shape must be at least 0"),
        ({"weight_shape": (3, 3)}, ValueError, "from weight_shape"),
        ({"weight_shape": (5, 3, 3, 3)}, ValueError, "has 4 channels.*takes 3.*from weight_shape"),
        ({"weight_shape": (5, 3, 2, 4)}, ValueError, r"dy has shape \(2, 4, 5, 5\), but must have \(2, 4, 6, 5\)"),
        ({"weight_shape": None, "out": np.ones((6, 3, 3, 4))}, ValueError, r"must have \(2, 4, 5, 6\).*from out"),
        ({"out": np.ones((5, 3, 2, 4))}, ValueError, r"out has shape.*\(5, 3, 3, 4\)"),
        ({"stride": 0}, ValueError, "stride must be at least 1, not 0$"),
        ({"param": (5, 3, 3, 4)}, TypeError, "param must be a ConvParam, not tuple"),
        ({"param": PARAM}, TypeError, r"weight_shape=.*already says \(5, 3, 3, 4\)"),
        ({"param": PARAM, "weight_shape": None, "stride": 2}, TypeError, "stride=2 cannot go with"),
        ({"param": PARAM, "weight_shape": None, "x": np.ones((2, 6, 8, 4))}, ValueError, r"x has.*\(2, 6, 7, 4\)"),
        ({"ds": [np.ones(5)], "epilogue": ep.add}, ValueError, r"ds\[0\] has shape \(5,\).*\(5, 3, 3, 4\)"),
        ({"store": "add"}, TypeError, "needs out"),
    ],
)
def test_errors(changes, error, message):
    good = {"x": np.ones((2, 6, 7, 4)), "dy": np.ones((2, 4, 5, 5)), "weight_shape": (5, 3, 3, 4)}
    with pytest.raises(error, match=message):
        bwd_weight(**good | changes)
