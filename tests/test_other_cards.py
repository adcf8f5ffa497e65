"""Every family on emulated cards other than Hopper: AMD's source in waves of 64 and 32, and NVIDIA's older limits."""

import pytest

from ckarray._plan.hopper import Hopper
from ckarray._plan.target import ARCHITECTURES, Target
from ckarray._runtime import sources

from .emulator import KernelFault
from .test_every_family import check_a_layer
from .test_every_kernel import SAMPLES, check_sample, config_for

ON_HOPPER = {name for name, (_, family, *_) in SAMPLES.items() if family is Hopper}
BY_MMA = {"bundled", "narrow gradient", "tf32 gradient", "taps by mma", "banded"}
PORTABLE = [name for name in SAMPLES if name not in ON_HOPPER | BY_MMA | {"tiled half"}]


@pytest.fixture
def plant(monkeypatch):
    """Edits a source file, for this test."""

    def edit(name, old, new):
        read = sources._read
        assert read(name).count(old) == 1
        monkeypatch.setattr(sources, "_read", lambda each: read(each).replace(old, new) if each == name else read(each))

    return edit


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm_61", "sm_190", "gfx1201"])
def test_a_card_lacks_only_the_families_whose_instructions_it_lacks(arch):
    target = Target.of(arch, processors=80)
    lacking = {name for name in SAMPLES if not config_for(target, name)} - {"tiled half"}
    assert lacking == (set() if target.is_hopper else ON_HOPPER if target.has_mma else ON_HOPPER | BY_MMA)


@pytest.mark.parametrize("name", PORTABLE)
@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_sample(emulate, arch, name):
    check_sample(emulate(arch), name)


@pytest.mark.filterwarnings("ignore:an FFT would")  # than a config that was drawn
@pytest.mark.parametrize(("seed", "arch"), list(enumerate(["gfx90a", "sm_75", "sm_80", "sm_86"] * 5, 1000)))
def test_a_random_layer(emulate, monkeypatch, seed, arch):
    check_a_layer(emulate(arch), monkeypatch, seed)


def test_the_emulator_has_each_cards_lanes(emulate, plant):
    """Lanes 32 and up skip a meeting of their warp, which only a wave of 64 waits for."""
    entry = "pool_run(CK_ARGUMENTS Arguments arguments) {"
    plant("kernels/pool_run.cu", entry, f"{entry} if (threadIdx.x < 32) sync_warp();")
    check_sample(emulate("gfx1100"), "pool of runs")
    with pytest.raises(KernelFault, match="deadlock"):
        check_sample(emulate("gfx942"), "pool of runs")
