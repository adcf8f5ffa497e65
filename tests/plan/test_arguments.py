"""A launch's named arguments, which the compiler holds to the kernel's struct."""

from dataclasses import replace

import numpy as np
import pytest

import ckarray as ck
from ckarray._plan import arguments
from ckarray._plan.steps import Address, Number, TensorMap
from tests.emulator import EmulatedDevice
from tests.emulator.build import BuildError
from tests.support.families import schedule


def offsets(record):
    return dict(arguments.launch("", "", record, blocks=1, threads=1, summary="").kernel.offsets)


def test_fields_follow_each_other_in_words():
    record = {"x": Address(0, 0), "axes": [{"length": arguments.divisor(3), "step": 1}] * 2, "last": 0}
    record |= {"scale": Number(0, np.dtype("complex128"))}
    assert offsets(record) == {
        "x": 0,
        "axes": 8,
        "axes[0].length": 8,
        "axes[0].step": 24,
        "axes[1].length": 32,
        "axes[1].step": 48,
        "last": 56,
        "scale": 64,
        "": 80,
    }


def test_a_configs_text_owes_nothing_to_an_equal_value_of_another_type():
    texts = [arguments.config_struct([], flag=value, Flags=(value,)) for value in (1, True)]
    assert ["flag = 1;" in texts[0], "<1>" in texts[0], "flag = true;" in texts[1], "<true>" in texts[1]] == [True] * 4


def test_a_struct_with_a_tensor_map_is_padded_to_its_alignment():
    product = {"map": TensorMap(Address(0, 0), 2, (64, 8), (128,), (64, 8), 128), "tiles": 1}
    found = offsets({"products": [product] * 2})
    assert (found["products[1].map"], found[""]) == (192, 384)


@pytest.mark.parametrize(
    ("old", "new"), [("depth", "columns"), ("result.rows", "result.height")], ids=["misplaced", "unknown"]
)
def test_a_field_that_is_not_where_the_kernel_has_it_does_not_compile(old, new):
    a = np.ones((40, 40), "int16")
    (launch,) = schedule(ck.gemm, a, a, k_batch=1).steps
    assert old in dict(launch.kernel.offsets)
    renamed = tuple((new if path == old else path, offset) for path, offset in launch.kernel.offsets)
    with pytest.raises(BuildError, match=new.rpartition(".")[2]):
        EmulatedDevice().launcher(replace(launch, kernel=launch.kernel._replace(offsets=renamed)), np.zeros(1))
