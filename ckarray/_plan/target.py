"""What the planner knows of a card."""

from dataclasses import dataclass

REGISTERS = 65536  # of a processor
_RESERVED_BYTES = 1024  # of shared memory, for each block


@dataclass(frozen=True)
class Target:
    arch: str  # as the compiler names it: sm_90a, sm_80, gfx942
    processors: int
    shared_bytes: int  # the most that one block may ask for

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_mma(self) -> bool:
        """Whether it has ldmatrix, and mma.sync in bfloat16 and TF32."""
        return self.arch.startswith("sm_") and int(self.arch[3:].rstrip("a")) >= 80

    def blocks_holding(self, shared_bytes: int) -> int:
        """How many blocks with so much shared memory fit on a processor."""
        return (self.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


H100 = Target("sm_90a", processors=132, shared_bytes=227 * 1024)
