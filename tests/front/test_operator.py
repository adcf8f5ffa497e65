"""`convolution_operator`: its matrix, its adjoint, and SciPy's and CuPy's solvers on it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.sparse import linalg

import ckarray as ck
from ckarray import reference
from ckarray._cpu import fft as cpu_fft
from ckarray._runtime.executable import Executable
from tests.support import BOUNDARIES, assert_equal, busy, random
from tests.support.sampling import examples
from tests.support.strategies import rarely, several


def whole(shape, dtype, seed):
    """Small whole numbers, on which direct sums are exact."""
    return np.rint(2 * random(shape, dtype, seed))


def times(executor, product, vectors):
    result = product(executor.put(vectors))
    # SciPy's operator drops the emulator's subclass of ndarray.
    return executor.get(result) if executor.name == "gpu" else np.array(result)


@st.composite
def operators(draw):
    """The shapes of x and w, and the options."""
    rank = draw(st.integers(1, 3))
    ndim = rank + draw(st.integers(0, 2))
    axes = sorted(draw(st.permutations(range(ndim)))[:rank])
    mode = draw(st.sampled_from(["full", "same", "valid"]))
    taps, stride, dilation = (draw(several(st.integers(1, most), rank)) for most in (4, 3, 3))
    # A batch, a bank, or a filter for each sample.
    pairs = [draw(st.sampled_from([(2, 1), (1, 3), (1, 2), (2, 2), (1, 1)])) for _ in range(ndim)]
    for axis, count, gap in zip(axes, taps, dilation, strict=True):
        pairs[axis] = draw(st.integers(1, 12 // rank)) + (count - 1) * gap * (mode == "valid"), count
    x_shape, w_shape = zip(*pairs, strict=True)
    options = {"mode": mode, "axes": axes, "stride": stride, "dilation": dilation}
    options["up"] = draw(st.just(1) | several(st.sampled_from([1, 2, 3, 6]), rank))
    options["boundary"] = draw(st.sampled_from(BOUNDARIES) | several(st.sampled_from(BOUNDARIES), rank))
    return x_shape, draw(rarely(st.just(taps), st.just(w_shape))), options


def assert_adjoint(executor, x_shape, w_shape, options, dtypes=("c16", "c16"), tolerance=0):
    x, w = whole(x_shape, dtypes[0], 1), whole(w_shape, dtypes[1], 2)
    operator = ck.convolution_operator(executor.put(w), x_shape, **options)
    forward = times(executor, operator.matvec, x.ravel())
    assert operator.shape == (forward.size, x.size)
    np.testing.assert_allclose(forward, reference.convolve(x, w, **options).ravel(), rtol=0, atol=tolerance)
    y = whole(forward.size, dtypes[0], 3)
    backward = times(executor, operator.rmatvec, y)
    assert abs(np.vdot(y.astype(complex), forward) - np.vdot(backward, x.astype(complex))) <= tolerance


@pytest.mark.slow
def test_any_operator_has_its_exact_adjoint(executor):
    @settings(max_examples=examples(300) if executor.name == "numpy" else 3)
    @given(operators(), several(st.sampled_from(["f8", "c16"]), 2))
    def run(operator, dtypes):
        assert_adjoint(executor, *operator, dtypes)

    run()


@pytest.mark.parametrize("method", ["fft", "auto"])
def test_the_other_methods(executor, method):
    @settings(max_examples=60 if executor.name == "numpy" else 1)
    @given(operators())
    def run(operator):
        x_shape, w_shape, options = operator
        assert_adjoint(executor, x_shape, w_shape, options | {"method": method}, tolerance=1e-8)

    run()


@pytest.mark.parametrize("method", ["direct", "fft"])
def test_resampling_has_its_exact_adjoint(executor, method):
    options = {"mode": "same", "up": 3, "stride": 2, "boundary": "reflect", "method": method}
    assert_adjoint(executor, (50,), (20,), options, ("f8", "f8"), tolerance=1e-8)


def test_banks_on_two_axes_apart(executor):
    assert_adjoint(executor, (1, 9, 1), (2, 3, 4), {"mode": "same", "axes": 1, "boundary": "wrap"}, ("f4", "f4"))


def test_a_wide_float16_bank(executor):
    assert_adjoint(executor, (1, 6), (16, 3), {"axes": 1}, ("f2", "f2"))


def test_strides_on_more_axes_than_have_windows(executor):
    assert_adjoint(executor, (5, 4, 3, 3), (1, 2, 2, 2), {"stride": (2, 1, 1, 1)}, ("f4", "f4"))


def test_vectors_columns_and_matrices(executor):
    w, options = np.float32([1, 10, 100]), {"mode": "same", "boundary": "wrap", "stride": 2}
    operator = ck.convolution_operator(executor.put(w), 4, **options)
    matrix = np.float32([[10, 1, 0, 100], [0, 100, 10, 1]])
    assert (operator.shape, operator.dtype) == (matrix.shape, matrix.dtype)
    for ours, dense in (operator, matrix), (operator.H, matrix.T), (operator.T, matrix.T):
        for columns in (), (1,), (3,):
            vectors = whole((dense.shape[1], *columns), "c8", 1)
            got = times(executor, ours.matmat if columns else ours.matvec, vectors)
            np.testing.assert_array_equal(got, dense @ vectors, strict=True)
    assert_equal(times(executor, operator.rmatmat, np.eye(2, dtype="c8")), matrix.T)


@pytest.mark.parametrize(("x_shape", "w_shape"), [((0, 5), (1, 3)), ((1, 5), (0, 3)), ((1, 0), (1, 3))], ids=str)
@pytest.mark.parametrize("columns", [0, 2])
def test_empty_operators(x_shape, w_shape, columns):
    operator = ck.convolution_operator(np.ones(w_shape), x_shape, axes=1)
    for each in operator, operator.H:
        np.testing.assert_array_equal(
            each @ np.ones((each.shape[1], columns)), np.zeros((each.shape[0], columns)), strict=True
        )


@pytest.mark.parametrize(
    ("w", "dtype", "expected"),
    [("f4", None, "f4"), ("u1", None, "f8"), ("c8", None, "c8"), ("f8", "float32", "f4"), ("f4", "c16", "c16")],
)
def test_dtype(w, dtype, expected):
    operator = ck.convolution_operator(np.ones(3, w), 5, dtype=dtype)
    assert isinstance(operator, linalg.LinearOperator)
    results = operator @ np.ones(5, "f4"), operator.H @ np.ones(7, "f4")
    assert {each.dtype for each in (operator, *results)} == {np.dtype(expected)}


def test_it_keeps_its_own_filter_and_options():
    w, stride = np.ones(2), [1]
    operator = ck.convolution_operator(w, 2, stride=stride)
    w[0] = stride[0] = 2
    assert_equal(operator @ np.ones(2), [1, 2, 1])


def test_lsmr_recovers_a_blurred_image(executor):
    if executor.name == "emulator":
        pytest.skip("SciPy's solver would leave the emulated device")
    solvers = linalg if executor.name == "numpy" else pytest.importorskip("cupyx.scipy.sparse.linalg")
    image, psf = random((40, 50), "f8"), np.outer([1, 5, 2], [2, 7, 1]) / 80
    blur = ck.convolution_operator(executor.put(psf), image.shape, "same", boundary="reflect")
    assert isinstance(blur, solvers.LinearOperator)
    blurred = ndimage.convolve(image, psf, mode="reflect")
    found = solvers.lsmr(blur, executor.put(blurred.ravel()), atol=1e-12, btol=1e-12)[0]
    np.testing.assert_allclose(executor.get(found).reshape(image.shape), image, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input_shape": None}, TypeError, "input_shape must be"),
        ({"input_shape": (4, -1)}, ValueError, "input_shape must be at least 0"),
        ({"input_shape": 4}, ValueError, "w cannot have more axes"),
        ({"input_shape": (2, 5), "mode": "valid"}, ValueError, "needs a filter that fits"),
        ({"mode": "wrap"}, ValueError, "mode must be one of"),
        ({"axes": 1}, ValueError, "do not broadcast on axis 0"),
        ({"boundary": "edge"}, ValueError, "boundary must be one of"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"method": "fast"}, ValueError, "method must be one of"),
        ({"dtype": "int32"}, TypeError, "dtype must be floating or complex"),
        ({"w": np.ones((3, 3), "c8"), "dtype": "f8"}, TypeError, "dtype must be complex"),
        ({"w": "text"}, TypeError, "w must be an array"),
    ],
)
def test_errors_come_when_it_is_made(changes, error, message):
    with pytest.raises(error, match=message):
        ck.convolution_operator(**{"w": np.ones((3, 3)), "input_shape": (4, 5)} | changes)


@pytest.mark.parametrize(("x_shape", "w_shape", "stride"), [((900,), (41,), 1), ((30, 40), (9, 8), (1, 2))])
def test_the_filter_is_transformed_once(executor, monkeypatch, x_shape, w_shape, stride):
    made = []

    def counted(function):
        return lambda *arguments: made.append(function) or function(*arguments)

    for owner, name in (cpu_fft.Spectral, "_filter_spectra"), (Executable, "_set_up"):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    filters = [random(w_shape, "float32", seed) for seed in (1, 2)]
    given = [executor.put(w.copy()) for w in filters]
    operators = [ck.convolution_operator(w, x_shape, stride=stride, method="fft") for w in given]
    for w in given:
        w[...] = 0  # the operators have their copies
    counts = []
    for seed in 3, 4:
        for operator, w in zip(operators, filters, strict=True):
            x, y = random(x_shape, "float32", seed), random(operator.shape[0], "float32", seed + 2)
            exact = reference.convolve(x, w, stride=stride).ravel()
            np.testing.assert_allclose(times(executor, operator.matvec, x.ravel()), exact, atol=1e-4)
            assert times(executor, operator.rmatvec, y) @ x.ravel() == pytest.approx(y @ exact, abs=1e-2)
        counts.append(len(made))
    assert counts[1] == counts[0] >= 4


def test_each_stream_has_its_own_spectrum(cp):
    x, w = cp.ones(100_000, "float32"), cp.ones(501, "float32")
    operator = ck.convolution_operator(w, x.shape, "valid", method="fft")
    late, early = (cp.cuda.Stream(non_blocking=True) for _ in range(2))
    for stream in late, early:  # loads the kernels, and fills the streams' pools
        cp.cuda.runtime.deviceSynchronize()
        with stream:
            ck.convolution_operator(2 * w, x.shape, "valid", method="fft").matvec(x)
    cp.cuda.runtime.deviceSynchronize()
    with busy.stalled(cp, late):
        with late:
            first = operator.matvec(x)
        with early:
            second = operator.matvec(x)
        early.synchronize()
    late.synchronize()
    np.testing.assert_allclose([first.get(), second.get()], 501, rtol=1e-5)
