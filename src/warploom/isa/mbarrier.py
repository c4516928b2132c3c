"""mbarriers: a phase ends when the expected arrivals, and the announced bytes, have all come."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from warploom.ir.expr import Expr, as_expr
from warploom.ir.memory import BarrierRef
from warploom.isa.machine import Address, Blocked, Instruction, Machine, Writer


@dataclass(eq=False)
class BarrierInit(Instruction):
    barrier: BarrierRef
    arrivals: int

    def text(self, c: Writer) -> str:
        init = "mbarrier.init.shared.b64 [$barrier], $arrivals;"
        return c.ptx("barrier_init", init, barrier=Address.of(self.barrier), arrivals=as_expr(self.arrivals))

    def run(self, warp: Machine) -> None:
        warp.init_barrier(self.barrier, self.arrivals)


class BarrierInitFence(Instruction):
    """Publishes new barriers to the copy engine and to the cluster."""

    def text(self, c: Writer) -> str:
        return c.ptx("barrier_init_fence", "fence.mbarrier_init.release.cluster;") if c.target.has("cluster") else ""

    def run(self, warp: Machine) -> None:
        warp.publish_barriers()


@dataclass(eq=False)
class BarrierArrive(Instruction):
    """Every active thread announces `nbytes`, if given, and then arrives `arrivals` times."""

    barrier: BarrierRef
    arrivals: int = 1
    nbytes: Expr | None = None
    scope: str = "cta"

    def text(self, c: Writer) -> str:
        address = Address.of(self.barrier)
        if not c.target.has("cluster"):
            arrive = " mbarrier.arrive.shared.b64 state, [$barrier];" * self.arrivals
            return c.ptx("barrier_arrive", f".reg .b64 state;{arrive}", barrier=address)
        name = "barrier_arrive" + "_remote" * (address.rank is not None)
        form = f"release.{self.scope}.shared::{'cta' if address.rank is None else 'cluster'}.b64"
        if self.nbytes is not None:
            arrive = f"mbarrier.arrive.expect_tx.{form} _, [$barrier], $bytes;"
            return c.ptx(f"{name}_expecting", arrive, barrier=address, bytes=self.nbytes)
        count = f", {self.arrivals}" * (self.arrivals > 1)
        return c.ptx(name, f"mbarrier.arrive.{form} _, [$barrier]{count};", barrier=address)

    def run(self, warp: Machine) -> None:
        barrier, threads = warp.barrier(self.barrier), int(warp.active.sum())
        if self.nbytes is not None:
            barrier.expect(warp, threads * warp.uniform(self.nbytes))
        barrier.arrive(warp, threads * self.arrivals)


@dataclass(eq=False)
class BarrierExpect(Instruction):
    barrier: BarrierRef
    nbytes: int

    def text(self, c: Writer) -> str:
        expect = "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$barrier], $bytes;"
        return c.ptx("barrier_expect", expect, barrier=Address.of(self.barrier), bytes=as_expr(self.nbytes))

    def run(self, warp: Machine) -> None:
        warp.barrier(self.barrier).expect(warp, self.nbytes)


@dataclass(eq=False)
class BarrierWait(Instruction):
    """Passes while the current phase's parity differs from `parity`."""

    barrier: BarrierRef
    parity: Expr
    scope: str = "cta"

    def text(self, c: Writer) -> str:
        poll = (
            f"try_wait.parity.acquire.{self.scope}.shared::cta"
            if c.target.has("cluster")
            else "test_wait.parity.shared"
        )
        wait = f".reg .pred done; AGAIN: mbarrier.{poll}.b64 done, [$barrier], $parity; @!done bra AGAIN;"
        return c.ptx("barrier_wait", wait, barrier=Address.of(self.barrier), parity=self.parity)

    def run(self, warp: Machine) -> Iterator[Blocked]:
        return warp.barrier(self.barrier).wait(warp, warp.uniform(self.parity))
