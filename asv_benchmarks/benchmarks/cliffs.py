"""An awkward call's time over that of an ordinary neighbour with the same work."""

from functools import partial

import ckarray as ck

from .timing import has_gpu, look_up, median_seconds, random, unit


def with_gaps(x):
    x = x.copy()
    x.ravel()[::101] = float("nan")
    return x


def gaps_in_a_product():
    a = random((2560, 2560), "float32")
    return partial(ck.gemm, with_gaps(a), a), partial(ck.gemm, a, a)


def gaps_in_narrow_groups():
    x, layer = random((32, 56, 56, 128)), partial(ck.grouped_conv, w=random((128, 3, 3, 4)), padding=1, groups=32)
    return partial(layer, with_gaps(x)), partial(layer, x)


def mixed_dtypes():
    a = random((4096, 4096))
    return partial(ck.gemm, a, a.astype("int8")), partial(ck.gemm, a, a)


def filter_first():
    signal, taps = random((1 << 22,), "float32"), random((9,), "float32")
    return partial(ck.convolve, taps, signal), partial(ck.convolve, signal, taps)


def strided_window():
    mean = partial(ck.pool, random((1 << 23,), "float32"), 2001, op="mean")
    return partial(mean, stride=3), partial(mean, stride=1)


PAIRS = {
    pair.__name__.replace("_", " "): pair
    for pair in (gaps_in_a_product, gaps_in_narrow_groups, mixed_dtypes, filter_first, strided_window)
}


def ratio(awkward, ordinary):
    seconds = median_seconds({"awkward": awkward, "ordinary": ordinary}, 6)
    return seconds["awkward"] / seconds["ordinary"]


class Cliff:
    param_names = ("call",)
    params = ([*PAIRS],)

    def setup_cache(self):
        return {name: ratio(*pair()) for name, pair in PAIRS.items()} if has_gpu() else {}

    setup_cache.timeout = 600

    def setup(self, ratios, name):
        self.ratio = look_up(ratios, name)

    @unit("times")
    def track_ratio(self, *_):
        return self.ratio
