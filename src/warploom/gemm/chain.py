"""Several products in a row, with small kernels round them, chosen among and launched as one layer is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from warploom.gemm.loops.base import Plan
from warploom.gemm.plans import Layer, rounded
from warploom.runtime.program import Program, Step

SMALL_KERNEL = 1.5  # the least microseconds that one adds


class Way(NamedTuple):
    """Serves up to `most_rows`. The steps of `first(*plans)` come before those of the layers."""

    layers: tuple[Layer, ...]
    first: Callable[..., list[Step]] = lambda *plans: []
    most_rows: float = float("inf")

    def microseconds(self, rows: int) -> float:
        return sum(layer.favourite(rows)[1] + SMALL_KERNEL * len(layer.before) for layer in self.layers)


Plans = tuple[Way, tuple[Plan, ...]]


class Chain:
    def __init__(self, *ways: Way) -> None:
        self.ways, self.programs = ways, dict[Plans, Program]()

    def choice(self, rows: int) -> Plans:
        """The most specialised way that serves, and among equals the cost model's favourite."""
        limit = min(way.most_rows for way in self.ways if rounded(rows) <= way.most_rows)
        ways = [way for way in self.ways if way.most_rows == limit]
        way = min(ways, key=lambda way: way.microseconds(rows))
        return way, tuple(layer.choice(rows) for layer in way.layers)

    def program(self, choice: Plans) -> Program:
        if choice not in self.programs:
            way, plans = choice
            steps = [step for layer, plan in zip(way.layers, plans, strict=True) for step in layer.steps(plan)]
            self.programs[choice] = Program([*way.first(*plans), *steps], way.layers[0].given)
        return self.programs[choice]

    def varied(self, rows: int, at: int) -> Callable[[Plan], Program]:
        """The whole program, for any plan of one product."""
        way, plans = self.choice(rows)
        return lambda plan: self.program((way, (*plans[:at], plan, *plans[at + 1 :])))

    def tune(self, rows: int, tensors: Sequence[torch.Tensor]) -> None:
        for at, layer in enumerate(self.choice(rows)[0].layers):
            layer.tune(rows, tensors, self.varied(rows, at))
