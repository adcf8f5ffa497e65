"""What NumPy would take without a word, and lose something of: masks, laziness, and writes into a copy."""

import array
import collections

import dask.array as da
import numpy as np
import pytest

import ckarray as ck
import ckarray.dask as ckd
from ckarray import reference

MASKED = np.ma.array([1.0, 1000.0, 3.0], mask=[0, 1, 0])
PLAIN = np.ones((2, 3))


def unreadable(block):
    pytest.fail("a chunk was computed")


LAZY = da.ones(3, chunks=2).map_blocks(unreadable, meta=np.empty(0))


class Variable:
    """As netCDF's are."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


class Labelled:
    """As xarray's are."""

    def __init__(self, data):
        self.data = data

    def __dask_graph__(self):
        return getattr(self.data, "dask", None)

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.data)


# Each takes two rows of three values.
PLACES = {
    "x": lambda rows: ck.pool(rows, (1, 3), op="mean"),
    "b": lambda rows: ck.gemm(PLAIN.T, rows),
    "w": lambda rows: ck.convolve(PLAIN, rows),
    "ws": lambda rows: ck.convolve_separable(PLAIN, [*rows]),
    "ds": lambda rows: ck.convolve(PLAIN, [[1]], ds=[rows], epilogue=np.add),
    "plan": lambda rows: ck.plan(ck.pool, PLAIN, 1)(rows),
    "operator": lambda rows: ck.convolution_operator(rows, (4, 4)),
    "reference": lambda rows: reference.pool(rows, 1),
    "dask": lambda rows: ckd.convolve(da.ones((4, 4)), rows),
}
NESTINGS = {
    "list": lambda row: [PLAIN[0], row],
    "tuple": lambda row: ([1, 2, 3], row),
    "deque": lambda row: collections.deque([row, row]),
    "sequence": lambda row: collections.UserList([row, row]),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("row", [MASKED, [1.0, np.ma.masked, 3.0], Variable()], ids=["array", "element", "wrapped"])
def test_a_mask_is_never_dropped(place, nesting, row):
    with pytest.raises(TypeError, match=r"masked array.*filled"):
        PLACES[place](NESTINGS[nesting](row))


@pytest.mark.parametrize("place", [name for name in PLACES if name != "dask"])
@pytest.mark.parametrize(
    "rows", [da.stack([LAZY, LAZY]), [LAZY, LAZY], [Labelled(LAZY)] * 2], ids=["array", "list", "wrapped"]
)
def test_a_dask_array_is_never_computed(place, rows):
    with pytest.raises(TypeError, match=r"dask array.*ckarray\.dask"):
        PLACES[place](rows)


def test_a_wrapper_of_plain_data_is_read():
    assert ck.pool([Labelled(np.arange(4))], (1, 2)).tolist() == [[1, 3]]


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="x must be a list whose rows have one length"):
        ck.pool(loop, 1)


@pytest.mark.parametrize("kind", ["one block", "mixed", "series"])
def test_pandas_is_read_and_never_written(kind):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3, 4] if kind == "mixed" else [3.0, 4.0]})
    given = frame["a"] if kind == "series" else frame
    assert ck.pool(given, 2).item() == (2 if kind == "series" else 4)
    with pytest.raises(TypeError, match=f"out must be a NumPy or GPU array, not {type(given).__name__}"):
        ck.pool(np.zeros(given.shape), 1, out=given)


def test_a_view_of_a_copy_is_no_out():
    class Stored:
        def __array__(self, dtype=None, copy=None):
            return np.zeros((1, 2)).T

    with pytest.raises(TypeError, match="out must be a NumPy or GPU array, not Stored"):
        ck.pool(np.ones((2, 1)), 1, out=Stored())


def test_buffers_and_subclasses_are_written(tmp_path):
    for out in array.array("d", [0, 0]), np.memmap(tmp_path / "out", "float64", "w+", shape=2):
        assert ck.pool(np.arange(4.0), 2, out=out) is out
        assert out.tolist() == [1, 3]


def test_options_that_print_alike_do_not_share_a_job():
    x = np.ones((9, 9, 9))
    with np.printoptions(threshold=0, edgeitems=1, formatter={"all": lambda value: "n"}):
        windows = [np.array([1, middle, 1]) for middle in (1, 3)]
        assert [ck.pool(x, window).shape for window in windows] == [(9, 9, 9), (9, 3, 9)]
        assert [ck.convolve(x, np.ones((1, 1, 1)), stride=each).shape for each in windows] == [(9, 9, 9), (9, 3, 9)]


def test_an_option_that_cannot_be_pickled_works_or_gets_its_own_error():
    class Local(int):
        pass

    assert [ck.pool(np.ones(6), Local(n)).size for n in (2, 3)] == [3, 2]
    with pytest.raises(TypeError, match="window"):
        ck.pool(np.ones(6), (n for n in [2]))


@pytest.mark.parametrize(("vector", "message"), [(MASKED, "filled"), (LAZY, r"ckarray\.dask")], ids=["masked", "lazy"])
def test_an_operator_refuses_them_too(vector, message):
    blur = ck.convolution_operator([1.0, 1.0], 3, "same")
    for operator in blur, blur.H, blur.T, blur.T.H:
        for apply in operator.__matmul__, operator.__rmatmul__, operator, operator.matvec, operator.rmatvec:
            with pytest.raises(TypeError, match=message):
                apply(vector)
        with pytest.raises(TypeError, match=message):
            operator.matmat(vector[:, None])


def test_only_a_mask_makes_an_array_masked():
    class Image(np.ndarray):
        def filled(self):
            return self

    assert ck.pool(np.arange(4).view(Image), 2).tolist() == [1, 3]
