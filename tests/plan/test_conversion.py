"""Mixed dtypes and wide integers, converted or sliced for the fast kernels."""

import itertools

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan import conversion, planner
from ckarray._plan.conversion import Converted
from ckarray._plan.target import H100, Target
from ckarray._problem import dtypes
from ckarray._problem.dtypes import BFLOAT16, FLOAT64, UINT8
from ckarray._problem.program import Node, Program
from ckarray.epilogue._emit import emit
from tests.support import DTYPES, assert_equal, check, laid_out, random
from tests.support.families import forced, problem_of, schedule
from tests.support.samples import like

GEMM = forced(ck.gemm, Converted)
OPERAND_DTYPES = [name for name in DTYPES if name != "uint64"]


def data(shape, dtype, seed=0, form="contiguous"):
    return laid_out(random(shape, dtype, seed), form)


def kernels(planned):
    return {step.kernel.name for step in planned.steps}


@pytest.mark.parametrize(
    ("left", "right", "carrier", "options"),
    [
        ("float16", "int8", "float16", {}),
        ("bool", "float8_e4m3fn", "bfloat16", {}),
        ("float8_e5m2", "bfloat16", "float32", {"precision": "ieee"}),
        ("float32", "float32", "float64", {"out_dtype": "float64"}),
    ],
)
def test_floating_pairs(device, left, right, carrier, options):
    run = forced(ck.gemm, Converted, dtype=np.dtype(carrier))
    check(device, run, data((40, 70), left), data((70, 40), right, 1), **options)


def test_precision_takes_no_bits_from_an_operand_that_is_not_float32():
    operands = like((2000, 2000), "float16"), like((2000, 2000), "int16")
    assert schedule(ck.gemm, *operands, precision="tf32").steps == schedule(ck.gemm, *operands).steps


@pytest.mark.parametrize("precision", ["auto", "ieee"])
def test_a_carrier_holds_both_operands_as_the_accumulator_does(precision):
    patterns = np.random.default_rng(0).integers(0, 256, 1 << 12, "uint8")
    for pair in itertools.combinations_with_replacement(OPERAND_DTYPES, 2):
        problem = problem_of(ck.gemm, *(like((2, 2), dtype) for dtype in pair), precision=precision)
        family = planner.Converting.of(problem, Target.of("sm_80", 100))
        for carrier, dtype in itertools.product(family.carriers if family else (), pair):
            if problem.accumulator.kind != "i":
                with np.errstate(all="ignore"):
                    values = patterns.view(dtype).astype(problem.accumulator)
                    assert_equal(values.astype(carrier).astype(values.dtype), values)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_real_operand_that_is_not_finite_gives_what_numpy_does(device, value):
    a, b = data((40, 24), "float64"), data((24, 40), "complex128", 1)
    a[3, 5] = value
    got = check(device, GEMM, a, b)
    with np.errstate(invalid="ignore"):
        terms = (a[:, :, None] * b).sum(1)
    np.testing.assert_allclose(got.view("f8"), terms.view("f8"), atol=1e-12)


def test_a_broadcast_operand_is_converted_once():
    a, b = np.broadcast_to(like((512, 512), "int8"), (100, 512, 512)), like((100, 512, 512))
    assert schedule(ck.gemm, a, b).workspace_bytes == 512 * 512 * 2


@pytest.mark.parametrize(
    ("left", "right", "carrier"),
    [("int64", "int64", UINT8), ("int64", "uint32", FLOAT64)],
    ids=str,
)
def test_wide_integers_are_exact_and_wrap(device, left, right, carrier):
    a, b = data((40, 48), left), data((48, 40), right, 1)
    for operand in a, b.T:
        if operand.dtype != bool:
            operand[0], operand[1] = np.iinfo(operand.dtype).min, np.iinfo(operand.dtype).max
    check(device, forced(ck.gemm, Converted, dtype=carrier), a, b)


@pytest.mark.parametrize(("carrier", "left"), [(UINT8, "uint16"), (FLOAT64, "int16")], ids=str)
def test_the_epilogue_sees_the_whole_sum_as_int64(device, carrier, left):
    a, b, before = data((40, 48), left), data((48, 37), "int16", 1), data((40, 37), "int64", 2)
    fused = {"ds": [data(37, "int32")], "epilogue": lambda acc, d: acc * acc * acc + d, "store": "add", "out": before}
    check(device, forced(ck.gemm, Converted, dtype=carrier), a, b, form="transposed", **fused)


def test_an_integer_sum_that_went_through_a_float_saturates():
    """A filter in pieces adds its sums before the epilogue, whose int64 is then cast from a float64."""
    head = Node("acc", FLOAT64), Node("add", FLOAT64, (0, 0))
    assert "clamped(v2)" in emit(Program.identity(dtypes.INT64).after(head), [FLOAT64], [], [dtypes.INT16])


