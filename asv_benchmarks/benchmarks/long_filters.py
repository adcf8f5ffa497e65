"""Long filters by FFT, beside `cupyx.scipy.signal`."""

from functools import partial

import ckarray as ck

from .timing import _AgainstPeer, has_gpu, median_seconds, random

# The shapes of x and w, and their dtype. Axes along which w has length 1 are batches.
CALLS = {
    "801 taps on 32 channels": ((32, 1_500_000), (1, 801), "float32"),
    "801 taps on 32 interleaved channels": ((1_500_000, 32), (801, 1), "float32"),
    "4001 taps": ((50_000_000,), (4001,), "float32"),
    "801 taps in float64": ((30_000_000,), (801,), "float64"),
    "801 taps in complex64": ((30_000_000,), (801,), "complex64"),
    "41x41": ((6000, 6000), (41, 41), "float32"),
    "81x81": ((6000, 6000), (81, 81), "float32"),
    "27x27x27": ((160, 480, 480), (27, 27, 27), "float32"),
}


def seconds(x_shape, w_shape, dtype):
    from cupyx.scipy import signal

    x, w = random(x_shape, dtype), random(w_shape, dtype)
    axes = tuple(axis for axis, taps in enumerate(w_shape) if taps > 1)  # cupyx takes no list
    peer = signal.oaconvolve if len(axes) == 1 else signal.fftconvolve
    ours = partial(ck.convolve, x, w, "same", axes=axes, method="fft")
    return tuple(median_seconds({"ckarray": ours, "cupyx": partial(peer, x, w, "same", axes=axes)}, 6).values())


class LongFilter(_AgainstPeer):
    params = ([*CALLS],)

    def setup_cache(self):
        return {name: seconds(*call) for name, call in CALLS.items()} if has_gpu() else {}

    setup_cache.timeout = 600
