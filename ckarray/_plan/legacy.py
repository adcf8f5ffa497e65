"""Families that are yet to be stated as a `Family`. This file goes with the last of them."""

from collections.abc import Iterator
from typing import Any, Self

from .family import Config, Family, Fit
from .steps import Step
from .target import Target
from .workspace import Workspace


class _Fit(Fit):
    def __init__(self, config: Any, problem: Any, target: Target) -> None:
        self.config, self._call = config, (problem, target)

    def cycles(self) -> float:
        return self.config.cycles(*self._call)  # type: ignore[attr-defined]

    def steps(self, workspace: Workspace) -> list[Step]:
        return self.config.steps(*self._call, workspace)  # type: ignore[attr-defined]


def legacy(module: Any, is_varied: bool = False) -> type[Family]:
    class Legacy(Family[Any]):
        has_many_kernels = is_varied

        def __init__(self, problem: Any, target: Target) -> None:
            self.call, self.found = (problem, target), dict.fromkeys(module.candidates(problem, target))

        @classmethod
        def of(cls, problem: Any, target: Target) -> Self | None:
            family = cls(problem, target)
            return family if family.found else None

        def configs(self) -> Iterator[Config]:
            return iter(self.found)

        def fits(self, config: Any) -> Iterator[Fit]:
            if hasattr(config, "refitted"):
                return (_Fit(each, *self.call) for each in config.refitted(*self.call))
            if config in self.found:
                return iter([_Fit(config, *self.call)])
            return iter(sorted(self.every_fit(), key=lambda fit: fit.cycles())[:1])

        def every_fit(self) -> Iterator[Fit]:
            return (_Fit(config, *self.call) for config in self.found)

    return Legacy
