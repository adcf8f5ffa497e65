"""Pooling and its gradient in each kernel's domain, against the bytes that they must move."""

import ckarray as ck

from . import gpu

LAST = {"layout": "channels_last"}
STEM = {"window": 3, "stride": 2, "padding": 1}
SLIDING = {"stride": 1, "padding": "same"}

POOLINGS = {
    "max 3x3": ((128, 112, 112, 64), "float16", STEM | LAST),
    "mean 2x2": ((128, 56, 56, 128), "float16", LAST | {"window": 2, "op": "mean"}),
    "global mean": ((128, 7, 7, 2048), "float16", LAST | {"window": 7, "op": "mean"}),
    "indices": ((128, 112, 112, 64), "float16", STEM | LAST | {"return_indices": True}),
    "channels first": ((128, 64, 112, 112), "float32", STEM | {"layout": "channels_first"}),
    "video": ((24, 1440, 2560, 3), "uint8", LAST | {"window": 2}),
    "volume": ((128, 1024, 1024), "uint16", {"window": 2}),
    "decimation": ((384, 300000), "float32", {"window": 50, "axes": 1}),
    "one window": ((10000, 10000), "float32", {"window": 10000}),
    "sliding volume": ((256, 512, 512), "float32", SLIDING | {"window": 5, "op": "mean"}),
    "sliding channels": ((64, 40, 40, 256), "float16", SLIDING | LAST | {"window": 13}),
    "long signal": ((1 << 26,), "float32", SLIDING | {"window": 10001}),
}
GRADIENTS = {
    "max": ((128, 112, 112, 64), "float16", STEM | LAST | {"op": "max"}),
    "mean": ((128, 128, 56, 56), "float32", STEM | {"layout": "channels_first", "op": "mean"}),
    "sliding mean": ((8192, 8192), "float32", SLIDING | {"window": 31, "op": "mean"}),
}


def gigabytes_a_second(inputs, call):
    results = call()
    arrays = (*inputs, *(results if isinstance(results, tuple) else (results,)))
    return sum(array.nbytes for array in arrays if array is not None) / gpu.seconds(call) / 1e9


class Pooling:
    param_names = ("case",)
    params = (list(POOLINGS),)

    def setup(self, case):
        shape, dtype, self.options = POOLINGS[case]
        self.x = abs(gpu.random(shape, "float32") * 40).astype(dtype)

    @gpu.unit("GB/s")
    def track_bandwidth(self, _):
        return gigabytes_a_second([self.x], lambda: ck.pool(self.x, **self.options))


class SlidingWindow:
    param_names = ("op", "window")
    params = (["max", "mean"], [11, 31, 101, 1001])

    def setup(self, *_):
        self.x = gpu.random((8192, 8192), "float32")

    @gpu.unit("microseconds")
    def track_time(self, op, window):
        return 1e6 * gpu.seconds(lambda: ck.pool(self.x, window, op=op, **SLIDING))


class Gradient:
    param_names = ("case",)
    params = (list(GRADIENTS),)

    def setup(self, case):
        self.shape, dtype, self.options = GRADIENTS[case]
        indexed = self.options["op"] == "max"
        pooled = ck.pool(gpu.random(self.shape, dtype), return_indices=indexed, **self.options)
        self.dy, self.indices = pooled if indexed else (pooled, None)

    @gpu.unit("GB/s")
    def track_bandwidth(self, _):
        def call():
            return ck.pool_bwd(self.dy, input_shape=self.shape, indices=self.indices, **self.options)

        return gigabytes_a_second([self.dy, self.indices], call)
