"""`pool` and `pool_bwd`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._problem import dtypes, geometry, layouts
from .._problem.descriptors import Padding, PoolParam, Sizes
from .._problem.pooling import Footprint, Pooling, Unpooling
from .._problem.problems import Window
from .._problem.program import Program
from .._problem.reductions import EXTREMES, dtypes_of
from .._problem.views import Shape, View, contiguous_strides
from ..epilogue._trace import NO_EPILOGUE
from .calls import Call, Description, Request, operation
from .fused import Epilogue, check_broadcasts, final_types, traced
from .pool_options import acts_as_nothing, element_of, op_fields, read_footprint
from .windows import ascending_axes, make_windows, refuse_beside


@operation
def pool(
    x: Any,
    window: Sizes | PoolParam | None = None,
    *,
    op: str = "max",
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    axes: Sizes | None = None,
    layout: str | None = None,
    boundary: str | Sequence[str] = "constant",
    count_include_pad: bool = False,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    skip_nan: bool = False,
    return_indices: bool = False,
    footprint: Any = None,
    cval: complex | None = None,
    q: float | None = None,
    interpolation: str = "linear",
    ddof: int = 0,
    ds: Sequence[Any] = (),
    epilogue: Epilogue | None = None,
) -> Request:
    """Reduce windows of x over 1 to 3 axes.

    Parameters
    ----------
    x : array_like
    window : int, sequence of int or PoolParam
        A PoolParam stands in for `stride`, `padding` and `dilation` too.
    op : {"max", "min", "absmax", "sum", "mean", "sumsq", "l2", "var", "std", "median", "quantile"}
        NaN wins. Under the first three, among equals the first in the window's C order does.
    stride : int or sequence of int, optional
        By default the window.
    padding, dilation, boundary
        As in `grouped_conv`. Without `cval`, constant padding is no element.
    ceil_mode : bool
        Rounds the output's length up, unless the added window would start past the data.
    axes : int or sequence of int, optional
        The pooled axes, ascending. With neither this nor `layout`, every axis is pooled.
    layout : {"channels_last", "channels_first"}, optional
        Names the pooled axes of an (N, ..., C) or (N, C, ...) array. N may be missing if the window is given per axis.
    count_include_pad : bool
        Whether constant padding counts in a mean's divisor.
    out, out_dtype
        As in `gemm`.
    skip_nan : bool
        Leaves NaNs out, of a mean's divisor too.
    return_indices : bool
        For "max", "min" and "absmax".
    footprint : array_like, optional
        In place of `window`, with an axis for each pooled one: the window holds the elements where it is not 0.
        It needs a `stride`, and may have 2**20 elements. It is read on the host, so one on a GPU costs a wait.
    cval : scalar, optional
        What constant padding holds: a number of x's dtype, which counts as any element does.
    q : float, optional
        For "quantile", from 0 to 1. The n sorted elements of a window are read at ``q * (n - 1)``.
    interpolation : {"linear", "lower", "higher"}
        What a median or a quantile gives between two elements. The last two keep x's dtype.
    ddof : int
        For "var" and "std", which divide by ``n - ddof``.
    ds, epilogue
        As in `gemm`, on the pooled value.

    Returns
    -------
    values : array
    indices : array of int64
        With `return_indices`: positions in ``x.ravel()``, or -1 where `cval` wins or a window holds nothing.

    Examples
    --------
    >>> import ckarray as ck
    >>> ck.pool([3, 1, 4, 1, 5, 9], 2, return_indices=True)
    (array([3, 4, 9]), array([0, 2, 5]))
    """
    options: dict[str, Any] = {
        "window": window,
        "op": op,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "axes": axes,
        "layout": layout,
        "boundary": boundary,
        "out_dtype": out_dtype,
    }
    # Each option costs a warm call time, so the rarer ones are left out together.
    if not (ceil_mode is count_include_pad is skip_nan is return_indices is False and footprint is cval is q is None):
        options["ceil_mode"] = ceil_mode
        options |= {"count_include_pad": count_include_pad, "skip_nan": skip_nan, "return_indices": return_indices}
        options |= {"footprint": None if footprint is None else read_footprint(footprint), "cval": cval, "q": q}
    if not (type(interpolation) is str and type(ddof) is int and interpolation == "linear" and not ddof):
        options |= {"interpolation": interpolation, "ddof": ddof}
    is_plain = epilogue is None and type(ds) is tuple and not ds  # which spares a warm call a function
    return Request(_describe, {"x": x}, options, out, ds, NO_EPILOGUE if is_plain else traced(ds, epilogue))


def _describe(
    call: Call,
    op: Any,
    out_dtype: Any,
    ceil_mode: Any = False,
    count_include_pad: Any = False,
    skip_nan: Any = False,
    return_indices: Any = False,
    footprint: Footprint | None = None,
    cval: Any = None,
    q: Any = None,
    interpolation: Any = "linear",
    ddof: Any = 0,
    **placement: Any,
) -> Description:
    (x,) = call.operands
    fields = op_fields(x.dtype, op, q, interpolation, ddof)
    if geometry.flag("return_indices", return_indices) and op not in EXTREMES:
        raise ValueError(f"return_indices needs op to be one of {', '.join(map(repr, EXTREMES))}, not {op!r}")
    count_include_pad = geometry.flag("count_include_pad", count_include_pad) and op == "mean"
    skip_nan = geometry.flag("skip_nan", skip_nan) and dtypes.kind(x.dtype) >= dtypes.REAL
    windows, footprint = _shaped_windows(x.shape, footprint, placement | {"ceil_mode": ceil_mode})
    if cval is not None:
        cval, count_include_pad = element_of(cval, x.dtype), True
        is_read = any(window.boundary == "constant" and _reads_pads(window) for window in windows.values())
        if not is_read or acts_as_nothing(cval, op, return_indices, skip_nan):
            cval = None

    shape = _pooled_shape(x.shape, windows)
    check_broadcasts(call.ds, shape)
    accumulator, program, dtype = _types(call, fields["op"], interpolation, out_dtype)
    results = [call.destination(shape, dtype)]
    if return_indices:
        results.append(View.contiguous(call.free_slot + (call.out is None), dtypes.INT64, shape))

    order, index_strides = _pooled_last(x.shape, windows)
    problem = Pooling(
        x=x.arranged(order),
        out=results[0].arranged(order),
        indices=results[1].arranged(order) if return_indices else None,
        ds=tuple(d.broadcast_to(shape).arranged(order) for d in call.ds if isinstance(d, View)),
        epilogue=program,
        index_strides=index_strides,
        windows=tuple(windows.values()),
        accumulator=accumulator,
        count_include_pad=count_include_pad,
        skip_nan=skip_nan,
        footprint=footprint,
        cval=cval,
        **fields,
    )
    return Description(problem, tuple(results))


def _shaped_windows(
    shape: Shape, footprint: Footprint | None, placement: dict[str, Any]
) -> tuple[dict[int, Window], Footprint | None]:
    """The window of each pooled axis, and the footprint over those axes alone, if it has a hole."""
    if footprint is None:
        if placement["window"] is None:
            raise TypeError("pool needs a window, or else a footprint")
        return _windows(shape, **placement), None
    if placement["window"] is not None:
        raise TypeError(f"window={placement['window']!r} cannot go with a footprint, which already says it")
    if placement["stride"] is None:
        raise TypeError("a footprint needs a stride; with stride=1 it slides")
    rank, axes, layout = len(footprint.shape), placement["axes"], placement["layout"]
    named = len(shape) if axes is None else len(ascending_axes(shape, axes))
    if not (len(shape) - rank in (1, 2) if layout is not None else rank == named):
        raise ValueError(
            f"footprint has shape {footprint.shape}, but needs an axis for each pooled one of x, "
            f"which has shape {shape}; name those with axes or layout"
        )
    windows = _windows(shape, **placement | {"window": footprint.shape})
    box = tuple(window.taps for window in windows.values())
    return windows, Footprint(box, footprint.flags) if footprint.count < len(footprint.flags) else None


def _reads_pads(window: Window) -> bool:
    """As opposed to ceil_mode's overhang."""
    return window.left > 0 or (window.right > 0 and window.reach > window.length)


