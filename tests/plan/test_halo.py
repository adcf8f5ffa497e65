"""The halo tile in each layout and the ring, by a sample kernel that writes out what its tiles hold."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest

from ckarray._front import intake
from ckarray._plan.arguments import Axes, config_struct, launch, only
from ckarray._plan.halo.looped import LoopedHalo, Pixels
from ckarray._plan.halo.plane import PlaneHalo
from ckarray._plan.halo.unrolled import Side, Source, UnrolledHalo
from ckarray._plan.steps import Address, Schedule
from ckarray._problem.dtypes import FLOAT32
from ckarray._problem.problems import Window
from ckarray._problem.views import View
from ckarray._runtime import sources
from ckarray._runtime.executable import Executable
from tests.support import assert_equal

SAMPLE = Path(__file__).parents[1] / "emulator" / "samples" / "halo_tiles.cu"
THREADS, FILL = 64, -7
OUTPUTS, GRID, TAPS, LEFTS = (1, 5, 16), (3, 2, 2), (1, 3, 5), (1, 2, 3)  # OUTPUTS of a tile, and GRID of tiles
EXTENTS = tuple(outputs + taps - 1 for outputs, taps in zip(OUTPUTS, TAPS, strict=True))


def plane(x, windows):
    return PlaneHalo(x.arranged((0, 1, 2)), windows, x.dtype, OUTPUTS[1:], 8, THREADS)


def converted_plane(x, windows):
    return PlaneHalo(x.arranged((0, 1, 2)), windows, FLOAT32, OUTPUTS[1:], 4, THREADS)


def unrolled(x, windows):
    sides = (Side(e, o, 0, w.left, 1, w.boundary) for e, o, w in zip(EXTENTS, OUTPUTS, windows, strict=True))
    source = Source(x.arranged((None, 0, 1, 2, 3)))
    return UnrolledHalo(source, (*sides, Side(x.shape[3], 0)), True, THREADS)


def looped(x, windows):
    return LoopedHalo(Pixels(x, windows, (1, 1, 1), x.shape[3], x.strides[2] < x.strides[3]), EXTENTS, THREADS)


# The layout, the dtype, the columns and the channels, whether these come first, and the boundary.
CASES = {
    "segments": (plane, "float32", 24, 1, True, "constant"),
    "converted": (converted_plane, "uint8", 27, 1, True, "reflect"),
    "converted vectors": (converted_plane, "uint8", 28, 1, True, "constant"),
    "odd rows": (plane, "float16", 27, 1, True, "constant"),
    "swizzled": (unrolled, "float16", 27, 16, False, "constant"),
    "held": (unrolled, "float16", 27, 2, True, "constant"),
    "looped": (looped, "float32", 27, 12, False, "wrap"),
    "realigned planes": (looped, "float16", 27, 2, True, "constant"),
    "realigned pixels": (looped, "float32", 27, 3, False, "constant"),
}


def tiles_of(padded):
    corners = itertools.product(*(range(0, count * size, size) for count, size in zip(GRID, OUTPUTS, strict=True)))
    return [padded[tuple(map(slice, corner, np.add(corner, EXTENTS)))] for corner in corners]


def check_tiles(device, monkeypatch, case, *, fill, stages=2, refill="on_release"):
    layout, dtype, columns, channels, channels_first, boundary = CASES[case]
    order = (3, 0, 1, 2) if channels_first else (0, 1, 2, 3)
    memory = np.random.default_rng(0).integers(1, 200, np.take((2, 7, columns, channels), order)).astype(dtype)
    x = memory.transpose(np.argsort(order))
    outputs = np.multiply(GRID, OUTPUTS).tolist()
    pads = [(left, o + taps - 1 - left - n) for n, taps, o, left in zip(x.shape, TAPS, outputs, LEFTS, strict=False)]
    windows = [Window(*sizes, 1, 1, *pad, boundary) for *sizes, pad in zip(x.shape, TAPS, outputs, pads, strict=False)]
    halo = layout(View(0, x.dtype, x.shape, x.strides), windows)
    halo.has_fill = bool(fill)
    assert (isinstance(halo, LoopedHalo) and halo.pixels.is_realigned) == case.startswith("realigned")

    mode = {"mode": "symmetric" if boundary == "reflect" else boundary}
    options = mode | ({"constant_values": fill} if boundary == "constant" else {})
    expected = np.array(tiles_of(np.pad(x.astype(FLOAT32), [*pads, (0, 0)], **options)))

    stage_bytes = halo.nbytes + -halo.nbytes % 128
    arguments = {
        "out": Address(1, 0),
        "tiles": math.prod(GRID),
        "elements": expected[0].size,
        "stage_bytes": stage_bytes,
        "column_elements": halo.pixels.column_elements if isinstance(halo, LoopedHalo) else 1,
        "corners": Axes((*GRID, 1), [only(axis, step, 4) for axis, step in enumerate((*OUTPUTS, 0))], merge=False),
        "places": Axes(expected.shape[1:], [only(axis, 1, 4) for axis in range(4)], merge=False),
        "halo": halo.record(fill),
    }
    fields = {"threads": THREADS, "stages": stages, "refill": f"Refill::{refill}"}
    config = config_struct(["tile/ring.cuh"], **fields) + halo.declaration()
    grid = {"blocks": 1, "threads": THREADS, "shared_bytes": stages * stage_bytes}
    step = launch("halo_tiles", config, arguments, **grid, summary="")

    read = sources._read
    monkeypatch.setattr(sources, "_read", lambda name: SAMPLE.read_text() if SAMPLE.name in name else read(name))
    arrays = [device.put(memory), device.put(np.full_like(expected, np.nan))]
    card, _ = intake.take(["x", "out"], arrays)
    with card.current():
        Executable(Schedule((step,), 0), card).run([], [*map(card.address, arrays)], ())
    assert_equal(device.get(arrays[1]), expected)


@pytest.mark.parametrize("case", CASES)
def test_a_tile_holds_its_elements_and_its_padding(device, monkeypatch, case):
    check_tiles(device, monkeypatch, case, fill=FILL)


@pytest.mark.parametrize("case", ["held", "swizzled"])
def test_padding_without_a_fill_holds_zeros(device, monkeypatch, case):
    check_tiles(device, monkeypatch, case, fill=0)


@pytest.mark.parametrize(("stages", "refill"), [(1, "on_release"), (1, "on_acquire"), (4, "on_release")])
def test_a_ring_hands_over_each_tile_once_it_has_landed(device, monkeypatch, stages, refill):
    check_tiles(device, monkeypatch, "segments", fill=FILL, stages=stages, refill=refill)
