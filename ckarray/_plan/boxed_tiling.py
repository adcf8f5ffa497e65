"""How the boxed kernel cuts a convolution. Every shape here has x's axes less the batch: r, the windows, and c."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._problem.problems import Product
from .._problem.views import Shape, View, memory_order
from .family import ceil_div, round_up
from .target import Target

ITEMSIZE = 8
STEP_TERMS = 4
WARPS = 4
_BANKS = 16  # of elements
_SWEEPS = (1, 2, 3, 4, 5, 6, 8)
_AXIS_INSTRUCTIONS, _COPY_INSTRUCTIONS = 10, 8
_MEMBER_BYTES = 8
_REGISTERS = 1 << 16  # of a processor
_OTHER_REGISTERS = 56  # of a thread, beside its sums and factors
_RESERVED_BYTES = 1024  # of shared memory, for each block


class Side(NamedTuple):
    """The lines or the terms."""

    lengths: Shape
    distances: Shape  # between neighbours, on x's axes
    order: Shape  # of its own axes, the slowest first


class Sides(NamedTuple):
    lines: Side
    terms: Side
    is_gradient: bool  # the terms are the pixels, and the lines the taps of channels


@functools.lru_cache(maxsize=64)
def sides_of(problem: Product) -> Sides:
    """Channels run fastest on their side, and images slowest on theirs."""
    windows = problem.windows
    outputs, taps = tuple(w.outputs for w in windows), tuple(w.taps for w in windows)
    space, last = range(1, len(windows) + 1), len(windows) + 1
    is_gradient = math.prod(taps) > math.prod(outputs)
    line_order, term_order = ((*space, 0), (last, *space)) if is_gradient else ((0, *space), (*space, last))
    return Sides(
        Side((problem.x.shape[problem.batch_rank], *outputs, 1), (1, *(w.stride for w in windows), 0), line_order),
        Side((1, *taps, problem.channels), (0, *(w.dilation for w in windows), 1), term_order),
        is_gradient,
    )


def box_count(side: Side, box: Shape) -> int:
    return math.prod(map(ceil_div, side.lengths, box))


def patch_of(first: Side, box: Shape, second: Side, other: Shape) -> Shape:
    """What two boxes reach of x."""
    axes = zip(box, first.distances, other, second.distances, strict=True)
    return tuple((count - 1) * distance + (others - 1) * apart + 1 for count, distance, others, apart in axes)


class Sweep(NamedTuple):
    """How a `BoxLoader` shares out a box's copies."""

    instructions: int  # of all warps
    axis: int
    copies: int
    counts: Shape  # of the places at which sweeps start


