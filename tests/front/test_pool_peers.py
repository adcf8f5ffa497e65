"""Pooling against SciPy, scikit-image and PyTorch, where each means the same."""

import math

import numpy as np
import pytest
from scipy import ndimage

import ckarray as ck
from tests.support import BOUNDARIES, assert_equal, random


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("op", ["max", "min", "mean"])
def test_sliding_windows_agree_with_ndimage(op, boundary):
    x = random((30, 41), "f8")
    theirs = {"max": ndimage.maximum_filter, "min": ndimage.minimum_filter, "mean": ndimage.uniform_filter}[op]
    expected = theirs(x, (5, 9), mode=boundary, cval={"max": -np.inf, "min": np.inf, "mean": 0}[op])
    got = ck.pool(x, (5, 9), op=op, boundary=boundary, count_include_pad=True, stride=1, padding="same")
    np.testing.assert_allclose(got, expected, atol=1e-14)


@pytest.mark.parametrize(("op", "reduce"), [("max", np.max), ("sum", np.sum), ("mean", np.mean)])
def test_blocks_agree_with_block_reduce(executor, op, reduce):
    block_reduce = pytest.importorskip("skimage.measure").block_reduce
    x = random((7, 10, 16), "uint16")
    expected = block_reduce(x, (2, 4, 2), reduce)  # which fills the last blocks with zeros
    got = ck.pool(executor.put(x), (2, 4, 2), op=op, padding=[(0, 1), (0, 2), (0, 0)], count_include_pad=True)
    np.testing.assert_array_equal(executor.get(got), expected, strict=True)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("lengths", [(23,), (9, 12), (6, 7, 8)], ids=str)
@pytest.mark.parametrize(
    ("op", "options"),
    [("max", {"dilation": 2}), ("mean", {"count_include_pad": False}), ("mean", {"count_include_pad": True})],
    ids=str,
)
def test_values_indices_and_gradients_agree_with_torch(executor, op, options, lengths, ceil_mode):
    torch = pytest.importorskip("torch")
    x = random((2, 3, *lengths), "f8").round()  # with ties
    options = options | {"stride": 2, "padding": 1, "ceil_mode": ceil_mode}
    ours = options | {"op": op, "layout": "channels_first"}
    window, their_x, indices = (3,) * len(lengths), torch.tensor(x, requires_grad=True), None
    if op == "max":
        pool = getattr(torch.nn.functional, f"max_pool{len(lengths)}d")
        their_y, their_indices = pool(their_x, window, return_indices=True, **options)
        y, indices = ck.pool(executor.put(x), window, return_indices=True, **ours)
        assert_equal(executor.get(indices) % math.prod(lengths), their_indices.numpy())  # theirs count within a plane
    else:
        their_y = getattr(torch.nn.functional, f"avg_pool{len(lengths)}d")(their_x, window, **options)
        y = ck.pool(executor.put(x), window, **ours)
    np.testing.assert_allclose(executor.get(y), their_y.detach().numpy(), atol=1e-14)

    dy = random(y.shape, "f8", 1)
    their_y.backward(torch.tensor(dy))
    dx = ck.pool_bwd(executor.put(dy), window, input_shape=x.shape, indices=indices, **ours)
    np.testing.assert_allclose(executor.get(dx), their_x.grad.numpy(), atol=1e-14)
