"""Backward-data as a GEMM and an overlap-add."""

import numpy as np
import pytest

import ckarray as ck
from ckarray import epilogue as ep
from ckarray._plan.planner import ByOverlapAdd, InPasses
from tests.support import check, random
from tests.support.families import forced, schedule

bwd_data = forced(ck.grouped_conv_bwd_data, ByOverlapAdd)
FIRST, LAST = "channels_first", "channels_last"


def operands(param, layout, dtype="f4", make=random):
    return make(param.output_shape(layout), dtype), make(param.weight_shape(layout), dtype), param


@pytest.mark.parametrize(
    ("param", "layout", "dtype"),
    [
        (ck.ConvParam(2, 2, 3, 2, (9, 11), (40, 90), (6, 9), (4, 2), (7, 0), 3), LAST, "c8"),
        (ck.ConvParam(1, 1, 5, 3, (3, 2, 5), (7, 11, 12), (2, 4, 3), 1, 1, 0), FIRST, "i1"),
    ],
    ids=["dilated", "gaps"],
)
def test_values(device, param, layout, dtype):
    check(device, bwd_data, *operands(param, layout, dtype), layout=layout, form="ragged")


def test_a_nan_stays_in_its_window_and_the_epilogue_runs_in_place(device):
    dy, w, param = operands(ck.ConvParam(1, 5, 4, 2, 21, 100, 8, left_pads=3), FIRST)
    dy[4, 0, 5] = np.nan
    options = {"ds": [random((2, 1), "f4")], "epilogue": ep.chain(ep.add, ep.relu), "store": "add"}
    got = check(device, bwd_data, dy, w, param, layout=FIRST, out=random((5, 2, 100), "f4"), **options)
    assert np.isnan(got).sum() == 2 * 21


@pytest.mark.parametrize(
    "param",
    [
        ck.ConvParam(1, 8, 64, 1, 1024, 250_000, 257, 100),
        ck.ConvParam(1, 8, 64, 1, 1024, 250_000, 256, 2),
        ck.ConvParam(1, 1, 16, 2, 20, (150,) * 3, 16, 1, 3, 3),
        ck.ConvParam(1, 32, 768, 3, 16, (224, 224), 16),
    ],
    ids=["dilated", "gaps", "ragged", "patches"],
)
def test_residues_of_many_kinds_take_few_launches(param):
    fused = {"ds": [np.empty((1,) * (param.ndim + 2), "f2")], "epilogue": ep.add}
    planned = schedule(ck.grouped_conv_bwd_data, *operands(param, FIRST, "f2", np.empty), layout=FIRST, **fused)
    assert len(planned.steps) <= 4
    assert planned.workspace_bytes <= 2 * param.total_bytes("f2") + (64 << 20)


def test_elements_that_no_tap_meets_are_stored_in_vectors():
    dy, w = np.empty((8, 108, 47, 32), "float32"), np.empty((32, 1, 1, 16), "float32")
    options = {"stride": 2, "groups": 2, "input_shape": (8, 216, 93, 32)}
    steps = schedule(ck.grouped_conv_bwd_data, dy, w, config=InPasses(), **options).steps
    empty_sums = [step.kernel.config for step in steps if step.kernel.name == "reduce_splits"]
    assert empty_sums
    assert all("Columns::vectors" in config for config in empty_sums)
