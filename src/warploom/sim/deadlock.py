"""The report of a deadlock: who waits where and for what, and who is no longer there to help."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from warploom.errors import DeadlockError
from warploom.isa.machine import Blocked
from warploom.sim.order import Actor

MOST_CLUSTERS_SHOWN = 2
Stuck = Mapping[Actor, Blocked | None]  # a cluster's warps, and what each last waited for


def number_warps(indices: Sequence[int]) -> str:
    """Such as "warps 0-3, 8"."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    ranges = (f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs)
    return f"warp{'s' * (len(indices) > 1)} {', '.join(ranges)}"


def name_warps(warps: Iterable[Actor]) -> str:
    by_block = groupby(warps, lambda warp: warp.block)
    return " and ".join(f"{number_warps([warp.index for warp in own])} of {block.name}" for block, own in by_block)


def _reasons(cluster: Stuck) -> dict[Actor, str]:
    return {warp: blocked.reason() for warp, blocked in cluster.items() if blocked and not warp.exited}


def _plight(cluster: Stuck) -> frozenset[Any]:
    """Equal for clusters that are stuck in the same way."""
    return frozenset((warp.statement, re.sub(r"block \(.*?\)", "", why)) for warp, why in _reasons(cluster).items())


def deadlock(resident: Sequence[Stuck], filled_sms: int) -> DeadlockError:
    """With `filled_sms`, other blocks are waiting for room on a chip of that many multiprocessors."""
    stuck: dict[Any, list[Actor]] = defaultdict(list)
    different: dict[Any, Stuck] = {}
    for cluster in resident:
        different.setdefault(_plight(cluster), cluster)
    shown = list(different.values())[:MOST_CLUSTERS_SHOWN]
    for cluster in shown:
        for warp, reason in _reasons(cluster).items():
            stuck[str(warp.group), reason, warp.statement.span].append(warp)
    lines = ["deadlock: no warp can go on."]
    for (group, reason, span), warps in stuck.items():
        lines.append(f"In {group}, {name_warps(warps)} wait{'s' * (len(warps) == 1)} {reason}:\n{span}")
    if exited := [warp for cluster in shown for warp in cluster if warp.exited]:
        lines.append(f"Already exited: {name_warps(exited)}.")
    if others := {warp.block for cluster in resident if cluster not in shown for warp in cluster}:
        lines.append(f"Blocks that are stuck too: {len(others)}.")
    if filled_sms:
        lines.append(f"Other blocks cannot start, because these fill all {filled_sms} multiprocessors.")
    return DeadlockError("\n".join(lines))
