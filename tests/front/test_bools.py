"""A bool is true whenever its byte is not 0, wherever it is read. `random` gives its trues any such byte."""

import numpy as np
import pytest

import ckarray as ck
from ckarray import reference
from ckarray._plan.depthwise_gradient import DepthwiseGradient
from ckarray._plan.fft import Fft
from ckarray._plan.general import General
from ckarray._plan.hopper import Hopper
from ckarray._plan.narrow import Narrow
from ckarray._plan.planner import InPasses
from ckarray._plan.pooling.compound import AsPooling, ByAxes, LongWindow
from ckarray._plan.pooling.direct import ThreadPerRun, ThreadPerWindow
from ckarray._plan.pooling.gradient import Gather
from ckarray._plan.pooling.group import GroupPerWindow
from ckarray._plan.pooling.sliding import Sliding
from ckarray._plan.stencil import Marching, Stencil
from ckarray._plan.target import H100, Target
from ckarray._plan.thin.skinny import Skinny
from ckarray._plan.thin.tiny import Tiny
from ckarray._plan.tiled import Tiled
from ckarray._problem.reductions import EXTREMES, RANKS, ROWS
from tests.support import DTYPES, assert_equal, check
from tests.support.families import forced, schedule
from tests.support.samples import data, like


def bools(*shape):
    return data(*shape, dtype="bool")


IMAGES, FILTERS = bools(2, 9, 8, 32), bools(32, 3, 3, 32)
STRIDED = {"input_shape": (2, 19, 17, 32), "stride": 2}
SLIDING = {"stride": 1, "padding": "same"}

# Each: the function, the family, the operands and the options.
CALLS = {
    "wgmma": (ck.gemm, Hopper, (bools(72, 160), bools(48, 160).T), {}),
    "wgmma with int8": (ck.gemm, Hopper, (data(72, 160, dtype="int8"), bools(160, 48)), {}),
    "im2col": (ck.grouped_conv, Hopper, (IMAGES, FILTERS), {"padding": 1}),
    "padded copy": (ck.grouped_conv, Hopper, (IMAGES, FILTERS), {"padding": 1, "boundary": "wrap"}),
    "residues": (ck.grouped_conv_bwd_data, Hopper, (IMAGES, FILTERS), STRIDED),
    "weights": (ck.grouped_conv_bwd_weight, General, (IMAGES, IMAGES), {"weight_shape": FILTERS.shape, "padding": 1}),
    "narrow": (ck.grouped_conv, Narrow, (IMAGES, bools(32, 3, 3, 2)), {"groups": 16, "padding": 1}),
    "narrow adjoint": (ck.grouped_conv_bwd_data, Narrow, (IMAGES, bools(32, 3, 3, 1)), {"groups": 32, **STRIDED}),
    "depthwise weights": (
        ck.grouped_conv_bwd_weight,
        DepthwiseGradient,
        (IMAGES, IMAGES),
        {"weight_shape": (32, 3, 3, 1), "groups": 32, "padding": 1},
    ),
    "fold": (
        ck.grouped_conv_bwd_data,
        InPasses,
        (bools(2, 9, 8, 2), bools(2, 3, 3, 3)),
        {"input_shape": (2, 9, 8, 3), "padding": 1, "boundary": "mirror"},
    ),
    "skinny": (ck.gemm, Skinny, (bools(77, 320), bools(320, 3)), {}),
    "tiny": (ck.gemm, Tiny, (bools(31, 3, 8), bools(31, 8, 4)), {}),
    "general": (ck.gemm, General, (bools(40, 50), data(50, 24, dtype="complex64")), {}),
    "stencil": (ck.correlate, Stencil, (bools(30, 80), bools(3, 3)), {"cval": 1}),
    "float taps": (ck.correlate, Stencil, (bools(30, 81), data(5, 5)), {"boundary": "reflect"}),
    "separable": (ck.convolve_separable, Marching, (bools(30, 80), [bools(5), bools(7)]), {}),
    "fft of bools": (ck.convolve, Fft, (bools(40, 41), data(11, 11)), {"method": "fft"}),
    "fft by bools": (ck.convolve, Fft, (data(40, 41), bools(11, 11)), {"method": "fft"}),
    "runs": (ck.pool, ThreadPerRun, (bools(20, 48), 2), {"op": "min"}),
    "group": (ck.pool, GroupPerWindow, (bools(3, 500), 500), {"op": "sumsq", "axes": 1}),
    "group's indices": (ck.pool, GroupPerWindow, (bools(3, 500), 500), {"axes": 1, "return_indices": True}),
    "sliding sum": (ck.pool, Sliding, (bools(30, 70), 5), {"op": "sum", **SLIDING}),
    "sliding indices": (ck.pool, Sliding, (bools(30, 70), 3), {"return_indices": True, **SLIDING}),
    "by axes": (ck.pool, ByAxes, (bools(12, 120), (5, 97)), {"op": "min", "return_indices": True, **SLIDING}),
    "long": (ck.pool, LongWindow, (bools(900), 70), {"op": "mean", "stride": 1}),
    "gather": (ck.pool_bwd, Gather, (bools(9, 8), 3), {"op": "sum", "stride": 2, "input_shape": (19, 17)}),
    "sliding gradient": (ck.pool_bwd, AsPooling, (bools(9, 20), 5), {"op": "mean", "input_shape": (9, 20), **SLIDING}),
}


