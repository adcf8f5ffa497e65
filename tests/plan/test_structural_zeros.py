"""Infinities and NaNs under the zeros that fill a block-diagonal or a banded matrix, which are no terms of the sum."""

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan.bundled import Bundled
from ckarray._plan.depthwise_gradient import DepthwiseGradient
from ckarray._plan.narrow import Narrow
from ckarray._plan.narrow_gradient import NarrowGradient
from tests.support import assert_equal, check, laid_out
from tests.support.families import forced, matching, schedule

LAST, FIRST = "channels_last", "channels_first"
CONV, GRADIENT = ck.grouped_conv, ck.grouped_conv_bwd_weight
FOURS, PLANES = ck.ConvParam(7, 2, 4, 4, 3, (19, 21)), ck.ConvParam(8, 1, 1, 1, 5, (13, 22))

CALLS = {
    "groups of 4": (forced(CONV, Bundled, merged=2, stacked=True), FOURS, LAST, "float16"),
    "an odd vector": (forced(CONV, Bundled, stages=1), ck.ConvParam(3, 2, 8, 8, 3, (9, 21)), LAST, "bfloat16"),
    "sliced groups": (forced(CONV, Bundled, merged=2), FOURS, LAST, "float32"),
    "a band": (forced(CONV, Narrow, banded=True), ck.ConvParam(3, 2, 2, 1, (11, 4), (37, 38)), FIRST, "float16"),
    "a dilated band": (
        forced(CONV, Narrow, banded=True),
        ck.ConvParam(3, 2, 1, 1, (9, 3), (41, 37), dilations=2),
        FIRST,
        "bfloat16",
    ),
    "sliced gradient": (forced(GRADIENT, NarrowGradient), FOURS, LAST, "float32"),
    "taps by fma": (forced(GRADIENT, DepthwiseGradient, by_mma=False), PLANES, LAST, "float32"),
    "taps by mma": (forced(GRADIENT, DepthwiseGradient, by_mma=True), PLANES, LAST, "float16"),
    "planar taps by mma": (forced(GRADIENT, DepthwiseGradient, by_mma=True), PLANES, FIRST, "bfloat16"),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_sum_is_that_of_plain_arithmetic(device, name):
    """The factors are small whole numbers, so finite sums are exact. Zero by infinity is NaN, and is not skipped."""
    function, param, layout, dtype = CALLS[name]
    is_gradient, rng = function.__name__ == GRADIENT.__name__, np.random.default_rng(0)
    shapes = param.input_shape(layout), (param.output_shape if is_gradient else param.weight_shape)(layout)
    x, w = (rng.choice([-2, -1, -0.0, 0, 1, 2], shape, p=[0.2, 0.2, 0.05, 0.05, 0.2, 0.3]) for shape in shapes)
    depth = w.size // (param.G * param.K)
    holes = rng.random(x.shape) < 1 / depth
    x[holes] = rng.choice([np.inf, -np.inf, np.nan], holes.sum(), p=[0.45, 0.45, 0.1])
    x.flat[-1], w.flat[1] = np.inf, -np.inf
    x, w = (laid_out(each.astype(dtype), "contiguous") for each in (x, w))
    found = check(device, function, x, w, param, layout=layout, out_dtype="float32")
    assert_equal(found, getattr(ck.reference, function.__name__)(x, w, param, layout=layout))
    assert all(kind(found).any() for kind in (np.isnan, np.isposinf, np.isneginf, np.isfinite))


def test_a_sum_too_long_to_count_has_no_structural_zeros():
    def is_bundled(taps):
        x, w = np.empty((1, 1200, 8), "float16"), np.empty((8, taps, 8), "float16")
        return bool(matching(schedule(CONV, x, w).candidates, Bundled, {}))

    assert [is_bundled(taps) for taps in (1023, 1025, 1026)] == [True, False, True]
