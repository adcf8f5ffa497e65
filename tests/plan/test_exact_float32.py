"""Under `precision="auto"` the mma.sync kernels count all 24 bits of each factor, in every direction."""

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan import planner
from ckarray._plan.bundled import BundledFamily
from ckarray._plan.narrow_gradient import NarrowGradientFamily
from ckarray._plan.tiled import TiledFamily
from ckarray._plan.tiled.engines import engines_for
from tests.support import assert_equal, laid_out

LAYER = ck.ConvParam(2, 1, 8, 8, 3, (10, 10))
X, W, Y = LAYER.input_shape(), LAYER.weight_shape(), LAYER.output_shape()
SHAPES = {"grouped_conv": (X, W), "grouped_conv_bwd_data": (Y, W), "grouped_conv_bwd_weight": (X, Y)}
KERNELS = {BundledFamily: "product_bundled", NarrowGradientFamily: "narrow_gradient", TiledFamily: "product_tiled"}
DEPTH = 72  # about, in each direction


@pytest.mark.parametrize(
    ("family", "name", "arch"),
    [
        (BundledFamily, "grouped_conv", "sm_90a"),
        (BundledFamily, "grouped_conv_bwd_data", "sm_80"),
        (NarrowGradientFamily, "grouped_conv_bwd_weight", "sm_90a"),
        (NarrowGradientFamily, "grouped_conv_bwd_weight", "sm_80"),
        *((TiledFamily, name, "sm_80") for name in SHAPES),
    ],
)
def test_powers_of_two_and_whole_numbers_give_exact_sums(device, emulate, monkeypatch, family, name, arch):
    card = emulate(arch) if device.name == "emulator" else device
    if not card.target.has_mma or (family is TiledFamily and card.target.is_hopper):
        pytest.skip("the family slices nothing on this card: set CKARRAY_PLAN_AS=sm_80")
    monkeypatch.setattr(planner, "FAMILIES", (family, planner.Passes))
    monkeypatch.setattr("ckarray._plan.tiled.engines_for", lambda *given: engines_for(*given)[:1])
    function, reference, rng = getattr(ck, name), getattr(ck.reference, name), np.random.default_rng(0)

    def assert_exact(a, b, where):
        operands = [card.put(laid_out(each.astype("float32"), "contiguous")) for each in (a, b)]
        plan = ck.plan(function, *operands, LAYER)
        assert KERNELS[family] in plan.kernels
        assert where.mean() > 0.1
        assert_equal(card.get(plan(*operands))[where], reference(a, b, LAYER)[where])

    def whole(shape, bits):
        return rng.integers(-(2**bits), 2**bits, shape).astype(float)

    def sparse(values):
        return values * (rng.random(values.shape) < 1 / DEPTH)

    # A sum of one term is what a permutation or a delta filter makes. Either operand may be the power of two.
    for order in 1, -1:
        dense_shape, sparse_shape = SHAPES[name][::order]
        dense = np.ldexp(whole(dense_shape, 24), rng.integers(-70, 40, dense_shape))
        powers = sparse(np.ldexp(rng.choice([-1.0, 1.0], sparse_shape), rng.integers(-30, 30, sparse_shape)))
        terms = reference(*(np.ones(dense_shape), 1.0 * (powers != 0))[::order], LAYER)
        assert_exact(*(dense, powers)[::order], terms == 1)
    for bits in 4, 11, 19:
        a, b = whole(SHAPES[name][0], bits), sparse(whole(SHAPES[name][1], 23 - bits))
        magnitudes = reference(abs(a), abs(b), LAYER)
        assert_exact(a, b, (magnitudes > 0) & (magnitudes < 2**23))
