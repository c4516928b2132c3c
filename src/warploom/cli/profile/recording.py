"""Runs a call with timers in its kernel, and reads what each warp logged."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from warploom.compiler import timers
from warploom.compiler.launch import plan_launch
from warploom.compiler.timers import Site
from warploom.isa.clock import WALL_TICK_NANOSECONDS
from warploom.runtime import modes
from warploom.runtime.arguments import Arguments
from warploom.runtime.built import BuiltKernel
from warploom.runtime.call import Call
from warploom.runtime.candidate import run

LAUNCHES = 9
EVICTING_BYTES = 256 << 20  # more than any L2 holds


class Interval(NamedTuple):
    path: tuple[Site, ...]  # the regions around it, and then itself
    barrier: int  # which of an array of barriers it waited on
    start: int
    end: int


@dataclass
class WarpLog:
    """Cycles count from the entry of the block's first warp."""

    block: int
    warp: int
    start: int
    end: int  # its exit or, if its log filled up, its last mark
    intervals: list[Interval]
    lost: int  # events for which there was no room
    entered: int  # nanoseconds, from the entry of the first block's first warp
    nanoseconds: int  # from entry to exit
    cycles: int


class TimedKernel:
    """`built` with timers, which watch about `blocks` blocks and keep `events` regions and waits for each warp."""

    def __init__(self, call: Call, built: BuiltKernel, blocks: int, events: int) -> None:
        self.call, self.plain = call, built
        candidate = next(candidate for candidate in call.candidates if built in candidate.kernels.values())
        marked = candidate.lower(call.arguments.known, timers.with_regions(call.target)).kernel
        grid = plan_launch(marked, call.arguments.scalars)[0].grid
        self.watched = range(0, math.prod(grid), max(1, -(-math.prod(grid) // blocks)))
        kernel, self.sites = timers.add_timers(marked, grid, self.watched.step, 2 * events)
        self.built = BuiltKernel(kernel, strict=False)
        self.logs = torch.zeros(len(self.watched), kernel.warps, timers.HEADER + 2 * events, 2, dtype=torch.int32)

    def with_logs(self, arguments: Arguments) -> Arguments:
        return arguments._replace(tensors={**arguments.tensors, "the logs": self.logs})

    def measure(self, device: torch.device) -> tuple[float, float]:
        """Median microseconds without and with the timers. The logs are those of the last launch."""
        self.logs = self.logs.to(device)
        with torch.cuda.device(device), modes.dependent_launch(False):
            times = [[self._launch(built, device) for built in (self.plain, self.built)] for _ in range(LAUNCHES)]
        plain, timed = map(statistics.median, zip(*times, strict=True))
        return plain, timed

    def _launch(self, built: BuiltKernel, device: torch.device) -> float:
        """On new copies of the tensors, which come from device memory. A rehearsal brings the code into the caches."""
        copies = [self.call.cloned().arguments for _ in range(2)]
        rehearsal, trial = copies if built is self.plain else map(self.with_logs, copies)
        event: Any = torch.cuda.Event
        start, end = event(enable_timing=True), event(enable_timing=True)
        torch.empty(EVICTING_BYTES // 4, device=device).sum()
        torch.cuda._sleep(1_000_000)  # the launches queue up meanwhile, so that the host's pace is not what is timed
        run(built, rehearsal, device)
        start.record()
        run(built, trial, device)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    def read_logs(self) -> list[WarpLog]:
        logs = self.logs.cpu().numpy()
        return [
            self._read(block, warp, logs[at, warp], logs[0, 0, timers.ENTRY, 0], logs[at, 0, timers.ENTRY, 1])
            for at, block in enumerate(self.watched)
            for warp in range(logs.shape[1])
        ]

    def _read(self, block: int, warp: int, log: np.ndarray, first_tick: Any, first_cycle: Any) -> WarpLog:
        """Differences of int32 are right even if a clock has wrapped round between."""
        tick = WALL_TICK_NANOSECONDS[self.call.target.vendor]
        ticks, cycles = (log[:, 0] - first_tick).tolist(), (log[:, 1] - first_cycle).tolist()
        marks = int(log[timers.COUNT, 0])
        tags = log[timers.HEADER : timers.HEADER + marks, 0].tolist()
        start, exit_ = cycles[timers.ENTRY], cycles[timers.EXIT]
        end = exit_ if len(tags) == marks else cycles[-1]

        intervals: list[Interval] = []
        opened: list[int] = []
        for tag, cycle in zip(tags, cycles[timers.HEADER :], strict=False):
            if tag == timers.END:
                at = opened.pop()
                intervals[at] = intervals[at]._replace(end=cycle)
            else:
                barrier, site = divmod(tag, 1 << timers.SITE_BITS)
                around = intervals[opened[-1]].path if opened else ()
                opened.append(len(intervals))
                intervals.append(Interval((*around, self.sites[site]), barrier, cycle, end))
        entered, left = ticks[timers.ENTRY] * tick, ticks[timers.EXIT] * tick
        lost = -(-(marks - len(tags)) // 2)
        return WarpLog(block, warp, start, end, intervals, lost, entered, left - entered, exit_ - start)

    def warnings(self, logs: list[WarpLog]) -> Iterator[str]:
        if lost := max((log.lost for log in logs), default=0):
            enough = (self.logs.shape[2] - timers.HEADER) // 2 + lost
            yield f"Some logs filled up, so only those warps' beginnings are shown: `--events {enough}` keeps all."
        plain, timed = self.plain.build(), self.built.build()
        if timed.spill_bytes > plain.spill_bytes:
            yield f"The timers make it spill {timed.spill_bytes - plain.spill_bytes} bytes more."
        for notice in timed.notices[len(plain.notices) :]:
            yield f"Only with the timers: {notice}"
