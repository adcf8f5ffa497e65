"""How a problem's operands reach the Hopper kernel: as they are, or through one packing pass."""

import math
from dataclasses import replace
from typing import NamedTuple

from ..._problem.adjoint import Adjoint
from ..._problem.dtypes import BOOL, UINT8
from ..._problem.problems import Product, Window
from ..._problem.views import View, distinct_bytes
from .. import packing
from ..arithmetic import Arithmetic, arithmetic_of
from ..steps import Step
from ..workspace import SPARE_BYTES, Workspace
from . import tensor_maps, wgmma
from .tensor_maps import Images, Matrices

_MOST_PRODUCTS = 16  # in a launch


class Loads(NamedTuple):
    """One product of a launch. The main loop sums over `taps` runs of `channels` terms."""

    given: Product
    x: Matrices | Images
    w: Matrices
    taps: int
    channels: int


class Traffic(NamedTuple):
    """In bytes, to move each element once."""

    x: float
    w: float
    out: float  # with ds
    packing: float
    empty_sums: float


class Operands(NamedTuple):
    arithmetic: Arithmetic
    products: tuple[Loads, ...]
    packing: tuple[Step, ...]
    empty_sums: tuple[Product, ...]
    traffic: Traffic


class _Packer:
    def __init__(self, problem: Product | Adjoint, arithmetic: Arithmetic, workspace: Workspace) -> None:
        self.problem, self.arithmetic, self.workspace = problem, arithmetic, workspace
        self.steps: list[Step] = []
        self.views: list[View] = []

    def _record(self, view: View, packed: View, step: Step) -> View:
        self.steps.append(step)
        self.views += view, packed
        return replace(packed, dtype=UINT8) if packed.dtype == BOOL else packed  # its bytes are now 0 or 1

    def aligned(self, view: View, order: list[int]) -> View:
        return self._record(view, *packing.aligned(view, order, self.workspace, "packs an operand"))

    def in_tf32(self, w: View) -> View:
        first, conjugate = self.problem.batch_rank, self.problem.conjugate_w
        return self._record(w, *packing.in_tf32(w, first, self.arithmetic.planes, conjugate, self.workspace))

    def as_reals(self, view: View) -> View:
        """Complex elements as pairs of terms, which can be mapped only if they are contiguous."""
        if view.dtype.kind != "c":
            return view
        step = self.arithmetic.itemsize * view.is_dense(-1)
        shape, strides = (*view.shape[:-1], 2 * view.shape[-1]), (*view.strides[:-1], step)
        return replace(view, dtype=self.arithmetic.x, shape=shape, strides=strides)

    def matrices(self, view: View, may_transpose: bool) -> Matrices | None:
        first = self.problem.batch_rank
        if found := tensor_maps.matrices(self.as_reals(view), first, may_transpose):
            return found
        order = [*range(view.ndim)]
        lines_nearer = abs(view.strides[first]) < abs(view.strides[-1]) and view.shape[first] >= 64
        if may_transpose and lines_nearer and view.ndim == first + 2:  # a pass that does not transpose is quicker
            order[-2:] = order[-1], order[-2]
        return tensor_maps.matrices(self.as_reals(self.aligned(view, order)), first, may_transpose)

    def filters(self, w: View) -> Matrices | None:
        """wgmma transposes only 16-bit operands."""
        if self.arithmetic.planes:
            return tensor_maps.matrices(self.in_tf32(w), self.problem.batch_rank, may_transpose=False)
        return self.matrices(w, self.arithmetic.itemsize == 2)

    def images(self, view: View, windows: tuple[Window, ...]) -> Images | None:
        """Past its channels a group must not read the next one's, NaNs and all."""
        view = self.as_reals(view)
        if found := tensor_maps.groups_in_pixels(view, windows):
            return found
        whole_steps = view.shape[-1] * view.dtype.itemsize % wgmma.STEP_BYTES == 0
        return tensor_maps.groups_in_channels(view, windows) if whole_steps else None

    def walkable(self, x: View, windows: tuple[Window, ...], order: list[int]) -> tuple[View, tuple[Window, ...]]:
        """A copy, which holds its own padding on the axes where TMA cannot supply that."""
        kept = [tensor_maps.im2col_pads(window, len(windows)) for window in windows]
        if all(kept):
            return self.aligned(x, order), windows
        pads, windows = zip(*map(_pads_apart, windows, kept), strict=True)
        return self._record(x, *packing.padded(x, pads, order, self.workspace)), windows

    def operands(self, products: list[Loads], empty_sums: tuple[Product, ...] = ()) -> Operands | None:
        given = self.problem.x.stored_bytes + self.problem.w.stored_bytes
        copied = sum(view.span[1] - view.span[0] for view in self.views[1::2])
        if copied > 2 * self.arithmetic.reals * given + SPARE_BYTES:
            return None
        out, empty = (
            sum(distinct_bytes(each.out, *each.ds) for each in found)
            for found in ([p.given for p in products], empty_sums)
        )
        x, w = distinct_bytes(products[0].x.view), sum(distinct_bytes(each.w.view) for each in products)
        traffic = Traffic(x, w, out, distinct_bytes(*self.views), empty)
        return Operands(self.arithmetic, tuple(products), tuple(self.steps), empty_sums, traffic)


