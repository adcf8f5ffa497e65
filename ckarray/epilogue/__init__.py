"""The functions that an epilogue may use. Each also works on plain NumPy and CuPy arrays.

>>> import numpy as np, ckarray as ck, ckarray.epilogue as ep
>>> ck.gemm(np.eye(2), [[1.0, -2.0], [3.0, 4.0]], ds=[[0.5, 0.5]], epilogue=lambda acc, bias: ep.relu(acc + bias))
array([[1.5, 0. ],
       [3.5, 4.5]])
"""

from collections.abc import Callable
from typing import Any

from . import _trace
from ._chain import chain as chain
from ._vocabulary import OPERATIONS


def _function(name: str, summary: str, arguments: str, result: str) -> Callable[..., Any]:
    """`arguments` and `result` make the docstring's example."""

    def unary(x: Any) -> Any:
        return _trace.apply(name, x)

    def binary(x: Any, y: Any) -> Any:
        return _trace.apply(name, x, y)

    function: Callable[..., Any] = unary if OPERATIONS[name].arity == 1 else binary
    function.__name__ = function.__qualname__ = name  # so that it pickles by name
    function.__doc__ = f"{summary}\n\nExamples\n--------\n>>> print({name}({arguments}))\n{result}"
    return function


add = _function("add", "x + y.", "2, 3", "5")
subtract = _function("subtract", "x - y.", "2, 3", "-1")
multiply = _function("multiply", "x * y.", "2, 3", "6")
divide = _function("divide", "x / y.", "3, 2", "1.5")
floor_divide = _function("floor_divide", "x // y. An integer over 0 gives 0.", "-7, 2", "-4")
remainder = _function("remainder", "x % y, which has the sign of y. An integer over 0 leaves 0.", "-7, 2", "1")
power = _function("power", "x ** y.", "2, 3", "8")
maximum = _function("maximum", "The larger; NaN wins.", "2, 3", "3")
minimum = _function("minimum", "The smaller; NaN wins.", "2, 3", "2")
arctan2 = _function(
    "arctan2", "The angle of the point whose height is x and whose abscissa is y.", "1.0, 0.0", "1.570..."
)
hypot = _function("hypot", "`sqrt(x * x + y * y)`, with no overflow on the way.", "3.0, 4.0", "5.0")
sign = _function("sign", "-1, 0 or 1, or a complex value over its magnitude; NaN stays NaN.", "-2.5", "-1.0")
abs = _function("abs", "The absolute value, or a complex value's magnitude.", "3 + 4j", "5.0")
square = _function("square", "x times x.", "3", "9")
sqrt = _function("sqrt", "The square root.", "9.0", "3.0")
rsqrt = _function("rsqrt", "One over the square root.", "4.0", "0.5")
exp = _function("exp", "e to the x.", "1.0", "2.718...")
expm1 = _function("expm1", "`exp(x) - 1`, exact near 0.", "1.0", "1.718...")
log = _function("log", "The natural logarithm.", "2.0", "0.693...")
log1p = _function("log1p", "`log(1 + x)`, exact near 0.", "1.0", "0.693...")
log2 = _function("log2", "The logarithm to base 2.", "8.0", "3.0")
log10 = _function("log10", "The logarithm to base 10.", "100.0", "2.0")
sin = _function("sin", "The sine.", "1.0", "0.841...")
cos = _function("cos", "The cosine.", "1.0", "0.540...")
tan = _function("tan", "The tangent.", "1.0", "1.557...")
arcsin = _function("arcsin", "The inverse sine.", "1.0", "1.570...")
arccos = _function("arccos", "The inverse cosine.", "0.5", "1.047...")
arctan = _function("arctan", "The inverse tangent.", "1.0", "0.785...")
sinh = _function("sinh", "The hyperbolic sine.", "1.0", "1.175...")
cosh = _function("cosh", "The hyperbolic cosine.", "1.0", "1.543...")
tanh = _function("tanh", "The hyperbolic tangent.", "1.0", "0.761...")
arcsinh = _function("arcsinh", "The inverse hyperbolic sine.", "1.0", "0.881...")
arccosh = _function("arccosh", "The inverse hyperbolic cosine.", "2.0", "1.316...")
arctanh = _function("arctanh", "The inverse hyperbolic tangent.", "0.5", "0.549...")
erf = _function("erf", "The error function.", "1.0", "0.842...")
floor = _function("floor", "Rounded down.", "2.5", "2.0")
ceil = _function("ceil", "Rounded up.", "2.5", "3.0")
rint = _function("rint", "Rounded to the nearest integer, halves to even.", "2.5", "2.0")
isnan = _function("isnan", "Whether x is NaN.", "1.0", "False")
isinf = _function("isinf", "Whether x, or either part of a complex x, is infinite.", "1.0", "False")
isfinite = _function("isfinite", "Whether x is neither infinite nor NaN.", "1.0", "True")
conj = _function("conj", "The complex conjugate.", "3 + 4j", "(3-4j)")
angle = _function("angle", "The phase, in radians.", "1j", "1.570...")
relu = _function("relu", "`maximum(x, 0)`; NaN stays NaN.", "-2.0", "0.0")
softplus = _function("softplus", "`log(1 + exp(x))`, with no overflow.", "1.0", "1.313...")
sigmoid = _function("sigmoid", "`1 / (1 + exp(-x))`.", "1.0", "0.731...")
silu = _function("silu", "`x * sigmoid(x)`.", "1.0", "0.731...")
gelu = _function("gelu", "x times the normal distribution function of x.", "1.0", "0.841...")
gelu_tanh = _function("gelu_tanh", "The tanh approximation of `gelu`.", "1.0", "0.841...")
hardswish = _function("hardswish", "`x * clip(x + 3, 0, 6) / 6`.", "1.5", "1.125")


def where(condition: Any, x: Any, y: Any) -> Any:
    """x where the condition holds, and y elsewhere.

    Examples
    --------
    >>> print(where(False, 2, 3))
    3
    """
    return _trace.apply("where", condition, x, y)


def clip(x: Any, min: Any, max: Any) -> Any:
    """x held between two bounds, either of which may be `None`; NaN stays NaN.

    Examples
    --------
    >>> print(clip(7, 0, 6))
    6
    """
    return _trace.clip(x, min, max)


def leaky_relu(x: Any, slope: Any = 0.01) -> Any:
    """x, times `slope` where it is negative.

    Examples
    --------
    >>> print(leaky_relu(-2.0))
    -0.02
    """
    return _trace.apply("leaky_relu", x, slope)


def elu(x: Any, alpha: Any = 1) -> Any:
    """x, or `alpha * expm1(x)` where it is negative.

    Examples
    --------
    >>> print(elu(-1.0))
    -0.632...
    """
    return _trace.apply("elu", x, alpha)
