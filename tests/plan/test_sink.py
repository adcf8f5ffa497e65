"""What the sink and the reductions can do that no public function asks of them yet, on problems built by hand."""

from dataclasses import replace

import numpy as np
import pytest

import ckarray as ck
from ckarray import reference
from ckarray._front import intake
from ckarray._plan.general import General
from ckarray._plan.pooling.compound import AsPooling, ByAxes, LongWindow
from ckarray._plan.pooling.direct import ThreadPerRun, ThreadPerWindow
from ckarray._plan.pooling.gradient import Gather
from ckarray._plan.pooling.group import GroupPerWindow
from ckarray._plan.pooling.sliding import Sliding
from ckarray._plan.sink import Sink
from ckarray._plan.steps import Schedule
from ckarray._plan.workspace import Workspace
from ckarray._problem.dtypes import FLOAT32, INT8, INT32, INT64
from ckarray._problem.program import Node, Program
from ckarray._problem.reductions import ROWS, Row
from ckarray._runtime.executable import Executable
from tests.support import Fenced, assert_equal, blank, laid_out, random
from tests.support.families import matching_fits, problem_of

LAST = {"layout": "channels_last"}
# Each: the family and its fields, x's shape, the window and the options. The last axis is the channels.
POOLS = {
    "thread": (ThreadPerWindow, {"width": 4}, (2, 9, 9, 8), (3, 3), {"stride": 2, "padding": 1}),
    "run": (ThreadPerRun, {"run": 4}, (2, 6, 24, 3), (2, 2), {}),
    "planar run": (ThreadPerRun, {"run": 4}, (2, 6, 26, 1), (2, 2), {}),
    "group": (GroupPerWindow, {"splits": 1}, (2, 12, 12, 4), (6, 6), {}),
    "splits": (GroupPerWindow, {"splits": 4, "group": 8}, (1, 256, 4), (128,), {}),
    "halo": (Sliding, {"channels": 1}, (2, 21, 38, 1), (4, 5), {"stride": 1, "padding": 2}),
    "channel tile": (Sliding, {"is_staged": False, "lanes": 2}, (2, 11, 9, 6), (4, 5), {"stride": 1, "padding": 2}),
    "by axes": (ByAxes, {}, (2, 9, 104, 2), (3, 97), {"stride": 1, "padding": 1}),
    "long": (LongWindow, {}, (2, 150, 4), (70,), {"stride": 1}),
}

# acc * number + d0 - d1
SCALE_AND_SHIFT = Program(
    (
        Node("acc", FLOAT32),
        Node("number", FLOAT32, (0,)),
        Node("array", FLOAT32, (0,)),
        Node("array", FLOAT32, (1,)),
        Node("multiply", FLOAT32, (0, 1)),
        Node("add", FLOAT32, (4, 2)),
        Node("subtract", FLOAT32, (5, 3)),
    )
)


