"""The cost models' rates, as data: ours for an H100, or a card's own from `make tune`."""

import functools
import hashlib
import math
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

H100_FILE = Path(__file__).with_name("h100.toml")

Tables = Mapping[str, Mapping[str, float]]


class Rates:
    """`rates["tiled"].barrier_cycles`. Two are equal if all their values are."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self._by_family = {name: SimpleNamespace(**table) for name, table in tables.items()}
        self._digest = hashlib.sha256(repr(tables).encode()).hexdigest()

    def __getitem__(self, family: str) -> Any:
        return self._by_family[family]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rates) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Rates({self._digest})"


@functools.cache
def h100() -> Rates:
    return Rates(tomllib.loads(H100_FILE.read_text("utf-8")))


def as_text(tables: Tables) -> str:
    """Our own file, comments and all, with these values."""
    lines, table = [], ""
    for line in H100_FILE.read_text("utf-8").splitlines():
        if header := re.match(r"\[(.+)]", line):
            table = header[1]
        elif rate := re.match(r"(\w+) = \S+(.*)", line):
            line = f"{rate[1]} = {float(f'{tables[table][rate[1]]:.4g}'):g}{rate[2]}"
        lines.append(line)
    return "\n".join([*lines, ""])


def from_file(path: str) -> Rates:
    """A rate that the file lacks is ours, and one that we lack is ignored, so a file outlives its release."""
    try:
        given = tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"CKARRAY_RATES must name a file that `make tune` wrote, but {path!r} gives: {error}"
        ) from None
    tables = {family: dict(table) for family, table in h100().tables.items()}
    known = [
        (family, name, value)
        for family, table in given.items()
        if family in tables and isinstance(table, dict)
        for name, value in table.items()
        if name in tables[family]
    ]
    if not known:
        raise ValueError(f"CKARRAY_RATES must name a file that `make tune` wrote, but {path!r} holds none of our rates")
    for family, name, value in known:
        # A model may divide by any rate that is not 0 in our own file.
        least = "above 0" if tables[family][name] else "0 or more"
        if type(value) not in (int, float) or not 0 <= value < math.inf or (tables[family][name] and not value):
            raise ValueError(f"in CKARRAY_RATES, {path!r}, {family}.{name} must be a number, {least}, not {value!r}")
        tables[family][name] = value
    return Rates(tables)
