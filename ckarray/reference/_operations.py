"""Makes a public reference function, and an entry for `check`, of a function that says what a call should give."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from ._bounds import Expected

P = ParamSpec("P")
Expectation = Callable[..., Expected]

EXPECTATIONS: dict[str, Expectation] = {}  # by the operation's name; each takes that operation's arguments

_SECTIONS = """\
The arguments are those of `ckarray.{name}`. GPU arrays are copied to the host, and `out` is never written.

Returns
-------
numpy.ndarray
    float64, complex128 or int64 (uint64 where ckarray's result is), before any rounding into the result's dtype.

Examples
"""


def reference_for(operation: Callable[P, Any]) -> Callable[[Expectation], Callable[P, Any]]:
    """The decorated function is given every argument of `operation` by name. Only the signature is shared."""
    name, signature = operation.__name__, inspect.signature(operation)

    def decorator(expectation: Expectation) -> Callable[P, Any]:
        @np.errstate(all="ignore")
        def expect(*args: Any, **options: Any) -> Expected:
            arguments = signature.bind(*args, **options)
            arguments.apply_defaults()
            return expectation(**arguments.arguments)

        @functools.wraps(expectation)
        def function(*args: P.args, **options: P.kwargs) -> Any:
            expected = expect(*args, **options)
            return expected.value if expected.indices is None else (expected.value, expected.indices)

        function.__signature__ = signature  # type: ignore[attr-defined]
        function.__doc__ = inspect.cleandoc(function.__doc__ or "").replace("Examples\n", _SECTIONS.format(name=name))
        EXPECTATIONS[name] = expect
        return function

    return decorator
