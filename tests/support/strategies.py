"""Hypothesis strategies for whole calls: each gives `(args, options)` for `support.check`."""

import functools

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import ckarray as ck
from ckarray import reference
from ckarray._problem import dtypes
from tests.support import BOUNDARIES, DTYPES, Form, check, laid_out, random
from tests.support.sampling import examples

POOL_OPS = ["max", "min", "absmax", "sum", "mean", "sumsq", "l2"]
_OPERANDS = [name for name in DTYPES if name != "uint64"]
_EPILOGUES = [
    lambda acc, d: acc + d,
    lambda acc, d: acc * d - d,
    lambda acc, d: np.where(abs(acc) > 1, acc, d),
]


def explore(executor, function, calls, *, many=300, few=12):
    """Check `many` calls on NumPy, and `few` where most of them compile a kernel, which rules out shrinking too."""
    on_host = executor.name == "numpy"

    @settings(
        max_examples=examples(many) if on_host else few,
        phases=[Phase.generate, Phase.shrink] if on_host else [Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
        report_multiple_bugs=False,
    )
    @given(calls)
    def run(call):
        check(executor, function, *call[0], **call[1])

    run()


# Hypothesis validates each new strategy before its first draw, which takes longer than the call that is then tested.
# So the strategies that are built within a draw are cached.


@functools.cache
def among(*values):
    return st.sampled_from(values)


@functools.cache
def either(*options):
    return st.one_of(options)


@functools.cache
def rarely(rare, usual):
    return st.integers(0, 7).flatmap(lambda roll: rare if roll == 7 else usual)


def lengths(most):
    return rarely(among(0), st.integers(1, most))


@functools.cache
def several(elements, count):
    return st.tuples(*[elements] * count)


@functools.cache
def orders(count):
    return st.permutations(range(count)).map(tuple)


@functools.cache
def forms(ndim):
    steps = several(among(1, 1, 1, -1, 2, -2), ndim)
    return among("contiguous") | st.builds(Form, orders(ndim), steps, st.integers(0, 3), st.integers(0, 3))


def shrunk_to_broadcast(draw, shape):
    return tuple(1 if draw(st.booleans()) else length for length in shape)


@st.composite
def arrays(draw, shape, dtype, special=()):
    """Random values, about a fifth of them from `special`, in any form, and at times broadcast along some axes."""
    held = shrunk_to_broadcast(draw, shape) if draw(st.integers(0, 7)) == 7 else shape
    seed = draw(st.integers(0, 999))
    values = random(held, dtype, seed)
    if special:
        rng = np.random.default_rng(seed)
        values = np.where(rng.random(held) < 0.2, rng.choice(special, held).astype(dtype), values)
    return np.broadcast_to(laid_out(values, draw(forms(len(shape)))), shape)


@st.composite
def operand_dtypes(draw):
    first = draw(either(among("float16", "float32"), among(*_OPERANDS)))
    return first, draw(rarely(among(*_OPERANDS), among(first)))


@st.composite
def fused(draw, shape, x, w):
    """The options that every product takes, for a result of that shape."""
    options = {"form": draw(either(among(None), forms(len(shape)))), "k_batch": draw(among(None, 1, 2, 5))}
    kind = max(dtypes.kind(x.dtype), dtypes.kind(w.dtype))
    if draw(st.booleans()):
        d_shape = shrunk_to_broadcast(draw, shape)
        d = draw(arrays(d_shape, draw(among("float32", "float16", "float64", "int8"))))
        options.update(ds=[d], epilogue=draw(among(*_EPILOGUES)))
    results = ["complex64", "complex128"]
    if kind != dtypes.COMPLEX:
        results = ["float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "int16", "complex64"]
    dtype = draw(either(among(None), among(*results)))
    if dtype is not None and options["form"] is not None and draw(st.booleans()):
        options.update(out=random(shape, dtype), store="add")
    else:
        options.update(out_dtype=dtype)
    return options


@st.composite
def gemms(draw):
    m, n, k = draw(lengths(40)), draw(lengths(40)), draw(lengths(150))
    batches = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3)).input_shapes
    a_shape = draw(rarely(among((k,)), among((*batches[0], m, k))))
    b_shape = draw(rarely(among((k,)), among((*batches[1], k, n))))
    a, b = (draw(arrays(*pair)) for pair in zip((a_shape, b_shape), draw(operand_dtypes()), strict=True))
    return (a, b), draw(fused(np.matmul(np.zeros(a_shape), np.zeros(b_shape)).shape, a, b))


@st.composite
def geometries(draw, rank):
    """Input lengths, taps, output lengths, and the options of a window that fits."""
    taps, stride, dilation = (draw(several(st.integers(1, most), rank)) for most in (4, 3, 3))
    spans = [(count - 1) * gap + 1 for count, gap in zip(taps, dilation, strict=True)]
    padding = draw(
        either(several(several(st.integers(0, 5), 2), rank), among("same", "valid", "full", "causal")),
    )
    if isinstance(padding, str):
        totals = [{"valid": 0, "full": 2 * (span - 1)}.get(padding, span - 1) for span in spans]
    else:
        totals = [left + right for left, right in padding]
    extra = several(st.integers(0, (30, 9, 4)[rank - 1]), rank)
    inputs = [max(span - total, 1) + more for span, total, more in zip(spans, totals, draw(extra), strict=True)]
    outputs = [len(range(0, n + t - span + 1, s)) for n, t, span, s in zip(inputs, totals, spans, stride, strict=True)]
    boundary = draw(either(among(*BOUNDARIES), several(among(*BOUNDARIES), rank)))
    return inputs, taps, outputs, {"stride": stride, "dilation": dilation, "padding": padding, "boundary": boundary}


