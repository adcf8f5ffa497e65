"""NVIDIA's compiler, through cuda-bindings."""

import functools
from collections.abc import Mapping, Sequence

from cuda.bindings import nvrtc

from .._plan.target import capability
from .driver import UnsupportedCardError, checked

_ARCHITECTURE = "--gpu-architecture="


@functools.cache
def version() -> str:
    _, major, minor = nvrtc.nvrtcVersion()
    return f"NVRTC {major}.{minor}"


@functools.cache
def _capabilities() -> list[int]:
    return checked(nvrtc.nvrtcGetSupportedArchs())


def options(arch: str, planned_as: str) -> list[str]:
    """A card that this release does not know gets the PTX of an older one, and its driver compiles that."""
    older = [known for known in _capabilities() if known <= capability(arch)]
    if not older:
        raise UnsupportedCardError(
            f"this card is {arch}, and {version()} builds only for sm_{min(_capabilities())} and later; "
            "ckarray's cuda12 extra reaches back to sm_50, and NumPy arrays run on the CPU"
        )
    built = arch if max(older) == capability(arch) else f"compute_{max(older)}"
    generation = min(max(older), capability(planned_as or arch)) // 10 * 100
    return [_ARCHITECTURE + built, f"-DCK_ARCH={generation}", "-default-device", "--ptxas-options=-v"]


def build(name: str, source: str, headers: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str]:
    """The code, which is empty after an error, and the log."""
    texts, names = [text.encode() for text in headers.values()], [header.encode() for header in headers]
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), len(headers), texts, names))

    def output(kind: str) -> bytes:
        found = bytes(checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, found))
        return found

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        kind = "PTX" if options[0].startswith(f"{_ARCHITECTURE}compute") else "CUBIN"
        return b"" if failed else output(kind), output("ProgramLog").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