@pytest.mark.parametrize(("dtype", "depth"), [("int8", 1 << 17), ("uint8", 70_001)])
def test_a_sum_of_bytes_too_long_for_int32(device, dtype, depth):
    extreme = max(np.iinfo(dtype).min, np.iinfo(dtype).max, key=abs)
    a = laid_out(np.full((2, depth), extreme, dtype), "contiguous")
    assert_equal(check(device, forced(ck.gemm, Converted, dtype=UINT8), a, a.T), depth * extreme**2)


@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_no_restated_sum_can_pass_what_its_accumulator_holds_exactly(arch):
    integers = [name for name in OPERAND_DTYPES if dtypes.kind(np.dtype(name)) <= dtypes.INTEGER]
    for pair, channels in itertools.product(itertools.combinations_with_replacement(integers, 2), (14, 3700, 240_000)):
        x, w = (like((1, 3, 3, channels), dtype) for dtype in pair)
        family = planner.Converting.of(problem_of(ck.grouped_conv, x, w), Target.of(arch, 100))
        for fit in family.every_fit():
            largest = [max(dtypes.magnitude(each.dtype) for each in side) for side in (fit.x_slices, fit.w_slices)]
            exact = {"int32": 2**31 - 1, "float32": 2**23, "float64": 2**53}[fit.accumulator.name]
            assert 9 * fit.part_channels * largest[0] * largest[1] <= exact


LAYER = ck.ConvParam(2, 3, 4, 5, (3,), (19,), (2,), (1,), (1,), (1,))
SHAPES = {
    ck.grouped_conv: (ck.ConvParam.input_shape, ck.ConvParam.weight_shape),
    ck.grouped_conv_bwd_data: (ck.ConvParam.output_shape, ck.ConvParam.weight_shape),
    ck.grouped_conv_bwd_weight: (ck.ConvParam.input_shape, ck.ConvParam.output_shape),
}


@pytest.mark.parametrize("function", SHAPES)
def test_a_layer_in_parts_of_its_channels(device, monkeypatch, function):
    """With so small a limit each direction's sum has whole parts, and some a shorter last one."""
    exact = conversion._EXACT[BFLOAT16]
    terms = {ck.grouped_conv: 6, ck.grouped_conv_bwd_data: 6, ck.grouped_conv_bwd_weight: 20}[function]
    monkeypatch.setitem(conversion._EXACT, BFLOAT16, exact._replace(largest_sum=terms * 128 * 255))
    x, w = (data(shape(LAYER, "channels_first"), dtype) for shape, dtype in zip(SHAPES[function], "bB", strict=True))
    check(device, forced(function, Converted, dtype=BFLOAT16), x, w, param=LAYER, layout="channels_first")


def test_a_folded_gradient_of_integers(device):
    dy, w = data(LAYER.output_shape(), "int16"), data(LAYER.weight_shape(), "int16")
    check(device, forced(ck.grouped_conv_bwd_data, Converted, dtype=FLOAT64), dy, w, param=LAYER, boundary="reflect")


@pytest.mark.parametrize(
    ("function", "taps", "dilation", "read"), [(ck.grouped_conv, 3, 2, 15), (ck.grouped_conv_bwd_weight, 1, 1, 8)]
)
def test_what_a_stride_steps_over_is_not_converted(device, function, taps, dilation, read):
    param = ck.ConvParam(1, 4, 8, 8, (taps,), (30,), (4,), (dilation,))
    x, w = (data(shape(param), dtype) for shape, dtype in zip(SHAPES[function], ("int8", "float64"), strict=True))
    options = {"param": param, "k_batch": 1}
    assert schedule(function, x, w, config=Converted(FLOAT64), **options).workspace_bytes == 4 * read * 8 * 8
    check(device, forced(function, Converted), x, w, **options)


def test_cval_is_not_rounded_to_the_carrier(device):
    x, w = data(300, "int8"), data(9, "float16")
    check(device, forced(ck.correlate, Converted), x, w, cval=1e5 + 1, out_dtype="float32")


@pytest.mark.parametrize("target", [H100, Target.of("sm_80", 108), Target.of("gfx942", 304)], ids=lambda t: t.arch)
def test_no_large_gemm_is_left_to_the_general_kernel(target):
    for pair in itertools.combinations_with_replacement(OPERAND_DTYPES, 2):
        if "int64" not in pair and {"int8", "float16", "int32", "complex64"} & {*pair}:
            a, b = (like((1536, 1536), dtype) for dtype in pair)
            assert "product_general" not in kernels(schedule(ck.gemm, a, b, target=target)), pair


def test_one_image_is_not_converted_out_of_proportion():
    x, w = like((1, 4096, 4096, 64), "uint8"), like((16, 4, 4, 64), "float64")
    assert schedule(ck.grouped_conv, x, w, stride=4).workspace_bytes < x.nbytes