def _sweep(extents: Shape, order: Shape, width: int) -> Sweep:
    vectors = tuple(extent // width if axis == order[-1] else extent for axis, extent in enumerate(extents))
    found = []
    for axis, copies in itertools.product(order, _SWEEPS):
        count = ceil_div(vectors[axis], copies)
        # Only a sweep's last copy may fall off the box, and neighbouring threads must still share their cache lines.
        if copies == 1 or ((copies - 1) * count <= vectors[axis] and (axis != order[-1] or count >= 16)):
            counts = (*vectors[:axis], count, *vectors[axis + 1 :])
            each = _AXIS_INSTRUCTIONS * len(order) + _COPY_INSTRUCTIONS * copies
            found.append(Sweep(ceil_div(math.prod(counts), 32) * each, axis, copies, counts))
    return min(found)


class Staged(NamedTuple):
    """A box of an operand as it lies in shared memory: in the operand's own order, with one axis padded."""

    extents: Shape
    order: Shape  # of the axes on which it has several elements
    width: int  # of a copy
    pitches: Shape  # in elements
    size: int
    conflicts: float  # the turns that shared memory takes to serve a factor
    run: int  # elements that are neighbours in the operand too
    sweep: Sweep

    @property
    def vectors(self) -> int:
        return math.prod(self.extents) // self.width


def _first_members(box: Shape, order: Shape, distances: Shape, count: int) -> list[Shape]:
    members = [(0,) * len(box)]
    for axis in reversed(order):
        steps = range(min(box[axis], ceil_div(count, len(members))))
        members = [(*at[:axis], i * distances[axis], *at[axis + 1 :]) for i in steps for at in members]
    return members[:count]


def _staged(view: View, extents: Shape, even: Sequence[bool], lines: list[Shape], terms: list[Shape]) -> Staged:
    """`even` says of each axis whether all boxes start on an even element. The first lines and terms try each pad."""
    first = view.ndim - len(extents)
    order = tuple(axis - first for axis in memory_order(view) if axis >= first and extents[axis - first] > 1) or (0,)
    inner = order[-1]
    width = 2 if even[inner] and extents[inner] % 2 == 0 and view.holds_vectors(first + inner, 2) else 1
    fastest = [axis for members in (lines, terms) for at in members[1:2] for axis in order if at[axis]]
    padded = min(fastest, key=order.index, default=inner)

    run = 1
    for axis in reversed(order):
        run *= extents[axis] if abs(view.strides[first + axis]) == run * ITEMSIZE else 1
    found, sweep = [], _sweep(extents, order, width)
    for pad in range(0, 1 if padded == inner else _BANKS // 2, width):
        pitches, size = [0] * len(extents), 1
        for axis in reversed(order):
            pitches[axis] = size + pad * (axis == padded)
            size = pitches[axis] * extents[axis]
        line_at, term_at = ([sum(map(int.__mul__, at, pitches)) for at in members] for members in (lines, terms))
        turns = []
        for step in range(0, len(term_at), STEP_TERMS):
            elements = {line + term for line in line_at for term in term_at[step : step + STEP_TERMS]}
            turns.append(max(collections.Counter(at % _BANKS for at in elements).values()))
        found.append(
            Staged(extents, order, width, tuple(pitches), round_up(size, 2), sum(turns) / len(turns), run, sweep)
        )
        if max(turns) == 1:
            break
    return min(found, key=lambda each: each.conflicts)


def most_blocks(tile_columns: int) -> int:
    """Of 16 rows, whose sums a warp can hold."""
    return min(5, 96 // tile_columns)


@dataclass(frozen=True)
class Tiling:
    problem: Product
    lines: Shape
    terms: Shape
    tile_columns: int

    @functools.cached_property
    def sides(self) -> Sides:
        return sides_of(self.problem)

    @functools.cached_property
    def warps_down(self) -> int:
        """A gradient's sums are so long that slices cost it nothing, and they let its warps be larger."""
        blocks = ceil_div(math.prod(self.lines), 16)
        fitting = [warps for warps in range(1, WARPS + 1) if warps * most_blocks(self.tile_columns) >= blocks]
        return min(fitting, key=lambda warps: round_up(blocks, warps)) if self.sides.is_gradient else WARPS

    @property
    def slices(self) -> int:
        return WARPS // self.warps_down

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.slices

    @functools.cached_property
    def tile_rows(self) -> int:
        return round_up(math.prod(self.lines), 16 * self.warps_down)

    @property
    def warp_rows(self) -> int:
        return self.tile_rows // self.warps_down

    @functools.cached_property
    def grid(self) -> tuple[int, int]:
        return box_count(self.sides.lines, self.lines), ceil_div(self.problem.columns, self.tile_columns)

    @functools.cached_property
    def rounds(self) -> int:
        return box_count(self.sides.terms, self.terms)

    @property
    def steps(self) -> int:
        """Of a slice, in a round."""
        return ceil_div(math.prod(self.terms), STEP_TERMS * self.slices)

    @functools.cached_property
    def x(self) -> Staged:
        lines, terms, _ = self.sides
        even = [True] * len(self.lines)
        for axis, window in enumerate(self.problem.windows, 1):
            cuts = (self.lines[axis], lines), (self.terms[axis], terms)
            moves = [box * side.distances[axis] for box, side in cuts if box < side.lengths[axis]]
            even[axis] = window.boundary == "constant" and math.gcd(2, window.left, *moves) == 2
        return _staged(
            self.problem.x,
            patch_of(lines, self.lines, terms, self.terms),
            even,
            _first_members(self.lines, lines.order, lines.distances, 4),
            _first_members(self.terms, terms.order, terms.distances, 3 * STEP_TERMS),
        )

    @functools.cached_property
    def w(self) -> Staged:
        extents, ones = (min(self.tile_columns, self.problem.columns), *self.terms[1:]), (1,) * len(self.terms)
        terms = _first_members(self.terms, self.sides.terms.order, ones, 3 * STEP_TERMS)
        return _staged(self.problem.w, extents, [True] * len(ones), _first_members(extents, (0,), ones, 4), terms)

    @functools.cached_property
    def stage_bytes(self) -> int:
        return (self.x.size + self.w.size) * ITEMSIZE + self.steps * self.slices * STEP_TERMS * _MEMBER_BYTES

    def shared_bytes(self, parts: int) -> int:
        totals = self.slices * self.tile_rows * (self.tile_columns + 2) * ITEMSIZE
        return (
            16 + self.tile_rows * _MEMBER_BYTES + max(min(2, ceil_div(self.rounds, parts)) * self.stage_bytes, totals)
        )

    @functools.cached_property
    def register_blocks(self) -> int:
        """The blocks that a processor's registers must hold."""
        rows, columns = self.warp_rows, self.tile_columns
        registers = rows * columns // 16 + 3 * (rows + columns) // 8 + _OTHER_REGISTERS
        return _REGISTERS // (32 * WARPS * round_up(registers, 8))

    def resident(self, parts: int, target: Target) -> int:
        """The blocks that a processor holds at once."""
        room = (target.shared_bytes + _RESERVED_BYTES) // (self.shared_bytes(parts) + _RESERVED_BYTES)
        return min(self.register_blocks, room)
