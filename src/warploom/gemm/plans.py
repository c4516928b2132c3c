"""The plans that can compute a problem, and the choice among them for each number of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch

from warploom.gemm.costs import Model
from warploom.gemm.formats.fp4 import Fp4Request
from warploom.gemm.inlet import fetching
from warploom.gemm.loops.base import MainLoop, Plan
from warploom.gemm.loops.block_scaled import BlockScaled
from warploom.gemm.loops.decoding import Decoding
from warploom.gemm.loops.direct import Direct, Stripwise
from warploom.gemm.loops.multistage import Multistage
from warploom.gemm.loops.promoted import Promoted
from warploom.gemm.loops.quantizing import Quantizing
from warploom.gemm.loops.relayed import Relayed
from warploom.gemm.loops.rescaling import Rescaling
from warploom.gemm.loops.sliced import Sliced
from warploom.gemm.loops.staggered import Staggered
from warploom.gemm.loops.streaming import GroupStreaming, Streaming
from warploom.gemm.loops.tcgen05 import Tcgen05
from warploom.gemm.loops.unpacking import Unpacking
from warploom.gemm.loops.wgmma import Wgmma
from warploom.gemm.outlet import can_quantize
from warploom.gemm.problem import Operand, Problem, Tiling
from warploom.pipeline import Persistent, StreamK
from warploom.pipeline.groups import Groups, PersistentGroups
from warploom.runtime import cache as disk
from warploom.runtime import modes, tuner
from warploom.runtime.program import Program, Step
from warploom.targets import Target

LOOPS: list[type[MainLoop]] = [
    Wgmma,
    Promoted,
    Quantizing,
    Decoding,
    Staggered,
    Relayed,
    Direct,
    Stripwise,
    Streaming,
    GroupStreaming,
    Sliced,  # a layer takes the rates of its first loop, and `Streaming` has the more plans to tell apart
    Tcgen05,
    Rescaling,
    Unpacking,
    BlockScaled,
]
SHORTLIST = 12  # how many of the model's favourites tuning tries
MOST_GATHERED = 160  # rows of a tile, whose addresses the producer's registers can hold
UNEVENNESS = 1.25  # of groups' sizes, over that of rows dealt out at random


def can_gather(t: Tiling) -> bool:
    """A producer's warpgroup copies 16 rows at a time. Other heights leave threads idle, and the rest more to hold."""
    return t.m <= 32 or (t.m % 16 == 0 and t.m <= MOST_GATHERED)


def plans(problem: Problem, target: Target) -> list[Plan]:
    tilings = [(loop, t) for loop in LOOPS for t in loop.tilings(problem, target) if t.stages > 1]
    tilings = tilings or [(Multistage, t) for t in dict.fromkeys(Multistage.tilings(problem, target))]
    tilings = [(loop, fetching(t, problem) if loop.advances else t) for loop, t in tilings]
    found = [Plan(loop, t, schedule) for loop, t in tilings for schedule in loop.schedules(t)]
    found = [plan for plan in found if not problem.gate or plan.loop.gates(plan.tiling, problem.format)]
    found = [plan for plan in found if not problem.out_scales or can_quantize(plan.tiling)]
    if problem.routing is None or not found:
        return found
    found = [plan for plan in found if not problem.routing.sources or can_gather(plan.tiling)]
    highest = min(plan.tiling.m for plan in found) if problem.routing.ids else math.inf  # unsorted, a tile has one row
    return [
        Plan(loop, t, PersistentGroups if schedule is Persistent else Groups)
        for loop, t, schedule in found
        if t.peers == 1 and t.m <= highest and t.splits <= 2 and schedule is not StreamK
    ]


_kernel: Callable[..., MainLoop] = cache(lambda plan, *parts: plan.loop(plan, *parts))


def product(plan: Plan, p: Problem) -> Step:
    a, b = (Operand._make(views) for views in ((p.a, p.a_scales, p.a_factors), (p.b, p.b_scales, p.b_factors)))
    a = p.unquantized if plan.loop.quantizes else a
    return Step(_kernel(plan, p.format, p.functions), a, b, p.out, p.bias, p.residual, p.routing, p.out_scales)


def rounded(m: int) -> int:
    """Beyond 32, M counts in steps of 8 or of under 2%, so that `warm_up` can find every choice."""
    return m if m <= 32 else m + -m % max(8, 1 << (m - 1).bit_length() >> 7)


