"""The runtime on a stand-in for CuPy's ROCm build, in a process of its own. No AMD card has run it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import ckarray as ck
from ckarray.__main__ import main
from tests.support import assert_equal, rocm
from tests.support.samples import check_sample

ROOT = Path(__file__).parents[2]


def on_rocm(work, library):
    """What `work` prints. The process must get by without NVIDIA's packages."""
    script = f"""
import sys
from ckarray._runtime import hiprtc
from tests.runtime import test_rocm
from tests.support import rocm
hiprtc.LIBRARY = {library!r}
rocm.install()
test_rocm.{work.__name__}()
assert not [name for name in sys.modules if name.partition(".")[0] == "cuda"]
"""
    environment = os.environ | {"CKARRAY_PLAN_AS": ""}  # which may be set for a real card
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def calls():
    card = rocm.RocmExecutor()
    for name in ("tiled float64", "skinny", "stencil", "real fft", "complex fft", "vector pool"):
        check_sample(card, name)
    a = card.put(np.ones((40, 40), "float16"))
    assert_equal(card.get(ck.gemm(a, a, out=a)), 40)  # by way of a copy
    assert_equal(card.get(ck.convolve(a[0], [1, 2], "valid")), 120)
    assert "on gfx90a" in str(ck.plan(ck.gemm, a, a))
    print(len(rocm.built))


def one_call():
    a = rocm.RocmExecutor().put(np.ones((40, 40), "float16"))
    ck.plan(ck.gemm, a, a, out=a)
    print(len(rocm.built))


def test_calls_compile_cache_and_launch(hiprtc_library, monkeypatch, tmp_path):
    monkeypatch.setenv("CKARRAY_CACHE_DIR", str(tmp_path))
    assert int(on_rocm(calls, hiprtc_library)) == len([*tmp_path.glob("*.cubin")]) > 10
    assert int(on_rocm(one_call, hiprtc_library)) == 0


def info():
    main(["info", "--json"])


def test_info_describes_the_card_and_says_how_to_check_it(hiprtc_library):
    facts = json.loads(on_rocm(info, hiprtc_library))
    card = [facts[name] for name in ("device", "architecture", "processors", "lanes", "shared_bytes", "planned_as")]
    assert card == ["AMD Instinct MI210", rocm.ARCH, 4, 64, 65536, None]
    assert facts["compiler"].startswith("hipRTC")
    assert "make test" in facts["untested"]


def test_info_without_hiprtc(tmp_path):
    facts = json.loads(on_rocm(info, str(tmp_path / "libhiprtc.so")))
    assert (facts["device"], facts["compiler"]) == ("CPU", None)
    assert "need hipRTC" in facts["no_gpu_because"]
    assert facts["remedy"].startswith("install ROCm")
