"""A small call for each kernel. It is what the compilers build for other cards, and what `make sanitize` runs."""

from unittest import mock

import numpy as np

import ckarray as ck
import ckarray.epilogue as ep
import ckarray.ndimage as ndi
from ckarray._plan import planner
from ckarray._plan.bundled import Bundled
from ckarray._plan.conversion import Converted
from ckarray._plan.depthwise_gradient import DepthwiseGradient
from ckarray._plan.fft import Fft, FftTiles
from ckarray._plan.general import General
from ckarray._plan.halo_product import HaloProduct
from ckarray._plan.hopper import Hopper
from ckarray._plan.morphology.bits import AsBits
from ckarray._plan.morphology.slabs import ByChords
from ckarray._plan.narrow import Narrow
from ckarray._plan.narrow_gradient import NarrowGradient
from ckarray._plan.planner import ByOverlapAdd, InPasses
from ckarray._plan.pooling.compound import LongWindow
from ckarray._plan.pooling.direct import ThreadPerRun, ThreadPerWindow
from ckarray._plan.pooling.footprint import ThreadPerChordRun
from ckarray._plan.pooling.gradient import Gather
from ckarray._plan.pooling.group import GroupPerWindow
from ckarray._plan.pooling.scatter import Scatter
from ckarray._plan.pooling.sliding import Sliding
from ckarray._plan.ranks.buckets import Buckets
from ckarray._plan.ranks.network import Network
from ckarray._plan.ranks.radix import Radix
from ckarray._plan.stencil import Marching, Stencil
from ckarray._plan.steps import Launch
from ckarray._plan.thin.skinny import Skinny
from ckarray._plan.thin.tiny import Tiny
from ckarray._plan.tiled import Tiled
from ckarray._plan.upsampling import Polyphase, UpsampledGeneral
from tests.support import check, laid_out, random, sampling
from tests.support.families import forced, matching_fits, problem_of, schedule
from tests.support.fused import check_fused, launches_of, resident


def data(*shape, dtype="float32"):
    return laid_out(random(shape, dtype), "contiguous")


def between_elements(values):
    """At an address that is no multiple of the element's size."""
    return np.frombuffer(bytearray(b"xx" + values.tobytes()), values.dtype, offset=2).reshape(values.shape)


def matrices(m, n, k, dtype):
    return data(m, k, dtype=dtype), data(k, n, dtype=dtype)


def ragged(dtype):
    return data(200, 64, dtype=dtype), data(3, 64, 72, dtype=dtype), np.array([5, 5, 170])


