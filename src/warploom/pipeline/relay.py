"""Overlaps loads with work where no copy is asynchronous: the next step's tiles wait in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor
from warploom.lang.views import SharedTensor

Convert = Callable[[RegisterTensor], RegisterTensor]


class Leg(NamedTuple):
    tiles: SharedTensor  # [stages, *shape]
    place: Callable[[Int], dict[str, Any]]  # the arguments of `load_global` that say where a step's tile lies
    convert: Convert | None = None


class Relay(Class):
    """Gives each of `steps` the stage of the tiles that it may read. There are one or two stages."""

    def __init__(self, steps: Int, legs: list[Leg]) -> None:
        self.steps, self.legs, self.stages = steps, legs, legs[0].tiles.shape[0]

    def __iter__(self) -> Iterator[Int]:
        """The next step's loads are issued before this step's work, and not looked at until after it."""
        staged = [self.load_global(shape=leg.tiles.shape[1:], **leg.place(0)) for leg in self.legs]
        for step in range(self.steps):
            stage = step % self.stages
            for leg, values in zip(self.legs, staged, strict=True):
                self.store_shared(leg.tiles[stage], leg.convert(values) if leg.convert else values)
            self.sync()
            if step + 1 < self.steps:
                for leg, values in zip(self.legs, staged, strict=True):
                    self.load_global(out=values, **leg.place(step + 1))
            yield stage
            self.gemm_wait(0)
            if self.stages == 1:
                self.sync()
