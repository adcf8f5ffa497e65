"""Reductions after a product: in one kernel, or in pieces."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import ckarray as ck
from ckarray._plan.reduced_product import PiecesFamily
from ckarray._plan.target import H100, Target
from tests.support import random
from tests.support.fused import check_fused, check_resident, in_pieces, kernels_of, passes_of
from tests.support.samples import like


def whole(*shape, dtype="float32", seed=0):
    """Their products are exact, and have many ties."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def distances(x, c):
    return (c * c).sum(-1)[..., None, :] - 2 * (x @ c.mT)


def nearest(count):
    def function(x, c):
        found = distances(x, c)
        return found.argsort(kind="stable")[..., :count], np.sort(found, kind="stable")[..., :count]

    return function


def kernel_sum(x, y):
    return np.exp((2 * (x @ y.T) - (x * x).sum(1)[:, None] - (y * y).sum(1)) * 0.02) @ y[:, 0]


@pytest.mark.parametrize(
    ("engine", "dtype", "depth", "packs"),
    [
        ("Wgmma", "float32", 80, True),
        ("Wgmma", "float16", 24, False),
        ("Mma", "float32", 77, False),
        ("DoubleMma", "float64", 10, True),
        ("Fma", "float32", 3, False),
    ],
)
def test_each_engine_finds_the_first_of_the_nearest(device, engine, dtype, depth, packs):
    fields = {"engine": engine, "packs": packs, "threads": 256 if packs else 128}
    for rows, columns in (150, 301), (3, 1301):
        x, c = whole(rows, depth, dtype=dtype), whole(columns, depth, dtype=dtype)
        check_resident(device, lambda x, c: distances(x, c).argmin(1), x, c, **fields)


@pytest.mark.parametrize(("engine", "count"), [("Wgmma", 10), ("Fma", 32)])
def test_the_least_are_stable_with_nan_last(device, engine, count):
    x, c = whole(2, 21, 16), whole(2, 2701, 16)
    x[0, 3, 0], c[1, 5:, 2], c[0, 7, 1] = np.nan, np.nan, np.inf
    check_resident(device, nearest(count), x, c, engine=engine, threads=128)


@pytest.mark.parametrize("rows", [21, 2701])
def test_the_least_of_each_column(device, rows):
    x, c = whole(2, rows, 16), whole(2, 21, 16)
    x[0, 3, 0], c[1, 5:, 2] = np.nan, np.nan

    def function(x, c):
        found = distances(x, c).mT
        return found.argsort(kind="stable")[..., :10], np.sort(found, kind="stable")[..., :10]

    check_resident(device, function, x, c, engine="Wgmma", threads=128)


def test_a_kernel_sum(device):
    check_resident(device, kernel_sum, random((50, 32), "float32"), random((333, 32), "float32", 1), tolerance=2e-6)


def reductions(axis):
    def function(x, c, mask):
        """Products that differ, so that each has one reduction."""
        found = [(x[..., : 6 - k] @ c[..., : 6 - k].mT) * mask for k in range(2)]
        second = found[1].max(axis) if isinstance(axis, tuple) else found[1].argmax(axis)
        return found[0].var(axis), second

    return function


@pytest.mark.parametrize("axis", [-2, (0, 2), None], ids=str)
def test_any_axes_of_a_batch(device, axis):
    x, c, mask = whole(3, 37, 6), whole(6, 45).T, whole(37, 45)
    check_resident(device, reductions(axis), x, c, mask, tolerance=1e-5, thread_rows=1, threads=128)


def test_each_batch_has_packed_stages_of_its_own(device):
    x, c = whole(3, 40, 16), whole(3, 300, 16)
    check_resident(device, lambda x, c: distances(x, c).argmax(), x, c, packs=True, transposed=False)


@pytest.mark.parametrize(
    ("function", "dtypes"),
    [
        (lambda x, c: (x @ c.T > 25).any(1), ("float32", "float16")),
        (lambda x, c: (x @ c.T).astype("float32").max(0), (ml_dtypes.bfloat16,) * 2),
        (lambda x, c: (x @ c.T).sum(1), ("int8", "int8")),
        (lambda x, c: (x @ c.conj().T).mean(0), ("complex64", "complex64")),
        (lambda x, c: ck.gemm(x, c.T, ds=[c[:, 0]], epilogue=np.add).std(1, ddof=1), ("float32", "float64")),
    ],
)
def test_other_dtypes_and_reductions(device, function, dtypes):
    x, c = whole(33, 20, dtype=dtypes[0]), whole(41, 20, dtype=dtypes[1], seed=1)
    x, c = (each + 1j * each[::-1] if each.dtype.kind == "c" else each for each in (x, c))
    check_resident(device, function, x, c, tolerance=1e-6)


