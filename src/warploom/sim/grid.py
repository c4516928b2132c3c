"""Runs a whole launch: makes blocks resident, schedules their warps, and judges how they end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from warploom.errors import DeadlockError, MemoryAccessError, RaceError
from warploom.ir.kernel import Kernel
from warploom.ir.launch import Launch
from warploom.isa.machine import Blocked
from warploom.sim.deadlock import deadlock
from warploom.sim.execution import run_warp
from warploom.sim.order import Actor
from warploom.sim.state import Buffer, Cluster, Grid, Write
from warploom.sim.warp import Observer, Warp

MAX_THREADS_AN_SM, MAX_BLOCKS_AN_SM = 2048, 16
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
    per_sm = min(
        MAX_BLOCKS_AN_SM,
        MAX_THREADS_AN_SM // launch.threads,
        kernel.target.shared_bytes // max(launch.shared_bytes, 1),
    )
    return max(1, kernel.target.sms * per_sm // math.prod(launch.cluster))


def _run(grid: Grid, observer: Observer | None = None) -> None:
    launch, room = grid.launch, _room(grid.kernel, grid.launch)
    corners = itertools.product(
        *(range(0, size, step) for size, step in zip(launch.grid[::-1], launch.cluster[::-1], strict=True))
    )
    residents: list[Resident] = []
    try:
        for corner in itertools.chain(corners, [None]):
            if corner is not None and len(residents) < room:
                residents.append(Resident(Cluster(grid, corner[::-1]), observer))
            elif residents:
                stuck = [{warp: each.waiting.get(warp) for warp in each.cluster.warps} for each in residents]
                raise deadlock(stuck, filled_sms=0 if corner is None else grid.kernel.target.sms)
            while any([resident.advance() for resident in residents]):  # noqa: C419 (every cluster takes its turn)
                for resident in [resident for resident in residents if not resident.running]:
                    residents.remove(resident)
                    for block in resident.cluster.blocks:
                        block.check_exit()
                        grid.finished_blocks += 1
    except (RaceError, DeadlockError) as error:
        suspicions = [warp.suspicion for resident in residents for warp in resident.cluster.warps if warp.suspicion]
        raise type(error)("\n".join([str(error), *suspicions[:1]])) from None


def simulate_launch(
    kernel: Kernel, launch: Launch, buffers: Sequence[Buffer], observer: Observer | None = None
) -> None:
    """Runs the launch on the buffers, in place.

    Uninitialised memory holds a poison pattern. If any was read, the launch runs again with the other patterns, and a
    write to global memory that changes is the fault. Reading junk and dropping it, as ragged tiles do, is none.
    """
    with np.errstate(all="ignore"):
        latest = first = Grid(kernel, launch, buffers, POISONS[0])
        try:
            _run(first, observer)
        except MemoryAccessError as error:
            causes = (f"This may be the cause: {text}" for text in first.uninitialised.values())
            raise MemoryAccessError("\n".join([str(error), *causes])) from None
        finally:
            print("".join(first.output), end="")
        suspects = [
            *first.uninitialised.values(),
            *(f"a register tile starts without a value:\n{span}" for span in kernel.undefined),
        ]
        for poison in POISONS[1:] if suspects else ():
            latest.undo()
            latest = Grid(kernel, launch, buffers, poison)
            _run(latest)
            if place := _first_difference(first.writes, latest.writes):
                raise MemoryAccessError("\n".join([f"an uninitialised value reaches {place}", *suspects]))


def _first_difference(writes: list[Write], others: list[Write]) -> str | None:
    for one, other in itertools.zip_longest(writes, others):
        write = one or other
        changed = np.ones(len(write.offsets), bool)
        if one and other and np.array_equal(one.offsets, other.offsets) and one.new.shape == other.new.shape:
            changed = (one.new != other.new).any(axis=1)
        if changed.any():
            return f"{write.memory.describe(int(write.offsets[changed.argmax()]))}, written by {write.event}"
    return None
