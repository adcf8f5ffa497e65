"""The reductions: a row for each struct of cuda_src/tile/reduction.cuh, and the dtypes that it gives."""

from typing import Literal, NamedTuple

import numpy as np

from .dtypes import COMPLEX, FLOAT64, INT64, INTEGER, REAL, UINT64, arithmetic, is_wide, kind


class Row(NamedTuple):
    struct: str
    degree: int  # of the terms that it sums; 0 if it only compares
    # An extreme has indices, a sum ignores zeros, a spread takes `ddof`, and a rank has kernels of its own.
    group: Literal["extreme", "sum", "spread", "rank", None] = None
    # The result is an element, an element's magnitude, whole on whole numbers, or a fraction.
    result: Literal["element", "magnitude", "whole", "fraction"] = "fraction"
    values: int = 1  # in a partial result
    finish_instructions: int = 0  # in single precision
    counting_nans: str = ""  # the struct under skip_nan, if a partial result must then count them
    divides: bool = False  # by a count of the elements that it is given
    header: str = "reduction"


ROWS = {
    "max": Row("Max", 0, "extreme", "element"),
    "min": Row("Min", 0, "extreme", "element"),
    "absmax": Row("AbsMax", 0, "extreme", "magnitude"),
    "sum": Row("Sum", 1, "sum", "whole"),
    "mean": Row("Mean", 1, "sum", finish_instructions=7, counting_nans="NanMean", divides=True),
    "sumsq": Row("SumOfSquares", 2, "sum", "whole"),
    "l2": Row("Norm", 2, "sum", finish_instructions=10),
    "var": Row("Variance", 2, "spread", values=4, finish_instructions=14, header="variance"),
    "std": Row("Variance", 2, "spread", values=4, finish_instructions=24, header="variance"),
    "median": Row("", 0, "rank"),
    "quantile": Row("", 0, "rank"),
}
EXTREMES, SUMS, SPREADS, RANKS = (
    tuple(op for op, row in ROWS.items() if row.group == group) for group in ("extreme", "sum", "spread", "rank")
)


def dtypes_of(op: str, x: np.dtype, interpolation: str = "linear") -> tuple[np.dtype, np.dtype]:
    """The accumulator's and the result's. Complex data has no max, min or quantile."""
    row = ROWS[op]
    if row.result == "element" or interpolation != "linear":
        return x, x
    if kind(x) == COMPLEX:
        result = x if row.degree == 1 else arithmetic(REAL, is_wide(x))
    elif row.result == "magnitude":
        result = np.dtype(f"u{x.itemsize}") if kind(x) == INTEGER else x
    elif kind(x) == REAL:
        return arithmetic(REAL, is_wide(x)), x
    else:
        result = FLOAT64 if row.result == "fraction" else UINT64 if x.kind == "u" else INT64
    return result, result
