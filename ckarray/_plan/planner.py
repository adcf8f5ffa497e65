"""Chooses among the kernel families."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .._problem.problems import Compound, Problem, Product
from .._problem.views import View, memory_order
from . import (
    bundled,
    depthwise_gradient,
    fft,
    fold,
    general,
    hopper,
    narrow,
    narrow_gradient,
    overlap_save,
    pointwise,
    pooling,
    split,
    stencil,
    tiled,
)
from .copy_view import copy
from .family import Config, Varied, spread
from .pooling import gradient as pool_gradient
from .stand_ins import stand_ins
from .steps import Schedule, Step
from .target import Target
from .thin import skinny, tiny
from .workspace import Workspace

_LONG_JOB_CYCLES = 2_000_000  # about a millisecond
# How far behind the best estimate a kernel from a stand-in may be, before a size gets one of its own.
_MOST_SLOWNESS, _SPARE_CYCLES = 1.2, 4000

FAMILIES = (
    hopper,
    pointwise,
    bundled,
    stencil,
    narrow,
    narrow_gradient,
    depthwise_gradient,
    skinny,
    tiny,
    tiled,
    general,
    split,
    fold,
    pooling,
    pool_gradient,
)


def schedule(problem: Problem, target: Target, config: Config | None = None) -> Schedule:
    if not problem.out.size:
        return Schedule((), 0, "nothing to do: the result is empty")
    workspace = Workspace()
    problem, before, after = _staged(problem, workspace)
    problem, candidates = _preferred(problem, target)
    if config is None:
        config = candidates[0]
    elif config not in candidates:
        raise ValueError(f"config must be one of the plan's candidates, such as {candidates[0]}, not {config!r}")
    steps = (*before, *config.steps(problem, target, workspace), *after)
    return Schedule(steps, workspace.nbytes, config.route, config.cycles(problem, target), candidates)


def misses_fft(problem: Problem, target: Target) -> bool:
    def cycles(product: Product) -> float:
        seen, candidates = _ranked(product, target)
        return candidates[0].cycles(seen, target)

    return overlap_save.is_missed(problem, cycles, _LONG_JOB_CYCLES)


def _ranked(problem: Problem, target: Target) -> tuple[Problem, tuple[Config, ...]]:
    """The problem as the families see it, and their configs for it, the best first."""
    if isinstance(problem, Product):
        problem = problem.simplified()
    found = [candidate for family in FAMILIES for candidate in family.candidates(problem, target)]
    if transforms := list(fft.candidates(problem, target)):
        found = transforms if getattr(problem, "method", None) == "fft" else found + transforms
    found += [InPasses()] * isinstance(problem, Compound)
    return problem, tuple(sorted(found, key=lambda candidate: candidate.cycles(problem, target)))


def _preferred(problem: Problem, target: Target) -> tuple[Problem, tuple[Config, ...]]:
    """As `_ranked`, but led by a kernel that the layer's other sizes use too, if one is good enough."""
    problem, candidates = _ranked(problem, target)
    best = candidates[0]
    if not (isinstance(best, Varied) and problem.windows):
        return problem, candidates

    def cycles(config: Config) -> float:
        return config.cycles(problem, target)

    least = cycles(best)
    leaders = {type(config): config for config in reversed(candidates) if isinstance(config, Varied)}
    rivals = [
        kind
        for kind, leader in leaders.items()
        if kind.is_gradient == best.is_gradient and cycles(leader) <= least + _SPARE_CYCLES
    ]
    winners = dict.fromkeys(_winner(rivals, each, target) for each in stand_ins(problem, best.is_gradient))
    usual = min(
        (each for winner in winners if winner for each in winner.refitted(problem, target)), key=cycles, default=best
    )
    choice = usual if _is_near(usual, best, problem, target) else best
    return problem, (choice, *(config for config in candidates if config != choice))


def _winner(kinds: Iterable[type[Varied]], problem: Problem, target: Target) -> Varied | None:
    found = (_best_of(kind, problem, target) for kind in kinds)
    return min(filter(None, found), key=lambda pair: pair[0], default=(0, None))[1]


@functools.lru_cache(maxsize=256)
def _best_of(kind: type[Varied], problem: Problem, target: Target) -> tuple[float, Varied] | None:
    scored = ((config.cycles(problem, target), config) for config in kind.every(problem, target))
    return min(scored, key=lambda pair: pair[0], default=None)


@dataclass(frozen=True)
class InPasses(Config):
    """A compound problem's passes, each by its own best config."""

    route = "in passes"

    def cycles(self, problem: Compound, target: Target) -> float:
        passes = [_ranked(each, target) for each in problem.passes(Workspace().array)]
        # A pass that writes parts of sectors makes the memory read them first, and write all of them again.
        rewriting = sum(2 * (spread(each.out) - 1) * target.memory_cycles(each.out) for each, _ in passes)
        return rewriting + sum(candidates[0].cycles(each, target) for each, candidates in passes)

    def steps(self, problem: Compound, target: Target, workspace: Workspace) -> list[Step]:
        steps: list[Step] = []
        for each, config in _sharing([_preferred(each, target) for each in problem.passes(workspace.array)], target):
            with workspace.scratch():
                steps += config.steps(each, target, workspace)
        return steps


def _sharing(passes: list[tuple[Problem, tuple[Config, ...]]], target: Target) -> list[tuple[Problem, Config]]:
    """Each pass with its config. A residue takes that of a longer one, where it is good enough."""
    chosen = [(each, candidates[0]) for each, candidates in passes]
    residues = [
        (each.depth, place) for place, (each, _) in enumerate(passes) if isinstance(each, Product) and each.is_residue
    ]
    taken: list[Config] = []
    for _, place in sorted(residues, reverse=True):
        each, candidates = passes[place]
        shared = (config for config in taken if config in candidates and _is_near(config, candidates[0], each, target))
        taken.append(next(shared, candidates[0]))
        chosen[place] = each, taken[-1]
    return chosen


def _is_near(config: Config, best: Config, problem: Problem, target: Target) -> bool:
    return config.cycles(problem, target) <= _MOST_SLOWNESS * best.cycles(problem, target) + _SPARE_CYCLES


def _staged(problem: Problem, workspace: Workspace) -> tuple[Problem, list[Step], list[Step]]:
    """Kernels need aligned elements, and a result apart from their inputs. What lacks either goes by a temporary."""
    before: list[Step] = []
    after: list[Step] = []

    def aligned(view: View) -> View:
        if not view.size or view.alignment() >= view.dtype.itemsize:
            return view
        distinct = view.without_broadcast()
        temporary = workspace.array(view.dtype, distinct.shape, memory_order(view))
        before.append(copy(distinct, temporary, "aligns an input's elements"))
        return temporary.broadcast_to(view.shape)

    out = problem.out
    if problem.aliased or out.alignment() < out.dtype.itemsize:
        out = workspace.array(out.dtype, out.shape, memory_order(out))
        after.append(
            copy(out, problem.out, f"fills out, which {'overlaps an input' if problem.aliased else 'is misaligned'}")
        )
    return replace(problem.with_inputs(aligned), out=out), before, after
