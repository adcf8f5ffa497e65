"""What the bundled and the two gradient families share: their view of a layer, and kernels from other layers."""

import random
from dataclasses import replace

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan.bundled import Bundled, BundledFamily
from ckarray._plan.depthwise_gradient import DepthwiseGradient, DepthwiseGradientFamily
from ckarray._plan.grouped import GroupedLayer, pointwise
from ckarray._plan.narrow_gradient import NarrowGradient, NarrowGradientFamily
from ckarray._plan.target import H100
from ckarray._problem.problems import Window
from tests.support import check, laid_out
from tests.support import random as random_array
from tests.support.families import forced, problem_of

FORWARD, GRADIENT = ck.grouped_conv, ck.grouped_conv_bwd_weight
LAYOUTS = "channels_last", "channels_first"


def operands(function, param, layout):
    other = param.weight_shape(layout) if function is FORWARD else param.output_shape(layout)
    return [laid_out(random_array(shape, "float16"), "contiguous") for shape in (param.input_shape(layout), other)]


def test_a_pointwise_axis_leaves_out_what_it_does_not_read():
    problem = problem_of(FORWARD, np.empty((2, 20, 6), "float16"), np.empty((6, 1, 2), "float16"), groups=3, stride=3)
    cropped = replace(problem, windows=(Window(20, 1, 7, stride=3, left=-1),))
    layer = GroupedLayer.forward(cropped)
    assert (layer.x.shape, layer.x.strides, layer.x.offset) == ((2, 7, 6), (240, 36, 2), 12)
    assert layer.windows == (pointwise(2), pointwise(7))


@pytest.mark.parametrize("taps", [(3, 1, 1), (1, 1, 3)], ids=str)
@pytest.mark.parametrize(
    ("function", "kind"), [(FORWARD, Bundled), (GRADIENT, NarrowGradient), (GRADIENT, DepthwiseGradient)]
)
def test_pointwise_axes_merge_beside_a_filtered_one(device, function, kind, taps):
    param = ck.ConvParam(3, 2, 4, 4, taps, (6, 5, 9))
    arrays = operands(function, param, "channels_last")
    problem = problem_of(function, *arrays, param)
    assert len((GroupedLayer.forward if function is FORWARD else GroupedLayer.of_gradient)(problem).windows) == 3
    check(device, forced(function, kind), *arrays, param)


FAMILIES = {
    "bundled": (FORWARD, BundledFamily, Bundled, (3, 8, 20)),
    "narrow gradient": (GRADIENT, NarrowGradientFamily, NarrowGradient, (3, 8, 20)),
    "depthwise gradient": (GRADIENT, DepthwiseGradientFamily, DepthwiseGradient, (1, 1, 2)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FAMILIES)
def test_a_kernel_from_another_layer_is_refused_or_right(device, monkeypatch, name, seed):
    (function, family, kind, widths), rng = FAMILIES[name], random.Random(seed)

    def layer():
        taps, size = ([rng.choice(each) for _ in range(2)] for each in ((1, 3, 5, 8), range(12, 30)))
        groups, stride, layout = rng.choice((1, 3, 8)), rng.choice((1, 1, 2)), rng.choice(LAYOUTS)
        param = ck.ConvParam(groups, 3, rng.choice(widths), rng.choice(widths), taps, size, stride, 1, 2, 2)
        arrays = operands(function, param, layout)
        return family.of(problem_of(function, *arrays, param, layout=layout).simplified(), H100), arrays, param, layout

    fitting = []
    while not fitting:
        (donor, *_), (taker, arrays, param, layout) = layer(), layer()
        own = set(taker.configs())
        fitting = [config for config in donor.configs() if config not in own and any(taker.fits(config))]
    config = rng.choice(fitting)
    monkeypatch.setattr(family, "configs", lambda _: [config])
    check(device, forced(function, kind, **vars(config)), *arrays, param, layout=layout)
