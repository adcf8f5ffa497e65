"""The family for convolutions from a halo tile in double precision (cuda_src/kernels/product_halo.cu)."""

import itertools
from collections.abc import Iterator
from typing import Self

from ..._problem import dtypes
from ..._problem.problems import Problem
from ..family import Family, ceil_div, even_share
from ..narrow.layer import Layer, is_layer, layer_of
from ..target import SECTOR_BYTES, Target
from .fit import HaloProductFit
from .tile import HaloProduct, ThreadTile

__all__ = ["HaloProduct", "HaloProductFamily"]

_MOST_DEPTH = 1 << 14  # of a sum, which is one chain
_STAGE_CHANNELS = (4, 8, 12, 16, 20, 32)
_ROWS = (2, 4, 6, 8, 12, 16)


class HaloProductFamily(Family[HaloProduct]):
    has_many_kernels = True
    most_listed = 4

    def __init__(self, layer: Layer, target: Target) -> None:
        self.layer, self.target = layer, target

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not (target.is_hopper and is_layer(problem) and problem.windows):
            return None
        x, w, dtype = problem.x, problem.w, problem.accumulator
        is_allowed = dtype == dtypes.FLOAT64 or (dtype == dtypes.FLOAT32 and problem.precision != "ieee")
        if not (is_allowed and x.dtype == w.dtype == dtype) or x.shape[-1] % 4:
            return None
        layer = layer_of(problem)
        return cls(layer, target) if layer and layer.depth <= _MOST_DEPTH else None

    def configs(self) -> Iterator[HaloProduct]:
        layer = self.layer
        least = 4 if layer.planar else min(SECTOR_BYTES // layer.x.dtype.itemsize, layer.channels)
        stages = [n for n in _STAGE_CHANNELS if n >= least and layer.channels % n == 0] or [4]
        octets = {even_share(ceil_div(layer.filters, 8), most) for most in (1, 2, 3, 4)}
        return itertools.starmap(HaloProduct, itertools.product(_ROWS, sorted(octets)[-3:], stages, (128, 256)))

    def fits(self, config: HaloProduct) -> Iterator[HaloProductFit]:
        thread = ThreadTile(self.layer, config)
        if thread.is_legal and (fit := HaloProductFit(thread, self.target)).is_legal:
            yield fit
