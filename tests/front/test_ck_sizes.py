"""The problem sizes of Composable Kernel's tests and examples, read from a folder that is no part of the project.

A GPU runs them all at full size. The slower executors cut the batch down, and skip what is still too large.
"""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest

import ckarray as ck
from ckarray.reference._check import compare, expect
from tests.support import Fenced, blank, check, random
from tests.support.families import forced

pytestmark = pytest.mark.slow

FOLDER = Path(os.environ.get("CKARRAY_TEST_CASES") or Path(__file__).parents[3] / "shared" / "cases")
MOST_WORK = {"numpy": 1e8, "emulator": 2e7, "gpu": math.inf}  # multiply-adds
CHECKED_WORK = 5e8  # past this, the reference sees a sample


def cases(name):
    path = FOLDER / f"{name}.json"
    if not path.exists():
        skip = pytest.mark.skip(reason=f"no {path}; CKARRAY_TEST_CASES names another folder")
        return pytest.mark.parametrize("case", [pytest.param(None, marks=skip)])
    return pytest.mark.parametrize("case", json.loads(path.read_text()), ids=describe)


def describe(case):
    return "-".join("x".join(map(str, np.atleast_1d(value))) for value in case.values())


def batch(executor, case):
    return case["N"] if executor.name == "gpu" else min(case["N"], 2)


def skip_if_slow(executor, work):
    if work > MOST_WORK[executor.name]:
        pytest.skip(f"too large for the {executor.name} executor")


def sample(length, count):
    """Both ends of an axis and random places between them, or all of it."""
    if count >= length:
        return np.arange(length)
    between = np.random.default_rng(length).choice(length, int(count), replace=False)
    return np.unique([0, length - 1, *between])


def run(executor, function, x, w, shape, **options):
    """The whole result, with nothing left unwritten, sampled or not."""
    out = Fenced(executor, blank(shape, x.dtype))
    function(executor.put(x), executor.put(w), out=out.array, **options)
    got = out.get()
    assert np.isfinite(got).all()
    return got


@cases("gemm")
def test_gemm(executor, case):
    m, n, k = case["M"], case["N"], case["K"]
    skip_if_slow(executor, m * n * k)
    a, b = random((m, k), "f2", 1), random((n, k), "f2", 2).T
    got = run(executor, ck.gemm, a, b, (m, n), param=ck.GemmParam(m, n, k), k_batch=case["k_batch"])
    rows = sample(m, CHECKED_WORK / (n * k))
    compare("gemm", got[rows], expect("gemm", a[rows], b))


class Conv:
    """A case with the groups on an axis of their own, and the keywords that describe any sample of it."""

    def __init__(self, executor, case):
        geometry = (case[key] for key in ("filter", "input", "stride", "dilation", "left_pads", "right_pads"))
        self.param = param = ck.ConvParam(case["G"], batch(executor, case), case["K"], case["C"], *geometry)
        self.work = param.flops / 2
        skip_if_slow(executor, self.work * max(1, 16 / (param.K * param.C)))  # narrow groups waste most of a tile
        space, taps = "DHW"[-param.ndim :], "ZYX"[-param.ndim :]
        layout = f"N{space}GC", f"GK{taps}C", f"N{space}GK"
        padding = list(zip(case["left_pads"], case["right_pads"], strict=True))
        self.shapes = param.input_shape(layout), param.weight_shape(layout), param.output_shape(layout)
        self.whole = {"param": param, "layout": layout}
        self.keywords = {"stride": case["stride"], "dilation": case["dilation"], "padding": padding, "layout": layout}

    def operands(self, *which):
        return (random(self.shapes[each], "f2", 1 + each) for each in which)

    def samples(self, first, second):
        """Of two axes of the result with these lengths."""
        firsts = sample(first, first * CHECKED_WORK / self.work)
        return firsts, sample(second, second * CHECKED_WORK / (self.work * len(firsts) / first))


@pytest.fixture
def gpu(executor):
    return executor if executor.name == "gpu" else pytest.skip("too slow for all but a GPU")


