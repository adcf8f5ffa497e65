"""Runs an epilogue on chosen values, and lists the vocabulary beside NumPy's and SciPy's equivalents."""

import operator

import numpy as np
from scipy import special

import ckarray as ck
import ckarray.epilogue as ep


def fused(executor, acc, epilogue, *ds, **options):
    """The epilogue on sums that equal `acc`."""
    acc = np.asarray(acc)
    ds = [executor.put(d) if isinstance(d, np.ndarray) else d for d in ds]
    a, b = executor.put(acc[..., None]), executor.put(np.ones(1, acc.dtype))
    return executor.get(ck.gemm(a, b, ds=ds, epilogue=epilogue, **options))


def same(*names):
    return {name: (getattr(ep, name), getattr(np, name)) for name in names}


def spelled(**functions):
    return {name: (function, function) for name, function in functions.items()}


def unary(cases):
    return {name: [lambda x, y, f=f: f(x) for f in pair] for name, pair in cases.items()}


def log1p(x):
    """NumPy's loses a small complex value's real part, and SciPy's has no long double."""
    return special.log1p(x.astype(complex)) if np.iscomplexobj(x) else np.log1p(x)


# By name: the epilogue's form, then the oracle's.
ARITHMETIC = {
    **same("add", "subtract", "multiply"),
    **spelled(equal=operator.eq, not_equal=operator.ne),
    **unary(same("abs", "square", "conj", "sign", "isnan", "isinf", "isfinite")),
    **unary(
        spelled(
            negative=operator.neg, positive=operator.pos, real=np.real, imag=np.imag, truth=lambda x: x.astype(bool)
        )
    ),
    "where": (lambda x, y: ep.where(x, y, 2), lambda x, y: np.where(x, y, 2)),
}
ORDERED = {
    **same("maximum", "minimum", "floor_divide", "remainder"),
    **spelled(less=operator.lt, less_equal=operator.le, greater=operator.gt, greater_equal=operator.ge),
    **spelled(logical_and=lambda x, y: (x > 0) & (y > 0), logical_or=lambda x, y: (x > 0) | (y > 0)),
    **unary({**spelled(logical_not=lambda x: ~(x > 0)), "relu": (ep.relu, lambda x: np.maximum(x, 0))}),
    "clip": (lambda x, y: ep.clip(x, -2, y), lambda x, y: np.clip(x, -2, y)),
}
ANALYTIC = {
    **same("divide"),
    **unary(same("sqrt", "exp", "expm1", "log", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "rint", "angle")),
    **unary(same("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh", "log2", "log10")),
    **unary({"rsqrt": (ep.rsqrt, lambda x: 1 / np.sqrt(x)), "log1p": (ep.log1p, log1p)}),
}
REAL_ONLY = {
    **same("arctan2", "hypot"),
    **unary(same("floor", "ceil")),
    "leaky_relu": (ep.leaky_relu, lambda x, y: np.where(x < 0, x * y, x)),
    "elu": (ep.elu, lambda x, y: np.where(x < 0, y * np.expm1(x), x)),
    **unary(
        {
            "erf": (ep.erf, special.erf),
            "softplus": (ep.softplus, lambda x: np.logaddexp(x, 0)),
            "sigmoid": (ep.sigmoid, special.expit),
            "silu": (ep.silu, lambda x: x * special.expit(x)),
            "gelu": (ep.gelu, lambda x: x * special.ndtr(x)),
            "gelu_tanh": (ep.gelu_tanh, lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))),
            "hardswish": (ep.hardswish, lambda x: x * (np.clip(x + 3, 0, 6) / 6)),
        }
    ),
}
POWER = same("power")
EVERYTHING = ARITHMETIC | ORDERED | ANALYTIC | REAL_ONLY | POWER


def choice_among(cases):
    def epilogue(acc, which, x, y):
        for place, (function, _) in enumerate(cases.values()):
            acc = ep.where(which == place, function(x, y), acc)
        return acc

    return epilogue
