"""The weight gradient of narrow groups and narrow layers."""

import ckarray as ck

from . import gpu


def _same(groups, images, channels, filters, taps, size, stride=1):
    return ck.ConvParam(groups, images, filters, channels, taps, size, stride, 1, taps // 2, taps // 2)


LAYERS = {
    "32 groups of 4": (_same(32, 128, 4, 4, 3, (56, 56)), "float16"),
    "8 groups of 16, 1-D": (_same(8, 8, 16, 16, 7, (20000,)), "bfloat16"),
    "stem": (_same(1, 64, 3, 64, 7, (224, 224), 2), "float16"),
    "32 channels, 3-D": (_same(1, 1, 32, 32, 3, (64, 64, 64)), "float32"),
}


class NarrowGradient:
    param_names = ("layer", "layout")
    params = (list(LAYERS), ["channels_last", "channels_first"])

    def setup(self, layer, layout):
        self.param, dtype = LAYERS[layer]
        self.x, self.dy = (gpu.random(of(layout), dtype) for of in (self.param.input_shape, self.param.output_shape))

    @gpu.unit("seconds")
    def track_time(self, _, layout):
        return gpu.seconds(lambda: ck.grouped_conv_bwd_weight(self.x, self.dy, self.param, layout=layout))
