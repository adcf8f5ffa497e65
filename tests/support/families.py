"""Forces a kernel family, or one of its configs, and checks that the plan really took it."""

import functools
from unittest import mock

import pytest

import ckarray as ck
from ckarray._front.calls import REQUESTS, Binding
from ckarray._plan import planner, search
from ckarray._plan.target import H100, Target
from ckarray._plan.workspace import Workspace


def matching(candidates, family, fields):
    return [config for config in candidates if isinstance(config, family) and vars(config).items() >= fields.items()]


def matching_fits(problem, target, family, fields, fits=planner.fits):
    """The best first. A field is the config's, or else the fit's own."""

    def matches(scored):
        config = scored.fit.config
        return isinstance(config, family) and all(
            getattr(config if hasattr(config, name) else scored.fit, name) == value for name, value in fields.items()
        )

    def makes_them(kind):
        taker = kind.of(simplified, target)
        return taker and any(isinstance(config, family) for config in taker.configs())

    # As `planner.ranked`, which would spend most of its time on other families.
    simplified = planner._simplified(planner._staged(problem, Workspace())[0], target)
    if not (kinds := problem.out.size and tuple(filter(makes_them, planner._families(simplified)))):
        return []
    # The planner's choice takes long, and differs from these only where it is a kernel that other sizes use.
    found = search.ranked(kinds, simplified, target)
    return [*filter(matches, found)] or [*filter(matches, fits(problem, target)[:1])]


def forced(function, family, **fields):
    """`function`, run with the best of the family's fits that have these fields."""

    @functools.wraps(function)
    def run(*operands, **options):
        request = REQUESTS[function](*operands, **options)
        problem, target = problem_of(function, *operands, **options), Binding(request).device.target
        fits = functools.cache(functools.partial(matching_fits, family=family, fields=fields))
        found = fits(problem, target)
        if not found and matching_fits(problem, Target.of(H100.arch, target.sms), family, fields):
            pytest.skip(f"{target.arch} lacks the instructions or the room for {family.__name__} with {fields}")
        assert found, f"no {family.__name__} with {fields} among {planner.candidates(problem, target)}"
        # A fit belongs to one problem, and the plan's differs from this one where out overlaps an input.
        with mock.patch.object(planner, "fits", fits):
            plan = ck.plan(function, *operands, config=found[0].fit.config, **options)
            assert str(plan).startswith(family.route)
            if function in (ck.pool, ck.pool_bwd):
                return plan(operands[0], indices=options.get("indices"), ds=request.ds, out=request.out)
            return plan(*operands[: 2 + (function is ck.grouped_gemm)], ds=request.ds, out=request.out)

    return run


def taking(function, *kernels):
    """`function`, which must choose exactly these kernels by itself."""

    @functools.wraps(function)
    def run(*operands, **options):
        assert ck.plan(function, *operands, **options).kernels == kernels
        return function(*operands, **options)

    return run


def problem_of(function, *operands, **options):
    binding = Binding(REQUESTS[function](*operands, **options))
    return binding.request.described(binding.call()).problem


class Planned:
    """A schedule, with the configs and the fits that could have been chosen."""

    def __init__(self, problem, target, config):
        self.problem, self.target = problem, target
        vars(self).update(vars(planner.schedule(problem, target, config)))

    @property
    def candidates(self):
        return planner.candidates(self.problem, self.target)

    @property
    def fits(self):
        return [each.fit for each in planner.fits(self.problem, self.target)]


def schedule(function, *operands, target=H100, config=None, **options):
    """What a card would run on arrays like these NumPy ones. Nothing is compiled, and the arrays are not touched."""
    return Planned(problem_of(function, *operands, **options), target, config)
