"""Runs the real kernel sources on the CPU, with each GPU thread as a fiber.

`include/` is compiled into every kernel and stands in for `arch/cuda.cuh` and `arch/hopper.cuh`. For AMD it stands in
only for the compiler's builtins. It calls the software models in `models/`, which are built once. The models do
asynchronous work as late as the hardware may, and poison what is not ready, so a missing wait gives wrong values. What
would hang or corrupt a GPU raises `KernelFault`.
"""

from .device import EmulatedDevice, KernelFault
from .memory import EmulatedArray

__all__ = ["EmulatedArray", "EmulatedDevice", "KernelFault"]
