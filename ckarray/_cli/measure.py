"""Timing a workload, and checking the result of the call that was timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from .. import plan
from .._runtime.device import Device
from .workloads import Workload

# Each of these takes the reference about a second.
_CHECKED_FLOPS = 4e9
_CHECKED_ELEMENTS = 5e6
_TIMED_SECONDS = 0.5
_BURST = 10  # GPU calls between two events, so that the host's work on one hides behind the one before


@dataclass(frozen=True)
class Report:
    operation: str
    problem: str
    dtype: str
    route: str
    plan: str
    seconds: float
    tflops: float | None
    gbps: float  # of the operands and the result, each moved once
    checked: str
    failure: str | None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"passed": not self.failure}

    def __str__(self) -> str:
        elapsed = f"{self.seconds * 1e6:.1f} us" if self.seconds < 1e-3 else f"{self.seconds * 1e3:.2f} ms"
        rates = [(self.tflops, "TFLOP/s"), (self.gbps, "GB/s")]
        shown = [f"{rate:{'.0f' if rate >= 100 else '.3g'}} {unit}" for rate, unit in rates if rate is not None]
        check = f"FAILED on {self.checked}: {self.failure}" if self.failure else f"agrees with SciPy on {self.checked}"
        return "\n".join(
            [
                f"{self.operation}: {self.problem}, {self.dtype}",
                f"  route  {self.route}",
                f"  time   {', '.join([elapsed, *shown])}",
                f"  check  {check}",
            ]
        )


def measure(workload: Workload, gpu: Device | None) -> Report:
    operands = [_uploaded(operand, gpu) if gpu else operand for operand in workload.operands]
    call = plan(workload.function, *operands, **workload.options)
    seconds = max((_gpu_seconds if gpu else _cpu_seconds)(lambda: call(*operands)), 1e-9)
    result = call(*operands)
    moved = sum(array.nbytes for array in (*operands, result))
    return Report(
        workload.function.__name__,
        workload.title,
        workload.operands[0].dtype.name,
        str(call).partition("\n")[0],
        str(call),
        seconds,
        None if workload.flops is None else workload.flops / seconds / 1e12,
        moved / seconds / 1e9,
        *_check(workload, result),
    )


def _uploaded(array: np.ndarray, gpu: Device) -> Any:
    """A transposed operand stays transposed."""
    return gpu.upload(array) if array.flags.c_contiguous else gpu.upload(array.mT).swapaxes(-1, -2)


def _gpu_seconds(call: Callable[[], Any]) -> float:
    from cupyx.profiler import benchmark

    def burst() -> None:
        for _ in range(_BURST):
            call()

    timed = benchmark(burst, n_warmup=1, n_repeat=10, max_duration=_TIMED_SECONDS)
    return float(np.median(timed.gpu_times)) / _BURST


def _cpu_seconds(call: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 5 and sum(times) < _TIMED_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _check(workload: Workload, result: Any) -> tuple[str, str | None]:
    """What was checked, and what was wrong. Of a large problem: evenly spaced slices, the first and last among them."""
    from ..reference._arrays import host  # these load SciPy, which is slow
    from ..reference._check import compare, expect

    (x, *others), got, axis, checked = workload.operands, host(result), workload.free_axis, "every element"
    if axis is not None:
        share = min(_CHECKED_FLOPS / (workload.flops or 1), _CHECKED_ELEMENTS / (x.size + got.size or 1))
        length = x.shape[axis]
        count = max(int(share * length), 2)
        if count < length:
            sample = np.linspace(0, length - 1, count, dtype=int)
            x, got = x.take(sample, axis), got.take(sample, axis)
            checked = f"{count} of the {length} {workload.slices}"
    name = workload.function.__name__
    try:
        compare(name, got, expect(name, x, *others, **workload.options))
    except AssertionError as error:
        return checked, str(error)
    return checked, None
