"""What the planner knows of a card: one table of each architecture's limits and rates."""

import functools
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from .._problem import dtypes
from .._problem.views import View, distinct_bytes
from .rates import Rates, h100

REGISTERS = 65536  # of an SM
MOST_THREAD_REGISTERS = 256
_MOST_BLOCKS = 16  # on an SM; some cards hold 32
SECTOR_BYTES = 32  # the least that is read from memory, or written to it
LINE_BYTES = 128  # of the caches
BANK_BYTES = 128  # of all of shared memory's banks side by side
_RESERVED_BYTES = 1024  # of shared memory, for each block on NVIDIA's cards


class Peaks(NamedTuple):
    """For an SM and a cycle: bytes of memory, then multiply-adds.

    A matrix rate is that of mma.sync or MFMA, and 0 where there is no such instruction or we use none.
    """

    memory: float
    single: int
    double: int
    half_matrix: int = 0
    tf32_matrix: int = 0
    single_matrix: int = 0
    double_matrix: int = 0
    int8_matrix: int = 0


class Architecture(NamedTuple):
    lanes: int  # of a warp or a wave
    shared_kibibytes: int  # the most that one block may ask for
    threads: int  # that an SM holds
    peaks: Peaks


# Hopper's rates are measured. The others are from the makers' data sheets, for the card that is named.
ARCHITECTURES = {
    "sm_75": Architecture(32, 64, 1024, Peaks(5.2, 64, 2)),  # RTX 2080 Ti
    "sm_80": Architecture(32, 163, 2048, Peaks(12, 64, 32, 1024, 512, 0, 64, 2048)),  # A100
    "sm_86": Architecture(32, 99, 1536, Peaks(6.1, 128, 2, 256, 128, 0, 2, 1024)),  # RTX 3090
    "sm_89": Architecture(32, 99, 1536, Peaks(2.8, 128, 2, 256, 128, 0, 2, 1024)),  # RTX 4090
    "sm_90a": Architecture(32, 227, 2048, Peaks(1700 / 132, 128, 64, 1350, 675, 0, 128, 2700)),  # H100
    "sm_100": Architecture(32, 227, 2048, Peaks(24, 128, 64, 1024, 512, 0, 64, 2048)),  # B200
    "sm_120": Architecture(32, 99, 1536, Peaks(3.9, 128, 2, 256, 128, 0, 2, 1024)),  # RTX 5090
    "gfx90a": Architecture(64, 64, 2048, Peaks(7.4, 64, 64, 512, 0, 128, 128)),  # MI210
    "gfx942": Architecture(64, 64, 2048, Peaks(6.6, 64, 64, 1024, 0, 128, 128)),  # MI300X
    "gfx1100": Architecture(32, 64, 2048, Peaks(7.2, 128, 4)),  # RX 7900 XTX, whose SM is a pair of units
}
# With no matrix rate it gets the general kernels, which are right for waves of any width.
_UNKNOWN = Architecture(32, 48, 1024, Peaks(6, 64, 16))
_CDNA_3_OR_LATER = re.compile("gfx9[4-9a-f].")  # gfx90c, which follows gfx90a, has no MFMA


def capability(arch: str) -> int:
    """Of one of NVIDIA's architectures, such as 90 for sm_90a."""
    return int(arch.removeprefix("sm_").rstrip("a"))


@functools.cache
def _architecture(arch: str) -> Architecture:
    """A card that is not listed takes the row of the last one before it, whose matrix instructions it keeps.

    wgmma, which no later card keeps, goes by `Target.is_hopper` and not by the row.
    """
    if arch.startswith("sm_"):
        older = [name for name in ARCHITECTURES if name.startswith("sm_") and capability(name) <= capability(arch)]
        return ARCHITECTURES[max(older, key=capability)] if older else _UNKNOWN
    return ARCHITECTURES.get(arch, ARCHITECTURES["gfx942"] if _CDNA_3_OR_LATER.fullmatch(arch) else _UNKNOWN)


