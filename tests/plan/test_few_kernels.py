"""A layer compiles few kernels, however many sizes go through it."""

import random

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan import search
from ckarray._plan.steps import Launch
from tests.support.families import schedule

FIRST, LAST = "channels_first", "channels_last"


def convolution(g, c, k, taps, dtype, layout, stride=1, function=ck.grouped_conv):
    def planned(images, lengths):
        param = ck.ConvParam(g, images, k, c, [taps] * 2, lengths, stride, 1, taps // 2, taps // 2)
        x, w, y = param.input_shape(layout), param.weight_shape(layout), param.output_shape(layout)
        shapes = {ck.grouped_conv: (x, w), ck.grouped_conv_bwd_data: (y, w), ck.grouped_conv_bwd_weight: (x, y)}
        return schedule(function, *(np.empty(shape, dtype) for shape in shapes[function]), param=param, layout=layout)

    return planned


def smoothing(images, lengths):
    x, w = np.empty((images, *lengths), "float32"), np.empty((5, 5), "float32")
    return schedule(ck.correlate, x, w, "same", axes=(1, 2), boundary="reflect")


def sliding_maximum(images, lengths):
    return schedule(ck.pool, np.empty((images, 4, *lengths), "float32"), 9, stride=1, padding=4, layout=FIRST)


LAYERS = {
    "dense": convolution(1, 64, 64, 3, "float16", LAST),
    "stem": convolution(1, 3, 64, 7, "float16", LAST, stride=2),
    "depthwise": convolution(64, 1, 1, 3, "float16", LAST),
    "planar depthwise": convolution(32, 1, 1, 3, "float32", FIRST),
    "depthwise gradient": convolution(64, 1, 1, 3, "float16", LAST, function=ck.grouped_conv_bwd_weight),
    "grouped gradient": convolution(32, 4, 4, 3, "float16", LAST, function=ck.grouped_conv_bwd_weight),
    "strided gradient": convolution(1, 32, 32, 3, "float64", LAST, stride=2, function=ck.grouped_conv_bwd_data),
    "filter": smoothing,
    "sliding pool": sliding_maximum,
}


def kernels_of(layer, count):
    rng, kernels = random.Random(0), set()
    for _ in range(count):
        steps = LAYERS[layer](round(2 ** rng.uniform(0, 6)), [rng.randint(16, 256), rng.randint(16, 256)]).steps
        kernels.update(step.kernel for step in steps if isinstance(step, Launch))
    return kernels


@pytest.mark.parametrize("layer", LAYERS)
def test_200_sizes_take_at_most_16_kernels(layer):
    assert len(kernels_of(layer, 200)) <= 16


def test_it_is_the_stand_ins_that_keep_them_few(monkeypatch):
    monkeypatch.setattr(search, "at_standard_sizes", lambda problem: ())
    monkeypatch.setattr(search, "_shortlist", search._shortlist.__wrapped__)
    assert len(kernels_of("sliding pool", 30)) > 16
