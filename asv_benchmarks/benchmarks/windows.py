"""Pooling under a footprint, and variances, on a 4096 x 4096 image."""

from functools import partial

import ckarray as ck

from .timing import _Timed, ball, has_gpu, median_seconds, random

CALLS = {
    **{
        f"mean, disk of radius {radius}": ("float32", {"op": "mean", "footprint": ball(radius, 2)})
        for radius in (3, 15)
    },
    **{
        f"std {taps}, {dtype}": (dtype, {"op": "std", "window": taps})
        for dtype in ("float32", "float64", "uint16")
        for taps in (7, 101)
    },
}


def seconds(dtype, options):
    call = partial(ck.pool, random((4096, 4096), dtype), stride=1, padding="same", boundary="reflect", **options)
    return median_seconds({"ours": call}, 6)["ours"]


class Windows(_Timed):
    param_names = ("call",)
    params = ([*CALLS],)

    def setup_cache(self):
        return {name: seconds(*call) for name, call in CALLS.items()} if has_gpu() else {}

    setup_cache.timeout = 600
