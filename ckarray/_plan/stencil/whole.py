"""Which problems one launch of the stencil kernel takes, and its configs."""

import itertools
from collections.abc import Iterator
from typing import Self

from ..._problem.problems import Problem, Product, Separable
from ..._problem.views import VECTOR_BYTES
from ..family import Family, Fit, ceil_div
from ..target import Target
from .axes import Arrangement, arrangements
from .config import THREADS, Stencil
from .filters import DenseFilter, Filter, SeparableFilter
from .fit import StencilFit
from .looped import LoopedFilter

MOST_CHANNELS = 64  # of a group; each filter reads them all again, so wide layers are better off as a GEMM


class StencilFamily(Family[Stencil]):
    has_many_kernels = True
    shared_slowness = 1.05

    def __init__(self, problem: Product | Separable, target: Target) -> None:
        self.arrangements, self.target = arrangements(problem), target

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not isinstance(problem, Product | Separable) or not problem.windows or not problem.x.size:
            return None
        if problem.x.shape[-1] > MOST_CHANNELS or any(max(w.stride, w.span) >= 1 << 20 for w in problem.windows):
            return None
        if isinstance(problem, Separable):  # the marching kernel takes those with neither a stride nor a dilation
            is_plain = all(window.stride == window.dilation == 1 for window in problem.windows)
            if is_plain or problem.order or len({factor.dtype for factor in problem.factors}) > 1:
                return None
        return cls(problem, target)

    def configs(self) -> Iterator[Stencil]:
        for index, axes in enumerate(self.arrangements):
            for shape in _shapes(axes):
                for marching in (False, True) if axes.may_march else (False,):
                    yield Stencil(*shape, marching, index)

    def fits(self, config: Stencil) -> Iterator[Fit]:
        if config.arrangement >= len(self.arrangements):
            return
        axes = self.arrangements[config.arrangement]
        form: type[Filter] = LoopedFilter if LoopedFilter.takes(axes) else DenseFilter
        if isinstance(axes.problem, Separable):
            form = SeparableFilter
        if form.allows(config, axes) and (fit := StencilFit(form(config, axes), self.target)).is_legal:
            yield fit


def _shapes(axes: Arrangement) -> Iterator[tuple[int, int, int]]:
    """A thread's rows and columns, and the threads across: none whose tile is mostly outside the result."""
    _, rows, columns = axes.windows
    vector = VECTOR_BYTES // axes.accumulator_bytes
    widths = {vector, 2 * vector, 4 * vector} | ({1, ceil_div(vector, 2)} if columns.stride > 1 else set())
    for height, width, across in itertools.product((1, 2, 4, 8, 16), sorted(widths), (8, 16, 32, THREADS)):
        too_tall = height * THREADS // across >= 2 * rows.outputs and (height > 1 or across < THREADS)
        too_wide = width * across >= 2 * columns.outputs and (width > vector or across > 8)
        if not (too_wide or (too_tall and (height > 1 or width * across < columns.outputs))):
            yield height, width, across
