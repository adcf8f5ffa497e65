"""How the tiled kernel copies an operand to shared memory (cuda_src/operand/strided.cuh and unrolled.cuh)."""

from ..._problem.views import VECTOR_BYTES, View
from ..arguments import Axes, Field, Record, boundary_names, config_struct
from ..family import ceil_div, overlapped
from ..steps import Address
from ..target import Target
from .engines import Engine
from .operands import Operand, Walk

_COPY_REGISTERS = 12  # to copy single elements
_FOLD_REGISTERS = 16
_BYTE_REGISTERS = 44  # to put words together from single bytes


class Loader:
    """Of a panel of `rows` × `tile_k` elements."""

    def __init__(self, operand: Operand, rows: int, tile_k: int, threads: int, engine: Engine, target: Target) -> None:
        self.operand, self.rows, self.tile_k, self.threads, self.engine = operand, rows, tile_k, threads, engine
        self.itemsize = operand.view.dtype.itemsize
        self.transposes = operand.k_major and engine.is_fma
        self.width = 1 if self.transposes or self.itemsize != engine.itemsize else operand.width  # of one copy
        self.held = not target.has_mma or self.width * self.itemsize < 4  # copies pass through registers
        self.gathers_bytes = engine.itemsize == 1 and not operand.k_major  # ldmatrix transposes only 16-bit elements
        # A `StridedLoader` needs a thread for each copy along the contiguous axis, and to transpose a warp for eight.
        least_threads = 4 * tile_k if self.transposes else 0 if operand.k_major else rows // self.width
        self.unrolled = not operand.is_matrix or threads < least_threads
        self.panel_bytes = tile_k * (rows * engine.itemsize + VECTOR_BYTES * engine.is_fma)
        self.table_bytes = 2 * threads * operand.position_bytes * self.unrolled

    @property
    def registers(self) -> int:
        """Beyond those of asynchronous copies from a matrix."""
        operand, width, count = self.operand, self.width, _BYTE_REGISTERS * self.gathers_bytes
        if self.held:
            count += ceil_div(self.rows * self.tile_k, width * self.threads) * ceil_div(width * self.itemsize, 4)
        if not self.unrolled:  # only the tiles for slices have no room for single elements
            return count + _COPY_REGISTERS * (width == 1 and bool(self.engine.scheme))
        run = 8 if self.engine.is_fma else min(self.tile_k // width, 32)
        own_rows = ceil_div(self.rows, self.threads // run if operand.k_major else 32 * width)
        count += own_rows * operand.position_bytes // 4 + _FOLD_REGISTERS * operand.folds
        return count + _COPY_REGISTERS * ((width == 1) + (self.engine.spreads and operand.index.itemsize > 4))

    @property
    def decodes(self) -> float:
        """How many times a block's threads work out where a row lies."""
        return self.unrolled * self.rows * (self.tile_k / self.width if self.operand.k_major else self.threads / 32)

    def issue_cycles(self, target: Target, warp_reads: float) -> float:
        """What it takes from the products for each element of K, of which the warps read `warp_reads` values."""
        rates, loop = target.rates["tiled"], target.rates[self.engine.loop_rates]
        cycles, warp_copies = self.rows * self.itemsize * loop.fill_cycles, self.rows / (32 * self.width)
        if self.width * self.itemsize < 4:
            cycles += self.rows * rates.element_cycles
        elif self.gathers_bytes:
            cycles += warp_reads * rates.element_cycles / 2
        if self.unrolled:
            copying = warp_copies * rates.copy_cycles + self.threads / 32 * rates.table_cycles / self.tile_k
            cycles += loop.unrolled_share * copying
            cycles += warp_copies * rates.fold_cycles * self.operand.folds * len(self.operand.padded)
        elif self.itemsize == 4 and self.width < 4 and not self.engine.spreads:
            cycles += warp_copies * rates.short_copy_cycles
        return cycles

    def fetch_cycles(self, target: Target) -> float:
        """What it takes of the caches for each element of K."""
        operand, rates, loop = self.operand, target.rates["tiled"], target.rates[self.engine.loop_rates]
        if not self.unrolled:
            slowness = loop.split_sector_slowness if operand.splits_sectors else 1
            return slowness * min(self.rows, operand.rows) * self.itemsize / loop.l2_bytes
        lines = self.rows * max(operand.scatter, self.transposes / 8) * min(1, operand.depth / self.tile_k)
        return overlapped(self.rows * self.itemsize * rates.l1_byte_cycles, lines * rates.line_cycles, sharpness=2)

    def arguments(self, struct: str, view: View) -> tuple[str, Record]:
        """Its layout's source, and its record. `view` is the operand's, at its final address."""
        operand, windows = self.operand, [axis.window for axis in self.operand.padded]
        batches = Axes(view.shape[: operand.batch_rank], [view.strides[: operand.batch_rank]])
        layout = config_struct(
            ["operand/window.cuh", "tile/numbers.cuh"],
            struct,
            Element=view.dtype,
            Index=operand.index if self.unrolled else "i32",
            Boundaries=boundary_names(windows, always=True),
            unrolled=self.unrolled,
            folds=operand.folds,
            k_major=operand.k_major,
            width=self.width,
            held=self.held,
            batch_rank=batches.rank,
            row_rank=len(operand.row_axes),
            k_rank=len(operand.k_axes),
        )
        if not self.unrolled:
            steps = {"row_step": operand.row_axes[0][1][0], "k_step": operand.k_axes[0][1][0]}
            return layout, {"base": Address.of(view), "rows": operand.rows, **steps, "batches": batches}
        return layout, {
            "base": Address.of(view),
            "origin": 0 if operand.folds else operand.origin,
            "rows": operand.rows,
            "batches": batches,
            "row_axes": self._axes(operand.row_axes),
            "k_axes": self._axes(operand.k_axes),
            "edges": self._folded_edges() if operand.folds else self._zero_edges(),
        }

    def _axes(self, walk: Walk) -> Axes:
        """Gives an offset in elements, which `FoldedEdges` wants without the padded axes, and a position on each."""
        steps = []
        for _, (step, *moves) in walk:
            along_pads = sum(move * axis.step for move, axis in zip(moves, self.operand.padded, strict=True))
            steps.append(((step - along_pads * self.operand.folds) // self.itemsize, *moves))
        return Axes([length for length, _ in walk], [*zip(*steps, strict=True)], merge=False)

    def _folded_edges(self) -> Record:
        padded = self.operand.padded
        return {"axes": [{"length": w.length, "left": w.left, "step": step // self.itemsize} for w, step in padded]}

    def _zero_edges(self) -> Record:
        guards, unit = 0, 1
        axes: list[Field] = [] if self.operand.padded else [[0] * 6]  # C++ has no empty arrays
        for axis in self.operand.padded:
            window, (left, right) = axis.window, axis.pads
            fields: Record = {"left": left, "right": right, "last_inside": window.length + window.left - window.span}
            fields["last_tap"] = window.span - 1
            for name, pad in ("left_unit", left), ("right_unit", right):
                fields[name] = unit
                if pad:
                    guards |= unit << pad.bit_length()
                    unit <<= pad.bit_length() + 1
            axes.append(fields)
        return {"guards": guards, "axes": axes}
