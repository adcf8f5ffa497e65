"""Arrays on a device that is not the current one. One card or none is enough, since the second is a stand-in."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._front import devices
from tests.support import assert_equal
from tests.support.idle import IdleArray, IdleDevice


class Card(IdleDevice):
    """Notes which device is current whenever it is given work."""

    def __init__(self, number, machine):
        super().__init__()
        self.number, self.machine, self.seen = number, machine, set()

    def is_current(self):
        return self.machine[-1] == self.number

    @contextlib.contextmanager
    def current(self):
        self.machine.append(self.number)
        try:
            yield
        finally:
            self.machine.pop()

    def note(self, work, result=None):
        self.seen.add((work, self.machine[-1]))
        return result

    def empty(self, shape, dtype):
        return self.note("empty", super().empty(shape, dtype))

    def upload(self, array):
        return self.note("upload", array.view(OnCard1))

    def is_capturing(self):
        return self.note("is_capturing", False)

    def launcher(self, launch, record):
        return self.note("load", lambda: self.note("launch"))

    def transformer(self, step):
        return self.note("fft plan", (lambda *_: self.note("fft"), 0))


class OnCard0(IdleArray):
    pass


class OnCard1(IdleArray):
    pass


@pytest.fixture
def cards(monkeypatch):
    machine = [0]
    cards = [Card(number, machine) for number in (0, 1)]
    for kind, card in zip((OnCard0, OnCard1), cards, strict=True):
        card.name = f"GPU {card.number}"
        monkeypatch.setitem(devices.DEVICE_OF, kind, lambda array, card=card: card)
    yield cards
    assert machine == [0]


def test_all_the_work_is_done_while_the_arrays_device_is_current(cards):
    a = OnCard1((64, 64), "float32")
    for _ in range(2):
        ck.gemm(a, a, ds=[[1] * 64], epilogue=ep.add, k_batch=2)
        ck.plan(ck.gemm, a, a)(a, a, out=a)
        ck.convolve(long := OnCard1((40_000,), "float32"), long, method="fft")
    kinds = "empty", "upload", "is_capturing", "load", "launch", "fft plan", "fft"
    assert [card.seen for card in cards] == [set(), {(work, 1) for work in kinds}]


@pytest.mark.parametrize("name", ["b", "ds[0]", "out"])
def test_arrays_on_two_devices_are_told_what_to_do(cards, name):
    a, b, d, out = ((OnCard1 if name == each else OnCard0)((2, 2), "float32") for each in ("a", "b", "ds[0]", "out"))
    with pytest.raises(TypeError) as caught:
        ck.gemm(a, b, ds=[d], epilogue=ep.add, out=out)
    assert str(caught.value) == (
        f"{name} is on GPU 1, but a is on GPU 0; move it with cupy.asarray({name}), while GPU 0 is the current device"
    )
    assert not cards[0].seen | cards[1].seen


def test_a_plan_stays_on_its_device(cards):
    with pytest.raises(TypeError, match=r"runs on GPU 0, but its arrays are on GPU 1.*make a plan there"):
        ck.plan(ck.pool, OnCard0(4, "float32"), 2)(OnCard1(4, "float32"))


def test_threads_that_meet_a_card_together_get_one_device(monkeypatch):
    together = threading.Barrier(4, timeout=10)
    monkeypatch.setitem(sys.modules, "ckarray._runtime.gpu", SimpleNamespace(Gpu=lambda n: Card(n, [together.wait()])))
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(devices._Gpus().__getitem__, [0] * 4))) == 1


def test_a_list_beside_a_subclass_of_cupys_array_in_the_first_call(monkeypatch):
    pytest.importorskip("cupy")
    from ckarray._runtime import foreign

    class Plain(OnCard1):
        data = SimpleNamespace(device_id=1)

    class Subclass(Plain):
        pass

    device = Card(1, [1])
    device.upload = lambda array: array.view(Plain)
    monkeypatch.setattr(foreign, "cupy", SimpleNamespace(ndarray=Plain))
    monkeypatch.setattr(devices, "_GPUS", {1: device})
    try:
        assert ck.convolve(devices.as_cupy(Subclass(8, "float32")), [1, 2]).shape == (9,)
    finally:
        for kind in (Plain, Subclass):
            devices.DEVICE_OF.pop(kind, None)


def test_a_real_card_is_made_current_and_the_other_one_restored(cp, monkeypatch):
    from ckarray._runtime import gpu

    a, history = cp.ones((64, 64), "float16"), ["another"]
    ck.gemm(a, a)
    context = gpu._current_context()
    with monkeypatch.context() as pretence:
        pretence.setattr(gpu, "_current_device_id", lambda: history[-1])
        pretence.setattr(gpu, "_current_context", lambda: history[-1] == a.device.id and context)
        pretence.setattr(gpu, "_set_device", history.append)
        result = ck.gemm(a, a)
    assert (history[-1], set(history[1:-1])) == ("another", {a.device.id})
    assert_equal(result.get(), np.full((64, 64), 64))