@cases("conv")
def test_conv(executor, case):
    conv = Conv(executor, case)
    x, w = conv.operands(0, 1)
    got = run(executor, ck.grouped_conv, x, w, conv.shapes[2], **conv.whole)
    images, filters = conv.samples(conv.param.N, conv.param.K)
    expected = expect("grouped_conv", x[images], w[:, filters], **conv.keywords)
    compare("grouped_conv", got[images][..., filters], expected)


@cases("conv")
def test_conv_bwd_data(gpu, case):
    conv = Conv(gpu, case)
    dy, w = conv.operands(2, 1)
    got = run(gpu, ck.grouped_conv_bwd_data, dy, w, conv.shapes[0], **conv.whole)
    images, channels = conv.samples(conv.param.N, conv.param.C)
    got = got[images][..., channels]
    expected = expect("grouped_conv_bwd_data", dy[images], w[..., channels], input_shape=got.shape, **conv.keywords)
    compare("grouped_conv_bwd_data", got, expected)


@cases("conv")
def test_conv_bwd_weight(gpu, case):
    conv = Conv(gpu, case)
    x, dy = conv.operands(0, 2)
    got = run(gpu, ck.grouped_conv_bwd_weight, x, dy, conv.shapes[1], **conv.whole)
    channels, filters = conv.samples(conv.param.C, conv.param.K)
    got, x, dy = got[:, filters][..., channels], x[..., channels], dy[..., filters]
    expected = expect("grouped_conv_bwd_weight", x, dy, weight_shape=got.shape, **conv.keywords)
    compare("grouped_conv_bwd_weight", got, expected)


@cases("conv")
def test_values_and_gradients_agree_with_torch(gpu, case):
    torch = pytest.importorskip("torch")
    param, layout = Conv(gpu, case).param, "channels_first"
    shapes = param.input_shape(layout), param.weight_shape(layout), param.output_shape(layout)
    x, w, dy = (random(shape, "f8", seed) for seed, shape in enumerate(shapes))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    their_x, their_w, their_dy = (torch.tensor(array, device=device, requires_grad=True) for array in (x, w, dy))
    pads = [pad for pair in zip(param.left_pads[::-1], param.right_pads[::-1], strict=True) for pad in pair]
    conv = getattr(torch.nn.functional, f"conv{param.ndim}d")
    y = conv(torch.nn.functional.pad(their_x, pads), their_w, None, param.strides, 0, param.dilations, param.G)
    theirs = y.detach(), *torch.autograd.grad(y, (their_x, their_w), their_dy)

    x, w, dy = map(gpu.put, (x, w, dy))
    calls = (ck.grouped_conv, x, w), (ck.grouped_conv_bwd_data, dy, w), (ck.grouped_conv_bwd_weight, x, dy)
    for (function, *operands), wanted in zip(calls, theirs, strict=True):
        got = gpu.get(function(*operands, param, layout=layout))
        np.testing.assert_allclose(got, wanted.cpu().numpy(), rtol=0, atol=1e-13 * float(wanted.abs().max()))


@cases("pool")
def test_pool(executor, case):
    param = ck.PoolParam(*(case[key] for key in ("window", "stride", "dilation", "left_pads", "right_pads")))
    shape = case["N"], *case["input"], case["C"]
    taps = case["N"] * case["C"] * math.prod(case["window"]) * math.prod(param.output_lengths(case["input"]))
    skip_if_slow(executor, 20 * taps)  # with no BLAS or tensor core, a tap costs as much as that many multiply-adds
    # The indices show any error in the geometry, which every op shares.
    x, options = random(shape, "f2"), {"layout": "channels_last", "return_indices": True}
    values, indices = check(executor, ck.pool, x, param, **options)
    if executor.name != "emulator":  # where it would double the kernels to build
        check(executor, ck.pool_bwd, values, param, input_shape=shape, indices=indices, layout="channels_last")
    if executor.name == "gpu":
        planes = np.moveaxis(np.ascontiguousarray(np.moveaxis(x, -1, 1)), 1, -1)  # the same array, channels first
        for each in map(executor.put, (x, planes)):
            for family in dict.fromkeys(map(type, ck.plan(ck.pool, each, param, **options).candidates)):
                for got, expected in zip(
                    forced(ck.pool, family)(each, param, **options), (values, indices), strict=True
                ):
                    np.testing.assert_array_equal(executor.get(got), expected, family.__name__)
