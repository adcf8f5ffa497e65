"""The float64 halo tile on mma.sync: its boxes in each layout and direction."""

import math

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments, boxed, planner
from ckarray._plan.boxed import Boxed

from .families import forced, schedule, taking
from .support import assert_equal, check, for_executor, random
from .test_tiled_conv import FIRST, LAST, arrays, assert_no_spill, uneven

forward, bwd_weight = forced(ck.grouped_conv, Boxed), forced(ck.grouped_conv_bwd_weight, Boxed)


@pytest.mark.parametrize(("layout", "k", "c"), [(LAST, 12, 10), (FIRST, 43, 9)])
def test_ragged_boxes_over_several_rounds(hopper_card, layout, k, c):
    param = ck.ConvParam(2, 2, k, c, (3, 4), (19, 33), (1, 2), (2, 1), (2, 1), (0, 3))
    x, w, residual = arrays(param, layout, "float64")
    options = {"ds": [residual], "epilogue": ep.chain(ep.add, ep.relu), "k_batch": 1}
    check(hopper_card, forced(ck.grouped_conv, Boxed, terms=(1, 3, 4, 4)), x, w, param=param, layout=layout, **options)


@pytest.mark.parametrize(("layout", "c"), [(LAST, 12), (FIRST, 2)])
def test_a_weight_gradient_is_split_over_the_pixels_and_the_warps(hopper_card, layout, c):
    param = ck.ConvParam(2, 3, 5, c, 3, (17, 27), left_pads=1, right_pads=1)
    x, w, dy = arrays(param, layout, "float64")
    x[(1, -1, -1, 0) if layout == LAST else (1, 0, -1, -1)] = np.inf  # pixels past dy's end would reach it too
    options = {"param": param, "layout": layout, "ds": [w], "epilogue": ep.add, "k_batch": 3}
    first, second = (check(hopper_card, bwd_weight, x, dy, **options) for _ in range(2))
    assert first.tobytes() == second.tobytes()
    assert (~np.isfinite(first)).sum() == 2 * 2 * 5


def test_a_data_gradient_reverses_its_taps(hopper_card, monkeypatch):
    monkeypatch.setattr(planner, "FAMILIES", (boxed,))
    param = ck.ConvParam(1, 2, 6, 5, (4,), (300,), 2, 1, 2, 2)
    _, w, dy = arrays(param, FIRST, "float64")
    check(hopper_card, ck.grouped_conv_bwd_data, dy, w, param=param, layout=FIRST, k_batch=1)


def test_boundaries_and_pads_longer_than_their_axes(hopper_card):
    x, w = random((2, 2, 3, 7, 4), "float64"), random((5, 2, 3, 2, 4), "float64")
    options = {"padding": [(5, 1), (2, 4), (3, 9)], "boundary": ["reflect", "constant", "wrap"], "k_batch": 1}
    check(hopper_card, forward, x, w, **options)


def test_a_bank_of_filters_too_long_for_one_round(hopper_card):
    x, bank = random((2, 1, 1500), "float64"), random((20, 401), "float64")
    check(hopper_card, forced(ck.correlate, Boxed), x, bank, mode="same", axes=-1, boundary="mirror", method="direct")


def test_any_view_with_64_bit_indices(hopper_card, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    param = uneven(4, 3)
    x, w, _ = arrays(param, FIRST, "float64", "reversed")
    check(hopper_card, forward, x, w, param=param, layout=FIRST, form="stepped", k_batch=1)


def test_an_infinity_stays_in_its_window_and_group(hopper_card):
    param = ck.ConvParam(for_executor(hopper_card, emulator=3, otherwise=70000), 1, 2, 3, 3, (5, 5))
    x, w, _ = arrays(param, LAST, "float64")
    x[0, 4, 3, 5] = np.inf
    assert np.isinf(check(hopper_card, forward, x, w, param=param, k_batch=1)).sum() == 2 * 2


def test_past_2_to_the_31(hopper_card):
    if hopper_card.name != "gpu":
        pytest.skip("too large to emulate")
    import cupy as cp

    x = cp.ones((1, 8, 16500, 16500))
    x[..., -1, -1] = 3
    y = forward(x, cp.ones((1, 8, 3, 3)), padding=1, layout=FIRST)[0, 0]
    assert_equal(y[-2:, -3:].get(), [[72, 88, 64], [48, 64, 48]])
    assert (y[1:-2, 1:-1] == 72).all()


def test_it_is_chosen_unasked_for_few_filters(hopper_card):
    param = ck.ConvParam(1, 1, 8, 8, 5, (for_executor(hopper_card, emulator=32, otherwise=512), 64))
    check(hopper_card, taking(ck.grouped_conv, "product_boxed"), *arrays(param, LAST, "float64")[:2], k_batch=1)


def test_a_sum_too_long_for_one_chain_is_split():
    param = ck.ConvParam(1, 4, 8, 8, 3, (258, 258))
    x, dy = np.empty(param.input_shape()), np.empty(param.output_shape())
    candidates = schedule(ck.grouped_conv_bwd_weight, x, dy, param).candidates
    assert min(config.parts for config in candidates if isinstance(config, Boxed)) >= math.prod(dy.shape[:-1]) >> 16


@pytest.mark.parametrize(("function", "filters"), [(ck.grouped_conv, 16), (ck.grouped_conv_bwd_weight, 32)])
def test_no_spills(function, filters):
    assert_no_spill(Boxed, function, "float64", FIRST, filters)
