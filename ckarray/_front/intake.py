"""Brings whatever users pass as arrays to arrays of one home."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._problem import dtypes
from .homes import HOMES, HOST, Home, as_cupy

_DLPACK_GPUS = (2, 10, 13)  # CUDA, ROCm and CUDA managed memory
# Neither NumPy nor CuPy takes all of these from PyTorch, so they come as integers.
_TENSOR_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _shared(value: Any) -> Any:
    if hasattr(value, "__dlpack_device__"):
        on_gpu = value.__dlpack_device__()[0] in _DLPACK_GPUS
    else:
        on_gpu = hasattr(value, "__cuda_array_interface__")
    return as_cupy(value) if on_gpu else np.asarray(value)


def _from_tensor(tensor: Any) -> Any:
    # DLPack would hand over a negated view's memory with no word of its sign.
    for is_pending, state, cure in (
        (tensor.requires_grad, "requires grad, and ckarray records none", "detach"),
        (tensor.is_conj(), "is a conjugated view", "resolve_conj"),
        (tensor.is_neg(), "is a negated view", "resolve_neg"),
    ):
        if is_pending:
            raise TypeError(f"it {state}; call its {cure}() first")
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in _TENSOR_CARRIERS:
        return _shared(tensor)
    return _shared(tensor.view(getattr(sys.modules["torch"], _TENSOR_CARRIERS[name]))).view(
        dtypes.supported("it", name)
    )


def as_array(name: str, value: Any) -> Any:
    """The array that shares `value`'s memory, or `None` for a list or a scalar, which has no home yet."""
    if type(value) in HOMES:
        return value
    if _is_instance(value, "numpy.ma", "MaskedArray"):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(value)")
    if isinstance(value, (list, tuple, range, int, float, complex, np.generic)):
        return None
    convert = _from_tensor if _is_instance(value, "torch", "Tensor") else _shared
    try:
        array = convert(value)
    except (BufferError, TypeError, ValueError) as error:
        raise TypeError(f"{name}, a {type(value).__name__}, cannot be used in place: {error}") from error
    if array.dtype.kind in "OSU" and not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be an array or a list of numbers, not {type(value).__name__}")
    return array


def _from_list(name: str, value: Any, other: np.dtype | None) -> np.ndarray:
    """A list takes the other operand's dtype, if that is of its kind or a wider one and holds its range."""
    try:
        array = np.array(value)
    except ValueError:
        raise ValueError(f"{name} must be a list whose rows have one length") from None
    except TypeError:
        raise TypeError(f"{name} must be one array, or a list of numbers; stack a list of GPU arrays first") from None
    own = dtypes.supported(name, array.dtype)
    if other is None or not dtypes.is_supported(other) or (array.size and dtypes.kind(other) < dtypes.kind(own)):
        return array
    if other != dtypes.BOOL:
        limits = dtypes.limits(other)
        parts = np.stack([array.real, array.imag])
        finite = parts[np.isfinite(parts)]
        if other.name == "float8_e4m3fn" and np.isinf(parts).any():  # it has no infinity
            return array
        if finite.size and not (int(limits.min) <= finite.min().item() and finite.max().item() <= int(limits.max)):
            return array
    return array.astype(other)


def _check_writable(given: Any, array: Any) -> None:
    if _is_instance(given, "jax", "Array"):
        raise ValueError("out must be writable, but a JAX array never is; pass the result to jax.numpy.from_dlpack")
    if _is_instance(given, "torch", "Tensor"):
        return
    if array is None or (isinstance(array, np.ndarray) and not isinstance(given, np.ndarray) and array.flags.owndata):
        raise TypeError(f"out must be a NumPy or GPU array, not {type(given).__name__}")
    if given is not array and getattr(given, "__cuda_array_interface__", {"data": (0, False)})["data"][1]:
        raise ValueError(f"out must be writable, but this {type(given).__name__} is read-only")


def take(names: Sequence[str], values: Sequence[Any], operands: int) -> tuple[Home, list[Any]]:
    """The call's home, and `values` as arrays of it. The first `operands` of them are the operands."""
    arrays = [as_array(name, value) for name, value in zip(names, values, strict=True)]
    if names[-1] == "out":
        _check_writable(values[-1], arrays[-1])
    homes = {name: HOMES[type(array)](array) for name, array in zip(names, arrays, strict=True) if array is not None}
    first, home = next(((name, home) for name, home in homes.items() if home is not HOST), ("", HOST))
    for name, other in homes.items():
        if other is not home:
            raise TypeError(
                f"{name} is on {other.name}, but {first} is on {home.name}; "
                f"move it with cupy.asarray({name}), while {home.name} is the current device"
            )
    typed = next((array.dtype for array in arrays[:operands] if array is not None), None)
    if typed is not None and not typed.isnative:
        typed = typed.newbyteorder()
    with home.current():
        for place, array in enumerate(arrays):
            if array is None:
                if home.is_capturing():
                    raise TypeError(
                        f"{names[place]} is a list or a number, whose upload a CUDA graph cannot record; "
                        "make it an array with cupy.asarray before the capture, and keep that alive"
                    )
                arrays[place] = home.upload(
                    _from_list(names[place], values[place], typed if place < operands else None)
                )
    return home, arrays
