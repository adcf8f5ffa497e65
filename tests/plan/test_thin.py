"""The two GEMM families that are bound by memory: skinny products, and tiny matrices."""

from dataclasses import replace

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments
from ckarray._plan.steps import Launch
from ckarray._plan.target import H100
from ckarray._plan.thin import skinny, tiny
from ckarray._plan.thin.skinny import Skinny
from ckarray._plan.thin.tiny import Tiny
from tests.support import Form, assert_equal, check, for_executor, laid_out, random
from tests.support.builds import assert_builds_cleanly
from tests.support.families import forced, schedule

SKINNY, TINY = forced(ck.gemm, Skinny), forced(ck.gemm, Tiny)
both = pytest.mark.parametrize("gemm", [SKINNY, TINY], ids=["skinny", "tiny"])
on_a_gpu = pytest.mark.parametrize("device", ["gpu"], indirect=True)


def matrices(shape, dtype, order, seed=0):
    """Aligned, and each by rows ("N") or by columns ("T")."""
    axes = list(range(len(shape)))
    axes[-2:] = axes[-2:][:: 1 if order == "N" else -1]
    return laid_out(random(shape, dtype, seed), Form(tuple(axes), (1,) * len(shape)))


def operands(m, n, k, layout="NN", dtype="float32", batch=()):
    return matrices((*batch, m, k), dtype, layout[0]), matrices((*batch, k, n), dtype, layout[1], 1)


@pytest.mark.parametrize(
    ("sizes", "layout", "dtype", "fields"),
    [
        ((37, 1, 2500), "NN", "float32", {"width": 4, "k_lanes": 128, "thread_rows": 4}),
        ((37, 1, 2501), "NN", "float16", {"width": 1, "k_lanes": 32}),
        ((701, 1, 24), "NN", "bfloat16", {"width": 8, "k_lanes": 4}),
        ((1, 300, 333), "NN", "float32", {"width": 4, "row_lanes": 32}),
        ((301, 3, 333), "TN", "float64", {"width": 1, "thread_rows": 4}),
        ((1, 1, 40003), "NN", "int8", {"width": 16, "k_lanes": 128}),
        ((70, 8, 600), "NN", "float32", {"width": 4, "packs_w": False}),
        ((70, 5, 600), "NN", "float16", {"width": 8, "packs_w": True}),
        ((7, 70, 300), "NT", "complex128", {"k_lanes": 8}),
    ],
    ids=str,
)
@pytest.mark.parametrize("k_batch", [1, 3])
def test_skinny_tilings(device, sizes, layout, dtype, fields, k_batch):
    check(device, forced(ck.gemm, Skinny, **fields), *operands(*sizes, layout, dtype), k_batch=k_batch)


@pytest.mark.parametrize(("m", "n", "k", "layout"), [(1, 1, 100, "NN"), (12, 2, 70, "TT")])
def test_several_skinny_products_to_a_block(device, m, n, k, layout):
    check(device, SKINNY, *operands(m, n, k, layout, batch=(3, 23)))


