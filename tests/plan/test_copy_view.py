"""The kernel that moves a misaligned or overlapping array through a temporary, and converts operands."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from ckarray._front import intake
from ckarray._plan.copy_view import Conversion, copy
from ckarray._plan.steps import Schedule
from ckarray._plan.workspace import Workspace
from ckarray._problem.views import View, memory_order
from ckarray._runtime.executable import Executable
from tests.support import assert_equal

BYTES = 4096


def run(device, launch, arrays):
    """From the first row of `arrays` into the second. Returns both."""
    buffers = device.put(arrays)
    card, _ = intake.take(["buffers"], [buffers])
    assert card.address(buffers) % 16 == 0
    with card.current():
        Executable(Schedule((launch,), 0), card).run([], [card.address(buffers) + BYTES * at for at in (0, 1)], ())
    return device.get(buffers)


# The element's size and the shape; the strides and offset of the source, then of the target; the bytes in a vector.
@pytest.mark.parametrize(
    ("itemsize", "shape", "source", "target", "unit"),
    [
        (2, (5, 24), ((48, 2), 0), ((64, 2), 16), 16),
        (2, (5, 24), ((48, 2), 0), ((56, 2), 16), 8),
        (4, (5, 3), ((12, 4), 0), ((16, 4), 0), 4),
        (16, (7, 3), ((48, 16), 2), ((16, 112), 0), 2),
        (8, (300,), ((8,), 0), ((-8,), 2401), 1),
        (1, (4, 16, 3), ((0, -3, 1), 64), ((1, 4, 128), 0), 1),
        (1, (1, 1), ((1, 1), 0), ((1, 1), 0), 1),
    ],
)
def test_it_writes_the_view_and_nothing_else(device, itemsize, shape, source, target, unit):
    dtype, sides = np.dtype(f"V{itemsize}"), (source, target)
    launch = copy(*(View(slot, dtype, shape, *side) for slot, side in enumerate(sides)), "")
    assert f"width = {unit};" in launch.kernel.config
    expected = np.random.default_rng(0).integers(0, 256, (2, BYTES), "uint8")
    got = run(device, launch, expected)
    read, written = (
        as_strided(buffer[offset:], (*shape, itemsize), (*strides, 1))
        for buffer, (strides, offset) in zip(expected, sides, strict=True)
    )
    written[...] = read
    assert_equal(got, expected)


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "pad_lines", "loads_vectors"),
    [
        ((5, 24), (24, 1), 0, False, True),
        ((1021,), (1,), 3075, False, False),  # it ends with its buffer
        ((5, 7), (1, 16), 1, True, False),
        ((3, 5), (-32, -2), 200, False, True),  # the target's lines allow no vectors
    ],
)
def test_it_converts(device, shape, strides, offset, pad_lines, loads_vectors):
    source = View(0, np.dtype("int8"), shape, strides, offset)
    target = Workspace().array(np.dtype("float32"), shape, memory_order(source), pad_lines)
    launch = Conversion(source, replace(target, slot=1)).launch()
    assert f"loads_vectors = {str(loads_vectors).lower()};" in launch.kernel.config
    before = np.random.default_rng(0).integers(-128, 128, (2, BYTES), "int8")
    after = run(device, launch, before)
    assert_equal(as_strided(after[1].view("f4"), shape, target.strides), as_strided(before[0, offset:], shape, strides))
    end = -(-target.span[1] // 16) * 16
    assert_equal(after[1, end:], before[1, end:])