def _types(call: Call, op: str, interpolation: str, out_dtype: Any) -> tuple[np.dtype, Program | None, np.dtype]:
    """The accumulator's dtype, the epilogue and the result's dtype."""
    x = call.operands[0].dtype
    accumulator, natural = dtypes_of(op, x, interpolation)
    program = None
    if call.entries or call.result:
        value = dtypes.arithmetic(dtypes.kind(accumulator), dtypes.is_wide(accumulator))
        if accumulator == dtypes.UINT64 and (x.itemsize == 8 or (x == dtypes.UINT32 and op == "sumsq")):
            value = dtypes.UINT64  # int64 may not hold it
        _, program, dtype = final_types(call, value, natural, call.ds, False, out_dtype)
        if natural == dtypes.BOOL and dtype == dtypes.INT32 and call.asked_dtype(out_dtype, dtype) is None:
            dtype = dtypes.INT64  # as for a sum of bools
    else:
        asked = call.asked_dtype(out_dtype, natural)
        dtype = natural if asked is None else asked
    is_element = (op in EXTREMES or interpolation != "linear") and dtypes.kind(x) < dtypes.COMPLEX
    return accumulator if is_element else dtypes.in_double(accumulator, dtype), program, dtype


@operation
def pool_bwd(
    dy: Any,
    window: Sizes | PoolParam,
    *,
    input_shape: Sequence[int] | None = None,
    indices: Any = None,
    op: str = "max",
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    axes: Sizes | None = None,
    layout: str | None = None,
    boundary: str | Sequence[str] = "constant",
    count_include_pad: bool = False,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
) -> Request:
    """The gradient of `pool` with respect to x.

    Parameters
    ----------
    dy : array_like
        Shaped as the result of `pool`.
    window, stride, padding, dilation, ceil_mode, axes, layout, boundary, count_include_pad
        Those of the `pool` whose gradient this is.
    input_shape : sequence of int, optional
        The whole shape of x, and so of the result. It is needed unless `out` says it.
    indices : array_like of int64, optional
        For "max" and "min": those that `pool` returned. One that its window cannot reach is skipped, as -1 is.
    op : {"max", "min", "sum", "mean"}
    out, out_dtype
        As in `gemm`.

    Returns
    -------
    array
        In the dtype that a mean of dy has if `op` is "mean", and otherwise in that of a sum.

    Examples
    --------
    >>> import ckarray as ck
    >>> _, indices = ck.pool([1.0, 9.0, 2.0], 2, stride=1, return_indices=True)
    >>> ck.pool_bwd([1.0, 1.0], 2, stride=1, input_shape=(3,), indices=indices)
    array([0., 2., 0.])
    """
    options = {
        "window": window,
        # A plan may be called without the out that gave its shape.
        "input_shape": getattr(out, "shape", None) if input_shape is None else input_shape,
        "op": op,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
        "axes": axes,
        "layout": layout,
        "boundary": boundary,
        "count_include_pad": count_include_pad,
        "out_dtype": out_dtype,
    }
    return Request(
        _describe_gradient,
        {"dy": dy} | ({} if indices is None else {"indices": indices}),
        options,
        out,
        own_dtypes=True,
    )


