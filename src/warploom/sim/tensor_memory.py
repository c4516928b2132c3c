"""A block's tensor memory: its cells, who has allocated them, and the search for races on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from warploom.errors import MemoryAccessError
from warploom.isa.machine import Blocked, Stamp
from warploom.isa.tcgen05 import COLUMNS, LANES
from warploom.sim.order import Actor, Event, missing_order, race

SYNC_BEFORE_FREE = "a `self.sync()` of a group that holds both, before the `tcgen05.dealloc`"
SCALES = "filled with scales"
# What one thread's copies and products do in order. PTX promises a copy before a product. That new scales also wait for
# earlier products is not in its manual, but CUTLASS keeps one set of scales and relies on it.
PIPELINED = {
    ("copied into", "read"),
    ("copied into", "summed into"),
    (SCALES, "read"),
    ("read", SCALES),
    (SCALES, SCALES),
}


@dataclass(eq=False)
class Stream:
    """A thread's products and copies, or a warp's stores. As an agent, its time is the number of finished batches."""

    remedy: str
    closed: int = 0

    def stamp(self) -> Stamp:
        return Stamp(self, self.closed + 1)

    def close(self) -> Stamp:
        self.closed += 1
        return Stamp(self, self.closed)


class Region(NamedTuple):
    lanes: frozenset[int]
    start: int
    stop: int


class Allocation(NamedTuple):
    name: str
    columns: range
    made: Event


class TensorMemory:
    def __init__(self, poison: int, note_uninitialised: Callable[[str, Event], None]) -> None:
        self.note_uninitialised = note_uninitialised
        self.cells, self.written = np.empty((LANES, COLUMNS), np.uint32), np.empty((LANES, COLUMNS), bool)
        self.poison = poison * 0x01010101
        self.allocations: list[Allocation] = []
        self.frees: dict[Allocation, Event] = {}
        self.allowance = COLUMNS  # the most that the next allocation may take
        self.meetings: list[str] = []  # the purpose of each with the other block of its pair
        self.history: dict[tuple[str, Region, Any], Event] = {}
        self.products: dict[tuple[Actor, int], Stream] = defaultdict(
            partial(Stream, "`acc.wait()`, or a wait on the barrier of a later `tcgen05.commit` by the same thread")
        )
        self.stores: dict[Actor, Stream] = defaultdict(partial(Stream, "`tcgen05.wait_store()`, and then a `sync()`"))

    # ---- Allocation

    def allocate(self, warp: Actor, count: int, name: str) -> Generator[Blocked, None, int]:
        if count > self.allowance:
            rule = f"more than an earlier one ({self.allowance})" if self.allowance else "any after relinquishing"
            raise warp.fault(MemoryAccessError, f"an allocation of tensor memory ({count} columns) may not take {rule}")
        self.allowance = count

        def gaps() -> list[range]:
            taken = {column for allocation in self.allocations for column in allocation.columns}
            places = (range(start, start + count) for start in range(0, COLUMNS, count))
            return [place for place in places if taken.isdisjoint(place)]

        yield Blocked(lambda: bool(gaps()), lambda: f"for {count} free columns of tensor memory")
        columns = gaps()[-1]  # the last, so that code which takes the address for 0 goes wrong
        self.allocations.append(Allocation(name, columns, warp.event()))
        self.cells[:, columns], self.written[:, columns] = self.poison, False
        return columns.start

    def relinquish(self) -> None:
        self.allowance = 0

    def meet(self, warp: Actor, others: Sequence[TensorMemory], purpose: str) -> Iterator[Blocked]:
        """The first of a pair may wait for the second, or may not: so this can hang, and yet orders nothing."""
        number = len(self.meetings)
        self.meetings.append(purpose)
        for other in others:
            if len(other.meetings) <= number:
                yield Blocked(partial(other._has_come, number), lambda: f"for its pair's other block to {purpose}")
            if (theirs := other.meetings[number]) != purpose:
                message = f"the blocks of a pair must agree, but one comes to {purpose} and the other to {theirs}"
                raise warp.fault(MemoryAccessError, message)

    def _has_come(self, number: int) -> bool:
        return len(self.meetings) > number

    def check_free(self, warp: Actor, address: int, count: int) -> None:
        self._access(warp, "freed", address, np.arange(LANES), count, None)

    def free(self, warp: Actor, address: int, count: int) -> None:
        allocation = self._owner(address)
        self.allocations.remove(allocation)
        self.frees[allocation] = warp.event()
        self.history = {key: event for key, event in self.history.items() if not 0 <= key[1].start - address < count}

    def check_exit(self, block: str) -> None:
        for name, _, made in self.allocations:
            raise MemoryAccessError(
                f"{block} exits without `tcgen05.dealloc` of `{name}`, which is allocated by {made}"
            )

    # ---- Products

    def _issuer(self, warp: Actor) -> Stream:
        return self.products[warp, int(warp.active.argmax())]

    def product_stamp(self, warp: Actor) -> Stamp:
        return self._issuer(warp).stamp()

    def commit(self, warp: Actor) -> Stamp:
        return self._issuer(warp).close()

    def operand(self, warp: Actor, address: int, lanes: np.ndarray, count: int, by: Stamp) -> np.ndarray:
        return self._read(warp, self._access(warp, "read", address, lanes, count, by))

    def copy(self, warp: Actor, address: int, cells: np.ndarray, scales: bool, by: Stamp) -> None:
        place = self._access(warp, SCALES if scales else "copied into", address, np.arange(LANES), cells.shape[1], by)
        self.cells[place], self.written[place] = cells, True

    def add_product(
        self, warp: Actor, address: int, lanes: np.ndarray, product: np.ndarray, add: bool, by: Stamp
    ) -> None:
        place = self._access(warp, "summed into", address, lanes, product.shape[1], by)
        total = product + self._read(warp, place).view(product.dtype) if add else product
        self.cells[place], self.written[place] = total.view(np.uint32), True

    # ---- Loads and stores

    def load(self, warp: Actor, address: int, shape: Sequence[int]) -> np.ndarray:
        return self._read(warp, self._own_lanes(warp, "read", address, shape, None))

    def store(self, warp: Actor, address: int, cells: np.ndarray) -> None:
        place = self._own_lanes(warp, "written", address, cells.shape, self.stores[warp].stamp())
        self.cells[place], self.written[place] = cells, True

    def wait_stores(self, warp: Actor) -> None:
        finished = self.stores[warp].close()
        warp.learn({finished.agent: finished.time})

    def _own_lanes(self, warp: Actor, verb: str, address: int, shape: Sequence[int], by: Stamp | None) -> Any:
        first, lane = warp.index % 4 * 32, address >> 16
        if not first <= lane <= first + 32 - shape[0]:
            message = f"this warp reaches only lanes {first} to {first + 31} of tensor memory, not those from {lane}"
            raise warp.fault(MemoryAccessError, message)
        return self._access(warp, verb, address, np.arange(shape[0]), shape[1], by)

    # ---- Checks

    def _owner(self, column: int) -> Allocation:
        return next(allocation for allocation in self.allocations if column in allocation.columns)

    def _describe(self, lane: int, column: int) -> str:
        name, columns, _ = self._owner(column)
        return f"lane {lane}, column {column - columns.start} of `{name}` in tensor memory"

    def _read(self, warp: Actor, place: tuple[np.ndarray, slice]) -> np.ndarray:
        if not (known := self.written[place]).all():
            row, column = np.argwhere(~known)[0]
            self.note_uninitialised(self._describe(place[0][row], place[1].start + column), warp.event())
        return self.cells[place]

    def _access(self, warp: Actor, verb: str, address: int, lanes: np.ndarray, count: int, by: Stamp | None) -> Any:
        """Checks an access and notes it. Returns its index into the cells."""
        lanes, start = lanes + (address >> 16), address & 0xFFFF
        if not any(start in columns and start + count <= columns.stop for _, columns, _ in self.allocations):
            for (name, columns, _), freed in self.frees.items():
                if start in columns and freed.warp is not warp and not freed.precedes(warp.clock):
                    raise race(f"`{name}` in tensor memory", "freed", freed, verb, warp.event(by), SYNC_BEFORE_FREE)
            raise warp.fault(MemoryAccessError, f"tensor memory that is not allocated, or no longer, is {verb}")
        region, event = Region(frozenset(lanes.tolist()), start, start + count), warp.event(by)
        key = verb, region, event.agent
        for (earlier, other, agent), before in self.history.items():
            if other.stop <= start or region.stop <= other.start or (earlier == verb and verb in ("read", "freed")):
                continue
            # A thread's products on one sum queue up, and a warp's loads are over when they return.
            in_order = agent is warp.everyone or (verb == "summed into" and (earlier, other, agent) == key)
            in_order |= agent is event.agent and (earlier, verb) in PIPELINED
            if not (in_order or before.precedes(warp.clock)) and (common := other.lanes & region.lanes):
                missing = missing_order(before, warp)
                if earlier == "read" and isinstance(event.agent, Stream):  # the read may have been meant to come later
                    missing = f"{event.agent.remedy}; or, if the read is meant to come first, {missing}"
                raise race(self._describe(min(common), max(start, other.start)), earlier, before, verb, event, missing)
        self.history[key] = event
        return lanes, slice(start, start + count)
