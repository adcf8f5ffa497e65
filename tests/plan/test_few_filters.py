"""Many channels into a few, with the taps as filters."""

import numpy as np
import pytest

import ckarray as ck
from ckarray import epilogue as ep
from ckarray._plan.few_filters import TapsAsFilters
from tests.support import check, random
from tests.support.families import forced, schedule

FIRST, LAST = "channels_first", "channels_last"


def operands(param, layout, dtype="f4"):
    return random(param.input_shape(layout), dtype), random(param.weight_shape(layout), dtype), param


@pytest.mark.parametrize(
    ("param", "layout", "dtype", "axes"),
    [
        (ck.ConvParam(2, 2, 3, 32, (3, 2), (9, 11), (1, 2), (2, 1), (4, 1), (7, 0)), LAST, "f8", 1),
        (ck.ConvParam(1, 2, 2, 32, (2, 3, 2), (4, 6, 7), 1, (1, 2, 1), (0, 1, 1), 1), FIRST, "f2", 2),
    ],
)
def test_values(device, param, layout, dtype, axes):
    check(device, forced(ck.grouped_conv, TapsAsFilters, axes=axes), *operands(param, layout, dtype), layout=layout)


def test_a_nan_stays_in_its_windows_and_the_epilogue_runs_in_place(device):
    x, w, param = operands(ck.ConvParam(1, 2, 3, 32, 3, (8, 9), 1, 1, 1, 1), LAST)
    x[1, 0, 4, 5] = np.nan
    options = {"ds": [random((3,), "f4")], "epilogue": ep.chain(ep.add, ep.relu), "store": "add"}
    conv = forced(ck.grouped_conv, TapsAsFilters, axes=2)
    assert np.isnan(check(device, conv, x, w, param, out=random((2, 8, 9, 3), "f4"), **options)).sum() == 2 * 3 * 3


def test_the_gradient_of_a_stem_takes_it():
    dy, w = np.empty((8, 256, 100, 100), "f4"), np.empty((256, 3, 3, 3), "f4")
    plan = schedule(ck.grouped_conv_bwd_data, dy, w, input_shape=(8, 3, 100, 100), padding=1, layout=FIRST)
    assert plan.steps[-1].kernel.name == "add_overlaps"
    assert plan.workspace_bytes < dy.nbytes
