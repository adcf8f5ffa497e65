"""What this machine has, what it lacks, and how to get it."""

import importlib.metadata
import platform
from dataclasses import dataclass
from typing import Any

from .. import __version__
from .._plan.target import H100
from .._runtime import cache, compiler
from .._runtime.device import Device
from .._runtime.driver import UnsupportedCardError

_INSTALL = (
    'in a checkout of ckarray, run `pip install ".[cuda13]"`, or ".[cuda12]" if nvidia-smi shows CUDA 12, '
    'or ".[rocm]" for an AMD card'
)
_DRIVER = "install the GPU's driver; NVIDIA's must be release 580 or later for the cuda13 extra, and 530 for cuda12"
_NO_DEVICE = "check nvidia-smi and CUDA_VISIBLE_DEVICES", "check rocminfo and HIP_VISIBLE_DEVICES"
_ROCM = "install ROCm 7, and put its lib folder on LD_LIBRARY_PATH"
_CHECK = (
    "ckarray's kernels have not been run on this architecture. `ckarray` checks three calls against SciPy in a few "
    "seconds; in a checkout, `make test` checks every kernel (see docs/hardware.md)"
)
_PACKAGES = ("numpy", "scipy", "ml-dtypes", "cupy", "cuda-bindings")


@dataclass(frozen=True)
class Machine:
    name: str = "CPU"
    gpu: Device | None = None
    missing: str | None = None  # why there is no `gpu`
    remedy: str | None = None
    arch: str = H100.arch  # the card's own, which says what compiler is wanted

    def __str__(self) -> str:
        if self.gpu:
            return f"Running on {self.name}."
        return f"Running on the CPU: {self.missing}." + " `ckarray info` says more." * bool(self.remedy)


def _first_line(error: Exception) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip("= ")), type(error).__name__)


def probe() -> Machine:
    """The current GPU, if kernels can run on it. A broken install fails in many ways, so any exception is caught."""
    try:
        import cupy
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        missing = "CuPy is not installed" if absent else f"CuPy does not load ({_first_line(error)})"
        return Machine(missing=f"no GPU can be used, as {missing}", remedy=_INSTALL)
    arch = "gfx" if cupy.cuda.runtime.is_hip else H100.arch
    try:
        device_id = cupy.cuda.runtime.getDevice()
        name = cupy.cuda.runtime.getDeviceProperties(device_id)["name"].decode()
    except Exception as error:
        if "NoDevice" in str(error):
            return Machine(missing="no GPU is visible", remedy=_NO_DEVICE[cupy.cuda.runtime.is_hip], arch=arch)
        if "Driver" in str(error):
            return Machine(missing="there is no GPU driver, or it is too old for this CuPy", remedy=_DRIVER, arch=arch)
        missing = f"CuPy reaches no GPU ({_first_line(error)})"
        return Machine(missing=missing, remedy=f"{_DRIVER}; then {_INSTALL}", arch=arch)

    from .._runtime.gpu import Gpu

    if not _compiler(arch):
        needed = "hipRTC" if cupy.cuda.runtime.is_hip else "cuda-bindings and NVRTC"
        return Machine(missing=f"kernels for the {name} need {needed}", remedy=_getting_compiler(arch), arch=arch)
    try:
        gpu = Gpu(device_id)
        compiler.options(gpu.arch)
    except (ValueError, UnsupportedCardError) as error:  # the first is about CKARRAY_PLAN_AS
        return Machine(missing=str(error), arch=arch)
    return Machine(name, gpu, arch=gpu.arch)


def _getting_compiler(arch: str) -> str:
    return _ROCM if arch.startswith("gfx") else _INSTALL


def _compiler(arch: str) -> str | None:
    try:
        return compiler.version(arch)
    except Exception:
        return None


def describe(machine: Machine) -> dict[str, Any]:
    """The facts of `ckarray info`."""
    # CuPy's distribution is named after its toolkit, as in cupy-cuda13x.
    installed = {(found.name or "").replace("_", "-"): found for found in importlib.metadata.distributions()}
    facts: dict[str, Any] = {"ckarray": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        names = [name for name in installed if f"{name}-".startswith(f"{package}-") and "stubs" not in name]
        versions = (installed[name].version + f" ({name})" * (name != package) for name in names)
        facts[package] = ", ".join(versions) or None
    facts |= {"compiler": _compiler(machine.arch), "cache": str(cache.cache_dir()), "device": machine.name}
    if machine.gpu:
        target = machine.gpu.target
        facts |= {
            "architecture": machine.arch,
            "planned_as": None if machine.arch.partition(":")[0] == target.arch else target.arch,
            "processors": target.sms,
            "lanes": target.lanes,
            "shared_bytes": target.shared_bytes,
            "untested": None if machine.arch == H100.arch else _CHECK,
        }
    get_compiler = _getting_compiler(machine.arch)
    remedies = [machine.remedy, None if facts["compiler"] or get_compiler in (machine.remedy or "") else get_compiler]
    return facts | {"no_gpu_because": machine.missing, "remedy": "; then ".join(filter(None, remedies)) or None}


def as_text(facts: dict[str, Any]) -> str:
    labels = {"no_gpu_because": "because", "remedy": "to use a GPU"}  # of the facts that are shown only if they hold
    labels |= {name: name.replace("_", " ") for name in ("planned_as", "shared_bytes", "untested")}
    return "\n".join(
        f"{labels.get(name, name):15}{'missing' if value is None else value}"
        for name, value in facts.items()
        if value is not None or name not in labels
    )
