"""Every family on emulated cards other than Hopper: AMD's source in waves of 64 and 32, and NVIDIA's older limits."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import ckarray as ck
from ckarray._plan.halo_product import HaloProduct
from ckarray._plan.hopper import Hopper
from ckarray._plan.target import ARCHITECTURES, Target
from ckarray._problem.views import View
from tests.emulator import KernelFault
from tests.support.families import schedule
from tests.support.random_layers import check_a_layer
from tests.support.samples import SAMPLES, check_sample, fits_for, like, matrices
from tests.support.tiled import check_matrix

ON_HOPPER = {name for name, (_, family, *_) in SAMPLES.items() if family in (Hopper, HaloProduct)}
BY_MMA = {"bundled", "narrow gradient", "tf32 gradient", "taps by mma", "banded"}
PORTABLE = [name for name in SAMPLES if name not in ON_HOPPER | BY_MMA | {"tiled half"}]


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm_61", "sm_95", "sm_121", "sm_190", "gfx950", "gfx1201"])
def test_a_card_lacks_only_the_families_whose_instructions_it_lacks(arch):
    target = Target.of(arch, sms=80)
    lacking = {name for name in SAMPLES if not fits_for(target, name)} - {"tiled half"}
    assert lacking == (set() if target.is_hopper else ON_HOPPER if target.has_mma else ON_HOPPER | BY_MMA)


@pytest.mark.parametrize("name", PORTABLE)
def test_sample_in_waves_of_64(emulate, name):
    check_sample(emulate("gfx942"), name)


@pytest.mark.parametrize("name", PORTABLE)
@pytest.mark.sampled(12)
def test_sample_in_waves_of_32(emulate, name):
    check_sample(emulate("gfx1100"), name)


@pytest.mark.parametrize("arch", ["sm_87", "sm_103", "sm_110", "sm_121", "gfx950"])
def test_an_unlisted_card_multiplies_on_its_matrix_units(emulate, arch):
    card, operands = emulate(arch), matrices(72, 40, 136, "float16")
    (launch,) = schedule(ck.gemm, like((512, 512)), like((512, 512)), k_batch=1, target=card.target).steps
    assert ("Mfma<" if card.target.is_amd else "MmaHalf<") in launch.kernel.config
    check_matrix(card, ck.gemm, *operands, k_batch=1)


@pytest.mark.filterwarnings("ignore:an FFT would")  # than a config that was drawn
@pytest.mark.parametrize(("seed", "arch"), list(enumerate(["gfx90a", "sm_75", "sm_80", "sm_86", "sm_61"] * 4, 1000)))
@pytest.mark.sampled(10)
def test_a_random_layer(emulate, monkeypatch, seed, arch):
    check_a_layer(emulate(arch), monkeypatch, seed)


@pytest.mark.parametrize(
    ("dtype", "right", "wrong"),
    [
        ("float64", "Digits<Along<16>, Down<4>>, Digits<Down<4, 4>>", "Digits<Along<16>, Down<4, 4>>, Digits<Down<4>>"),
        ("float32", "float, MfmaAccumulators>", "float, Layout<Digits<Along<16>, Down<4>>, Digits<Down<4, 4>>>>"),
        (
            "float16",
            "Digits<Down<16>, Along<4, 4>>, Digits<Along<4>>",
            "Digits<Along<4, 4>, Down<16>>, Digits<Along<4>>",
        ),
    ],
    ids=["float32's sums in float64", "float64's sums in float32", "NVIDIA's order of lanes"],
)
def test_a_wrong_fragment_layout_gives_wrong_products(emulate, plant, dtype, right, wrong):
    operands = matrices(72, 40, 136, dtype)
    check_matrix(emulate("gfx90a"), ck.gemm, *operands, k_batch=1)
    plant("arch/amd_matrix.cuh", right, wrong)
    with pytest.raises(AssertionError, match="elements are wrong"):
        check_matrix(emulate("gfx90a"), ck.gemm, *operands, k_batch=1)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_grids_stay_within_hips_32_bits(arch):
    def huge(*shape, dtype="float16"):
        return as_strided(like(8, dtype), shape, View.contiguous(0, np.dtype(dtype), shape).strides)

    square = huge(1 << 18, 1 << 18)
    for *call, options in (
        (ck.gemm, huge(1 << 19, 64), huge(64, 1 << 19), {}),
        (ck.correlate, square, huge(3, 3), {}),
        (ck.pool, square, 2, {}),
        (ck.pool, huge(15 * 10**6, 18, 514, dtype="float32"), (1, 3, 3), {"stride": 1}),
        (ck.grouped_conv, huge(1 << 18, 64, 64, 64), huge(64, 3, 3, 1), {"groups": 64}),
    ):
        options["target"] = Target.of(arch, sms=304)
        for config in schedule(*call, **options).candidates:
            assert all(
                step.blocks * step.threads < 1 << 32 for step in schedule(*call, config=config, **options).steps
            ), config


def test_the_emulator_has_each_cards_lanes(emulate, plant):
    """Lanes 32 and up skip a meeting of their warp, which only a wave of 64 waits for."""
    entry = "pool_run(CK_ARGUMENTS Arguments arguments) {"
    plant("kernels/pool_run.cu", entry, f"{entry} if (threadIdx.x < 32) sync_warp();")
    check_sample(emulate("gfx1100"), "pool of runs")
    with pytest.raises(KernelFault, match="deadlock"):
        check_sample(emulate("gfx942"), "pool of runs")
