"""Network layers of each kind, in both layouts and all three directions."""

import numpy as np

import ckarray as ck

from . import gpu
from .timing import median_seconds

# Each function, and the methods of a ConvParam that give its operands' shapes.
DIRECTIONS = {
    "fwd": (ck.grouped_conv, ck.ConvParam.input_shape, ck.ConvParam.weight_shape),
    "bwd_data": (ck.grouped_conv_bwd_data, ck.ConvParam.output_shape, ck.ConvParam.weight_shape),
    "bwd_weight": (ck.grouped_conv_bwd_weight, ck.ConvParam.input_shape, ck.ConvParam.output_shape),
}


def layer(dtype, images, groups, channels, filters, size, taps, stride=1):
    return dtype, ck.ConvParam(groups, images, filters, channels, taps, size, stride, 1, taps // 2, taps // 2)


LAYERS = {
    "7x7 stem": layer("float16", 128, 1, 3, 64, (224, 224), 7, stride=2),
    "1x1": layer("float16", 64, 1, 64, 256, (56, 56), 1),
    "3x3, 64 channels": layer("float16", 128, 1, 64, 64, (56, 56), 3),
    "3x3, 256 channels": layer("bfloat16", 128, 1, 256, 256, (14, 14), 3),
    "3x3, stride 2": layer("float16", 128, 1, 128, 128, (56, 56), 3, stride=2),
    "float32 3x3x3": layer("float32", 1, 1, 32, 32, (64, 64, 64), 3),
    "float64 3x3": layer("float64", 32, 1, 64, 64, (56, 56), 3),
    "complex128 3x3x3": layer("complex128", 1, 1, 16, 16, (48, 48, 48), 3),
    "groups of 4": layer("float16", 128, 32, 4, 4, (56, 56), 3),
    "groups of 24": layer("float16", 128, 14, 24, 24, (28, 28), 3),
    "groups of 16, 1-D": layer("bfloat16", 8, 8, 16, 16, (20000,), 7),
    "float32 groups of 4": layer("float32", 64, 32, 4, 4, (56, 56), 3),
    "float64 groups of 8": layer("float64", 8, 8, 8, 8, (128, 128), 5),
    "depthwise 3x3": layer("float16", 128, 144, 1, 1, (56, 56), 3),
    "depthwise 3x3, stride 2": layer("float16", 128, 96, 1, 1, (112, 112), 3, stride=2),
    "depthwise 7x7": layer("bfloat16", 128, 96, 1, 1, (56, 56), 7),
    "depthwise 31x31": layer("float16", 32, 128, 1, 1, (56, 56), 31),
    "depthwise 5x5, odd sizes": layer("float32", 128, 3, 1, 2, (225, 225), 5),
    "depthwise 3x3x3": layer("float64", 2, 32, 1, 1, (64, 64, 64), 3),
}


def call_of(name, direction, layout="channels_last", **options):
    (dtype, param), (function, *shapes) = LAYERS[name], DIRECTIONS[direction]
    operands = [gpu.random(shape(param, layout), dtype) for shape in shapes]
    return lambda: function(*operands, param, layout=layout, **options)


class Layer:
    param_names = ("layer", "layout", "direction")
    params = (list(LAYERS), ["channels_last", "channels_first"], list(DIRECTIONS))

    def setup(self, name, layout, direction):
        self.call = call_of(name, direction, layout)

    @gpu.unit("TFLOP/s")
    def track_rate(self, name, *_):
        dtype, param = LAYERS[name]
        return param.flops * (4 if np.dtype(dtype).kind == "c" else 1) / gpu.seconds(self.call) / 1e12

    @gpu.unit("GB/s")
    def track_bandwidth(self, name, *_):
        dtype, param = LAYERS[name]
        return param.total_bytes(dtype) / gpu.seconds(self.call) / 1e9


class Boundary:
    param_names = ("layer", "direction")
    params = (["3x3, 256 channels", "groups of 4", "depthwise 7x7"], list(DIRECTIONS))

    def setup(self, name, direction):
        self.calls = {boundary: call_of(name, direction, boundary=boundary) for boundary in ("constant", "reflect")}

    @gpu.unit("times the time with zero padding")
    def track_reflect(self, *_):
        times = median_seconds(self.calls)
        return times["reflect"] / times["constant"]
