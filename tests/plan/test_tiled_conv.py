"""Convolutions on the cp.async kernel: the loader that unrolls windows, its tiles, and the store down columns."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments, planner, tiled
from ckarray._plan.target import H100
from ckarray._plan.tiled import Tiled
from tests.support import check, for_executor, laid_out, random
from tests.support.builds import assert_builds_cleanly
from tests.support.families import forced, schedule
from tests.support.tiled import FIRST, LAST, arrays, engine_of

forward, bwd_weight = forced(ck.grouped_conv, Tiled), forced(ck.grouped_conv_bwd_weight, Tiled)


def uneven(k, c):
    """No two of its sizes, steps or pads are alike."""
    return ck.ConvParam(2, 3, k, c, (3, 4), (9, 13), (1, 2), (2, 1), (2, 1), (0, 3))


def turns(dtype, every):
    """Tiles, with the layouts taking turns. The emulator builds only some."""
    tiles = engine_of(dtype).lean_tiles
    return [
        pytest.param(
            dtype, tile, (LAST, FIRST)[turn // every % 2], turn % every, id=f"{dtype}-{tile.rows}x{tile.columns}"
        )
        for turn, tile in enumerate(reversed(tiles))
    ]


TILES = [*turns("float64", 2), *turns("float32", 4), *turns("complex128", 4), *turns("complex64", 4)]


@pytest.mark.parametrize(("dtype", "tile", "layout", "rare"), TILES)
def test_each_tile(hopper_card, dtype, tile, layout, rare):
    if rare and tile.threads > 32 and hopper_card.name == "emulator":
        pytest.skip("left to the GPU")
    param = uneven(tile.columns + 3, 6)
    x, w, _ = arrays(param, layout, dtype)
    check(hopper_card, forced(ck.grouped_conv, Tiled, tile=tile), x, w, param=param, layout=layout, k_batch=1)


@pytest.mark.parametrize(("dtype", "layout"), [("float64", FIRST), ("complex128", LAST)])
def test_a_weight_gradient_is_split_over_the_pixels(hopper_card, dtype, layout):
    param = uneven(5, 3)
    x, w, dy = arrays(param, layout, dtype)
    options = {"param": param, "layout": layout, "ds": [w], "epilogue": ep.chain(ep.add, ep.square), "k_batch": 3}
    first, second = (check(hopper_card, bwd_weight, x, dy, **options) for _ in range(2))
    assert first.tobytes() == second.tobytes()


def test_a_data_gradient_reverses_and_conjugates_its_taps(device, monkeypatch):
    monkeypatch.setattr(planner, "FAMILIES", (tiled.TiledFamily, planner.Passes))
    param = ck.ConvParam(1, 2, 6, 5, (4,), (41,), 2, 1, 2, 2)
    _, w, dy = arrays(param, FIRST, "complex64")
    check(device, ck.grouped_conv_bwd_data, dy, w, param=param, layout=FIRST, k_batch=1)


def test_boundaries_and_pads_longer_than_their_axes(device):
    x, w = random((2, 2, 3, 7, 4), "float64"), random((5, 2, 3, 2, 4), "float64")
    check(device, forward, x, w, padding=[(5, 1), (2, 4), (3, 9)], boundary=["reflect", "constant", "wrap"], k_batch=1)


@pytest.mark.parametrize("pad", [15, 16])
def test_zero_padding_up_to_what_one_word_holds_and_beyond(device, pad):
    x, w = random((1, 2, 4, 5, 3), "float32"), random((3, 2, 2, 2, 2), "float32")
    check(device, forward, x, w, padding=pad, stride=(3, 4, 5), dilation=(16, 17, 2), layout=FIRST, k_batch=1)


def test_any_view_with_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    param = uneven(4, 3)
    x, w, residual = arrays(param, FIRST, "float64", "reversed")
    check(device, forward, x, w, param=param, layout=FIRST, ds=[residual], epilogue=ep.add, form="stepped", k_batch=1)


def test_a_sum_longer_than_the_table_of_positions_is_taken_in_blocks(device):
    x, w = random((1, 140, 131), "float32"), random((7, 5, 131), "float32")
    check(device, forward, x, w, padding="causal", k_batch=1)


def test_an_infinity_stays_in_its_window_and_group(device):
    param = uneven(11, 6)
    x, w, _ = arrays(param, LAST, "float64")
    x[1, 4, 6, 5] = np.inf
    assert np.isinf(check(device, forward, x, w, param=param, k_batch=1)).sum() == 3 * 2 * 11


def test_more_groups_than_a_grid_axis_holds(device):
    param = ck.ConvParam(for_executor(device, emulator=5, otherwise=70000), 1, 2, 2, 2, (3, 3), left_pads=1)
    check(device, forward, *arrays(param, LAST, "float64")[:2], param=param, k_batch=1)


@pytest.mark.parametrize(
    ("function", "dtype", "layout", "filters"),
    [
        (ck.grouped_conv, "float64", LAST, 64),
        (ck.grouped_conv_bwd_weight, "float64", FIRST, 64),
        (ck.grouped_conv, "float32", LAST, 32),
    ],
)
def test_no_spills(function, dtype, layout, filters):
    param = ck.ConvParam(1, 8, filters, 32, 3, (56, 56), left_pads=1, right_pads=1)
    x, w, dy = arrays(param, layout, dtype)
    operands = x, w if function is ck.grouped_conv else dy, param
    config = next(c for c in schedule(function, *operands, layout=layout).candidates if isinstance(c, Tiled))
    assert_builds_cleanly(schedule(function, *operands, layout=layout, config=config).steps[0].kernel, H100.arch)


@pytest.mark.parametrize(("dtype", "boundary"), [("float16", "reflect"), ("bfloat16", "constant"), ("float16", "wrap")])
def test_half_precision(device, dtype, boundary):
    param = ck.ConvParam(2, 2, 72, 24, (3, 2), (9, 13), (1, 2), (2, 1), (2, 1), (0, 3))
    x, w, dy = arrays(param, LAST, dtype)
    x[1, 4, 5, 3] = np.inf
    check(device, forward, x, w, param, boundary=boundary)
    check(device, bwd_weight, x, dy, param, boundary=boundary, k_batch=2)


def test_a_patch_embedding_takes_the_tensor_cores(device):
    x, w, _ = arrays(param := ck.ConvParam(1, 2, 64, 3, 16, (48, 64), 16), LAST, "float16")
    check(device, forward, x, w, param)


@pytest.mark.parametrize(
    "param",
    [
        ck.ConvParam(4, 2, 72, 72, 3, (32, 32, 32), 1, 1, 1, 1),
        ck.ConvParam(4, 2, 40, 40, 3, (32, 32, 32), 2, 1, 1, 1),
        ck.ConvParam(1, 64, 512, 64, 12, (120, 120), 12),
        ck.ConvParam(1, 256, 512, 512, 5, (4, 4), 1, 1, 2, 2),
    ],
)
def test_aligned_half_precision_is_never_packed(param):
    x, w, dy = (
        laid_out(np.zeros(shape, "f2"), "contiguous")
        for shape in (param.input_shape(), param.weight_shape(), param.output_shape())
    )
    for call in (ck.grouped_conv, x, w), (ck.grouped_conv_bwd_data, dy, w), (ck.grouped_conv_bwd_weight, x, dy):
        kernels = {step.kernel.name for step in schedule(*call, param).steps}
        assert "pack" not in kernels
