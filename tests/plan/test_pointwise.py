"""Convolutions of one tap, and their weight gradients, on the GEMM kernels."""

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan.pointwise import AsGemm
from tests.support import check, laid_out, random
from tests.support.families import forced, schedule

FIRST = {"layout": "channels_first"}
CONV, WEIGHT = forced(ck.grouped_conv, AsGemm), forced(ck.grouped_conv_bwd_weight, AsGemm)


def data(*shape, seed=0):
    return laid_out(random(shape, "float32", seed), "contiguous")


def test_one_tap(device):
    fused = {"ds": [data(10, 1, 1)], "epilogue": np.add}
    check(device, CONV, data(3, 12, 5, 7), data(10, 6, 1, 1, seed=1), groups=2, **fused, **FIRST)


@pytest.mark.parametrize(
    ("x_shape", "dy_shape", "w_shape", "options"),
    [
        ((3, 5, 7, 12), (3, 5, 7, 10), (10, 1, 1, 6), {"groups": 2}),
        ((3, 12, 5, 7), (3, 10, 3, 4), (10, 6, 1, 1), {"groups": 2, "stride": 2, **FIRST}),
    ],
)
def test_one_output_runs_the_epilogue_once(device, x_shape, dy_shape, w_shape, options):
    fused = {"ds": [data(*w_shape)], "epilogue": lambda acc, d: np.maximum(acc, d)}
    check(device, WEIGHT, data(*x_shape), data(*dy_shape, seed=1), weight_shape=w_shape, **fused, **options)


@pytest.mark.parametrize("options", [{"padding": 1}, {"padding": 1, "boundary": "wrap"}, {"stride": 2}], ids=str)
def test_padding_and_strides_go_elsewhere(options):
    found = schedule(ck.grouped_conv, data(2, 4, 9, 9), data(4, 4, 1, 1), **options, **FIRST).candidates
    assert not any(isinstance(config, AsGemm) for config in found)


def test_the_images_are_no_more_splits_than_k_batch():
    def is_offered(k_batch):
        options = {"weight_shape": (4, 4, 1), "k_batch": k_batch, **FIRST}
        found = schedule(ck.grouped_conv_bwd_weight, data(3, 4, 50), data(3, 4, 50), **options).candidates
        return any(isinstance(config, AsGemm) for config in found)

    assert (is_offered(2), is_offered(3)) == (False, True)


def test_partial_results_lie_past_a_staged_result(device):
    """out overlaps a d without being it, so the workspace first holds the result."""
    x, dy, out = data(3, 4, 50), data(3, 4, 50, seed=1), device.put(data(4, 4, 1))
    wanted = np.einsum("nkp,ncp->kc", dy.astype("f8"), x)[..., None] + device.get(out)[::-1]
    WEIGHT(device.put(x), device.put(dy), out=out, ds=[out[::-1]], epilogue=np.add, **FIRST)
    np.testing.assert_allclose(device.get(out), wanted, atol=1e-4)
