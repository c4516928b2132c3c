"""Runs a whole launch: makes blocks resident, schedules their warps, and judges how they end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from warploom.compiler.occupancy import occupancy
from warploom.errors import DeadlockError, MemoryAccessError, RaceError, SimulationError
from warploom.ir.kernel import Kernel
from warploom.ir.launch import Launch
from warploom.isa.machine import Blocked
from warploom.sim.deadlock import deadlock
from warploom.sim.execution import MAX_LAPS, run_warp
from warploom.sim.order import Actor
from warploom.sim.state import Buffer, Cluster, Grid, Write
from warploom.sim.warp import Observer, Warp

POISONS = (0xFF, 0x00, 0x7B)  # bytes that make NaN, zero and a huge number: `max` would hide the first two


class Resident:
    """A cluster that has started, and where each of its warps is."""

    def __init__(self, cluster: Cluster, observer: Observer | None) -> None:
        self.cluster = cluster
        self.running: dict[Actor, Iterator[Blocked]] = {}
        self.waiting: dict[Actor, Blocked] = {}
        for block in cluster.blocks:
            warps = [Warp(block, index, observer) for index in range(block.grid.kernel.warps)]
            block.warps += warps
            cluster.warps += warps
            self.running.update({warp: run_warp(warp) for warp in warps})

    def advance(self) -> bool:
        """Runs each warp that can go on until it must wait. Returns whether any could."""
        moved = False
        for warp, coroutine in list(self.running.items()):
            if warp not in self.waiting or self.waiting[warp].ready():
                moved = True
                if (blocked := next(coroutine, None)) is not None:
                    self.waiting[warp] = blocked
                else:
                    del self.running[warp]
        return moved


def _room(kernel: Kernel, launch: Launch) -> int:
    """How many clusters the chip holds at once."""
    per_sm = occupancy(kernel, registers=0).blocks  # those are known only to the vendor's compiler
    return max(1, kernel.target.sms * per_sm // math.prod(launch.cluster))


class Scheduler:
    """Runs each cluster as far as it can go. Only a write to a semaphore lets one that is stuck go further."""

    def __init__(self, grid: Grid, observer: Observer | None) -> None:
        self.grid, self.observer = grid, observer
        self.residents: dict[Cluster, Resident] = {}

    def run(self) -> None:
        grid, launch = self.grid, self.grid.launch
        room = _room(grid.kernel, launch)
        while grid.unstarted:
            self._make_room(room - 1, filled_sms=grid.kernel.target.sms)
            cluster = Cluster(grid, grid.unstarted.popleft())
            self.residents[cluster] = Resident(cluster, self.observer)
            self._resume([cluster])
        self._make_room(0, filled_sms=0)

    def _resume(self, clusters: Iterable[Cluster]) -> bool:
        """Runs these, and those that they wake. Returns whether any could go on."""
        moved, woken = False, self.grid.woken
        woken += clusters
        while woken:
            resident = self.residents.get(woken.pop())
            while resident and resident.advance():
                moved = True
            if resident and not resident.running:
                del self.residents[resident.cluster]
                for block in resident.cluster.blocks:
                    block.check_exit()
                    self.grid.finished_blocks += 1
        return moved

    def _make_room(self, most: int, filled_sms: int) -> None:
        while len(self.residents) > most:
            if not self._resume(self.residents):  # a plain store or an atomic may have set a semaphore, and woken none
                stuck = [{w: each.waiting.get(w) for w in cluster.warps} for cluster, each in self.residents.items()]
                raise deadlock(stuck, filled_sms)


def _run(grid: Grid, observer: Observer | None = None) -> None:
    """Adds to a report whatever was odd before it."""
    scheduler = Scheduler(grid, observer)
    try:
        scheduler.run()
    except SimulationError as error:
        junk = [*grid.undefined.values()]
        if isinstance(error, RaceError | DeadlockError):
            notes = [warp.suspicion for cluster in scheduler.residents for warp in cluster.warps if warp.suspicion][:1]
        else:
            notes, junk = [], [*junk, *grid.uninitialised.values()]
        notes += [f"This may be the cause: {text}" for text in junk]
        raise type(error)("\n".join([str(error), *notes])) from None


def simulate_launch(
    kernel: Kernel, launch: Launch, buffers: Sequence[Buffer], observer: Observer | None = None
) -> None:
    """Runs the launch on the buffers, in place.

    Uninitialised memory and undefined results hold a poison pattern. If any arose, the launch runs again with the other
    patterns, and a write to global memory that changes is the fault. Dropping junk, as ragged tiles do, is none.
    """
    with np.errstate(all="ignore"):
        latest = first = Grid(kernel, launch, buffers, POISONS[0])
        try:
            _run(first, observer)
        finally:
            print("".join(first.output), end="")
        unset = [
            *first.uninitialised.values(),
            *(f"a register tile starts without a value:\n{span}" for span in kernel.undefined),
        ]
        suspects = [*(f"there is {text}" for text in first.undefined.values()), *unset]
        for poison in POISONS[1:] if suspects else ():
            latest.undo()
            latest = Grid(kernel, launch, buffers, poison)
            latest.lap_limit = max(first.longest_loop, MAX_LAPS)
            _run(latest)
            if place := _first_difference(first.writes, latest.writes):
                error, what = (MemoryAccessError, "uninitialised") if unset else (SimulationError, "undefined")
                raise error("\n".join([f"an {what} value reaches {place}", *suspects]))


def _first_difference(writes: list[Write], others: list[Write]) -> str | None:
    for one, other in itertools.zip_longest(writes, others):
        write = one or other
        changed = np.ones(len(write.offsets), bool)
        if one and other and np.array_equal(one.offsets, other.offsets) and one.new.shape == other.new.shape:
            changed = (one.new != other.new).any(axis=1)
        if changed.any():
            return f"{write.memory.describe(int(write.offsets[changed.argmax()]))}, written by {write.event}"
    return None
