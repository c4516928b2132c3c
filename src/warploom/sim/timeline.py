"""The order in which the warps of a launch's first block copy, wait, multiply and store. It shows order, not time.

Each step starts as early as happens-before allows: after its warp's last step and, for a wait, after all it waited for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from warploom.compiler.roles import distinct_names, warp_roles
from warploom.errors import Span
from warploom.ir.memory import SharedMemory
from warploom.isa import atomics, buffer, cp_async, launch_control, mbarrier, memory, mma, sync, tcgen05, tma, wgmma
from warploom.isa.machine import Instruction
from warploom.sim.deadlock import number_warps
from warploom.sim.order import Actor
from warploom.sim.warp import Warp

LENGTHS = {"load": 5, "shared": 5, "product": 5, "store": 5, "wait": 3, "signal": 3, "sync": 1}
HORIZON = 1200  # later steps are dropped


def kind_of(instruction: Instruction) -> str | None:
    match instruction:
        case memory.Load(address=at) | memory.Store(address=at) if at.pointer is None:
            return "shared"
        case memory.MatrixMove() | memory.StoreAsync() | tcgen05.Transfer() | tcgen05.Copy():
            return "shared"
        case tma.TmaLoad() | cp_async.CopyAsync() | memory.Load() | launch_control.TryCancel():
            return "load"
        case buffer.BufferLoad() | buffer.DirectLoad():
            return "load"
        case tma.TmaStore() | memory.Store() | atomics.Atomic():
            return "store"
        case mma.Mma() | wgmma.Wgmma() | tcgen05.Mma():
            return "product"
        case mbarrier.BarrierWait() | cp_async.CopyWait() | tma.TmaWait() | wgmma.WgmmaWait() | sync.Acquire():
            return "wait"
        case mbarrier.BarrierArrive(nbytes=None) | cp_async.CopyArrive() | tcgen05.Commit() | sync.Release():
            return "signal"
        case sync.SyncWarps() | sync.ClusterWait():
            return "sync"
    return None


class Stage(NamedTuple):
    """One index along the first axis of a shared tensor of three or more."""

    tiles: SharedMemory
    number: int


@dataclass
class Step:
    kind: str
    start: int
    end: int
    span: Span | None
    label: str  # the number of its stage or barrier
    stages: set[Stage] = field(default_factory=set)


class Timeline:
    """An observer of the simulator."""

    def __init__(self) -> None:
        self.block: Any = None
        self.steps: dict[Actor, list[Step]] = defaultdict(list)
        self.positions: dict[Actor, list[int]] = defaultdict(list)  # where each warp was at each of its clock's times
        self._variables = cache(Instruction.variables)

    def __call__(self, warp: Warp, instruction: Instruction) -> None:
        self.block = self.block or warp.block
        if warp.block is not self.block or (before := self._end(warp)) > HORIZON:
            return
        if kind := kind_of(instruction):
            self._record(warp, instruction, kind)
        positions = self.positions[warp]  # a wait publishes before it blocks, and anything else as it ends
        positions += [before if kind in ("sync", "wait") else self._end(warp)] * (warp.time - len(positions))

    def _end(self, warp: Actor) -> int:
        return self.steps[warp][-1].end if self.steps[warp] else 0

    def _position(self, warp: Actor, time: int) -> int:
        return self.positions[warp][time] if time < len(self.positions[warp]) else self._end(warp)

    def _record(self, warp: Warp, instruction: Instruction, kind: str) -> None:
        stages = list(self._stages(warp, instruction))
        label = str(stages[0].number) if stages else ""
        if isinstance(
            instruction, mbarrier.BarrierWait | mbarrier.BarrierArrive | cp_async.CopyArrive | tcgen05.Commit
        ):
            label = str(warp.uniform(instruction.barrier.index))
        ready = start = self._end(warp)
        if kind in ("wait", "sync"):
            others = (other for other in warp.block.warps if other is not warp and other.few in warp.clock)
            ready = max([start, *(self._position(other, warp.clock[other.few]) for other in others)])
        else:  # between two synchronisations, work of one kind on one stage is one step
            for step in reversed(self.steps[warp]):
                if (step.kind, step.label) == (kind, label):
                    return step.stages.update(stages)
                if step.kind in ("wait", "sync", "signal"):
                    break
        self.steps[warp].append(Step(kind, start, ready + LENGTHS[kind], instruction.span, label, set(stages)))

    def _stages(self, warp: Warp, instruction: Instruction) -> Iterator[Stage]:
        for tiles in warp.grid.kernel.shared_memories if warp.touched else ():
            layout = tiles.layout
            if len(layout.shape) > 2 and layout.shape[0] > 1 and tiles.base in self._variables(instruction):
                for offset in warp.touched:
                    if 0 <= offset - tiles.start < layout.nbytes:
                        yield Stage(tiles, (offset - tiles.start) // layout.strides[0] % layout.shape[0])

    def roles(self) -> dict[str, list[Step]]:
        """The steps of each set of warps that have one role and do the same."""
        alike: dict[Any, list[Actor]] = defaultdict(list)
        for warp in sorted(self.steps, key=lambda warp: warp.index):
            if any(step.kind != "sync" for step in self.steps[warp]):
                role = next(role[0] for role in warp_roles(self.block.grid.kernel) if warp.index in role)
                alike[role, *((step.kind, step.span) for step in self.steps[warp])].append(warp)
        return {number_warps([warp.index for warp in warps]): self.steps[warps[0]] for warps in alike.values()}

    def stages(self) -> dict[str, list[Step]]:
        """The steps on each stage of the tensors that some warp goes round. Tensors that are used alike share rows."""
        uses: dict[SharedMemory, dict[int, list[Step]]] = defaultdict(lambda: defaultdict(list))
        cycled: set[SharedMemory] = set()
        for steps in self.roles().values():
            own = {stage for step in steps for stage in step.stages}
            cycled |= {tiles for tiles, number in own if number and Stage(tiles, 0) in own}
            for step in steps:
                for tiles, number in step.stages:
                    uses[tiles][number].append(step)
        alike: dict[Any, list[SharedMemory]] = defaultdict(list)
        for tiles in sorted(cycled, key=lambda tiles: tiles.start):
            alike[tuple(id(step) for _, steps in sorted(uses[tiles].items()) for step in steps)].append(tiles)
        names = distinct_names([group[0] for group in alike.values()])
        for first, *others in alike.values():
            names[first] += "".join(dict.fromkeys(f", {tiles.name}" for tiles in others if tiles.name != first.name))
        return {
            f"{names[group[0]]} [{number}]": _with_lives(steps)
            for group in alike.values()
            for number, steps in sorted(uses[group[0]].items())
        }


def _with_lives(steps: list[Step]) -> list[Step]:
    """Adds a step for each stretch from a load of the stage to the last use of what it brought."""
    lives: list[Step] = []
    for step in sorted(steps, key=lambda step: step.start):
        if step.kind == "load":
            lives.append(Step("held", step.start, step.end, step.span, ""))
        elif lives:
            lives[-1].end = max(lives[-1].end, step.end)
    return lives + steps
