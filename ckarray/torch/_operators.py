"""A convolution and its two adjoints as PyTorch operators. The gradients of each are made of the other two.

All three take two operands, a bias, the result's shape and format, and the forward convolution's geometry.
"""

import functools
import math
from collections.abc import Callable, Sequence
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import epilogue
from .._front import calls, devices, intake, tensors
from .._front.conv import grouped_conv
from .._front.conv_backward import grouped_conv_bwd_data, grouped_conv_bwd_weight
from .._front.devices import HOST, AnyDevice, Runner
from .._problem.views import VECTOR_BYTES, View

SINGLES = (torch.float32, torch.complex64)  # the dtypes that TF32 concerns
_SCHEMA = (
    "(Tensor a, Tensor b, Tensor? bias, SymInt[] shape, bool channels_last, "
    "int[] stride, int[] pads, int[] dilation, int groups, str boundary) -> Tensor"
)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_OPERANDS = {"y": ("x", "w"), "x": ("y", "w"), "w": ("x", "y")}  # of the operator that gives each
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "y": grouped_conv,
    "x": grouped_conv_bwd_data,
    "w": grouped_conv_bwd_weight,
}
# The dispatch keys of a dense tensor that is no subclass, wrapper or lazy view.
_PLAIN = ("CPU", "CUDA", "AutogradCUDA", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA")
_PLAIN_KEYS = functools.reduce(or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in _PLAIN))
_OTHER_KEYS = ~_PLAIN_KEYS.raw_repr()

_library = torch.library.Library("ckarray", "DEF")


def allows_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"


def _result(a: Tensor, b: Tensor, bias: Tensor | None, shape: Sequence[int], channels_last: bool, *_: Any) -> Tensor:
    if channels_last and len(shape) == 3:  # which has no named format
        return torch.empty_permuted(shape, (0, 2, 1), dtype=a.dtype, device=a.device)
    memory_format = _CHANNELS_LAST[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=a.dtype, device=a.device, memory_format=memory_format)


@functools.cache
def _device(index: int) -> AnyDevice:
    if index < 0:
        return HOST
    devices.foreign()  # says what to install, if CuPy is missing
    from ._gpu import TorchGpu

    return TorchGpu(index)


def _prepare(function: Callable[..., Any], geometry: Any, tf32: bool, device: AnyDevice, signature: Any) -> Runner:
    """From the layouts alone: taking the tensors in would order CuPy's stream after PyTorch's, and spoil a capture."""
    if any(place != signature[0][0] for place, *_ in signature):
        raise TypeError("the input, the weight and the bias must be on one device")
    a, b, *bias, out = (
        View(slot, *tensors.layout(*fields), slot_alignment=math.gcd(offset, VECTOR_BYTES))
        for slot, (_, *fields, offset) in enumerate(signature)
    )
    ds = tuple(each.arranged((0, *[None] * (out.ndim - 2))) for each in bias)
    stride, pads, dilation, groups, boundary = geometry
    request = calls.REQUESTS[function](
        a,
        b,
        stride=stride,
        padding=[*zip(pads[::2], pads[1::2], strict=True)],
        dilation=dilation,
        groups=groups,
        layout="channels_first",
        boundary=boundary,
        ds=ds,
        epilogue=epilogue.add if ds else None,
        out=out,
        precision="tf32" if tf32 else "auto",
        **{"method": "direct"} if function is grouped_conv else {},
    )
    problem = request.described(calls.Call((a, b), ds, out, *request.trace[:2], len(signature))).problem
    with device.current():
        return devices.prepare(device, problem, None)


def _launch(runner: Runner, device: AnyDevice, arrays: list[Any], addresses: list[int]) -> None:
    if device is HOST:
        arrays = [intake.as_array("a tensor", tensor.detach()) for tensor in arrays]
    elif device.is_capturing():
        calls.keep_for_graphs(runner, workspace_bytes=0)
    runner.run(arrays, addresses, (), None)


