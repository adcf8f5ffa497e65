"""The speed of GEMMs."""

import numpy as np

import ckarray as ck
from ckarray import epilogue as ep

from .timing import median_seconds, require_cupy

bias_relu = ep.chain(ep.add, ep.relu)


def random(shape, dtype="float16"):
    """Random data, since a card draws less power on zeros and so runs faster."""
    return require_cupy().random.default_rng(0).standard_normal(shape, dtype="float32").astype(dtype)


def seconds(call):
    return median_seconds({"ckarray": call})["ckarray"]


def unit(name):
    def labelled(benchmark):
        benchmark.unit = name
        return benchmark

    return labelled


def matrices(batch, rows, columns, dtype, order):
    """By rows ("N") or by columns ("T"). One matrix has no batch axis."""
    shape = (*[batch] * (batch > 1), *((rows, columns) if order == "N" else (columns, rows)))
    if dtype.startswith("complex"):
        values = random((*shape[:-1], 2 * shape[-1]), np.finfo(dtype).dtype).view(dtype)
    elif np.dtype(dtype).itemsize == 1:  # CuPy holds float8 only as a view of bytes; without this bit none is NaN
        values = (require_cupy().random.default_rng(0).integers(256, size=shape).astype("uint8") & 0xBF).view(dtype)
    else:
        values = random(shape, dtype)
    return values if order == "N" else values.swapaxes(-1, -2)


# The dtype, M x N x K with any batch in front, and the operands' layouts.
GEMMS = {
    "square": [
        *(f"{dtype} {side}x{side}x{side} NT" for dtype in ("float16", "bfloat16") for side in (1024, 4096, 8192)),
        *(f"{dtype} {side}x{side}x{side} NN" for dtype in ("float32", "float64") for side in (1000, 4096)),
        *(f"{dtype} 2048x2048x2048 NN" for dtype in ("complex64", "complex128")),
        *(f"{dtype} 8192x8192x8192 NT" for dtype in ("int8", "float8_e4m3fn")),
    ],
    "long K": ["float16 128x128x65536 NT", "float32 300x300x200000 TN", "float64 3x3x5000000 TN"],
    "unaligned": ["float16 4097x4099x4101 NN", "float32 2047x2049x2051 NN"],
    "skinny": ["bfloat16 16x8192x8192 NT", "float32 8192x8x8192 NN", "float64 1000000x32x32 NN"],
    "matrix-vector": [
        "float32 16384x1x16384 NN",
        "float32 16384x1x16384 TN",
        "float16 8191x1x16383 NN",
        "float32 1000000x1x64 NN",
        "float32 1x1x30000000 NN",
    ],
    "tiny": [
        "float64 200000x8x8x8 NN",
        "float32 3000000x3x3x3 NN",
        "float32 5000000x3x1x3 NN",
        "float32 20000x32x32x32 NT",
    ],
}


def gemm_operands(problem):
    dtype, sizes, layout = problem.split()
    *batch, m, n, k = map(int, sizes.split("x"))
    p = ck.GemmParam(m, n, k, *batch)
    return p, matrices(p.batch, m, k, dtype, layout[0]), matrices(p.batch, k, n, dtype, layout[1])


class Gemm:
    param_names = ("problem",)
    params = ([*GEMMS["square"], *GEMMS["long K"], *GEMMS["unaligned"]],)

    def setup(self, problem):
        self.param, self.a, self.b = gemm_operands(problem)

    @unit("TFLOP/s")
    def track_plain(self, _):
        flops = self.param.flops * (4 if self.a.dtype.kind == "c" else 1)
        return flops / seconds(lambda: ck.gemm(self.a, self.b)) / 1e12


class ThinGemm:
    """The shapes that are bound by memory."""

    param_names = ("problem",)
    params = ([*GEMMS["skinny"], *GEMMS["matrix-vector"], *GEMMS["tiny"]],)

    def setup(self, problem):
        self.param, self.a, self.b = gemm_operands(problem)

    @unit("GB/s")
    def track_plain(self, _):
        return self.param.total_bytes(self.a.dtype) / seconds(lambda: ck.gemm(self.a, self.b)) / 1e9


# Each with its ds: a value for each column, one for each row, or a whole matrix.
EPILOGUES = {
    "bias, ReLU": (bias_relu, ["columns"]),
    "bias, GELU, residual": (ep.chain(ep.add, ep.gelu, ep.add), ["columns", "whole"]),
    "bias, tanh GELU": (ep.chain(ep.add, ep.gelu_tanh), ["columns"]),
    "bias, SiLU, gate, residual": (ep.chain(ep.add, ep.silu, ep.multiply, ep.add), ["columns", "whole", "whole"]),
    "RBF": (lambda acc, p, q: np.exp(-0.01 * (p + q - 2 * acc)), ["rows", "columns"]),
}


class FusedGemm:
    param_names = ("problem", "epilogue")
    params = (
        ["float16 4096x4096x4096 NT", "bfloat16 32768x1024x256 NT", "float32 10000x10000x64 NT"],
        list(EPILOGUES),
    )

    def setup(self, problem, name):
        p, self.a, self.b = gemm_operands(problem)
        shapes = {"columns": p.N, "rows": (p.M, 1), "whole": (p.M, p.N)}
        self.epilogue, kinds = EPILOGUES[name]
        self.ds = [random(shapes[kind], self.a.dtype) for kind in kinds]

    @unit("times the plain product's time")
    def track_fused(self, *_):
        times = median_seconds(
            {
                "plain": lambda: ck.gemm(self.a, self.b),
                "fused": lambda: ck.gemm(self.a, self.b, ds=self.ds, epilogue=self.epilogue),
            }
        )
        return times["fused"] / times["plain"]
