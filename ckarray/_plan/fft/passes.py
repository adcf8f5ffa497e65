"""The passes around the transforms (cuda_src/kernels/fft_*.cu).

They work on buffers of blocks. A buffer has its operand's axes, with a count of blocks for each window, and then the
axes of one block, in complex elements.
"""

import math
from collections.abc import Sequence

from ..._problem import dtypes
from ..._problem.problems import Product, Window
from ..._problem.views import Shape, View
from ..arguments import Axes, Record, boundary_names, config_struct, constant, divisor, index_type, launch, only
from ..family import MAX_BLOCKS, ceil_div, round_up
from ..overlap_save import Cut
from ..sink import Sink
from ..steps import Address, Launch, Transform

_THREADS, _MULTIPLY_THREADS = 256, 128
_THREAD_BYTES = 32  # of a row, that one thread pads or crops
_NEIGHBOURS = 8  # threads that stay side by side in a row, whatever the operand's order in memory
_BAND = 4096  # frequencies that are multiplied in every block before the next ones, so that what is reused stays in L2

# One axis of a launch's threads: how far it moves in the operand's memory, its length, and its step for each offset.
_Axis = tuple[int, int, Sequence[int]]


def _thread_axes(axes: Sequence[_Axis]) -> tuple[Axes, int]:
    """Threads follow the operand's memory, so that interleaved channels share each cache line that is fetched."""
    _, lengths, steps = zip(*sorted(axes, key=lambda axis: -abs(axis[0])), strict=True)
    return Axes(lengths, list(zip(*steps, strict=True))), math.prod(lengths)


def _lane_axes(row: int, each: int, stride: int, offsets: int) -> tuple[list[_Axis], int]:
    """The threads that share a row, `each` elements apiece. Offset 2 is a thread's first element."""
    lanes = round_up(ceil_div(row, each), _NEIGHBOURS)
    outer = _NEIGHBOURS * stride, lanes // _NEIGHBOURS, only(2, _NEIGHBOURS, offsets)
    return [outer, (0, _NEIGHBOURS, only(2, 1, offsets))], lanes


def _launch(name: str, source: str, count: int, arguments: Record, summary: str, threads: int = _THREADS) -> Launch:
    blocks = min(ceil_div(count, threads), MAX_BLOCKS)
    return launch(name, source, arguments, blocks=blocks, threads=threads, summary=summary)


