"""Resampling by `up` and `stride`, beside cupyx's `upfirdn` and a copy of as many bytes."""

from functools import partial

import ckarray as ck

from .timing import _Timed, has_gpu, load_cupy, median_seconds, random

# The shape and dtype of x, the taps, up and down.
SIGNALS = {
    "160/147": ((32, 1_500_000), "float32", 3201, 160, 147),
    "160/441": ((32, 1_500_000), "float32", 8821, 160, 441),
    "up 4": ((8, 1_500_000), "float32", 121, 4, 1),
    "down 12, complex64": ((32, 1_500_000), "complex64", 121, 1, 12),
    "3/2, short signals": ((100_000, 300), "float32", 61, 3, 2),
}


def measure(shape, dtype, taps, up, down):
    from cupyx.scipy.signal import upfirdn

    x, w = random(shape, dtype), random((taps,), "float32")
    ours = partial(ck.convolve, x, w, axes=-1, up=up, stride=down)
    source, target = load_cupy().empty((2, (x.nbytes + ours().nbytes) // 8), "float32")
    copy = partial(load_cupy().copyto, target, source)
    return median_seconds({"ckarray": ours, "cupyx": partial(upfirdn, w, x, up, down), "copy": copy}, 10)


class Resampling(_Timed):
    param_names = ("ratio", "contender")
    params = ([*SIGNALS], ["ckarray", "cupyx", "copy"])

    def setup_cache(self):
        return {name: measure(*signal) for name, signal in SIGNALS.items()} if has_gpu() else {}

    setup_cache.timeout = 600
