"""The Hopper kernel's convolutions past the plain forward one: both gradients, groups and boundaries."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan.hopper import Hopper, HopperFamily
from ckarray._plan.planner import InPasses
from ckarray._plan.target import H100
from tests.support import assert_equal, check, laid_out, random
from tests.support.families import forced, matching, problem_of, schedule

SMALL = {"tile_rows": 64, "cluster": 1}
FIRST = {"layout": "channels_first"}


def data(shape, dtype, seed=0):
    return laid_out(random(shape, dtype, seed), "contiguous")


def arrays(x_shape, w_shape, dtype, options):
    """x, w and dy."""
    placement = {name: options[name] for name in options.keys() & {"stride", "padding", "dilation", "groups", "layout"}}
    y_shape = ck.ConvParam.from_shapes(x_shape, w_shape, **placement).output_shape(
        options.get("layout", "channels_last")
    )
    return data(x_shape, dtype), data(w_shape, dtype, 1), data(y_shape, dtype, 2)


def weight_gradient(box_channels, **fields):
    return forced(ck.grouped_conv_bwd_weight, Hopper, box_channels=box_channels, **fields)


GRADIENTS = [
    ("float16", 64, (3, 13, 11, 128), (72, 3, 3, 128), {"padding": 1, "stride": (2, 1), "k_batch": 3}),
    ("float16", 32, (2, 90, 24), (16, 5, 24), {"padding": [(4, 1)], "dilation": 2, "stride": 3, "k_batch": 1}),
    ("bfloat16", 16, (2, 9, 7, 8, 48), (96, 2, 3, 2, 16), {"groups": 3, "padding": (0, 1, 2), "k_batch": 1}),
    ("float16", 32, (2, 40, 9, 11), (24, 20, 3, 3), {"groups": 2, "padding": 1, "boundary": "reflect", **FIRST}),
    ("float32", 32, (2, 9, 10, 32), (32, 3, 3, 32), {"padding": 1, "k_batch": 2}),
    ("float32", 16, (3, 24, 9, 11), (20, 12, 3, 2), {"groups": 2, "stride": (1, 2), "k_batch": 1, **FIRST}),
    ("float32", 8, (2, 70, 8), (16, 7, 8), {"padding": 3, "k_batch": 1}),
    ("float16", 32, (40, 4, 4, 32), (16, 3, 3, 32), {"k_batch": 1}),  # dy has fewer pixels than the filter has taps
    ("float32", 16, (70, 3, 2, 16), (16, 3, 2, 16), {"k_batch": 1}),
]


@pytest.mark.parametrize(("dtype", "box", "x_shape", "w_shape", "options"), GRADIENTS)
def test_weight_gradient(hopper_card, dtype, box, x_shape, w_shape, options):
    x, _, dy = arrays(x_shape, w_shape, dtype, options)
    check(hopper_card, weight_gradient(box, **SMALL), x, dy, weight_shape=w_shape, **options)


RESIDUES = [
    ("float16", (3, 13, 12, 64), (64, 3, 3, 64), {"stride": 2, "padding": 1}),
    ("float16", (2, 50, 48), (48, 2, 24), {"stride": 3, "groups": 2}),
    ("float32", (2, 16, 7, 8, 9), (40, 16, 3, 3, 3), {"stride": 2, "padding": 1, **FIRST}),
    ("complex64", (2, 30, 8), (32, 4, 8), {"stride": 2}),
]


@pytest.mark.parametrize(("dtype", "x_shape", "w_shape", "options"), RESIDUES)
def test_residues_share_a_launch(hopper_card, dtype, x_shape, w_shape, options):
    _, w, dy = arrays(x_shape, w_shape, dtype, options)
    check(hopper_card, forced(ck.grouped_conv_bwd_data, Hopper, **SMALL), dy, w, input_shape=x_shape, **options)


@pytest.mark.parametrize(
    ("dtype", "x_shape", "w_shape", "options"),
    [
        ("float16", (2, 9, 10, 72), (48, 3, 3, 24), {"groups": 3, "padding": 1}),
        (
            "float16",
            (2, 9, 10, 20),
            (16, 3, 4, 20),
            {"padding": (1, 12), "boundary": ("constant", "wrap"), "stride": 2},
        ),
        ("float32", (2, 24, 9, 10), (32, 12, 3, 3), {"groups": 2, "padding": 2, "boundary": "mirror", **FIRST}),
    ],
)
def test_any_groups_and_boundaries(hopper_card, dtype, x_shape, w_shape, options):
    x, w, _ = arrays(x_shape, w_shape, dtype, options)
    check(hopper_card, forced(ck.grouped_conv, Hopper, **SMALL), x, w, **options)


SHARED_TILES = [
    ("float16", (3, 9, 13, 128), (64, 3, 3, 128), {"padding": 1, "stride": (2, 1)}),
    ("float16", (2, 4, 5, 21, 64), (32, 2, 1, 5, 32), {"groups": 2, "padding": [0, 0, (1, 6)], "dilation": 2}),
    ("bfloat16", (3, 50, 16), (20, 7, 16), {"padding": [(9, 0)]}),
    ("float32", (2, 24, 9, 10), (32, 12, 3, 3), {"groups": 2, "padding": 1, **FIRST}),
    ("int8", (3, 50, 64), (32, 3, 64), {"padding": 1}),
]


@pytest.mark.parametrize(("dtype", "x_shape", "w_shape", "options"), SHARED_TILES)
def test_a_row_of_taps_shares_a_tile(hopper_card, dtype, x_shape, w_shape, options):
    x, w, _ = arrays(x_shape, w_shape, dtype, options)
    stage_taps = w_shape[-1 if "layout" in options else -2]
    check(hopper_card, forced(ck.grouped_conv, Hopper, stage_taps=stage_taps, **SMALL), x, w, **options)


def test_channels_first_results_go_through_the_epilogue(hopper_card):
    dtype = "float16"
    x, w, residual = arrays((3, 16, 9, 7), (44, 16, 3, 3), dtype, {"padding": 1, **FIRST})
    conv = forced(ck.grouped_conv, Hopper, tile_rows=128, tile_columns=64, cluster=1, stage_taps=3)
    fused = {"ds": [residual, data((44, 1, 1), dtype)], "epilogue": lambda acc, r, b: ep.relu(acc + b) + r}
    check(hopper_card, conv, x, w, padding=1, **fused, **FIRST)


@pytest.mark.parametrize(
    ("dtype", "box", "x_shape", "w_shape", "options"), [GRADIENTS[2], GRADIENTS[5]], ids=["bfloat16", "float32"]
)
def test_an_infinity_reaches_only_its_own_weights(hopper_card, dtype, box, x_shape, w_shape, options):
    x, _, dy = arrays(x_shape, w_shape, dtype, options)
    x[(1,) + (0,) * (x.ndim - 1)] = np.inf  # next to the first image's last K tile
    found = check(hopper_card, weight_gradient(box, **SMALL), x, dy, weight_shape=w_shape, **options)
    assert 0 < np.isinf(found).sum() == (~np.isfinite(found)).sum()


def test_an_infinity_survives_the_splits_of_a_gradient(hopper_card):
    dtype, box, x_shape, w_shape, options = GRADIENTS[4]
    x, _, dy = arrays(x_shape, w_shape, dtype, options)
    x[1, 7, 2, 5] = np.inf
    assert np.isinf(check(hopper_card, weight_gradient(box, **SMALL), x, dy, weight_shape=w_shape, **options)).any()


def test_an_infinity_reaches_each_residue(hopper_card):
    dtype, x_shape, w_shape, options = RESIDUES[2]
    _, w, dy = arrays(x_shape, w_shape, dtype, options)
    dy[1, 3, 2, 2, 2] = np.inf
    found = check(hopper_card, forced(ck.grouped_conv_bwd_data, Hopper, **SMALL), dy, w, input_shape=x_shape, **options)
    assert np.isinf(found).sum() == 27 * 16


@pytest.mark.parametrize(
    ("dtype", "x_shape", "w_shape", "options"), [SHARED_TILES[0], SHARED_TILES[3]], ids=["float16", "float32"]
)
def test_an_infinity_does_not_slide_into_the_next_row_or_group(hopper_card, dtype, x_shape, w_shape, options):
    x, w, _ = arrays(x_shape, w_shape, dtype, options)
    x[(0, 12, 0, 0) if "layout" in options else (1, 4, 0, 0)] = np.inf
    found = check(hopper_card, forced(ck.grouped_conv, Hopper, stage_taps=3, **SMALL), x, w, **options)
    assert 0 < np.isinf(found).sum() == (~np.isfinite(found)).sum()


def test_delta_filters_are_exact_in_each_direction(hopper_card):
    x, order = data((2, 9, 10, 32), "float32"), np.random.default_rng(0).permutation(32)
    w, dy = np.zeros((32, 3, 3, 32), "float32"), np.zeros_like(x)
    w[range(32), 1, 1, order], dy[1, 4, 4] = 1, 1
    conv, adjoint = (forced(each, Hopper, **SMALL) for each in (ck.grouped_conv, ck.grouped_conv_bwd_data))
    assert_equal(check(hopper_card, conv, x, w, padding=1, k_batch=1), x[..., order])
    found = check(hopper_card, adjoint, x, w, input_shape=(2, 17, 19, 32), padding=1, stride=2)
    assert_equal(found[:, ::2, ::2, order], x)
    found = check(hopper_card, weight_gradient(32, **SMALL), x, dy, weight_shape=w.shape, padding=1, k_batch=2)
    assert_equal(found, np.broadcast_to(x[1, 3:6, 3:6], w.shape))


@pytest.mark.parametrize(
    ("function", "fields", "stride", "factors", "axes"),
    [
        (ck.grouped_conv, {"stage_taps": 3}, 1, (0, 1), (0, 0)),
        (ck.grouped_conv_bwd_data, {}, 2, (2, 1), (0, 1)),
        (ck.grouped_conv_bwd_weight, {"box_channels": 32}, 1, (0, 2), (1, 1)),
    ],
)
def test_fast_follows_the_magnitude_of_each_image_filter_or_channel(
    hopper_card, function, fields, stride, factors, axes
):
    """Along `axes` the factors span far more than float16's range."""
    options = {"groups": 2, "padding": 1, "stride": stride, "precision": "fast", **FIRST}
    x, w, _ = given = arrays((3, 48, 9, 10), (64, 24, 3, 3), "float32", options)
    options |= {
        ck.grouped_conv_bwd_data: {"input_shape": x.shape},
        ck.grouped_conv_bwd_weight: {"weight_shape": w.shape},
    }.get(function, {})
    operands = [given[each] for each in factors]
    for array, axis in zip(operands, axes, strict=True):
        np.moveaxis(array, axis, -1)[...] *= np.geomspace(1e-12, 1e12, array.shape[axis], dtype="float32")
    operands[0][1, 30, 2, 2] = np.inf
    found = check(hopper_card, forced(function, Hopper, is_scaled=True, **fields, **SMALL), *operands, **options)
    assert np.isinf(found).any()


