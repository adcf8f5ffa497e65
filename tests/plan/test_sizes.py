"""Every kernel family past 2^31 elements, and past the 65,535 blocks that a grid's later axes would hold.

Each case's arrays repeat a few random slices along one axis. The reference then needs only five repeats: between its
two edges the result repeats too, or, where that axis is summed, grows by the same amount with each repeat. The slices
are seven, so an offset that wraps at a power of two reads other values.
"""

import contextlib
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from filelock import FileLock
from numpy.lib.stride_tricks import as_strided

import ckarray as ck
import ckarray.epilogue as ep
from ckarray import reference
from ckarray._front import intake
from ckarray._plan.bank import Bank
from ckarray._plan.bundled import Bundled
from ckarray._plan.conversion import Converted
from ckarray._plan.depthwise_gradient import DepthwiseGradient
from ckarray._plan.elementwise.values import ByElement
from ckarray._plan.family import Config
from ckarray._plan.few_filters import TapsAsFilters
from ckarray._plan.fft import Fft, FftTiles
from ckarray._plan.fold import FoldPadding
from ckarray._plan.general import General
from ckarray._plan.halo_product import HaloProduct
from ckarray._plan.hopper import Hopper
from ckarray._plan.morphology.bits import AsBits
from ckarray._plan.morphology.slabs import ByChords
from ckarray._plan.narrow import Narrow
from ckarray._plan.narrow_gradient import NarrowGradient
from ckarray._plan.overlaps import AddOverlaps
from ckarray._plan.planner import ByOverlapAdd, InPasses
from ckarray._plan.pointwise import AsGemm
from ckarray._plan.pooling.compound import AsDense, AsPooling, ByAxes, LongWindow
from ckarray._plan.pooling.direct import ThreadPerRun, ThreadPerWindow
from ckarray._plan.pooling.footprint import ThreadPerChordRun
from ckarray._plan.pooling.gradient import Gather
from ckarray._plan.pooling.group import GroupPerWindow
from ckarray._plan.pooling.scatter import Scatter
from ckarray._plan.pooling.sliding import Sliding
from ckarray._plan.ranks.buckets import Buckets
from ckarray._plan.ranks.network import Network
from ckarray._plan.ranks.radix import Radix
from ckarray._plan.reduced_product import Resident
from ckarray._plan.reduced_product.pieces import PieceByPiece
from ckarray._plan.split import EmptySum
from ckarray._plan.stencil import InPieces, Marching, Stencil
from ckarray._plan.steps import Launch
from ckarray._plan.target import H100
from ckarray._plan.thin.skinny import Skinny
from ckarray._plan.thin.tiny import Tiny
from ckarray._plan.tiled import Tiled
from ckarray._plan.upsampling import Polyphase, UpsampledGeneral
from ckarray._problem.views import View
from ckarray._runtime.sources import SOURCE_DIR
from ckarray.reference._arrays import host
from tests.support import assert_equal
from tests.support.families import forced, matching, schedule
from tests.support.fused import banks_forced, resident

PERIOD = 7
ELEMENTS = (1 << 31) + (1 << 22)
SHARE_BYTES = 24 << 30  # the most that one test takes


class Case(NamedTuple):
    """`call(n)` gives the operands' shapes, then the options, for n slices."""

    family: type
    function: Any
    dtype: str
    call: Any


def layer(function, x, w, **options):
    """A layer that keeps its lengths and channels, in one of the three directions."""
    options |= {"padding": "same"}
    if function is ck.grouped_conv_bwd_weight:
        return x, x, options | {"weight_shape": w, "out_dtype": "float32"}
    return x, w, options | ({} if function is ck.grouped_conv else {"input_shape": x})