def on(executor, function, family):
    return function if executor.name == "numpy" else forced(function, family)


def test_two_bytes_of_255_sum_to_2(executor):
    assert_equal(check(executor, ck.pool, np.uint8([255, 255]).view(bool), 2, op="sum"), [2])


def test_the_reference_counts_a_true_once():
    x = np.uint8([2, 255, 0, 128]).view(bool)
    assert reference.gemm(x[None], x[:, None]).item() == reference.pool(x, 4, op="sumsq").item() == 3
    assert [part.item() for part in reference.pool(x, 4, return_indices=True)] == [1, 0]


@pytest.mark.parametrize("name", CALLS)
def test_each_family(executor, name):
    function, family, operands, options = CALLS[name]
    check(executor, on(executor, function, family), *operands, **options)


@pytest.mark.parametrize("op", [op for op in ROWS if op not in RANKS])
def test_each_pooling_op(executor, op):
    options = {"op": op, "layout": "channels_last", "padding": 1, "return_indices": op in EXTREMES}
    result = check(executor, on(executor, ck.pool, ThreadPerWindow), IMAGES, 2, **options)
    if op in EXTREMES:
        assert result[0].view("u1").max() == 1


def test_a_median(executor):
    result = check(executor, ck.pool, IMAGES, 3, op="median", layout="channels_last", interpolation="higher")
    assert result.view("u1").max() == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_takes_a_true_as_1(dtype):
    x = bools(64)
    assert_equal(ck.pool(x, 1, out_dtype=dtype), x.view("u1") != 0)
    if dtype != "uint64":  # which no product takes
        assert_equal(ck.correlate(x, np.ones(1, dtype)), x.view("u1") != 0)


@pytest.mark.parametrize("form", ["contiguous", "stepped"])
def test_ds(executor, form):
    def epilogue(acc, mask, row):
        return acc * mask + (mask == row) + (mask & ~row) + np.where(mask != row, 2, 5)

    ds = [bools(40, 32), bools(32)] if form == "contiguous" else [bools(40, 64)[:, ::2], bools(40, 1)]
    check(executor, ck.gemm, data(40, 8), data(8, 32), ds=ds, epilogue=epilogue)


def test_adding_to_a_bool_out(executor):
    """-1 cancels a true only if that counts as 1."""
    a, b = -np.ones((40, 1), "int8"), np.ones((1, 32), "int8")
    before = bools(40, 32)
    after = check(executor, ck.gemm, a, b, out=before, store="add")
    assert_equal(after.view("u1"), before.view("u1") == 0)


@pytest.mark.parametrize(
    ("target", "family"), [(H100, Hopper), (Target.of("sm_80", 108), Tiled)], ids=["sm_90", "sm_80"]
)
def test_a_large_gemm_stays_on_tensor_cores(target, family):
    a = like((4096, 4096), "bool")
    assert isinstance(schedule(ck.gemm, a, a.T, target=target).candidates[0], family)
