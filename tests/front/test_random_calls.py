"""Seeded random calls of every function, dtype and view agree with the reference.

CKARRAY_TEST_CALLS=2000 makes that many on each executor. By default each function has one part.
"""

import os

import pytest

from ckarray._front.calls import REQUESTS
from tests.support import check, for_executor
from tests.support.random_calls import NAMES, call

CALLS_A_PART = 10  # alike but for lengths and data, since a new kernel costs far more than a call
CALLS = int(os.environ.get("CKARRAY_TEST_CALLS", 0))
PARTS = -(-CALLS // CALLS_A_PART) or len(set(NAMES))


def test_the_first_parts_reach_every_function():
    assert set(NAMES[: len(set(NAMES))]) == {function.__name__ for function in REQUESTS}


@pytest.mark.filterwarnings("ignore:an FFT would")
@pytest.mark.parametrize("seed", range(PARTS))
def test_random_calls(executor, seed):
    for variant in range(CALLS_A_PART if CALLS else for_executor(executor, emulator=1, otherwise=4)):
        function, operands, options = call(seed, variant, for_executor(executor, emulator=0.3, otherwise=1))
        try:
            check(executor, function, *operands, **options)
        except Exception as error:
            error.add_note(f"in random_calls.call({seed}, {variant}), of {function.__name__}")
            raise
