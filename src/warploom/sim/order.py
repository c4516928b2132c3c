"""Happens-before, by vector clocks.

An agent is anything that acts in time: a warp, a few of its lanes, a queue of asynchronous work, a barrier's phases.
A clock says how much of each agent's history its holder is ordered after. Because faults are judged by clocks, and
not by the order in which the simulator happened to run warps, one run covers every schedule of the same inputs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from warploom.errors import Span

Clock = dict[Any, int]


def join(clock: Clock, other: Clock) -> Clock:
    for agent, time in other.items():
        if clock.get(agent, 0) < time:
            clock[agent] = time
    return clock


@dataclass(eq=False)
class Lanes:
    """The agent of a warp's ordinary accesses. Its shadow, `fenced`, is how far those are known to the async proxy."""

    warp: Any

    def __post_init__(self) -> None:
        self.fenced = object()


class Event(NamedTuple):
    """Something that others may have to be ordered after, and who did it where."""

    agent: Any
    time: int
    who: str
    span: Span | None

    def precedes(self, clock: Clock) -> bool:
        return clock.get(self.agent, 0) >= self.time

    def __str__(self) -> str:
        return f"{self.who}\n{self.span or '  on entry'}"


def missing_order(event: Event) -> str:
    """What would order later work after this event."""
    return getattr(event.agent, "remedy", "a barrier that both take part in, such as `self.sync()`")
