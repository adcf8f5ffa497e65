"""Compiles kernels with NVRTC or hipRTC, which need no GPU. `arch` is a card's own name for its architecture.

CuPy's own route will not do: it cannot ask for sm_90a, always flushes subnormals, and its cache ignores our headers.
"""

from types import ModuleType
from typing import NamedTuple

from .._plan.steps import Kernel
from . import sources

OPTIONS = ["-std=c++17"]


class Binary(NamedTuple):
    code: bytes
    log: str  # NVRTC's has the count of registers and spills


def _backend(arch: str) -> ModuleType:
    """Only the card's own is imported: a machine with AMD's cards has no cuda-bindings."""
    if arch.startswith("gfx"):
        from . import hiprtc

        return hiprtc
    from . import nvrtc

    return nvrtc


def version(arch: str) -> str:
    return _backend(arch).version()


def options(arch: str, planned_as: str = "") -> list[str]:
    """`planned_as` is an older architecture, whose instructions the kernel must keep to."""
    return [*_backend(arch).options(arch, planned_as), *OPTIONS]


def build(kernel: Kernel, arch: str, planned_as: str = "") -> Binary:
    source, headers = sources.source(kernel), sources.headers(kernel)
    code, log = _backend(arch).build(f"{kernel.name}.cu", source, headers, options(arch, planned_as))
    if not code:
        raise RuntimeError(f"{version(arch)} could not build {kernel.name} for {arch}:\n{log}")
    return Binary(code, log)
