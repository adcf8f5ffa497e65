"""A matrix times its own transpose: sums that are symmetric bit for bit, from half of the tiles."""

from unittest import mock

import numpy as np
import pytest

import ckarray as ck
from ckarray._cpu import blocks
from ckarray._plan import pieces, planner, triangle
from ckarray._plan.general import General
from ckarray._plan.hopper import Hopper
from ckarray._plan.target import H100, Target
from ckarray._plan.thin.skinny import Skinny
from ckarray._plan.thin.tiny import Tiny
from ckarray._plan.tiled import Tiled
from ckarray._runtime import schedules
from tests.support import assert_equal, check, laid_out, random
from tests.support.families import forced, matching_fits, problem_of, schedule
from tests.support.fused import check_fused, kernels_of, passes_of


def data(shape, dtype, by_rows=True):
    values = random(shape, dtype)
    return laid_out(values, "contiguous") if by_rows else laid_out(np.ascontiguousarray(values.mT), "contiguous").mT


def check_gram(executor, function, a, **options):
    found = check(executor, function, a, a.mT, **options)
    assert_equal(found, found.mT)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int8", "int16"])
def test_the_planner_s_own_choice_is_symmetric(executor, dtype):
    if executor.name == "emulator" and dtype != "int16":
        pytest.skip("the tests below force each of these kernels")
    check_gram(executor, ck.gemm, data((2, 70, 96), dtype))


def test_the_gram_matrix_of_no_samples_is_zero(executor):
    x = executor.put(np.ones((4, 3), "float32"))[:0]
    assert_equal(executor.get(ck.gemm(x.T, x)), np.zeros((3, 3)))


TRIANGLES = [
    (Hopper, {"tile_rows": 64, "tile_columns": 32, "cluster": 1}, "float32", False),
    (Hopper, {"tile_rows": 64, "tile_columns": 64, "cluster": 2}, "float16", True),
    (Hopper, {"tile_rows": 64, "tile_columns": 64, "cluster": 1}, "complex64", True),
    (Hopper, {"tile_rows": 64, "tile_columns": 64, "cluster": 1}, "complex64", False),
    (Tiled, {"stages": 2}, "float64", False),
    (Tiled, {}, "complex128", True),
]


@pytest.mark.parametrize(("family", "fields", "dtype", "by_rows"), TRIANGLES)
def test_triangles_of_any_size(device, family, fields, dtype, by_rows):
    function = forced(ck.gemm, family, triangle=True, **fields)
    for rows in (132, 260) if device.name == "emulator" else (132, 133, 196, 260, 513, 1100):
        check_gram(device, function, data((rows, 64), dtype, by_rows), k_batch=1)


@pytest.mark.parametrize(
    ("dtype", "shape", "tile"),
    [
        ("float32", (260, 640), (128, 128, False, 1)),
        ("int8", (136, 4000), (64, 128, True, 2)),
        ("c8", (70, 640), (64, 64, True, 1)),
    ],
)
def test_a_last_wave_that_is_split(hopper_card, dtype, shape, tile):
    fields = dict(zip(("tile_rows", "tile_columns", "ping_pong", "cluster"), tile, strict=True))
    function = forced(ck.gemm, Hopper, triangle=True, last_wave=NotNone(), **fields)
    check_gram(hopper_card, function, data(shape, dtype, False))


def test_a_triangle_whose_x_threads_copy(hopper_card):
    function = forced(ck.gemm, Hopper, triangle=True, copies_x=True, tile_columns=128, cluster=1, last_wave=NotNone())
    check_gram(hopper_card, function, data((261, 640), "float32", False))


class NotNone:
    def __eq__(self, value):
        return value is not None

    __hash__ = None


@pytest.mark.parametrize(("family", "dtype"), [(Hopper, "float32"), (Tiled, "float64")])
@pytest.mark.parametrize("k_batch", [1, 3])
def test_each_place_has_its_own_epilogue(device, family, dtype, k_batch):
    a, function = data((2, 135, 96), dtype), forced(ck.gemm, family, triangle=True)
    options = {"ds": [random((135, 1), dtype), random(135, dtype, 1)], "epilogue": lambda acc, r, c: acc * r + c}
    check(device, function, a, a.mT, out=random((2, 135, 135), dtype), store="add", k_batch=k_batch, **options)


@pytest.mark.parametrize(
    ("family", "fields", "shape", "dtype"),
    [
        (General, {}, (21, 50), "complex64"),
        (Skinny, {}, (5, 700), "complex64"),
        (Tiny, {}, (9, 6, 11), "complex128"),
        (Hopper, {"triangle": False}, (136, 200), "bfloat16"),
        (Tiled, {"triangle": False}, (70, 200), "float64"),
    ],
)
def test_kernels_that_compute_both_halves(device, family, fields, shape, dtype):
    check_gram(device, forced(ck.gemm, family, **fields), data(shape, dtype))


@pytest.mark.parametrize("tile", [(64, 64), (128, 32), (64, 256)])
def test_the_rectangle_has_as_many_tiles_as_the_triangle(tile):
    side = max(tile)
    for squares in range(2, 9):
        down, across = triangle.rectangle(squares * side - 5, *tile)
        assert down * across * tile[0] * tile[1] == side**2 * squares * (squares + 1) // 2


