"""The one search among the families' kernels, and its one cache.

Scoring every kernel takes tens of milliseconds. So that is done once for a whole range of sizes, on a stand-in, and a
new size fits only the kernels that did well there. The choice depends on the problem and the target alone.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._problem.problems import Problem
from .family import Config, Family, Fit, ceil_div
from .stand_ins import at_standard_sizes, stand_in
from .target import Target

Families = tuple[type[Family], ...]

_FITS_PER_SIZE = 12  # after so many, no further kernel of the shortlist is tried
_KERNELS_BY_WAVES = 8  # that are tried, where waves of tiles foretell their order
_SHORTLIST_SLOWNESS = 2  # against the best, on the stand-in
_SHARED_SPARE_CYCLES = 4000  # beyond `Family.shared_slowness`


class Scored(NamedTuple):
    cycles: float
    family: type[Family]
    fit: Fit


class _Listed(NamedTuple):
    family: type[Family]
    config: Config
    is_shared: bool  # it is the layer's best at a standard size
    # On the stand-in, if its family counts tiles: for each wave of whole sums, and for each tile where K is split.
    wave_cycles: float = 0
    split_tile_cycles: float = 0


class _Shortlist:
    """The kernels that are worth fitting to sizes near a stand-in's, the most promising first."""

    def __init__(self, listed: Sequence[_Listed]) -> None:
        self.listed, self.counting = listed, [each for each in listed if each.wave_cycles]
        self.others = [each for each in listed if not each.wave_cycles]
        self._wave_cycles = np.array([each.wave_cycles for each in self.counting])
        self._split_tile_cycles = np.array([each.split_tile_cycles for each in self.counting])
        self._families = []
        for kind in dict.fromkeys(each.family for each in self.counting):
            places = [place for place, each in enumerate(self.counting) if each.family is kind]
            count = kind.tile_counter([self.counting[place].config for place in places])
            self._families.append((kind, np.array(places), count))

    def by_waves(self, takers: "_Takers") -> list[_Listed]:
        """Of the kernels that count their tiles, those that this size's waves favour."""
        if not self.counting:
            return []
        tiles = np.zeros(len(self.counting))
        for kind, places, count in self._families:
            if family := takers[kind]:
                tiles[places] = count(family)
        tiles[tiles == 0] = math.nan  # which sorts last
        cycles = np.minimum(self._wave_cycles * np.ceil(tiles / takers.target.sms), self._split_tile_cycles * tiles)
        places = cycles.argsort(kind="stable")[:_KERNELS_BY_WAVES].tolist()
        return [self.counting[place] for place in places if tiles.item(place) > 0]


class _Takers(dict[type[Family], Family | None]):
    """Each family's view of one problem, made when it is first asked for."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target

    def __missing__(self, kind: type[Family]) -> Family | None:
        return self.setdefault(kind, kind.of(self.problem, self.target))


def ranked(families: Families, problem: Problem, target: Target) -> list[Scored]:
    """Every fit of every kernel, the best first."""
    takers = filter(None, (family.of(problem, target) for family in families))
    found = (Scored(fit.cycles(), type(family), fit) for family in takers for fit in family.every_fit())
    return sorted(found, key=_cycles)


def best(families: Families, problem: Problem, target: Target, shares: bool = True) -> Scored | None:
    """`None` if no family takes the problem. With `shares`, a kernel that other sizes use too may beat a faster one."""
    shortlist = _shortlist(families, stand_in(problem), target)
    takers = _Takers(problem, target)
    found = _ever_better(shortlist.by_waves(takers), takers) + _fitted(shortlist.others, takers, _FITS_PER_SIZE)
    found = found or ranked(families, problem, target)[:1]
    return _preferred(found, shortlist.listed if shares else ()) if found else None


def count() -> int:
    """Of the searches that this process has run."""
    return _shortlist.cache_info().misses


def refitted(scored: Scored, problem: Problem, target: Target) -> Scored | None:
    """The same kernel on another problem, if it is legal there."""
    return min(
        _fitted([_Listed(scored.family, scored.fit.config, False)], _Takers(problem, target)), key=_cycles, default=None
    )


def is_near(shared: Scored, fastest: Scored) -> bool:
    return shared.cycles <= fastest.family.shared_slowness * fastest.cycles + _SHARED_SPARE_CYCLES


def _cycles(scored: Scored) -> float:
    return scored.cycles


def _ever_better(listed: Iterable[_Listed], takers: _Takers) -> list[Scored]:
    """Each fit that beats all before it."""
    found, least = [], math.inf
    for each in listed:
        family = takers[each.family]
        for fit in family.fits_within(each.config, least) if family else ():
            if (cycles := fit.cycles()) < least:
                found.append(Scored(least := cycles, each.family, fit))
    return found


def _fitted(listed: Iterable[_Listed], takers: _Takers, most: int | None = None) -> list[Scored]:
    found: list[Scored] = []
    for each in listed:
        if most is not None and len(found) >= most:
            break
        if family := takers[each.family]:
            found += [Scored(fit.cycles(), each.family, fit) for fit in family.fits(each.config)]
    return found


def _preferred(found: Sequence[Scored], listed: Iterable[_Listed]) -> Scored:
    fastest = min(found, key=_cycles)
    if not fastest.family.has_many_kernels:
        return fastest
    configs = {each.config for each in listed if each.is_shared}
    shared = min((each for each in found if each.fit.config in configs), key=_cycles, default=fastest)
    return shared if is_near(shared, fastest) else fastest


@functools.lru_cache(maxsize=512)
def _shortlist(families: Families, problem: Problem, target: Target, shares: bool = True) -> _Shortlist:
    if not (found := ranked(families, problem, target)):
        return _Shortlist(())
    fastest, shared, takers = found[0], [], _Takers(problem, target)
    if shares and fastest.family.has_many_kernels and problem.windows:
        near = {each.family for each in found if each.cycles <= fastest.cycles + _SHARED_SPARE_CYCLES}
        rivals = tuple(family for family in families if family.has_many_kernels and family in near)
        winners = (_shortlist(rivals, each, target, shares=False).listed[:1] for each in at_standard_sizes(problem))
        shared = [*dict.fromkeys(_Listed(winner.family, winner.config, True) for first in winners for winner in first)]
    shared_configs, most_cycles = {each.config for each in shared}, _SHORTLIST_SLOWNESS * fastest.cycles
    refits = sorted((each for each in _fitted(shared, takers) if each.fit.config in shared_configs), key=_cycles)
    leaders = sorted({each.family: each for each in reversed(found)}.values(), key=_cycles)
    order = [*refits[:1], *leaders[:2], *refits, *found]
    least = {(kind, fit.config, fit.is_split): cycles for cycles, kind, fit in reversed(found)}
    kernels: dict[tuple[type[Family], Config], _Listed] = {}
    counts: Counter[type[Family]] = Counter()
    for cycles, kind, fit in order:
        if cycles <= most_cycles and (kind, fit.config) not in kernels and counts[kind] < kind.most_listed:
            counts[kind] += 1
            listed = _Listed(kind, fit.config, fit.config in shared_configs)
            if tiles := (family := takers[kind]) and family.tiles(fit.config):
                wave_cycles = least.get((kind, fit.config, False), cycles) / ceil_div(tiles, target.sms)
                split_cycles = least.get((kind, fit.config, True), math.inf)
                listed = listed._replace(wave_cycles=wave_cycles, split_tile_cycles=split_cycles / tiles)
            kernels[kind, fit.config] = listed
    return _Shortlist([*kernels.values()])