TALL = data(64, 136)
FUSED = {"ds": [data(72), data(136, 72), 0.5], "epilogue": lambda acc, b, r, s: ep.gelu_tanh(acc + b) * s + r}
IMAGES, FILTERS = data(2, 13, 12, 64, dtype="float16"), data(64, 3, 3, 64, dtype="float16")
WINDOWS = {"stride": 2, "padding": 1, "layout": "channels_last", "return_indices": True}
DEPTHWISE = {"weight_shape": (64, 5, 5, 1), "groups": 64, "padding": 2}
ADJOINT = {"input_shape": (2, 13, 12, 3), "padding": 1, "boundary": "mirror"}
UPSAMPLING = {"input_shape": (2, 13, 18, 3), "stride": 4}
NARROW_GRADIENT = {"weight_shape": (64, 3, 3, 4), "groups": 16, "padding": 1}
WINNERS = {"stride": 1, "padding": 10, "boundary": "reflect", "input_shape": (40,), "indices": np.arange(40) // 3 * 3}
HOLES = {"footprint": np.tri(11), "stride": 1, "padding": 1}
MEDIAN = {"op": "median", "stride": 1, "padding": "same"}
DISK = {"footprint": np.hypot(*np.ogrid[-4:5, -4:5]) <= 4, "stride": 1, "padding": "same"}
PLANAR = {"groups": 13, "layout": "channels_first"}


# Each: the function, the family and the fields of its config, the operands and the options.
SAMPLES = {
    "shared tile": (ck.gemm, Hopper, {"ping_pong": False, "cluster": 2}, matrices(264, 256, 328, "bfloat16"), {}),
    "fused": (ck.gemm, Hopper, {"ping_pong": True}, matrices(136, 72, 200, "float16"), FUSED),
    "joined": (ck.gemm, Hopper, {"joins": True}, matrices(136, 72, 1000, "float16"), FUSED),
    "sliced": (ck.gemm, Hopper, {}, matrices(131, 77, 301, "float32"), {"k_batch": 2}),
    "scaled": (ck.gemm, Hopper, {"is_scaled": True}, matrices(131, 77, 301, "float32"), {"precision": "fast"}),
    "triangle": (ck.gemm, Hopper, {"triangle": True}, (TALL.T, TALL), {}),
    "tiled triangle": (ck.gemm, Tiled, {"triangle": True}, (TALL.T, TALL), {"precision": "ieee"}),
    "ragged": (ck.grouped_gemm, Hopper, {}, ragged("bfloat16"), {}),
    "tiled ragged": (ck.grouped_gemm, Tiled, {}, ragged("float32"), {}),
    "general ragged": (ck.grouped_gemm, General, {}, ragged("int32"), {}),
    "float8": (ck.gemm, Hopper, {}, matrices(136, 80, 272, "float8_e4m3fn"), {}),
    "bools": (ck.gemm, Hopper, {}, matrices(136, 80, 272, "bool"), {}),
    "im2col": (ck.grouped_conv, Hopper, {}, (IMAGES, FILTERS), {"padding": 1, "stride": (1, 2)}),
    "sliding": (
        ck.grouped_conv,
        Hopper,
        {"stage_taps": 3},
        (data(2, 16, 9, 7), data(40, 16, 3, 3)),
        {"layout": "channels_first", "padding": 1, "boundary": "wrap"},
    ),
    "residues": (
        ck.grouped_conv_bwd_data,
        Hopper,
        {},
        (IMAGES, FILTERS),
        {"input_shape": (2, 27, 26, 64), "stride": 2},
    ),
    "transposed im2col": (
        ck.grouped_conv_bwd_weight,
        Hopper,
        {"box_channels": 64},
        (IMAGES, IMAGES),
        {"weight_shape": FILTERS.shape, "padding": 1},
    ),
    "tiled float64": (ck.gemm, Tiled, {}, matrices(136, 72, 77, "float64"), FUSED),
    "tiled float32": (ck.gemm, Tiled, {}, matrices(131, 77, 301, "float32"), {}),
    "unrolled": (
        ck.grouped_conv,
        Tiled,
        {},
        (data(2, 6, 13, 12), data(20, 6, 3, 3)),
        {"padding": 1, "layout": "channels_first"},
    ),
    "skinny": (ck.gemm, Skinny, {}, matrices(77, 3, 1001, "float32"), {"k_batch": 2}),
    "packed": (ck.gemm, Skinny, {"packs_w": True}, (data(70, 600), data(600, 5, dtype="complex128")), {}),
    "copies": (ck.gemm, Skinny, {}, (between_elements(data(77, 101)), data(101, 3)), {}),
    "tiny": (ck.gemm, Tiny, {}, (data(301, 3, 5, dtype="complex64"), data(301, 5, 3)), {}),
    "general": (ck.gemm, General, {}, (data(136, 90, dtype="float8_e5m2"), data(90, 72, dtype="int8")), FUSED),
    "converted": (ck.gemm, Converted, {"dtype": "f8"}, (data(72, 150, dtype="i4"), data(150, 40, dtype="i2")), {}),
    "gather": (
        ck.grouped_conv,
        General,
        {},
        (IMAGES, data(8, 3, 3, 16)),
        {"groups": 4, "padding": 2, "boundary": "wrap"},
    ),
    "narrow": (ck.grouped_conv, Narrow, {}, (IMAGES, data(64, 3, 3, 2, dtype="float16")), {"groups": 32, "padding": 1}),
    "halo": (
        ck.grouped_conv,
        HaloProduct,
        {},
        (IMAGES.astype("f4"), data(24, 3, 3, 32, dtype="f4")),
        {"groups": 2, "padding": 1},
    ),
    "tiled half": (ck.grouped_conv, Tiled, {}, (IMAGES, FILTERS), {"padding": 1, "boundary": "reflect"}),
    "bundled": (ck.grouped_conv, Bundled, {}, (IMAGES, data(64, 3, 3, 4, dtype="float16")), {"groups": 16}),
    "narrow gradient": (ck.grouped_conv_bwd_weight, NarrowGradient, {}, (IMAGES, IMAGES), NARROW_GRADIENT),
    "tf32 gradient": (ck.grouped_conv_bwd_weight, NarrowGradient, {}, (IMAGES.astype("f4"),) * 2, NARROW_GRADIENT),
    "taps by fma": (ck.grouped_conv_bwd_weight, DepthwiseGradient, {"by_mma": False}, (IMAGES, IMAGES), DEPTHWISE),
    "taps by mma": (ck.grouped_conv_bwd_weight, DepthwiseGradient, {"by_mma": True}, (IMAGES, IMAGES), DEPTHWISE),
    "banded": (ck.grouped_conv, Narrow, {"banded": True}, (IMAGES, data(13, 1, 5, 5, dtype="f2")), PLANAR),
    "stencil": (ck.correlate, Stencil, {}, (data(70, 301, dtype="uint8"), data(5, 5)), {"boundary": "reflect"}),
    "marching": (ck.correlate, Stencil, {"marching": True}, (data(12, 30, 44), data(3, 3, 3)), {"cval": 1.0}),
    "exchanged": (ck.correlate, Stencil, {}, (data(5, 5), data(30, 50)), {}),
    "separable": (ck.convolve_separable, Stencil, {}, (data(70, 140), [data(3), data(3)]), {"stride": 2}),
    "separable image": (ck.convolve_separable, Marching, {}, (data(70, 141), [data(19), data(19)]), {}),
    "separable volume": (ck.convolve_separable, Marching, {}, (data(12, 30, 45, dtype="u2"), [data(5)] * 3), {}),
    "looped": (ck.convolve, Stencil, {}, (data(5000), data(77)), {"boundary": "mirror"}),
    "polyphase": (ck.convolve, Polyphase, {"group": 8, "slots": 4}, (data(3000), data(61)), {"up": 5, "stride": 3}),
    "upsampled": (ck.correlate, UpsampledGeneral, {}, (data(20, 30, dtype="uint8"), data(5, 5)), {"up": (2, 3)}),
    "overlaps": (ck.grouped_conv_bwd_data, ByOverlapAdd, {}, (data(2, 3, 4, 2), data(2, 5, 5, 3)), UPSAMPLING),
    "fold": (ck.grouped_conv_bwd_data, InPasses, {}, (data(2, 13, 12, 2), data(2, 3, 3, 3)), ADJOINT),
    "real fft": (ck.convolve, Fft, {}, (data(10, 40, 41, dtype="float16"), data(3, 11, 11)), {"method": "fft"}),
    "fft tiles": (
        ck.correlate,
        FftTiles,
        {"points": 512, "by_columns": True},
        (data(12, 90, dtype="uint8"), data(5, 11)),
        {"method": "fft", "boundary": "mirror"},
    ),
    "complex fft": (ck.correlate, Fft, {}, (data(9000, dtype="c16"), data(99, dtype="c16")), {"method": "fft"}),
    "vector pool": (ck.pool, ThreadPerWindow, {"width": 8}, (IMAGES, 3), WINDOWS),
    "wide pool": (ck.pool, GroupPerWindow, {}, (data(150, 150, dtype="bfloat16"), 150), {"op": "l2"}),
    "scaled pool": (ck.pool, Sliding, {}, (data(50, 70, dtype="float64"), 5), {"op": "l2", "stride": 1}),
    "footprint": (ck.pool, ThreadPerChordRun, {"run": 8}, (data(40, 50),), HOLES | {"op": "std", "cval": 1}),
    "wide footprint": (ck.pool, GroupPerWindow, {}, (data(12, 14),), HOLES | {"op": "mean"}),
    "pool of runs": (ck.pool, ThreadPerRun, {"run": 8}, (data(20, 48, dtype="uint16"), 2), {}),
    "sliding pool": (ck.pool, Sliding, {"marches_down": True}, (data(150, 70), 7), {"stride": 1, "padding": 3}),
    "strided pool": (ck.pool, Sliding, {"lanes": 2}, (data(40, 71, dtype="uint8"), 7), {"stride": 2, "padding": 3}),
    "scanned pool": (
        ck.pool,
        Sliding,
        {"scans_planes": True, "stages": 2},
        (data(12, 9, 21), 5),
        {"stride": 1, "cval": 1, "padding": 2},
    ),
    "long pool": (ck.pool, LongWindow, {}, (data(900), 70), {"stride": 1, "op": "sum"}),
    "median network": (ck.pool, Network, {}, (data(30, 70, dtype="float16"), 3), MEDIAN),
    "median buckets": (ck.pool, Buckets, {"in_shared": True}, (data(30, 40), 9), MEDIAN),
    "far buckets": (ck.pool, Buckets, {"in_shared": False}, (data(700, dtype="int64"), 99), MEDIAN),
    "split median": (ck.pool, Radix, {"is_split": True}, (data(9000), 9000), {"op": "median"}),
    "chords": (ck.pool, ByChords, {}, (data(40, 70),), DISK | {"boundary": "reflect"}),
    "paired chords": (ck.pool, ByChords, {}, (data(40, 70, 3, dtype="uint8"),), DISK | {"axes": (0, 1), "cval": 9}),
    "bits": (ck.pool, AsBits, {}, (data(41, 150, dtype="bool"),), DISK | {"op": "min"}),
    "pool gradient": (ck.pool_bwd, Gather, {}, (data(9, 8), 3), {"op": "mean", "stride": 2, "input_shape": (19, 17)}),
    "scatter": (ck.pool_bwd, Scatter, {}, (data(40), 21), WINNERS),
}


# Those of the kernels that only a fused function reaches.
FUSED_SAMPLES = {
    "bank": (lambda x: ndi.gaussian_filter(x * x, 1) - ndi.uniform_filter(x, 5, mode="constant"), data(30, 70)),
    "bank, reduced": (lambda x: np.hypot(ndi.sobel(x, 0), ndi.sobel(x, 2)).argmax(2), data(5, 12, 40)),
    "elementwise": (lambda x, y: (np.exp(x) * y, x > y), data(70, 36), data(36, dtype="float16")),
    "column sums": (lambda x: (x * x).sum(0), data(3000, 12)),
    "positions": (lambda x: abs(x).argmax(1), data(3, 9001, dtype="float64")),
    "least": (lambda x: (-x).argsort()[:, :5], data(3, 700)),
    "nearest centre": (lambda x, c: (x @ c.T).argmin(1), data(150, 32), data(700, 32)),
    "nearest points": (lambda x, y: (x @ y.T).argsort()[:, :5], data(70, 3), data(700, 3)),
    "spread of a product": (lambda x, y: (x @ y.T).var(), data(70, 12, dtype="float64"), data(90, 12, dtype="float64")),
}
_RESIDENT_FIELDS = {"nearest centre": {"packs": True, "threads": 256}}


def like(shape, dtype="float16"):
    """An aligned array that takes no memory, since nothing touches it."""
    raw = np.empty(np.prod(shape) * np.dtype(dtype).itemsize + 16, "u1")
    return raw[-raw.ctypes.data % 16 :][: raw.size - 16].view(dtype).reshape(shape)


def large_launches(target):
    """What the planner itself picks for calls that fill a card, whose tiles take the most registers."""
    layer, image = like((64, 28, 28, 256)), like((4096, 4096), "float32")
    bias = {"ds": [like(4096)], "epilogue": ep.chain(ep.add, ep.gelu_tanh)}
    calls = [
        (ck.gemm, like((4096, 4096)), like((4096, 4096)), bias),
        *((ck.gemm, like((4096, 4096), each), like((4096, 4096), each).T, {}) for each in ("bfloat16", "f4", "f8")),
        (ck.gemm, image.T, image, {}),
        (ck.grouped_gemm, like((8192, 1024)), like((8, 1024, 1024)), np.zeros(8, "int32"), {}),
        (ck.grouped_conv, layer, like((256, 3, 3, 256)), {"padding": 1}),
        (ck.grouped_conv, layer, like((256, 3, 3, 8)), {"padding": 1, "groups": 32}),
        (ck.grouped_conv_bwd_weight, layer, layer, {"padding": 1, "weight_shape": (256, 3, 3, 256)}),
        (ck.correlate, image, like((15, 15), "float32"), {}),
    ]
    steps = [step for *call, options in calls for step in schedule(*call, target=target, **options).steps]
    return [step for step in steps if isinstance(step, Launch)]


def fits_for(target, name):
    """The sample's, the best first. There are none where the target lacks the instructions for it."""
    function, family, fields, operands, options = SAMPLES[name]
    return matching_fits(problem_of(function, *operands, **options), target, family, fields)


def launches_for(target, names=(*SAMPLES, *FUSED_SAMPLES)):
    """Of every sample that the target can run."""
    found = []
    for name in names:
        if name in FUSED_SAMPLES:
            with resident(**_RESIDENT_FIELDS.get(name, {})):
                found += launches_of(*FUSED_SAMPLES[name], target=target)
        elif fits := fits_for(target, name):
            function, _, _, operands, options = SAMPLES[name]
            with mock.patch.object(planner, "fits", return_value=fits):
                steps = schedule(function, *operands, target=target, config=fits[0].fit.config, **options).steps
            found += [step for step in steps if isinstance(step, Launch)]
    return found


def share_for(target, cards):
    """The launches of its share of the samples, which are dealt among `cards`, and one of each other kernel."""
    launches = {name: launches_for(target, [name]) for name in (*SAMPLES, *FUSED_SAMPLES)}
    every = [launch for found in launches.values() for launch in found]
    if sampling.every_case:
        return every
    dealt = [*launches.values()][cards.index(target.arch) :: len(cards)] if target.arch in cards else []
    share = [launch for found in dealt for launch in found]
    firsts = {launch.kernel.name: launch for launch in reversed(share + every)}
    return [*share, *firsts.values()]


def check_sample(device, name):
    if name in FUSED_SAMPLES:
        with resident(**_RESIDENT_FIELDS.get(name, {})):
            check_fused(device, *FUSED_SAMPLES[name], tolerance=1e-5)
        return
    function, family, fields, operands, options = SAMPLES[name]
    check(device, forced(function, family, **fields), *operands, **options)
