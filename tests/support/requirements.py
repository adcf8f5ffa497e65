"""The versions that pyproject.toml allows. As a script it prints the lowest, for `make test-lowest`."""

import tomllib
from pathlib import Path

_PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
_EXTRAS = _PROJECT["optional-dependencies"]


def pinned_nvrtc() -> str:
    """As `compiler.version` names it."""
    (pin,) = (each for each in _EXTRAS["compile"] if each.startswith("nvidia-cuda-nvrtc=="))
    return f"NVRTC {pin.partition('==')[2].rpartition('.')[0]}"


def lowest() -> list[str]:
    """Of the CPU path, dask and the oldest compiler. CuPy is left out, since it needs a card."""
    allowed = _PROJECT["dependencies"] + _EXTRAS["dask"] + _EXTRAS["cuda12"]
    return [each.partition(",")[0].replace(">=", "==") for each in allowed if not each.startswith("cupy")]


if __name__ == "__main__":
    print(*lowest(), sep="\n")
