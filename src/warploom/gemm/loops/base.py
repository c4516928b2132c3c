"""What every main loop is given, and what it must say of itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from warploom.dtypes import float32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.outlet import Outlet, as_they_are
from warploom.gemm.problem import Functions, Operand, Problem, Tiling
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.pipeline import Epilogue, Job, Persistent, StreamK, Tiles
from warploom.pipeline.groups import Groups, Routing
from warploom.runtime.script import Script
from warploom.targets import Target


class Plan(NamedTuple):
    loop: type[MainLoop]
    tiling: Tiling
    schedule: type[Tiles]

    @property
    def overhang(self) -> int | None:
        """As in `Tiles`. A few rows are not worth a longer way out. The largest tiles have time to fill some rows with
        zeros, which take less power to multiply."""
        t = self.tiling
        return None if not self.loop.overlaps or t.m <= 32 else 64 if t.m * t.n > 192 * 128 else 0

    def work(self, format: Any) -> Work:
        work, overhang = self.loop.work(self.tiling, format), math.inf if self.overhang is None else self.overhang
        return work._replace(streamed=issubclass(self.schedule, StreamK), overhang=overhang)


class MainLoop(Script):
    strict = True
    rates: ClassVar[Rates]
    lends_registers = True
    quantizes = False  # it takes the problem's `unquantized` for `a`
    advances = False  # its warpgroups call `advance`
    overlaps = False  # its last tile may move up: it loads by TMA, and gives `cuts` to its outlet

    def __init__(self, plan: Plan, format: Any, functions: Functions) -> None:
        self.plan, self.tiling, self.format, self.functions = plan, plan.tiling, format, functions

    def __call__(
        self,
        a: Operand,
        b: Operand,
        out: GlobalTensor,
        bias: GlobalTensor | None,
        residual: GlobalTensor | None,
        routing: Routing | None,
        out_scales: GlobalTensor | None,
    ) -> None:
        t, (activation, gate, then) = self.tiling, self.functions
        self.a, self.b, self.out, self.matrices, self.routing = a, b, out, b, routing
        self.out_scales, dtype = out_scales, out.dtype if out_scales is None else float32
        self.epilogue = Epilogue(dtype, bias, activation, gate=gate, residual=residual, then=then)
        self.attrs.warps, self.attrs.min_blocks_per_sm = t.warps + self.other_warps(), t.blocks_per_sm
        steps = cdiv(a.values.shape[-1], t.k)
        cut = out.shape, (t.m, t.n // 2 if gate else t.n), steps, t.peers, t.splits, t.swap
        overhang = self.plan.overhang if len(out.shape) == 2 else None
        self.cuts = overhang is not None or routing is not None  # jobs may end before their tiles do
        if routing is None:
            self.schedule = self.plan.schedule(*cut, overhang)
        else:
            assert issubclass(self.plan.schedule, Groups)
            self.schedule = groups = self.plan.schedule(routing, b.values.shape[0], a.values.shape[0], *cut)
            if not groups.start():
                return
            self.b = self.matrix(groups.first())
        self.run()

    def matrix(self, job: Job) -> Operand:
        """The second operand of this job. `b` is that of the first."""
        if job.group is None:
            return self.b
        return Operand._make([None if view is None else view[job.group.index] for view in self.matrices])

    @property
    def gathers(self) -> bool:
        return self.routing is not None and self.routing.sources is not None

    def other_warps(self) -> int:
        """Beyond those of the tiling."""
        return 0

    def producer_warps(self, lends_registers: bool) -> int:
        """A whole warpgroup, if the others need its registers or there are many rows to gather."""
        self.lends_registers = lends_registers
        return 4 if lends_registers or (self.gathers and self.tiling.m > 32 and self.tiling.blocks_per_sm == 1) else 1

    def run(self) -> None:
        raise NotImplementedError

    def advance(self, outlet: Outlet, job: Job, step: Int, x: Int) -> None:
        """At each step, by a warpgroup whose sums start that far into the job's tile."""
        down, across = self.tiling.oriented(x, 0)
        whole = job.end - job.first == self.schedule.all_steps  # else another block may finish the tile
        outlet.advance(job.row + down, job.column + across, job.end - step, whole)

    def put(self, outlet: Outlet, sums: RegisterTensor, job: Job, x: Int, y: Int, scaled: bool = False) -> None:
        """Stores sums [X, Y] that start that far into the job's tile, with their factors unless already `scaled`."""
        t, scaling = self.tiling, as_they_are if scaled else self.scaled
        outlet.put(self.format.turned(sums) if t.swap else sums, job, *t.oriented(x, y), scaling, self.out_scales)

    def scaled(self, sums: RegisterTensor, job: Job, down: Int, across: Int) -> RegisterTensor:
        """Sums [M, N] that start that far into the job's tile, times their rows' and columns' factors."""
        return math.prod(self.factors_of(job, down, across, sums.shape), start=sums)

    def factors_of(self, job: Job, down: Int, across: Int, shape: Sequence[int]) -> list[RegisterTensor]:
        """Those of the columns as [1, N], and those of the rows as [M, 1], where there are any."""
        column, of_b = job.column + across // (2 if self.format.gated else 1), self.matrix(job).factors
        found = [] if of_b is None else [self.epilogue.of_columns(of_b, column, shape[1]).unsqueeze(0)]
        of_a = self.row_factors(job, down, shape[0])
        return found if of_a is None else [*found, of_a.unsqueeze(1)]

    def row_factors(self, job: Job, down: Int, count: int) -> RegisterTensor | None:
        if self.a.factors is None:
            return None
        chosen = job.rows(count, down)
        first = job.row + down if chosen is None else 0
        return self.load_global(self.a.factors, offsets=[first], shape=[count], rows=chosen)

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        """Those that are worth having: none, if the loop does not take this format, or suit this target."""
        raise NotImplementedError

    @staticmethod
    def gates(t: Tiling, format: Any) -> bool:
        """Whether the tiling works with a `gated` format."""
        return False

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return [Tiles if t.splits > 1 else Persistent]

    @staticmethod
    def work(t: Tiling, format: Any) -> Work:
        raise NotImplementedError
