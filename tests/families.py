"""Forces a kernel family, or one of its configs, and checks that the plan really took it."""

import functools

import pytest

import ckarray as ck
from ckarray._front.calls import REQUESTS, Binding
from ckarray._plan import planner
from ckarray._plan.target import H100, Target


def matching(candidates, family, fields):
    return [config for config in candidates if isinstance(config, family) and vars(config).items() >= fields.items()]


def forced(function, family, **fields):
    """`function`, run with the best of the family's candidates that have these fields."""

    @functools.wraps(function)
    def run(*operands, **options):
        request = REQUESTS[function](*operands, **options)
        binding = Binding(request)
        problem, target = problem_of(function, *operands, **options), binding.home.device.target
        candidates = planner.schedule(problem, target).candidates
        configs = matching(candidates, family, fields)
        if not configs and not target.is_hopper:
            on_hopper = planner.schedule(problem, Target.of(H100.arch, target.processors)).candidates
            if matching(on_hopper, family, fields):
                pytest.skip(f"{target.arch} lacks the instructions or the room for {family.__name__} with {fields}")
        assert configs, f"no {family.__name__} with {fields} among {candidates}"
        plan = ck.plan(function, *operands, config=configs[0], **options)
        assert str(plan).startswith(family.route)
        if function in (ck.pool, ck.pool_bwd):
            return plan(operands[0], indices=options.get("indices"), out=request.out)
        return plan(*operands[:2], ds=request.ds, out=request.out)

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


def schedule(function, *operands, target=H100, config=None, **options):
    """What a card would run on arrays like these NumPy ones. Nothing is compiled, and the arrays are not touched."""
    return planner.schedule(problem_of(function, *operands, **options), target, config)
