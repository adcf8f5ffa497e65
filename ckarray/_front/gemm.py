"""`gemm`."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from .._problem.descriptors import GemmParam
from .._problem.views import View
from ..epilogue._trace import NO_EPILOGUE
from .calls import Call, Description, Request, operation
from .fused import Epilogue, FusedOptions, describe_product, traced


@operation
def gemm(
    a: Any,
    b: Any,
    param: GemmParam | None = None,
    *,
    ds: Sequence[Any] = (),
    epilogue: Epilogue | None = None,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    store: str = "set",
    k_batch: int | None = None,
    precision: str = "auto",
) -> Request:
    """The matrix product, with `numpy.matmul`'s shapes and a fused epilogue.

    Parameters
    ----------
    a, b : array_like
        Vectors, matrices or batches of them. GPU arrays run on their device and its current stream, NumPy arrays
        on the CPU. Where `b` is a view of `a` transposed, the sums are symmetric bit for bit, and a large product
        takes about half the time.
    param : GemmParam, optional
        Sizes that the arrays must agree with.
    ds : list or tuple, optional
        Up to 16 scalars, and arrays that broadcast to the result, for the epilogue.
    epilogue : callable, optional
        A function of the sum and each of `ds`, written with `ckarray.epilogue`. It is traced into the kernel.
    out : array, optional
        Where the result goes. It fixes the dtype, and may overlap the inputs.
    out_dtype : dtype, optional
        The result's dtype, reached by one rounding at the very end.
    store : {"set", "add"}
        "add" adds the value to `out`.
    k_batch : int, optional
        Split-K: cuts each sum into up to this many splits. By default a cost model chooses.
    precision : {"auto", "ieee", "fast", "tf32"}
        What float32 and complex64 products may use. "ieee" allows float32 multiply-adds only, and "auto" also tensor
        cores that keep all 24 bits of each factor. "fast" keeps about 22, and fewer of elements far below the largest
        in their row of `a` or column of `b`. "tf32" keeps 11.

    Returns
    -------
    array
        `out`, or a new C-contiguous array.

    Examples
    --------
    >>> import numpy as np, ckarray as ck
    >>> ck.gemm(np.eye(2), [[1, 2], [3, 4]], ds=[10], epilogue=lambda acc, bias: acc + bias)
    array([[11., 12.],
           [13., 14.]])
    """
    options = {"param": param, "out_dtype": out_dtype, "store": store, "k_batch": k_batch, "precision": precision}
    is_plain = epilogue is None and type(ds) is tuple and not ds  # which spares a warm call a function
    return Request(_describe, {"a": a, "b": b}, options, out, ds, NO_EPILOGUE if is_plain else traced(ds, epilogue))


def _describe(call: Call, param: Any, **fused: Unpack[FusedOptions]) -> Description:
    a, b = call.operands

    def refusal(reason: str) -> ValueError:
        return ValueError(f"a has shape {a.shape} and b has shape {b.shape}, {reason}")

    a_rank, b_rank = a.ndim, b.ndim
    if not a_rank or not b_rank:
        raise refusal("but each needs at least one axis")
    x = a if a_rank > 1 else a.arranged((None, 0))
    w = b.arranged((*range(b_rank - 2), -1, -2) if b_rank > 1 else (None, 0))
    (rows, depth), (columns, b_depth) = x.shape[-2:], w.shape[-2:]
    if depth != b_depth:
        raise refusal(f"so a has {depth} columns and b has {b_depth} rows; these must be equal")
    batch, w_batch = x.shape[:-2], w.shape[:-2]
    try:
        batch = np.broadcast_shapes(batch, w_batch) if w_batch else batch
    except ValueError:
        raise refusal(f"whose batch axes {batch} and {w_batch} do not broadcast") from None
    if param is not None:
        if not isinstance(param, GemmParam):
            raise TypeError(f"param must be a GemmParam, not {type(param).__name__}")
        if param != (found := GemmParam(rows, columns, depth, math.prod(batch))):
            raise ValueError(f"param is {param}, but {refusal(f'which makes {found}')}")

    def to_canonical(view: View) -> View:
        if a_rank > 1 and b_rank > 1:
            return view
        return view.arranged((*range(len(batch)), len(batch) if a_rank > 1 else None, -1 if b_rank > 1 else None))

    shape = (*batch, *[rows] * (a_rank > 1), *[columns] * (b_rank > 1))
    x, w = x.broadcast_to((*batch, rows, depth)), w.broadcast_to((*batch, columns, depth))
    if depth and call.shares_start and (x.shape, x.strides) == (w.shape, w.strides):
        w = x  # which makes the product symmetric
    return describe_product(call, x, w, (), shape, to_canonical, fused)
