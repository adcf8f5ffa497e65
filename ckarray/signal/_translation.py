"""From a call's arguments to the recipe that runs it, which is made once and kept.

SciPy checks the arguments: the first call with them runs SciPy's own function on small stand-ins for its arrays. So the
errors and the result's dtype are SciPy's, and a translation meets only what SciPy accepts.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .._dropin.arrays import Taps, first_on_gpu, is_on_gpu, to_device
from .._dropin.names import theirs
from .._dropin.recipes import KEPT, Like, frozen, is_narrow_float, keep, on_host
from .._front import intake
from .._front.devices import DEVICE_OF, AnyDevice
from .._problem import dtypes

Recipe = Callable[..., Any]


def kept(make: Callable[..., Any], *arguments: Any) -> Any:
    """`make(*arguments)`, which is called once for equal arguments. One that is on the GPU is read back."""
    try:
        found = KEPT.get(key := (make, *map(frozen, arguments)))
    except TypeError:  # the arguments cannot be kept as they are
        return make(*arguments) if first_on_gpu(arguments) is None else kept(make, *on_host(arguments))
    if found is None:
        keep(key, found := make(*arguments))
    return found


def taps_on(device: AnyDevice, name: str, value: Any) -> Any:
    """An operand as an array on the device. One from the host is most often a filter, so its copy is kept."""
    if is_on_gpu(value):
        return value if type(value) in DEVICE_OF else to_device(name, value, device)
    array = intake.as_array(name, value)
    array = intake.from_list(name, value) if array is None else array
    return kept(Taps, array, dtypes.supported(name, array.dtype)).on(device)


def along(x: Any, axis: Any, length: int) -> Like:
    """x with that length along `axis`, if it has such an axis, and 1 along the others."""
    shape = [1] * x.ndim
    with contextlib.suppress(IndexError, TypeError):
        shape[axis] = length
    return Like(x.dtype, tuple(shape))


def rehearsed(name: str, *arguments: Any, takes_half: bool = True) -> Any:
    """SciPy's result where each `Like` is an array of ones. float32 stands in for the floats that it lacks."""

    def stand_in(like: Like) -> np.ndarray:
        is_lacking = is_narrow_float(like.dtype) and not (takes_half and like.dtype == dtypes.FLOAT16)
        return np.ones(like.shape, dtypes.FLOAT32 if is_lacking else like.dtype)

    with np.errstate(all="ignore"):
        return theirs("scipy", "signal", name)(*(stand_in(a) if type(a) is Like else a for a in arguments))


def floating(w: Any, result: np.dtype) -> Any:
    """Taps that make the sum a floating one, whatever the data's dtype."""
    if dtypes.kind(w.dtype) >= dtypes.REAL:
        return w
    with DEVICE_OF[type(w)](w).current():
        return w.astype(dtypes.arithmetic(dtypes.REAL, dtypes.is_wide(result)))
