"""What the tiled kernel's test files share."""

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan.target import H100, Target
from ckarray._plan.tiled import Tiled
from ckarray._plan.tiled.engines import engines_for
from tests.support import check, laid_out, random
from tests.support.families import forced, problem_of, schedule

LAYOUTS = ["NN", "NT", "TN", "TT"]


def engine_of(dtype, target=H100):
    """For float32 and complex64, that of multiply-adds."""
    matrix = np.empty((1, 1), dtype)
    found = engines_for(problem_of(ck.gemm, matrix, matrix), target)
    return found[-1] if found else None


def operands(m, n, k, dtype, layout="NN"):
    forms = ["contiguous" if order == "N" else "transposed" for order in layout]
    return laid_out(random((m, k), dtype), forms[0]), laid_out(random((k, n), dtype, 1), forms[1])


LAST, FIRST = "channels_last", "channels_first"


def arrays(param, layout, dtype, form="contiguous"):
    shapes = param.input_shape(layout), param.weight_shape(layout), param.output_shape(layout)
    return [laid_out(random(shape, dtype, seed), form) for seed, shape in enumerate(shapes)]


A100, MI300 = Target.of("sm_80", 108), Target.of("gfx942", 304)


def on_matrix_units(target, function, *args, **options):
    found = schedule(function, *args, target=target, **options).candidates
    return [config for config in found if isinstance(config, Tiled) and config.tile.step_k > 1]


def check_matrix(card, function, *args, where=lambda config: True, **options):
    """By the best-scored config of the matrix engine that `where` accepts."""
    planning = {name: value for name, value in options.items() if name != "form"}
    if not (configs := on_matrix_units(card.target, function, *args, **planning)):
        assert card.target.arch != A100.arch
        pytest.skip(f"{card.target.arch} has no matrix instruction that pays here")
    config = next(filter(where, configs))
    return check(card, forced(function, Tiled, **vars(config)), *args, **options)
