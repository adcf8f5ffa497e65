"""What the tests ask of a compiled kernel."""

import re

import pytest

from ckarray._plan.steps import Kernel
from ckarray._runtime import compiler
from tests.support.requirements import pinned_nvrtc


def assert_builds_cleanly(kernel: Kernel, arch: str) -> None:
    """Releases differ in where they spill, so only the pinned one is held to none."""
    pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is missing: install the compile extra")
    log = compiler.build(kernel, arch).log
    assert "warning" not in log.lower(), log
    assert "Performance Loss" not in log, log  # ptxas has serialised the wgmmas, as in C7515
    if compiler.version(arch) == pinned_nvrtc():
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


def noted(code, key):
    """The last count with this key in the code object's metadata, which is MessagePack."""
    _, value = code.rsplit(key.encode(), 1)
    return value[0] if value[0] < 0x80 else int.from_bytes(value[1 : 1 + 2 ** (value[0] - 0xCC)])