@st.composite
def convolutions(draw, rank):
    inputs, taps, outputs, options = draw(geometries(rank))
    g, n, k, c = draw(st.integers(1, 3)), draw(lengths(2)), draw(st.integers(1, 9)), draw(st.integers(1, 9))
    layout = draw(among("channels_last", "channels_first", "letters"))
    if layout == "letters":
        space, filtered = "DHW"[-rank:], "ZYX"[-rank:]
        group = "" if g == 1 and draw(st.booleans()) else "G"
        words = f"{group}NC{space}", f"{group}KC{filtered}", f"{group}NK{space}"
        options["layout"] = tuple("".join(draw(st.permutations(word))) for word in words)
        shapes = []
        for word, letters, sizes in zip(
            options["layout"], (space, filtered, space), (inputs, taps, outputs), strict=True
        ):
            size = {"G": g, "N": n, "K": k, "C": c, **dict(zip(letters, sizes, strict=True))}
            shapes.append(tuple(size[letter] for letter in word))
    else:
        options.update(layout=layout, groups=g)
        batch = draw(rarely(among(()), among((n,))))
        parts = (batch, g * c, inputs), ((g * k,), c, taps), (batch, g * k, outputs)
        last = layout == "channels_last"
        shapes = [(*lead, *sizes, width) if last else (*lead, width, *sizes) for lead, width, sizes in parts]
    x, w = (draw(arrays(*pair)) for pair in zip(shapes, draw(operand_dtypes()), strict=False))
    return (x, w), options | draw(fused(shapes[2], x, w))


@st.composite
def poolings(draw, rank):
    inputs, window, _, options = draw(geometries(rank))
    ndim = rank + draw(st.integers(0, 2))
    axes = sorted(draw(orders(ndim))[:rank])
    shape = tuple(inputs[axes.index(axis)] if axis in axes else draw(lengths(9)) for axis in range(ndim))
    dtype = draw(either(among("float32", "float16"), among(*DTYPES)))
    kind = dtypes.kind(np.dtype(dtype))
    op = draw(among(*(POOL_OPS[2:] if kind == dtypes.COMPLEX else POOL_OPS)))
    special = [0, 1]  # for ties
    if kind >= dtypes.REAL:
        special += draw(among((-0.0,), (np.nan,), (np.nan, np.inf, -np.inf) if kind == dtypes.REAL else ()))
    options.update(
        op=op,
        axes=axes,
        ceil_mode=draw(st.booleans()),
        skip_nan=draw(st.booleans()),
        count_include_pad=op == "mean" and draw(st.booleans()),
        return_indices=op in POOL_OPS[:3] and draw(st.booleans()),
        out_dtype=None if kind == dtypes.COMPLEX else draw(rarely(among("f2", "f8", "i2"), among(None))),
        form=draw(either(among(None), forms(ndim))),
    )
    return (draw(arrays(shape, dtype, special)), window), options


MODES = ["full", "same", "valid"]


@st.composite
def filterings(draw, rank, separable, upsampled=False):
    """Any layout of `rank` filtered axes among batches and banks."""
    ndim = rank + draw(st.integers(0, 2))
    axes = sorted(draw(orders(ndim))[:rank])
    taps, stride, dilation = (draw(several(st.integers(1, most), rank)) for most in (5, 3, 3))
    mode = draw(among(*MODES))
    x_shape, w_shape = [], []
    for axis in range(ndim):
        if axis in axes:
            count, gap = taps[axes.index(axis)], dilation[axes.index(axis)]
            x_shape.append(draw(st.integers(1, (40, 9, 5)[rank - 1])) + (mode == "valid") * (count - 1) * gap)
            w_shape.append(count)
        else:
            length = draw(lengths(3))
            x_shape.append(draw(among(length, 1)))
            w_shape.append(1 if separable else draw(among(length, 1)))
    x_dtype, w_dtype = draw(operand_dtypes())
    x = draw(arrays(tuple(x_shape), x_dtype))
    ws = [draw(arrays(shape, w_dtype)) for shape in (zip(taps) if separable else [tuple(w_shape)])]
    options = {
        "axes": [axis - ndim * draw(st.booleans()) for axis in axes],
        "boundary": draw(either(among("constant"), several(among(*BOUNDARIES), rank))),
        "cval": draw(among(0, -3)),
        "stride": draw(among(1, stride)),
        "dilation": dilation,
    }
    if upsampled:
        options["up"] = draw(several(among(2, 1, 3, 4, 6, (70, 9, 5)[rank - 1]), rank))
    shape = reference.convolve(np.zeros(x_shape), np.zeros(w_shape), mode, **options).shape
    return (x, ws if separable else ws[0], mode), options | draw(fused(shape, x, ws[0]))


def strided(g=1, n=2, k=8, c=8):
    """Rows of one tap and of two, and columns of one tap and of none."""
    return ck.ConvParam(g, n, k, c, (3, 2), (7, 9), (2, 3), left_pads=(1, 2), right_pads=(2, 1))


@st.composite
def forward_calls(draw, rank):
    """x, w and the geometry of a `grouped_conv`, and its result's shape."""
    (x, w), options = draw(convolutions(rank))
    options = {
        name: options[name]
        for name in options.keys() & {"stride", "dilation", "padding", "layout", "groups", "boundary"}
    }
    return x, w, options, ck.grouped_conv(x, w, **options).shape