def _kernel(
    function: Callable[..., Any],
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    shape: list[int],
    channels_last: bool,
    stride: list[int],
    pads: list[int],
    dilation: list[int],
    groups: int,
    boundary: str,
) -> Tensor:
    out = _result(a, b, bias, shape, channels_last)
    arrays = [a, b, out] if bias is None else [a, b, bias, out]
    addresses, signature = [], []
    for tensor in arrays:
        addresses.append(address := tensor.data_ptr())
        signature.append((tensor.get_device(), tensor.dtype, tensor.shape, tensor.stride(), address % VECTOR_BYTES))
    device, tf32 = _device(a.get_device()), a.dtype in SINGLES and allows_tf32()
    key = function, (tuple(stride), tuple(pads), tuple(dilation), groups, boundary), tf32, device, tuple(signature)
    runner = calls.cached(key, _prepare, *key)
    if device.is_current():
        _launch(runner, device, arrays, addresses)
    else:
        with device.current():
            _launch(runner, device, arrays, addresses)
    return out


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) < tensor.stride(-1)


def _needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether anything would come between an operator and its kernel. If not, the dispatcher only costs time."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return any(each is not None and torch._C._dispatch_keys(each).raw_repr() & _OTHER_KEYS for each in tensors)


def _in_format(grad: Tensor, channels_last: bool) -> Tensor:
    """Batched gradients, as in a vectorised Jacobian, take no `memory_format`."""
    if not channels_last or grad.ndim < 4:
        return grad.contiguous()
    if _needs_dispatcher(grad):
        return grad.movedim(1, -1).contiguous().movedim(-1, 1)
    return grad.contiguous(memory_format=_CHANNELS_LAST[grad.ndim])


class _Gradients(torch.autograd.Function):  # type: ignore[misc]
    """Each operator is the derivative of one number, Σ y · conv(x, w), by one of the three."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, result: str, layer: Sequence[Any]) -> Tensor:
        a_needs, b_needs = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if b_needs else None, b if a_needs else None)
        ctx.result, ctx.layer = result, layer
        ctx.formats = (a.shape, _is_channels_last(a)), (b.shape, _is_channels_last(b))
        return _run(result, a, b, bias, *layer)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The operators would drop a tangent.
        if forward_ad._current_level >= 0 and (dual := forward_ad.unpack_dual(grad)).tangent is not None:
            pairs = zip(*(_Gradients.backward(ctx, part) for part in dual), strict=True)
            return tuple(None if primal is None else forward_ad.make_dual(primal, tangent) for primal, tangent in pairs)
        _, channels_last, *geometry = ctx.layer
        grad = _in_format(grad, channels_last)
        known = dict(zip(_OPERANDS[ctx.result], ctx.saved_tensors, strict=True)) | {ctx.result: grad}
        gradients: list[Tensor | None] = [None] * 5
        for index, wanted in enumerate(_OPERANDS[ctx.result]):
            if ctx.needs_input_grad[index]:
                a, b = _OPERANDS[wanted]
                # Only by way of the dispatcher does a batched gradient get a graph.
                operator = OPERATORS[wanted] if torch.is_grad_enabled() else functools.partial(_run, wanted)
                gradients[index] = operator(known[a], known[b], None, *ctx.formats[index], *geometry)
        if ctx.needs_input_grad[2]:
            gradients[2] = grad.sum((0, *range(2, grad.ndim)))
        return tuple(gradients)


def compute(result: str, a: Tensor, b: Tensor, bias: Tensor | None, *layer: Any) -> Tensor:
    """The operators' autograd kernel, which eager code calls itself. `register_autograd`'s takes twice as long."""
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)):
        return _Gradients.apply(a, b, bias, result, layer)
    return _run(result, a, b, bias, *layer)


def _run(result: str, a: Tensor, b: Tensor, bias: Tensor | None, *layer: Any) -> Tensor:
    """Records no gradient."""
    if not _needs_dispatcher(a, b, bias):
        return _kernel(_FUNCTIONS[result], a, b, bias, *layer)
    with torch._C._AutoDispatchBelowAutograd():
        return OPERATORS[result](a, b, bias, *layer)


def _register(result: str, name: str) -> Any:
    _library.define(name + _SCHEMA, tags=torch.Tag.pt2_compliant_tag)
    for backend in ("CUDA", "CPU"):
        _library.impl(name, functools.partial(_kernel, _FUNCTIONS[result]), backend)
    _library.impl(name, functools.partial(compute, result), "Autograd")
    torch.library.register_fake(f"ckarray::{name}", _result, lib=_library)
    return getattr(torch.ops.ckarray, name).default


OPERATORS = {"y": _register("y", "conv"), "x": _register("x", "conv_bwd_data"), "w": _register("w", "conv_bwd_weight")}
