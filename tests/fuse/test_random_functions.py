"""Random functions, fused on a device against themselves on NumPy and SciPy. CKARRAY_TEST_CALLS asks for more."""

import importlib
import os
import re
from pathlib import Path

import pytest

import ckarray as ck
from tests.support.fused import in_pieces, kernels_of, passes_of, resident
from tests.support.random_functions import RandomFunction, RandomReducedProduct


@pytest.mark.parametrize("seed", range(int(os.environ.get("CKARRAY_TEST_CALLS", "12"))))
def test_a_random_function(device, seed):
    function = RandomFunction(seed, largest=12 if device.name == "emulator" else 100)
    function.check([*map(device.get, ck.fuse(function)(*map(device.put, function.arguments)))])


@pytest.mark.parametrize("seed", range(int(os.environ.get("CKARRAY_TEST_CALLS", "4"))))
def test_a_random_reduced_product(device, seed):
    function = RandomReducedProduct(seed, steps=2 + seed % 3, largest=30 if device.name == "emulator" else 100)
    with in_pieces(function.lengths[0] * 9) if seed % 4 == 3 else resident():
        function.check([*map(device.get, ck.fuse(function)(*map(device.put, function.arguments)))])


def test_most_random_reduced_products_reach_the_resident_kernel():
    with resident():
        functions = [RandomReducedProduct(seed, steps=2 + seed % 3, largest=30) for seed in range(20)]
        assert sum("product_reduced" in kernels_of(each, *each.arguments) for each in functions) > 10


def test_the_sweep_expects_fusing_to_gain_at_real_sizes(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "asv_benchmarks")
    importlib.import_module("fuse_sweep").main(["--seed", "1", "--count", "5"])
    assert float(re.search(r"0 of 5 over 1.1 times, median (.*)", capsys.readouterr().out)[1]) < 0.9


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sampled(10)
def test_a_long_random_function_is_cut_so_that_each_array_is_written_before_it_is_read(seed):
    function = RandomFunction(seed, steps=60)
    passes, written = passes_of(function, *function.arguments), set()
    for reads, writes in passes.uses:
        assert {slot for slot in reads if slot >= passes.inputs} <= written
        written.update(writes)
    assert written
