"""Makes a copy of a compiled kernel that reads the clock around each of its regions and waits.

Each watched warp fills a log of its own in global memory, with entries of two words:

    0: wall time and cycle at entry     1: the same at exit     2: how many marks it met, kept or not
    then for each mark: a tag and the cycle. A tag is `END`, or a site's number with a barrier's index above it.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from warploom.compiler.roles import distinct_names
from warploom.dtypes import int32, int64, uint32
from warploom.errors import Span
from warploom.ir import core
from warploom.ir import operators as op
from warploom.ir.builder import Builder
from warploom.ir.core import Block, Statement
from warploom.ir.expr import TRUE, Expr, Registers, Var, apply, as_expr, cast, index
from warploom.ir.kernel import Kernel
from warploom.ir.memory import BarrierMemory
from warploom.isa import buffer, cp_async, mbarrier, sync, tma, wgmma
from warploom.isa.clock import FromFirstLane, ReadClock, RegionMark
from warploom.isa.machine import Address
from warploom.isa.memory import Store
from warploom.targets import Target

ENTRY, EXIT, COUNT, HEADER = range(4)
ENTRY_BYTES = 8
END, SITE_BITS = 0, 16

WAITS = {
    sync.SyncWarps: "other warps",
    sync.ClusterWait: "the cluster",
    sync.Acquire: "a semaphore",
    cp_async.CopyWait: "copy_async",
    buffer.DirectWait: "copy_async",
    tma.TmaWait: "TMA stores",
    wgmma.WgmmaWait: "products",
}


class Site(NamedTuple):
    """A stretch of the kernel that is timed."""

    kind: str  # "region" or "wait"
    name: str
    span: Span | None


def with_regions(target: Target) -> Target:
    """Only for such a target does `self.region` leave marks, so no other kernel can be changed by them."""
    return replace(target, features=target.features | {"regions"})


def add_timers(kernel: Kernel, grid: tuple[int, int, int], every: int, marks: int) -> tuple[Kernel, dict[int, Site]]:
    """The copy, and its sites by number. It watches one block in `every`.

    It takes one more tensor than the kernel: the logs, as `[watched blocks, warps, HEADER + marks, 2]`.
    """
    timed = copy.copy(kernel)
    timed.body, timed.dependent = [], False  # a launch that overlaps another would be charged for its time
    timers = _Timers(timed, grid, every, marks)
    tensors = len(kernel.pointers) - len(kernel.scratch)
    timed.pointers = [*kernel.pointers[:tensors], timers.logs, *kernel.pointers[tensors:]]
    timers.copy([*kernel.body, core.Return()], 0)
    return timed, {number: site for site, number in timers.sites.items()}


class _Log(Builder):
    """Beside busy tensor cores a store takes a hundred cycles to issue. So the lanes of a warp take turns to hold a
    mark in their registers, and store them together now and then. Only in part of a warp is each stored at once."""

    def __init__(self, kernel: Kernel, grid: tuple[int, int, int], every: int, marks: int) -> None:
        super().__init__(kernel)
        self.logs, self.marks, self.lanes = Var("logs", int64, divisor=16), marks, kernel.target.warp_size
        self.count, self.first_held = Var("marks", int32), Var("first_held", int32)
        self.whole_warp = True
        self.unchecked = 0  # the most marks, on any way here, since room was made

        x, y, z = kernel.block
        block = x + (y + z * grid[1]) * grid[0]
        self.watched = self.let("watched", (block % every).equals(0))
        number = cast(block // every * kernel.warps + kernel.warp, int64)
        self.start = self.let("log", number * ((HEADER + marks) * ENTRY_BYTES))
        self.emit(core.Let(self.count, apply(op.SELECT, self.watched, 0, as_expr(marks))))  # other logs start full
        self.emit(core.Let(self.first_held, self.count))
        self.held = self.entry(as_expr(END))
        self.note(ENTRY, None)

    def entry(self, first: Expr | None) -> Registers:
        """`first`, or else the wall time, and the cycle."""
        entry = Registers("entry", uint32, 2)
        self.emit(core.Declare(entry))
        self.emit(ReadClock(entry[0], wall=True) if first is None else core.Map(entry[0], cast(first, uint32), 1))
        self.emit(ReadClock(entry[1]))
        return entry

    def store(self, entry: Registers, position: Expr, when: Expr) -> None:
        address = Address(self.start + cast(position, int64) * ENTRY_BYTES, self.logs)
        self.emit(Store(core.Run(entry, as_expr(0), 2), address, when))

    def note(self, position: int, first: Expr | None) -> None:
        self.store(self.entry(first), as_expr(position), self.watched & self.kernel.lane.equals(0))

    def mark(self, tag: Expr) -> None:
        if self.unchecked == self.lanes // 2:
            self.make_room()
        entry, lane, i = self.entry(tag), self.kernel.lane, index(2)
        if self.whole_warp:
            its_turn = lane.equals(self.count % self.lanes)
            self.emit(core.Map(self.held[i], apply(op.SELECT, its_turn, entry[i], self.held[i]), 2))
            self.unchecked += 1
        else:
            self.store(entry, self.count + HEADER, lane.equals(0) & (self.count < self.marks))
        self.emit(core.Assign(self.count, self.count + 1))

    def make_room(self) -> None:
        """Leaves at least half of the lanes free."""
        if self.whole_warp:
            self.flush(self.count - self.first_held >= self.lanes // 2)

    def flush(self, when: Expr = TRUE) -> None:
        own = self.first_held + (self.kernel.lane - self.first_held) % self.lanes
        self.store(self.held, own + HEADER, when & (own < self.count) & (own < self.marks))
        self.emit(core.Assign(self.first_held, apply(op.SELECT, when, self.count, self.first_held)))
        self.unchecked = 0

    @contextmanager
    def in_part_of_a_warp(self) -> Iterator[None]:
        self.flush()
        self.whole_warp = False
        yield
        self.whole_warp = True
        self.emit(core.Declare(count := Registers("count", int32, 1)))
        self.emit(FromFirstLane(count[0], self.count))
        self.emit(core.Assign(self.count, count[0]))
        self.emit(core.Assign(self.first_held, self.count))


class _Timers(_Log):
    def __init__(self, kernel: Kernel, grid: tuple[int, int, int], every: int, marks: int) -> None:
        super().__init__(kernel, grid, every, marks)
        self.sites: dict[Site, int] = {}
        self.barriers = distinct_names([each for each in kernel.shared_memories if isinstance(each, BarrierMemory)])

    def begin(self, kind: str, name: str, barrier: Expr | int = 0) -> None:
        number = self.sites.setdefault(Site(kind, name, self.span), len(self.sites) + 1)
        self.mark(cast(as_expr(barrier), int32) * (1 << SITE_BITS) + number)

    def end(self, regions: int = 1) -> None:
        for _ in range(regions):
            self.mark(as_expr(END))

    def copy(self, block: Block, regions: int) -> None:
        """`regions` have been opened since the innermost loop began."""
        for statement in _regions_within_roles(block):
            self.span = statement.span
            match statement:
                case _ if not any(map(_matters, core.walk([statement]))):
                    self.block.append(statement)
                case RegionMark(None):
                    regions -= 1
                    self.end()
                case RegionMark(str(name)):
                    regions += 1
                    self.begin("region", name)
                case core.Break() | core.Continue():
                    self.end(regions)
                    self.emit(statement)
                case core.Return():  # what is still open ends at the exit
                    self.note(EXIT, None)
                    self.note(COUNT, self.count)
                    self.flush()
                    self.emit(statement)
                case core.If(condition, then, otherwise):
                    self.emit(
                        core.If(
                            condition, self.copied(then, regions), self.copied(otherwise, regions), span=statement.span
                        )
                    )
                case core.Scope(body, group) if self.whole_warp and not group.is_whole(self.lanes):
                    with self.in_part_of_a_warp():
                        self.emit(replace(statement, body=self.copied(body, regions)))
                case core.Scope(body):
                    self.emit(replace(statement, body=self.copied(body, regions)))
                case core.Nested(body):
                    with self.into([]) as lap:
                        self.make_room()
                        self.copy(body, 0)
                    self.emit(replace(statement, body=lap))
                    self.make_room()
                case mbarrier.BarrierWait(barrier):
                    self.wait(statement, self.barriers[barrier.memory], barrier.index)
                case _:
                    self.wait(statement, WAITS[type(statement)])

    def copied(self, block: Block, regions: int) -> Block:
        """A block that a warp may skip."""
        before = self.unchecked
        with self.into([]) as copied:
            self.copy(block, regions)
        self.unchecked = max(before, self.unchecked)
        return copied

    def wait(self, statement: Statement, name: str, barrier: Expr | int = 0) -> None:
        self.begin("wait", name, barrier)
        self.block.append(statement)
        self.end()


def _matters(statement: Statement) -> bool:
    jumps = core.Break, core.Continue, core.Return
    return isinstance(statement, (RegionMark, mbarrier.BarrierWait, *jumps, *WAITS))


def _regions_within_roles(block: Block) -> Block:
    """A region that holds just one group moves into it: ptxas honours register budgets only for adjacent roles."""
    result: Block = []
    for statement in block:
        match *result[-2:], statement:
            case RegionMark(str()) as begin, core.Scope(body) as role, RegionMark(None) if role.member != TRUE:
                result[-2:] = [replace(role, body=[begin, *body, statement])]
            case _:
                result.append(statement)
    return result
