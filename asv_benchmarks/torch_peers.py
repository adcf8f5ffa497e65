"""cuBLAS, cuDNN and `torch.compile`, through PyTorch. Each function yields the names and the calls of its peers.

They read ckarray's own operands, and their results are viewed in ckarray's order of axes.
"""

import functools
import math

import cupy as cp
import torch
import torch._inductor.config
import torch.nn.functional as F
from benchmarks.problems import LAST, is_filter
from cupy_peers import MOST_DIRECT_TAPS

# The peers sum as accurately as ckarray does.
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch._dynamo.config.recompile_limit = 64  # problems share functions
torch._inductor.config.compile_threads = 1  # processes compile side by side already
torch._inductor.config.autotune_local_cache = False  # what was tuned on a busy card must not be remembered

# Each takes the product, as a function of its bias, and then the ds of `calls.EPILOGUES`.
EPILOGUES = {
    "bias, SiLU": lambda product, bias: F.silu(product(bias)),
    "bias, tanh GELU": lambda product, bias: F.gelu(product(bias), approximate="tanh"),
    "bias, residual, ReLU": lambda product, bias, residual: F.relu(product(bias) + residual),
    "bias, SiLU, gate, residual": lambda product, bias, gate, residual: F.silu(product(bias)) * gate + residual,
    "RBF": lambda product, p, q: torch.exp(-0.01 * (p + q - 2 * product(None))),
}


def versions():
    cudnn = torch.backends.cudnn.version()
    return {"PyTorch": str(torch.__version__), "cuDNN": cudnn and f"{cudnn // 10000}.{cudnn // 100 % 100}"}


def autotune(on):
    """Whether cuDNN tries its algorithms on each new problem."""
    torch.backends.cudnn.benchmark = on


def free_memory():
    torch.cuda.empty_cache()


def as_cupy(tensor):
    if tensor.dtype == torch.bfloat16:
        return cp.from_dlpack(tensor.view(torch.int16)).view("bfloat16")
    return cp.from_dlpack(tensor)


def _tensor(array):
    name = array.dtype.name
    if name.startswith(("bfloat", "float8")):  # DLPack carries them as integers
        return torch.from_dlpack(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_dlpack(array)


def _image(problem, array):
    """With the channels second, as PyTorch counts axes."""
    return _tensor(array).movedim(-1, 1) if problem["layout"] == LAST and array.ndim > 1 else _tensor(array)


def _in_layout(peers):
    """Turns the results of a function's peers back to the problem's order of axes."""

    def turned(problem, *operands, **options):
        for name, call in peers(problem, *operands, **options):
            yield name, (lambda call=call: call().movedim(1, -1)) if problem["layout"] == LAST else call

    return turned


def _eager_and_compiled(function, *tensors):
    compiled = torch.compile(function, dynamic=False)
    yield "PyTorch", lambda: function(*tensors)
    yield "torch.compile", lambda: compiled(*tensors)


def gemm(problem, a, b, ds=(), **_):
    a, b, *ds = map(_tensor, (a, b, *ds))
    if ds:
        yield from _fused_gemm(problem["epilogue"], a, b, ds)
    elif a.dtype == torch.int8:
        yield "cuBLAS", lambda: torch._int_mm(a, b)
    elif a.itemsize == 1:
        one = torch.ones((), device=a.device)
        yield "cuBLAS", lambda: torch._scaled_mm(a, b, one, one, out_dtype=getattr(torch, problem["out_dtype"]))
    else:
        yield "cuBLAS", lambda: a @ b
        if a.itemsize == 2 and any(problem[side] % 8 for side in "mnk"):
            yield "cuBLAS, padded", lambda: (_padded(a) @ _padded(b))[..., : problem["m"], : problem["n"]].contiguous()


def _padded(matrices):
    return F.pad(matrices, (0, -matrices.shape[-1] % 64, 0, -matrices.shape[-2] % 64))


def _fused_gemm(name, a, b, ds):
    epilogue = EPILOGUES[name]

    def fused(a, b, *ds):
        return epilogue(lambda bias: a @ b if bias is None else torch.addmm(bias, a, b), *ds)

    yield from _eager_and_compiled(fused, a, b, *ds)
    if name == "bias, tanh GELU":
        yield "cuBLASLt", lambda: torch._addmm_activation(*ds, a, b, use_gelu=True)


@_in_layout
def conv(problem, first, second, param, ds=(), **_):
    first, second, *ds = (_image(problem, array) for array in (first, second, *ds))
    if problem["direction"] != "fwd":
        yield "PyTorch", _conv_gradient(problem, param, first, second)
    elif math.prod(problem["filter"]) <= MOST_DIRECT_TAPS:
        yield from _forward_conv(problem, first, second, ds)


def _forward_conv(problem, x, w, ds):
    stride, pads, dilation, groups = (problem[name] for name in ("stride", "pads", "dilation", "g"))
    function = getattr(F, f"conv{len(pads)}d")

    def layer(x, w, bias=None):
        return function(x, w, bias, stride, pads, dilation, groups)

    if ds:
        epilogue = EPILOGUES[problem["epilogue"]]
        yield from _eager_and_compiled(lambda x, w, *ds: epilogue(lambda bias: layer(x, w, bias), *ds), x, w, *ds)
        if problem["epilogue"] == "bias, residual, ReLU":
            bias, residual = ds
            arguments = x, w, residual, 1.0, bias, stride, pads, dilation, groups
            yield "cuDNN, fused", lambda: torch.cudnn_convolution_add_relu(*arguments)
    elif "boundary" in problem:
        mode = {"mirror": "reflect", "nearest": "replicate", "wrap": "circular"}[problem["boundary"]]
        sides = [pad for pad in reversed(pads) for _ in "lr"]
        yield "PyTorch", lambda: function(F.pad(x, sides, mode), w, None, stride, 0, dilation, groups)
    else:
        yield "PyTorch", lambda: layer(x, w)
        if len(pads) > 1 and not is_filter(problem):
            there, back = (_stored_first, _stored_last) if problem["layout"] == LAST else (_stored_last, _stored_first)
            other_w = there(w)
            yield "PyTorch, other layout", lambda: back(layer(there(x), other_w))
        elif problem["layout"] == LAST:  # conv1d would copy x to channels first
            flat = x.unsqueeze(2), w.unsqueeze(2), None, [1, *stride], [0, *pads], [1, *dilation], groups
            yield "PyTorch, as 2-D", lambda: F.conv2d(*flat).squeeze(2)


def _stored_first(tensor):
    return tensor.contiguous()


def _stored_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _blank(problem, shape, like):
    """An operand of which PyTorch's gradients read only the shape and the layout."""
    blank = like.new_empty(shape)
    return blank.movedim(-1, 1) if problem["layout"] == LAST else blank


def _conv_gradient(problem, param, first, second):
    of_data = problem["direction"] == "bwd_data"
    blank = _blank(problem, (param.input_shape if of_data else param.weight_shape)(problem["layout"]), first)
    dy, x, w = (first, blank, second) if of_data else (second, first, blank)
    geometry = problem["stride"], problem["pads"], problem["dilation"], False, [0] * param.ndim, problem["g"]
    wanted = [of_data, not of_data, False]
    return lambda: torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, wanted)[wanted.index(True)]


