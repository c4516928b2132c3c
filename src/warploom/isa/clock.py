"""What a profile is made of: the marks around a kernel's regions, and the GPU's clocks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from warploom.dtypes import uint32
from warploom.ir.expr import Element, Expr
from warploom.isa.machine import Instruction, Machine, Writer

WALL_TICK_NANOSECONDS = {"nvidia": 1, "amd": 10}


@dataclass(eq=False)
class RegionMark(Instruction):
    """Opens a region or, without a name, closes the latest one of its block. The profiler puts a timer in its place."""

    name: str | None

    def text(self, c: Writer) -> str:
        return ""


@dataclass(eq=False)
class ReadClock(Instruction):
    """The low 32 bits of the multiprocessor's cycles or, with `wall`, of the time that the whole GPU shares."""

    target: Element
    wall: bool = False

    def text(self, c: Writer) -> str:
        if c.target.vendor == "amd":
            return c.assign(self.target, f"u32(__builtin_amdgcn_s_mem{'real' * self.wall}time())")
        counter = "globaltimer_lo" if self.wall else "clock"
        return c.assign(self.target, c.ptx(f"read_{counter}", f"mov.u32 $result, %%{counter};", returns=uint32))

    def run(self, warp: Machine) -> None:
        warp.put(self.target, 1, np.full((warp.lanes, 1, 1), warp.time, np.uint32).view(np.uint8))


@dataclass(eq=False)
class FromFirstLane(Instruction):
    """Gives a whole warp the word that its first lane has."""

    target: Element
    value: Expr

    def text(self, c: Writer) -> str:
        if c.target.vendor == "amd":
            return c.assign(self.target, f"__builtin_amdgcn_readfirstlane({c(self.value)})")
        return c.assign(self.target, f"__shfl_sync(~0u, {c(self.value)}, 0)")

    def run(self, warp: Machine) -> None:
        warp.put(self.target, 1, np.full((warp.lanes, 1, 1), warp.spread(self.value, 1)[0, 0]).view(np.uint8))
