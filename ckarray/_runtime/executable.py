"""A schedule made ready for one device. A warm call only writes addresses and numbers into prepared arguments."""

import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._plan.steps import (
    MAP_ALIGNMENT_WORDS,
    WORKSPACE,
    Address,
    Launch,
    Schedule,
    Step,
    TensorMap,
    Transform,
    word_count,
)
from .._problem.kept import Kept
from .device import Device
from .driver import address_of


def _aligned_words(count: int) -> np.ndarray:
    words = np.zeros(count + MAP_ALIGNMENT_WORDS, np.int64)
    start = -address_of(words) // 8 % MAP_ALIGNMENT_WORDS
    return words[start : start + count]


class _PreparedLaunch:
    def __init__(self, launch: Launch, device: Device) -> None:
        words = _aligned_words(len(launch.words))
        struct.pack_into(f"{len(words)}q", words.data, 0, *launch.words)  # NumPy converts a tuple far more slowly
        self._start, self._words = device.launcher(launch, words), words.data
        self._addresses: list[tuple[int, int, int]] = []
        self._numbers: list[tuple[np.ndarray, int]] = []
        self._lock = threading.Lock()  # the record is shared, until the launch has copied it
        for place, argument in launch.late:
            if isinstance(argument, Address):
                self._addresses.append((place, *argument))
                continue
            own = words[place : place + word_count(argument)]
            if isinstance(argument, TensorMap):
                device.tensor_map(argument, own.view(np.uint64))
                self._addresses.append((place, *argument.address))
            else:
                self._numbers.append((own.view(argument.dtype), argument.source))

    def run(self, arrays: list[Any], addresses: list[int], numbers: Sequence[Any], kept: Kept | None = None) -> None:
        words = self._words
        with self._lock:
            for place, slot, offset in self._addresses:
                words[place] = addresses[slot] + offset
            for field, source in self._numbers:
                field[0] = numbers[source]
            self._start()


class _PreparedTransform:
    """Its work area follows the schedule's temporaries, which end at `work_offset`."""

    def __init__(self, step: Transform, device: Device, work_offset: int) -> None:
        self._run, self.work_bytes = device.transformer(step)
        self._address, self._work_offset = step.address, work_offset

    def run(self, arrays: list[Any], addresses: list[int], numbers: Sequence[Any], kept: Kept | None = None) -> None:
        slot, offset = self._address
        self._run(addresses[slot] + offset, addresses[WORKSPACE] + self._work_offset)


def _name(step: Step) -> str:
    return step.kernel.name if isinstance(step, Launch) else "cufft"


class Executable:
    def __init__(self, schedule: Schedule, device: Device) -> None:
        self.schedule, self._device = schedule, device
        setup, steps = [*map(self._prepared, schedule.setup)], [*map(self._prepared, schedule.steps)]
        self._setup, self._steps = [step.run for step in setup], [step.run for step in steps]
        work_areas = [step.work_bytes for step in setup + steps if isinstance(step, _PreparedTransform)]
        self._scratch_bytes = schedule.workspace_bytes + max(work_areas, default=0)
        self.workspace_bytes = self._scratch_bytes + schedule.kept_bytes
        self.kernels = tuple(map(_name, schedule.steps))
        if len(steps) == 1 and not self.workspace_bytes:  # most calls, which this spares a function
            self.run = steps[0].run  # type: ignore[method-assign]

    def _prepared(self, step: Step) -> _PreparedLaunch | _PreparedTransform:
        if isinstance(step, Launch):
            return _PreparedLaunch(step, self._device)
        return _PreparedTransform(step, self._device, self.schedule.workspace_bytes)

    def run(self, arrays: list[Any], addresses: list[int], numbers: Sequence[Any], kept: Kept | None = None) -> Any:
        """Returns the workspace. Dropping it at once is safe: the pool gives it again only to the same stream."""
        workspace, address = self._device.workspace(self._scratch_bytes) if self._scratch_bytes else (None, 0)
        if kept and self._setup:
            # Each stream makes its own, since nothing would make it wait for another's.
            key, make = (self, self._device.stream()), functools.partial(self._set_up, addresses, address)
            spectra = kept.get(key, self.schedule.kept_bytes, make)
            addresses.append(spectra[1])
        addresses.append(address)
        for step in self._steps:
            step(arrays, addresses, numbers)
        return workspace

    def _set_up(self, addresses: list[int], workspace: int) -> tuple[Any, int]:
        owner, address = self._device.workspace(self.schedule.kept_bytes)
        for step in self._setup:
            step([], [*addresses, address, workspace], ())
        return owner, address

    def __str__(self) -> str:
        lines = [f"{self.schedule.route} on {self._device.target.arch}"]
        for name, step in zip(self.kernels, self.schedule.steps, strict=True):
            grid = f", grid {step.blocks} x {step.threads}" if isinstance(step, Launch) else ""
            lines.append(f"  {name}: {step.summary}{grid}")
        return "\n".join(lines + [f"  workspace: {self.workspace_bytes} bytes"] * bool(self.workspace_bytes))
