"""The emulator computes what the hardware does, and catches mistakes planted in the kernels of emulator/samples."""

import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest

from ckarray._plan.steps import Address, Im2col, Kernel, Launch, TensorMap
from ckarray._problem.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, UINT16, UINT32
from ckarray._runtime import sources
from tests.emulator import EmulatedDevice, KernelFault
from tests.emulator.tensor_maps import TensorMapError

DEVICE = EmulatedDevice()
SAMPLES = Path(__file__).parent / "samples"


def run(name, blocks, threads, words, *, maps=(), shared_bytes=0, edit=None, device=DEVICE, **constants):
    """Runs a sample, after replacing `edit[0]` in its source by `edit[1]`. `maps` pairs each map with its array."""
    source = (SAMPLES / f"{name}.cu").read_text()
    if edit:
        assert source.count(edit[0]) == 1
        source = source.replace(*edit)
    kernel = Kernel(name, "".join(f"constexpr int {key} = {int(value)};\n" for key, value in constants.items()))
    values = [device.address(word) if isinstance(word, np.ndarray) else word for word in words]
    record = device.upload(np.array([0] * 16 * len(maps) + values + [0] * (-len(words) % 8 if maps else 0), np.int64))
    for index, (spec, array) in enumerate(maps):
        device.tensor_map(spec, record[16 * index : 16 * index + 16])
        record[16 * index] = device.address(array)
    launch = Launch(kernel, blocks, threads, (), shared_bytes)
    device.source_launcher(launch, source, sources.headers(kernel, source))(record)


def map_of(array, box, im2col=None):
    """A map with the swizzle that its box fills. A tiled one is padded to four axes."""
    extra = 0 if im2col else 4 - array.ndim
    lengths, strides = array.shape[::-1] + (1,) * extra, array.strides[-2::-1] + (16,) * extra
    spec = TensorMap(
        Address(0, 0), array.itemsize, lengths, strides, box + (1,) * extra, box[0] * array.itemsize, im2col
    )
    return spec, array


# ---- Threads and memory


def reverse(*, divisor=1, skip=0, blocks=3, threads=64, **options):
    values = np.arange(3 * 64 * 4, dtype=FLOAT32).reshape(3, 64, 4)
    source, target = DEVICE.upload(values), DEVICE.empty(values.shape, FLOAT32)
    run("reverse", blocks, threads, [DEVICE.address(source) + skip, target, divisor], **options)
    return np.array_equal(target, values[:, ::-1] + 3 * np.arange(4))


def test_threads_share_memory_across_a_barrier():
    assert reverse()


def test_a_missing_barrier_reads_poison():
    assert not reverse(edit=("__syncthreads();", ""))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": 16}, r"read of 16 bytes .* offset 3072 of a global array.*\n.*thread 63 of block 2\n.*kernel.cu:23"),
        ({"skip": -16}, "offset -16 of a global array"),
        ({"skip": 4}, "misaligned access: .*Vector.* needs 16 bytes"),
        ({"divisor": 0}, "division by zero"),
        ({"threads": 96}, "launch bounds of 64"),
        ({"blocks": 0}, "a grid of 0 blocks"),
        ({"shared_bytes": 227 * 1024}, "too much shared memory"),
        ({"edit": ("target[index]", "target[index + 1]")}, "write of 16 bytes .* of a global array"),
        ({"edit": ("63 - thread", "64 - thread")}, "offset 1024 of the shared array `staged`"),
        ({"edit": ("63 - thread", "62 - thread")}, "offset -16 of the shared array `staged`"),
        ({"edit": ("i < 4", "i < 5")}, r"index 4 of 'float \[4\]'"),
        ({"edit": ("i64 divisor;", "i64 divisor, more;")}, "take 32 bytes, but the record has 24"),
        ({"edit": ("__syncthreads();", "if (thread < 40) __syncthreads();")}, "(?s)deadlock.*40 to 63: exited"),
        ({"edit": ("__syncthreads();", "if (thread) __syncthreads();\nelse __syncthreads();")}, "divergent barrier"),
        (
            {"edit": ("__syncthreads();", "while (arguments.divisor) {}"), "device": EmulatedDevice(patience=0.05)},
            "loop",
        ),
    ],
)
def test_mistakes_with_threads_and_memory(options, message):
    with pytest.raises(KernelFault, match=message):
        reverse(**options)
    assert reverse()  # the fault left nothing behind


