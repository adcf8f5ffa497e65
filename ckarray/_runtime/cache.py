"""Compiled kernels and schedules on disk, shared by a user's processes with no locks.

An entry is the binary and then a SHA-256 of its name and that binary, so a damaged or renamed one is noticed. A binary
is code, so an entry counts only if nobody else can have written it, whoever can write the folder.
"""

import contextlib
import errno
import hashlib
import os
import re
import tempfile
import time
import warnings
from pathlib import Path

from .._plan.steps import Kernel
from . import compiler, sources

_MAX_BYTES = 256 << 20  # some thousands of kernels
_DRAFT_SECONDS = 600  # a draft that is older has lost its writer
_DIGEST_BYTES = 32
_OUR_NAMES = re.compile(r"(\w+-[0-9a-f]{40}\.cubin|\d+-\d+\.schedule)(?P<draft>\.\w+\.draft)?")

# Windows has neither owners' numbers nor modes, and leaves privacy to the folder's access list.
_POSIX = os.name == "posix"
user_id = os.geteuid if _POSIX else int
_PLAIN_FILE = os.O_NOFOLLOW | os.O_NONBLOCK if _POSIX else 0  # a link is not followed, nor a pipe waited for

_unwritable: set[Path] = set()  # folders that have had their warning


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckarray")
    return Path(os.path.expanduser(os.environ.get("CKARRAY_CACHE_DIR") or default))


def binary(kernel: Kernel, arch: str, planned_as: str = "") -> bytes:
    """The kernel's binary, compiled unless the cache has it."""
    path = cache_dir() / _entry_name(kernel, arch, planned_as)
    code = read(path)
    if code is None:
        code = compiler.build(kernel, arch, planned_as).code
        keep(path, code, making_room=True)
    return code


def keep(path: Path, content: bytes, making_room: bool = False) -> None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if making_room:
            _make_room(path.parent, len(content) + _DIGEST_BYTES)
        _write(path, content)
    except OSError as error:
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            warnings.warn(
                f"ckarray cannot keep its kernels in {path.parent} ({error.strerror}), so each process will "
                "compile them again; set CKARRAY_CACHE_DIR to a folder that it can write",
                RuntimeWarning,
                stacklevel=1,
            )


def _entry_name(kernel: Kernel, arch: str, planned_as: str) -> str:
    toolchain = compiler.options(arch, planned_as), compiler.version(arch)
    inputs = sources.source(kernel), sources.headers(kernel), toolchain, user_id()
    return f"{kernel.name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:40]}.cubin"


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    return not _POSIX or (status.st_uid == user_id() and not status.st_mode & 0o022)


def read(path: Path) -> bytes | None:
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _PLAIN_FILE)) as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            entry = file.read()
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(path)
    except OSError:
        return None
    code = entry[:-_DIGEST_BYTES]
    return code if _digest(path, code) == entry[-_DIGEST_BYTES:] else None


def _write(path: Path, code: bytes) -> None:
    """Other processes see the whole entry or none."""
    descriptor, draft = tempfile.mkstemp(".draft", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            if not _is_private(os.fstat(descriptor)):
                raise PermissionError(errno.EPERM, "its file system does not keep files private")
            file.write(code + _digest(path, code))
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)  # not through a Path, whose random name Python 3.12 would keep for ever


def _make_room(folder: Path, size: int) -> None:
    """Removes abandoned drafts, and the entries used longest ago. Other files in the folder are not ours to touch."""
    entries = []
    for name in filter(None, map(_OUR_NAMES.fullmatch, os.listdir(folder))):
        path = folder / name[0]
        with contextlib.suppress(FileNotFoundError):  # another process was quicker
            status = path.lstat()
            if status.st_uid != user_id():
                continue
            if not name["draft"]:
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif time.time() - status.st_mtime > _DRAFT_SECONDS:
                path.unlink()
    for _, entry_size, path in sorted(entries, reverse=True):
        size += entry_size
        if size > _MAX_BYTES:
            path.unlink(missing_ok=True)
