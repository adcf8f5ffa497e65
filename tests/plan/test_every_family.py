"""Seeded random layers, on configs that the cost model would not pick."""

import pytest

from tests.support import for_executor
from tests.support.random_layers import check_a_layer


@pytest.mark.filterwarnings("ignore:an FFT would")  # than a config that was drawn
@pytest.mark.parametrize("seed", range(120))
def test_a_random_layer(device, monkeypatch, seed):
    if seed >= for_executor(device, emulator=16, otherwise=120):
        pytest.skip("the emulator builds too slowly for more")
    check_a_layer(device, monkeypatch, seed)