def _describe_gradient(
    call: Call, input_shape: Any, op: Any, count_include_pad: Any, out_dtype: Any, **placement: Any
) -> Description:
    dy, *indices = call.operands
    op = geometry.word("op", op, ("max", "min", "sum", "mean"))
    if op in EXTREMES and not indices:
        raise TypeError(f"op={op!r} needs indices, which pool gives with return_indices=True")
    for given in indices:
        if op not in EXTREMES:
            raise ValueError(f"indices need op to be 'max' or 'min', not {op!r}")
        if given.dtype != dtypes.INT64:
            raise TypeError(f"indices must be int64, as pool gives them, not {given.dtype}")
        if given.shape != dy.shape:
            raise ValueError(f"indices has shape {given.shape}, but dy has shape {dy.shape}")
    if input_shape is None:
        raise TypeError("input_shape must be given, or else out: a stride leaves x's lengths open")
    lengths = input_shape if geometry.is_sequence(input_shape) else [input_shape]
    shape = tuple(geometry.integer("input_shape", length, 0) for length in lengths)
    if len(shape) != dy.ndim:
        raise ValueError(f"input_shape must be the whole shape of x, with as many axes as dy's {dy.shape}, not {shape}")
    windows = _windows(shape, **placement)
    if dy.shape != (pooled := _pooled_shape(shape, windows)):
        raise ValueError(f"dy has shape {dy.shape}, but pooling an input_shape of {shape} gives shape {pooled}")

    accumulator, natural = dtypes_of("mean" if op == "mean" else "sum", dy.dtype)
    asked = call.asked_dtype(out_dtype, natural)
    dx = call.destination(shape, natural if asked is None else asked)
    order, index_strides = _pooled_last(shape, windows)
    problem = Unpooling(
        x=dy.arranged(order),
        out=dx.arranged(order),
        indices=indices[0].arranged(order) if indices else None,
        index_strides=index_strides,
        windows=tuple(windows.values()),
        op=op,
        accumulator=dtypes.in_double(accumulator, dx.dtype),
        count_include_pad=geometry.flag("count_include_pad", count_include_pad),
    )
    return Description(problem, (dx,))