@cache
def row_counts(octave: int) -> list[int]:
    """The rounded values of M that `(M - 1).bit_length()` gives this octave."""
    return sorted({rounded(m) for m in range(1 << octave, 1 << octave >> 1, -max(1, 1 << octave >> 7))})


class Layer:
    """A problem whose M may be a multiple of `ROWS`, with steps `before` and `after`. There are `given` tensors."""

    def __init__(
        self,
        before: Sequence[Step],
        problem: Problem,
        given: int,
        target: Target,
        card: str,
        after: Sequence[Step] = (),
    ) -> None:
        if isinstance(problem.format, Fp4Request):
            before, problem = problem.format.settled(before, problem, target)
        self.before, self.problem, self.after, self.given = before, problem, after, given
        self.plans = plans(problem, target)
        sizes = problem.format.size, problem.format.weight_size, problem.out.dtype.itemsize
        self.model = Model([(plan.tiling, plan.work(problem.format)) for plan in self.plans], sizes, target.sms)
        self.rates = self.plans[0].loop.rates
        self.programs: dict[Plan, Program] = {}
        self.choices: dict[int, tuple[Plan, float]] = {}  # by rounded M, the model's favourite and its time

        views = [view and view._replace(source=0) for view in (problem.a, problem.b, problem.out, problem.bias)]
        extras = [bool(part) for part in (problem.gate, problem.residual, problem.then, *(problem.routing or ()))]
        self.key = repr((card, problem.format, views, getattr(problem.activation, "__name__", None), extras))
        winners = disk.recall(self.key) or {}
        by_name = {repr(plan): plan for plan in self.plans} if winners else {}
        self.winners = {int(m): by_name[name] for m, name in winners.items() if name in by_name}

    def microseconds(self, rows: int | np.ndarray) -> np.ndarray:
        (batches, m, n, k), routing = self.problem.sizes, self.problem.routing
        m = rounded(m) if isinstance(m, int) else rows * m.multiple
        if routing is None:
            return self.model.microseconds(batches, m, n, k, self.rates)
        groups = self.problem.b.shape[0]
        used = m if routing.ids else groups * (1 - (1 - 1 / groups) ** m)  # if rows are dealt out at random
        spread = UNEVENNESS * np.sqrt(np.maximum(0, m / used - 1) * (1 - 1 / groups))
        return self.model.microseconds(used, m / used, n, k, self.rates, spread, routing.sources is not None)

    def ranked(self, rows: int) -> list[Plan]:
        """Those that can do the product, with the cost model's favourite first."""
        times = self.microseconds(rounded(rows))
        return [self.plans[at] for at in times.argsort(kind="stable") if times[at] < np.inf]

    def choice(self, rows: int) -> Plan:
        """The plan that tuning measured fastest, or else the model's favourite."""
        return self.winners.get(rounded(rows)) or self.favourite(rows)[0]

    def favourite(self, rows: int) -> tuple[Plan, float]:
        m = rounded(rows)
        if m not in self.choices:  # ranking for a whole octave at once costs little more than for one M
            counts = row_counts((m - 1).bit_length())
            times = np.broadcast_to(self.microseconds(np.array(counts)[:, None]), (len(counts), len(self.plans)))
            self.choices.update(zip(counts, zip(map(self.plans.__getitem__, times.argmin(axis=1)), times.min(axis=1))))
        return self.choices[m]

    def steps(self, plan: Plan) -> list[Step]:
        return [*([] if plan.loop.quantizes else self.before), product(plan, self.problem), *self.after]

    def program(self, plan: Plan) -> Program:
        if plan not in self.programs:
            self.programs[plan] = Program(self.steps(plan), self.given)
        return self.programs[plan]

    def tune(
        self, rows: int, tensors: Sequence[torch.Tensor], program: Callable[[Plan], Program] | None = None
    ) -> None:
        """Times the model's favourites, unless that has been done. The last tensor is the result.

        If the layer is a part of something larger, `program` gives the whole.
        """
        if (m := rounded(rows)) not in self.winners:
            trials = {
                plan: partial((program or self.program)(plan).run, rows) for plan in self.ranked(rows)[:SHORTLIST]
            }
            with modes.precompile():
                for trial in trials.values():
                    trial(tensors)
            with torch.cuda.device(tensors[0].device):
                self.winners[m] = tuner.fastest(trials, tensors, written=[len(tensors) - 1])
            disk.remember(self.key, (disk.recall(self.key) or {}) | {str(m): repr(self.winners[m])})
