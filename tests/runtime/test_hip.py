"""The real hipRTC builds every family for AMD's cards. No GPU is needed."""

import contextlib
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan.general import General
from ckarray._plan.steps import Launch
from ckarray._plan.target import ARCHITECTURES, Target
from ckarray._runtime import compiler, hiprtc, sources
from tests.support.builds import noted
from tests.support.epilogues import ANALYTIC, ARITHMETIC, EVERYTHING, POWER, choice_among
from tests.support.families import matching, schedule
from tests.support.samples import large_launches, launches_for, like, share_for

pytestmark = pytest.mark.usefixtures("hiprtc_library")

AMD = [arch for arch in ARCHITECTURES if arch.startswith("gfx")]


def assembly(kernel, arch):
    inputs = kernel.name, sources.source(kernel), sources.headers(kernel), [*compiler.options(arch), "--save-temps"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        hiprtc.build(*inputs)
        (path,) = Path().glob("*.s")
        return path.read_text()


def assert_builds_cleanly(launch, arch):
    """With no warning and no scratch memory, and so that the card would launch it."""
    code, log = compiler.build(launch.kernel, arch)
    assert not log, log
    if noted(code, ".private_segment_fixed_size"):  # at times the compiler sets some aside, and then does not use it
        assert not re.findall(r"(?:scratch|buffer)_load", assembly(launch.kernel, arch)), launch.kernel.name
    assert noted(code, ".wavefront_size") == ARCHITECTURES[arch].lanes
    assert noted(code, ".max_flat_workgroup_size") >= launch.threads
    assert noted(code, ".group_segment_fixed_size") + launch.shared_bytes <= 64 << 10


@pytest.mark.parametrize("arch", AMD)
def test_every_kernel_builds(arch):
    target = Target.of(arch, sms=104)
    found = {launch.kernel: launch for launch in share_for(target, AMD) + large_launches(target)}
    assert len({kernel.name for kernel in found}) >= 18
    for launch in found.values():
        assert_builds_cleanly(launch, arch)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_wide_products_take_mfma(arch):
    x = like((512, 512), "bfloat16")
    (launch,) = schedule(ck.gemm, x, x, k_batch=1, target=Target.of(arch, sms=104)).steps
    assert re.search(r"v_mfma_f32_16x16x16_?bf16", assembly(launch.kernel, arch))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_scratch_memory_is_noticed(monkeypatch, arch):
    (launch,) = launches_for(Target.of(arch, sms=104), ["pool of runs"])
    monkeypatch.setattr(compiler, "OPTIONS", [*compiler.OPTIONS, "-O0"])
    with pytest.raises(AssertionError, match="pool_run"):
        assert_builds_cleanly(launch, arch)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_the_whole_vocabulary_builds(dtype):
    """The emulator supplies its own math functions, so only this shows that HIP has them."""
    cases = ARITHMETIC | ANALYTIC | POWER if "complex" in dtype else EVERYTHING
    x, target = np.zeros((8, 8), dtype), Target.of("gfx1100", sms=48)
    options = {"ds": [x.real.astype("int8"), x, x], "epilogue": choice_among(cases), "target": target}
    config = matching(schedule(ck.gemm, x, x, **options).candidates, General, {})[-1]
    (launch,) = [step for step in schedule(ck.gemm, x, x, config=config, **options).steps if isinstance(step, Launch)]
    assert not compiler.build(launch.kernel, target.arch).log


@pytest.mark.parametrize("arch", ["gfx906:sramecc-:xnack-", "gfx1030"])
def test_an_unlisted_card_gets_kernels_that_build(arch):
    x = np.zeros((512, 512), "float16")
    (launch,) = schedule(ck.gemm, x, x, k_batch=1, target=Target.of(arch.partition(":")[0], sms=60)).steps
    assert f"amdgcn-amd-amdhsa--{arch}".encode() in compiler.build(launch.kernel, arch).code


def test_an_error_brings_the_log():
    (launch,) = launches_for(Target.of("gfx90a", sms=104), ["pool of runs"])
    with pytest.raises(RuntimeError, match=r"(?s)hipRTC \d+\.\d+.* could not build pool_run for gfx90a.*planted"):
        compiler.build(launch.kernel._replace(config="#error planted"), "gfx90a")
