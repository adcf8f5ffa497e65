"""`grouped_conv`."""

from collections.abc import Sequence
from typing import Any, Unpack

from numpy.typing import DTypeLike

from .._problem.descriptors import ConvParam, Layout, Padding, Sizes
from .._problem.layouts import ConvLayout, Order
from .._problem.problems import Window
from .._problem.views import Shape, View
from . import methods
from .calls import Call, Description, Request, operation
from .fused import Epilogue, FusedOptions, describe_product, traced
from .windows import make_windows, refuse_beside


@operation
def grouped_conv(
    x: Any,
    w: Any,
    param: ConvParam | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: Layout = "channels_last",
    boundary: str | Sequence[str] = "constant",
    method: str | None = None,
    ds: Sequence[Any] = (),
    epilogue: Epilogue | None = None,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    store: str = "set",
    k_batch: int | None = None,
    precision: str = "auto",
) -> Request:
    """A grouped cross-correlation over 1 to 3 axes, with a fused epilogue: no flip and no conjugate.

    Parameters
    ----------
    x, w : array_like
        The input and the filters. In the two named layouts x may lack its batch axis.
    param : ConvParam, optional
        In place of `stride`, `padding`, `dilation` and `groups`. The arrays must agree with it.
    stride, dilation : int or sequence of int
    padding : int, sequence or str
        An int, an int or a (left, right) pair for each axis, "valid", "full", "causal" (all on the left), or "same"
        (an output of ``ceil(length / stride)``, with an odd extra on the right).
    groups : int
    layout : str or three str
        "channels_last": x is (N, ..., G·C) and w is (G·K, ..., C). "channels_first": x is (N, G·C, ...) and w is
        (G·K, C, ...). Or the axes of x, w and the result in any order, such as ``("NHWGC", "GKYXC", "NHWGK")``.
    boundary : str or sequence of str
        What the padding holds, in `scipy.ndimage`'s words: "constant" (zeros), "reflect", "mirror", "nearest" or
        "wrap".
    method : {None, "direct", "fft", "auto"}
        "auto" takes the faster of the two for a floating result. An FFT spreads a NaN, and its error follows the
        largest value in the whole array, so None is "direct", with a warning where that is far slower.
    ds, epilogue, out, out_dtype, store, k_batch, precision
        As in `gemm`.

    Returns
    -------
    array
        `out`, or a new C-contiguous array in x's layout.

    Examples
    --------
    >>> import numpy as np, ckarray as ck
    >>> x = np.arange(4.0).reshape(4, 1)
    >>> ck.grouped_conv(x, np.ones((1, 3, 1)), padding="same", boundary="nearest").ravel()
    array([1., 3., 6., 8.])
    """
    options = {
        "param": param,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "layout": layout,
        "boundary": boundary,
        "method": method,
        "out_dtype": out_dtype,
        "store": store,
        "k_batch": k_batch,
        "precision": precision,
    }
    return Request(_describe, {"x": x, "w": w}, options, out, ds, traced(ds, epilogue))


def _describe(
    call: Call,
    param: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    layout: Any,
    boundary: Any,
    method: Any,
    **fused: Unpack[FusedOptions],
) -> Description:
    x, w = call.operands
    method = methods.checked(method)
    orders, param, windows = arrange_conv(x.shape, w.shape, param, stride, padding, dilation, groups, layout, boundary)
    shape = output_shape(orders, param)
    refuse_flat_ds(call, orders.out, shape)
    x, w = orders.x.to_canonical(x, param.G), orders.w.to_canonical(w, param.G)
    return describe_product(
        call, x, w, windows, shape, lambda view: orders.out.to_canonical(view, param.G), fused, method=method
    )


def arrange_conv(
    x_shape: Shape,
    w_shape: Shape,
    param: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    layout: Any,
    boundary: Any,
) -> tuple[ConvLayout, ConvParam, tuple[Window, ...]]:
    """Checks a convolution's geometry, which all its directions share."""
    orders = ConvLayout.of_shapes(layout, x_shape, w_shape)
    if param is None:
        param = ConvParam.from_shapes(
            x_shape, w_shape, stride=stride, padding=padding, dilation=dilation, groups=groups, layout=layout
        )
    elif isinstance(param, ConvParam):
        refuse_beside("ConvParam", stride=(stride, 1), padding=(padding, 0), dilation=(dilation, 1), groups=(groups, 1))
        _check_agreement(param, layout, x_shape, w_shape, batched="N" in orders.x.letters)
    else:
        raise TypeError(f"param must be a ConvParam, not {type(param).__name__}; stride and the rest are keywords")
    sizes = param.output_lengths, param.strides, param.dilations, param.left_pads, param.right_pads
    return orders, param, make_windows(param.input_lengths, param.filter_lengths, *sizes, boundary)


def output_shape(orders: ConvLayout, param: ConvParam) -> Shape:
    return orders.out.shape((param.G, param.N, *param.output_lengths, param.K))


def _check_agreement(param: ConvParam, layout: Any, x_shape: Shape, w_shape: Shape, batched: bool) -> None:
    x_wanted = param.input_shape(layout)[not batched and param.N == 1 :]
    for name, shape, wanted in (("w", w_shape, param.weight_shape(layout)), ("x", x_shape, x_wanted)):
        if shape != wanted:
            raise ValueError(f"{name} has shape {shape}, but param needs {wanted} in layout {layout!r}")


def refuse_flat_ds(call: Call, order: Order, shape: Shape) -> None:
    """A 1-D array broadcasts along the result's last axis, which must then be the channels'."""
    letters = order.letters
    if letters[-1] in "cCkK":
        return
    per_channel = [length if letter in "cCkKG" else 1 for letter, length in zip(letters, shape, strict=True)]
    reshape = tuple(per_channel[min(letters.index(letter) for letter in "cCkKG" if letter in letters) :])
    for index, d in enumerate(call.ds):
        if isinstance(d, View) and d.ndim == 1 and d.size > 1:
            raise ValueError(
                f"ds[{index}] has shape {d.shape}, but the channels are not last in a result of shape {shape}; "
                f"for a value per channel pass d.reshape{reshape}, and for one along the last axis d.reshape(1, -1)"
            )
