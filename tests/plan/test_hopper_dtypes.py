"""The Hopper kernel beyond 16-bit floats: TF32 products and their repair, complex64, and 8-bit types."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan.hopper import Hopper
from tests.support import FORMS, assert_equal, check, for_executor, laid_out, random
from tests.support.families import forced, schedule
from tests.support.hopper import CONV, GEMM, operands

FLT_MAX = np.finfo("float32").max
UPRIGHT = forced(ck.gemm, Hopper, transposed=False)


@pytest.mark.parametrize("dtype", ["float32", "complex64", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_operand_layouts(hopper_card, dtype, layout):
    gemm = forced(ck.gemm, Hopper, tile_rows=256, transposed=False)
    check(hopper_card, gemm, *operands(272, 80, 144, layout, dtype, batch=(2,)))


@pytest.mark.parametrize("dtype", ["float32", "complex64", "uint8"])
@pytest.mark.parametrize("form", FORMS)
def test_odd_sizes_in_any_view(hopper_card, dtype, form):
    a, b = (laid_out(random(shape, dtype), form) for shape in ((70, 77), (77, 131)))
    check(hopper_card, GEMM, a, b, form=form)


@pytest.mark.parametrize(
    ("a", "b"),
    [("uint8", "int8"), ("bool", "uint8"), ("float8_e5m2", "float8_e4m3fn"), ("float8_e4m3fn", "float8_e5m2")],
)
@pytest.mark.parametrize("k", [32, 64, 400])
def test_8_bit_pairings(hopper_card, a, b, k):
    check(hopper_card, GEMM, operands(72, 48, k, dtype=a)[0], operands(72, 48, k, dtype=b)[1], k_batch=2)


@pytest.mark.parametrize(("dtype", "scale"), [("int8", 0.002), ("float8_e4m3fn", 30.0)])
def test_8_bit_stores_saturate(hopper_card, dtype, scale):
    result = check(
        hopper_card, GEMM, *operands(72, 64, 128, dtype=dtype), ds=[scale], epilogue=ep.multiply, out_dtype=dtype
    )
    assert result.astype("f4").max() == (127 if dtype == "int8" else 448)


def test_float8_sums_are_promoted(hopper_card):
    ones = np.ones((64, 1 << 15), "float8_e4m3fn")
    ones[:, 0] = 448  # a 14-bit sum that began with its square could never grow by 1
    total = check(hopper_card, GEMM, ones, ones[:16].T, k_batch=1)
    assert (total >= 448**2 + (1 << 15) - 128).all()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(("k", "tile_k"), [(8, 8), (16, 16), (200, 32)])
def test_a_single_tf32_product_when_allowed(hopper_card, dtype, k, tile_k):
    a, b = operands(136, 40, k // (1 + (dtype == "complex64")), dtype=dtype)
    check(hopper_card, forced(ck.gemm, Hopper, tile_k=tile_k), a, b, precision="tf32")


@pytest.mark.parametrize(("precision", "k"), [("ieee", 512), ("auto", 16)])
def test_no_tf32_where_it_is_not_allowed(precision, k):
    candidates = schedule(ck.gemm, *operands(512, 512, k, dtype="float32"), precision=precision).candidates
    assert not any(isinstance(candidate, Hopper) for candidate in candidates)


def test_tf32_is_never_silent(hopper_card):
    a = np.full((128, 128), 1 + 2.0**-12, "float32")
    for pair in ((a, np.eye(128, dtype="float32")), (np.eye(128, dtype="float32"), a)):
        assert_equal(check(hopper_card, GEMM, *pair), a)


@pytest.mark.parametrize(
    ("bits", "expected"), [(0x7F800001, np.nan), (0x7FFFFFFF, np.nan), (0x7F800000, np.inf), (0x7F7FFFFF, FLT_MAX)]
)
@pytest.mark.parametrize("k_batch", [1, 3])
def test_extreme_values_give_what_plain_arithmetic_does(hopper_card, bits, expected, k_batch):
    a, ones = np.ones((136, 256), "float32"), np.ones((256, 72), "float32")
    a.view("uint32")[131, 100] = bits
    wanted = np.full((136, 72), 256, "float32")
    wanted[131] = expected
    put = hopper_card.put
    assert_equal(hopper_card.get(UPRIGHT(put(a), put(ones), k_batch=k_batch)), wanted)
    assert_equal(hopper_card.get(UPRIGHT(put(ones.T), put(a.T), k_batch=k_batch)), wanted.T)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("precision", ["auto", "tf32"])
def test_repair_keeps_signs_and_stays_in_its_row_and_column(hopper_card, dtype, precision):
    a, b = operands(136, 72, 96, dtype=dtype, batch=(2,))
    a[1, 5, 95], b[1, 0, 9], b[0, 3, 71] = np.inf, -np.inf, np.nan
    result = check(hopper_card, GEMM, a, b, ds=[2.0], epilogue=ep.add, precision=precision)
    assert np.isfinite(result).sum() == (135 + 136) * 71


@pytest.mark.parametrize("dtype", ["float32", "complex64", "int8"])
@pytest.mark.parametrize("k_batch", [1, 4])
def test_convolutions_share_the_loop(hopper_card, dtype, k_batch):
    x, w = (laid_out(random(shape, dtype), "contiguous") for shape in ((2, 9, 10, 64), (48, 3, 2, 32)))
    if dtype != "int8":
        x[1, 4, 4, 40] = np.inf
    check(hopper_card, CONV, x, w, groups=2, padding=1, stride=(1, 2), k_batch=k_batch)


def test_the_adjoint_conjugates_its_filters(hopper_card):
    dy, w = (laid_out(random(shape, "complex64"), "contiguous") for shape in ((2, 64, 32), (32, 3, 48)))
    options = {"input_shape": (2, 64, 48), "padding": 1}
    check(hopper_card, ck.grouped_conv_bwd_data, dy, w, **options)
    large = np.empty((64, 4096, 32), "complex64")
    steps = schedule(ck.grouped_conv_bwd_data, large, w, **options | {"input_shape": (64, 4096, 48)}).steps
    assert steps[-1].kernel.name == "product_hopper"


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("k", [64, 256, 4096])
def test_three_products_err_within_twice_a_chain_of_multiply_adds(hopper_card, k, positive):
    a, b = (abs(each) if positive else each for each in operands(128, 64, k, dtype="float32"))
    exact, chain = a.astype("f8") @ b.astype("f8"), np.zeros((128, 64), "float32")
    for term in range(k):
        chain = (chain + np.outer(a[:, term].astype("f8"), b[term])).astype("float32")
    ours = hopper_card.get(GEMM(hopper_card.put(a), hopper_card.put(b), k_batch=1))
    assert np.linalg.norm(ours - exact) <= 2 * np.linalg.norm(chain - exact)


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "int8"])
@pytest.mark.parametrize(("m", "n", "k", "batch"), [(4097, 4099, 4101, 1), (300, 300, 200001, 1), (3, 5, 65, 200000)])
def test_workspace_is_bounded_and_a_broadcast_batch_is_not_expanded(dtype, m, n, k, batch):
    a, b = np.empty((k, m), dtype).T, np.empty((batch, k, n), dtype)
    allowed = (4 if dtype == "complex64" else 2) * (a.nbytes + b.nbytes) + (64 << 20)
    for config in schedule(ck.gemm, a, b).candidates[::7]:
        assert schedule(ck.gemm, a, b, config=config).workspace_bytes <= allowed


def test_a_grid_past_65535_batches(hopper_card):
    batch = for_executor(hopper_card, emulator=70, otherwise=70000)
    check(hopper_card, GEMM, *operands(8, 8, 64, dtype="float32", batch=(batch,)))
