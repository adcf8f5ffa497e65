"""The kernel for the weight gradient of depthwise convolutions and very narrow groups."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments
from ckarray._plan.depthwise_gradient import DepthwiseGradient
from ckarray._plan.target import H100
from tests.support import assert_equal, check, laid_out, random
from tests.support.families import forced, matching_fits, problem_of, schedule

LAST, FIRST = "channels_last", "channels_first"


def gradient(**fields):
    return forced(ck.grouped_conv_bwd_weight, DepthwiseGradient, **fields)


def layer(groups, images, size, taps, *, filters=1, channels=1, stride=1, dilation=1, left=1, right=1):
    return ck.ConvParam(groups, images, filters, channels, taps, size, stride, dilation, left, right)


def operands(param, dtype="float16", layout=LAST, forms=("contiguous", "contiguous")):
    x, dy = random(param.input_shape(layout), dtype, 1), random(param.output_shape(layout), dtype, 2)
    return laid_out(x, forms[0]), laid_out(dy, forms[1]), param


LAYERS = {
    "7x7": (layer(40, 3, (17, 19), 7, left=3, right=3), "bfloat16", LAST),
    "vectors along rows": (layer(5, 3, (13, 72), 3), "float16", FIRST),
    "odd rows": (layer(3, 2, (15, 37), (2, 5), filters=2, stride=2), "float16", FIRST),
    "odd channels": (layer(7, 2, (15, 18), 3, filters=3, dilation=2, left=(0, 5)), "float16", LAST),
    "strided 1x1": (layer(24, 3, (15, 14), 1, stride=2, left=0, right=0), "float32", LAST),
    "causal line": (layer(6, 5, (300,), 4, left=3, right=0), "float32", FIRST),
    "3-D": (layer(3, 2, (7, 9, 10), 3, filters=2, stride=(2, 1, 1)), "float64", FIRST),
    "5x5x5": (layer(8, 2, (7, 9, 8), 5, left=2, right=2), "float32", LAST),
    "31x31": (layer(2, 8, (20, 32), 31, left=15, right=15), "float16", FIRST),
    "far taps": (layer(8, 2, (40, 45), 3, dilation=(17, 24), left=9, right=20), "float32", LAST),
    "long stride": (layer(8, 3, (98, 120), 3, stride=19, left=0), "float32", LAST),
    "groups of 4": (layer(5, 2, (11, 12), 3, filters=4, channels=4), "float64", LAST),
    "integers": (layer(1, 2, (11, 13), 2, filters=48, channels=3), "int8", LAST),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(device, name):
    param, dtype, layout = LAYERS[name]
    check(device, gradient(by_mma=False), *operands(param, dtype, layout), layout=layout)


MMA_LAYERS = {
    "7x7": LAYERS["7x7"],
    "31x31": LAYERS["31x31"],
    "two filters a channel": (layer(10, 2, (21, 70), (5, 4), filters=2, stride=(2, 1)), "float16", LAST),
    "odd rows": (layer(3, 2, (70, 37), (6, 5), filters=3, dilation=(1, 2)), "bfloat16", FIRST),
    "3-D": (layer(9, 2, (6, 14, 13), (3, 9, 5), left=(1, 4, 2)), "float16", LAST),
}


@pytest.mark.parametrize("name", MMA_LAYERS)
def test_layers_on_the_tensor_cores(device, name):
    param, dtype, layout = MMA_LAYERS[name]
    options = {"layout": layout, "out_dtype": "float32" if name == "7x7" else None}
    check(device, gradient(by_mma=True), *operands(param, dtype, layout), **options)


@pytest.mark.parametrize("stages", [1, 2])
def test_one_block_takes_every_tile(device, stages):
    check(device, gradient(stages=stages, splits=1), *operands(layer(8, 9, (33, 40), 3), "float32"), k_batch=1)


@pytest.mark.parametrize(
    ("layout", "boundary"), [(LAST, ("reflect", "wrap", "nearest")), (FIRST, ("mirror", "constant", "reflect"))]
)
def test_boundaries_with_pads_longer_than_the_axis(device, layout, boundary):
    param = layer(4, 3, (3, 9, 8), (2, 3, 3), stride=(1, 2, 1), left=(7, 1, 9), right=(0, 2, 1))
    check(device, gradient(), *operands(param, "float32", layout), layout=layout, boundary=boundary)


@pytest.mark.parametrize("forms", [("reversed", "transposed"), ("misaligned", "stepped")], ids="-".join)
def test_any_view_with_an_epilogue(device, forms):
    param = layer(12, 2, (12, 13), 3)
    fused = {"ds": [laid_out(random(param.weight_shape(), "float32"), forms[1])], "epilogue": ep.chain(ep.add, ep.relu)}
    check(device, gradient(), *operands(param, forms=forms), form=forms[0], k_batch=1, **fused)


def test_conjugating_and_adding_in_place_with_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    param = layer(6, 8, (20, 21), 3)
    out = random(param.weight_shape(), "complex64")
    check(device, gradient(), *operands(param, "complex64"), out=out, store="add", k_batch=2)


@pytest.mark.parametrize(("by_mma", "layout"), [(False, LAST), (True, LAST), (True, FIRST)])
def test_an_infinity_reaches_only_the_taps_that_read_it(device, by_mma, layout):
    """The last pixel is also under the zeros beyond the end of a worker tile."""
    x, dy, param = operands(layer(8, 2, (15, 17), 5, left=0, right=0), layout=layout)
    x[1, -1, -1, -1] = np.inf
    got = check(device, gradient(by_mma=by_mma), x, dy, param, layout=layout).ravel()
    assert np.isinf(got[-1])
    assert np.isfinite(got[:-1]).all()


@pytest.mark.parametrize(("by_mma", "layout", "stride"), [(False, FIRST, 2), (True, LAST, 1)])
def test_a_tile_takes_one_residue_of_a_dilation(device, by_mma, layout, stride):
    param = layer(32, 1, (9, 53, 22), (2, 4, 4), stride=(1, stride, 1), dilation=(2, 3, 2), left=0, right=0)
    x, dy, _ = operands(param, layout=layout)
    fit = matching_fits(
        problem_of(ck.grouped_conv_bwd_weight, x, dy, param, layout=layout), H100, DepthwiseGradient, {}
    )[0].fit
    assert fit.engine.gradient.spreads == [2, 3, 1 + (layout == LAST)]
    x[0, -1, -1, -1, -1] = np.inf
    check(device, gradient(by_mma=by_mma), x, dy, param, layout=layout)


def test_splits_meet_in_float32_before_the_epilogue(device):
    x, dy = np.ones((2, 16384, 8), "bfloat16"), np.zeros((2, 16384, 8), "bfloat16")
    dy[0, 0], dy[0, 1], dy[1, -1] = 256, 1, -256
    options = {"groups": 8, "weight_shape": (8, 1, 1), "k_batch": 4, "epilogue": lambda acc: ep.relu(acc + 1)}
    assert_equal(check(device, gradient(splits=4), x, dy, **options), 2)


def test_a_long_float32_sum_has_two_levels(device):
    x, dy, param = operands(layer(32, 4, (100, 100), 1, left=0, right=0), "float32")
    got = check(device, gradient(channels=32, worker_tile=(7, 8), workers=(1, 1, 4)), x, dy, param, k_batch=1).ravel()
    exact = (x.astype("float64") * dy).sum((0, 1, 2))
    assert np.linalg.norm(got - exact) < 4e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("layout", [LAST, FIRST])
def test_the_planner_chooses_it(layout):
    param = layer(96, 32, (56, 56), 3)
    x, dy = np.empty(param.input_shape(layout), "float32"), np.empty(param.output_shape(layout), "float32")
    steps = schedule(ck.grouped_conv_bwd_weight, x, dy, param, layout=layout).steps
    assert [step.kernel.name for step in steps] == ["depthwise_gradient", "reduce_splits"]
