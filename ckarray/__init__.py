"""Fused GEMM, grouped convolution and pooling on CuPy and NumPy arrays."""

import importlib
from types import ModuleType

from . import epilogue
from ._dropin.patching import patch
from ._front.conv import grouped_conv
from ._front.conv_backward import grouped_conv_bwd_data, grouped_conv_bwd_weight
from ._front.gemm import gemm
from ._front.grouped_gemm import grouped_gemm
from ._front.operator import convolution_operator
from ._front.plans import Plan, plan
from ._front.pool import pool, pool_bwd
from ._front.signal import convolve, convolve_separable, correlate, correlate_separable
from ._fuse import fuse
from ._problem.descriptors import ConvParam, GemmParam, PoolParam

__version__ = "0.2.0"
__all__ = [
    "ConvParam",
    "GemmParam",
    "Plan",
    "PoolParam",
    "convolution_operator",
    "convolve",
    "convolve_separable",
    "correlate",
    "correlate_separable",
    "epilogue",
    "fuse",
    "gemm",
    "grouped_conv",
    "grouped_conv_bwd_data",
    "grouped_conv_bwd_weight",
    "grouped_gemm",
    "patch",
    "plan",
    "pool",
    "pool_bwd",
]

# Pickles then name the public place, and outlive any move of the private modules.
for _name in __all__:
    if _name != "epilogue":
        globals()[_name].__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    if name in ("dask", "ndimage", "reference", "signal", "torch"):  # dask, SciPy and PyTorch are slow to load
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
