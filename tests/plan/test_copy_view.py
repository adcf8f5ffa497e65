"""The kernel that moves a misaligned or overlapping array through a temporary."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from ckarray._front import intake
from ckarray._plan.copy_view import copy
from ckarray._plan.steps import Schedule
from ckarray._problem.views import View
from ckarray._runtime.executable import Executable
from tests.support import assert_equal

BYTES = 4096


# The element's size and the shape; the strides and offset of the source, then of the target; the bytes in a unit.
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
    assert f"unit_bytes = {unit};" in launch.kernel.config
    expected = np.random.default_rng(0).integers(0, 256, (2, BYTES), "uint8")
    buffers = device.put(expected)
    card, _ = intake.take(["buffers"], [buffers])
    assert card.address(buffers) % 16 == 0
    with card.current():
        Executable(Schedule((launch,), 0), card).run([], [card.address(buffers) + BYTES * at for at in (0, 1)], ())
    read, written = (
        as_strided(buffer[offset:], (*shape, itemsize), (*strides, 1))
        for buffer, (strides, offset) in zip(expected, sides, strict=True)
    )
    written[...] = read
    assert_equal(device.get(buffers), expected)
