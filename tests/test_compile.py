"""The real compiler builds every family. No GPU is needed."""

import re
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan.hopper import Hopper
from ckarray._plan.steps import Launch
from ckarray._plan.target import H100
from ckarray._runtime import compiler

from .families import schedule
from .test_every_kernel import kernels_for

pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is missing: install the compile extra")


def like(shape, dtype="float16"):
    """An aligned array that takes no memory, since nothing touches it."""
    raw = np.empty(np.prod(shape) * np.dtype(dtype).itemsize + 16, "u1")
    return raw[-raw.ctypes.data % 16 :][: raw.size - 16].view(dtype).reshape(shape)


def kernels(*args, **options):
    return [step.kernel for step in schedule(*args, **options).steps if isinstance(step, Launch)]


def assert_builds_cleanly(kernel, arch):
    log = compiler.build(kernel, arch).log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    assert "warning" not in log.lower(), log
    assert "Performance Loss" not in log, log  # ptxas has serialised the wgmmas


FUSED = {"ds": [like(512), like((512, 512)), 0.5], "epilogue": lambda acc, b, r, s: ep.gelu_tanh(acc + b) * s + r}
TILES = [
    pytest.param(dtype, config, id=f"{dtype}-{config.tile_rows}x{config.tile_columns}{'-ping-pong' * config.ping_pong}")
    for dtype in ("float16", "float32", "float8_e4m3fn")
    for config in schedule(ck.gemm, like((512, 512), dtype), like((512, 512), dtype).T, k_batch=1).candidates
    if isinstance(config, Hopper) and config.cluster == 2 and config.tile_rows * config.tile_columns >= 128 * 128
]


@pytest.mark.parametrize(("dtype", "config"), TILES)
def test_no_large_hopper_tile_spills(dtype, config):
    a = like((512, 512), dtype)
    for kernel in kernels(ck.gemm, a, a.T, config=config, k_batch=1, **FUSED):
        assert_builds_cleanly(kernel, "sm_90a")


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_no_im2col_rank_spills(rank):
    x, w = like((8, *[32] * rank, 64), "bfloat16"), like((256, *[3] * rank, 64), "bfloat16")
    (kernel,) = kernels(ck.grouped_conv, x, w, padding=1, k_batch=1)
    assert kernel.name == "product_hopper"
    assert_builds_cleanly(kernel, "sm_90a")


def test_a_wide_dilation_compiles_as_quickly_as_a_narrow_one():
    def seconds(dilation):
        (kernel,) = kernels(ck.correlate, like(10**7, "float32"), like(3, "float32"), dilation=dilation)
        assert kernel.name == "stencil"
        start = time.process_time()
        assert_builds_cleanly(kernel, "sm_90a")
        return time.process_time() - start

    assert seconds(2048) < 5 * seconds(2)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a", "sm_120"])
def test_every_kernel_builds(arch):
    found = kernels_for(replace(H100, arch=arch))
    assert len({kernel.name for kernel in found}) >= 12
    for kernel in found:
        assert_builds_cleanly(kernel, arch)


def test_the_planner_needs_neither_cupy_nor_a_compiler():
    script = "import sys, ckarray._plan.planner; sys.exit(bool({'cupy', 'cuda'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", script], check=True)
