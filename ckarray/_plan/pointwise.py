"""Convolutions that the GEMM kernels can take: those with one tap, and their weight gradients, with one output."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .._problem.problems import Problem, Product
from .._problem.program import Program
from .._problem.views import Shape, View, merge_axes
from . import hopper, split, tiled
from .family import Config, Family, Fit
from .legacy import legacy
from .steps import Step
from .target import Target
from .thin import skinny, tiny
from .workspace import Workspace

_GEMM_FAMILIES: tuple[type[Family], ...] = (legacy(hopper), skinny.SkinnyFamily, tiny.TinyFamily, tiled.TiledFamily)
_MOST_PART_BYTES = 8 << 20  # leaves the GEMM room for its own copies and parts


@dataclass(frozen=True)
class AsGemm(Config):
    route = "a pointwise convolution as a GEMM"

    config: Any
    family: type[Family] = field(repr=False)

    def cycles(self, problem: Product, target: Target) -> float:
        gemm, parts = _surveyed(problem)
        return self._best(gemm, target).cycles() + split.reducer_cycles(problem, parts, target)

    def steps(self, problem: Product, target: Target, workspace: Workspace) -> list[Step]:
        gemm, reduction = _restated(problem, workspace)
        return [*self._best(gemm, target).steps(workspace), *reduction]

    def _best(self, gemm: Product, target: Target) -> Fit:
        family = _family(self.family, gemm, target)
        return min(family.fits(self.config), key=lambda fit: fit.cycles())


@functools.lru_cache(maxsize=8)
def _family(kind: Any, gemm: Product, target: Target) -> Any:
    return kind.of(gemm, target)


def _with_axes(view: View, start: int, stop: int, lengths: Shape, strides: Shape) -> View:
    """These in place of its axes from `start` to `stop`."""
    shape = (*view.shape[:start], *lengths, *view.shape[stop:])
    return replace(view, shape=shape, strides=(*view.strides[:start], *strides, *view.strides[stop:]))


def _of_one_tap(problem: Product) -> Product:
    """The last pixels that one stride walks are the rows, and the others a batch that shares w."""
    first, last = problem.batch_rank, problem.out.ndim - 1
    strides = [view.strides[first:-1] for view in (problem.x, problem.out, *problem.ds)]
    lengths, moves = zip(*merge_axes(problem.out.shape[first:-1], strides), strict=True)
    x, out, *ds = (
        _with_axes(view, first, last, lengths, own)
        for view, own in zip((problem.x, problem.out, *problem.ds), zip(*moves, strict=True), strict=True)
    )
    w = problem.w.arranged((*range(first + 1), -1))
    w = _with_axes(w, first, first, lengths[:-1], (0,) * len(lengths[:-1]))
    return replace(problem, x=x, w=w, out=out, ds=tuple(ds), windows=())


def _summed_axes(problem: Product) -> list[tuple[int, Shape]]:
    """Of a product with one output: the fewest that walk the sum, with x's and w's strides, the nearest last."""
    first = problem.batch_rank + 1
    dilations = (*(window.dilation for window in problem.windows), 1)
    x_steps = [step * dilation for step, dilation in zip(problem.x.strides[first:], dilations, strict=True)]
    axes = sorted(
        zip(problem.w.shape[first:], x_steps, problem.w.strides[first:], strict=True), key=lambda a: -abs(a[1])
    )
    lengths, *strides = zip(*axes, strict=True)
    return merge_axes(lengths, strides)


def _parts(problem: Product) -> int:
    return 1 if problem.taps == 1 else math.prod(length for length, _ in _summed_axes(problem)[:-1])


def _of_one_output(problem: Product, workspace: Workspace) -> tuple[Product, list[Step]]:
    """What one stride does not walk of the sum is a batch, whose results are the parts of a split sum."""
    first, parts = problem.batch_rank, _parts(problem)
    lengths, moves = zip(*_summed_axes(problem), strict=True)
    x, w = (
        _with_axes(_with_axes(view, first + 1, view.ndim, lengths[-1:], own[-1:]), 0, 0, lengths[:-1], own[:-1])
        for view, own in zip((problem.x, problem.w), zip(*moves, strict=True), strict=True)
    )
    if parts == 1:
        out, *ds = (view.arranged((*range(first + 1), -1)) for view in (problem.out, *problem.ds))
        return replace(problem, x=x, w=w, out=out, ds=tuple(ds), windows=()), []
    output, reduction = split.split_output(problem, parts, workspace)
    sums = output.out
    padded = View.contiguous(sums.slot, sums.dtype, (*x.shape[:-1], sums.shape[-1]), sums.offset)
    out, identity = replace(padded, shape=(*x.shape[:-1], problem.columns)), Program.identity(problem.accumulator)
    k_batch = problem.k_batch and problem.k_batch // parts
    return replace(problem, x=x, w=w, out=out, ds=(), windows=(), epilogue=identity, k_batch=k_batch), reduction


def _restated(problem: Product, workspace: Workspace) -> tuple[Product, list[Step]]:
    """The GEMM, and the steps that must follow it."""
    return (_of_one_tap(problem), []) if problem.taps == 1 else _of_one_output(problem, workspace)


@functools.lru_cache(maxsize=4)
def _surveyed(problem: Product) -> tuple[Product, int]:
    return _restated(problem, Workspace())[0], _parts(problem)


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if not (isinstance(problem, Product) and problem.windows and problem.depth) or problem.conjugate_w:
        return
    if problem.is_residue or any(window.reads_padding for window in problem.windows):
        return
    # The GEMM families do not count the unused parts of the sectors that a stride reads.
    if any(window.outputs > 1 and (problem.taps > 1 or window.stride > 1) for window in problem.windows):
        return
    if problem.taps > 1:
        parts, part_bytes = _parts(problem), problem.out.size * problem.accumulator.itemsize
        if parts > 1 and (parts > (problem.k_batch or parts) or parts * part_bytes > _MOST_PART_BYTES):
            return
    for kind in _GEMM_FAMILIES:
        if family := _family(kind, _surveyed(problem)[0], target):
            yield from (AsGemm(fit.config, kind) for fit in family.every_fit())
