"""What a fused function keeps out of memory, and what it costs to plan."""

import time
from unittest import mock

import numpy as np
import pytest

import ckarray as ck
import ckarray.ndimage as ndi
from ckarray._fuse.graph import Graph
from ckarray._fuse.tape import MAX_ENTRIES
from tests.support import random
from tests.support.fused import check_fused, kernels_of, launches_of, passes_of, traced
from tests.support.samples import like

IMAGE = like((2048, 2048), "float32")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.where(x > 0, np.exp(x), x * x).astype("float16"),
        lambda x: (np.hypot(x, x.T), np.arctan2(x, x.T)),
        lambda x: np.stack([x + 1, x - 1]),
        lambda x: np.tanh(x @ x.T + x[0]) > 0.5,
        lambda x: x - ndi.gaussian_filter(x, 2),
        lambda x: x == ck.pool(x, 5, stride=1, padding="same"),
        lambda x: ((x - 1) ** 2).mean(1),
        lambda x: np.argsort(-x)[:, :4],
        lambda x: np.exp(x) @ x[0],
        lambda x: (y := np.exp(x), y.ravel()),
        lambda x: (+np.conj(x)).T * 2,
        lambda x: (np.exp(x) + x[0]).T[1:] * x[:-1],
        lambda x: (x.T.ravel() * 2).astype("float16"),
        lambda x: np.concatenate([np.stack([x])]) * 2,
    ],
)
def test_it_is_one_pass(function):
    assert len(passes_of(function, IMAGE).problems) == 1


def test_equal_work_is_done_once_and_unused_work_never():
    def function(x):
        ndi.median_filter(x, 3)
        return ndi.gaussian_filter(x, 2) * ndi.gaussian_filter(x, 2)

    assert kernels_of(function, IMAGE) == kernels_of(lambda x: ndi.gaussian_filter(x, 2), IMAGE)


def test_slices_of_one_sort_share_it(device):
    def function(x):
        return np.sort(x)[:, 0] / np.sort(x)[:, 2], np.argsort(x)[:, 1::-1], np.sort(x)[:, :2]

    x = random((3, 40), "float32")
    assert sum(bool(problem.reducing) for problem in passes_of(function, x).problems) == 1
    check_fused(device, function, x)


def test_sorts_along_two_axes_stay_apart(device):
    def function(x):
        y = -x
        return np.sort(y)[:, :3], np.sort(y.T)[:, :3]

    check_fused(device, function, random((5, 40), "float32"))


def test_rows_of_a_sort_may_be_picked_before_it_is_sliced(device):
    check_fused(device, lambda x: (np.argsort(x)[2][:3], np.sort(x)[::-2, :][:, :3]), random((3, 40), "float32"))


def test_pointwise_work_is_done_only_where_its_one_view_looks(device):
    def function(x, y):
        return (x * y + 1)[::-2, None, 3], (x - y[:, None, 0]).T.reshape(-1) * 2, (-y * x[0]).T[2:] + x.T[:6]

    x, y = random((5, 8), "float32"), random((5, 8), "float32")
    assert [each.x.shape for each in passes_of(lambda x, y: function(x, y)[0], x, y).problems] == [(3, 1)]
    check_fused(device, function, x, y)


def test_a_few_rows_are_sorted_by_many_threads_and_many_rows_with_little_work():
    def first_launch(rows):
        return launches_of(lambda x: np.sort(x)[:, :32], like((rows, 2000), "float32"))[0]

    assert first_launch(1).blocks * first_launch(1).threads >= 2000
    assert "by rank" not in first_launch(4000).summary


def test_a_large_product_is_made_again_for_each_of_its_sums():
    def smoothed(x, y):
        weights = np.exp(x @ y.T)
        return weights @ y[:, 0] / weights.sum(1)

    points = like((20_000, 3), "float32")
    passes = passes_of(smoothed, points, like((20_000, 3), "float32"))
    assert passes.temporary_bytes + passes.joined().workspace_bytes < 100 * points.nbytes


def test_a_new_number_compiles_nothing():
    def kernels(number):
        function = lambda x: ndi.gaussian_filter(x * number, 1 + number / 100) ** (number + 5) + 2  # noqa: E731
        return [launch.kernel for launch in launches_of(function, IMAGE)]

    assert kernels(2) == kernels(3)


def test_temporaries_share_their_memory():
    def function(x):
        best = x
        for step in range(1, 41):
            best = np.maximum(best, ndi.uniform_filter(x, 2 + step) - ndi.maximum_filter(x, 1 + step))
        return best

    assert passes_of(function, IMAGE).temporary_bytes <= 8 * IMAGE.nbytes


def iterated(count):
    def function(x):
        for _ in range(count):
            x = x * 0.5 + x
        return x

    return function


def test_a_long_function_is_cut_into_kernels_of_bounded_size(device):
    assert 1 < len(kernels_of(iterated(100), IMAGE)) < 4
    check_fused(device, iterated(100), random(8, "float64"))


def test_many_arrays_are_read_in_turns(device):
    arrays = [random(4, "float32", seed) for seed in range(20)]
    assert len(kernels_of(lambda *arrays: sum(arrays), *arrays)) == 2
    check_fused(device, lambda *arrays: sum(arrays), *arrays)


def test_planning_time_grows_about_linearly():
    def seconds(count):
        began = time.process_time()
        passes_of(iterated(count), IMAGE)
        return time.process_time() - began

    assert min(seconds(1200) for _ in range(2)) < 25 * min(seconds(120) for _ in range(3))


def test_products_of_chained_views_share_the_walk_along_them():
    def function(x):
        view = total = x
        for _ in range(300):
            view = view.T.conj()
            total = total @ view
        return total

    trace = traced(function, like((8, 8), "complex64"))
    with mock.patch.object(Graph, "_add", autospec=True, side_effect=Graph._add) as add:
        Graph(trace.tape.entries, trace.results)
    assert add.call_count < 2 * len(trace.tape.entries)


def test_a_function_past_the_limit_is_refused_as_it_is_traced():
    with pytest.raises(ValueError, match=f"over {MAX_ENTRIES} arrays, numbers and operations"):
        passes_of(iterated(10**9), IMAGE)


def test_a_plan_shows_each_pass_with_what_it_reads_and_writes(device):
    function, x = ck.fuse(lambda x, shift: x - x.sum(0) + shift), device.put(np.ones((4, 8), "float32"))
    plan = ck.plan(function, x, shift=1)
    assert isinstance(plan, ck.Plan)
    assert plan.kernels == ("reduce", "elementwise")
    assert "reads input 0; writes temporary 0 (float32 (8,))" in str(plan)
    assert "reads input 0, temporary 0 (float32 (8,)); writes result 0" in str(plan)
    assert plan.workspace_bytes == 256
    assert (device.get(plan(x, shift=5)) == 2).all()
    assert ck.plan(function, np.ones(2), 1)(np.ones(2), 3).tolist() == [2, 2]
