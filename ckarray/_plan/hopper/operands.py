"""How a problem's operands reach the Hopper kernel: as they are, or through one packing pass."""

from dataclasses import replace

from ..._problem.adjoint import Adjoint
from ..._problem.dtypes import BOOL, COMPLEX64, FLOAT32, UINT8
from ..._problem.problems import Product, Ragged, Window
from ..._problem.views import Shape, View, distinct_bytes
from .. import packing
from ..peaks import PeakPass, find_peaks
from ..schemes import Scheme, reals_in, scheme_of
from ..sink import Sink
from ..workspace import SPARE_BYTES, Workspace
from . import tensor_maps, wgmma
from .lines import Lines, lines
from .store import Destination
from .tensor_maps import Images, Matrices

_MOST_PRODUCTS = 16  # in a launch
_MOST_STAGE_TAPS, _MOST_HALO = 9, 64  # that share a tile of x, and the rows that they add to it


class Loads:
    """One product of a launch, whatever the tile. The main loop sums over `taps` runs of `channels` terms."""

    def __init__(self, given: Product, x: Matrices | Images | Lines, w: Matrices, is_gradient: bool = False) -> None:
        """A weight gradient's sum is one run, of pixels."""
        self.given, self.problem, self.x, self.w = given, _by_taps(given) if is_gradient else given, x, w
        self.taps, self.channels = (1, given.depth) if is_gradient else (given.taps, given.channels)
        self.batches, self.rows = given.batches, given.rows
        self.columns = given.columns * reals_in(given.accumulator)
        self.destination = Destination(Sink.of(self.problem), isinstance(given, Ragged))
        # Whether the batches lie side by side within each row of x or of the result.
        self.interleaved = (
            not is_gradient and self.batches > 1 and (_interleaves(given, given.x) or _interleaves(given, given.out))
        )
        self.shared_x = _shared_by_taps(x) if isinstance(x, Images) and not is_gradient else None


def _interleaves(problem: Product, view: View) -> bool:
    return 0 < view.strides[problem.batch_rank - 1] < view.strides[-2]


def _by_taps(gradient: Product) -> Product:
    """With the result's rows in the order of the tiles' rows."""
    out, *ds = (view.arranged((0, *range(2, view.ndim - 1), 1, -1)) for view in (gradient.out, *gradient.ds))
    return replace(gradient, out=out, ds=tuple(ds))


