"""SciPy's `LinearOperator` converts a vector before we see it, which drops a mask and computes a dask array whole."""

from collections.abc import Callable
from typing import Any

from scipy.sparse.linalg import LinearOperator

from .intake import check_contents


def _checked(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def call(self: Any, x: Any) -> Any:
        check_contents("x", x)
        return method(self, x)

    return call


class CheckedOperator(LinearOperator):  # type: ignore[misc]
    """`operator`, but it refuses such vectors first."""

    def __init__(self, operator: Any) -> None:
        super().__init__(operator.dtype, operator.shape)
        self._operator = operator

    dot, matvec, matmat = map(_checked, (LinearOperator.dot, LinearOperator.matvec, LinearOperator.matmat))
    __rmul__, rmatvec, rmatmat = map(
        _checked, (LinearOperator.__rmul__, LinearOperator.rmatvec, LinearOperator.rmatmat)
    )

    def _matmat(self, x: Any) -> Any:
        return self._operator.matmat(x)

    def _adjoint(self) -> "CheckedOperator":
        return CheckedOperator(self._operator.H)

    def _transpose(self) -> "CheckedOperator":
        return CheckedOperator(self._operator.T)