def _pooled_shape(shape: Shape, windows: dict[int, Window]) -> Shape:
    return tuple(windows[axis].outputs if axis in windows else length for axis, length in enumerate(shape))


def _pooled_last(shape: Shape, windows: dict[int, Window]) -> tuple[list[int], Shape]:
    """The axes with the pooled ones last, and what a step along each adds to an index."""
    order = [*(axis for axis in range(len(shape)) if axis not in windows), *windows]
    return order, tuple(contiguous_strides(shape, 1)[axis] for axis in order)


def _windows(
    shape: Shape,
    window: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    axes: Any,
    layout: Any,
    boundary: Any,
) -> dict[int, Window]:
    """The window of each pooled axis."""
    if isinstance(window, PoolParam):
        refuse_beside("PoolParam", stride=(stride, None), padding=(padding, 0), dilation=(dilation, 1))
        pairs = (window.left_pads, window.right_pads)
        window, stride, dilation = window.window_lengths, window.strides, window.dilations
    else:
        pairs = None
    pooled = _pooled_axes(shape, window, axes, layout)
    rank, lengths = len(pooled), tuple(shape[axis] for axis in pooled)
    taps = geometry.per_axis("window", window, rank, 1)
    strides = taps if stride is None else geometry.per_axis("stride", stride, rank, 1)
    dilations = geometry.per_axis("dilation", dilation, rank, 1)
    spans = geometry.spans(taps, dilations)
    if pairs:
        left, right = (geometry.per_axis("the PoolParam's pads", pads, rank, 0) for pads in pairs)
    else:
        left, right = geometry.pads(padding, lengths, spans, strides)
    if axes is None and layout is None and 1 in taps and not pairs:
        _refuse_scalars(taps, stride, padding)

    # An empty axis that is not really pooled stays empty, so it is set aside before the windows are fitted.
    pools = [(count, step, a, b) != (1, 1, 0, 0) for count, step, a, b in zip(taps, strides, left, right, strict=True)]
    if axes is not None or layout is not None:
        geometry.check_rank("the pooling", rank)
    elif sum(pools) > geometry.MAX_RANK:
        raise ValueError(
            f"window {window!r} pools {sum(pools)} axes of x, of shape {shape}, and the limit is {geometry.MAX_RANK}; "
            "name them with axes or layout, or give the others a window of 1"
        )
    pools[-1] |= not any(pools)
    fitted = tuple(length if is_pooled else max(length, 1) for length, is_pooled in zip(lengths, pools, strict=True))
    outputs = geometry.output_lengths(
        "window", fitted, spans, strides, left, right, geometry.flag("ceil_mode", ceil_mode)
    )
    windows = make_windows(fitted, taps, outputs, strides, dilations, left, right, boundary)
    return {axis: found for axis, found, is_pooled in zip(pooled, windows, pools, strict=True) if is_pooled}


def _refuse_scalars(taps: Shape, stride: Any, padding: Any) -> None:
    """An axis of window 1 is probably a batch or the channels, which a scalar was not meant for."""
    for name, value, harmless in (("stride", stride, (None, 1)), ("padding", padding, (0, *geometry.PADDING_WORDS))):
        if not geometry.is_sequence(value) and value not in harmless:
            meant = tuple(value if count > 1 or max(taps) == 1 else int(name == "stride") for count in taps)
            raise ValueError(f"{name}={value} would change an axis whose window is 1; give it per axis, as in {meant}")


def _pooled_axes(shape: Shape, window: Any, axes: Any, layout: Any) -> Shape:
    ndim = len(shape)
    if not ndim:
        raise ValueError("x must have at least one axis to pool, but has shape ()")
    if axes is not None and layout is not None:
        raise TypeError(f"axes={axes!r} and layout={layout!r} both name the pooled axes; give one")
    if axes is not None:
        return ascending_axes(shape, axes)
    if layout is None:
        return tuple(range(ndim))
    last = geometry.word("layout", layout, layouts.NAMED) == "channels_last"
    if ndim == 3 and not geometry.is_sequence(window):
        raise ValueError(
            f"x has shape {shape}, which could be a batch of signals or one image; "
            f"give window per axis, as ({window},) or ({window}, {window})"
        )
    rank = len(window) if geometry.is_sequence(window) else max(ndim - 2, 1)
    if not rank or ndim - rank not in (1, 2):
        raise ValueError(
            f"x has shape {shape}, but window {window!r} in layout {layout!r} needs {rank + 1} or {rank + 2} axes"
        )
    return tuple(range(ndim - rank - last, ndim - last))