class Blocks:
    """A product's blocks. With `paired`, two real ones that follow each other on the last axis are one complex one."""

    def __init__(self, problem: Product, cuts: tuple[Cut, ...], paired: bool) -> None:
        self.problem, self.cuts, self.paired, (*outer, last) = problem, cuts, paired, cuts
        self.dtype = dtypes.arithmetic(dtypes.COMPLEX, dtypes.is_wide(problem.accumulator))  # of a spectrum
        self.real = problem.accumulator != self.dtype and not paired  # whether the transforms are real ones
        self.shape = (*(cut.points for cut in outer), last.points // 2 + 1 if self.real else last.points)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.outputs = (*(cut.kept for cut in outer), last.kept * (1 + paired))  # that one block gives
        self.transformed = tuple(cut.points for cut in cuts if cut.points > 1)

    def transform(self, buffer: View, inverse: bool, what: str) -> Transform:
        count = buffer.size // math.prod(self.shape)
        summary = f"{what}, {count} of {'x'.join(map(str, self.transformed))}, {'real' if self.real else 'complex'}"
        return Transform(Address.of(buffer), self.dtype, self.transformed, count, self.real, inverse, summary)

    def pad(self, source: View, buffer: View, first_outputs: Shape | None = None) -> Launch:
        """Of x, into the blocks from `first_outputs` on. Without them, of w."""
        problem, rank, first = self.problem, len(self.cuts), self.problem.batch_rank + 1
        is_filter, windows = first_outputs is None, problem.windows
        # For each axis: the first position, the one from which all is zero, and the dilation.
        if first_outputs is None:
            spans, hops = [(0, window.span, window.dilation) for window in windows], [1] * rank
            windows = tuple(Window(window.taps, 1, window.taps) for window in windows)
        else:
            spans = [(output * w.stride - w.left, w.reach, 1) for output, w in zip(first_outputs, windows, strict=True)]
            hops = [outputs * window.stride for outputs, window in zip(self.outputs, windows, strict=True)]
        strides, elements = source.strides[first:-1], _THREAD_BYTES // self.dtype.itemsize
        axes, lanes = _lane_axes(self.shape[-1], elements, (1 + self.real) * strides[-1], 3 + rank)
        for axis in (*range(first), source.ndim - 1):
            steps = [buffer.strides[axis], source.strides[axis], 0, *[0] * rank]
            axes.append((source.strides[axis], buffer.shape[axis], steps))
        moves = [(first + axis, axis, hop) for axis, hop in enumerate(hops)]
        for at, axis, hop in moves + [(source.ndim + axis, axis, 1) for axis in range(rank - 1)]:
            axes.append((hop * strides[axis], buffer.shape[at], [buffer.strides[at], 0, 0, *only(axis, hop, rank)]))
        threads, count = _thread_axes(axes)
        ends = [buffer.shape[at] * hop + self.cuts[axis].points + spans[axis][1] for at, axis, hop in moves]
        value = self.dtype if is_filter and self.paired else problem.accumulator
        config = config_struct(
            ["tile/numbers.cuh", "operand/window.cuh"],
            Index=index_type((source, buffer), problem.windows, count, *ends),
            Source=source.dtype,
            Value=value,
            Boundaries=boundary_names(windows),
            dilated=any(dilation > 1 for _, _, dilation in spans),
            # The product conjugates the filter's spectrum, which makes it a correlation but conjugates the taps too.
            conjugate=is_filter and source.dtype.kind == "c" and not problem.conjugate_w,
            elements=elements,
            thread_rank=threads.rank,
        )
        arguments: Record = {
            "source": Address.of(source),
            "blocks": Address.of(buffer),
            "count": count,
            "lanes": lanes,
            "row_elements": self.shape[-1],
            "element_points": 1 + self.real,
            "gap": self.cuts[-1].hop if self.paired and not is_filter else 1,
            "thread_axes": threads,
            "windows": [
                {"first": start, "end": end, "length": window.length, "step": step, "dilation": divisor(dilation)}
                for (start, end, dilation), window, step in zip(spans, windows, strides, strict=True)
            ],
            "scale": constant(1 / math.prod(self.transformed) if is_filter else 1, dtypes.FLOAT64),
            "fill": constant(0 if is_filter else problem.fill, value),
        }
        return _launch("fft_pad", config, count, arguments, f"pads {'w' if is_filter else 'x'}")

    def multiply(self, x: View, w: View, y: View) -> Launch:
        first, outer = self.problem.batch_rank, self.problem.out.ndim
        frequencies, itemsize = math.prod(self.shape), self.dtype.itemsize
        x_steps, w_steps = ([*each.broadcast_to(each.shape).strides[:outer]] for each in (x, w))
        x_steps[-1], w_steps[-1], w_steps[first] = 0, w_steps[first], 0  # as y's axes, which end in k
        taps, along = max((cut.summed_taps, first + 1 + axis) for axis, cut in enumerate(self.cuts))
        if taps > 1:
            run, chunk = 128 // itemsize, 64 // itemsize
        else:
            along = max((axis for axis in range(outer) if not w_steps[axis]), key=lambda axis: y.shape[axis])
            run, chunk = 4 if y.shape[along] > 2 else 1, 1
        band = round_up(ceil_div(frequencies, ceil_div(frequencies, _BAND)), 16)
        lengths, steps = [ceil_div(frequencies, band)], [[*[band * itemsize] * 3, band, 0]]
        for axis in range(outer):
            lengths.append(ceil_div(y.shape[axis], run) if axis == along else y.shape[axis])
            shared = [run * x_steps[axis], 0, run * y.strides[axis], 0, run]
            steps.append(shared if axis == along else [x_steps[axis], w_steps[axis], y.strides[axis], 0, 0])
        lengths.append(band)
        steps.append([*[itemsize] * 3, 1, 0])
        threads, count = Axes(lengths, list(zip(*steps, strict=True))), math.prod(lengths)
        index = index_type((x, w, y), (), count)
        config = config_struct(
            ["tile/numbers.cuh"], Index=index, Element=self.dtype, run=run, chunk=chunk, thread_rank=threads.rank
        )
        arguments: Record = {
            "x": Address.of(x),
            "w": Address.of(w),
            "y": Address.of(y),
            "count": count,
            "frequencies": frequencies,
            "blocks": y.shape[along],
            "taps": taps,
            "channels": self.problem.channels,
            "x_step": x_steps[along],
            "w_step": w_steps[along],
            "y_step": y.strides[along],
            "thread_axes": threads,
        }
        summary = "multiplies the spectra" + f", and sums {taps} taps" * (taps > 1)
        return _launch("fft_multiply", config, count, arguments, summary, _MULTIPLY_THREADS)

    def crop(self, buffer: View, arrays: Sequence[View]) -> Launch:
        """`arrays` are the parts of out and ds that the buffer's blocks cover."""
        problem, rank, first = self.problem, len(self.cuts), self.problem.batch_rank + 1
        out, last = arrays[0], self.cuts[-1]
        order = (*range(first), out.ndim - 1, *range(first, out.ndim - 1))
        sink = Sink(tuple(array.arranged(order) for array in arrays), 0, problem.accumulator, problem.epilogue)
        row_steps = {axis: math.prod(sink.out.shape[at + 1 : -1]) for at, axis in enumerate(order[:-1])}
        point_bytes = self.dtype.itemsize // (1 + self.real)
        points = _THREAD_BYTES // point_bytes
        axes, lanes = _lane_axes(last.kept, points, out.strides[-2], 3 + rank)
        for axis in order[: first + 1]:
            axes.append((out.strides[axis], out.shape[axis], [buffer.strides[axis], row_steps[axis], 0, *[0] * rank]))
        for axis, (cut, outputs) in enumerate(zip(self.cuts, self.outputs, strict=True)):
            stride, row_step = out.strides[first + axis], row_steps.get(first + axis, 0)
            steps = [buffer.strides[first + axis], outputs * row_step, 0, *only(axis, outputs, rank)]
            axes.append((outputs * stride, buffer.shape[first + axis], steps))
            if axis < rank - 1:
                steps = [cut.window.stride * buffer.strides[out.ndim + axis], row_step, 0, *only(axis, 1, rank)]
                axes.append((stride, cut.kept, steps))
        threads, count = _thread_axes(axes)
        index = index_type((buffer, *arrays), problem.windows, count)
        config = config_struct(
            ["tile/axes.cuh"], Index=index, rank=rank, points=points, paired=self.paired, thread_rank=threads.rank
        )
        arguments: Record = {
            "blocks": Address.of(buffer),
            "count": count,
            "lanes": lanes,
            "kept": last.kept,
            "step": last.window.stride * point_bytes,
            "outputs": out.shape[first:-1],
            "thread_axes": threads,
            "result": sink.record(),
        }
        config += sink.declaration(index, 1)
        return _launch("fft_crop", config, count, arguments, "crops, and runs the epilogue")
