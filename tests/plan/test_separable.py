"""The marching kernel of separable filters."""

from dataclasses import replace

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments, planner
from ckarray._plan.stencil import Marching, MarchingFamily
from ckarray._plan.target import H100
from ckarray._plan.workspace import Workspace
from ckarray._problem.views import memory_order
from tests.support import BOUNDARIES, FORMS, check, laid_out, ndimage_calls, random
from tests.support.families import forced, problem_of, schedule, taking

IMAGE = forced(ck.correlate_separable, Marching)
VOLUME = forced(ck.correlate_separable, Marching, threads=256, columns=32, points=3)


def data(shape, dtype="float32", form="contiguous"):
    return laid_out(random(shape, dtype), form)


def factors(*lengths, dtype="float32"):
    return [random(length, dtype, seed) for seed, length in enumerate(lengths)]


def with_nans(shape):
    x = data(shape)
    x[tuple(length // 2 for length in shape)] = x.flat[0] = x.flat[-1] = np.nan
    return x


# The reference has a NaN exactly where a window holds one.
def test_one_kernel_skips_its_spare_taps_under_every_boundary(device):
    x = with_nans((70, 261))
    for at in range(8):
        boundary = BOUNDARIES[1 + at % 4], BOUNDARIES[4 - at // 2]
        check(device, IMAGE, x, factors(10 + at, 17 - at), ("same", "full", "valid")[at % 3], boundary=boundary)


@pytest.mark.parametrize(
    "boundary", [("constant",) * 3, ("wrap", "constant", "mirror"), ("constant", "reflect", "wrap")]
)
@pytest.mark.parametrize("shape", [(21, 45, 61), (2, 1, 3)])
def test_volumes(device, boundary, shape):
    check(
        device,
        VOLUME,
        with_nans(shape) if shape[0] > 2 else data(shape),
        factors(4, 3, 5),
        "full",
        boundary=boundary,
        cval=1.5,
    )


@pytest.mark.parametrize("slices", [2, 4])
def test_a_march_may_start_and_end_within_a_step(device, slices):
    volume = forced(ck.correlate_separable, Marching, threads=256, columns=32, points=3, slices=slices)
    for planes, mode in (1, "same"), (6, "full"), (13, "same"), (12, "valid"):
        check(device, volume, with_nans((planes, 25, 37)), factors(6, 3, 5), mode, cval=1.5)


@pytest.mark.parametrize(("dtype", "taps"), [("uint16", 11), ("float32", 27)])
def test_a_long_halo_takes_a_wider_tile(device, dtype, taps):
    wide = forced(ck.correlate_separable, Marching, threads=256)
    check(device, wide, data((35, 301), dtype), factors(5, taps), "same", boundary="mirror")


@pytest.mark.parametrize("form", FORMS[1:])
def test_any_view_of_x_and_out(device, form):
    x = data((2, 30, 72), form=form)
    check(device, IMAGE, x, factors(3, 5), "same", axes=(1, 2), boundary="reflect", form=form)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ("uint8", "float32", {"cval": 0.5}),
        ("uint16", "float64", {"boundary": "wrap"}),
        ("int8", "int8", {"boundary": "mirror"}),
        ("float32", "complex64", {"cval": 1j}),
        ("complex128", "float64", {"boundary": "nearest"}),
    ],
)
def test_other_dtypes(device, x, w, options):
    check(device, IMAGE, data((40, 133), x), factors(7, 6, dtype=w), "full", **options)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_a_pixels_channels_stay_apart(device, boundary):
    colour = forced(ck.correlate_separable, Marching, arrangement=1)
    for shape in (20, 90, 3), (2, 2, 3):
        check(device, colour, data(shape), factors(5, 9), "same", axes=(0, 1), boundary=boundary)


def test_columns_that_are_not_filtered(device):
    x = data((2, 40, 25, 70))
    check(device, VOLUME, x, factors(5, 3), "same", axes=(1, 2), boundary="reflect")
    down = forced(ck.correlate, Marching)
    check(device, down, x, data((2, 11, 1, 1)), "same", axes=1, cval=2.0)


def test_epilogues_in_place(device):
    x, out = data((9, 27, 35)), data((9, 27, 35), "float16")
    ds = [data((27, 1)), data(35, "float64"), 0.5]
    check(device, VOLUME, x, factors(3, 3, 3), "same", ds=ds, epilogue=lambda a, r, c, s: ep.relu(a * r + c) * s)
    check(device, VOLUME, x, factors(3, 3, 3), "same", out=out, store="add")


@pytest.mark.parametrize(
    ("shape", "dtype", "sigma"),
    [((45, 140), "uint8", 1.5), ((9, 30, 3), "uint8", (1, 1, 0)), ((12, 20, 41), "int16", 0.6)],
)
def test_sums_are_cut_and_padded_anew_between_axes(device, monkeypatch, shape, dtype, sigma):
    monkeypatch.setattr(planner, "_families", lambda problem: (MarchingFamily,))
    x = ndimage_calls.image(np.random.default_rng(0), shape, dtype)
    ndimage_calls.check(device, "gaussian_filter", x, {"sigma": sigma, "order": 1, "mode": "constant", "cval": 7.5})


def test_another_order_of_the_axes_is_left_to_passes():
    problem = problem_of(ck.correlate_separable, data((200, 256)), factors(5, 5))
    for order, kernels in ((0, 1), 1), ((1, 0), 2):
        assert len(planner.schedule(replace(problem, order=order), H100).steps) == kernels


def test_it_is_chosen_unasked(device):
    check(device, taking(ck.correlate_separable, "separable"), data((200, 256)), factors(7, 7), "same")


def test_passes_keep_a_pixels_channels_together():
    problem = problem_of(ck.correlate_separable, data((70, 80, 3)), factors(61, 61), axes=(0, 1))
    sums = problem.passes(Workspace().array)[0].out
    assert memory_order(sums) == memory_order(problem.out)


def test_a_long_filter_of_a_volume_takes_two_passes(device):
    x, ws = data((40, 13, 140)), factors(35, 11, 12)
    assert len(schedule(ck.correlate_separable, np.empty((300, 300, 300), "f4"), ws).steps) == 2
    check(device, ck.correlate_separable, x, ws, "same", cval=2.0, ds=[data((40, 1, 140))], epilogue=ep.add)


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    check(device, VOLUME, data((9, 21, 40), form="reversed"), factors(3, 2, 3), "full", cval=1.0)
