"""Adds the proxy fences that a kernel's author does not write.

The copy engine and the tensor cores reach shared memory through another proxy than threads do, and no barrier orders
the two. So a warp fences before its next signal that may reach an engine, if since its last fence it has

- read bytes that TMA may refill, or
- written bytes that an engine may use, in a kernel where a `gemm` reads what threads wrote.

Bytes that are counted in on an mbarrier arrive after their writer has gone on, so for those each waiter fences.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from itertools import pairwise

from warploom.ir import core
from warploom.ir.core import Block, Statement, all_blocks, walk
from warploom.ir.kernel import Kernel
from warploom.ir.memory import BarrierMemory, SharedMemory
from warploom.isa import tcgen05
from warploom.isa.atomics import RELEASING, Atomic
from warploom.isa.cp_async import CopyArrive, CopyAsync, CopyWait
from warploom.isa.machine import Instruction
from warploom.isa.mbarrier import BarrierArrive, BarrierWait
from warploom.isa.memory import Load, LoadMatrix, StoreAsync
from warploom.isa.sync import ClusterArrive, ClusterWait, FenceProxy, Release, SyncWarp, SyncWarps
from warploom.isa.tma import TmaLoad, TmaStore
from warploom.isa.wgmma import Wgmma, WgmmaWait

Engine = TmaLoad | TmaStore | Wgmma | tcgen05.Mma | tcgen05.Copy
Signal = SyncWarp | SyncWarps | ClusterArrive | BarrierArrive | CopyArrive | StoreAsync | tcgen05.Commit | Release
Looping = core.For | core.Loop
Warps = frozenset[int]


def add_proxy_fences(kernel: Kernel) -> None:
    statements = list(walk(kernel.body))
    if not any(isinstance(statement, Engine) for statement in statements):
        return
    exposed = set(_exposed_accesses(kernel))
    copies = any(isinstance(access, CopyAsync) for access in exposed)

    counting = {access.barrier.memory for access in exposed if isinstance(access, StoreAsync)}
    counting |= {s.barrier.memory for s in statements if copies and isinstance(s, CopyArrive)}
    _fence(kernel, after={s for s in statements if isinstance(s, BarrierWait) and s.barrier.memory in counting})

    owing: set[Statement] = {access for access in exposed if isinstance(access, Load | LoadMatrix)}
    if kernel.threads_feed_gemm:
        owing |= {access for access in exposed if not isinstance(access, CopyAsync | StoreAsync)}
        owing |= {s for s in statements if copies and isinstance(s, CopyWait)}
    ends: set[Statement] = {s for s in statements if isinstance(s, Engine if kernel.threads_feed_gemm else TmaLoad)}
    leading = _leading_to(ends, kernel)
    _fence(kernel, before=set(_waits_just_before(_due(kernel, owing, leading), owing, kernel)))
    _fence(kernel, before=_due(kernel, owing, leading))


def _due(kernel: Kernel, owing: set[Statement], leading: set[Statement]) -> set[Statement]:
    debts = _Debts(owing, leading, kernel.target.warp_size)
    debts.follow(kernel.body, frozenset(range(kernel.warps)), frozenset())
    return debts.due


def _waits_just_before(due: set[Statement], owing: set[Statement], kernel: Kernel) -> Iterator[Statement]:
    """A fence that would follow a wait for products goes before it, where the tensor cores hide it."""
    for block in all_blocks(kernel.body):
        for wait, following in pairwise(block):
            if isinstance(wait, WgmmaWait) and not isinstance(following, Looping):
                inside = set(walk([following]))
                if inside & due and not inside & owing:
                    yield wait


def _fence(kernel: Kernel, before: Set[Statement] = frozenset(), after: Set[Statement] = frozenset()) -> None:
    for block in all_blocks(kernel.body):
        for position, statement in reversed(list(enumerate(block))):
            if statement in before or statement in after:
                block.insert(position + (statement in after), FenceProxy(span=statement.span, added="between proxies"))


def _places(body: Block) -> dict[Statement, int]:
    """For each statement, a number that grows along the text and is the same throughout a loop."""
    places: dict[Statement, int] = {}
    for place, statement in enumerate(walk(body)):
        if statement not in places:
            places |= dict.fromkeys(walk([statement]) if isinstance(statement, Looping) else [statement], place)
    return places


def _exposed_accesses(kernel: Kernel) -> Iterator[Instruction]:
    """The accesses by threads which a conflicting one by an engine may follow."""
    tiles = {memory.base: memory for memory in kernel.shared_memories if not isinstance(memory, BarrierMemory)}
    accesses = [
        (statement, tiles[base], place)
        for statement, place in _places(kernel.body).items()
        if isinstance(statement, Instruction)
        for base in statement.variables() & tiles.keys()
    ]
    last_use = {memory: place for access, memory, place in accesses if isinstance(access, Engine)}
    last_fill = {memory: place for access, memory, place in accesses if isinstance(access, TmaLoad)}
    for access, memory, place in accesses:
        rivals = last_fill if isinstance(access, Load | LoadMatrix) else last_use
        if not isinstance(access, Engine) and any(_meet(memory, place, *rival) for rival in rivals.items()):
            yield access


def _meet(memory: SharedMemory, place: int, other: SharedMemory, other_place: int) -> bool:
    """Other warps may use one allocation at any time. Two that share bytes take turns, in the order of the text."""
    overlap = memory.start < other.start + other.layout.nbytes and other.start < memory.start + memory.layout.nbytes
    return overlap and (memory.root is other.root or other_place >= place)


def _is_signal(statement: Statement) -> bool:
    return isinstance(statement, Signal) or (isinstance(statement, Atomic) and statement.order in RELEASING)


def _awaits(wait: Statement, signal: Statement) -> bool:
    match signal:
        case SyncWarp() | SyncWarps():
            return wait is signal
        case ClusterArrive():
            return isinstance(wait, ClusterWait)
        case BarrierArrive() | CopyArrive() | StoreAsync() | tcgen05.Commit():
            return isinstance(wait, BarrierWait) and wait.barrier.memory is signal.barrier.memory
    return True  # through global memory, it may be seen anywhere


def _leading_to(ends: set[Statement], kernel: Kernel) -> set[Statement]:
    """The `ends`, and the signals from which some series of waits and signals leads to one."""
    places = _places(kernel.body)
    runners: dict[Statement, Sequence[int]] = dict.fromkeys(places, range(kernel.warps))
    for scope in (statement for statement in places if isinstance(statement, core.Scope)):  # the outermost first
        runners |= dict.fromkeys(walk(scope.body), scope.group.warps(kernel.target.warp_size))
    signals = {statement for statement in places if _is_signal(statement)}
    waits = [statement for statement in places if isinstance(statement, Signal | BarrierWait | ClusterWait | Engine)]
    last = [-1] * kernel.warps  # each warp's last place that leads to an end
    leading: set[Statement] = set()
    while ends:
        leading |= ends
        for statement in ends:
            for warp in runners[statement]:
                last[warp] = max(last[warp], places[statement])
        heeded = [wait for wait in waits if any(last[warp] >= places[wait] for warp in runners[wait])]
        ends = {signal for signal in signals - leading if any(_awaits(wait, signal) for wait in heeded)}
    return leading


class _Debts:
    """Follows which warps owe a fence, and gathers the statements before which one is due."""

    def __init__(self, owing: set[Statement], leading: set[Statement], lanes: int) -> None:
        self.owing, self.leading, self.lanes = owing, leading, lanes
        self.due: set[Statement] = set()
        self.jumping: Warps = frozenset()  # those that owe one at a `break` or `continue` of the current loop

    def follow(self, block: Block, running: Warps, debtors: Warps) -> Warps:
        """Those that may owe a fence after the block, given those that do before it."""
        for statement in block:
            match statement:
                case core.Scope(body, group):
                    inside = frozenset(group.warps(self.lanes))
                    spared = inside if group.is_whole(self.lanes) else frozenset()  # a lane fences only for itself
                    debtors = (debtors - spared) | self.follow(body, inside, debtors & inside)
                case core.If(_, then, otherwise):
                    debtors = self.follow(then, running, debtors) | self.follow(otherwise, running, debtors)
                case core.For(body) | core.Loop(body):
                    outer, self.jumping = self.jumping, frozenset()
                    for _ in range(2):  # the second lap starts with all that any lap can leave
                        debtors |= self.follow(body, running, debtors) | self.jumping
                    self.jumping = outer
                case core.Break() | core.Continue():
                    self.jumping |= debtors
                case FenceProxy(space="shared"):
                    debtors = frozenset()
                case SyncWarp(added="after a wait"):
                    pass  # it belongs to the wait, and lets no other warp go on
                case _ if (
                    debtors and statement in self.leading and (_is_signal(statement) or isinstance(statement, TmaLoad))
                ):
                    self.due.add(statement)
                    debtors = frozenset()
            if statement in self.owing:
                debtors = running
        return debtors
