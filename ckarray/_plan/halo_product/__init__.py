"""The family for convolutions from a halo tile whose channels come in stages (cuda_src/kernels/product_halo.cu)."""

import itertools
from collections.abc import Iterator
from typing import Self

from ..._problem import dtypes
from ..._problem.adjoint import Adjoint
from ..._problem.problems import Problem
from ..._problem.views import VECTOR_BYTES
from ..family import Family, ceil_div, even_share
from ..narrow.layer import Layer, is_layer, layer_of
from ..target import SECTOR_BYTES, Target
from .fit import HaloProductFit
from .tile import HaloProduct, ThreadTile

__all__ = ["HaloProduct", "HaloProductFamily"]

_MOST_DEPTH = 1 << 14  # of a sum, which is one chain
_MOST_WIDTH = 64  # past so many channels and filters the Hopper kernel wins, in the dtypes that it has
_STAGE_CHANNELS = (4, 8, 12, 16, 20, 32)
_ROWS = (4, 6, 8, 12, 16)
_ACCUMULATORS = dict.fromkeys((dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32), dtypes.FLOAT32)
_ACCUMULATORS[dtypes.FLOAT64] = dtypes.FLOAT64


class HaloProductFamily(Family[HaloProduct]):
    has_many_kernels = True
    most_listed = 3

    def __init__(self, layer: Layer, target: Target) -> None:
        self.layer, self.target = layer, target

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not (target.is_hopper and is_layer(problem) and problem.windows):
            return None
        dtype, channels = problem.x.dtype, problem.x.shape[-1]
        if (
            dtype not in _ACCUMULATORS
            or _ACCUMULATORS[dtype] != problem.accumulator
            or problem.w.dtype != dtype
            or not (channels % 4 == 0 or channels == 3)
        ):
            return None
        if dtype != dtypes.FLOAT64 and min(channels, problem.out.shape[-1]) > _MOST_WIDTH:
            return None
        if dtype.itemsize == 2 and not isinstance(problem, Adjoint):  # the bundled kernel is faster in one pass
            return None
        if dtype == dtypes.FLOAT32 and problem.precision == "ieee":
            return None
        layer = layer_of(problem)
        return cls(layer, target) if layer and layer.depth <= _MOST_DEPTH else None

    def configs(self) -> Iterator[HaloProduct]:
        layer, size, spread = self.layer, self.layer.x.dtype.itemsize, self.layer.windows[2].spread
        least = min(VECTOR_BYTES // size if layer.planar else SECTOR_BYTES // size, layer.channels)
        stages = [n for n in _STAGE_CHANNELS if n >= least and layer.channels % n == 0] or [min(layer.channels, 4)]
        filters = sorted({8 * even_share(ceil_div(layer.filters, 8), most) for most in (1, 2, 3, 4)})[-3:]
        columns = sorted({spread, max(spread, 2) if layer.planar and size < 8 else spread})
        return itertools.starmap(HaloProduct, itertools.product(_ROWS, columns, filters, stages[:3], (128, 256)))

    def fits(self, config: HaloProduct) -> Iterator[HaloProductFit]:
        thread = ThreadTile(self.layer, config)
        if thread.is_legal and (fit := HaloProductFit(thread, self.target)).is_legal:
            yield fit
