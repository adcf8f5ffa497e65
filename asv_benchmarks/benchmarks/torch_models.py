"""A training step of PyTorch models, converted and not. Each side counts in its faster memory format."""

import copy
import functools
import importlib.util

from .timing import _AgainstPeer, has_gpu, median_seconds


def volumes(nn):
    widths = [(1, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1)]
    down = [layer for c, k, stride in widths for layer in (nn.Conv3d(c, k, 3, stride, 1), nn.ReLU())]
    up = nn.ConvTranspose3d(64, 32, 2, 2), nn.Conv3d(32, 32, 3, 1, 1), nn.ReLU(), nn.Conv3d(32, 4, 1)
    return nn.Sequential(*down, *up)


def large_filters(nn):
    blocks = [(nn.Conv2d(96, 96, 13, padding=6, groups=96), nn.GELU(), nn.Conv2d(96, 96, 1)) for _ in range(4)]
    return nn.Sequential(*(layer for block in blocks for layer in block))


STEPS = {
    "3-D float32": (volumes, (2, 1, 96, 96, 96), "float32"),
    "3-D TF32": (volumes, (2, 1, 96, 96, 96), "tf32"),
    "3-D bfloat16": (volumes, (2, 1, 96, 96, 96), "bfloat16"),
    "3-D float64": (volumes, (1, 1, 64, 64, 64), "float64"),
    "13×13 depthwise float32": (large_filters, (32, 96, 64, 64), "float32"),
    "13×13 depthwise TF32": (large_filters, (32, 96, 64, 64), "tf32"),
    "13×13 depthwise bfloat16": (large_filters, (32, 96, 64, 64), "bfloat16"),
}


def step_seconds(make, shape, arithmetic):
    import torch

    from ckarray.torch import convert

    def step(model, x):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=arithmetic == "bfloat16"):
            y = model(x)
        y.float().square().mean().backward()

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, arithmetic == "tf32"
    stored = {"device": "cuda", "dtype": torch.float64 if arithmetic == "float64" else torch.float32}
    formats = torch.contiguous_format, torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    steps = {}
    for each in formats:
        model, x = make(torch.nn).to(**stored, memory_format=each), torch.randn(shape).to(**stored, memory_format=each)
        steps["converted", each] = functools.partial(step, convert(copy.deepcopy(model)), x)
        steps["plain", each] = functools.partial(step, model, x)
    seconds = median_seconds(steps, 4)
    return tuple(min(seconds[side, each] for each in formats) for side in ("converted", "plain"))


class TrainingStep(_AgainstPeer):
    params = ([*STEPS],)

    def setup_cache(self):
        can_run = has_gpu() and importlib.util.find_spec("torch")
        return {name: step_seconds(*step) for name, step in STEPS.items()} if can_run else {}

    setup_cache.timeout = 900
