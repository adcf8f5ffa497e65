"""The mma.sync kernel for the weight gradient of narrow groups and narrow layers."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments
from ckarray._plan.narrow_gradient import NarrowGradient, NarrowGradientFamily, tile
from tests.support import assert_equal, check, laid_out, random
from tests.support.families import forced, matching, schedule


def operands(groups, channels, filters, size, taps, dtype="float16", images=2, boundary="constant", **options):
    """x and dy, and the options of their weight gradient."""
    layout = options.get("layout", "channels_last")
    shapes = (images, *size, groups * channels), (groups * filters, *taps, channels)
    if layout == "channels_first":
        shapes = [(shape[0], shape[-1], *shape[1:-1]) for shape in shapes]
    dy = ck.ConvParam.from_shapes(*shapes, groups=groups, **options).output_shape(layout)
    x, dy = (laid_out(random(shape, dtype), "contiguous") for shape in (shapes[0], dy))
    return x, dy, {"weight_shape": shapes[1], "groups": groups, "boundary": boundary, **options}


def gradient(**fields):
    return forced(ck.grouped_conv_bwd_weight, NarrowGradient, **fields)


@pytest.mark.parametrize(
    ("dtype", "groups", "channels", "filters"),
    [("float32", 11, 4, 4), ("float16", 5, 3, 2), ("float16", 1, 3, 70), ("float32", 2, 40, 24)],
)
def test_group_widths(device, dtype, groups, channels, filters):
    x, dy, options = operands(groups, channels, filters, (19, 23), (3, 2), dtype, padding=[(1, 1), (0, 2)])
    check(device, gradient(), x, dy, **options)


def test_it_takes_a_depthwise_layer_whose_rows_are_odd(device):
    x, dy, options = operands(11, 1, 1, (12, 17), (3, 3), padding=1, layout="channels_first")
    check(device, gradient(merged=8), x, dy, **options)


@pytest.mark.parametrize(("stages", "pixels", "dtype"), [(1, 598, "bfloat16"), (2, 58, "float32")])
def test_a_block_takes_many_k_tiles_and_a_cut_of_the_layer(device, monkeypatch, stages, pixels, dtype):
    config = NarrowGradient(merged=1, channels=8, filters=16, bundles=1, row_warps=2, column_warps=2, stages=stages)
    monkeypatch.setattr(NarrowGradientFamily, "configs", lambda family: [config])
    monkeypatch.setattr(tile, "output_tile", lambda *_: (1, pixels))
    x, dy, options = operands(1, 20, 27, (7 * pixels - 3,), (4,), dtype, padding="causal")
    check(device, gradient(), x, dy, k_batch=2, **options)


@pytest.mark.parametrize(
    ("layout", "boundary"), [("channels_last", ("mirror", "wrap", "reflect")), ("channels_first", "nearest")]
)
def test_three_dimensions_with_strides_dilations_and_boundaries(device, layout, boundary):
    options = {"stride": (2, 1, 3), "dilation": (1, 2, 2), "padding": (5, 2, 1), "layout": layout}
    x, dy, options = operands(3, 8, 12, (4, 7, 19), (2, 3, 3), "bfloat16", 3, boundary, **options)
    check(device, gradient(), x, dy, **options)


@pytest.mark.parametrize("stride", [(1, 1, 1), (2, 3, 1)])
def test_pointwise_axes(device, stride):
    x, dy, options = operands(2, 5, 7, (5, 8, 9), (1, 1, 1), "float32", stride=stride, layout="channels_first")
    check(device, gradient(), x, dy, **options)


@pytest.mark.parametrize(("form", "k_batch"), [("reversed", 1), ("misaligned", None)])
def test_any_view_and_an_epilogue_that_adds_in_place(device, form, k_batch):
    x, dy, options = operands(4, 6, 6, (14, 15), (3, 3), padding=1)
    shape = options["weight_shape"]
    options |= {"ds": [random(shape, "float32")], "epilogue": ep.chain(ep.add, ep.relu), "store": "add"}
    options |= {"out": random(shape, "float16"), "form": form, "k_batch": k_batch}
    check(device, gradient(), laid_out(x, form), laid_out(dy, form), **options)


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    x, dy, options = operands(3, 4, 1, (13, 9), (2, 3), "float32", padding=1)
    x[1, 4, 4, 6] = np.inf
    check(device, gradient(), x, dy, **options)


@pytest.mark.parametrize(("dtype", "holds_slices"), [("float16", False), ("float32", False), ("float32", True)])
def test_an_infinity_reaches_only_its_own_channel_and_taps(device, monkeypatch, dtype, holds_slices):
    monkeypatch.setattr(tile, "output_tile", lambda *_: (1, 9, 12))
    x, dy, options = operands(11, 4, 4, (19, 23), (3, 2), dtype, padding=[(0, 0), (0, 2)])
    x[1, -1, 7, 5] = np.inf  # which a K tile that hangs over the end reads through every row of taps
    x = laid_out(x, "transposed" if holds_slices else "contiguous")
    dw = check(device, gradient(holds_slices=holds_slices), x, dy, **options)
    assert np.isinf(dw[4:8, -1, :, 1]).all()
    assert (~np.isfinite(dw)).sum() == 4 * 2


@pytest.mark.parametrize(
    ("dtype", "layer", "column_taps", "steps"),
    [
        ("float16", (1, 12, 3), 9, {"dilation": (2, 1)}),
        ("float32", (3, 4, 6), 3, {"layout": "channels_first", "boundary": "reflect"}),
        ("float64", (2, 5, 3), 4, {"stride": 2}),
    ],
)
def test_column_taps_shift_dy_and_keep_an_infinity_off_its_zeros(device, monkeypatch, dtype, layer, column_taps, steps):
    config = NarrowGradient(
        1 + (dtype == "float32"),
        *layer[1:],
        1,
        1,
        2,
        2,
        column_taps,
        holds_slices=dtype == "float32",
    )
    monkeypatch.setattr(NarrowGradientFamily, "configs", lambda family: [config])
    x, dy, options = operands(*layer, (15, 18), (3, 3), dtype, padding=[(0, 1), (2, 0)], **steps)
    options |= {"out": random(options["weight_shape"], dtype), "store": "add"}
    check(device, gradient(), x, dy, **options)
    x[0, 0, 0, 0] = x[-1, -1, -1, -1] = np.inf  # corners, which few of the taps reach
    dw = check(device, gradient(), x, dy, **options)
    assert np.isinf(dw).any()


@pytest.mark.parametrize("bits", [0x7F800001, 0x7FFFFFFF, 0x7F7FFFFF])
def test_slices_keep_nan_and_the_largest_float(device, bits):
    x, dy, options = operands(11, 4, 4, (19, 23), (3, 2), "float32", padding=[(1, 1), (0, 2)])
    x[...], dy[...] = 0, 1
    x.view("u4")[1, 9, 9, 0] = bits
    dw = device.get(gradient()(device.put(x), device.put(dy), **options))
    assert_equal(dw[:4, ..., 0], x[1, 9, 9, 0])
    assert np.count_nonzero(dw) == 4 * 6


def test_float32_keeps_its_low_bits_and_ieee_keeps_off_the_tensor_cores(device):
    x, dy, options = operands(11, 4, 4, (19, 23), (3, 2), "float32", padding=[(1, 1), (0, 2)])
    x[...], dy[...] = 1 + 2**-12, 0
    dy[1, 9, 9] = 1
    assert_equal(device.get(gradient()(device.put(x), device.put(dy), **options)), 1 + 2**-12)
    candidates = schedule(ck.grouped_conv_bwd_weight, x, dy, precision="ieee", **options).candidates
    assert not matching(candidates, NarrowGradient, {})


def test_the_planner_chooses_it_for_narrow_groups():
    x = np.empty((64, 56, 56, 128), "float16")
    steps = schedule(ck.grouped_conv_bwd_weight, x, x, weight_shape=(128, 3, 3, 8), groups=16, padding=1).steps
    assert [step.kernel.name for step in steps] == ["narrow_gradient", "reduce_splits"]


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_the_same_bits_every_time(device):
    x, dy, options = operands(2, 12, 12, (90, 90), (3, 3), "float32", images=16)
    x, dy = device.put(x), device.put(dy)
    assert len({device.get(gradient()(x, dy, **options)).tobytes() for _ in range(10)}) == 1
