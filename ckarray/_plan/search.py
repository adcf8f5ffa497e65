"""The one search among the families' kernels, and its one cache.

Scoring every kernel takes tens of milliseconds. So that is done once for a whole range of sizes, on a stand-in, and a
new size fits only the kernels that did well there. The choice depends on the problem and the target alone.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._problem.problems import Problem
from .family import Config, Family, Fit
from .stand_ins import at_standard_sizes, stand_in
from .target import Target

Families = tuple[type[Family], ...]

_FITS_PER_SIZE = 16  # after so many, no further kernel of the shortlist is tried
_SHORTLIST_SLOWNESS = 2  # against the best, on the stand-in
# How far behind the best a kernel that other sizes use too may be, before a size compiles one of its own.
_SHARED_SLOWNESS, _SHARED_SPARE_CYCLES = 1.2, 4000


class Scored(NamedTuple):
    cycles: float
    family: type[Family]
    fit: Fit


class _Listed(NamedTuple):
    family: type[Family]
    config: Config
    is_shared: bool  # it is the layer's best at a standard size


def ranked(families: Families, problem: Problem, target: Target) -> list[Scored]:
    """Every fit of every kernel, the best first."""
    takers = filter(None, (family.of(problem, target) for family in families))
    found = (Scored(fit.cycles(), type(family), fit) for family in takers for fit in family.every_fit())
    return sorted(found, key=_cycles)


def best(families: Families, problem: Problem, target: Target) -> Scored | None:
    """`None` if no family takes the problem."""
    shortlist = _shortlist(families, stand_in(problem), target)
    found = _fitted(shortlist, problem, target, _FITS_PER_SIZE) or ranked(families, problem, target)[:1]
    return _preferred(found, shortlist) if found else None


def count() -> int:
    """Of the searches that this process has run."""
    return _shortlist.cache_info().misses


def refitted(scored: Scored, problem: Problem, target: Target) -> Scored | None:
    """The same kernel on another problem, if it is legal there."""
    return min(_fitted([_Listed(scored.family, scored.fit.config, False)], problem, target), key=_cycles, default=None)


def is_near(shared: Scored, fastest: Scored) -> bool:
    return shared.cycles <= _SHARED_SLOWNESS * fastest.cycles + _SHARED_SPARE_CYCLES


def _cycles(scored: Scored) -> float:
    return scored.cycles


def _fitted(listed: Iterable[_Listed], problem: Problem, target: Target, most: int | None = None) -> list[Scored]:
    found: list[Scored] = []
    takers: dict[type[Family], Family | None] = {}
    for kind, config, _ in listed:
        if most is not None and len(found) >= most:
            break
        if kind not in takers:
            takers[kind] = kind.of(problem, target)
        if family := takers[kind]:
            found += (Scored(fit.cycles(), kind, fit) for fit in family.fits(config))
    return found


def _preferred(found: Sequence[Scored], listed: Iterable[_Listed]) -> Scored:
    fastest = min(found, key=_cycles)
    if not fastest.family.has_many_kernels:
        return fastest
    configs = {each.config for each in listed if each.is_shared}
    shared = min((each for each in found if each.fit.config in configs), key=_cycles, default=fastest)
    return shared if is_near(shared, fastest) else fastest


@functools.lru_cache(maxsize=512)
def _shortlist(families: Families, problem: Problem, target: Target, shares: bool = True) -> tuple[_Listed, ...]:
    """The kernels that are worth fitting to sizes near this one, the most promising first."""
    if not (found := ranked(families, problem, target)):
        return ()
    fastest, shared = found[0], []
    if shares and fastest.family.has_many_kernels and problem.windows:
        near = {each.family for each in found if each.cycles <= fastest.cycles + _SHARED_SPARE_CYCLES}
        rivals = tuple(family for family in families if family.has_many_kernels and family in near)
        winners = (_shortlist(rivals, each, target, shares=False)[:1] for each in at_standard_sizes(problem))
        shared = [*dict.fromkeys(winner._replace(is_shared=True) for first in winners for winner in first)]
    shared_configs, most_cycles = {each.config for each in shared}, _SHORTLIST_SLOWNESS * fastest.cycles
    refits = sorted(
        (each for each in _fitted(shared, problem, target) if each.fit.config in shared_configs), key=_cycles
    )
    leaders = sorted({each.family: each for each in reversed(found)}.values(), key=_cycles)
    order = [*refits[:1], *leaders[:2], *refits, *found]
    kernels = dict.fromkeys((each.family, each.fit.config) for each in order if each.cycles <= most_cycles)
    return tuple(_Listed(family, config, config in shared_configs) for family, config in kernels)
