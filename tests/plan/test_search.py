"""The search: a new size is quick, is nearly as good as a full search, and owes nothing to earlier calls."""

import math
import random

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan import planner, search
from ckarray._plan.hopper import HopperFamily
from ckarray._plan.pooling.sliding import Sliding
from ckarray._plan.stand_ins import at_standard_sizes, stand_in
from ckarray._plan.target import H100
from tests.support import random_calls
from tests.support.families import problem_of


def gemm(rng):
    return problem_of(ck.gemm, np.empty((rng.randint(300, 4000), 1024), "f2"), np.empty((1024, 2048), "f2"))


def fir(rng):
    return problem_of(ck.convolve, np.empty(rng.randint(10**5, 10**6), "f4"), np.empty(63, "f4"))


def depthwise(rng):
    x = np.empty((8, rng.randint(20, 200), rng.randint(20, 200), 32), "f2")
    return problem_of(ck.grouped_conv, x, np.empty((32, 3, 3, 1), "f2"), groups=32, padding=1)


def gradient(rng):
    x = np.empty((8, rng.randint(20, 200), rng.randint(20, 200), 32), "f2")
    return problem_of(ck.grouped_conv_bwd_weight, x, x, weight_shape=(32, 3, 3, 4), groups=8, padding=1)


def sliding_max(rng):
    return problem_of(ck.pool, np.empty([rng.randint(1100, 4000) for _ in "yx"], "f4"), 9, stride=1, padding=4)


def wide_box(rng):
    return problem_of(ck.pool, np.empty([rng.randint(1100, 4000) for _ in "yx"], "f4"), 401, stride=1, padding=200)


STREAMS = [gemm, fir, depthwise, gradient, sliding_max]
each_stream = pytest.mark.parametrize("draw", STREAMS)


@pytest.mark.parametrize("draw", [*STREAMS, wide_box])
def test_most_new_sizes_need_no_search(draw):
    rng, searched = random.Random(1), 0
    for number in range(60):
        before = search.count()
        planner.schedule(draw(rng), H100)
        searched += number >= 20 and search.count() > before
    assert searched <= 6


@each_stream
def test_the_choice_is_near_that_of_a_full_search(draw):
    rng = random.Random(2)
    ratios = [chosen.cycles / best.cycles for chosen, best, *_ in (planner.fits(draw(rng), H100) for _ in range(12))]
    assert math.prod(ratios) ** (1 / len(ratios)) < (1.01 if draw is gemm else 1.1)


@each_stream
def test_a_schedule_owes_nothing_to_earlier_calls(draw):
    rng = random.Random(3)
    problems, found = [draw(rng) for _ in range(6)], []
    for order in problems, problems[::-1]:
        search._shortlist.cache_clear()
        found.append({problem: planner.schedule(problem, H100) for problem in order})
    assert found[0] == found[1]


def any_gemm(rng):
    (m, n, k), dtype = (round(2 ** rng.uniform(5, 13)) for _ in "mnk"), rng.choice(["f2", "f4", "i1"])
    b = np.empty((k, n), dtype) if rng.random() < 0.5 else np.empty((n, k), dtype).T
    return problem_of(ck.gemm, np.empty((m, k), dtype), b)


def dense_layer(rng):
    x, w = np.empty((2, rng.randint(7, 60), rng.randint(7, 60), 128), "f2"), np.empty((128, 3, 3, 128), "f2")
    if rng.random() < 0.5:
        return problem_of(ck.grouped_conv, x, w, padding=1)
    return problem_of(ck.grouped_conv_bwd_weight, x, x, weight_shape=w.shape, padding=1)


@pytest.mark.parametrize("draw", [any_gemm, dense_layer])
def test_a_bound_on_cycles_loses_no_fit_that_meets_it(draw):
    rng, dropped = random.Random(4), 0
    for _ in range(8):
        family = HopperFamily(draw(rng), H100)
        for config in family.configs():
            every = [fit.cycles() for fit in family.fits(config)]
            for cycles in every:
                within = [fit.cycles() for fit in family.fits_within(config, cycles)]
                assert cycles in within
                dropped += len(every) - len(within)
    assert dropped


def test_counting_the_tiles_of_all_kernels_at_once_gives_each_ones_count():
    rng = random.Random(5)
    for _ in range(8):
        family = HopperFamily(any_gemm(rng), H100)
        configs = [*family.configs()]
        assert HopperFamily.tile_counter(configs)(family).tolist() == [*map(family.tiles, configs)]


@pytest.mark.parametrize("seed", range(54))
@pytest.mark.sampled(27)
def test_a_stand_in_is_a_whole_problem_with_the_same_alignment(seed):
    function, operands, options = random_calls.call(seed, 0, 0.4)
    problem = problem_of(function, *operands, **{name: value for name, value in options.items() if name != "form"})
    if not problem.out.size or not problem.x.size:
        pytest.skip("nothing is searched for")
    problem = planner._simplified(problem, H100)
    for each in stand_in(problem), *(at_standard_sizes(problem) if problem.windows else ()):
        assert search.ranked(planner.FAMILIES, each, H100)
    for axis, is_dense in enumerate(map(problem.x.is_dense, range(problem.x.ndim))):
        if is_dense and problem.x.shape[axis] > 1:
            assert stand_in(problem).x.is_dense(axis)
            assert stand_in(problem).x.alignment(axis) == problem.x.alignment(axis)


@pytest.mark.parametrize(("dtype", "window"), [("f4", 11), ("f4", 31), ("f2", 9), ("f8", 15)])
def test_a_large_image_takes_no_tile_that_was_cut_to_a_small_one(dtype, window):
    problem = problem_of(ck.pool, np.empty((6000, 7000), dtype), window, op="mean", stride=1, padding="same")
    config = planner.choose(problem, H100).fit.config
    assert isinstance(config, Sliding)
    assert config.runs.bit_count() == 1