def images(family, function, dtype, channels, width, taps=3, **options):
    filters = channels, taps, taps, width
    return Case(
        family,
        function,
        dtype,
        lambda n: layer(function, (n, 12, 12, channels), filters, groups=channels // width, **options),
    )


def strided_adjoint(family, width):
    options = {"stride": 2, "padding": 1, "groups": 64 // width}
    return Case(
        family, ADJOINT, "f2", lambda n: ((n, 6, 6, 64), (64, 3, 3, width), options | {"input_shape": (n, 12, 12, 64)})
    )


def groups(family, function, width):
    return Case(
        family, function, "f2", lambda n: layer(function, (1, 60, 60, n * width), (n * width, 3, 3, width), groups=n)
    )


def planes(family, dtype, filters, **options):
    """Two planes of about 33000 x 33000, so that the second starts below 2^31 and ends above it."""
    options |= {"layout": "channels_first"}
    return Case(family, ck.grouped_conv, dtype, lambda n: layer(ck.grouped_conv, (1, 2, n, 33000), filters, **options))


def pooling(family, shape, window, **options):
    return Case(family, ck.pool, "f2" if "op" in options else "u1", lambda n: (shape(n), options | {"window": window}))


FORWARD, ADJOINT, GRADIENT = ck.grouped_conv, ck.grouped_conv_bwd_data, ck.grouped_conv_bwd_weight
WHOLE_FFT = {"method": "fft", "epilogue": ep.rint}
BYTES = {"out_dtype": "int8"}
RESAMPLING = BYTES | {"up": 3, "stride": 2}
FAR_APART = {"dilation": (200, 30), "boundary": "wrap"}
SLIDING_SUM = {"window": 5, "stride": 1, "padding": 2, "op": "sum"}
MEDIAN = {"op": "median", "stride": 1, "padding": "same"}

CASES = {
    "hopper rows": Case(Hopper, ck.gemm, "f2", lambda n: ((n, 64), (64, 64), {})),
    "hopper batches": Case(Hopper, ck.gemm, "i1", lambda n: ((n, 64, 64), (n, 64, 64), BYTES)),
    "hopper packed rows": Case(Hopper, ck.gemm, "f4", lambda n: ((n, 65), (65, 8), {})),
    "hopper scaled rows": Case(Hopper, ck.gemm, "f4", lambda n: ((n, 1024), (1024, 512), {"precision": "fast"})),
    "hopper odd rows": Case(Hopper, ck.gemm, "f2", lambda n: ((n, 129), (129, 64), {})),
    "hopper images": images(Hopper, FORWARD, "f2", 64, 64),
    "hopper adjoint": strided_adjoint(Hopper, 64),
    "hopper gradient": images(Hopper, GRADIENT, "f2", 64, 64),
    "tiled rows": Case(Tiled, ck.gemm, "f4", lambda n: ((n, 32), (32, 32), {"out_dtype": "float16"})),
    "tiled images": images(Tiled, FORWARD, "f2", 64, 64),
    "tiled gradient": images(Tiled, GRADIENT, "f2", 64, 64),
    "tiled planes": planes(Tiled, "f4", (1, 2, 3, 3)),
    "skinny rows": Case(Skinny, ck.gemm, "i1", lambda n: ((n, 4096), (4096,), {})),
    "skinny columns": Case(Skinny, ck.gemm, "i1", lambda n: ((4096,), (4096, 16 * n), {})),
    "skinny dot": Case(Skinny, ck.gemm, "i1", lambda n: ((9 * n,), (9 * n,), {})),
    "tiny batches": Case(Tiny, ck.gemm, "i1", lambda n: ((n, 4, 4), (n, 4, 4), BYTES)),
    "1x1 gradient": images(AsGemm, GRADIENT, "f2", 64, 64, taps=1),
    "pieces images": Case(InPieces, FORWARD, "f2", lambda n: layer(FORWARD, (n, 64, 64, 1), (1, 3, 3, 1), **FAR_APART)),
    "general planes": planes(General, "f2", (2, 1, 3, 3), groups=2),
    "general batches": Case(General, ck.gemm, "i1", lambda n: ((n, 64, 64), (n, 64, 64), BYTES)),
    "converted rows": Case(Converted, ck.gemm, "f2", lambda n: ((n, 256), (256, 8), {"out_dtype": "float64"})),
    "empty sum": Case(EmptySum, ck.gemm, "i1", lambda n: ((n, 0), (0, 64), BYTES | {"ds": [3], "epilogue": ep.add})),
    "bundled groups": groups(Bundled, FORWARD, 4),
    "bundled images": images(Bundled, FORWARD, "f2", 32, 8),
    "narrow groups": groups(Narrow, FORWARD, 1),
    "narrow adjoint": strided_adjoint(Narrow, 1),
    "narrow planes": planes(Narrow, "f2", (2, 1, 3, 3), groups=2),
    "halo images": images(HaloProduct, FORWARD, "f4", 32, 8),
    "halo adjoint": strided_adjoint(HaloProduct, 16),
    "narrow gradient groups": groups(NarrowGradient, GRADIENT, 2),
    "narrow gradient images": images(NarrowGradient, GRADIENT, "f2", 32, 8),
    "depthwise gradient groups": groups(DepthwiseGradient, GRADIENT, 1),
    "depthwise gradient images": images(DepthwiseGradient, GRADIENT, "f2", 32, 1),
    "stencil plane": Case(Stencil, ck.correlate, "i1", lambda n: ((n, 4000), (3, 3), BYTES | {"mode": "same"})),
    "stencil signals": Case(Stencil, ck.convolve, "i1", lambda n: ((n, 999), (n, 5), BYTES | {"axes": 1})),
    "separable plane": Case(
        Marching, ck.correlate_separable, "i1", lambda n: ((n, 4000), (2, 3), BYTES | {"mode": "same"})
    ),
    "polyphase signal": Case(Polyphase, ck.convolve, "i1", lambda n: ((10 * n,), (31,), RESAMPLING)),
    "upsampled signal": Case(UpsampledGeneral, ck.convolve, "i1", lambda n: ((10 * n,), (31,), RESAMPLING)),
    "fft signal": Case(Fft, ck.convolve, "f2", lambda n: ((100 * n,), (301,), WHOLE_FFT)),
    "fft tiles": Case(FftTiles, ck.convolve, "f2", lambda n: ((100 * n,), (301,), WHOLE_FFT)),
    "fft tiles of channels": images(FftTiles, FORWARD, "f2", 2, 2, **WHOLE_FFT),
    "overlapping images": Case(
        ByOverlapAdd,
        ADJOINT,
        "f2",
        lambda n: ((n, 31, 8), (8, 33, 1), {"stride": 32, "input_shape": (n, 993, 1)}),
    ),
    "images of few filters": Case(TapsAsFilters, FORWARD, "f4", lambda n: ((n, 32, 64), (2, 3, 64), {"padding": 1})),
    "fold images": images(InPasses, ADJOINT, "f2", 32, 1, boundary="reflect"),
    "pool by threads": pooling(ThreadPerWindow, lambda n: (n, 9, 64), 2, axes=1, stride=1, padding=1),
    "pool by runs": pooling(ThreadPerRun, lambda n: (2 * n, 4096), 2),
    "pool by groups": pooling(GroupPerWindow, lambda n: (n, 4096), 4096, axes=1, op="sum"),
    "pool by chords": pooling(ThreadPerChordRun, lambda n: (n, 4096), None, footprint=np.tri(3), stride=1, op="sum"),
    "pool by groups, with holes": pooling(
        GroupPerWindow, lambda n: (n, 4096), None, footprint=np.arange(4096) % 3, axes=1, stride=1, op="sum"
    ),
    "pool sliding": pooling(Sliding, lambda n: (n, 4096), 5, stride=1),
    "pool by axes": pooling(ByAxes, lambda n: (n, 64, 64), 97, axes=(1, 2), stride=1, padding=48, op="sum"),
    "pool as dense": pooling(AsDense, lambda n: (n, 4096), 67, axes=1, stride=2, dilation=5),
    "pool long": pooling(LongWindow, lambda n: (200 * n,), 1001, stride=1, op="sum"),
    "median network": pooling(Network, lambda n: (n, 4096), 3, **MEDIAN),
    "median buckets": pooling(Buckets, lambda n: (n, 4096), (3, 4), **MEDIAN),
    "median radix": pooling(Radix, lambda n: (n, 4096), 4096, axes=1, op="quantile", q=0.2),
    "pool by tables": pooling(ByChords, lambda n: (n, 4096), None, footprint=np.tri(5), stride=1, padding=2),
    "pool as bits": Case(AsBits, ck.pool, "?", lambda n: ((n, 4099), {"footprint": np.eye(2), "stride": 1})),
    "pool gather": Case(
        Gather, ck.pool_bwd, "f2", lambda n: ((n, 1024), {"window": 2, "op": "mean", "input_shape": (2 * n, 2048)})
    ),
    "pool sliding gradient": Case(
        AsPooling, ck.pool_bwd, "f2", lambda n: ((n, 4096), SLIDING_SUM | {"input_shape": (n, 4096)})
    ),
}


def repeated(xp, block, shape):
    """`block`, again and again along the one axis where `shape` is longer."""
    for axis in np.flatnonzero(np.subtract(shape, block.shape)):
        rows = xp.asarray(block.reshape(math.prod(shape[:axis]), 1, -1).view("u1"))
        whole = xp.broadcast_to(rows, (len(rows), shape[axis] // block.shape[axis], rows.shape[2])).copy()
        return whole.view(block.dtype).reshape(shape)
    return xp.asarray(block)


def arguments(xp, case, repeats):
    """With so many zeros, every sum is exact in the result's dtype."""
    *shapes, options = case.call(PERIOD * repeats)
    rng, operands = np.random.default_rng(0), []
    for shape, unit in zip(shapes, case.call(PERIOD), strict=False):
        values = rng.integers(0, 256, unit) if case.dtype == "u1" else rng.choice([-1, 0, 0, 0, 1], unit)
        block = values.astype(case.dtype)
        operands.append(repeated(xp, block, shape) if block.size else xp.empty(shape, case.dtype))
    return operands, options


def expected(case, repeats):
    operands, options = arguments(np, case, repeats)
    return getattr(reference, case.function.__name__)(*operands, **options)


def repeats_needed(case):
    """For the largest array, be it an operand or the result, to pass 2^31 elements."""

    def sizes(repeats):
        *shapes, options = case.call(PERIOD * repeats)
        return np.array([math.prod(shape) for shape in (*shapes, options.get("input_shape", ()))])

    return -(-ELEMENTS // int((sizes(2) - sizes(1)).max() or PERIOD * 64))


def assert_continues(xp, result, case, repeats):
    four, five = expected(case, 4), expected(case, 5)
    if four.shape == five.shape:
        assert (five != four).any()
        assert_equal(host(result), four + (repeats - 4) * (five - four))
        return
    (axis,) = np.flatnonzero(np.subtract(five.shape, four.shape))
    step, rows = (five.size - four.size) // math.prod(four.shape[:axis]), math.prod(four.shape[:axis])
    result, four = result.reshape(rows, -1), xp.asarray(four.reshape(rows, -1).astype(result.dtype))
    edge = four.shape[1] // 2
    between = result[:, edge : edge + (repeats - 4) * step].reshape(rows, -1, step)
    assert (between == four[:, None, edge - step : edge]).all()
    assert (xp.concatenate([result[:, :edge], result[:, edge + (repeats - 4) * step :]], axis=1) == four).all()


def target_of(array):
    return intake.take(["x"], [array])[0].target


def config_of(case, candidates):
    """None leaves the cases that need NVIDIA's tensor cores to whatever another card would choose."""
    configs = matching(candidates, case.family, {})
    assert configs or case.family in (Hopper, AsGemm, Bundled, NarrowGradient), (
        f"no {case.family.__name__} among {candidates}"
    )
    return configs[0] if configs else None


def unbacked(xp, case, repeats):
    """Arrays to plan with, which must not be touched."""
    *shapes, options = case.call(PERIOD * repeats)
    if xp is np:
        strides = [View.contiguous(0, np.dtype(case.dtype), shape).strides for shape in shapes]
        return [as_strided(np.zeros(64, case.dtype), *layout) for layout in zip(shapes, strides, strict=True)], options
    little = xp.empty(64)
    memory = xp.cuda.MemoryPointer(xp.cuda.UnownedMemory(little.data.ptr, SHARE_BYTES, little), 0)
    # Apart, or a dot product would be planned as a vector's with itself.
    return [xp.ndarray(shape, case.dtype, memory + 256 * place) for place, shape in enumerate(shapes)], options


@contextlib.contextmanager
def share_of_the_card(cp):
    """Workers take turns, so that together they leave a third of the memory to other tests."""
    shares = cp.cuda.Device().mem_info[1] * 2 // 3 // SHARE_BYTES
    if not shares:
        pytest.skip("the card has too little memory")
    pool = cp.cuda.MemoryPool()
    pool.set_limit(SHARE_BYTES)
    with FileLock(Path(os.environ["CKARRAY_CACHE_DIR"], f"share-{os.getpid() % shares}")):
        try:
            with cp.cuda.using_allocator(pool.malloc):
                yield
        finally:
            pool.free_all_blocks()


@pytest.fixture
def roomy(cp):
    with share_of_the_card(cp):
        yield cp


@pytest.mark.parametrize("name", CASES)
def test_past_2_to_the_31(cp, name):
    case, repeats = CASES[name], repeats_needed(CASES[name])
    operands, options = unbacked(cp, case, repeats)
    config = config_of(case, schedule(case.function, *operands, target=target_of(operands[0]), **options).candidates)
    plan = ck.plan(case.function, *operands, config=config, **options)  # compiles while another worker has its turn
    with share_of_the_card(cp):
        result = plan(*arguments(cp, case, repeats)[0], ds=options.get("ds", ()))
        assert max(array.size for array in (*operands, result)) > 1 << 31
        assert_continues(cp, result, case, repeats)
        del result


def families(base=Config):
    return {each for family in base.__subclasses__() for each in (family, *families(family)) if hasattr(each, "route")}


def test_the_cases_reach_every_family_and_kernel_with_more_than_65535_slices():
    # These have tests of their own below.
    kernels = {"pool_scatter", "elementwise", "reduce", "select_least", "product_reduced", "pack_stages", "filter_bank"}
    long = {Scatter, ByElement, Resident, PieceByPiece, Bank}
    long |= {FoldPadding, AddOverlaps}  # passes of "fold images" and of "overlapping images"
    for case in CASES.values():
        operands, options = unbacked(np, case, repeats_needed(case))
        config = matching(schedule(case.function, *operands, **options).candidates, case.family, {})[0]
        steps = schedule(case.function, *operands, target=H100, config=config, **options).steps
        kernels |= {step.kernel.name for step in steps if isinstance(step, Launch)}
        long |= {case.family} if PERIOD * repeats_needed(case) > 65535 else set()
    assert kernels == {path.stem for path in SOURCE_DIR.glob("kernels/*.cu")}
    assert long == families()


def test_the_planners_own_choice_on_two_planes_of_33000_by_33000(roomy):
    x, w = roomy.ones((1, 2, 33000, 33000), "float16"), roomy.ones((2, 1, 3, 3), "float16")
    y = ck.grouped_conv(x, w, padding=1, groups=2, layout="channels_first")[0]
    assert_equal(y[:, ::32999, ::32999].get(), 4)
    assert_equal(y[:, ::32999, 1:-1].get(), 6)
    assert_equal(y[:, 1:-1, ::32999].get(), 6)
    assert (y[:, 1:-1, 1:-1] == 9).all()


@pytest.mark.parametrize("window", [4096, ELEMENTS])
def test_indices_past_2_to_the_31(roomy, window):
    x = roomy.zeros(ELEMENTS, "uint8")
    x[-5] = 7
    values, indices = ck.pool(x, window, return_indices=True)
    assert (int(values.sum()), int(values[-1]), int(indices[-1])) == (7, 7, x.size - 5)


@pytest.mark.parametrize("shape", [(ELEMENTS,), (ELEMENTS // 4096, 4096)])
def test_a_fused_function_past_2_to_the_31(roomy, shape):
    def function(x):
        return 9 - x, (x * 2).sum(0), x.argmax(), (9 - x).argsort()[..., :2]

    x = roomy.zeros(shape, "uint8")
    x.ravel()[-5] = 7
    flipped, sums, peak, order = ck.fuse(function)(x)
    assert (int(flipped.ravel()[-5]), int(roomy.count_nonzero(flipped == 9))) == (2, x.size - 1)
    assert (int(sums.sum()), int(peak)) == (14, x.size - 5)
    assert order.ravel()[-2:].tolist() == [shape[-1] - 5, 0]


@pytest.mark.parametrize("shape", [(ELEMENTS,), (ELEMENTS // 4096, 4096)])
def test_a_filter_bank_past_2_to_the_31(roomy, shape):
    def spread(x):
        return ck.pool(x + 1, 3, stride=1, padding="same") - ck.pool(x, 3, op="min", stride=1, padding="same")

    x = roomy.zeros(shape, "uint8")
    x.ravel()[-5] = 7
    with banks_forced():
        found, peak = ck.fuse(spread)(x), ck.fuse(lambda x: spread(x).argmax())(x)
    assert (found.ravel()[-7:].tolist(), int(roomy.count_nonzero(found > 1))) == ([1, 8, 8, 8, 1, 1, 1], 3 * x.ndim)
    assert int(peak) == x.size - 6 - 4096 * (x.ndim - 1)


@pytest.mark.parametrize("depth", [16, 400])
def test_a_reduced_product_past_2_to_the_31(roomy, depth):
    """The shorter sum is reduced in registers, and the longer in pieces."""
    x, c = roomy.zeros((ELEMENTS // 4096, depth), "float32"), roomy.zeros((4096, depth), "float32")
    x[-1, -1], c[-5, -1] = 2, 3
    assert int(ck.fuse(lambda x, c: (x @ c.T).argmax())(x, c)) == len(x) * len(c) - 5
    assert ck.fuse(lambda x, c: (-(c @ x.T)).argsort()[:, :2])(x, c)[-5].tolist() == [len(x) - 1, 0]


def test_a_resident_operand_past_2_to_the_31(roomy):
    x, c = roomy.zeros((ELEMENTS // 64, 64), "float16"), roomy.zeros((200, 64), "float16")
    x[-1, -1], c[-5, -1] = 2, 3
    with resident() as taken:
        assert ck.fuse(lambda x, c: (x @ c.T).argmax(1))(x, c)[-2:].tolist() == [0, 195]
        assert ck.fuse(lambda x, c: (x @ c.T).argmax(0))(x, c)[-5:-3].tolist() == [len(x) - 1, 0]
    assert taken


def test_a_gradient_from_indices_past_2_to_the_31(roomy):
    shape = (ELEMENTS // 4096, 4096)
    dy = roomy.ones((shape[0] // 4, 1024), "float16")
    indices = roomy.full(dy.shape, -1)
    indices[-1, -1] = ELEMENTS - 2
    dx = ck.pool_bwd(dy, 4, input_shape=shape, indices=indices)
    assert (float(dx[-1, -2]), float(dx.sum(dtype="float32"))) == (1, 1)


def test_a_scattered_gradient_past_2_to_the_31(roomy):
    """Integers take the least workspace. Each window's winner is its fourth element."""
    shape, outputs = (ELEMENTS // 8192, 8192), 449
    dy = roomy.ones((shape[0], outputs), "int8")
    indices = 8192 * roomy.arange(shape[0])[:, None] + (16 * roomy.arange(outputs) + 3)
    options = {"input_shape": shape, "indices": indices, "axes": 1, "stride": 16, "out_dtype": "int8"}
    dx = ck.plan(ck.pool_bwd, dy, 1024, config=Scatter(), **options)(dy, indices=indices)
    assert (dx[:, 3 : 16 * outputs : 16] == 1).all()
    assert int(roomy.count_nonzero(dx)) == dy.size


def test_ds_and_the_copy_into_an_overlapping_out_past_2_to_the_31(roomy):
    block = np.random.default_rng(0).integers(-1, 2, (PERIOD, 64), "int8")
    a = repeated(roomy, block, (ELEMENTS // block.size * PERIOD, 64))
    ck.gemm(a, roomy.ones((64, 64), "int8"), ds=[a], epilogue=ep.subtract, out=a)
    assert (
        a.reshape(-1, block.size) == roomy.asarray(block.sum(1, keepdims=True) - block).astype("int8").ravel()
    ).all()


@pytest.mark.parametrize(("family", "dtype"), [(Hopper, "float16"), (Tiled, "float32"), (General, "float16")])
def test_ragged_groups_past_2_to_the_31(roomy, family, dtype):
    rows = ELEMENTS // 64
    a, b = roomy.ones((rows, 64), dtype), roomy.arange(1, 4).astype(dtype)[:, None, None] * roomy.ones((64, 64), dtype)
    ends = [5, rows - 1001, rows - 3]
    found = forced(ck.grouped_gemm, family)(a, b, roomy.asarray(ends), out_dtype="uint8")
    for start, end, value in zip([0, *ends], [*ends, rows], [64, 128, 192, 0], strict=True):
        assert (found[start:end] == value).all()


@pytest.mark.parametrize(("family", "dtype"), [(Hopper, "float16"), (Tiled, "float32")])
def test_a_triangle_past_2_to_the_31(roomy, family, dtype):
    values = (roomy.arange(math.isqrt(ELEMENTS) + 1) % PERIOD).astype("uint8")
    a = roomy.zeros((len(values), 16), dtype)
    a[:, 3] = values
    found = forced(ck.gemm, family, triangle=True)(a, a.T, out_dtype="uint8")
    assert (found == values[:, None] * values).all()
