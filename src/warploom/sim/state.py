"""What the warps of a launch share: the grid's tensors, and each cluster's and block's memory and barriers."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom.errors import RaceError
from warploom.ir.kernel import Kernel
from warploom.ir.launch import SLOT, Launch
from warploom.ir.memory import BarrierMemory
from warploom.sim.barriers import MBarrier, Queue, Rendezvous
from warploom.sim.memory import VERBS, Atlas, History, Memory
from warploom.sim.order import Actor, Clock, Event, Exports, Site, join
from warploom.sim.program import program_of
from warploom.sim.tensor_memory import TensorMemory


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


class Grid:
    def __init__(self, kernel: Kernel, launch: Launch, buffers: Sequence[Buffer], poison: int) -> None:
        self.kernel, self.launch, self.poison = kernel, launch, poison
        self.scalars = {
            var: np.frombuffer(launch.scalars, var.dtype.numpy, 1, SLOT * at)[0]
            for at, var in enumerate(kernel.scalars)
        }
        self.maps = dict(zip(kernel.maps, launch.maps, strict=True))
        self.blocks, self.finished_blocks = math.prod(launch.grid), 0
        steps = (range(0, size, step) for size, step in zip(launch.grid[::-1], launch.cluster[::-1], strict=True))
        self.unstarted = deque(corner[::-1] for corner in itertools.product(*steps))  # each cluster's first block
        self.program = program_of(kernel)
        self.semaphores: dict[int, Clock] = {}
        self.sleepers: dict[tuple[int, int], list[Cluster]] = defaultdict(list)  # by semaphore and awaited value
        self.woken: list[Cluster] = []
        self.writes: list[Write] = []
        self.uninitialised: dict[Any, str] = {}
        self.undefined: dict[Any, str] = {}  # results of arithmetic
        self.longest_loop = 0
        self.lap_limit: int | None = None  # for a run whose junk could make a loop endless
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

    def write(self, event: Event, memory: Memory, offsets: np.ndarray, data: np.ndarray) -> None:
        if memory.is_global:
            self.writes.append(Write(memory, offsets, memory.gather(memory.data, offsets, data.shape[-1]), data, event))
        memory.scatter(memory.data, offsets, data)
        if memory.written is not None:
            memory.scatter(memory.written, offsets, np.ones_like(data))

    def undo(self) -> None:
        for write in reversed(self.writes):
            write.memory.scatter(write.memory.data, write.offsets, write.old)


class Cluster:
    def __init__(self, grid: Grid, corner: Sequence[int]) -> None:
        self.exports = Exports()
        steps = itertools.product(*map(range, grid.launch.cluster[::-1]))
        positions = ([at + step for at, step in zip(corner, steps[::-1], strict=True)] for steps in steps)
        self.blocks = [Block(grid, self, position, rank) for rank, position in enumerate(positions)]
        self.warps: list[Actor] = []
        self.meeting = Rendezvous("the cluster's barrier", self.warps, counts_exited=False)


class Block(Site):
    def __init__(self, grid: Grid, cluster: Cluster, position: Sequence[int], rank: int) -> None:
        super().__init__(f"block {tuple(position)}", cluster.exports)
        self.grid, self.cluster, self.rank = grid, cluster, rank
        self.specials = {
            "cluster_rank": np.int32(rank),
            **{f"block_{a}": np.int32(at) for a, at in zip("xyz", position, strict=True)},
        }
        size = grid.kernel.shared_bytes
        data, written = np.full(size, grid.poison, np.uint8), np.zeros(size, np.uint8)
        self.shared = Memory(
            "shared memory", data, 0, History(grid.program.shared_atlas), grid.describe_shared, written
        )
        self.tensor_memory = TensorMemory(grid.poison, grid.note_uninitialised)
        self.barriers: dict[tuple[BarrierMemory, int], MBarrier] = {}
        self.meetings: dict[Any, Rendezvous] = {}
        self.queues: dict[Any, Queue] = {}
        self.refusal: Event | None = None  # the first response to a `try_cancel` that failed
        self.spare_registers = 0  # a lane's, summed over the warps that gave them up
        self.courses: dict[Any, list[Any]] = defaultdict(list)  # each thread group's choices at its branches and loops
        self.warps: list[Actor] = []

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
