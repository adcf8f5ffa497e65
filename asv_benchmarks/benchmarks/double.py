"""Convolutions in double precision, in each direction."""

import ckarray as ck

from . import gpu
from .timing import median_seconds

LAYERS = {
    "64 channels": (ck.ConvParam(1, 32, 64, 64, 3, (56, 56), left_pads=1, right_pads=1), "channels_last"),
    "16 channels, 3-D": (ck.ConvParam(1, 1, 16, 16, 3, (64, 64, 64), left_pads=1, right_pads=1), "channels_first"),
    "groups of 8": (ck.ConvParam(8, 8, 8, 8, 5, (128, 128), left_pads=2, right_pads=2), "channels_last"),
}


class DoubleConvolution:
    param_names = ("layer", "dtype", "direction")
    params = (list(LAYERS), ["float64", "complex128"], ["forward", "data", "weight"])

    def setup(self, layer, dtype, direction):
        param, layout = LAYERS[layer]
        shapes = param.input_shape(layout), param.weight_shape(layout), param.output_shape(layout)
        x, w, dy = (gpu.random(shape, dtype) for shape in shapes)
        function, *operands = {
            "forward": (ck.grouped_conv, x, w),
            "data": (ck.grouped_conv_bwd_data, dy, w),
            "weight": (ck.grouped_conv_bwd_weight, x, dy),
        }[direction]
        self.call = lambda: function(*operands, param, layout=layout)
        self.flops = param.flops * (4 if dtype == "complex128" else 1)

    @gpu.unit("TFLOP/s")
    def track_rate(self, *_):
        return self.flops / median_seconds({"ours": self.call})["ours"] / 1e12
