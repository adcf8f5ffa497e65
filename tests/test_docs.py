"""The pages' `python` blocks run on NumPy, a page at a time. A block that needs a GPU is marked `py`."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/scipy.md", "docs/accuracy.md", "docs/dask.md"])
def test_the_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
