"""Matrix products."""

from typing import Any

import ckarray

from .._problem import dtypes
from ._arrays import operands
from ._bounds import Expected
from ._operations import reference_for
from ._product import expect_product, matmul


@reference_for(ckarray.gemm)
def gemm(a: Any, b: Any, param: Any, **fused: Any) -> Expected:
    """`ckarray.gemm` in double precision, by `numpy.matmul`.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.gemm([[1.0, 2.0]], [[3.0], [4.0]], ds=[0.5], epilogue=lambda acc, d: acc + d)
    array([[11.5]])
    """
    (a, b), (a_type, b_type) = operands(a, b)  # a GemmParam only repeats their shapes
    depth, peak_axes = a.shape[-1], ((-1,), (-min(b.ndim, 2),))
    return expect_product(matmul, a, b, depth, dtypes.of_product(a_type, b_type, depth), peak_axes=peak_axes, **fused)