def stencil(problem, *_, **__):
    """PyTorch lacks most of SciPy's boundaries."""
    yield from ()


@_in_layout
def pool(problem, x, window, op, stride, input_shape=None, indices=None, **_):
    if x.dtype.kind in "iu":
        return
    x, geometry, rank = _image(problem, x), (window, stride, problem["pads"]), len(window)
    function = getattr(F, f"{'max' if op == 'max' else 'avg'}_pool{rank}d")

    def along(y, axis):
        sizes, strides, pads = [1] * rank, [1] * rank, [0] * rank
        sizes[axis], strides[axis], pads[axis] = (each[axis] for each in geometry)
        return function(y, sizes, strides, pads)

    if problem["direction"] != "fwd":
        yield from _pool_gradient(problem, x, _blank(problem, input_shape, x), indices, geometry)
    elif problem["indices"]:
        for name, call in _eager_and_compiled(lambda x: function(x, *geometry, return_indices=True), x):
            yield name, lambda call=call: call()[0]
    elif op == "l2":
        yield from _eager_and_compiled(lambda x: function(x * x, *geometry, divisor_override=1).sqrt(), x)
    elif window == problem["input"]:
        whole, axes = torch.amax if op == "max" else torch.mean, tuple(range(2, x.ndim))
        yield from _eager_and_compiled(lambda x: whole(x, axes, keepdim=True), x)
    elif max(stride) > 1:
        yield from _eager_and_compiled(lambda x: function(x, *geometry), x)
    else:
        yield "PyTorch", lambda: function(x, *geometry)
        yield "PyTorch, by axes", lambda: functools.reduce(along, range(rank), x)


def _pool_gradient(problem, dy, x, indices, geometry):
    aten = torch.ops.aten
    if indices is None:
        return _eager_and_compiled(lambda dy, x: aten.avg_pool2d_backward(dy, x, *geometry, False, True, None), dy, x)
    pixels = indices // problem["c"] if problem["layout"] == LAST else indices
    in_plane = _image(problem, pixels % math.prod(problem["input"]))
    return _eager_and_compiled(
        lambda dy, x, at: aten.max_pool2d_with_indices_backward(dy, x, *geometry, 1, False, at), dy, x, in_plane
    )
