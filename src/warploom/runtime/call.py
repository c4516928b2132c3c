"""A kernel call that a tool has intercepted, to simulate it in its own way or only to look at it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

from warploom.lang.parameters import CONSTANT_TYPES, leaves
from warploom.runtime.arguments import Arguments
from warploom.runtime.built import BuiltKernel
from warploom.runtime.candidate import Candidate, run_simulated
from warploom.runtime.tuner import Tuner, clones, first_that_compiles
from warploom.sim.grid import Observer
from warploom.targets import Target


@dataclass(frozen=True)
class Call:
    name: str
    types: Mapping[str, Any]  # of the parameters, in their order
    tuner: Tuner
    arguments: Arguments
    target: Target

    @property
    def candidates(self) -> list[Candidate]:
        return self.tuner.candidates

    @property
    def constants(self) -> dict[str, Any]:
        parts = leaves(self.types, self.arguments.known)
        return {name: value for name, kind, value in parts if kind in (*CONSTANT_TYPES, NoneType)}

    def lower(self, candidate: Candidate | None = None) -> BuiltKernel:
        """By default, the first candidate that compiles."""
        return first_that_compiles([candidate] if candidate else self.candidates, self.arguments.known, self.target)

    def choices(self, built: BuiltKernel) -> dict[str, Any]:
        """The tuned parameters that it was built with."""
        return next(candidate.choices for candidate in self.candidates if built in candidate.kernels.values())

    def cloned(self) -> Call:
        tensors = self.arguments.tensors
        return replace(self, arguments=self.arguments._replace(tensors=dict(zip(tensors, clones([*tensors.values()])))))

    def simulate(self, built: BuiltKernel, observer: Observer | None = None) -> None:
        run_simulated(built, self.arguments, observer)
