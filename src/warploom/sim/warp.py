"""One simulated warp: the `Machine` on which instructions act."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from warploom.errors import DeadlockError, MemoryAccessError, RaceError, SimulationError
from warploom.ir import operators as op
from warploom.ir.core import Group, Run, Statement
from warploom.ir.expr import Element, Expr, Registers, Var
from warploom.ir.kernel import MapParameter
from warploom.ir.launch import TensorMap
from warploom.ir.memory import BarrierRef
from warploom.isa.machine import Address, Blocked, Instruction, Stamp
from warploom.isa.sync import registers_at_entry
from warploom.sim.barriers import Batches, MBarrier, Queue, Rendezvous
from warploom.sim.memory import NO_LANE, VERBS, Access, Footprint, Memory, in_turn
from warploom.sim.order import Actor, Clock, Event, Lanes, Passed, Relayed, join, race, relaxed
from warploom.sim.state import Block
from warploom.sim.tensor_memory import TensorMemory

PREVIOUS_KERNEL = Relayed()
PATIENCE = 32  # laps in vain, after which a `while` loop is taken to be waiting
FENCES = {"shared": "`fence.proxy_async()`", "global": '`fence.proxy_async(space="global")`'}
Observer = Callable[["Warp", Instruction], None]  # called after each instruction


class Warp(Actor):
    block: Block

    def __init__(self, block: Block, index: int, observer: Observer | None) -> None:
        self.rank, self.grid, self.cluster_size = block.rank, block.grid, len(block.cluster.blocks)
        self.program, self.observer = self.grid.program, observer
        super().__init__(block, index, self.grid.kernel.target.warp_size, self.grid.kernel.whole_block())
        self.lane = np.arange(self.lanes, dtype=np.int32)[:, None]
        self.specials = {"lane": self.lane, "warp": np.int32(index), "elected": self.lane == 0, **block.specials}
        self.variables: dict[Var, Any] = dict(self.grid.scalars)
        self.registers: dict[Registers, np.ndarray] = {}
        self.in_flight: dict[Registers, tuple[Stamp, Statement]] = {}
        self.unfenced: dict[Registers, Statement] = {}
        self.queues: dict[str, Batches] = {}
        self.owes_cluster_wait = False
        self.idle_polls: Counter[tuple[Statement, bytes]] = Counter()  # by what they found, and where
        self.register_budget = registers_at_entry(self.grid.kernel)
        self.choices: Counter[Any] = Counter()  # how many it has made in each of its block's `courses`
        self.junk_results = 0
        self.touched: list[int] = []  # for observers: where the latest instruction went in this block's shared memory

    # ---- Order

    def sync_group(self, group: Group) -> Iterator[Blocked]:
        first = group.starts[self.uniform(group.which)] // self.lanes
        members = self.block.warps[first : first + group.size // self.lanes]
        whole_block = len(members) == len(self.block.warps)
        meeting = self.block.meetings.setdefault((group.key, first), Rendezvous("a `sync()`", members, not whole_block))
        meeting.arrive(self, self.publish())
        return meeting.wait(self, meeting.arrivals[self])

    def arrive_cluster(self, release: bool) -> None:
        if self.owes_cluster_wait:
            raise self.fault(RaceError, "a second arrival at the cluster's barrier needs a `cluster.wait()` before it")
        self.owes_cluster_wait = True
        self.block.cluster.meeting.arrive(self, self.publish() if release else relaxed(self.publish()))

    def wait_cluster(self) -> Iterator[Blocked]:
        if not self.owes_cluster_wait:
            raise self.fault(DeadlockError, "no `cluster.arrive()` comes before this wait, which so waits for itself")
        self.owes_cluster_wait = False
        meeting = self.block.cluster.meeting
        return meeting.wait(self, meeting.arrivals[self])

    def cancel_cluster(self, response: Stamp) -> Sequence[int] | None:
        """The grid's last cluster is left to start, so that a launch has a long series of jobs and a lone one."""
        if (refusal := self.block.refusal) and refusal.precedes(self.clock):
            message = f"`try_cancel` is undefined in a block that has seen one fail, as it has in {refusal}"
            raise self.fault(SimulationError, message)
        if len(self.grid.unstarted) > 1:
            self.grid.finished_blocks += self.cluster_size
            return self.grid.unstarted.popleft()
        self.block.refusal = refusal or self.event(response)
        return None

    def wait_previous_kernel(self) -> None:
        self.learn({PREVIOUS_KERNEL: 1})

    def batches(self, kind: str, warps: int = 1) -> Batches:
        if kind not in self.queues:
            first = self.index - self.index % warps
            queue = self.block.queues.setdefault((kind, first), Queue(kind, self.block.warps[first : first + warps]))
            self.queues[kind] = Batches(queue, self)
        return self.queues[kind]

    def init_barrier(self, barrier: BarrierRef, arrivals: int) -> None:
        position = f"[{self.uniform(barrier.index)}]" * (len(barrier.memory.counts) > 1)
        name = f"barrier `{barrier.memory.name or 'unnamed'}{position}` of {self.block.name}"
        self.block.barriers[barrier.memory, self.uniform(barrier.index)] = MBarrier(name, arrivals, self.event())

    def publish_barriers(self) -> None:
        for barrier in self.block.barriers.values():
            barrier.published = True

    def barrier(self, barrier: BarrierRef, rank: int | None = None) -> MBarrier:
        owner = self._peer(rank if barrier.rank is None else self.uniform(barrier.rank))
        if (found := owner.barriers.get((barrier.memory, self.uniform(barrier.index)))) is None:
            raise self.fault(RaceError, f"barrier `{barrier.memory.name}` of {owner.name} may not be initialised yet")
        found.check_ready(self)
        return found

    def _semaphore(self, address: Address) -> tuple[Memory, int]:
        memory, offset = self.memory(address), self.uniform(address.offset)
        self._locate(memory, np.array([offset]), 4)
        return memory, offset

    def acquire(self, address: Address, value: int) -> Iterator[Blocked]:
        memory, offset = self._semaphore(address)
        word = memory.data[offset : offset + 4].view(np.int32)
        self.grid.sleepers[memory.origin + offset, value].append(self.block.cluster)
        yield Blocked(
            lambda: word[0] == value,
            lambda: f"for the semaphore {memory.describe(offset)} to be {value}, and it is {word[0]}",
        )
        self._acquire([self.grid.semaphores.get(memory.origin + offset, {})])

    def _acquire(self, carried: Iterable[Clock]) -> None:
        for clock in carried:
            self.learn(clock)
        for known in self.block.exports.seen_by(self.clock):  # barriers and peers are judged by the clock alone
            self.learn(known)

    def release(self, address: Address, value: int) -> None:
        memory, offset = self._semaphore(address)
        self.grid.write(self.event(), memory, np.array([offset]), np.array([[value]], np.int32).view(np.uint8))
        self.grid.semaphores[memory.origin + offset] = carried = self.block.exports.release(self.publish())
        self.learn(carried)
        self.grid.woken += self.grid.sleepers.pop((memory.origin + offset, value), [])

    def set_registers(self, count: int, grow: bool) -> Iterator[Blocked]:
        block, more = self.block, count - self.register_budget
        if more and (more > 0) != grow:
            message = f"this was compiled to {'take' if grow else 'give'} registers, but the warp comes here with"
            raise self.fault(SimulationError, f"{message} {self.register_budget}: let it come with one budget only")
        yield Blocked(
            lambda: block.spare_registers >= more,
            lambda: f"for {more} more registers a thread, which no other warpgroup gives up",
        )
        block.spare_registers, self.register_budget = block.spare_registers - more, count

    # ---- Values

    def value(self, value: Expr) -> Any:
        return self.program.closure(value)(self)

    def spread(self, value: Expr, count: int) -> np.ndarray:
        result = self.value(value)
        return result if result.shape == (self.lanes, count) else np.broadcast_to(result, (self.lanes, count))

    def uniform(self, value: Expr) -> int:
        result = self.value(value)
        if result.ndim == 0:
            return int(result)
        seen = np.broadcast_to(result, self.lane.shape)[self.active, 0]
        if (seen != seen[0]).any():
            raise self.fault(
                SimulationError, f"the lanes of a warp must agree on this value, but have {np.unique(seen).tolist()}"
            )
        return int(seen[0])

    def spoil(self, result: Any, where: Any, cause: str) -> Any:
        """The result, with junk where it is undefined."""
        self.junk_results += 1
        if (self.statement.span, cause) not in self.grid.undefined:
            self.grid.undefined[self.statement.span, cause] = f"{cause} in {self.event()}"
        junk = np.full(result.itemsize, self.grid.poison, np.uint8).view(result.dtype)[0]
        return np.where(where, junk, result)[()]

    def get(self, operand: Run | Element, count: int) -> np.ndarray:
        unit, slots = self.program.slots(operand, count, self)
        return self.registers[operand.registers].view(unit).take(slots, axis=1).view(np.uint8)

    def put(self, operand: Run | Element, count: int, data: np.ndarray) -> None:
        unit, slots = self.program.slots(operand, count, self)
        units = self.registers[operand.registers].view(unit)
        values = data.view(unit)
        units[:, slots] = values if self.whole else np.where(self.active[:, None, None], values, units[:, slots])

    def map(self, target: Element, value: Expr, count: int) -> None:
        values = np.ascontiguousarray(self.spread(value, count))[..., None].view(np.uint8)
        if target.dtype.bits > 4:
            return self.put(target, count, values)
        array = self.registers[target.registers]
        nibbles = np.stack([array & 15, array >> 4], axis=-1).reshape(self.lanes, -1)
        nibbles[:, self.value(target.index).ravel()] = values[..., 0] & 15
        array[self.active] = (nibbles[:, ::2] | nibbles[:, 1::2] << 4)[self.active]

    def assign(self, var: Var, value: Any) -> None:
        self.variables[var] = (
            value if self.whole else op.convert(np.where(self.active[:, None], value, self.variables[var]), var.dtype)
        )

    def print(self, text: str) -> None:
        self.grid.print(text)

    # ---- Memory

    def _peer(self, rank: int | None) -> Block:
        blocks = self.block.cluster.blocks
        if rank is None or rank == self.rank:
            return self.block
        if not 0 <= rank < len(blocks):
            raise self.fault(MemoryAccessError, f"there is no block of rank {rank} in a cluster of {len(blocks)}")
        if blocks[rank] not in self.clock and Passed(blocks[rank]) not in self.clock:
            message = f"the shared memory of {blocks[rank].name} is touched, and that block may not have started"
            raise self.fault(RaceError, f"{message}: this needs a `cluster.sync()` before it")
        return blocks[rank]

    def shared(self, rank: int | None = None) -> Memory:
        return self._peer(rank).shared

    def tensor_memory(self, rank: int | None = None) -> TensorMemory:
        return self._peer(rank).tensor_memory

    def memory(self, address: Address) -> Memory:
        if address.pointer is not None:
            return self.grid.tensors[address.pointer]
        return self.shared(None if address.rank is None else self.uniform(address.rank))

    def tensor_map(self, parameter: MapParameter) -> tuple[TensorMap, Memory]:
        return self.grid.maps[parameter], self.grid.tensors[parameter.pointer]

    def _locate(self, memory: Memory, offsets: np.ndarray, width: int) -> None:
        if np.bitwise_or.reduce(offsets + memory.origin % 16) % width:
            raise self.fault(MemoryAccessError, f"a {width}-byte access to {memory.name} is misaligned")
        if (stray := memory.stray_byte(offsets, width)) is not None:
            raise self.fault(MemoryAccessError, f"{memory.describe(stray)} is out of bounds")
        if memory.is_global and self.grid.kernel.dependent and PREVIOUS_KERNEL not in self.clock:
            raise self.fault(
                RaceError,
                f"{memory.name} is touched while the previous kernel may still use it: "
                "this must come after `wait_for_previous_kernel()`",
            )

    def _resolve(self, memory: Memory, offsets: np.ndarray, width: int, mask: Any, by_lanes: bool) -> Access:
        taking = np.broadcast_to(mask & self.active[:, None] if by_lanes else mask, offsets.shape)
        offsets, footprint = offsets[taking].astype(np.int64), None
        if len(offsets):
            self._locate(memory, offsets, width)
        if len(offsets) and memory.history is not None:
            alone = int(self.active.argmax()) if self.active.sum() == 1 else NO_LANE
            lanes = np.broadcast_to(self.lane, taking.shape)[taking] if by_lanes else np.array(alone)
            footprint = memory.history.atlas.footprint(offsets + memory.origin, lanes, width)
        return Access(taking, offsets, footprint)

    def _access(
        self, memory: Memory, offsets: np.ndarray, width: int, mask: Any, kind: str, by: Stamp | None
    ) -> Access:
        """Checks an access and notes it."""
        by_lanes = by is None or not by.engine
        if memory.is_global:
            access = self._resolve(memory, offsets, width, mask, by_lanes)
        else:  # the same few come again and again
            known, arrays = self.program.shared_accesses, (offsets, np.asarray(mask), self.active)
            key = width, by_lanes, *((array.shape, array.tobytes()) for array in arrays)
            access = known.get(key) or known.setdefault(key, self._resolve(memory, offsets, width, mask, by_lanes))
            if access.footprint and memory is self.block.shared:
                self.touched.append(int(access.offsets[0]))
        footprint, history = access.footprint, memory.history
        if footprint is not None and history is not None:
            event, cause = self._access_event(memory, kind, by, self.statement), self.statement
            self._find_race(memory, footprint, kind, event, not by_lanes)
            if kind == "write" and memory.is_global:
                history.forget(footprint, self.clock)
            history.record(footprint, kind, event)
            if by is not None and isinstance(by.agent, Queue) and by_lanes:
                # Once awaited, a cp.async is like an access by the lane that issued it: others must still sync with it.
                self.batches(by.agent.kind).on_completion(
                    lambda: history.record(footprint, kind, self._access_event(memory, kind, None, cause))
                )
        return access

    def _access_event(self, memory: Memory, kind: str, by: Stamp | None, cause: Statement) -> Event:
        event = self.event(by, cause)
        if (by is not None and by.engine) or (kind == "read" and memory.is_global):
            return event  # no fence is asked for between a read of global memory and a TMA store
        return event._replace(shadow=event.agent.shadow(memory.space))

    def _find_race(self, memory: Memory, footprint: Footprint, kind: str, now: Event, by_engine: bool) -> None:
        assert memory.history is not None
        if kind == "write" and footprint.repeated_byte is not None:
            raise self.fault(
                RaceError, f"{memory.describe(footprint.repeated_byte - memory.origin)} is written twice at once"
            )
        clock = self.clock
        for earlier, other, event in memory.history.conflicts(footprint, kind):
            agent, byte, missing = event.agent, None, ""
            if not (event.precedes(clock) or (earlier == "read" and event.has_passed(clock))):
                own = isinstance(agent, Lanes) and agent.warp is self
                byte = memory.history.atlas.byte_across_lanes(other, footprint) if own else footprint.common_byte(other)
                missing = agent.missing_wait(event, self) if isinstance(agent, MBarrier) else ""
            if byte is None and by_engine and event.shadow and not event.is_fenced(clock, earlier == "read"):
                who = "reader" if earlier == "read" else "writer"
                where = f"in the {who}, before the barrier" if isinstance(agent, Lanes) else "after the wait for it"
                byte, missing = footprint.common_byte(other), f"{FENCES[memory.space]} {where}"
            if byte is not None:
                raise race(memory.describe(byte - memory.origin), VERBS[earlier], event, VERBS[kind], now, missing)

    def _note_junk(self, memory: Memory, offsets: np.ndarray, width: int, footprint: Footprint | None) -> None:
        if memory.written is not None and footprint not in memory.filled:
            known = memory.gather(memory.written, offsets, width).all(axis=1)
            if not known.all():
                self.grid.note_uninitialised(memory.describe(int(offsets[known.argmin()])), self.event())
            elif footprint is not None:
                memory.filled.add(footprint)

    def load(
        self, memory: Memory, offsets: np.ndarray, width: int, mask: Any = True, by: Stamp | None = None
    ) -> np.ndarray:
        taking, chosen, footprint = self._access(memory, offsets, width, mask, "read", by)
        self._note_junk(memory, chosen, width, footprint)
        if len(chosen) == offsets.size:
            return memory.gather(memory.data, chosen, width).reshape(*offsets.shape, width)
        data = np.zeros((*offsets.shape, width), np.uint8)
        data[taking] = memory.gather(memory.data, chosen, width)
        return data

    def store(
        self, memory: Memory, offsets: np.ndarray, data: np.ndarray, mask: Any = True, by: Stamp | None = None
    ) -> None:
        taking, chosen, _ = self._access(memory, offsets, data.shape[-1], mask, "write", by)
        self.grid.write(self.event(), memory, chosen, data[taking])

    def update(
        self,
        memory: Memory,
        offsets: np.ndarray,
        operands: list[np.ndarray],
        mask: Any,
        combine: Callable[..., np.ndarray],
        acquire: bool,
        release: bool,
    ) -> Generator[Blocked, None, np.ndarray]:
        old, width = np.zeros_like(operands[0]), operands[0].shape[-1]
        taking, chosen, footprint = self._access(memory, offsets, width, mask, "atomic", None)
        if not len(chosen):
            return old
        self._note_junk(memory, chosen, width, footprint)
        places, which = np.unique(chosen, return_inverse=True)
        before = memory.gather(memory.data, places, width)
        after, old[taking] = in_turn(before, which, [operand[taking] for operand in operands], combine)
        self._order_by(memory.origin + places, acquire, release)
        if self.statement in self.program.polls and np.array_equal(before, after):
            yield from self._poll(memory.describe(int(places[0])), places.tobytes() + before.tobytes())
        else:
            self.idle_polls.clear()
            self.grid.write(self.event(), memory, places, after)
        return old

    def _order_by(self, addresses: np.ndarray, acquire: bool, release: bool) -> None:
        """Unlike a store, an atomic keeps what was released to its place before."""
        released = self.grid.semaphores
        if acquire:
            self._acquire(released.get(address, {}) for address in addresses.tolist())
        if release:
            self.learn(carried := self.block.exports.release(self.publish()))
            released.update({address: join(dict(released.get(address, {})), carried) for address in addresses.tolist()})

    def _poll(self, place: str, found: bytes) -> Iterator[Blocked]:
        """A `while` loop whose atomic keeps finding the same, and leaves it so, is waiting: it must let others run."""
        self.idle_polls[self.statement, found] += 1
        if self.idle_polls[self.statement, found] > PATIENCE:
            seen = len(self.grid.writes)
            yield Blocked(lambda: len(self.grid.writes) > seen, lambda: f"in a loop for {place} to change")
