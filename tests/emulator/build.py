"""Builds the models and the kernels with the host's g++, and keeps the results on disk."""

import ctypes
import functools
import hashlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from filelock import FileLock

from ckarray._plan.target import Target

_HERE = Path(__file__).resolve().parent
CACHE_DIR = (_HERE.parents[1] / ".pytest_cache" / "d" / "emulator").resolve()  # g++ records paths with links resolved

_CONFIG, _PRELUDE = "generated/config.cuh", "generated/prelude.h"

_COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-I.", "-fno-strict-aliasing", "-ffp-contract=off")
_MODEL_FLAGS = (
    *("-O2", "-Wall", "-fvisibility=hidden", "-fno-semantic-interposition"),
    *("-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-stack-protector"),  # hardening that forbids changing stacks
)
_KERNEL_FLAGS = (
    *("-Og", "-w", "-Wno-psabi", "-fwrapv", "-fno-exceptions", "-fno-math-errno", "-fno-plt", "-fno-stack-protector"),
    "-ftrivial-auto-var-init=pattern",  # an accumulator that is never cleared starts huge
    # Every access calls a check in models/memory.cpp.
    "-fsanitize=kernel-address,alignment,bounds-strict",
    "-fno-sanitize-recover=alignment,bounds-strict",  # a failed check never returns, which g++ compiles faster
    *("--param=asan-instrumentation-with-call-threshold=0", "--param=asan-globals=1", "--param=asan-stack=0"),
)
_LINK_FLAGS = ("-nostdlib", "-fno-use-linker-plugin", "-Wl,--wrap=memcpy", "-lgcc")  # that library converts _Float16
_EXPLAINING_FLAGS = ("-gdwarf-4", "-g1")  # addr2line takes the wrong file from DWARF 5
# A kernel takes ten times as long to build as to run, so g++ skips the passes that only polish its code.
_QUICK_FLAGS = (
    "-fsanitize-undefined-trap-on-error",
    *(f"-fdisable-rtl-{name}" for name in ("cse1", "combine", "postreload", "jump2")),
    *(f"-fdisable-tree-waccess{number}" for number in (1, 2, 3)),
    *("-fno-forward-propagate", "-fno-cprop-registers", "-fno-compare-elim", "-fno-combine-stack-adjustments"),
    *("-fno-split-wide-types", "-fno-dce", "-fno-reorder-blocks", "-fno-shrink-wrap", "-fno-guess-branch-probability"),
    *("-fno-ipa-reference", "-fira-region=one", "--param=ira-max-conflict-table-size=0"),
)


class BuildError(RuntimeError):
    """The host's compiler refused the source."""


@functools.cache
def _read(folder: str) -> dict[str, str]:
    root = _HERE / folder
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in root.rglob("*") if path.is_file()}


@functools.cache
def _compiler_version() -> str:
    return subprocess.run(["g++", "--version"], capture_output=True, text=True, check=True).stdout


@functools.lru_cache(maxsize=512)
def _includes(text: str) -> list[str]:
    return re.findall(r'#\s*include\s*"(.+?)"', text)


def _reached(files: Mapping[str, str], main: str) -> dict[str, str]:
    """`main` and all that it may include, so that a change to any other header rebuilds nothing."""
    reached, names = {}, [main]
    while names:
        name = names.pop()
        if name in files and name not in reached:
            reached[name] = files[name]
            names += _includes(files[name])
    return reached


def _including(names: Iterable[str]) -> str:
    return "".join(f'#include "{name}"\n' for name in sorted(names))


def library(
    files: Mapping[str, str], main: str, flags: Sequence[str] = (), prelude: Callable[[], Path] | None = None
) -> Path:
    """The shared object, or of a header its precompiled form. `prelude` gives that of `_PRELUDE`, if it is needed."""
    files = _reached(files, main)
    command = ["g++", *_COMMON_FLAGS, main, *flags, "-o", "built"]
    key = hashlib.sha256("\0".join(chain([_compiler_version()], command, *sorted(files.items()))).encode()).hexdigest()
    path = CACHE_DIR / (key[:32] + (".gch" if main.endswith(".h") else ".so"))
    if path.exists():
        return path
    CACHE_DIR.mkdir(parents=True, exist_ok=True)
    # The lock only saves a second process the work; it is the rename that keeps a half-written file out of sight.
    with FileLock(path.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=CACHE_DIR) as folder:
        if not path.exists():
            for parent in {name.rpartition("/")[0] for name in files}:
                Path(folder, parent).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                Path(folder, name).write_text(text, "utf-8")
            if prelude:
                Path(folder, f"{_PRELUDE}.gch").symlink_to(prelude())
            result = subprocess.run([*command, f"-fdebug-prefix-map={folder}=."], cwd=folder, capture_output=True)
            if result.returncode:
                raise BuildError(re.sub(r".*note: disable pass.*\n", "", result.stderr.decode(errors="replace")))
            Path(folder, "built").replace(path)
    return path


@functools.cache
def _models_path() -> Path:
    # As one translation unit, which parses the standard headers once.
    unit = _including(name for name in _read("models") if name.endswith(".cpp"))
    return library(_read("include") | _read("models") | {"unit.cpp": unit}, "unit.cpp", _MODEL_FLAGS)


@functools.cache
def models() -> ctypes.PyDLL:
    """The models' library. It has one state for the process, so calls into it keep the GIL."""
    return ctypes.PyDLL(str(_models_path()))


def _common_headers(files: Mapping[str, str], name: str) -> Iterator[str]:
    """Those that the file includes and that are the same for every config."""
    for header in _includes(files[name]):
        yield from _common_headers(files, header) if _CONFIG in _reached(files, header) else [header]


def kernel(name: str, source: str, headers: Mapping[str, str], target: Target, explains: bool = False) -> Path:
    """The shared object of the entry point `name`, with the emulator's headers in place of their namesakes.

    Both builds make the same checks. The one that `explains` is slower to make, and can say which failed, and where.
    """
    files = {**headers, **_read("include"), "kernel.cu": source}
    common = _including({*_common_headers(files, "kernel.cu")})
    files[_PRELUDE] = f'#include "emulator/platform.h"\nnamespace {{\n{common}}}\n'
    card = "-D__HIP__" if target.is_amd else f"-DCK_HAS_PAIRS={int(target.is_hopper)}"
    flags = *_KERNEL_FLAGS, *(_EXPLAINING_FLAGS if explains else _QUICK_FLAGS), card
    prelude = None if explains else functools.partial(library, files, _PRELUDE, flags)
    return library(
        files, "emulator/unit.cpp", (*flags, f"-DCK_ENTRY={name}", *_LINK_FLAGS, str(_models_path())), prelude
    )


def with_source_lines(message: str, path: Path) -> str:
    """Replaces the lines `@offset` of a fault's message by the source locations that they stand for."""

    @functools.cache
    def locations(offset: str) -> str:
        output = subprocess.run(["addr2line", "-i", "-e", path, offset], capture_output=True, text=True).stdout
        found = re.findall(r"^(?:\./)*(\S+:\d+)", output, re.MULTILINE)
        return "".join(f"\n    at {each}" for each in found if not each.startswith(("emulator/", "arch/")))

    return re.sub(r"\n@([0-9a-f]+)", lambda match: locations(match[1]), message)
