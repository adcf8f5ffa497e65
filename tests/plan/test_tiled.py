"""The cp.async kernel: each engine's tiles, and the loaders and stores that they share."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan import arguments
from ckarray._plan.target import H100, Target
from ckarray._plan.tiled import Tiled
from tests.support import assert_equal, check, for_executor, laid_out, random
from tests.support.builds import assert_builds_cleanly
from tests.support.families import forced, schedule, taking
from tests.support.tiled import LAYOUTS, engine_of, operands

DTYPES = ["float64", "complex128", "float32", "complex64"]


def tiles(dtype, target=H100):
    engine = engine_of(dtype, target)
    return engine.tiles if engine else ()


# Each tile once. The layouts take turns, and so do the two widths of copy.
TILES = [
    pytest.param(dtype, tile, LAYOUTS[turn % 4], turn // 2 % 2, id=f"{dtype}-{'x'.join(map(str, tile[:5]))}")
    for dtype in DTYPES
    for turn, tile in enumerate(tiles(dtype))
]


def tiles_on(device, dtype):
    return tiles(dtype, device.target) or pytest.skip(f"this card has no engine for {dtype}")


def gemm(device, dtype):
    """One tile for all that does not depend on it, which spares compiling."""
    tile = next(tile for tile in tiles_on(device, dtype) if tile[:2] == (64, 32))
    return forced(ck.gemm, Tiled, tile=tile, stages=tile.stages[-1])


def rbf(acc, p, q, scale):
    return np.exp((p + q - 2 * acc) * scale)


@pytest.mark.parametrize(("dtype", "tile", "layout", "odd"), TILES)
@pytest.mark.sampled(12)
def test_each_tile_with_ragged_edges_and_more_k_tiles_than_stages(device, dtype, tile, layout, odd):
    if tile not in tiles_on(device, dtype):
        pytest.skip("this card has another engine")
    a, b = operands(tile.rows + 12 + odd, 2 * tile.columns + 4 + odd, 84 + odd, dtype, layout)
    check(device, forced(ck.gemm, Tiled, tile=tile, stages=tile.stages[0]), a, b, k_batch=1)


@pytest.mark.parametrize(
    ("dtype", "layout"), [(dtype, layout) for dtype in ("float64", "float32") for layout in LAYOUTS]
)
def test_operand_layouts_and_sums_shorter_than_the_ring(device, dtype, layout):
    for k in (4, 16, 20, 64):
        check(device, gemm(device, dtype), *operands(68, 36, k, dtype, layout), k_batch=1)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("form", ["ragged", "stepped", "reversed", "misaligned", "transposed"])
def test_any_view_is_read_and_written_in_place(device, dtype, form):
    a, b, residual, bias = (laid_out(random(shape, dtype), form) for shape in ((70, 38), (38, 34), (70, 34), (34,)))
    fused = {"ds": [residual, bias], "epilogue": ep.chain(ep.add, ep.multiply), "k_batch": 1}
    check(device, gemm(device, dtype), a, b, form=form, **fused)
    config = next(c for c in schedule(ck.gemm, a, b, **fused).candidates if isinstance(c, Tiled))
    assert schedule(ck.gemm, a, b, config=config, **fused).workspace_bytes == 0


def test_broadcast_rows_and_single_ones(device):
    a, b = operands(1, 35, 19, "float64")
    check(device, gemm(device, "float64"), np.broadcast_to(a, (67, 19)), b, k_batch=1)
    check(device, gemm(device, "float64"), a, b, k_batch=1)
    check(device, gemm(device, "float64"), b.T[:, :1], b[:1], k_batch=1)


@pytest.mark.parametrize(("a_batch", "b_batch"), [((3,), (3,)), ((), (4,)), ((2, 1, 2), (1, 3, 1))])
def test_batches_broadcast_with_no_copy(device, a_batch, b_batch):
    a, b = (laid_out(random(shape, "float64"), "contiguous") for shape in ((*a_batch, 66, 20), (*b_batch, 20, 34)))
    check(device, gemm(device, "float64"), a, b, k_batch=1)
    config = next(c for c in schedule(ck.gemm, a, b, k_batch=1).candidates if isinstance(c, Tiled))
    assert schedule(ck.gemm, a, b, k_batch=1, config=config).workspace_bytes == 0


def test_more_batches_and_bands_than_a_grid_axis_holds(device):
    batch = for_executor(device, emulator=20, otherwise=70000)
    a, b = (laid_out(random(shape, "float32"), "contiguous") for shape in ((batch, 4, 8), (batch, 8, 4)))
    check(device, gemm(device, "float32"), a, b, k_batch=1)
    check(device, gemm(device, "float32"), *operands(2200, 68, 8, "float32"), k_batch=1)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("k_batch", [2, 7, 1000])
def test_split_sums_run_the_epilogue_once(device, dtype, k_batch):
    a, b = (laid_out(random(shape, dtype), "contiguous") for shape in ((2, 66, 204), (2, 204, 36)))
    fused = {"ds": [random(36, dtype)], "epilogue": ep.chain(ep.add, ep.relu), "k_batch": k_batch}
    first, second = (check(device, gemm(device, dtype), a, b, **fused) for _ in range(2))
    assert first.tobytes() == second.tobytes()


def test_a_kernel_matrix(device):
    a, b = operands(70, 66, 32, "float64", "NT")
    ds = [(a**2).sum(1, keepdims=True), (b**2).sum(0), -0.01]
    check(device, gemm(device, "float64"), a, b, ds=ds, epilogue=rbf, k_batch=1)


@pytest.mark.parametrize(("dtype", "out_dtype"), [("float64", "float16"), ("float32", "complex64")])
def test_result_dtypes(device, dtype, out_dtype):
    check(device, gemm(device, dtype), *operands(68, 36, 20, dtype), out_dtype=out_dtype, k_batch=1)


def test_out_may_be_added_to_or_be_an_operand(device):
    run = gemm(device, "float64")
    check(device, run, *operands(68, 36, 20, "float64"), out=random((68, 36), "float64"), store="add", k_batch=1)
    ones = device.put(laid_out(np.ones((96, 96)), "contiguous"))
    assert_equal(device.get(run(ones, ones, out=ones, k_batch=1)), 96)


@pytest.mark.parametrize("dtype", DTYPES)
def test_non_finite_values_stay_in_their_row_and_column(device, dtype):
    a, b = operands(68, 36, 20, dtype)
    a[5, 19], b[0, 9] = np.inf, np.nan
    assert np.isfinite(check(device, gemm(device, dtype), a, b, k_batch=1)).sum() == 67 * 35


def test_float32_keeps_every_bit_and_its_largest_value(device):
    a = laid_out(np.full((64, 64), 1 + 2**-12, "float32"), "contiguous")
    a[0, 0] = np.finfo("float32").max
    identity = laid_out(np.eye(64, dtype="float32"), "contiguous")
    assert_equal(check(device, gemm(device, "float32"), a, identity, k_batch=1), a)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_long_sums_are_taken_in_blocks(device, dtype):
    check(device, gemm(device, dtype), *operands(68, 36, 300, dtype), k_batch=1)
    count = for_executor(device, emulator=1 << 13, otherwise=1 << 20)
    tenths, ones = (laid_out(np.full(*each, dtype), "contiguous") for each in (((4, count), 0.1), ((count, 4), 1)))
    totals = check(device, gemm(device, dtype), tenths, ones, k_batch=1)
    assert abs(totals / tenths[0].sum(dtype="complex128") - 1).max() < 2e-5  # one chain is off by over 6e-5


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(arguments, "INDEX_LIMIT", 0)
    check(device, gemm(device, "float64"), *operands(68, 36, 20, "float64"), form="reversed", k_batch=1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_is_chosen_unasked(device, dtype):
    tiles_on(device, dtype)
    size = for_executor(device, emulator=128, otherwise=1536)
    check(device, taking(ck.gemm, "product_tiled"), *operands(size, size, 64, dtype), precision="ieee")


def assert_no_spill(dtype, tile, layout, size, target):
    a, b = operands(size, size, size, dtype, layout)
    options = {"ds": [a[:, :1], b[0], 0.5], "epilogue": rbf, "k_batch": 1, "target": target}
    config = Tiled(tile, tile.stages[-1])
    (launch,) = schedule(ck.gemm, a, b, config=config, **options).steps
    assert_builds_cleanly(launch.kernel, target.arch)


@pytest.mark.parametrize(("dtype", "tile", "layout", "odd"), TILES)
@pytest.mark.sampled(12)
def test_no_tile_spills(dtype, tile, layout, odd):
    assert_no_spill(dtype, tile, layout, 200 + odd, H100)


@pytest.mark.parametrize(
    ("dtype", "arch"), [("float32", "sm_75"), ("float16", "sm_75"), ("float64", "sm_86"), ("float32", "sm_120")]
)
def test_cards_whose_matrix_units_would_lose_get_multiply_adds(dtype, arch):
    target = Target.of(arch, 68)
    a, b = operands(1024, 1024, 512, dtype)
    found = [c for c in schedule(ck.gemm, a, b, k_batch=1, target=target).candidates if isinstance(c, Tiled)]
    assert {config.tile.step_k for config in found} == {1}
    assert_no_spill(dtype, found[0].tile, "NN", 200, target)
