"""The stencil kernel (cuda_src/kernels/stencil.cu), for a whole filter or for its pieces."""

from .config import Stencil
from .pieces import InPieces, PiecesFamily
from .whole import StencilFamily

__all__ = ["InPieces", "PiecesFamily", "Stencil", "StencilFamily"]
