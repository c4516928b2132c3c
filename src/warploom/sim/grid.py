"""Runs a whole launch: makes blocks resident, schedules their warps, and judges how they end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom.errors import DeadlockError, MemoryAccessError, RaceError
from warploom.ir.kernel import Kernel
from warploom.ir.launch import Launch, TensorMap
from warploom.ir.memory import BarrierMemory
from warploom.isa.machine import Blocked, Instruction
from warploom.sim.barriers import MBarrier, Queue, Rendezvous
from warploom.sim.deadlock import deadlock
from warploom.sim.execution import run_warp
from warploom.sim.memory import Atlas, History, Memory
from warploom.sim.order import Clock, Event, join
from warploom.sim.program import program_of
from warploom.sim.tensor_memory import TensorMemory
from warploom.sim.warp import VERBS, Warp

MAX_THREADS_AN_SM, MAX_BLOCKS_AN_SM = 2048, 16
POISONS = (0xFF, 0x00, 0x7B)  # bytes that make NaN, zero and a huge number: `max` would hide the first two
Observer = Callable[[Warp, Instruction], None]


@dataclass(frozen=True)
class Buffer:
    """A tensor argument: the bytes from its first element to its last."""

    address: int
    data: np.ndarray
    describe: Callable[[int], str]  # names the element at a byte offset
    initialised: bool = True
    owned: np.ndarray | None = None  # by byte, if its elements have gaps between them


@dataclass(frozen=True)
class Write:
    memory: Memory
    offsets: np.ndarray
    old: np.ndarray
    new: np.ndarray
    event: Event


class Block:
    def __init__(self, grid: Grid, cluster: Cluster, position: Sequence[int], rank: int) -> None:
        self.grid, self.cluster, self.rank = grid, cluster, rank
        self.name = f"block {tuple(position)}"
        self.specials = {
            "cluster_rank": np.int32(rank),
            **{f"block_{a}": np.int32(at) for a, at in zip("xyz", position, strict=True)},
        }
        size = grid.kernel.shared_bytes
        data, written = np.full(size, grid.poison, np.uint8), np.zeros(size, np.uint8)
        self.shared = Memory(
            "shared memory", data, 0, History(grid.program.shared_atlas), grid.describe_shared, written
        )
        self.tensor_memory = TensorMemory(grid.poison)
        self.barriers: dict[tuple[BarrierMemory, int], MBarrier] = {}
        self.meetings: dict[Any, Rendezvous] = {}
        self.queues: dict[Any, Queue] = {}
        self.warps = [Warp(self, index) for index in range(grid.kernel.warps)]

    def check_exit(self) -> None:
        """Whatever touches a block's shared memory must be over before its last warp exits."""
        self.tensor_memory.check_exit(self.name)
        known: Clock = {}
        for warp in self.warps:
            join(known, warp.publish())
        assert self.shared.history is not None
        uses = [
            (f"{self.shared.describe(int(at.starts[0]))} is {VERBS[kind]}", event)
            for kind, at, event in self.shared.history.events()
            if not event.precedes(known)
        ]
        uses += [
            (f"{barrier.name} is signalled", event)
            for barrier in self.barriers.values()
            for event in barrier.visits.values()
        ]
        for what, event in uses:
            if not event.has_passed(known) and getattr(event.agent, "kind", "") != "cp.async":
                remedy = getattr(event.agent, "remedy", "a barrier across the cluster, such as `cluster.sync()`")
                raise RaceError(f"{self.name} may exit before {what} by {event}\nMissing before the exit: {remedy}.")


class Cluster:
    def __init__(self, grid: Grid, corner: Sequence[int]) -> None:
        steps = itertools.product(*map(range, grid.launch.cluster[::-1]))
        positions = ([at + step for at, step in zip(corner, steps[::-1], strict=True)] for steps in steps)
        self.blocks = [Block(grid, self, position, rank) for rank, position in enumerate(positions)]
        warps = [warp for block in self.blocks for warp in block.warps]
        self.meeting = Rendezvous("the cluster's barrier", warps, counts_exited=False)
        self.running: dict[Warp, Iterator[Blocked]] = {warp: run_warp(warp) for warp in warps}
        self.waiting: dict[Warp, Blocked] = {}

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