@pytest.mark.parametrize(
    ("sizes", "layout", "dtype"),
    [
        ((8, 8, 8), "NN", "float64"),
        ((4, 4, 4), "TT", "float32"),
        ((3, 3, 3), "NT", "float32"),
        ((3, 1, 3), "TN", "float16"),
        ((1, 1, 1), "NN", "int64"),
        ((5, 7, 2), "TN", "int8"),
        ((16, 12, 24), "NN", "bfloat16"),
        ((31, 29, 30), "NT", "complex64"),
        ((32, 32, 32), "TN", "float64"),
    ],
    ids=str,
)
def test_tiny_sizes(device, sizes, layout, dtype):
    check(device, TINY, *operands(*sizes, layout, dtype, batch=(3 + 2400 // max(sizes),)))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((333, 3, 3), (3, 3)),
        ((6, 6), (333, 6, 6)),
        ((5, 1, 4, 3), (9, 3, 2)),
        ((2, 333, 16), (2, 16, 16)),
        ((3, 5), (5, 1001)),
    ],
    ids=str,
)
def test_tiny_broadcasts_and_long_sides_need_no_copy(device, a, b):
    a, b = matrices(a, "float32", "N"), matrices(b, "float32", "N")
    check(device, TINY, a, b)
    config = next(c for c in schedule(ck.gemm, a, b).candidates if isinstance(c, Tiny))
    assert schedule(ck.gemm, a, b, config=config).workspace_bytes == 0


@both
@pytest.mark.parametrize("form", ["transposed", "ragged", "stepped", "reversed", "misaligned"])
def test_any_view(device, gemm, form):
    a, b, d = (laid_out(random(shape, "float16"), form) for shape in ((70, 12, 16), (70, 16, 4), (70, 12, 4)))
    check(device, gemm, a, b, ds=[d, random(4, "float32")], epilogue=ep.chain(ep.multiply, ep.add), form=form)


@both
@pytest.mark.parametrize(("a", "b"), [("float8_e4m3fn", "complex64"), ("bool", "int16")])
def test_mixed_dtypes(device, gemm, a, b):
    check(device, gemm, matrices((9, 20, 32), a, "N"), matrices((9, 32, 2), b, "T"))


@both
def test_non_finite_values_stay_in_their_row_and_column(device, gemm):
    a, b = operands(7, 3, 21, batch=(5,))
    a[4, 6, 20], b[1, 0, 2] = np.inf, np.nan
    assert (~np.isfinite(check(device, gemm, a, b))).sum() == 3 + 7


@both
def test_out_may_be_an_operand_or_be_added_to(device, gemm):
    a, b = operands(7, 3, 21, batch=(5,))
    check(device, gemm, a, b, out=random((5, 7, 3), "float32"), store="add")
    ones = device.put(np.ones((999, 3, 3), "float32"))
    assert_equal(device.get(gemm(ones, ones, out=ones)), 3)


@both
def test_more_matrices_than_blocks_with_64_bit_indices(device, gemm, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    for family in (skinny, tiny):
        monkeypatch.setattr(family, "MAX_BLOCKS", 5)
    check(device, gemm, *operands(2, 1, 2, batch=(70000,)))


@pytest.mark.parametrize("k_batch", [1, 2, 16])
def test_splits_meet_in_float32_before_the_epilogue(device, k_batch):
    column = np.zeros(8192, "bfloat16")
    column[0], column[1], column[-1] = 256, 1, -256
    ones, bias_relu = laid_out(np.ones((4, 8192), "bfloat16"), "contiguous"), ep.chain(ep.add, ep.relu)
    gemm = forced(ck.gemm, Skinny, splits=k_batch, k_lanes=128, thread_rows=4)
    assert_equal(
        check(device, gemm, ones, laid_out(column, "contiguous"), ds=[1], epilogue=bias_relu, k_batch=k_batch), 2
    )


def test_long_sums_are_taken_in_blocks(device):
    count = for_executor(device, emulator=1 << 20, otherwise=1 << 24)
    tenths = np.full(count, 0.1, "float32")
    total = check(device, forced(ck.gemm, Skinny, k_lanes=8), tenths, np.ones(count, "float32"), k_batch=1)
    assert abs(float(total) / tenths.sum(dtype="float64") - 1) < 3e-5  # a chain for each lane is off by over 1e-3


@on_a_gpu
def test_the_same_bits_every_time(device):
    a, b = map(device.put, operands(8, 8, 65536, dtype="float16"))
    assert len({device.get(SKINNY(a, b, out_dtype="float32")).tobytes() for _ in range(50)}) == 1


def empty(shape, dtype):
    raw = np.empty(np.prod(shape) * np.dtype(dtype).itemsize + 16, "u1")
    return raw[-raw.ctypes.data % 16 :][: raw.size - 16].view(dtype).reshape(shape)


@pytest.mark.parametrize(
    ("a", "b", "dtype", "kernel", "arch"),
    [
        ((9000, 9000), (9000,), "float32", "product_skinny", "sm_90a"),
        ((9000,), (9000, 9000), "float16", "product_skinny", "sm_80"),
        ((5000, 5000), (5000, 8), "float32", "product_skinny", "sm_90a"),
        ((10**7,), (10**7,), "complex128", "product_skinny", "sm_75"),
        ((10**5, 8, 8), (10**5, 8, 8), "float64", "product_tiny", "sm_90a"),
        ((10**6, 3, 3), (10**6, 3, 1), "float32", "product_tiny", "sm_75"),
        ((10**4, 15, 15), (10**4, 15, 15), "complex64", "product_tiny", "sm_120"),
    ],
    ids=str,
)
def test_they_are_chosen_unasked_and_do_not_spill(a, b, dtype, kernel, arch):
    steps = schedule(ck.gemm, empty(a, dtype), empty(b, dtype), target=replace(H100, arch=arch)).steps
    launch = next(step for step in steps if isinstance(step, Launch) and step.kernel.name != "pack")
    assert launch.kernel.name == kernel
    assert_builds_cleanly(launch.kernel, arch)