def _pads_apart(window: Window, kept: bool) -> tuple[Window, Window]:
    """A window of one tap that applies the padding unless it is `kept`, and `window` as it applies after that."""
    if kept:
        return Window(window.length, 1, window.length), window
    length = window.left + window.reach
    pads = Window(window.length, 1, length, 1, 1, window.left, max(window.reach - window.length, 0), window.boundary)
    return pads, replace(window, length=length, left=0, right=0, boundary="constant")


def _packer(problem: Product | Adjoint, depth: float, workspace: Workspace) -> _Packer | None:
    arithmetic = arithmetic_of(problem, depth)
    return arithmetic and _Packer(problem, arithmetic, workspace)


def of_product(problem: Product, workspace: Workspace) -> Operands | None:
    """`None` if the tensor cores cannot take them, or only through copies much larger than they are."""
    if not (packer := _packer(problem, problem.depth, workspace)):
        return None
    x: Matrices | Images | None
    if not problem.windows:  # a real float32 x passes through registers, and may lie either way
        x = packer.matrices(problem.x, packer.arithmetic.itemsize > 1 and packer.arithmetic.reals == 1)
    elif tensor_maps.im2col_steps(problem.windows):
        x = packer.images(problem.x, problem.windows)
        x = x or packer.images(*packer.walkable(problem.x, problem.windows, [*range(problem.x.ndim)]))
    else:
        return None
    w = packer.filters(problem.w)
    return packer.operands([Loads(problem, x, w, problem.taps, problem.channels)]) if x and w else None


def of_gradient(problem: Product, workspace: Workspace) -> Operands | None:
    """The same for a weight gradient, whose x is read as the forward convolution reads it, and whose w is dy."""
    packer, windows = _packer(problem, problem.depth, workspace), tuple(w.exchanged() for w in problem.windows)
    if not packer or packer.arithmetic.itemsize == 1 or packer.arithmetic.reals > 1:
        return None
    if not tensor_maps.im2col_steps(windows):
        return None
    space = range(2, problem.x.ndim - 1)
    view = problem.x.arranged((0, -1, *space, 1))
    view = replace(view, shape=(*view.shape[:2], *(window.length for window in windows), view.shape[-1]))
    # Here another group's channels are only lines to be left out, but its pixels would be terms.
    x = tensor_maps.groups_in_channels(view, windows)
    x = x or tensor_maps.groups_in_channels(*packer.walkable(view, windows, [1, *space, 0, view.ndim - 1]))

    dy = problem.w.arranged((0, 1, -1, *space))
    runs = dy.merged(2, dy.ndim)
    if runs is None and packer.arithmetic.planes:
        # A run for each image. Its last round meets the next image with zeros, and the repair mends what that spoils.
        runs = dy.merged(3, dy.ndim)
    runs = runs or packer.aligned(dy, [0, *range(2, dy.ndim), 1]).merged(2, dy.ndim)
    if not (x and runs and (w := packer.filters(runs))):
        return None
    return packer.operands([Loads(problem, x, w, math.prod(runs.shape[2:-1]), runs.shape[-1])])


def of_adjoint(problem: Adjoint, workspace: Workspace) -> Operands | None:
    """The same for the residues of a stride, which share what is packed."""
    products = problem.products()
    given = [product for product in products if product.depth]
    if not 1 < len(given) <= _MOST_PRODUCTS or any(product.batch_rank > 1 for product in given):
        return None
    packer = _packer(problem, sum(product.depth for product in given) / len(given), workspace)
    if not (packer and all(tensor_maps.im2col_walks(product.windows) for product in given)):
        return None

    def residues(**operands: View) -> list[Product]:
        return [product for product in replace(problem, **operands).products() if product.depth]  # type: ignore[arg-type]

    xs = [packer.images(product.x, product.windows) for product in given]
    if not all(xs):
        xs = [packer.images(p.x, p.windows) for p in residues(x=packer.aligned(problem.x, [*range(problem.x.ndim)]))]
    if packer.arithmetic.planes:
        planes = packer.in_tf32(problem.w)
        views = [product.w for product in residues(w=planes.arranged((*range(planes.ndim - 2), -1)))]
        views = [
            replace(w, shape=(*w.shape[:-1], *planes.shape[-2:]), strides=(*w.strides[:-1], *planes.strides[-2:]))
            for w in views
        ]
        ws = [tensor_maps.matrices(view, 1, may_transpose=False) for view in views]
    elif not all(ws := [tensor_maps.matrices(product.w, 1, packer.arithmetic.itemsize == 2) for product in given]):
        ws = [tensor_maps.matrices(p.w, 1) for p in residues(w=packer.aligned(problem.w, [*range(problem.w.ndim)]))]
    loads = [Loads(p, x, w, p.taps, p.channels) for p, x, w in zip(given, xs, ws, strict=True) if x and w]
    if len(loads) < len(given):
        return None
    return packer.operands(
        sorted(loads, key=lambda each: -each.taps), tuple(product for product in products if not product.depth)
    )
