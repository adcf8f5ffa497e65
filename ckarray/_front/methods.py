"""What `method` may be, and the warning for a call that should have set it."""

import sys
import warnings
from typing import Any

from .._problem import dtypes, geometry
from .._problem.problems import Problem


def checked(method: Any) -> str | None:
    return None if method is None else geometry.word("method", method, ("direct", "fft", "auto"))


def refuse_integer_fft(problem: Problem) -> None:
    if getattr(problem, "method", None) == "fft" and dtypes.kind(problem.accumulator) < dtypes.REAL:
        raise TypeError(
            f'method="fft" needs a floating sum, but these integers are summed exactly, in {problem.accumulator}; '
            'convert w to float32 or float64, or use method="direct"'
        )


def suggest_auto() -> None:
    """Warns at the first line outside the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ckarray":
        frame, level = frame.f_back, level + 1
    warnings.warn(
        'an FFT would make this convolution at least ten times as fast: pass method="auto" to allow one, or '
        'method="direct" to keep NaN and rounding errors within the reach of the filter',
        stacklevel=level,
    )
