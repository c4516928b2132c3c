"""What warps wait on: barriers among threads, mbarriers, and batches of asynchronous work."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from warploom.errors import RaceError, SimulationError, Span
from warploom.isa.machine import Blocked, Stamp
from warploom.sim.deadlock import name_warps
from warploom.sim.order import Actor, Clock, Event, Ordinary, join, race

MOST_BYTES = (1 << 20) - 1  # that an mbarrier can count


class Rendezvous:
    """A barrier that opens when all its warps have come. With `counts_exited`, one that has exited is owed still."""

    def __init__(self, name: str, warps: list[Actor], counts_exited: bool) -> None:
        self.name, self.warps, self.counts_exited = name, warps, counts_exited
        self.arrivals: dict[Actor, int] = defaultdict(int)
        self.clocks: dict[int, Clock] = defaultdict(dict)

    def arrive(self, warp: Actor, clock: Clock) -> None:
        self.arrivals[warp] += 1
        join(self.clocks[self.arrivals[warp]], clock)

    def wait(self, warp: Actor, lap: int) -> Iterator[Blocked]:
        def absent() -> list[Actor]:
            return [
                other for other in self.warps if self.arrivals[other] < lap and (self.counts_exited or not other.exited)
            ]

        def reason() -> str:
            return f"at {self.name} for {name_warps(absent())}"

        if absent():
            yield Blocked(lambda: not absent(), reason)
        warp.learn(self.clocks[lap])


class MBarrier(Ordinary):
    """As an agent, its time is the number of phases that have ended."""

    def __init__(self, name: str, expected: int, made: Event) -> None:
        self.name, self.expected, self.made = name, expected, made
        self.remedy = f"a wait on {name} for the phase that covers it"
        self.published = False  # to the copy engine and to the cluster, by a fence
        self.phase, self.pending, self.owed_bytes = 0, expected, 0
        self.gathering: Clock = {}
        self.ended: Clock = {}
        self.enders: list[Event] = []  # by phase
        self.waits: dict[Any, Event] = {}  # that passed during this phase
        self.visits: dict[Any, Event] = {}  # by other blocks, which this one must outlive
        self.arrivals: Counter[Span | None] = Counter()  # in this phase
        self.awaited: dict[Actor, tuple[int, Span | None]] = {}  # the phase and the line of each warp's latest wait

    def missing_wait(self, copy: Event, warp: Actor) -> str:
        text = f"a wait on {self.name} for phase {copy.time - 1}, whose parity is {(copy.time - 1) % 2}"
        awaited, span = self.awaited.get(warp, (0, None))
        return text if span is None else f"{text}. The latest, at {span.place}, passed {_passing(awaited)}"

    def check_ready(self, warp: Actor) -> None:
        if not self.made.has_passed(warp.clock):
            raise race(self.name, "initialised", self.made, "used", warp.event())
        if warp.block is not self.made.warp.block:
            self._check_published(warp)

    def _check_published(self, warp: Actor) -> None:
        if not self.published:
            raise race(self.name, "initialised", self.made, "signalled", warp.event(), "`fence.mbarrier_init`")

    def _contribute(self, warp: Actor, what: str) -> None:
        if warp.clock.get(self, 0) < self.phase:
            raise warp.fault(
                RaceError,
                f"{what} meant for phase {self.phase} of {self.name} could be counted in phase {self.phase - 1}.\n"
                f"That phase is ended by {self.enders[-1]}\nNothing orders this after a wait that saw it end: "
                f"check the barrier's count ({self.expected}), its bytes, and the waits before this and their phases",
            )

    def expect(self, warp: Actor, nbytes: int) -> None:
        self._contribute(warp, "an announcement of bytes")
        self.owed_bytes += nbytes
        if nbytes < 0 or self.owed_bytes > MOST_BYTES:
            owed = min(nbytes, 0) or self.owed_bytes
            raise warp.fault(SimulationError, f"{self.name} can be owed from 0 to {MOST_BYTES} bytes, not {owed}")

    def arrive(self, warp: Actor, count: int, also: Stamp | None = None) -> None:
        self._contribute(warp, "an arrival")
        if count > self.pending:
            raise warp.fault(
                RaceError,
                f"{count} arrivals come to {self.name}, whose phase {self.phase} expects {self.pending} more of "
                f"its count ({self.expected}); every thread of a group arrives",
            )
        self.pending -= count
        self.arrivals[warp.statement.span] += count
        if also is not None:
            join(self.gathering, {also.agent: also.time})
        self._release(warp)

    def stamp(self, engine: bool = True) -> Stamp:
        return Stamp(self, self.phase + 1, engine)

    def deliver(self, warp: Actor, nbytes: int) -> None:
        self._check_published(warp)
        self._contribute(warp, "a copy")
        self.owed_bytes -= nbytes
        self._release(warp)

    def _release(self, warp: Actor) -> None:
        if warp.block is not self.made.warp.block:
            self.visits[warp] = warp.event()
        join(self.gathering, warp.publish())
        if self.pending or self.owed_bytes:
            return
        for wait in self.waits.values():
            if not wait.precedes(self.gathering):
                raise self._overrun(wait, self.phase, warp.event())
        self.phase, self.pending, self.waits = self.phase + 1, self.expected, {}
        self.ended = {**join(self.gathering, self.ended), self: self.phase}
        self.gathering, self.arrivals = {}, Counter()
        self.enders.append(warp.event())

    def _overrun(self, wait: Event, phase: int, ender: Event) -> RaceError:
        return RaceError(
            f"race on {self.name}: a wait may see another phase than it means, and then pass early or hang.\n"
            f"It is awaited by {wait}\nand its phase {phase} is ended by {ender}\nNothing orders the two. "
            f"If the wait comes first it passes {_passing(phase - 1)}; if not, it waits for phase {phase + 1}.\n"
            "Check how its parity is flipped, and what keeps the barrier from running ahead of the waiter."
        )

    def _debt(self) -> str:
        owed = [f"{self.pending} of {self.expected} arrivals"] * bool(self.pending)
        owed += [f"{self.owed_bytes} bytes"] * (self.owed_bytes > 0)
        came = [f"{count} from {span.place}" for span, count in self.arrivals.items() if span and self.pending]
        text = f"on {self.name} for the end of phase {self.phase}, which is owed {' and '.join(owed) or 'nothing'}"
        text += f" (it has had {', '.join(came)})" * bool(came)
        return text + f"; {-self.owed_bytes} bytes came that nobody announced" * (self.owed_bytes < 0)

    def wait(self, warp: Actor, parity: int) -> Iterator[Blocked]:
        if parity not in (0, 1):
            raise warp.fault(RaceError, f"a phase is 0 or 1, not {parity}")
        # A parity names one phase only to a warp that knows the phase before that one to be over.
        awaited = self.phase - (self.phase % 2 != parity)
        if warp.clock.get(self, 0) < awaited:
            raise self._overrun(warp.event(), awaited - 1, self.enders[awaited - 1])
        if self.phase == awaited:
            yield Blocked(lambda: self.phase > awaited, self._debt)
        if self.phase > awaited + 1:
            raise self._overrun(warp.event(), awaited + 1, self.enders[awaited + 1])
        warp.learn(self.ended)
        self.waits[warp] = event = warp.event()
        if warp in self.awaited and self.awaited[warp][0] == awaited:
            warp.suspicion = f"This passed twice for the same phase of {self.name}, so its parity may not be flipped:"
            warp.suspicion += f"\n{event.span}"
        self.awaited[warp] = awaited, event.span


def _passing(phase: int) -> str:
    return "at once, as parity 1 does on a new barrier" if phase < 0 else f"on the end of phase {phase}"


REMEDIES = {
    "cp.async": "`copy_async_wait_group` or `copy_async_wait_all`, and then a `sync()`",
    "wgmma": "a wait for the product: `acc.wait()`, or `wgmma.commit_group()` and `wgmma.wait_group`",
    "TMA read": "`tma.commit_group()` and `tma.wait_group(..., read=True)`, and then a `sync()`",
    "TMA write": "`tma.commit_group()` and `tma.wait_group` without `read`, and then a `sync()`",
}


class Queue(Ordinary):
    """Asynchronous work of one or several warps. As an agent, its time is the number of batches that have finished."""

    def __init__(self, kind: str, warps: list[Actor]) -> None:
        self.kind, self.remedy = kind, REMEDIES.get(kind, f"a wait for the {kind}")
        self.commits = Rendezvous(f"the {kind} that they issue together", warps, counts_exited=True)


class Batches:
    """One warp's side of a queue."""

    def __init__(self, queue: Queue, warp: Actor) -> None:
        self.queue, self.warp = queue, warp
        self.committed = 0
        self.actions: list[tuple[int, Callable[[], object]]] = []

    def stamp(self, engine: bool = True) -> Stamp:
        return Stamp(self.queue, self.committed + 1, engine)

    def on_completion(self, action: Callable[[], object]) -> None:
        self.actions.append((self.committed + 1, action))

    def commit(self) -> None:
        self.committed += 1
        if len(self.queue.commits.warps) > 1:
            self.queue.commits.arrive(self.warp, self.warp.publish())

    def wait(self, pending: int) -> Iterator[Blocked]:
        finished = self.committed - pending
        if finished < 1:
            return
        if len(self.queue.commits.warps) > 1:
            yield from self.queue.commits.wait(self.warp, finished)
        self.warp.learn({self.queue: finished})
        while self.actions and self.actions[0][0] <= finished:
            self.actions.pop(0)[1]()
