"""The halo tile (cuda_src/operand/halo.cuh): its shape in shared memory, and its arguments."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from .._problem import dtypes
from .._problem.problems import Window
from .._problem.views import VECTOR_BYTES, View
from .arguments import Record, boundary_names, config_struct, constant
from .family import round_up
from .steps import Address


@lru_cache(maxsize=16)
def stored_dtype(x: np.dtype, fill: complex, accumulator: np.dtype) -> np.dtype:
    """A tile holds x's elements as they are, so that it can copy them asynchronously, if `fill` is one of them."""
    real = fill.imag == 0
    with np.errstate(all="ignore"):
        if (real or x.kind == "c") and np.array(fill.real if real else fill).astype(x).item() == fill:
            return x
    kind = dtypes.kind(accumulator) if x.kind == "c" or not real else min(dtypes.kind(accumulator), dtypes.REAL)
    return dtypes.arithmetic(kind, dtypes.is_wide(accumulator))


@dataclass(frozen=True)
class Halo:
    """The input that `threads` need for `outputs` (rows, columns), each taking `thread_columns` of a row."""

    x: View  # its last three axes are the planes, the rows and the columns
    windows: tuple[Window, ...]
    stored: np.dtype
    outputs: tuple[int, int]
    thread_columns: int
    threads: int

    @cached_property
    def copy_width(self) -> int:
        """Elements in one copy from global memory: as many as every tile's rows are aligned for."""
        if not self.x.is_dense(-1) or self.stored != self.x.dtype:
            return 1
        itemsize = self.stored.itemsize
        return math.gcd(self.x.alignment(-1), self.outputs[1] * self.windows[2].stride * itemsize) // itemsize

    @property
    def shift(self) -> int:
        """The tile starts this far left of its first window, on an aligned element."""
        return -self.windows[2].left % self.copy_width

    @property
    def segment(self) -> int:
        return self.thread_columns * self.windows[2].stride

    @property
    def read_width(self) -> int:
        return math.gcd(self.segment, VECTOR_BYTES // self.stored.itemsize)

    @property
    def spare_bytes(self) -> int:
        return VECTOR_BYTES * (self.segment * self.stored.itemsize % (2 * VECTOR_BYTES) == 0)

    @property
    def rows(self) -> int:
        return (self.outputs[0] - 1) * self.windows[1].stride + self.windows[1].span

    @cached_property
    def columns(self) -> int:
        needed = self.shift + (self.outputs[1] - 1) * self.windows[2].stride + self.windows[2].span
        return round_up(needed, max(self.copy_width, self.read_width))

    @cached_property
    def pitch(self) -> int:
        spare = (self.columns - 1) // self.segment * self.spare_bytes
        return round_up(self.columns * self.stored.itemsize + spare, VECTOR_BYTES)

    @property
    def nbytes(self) -> int:
        return self.rows * self.pitch

    @cached_property
    def copy_lanes(self) -> int:
        """Threads along a row. Fewer spread its address arithmetic over more copies, but must fill a cache line."""
        least = min(32, 128 // (self.copy_width * self.x.dtype.itemsize))
        choices = [lanes for lanes in (8, 16, 32, 64, 128, 256) if least <= lanes <= self.threads]
        return min(choices, key=self._copy_instructions)

    def _copy_instructions(self, lanes: int) -> int:
        rounds, copies = -(-self.rows * lanes // self.threads), -(-self.columns // (self.copy_width * lanes))
        return rounds * (16 + 3 * copies)

    @property
    def instructions(self) -> int:
        """Roughly, what a thread spends on fetching one tile."""
        return 50 + self._copy_instructions(self.copy_lanes)

    def declaration(self) -> str:
        sizes = ("threads", "rows", "columns", "pitch", "shift", "segment", "spare_bytes")
        accesses = ("read_width", "copy_width", "copy_lanes")
        return config_struct(
            ["operand/window.cuh", "tile/numbers.cuh"],
            "HaloShape",
            In=self.x.dtype,
            Stored=self.stored,
            dense=self.x.is_dense(-1),
            Boundaries=boundary_names(self.windows),
            **{name: getattr(self, name) for name in (*sizes, *accesses)},
        )

    def record(self, fill: complex) -> Record:
        axes = zip(self.windows, self.x.strides[-3:], strict=True)
        return {
            "x": Address.of(self.x),
            "axes": [{"length": w.length, "left": w.left, "reach": w.reach, "step": step} for w, step in axes],
            "fill": constant(fill if self.stored.kind == "c" else fill.real, self.stored),
        }
