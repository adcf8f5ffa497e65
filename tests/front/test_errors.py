"""What the public functions refuse, and the odd arguments that they accept."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import ckarray as ck
import ckarray.epilogue as ep
from ckarray._front import devices

STRINGS = ("NHWGC", "GKYXC", "NHWGK")
CONV_PARAM = ck.ConvParam(1, 2, 5, 4, 3, (6, 7))


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


# Each function's good arguments, and its result's shape. A case replaces some of them.
GOOD = {
    ck.gemm: ({"a": ones(2, 3), "b": ones(3, 4)}, (2, 4)),
    ck.grouped_conv: ({"x": ones(2, 6, 7, 4), "w": ones(5, 3, 3, 4)}, (2, 4, 5, 5)),
    ck.pool: ({"x": ones(2, 6, 8), "window": 2}, (1, 3, 4)),
}

GEMM = [
    ({"b": ones(4, 4)}, ValueError, "a has 3 columns and b has 4 rows"),
    ({"a": ones()}, ValueError, r"a has shape \(\).*at least one axis"),
    ({"b": 2.0}, ValueError, r"b has shape \(\).*at least one axis"),
    ({"a": ones(2, 2, 3), "b": ones(3, 3, 4)}, ValueError, r"batch axes \(2,\) and \(3,\)"),
    ({"a": None}, TypeError, "a must be an array .* not NoneType"),
    ({"a": "text"}, TypeError, "a must be an array .* not str"),
    ({"a": [[1, 2, 3], [4]]}, ValueError, "a must be a list whose rows have one length"),
    ({"b": [["x"] * 4] * 3}, TypeError, "b has dtype <U1"),
    ({"a": ones(2, 3, dtype="u8"), "b": ones(3, 4, dtype="i1")}, TypeError, "uint64 to int64"),
    ({"a": np.ma.ones((2, 3))}, TypeError, r"a\.filled"),
    ({"param": ck.GemmParam(2, 4, 5)}, ValueError, "K=5.*K=3"),
    ({"param": CONV_PARAM}, TypeError, "param must be a GemmParam, not ConvParam"),
    ({"ds": [ones(4)]}, TypeError, "ds needs an epilogue"),
    ({"ds": ones(4), "epilogue": ep.add}, TypeError, "ds must be a list or tuple"),
    ({"ds": [ones(2)], "epilogue": ep.add}, ValueError, r"ds\[0\] has shape \(2,\).*\(2, 4\)"),
    ({"ds": [ones(1, 2, 4)], "epilogue": ep.add}, ValueError, r"ds\[0\] has shape \(1, 2, 4\)"),
    ({"ds": [1, None], "epilogue": lambda acc, *ds: acc}, TypeError, r"ds\[1\] must be an array"),
    ({"ds": [np.ma.ones(4)], "epilogue": ep.add}, TypeError, r"ds\[0\]\.filled"),
    ({"ds": [1] * 17, "epilogue": lambda acc, *ds: acc}, ValueError, "ds has 17 entries, and the limit is 16"),
    ({"ds": [10**400], "epilogue": ep.add}, ValueError, "does not fit"),
    ({"ds": [1j], "epilogue": ep.add}, TypeError, "out must be complex, not float32"),
    ({"ds": [1j], "epilogue": ep.add, "out": None, "out_dtype": "f8"}, TypeError, "out_dtype must be complex"),
    ({"store": "add", "out": None}, TypeError, "needs out"),
    ({"store": "mul"}, ValueError, "store must be one of 'set', 'add', not 'mul'"),
    ({"k_batch": 0}, ValueError, "k_batch must be at least 1, not 0"),
    ({"k_batch": 2.0}, TypeError, "k_batch must be an integer, not 2.0"),
    ({"precision": "high"}, ValueError, "precision must be one of .*'ieee'.* not 'high'"),
    ({"precision": None}, TypeError, "precision must be one of"),
]
CONV = [
    ({"w": ones(5, 3, 3, 3)}, ValueError, "has 4 channels .* takes 3"),
    ({"w": ones(5, 4)}, ValueError, r"w, of shape \(5, 4\), must have 1 to 3 axes"),
    ({"x": ones(*[1] * 6), "w": ones(*[1] * 6)}, ValueError, "1 to 3 axes, not 4"),
    ({"x": ones(6, 4)}, ValueError, r"x has shape \(6, 4\).*\(N, H, W, G·C\)"),
    ({"w": ones(5, 0, 3, 4)}, ValueError, "w has shape .* at least 1"),
    ({"w": ones(5, 7, 3, 4)}, ValueError, r"filter spans \(7, 3\).*\(6, 7\)"),
    ({"groups": 3}, ValueError, "groups=3 must divide the 4 channels of x"),
    ({"groups": 2}, ValueError, "groups=2 must divide the 5 channels of w"),
    ({"groups": 0}, ValueError, "groups must be at least 1"),
    ({"stride": 0}, ValueError, "stride must be at least 1, not 0"),
    ({"stride": (1, 1, 1)}, ValueError, r"stride .* 2 axes, not \(1, 1, 1\)"),
    ({"dilation": (1, -1)}, ValueError, "dilation must be at least 1, not -1"),
    ({"padding": -1}, ValueError, "padding must be at least 0"),
    ({"padding": None}, TypeError, "padding must be an integer"),
    ({"padding": "SAME"}, ValueError, "padding must be one of .*'same'.* not 'SAME'"),
    ({"padding": (1, 1, 1, 1)}, ValueError, r"padding .* \(left, right\) pair"),
    ({"padding": [(1, 1, 1), 0]}, ValueError, r"padding .* \(left, right\) pair"),
    ({"padding": 2**40, "out": None}, ValueError, "too large"),
    ({"boundary": "edge"}, ValueError, "boundary must be one of .*'nearest'.* not 'edge'"),
    ({"boundary": ["wrap"]}, ValueError, "boundary .* 2 axes"),
    ({"x": ones(2, 0, 7, 4), "padding": 2, "boundary": "wrap"}, ValueError, "nothing to repeat"),
    ({"method": "winograd"}, ValueError, "method must be one of"),
    ({"layout": "NHWC"}, ValueError, "layout.*'channels_first', not 'NHWC'"),
    ({"layout": STRINGS[:2]}, TypeError, "layout must be .* three axis strings"),
    ({"layout": ("NHWC", "GKYXC", "NHWK")}, ValueError, "G in all three or in none"),
    ({"layout": ("NHHC", "KYXC", "NHWK")}, ValueError, "layout must order the axes"),
    ({"layout": STRINGS}, ValueError, r"x has shape .* \(N, H, W, G, C\)"),
    ({"layout": STRINGS, "x": ones(2, 6, 7, 2, 4), "w": ones(3, 5, 3, 3, 4)}, ValueError, "has 2 groups.*has 3"),
    ({"layout": STRINGS, "x": ones(2, 6, 7, 2, 4), "w": ones(2, 5, 3, 3, 4), "groups": 3}, TypeError, "groups=3"),
    ({"param": 2}, TypeError, "param must be a ConvParam, not int"),
    ({"param": CONV_PARAM, "stride": 2}, TypeError, "stride=2 cannot go with a ConvParam"),
    ({"param": CONV_PARAM, "padding": "same"}, TypeError, "padding='same' cannot go with a ConvParam"),
    ({"param": CONV_PARAM, "x": ones(6, 7, 4)}, ValueError, r"x has shape \(6, 7, 4\).*\(2, 6, 7, 4\)"),
    ({"param": CONV_PARAM, "w": ones(5, 2, 2, 4)}, ValueError, r"w has shape .*\(5, 3, 3, 4\)"),
    (
        {"layout": "channels_first", "w": ones(2, 6, 3, 3), "ds": [ones(2)], "epilogue": ep.add},
        ValueError,
        r"ds\[0\].*reshape\(2, 1, 1\)",
    ),
]
POOL = [
    ({"x": ones()}, ValueError, "x must have at least one axis"),
    ({"x": ones(2, 2, 2, 2)}, ValueError, "pools 4 axes .* limit is 3"),
    ({"x": ones(2, 2, 2, 2), "axes": range(4)}, ValueError, "1 to 3 axes, not 4"),
    ({"x": ones(2, 6, 8, dtype="c8")}, TypeError, "x is complex64.*absmax"),
    ({"x": ones(2, 6, 8, dtype="c8"), "op": "sum"}, TypeError, "out must be complex"),
    ({"window": 0}, ValueError, "window must be at least 1"),
    ({"window": 2.0}, TypeError, "window must be an integer"),
    ({"window": (2, 2)}, ValueError, "window .* 3 axes"),
    ({"window": 3, "ceil_mode": True}, ValueError, r"window spans \(3, 3, 3\)"),
    ({"window": (1, 2, 2), "stride": 2}, ValueError, r"stride=2 .* \(1, 2, 2\)"),
    ({"window": (1, 2, 2), "padding": 1}, ValueError, r"padding=1 .* \(0, 1, 1\)"),
    ({"window": 1, "stride": 2}, ValueError, "stride=2 would change an axis whose window is 1"),
    ({"window": ck.PoolParam(2), "stride": 2}, TypeError, "stride=2 cannot go with a PoolParam"),
    ({"window": ck.PoolParam((2, 2))}, ValueError, "window .* 3 axes"),
    ({"op": "avg"}, ValueError, "op must be one of .*'mean'.* not 'avg'"),
    ({"op": np.max}, TypeError, "op must be one of"),
    ({"op": "sum", "return_indices": True}, ValueError, "return_indices needs op .* not 'sum'"),
    ({"axes": (2, 1)}, ValueError, r"axes must be ascending .* not \(2, 1\)"),
    ({"axes": (2, -1)}, ValueError, "axes must be ascending"),
    ({"axes": 3}, ValueError, r"axes .* shape \(2, 6, 8\), not 3"),
    ({"axes": -4}, ValueError, r"axes .* shape \(2, 6, 8\), not -4"),
    ({"axes": ()}, ValueError, "axes must be"),
    ({"axes": 1, "layout": "channels_last"}, TypeError, "axes=1 and layout='channels_last'"),
    ({"layout": "channels_last"}, ValueError, r"give window per axis, as \(2,\) or \(2, 2\)"),
    ({"layout": "channels_last", "window": (2, 2, 2)}, ValueError, "needs 4 or 5 axes"),
    ({"layout": "NHWC"}, ValueError, "layout must be one of"),
    *(({flag: "no"}, TypeError, f"{flag} must be True or False") for flag in ("ceil_mode", "skip_nan")),
]
ANY = [
    ({"out": ones(9)}, ValueError, r"out has shape \(9,\), but the result has shape"),
    ({"out": [0.0]}, TypeError, "out must be a NumPy or GPU array, not list"),
    ({"out": np.ma.ones(9)}, TypeError, "out is a masked array"),
    ({"out_dtype": "float32"}, TypeError, "out_dtype='float32' cannot go with it"),
    ({"out": None, "out_dtype": "float31"}, TypeError, "out_dtype must be a dtype .* not 'float31'"),
    ({"out": None, "out_dtype": "f4,,"}, TypeError, "out_dtype must be a dtype"),
    ({"out": None, "out_dtype": object}, TypeError, "out_dtype has dtype object; the supported"),
]
CASES = [
    pytest.param(function, *case, id=f"{function.__name__}-{'-'.join(case[0])}")
    for function, cases in zip(GOOD, (GEMM, CONV, POOL), strict=True)
    for case in (*cases, *ANY)
]


def placed(executor, value):
    if isinstance(value, list):
        return [placed(executor, item) for item in value]
    return executor.put(value) if type(value) is np.ndarray else value


def good(executor, function):
    arguments, shape = GOOD[function]
    return {name: placed(executor, value) for name, value in {**arguments, "out": np.full(shape, 7, "f4")}.items()}


@pytest.fixture
def no_planning(monkeypatch):
    monkeypatch.setattr(devices, "prepare", lambda *_: pytest.fail("a bad call reached the planner"))


@pytest.mark.usefixtures("no_planning")
@pytest.mark.parametrize(("function", "changes", "error", "message"), CASES)
def test_refusals(executor, function, changes, error, message):
    arguments = good(executor, function)
    changed = arguments | {name: placed(executor, value) for name, value in changes.items()}
    with pytest.raises(error, match=message):
        function(**changed)
    with pytest.raises(error, match=message):
        ck.plan(function, **changed)
    assert_array_equal(executor.get(arguments["out"]), 7)


@pytest.mark.usefixtures("no_planning")
def test_unsupported_dtype():
    with pytest.raises(TypeError, match=r"b has dtype timedelta64.*float32"):
        ck.gemm(ones(2), ones(2, dtype="m8[s]"))


@pytest.mark.parametrize(
    ("function", "name", "right", "wrong"),
    [
        (ck.grouped_conv, "stride", 1, 1.0),
        (ck.grouped_conv, "stride", 1, True),
        (ck.grouped_conv, "padding", (0, 0), (0, 0.0)),
        (ck.grouped_conv, "groups", np.int64(1), np.float64(1)),
        (ck.gemm, "k_batch", 1, True),
        (ck.pool, "window", np.array([2, 2, 2]), np.array([2.0, 2, 2])),
        (ck.pool, "ceil_mode", False, 0.0),
    ],
)
def test_a_warm_call_lets_no_equal_but_wrong_option_through(function, name, right, wrong):
    function(**GOOD[function][0] | {name: right})
    with pytest.raises(TypeError, match=name):
        function(**GOOD[function][0] | {name: wrong})


def test_a_warm_call_checks_what_its_signature_leaves_out():
    a, out, window = ones(2, 2, dtype="i1"), ones(2, 2, dtype="i4"), [1, 2]
    ck.gemm(a, a, ds=[1], epilogue=ep.add, out=out)
    with pytest.raises(ValueError, match=r"9223372036854775808.*int64"):
        ck.gemm(a, a, ds=[2**63], epilogue=ep.add, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out must be writable"):
        ck.gemm(a, a, ds=[2], epilogue=ep.add, out=out)
    assert_array_equal(out, 3)
    assert ck.pool(a, window).shape == (2, 1)
    window.reverse()
    assert ck.pool(a, window).shape == (1, 2)


@pytest.mark.usefixtures("no_planning")
@pytest.mark.parametrize("strides", [(0, 4), (4, 4), (16, 2)])
def test_out_may_not_overlap_itself(executor, strides):
    out = executor.put(as_strided(ones(16), (2, 4), strides))
    with pytest.raises(ValueError, match="out must be writable"):
        ck.gemm(**good(executor, ck.gemm) | {"out": out})


@pytest.mark.usefixtures("no_planning")
@pytest.mark.parametrize("name", ["a", "b", "ds[0]", "out"])
def test_mixed_devices(device, name):
    a, b, d, out = (ones(2, 2) if name == each else device.put(ones(2, 2)) for each in ("a", "b", "ds[0]", "out"))
    with pytest.raises(TypeError) as caught:
        ck.gemm(a, b, ds=[d], epilogue=ep.add, out=out)
    assert str(caught.value).startswith(f"{name} is on the CPU")
    assert f"cupy.asarray({name})" in str(caught.value)


def test_either_byte_order_on_the_cpu():
    foreign = np.dtype("f4").newbyteorder()
    a, out = np.array([[1, 2], [3, 4]], foreign), np.ones((2, 2), foreign)
    assert_array_equal(ck.gemm(a, [1, 1]), np.float32([3, 7]), strict=True)
    assert_array_equal(ck.pool(a, 2), np.float32([[4]]), strict=True)
    assert_array_equal(ck.gemm(a, a, ds=[a], epilogue=ep.add, out=out, store="add"), a @ a + a + 1)


@pytest.mark.usefixtures("no_planning")
def test_foreign_byte_order_on_a_device(device):
    with pytest.raises(TypeError, match=r"x has dtype .*byte order"):
        ck.pool(device.put(ones(4)).view(np.dtype("f4").newbyteorder()), 2)


@pytest.mark.parametrize(
    ("other", "values", "dtype"),
    [
        ("float16", [1, 2], "float16"),
        ("float16", [0.5, np.inf], "float16"),
        ("float16", [1e5, 0.0], "float64"),
        ("bfloat16", [1e30, 0.0], "bfloat16"),
        ("float32", [1j, 0], "complex128"),
        ("complex64", (0.5, 1), "complex64"),
        ("float8_e4m3fn", [1, np.nan], "float32"),
        ("float8_e4m3fn", [1, np.inf], "float64"),
        ("int8", [-128, 127], "int32"),
        ("int8", [1, 128], "int64"),
        ("uint8", [-1, 1], "int64"),
        ("uint8", [True, False], "int32"),
        ("int8", [1.0, 2.0], "float64"),
        ("bool", [1, 0], "int64"),
    ],
)
def test_a_list_takes_the_other_dtype_if_it_fits(other, values, dtype):
    for result in (ck.gemm(ones(2, dtype=other), values), ck.gemm(values, ones(2, dtype=other))):
        assert result.dtype == dtype
        assert_array_equal(result.astype(complex), np.asarray(sum(values)).astype(dtype).astype(complex))


def test_a_list_goes_where_the_arrays_are(executor):
    result = ck.gemm([[1, 2]], executor.put(ones(2, 2)), ds=[[10, 20]], epilogue=ep.add)
    assert_array_equal(executor.get(result), np.float32([[13, 23]]), strict=True)


def test_sizes_in_any_form():
    x, w = GOOD[ck.grouped_conv][0].values()
    options = {
        "stride": np.array([2, 1]),
        "padding": [np.uint8(1), [0, 2]],
        "dilation": np.int8(1),
        "k_batch": np.int8(2),
    }
    assert ck.grouped_conv(x, w, **options).shape == (2, 3, 7, 5)
    assert ck.grouped_conv(x[0], w, ck.ConvParam(1, 1, 5, 4, 3, (6, 7))).shape == (4, 5, 5)
    assert ck.pool(x, [np.uint64(2), 3], axes=np.array([-3, 2], np.int8), ceil_mode=np.True_).shape == (2, 3, 3, 4)


def test_a_subclass_as_out_is_returned():
    out = np.zeros((2, 4), "f4").view(np.recarray)
    assert ck.gemm(**GOOD[ck.gemm][0], out=out) is out
    assert_array_equal(out, 3)
