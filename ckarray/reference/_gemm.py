"""Matrix products."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._problem import dtypes
from ._arrays import operands
from ._bounds import Expected
from ._product import expect_product, matmul


def gemm(
    a: Any,
    b: Any,
    param: Any = None,
    *,
    ds: Sequence[Any] = (),
    epilogue: Callable[..., Any] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    store: str = "set",
    k_batch: int | None = None,
    precision: str = "auto",
) -> np.ndarray:
    """`ckarray.gemm` in double precision, by `numpy.matmul`.

    Parameters
    ----------
    a, b, param, ds, epilogue, out, out_dtype, store, k_batch, precision
        As for `ckarray.gemm`. GPU arrays are copied to the host. `out` is read for ``store="add"``, and never written.

    Returns
    -------
    numpy.ndarray
        float64, complex128 or int64, before any rounding into the result's dtype.

    Examples
    --------
    >>> from ckarray import reference
    >>> reference.gemm([[1.0, 2.0]], [[3.0], [4.0]], ds=[0.5], epilogue=lambda acc, d: acc + d)
    array([[11.5]])
    """
    return expect_gemm(**locals()).value


@np.errstate(all="ignore")
def expect_gemm(a: Any, b: Any, param: Any, **fused: Any) -> Expected:
    (a, b), (a_type, b_type) = operands(a, b)  # a GemmParam only repeats their shapes
    return expect_product(matmul, a, b, a.shape[-1], dtypes.of_product(a_type, b_type, a.shape[-1]), **fused)