def test_a_freed_array_is_out_of_bounds():
    target = DEVICE.empty((64, 4), FLOAT32)
    freed = DEVICE.address(DEVICE.empty((1 << 20,), FLOAT32)) + (1 << 21)
    with pytest.raises(KernelFault, match="out of bounds: read"):
        run("reverse", 1, 64, [freed, target, 1])


def test_conversions():
    halves = np.arange(1 << 16, dtype=UINT16).view(FLOAT16).astype(FLOAT32)
    bits = np.random.default_rng(0).integers(1 << 32, size=1 << 16, dtype=UINT32)
    with np.errstate(all="ignore"):
        ties = (halves + np.roll(halves, 1)) / 2
        values = np.concatenate([halves, ties, bits.view(FLOAT32), (bits >> 15 << 15).view(FLOAT32)])
        source, results = DEVICE.upload(values), DEVICE.empty((values.size, 5), UINT32)
        run("convert", values.size // 256, 256, [source, results])
        widened, half, pair, mask, quotient = np.array(results.T)
        rounded = values.astype(FLOAT16)
        np.testing.assert_array_equal(widened[: 1 << 16].view(FLOAT32), halves)
        np.testing.assert_array_equal(half, np.where(np.isnan(values), 0x7FFF, rounded.view(UINT16)))
        bfloat = np.where(np.isnan(values), 0x7FFF, values.astype(BFLOAT16).view(UINT16))
        np.testing.assert_array_equal(pair, bfloat.astype(UINT32) + 0x3F800000)
        np.testing.assert_array_equal(mask, (rounded >= 1) * 0xFFFF + (rounded <= 0) * 0xFFFF0000)
        expected = np.where(abs(values) > 2.0**126, 0, 1 / np.where(abs(values) < 2.0**-126, values * 0, values))
        np.testing.assert_allclose(quotient.view(FLOAT32), expected, rtol=2**-22)


# ---- TMA


def numbered(*shape):
    return DEVICE.upload(np.arange(1, math.prod(shape) + 1, dtype=UINT16).reshape(shape))


def load_box(tensor_map, start, tap=(), *, offset=0, spare_bytes=0, edit=None):
    """The box's rows, with the swizzle undone."""
    spec = tensor_map[0]
    size, width = math.prod(spec.box) * spec.itemsize, spec.swizzle_bytes
    tile = DEVICE.empty((size,), UINT8)
    words = [tile, size, offset, *(*start, 0, 0)[:5], *(*tap, 0, 0, 0)[:3]]
    run("load_box", 1, 32, words, maps=[tensor_map], shared_bytes=offset + size + spare_bytes, edit=edit, RANK=len(tap))
    address = offset + np.arange(size)
    swizzled = address ^ address // 128 % (width // 16) * 16
    return np.array(tile)[swizzled - offset].view(UINT16).reshape(-1, spec.box[0])


def pixels_at(array, indices, channel, channels):
    """A row of channels for each index of the outer axes, with zeros for all that lies outside."""
    rows = np.zeros((len(indices), channels), UINT16)
    for (row, index), column in itertools.product(enumerate(indices), range(channels)):
        position = (*index, channel + column)
        if all(0 <= at < length for at, length in zip(position, array.shape, strict=True)):
            rows[row, column] = array[position]
    return rows


@pytest.mark.parametrize("channels", [16, 32, 64])
@pytest.mark.parametrize(("start", "offset"), [((0, 0, 0, 0), 0), ((-8, -2, -1, -1), 0), ((64, 6, 3, 2), 384)])
def test_tiled_loads_swizzle_and_fill_with_zeros(channels, start, offset):
    array = numbered(3, 4, 9, 80)[..., :75]
    indices = list(itertools.product(*(range(at, at + side) for at, side in zip(start[:0:-1], (2, 3, 5), strict=True))))
    found = load_box(map_of(array, (channels, 5, 3, 2)), start, offset=offset)
    np.testing.assert_array_equal(found, pixels_at(array, indices, start[0], channels))


@pytest.mark.parametrize(
    ("space", "walk", "tap"),
    [
        ((23,), Im2col((-3,), (1,), (2,)), (4,)),
        ((5, 7), Im2col((-1, -1), (-1, -1), (1, 1)), (0, 2)),
        ((7, 9), Im2col((-2, 1), (-3, 0), (3, 2)), (3, 0)),
        ((3, 4, 5), Im2col((-1, 0, -2), (0, -1, -1), (2, 1, 2)), (1, 0, 2)),
    ],
)
def test_im2col_walks_over_rows_and_images(space, walk, tap):
    array = numbered(3, *space, 24)
    axes = [range(lower, length + upper, step) for length, lower, upper, step in zip(space[::-1], *walk, strict=True)]
    bases = list(itertools.product(range(9), *axes[::-1]))
    for first in (0, 7, 3 * len(bases) // 9 - 5):  # the last runs past the final image
        found = load_box(map_of(array, (16, 40), walk), (16, *bases[first][::-1]), tap)
        indices = np.array(bases[first : first + 40]) + np.array((0, *tap[::-1]))
        np.testing.assert_array_equal(found, pixels_at(array, indices, 16, 16))


def test_mistakes_with_loads():
    array = numbered(2, 4, 9, 64)
    tiled, walked = map_of(array, (64, 8, 1, 1)), map_of(array, (64, 8), Im2col((-1, -1), (-1, -1), (1, 1)))
    origin = (0, 0, 0, 0)
    cases = {
        "starts at byte 2 of the inner axis": lambda: load_box(tiled, (1, 0, 0, 0)),
        "not a multiple of 128": lambda: load_box(tiled, origin, offset=64),
        "TMA load of 1024 bytes at offset 0 of dynamic": lambda: load_box(tiled, origin, spare_bytes=-16),
        "TMA load of 128 bytes .* global array": lambda: load_box((tiled[0], array[1:]), (0, 0, 0, 1)),
        "takes a tiled map": lambda: load_box(walked, origin),
        "tap offset 256": lambda: load_box(walked, origin, (256, 0)),
        "outside the bounding box": lambda: load_box(walked, (0, 8, 0, 0), (0, 0)),
        "offset 1024 of dynamic shared": lambda: load_box(tiled, origin, edit=("tile[i]", "tile[i + 1]")),
        "exits with a TMA load": lambda: load_box(tiled, origin, edit=("barrier_wait(barrier, 0);", "")),
        "overwritten": lambda: load_box(tiled, origin, edit=("sync_warp();", "sync_warp(), barrier_bytes = 0;")),
    }
    for message, case in cases.items():
        with pytest.raises(KernelFault, match=message):
            case()


TILED = TensorMap(Address(0, 0), 2, (64, 8, 8, 8), (128, 1024, 8192), (64, 8, 1, 1), 128)
WALK = Im2col((-128, 0), (127, 0), (8, 1))
WALKED = TILED._replace(box=(64, 1024), im2col=WALK)


@pytest.mark.parametrize(
    ("spec", "rule"),
    [
        (TILED._replace(lengths=(64, 0, 8, 8)), "lengths"),
        (TILED._replace(strides=(136, 1024, 8192)), "multiples of 16"),
        (TILED._replace(strides=(128, -1024, 8192)), "below 2^40"),
        (TILED._replace(strides=(128, 1024, 2**40)), "below 2^40"),
        (TILED._replace(box=(64, 257, 1, 1)), "box sides"),
        (TILED._replace(box=(60, 8, 1, 1)), "multiple of 16 bytes"),
        (TILED._replace(swizzle_bytes=64), "at most the swizzle"),
        (WALKED._replace(box=(64, 1025)), "1024 pixels"),
        (WALKED._replace(im2col=WALK._replace(upper=(128, 0))), "-128 to 127"),
        (WALKED._replace(im2col=WALK._replace(upper=(0, -8))), "not empty"),
        (WALKED._replace(im2col=WALK._replace(strides=(9, 1))), "1 to 8"),
        (WALKED._replace(lengths=(64,) * 5, strides=(128,) * 4, im2col=Im2col((-17,) * 3, (0,) * 3, (1,) * 3)), "-16"),
    ],
)
def test_maps_that_the_driver_refuses(spec, rule):
    with pytest.raises(TensorMapError, match=re.escape(rule)):
        DEVICE.tensor_map(spec, DEVICE.empty((16,), np.uint64))


@pytest.mark.parametrize("spec", [TILED, WALKED])
def test_maps_and_their_tensors_are_aligned(spec):
    words = DEVICE.empty((17,), np.uint64)
    with pytest.raises(TensorMapError, match="aligned to 64"):
        DEVICE.tensor_map(spec, words[1:])
    with pytest.raises(KernelFault, match="tensor map's address"):
        load_box((spec, DEVICE.empty((1 << 16,), UINT8)[8:]), (0,) * len(spec.lengths), (0, 0) if spec.im2col else ())


# ---- wgmma, mbarriers and clusters


def multiply(a, b, *, mn_major=(False, False), swizzle=128, cluster=2, edit=None):
    """a @ b.T, inside a frame of NaN that the stores must leave alone."""
    (m, k), n, tile_k = a.shape, len(b), swizzle // 2
    maps = [
        map_of(DEVICE.upload(x.T), (tile_k, tile_k)) if transposed else map_of(DEVICE.upload(x), (tile_k, 16))
        for x, transposed in zip((a, b), mn_major, strict=True)
    ]
    framed = DEVICE.empty((m + 1, n + 4), FLOAT32)
    maps.append(map_of(framed[:m, :n], (32, 16)))
    words = [-(-m // (64 * cluster)), -(-n // 64), -(-k // tile_k)]
    constants = {"MN_MAJOR_A": mn_major[0], "MN_MAJOR_B": mn_major[1], "SWIZZLE": swizzle, "CLUSTER": cluster}
    shared_bytes = 64 * 64 * 4 + 4 * 64 * swizzle + 32
    run(
        "product",
        4,
        256,
        words,
        maps=maps,
        shared_bytes=shared_bytes,
        edit=edit,
        BFLOAT=a.dtype == BFLOAT16,
        **constants,
    )
    assert np.isnan(framed[m]).all()
    assert np.isnan(framed[:, n:]).all()
    return np.array(framed[:m, :n])


def product_is_right(dtype=FLOAT16, **options):
    random = np.random.default_rng(0)
    a, b = random.integers(-8, 9, (200, 216)), random.integers(-8, 9, (136, 216))
    return np.array_equal(multiply(a.astype(dtype), b.astype(dtype), **options), a @ b.T)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize(("mn_major", "dtype", "cluster"), [((False, True), FLOAT16, 2), ((True, False), BFLOAT16, 1)])
def test_products(swizzle, mn_major, dtype, cluster):
    assert product_is_right(dtype, swizzle=swizzle, mn_major=mn_major, cluster=cluster)


def test_tensor_cores_truncate():
    a, b = np.zeros((8, 32), FLOAT16), np.zeros((8, 32), FLOAT16)
    a[0, [0, 16]], b[0, [0, 16]] = (4096, 1.75), (4096, 1)
    assert multiply(a, b)[0, 0] == 2**24  # rounding would add 2


@pytest.mark.parametrize(
    "edit", [("step + k);", "true);"), ("STRIDE = 8 * SWIZZLE", "STRIDE = 4 * SWIZZLE"), (" ^ y % 8 * 16", "")]
)
def test_mistakes_that_give_wrong_products(edit):
    assert not product_is_right(edit=edit)


WAIT, RELEASE = "wgmma_wait<0>();", "if (thread < CLUSTER) barrier_arrive_in(empty + 8 * stage, thread);"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f"{WAIT}\n        {RELEASE}", RELEASE + WAIT, "operand of wgmma changed"),
        ("barrier_wait(empty + 8 * stage, parity ^ 1);", "", "one arrival too many"),
        ("barrier_wait(full + 8 * stage, parity);", "", "operand of wgmma changed|one arrival too many"),
        ("parity ^ 1", "parity", r"deadlock\n.*threads 0 to 0: waiting in barrier_wait .*\n +at kernel.cu:\d+"),
        ("stage, STAGE_BYTES);", "stage, STAGE_BYTES + 16);", "(?s)deadlock.*lacks 0 of 1 arrivals and 16 bytes"),
        (WAIT, "wgmma_wait<1>();", "operand of wgmma changed"),
        ("wgmma_commit();", "", "exit with wgmma pending"),
        ("wgmma_fence();", "", "no wgmma_fence"),
        ("step + k);", "thread + k);", "divergent wgmma"),
        (" & 0x3ffff", " | 1 << 18", "bits outside"),
        ("fence_async_proxy();", "", "no fence_async_proxy"),
        ("tma_store_wait<0>();", "", "exit with TMA stores pending"),
        ("tma_store_wait<0>();", "tma_store_wait<1>();", "source of a TMA store changed"),
        ("sync_warp();  // the staging is free", "if (lane) sync_warp();", "(?s)deadlock.*waiting in sync_warp"),
        ("publish_barriers();", "", "before publish_barriers"),
        ("sync_cluster();  // the barriers exist", "__syncthreads();", "no sync_cluster since"),
        ("sync_cluster();  // no peer still signals", "", "exits while a peer still signals|has exited"),
        ("grow_registers<232>", "grow_registers<236>", "a multiple of 8"),
        ("CK_KERNEL(256, 1)", "CK_KERNEL(256, 2)", "claim 34816 registers"),
    ],
)
def test_mistakes_in_the_pipeline(old, new, message):
    with pytest.raises(KernelFault, match=message):
        product_is_right(edit=(old, new))


# ---- The stand-in headers and the executors


@pytest.mark.parametrize("header", ["arch/cuda.cuh", "arch/hopper.cuh"])
def test_every_function_of_the_platform_layer_has_a_model(header):
    names = re.findall(r"^CK_DEVICE [^(]*?(\w+)\(", (sources.SOURCE_DIR / header).read_text(), re.MULTILINE)
    stand_in = (SAMPLES.parent / "include" / header).read_text()
    assert names
    assert [name for name in names if not re.search(rf"\b{name}\b", stand_in)] == []


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "bool", "complex128"])
def test_put_keeps_the_layout(executor, dtype):
    base = (np.arange(60) % 13).astype(dtype).reshape(3, 4, 5)
    for view in base, base[::-1, 1:, ::2].T, np.broadcast_to(base[1, 1], (7, 5)), base[1, 2, 3, ...], base[:0]:
        array = executor.put(view)
        assert executor.owns(array)
        np.testing.assert_array_equal(executor.get(array), view, strict=True)
        if view.size:
            address = array.data.ptr if executor.name == "gpu" else array.ctypes.data
            assert (array.strides, address % 256) == (view.strides, view.ctypes.data % 256)
