"""The ways in which the mutation test breaks one piece of a lowered kernel's synchronisation."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace

from warploom.ir.core import Block, Statement
from warploom.ir.expr import as_expr
from warploom.ir.kernel import Kernel
from warploom.isa import atomics, buffer, cp_async, mbarrier, sync, tcgen05, tma, wgmma

REMOVABLE = {
    sync.SyncWarp: "warp sync",
    sync.SyncWarps: "sync",
    sync.ClusterArrive: "cluster barrier",  # with its wait, if one line has both
    sync.ClusterWait: "cluster barrier",
    sync.FenceProxy: "proxy fence",
    sync.Acquire: "semaphore lock",
    sync.Release: "semaphore release",
    sync.WaitPreviousKernel: "wait for the previous kernel",
    mbarrier.BarrierInitFence: "fence of new barriers",
    mbarrier.BarrierArrive: "arrival",
    mbarrier.BarrierExpect: "announcement of bytes",
    mbarrier.BarrierWait: "barrier wait",
    cp_async.CopyCommit: "copy commit",
    cp_async.CopyWait: "copy wait",
    buffer.DirectWait: "copy wait",
    cp_async.CopyArrive: "arrival after copies",
    tma.TmaCommit: "store commit",
    tma.TmaWait: "store wait",
    wgmma.WgmmaFence: "wgmma fence",
    wgmma.WgmmaCommit: "wgmma commit",
    wgmma.WgmmaWait: "wgmma wait",
    tcgen05.Commit: "tcgen05 commit",
    tcgen05.WaitStore: "tcgen05 store wait",
    tcgen05.Dealloc: "tensor memory release",
}


def mutations(statement: Statement, parities: list[int]) -> Iterator[tuple[str, Statement | None]]:
    """Each change by name, and what then stands for the statement. `parities` are those that a wait was seen with."""
    if what := REMOVABLE.get(type(statement)):
        yield f"no {what}", None
    match statement:
        case cp_async.CopyWait() | tma.TmaWait() | wgmma.WgmmaWait():
            yield f"{what} one batch short", replace(statement, pending=statement.pending + 1)
        case mbarrier.BarrierWait():
            yield "parity inverted", replace(statement, parity=statement.parity ^ 1)
            if len(set(parities)) > 1:
                yield "parity never flipped", replace(statement, parity=as_expr(parities[0]))
        case mbarrier.BarrierInit():
            yield "count one too high", replace(statement, arrivals=statement.arrivals + 1)
            if statement.arrivals > 1:
                yield "count one too low", replace(statement, arrivals=statement.arrivals - 1)
        case mbarrier.BarrierArrive() | mbarrier.BarrierExpect() if statement.nbytes is not None:
            yield "16 bytes too many", replace(statement, nbytes=statement.nbytes + 16)
            yield "16 bytes too few", replace(statement, nbytes=statement.nbytes - 16)
        case atomics.Atomic() if statement.order != "relaxed":
            yield "atomic relaxed", replace(statement, order="relaxed")
            for half in ("acquire", "release") if statement.order == "acq_rel" else ():
                yield f"atomic only {half}s", replace(statement, order=half)
        case sync.ClusterArrive(release=True):
            yield "cluster barrier relaxed", replace(statement, release=False)


def mutated(kernel: Kernel, changes: dict[Statement, Statement | None]) -> Kernel:
    def rebuilt(block: Block) -> Block:
        kept = [copy.copy(new) for old in block if (new := changes.get(old, old)) is not None]
        for statement in kept:
            vars(statement).update({name: rebuilt(v) for name, v in vars(statement).items() if isinstance(v, list)})
        return kept

    mutant = copy.copy(kernel)
    mutant.body = rebuilt(kernel.body)
    return mutant