class Grid:
    def __init__(
        self, kernel: Kernel, launch: Launch, buffers: Sequence[Buffer], poison: int, observer: Observer | None
    ) -> None:
        self.kernel, self.launch, self.poison = kernel, launch, poison
        self.observe: Observer = observer or (lambda warp, instruction: None)
        arguments: Any = launch.arguments
        self.scalars = {
            var: np.frombuffer(data, var.dtype.numpy)[0] for var, data in zip(kernel.scalars, arguments, strict=False)
        }
        self.maps = dict(
            zip(kernel.maps, (argument for argument in arguments if isinstance(argument, TensorMap)), strict=True)
        )
        self.blocks, self.finished_blocks = math.prod(launch.grid), 0
        self.program = program_of(kernel)
        self.resident: list[Cluster] = []
        self.semaphores: dict[int, Clock] = {}
        self.writes: list[Write] = []
        self.uninitialised: dict[Any, str] = {}
        self.output: list[str] = []
        self.print = self.output.append

        # Only tensors that the kernel may write, or that overlap one, can be raced on.
        named = dict(zip(kernel.pointers, buffers, strict=True))
        changed = [buffer for pointer, buffer in named.items() if pointer in self.program.outputs]
        history = History(Atlas())
        self.tensors = {}
        for pointer, buffer in named.items():
            shared = any(
                b.address < buffer.address + len(buffer.data) and buffer.address < b.address + len(b.data)
                for b in changed
            )
            written = None
            if not buffer.initialised:
                buffer.data[:], written = poison, np.zeros_like(buffer.data)
            self.tensors[pointer] = Memory(
                f"`{pointer.name}`",
                buffer.data,
                buffer.address,
                history if shared else None,
                buffer.describe,
                written,
                is_global=True,
                owned=buffer.owned,
            )

    def describe_shared(self, offset: int) -> str:
        names = []
        for memory in self.kernel.shared_memories:
            layout = memory.layout
            if 0 <= offset - memory.start < layout.nbytes:
                offsets = layout.offset(list(np.indices(layout.shape)))
                hits = np.argwhere(
                    (offsets <= offset - memory.start) & (offset - memory.start < offsets + layout.element_bytes)
                )
                names += [f"`{memory.name or 'a shared tile'}`{hit.tolist()}" for hit in hits[:1]]
        return ", also known as ".join(dict.fromkeys(names)) or f"byte {offset} of shared memory"

    def note_uninitialised(self, element: str, event: Event) -> None:
        self.uninitialised.setdefault(event.span, f"{element} is read before anything wrote it, by {event}")

    def write(self, warp: Warp, memory: Memory, offsets: np.ndarray, data: np.ndarray) -> None:
        if memory.is_global:
            self.writes.append(
                Write(memory, offsets, memory.gather(memory.data, offsets, data.shape[-1]), data, warp.event())
            )
        memory.scatter(memory.data, offsets, data)
        if memory.written is not None:
            memory.scatter(memory.written, offsets, np.ones_like(data))

    def suspicions(self) -> list[str]:
        warps = (warp for cluster in self.resident for block in cluster.blocks for warp in block.warps)
        return [warp.suspicion for warp in warps if warp.suspicion][:1]

    def undo(self) -> None:
        for write in reversed(self.writes):
            write.memory.scatter(write.memory.data, write.offsets, write.old)

    def run(self) -> None:
        kernel, launch = self.kernel, self.launch
        per_sm = min(
            MAX_BLOCKS_AN_SM,
            MAX_THREADS_AN_SM // launch.threads,
            kernel.target.shared_bytes // max(launch.shared_bytes, 1),
        )
        room = max(1, kernel.target.sms * per_sm // math.prod(launch.cluster))
        corners = itertools.product(
            *(range(0, size, step) for size, step in zip(launch.grid[::-1], launch.cluster[::-1], strict=True))
        )
        resident = self.resident
        for corner in itertools.chain(corners, [None]):
            if corner is not None and len(resident) < room:
                resident.append(Cluster(self, corner[::-1]))
            elif resident:
                raise deadlock(resident, crowded=corner is not None)
            while any([cluster.advance() for cluster in resident]):  # noqa: C419 (every cluster takes its turn)
                for cluster in [cluster for cluster in resident if not cluster.running]:
                    resident.remove(cluster)
                    for block in cluster.blocks:
                        block.check_exit()
                        self.finished_blocks += 1


def simulate_launch(
    kernel: Kernel, launch: Launch, buffers: Sequence[Buffer], observer: Observer | None = None
) -> None:
    """Runs the launch on the buffers, in place.

    Uninitialised memory holds a poison pattern. If any was read, the launch runs again with the other patterns, and a
    write to global memory that changes is the fault. Reading junk and dropping it, as ragged tiles do, is none.
    """
    with np.errstate(all="ignore"):
        latest = first = Grid(kernel, launch, buffers, POISONS[0], observer)
        try:
            first.run()
        except (RaceError, DeadlockError) as error:
            raise type(error)("\n".join([str(error), *first.suspicions()])) from None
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
            latest = Grid(kernel, launch, buffers, poison, None)
            latest.run()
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
