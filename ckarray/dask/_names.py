"""Tokens for task names, which are the same in every process and differ wherever the results may."""

import dataclasses
from typing import Any

import numpy as np
from dask.tokenize import tokenize


def _exact(value: Any) -> Any:
    """With bytes in place of NumPy's values, whose repr follows the print options and may leave elements out."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.name, value.dtype.byteorder, value.shape, tokenize(value.tobytes())
    if dataclasses.is_dataclass(value):
        return type(value).__name__, [_exact(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return [*map(_exact, value)] if isinstance(value, (tuple, list)) else value


def token(*values: Any) -> str:
    """dask's own token of an array depends on its order in memory, and does not tell ml_dtypes' types apart."""
    return tokenize(repr(_exact(values)))
