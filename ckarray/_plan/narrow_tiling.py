"""How the narrow-group kernel would divide a problem: a thread's patch, then a block's tile."""

import math
from functools import cached_property, lru_cache

from .._problem.views import VECTOR_BYTES, Shape
from ..epilogue._emit import cost
from .brick import Brick, Source, Sweep
from .family import ceil_div, round_up
from .narrow_axes import Arrangement

MOST_MULTIPLY_ADDS = 2800  # unrolled: more outgrow the instruction cache
_MOST_SPAN = 64  # of a patch's window, on either axis, since the kernel unrolls over it
_REGISTERS = 65536  # of a processor
_REGISTER_LIMITS = (64, 80, 96, 128, 168, 248)
_RUN_BYTES = 96  # what starting another run of memory costs


@lru_cache(maxsize=1024)
def _reads(sweep: Sweep, outputs: int, taps: int) -> tuple[int, int]:
    """The pairs of an output and a tap that meet an input, and the distinct inputs."""
    spots = [o * sweep.stride + t * sweep.dilation + sweep.phase for o in range(outputs) for t in range(taps)]
    met = [spot for spot in spots if spot % sweep.spread == 0]
    return len(met), len({*met})


class Patch:
    """What a thread does for `rows` × `columns` outputs of `groups` groups."""

    def __init__(self, seen: Arrangement, groups: int, rows: int, columns: int) -> None:
        self.seen, self.groups, self.rows, self.columns = seen, groups, rows, columns
        problem, (deep, down, across) = seen.problem, seen.sweeps
        self.sheets = seen.channels if seen.planar else 1
        self.inputs, self.outputs = groups * seen.channels // self.sheets, groups * seen.filters
        self.input_bytes = self.inputs * problem.x.dtype.itemsize
        self.real_words = problem.accumulator.itemsize // 4 // (1 + (problem.accumulator.kind == "c"))
        self.x_parts, self.w_parts = (1 + (view.dtype.kind == "c") for view in (problem.x, problem.w))
        self.tap_bytes = 4 * self.real_words * self.w_parts

        pairs, self.line_reads = _reads(across, columns, across.taps)
        each = pairs * self.inputs * seen.filters * self.x_parts * self.w_parts
        fits = _reads(down, rows, down.taps)[0] * each <= MOST_MULTIPLY_ADDS
        self.unrolled_rows = down.taps if fits or down.spread > 1 else 1
        pairs, self.lines = _reads(down, rows, self.unrolled_rows)
        self.multiply_adds = pairs * each  # of a pass
        self.passes = self.sheets * deep.taps / deep.spread * down.taps / self.unrolled_rows
        self.row_terms = across.taps * seen.channels // self.sheets

    @cached_property
    def store_width(self) -> int:
        if not self.seen.planar:
            return self.outputs
        out = self.seen.results[0]
        return next(n for n in (4, 2, 1) if n == 1 or (self.columns % n == 0 and out.holds_vectors(-1, n)))

    @property
    def stores(self) -> int:
        return self.rows * self.columns * self.outputs // self.store_width

    @cached_property
    def registers(self) -> int:
        """The limit that an estimate fits under, or 0."""
        problem, down = self.seen.problem, self.seen.sweeps[1]
        sums = self.rows * self.columns * self.outputs * problem.accumulator.itemsize // 4
        line = self.line_reads * self.inputs * self.real_words * self.x_parts
        # A row of taps is kept for the patch's next row.
        kept = min(self.rows, self.unrolled_rows, ceil_div(self.rows * down.stride, down.dilation))
        taps = (kept * self.row_terms if self.rows > 1 else 2) * self.outputs * self.tap_bytes // 4
        varying = [d for d in self.seen.results[1:] if any(d.strides[-4:-1])]
        ds = sum(self.stores * (1 + ceil_div(self.store_width * d.dtype.itemsize, 4)) for d in varying)
        needed = 28 + sums + max(line + taps, ds + 8 * len(problem.ds) + 2 * self.rows)
        return next((limit for limit in _REGISTER_LIMITS if needed <= limit), 0)

    @property
    def most_threads(self) -> int:
        return _REGISTERS // self.registers // 128 * 128

    @cached_property
    def instructions(self) -> float:
        problem = self.seen.problem
        conversions = self.inputs * (problem.x.dtype.itemsize < 4 * self.real_words)
        tap_reads = self.unrolled_rows * self.row_terms * ceil_div(self.outputs * self.tap_bytes, VECTOR_BYTES)
        others = self.lines * (1 + self.line_reads * (1 + conversions)) + tap_reads + 12
        each_pass = max(self.multiply_adds + others, self.multiply_adds * self.real_words)
        finishing = self.store_width * (cost(problem.epilogue) + len(problem.ds) + (problem.out.dtype.itemsize < 4) / 2)
        return 70 + self.passes * each_pass + self.stores * (4 + finishing)

    @cached_property
    def counts(self) -> Shape:
        """The patches along each axis of the result, or of one residue of it."""
        planes, rows, columns = (ceil_div(sweep.outputs, sweep.gap) for sweep in self.seen.sweeps)
        stretches = self.rows if self.seen.one_line else 1
        return planes, ceil_div(rows, self.rows), ceil_div(columns, self.columns * stretches)

    def is_legal(self) -> bool:
        _, down, across = self.seen.sweeps
        return (
            self.multiply_adds <= MOST_MULTIPLY_ADDS
            and self.registers > 0
            and self.rows % down.spread == self.columns % across.spread == 0
            and max(down.inputs(self.rows), across.inputs(self.columns)) <= _MOST_SPAN
        )

    def tile(self, pixel_bytes: int, brick_bytes: int) -> Shape:
        """The patches along each axis of a tile that reads little twice, and divides the result evenly."""
        sweeps = self.seen.sweeps
        sizes = (1, 1, self.rows * self.columns) if self.seen.one_line else (1, self.rows, self.columns)
        steps = [size * sweep.stride / sweep.spread for size, sweep in zip(sizes, sweeps, strict=True)]
        borders = [(sweep.span - 1) / sweep.spread for sweep in sweeps]
        # Extents in proportion to the borders reread least, as far as one patch and the whole result allow.
        weights = borders[0] + 0.01, borders[1] + 0.1, borders[2] + _RUN_BYTES / pixel_bytes
        axes = [*zip(weights, steps, borders, self.counts, strict=True)]
        volume, scale = brick_bytes / pixel_bytes / self.sheets, 1.0
        for factor in (256, 16, 4, 2, 1.41, 1.19, 1.09):
            extents = [min(max(scale * factor * w, step + b), count * step + b) for w, step, b, count in axes]
            scale *= factor if math.prod(extents) <= volume else 1
        parts = (max(1, round(count / max((scale * w - b) / step, 1))) for w, step, b, count in axes)
        planes, rows, columns = map(ceil_div, self.counts, parts)
        return round_up(planes, sweeps[0].spread), rows, columns


