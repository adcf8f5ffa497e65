"""The real hipRTC builds every family for AMD's cards. No GPU is needed."""

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan.general import General
from ckarray._plan.steps import Launch
from ckarray._plan.target import ARCHITECTURES, Target
from ckarray._runtime import compiler

from .families import matching, schedule
from .test_epilogue import ANALYTIC, ARITHMETIC, EVERYTHING, POWER, choice_among
from .test_every_kernel import launches_for

pytestmark = pytest.mark.usefixtures("hiprtc_library")

AMD = [arch for arch in ARCHITECTURES if arch.startswith("gfx")]


def noted(code, key):
    """The last count with this key in the code object's metadata, which is MessagePack."""
    _, value = code.rsplit(key.encode(), 1)
    return value[0] if value[0] < 0x80 else int.from_bytes(value[1 : 1 + 2 ** (value[0] - 0xCC)])


def assert_builds_cleanly(launch, arch):
    """With no warning and no scratch memory, and so that the card would launch it."""
    code, log = compiler.build(launch.kernel, arch)
    assert not log, log
    assert noted(code, ".private_segment_fixed_size") == 0, f"{launch.kernel.name}: {launch.summary}"
    assert noted(code, ".wavefront_size") == ARCHITECTURES[arch].lanes
    assert noted(code, ".max_flat_workgroup_size") >= launch.threads
    assert noted(code, ".group_segment_fixed_size") + launch.shared_bytes <= 64 << 10


@pytest.mark.parametrize("arch", AMD)
def test_every_kernel_builds(arch):
    found = {launch.kernel: launch for launch in launches_for(Target.of(arch, processors=104))}
    assert len({kernel.name for kernel in found}) >= 18
    for launch in found.values():
        assert_builds_cleanly(launch, arch)


def test_scratch_memory_is_noticed(monkeypatch):
    (launch,) = launches_for(Target.of("gfx90a", processors=104), ["pool of runs"])
    monkeypatch.setattr(compiler, "OPTIONS", [*compiler.OPTIONS, "-O0"])
    with pytest.raises(AssertionError, match="pool_run"):
        assert_builds_cleanly(launch, "gfx90a")


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_the_whole_vocabulary_builds(dtype):
    """The emulator supplies its own math functions, so only this shows that HIP has them."""
    cases = ARITHMETIC | ANALYTIC | POWER if "complex" in dtype else EVERYTHING
    x, target = np.zeros((8, 8), dtype), Target.of("gfx1100", processors=48)
    options = {"ds": [x.real.astype("int8"), x, x], "epilogue": choice_among(cases), "target": target}
    config = matching(schedule(ck.gemm, x, x, **options).candidates, General, {})[-1]
    (launch,) = [step for step in schedule(ck.gemm, x, x, config=config, **options).steps if isinstance(step, Launch)]
    assert not compiler.build(launch.kernel, target.arch).log


@pytest.mark.parametrize("arch", ["gfx906:sramecc-:xnack-", "gfx1030"])
def test_an_unlisted_card_gets_kernels_that_build(arch):
    x = np.zeros((512, 512), "float16")
    (launch,) = schedule(ck.gemm, x, x, k_batch=1, target=Target.of(arch.partition(":")[0], processors=60)).steps
    assert f"amdgcn-amd-amdhsa--{arch}".encode() in compiler.build(launch.kernel, arch).code


def test_an_error_brings_the_log():
    (launch,) = launches_for(Target.of("gfx90a", processors=104), ["pool of runs"])
    with pytest.raises(RuntimeError, match=r"(?s)hipRTC \d+\.\d+.* could not build pool_run for gfx90a.*planted"):
        compiler.build(launch.kernel._replace(config="#error planted"), "gfx90a")
