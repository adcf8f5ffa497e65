"""A GPU whose work goes to PyTorch's current stream, with workspace from PyTorch's allocator."""

from types import SimpleNamespace
from typing import Any

import torch

from .._runtime.device import Device
from .._runtime.foreign import torch_stream
from .._runtime.gpu import Gpu


class TorchGpu(Gpu):
    @staticmethod
    def _current_stream(device_id: int) -> Any:
        return SimpleNamespace(ptr=torch_stream(device_id))

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    is_capturing_here = Device.is_capturing_here  # PyTorch tells that sooner than it names its stream

    def workspace(self, nbytes: int) -> tuple[Any, int]:
        """During a capture it comes from the graph's own pool, so nothing need keep it."""
        memory = torch.empty(nbytes, dtype=torch.uint8, device=self._id)
        return memory, memory.data_ptr()
