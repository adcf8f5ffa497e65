"""The files that a kernel is compiled from."""

import functools
import re
from pathlib import Path

from .._plan.steps import Kernel

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the kernels inside the package; a checkout has them beside it.
SOURCE_DIR = _PACKAGE / "cuda_src" if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent / "cuda_src"

_CONFIG = "generated/config.cuh"
_INCLUDE = re.compile(r'#include "(.+?)"')


@functools.cache
def _read(name: str) -> str:
    return (SOURCE_DIR / name).read_text("utf-8")


def source(kernel: Kernel) -> str:
    """With a check of where the planner puts each of its arguments."""
    checks = (
        f"CK_ARGUMENT_AT({path}, {offset});\n" if path else f"static_assert(sizeof(Arguments) == {offset});\n"
        for path, offset in kernel.offsets
    )
    return _read(f"kernels/{kernel.name}.cu") + "".join(checks)


def headers(kernel: Kernel, text: str | None = None) -> dict[str, str]:
    """The headers that the kernel's source, or `text` in its place, includes, directly or not, under any `#if`."""
    found: dict[str, str] = {}
    names = _INCLUDE.findall(source(kernel) if text is None else text)
    while names:
        name = names.pop()
        if name not in found:
            found[name] = kernel.config if name == _CONFIG else _read(name)
            names += _INCLUDE.findall(found[name])
    return found
