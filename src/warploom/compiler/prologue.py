"""Adds what a kernel does on entry: it initialises its barriers and fetches its tensor maps."""

from __future__ import annotations

from warploom.compiler.context import Lowering
from warploom.ir.core import walk
from warploom.ir.expr import as_expr
from warploom.ir.kernel import Kernel
from warploom.ir.memory import BarrierMemory, BarrierRef
from warploom.isa.launch_control import TryCancel
from warploom.isa.mbarrier import BarrierInit, BarrierInitFence
from warploom.isa.sync import ClusterArrive, ClusterWait
from warploom.isa.tcgen05 import Commit
from warploom.isa.tma import PrefetchMap, TmaLoad

REASON = "for new barriers"


def _reaches_other_barriers(kernel: Kernel) -> bool:
    for statement in walk(kernel.body):
        if isinstance(statement, TmaLoad | Commit) and statement.multicast is not None:
            return True
        if isinstance(statement, TryCancel) and statement.multicast:
            return True
        if any(isinstance(part, BarrierRef) and part.rank is not None for part in statement.operands()):
            return True
    return False


def add_prologue(kernel: Kernel) -> None:
    b = Lowering(kernel)
    barriers = [memory for memory in kernel.shared_memories if isinstance(memory, BarrierMemory)]
    with b.into([]) as prologue:
        with b.subgroup(kernel.threads - kernel.target.warp_size, 1):
            for parameter in kernel.maps:
                b.emit(PrefetchMap(parameter))
        if barriers:
            with b.one_thread():
                for memory in barriers:
                    for position, arrivals in enumerate(memory.counts):
                        b.emit(BarrierInit(BarrierRef(memory, as_expr(position)), arrivals, span=memory.span))
                b.emit(BarrierInitFence(added=REASON))
            b.sync(REASON)
            if _reaches_other_barriers(kernel) or kernel.cta_group == 2:  # a pair allocates once both have started
                b.emit(ClusterArrive(release=False, added=REASON))  # the fence above has released the barriers
                b.emit(ClusterWait(added=REASON))
    kernel.body[:0] = prologue if barriers or kernel.maps else []