def _shared_by_taps(x: Images) -> Images | None:
    """With one tap along the last axis, whose outputs cover all that its taps read, so that they can share a tile.

    What they read past a row's end may be the next row's left pad.
    """
    *outer, last = x.windows
    if not (last.stride == 1 and 1 < last.taps <= _MOST_STAGE_TAPS and last.span <= _MOST_HALO):
        return None
    read = last.left + last.reach
    period = max(last.outputs, min(last.left + last.length, read), read - last.left)
    windows = *outer, replace(last, taps=1, outputs=period, dilation=1, right=period - last.left - last.length)
    shared = x._replace(windows=windows, group_pixels=x.group_pixels // last.outputs * period)
    return shared if tensor_maps.im2col_walks(windows) else None


class Operands:
    """The products of one launch, the passes around it, and the bytes of moving each element once."""

    def __init__(self, packer: "_Packer", products: list[Loads], empty_sums: tuple[Product, ...]) -> None:
        self.products, self.empty_sums, self.copies = products, empty_sums, packer.copies
        self.scheme, self.peaks = packer.scheme, packer.peaks
        self.is_stepwise = packer.is_stepwise
        self.reals, self.itemsize, self.copied_bytes = packer.reals, packer.itemsize, packer.copied_bytes
        self.x_bytes, self.w_bytes = distinct_bytes(products[0].x.view), distinct_bytes(*[p.w.view for p in products])
        self.out_bytes = sum([distinct_bytes(each.given.out, *each.given.ds) for each in products])
        self.empty_sum_bytes = sum([distinct_bytes(each.out, *each.ds) for each in empty_sums])


class _Packer:
    def __init__(self, problem: Product | Adjoint, scheme: Scheme, depth: float, workspace: Workspace) -> None:
        self.problem, self.scheme, self.workspace = problem, scheme, workspace
        self.reals = reals_in(problem.accumulator)
        self.is_stepwise = self.reals * depth < scheme.least_depth  # so short a sum is promoted after each wgmma's K
        self.itemsize = problem.x.dtype.itemsize // self.reals
        self.copies: list[packing.Copy | PeakPass] = []
        self.copied_bytes = 0
        self._aligned: dict[tuple[View, Shape], View] = {}
        self.peaks: tuple[View, View] | None = None  # of x and of w, by their batches and their rows
        if scheme.is_scaled:
            x_peaks = self._peaks(problem.x)
            self.peaks = x_peaks, x_peaks if problem.w == problem.x else self._peaks(problem.w)

    def _peaks(self, view: View) -> View:
        peaks, passes = find_peaks(view, self.problem.batch_rank + 1, self.workspace)
        self.copies += passes
        self.copied_bytes += distinct_bytes(view)
        return peaks

    def _record(self, view: View, copy: packing.Copy) -> View:
        self.copies.append(copy)
        self.copied_bytes += distinct_bytes(view, copy.packed)
        return replace(copy.packed, dtype=UINT8) if view.dtype == BOOL else copy.packed  # its bytes are now 0 or 1

    def aligned(self, view: View, order: list[int]) -> View:
        if (key := (view, (*order,))) not in self._aligned:  # a symmetric product's operands share a copy
            self._aligned[key] = self._record(view, packing.aligned_copy(view, order, self.workspace))
        return self._aligned[key]

    def sliced(self, w: View, k_rank: int = 1) -> View:
        first, conjugate, peaks = self.problem.batch_rank, self.problem.conjugate_w, self.peaks and self.peaks[1]
        return self._record(w, packing.sliced_copy(w, first, k_rank, self.scheme, conjugate, peaks, self.workspace))

    def as_reals(self, view: View) -> View:
        """Complex elements as pairs of terms, which can be mapped only if they are contiguous."""
        if view.dtype.kind != "c":
            return view
        step = self.itemsize * view.is_dense(-1)
        shape, strides = (*view.shape[:-1], 2 * view.shape[-1]), (*view.strides[:-1], step)
        return replace(view, dtype=FLOAT32, shape=shape, strides=strides)

    def matrices(self, view: View, may_transpose: bool) -> Matrices | None:
        first = self.problem.batch_rank
        if found := tensor_maps.matrices(self.as_reals(view), first, may_transpose):
            return found
        order = [*range(view.ndim)]
        rows_nearer = abs(view.strides[first]) < abs(view.strides[-1]) and view.shape[first] >= 64
        if may_transpose and rows_nearer and view.ndim == first + 2:  # a pass that does not transpose is quicker
            order[-2:] = order[-1], order[-2]
        return tensor_maps.matrices(self.as_reals(self.aligned(view, order)), first, may_transpose)

    def filters(self, w: View, k_rank: int = 1) -> Matrices | None:
        """With w's last `k_rank` axes as one K. wgmma transposes only 16-bit operands."""
        first, last = self.problem.batch_rank, w.ndim - k_rank
        if self.scheme.slicing:
            return tensor_maps.matrices(self.sliced(w, k_rank), first, may_transpose=False)
        flat = w if k_rank == 1 else w.merged(last, w.ndim)
        flat = flat or self.aligned(w, [*range(first), *range(first + 1, w.ndim), first]).merged(last, w.ndim)
        return self.matrices(flat, self.itemsize == 2) if flat else None

    def images(self, view: View, windows: tuple[Window, ...]) -> Images | None:
        """Past its channels a group must not read the next one's, NaNs and all."""
        view = self.as_reals(view)
        if found := tensor_maps.groups_in_pixels(view, windows):
            return found
        whole_steps = view.shape[-1] * view.dtype.itemsize % (wgmma.STEP_BYTES * self.scheme.word_terms) == 0
        return tensor_maps.groups_in_channels(view, windows) if whole_steps else None

    def walkable(self, x: View, windows: tuple[Window, ...], order: list[int]) -> tuple[View, tuple[Window, ...]]:
        """A copy, which holds its own padding on the axes where TMA cannot supply that."""
        kept = [tensor_maps.im2col_pads(window, len(windows)) for window in windows]
        if all(kept):
            return self.aligned(x, order), windows
        pads, windows = zip(*map(_pads_apart, windows, kept), strict=True)
        return self._record(x, packing.padded_copy(x, pads, order, self.workspace)), windows

    def operands(self, products: list[Loads], empty_sums: tuple[Product, ...] = ()) -> Operands | None:
        if self.copies:
            allowed = 2 * self.reals * (self.problem.x.stored_bytes + self.problem.w.stored_bytes) + SPARE_BYTES
            if sum(copy.packed.span[1] - copy.packed.span[0] for copy in self.copies) > allowed:
                return None
        return Operands(self, products, empty_sums)


def _pads_apart(window: Window, kept: bool) -> tuple[Window, Window]:
    """A window of one tap that applies the padding unless it is `kept`, and `window` as it applies after that."""
    if kept:
        return Window(window.length, 1, window.length), window
    length = window.left + window.reach
    pads = Window(window.length, 1, length, 1, 1, window.left, max(window.reach - window.length, 0), window.boundary)
    return pads, replace(window, length=length, left=0, right=0, boundary="constant")


def _packer(problem: Product | Adjoint, depth: float, is_scaled: bool, workspace: Workspace) -> _Packer | None:
    scheme = scheme_of(problem, depth, is_stepwise=not (problem.windows or is_scaled), is_scaled=is_scaled)
    return _Packer(problem, scheme, depth, workspace) if scheme else None


def _with_real_rows(problem: Product, workspace: Workspace) -> Operands | None:
    """A symmetric complex product whose rows are adjacent, as the real one of their parts. That needs no copy of x and
    half the slices of w, and the store joins each 2 × 2 block of sums.
    """
    (*batches, rows, depth), (*batch_steps, _, k_step) = problem.x.shape, problem.x.strides
    shape, strides = (*batches, 2 * rows, depth), (*batch_steps, FLOAT32.itemsize, k_step)
    parts = replace(problem.x, dtype=FLOAT32, shape=shape, strides=strides)
    real = replace(problem, x=parts, w=parts, accumulator=FLOAT32, conjugate_w=False)
    if not (packer := _packer(real, depth, False, workspace)):
        return None
    x, w = packer.matrices(parts, may_transpose=True), packer.filters(parts)
    if not (x and w):
        return None
    loads = Loads(problem, x, w)
    loads.rows *= 2
    return packer.operands([loads])


def of_product(problem: Product, is_scaled: bool, workspace: Workspace) -> Operands | None:
    """`None` if the tensor cores cannot take them, or only through copies much larger than they are."""
    has_complex_rows = problem.x.dtype == problem.accumulator == COMPLEX64 and problem.x.is_dense(-2)
    if has_complex_rows and problem.is_symmetric and not is_scaled and (found := _with_real_rows(problem, workspace)):
        return found
    if not (packer := _packer(problem, problem.depth, is_scaled, workspace)):
        return None
    x: Matrices | Images | None
    if not problem.windows:  # a real float32 x passes through registers, and may lie either way
        starts_aligned = not isinstance(problem, Ragged)  # as TMA needs along the contiguous axis
        x = packer.matrices(problem.x, packer.itemsize > 1 and packer.reals == 1 and starts_aligned)
    elif tensor_maps.im2col_steps(problem.windows):
        x = packer.images(problem.x, problem.windows)
        x = x or packer.images(*packer.walkable(problem.x, problem.windows, [*range(problem.x.ndim)]))
    else:
        return None
    w = packer.filters(problem.w)
    return packer.operands([Loads(problem, x, w)]) if x and w else None


def of_lines(problem: Product, workspace: Workspace) -> Operands | None:
    """The same for a GEMM whose x the kernel's threads copy in place of a packing pass."""
    if problem.windows or isinstance(problem, Ragged) or not (x := lines(problem.x)):
        return None
    packer = _packer(problem, problem.depth, False, workspace)
    return packer.operands([Loads(problem, x, w)]) if packer and (w := packer.filters(problem.w)) else None


def of_gradient(problem: Product, is_scaled: bool, workspace: Workspace) -> Operands | None:
    """The same for a weight gradient, whose x is read as the forward convolution reads it, and whose w is dy."""
    packer = _packer(problem, problem.depth, is_scaled, workspace)
    windows = tuple(w.exchanged() for w in problem.windows)
    if not packer or packer.itemsize == 1 or packer.reals > 1:
        return None
    if not tensor_maps.im2col_steps(windows):
        return None
    space = range(2, problem.x.ndim - 1)
    view = problem.x.arranged((0, -1, *space, 1))
    view = replace(view, shape=(*view.shape[:2], *(window.length for window in windows), view.shape[-1]))
    # Here another group's channels are only rows to be left out, but its pixels would be terms.
    x = tensor_maps.groups_in_channels(view, windows)
    x = x or tensor_maps.groups_in_channels(*packer.walkable(view, windows, [1, *space, 0, view.ndim - 1]))
    w = packer.filters(problem.w.arranged((0, 1, -1, *space)), k_rank=1 + len(space))
    return packer.operands([Loads(problem, x, w, is_gradient=True)]) if x and w else None


def of_adjoint(problem: Adjoint, is_scaled: bool, workspace: Workspace) -> Operands | None:
    """The same for the residues of a stride, which share what is packed."""
    products = problem.products()
    given = [product for product in products if product.depth]
    if not 1 < len(given) <= _MOST_PRODUCTS or any(product.batch_rank > 1 for product in given):
        return None
    packer = _packer(problem, sum(product.depth for product in given) / len(given), is_scaled, workspace)
    if not (packer and all(tensor_maps.im2col_walks(product.windows) for product in given)):
        return None

    def residues(**operands: View) -> list[Product]:
        return [product for product in replace(problem, **operands).products() if product.depth]  # type: ignore[arg-type]

    xs = [packer.images(product.x, product.windows) for product in given]
    if not all(xs):
        xs = [packer.images(p.x, p.windows) for p in residues(x=packer.aligned(problem.x, [*range(problem.x.ndim)]))]
    if packer.scheme.slicing:
        ws = [tensor_maps.matrices(p.w, 1, may_transpose=False) for p in residues(w=packer.sliced(problem.w))]
    elif not all(ws := [tensor_maps.matrices(product.w, 1, packer.itemsize == 2) for product in given]):
        ws = [tensor_maps.matrices(p.w, 1) for p in residues(w=packer.aligned(problem.w, [*range(problem.w.ndim)]))]
    loads = [Loads(p, x, w) for p, x, w in zip(given, xs, ws, strict=True) if x and w]
    if len(loads) < len(given):
        return None
    return packer.operands(
        sorted(loads, key=lambda each: -each.taps), tuple(product for product in products if not product.depth)
    )