def test_the_first_nan_wins_and_infinities_are_plain_arithmetics(device):
    x, c = whole(70, 80), whole(301, 80)
    x[1, 5], x[2, 70], c[[290, 300], 3], x[3] = np.inf, -np.inf, np.inf, 0
    check_resident(device, lambda x, c: distances(x, c).argmin(1), x, c, engine="Wgmma", threads=128)


@pytest.mark.parametrize("engine", ["Wgmma", "Mma"])
@pytest.mark.parametrize("depth", [16, 64, 128])
def test_sliced_sums_err_within_twice_a_chain_of_multiply_adds(device, engine, depth):
    if device.name == "emulator" and (engine, depth) != ("Wgmma", 64):
        pytest.skip("the rounding that matters is the card's")
    for offset in 0, 0.5:
        x, c = (np.random.default_rng(rows).random((rows, depth), "float32") - offset for rows in (1000, 1))
        (found,) = check_resident(device, lambda x, c: (x @ c.T).max(1), x, c, tolerance=1e-6, engine=engine)
        terms, chain = x.astype("float64") * c, np.zeros(len(x), "float32")
        for term in terms.T:
            chain = (chain + term).astype("float32")
        assert np.linalg.norm(found - terms.sum(1)) <= 2 * np.linalg.norm(chain - terms.sum(1))


@pytest.mark.parametrize(("axis", "elements"), [(-1, 500), ((0, 1), 600), (None, 500)], ids=str)
def test_pieces(device, axis, elements):
    x, c, mask = whole(3, 12, 6), whole(6, 64).T, whole(12, 64)
    with in_pieces(elements):
        assert all(each.route == "reduced in pieces" for each in passes_of(reductions(axis), x, c, mask).schedules)
        check_fused(device, reductions(axis), x, c, mask, tolerance=1e-5)


def test_equal_pieces_are_planned_once():
    usual = PiecesFamily._steps_of
    with in_pieces(640), mock.patch.object(PiecesFamily, "_steps_of", autospec=True, side_effect=usual) as planning:
        launches = kernels_of(lambda x, c: (x @ c.T).max(1), whole(1000, 8), whole(64, 8))
    assert planning.call_count <= 2 < 100 <= len(launches)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)], ids=str)
def test_the_least_of_two_products_in_pieces(device, axes):
    with in_pieces(200):
        check_fused(
            device,
            lambda x, c: (x @ c.T - x[:, 1:] @ c[:, :5].T).transpose(axes).argsort(kind="stable")[:, :3],
            whole(12, 6),
            whole(64, 6),
        )


@pytest.mark.parametrize("target", [H100, Target.of("sm_75", 68), Target.of("gfx942", 304)], ids=lambda each: each.arch)
@pytest.mark.parametrize(("dtype", "depth", "points"), [("float32", 32, 10**6), ("complex128", 200, 20000)])
def test_a_kernel_sum_takes_under_a_gigabyte(target, dtype, depth, points):
    passes = passes_of(kernel_sum, *[like((points, depth), dtype)] * 2, target=target)
    assert passes.temporary_bytes + passes.joined().workspace_bytes < 10**9


@pytest.mark.parametrize(
    "reduce",
    [
        lambda k, v: k @ v[:, None],
        lambda k, v: v[None] @ k,
        lambda k, v: k.T @ v,
        lambda k, v: k.T.argmax(1),
        lambda k, v: k.T.argsort()[:, :5],
    ],
)
def test_transposes_columns_and_rows_keep_the_matrix_out_of_memory(device, reduce):
    def function(x, c):
        return reduce(distances(x, c), c[:, 0])

    assert passes_of(function, *[like((10**6, 3), "float32")] * 2).temporary_bytes < 10**8
    check_fused(device, function, random((40, 3), "float32"), random((40, 3), "float32", 1), tolerance=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("depth", [3, 48])
@pytest.mark.parametrize("function", [lambda x, c: distances(x, c).argmin(0), nearest(10), kernel_sum])
def test_short_sums_are_reduced_in_the_products_kernel(function, depth, dtype):
    assert "product_reduced" in kernels_of(function, *[like((50000, depth), dtype)] * 2)