def test_a_gradient_with_gaps_runs_its_epilogue(hopper_card):
    dtype, box, x_shape, w_shape, options = GRADIENTS[1]
    x, w, dy = arrays(x_shape, w_shape, dtype, options)
    check(hopper_card, weight_gradient(box, **SMALL), x, dy, out=w, store="add", **options)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("groups", "channels"), [(1, 128), (2, 72)])
def test_aligned_half_precision_is_not_copied(stride, groups, channels):
    options = {"stride": stride, "padding": 1, "groups": groups}
    x, w, dy = arrays((32, 28, 28, groups * channels), (groups * channels, 3, 3, channels), "float16", options)
    for function, operands, shape in (
        (ck.grouped_conv, (x, w), {}),
        (ck.grouped_conv_bwd_data, (dy, w), {"input_shape": x.shape}),
        (ck.grouped_conv_bwd_weight, (x, dy), {"weight_shape": w.shape}),
    ):
        config = matching(schedule(function, *operands, **shape, **options).candidates, (Hopper, InPasses), {})[0]
        steps = schedule(function, *operands, config=config, **shape, **options).steps
        assert "pack" not in {step.kernel.name for step in steps}


def test_wide_half_precision_is_copied_for_a_boundary():
    x, w = np.empty((32, 56, 56, 128), "float16"), np.empty((128, 3, 3, 128), "float16")
    steps = schedule(ck.grouped_conv, x, w, padding=1, boundary="reflect").steps
    assert [step.kernel.name for step in steps] == ["pack", "product_hopper"]


def test_another_layers_kernel_is_refused_or_given_a_legal_k_tile():
    """In 3-D, a K tile past a group's 48 channels would read the next group. Five taps do not go in threes."""

    def family(function, *shapes, **options):
        return HopperFamily.of(problem_of(function, *(data(shape, "float16") for shape in shapes), **options), H100)

    others = [
        family(ck.gemm, (40, 256), (256, 512)),
        family(ck.grouped_conv, (2, 20, 20, 64), (64, 3, 3, 64)),
        family(ck.grouped_conv_bwd_weight, (2, 20, 20, 64), (2, 18, 18, 64), weight_shape=(64, 3, 3, 64)),
    ]
    foreign = [config for other in others for config in other.configs()]
    assert all(
        any(getattr(config, name) == value for config in foreign)
        for name, value in [("stage_taps", 3), ("box_channels", 64), ("transposed", True)]
    )
    grouped = family(ck.grouped_conv, (2, 4, 9, 20, 96), (128, 2, 1, 5, 48), groups=2)
    taken = [fit.config for config in foreign for fit in grouped.fits(config)]
    assert {(each.tile_k, each.stage_taps, each.box_channels, each.transposed) for each in taken} == {(16, 1, 0, False)}
