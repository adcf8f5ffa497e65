"""Faults that other libraries have had, looked for in each convolution family that could have them."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan.bundled import Bundled
from ckarray._plan.depthwise_gradient import DepthwiseGradient
from ckarray._plan.hopper import Hopper
from ckarray._plan.narrow import Narrow
from ckarray._plan.narrow_gradient import NarrowGradient
from ckarray._plan.pointwise import AsGemm
from ckarray._plan.tiled import Tiled
from tests.support import assert_equal, check, laid_out
from tests.support.families import forced


def name(value):
    return getattr(value, "__name__", str(value))


def ones(shape, dtype, form="contiguous"):
    return laid_out(np.ones(shape, dtype), form)


@pytest.mark.parametrize(
    ("family", "channels", "dtype"),
    [
        (Hopper, 16, "bfloat16"),
        (NarrowGradient, 8, "bfloat16"),
        (DepthwiseGradient, 1, "bfloat16"),
        (AsGemm, 16, "bfloat16"),
        (Tiled, 8, "float32"),
    ],
    ids=name,
)
def test_a_gradients_parts_are_wide_and_meet_before_the_epilogue(device, family, channels, dtype):
    param = ck.ConvParam(1, 2, 16, channels, 1 if family is AsGemm else 2, (4096,))
    x, dy = ones(param.input_shape(), dtype), laid_out(np.zeros(param.output_shape(), dtype), "contiguous")
    dy[0, 0], dy[0, 1], dy[-1, -1] = 256, 1, -256
    gradient = forced(ck.grouped_conv_bwd_weight, family)
    fused = {"ds": [ones(channels, dtype, "misaligned")], "epilogue": ep.chain(ep.add, ep.relu)}
    assert_equal(check(device, gradient, x, dy, param, k_batch=2, **fused), 2)


@pytest.mark.parametrize(("family", "channels"), [(Hopper, 32), (Bundled, 8), (Narrow, 4), (Tiled, 8)], ids=name)
def test_float32_keeps_its_low_bits_its_nans_and_its_largest_value(device, family, channels):
    x, w = np.full((4, 40, channels), 1 + 2**-12, "float32"), np.zeros((channels, 5, channels), "float32")
    w[:, 2] = np.eye(channels)
    x.view("u4")[:, 20, 0] = 0x7F800001, 0x7FFFFFFF, 0x7F800000, 0x7F7FFFFF
    y = device.get(forced(ck.grouped_conv, family)(device.put(x), device.put(w), padding=2))
    assert_equal(y[:, 20, 0], x[:, 20, 0])
    assert_equal(np.delete(y, slice(18, 23), axis=1), 1 + 2**-12)


@pytest.mark.parametrize(
    ("family", "dtype"), [(Hopper, "float16"), (Bundled, "float16"), (Narrow, "float16"), (Tiled, "float32")], ids=name
)
def test_a_broadcast_batch_under_a_filter_longer_than_its_axis(device, family, dtype):
    x = np.broadcast_to(np.repeat(np.array([[1], [2]], dtype), 4, axis=1), (50, 2, 4))
    conv = forced(ck.grouped_conv, family)
    y = check(device, conv, x, ones((2, 7, 4), dtype), padding="same", boundary="reflect", form="ragged")
    assert_equal(y, np.broadcast_to([[4 * 11], [4 * 10]], y.shape))


@pytest.mark.parametrize(
    ("family", "dtype", "taps"),
    [(Hopper, "float16", 3), (Bundled, "float16", 3), (AsGemm, "float16", 1), (Tiled, "float32", 3)],
    ids=name,
)
def test_widths_that_are_no_multiple_of_a_vector(device, family, dtype, taps):
    x, w = ones((3, 5, 30), dtype), ones((6, 5, taps), dtype)
    assert_equal(check(device, forced(ck.grouped_conv, family), x, w, layout="channels_first"), 5 * taps)
