"""The CPU path: one case for each of its routes, and `convolve` against SciPy."""

import numpy as np
from scipy import ndimage, signal

import ckarray as ck

from .timing import best_seconds, unit


class Route:
    rounds, repeat = 1, (5, 10, 0.3)  # from 5 to 10 samples, as fit in so many seconds

    def setup(self):
        rng = np.random.default_rng(0)
        shapes = (1024, 1024), (4, 56, 56, 64), (64, 3, 3, 64)
        self.a, self.x, self.w = (rng.standard_normal(shape, np.float32) for shape in shapes)

    def time_gemm(self):
        ck.gemm(self.a, self.a)

    def time_conv(self):
        ck.grouped_conv(self.x, self.w, padding=1)

    def time_depthwise_conv(self):
        ck.grouped_conv(self.x, self.w[..., :1], padding=1, groups=64)

    def time_max_pool(self):
        ck.pool(self.x, 3, stride=2, padding=1, layout="channels_last")

    def time_max_pool_with_indices(self):
        ck.pool(self.x, 3, stride=2, padding=1, layout="channels_last", return_indices=True)

    def time_wide_sliding_mean(self):
        ck.pool(self.a, 101, op="mean", stride=1)


class AgainstScipy:
    """Each case is x's lengths, then the filter's length on every axis."""

    param_names = ("case", "dtype")
    params = (
        ["1000 by 9", "1000000 by 3", "100000 by 101", "64x64 by 3", "512x512 by 3", "512x512 by 31", "48x48x48 by 7"],
        ["float32", "float64", "complex64", "uint8"],
    )

    def setup(self, case, dtype):
        lengths, taps = case.split(" by ")
        shape, rng = [*map(int, lengths.split("x"))], np.random.default_rng(0)
        self.x, self.w = (rng.uniform(1, 100, each).astype(dtype) for each in (shape, [int(taps)] * len(shape)))

    @unit("times the better of scipy.signal's and scipy.ndimage's time")
    def track_auto(self, *_):
        x, w = self.x, self.w
        peers = [lambda: signal.convolve(x, w, "same")]
        if x.size * w.size < 2e7:  # past this ndimage takes long, and is never the better
            peers.append(lambda: ndimage.convolve(x, w, mode="constant"))
        return best_seconds(lambda: ck.convolve(x, w, "same", method="auto")) / min(map(best_seconds, peers))
