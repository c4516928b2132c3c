"""Happens-before, by vector clocks.

An agent is anything that acts in time: a warp, a few of its lanes, a queue of asynchronous work, a barrier's phases.
A clock says how much of each agent's history its holder is ordered after. Because faults are judged by clocks, and
not by the order in which the simulator happened to run warps, one run covers every schedule of the same inputs.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from warploom.errors import RaceError, Span
from warploom.ir.core import Group, Statement
from warploom.isa.machine import Stamp

Clock = dict[Any, int]


def join(clock: Clock, other: Clock) -> Clock:
    for agent, time in other.items():
        if clock.get(agent, 0) < time:
            clock[agent] = time
    return clock


class Ordinary:
    """An agent whose accesses may go through the generic proxy. Its shadows are how far the async proxy knows those."""

    fenced: Mapping[str, object] = MappingProxyType({})  # by space, once it has made an access that needs a fence

    def shadow(self, space: str) -> object:
        if space not in self.fenced:
            self.fenced = {**self.fenced, space: object()}
        return self.fenced[space]


@dataclass(eq=False)
class Lanes(Ordinary):
    """The agent of a warp's own accesses."""

    warp: Actor


class Relayed:
    """An agent of the whole grid. What a warp knows of it passes through a semaphore as it is."""


class Chain(Ordinary, Relayed):
    """Releases of semaphores, each ordered after the one before. Its time is their number.

    Whoever knows one of them knows all that its warp knew. That stays with the warp's cluster, in `Exports`, and is not
    copied from block to block, so that clocks stay small however long the chain grows.
    """

    def __init__(self) -> None:
        self.length, self.fenced = 0, {"global": Relayed()}


class Exports:
    """What a cluster's warps knew when they released semaphores."""

    def __init__(self) -> None:
        self.releases: dict[Chain, list[tuple[int, Clock]]] = defaultdict(list)

    def release(self, known: Clock) -> Clock:
        """Returns what the semaphore carries."""
        chain = next((one for one, time in known.items() if isinstance(one, Chain) and time == one.length), Chain())
        known[chain] = chain.length = chain.length + 1
        self.releases[chain].append((chain.length, known))
        return {agent: time for agent, time in known.items() if isinstance(agent, Relayed)}

    def seen_by(self, clock: Clock, through: Callable[[Chain], object] = lambda chain: chain) -> Iterator[Clock]:
        """The latest on each chain that the clock knows of, directly or `through` a shadow of the chain."""
        for chain, releases in self.releases.items():
            if count := bisect_right(releases, clock.get(through(chain), 0), key=itemgetter(0)):
                yield releases[count - 1][1]


class Passed(NamedTuple):
    """The shadow of an agent that a relaxed barrier carries."""

    agent: Any


def relaxed(clock: Clock) -> Clock:
    result = {agent: time for agent, time in clock.items() if isinstance(agent, Passed)}
    return join(result, {Passed(agent): time for agent, time in clock.items() if not isinstance(agent, Passed)})


def _fenced(chain: Chain) -> object:
    return chain.fenced["global"]


class Event(NamedTuple):
    """Something that others may have to be ordered after, and who did it where."""

    agent: Any
    time: int
    warp: Actor
    group: Group
    span: Span | None
    operation: str = ""  # what the warp set going, if it did not act itself
    shadow: object = None  # for an ordinary access, what a proxy fence makes of its agent

    def precedes(self, clock: Clock) -> bool:
        return clock.get(self.agent, 0) >= self.time or self._is_exported(self.agent, clock)

    def has_passed(self, clock: Clock) -> bool:
        """Whether it is known to be over, if only through a relaxed barrier, which shows none of its writes."""
        passed = self._replace(agent=Passed(self.agent))
        return self.precedes(clock) or passed.precedes(clock) or self._is_exported(self.agent, clock, Passed)

    def is_fenced(self, clock: Clock, reading: bool) -> bool:
        """Whether a proxy fence lies between an ordinary access and the holder of the clock."""
        if clock.get(self.shadow, 0) >= self.time:
            return True
        shadow = self._replace(agent=self.shadow)
        if reading:
            return shadow.has_passed(clock)
        in_global = self.shadow is self.agent.fenced.get("global")
        return shadow.precedes(clock) or (in_global and self._is_exported(self.agent, clock, _fenced))

    def _is_exported(self, agent: object, clock: Clock, *through: Callable[[Chain], object]) -> bool:
        exports = self.warp.block.exports
        return any(known.get(agent, 0) >= self.time for known in exports.seen_by(clock, *through))

    def __str__(self) -> str:
        operation = f"{self.operation} of " * bool(self.operation)
        return f"{operation}{self.warp.name}, in {self.group}\n{self.span or '  on entry'}"


