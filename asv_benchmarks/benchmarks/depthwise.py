"""Depthwise layers against a copy of as many bytes, which is the least that they could take."""

import ckarray as ck

from . import gpu
from .timing import median_seconds


def _layer(groups, images, taps, lengths, stride=1):
    return ck.ConvParam(groups, images, 1, 1, taps, lengths, strides=stride, left_pads=taps // 2, right_pads=taps // 2)


LAYERS = {
    "1x1": _layer(192, 32, 1, (56, 56)),
    "3x3": _layer(144, 128, 3, (56, 56)),
    "3x3, stride 2": _layer(96, 128, 3, (112, 112), stride=2),
    "7x7": _layer(96, 128, 7, (56, 56)),
    "5x5, 3 channels of odd width": _layer(3, 128, 5, (225, 225)),
    "3x3x3": _layer(48, 2, 3, (64, 64, 64)),
}


class Depthwise:
    param_names = ("layer", "layout", "direction")
    params = (list(LAYERS), ["channels_last", "channels_first"], ["forward", "backward"])

    def setup(self, layer, layout, direction):
        param = LAYERS[layer]
        shapes = param.input_shape(layout), param.weight_shape(layout), param.output_shape(layout)
        x, w, dy = (gpu.random(shape, "float16") for shape in shapes)
        function, operand = (ck.grouped_conv, x) if direction == "forward" else (ck.grouped_conv_bwd_data, dy)
        self.call = lambda: function(operand, w, param, layout=layout)
        self.copied = gpu.random((x.size + dy.size) // 2)

    @gpu.unit("times a copy's time")
    def track_against_copy(self, *_):
        times = median_seconds({"copy": self.copied.copy, "ours": self.call})
        return times["ours"] / times["copy"]
