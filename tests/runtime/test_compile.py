"""The real compiler builds every family. No GPU is needed."""

import os
import subprocess
import sys
import time

import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan.hopper import Hopper
from ckarray._plan.steps import Launch
from ckarray._plan.target import ARCHITECTURES, H100, Target
from ckarray._runtime import compiler, sources
from ckarray._runtime.driver import UnsupportedCardError
from tests.support.builds import assert_builds_cleanly
from tests.support.epilogues import ANALYTIC
from tests.support.families import schedule
from tests.support.requirements import pinned_nvrtc
from tests.support.samples import large_launches, launches_for, like, share_for

nvrtc = pytest.importorskip(
    "ckarray._runtime.nvrtc", exc_type=ImportError, reason="NVRTC is missing: install the compile extra"
)


def kernels(*args, **options):
    return [step.kernel for step in schedule(*args, **options).steps if isinstance(step, Launch)]


FUSED = {"ds": [like(512), like((512, 512)), 0.5], "epilogue": lambda acc, b, r, s: ep.gelu_tanh(acc + b) * s + r}
TILES = [
    pytest.param(dtype, config, id=f"{dtype}-{config.tile_rows}x{config.tile_columns}{'-ping-pong' * config.ping_pong}")
    for dtype in ("float16", "float32", "float8_e4m3fn")
    for config in schedule(ck.gemm, like((512, 512), dtype), like((512, 512), dtype).T, k_batch=1).candidates
    if isinstance(config, Hopper)
    and (config.cluster, config.abreast) == (2, 1)
    and config.tile_rows * config.tile_columns >= 128 * 128
]


@pytest.mark.parametrize(("dtype", "config"), TILES)
@pytest.mark.sampled(16)
def test_no_large_hopper_tile_spills(dtype, config):
    a, b = like((512, 512), dtype), like((512, 512), dtype)
    for kernel in kernels(ck.gemm, a, b.T, config=config, k_batch=1, **FUSED):
        assert_builds_cleanly(kernel, "sm_90a")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_widest_tile_whose_x_threads_copy_does_not_spill(dtype):
    a, b = like((512, 511), dtype), like((511, 512), dtype)
    configs = [c for c in schedule(ck.gemm, a, b, k_batch=1).candidates if getattr(c, "copies_x", False)]
    widest = max(configs, key=lambda config: (config.tile_columns, config.cluster))
    assert_builds_cleanly(kernels(ck.gemm, a, b, config=widest, k_batch=1, **FUSED)[-1], "sm_90a")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.quick
def test_no_im2col_rank_spills(rank):
    x, w = like((8, *[32] * rank, 64), "bfloat16"), like((256, *[3] * rank, 64), "bfloat16")
    (kernel,) = kernels(ck.grouped_conv, x, w, padding=1, k_batch=1)
    assert kernel.name == "product_hopper"
    assert_builds_cleanly(kernel, "sm_90a")


@pytest.mark.parametrize(("dtype", "taps"), [("float64", (9, 13)), ("float64", (11, 5)), ("float32", (7, 13))])
def test_a_dense_filter_that_may_hold_its_taps_does_not_spill(dtype, taps):
    (kernel,) = kernels(ck.correlate, like((5000, 4001), dtype), like(taps, dtype), "same", boundary="nearest")
    assert_builds_cleanly(kernel, "sm_90a")


def every_function(acc):
    for function, _ in ANALYTIC.values():
        acc = function(acc, acc)
    return acc


@pytest.mark.parametrize(
    ("dtype", "epilogue", "ds"),
    [
        ("float16", lambda acc: sum(ep.sin(k * acc) / k for k in (1, 3, 5, 7)), []),
        ("float16", lambda acc, *ds: sum(ds, acc), [like((4096, 4096))] * 16),
        ("complex128", lambda acc: every_function(every_function(acc)), []),
    ],
    ids=["sines", "arrays", "complex functions"],
)
def test_a_heavy_epilogue_makes_little_code(dtype, epilogue, ds):
    """The time to compile follows the code's size, which a busy machine does not change."""
    a = like((4096, 4096), dtype)
    binary = compiler.build(kernels(ck.gemm, a, a, ds=ds, epilogue=epilogue)[-1], "sm_90a")
    assert len(binary.code) < 200_000
    assert "Performance Loss" not in binary.log


def test_a_wide_dilation_compiles_as_quickly_as_a_narrow_one():
    def seconds(dilation):
        (kernel,) = kernels(ck.correlate, like(10**7, "float32"), like(3, "float32"), dilation=dilation)
        assert kernel.name == "stencil"
        start = time.process_time()
        assert_builds_cleanly(kernel, "sm_90a")
        return time.process_time() - start

    assert seconds(2048) < 5 * seconds(2)