@dataclass(eq=False)
class Site:
    """A block, as far as order goes. As an agent, it shows only that it has started."""

    name: str
    exports: Exports  # which the blocks of a cluster share


class Actor:
    """A warp, as far as order goes: where it is, and what it knows to be over."""

    def __init__(self, block: Site, index: int, lanes: int, group: Group) -> None:
        self.block, self.index, self.lanes, self.group = block, index, lanes, group
        self.name = f"warp {index} of {block.name}"
        self.statement = Statement()
        self.exited = False
        self.suspicion = ""  # something odd that it did, which may be the cause of a later fault

        # When only some lanes run, what they do and learn is kept apart until the warp next synchronises.
        self.active, self.whole = np.ones(lanes, bool), True
        self.everyone, self.few = Lanes(self), Lanes(self)
        self.common: Clock = {block: 1}
        self.private: Clock = {}
        self.time = 1

    def activate(self, active: np.ndarray) -> None:
        self.active, self.whole = active, bool(active.all())
        if not self.whole:
            join(self.private, self.common)

    @property
    def clock(self) -> Clock:
        return self.common if self.whole else self.private

    def learn(self, clock: Clock) -> None:
        join(self.clock, clock)

    def publish(self) -> Clock:
        """All that the active lanes have done or learnt."""
        known = (
            {**join(dict(self.common), self.private), self.everyone: self.time} if self.whole else dict(self.private)
        )
        known[self.few] = self.time
        self.time += 1
        return known

    def event(self, by: Stamp | None = None, statement: Statement | None = None) -> Event:
        """What this warp is doing now or, with `by`, what it sets going."""
        cause: Any = statement or self.statement
        if by is None:
            return Event(self.everyone if self.whole else self.few, self.time, self, self.group, cause.span)
        return Event(by.agent, by.time, self, self.group, cause.span, cause.operation)

    def fault(self, kind: type[Exception], message: str) -> Exception:
        return kind(f"{message}.\nThis is in {self.event()}")

    def sync_warp(self) -> None:
        if self.whole:
            self.common, self.private = self.publish(), {}
        else:
            self.private.update(self.publish())

    def fence_proxy(self, space: str) -> None:
        known = ((agent, time) for agent, time in self.publish().items() if isinstance(agent, Ordinary))
        self.learn({agent.fenced[space]: time for agent, time in known if space in agent.fenced})


def missing_order(event: Event, later: Actor) -> str:
    """What would order the work of `later` after this event."""
    earlier = event.warp
    if not isinstance(event.agent, Lanes):
        return event.agent.remedy
    if earlier is later and event.group.key == later.group.key:
        return "a `self.sync()`; even the different lanes of one warp do not run in step"
    if earlier.block is later.block and event.group.key == later.group.key and len(event.group.starts) == 1:
        return "a `self.sync()`"
    if earlier.block is later.block:
        return "a `self.sync()` of a group that holds both, or an mbarrier that one arrives at and the other waits on"
    if earlier.block.exports is later.block.exports:
        return "a `cluster.sync()` that is not relaxed, or an mbarrier that one arrives at and the other waits on"
    return (
        "`atomic_add` in place of both, a semaphore that is released after a `self.sync()`, or atomics on one element "
        'whose `order` is "release" and then "acquire", since blocks run in any order'
    )


def race(place: str, first: str, earlier: Event, second: str, later: Event, missing: str = "") -> RaceError:
    """`first` and `second` are what the two events do to the place, such as "read"."""
    return RaceError(
        f"race on {place}.\nIt is {first} by {earlier}\nand {second} by {later}\n"
        f"Missing between them: {missing or missing_order(earlier, later.warp)}."
    )
