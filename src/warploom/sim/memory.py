"""Simulated memory, and the search for races in it.

The bytes that one instruction touches are its footprint. Footprints repeat, from one lap of a loop to the next and
from block to block, so each is compared with the others once, exactly, and after that a check is a few clock lookups.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from warploom.sim.order import Clock, Event

PAGE = 512
NO_LANE = -1
VERBS = {"read": "read", "write": "written", "atomic": "updated atomically"}


@dataclass(eq=False)
class Footprint:
    starts: np.ndarray  # sorted
    lanes: np.ndarray
    width: int
    overlapping: list[Footprint] = field(default_factory=list)

    def common_byte(self, other: Footprint) -> int | None:
        nearest = other.starts[np.searchsorted(other.starts, self.starts + self.width).clip(1) - 1]
        hits = np.flatnonzero((nearest < self.starts + self.width) & (self.starts < nearest + other.width))
        return int(max(self.starts[hits[0]], nearest[hits[0]])) if len(hits) else None

    @cached_property
    def repeated_byte(self) -> int | None:
        """An address that it holds twice."""
        repeats = np.flatnonzero(self.starts[1:] == self.starts[:-1])
        return int(self.starts[repeats[0]]) if len(repeats) else None

    def owners(self) -> dict[int, int]:
        """The lane that touches each byte, or NO_LANE if several do."""
        result: dict[int, int] = {}
        for start, lane in zip(self.starts.tolist(), self.lanes.tolist(), strict=True):
            for byte in range(start, start + self.width):
                result[byte] = lane if result.get(byte, lane) == lane else NO_LANE
        return result


class Access(NamedTuple):
    taking: np.ndarray  # which of an instruction's offsets are neither masked nor of an idle lane
    offsets: np.ndarray  # those
    footprint: Footprint | None  # None if it cannot race


class Atlas:
    """All footprints of one address space, and which of them overlap."""

    def __init__(self) -> None:
        self.known: dict[tuple[bytes, bytes, int], Footprint] = {}
        self.pages: dict[int, list[Footprint]] = defaultdict(list)
        self.byte_across_lanes = cache(_byte_across_lanes)

    def footprint(self, starts: np.ndarray, lanes: np.ndarray, width: int) -> Footprint:
        key = starts.tobytes(), lanes.tobytes(), width
        if key not in self.known:
            order = np.argsort(starts, kind="stable")
            new = self.known[key] = Footprint(starts[order], np.broadcast_to(lanes, starts.shape)[order], width)
            pages = [self.pages[page] for page in np.unique(starts // PAGE).tolist()]
            for other in dict.fromkeys(other for page in pages for other in page):
                if new.common_byte(other) is not None:
                    new.overlapping.append(other)
                    other.overlapping.append(new)
            new.overlapping.append(new)
            for page in pages:
                page.append(new)
        return self.known[key]


def _byte_across_lanes(a: Footprint, b: Footprint) -> int | None:
    """A byte that two accesses by one warp touch from different lanes. A lane's own accesses are in order."""
    first, second = a.owners(), b.owners()
    return next(
        (byte for byte, lane in first.items() if byte in second and (lane == NO_LANE or second[byte] != lane)), None
    )


class History:
    """The latest access of each kind ("read", "write" or "atomic") by each agent to each footprint of some memory."""

    def __init__(self, atlas: Atlas) -> None:
        self.atlas = atlas
        self.latest: dict[str, dict[Footprint, dict[Any, Event]]] = {"write": {}, "read": {}, "atomic": {}}

    def conflicts(self, footprint: Footprint, kind: str) -> Iterator[tuple[str, Footprint, Event]]:
        for earlier, accesses in self.latest.items():
            if accesses and (kind == "write" or earlier != kind):
                for other in footprint.overlapping:
                    if other in accesses:
                        for event in accesses[other].values():
                            yield earlier, other, event

    def record(self, footprint: Footprint, kind: str, event: Event) -> None:
        self.latest[kind].setdefault(footprint, {})[event.agent] = event

    def forget(self, footprint: Footprint, clock: Clock) -> None:
        """Before a write: what is ordered after that is also ordered after the accesses which the writer knows."""
        for accesses in self.latest.values():
            if events := accesses.get(footprint):
                accesses[footprint] = {agent: event for agent, event in events.items() if not event.precedes(clock)}

    def events(self) -> Iterator[tuple[str, Footprint, Event]]:
        for kind, accesses in self.latest.items():
            for footprint, events in accesses.items():
                yield from ((kind, footprint, event) for event in events.values())


@dataclass(eq=False)
class Memory:
    """A block's shared memory, or one tensor argument. Offset 0 is at address `origin` of the history's space."""

    name: str
    data: np.ndarray  # bytes
    origin: int
    history: History | None  # None if the launch never writes it
    describe: Callable[[int], str]  # names the element at an offset
    written: np.ndarray | None = None  # by byte, if it starts uninitialised
    is_global: bool = False
    owned: np.ndarray | None = None  # by byte, if its elements have gaps between them
    filled: set[Footprint] = field(default_factory=set)  # known to be written all over

    @property
    def space(self) -> str:
        return "global" if self.is_global else "shared"

    def stray_byte(self, offsets: np.ndarray, width: int) -> int | None:
        """The first byte of these accesses that is not part of it."""
        if offsets.min() < 0:
            return int(offsets.min())
        if offsets.max() + width > len(self.data):
            return max(len(self.data), int(offsets[offsets + width > len(self.data)].min()))
        if self.owned is not None and not (owned := self.gather(self.owned, offsets, width)).all():
            return int((offsets[:, None] + np.arange(width))[owned == 0].min())
        return None

    def pieces(self, array: np.ndarray, width: int) -> tuple[np.ndarray, int]:
        """The array as aligned pieces of that width, and the offset of the first."""
        skip = -self.origin % width
        return array[skip : skip + (len(array) - skip) // width * width].view(f"V{width}"), skip

    def gather(self, array: np.ndarray, offsets: np.ndarray, width: int) -> np.ndarray:
        pieces, skip = self.pieces(array, width)
        return pieces.take((offsets - skip) // width).view(np.uint8).reshape(-1, width)

    def scatter(self, array: np.ndarray, offsets: np.ndarray, data: np.ndarray) -> None:
        width = data.shape[-1]
        pieces, skip = self.pieces(array, width)
        pieces[(offsets - skip) // width] = np.ascontiguousarray(data).view(pieces.dtype).ravel()


def in_turn(
    start: np.ndarray, which: np.ndarray, operands: list[np.ndarray], combine: Callable[..., np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Combines row `k` of the operands into row `which[k]` of `start`. Returns the outcome, and what each found."""
    values, found, waiting = start.copy(), np.empty_like(operands[0]), np.arange(len(which))
    while len(waiting):
        rows, first = np.unique(which[waiting], return_index=True)
        turn, waiting = waiting[first], np.delete(waiting, first)
        found[turn] = values[rows]
        values[rows] = combine(values[rows], *(operand[turn] for operand in operands))
    return values, found
