"""A problem as a call of ckarray."""

import math

import ml_dtypes  # noqa: F401  (gives NumPy the names of bfloat16 and float8)
import numpy as np
from benchmarks.problems import LAST

import ckarray as ck
from ckarray import epilogue as ep

# Each with its ds: a value for each column or channel, one for each row, or a whole array.
EPILOGUES = {
    "bias, SiLU": (ep.chain(ep.add, ep.silu), ["columns"]),
    "bias, tanh GELU": (ep.chain(ep.add, ep.gelu_tanh), ["columns"]),
    "bias, residual, ReLU": (ep.chain(ep.add, ep.add, ep.relu), ["columns", "whole"]),
    "bias, SiLU, gate, residual": (ep.chain(ep.add, ep.silu, ep.multiply, ep.add), ["columns", "whole", "whole"]),
    "RBF": (lambda acc, p, q: np.exp(-0.01 * (p + q - 2 * acc)), ["rows", "columns"]),
}

# Each function, and the methods of a ConvParam that give its operands' shapes.
DIRECTIONS = {
    "fwd": (ck.grouped_conv, ck.ConvParam.input_shape, ck.ConvParam.weight_shape),
    "bwd_data": (ck.grouped_conv_bwd_data, ck.ConvParam.output_shape, ck.ConvParam.weight_shape),
    "bwd_weight": (ck.grouped_conv_bwd_weight, ck.ConvParam.input_shape, ck.ConvParam.output_shape),
}


def call_of(problem, draw):
    """The function, its operands and its options. `draw(shape, dtype)` makes an array."""
    return {"gemm": _gemm, "conv": _conv, "stencil": _stencil, "pool": _pool}[problem["op"]](problem, draw)


def conv_param(problem):
    axes = (problem[name] for name in ("filter", "input", "stride", "dilation", "pads", "pads"))
    return ck.ConvParam(problem["g"], problem["n"], problem["k"], problem["c"], *axes)


def flops(problem):
    """Those of the direct sum. A pooling counts none."""
    if problem["op"] == "gemm":
        real = ck.GemmParam(*(problem[name] for name in ("m", "n", "k", "batch"))).flops
    elif problem["op"] == "conv":
        real = conv_param(problem).flops
    elif problem["op"] == "stencil":
        real = 2 * math.prod(problem["input"]) * (sum if problem["separable"] else math.prod)(problem["filter"])
    else:
        real = 0
    return real * (4 if "complex" in problem["dtype"] else 1)


def _given(problem, *names):
    return {name: problem[name] for name in names if name in problem}


def _fused(problem, shape, draw):
    if not problem.get("epilogue"):
        return {}
    epilogue, kinds = EPILOGUES[problem["epilogue"]]
    shapes = {"columns": shape[-1:], "rows": (shape[-2], 1), "whole": shape}
    return {"epilogue": epilogue, "ds": [draw(shapes[kind], problem["dtype"]) for kind in kinds]}


def _gemm(problem, draw):
    def matrices(shape, order):
        stored = draw((*batch, *(shape if order == "N" else shape[::-1])), problem["dtype"])
        return stored if order == "N" else stored.swapaxes(-1, -2)

    m, n, k = (problem[side] for side in "mnk")
    batch = [problem["batch"]] * (problem["batch"] > 1)
    operands = tuple(map(matrices, [(m, k), (k, n)], problem["layout"]))
    return ck.gemm, operands, _given(problem, "out_dtype", "precision") | _fused(problem, (m, n), draw)


def _conv(problem, draw):
    param, layout = conv_param(problem), problem["layout"]
    function, *shapes = DIRECTIONS[problem.get("direction", "fwd")]
    operands = tuple(draw(shape(param, layout), problem["dtype"]) for shape in shapes)
    options = {"param": param} | _given(problem, "layout", "method", "boundary")
    return function, operands, options | _fused(problem, param.output_shape(layout), draw)


def _stencil(problem, draw):
    x = draw(problem["input"], problem["dtype"])
    taps_dtype = "float32" if "int" in problem["dtype"] else problem["dtype"]
    options = {"mode": "same", "boundary": problem["boundary"]}
    if problem["separable"]:
        return ck.correlate_separable, (x, [draw([taps], taps_dtype) for taps in problem["filter"]]), options
    return ck.correlate, (x, draw(problem["filter"], taps_dtype)), options | _given(problem, "method")


def _pool(problem, draw):
    n, c, lengths, window = (problem[name] for name in ("n", "c", "input", "window"))
    x = draw((n, *lengths, c) if problem["layout"] == LAST else (n, c, *lengths), problem["dtype"])
    options = {"op": problem["reduce"], "padding": [(pad, pad) for pad in problem["pads"]], "count_include_pad": True}
    options |= _given(problem, "stride", "layout", "boundary")
    if problem["direction"] == "fwd":
        return ck.pool, (x, window), options | {"return_indices": problem["indices"]}
    indexed = problem["reduce"] == "max"
    pooled = ck.pool(x, window, return_indices=indexed, **options)
    y, indices = pooled if indexed else (pooled, None)
    return ck.pool_bwd, (draw(y.shape, y.dtype), window), options | {"input_shape": x.shape, "indices": indices}
