"""The warps' logs as a table for each role, and as a trace in the JSON format that Perfetto opens."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warploom import pipeline
from warploom.cli.profile.recording import WarpLog
from warploom.compiler.roles import warp_roles
from warploom.compiler.timers import Site
from warploom.errors import call_chain
from warploom.ir.kernel import Kernel
from warploom.sim.deadlock import number_warps

_PIPELINES = str(Path(pipeline.__file__).parent)
Row = tuple[tuple[str, str], ...]  # the label and place of each region around it, and then its own


def _label(site: Site) -> str:
    return site.name if site.kind == "region" else f"wait for {site.name}"


def _place(site: Site) -> str:
    """The kernel's own line, and not that of the ring or loop that waits for it."""
    return next((link.place for link in call_chain(site.span) if not link.file.startswith(_PIPELINES)), "on entry")


def summary(kernel: Kernel, logs: list[WarpLog]) -> Iterator[str]:
    for role in warp_roles(kernel) if logs else ():
        own = [log for log in logs if log.warp in role]
        life = max(1, sum(log.end - log.start for log in own))
        waiting = sum(each.end - each.start for log in own for each in log.intervals if each.path[-1].kind == "wait")
        yield f"\n{number_warps(role)}: {life // len(own):,} cycles, {waiting / life:.1%} waiting"
        yield from _table(own, life)


def _table(logs: list[WarpLog], life: int) -> Iterator[str]:
    """Each row is a mean over the warps that came to it, which for the work of a group's first thread are few."""
    by_path: dict[tuple[Site, ...], list[tuple[int, int]]] = defaultdict(list)
    for at, log in enumerate(logs):
        for interval in log.intervals:
            by_path[interval.path].append((at, interval.end - interval.start))
    rows: dict[Row, list[tuple[int, int]]] = defaultdict(list)
    for path, visits in by_path.items():
        rows[tuple((_label(site), _place(site)) for site in path)] += visits

    if rows:
        yield f"{'share':>8}{'times':>8}{'mean':>9}{'longest':>9}"
    order = {row: at for at, row in enumerate(rows)}
    for row in sorted(rows, key=lambda row: [order[row[: depth + 1]] for depth in range(len(row))]):
        warps, lengths = zip(*rows[row], strict=True)
        visitors, (label, place) = len(set(warps)), row[-1]
        share = sum(lengths) / life * len(logs) / visitors
        figures = f"{share:8.1%}{len(lengths) / visitors:8.0f}{sum(lengths) // len(lengths):9,}{max(lengths):9,}"
        yield f"{figures}  {'  ' * (len(row) - 1)}{label}, {place}"


def perfetto_trace(kernel: Kernel, logs: list[WarpLog]) -> dict[str, Any]:
    """A process for each block, and a thread for the first warp of each role. Times are in microseconds."""
    roles = {role[0]: number_warps(role) for role in warp_roles(kernel)}
    cycle = sum(log.nanoseconds for log in logs) / max(1, sum(log.cycles for log in logs))
    entries = {log.block: log.entered for log in logs if log.warp == 0}
    origin = min((entries[log.block] + log.start * cycle for log in logs), default=0)

    def events(log: WarpLog) -> Iterator[dict[str, Any]]:
        track = {"pid": log.block + 1, "tid": log.block * kernel.warps + log.warp + 1}  # 0 is Linux's idle task

        def stretch(name: str, kind: str, start: int, end: int, **details: Any) -> dict[str, Any]:
            # In whole nanoseconds, as Perfetto keeps them, so that rounding cannot make neighbours overlap.
            first, last = (round(entries[log.block] + at * cycle - origin) for at in (start, end))
            times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
            return {"ph": "X", "name": name, "cat": kind, **track, **times, "args": {"cycles": end - start, **details}}

        yield {"ph": "M", "name": "process_name", **track, "args": {"name": f"block {log.block}"}}
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": roles[log.warp]}}
        yield stretch(kernel.name + " (until its log filled up)" * bool(log.lost), "kernel", log.start, log.end)
        for (*_, site), barrier, start, end in log.intervals:
            yield stretch(_label(site), site.kind, start, end, line=_place(site), barrier=barrier)

    return {"displayTimeUnit": "ns", "traceEvents": [each for log in logs if log.warp in roles for each in events(log)]}
