"""The table of architectures, and planning as an older one."""

import pytest

from ckarray._plan.target import H100, Target

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("arch", "kibibytes"), [("sm_75", 64), ("sm_80", 163), ("sm_86", 99), ("sm_90", 227)])
def test_planning_as_an_older_card_takes_its_limits_and_keeps_the_processors(arch, kibibytes):
    older = H100.planned_as(arch)
    assert (older.shared_bytes, older.sms) == (kibibytes << 10, 132)
    assert (older.is_hopper, older.has_mma) == (arch == "sm_90", arch != "sm_75")


def test_planning_as_an_older_card_never_adds_shared_memory():
    assert Target.of("sm_120", 170).planned_as("sm_80").shared_bytes == 99 << 10


@pytest.mark.parametrize(
    ("card", "arch"),
    [("sm_90a", "sm_100"), ("sm_100", "sm_90"), ("sm_80", "gfx942"), ("gfx942", "sm_80"), ("sm_80", "80")],
)
def test_a_card_refuses_to_plan_as_one_whose_kernels_it_cannot_run(card, arch):
    with pytest.raises(
        ValueError, match=f"CKARRAY_PLAN_AS is '{arch}.*this {card} card can run the kernels of .*{card}"
    ):
        Target.of(card, 100).planned_as(arch)


@pytest.mark.parametrize("arch", ["sm_61", "sm_72", "sm_75", "gfx906", "gfx908", "gfx90c", "gfx1030", "gfx1201"])
def test_a_card_without_our_matrix_instructions_gets_none(arch):
    target = Target.of(arch, 10)
    assert not target.has_mma
    assert not any(target.peaks[3:])


@pytest.mark.parametrize("arch", ["sm_87", "sm_88", "sm_95", "sm_103", "sm_110", "sm_121", "sm_190"])
def test_an_unlisted_card_from_ampere_on_has_mma_but_no_wgmma(arch):
    target = Target.of(arch, 10)
    assert target.has_mma
    assert not target.is_hopper
