"""Dense convolutions on the tensor cores, in all three directions."""

import ckarray as ck

from . import gpu
from .timing import median_seconds

LAST, FIRST = "channels_last", "channels_first"
PADDED = {"left_pads": 1, "right_pads": 1}
LAYERS = {
    "3x3, 64 channels": (ck.ConvParam(1, 128, 64, 64, 3, (56, 56), **PADDED), "float16", LAST),
    "3x3, stride 2": (ck.ConvParam(1, 128, 128, 128, 3, (56, 56), strides=2, **PADDED), "float16", LAST),
    "3x3, channels first": (ck.ConvParam(1, 64, 128, 128, 3, (56, 56), **PADDED), "float16", FIRST),
    "1x1, channels first": (ck.ConvParam(1, 64, 256, 64, 1, (56, 56)), "float16", FIRST),
    "3x3x3, float32": (ck.ConvParam(1, 1, 32, 32, 3, (64, 64, 64), **PADDED), "float32", LAST),
}


class Dense:
    param_names = ("layer", "direction")
    params = (list(LAYERS), ["forward", "data", "weight"])

    def setup(self, layer, direction):
        self.param, dtype, self.layout = LAYERS[layer]
        shapes = (
            shape(self.layout) for shape in (self.param.input_shape, self.param.weight_shape, self.param.output_shape)
        )
        x, w, dy = (gpu.random(shape, dtype) for shape in shapes)
        self.function, *self.operands = {
            "forward": (ck.grouped_conv, x, w),
            "data": (ck.grouped_conv_bwd_data, dy, w),
            "weight": (ck.grouped_conv_bwd_weight, x, dy),
        }[direction]

    @gpu.unit("TFLOP/s")
    def track_rate(self, *_):
        times = median_seconds({"ours": lambda: self.function(*self.operands, self.param, layout=self.layout)})
        return self.param.flops / times["ours"] / 1e12
