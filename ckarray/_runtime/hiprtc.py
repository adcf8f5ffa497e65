"""AMD's compiler, through ctypes."""

import ctypes
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

LIBRARY = "libhiprtc.so.7"  # as CuPy's ROCm wheel finds it


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"hiprtc{function}")(*arguments):
        raise RuntimeError(f"hiprtc{function} failed with status {status}")


@functools.cache
def version() -> str:
    """From the name of the library's file, since hiprtcVersion gives 9.0 whatever the release."""
    place = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with that name
    ctypes.CDLL(None).dladdr(_library().hiprtcVersion, place)
    return f"hipRTC {Path(os.fsdecode(place[0] or LIBRARY)).resolve().name.partition('.so.')[2]}"


def options(arch: str, planned_as: str) -> list[str]:
    """`arch` may name features, as in gfx90a:sramecc+:xnack-."""
    return [f"--offload-arch={arch}"]


def _strings(texts: Collection[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def build(name: str, source: str, headers: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str]:
    """The code, which is empty after an error, and the log."""
    program = ctypes.c_void_p()
    included = len(headers), _strings(headers.values()), _strings(headers.keys())
    _call("CreateProgram", ctypes.byref(program), source.encode(), name.encode(), *included)

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        _call(f"Get{kind}Size", program, ctypes.byref(size))
        found = ctypes.create_string_buffer(size.value)
        if size.value:  # it refuses to give an empty log
            _call(f"Get{kind}", program, found)
        return found.raw

    try:
        failed = _library().hiprtcCompileProgram(program, len(options), _strings(options))
        return b"" if failed else output("Code"), output("ProgramLog").decode()
    finally:
        _library().hiprtcDestroyProgram(ctypes.byref(program))