class Tiling:
    """A block of `threads`, on a `tile` of patches for each of `lanes` vectors of groups."""

    def __init__(self, patch: Patch, source: Source, tile: Shape, threads: int) -> None:
        seen = patch.seen
        self.patch, self.seen, self.tile, self.threads = patch, seen, tile, threads
        self.lanes, self.vectors = source.slab // patch.inputs, seen.groups // patch.groups
        planes, rows, columns = tile[0], tile[1] * patch.rows, tile[2] * patch.columns
        self.outputs = (1, 1, rows * columns) if seen.one_line else (planes, rows, columns)
        _, down, across = seen.sweeps
        self.patch_lines = patch.rows * down.stride // down.spread
        self.patch_bytes = patch.columns * across.stride // across.spread * source.pixel_bytes
        wraps = tile[1] > 1 and tile[2] * self.lanes % 32 and source.pixel_bytes < 128
        wrap = (self.patch_lines, tile[2] * self.patch_bytes) if wraps else None
        self.brick = Brick(source, self.outputs, threads, wrap)
        self.grid = tuple(map(ceil_div, patch.counts, tile))
        self.blocks = seen.x.shape[1] * ceil_div(self.vectors, self.lanes) * math.prod(self.grid)
        self.blocks *= math.prod(sweep.gap for sweep in seen.sweeps)
        self.terms = math.prod(seen.w.shape[2:])
        # An odd count of vectors keeps the stores of consecutive taps in different banks.
        self.term_bytes = (self.lanes | 1) * patch.outputs * patch.tap_bytes
        self.taps_bytes = round_up(self.terms * self.term_bytes, 128)
        self.shared_bytes = self.taps_bytes + self.brick.nbytes