@pytest.mark.parametrize("arch", [arch for arch in ARCHITECTURES if arch.startswith("sm_") and arch != "sm_86"])
def test_every_kernel_builds(arch):
    """sm_86 has sm_89's limits and instructions. Large tiles are built on one card for each set of them."""
    target = Target.of(arch, H100.sms)
    large = large_launches(target) if arch in ("sm_75", "sm_80", "sm_120") else []
    samples = share_for(target, ["sm_80", "sm_89", "sm_100", "sm_120"])
    found = {launch.kernel for launch in samples + large}
    assert len({kernel.name for kernel in found}) >= 18
    for kernel in found:
        assert_builds_cleanly(kernel, arch)


@pytest.mark.parametrize("has_wgmma", [True, False], ids=["wgmma", "others"])
def test_the_rest_of_the_samples_build_for_hopper(has_wgmma):
    """Apart from the test above, since `make test-lowest` takes only the wgmmas, which old releases may serialise."""
    rest = {launch.kernel for launch in launches_for(H100)} - {launch.kernel for launch in share_for(H100, [])}
    if not rest:
        pytest.skip("with --every-case the test above builds them all")
    found = [kernel for kernel in rest if ("CK_WGMMA" in kernel.config) == has_wgmma]
    assert found
    for kernel in found:
        assert_builds_cleanly(kernel, "sm_90a")


@pytest.mark.parametrize("arch", ["sm_87", "sm_103", "sm_110", "sm_121"])
def test_an_unlisted_cards_matrix_kernel_builds(arch):
    """As PTX, by a release that is older than the card."""
    (kernel,) = kernels(ck.gemm, like((512, 512)), like((512, 512)), k_batch=1, target=Target.of(arch, 20))
    assert "MmaHalf" in kernel.config
    assert_builds_cleanly(kernel, arch)


def test_a_spill_fails_under_the_pinned_compiler_alone(monkeypatch):
    log = "8 bytes stack frame, 8 bytes spill stores, 4 bytes spill loads"
    monkeypatch.setattr(compiler, "build", lambda *_: compiler.Binary(b"", log))
    monkeypatch.setattr(nvrtc, "version", lambda: "NVRTC 99.0")
    assert_builds_cleanly(None, "sm_80")
    monkeypatch.setattr(nvrtc, "version", pinned_nvrtc)
    with pytest.raises(AssertionError, match="8 bytes spill"):
        assert_builds_cleanly(None, "sm_80")


@pytest.mark.skipif("CKARRAY_TEST_PINNED" not in os.environ, reason="only CI must have the pinned compiler")
def test_ci_has_the_pinned_compiler():
    assert nvrtc.version() == pinned_nvrtc()


def ptx_for(kernel, planned_as):
    """As on an H100, but with a compiler that stops at PTX."""
    options = ["--gpu-architecture=compute_90", *compiler.options("sm_90a", planned_as)[1:]]
    return nvrtc.build(kernel.name, sources.source(kernel), sources.headers(kernel), options)[0].decode()


def test_planning_as_an_older_card_keeps_to_its_instructions():
    (kernel,) = kernels(ck.correlate, like((500, 512), "bfloat16"), like((3, 3), "bfloat16"), "same")
    texts = [ptx_for(kernel, arch) for arch in ("sm_75", "sm_80", "sm_90a")]
    assert [("cp.async" in text, "bf16x2" in text) for text in texts] == [(False, False), (True, False), (True, True)]


@pytest.mark.parametrize(("arch", "known"), [("sm_190", None), ("sm_95", 90), ("sm_100", 90)])
def test_a_card_that_the_compiler_does_not_know_gets_ptx(monkeypatch, arch, known):
    capabilities = [each for each in nvrtc._capabilities() if not known or each <= known]
    monkeypatch.setattr(nvrtc, "_capabilities", lambda: capabilities)
    (kernel,) = kernels(ck.gemm, like((512, 512)), like((512, 512)), k_batch=1, target=Target.of(arch, 100))
    code = compiler.build(kernel, arch).code
    assert f".target sm_{max(capabilities)}\n" in code.decode()
    assert code.endswith(b"\0")  # by which the driver finds its end


def test_a_card_too_old_for_the_compiler_is_told_so():
    (kernel,) = kernels(ck.pool, like(8), 2)
    with pytest.raises(UnsupportedCardError, match=r"sm_35, and NVRTC .* only for sm_\d+ and later.*cuda12"):
        compiler.build(kernel, "sm_35")


def test_the_planner_needs_neither_cupy_nor_a_compiler():
    script = "import sys, ckarray._plan.planner; sys.exit(bool({'cupy', 'cuda'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", script], check=True)
