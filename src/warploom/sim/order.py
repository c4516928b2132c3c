"""Happens-before, by vector clocks.

An agent is anything that acts in time: a warp, a few of its lanes, a queue of asynchronous work, a barrier's phases.
A clock says how much of each agent's history its holder is ordered after. Because faults are judged by clocks, and
not by the order in which the simulator happened to run warps, one run covers every schedule of the same inputs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from warploom.errors import RaceError, Span
from warploom.ir.core import Group

if TYPE_CHECKING:
    from warploom.sim.warp import Warp

Clock = dict[Any, int]


def join(clock: Clock, other: Clock) -> Clock:
    for agent, time in other.items():
        if clock.get(agent, 0) < time:
            clock[agent] = time
    return clock


@dataclass(eq=False)
class Lanes:
    """The agent of a warp's ordinary accesses. Its shadows, `fenced`, are how far the async proxy knows of those."""

    warp: Warp

    def __post_init__(self) -> None:
        self.fenced = {"shared": object(), "global": object()}


class Passed(NamedTuple):
    """The shadow of an agent that a relaxed barrier carries."""

    agent: Any


def relaxed(clock: Clock) -> Clock:
    result = {agent: time for agent, time in clock.items() if isinstance(agent, Passed)}
    return join(result, {Passed(agent): time for agent, time in clock.items() if not isinstance(agent, Passed)})


class Event(NamedTuple):
    """Something that others may have to be ordered after, and who did it where."""

    agent: Any
    time: int
    warp: Warp
    group: Group
    span: Span | None
    operation: str = ""  # what the warp set going, if it did not act itself

    def precedes(self, clock: Clock) -> bool:
        return clock.get(self.agent, 0) >= self.time

    def has_passed(self, clock: Clock) -> bool:
        """Whether it is known to be over, if only through a relaxed barrier, which shows none of its writes."""
        return self.precedes(clock) or clock.get(Passed(self.agent), 0) >= self.time

    def __str__(self) -> str:
        operation = f"{self.operation} of " * bool(self.operation)
        return f"{operation}{self.warp.name}, in {self.group}\n{self.span or '  on entry'}"


def missing_order(event: Event, later: Warp) -> str:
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
    if earlier.block.cluster is later.block.cluster:
        return "a `cluster.sync()` that is not relaxed, or an mbarrier that one arrives at and the other waits on"
    return "`atomic_add`, or a semaphore that is released after a `self.sync()`, since blocks run in any order"


def race(place: str, first: str, earlier: Event, second: str, later: Event, missing: str = "") -> RaceError:
    """`first` and `second` are what the two events do to the place, such as "read"."""
    return RaceError(
        f"race on {place}.\nIt is {first} by {earlier}\nand {second} by {later}\n"
        f"Missing between them: {missing or missing_order(earlier, later.warp)}."
    )
