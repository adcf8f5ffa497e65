"""The problems that are measured on a GPU, by class. A problem is a dictionary that JSON can hold."""

import math
import random

F16, BF16, F32, F64, C64, C128 = "float16", "bfloat16", "float32", "float64", "complex64", "complex128"
LAST, FIRST = "channels_last", "channels_first"
DIRECTIONS = ["fwd", "bwd_data", "bwd_weight"]


def gemm(dtype, m, n, k, layout, batch=1, **more):
    """The layout says whether a and b lie by rows, N, or by columns, T."""
    return {"op": "gemm", "dtype": dtype, "m": m, "n": n, "k": k, "batch": batch, "layout": layout} | more


def conv(dtype, n, lengths, c, k, taps, *, g=1, stride=1, dilation=1, layout=LAST, direction="fwd", **more):
    """n images with g groups of c channels, each of which has k filters."""
    axes = {"filter": taps, "stride": stride, "dilation": dilation, "pads": (taps - 1) * dilation // 2}
    kind = {"op": "conv", "direction": direction, "dtype": dtype, "layout": layout}
    sizes = {"n": n, "g": g, "c": c, "k": k, "input": lengths}
    return kind | sizes | {name: [value] * len(lengths) for name, value in axes.items()} | more


def bank(dtype, lengths, taps, *, signals=1, filters=1, stride=1):
    """Filters of one channel over zeros, directly or by FFT."""
    return conv(dtype, 1, lengths, 1, filters, taps, g=signals, stride=stride, layout=FIRST, method="auto")


def stencil(dtype, lengths, taps, boundary, separable=False):
    sizes = {"op": "stencil", "dtype": dtype, "input": lengths, "filter": taps}
    return sizes | {"separable": separable, "boundary": boundary}


def pool(dtype, reduce, n, lengths, c, window, stride, *, layout=LAST, indices=False, direction="fwd"):
    """Windows that overlap are centred."""
    axes = {"window": window, "stride": stride, "pads": window // 2 * (window > stride)}
    kind = {"op": "pool", "direction": direction, "dtype": dtype, "layout": layout, "reduce": reduce}
    sizes = {"n": n, "c": c, "input": lengths, "indices": indices}
    return kind | sizes | {name: [value] * len(lengths) for name, value in axes.items()}


RANDOM_DTYPES = [F16, BF16, F32, F32, F64]


def random_gemm(rng):
    while True:
        step = rng.choice([1, 8, 8, 64])
        m, n, k = (step * max(1, round(2 ** rng.uniform(4, 15) / step)) for _ in range(3))
        batch = rng.choice([1, 1, 1, rng.randint(2, 100)])
        if 2e8 < batch * m * n * k < 2e11 and batch * (m * n + n * k + m * k) < 2e8:
            layout = rng.choice(["NN", "NT", "TN", "TT"])
            return gemm(rng.choice(RANDOM_DTYPES), m, n, k, layout, batch)


def random_channels(rng):
    """The groups, and each one's inputs and outputs, of a dense, a grouped or a depthwise layer."""
    wide, other = (rng.choice([3, 8, 12, 16, 24, 32, 40, 64, 80, 128, 160, 256, 512]) for _ in range(2))
    narrow = rng.choice([2, 4, 6, 8, 16, 24, 32, 64])
    return rng.choice([(1, wide, other), (2 ** rng.randint(1, 5), narrow, narrow), (wide, 1, rng.choice([1, 1, 1, 2]))])


def random_conv(rng):
    while True:
        g, c, k = random_channels(rng)
        rank, n = rng.choice([1, 2, 2, 3]), round(2 ** rng.uniform(0, 7))
        lengths = [round(2 ** rng.uniform(*((8, 15), (3.5, 8), (3, 6.5))[rank - 1])) for _ in range(rank)]
        taps, (stride, dilation) = rng.choice([1, 3, 3, 5, 7]), rng.choice([(1, 1), (1, 1), (1, 1), (2, 1), (1, 2)])
        dtype, pixels = rng.choice(RANDOM_DTYPES), n * math.prod(lengths)
        most = 1e10 if dtype == F64 else 5e10
        if 1e6 < pixels * g * max(c, k) < 1e8 and pixels * g * c * k * taps**rank < most:
            options = {"layout": rng.choice([LAST, FIRST]), "direction": rng.choice(DIRECTIONS)}
            return conv(dtype, n, lengths, c, k, taps, g=g, stride=stride, dilation=dilation, **options)


def random_filter(rng):
    while True:
        rank, separable = rng.randint(1, 3), rng.random() < 0.3
        lengths = [round(2 ** (rng.uniform(19, 26) / rank)) // 4 * 4 + rng.choice([0, 0, 1]) for _ in range(rank)]
        taps = [round(2 ** rng.uniform(1.5, (11, 5.5, 3.7)[rank - 1])) | 1] * rank
        dtype = rng.choice([F32, F32, F32, F64, C64, "uint8"])
        if math.prod(lengths) * math.prod(taps) < 3e10:
            return stencil(dtype, lengths, taps, rng.choice(["constant", "reflect"]), separable) | {"method": "auto"}


def random_pool(rng):
    while True:
        rank, c, n = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 3, 16, 64, 96]), round(2 ** rng.uniform(0, 6))
        lengths = [round(2 ** rng.uniform(*((10, 20), (4, 12), (4, 8.5))[rank - 1])) for _ in range(rank)]
        window = round(2 ** rng.uniform(1, (8, 5.3, 3.5)[rank - 1]))
        stride, reduce = rng.choice([1, 1, 2, window // 2 + 1, window]), rng.choice(["max", "mean"])
        if 2e6 < n * c * math.prod(lengths) < 6e7 and window <= min(lengths) and stride <= window:
            options = {"layout": rng.choice([LAST, FIRST]), "direction": rng.choice(["fwd"] * 4 + ["bwd"])}
            options["indices"] = reduce == "max" and rng.random() < 0.2
            return pool(rng.choice(RANDOM_DTYPES), reduce, n, lengths, c, window, stride, **options)


RANDOM_KINDS = {"gemm": random_gemm, "conv": random_conv, "filter": random_filter, "pool": random_pool}


def drawn(generator, count):
    rng = random.Random(2026)
    return [generator(rng) for _ in range(count)]


TRAINED_LAYERS = [
    conv(F16, 128, [28, 28], 128, 128, 3),
    conv(F16, 128, [56, 56], 128, 128, 3, stride=2),
    conv(F16, 128, [56, 56], 4, 4, 3, g=32),
    conv(BF16, 128, [56, 56], 1, 1, 7, g=96),
    conv(F32, 1, [64, 64, 64], 32, 32, 3),
]

KNOWN_SLOW = "Known slow cases"

CLASSES = {
    "16-bit GEMM": [
        gemm(BF16, 8192, 8192, 8192, "NT"),
        gemm(F16, 4096, 4096, 4096, "NN"),
        gemm(F16, 2048, 2048, 2048, "TN"),
        gemm(BF16, 1024, 1024, 1024, "NN"),
        gemm(BF16, 16, 8192, 8192, "NT"),
        gemm(F16, 262144, 256, 256, "NN"),
        gemm(F16, 256, 256, 131072, "TN"),
        gemm(F16, 512, 512, 64, "NT", batch=128),
    ],
    "Unaligned GEMM": [gemm(F16, 4097, 4099, 4101, "NN"), gemm(BF16, 8192, 50257, 768, "NN")],
    "Single-precision GEMM": [
        gemm(F32, 8192, 8192, 8192, "NN"),
        gemm(F32, 4096, 4096, 4096, "NT"),
        gemm(F32, 1000, 1000, 1000, "NN"),
        gemm(F32, 1000000, 64, 64, "NN"),
        gemm(F32, 300, 300, 200000, "TN"),
        gemm(C64, 4096, 4096, 4096, "NN"),
        gemm(F32, 16384, 1, 16384, "NN"),
    ],
    "Double-precision GEMM": [
        gemm(F64, 4096, 4096, 4096, "NN"),
        gemm(F64, 1000, 1000, 1000, "NN"),
        gemm(F64, 1000000, 32, 32, "NN"),
        gemm(F64, 8, 8, 8, "NN", batch=200000),
        gemm(C128, 2048, 2048, 2048, "NN"),
    ],
    "8-bit GEMM": [gemm("int8", 8192, 8192, 8192, "NT"), gemm("float8_e4m3fn", 8192, 8192, 8192, "NT", out_dtype=BF16)],
    "GEMM with an epilogue": [
        gemm(BF16, 16384, 4096, 1024, "NT", epilogue="bias, tanh GELU"),
        gemm(F16, 32768, 1024, 256, "NT", epilogue="bias, SiLU, gate, residual"),
        gemm(F32, 20000, 20000, 64, "NT", epilogue="RBF"),
        gemm(F64, 10000, 10000, 32, "NT", epilogue="RBF"),
    ],
    "Random GEMMs": drawn(random_gemm, 50),
    "Dense 16-bit layers": [
        conv(F16, 128, [224, 224], 3, 64, 7, stride=2),
        conv(F16, 128, [56, 56], 64, 64, 3),
        conv(F16, 128, [56, 56], 64, 256, 1),
        conv(F16, 128, [56, 56], 128, 128, 3, stride=2),
        conv(BF16, 128, [14, 14], 256, 256, 3),
        conv(F16, 128, [7, 7], 512, 512, 3),
        conv(F16, 1, [28, 28], 128, 128, 3),
        conv(F16, 16, [64, 64], 256, 256, 3, dilation=6),
        conv(F16, 2, [96, 96, 96], 32, 64, 3),
        conv(F16, 32, [3000], 512, 512, 3, stride=2),
        conv(F16, 64, [56, 56], 128, 128, 3, layout=FIRST),
    ],
    "Grouped layers": [
        conv(F16, 128, [56, 56], 4, 4, 3, g=32),
        conv(F16, 128, [56, 56], 8, 8, 3, g=32, stride=2),
        conv(BF16, 128, [14, 14], 16, 16, 3, g=32),
        conv(F16, 128, [28, 28], 24, 24, 3, g=14),
        conv(F16, 4, [32, 64, 64], 4, 4, 3, g=16),
        conv(F32, 64, [56, 56], 4, 4, 3, g=32, layout=FIRST),
    ],
    "Depthwise layers": [
        conv(F16, 128, [56, 56], 1, 1, 3, g=144),
        conv(F16, 128, [112, 112], 1, 1, 3, g=96, stride=2),
        conv(BF16, 128, [56, 56], 1, 1, 7, g=96),
        conv(F16, 32, [56, 56], 1, 1, 31, g=128, layout=FIRST),
        conv(F16, 2, [64, 64, 64], 1, 1, 7, g=48),
        conv(BF16, 8, [4096], 1, 1, 4, g=2048, layout=FIRST),
        conv(F32, 64, [64, 64], 1, 1, 5, g=128, layout=FIRST),
    ],
    "float32 layers": [
        conv(F32, 64, [56, 56], 64, 64, 3),
        conv(F32, 64, [14, 14], 256, 256, 3, layout=FIRST),
        conv(F32, 1, [64, 128, 128], 32, 32, 3, layout=FIRST),
        conv(F32, 64, [56, 56], 128, 256, 3, stride=2),
    ],
    "float64 layers": [conv(F64, 32, [56, 56], 64, 64, 3), conv(F64, 1, [64, 64, 64], 16, 16, 3, layout=FIRST)],
    "Layers with an epilogue": [
        conv(F16, 128, [56, 56], 64, 256, 1, epilogue="bias, residual, ReLU"),
        conv(F16, 128, [28, 28], 128, 128, 3, epilogue="bias, SiLU"),
        conv(F16, 128, [56, 56], 1, 1, 3, g=144, epilogue="bias, SiLU"),
    ],
    "Gradients of layers": [layer | {"direction": each} for each in DIRECTIONS[1:] for layer in TRAINED_LAYERS],
    "Random layers": drawn(random_conv, 40),
    "Filters": [
        bank(F32, [8192, 8192], 3),
        bank(F32, [4096, 4096], 15),
        bank(F64, [4096, 4096], 7),
        bank(F32, [256, 512, 512], 5),
        bank(F64, [256, 256, 256], 3),
        bank(F32, [2048, 2048], 11, filters=32),
        bank(F32, [150000], 101, signals=384),
        bank(C64, [2000000], 65, signals=16, stride=8),
        bank(F32, [128, 256, 256], 31),
        bank(F32, [50000000], 4001),
        stencil(F32, [5001, 7001], [5, 5], "reflect"),
        stencil(F64, [300, 300, 300], [3, 3, 3], "wrap"),
        stencil("uint16", [8192, 8192], [7, 7], "nearest"),
        stencil(F32, [256, 512, 512], [25, 1, 1], "reflect"),
        stencil(F32, [8192, 8192], [17, 17], "reflect", separable=True),
        stencil(F32, [256, 512, 512], [9, 9, 9], "nearest", separable=True),
    ],
    "Strided pools": [
        pool(F16, "max", 256, [112, 112], 64, 3, 2),
        pool(F16, "max", 256, [112, 112], 64, 3, 2, indices=True),
        pool(F32, "max", 128, [112, 112], 64, 3, 2, layout=FIRST),
        pool(F32, "mean", 128, [56, 56], 256, 2, 2),
        pool(F32, "l2", 128, [56, 56], 256, 2, 2),
        pool(F16, "mean", 512, [7, 7], 2048, 7, 7),
        pool(F16, "max", 4, [64, 128, 128], 64, 2, 2, indices=True),
        pool(F32, "max", 1, [300000], 384, 50, 50, layout=FIRST),
        pool("uint16", "max", 1, [256, 1024, 1024], 1, 2, 2, layout=FIRST),
        pool("uint8", "max", 48, [1440, 2560], 3, 2, 2),
        pool(F32, "max", 1, [10000, 10000], 1, 10000, 10000, layout=FIRST),
    ],
    "Sliding pools": [
        pool(F32, "max", 1, [8192, 8192], 1, 31, 1, layout=FIRST),
        pool(F32, "mean", 1, [256, 512, 512], 1, 5, 1, layout=FIRST),
        pool(F16, "max", 64, [40, 40], 256, 13, 1),
    ],
    "Gradients of pools": [
        pool(F16, "max", 256, [112, 112], 64, 3, 2, direction="bwd"),
        pool(F32, "mean", 128, [56, 56], 128, 3, 2, layout=FIRST, direction="bwd"),
    ],
    KNOWN_SLOW: [
        conv(F16, 16, [64, 64], 256, 256, 3, boundary="mirror"),
        conv(F16, 64, [224, 224], 3, 768, 16, stride=16, layout=FIRST, pads=[0, 0]),
        conv(F64, 8, [128, 128], 64, 8, 7),
        gemm(F32, 4096, 4096, 4096, "NN", precision="ieee"),
    ],
}


def is_random(kind):
    return kind.startswith("Random")


def is_filter(problem):
    """Whether it is a job for `scipy.signal` or `scipy.ndimage`, and not a network's layer."""
    return problem["op"] == "stencil" or "method" in problem


def _by(lengths):
    return "x".join(map(str, lengths))


def _channels(g, c, k):
    if g == 1:
        return f"{c} -> {k}" * (c * k > 1)
    if c == k:
        return f"depthwise {g}" if c == 1 else f"{g} groups of {c}"
    return f"{g} groups of {c} -> {k}"


def name_of(problem):
    p, op = problem, problem["op"]
    count = p["batch"] if op == "gemm" else p.get("n", 1)
    size = f"{_by(p[side] for side in 'mnk')} {p['layout']}" if op == "gemm" else _by(p["input"])
    words = [f"{p['dtype']} {f'{count} of ' * (count > 1)}{size}"]
    if op == "conv":
        words.append(_channels(p["g"], p["c"], p["k"]))
    if op == "pool":
        words += [f"{p['c']} channels" * (p["c"] > 1), f"{p['reduce']} of {_by(p['window'])}"]
    if "filter" in p:
        words.append(f"filter {_by(p['filter'])}")
    words += [f"{key} {p[key][0]}" for key in ("stride", "dilation") if p.get(key, [1])[0] > 1]
    words.append("channels first" * (p.get("layout") == FIRST and p["c"] * p.get("g", 1) > 1))
    words += [key for key in ("separable", "indices") if p.get(key)]
    words += [p.get(key) for key in ("boundary", "precision", "epilogue")]
    words.append(
        {"bwd": "gradient", "bwd_data": "data gradient", "bwd_weight": "weight gradient"}.get(p.get("direction"))
    )
    return ", ".join(filter(None, words))


PROBLEMS = {name_of(problem): problem for problems in CLASSES.values() for problem in problems}
