"""How the compiler and the driver fail."""

from typing import Any


class UnsupportedCardError(RuntimeError):
    """The compiler cannot build anything that this card runs."""


def checked(result: tuple[Any, ...]) -> Any:
    """A call of `cuda-bindings` returns its status, then any value."""
    if result[0]:
        raise RuntimeError(f"a CUDA call failed with {result[0].name}")
    return result[-1]