def small_integers(shape, dtype="float32", seed=0):
    """Their sums are exact in any order, and most windows have ties."""
    return laid_out((random(shape, "int8", seed) // 16).astype(dtype), "contiguous")


def run(device, problem, family, fields, arrays, numbers=()):
    """`arrays` are in the order of their slots: NumPy inputs, and `Fenced` results."""
    arrays = [each.array if isinstance(each, Fenced) else device.put(each) for each in arrays]
    card, workspace = intake.take(["x"], arrays[:1])[0], Workspace()
    steps = matching_fits(problem, card.target, family, fields)[0].fit.steps(workspace)
    with card.current():
        Executable(Schedule(tuple(steps), workspace.nbytes), card).run(arrays, [*map(card.address, arrays)], numbers)


def with_epilogue(problem, shape, first_slot):
    """The problem, its ds (a whole array, and one value for each channel), and what they add to a result of `shape`."""
    whole, bias = small_integers(shape, seed=1), small_integers(shape[-1], "int8", seed=2)
    # The axes that are not pooled come first: the images, then the channels.
    by_channel = replace(problem.out, slot=first_slot + 1, dtype=INT8, strides=(0, 1, *[0] * len(problem.windows)))
    ds = replace(problem.out, slot=first_slot), by_channel
    return replace(problem, ds=ds, epilogue=SCALE_AND_SHIFT), [whole, bias], whole - bias


@pytest.mark.parametrize("op", ["max", "mean"])
@pytest.mark.parametrize("name", POOLS)
def test_every_pooling_kernel_runs_an_epilogue(device, name, op):
    family, fields, shape, window, options = POOLS[name]
    x, options = small_integers(shape), {"op": op, "return_indices": op == "max", **LAST, **options}
    expected = reference.pool(x, window, **options)
    values, *indices = expected if op == "max" else [expected]
    results = [Fenced(device, blank(values.shape, dtype)) for dtype in (FLOAT32, *[INT64] * len(indices))]
    problem, ds, shift = with_epilogue(problem_of(ck.pool, x, window, **options), values.shape, 1 + len(results))
    run(device, problem, family, fields, [x, *results, *ds], [3.0])
    np.testing.assert_allclose(results[0].get(), 3 * values + shift, rtol=0, atol=4e-6)
    for result, wanted in zip(results[1:], indices, strict=True):
        assert_equal(result.get(), wanted)


@pytest.mark.parametrize(
    ("family", "options"),
    [(Gather, {"stride": 2}), (AsPooling, {"stride": 1}), (AsPooling, {"stride": 1, "boundary": "reflect"})],
    ids=["gather", "sliding sum", "folded"],
)
def test_the_gradient_runs_an_epilogue(device, family, options):
    shape, options = (2, 9, 10, 4), {"op": "sum", "padding": 2, **LAST, **options}
    dy = small_integers(ck.pool(np.ones(shape), 4, **options).shape)
    dx = Fenced(device, blank(shape, FLOAT32))
    problem, ds, shift = with_epilogue(problem_of(ck.pool_bwd, dy, 4, input_shape=shape, **options), shape, 2)
    run(device, problem, family, {}, [dy, dx, *ds], [3.0])
    assert_equal(dx.get(), 3 * reference.pool_bwd(dy, 4, input_shape=shape, **options) + shift)


@pytest.mark.parametrize("splits", [1, 3])
def test_a_product_and_its_reducer_store_two_results(device, monkeypatch, splits):
    """The sum, and its square plus a d, which saturates into a transposed array."""
    a, b, d = small_integers((19, 96), INT8), small_integers((96, 7), INT8), small_integers((19, 7), INT8)
    problem = problem_of(ck.gemm, a, b, k_batch=splits)
    squares = replace(problem.out, slot=3, dtype=np.dtype("int16"), strides=(2, 38))
    arrays = problem.out, squares, replace(problem.out, slot=4, dtype=INT8, strides=(7, 1))
    nodes = Node("acc", INT64), Node("square", INT64, (0,)), Node("array", INT64, (0,)), Node("add", INT64, (1, 2))
    monkeypatch.setattr(Sink, "of", lambda problem: Sink(arrays, 0, INT32, Program(nodes, results=(-4, -1))))
    results = Fenced(device, blank((19, 7), INT32)), Fenced(device, blank((19, 7), "int16"), "transposed")
    run(device, problem, General, {"splits": splits}, [a, b, *results, d])
    sums = a.astype(INT64) @ b
    assert (sums**2).min() < 2**15 < (sums**2).max()
    assert_equal(results[0].get(), sums)
    assert_equal(results[1].get(), np.minimum(sums**2 + d, 2**15 - 1))


RANGE = """
template <class T>
struct Range : T {
  using Partial = Vector<typename T::Value, 2>;

  static CK_DEVICE float padding() { return __uint_as_float(0x7fc00000); }
  static CK_DEVICE Partial start(float x, i64) { return {{{x, x}}}; }
  static CK_DEVICE Partial join(Partial a, Partial b) { return {{{fmin(a[0], b[0]), fmax(a[1], b[1])}}}; }
  static CK_DEVICE float finish(Partial ends, i64) { return ends[1] - ends[0]; }
};
"""


@pytest.mark.parametrize("name", POOLS)
def test_a_new_reduction_is_one_struct_and_one_row(device, plant, monkeypatch, name):
    last_words = "// For a pass that leaves partial results in memory."
    plant("tile/reduction.cuh", last_words, RANGE + last_words)
    monkeypatch.setitem(ROWS, "range", Row("Range", degree=0, values=2))
    family, fields, shape, window, options = POOLS[name]
    x, options = laid_out(random(shape, FLOAT32), "contiguous"), LAST | options
    largest, least = (ck.pool(x, window, op=op, **options) for op in ("max", "min"))
    out = Fenced(device, blank(largest.shape, FLOAT32))
    run(device, replace(problem_of(ck.pool, x, window, **options), op="range"), family, fields, [x, out])
    assert_equal(out.get(), largest - least)
    assert_equal(device.get(ck.pool(device.put(x), window, op="range", **options)), largest - least)
