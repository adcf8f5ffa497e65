"""What a run leaves to `pytest --every-case`. Each sample is the same on every run."""

import random
import re

every_case = False  # conftest.py sets it before it collects


def examples(count):
    """For a property test on NumPy arrays."""
    return count if every_case else count // 2


def spare(cases):
    """What is left of a test's cases, once those are taken that between them have each row of each `parametrize`.

    If the test is marked `sampled(n)`, no more than n are taken.
    """
    tables = [mark.args[0] for mark in cases[0].iter_markers("parametrize")]
    tables = [re.findall(r"\w+", names) if isinstance(names, str) else names for names in tables]
    in_tables = {name for names in tables for name in names}
    tables += [[name] for name in cases[0].callspec.params if name not in in_tables]  # a fixture's own
    values = {case: {(*names, *(id(case.callspec.params[n]) for n in names)) for names in tables} for case in cases}
    order, covered = random.Random(cases[0].originalname).sample(cases, len(cases)), set()
    mark = cases[0].get_closest_marker("sampled")
    for _ in cases[: mark and mark.args[0]]:
        best = max(order, key=lambda case: len(values[case] - covered))
        if values[best] <= covered:
            break
        covered |= values[best]
        order.remove(best)
    return order
