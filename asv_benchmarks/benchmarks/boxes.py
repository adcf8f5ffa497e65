"""Box pools on rows of odd length: narrow types, strides, volumes and pixels."""

from functools import partial

import ckarray as ck

from .timing import _Timed, has_gpu, median_seconds, random

IMAGE, VOLUME = (6000, 6001), (160, 480, 481)
CALLS = {
    "uint8 max 5": (IMAGE, "uint8", {"window": 5, "stride": 1}),
    "float16 max 15": (IMAGE, "float16", {"window": 15, "stride": 1}),
    "float16 mean 11, stride 2": (IMAGE, "float16", {"op": "mean", "window": 11, "stride": 2}),
    "float32 max 23, stride 12": (IMAGE, "float32", {"window": 23, "stride": 12}),
    "float32 mean 15 of RGB": ((4096, 4097, 3), "float32", {"op": "mean", "window": 15, "stride": 1, "axes": (0, 1)}),
    "float32 max 9 of a volume": (VOLUME, "float32", {"window": 9, "stride": 1}),
    "float32 mean 9 of a volume, stride 2": (VOLUME, "float32", {"op": "mean", "window": 9, "stride": 2}),
    "float64 max 217 of signals, stride 109": ((76, 711347), "float64", {"window": 217, "stride": 109, "axes": 1}),
}


def seconds(shape, dtype, options):
    call = partial(ck.pool, random(shape, dtype), padding="same", boundary="reflect", **options)
    return median_seconds({"ours": call}, 6)["ours"]


class Boxes(_Timed):
    param_names = ("call",)
    params = ([*CALLS],)

    def setup_cache(self):
        return {name: seconds(*call) for name, call in CALLS.items()} if has_gpu() else {}

    setup_cache.timeout = 600
