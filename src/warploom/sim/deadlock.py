"""The report of a deadlock: who waits where and for what, and who is no longer there to help."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from warploom.errors import DeadlockError

if TYPE_CHECKING:
    from warploom.sim.grid import Cluster
    from warploom.sim.warp import Warp

MOST_CLUSTERS_SHOWN = 2


def number_warps(indices: Sequence[int]) -> str:
    """Such as "warps 0-3, 8"."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    ranges = (f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs)
    return f"warp{'s' * (len(indices) > 1)} {', '.join(ranges)}"


def name_warps(warps: Iterable[Warp]) -> str:
    by_block = groupby(warps, lambda warp: warp.block)
    return " and ".join(f"{number_warps([warp.index for warp in own])} of {block.name}" for block, own in by_block)


def _plight(cluster: Cluster) -> frozenset[Any]:
    """Equal for clusters that are stuck in the same way."""
    reasons = ((warp.statement, cluster.waiting[warp].reason()) for warp in cluster.running)
    return frozenset((statement, re.sub(r"block \(.*?\)", "", reason)) for statement, reason in reasons)


def deadlock(resident: Sequence[Cluster], crowded: bool) -> DeadlockError:
    """With `crowded`, other blocks are waiting for room on the chip."""
    stuck: dict[Any, list[Warp]] = defaultdict(list)
    different: dict[Any, Cluster] = {}
    for cluster in resident:
        different.setdefault(_plight(cluster), cluster)
    shown = list(different.values())[:MOST_CLUSTERS_SHOWN]
    for cluster in shown:
        for warp in cluster.running:
            stuck[str(warp.group), cluster.waiting[warp].reason(), warp.statement.span].append(warp)
    lines = ["deadlock: no warp can go on."]
    for (group, reason, span), warps in stuck.items():
        lines.append(f"In {group}, {name_warps(warps)} wait{'s' * (len(warps) == 1)} {reason}:\n{span}")
    if exited := [warp for cluster in shown for block in cluster.blocks for warp in block.warps if warp.exited]:
        lines.append(f"Already exited: {name_warps(exited)}.")
    if others := sum(len(cluster.blocks) for cluster in resident if cluster not in shown):
        lines.append(f"Blocks that are stuck too: {others}.")
    if crowded:
        sms = resident[0].blocks[0].grid.kernel.target.sms
        lines.append(f"Other blocks cannot start, because these fill all {sms} multiprocessors.")
    return DeadlockError("\n".join(lines))