@dataclass(frozen=True)
class Target:
    arch: str  # as the compiler names it: sm_90a, sm_80, gfx942
    sms: int
    shared_bytes: int  # the most that one block may ask for
    peak_memory_rate: float  # bytes in a cycle, for the whole card
    lanes: int  # of a warp or a wave
    rates: Rates = field(default_factory=h100)

    @classmethod
    def of(cls, arch: str, sms: int, shared_bytes: int = 0, lanes: int = 0) -> Self:
        """`shared_bytes` and `lanes` are the table's, unless the card has told its own."""
        known = _architecture(arch)
        shared_bytes = shared_bytes or known.shared_kibibytes << 10
        return cls(arch, sms, shared_bytes, known.peaks.memory * sms, lanes or known.lanes)

    def planned_as(self, arch: str) -> "Target":
        """This card, held to the features and limits of an older one."""
        arch = "sm_90a" if arch == "sm_90" else arch
        older = [name for name in ARCHITECTURES if name == self.arch or self._can_run(name)]
        if arch not in older:
            raise ValueError(
                f"CKARRAY_PLAN_AS is {arch!r}, but this {self.arch} card can run the kernels of "
                f"{', '.join(older) or 'no other architecture'}; change it, or unset it"
            )
        shared_bytes = min(self.shared_bytes, ARCHITECTURES[arch].shared_kibibytes << 10)
        return replace(Target.of(arch, self.sms, shared_bytes), rates=self.rates)

    def _can_run(self, arch: str) -> bool:
        """No later card has Hopper's wgmma."""
        both_nvidia = arch.startswith("sm_") and self.arch.startswith("sm_")
        return both_nvidia and arch != "sm_90a" and capability(arch) < capability(self.arch)

    @property
    def peaks(self) -> Peaks:
        return _architecture(self.arch).peaks

    @property
    def threads(self) -> int:
        return _architecture(self.arch).threads

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_mma(self) -> bool:
        """Whether it has ldmatrix, and mma.sync in bfloat16 and TF32."""
        return self.peaks.tf32_matrix > 0

    @property
    def has_fixed_rates(self) -> bool:
        """The fitter's are a subclass that it changes in place, so nothing that follows from them may be kept."""
        return type(self.rates) is Rates

    @property
    def memory_rate(self) -> float:
        return self.peak_memory_rate / self.rates["card"].memory_slowness

    @property
    def launch_cycles(self) -> float:
        return self.rates["card"].launch_cycles

    def memory_cycles(self, *views: View) -> float:
        """To read or write each distinct element once."""
        return distinct_bytes(*views) / self.memory_rate

    def slowness(self, accumulator: np.dtype) -> float:
        """Of a multiply-add, against the H100 that the cost models were fitted on."""
        is_double = accumulator in (dtypes.FLOAT64, dtypes.COMPLEX128)
        return H100.peaks.double / self.peaks.double if is_double else H100.peaks.single / self.peaks.single

    def matrix_slowness(self, operand: np.dtype) -> float:
        """The same of mma.sync, in TF32 or in 16-bit floats."""
        if operand == dtypes.FLOAT32:
            return H100.peaks.tf32_matrix / self.peaks.tf32_matrix
        return H100.peaks.half_matrix / self.peaks.half_matrix

    def blocks_per_sm(self, threads: int, registers: int, shared_bytes: int) -> int:
        """The occupancy, which is 0 for a block that does not fit. `registers` are a thread's."""
        if registers > MOST_THREAD_REGISTERS:
            return 0
        # Each of four schedulers gives its own registers to whole warps, eight for each lane at a time.
        warps = 4 * (REGISTERS // 4 // (32 * (registers + -registers % 8)))
        by_registers = warps // -(-threads // 32)
        reserved = 0 if self.is_amd else _RESERVED_BYTES
        by_shared_memory = (self.shared_bytes + reserved) // max(shared_bytes + reserved, 1)
        return min(by_registers, by_shared_memory, self.threads // threads, _MOST_BLOCKS)


H100 = Target.of("sm_90a", sms=132)
