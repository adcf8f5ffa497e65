"""The FFT route: overlap-save by cuFFT, a piece of the result at a time.

A piece pads x into blocks, transforms them in place, multiplies by the filters' spectra and sums the channels,
transforms back, and crops through the epilogue. Spectra that the last piece left are not made again.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ..._problem import dtypes
from ..._problem.problems import Problem, Product
from ..._problem.views import Shape, View
from ..family import LAUNCH_CYCLES, Config, ceil_div
from ..overlap_save import Cut, block_points, in_transform_order, is_allowed
from ..steps import Step
from ..target import Target
from ..workspace import Workspace
from .passes import Blocks

_SPANS = (1.5, 3, 6, 12, 24, math.inf)  # of the filter in a block: less overlap, against longer transforms
_ODD_PRIMES = ((3, 5, 7), (3,))
_PIECE_MEGABYTES = (32, 256)  # large pieces take few launches, which outweighs staying in L2 from pass to pass
_MOST_INPUTS = 6  # the workspace's bound, in padded inputs
_SMALL_WORKSPACE = 4 << 20  # below this the bound would only multiply the launches

# The cost model. Rates are for each processor and cycle.
_MEMORY_SLOWNESS = 0.805  # of a pass, against a copy: part of it stays in L2
_CACHE_BYTES = 17
_HOST_CYCLES = 14000  # to start one step
_MULTIPLY_ADDS = 110  # in float32
_TRANSFORM_PASS = 1.4  # a pass of cuFFT, against a copy
_ODD_FACTOR = 0.15  # what each odd prime in a length adds to that
_CROWDED_PASS = 0.3  # what a line adds that takes most of a processor's shared memory
_REAL_PASSES = 0.5  # what a real transform adds: at some lengths cuFFT untangles it in a pass of its own
_ONE_PASS_BYTES = 128 << 10, 16 << 10  # the longest line that cuFFT takes in one pass: contiguous, and not
_SCATTERED = 3  # a pad or a crop whose rows are not contiguous in the operand, against one whose rows are


@dataclass(frozen=True)
class Fft(Config):
    route = "FFT"

    points: Shape  # of a block, for each window in the transform's order; 1 where the axis is not transformed
    paired: bool
    piece_megabytes: int

    def cycles(self, problem: Product, target: Target) -> float:
        return _Pieces(self, problem).cycles(target)

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        return list(_Pieces(self, problem).steps(workspace))


class _Pieces:
    """A config at work on a problem. A piece has out's axes, and counts blocks along the windows."""

    def __init__(self, config: Fft, problem: Product) -> None:
        self.problem = problem = in_transform_order(problem)
        self.blocks = Blocks(problem, tuple(map(Cut, problem.windows, config.points)), config.paired)
        self.first = first = problem.batch_rank + 1
        self.units = (*[1] * first, *self.blocks.outputs, 1)
        self.whole = tuple(map(ceil_div, problem.out.shape, self.units))
        self.taps = tuple(cut.summed_taps for cut in self.blocks.cuts)
        self.x, self.w = (_distinct(view, problem.batch_rank) for view in (problem.x, problem.w))
        # Along which of a piece's axes each operand changes.
        self.x_varies = (*(length > 1 for length in self.x.shape[:first]), *[True] * len(self.taps), False)
        self.w_varies = (*(length > 1 for length in self.w.shape[: first - 1]), *[False] * (1 + len(self.taps)), True)
        x, _, y = self.buffer_shapes(self.whole)
        self.in_place = x == y and problem.channels == 1
        padded = math.prod(self.x.shape[:first]) * math.prod(w.left + w.length + w.right for w in problem.windows)
        self.bound = max(_MOST_INPUTS * padded * problem.channels * problem.accumulator.itemsize, _SMALL_WORKSPACE)
        self.limit = config.piece_megabytes << 20

    def buffer_shapes(self, piece: Shape) -> tuple[Shape, Shape, Shape]:
        """The blocks of x, of w and of the result."""
        first, channels = self.first, self.problem.channels
        x = [length if varies else 1 for length, varies in zip(piece[:first], self.x_varies, strict=False)]
        x += [length + taps - 1 for length, taps in zip(piece[first:-1], self.taps, strict=True)]
        w = [length if varies else 1 for length, varies in zip(piece[: first - 1], self.w_varies, strict=False)]
        return (*x, channels), (*w, piece[-1], *self.taps, channels), piece

    def buffer_bytes(self, piece: Shape) -> list[int]:
        return [math.prod(shape) * self.blocks.nbytes for shape in self.buffer_shapes(piece)]

    def held_bytes(self, piece: Shape) -> int:
        return sum(self.buffer_bytes(piece)[: 3 - self.in_place])

    def is_bounded(self, piece: Shape) -> bool:
        """cuFFT's work area is taken to be as large as what it transforms."""
        return self.held_bytes(piece) + max(self.buffer_bytes(piece)) <= self.bound

    @cached_property
    def piece(self) -> Shape:
        """The largest within the limits. A bank is cut late, since it shares x, and so is an axis that overlaps."""
        piece, taps = list(self.whole), (*[1] * self.first, *self.taps, 1)
        for axis in sorted(range(len(piece)), key=lambda axis: (taps[axis] > 1, not self.x_varies[axis])):

            def too_large(length: int, axis: int = axis) -> bool:
                trial = (*piece[:axis], length, *piece[axis + 1 :])
                return self.held_bytes(trial) > self.limit or not self.is_bounded(trial)

            if not too_large(piece[axis]):
                break
            most = max(bisect.bisect_left(range(1, piece[axis]), True, key=too_large), 1)
            piece[axis] = ceil_div(piece[axis], ceil_div(piece[axis], most))
        return tuple(piece)

    @cached_property
    def order(self) -> list[int]:
        """The loops over pieces, from the outermost: those that change the filters come first."""
        return sorted(range(len(self.whole)), key=lambda axis: (not self.w_varies[axis], not self.x_varies[axis]))

    def _times_made(self, varies: tuple[bool, ...]) -> int:
        """How many pieces differ from the one before in an operand."""
        times = loops = 1
        for axis in self.order:
            loops *= (count := ceil_div(self.whole[axis], self.piece[axis]))
            times = loops if varies[axis] and count > 1 else times
        return times

    def cycles(self, target: Target) -> float:
        problem, blocks = self.problem, self.blocks
        pieces = self._times_made((True,) * len(self.whole))
        x_times, w_times = self._times_made(self.x_varies), self._times_made(self.w_varies)
        x, w, y = self.buffer_bytes(self.piece)
        passes = [_passes(points, blocks.cell.itemsize, False) for points in blocks.transformed[:-1]]
        passes.append(_passes(blocks.shape[-1] - blocks.real, blocks.cell.itemsize, True))
        transform = 2 * _TRANSFORM_PASS * (sum(passes) + _REAL_PASSES * blocks.real)
        buffers = (x_times * x + w_times * w) * (1 + transform) + pieces * (x + 2 * y + transform * y)
        buffers += pieces * w * (2 * w > y)  # a filter that many blocks share comes from L2
        operands = sum(
            view.size * view.dtype.itemsize * (1 if abs(view.strides[-2]) == view.dtype.itemsize else _SCATTERED)
            for view in (self.x, problem.out)
        )
        terms = pieces * y * problem.channels  # in bytes, each of which is loaded; a tap's are mostly in registers
        summing = terms * math.prod(self.taps) / 2 / _MULTIPLY_ADDS + (terms - pieces * y) / _CACHE_BYTES
        made = x_times + w_times + pieces
        busy = _MEMORY_SLOWNESS * (buffers + operands) / target.memory_rate
        busy += summing * target.slowness(problem.accumulator) / target.sms
        busy += LAUNCH_CYCLES * (made * (1 + sum(map(int, passes))) + pieces)
        return max(busy, _HOST_CYCLES * (2 * made + pieces - 1))

    def steps(self, workspace: Workspace) -> Iterator[Step]:
        problem, blocks, first = self.problem, self.blocks, self.first
        sizes = self.buffer_bytes(self.piece)[: 3 - self.in_place]
        rooms = [workspace.array(dtypes.UINT8, (size,)) for size in sizes]
        rooms += rooms[:1] * self.in_place
        held_x = held_w = None
        for corner in itertools.product(*(range(0, self.whole[axis], self.piece[axis]) for axis in self.order)):
            start = [corner[self.order.index(axis)] for axis in range(len(corner))]
            piece = tuple(min(most, total - at) for most, total, at in zip(self.piece, self.whole, start, strict=True))
            x, w, y = (
                View.contiguous(room.slot, blocks.cell, (*shape, *blocks.shape), room.offset)
                for room, shape in zip(rooms, self.buffer_shapes(piece), strict=True)
            )
            origin = tuple(at * unit for at, unit in zip(start, self.units, strict=True))
            filters = _part(self.w, (*origin[: first - 1], origin[-1]), w.shape[:first])
            if filters != held_w:
                held_w = filters
                yield from (blocks.pad_filter(filters, w), blocks.transform(w, False, "w"))
            data = _part(self.x, origin[:first], x.shape[:first]), origin[first:-1]
            if data != held_x:
                held_x = data
                yield from (blocks.pad_input(data[0], x, data[1]), blocks.transform(x, False, "x"))
            yield from (blocks.multiply(x, w, y), blocks.transform(y, True, "back"))
            lengths = tuple(length * unit for length, unit in zip(piece, self.units, strict=True))
            yield blocks.crop(y, [_part(array, origin, lengths) for array in (problem.out, *problem.ds)])


