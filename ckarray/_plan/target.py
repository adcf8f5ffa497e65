"""What the planner knows of a card."""

from dataclasses import dataclass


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


H100 = Target("sm_90a", processors=132, shared_bytes=227 * 1024)
