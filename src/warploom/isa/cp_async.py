"""cp.async: each thread copies a few bytes from global to shared memory, in batches that it later waits for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warploom.ir import operators as op
from warploom.ir.expr import Expr, apply, as_expr
from warploom.ir.memory import BarrierRef
from warploom.isa.machine import Address, Blocked, Instruction, Machine, Writer

EVICTIONS = ("first", "last")
# For later GPUs ptxas can garble a copy that has both a policy and a uniform register in its shared address. The result
# names registers that nothing set, and traps. A hint changes no value, so it is left out there.
TAKES_HINTS = ("sm_80", "sm_86", "sm_87", "sm_89")


def cache_hint(evict: str | None) -> tuple[str, str, str]:
    """For an instruction with an L2 eviction policy: what precedes it, its modifier and its extra operand."""
    if evict is None:
        return "", "", ""
    return (
        f".reg .b64 policy; createpolicy.fractional.L2::evict_{evict}.b64 policy, 1.0; ",
        ".L2::cache_hint",
        ", policy",
    )


@dataclass(eq=False)
class CopyAsync(Instruction):
    """Where `inside` is false it writes zeros; where `mask` is false it does nothing."""

    target: Address
    source: Address
    width: int
    inside: Expr
    mask: Expr
    evict: str | None
    operation = "a `copy_async`"

    def text(self, c: Writer) -> str:
        policy, modifier, operand = cache_hint(self.evict if c.target.name in TAKES_HINTS else None)
        level = "cg" if self.width == 16 else "ca"
        operands: dict[str, Any] = {"target": self.target, "source": self.source}
        operands["bytes"] = apply(op.SELECT, self.inside, as_expr(self.width), as_expr(0))
        copy = f"cp.async.{level}.shared.global{modifier}.L2::128B [$target], [$source], {self.width}, $bytes{operand};"
        return c.ptx(f"copy_async_{self.width}", f"{policy}@p {copy}", when=self.mask, **operands)

    def run(self, warp: Machine) -> None:
        mask, stamp = warp.value(self.mask), warp.batches("cp.async").stamp(engine=False)
        sources, targets = (warp.spread(address.offset, self.count) for address in (self.source, self.target))
        data = warp.load(warp.memory(self.source), sources, self.width, mask & warp.value(self.inside), stamp)
        warp.store(warp.shared(), targets, data, mask, stamp)


class CopyCommit(Instruction):
    def text(self, c: Writer) -> str:
        return c.ptx("copy_commit", "cp.async.commit_group;")

    def run(self, warp: Machine) -> None:
        warp.batches("cp.async").commit()


@dataclass(eq=False)
class CopyArrive(Instruction):
    """Closes a batch. Each active thread arrives once, when all its copies so far have landed."""

    barrier: BarrierRef

    def text(self, c: Writer) -> str:
        arrive = "cp.async.mbarrier.arrive.noinc.shared.b64 [$barrier]; cp.async.commit_group;"
        return c.ptx("copy_arrive", arrive, barrier=Address.of(self.barrier))

    def run(self, warp: Machine) -> None:
        batches = warp.batches("cp.async")
        warp.barrier(self.barrier).arrive(warp, int(warp.active.sum()), batches.stamp(engine=False))
        batches.commit()


@dataclass(eq=False)
class CopyWait(Instruction):
    pending: int

    def text(self, c: Writer) -> str:
        return c.ptx(f"copy_wait_{self.pending}", f"cp.async.wait_group {self.pending};")

    def run(self, warp: Machine) -> Iterator[Blocked]:
        return warp.batches("cp.async").wait(self.pending)