def _distinct(operand: View, batch_rank: int) -> View:
    """With length 1 on the batch axes that broadcast."""
    return replace(operand, shape=(*operand.without_broadcast().shape[:batch_rank], *operand.shape[batch_rank:]))


def _part(view: View, starts: Shape, lengths: Shape) -> View:
    """A slice of the first axes, which stops at their ends. An axis of length 1 broadcasts."""
    shape, offset = list(view.shape), view.offset
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if shape[axis] > 1:
            shape[axis], offset = min(length, shape[axis] - start), offset + start * view.strides[axis]
    return replace(view, shape=tuple(shape), offset=offset)


def _passes(points: int, itemsize: int, contiguous: bool) -> float:
    """What cuFFT takes for one axis, in passes over memory."""
    count = 1 if points * itemsize <= _ONE_PASS_BYTES[not contiguous] else 2 if points <= 1 << 20 else 3
    crowded = _CROWDED_PASS * (count == 1 and 2 * points * itemsize > _ONE_PASS_BYTES[0])
    return crowded + count * (1 + _ODD_FACTOR * sum(points % prime == 0 for prime in _ODD_PRIMES[0]))


def _block_choices(problem: Product) -> Iterator[tuple[Shape, bool]]:
    windows = in_transform_order(problem).windows
    outermost, *inner = (axis for axis, window in enumerate(windows) if window.taps > 1)
    # Summing the outermost axis's taps in the product saves its passes in all three transforms.
    summable = inner and windows[outermost].stride == windows[outermost].dilation == 1
    for spans, odd_primes in itertools.product(_SPANS, _ODD_PRIMES):
        points = block_points(windows, spans, odd_primes)
        pairs = dtypes.kind(problem.accumulator) == dtypes.REAL and Cut(windows[-1], points[-1]).blocks > 1
        for paired in (True, False)[not pairs :]:
            yield points, paired
            if summable:
                yield (*points[:outermost], 1, *points[outermost + 1 :]), paired


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if not isinstance(problem, Product) or not is_allowed(problem):
        return
    bounded: list[Config] = []
    unbounded: list[Config] = []
    for points, paired in dict.fromkeys(_block_choices(problem)):
        last = None
        for megabytes in _PIECE_MEGABYTES:
            pieces = _Pieces(config := Fft(points, paired, megabytes), problem)
            if pieces.piece != last:
                (bounded if pieces.is_bounded(pieces.piece) else unbounded).append(config)
            if (last := pieces.piece) == pieces.whole:
                break
    yield from bounded or unbounded
