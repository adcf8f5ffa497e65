"""Other libraries' GPU arrays as CuPy's, and the order between their streams and CuPy's current one."""

import sys
from types import SimpleNamespace
from typing import Any

try:
    import cupy as cupy
except ImportError as missing:
    raise ImportError("ckarray needs CuPy to run on GPU arrays; `ckarray info` says how to get it") from missing


def adopt(array: Any) -> Any:
    """A CuPy array on the same memory. Its device's current stream waits for the producer, and the host does not."""
    if isinstance(array, cupy.ndarray):
        return array
    if torch := _torch_of(array):
        # Its `__dlpack__` refuses CuPy's per-thread default stream, and any device but PyTorch's current one.
        with cupy.cuda.Device(array.device.index):
            _order(_stream_of(array), cupy.cuda.get_current_stream().ptr)
            return cupy.from_dlpack(torch.utils.dlpack.to_dlpack(array))
    if hasattr(array, "__dlpack__"):
        return cupy.from_dlpack(array)
    interface = array.__cuda_array_interface__
    address = interface["data"][0]
    # From any other device, CuPy would copy it; and told of the stream, it would make the host wait.
    with cupy.cuda.Device(cupy.cuda.runtime.pointerGetAttributes(address).device if address else None):
        _order(_stream_of(array), cupy.cuda.get_current_stream().ptr)
        return cupy.asarray(SimpleNamespace(__cuda_array_interface__=interface | {"stream": None}, owner=array))


def hand_back(out: Any) -> None:
    """Has the stream of `out`'s own library wait for what the current stream writes there."""
    _order(cupy.cuda.get_current_stream().ptr, _stream_of(out))


def _torch_of(array: Any) -> Any:
    """The module, if this is a tensor."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(array, torch.Tensor) else None


def _stream_of(array: Any) -> int:
    """The default stream, unless the array tells of another. Numba names none when it is on that one."""
    if torch := _torch_of(array):
        return torch.cuda.current_stream(array.device).cuda_stream
    return getattr(array, "__cuda_array_interface__", {}).get("stream") or 0


def _order(first: int, then: int) -> None:
    # A graph may not depend on a stream outside it.
    if first != then and not cupy.cuda.get_current_stream().is_capturing():
        event = cupy.cuda.Event(disable_timing=True)
        cupy.cuda.runtime.eventRecord(event.ptr, first)
        cupy.cuda.runtime.streamWaitEvent(then, event.ptr)
