"""Convolutions whose filter is longer than x, along every axis or along some."""

import numpy as np
import pytest
from scipy import signal

import ckarray as ck
from ckarray import epilogue as ep
from ckarray import reference
from ckarray._plan import planner
from ckarray._plan.workspace import Workspace
from ckarray._problem import exchange
from ckarray._problem.problems import Compound
from tests.support import assert_equal, check, random
from tests.support.families import problem_of, schedule

bias_relu = ep.chain(ep.add, ep.relu)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(exchange, "_LEAST_WASTE", 0)


def holed(array, rng):
    if array.dtype.kind != "i" and rng.random() < 0.4:
        array.flat[rng.integers(array.size)] = rng.choice([np.nan, np.inf])
    return array


def drawn(seed):
    """A call with a long filter, and a NaN or an inf in some."""
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 4))

    def each(*choices):
        return rng.choice(choices, rank).tolist()

    lengths, taps = np.transpose(
        [rng.choice([(1, 7), (2, 9), (3, 13), (4, 5), (9, 2), (6, 1), (1, 1)]) for _ in range(rank)]
    )
    types = rng.choice(["f4 f4", "f4 f4", "f8 f4", "c8 c8", "f4 c8", "c8 f4", "i2 i1"]).split()
    options = {"stride": each(1, 1, 1, 2, 5), "dilation": each(1, 1, 1, 1, 1, 2, 3), "method": "direct"}
    options["boundary"] = each(*["constant"] * 9, "wrap")
    if seed % 3:
        function, batch = rng.choice([ck.convolve, ck.correlate]), rng.choice([(1, 1), (2, 1), (1, 3), (2, 2), (17, 1)])
        shapes = (batch[0], *lengths), (batch[1], *taps)
        options |= {"mode": str(rng.choice(["full", "full", "same"])), "axes": range(1, 1 + rank)}
    else:
        function, (images, groups, channels, filters) = ck.grouped_conv, rng.integers(1, 3, 4).tolist()
        shapes = (images, *lengths, groups * channels), (groups * filters, *taps, channels)
        spans = (taps - 1) * options["dilation"] + 1
        lefts = rng.integers(0, spans + 3)
        options |= {"groups": groups, "padding": np.transpose([lefts, spans - 1 + rng.integers(0, 3, rank)]).tolist()}
    return (
        function,
        [holed(random(shape, dtype, seed), rng) for shape, dtype in zip(shapes, types, strict=True)],
        options,
    )


@pytest.mark.slow
def test_any_call(at_any_size):
    for seed in range(150):
        function, operands, options = drawn(seed)
        reference.check(function, *operands, **options)


@pytest.mark.parametrize(("function", "dtype"), [(ck.convolve, "f4"), (ck.correlate, "c8")], ids=["real", "complex"])
def test_a_non_finite_x_reaches_only_its_windows(executor, at_any_size, function, dtype):
    x, w = random((3, 4), dtype), random((20, 70), dtype)
    x[0, 3], x[2, 0] = np.nan, np.inf
    out = random((22, 73), dtype)
    got = check(executor, function, x, w, ds=[random(73, "f4")], epilogue=np.subtract, out=out, store="add")
    reached = getattr(signal, function.__name__)(1.0 * ~np.isfinite(x), np.ones(w.shape), method="direct")
    assert_equal(np.isfinite(got), reached == 0)


def test_an_infinite_tap_skips_the_padding(executor, at_any_size):
    got = check(executor, ck.convolve, np.float32([1, 1]), np.float32([np.inf, 1, 1, 1, 1]))
    assert_equal(got, [np.inf, np.inf, 2, 2, 2, 1])


@pytest.mark.parametrize("shapes", [[(1, 50), (40, 1)], [(40, 3), (2, 50)]], ids=str)
def test_each_is_longer_along_another_axis(executor, at_any_size, shapes):
    x, w = (random(shape, "f4") for shape in shapes)
    x[0, 0] = np.nan
    check(executor, ck.convolve, x, w, ds=[np.float32(0.5)], epilogue=bias_relu)


def test_an_fft_takes_the_exchanged_operands(executor, at_any_size):
    check(executor, ck.correlate, random(5, "c8"), random(90, "c8"), method="fft")


def cycles(function, *shapes, dtype="f4", **options):
    planned = schedule(function, *(np.empty(shape, dtype) for shape in shapes), **options)
    assert not planned.misses_fft
    return planned.cycles


@pytest.mark.parametrize("function", [ck.convolve, ck.correlate])
@pytest.mark.parametrize(
    ("short", "long", "options"),
    [
        (3, 2_000_000, {}),
        (3, 2_000_000, {"dtype": "i2", "stride": 3}),
        (5000, 2_000_000, {"method": "auto"}),
        ((5, 5), (1024, 1024), {}),
        ((3, 3, 3), (100, 100, 100), {"dtype": "c8"}),
        ((1, 9), (8, 100_000), {"axes": -1}),
        ((200, 200), (1024, 1024), {"method": "direct"}),
    ],
    ids=range(7),
)
def test_the_order_of_the_operands_costs_nothing(function, short, long, options):
    assert cycles(function, short, long, **options) < 1.25 * cycles(function, long, short, **options)


@pytest.mark.parametrize("shapes", [[(3000, 1), (1, 2000)], [(1, 2000), (3000, 1)], [(3000, 3), (3, 2000)]], ids=str)
def test_a_column_by_a_row_costs_about_a_gemm(shapes):
    assert cycles(ck.convolve, *shapes) < 2 * cycles(ck.gemm, (3000, 1), (1, 2000))


def multiply_adds(problem):
    """As the CPU would run it."""
    problem = exchange.shortened(problem)
    if isinstance(problem, Compound) and not isinstance(problem, exchange.Exchanged):
        return sum(map(multiply_adds, problem.passes(Workspace().array)))
    return problem.out.size * problem.depth


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([3, 10**6], {}),
        ([300, 10**6], {"mode": "same"}),
        ([6, 10**6], {"dilation": 4}),
        ([(900, 4), (3, 900)], {"boundary": ["wrap", "constant"]}),
        ([(3, 200, 2), (200, 2, 200)], {"stride": 2}),
    ],
    ids=range(5),
)
def test_few_products_are_by_padding(shapes, options):
    x, w = map(np.empty, shapes)
    problem = problem_of(ck.convolve, x, w, **options)
    assert multiply_adds(problem) <= 2 * problem.out.size * np.prod(np.minimum(x.shape, w.shape))


def test_the_cpu_takes_three_samples_by_two_million_taps():
    x, w = random(3, "f8"), random(2_000_000, "f8")
    x[0] = np.nan
    np.testing.assert_allclose(ck.convolve(x, w), np.convolve(x, w), rtol=0, atol=1e-13)
    np.testing.assert_allclose(ck.correlate(x[1:], w), np.correlate(x[1:], w, "full"), rtol=0, atol=1e-13)


def test_what_the_stencil_refuses_goes_in_parts(device, at_any_size, monkeypatch):
    monkeypatch.setattr(planner.stencil.whole, "MOST_CHANNELS", 0)
    x, w = np.float32([np.nan, 1, 2]), random(61, "f4")
    assert len(schedule(ck.convolve, x, w).steps) == 3
    check(device, ck.convolve, x, w)
