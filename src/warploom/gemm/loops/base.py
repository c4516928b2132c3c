"""What every main loop is given, and what it must say of itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from warploom.gemm.costs import Rates, Work
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import Operand, Problem, Tiling
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.pipeline import Epilogue, Job, Persistent, Tiles
from warploom.pipeline.epilogue import Activation
from warploom.runtime.script import Script
from warploom.targets import Target


class Plan(NamedTuple):
    loop: type[MainLoop]
    tiling: Tiling
    schedule: type[Tiles]


class MainLoop(Script):
    strict = True
    rates: ClassVar[Rates]

    def __init__(self, plan: Plan, format: Any, activation: Activation | None) -> None:
        self.plan, self.tiling, self.format, self.activation = plan, plan.tiling, format, activation

    def __call__(self, a: Operand, b: Operand, out: GlobalTensor, bias: GlobalTensor | None) -> None:
        t = self.tiling
        self.a, self.b, self.out, self.epilogue = a, b, out, Epilogue(out.dtype, bias, self.activation)
        self.attrs.min_blocks_per_sm = t.blocks_per_sm
        steps = cdiv(a.values.shape[-1], t.k)
        self.schedule = self.plan.schedule(out.shape, (t.m, t.n), steps, t.peers, t.splits, t.swap)
        self.run()

    def run(self) -> None:
        raise NotImplementedError

    def put(self, outlet: Outlet, sums: RegisterTensor, job: Job, x: Int, y: Int) -> None:
        """Stores sums [X, Y] that start that far into the job's tile."""
        t = self.tiling
        outlet.put(self.format.turned(sums) if t.swap else sums, job, *t.oriented(x, y))

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        """Those that are worth having: none, if the loop does not take this format, or suit this target."""
        raise NotImplementedError

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return [Tiles if t.splits > 1 else Persistent]

    @staticmethod
    def work(t: Tiling, format: Any) -> Work:
        raise NotImplementedError
