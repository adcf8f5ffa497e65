"""Filters too large for shared memory, which the stencil kernel takes in pieces."""

import numpy as np
import pytest
from scipy import signal

import ckarray as ck
from ckarray import epilogue as ep
from ckarray._plan import search
from ckarray._plan.stencil import InPieces, pieces
from ckarray._problem import exchange
from tests.support import assert_equal, check, random
from tests.support.families import forced, schedule


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(pieces, "_LEAST_BYTES", 0)
    monkeypatch.setattr(pieces.PiecesFamily, "_is_large", True)
    monkeypatch.setattr(search, "_shortlist", search._shortlist.__wrapped__)


def planned(lengths, taps, dtype="f4", **options):
    return schedule(ck.convolve, np.empty(lengths, dtype), np.empty(taps, dtype), "same", method="direct", **options)


@pytest.mark.parametrize("dtype", ["f2", "f4", "c16"])
@pytest.mark.parametrize(
    ("lengths", "long", "short"), [((1024, 1024), 180, 45), ((96, 96, 96), 42, 15), ((400_000,), 45_001, 3000)], ids=str
)
def test_a_tap_costs_as_much_as_in_a_short_filter(lengths, long, short, dtype):
    slow, quick = (planned(lengths, (side,) * len(lengths), dtype) for side in (long, short))
    assert slow.cycles / quick.cycles < 1.5 * (long / short) ** len(lengths)
    assert len({step.kernel for step in slow.steps}) <= 5
    assert slow.workspace_bytes == (4 * np.prod(lengths) if dtype == "f2" else 0)


def test_later_pieces_start_inside_x(device, at_any_size):
    x, w = random(150, "f4"), random(131, "f4")
    x[3] = np.nan
    check(device, forced(ck.correlate, InPieces, counts=(4,)), x, w, "same", boundary="mirror")


def test_the_epilogue_runs_once_on_the_whole_sum_and_in_place(device, at_any_size):
    x, w, out = random((9, 40), "f4"), random((8, 5), "f4"), random((5, 20), "f4")
    options = {
        "stride": 2,
        "dilation": (2, 1),
        "cval": 2,
        "ds": [random(20, "f4")],
        "epilogue": ep.chain(ep.add, ep.relu),
    }
    check(device, forced(ck.convolve, InPieces, counts=(2, 1)), x, w, "same", out=out, store="add", **options)


def test_sums_between_pieces_are_not_rounded(device, at_any_size):
    x, w = np.ones((4, 3, 9), "bfloat16"), np.zeros((2, 2, 2), "bfloat16")
    w[0, 0, :], w[1, 0, 0] = [256, 1], -256
    assert_equal(check(device, forced(ck.correlate, InPieces, counts=(2, 1, 1)), x, w, "valid"), 1)


def test_pieces_of_an_exchanged_product_skip_the_padding(device, at_any_size, monkeypatch):
    monkeypatch.setattr(exchange, "_LEAST_WASTE", 0)
    x, w = random(64, "f4"), random(300, "f4")
    x[[5, 50]] = np.inf
    check(device, forced(ck.convolve, InPieces, counts=(2,)), x, w)


@pytest.mark.parametrize(
    ("lengths", "taps"), [((40_000,), (45_001,)), ((250, 260), (180, 181)), ((40,) * 3, (42,) * 3)]
)
def test_real_sizes(cp, lengths, taps):
    x, w = (np.rint(random(shape, "f4")) for shape in (lengths, taps))
    got = forced(ck.convolve, InPieces)(cp.asarray(x), cp.asarray(w), "same", method="direct")
    assert_equal(got.get(), np.rint(signal.fftconvolve(x.astype(float), w.astype(float), "same")))
