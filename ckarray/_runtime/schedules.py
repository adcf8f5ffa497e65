"""The planner's answers on disk. Loading the planner and running it take far longer than loading a kernel."""

import functools
import hashlib
import pickle
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from .._plan.steps import Schedule
from .._plan.target import Target
from .._problem.problems import Problem
from . import cache

if TYPE_CHECKING:
    from .._plan.family import Config

_SLOTS = 1024  # a problem's key picks one of so many files, so nothing need be evicted
_MOST_BYTES = 64 << 10  # of one
_PLANNER_FOLDERS = ("_plan", "_problem", "epilogue")

_last_needed_search = True


@functools.cache
def _planner() -> ModuleType:
    from .._plan import planner

    return planner


def planned(problem: Problem, target: Target, config: "Config | None" = None) -> Schedule:
    return _planner().schedule(problem, target, config)


def recalled(problem: Problem, target: Target) -> Schedule:
    """What `planned` gives, from the cache if it is there. The cache returns only what this user wrote.

    With no search, planning is quicker than the disk. So only an answer that took one is written, and after one that
    took none the next is not looked for: its size is most likely new too.
    """
    global _last_needed_search
    if _last_needed_search:
        key, path = _entry(problem, target)
        if (content := cache.read(path)) and content.startswith(key):
            return pickle.loads(content.removeprefix(key))
    search = _planner().search
    searches = search.count()
    schedule = planned(problem, target)
    if _last_needed_search := search.count() > searches:
        key, path = _entry(problem, target)
        if len(content := key + pickle.dumps(schedule)) <= _MOST_BYTES:
            cache.keep(path, content)
    return schedule


def _entry(problem: Problem, target: Target) -> tuple[bytes, Path]:
    key = hashlib.sha256(repr((problem, target, _planner_version())).encode()).digest()
    return key, cache.cache_dir() / f"{cache.user_id()}-{int.from_bytes(key) % _SLOTS}.schedule"


@functools.cache
def _planner_version() -> str:
    """By the sources' text, since some installers and container images do not keep a file's time."""
    package = Path(__file__).parents[1]
    paths = sorted(path for folder in _PLANNER_FOLDERS for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, paths))).hexdigest()