def hermitian(x):
    return x.conj().transpose(0, 2, 1) @ x


def only(family):
    """Makes the planner take this family, under `fuse` too."""

    def planned(problem, target, config=None):
        if not (found := matching_fits(problem, target, family, {})):
            pytest.skip(f"{target.arch} has no {family.__name__} for it")
        return planner.schedule(problem, target, found[0].fit.config)

    return mock.patch.object(schedules, "recalled", planned)


@pytest.mark.parametrize(
    ("family", "shape", "by_rows"),
    [
        (Hopper, (2, 64, 70), True),
        (Hopper, (2, 64, 71), False),
        (Tiled, (2, 40, 67), True),
        (General, (2, 40, 21), True),
        (Skinny, (2, 300, 3), True),
        (Tiny, (9, 7, 5), True),
    ],
)
def test_fused_products_are_hermitian(device, family, shape, by_rows):
    with only(family):
        (found,) = check_fused(device, hermitian, data(shape, "complex64", by_rows), tolerance=1e-6)
    assert_equal(found, found.conj().mT)


CONJUGATED = [
    lambda a, b: a @ b.conj().T,
    lambda a, b: ck.gemm(np.conj(a)[::2], b.conj().T.conj().conj()) * 1j,
    lambda a, b: a[0].conj() @ b.T,
]


@pytest.mark.parametrize("function", CONJUGATED)
def test_conjugated_operands_never_visit_memory(device, function):
    a, b = data((10, 40), "complex64"), data((70, 40), "complex64")
    assert len(passes_of(function, a, b).problems) == 1
    check_fused(device, function, a, b, tolerance=1e-6)


def test_a_conjugate_meets_a_real_operand(device):
    a, b = data((6, 20), "complex64"), data((20, 9), "float32")
    check_fused(device, lambda a, b: (a.conj() @ b, b.T @ a.conj().T, a.conj()), a, b, tolerance=1e-6)


def test_a_fused_function_sees_that_two_arguments_are_one_array():
    a, b = np.empty((2, 300, 80), "float32")
    assert passes_of(np.matmul, a, a.T).problems[0].is_symmetric
    assert not passes_of(np.matmul, a, b.T).problems[0].is_symmetric


def test_plans_and_cached_jobs_tell_a_pair_from_two_arrays(executor):
    values = data((2, 70, 96), "float32")
    a, b = executor.put(values[0]), executor.put(values[1])
    plans = [ck.plan(ck.gemm, a, a.T), ck.plan(ck.gemm, a, b.T)]
    plans += [ck.plan(ck.gemm, a, a.T, config=config) for config in plans[0].candidates[:1]]
    for function in ck.gemm, ck.fuse(lambda a, b: ck.gemm(a, b)), *plans:
        assert_equal(found := executor.get(function(a, a.T)), found.T)
        np.testing.assert_allclose(executor.get(function(a, b.T)), values[0] @ values[1].T, atol=1e-4)


def test_arrays_that_only_start_together_are_not_a_pair():
    a = data((40, 40), "float32")
    others = a, a.T[:, :30], a.view("int32").T, a.view(a.dtype.newbyteorder()).T
    assert not any(problem_of(ck.gemm, a, b).is_symmetric for b in others)
    assert not problem_of(ck.gemm, [[1.0]], [[2.0]]).is_symmetric


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_the_cpu_mirrors_its_blocks(monkeypatch, dtype):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 16 << 10)
    a, rows = data((3, 150, 90), dtype), random((150, 1), dtype)
    assert_equal(found := ck.reference.check(ck.gemm, a, a.mT), found.mT)
    ck.reference.check(ck.gemm, a, a.mT, ds=[rows], epilogue=np.add)


@pytest.mark.parametrize("lengths", [(1, 32, 32, 64), (2, 32, 32, 32)])
def test_pieces_are_mirrored(device, monkeypatch, lengths):
    def in_pieces(problem, target, *_):
        return pieces.Pieces(problem, target, lambda piece: planner.choose(piece, target), lengths)

    monkeypatch.setattr(planner, "_in_pieces", in_pieces)
    (found,) = check_fused(device, hermitian, data((2, 64 - 4 * lengths[0], 64), "complex64"), tolerance=1e-6)
    assert_equal(found, found.conj().mT)


@pytest.mark.parametrize(("dtype", "arch"), [("float16", "sm_90a"), ("float16", "sm_80"), ("bool", "sm_90a")])
def test_an_operand_is_packed_once(dtype, arch):
    a = np.empty((4000, 4001), dtype)
    steps = schedule(ck.gemm, a, a.T, target=Target.of(arch, H100.sms)).steps
    assert [step.kernel.name for step in steps].count("pack") == 1


def test_a_hermitian_gram_matrix_takes_one_pass_over_its_operand_first():
    assert kernels_of(hermitian, np.empty((32, 1024, 512), "complex64")) == ["pack", "product_hopper"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
def test_a_large_one_is_expected_to_take_about_half(dtype):
    x, y = np.empty((2, 20000, 4000), dtype)
    assert schedule(ck.gemm, x.T, x).cycles < 0.6 * schedule(ck.gemm, x.T, y).cycles
