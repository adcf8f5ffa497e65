"""The FFT route: overlap-save by cuFFT, a piece of the result at a time.

A piece pads x into blocks, transforms them in place, multiplies by the filters' spectra and sums the channels,
transforms back, and crops through the epilogue. Spectra that the last piece left are not made again.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ..._problem import dtypes
from ..._problem.problems import Problem, Product
from ..._problem.views import Shape, View
from ..family import Config, Family, Fit, ceil_div
from ..overlap_save import Cut, block_points, in_transform_order, is_allowed
from ..steps import Step
from ..target import Target
from ..workspace import Workspace
from .passes import Blocks

_SPANS = (1.5, 3, 6, 12, 24, math.inf)  # of the filter in a block: less overlap, against longer transforms
_ODD_PRIMES = ((3, 5, 7), (3,))
_PIECE_BYTES = (32 << 20, 256 << 20)  # large pieces take few launches, which outweighs staying in L2 between passes
_MOST_INPUTS = 6  # the workspace's bound, in padded inputs
_SMALL_WORKSPACE = 4 << 20  # below this the bound would only multiply the launches
_ONE_PASS_BYTES = 128 << 10, 16 << 10  # the longest axis that cuFFT takes in one pass: contiguous, and not


@dataclass(frozen=True)
class Fft(Config):
    route = "FFT"

    spans: float  # the least length of a block, in spans of the filter
    paired: bool  # two real blocks are one complex one
    sums_taps: bool  # the outermost axis is summed in the product, which saves its passes in all three transforms


class FftFamily(Family[Fft]):
    def __init__(self, problem: Product, target: Target) -> None:
        self.problem = problem = in_transform_order(problem)
        self.target, first, rank = target, problem.batch_rank + 1, len(problem.windows)
        self.x, self.w = (_distinct(view, problem.batch_rank) for view in (problem.x, problem.w))
        # Along which of the result's axes each operand changes.
        self.x_varies = (*(length > 1 for length in self.x.shape[:first]), *[True] * rank, False)
        self.w_varies = (*(length > 1 for length in self.w.shape[: first - 1]), *[False] * (1 + rank), True)
        # The loops over pieces, from the outermost: those that change the filters come first.
        self.order = sorted(
            range(problem.out.ndim), key=lambda axis: (not self.w_varies[axis], not self.x_varies[axis])
        )
        padded = math.prod(self.x.shape[:first]) * math.prod(w.left + w.length + w.right for w in problem.windows)
        self.bound = max(_MOST_INPUTS * padded * problem.channels * problem.accumulator.itemsize, _SMALL_WORKSPACE)

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        return cls(problem, target) if isinstance(problem, Product) and is_allowed(problem) else None

    def configs(self) -> Iterator[Fft]:
        distinct = {block_points(self.problem.windows, spans, _ODD_PRIMES[0]): spans for spans in _SPANS}
        return itertools.starmap(Fft, itertools.product(distinct.values(), (True, False), (False, True)))

    def fits(self, config: Fft) -> Iterator[Fit]:
        return (fit for fit in self._fits(config) if fit.is_bounded(fit.piece) or not self._can_be_bounded)

    @functools.cached_property
    def _can_be_bounded(self) -> bool:
        return any(fit.is_bounded(fit.piece) for config in self.configs() for fit in self._fits(config))

    def _fits(self, config: Fft) -> Iterator["FftFit"]:
        problem, windows = self.problem, self.problem.windows
        outermost, *inner = (axis for axis, window in enumerate(windows) if window.taps > 1)
        if config.sums_taps and not (inner and windows[outermost].stride == windows[outermost].dilation == 1):
            return
        if config.paired and dtypes.kind(problem.accumulator) != dtypes.REAL:
            return
        choices = (block_points(windows, config.spans, odd_primes) for odd_primes in _ODD_PRIMES)
        if config.sums_taps:
            choices = ((*points[:outermost], 1, *points[outermost + 1 :]) for points in choices)
        for points in dict.fromkeys(choices):
            blocks = Blocks(problem, tuple(map(Cut, windows, points)), config.paired)
            if config.paired and blocks.cuts[-1].blocks == 1:
                continue
            for most_bytes in _PIECE_BYTES:
                yield (fit := FftFit(config, self, blocks, most_bytes))
                if fit.piece == fit.whole:
                    break


class FftFit(Fit):
    """A piece has out's axes, and counts blocks along the windows."""

    def __init__(self, config: Fft, family: FftFamily, blocks: Blocks, most_bytes: int) -> None:
        self.config, self.family, self.target, self.blocks = config, family, family.target, blocks
        self.first = family.problem.batch_rank + 1
        self.units = (*[1] * self.first, *blocks.outputs, 1)
        self.whole = tuple(map(ceil_div, family.problem.out.shape, self.units))
        self.taps = tuple(cut.summed_taps for cut in blocks.cuts)
        x, _, y = self._buffer_shapes(self.whole)
        self.in_place = x == y and family.problem.channels == 1
        self.piece = self._largest_piece(most_bytes)

    def _buffer_shapes(self, piece: Shape) -> tuple[Shape, Shape, Shape]:
        """The blocks of x, of w and of the result."""
        family, first, channels = self.family, self.first, self.family.problem.channels
        x = [length if varies else 1 for length, varies in zip(piece[:first], family.x_varies, strict=False)]
        x += [length + taps - 1 for length, taps in zip(piece[first:-1], self.taps, strict=True)]
        w = [length if varies else 1 for length, varies in zip(piece[: first - 1], family.w_varies, strict=False)]
        return (*x, channels), (*w, piece[-1], *self.taps, channels), piece

    def _buffer_bytes(self, piece: Shape) -> list[int]:
        return [math.prod(shape) * self.blocks.nbytes for shape in self._buffer_shapes(piece)]

    def is_bounded(self, piece: Shape, most_bytes: float = math.inf) -> bool:
        """cuFFT's work area is taken to be as large as what it transforms."""
        sizes = self._buffer_bytes(piece)
        return sum(sizes[: 3 - self.in_place]) <= min(most_bytes, self.family.bound - max(sizes))

    def _largest_piece(self, most_bytes: int) -> Shape:
        """A bank is cut late, since it shares x, and so is an axis that overlaps."""
        piece, taps = list(self.whole), (*[1] * self.first, *self.taps, 1)
        for axis in sorted(range(len(piece)), key=lambda axis: (taps[axis] > 1, not self.family.x_varies[axis])):

            def too_large(length: int, axis: int = axis) -> bool:
                return not self.is_bounded((*piece[:axis], length, *piece[axis + 1 :]), most_bytes)

            if not too_large(piece[axis]):
                break
            most = max(bisect.bisect_left(range(1, piece[axis]), True, key=too_large), 1)
            piece[axis] = ceil_div(piece[axis], ceil_div(piece[axis], most))
        return tuple(piece)

    def _times_made(self, varies: tuple[bool, ...]) -> int:
        """How many pieces differ from the one before in an operand."""
        times = loops = 1
        for axis in self.family.order:
            loops *= (count := ceil_div(self.whole[axis], self.piece[axis]))
            times = loops if varies[axis] and count > 1 else times
        return times

    def cycles(self) -> float:
        family, problem, blocks, target = self.family, self.family.problem, self.blocks, self.target
        rates, pieces = target.rates["fft"], math.prod(map(ceil_div, self.whole, self.piece))
        x_times, w_times = self._times_made(family.x_varies), self._times_made(family.w_varies)
        x, w, y = self._buffer_bytes(self.piece)
        transform, kernels = rates.real_share * blocks.real, 0  # in cuFFT's passes over memory
        for axis, points in enumerate((blocks.shape[-1] - blocks.real, *blocks.transformed[:-1])):
            nbytes = points * blocks.dtype.itemsize
            passes = 1 if nbytes <= _ONE_PASS_BYTES[axis > 0] else 2 if points <= 1 << 20 else 3
            transform += passes * (1 + rates.odd_prime_share * sum(points % prime == 0 for prime in _ODD_PRIMES[0]))
            transform += rates.crowded_share * (passes == 1 and 2 * nbytes > _ONE_PASS_BYTES[0])
            kernels += passes
        transform *= 2 * rates.transform_slowness
        moved = (x_times * x + w_times * w) * (1 + transform) + pieces * (x + 2 * y + transform * y)
        moved += pieces * w * (2 * w > y)  # a filter that many blocks share comes from L2
        for view in family.x, problem.out:
            is_contiguous = abs(view.strides[-2]) == view.dtype.itemsize
            moved += view.size * view.dtype.itemsize * (1 if is_contiguous else rates.scattered_slowness)
        # Each channel's spectrum is loaded, while a summed tap's are mostly in registers.
        summing = (
            problem.channels * math.prod(self.taps) / rates.product_bytes + (problem.channels - 1) / rates.l2_bytes
        )
        transforms = x_times + w_times + pieces
        busy = rates.memory_slowness * moved / target.memory_rate
        busy += pieces * y * summing * target.slowness(problem.accumulator) / target.sms
        busy += target.launch_cycles * (transforms * (1 + kernels) + pieces)
        return max(busy, rates.host_cycles * (2 * transforms + pieces - 1))

    def steps(self, workspace: Workspace) -> list[Step]:
        family, problem, blocks, first = self.family, self.family.problem, self.blocks, self.first
        sizes = self._buffer_bytes(self.piece)[: 3 - self.in_place]
        buffers = [workspace.array(dtypes.UINT8, (size,)) for size in sizes]
        buffers += buffers[:1] * self.in_place
        steps: list[Step] = []
        held_x = held_w = None
        for corner in itertools.product(*(range(0, self.whole[axis], self.piece[axis]) for axis in family.order)):
            start = [corner[family.order.index(axis)] for axis in range(len(corner))]
            piece = tuple(min(most, total - at) for most, total, at in zip(self.piece, self.whole, start, strict=True))
            x, w, y = (
                View.contiguous(buffer.slot, blocks.dtype, (*shape, *blocks.shape), buffer.offset)
                for buffer, shape in zip(buffers, self._buffer_shapes(piece), strict=True)
            )
            origin = tuple(at * unit for at, unit in zip(start, self.units, strict=True))
            filters = _part(family.w, (*origin[: first - 1], origin[-1]), w.shape[:first])
            if filters != held_w:
                held_w = filters
                steps += blocks.pad(filters, w), blocks.transform(w, False, "w")
            data = _part(family.x, origin[:first], x.shape[:first]), origin[first:-1]
            if data != held_x:
                held_x = data
                steps += blocks.pad(data[0], x, data[1]), blocks.transform(x, False, "x")
            lengths = tuple(length * unit for length, unit in zip(piece, self.units, strict=True))
            arrays = [_part(array, origin, lengths) for array in (problem.out, *problem.ds)]
            steps += blocks.multiply(x, w, y), blocks.transform(y, True, "back"), blocks.crop(y, arrays)
        return steps


def _distinct(operand: View, batch_rank: int) -> View:
    """With length 1 on the batch axes that broadcast."""
    return replace(operand, shape=(*operand.without_broadcast().shape[:batch_rank], *operand.shape[batch_rank:]))


def _part(view: View, starts: Shape, lengths: Shape) -> View:
    """A slice of the first axes, which stops at their ends. An axis of length 1 broadcasts."""
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if view.shape[axis] > 1:
            view = view.cut(axis, slice(start, min(start + length, view.shape[axis])))
    return view
