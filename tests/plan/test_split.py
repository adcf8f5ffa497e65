"""The reducer of split sums, where several threads share a vector's splits."""

import numpy as np
import pytest

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._plan.general import General
from tests.support import check, random
from tests.support.families import forced, schedule


@pytest.mark.parametrize(("splits", "columns", "threads"), [(21, 7, 128), (70, 2, 256), (530, 1, 512)])
def test_many_splits_of_a_small_result(device, splits, columns, threads):
    a, b = random((19, 32 * splits), "int32"), random((32 * splits, columns), "int32")
    options = {"k_batch": splits, "ds": [random((19, columns), "int32")], "epilogue": ep.add}
    assert schedule(ck.gemm, a, b, config=_general(a, b, **options), **options).steps[-1].threads == threads
    check(device, forced(ck.gemm, General), a, b, **options)


def _general(a, b, **options):
    return next(config for config in schedule(ck.gemm, a, b, **options).candidates if isinstance(config, General))


def test_the_weight_gradient_of_one_small_image_may_be_split():
    x = np.empty((1, 100, 100, 64), "int8")
    fits = schedule(ck.grouped_conv_bwd_weight, x, x, weight_shape=(64, 3, 3, 64), padding=1).fits
    assert any(fit.splits > 1 for fit in fits if isinstance(fit.config, General))
