"""The general product kernel's tiles and splits, each forced in turn."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments, general
from ckarray._plan.general import General
from tests.support import check, for_executor, laid_out, random
from tests.support.families import forced


@pytest.mark.parametrize(("rows", "columns"), general._TILES)
@pytest.mark.parametrize(("dtype", "form"), [("float32", "contiguous"), ("complex128", "transposed")])
def test_each_tile(device, rows, columns, dtype, form):
    gemm = forced(ck.gemm, General, tile_rows=rows, tile_columns=columns)
    a, b = (laid_out(random(shape, dtype), form) for shape in ((2, rows + 67, 83), (83, columns + 3)))
    check(device, gemm, a, b, k_batch=1)


@pytest.mark.parametrize("k_batch", [2, 5, 64])
def test_a_split_may_begin_inside_a_tap(device, k_batch):
    x, w, bias = random((2, 7, 6, 10), "float32"), random((6, 3, 3, 5), "float32"), random(6, "float32")
    conv = forced(ck.grouped_conv, General, splits=min(k_batch, 3))  # the sum has three rounds
    check(device, conv, x, w, groups=2, padding=1, ds=[bias], epilogue=ep.chain(ep.add, ep.relu), k_batch=k_batch)


def test_long_sums_are_taken_in_blocks(device):
    count = for_executor(device, emulator=1 << 17, otherwise=1 << 22)
    tenths = np.full(count, 0.1, "float32")
    total = check(device, forced(ck.gemm, General, tile_rows=16), tenths, np.ones(count, "float32"), k_batch=1)
    assert abs(float(total) / tenths.sum(dtype="float64") - 1) < 3e-5  # one chain of additions is off by over 1e-3


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    x, w = laid_out(random((2, 9, 8, 6), "float32"), "reversed"), random((4, 3, 2, 3), "float32")
    check(device, forced(ck.grouped_conv, General), x, w, groups=2, padding=4, boundary="mirror", k_batch=2)


@pytest.mark.parametrize("value", [1, 2, 3, 7, 56, 641, 65535, 65537, (1 << 30) + 1, (1 << 31) - 1])
def test_divisors_are_exact_for_every_i32(value):
    _, packed = arguments.divisor(value)
    multiplier, shift = packed & 0xFFFFFFFF, packed >> 32
    top = (1 << 31) - 1
    for dividend in (0, value - 1, value, top // value * value - 1, top // value * value, top):
        assert (((dividend * multiplier >> 32) + dividend) & 0xFFFFFFFF) >> shift == dividend // value
