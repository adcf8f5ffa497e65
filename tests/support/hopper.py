"""What the Hopper kernel's test files share."""

import numpy as np

import ckarray as ck
from ckarray._plan.hopper import Hopper
from tests.support import Form, laid_out, random
from tests.support.families import forced

GEMM, CONV = forced(ck.gemm, Hopper), forced(ck.grouped_conv, Hopper)


def operands(m, n, k, layout="NT", dtype="float16", batch=()):
    a = random((*batch, m, k), dtype) if layout[0] == "N" else random((*batch, k, m), dtype).mT
    b = random((*batch, k, n), dtype, 1) if layout[1] == "N" else random((*batch, n, k), dtype, 1).mT
    return laid_out_like(a), laid_out_like(b)


def laid_out_like(values):
    """Aligned, in the same order in memory."""
    return laid_out(values, Form(tuple(np.argsort(values.strides, kind="stable")[::-1].tolist()), (1,) * values.ndim))
