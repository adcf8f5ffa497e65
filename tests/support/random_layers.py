"""Random layers in three directions, each run by a config drawn from all that the planner finds legal."""

import functools
import random as seeded

import numpy as np

import ckarray as ck
from ckarray._plan import planner, search
from ckarray._plan.general import GeneralFamily
from ckarray._problem.problems import Product
from tests.support import BOUNDARIES, FORMS, check, laid_out, random


def any_fit(rng, choose):
    """Each tuned family is as likely as another, however many fits it has. Its first may be the planner's choice."""

    def chosen(problem, target, shares=True):
        simplified = problem.simplified() if isinstance(problem, Product) else problem
        fits = search.ranked(planner.FAMILIES, simplified, target)
        families = [*dict.fromkeys(each.family for each in fits if each.family is not GeneralFamily)]
        family = rng.choice(families or [GeneralFamily])
        kin = [each for each in (choose(problem, target), *fits) if each.family is family]
        return rng.choice(kin[: rng.choice([1, None, None])])

    return chosen


def layer(rng):
    rank, width = rng.randint(1, 3), rng.choice([2, 3, 4, 8, 12, 16, 32])
    dense = 1, rng.choice([3, 20, 32, 64]), rng.choice([5, 16, 72])
    g, c, k = rng.choice([dense, (rng.randint(2, 5), width, width), (rng.choice([3, 8, 20]), 1, rng.randint(1, 2))])
    taps = [rng.choice([1, 2, 3, 3, 3 if rank == 3 else 7]) for _ in range(rank)]
    strides, dilations = ([rng.choice([1, 1, 1, 2, 3]) for _ in range(rank)] for _ in range(2))
    left, right = ([rng.choice([0, count // 2, count // 2, 3]) for count in taps] for _ in range(2))
    lengths = [(t - 1) * d + rng.randint(1, (300, 20, 6)[rank - 1]) for t, d in zip(taps, dilations, strict=True)]
    return ck.ConvParam(g, rng.randint(1, 3), k, c, taps, lengths, strides, dilations, left, right)


def unremembered(function):
    """A plan is made afresh, where a plain call might find an earlier test's choice."""

    @functools.wraps(function)
    def run(*operands, **options):
        return ck.plan(function, *operands, **options)(*operands, ds=options.get("ds", ()), out=options["out"])

    return run


def check_a_layer(device, monkeypatch, seed):
    rng = seeded.Random(seed)
    monkeypatch.setattr(planner, "choose", any_fit(rng, planner.choose))
    param, layout = layer(rng), rng.choice(["channels_last", "channels_first"])
    x, w, y = param.input_shape(layout), param.weight_shape(layout), param.output_shape(layout)
    function, *shapes, result = rng.choice(
        [(ck.grouped_conv, x, w, y), (ck.grouped_conv_bwd_data, y, w, x), (ck.grouped_conv_bwd_weight, x, y, w)]
    )
    dtype, form = (
        rng.choice(["float16", "bfloat16", "float32", "float64"]),
        lambda: rng.choice(["contiguous"] * 15 + FORMS),
    )
    data, other = (random(shape, dtype, seed + place) for place, shape in enumerate(shapes))
    data.flat[rng.randrange(data.size)] = rng.choice([1, 1, np.inf, np.nan])
    options = {"boundary": rng.choice(["constant"] * 7 + BOUNDARIES), "k_batch": rng.choice([None, None, 1, 3])}
    if rng.random() < 0.3:
        options.update(ds=[laid_out(random(result, dtype), form())], epilogue=lambda acc, d: 2 * acc + d)
    operands = laid_out(data, form()), laid_out(other, form())
    check(device, unremembered(function), *operands, param=param, layout=layout, form=form(), **options)
