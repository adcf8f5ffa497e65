"""The depthwise weight gradient against a copy that moves as many bytes."""

import ckarray as ck

from . import gpu
from .timing import median_seconds


def _layer(groups, images, size, taps, stride=1):
    return ck.ConvParam(groups, images, 1, 1, taps, size, stride, left_pads=taps // 2, right_pads=taps // 2)


LAYERS = {
    "3x3": (_layer(128, 32, (112, 112), 3), "float16"),
    "5x5, stride 2": (_layer(96, 32, (111, 113), 5, stride=2), "float32"),
    "7x7": (_layer(192, 128, (28, 28), 7), "bfloat16"),
    "31x31": (_layer(128, 32, (32, 32), 31), "float16"),
    "3x3x3": (_layer(32, 2, (64, 64, 64), 3), "float64"),
}


class DepthwiseGradient:
    param_names = ("layer", "layout")
    params = (list(LAYERS), ["channels_last", "channels_first"])

    def setup(self, layer, layout):
        self.param, dtype = LAYERS[layer]
        self.x, self.dy = (gpu.random(of(layout), dtype) for of in (self.param.input_shape, self.param.output_shape))
        self.source = gpu.random(((self.x.size + self.dy.size) // 2,), dtype)

    @gpu.unit("times a copy's time")
    def track_against_copy(self, _, layout):
        times = median_seconds(
            {
                "copy": self.source.copy,
                "gradient": lambda: ck.grouped_conv_bwd_weight(self.x, self.dy, self.param, layout=layout),
            }
        )
        return times["gradient"] / times["copy"]
