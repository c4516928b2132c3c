"""Tells apart what looks alike in a report: the roles of a block's warps, and allocations of one name."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from warploom.errors import call_chain
from warploom.ir.core import Block, For, Group, Loop, Scope, walk
from warploom.ir.kernel import Kernel
from warploom.ir.memory import SharedMemory


def warp_roles(kernel: Kernel) -> list[list[int]]:
    """The block's warps, divided by the groups in which they run loops. Equal groups are roles of their own."""
    lanes = kernel.target.warp_size
    groups = [group for group in _looping_groups(kernel.body) if group.is_whole(lanes)]
    roles: dict[tuple[bool, ...], list[int]] = defaultdict(list)
    for warp in range(kernel.warps):
        roles[tuple(0 <= warp * lanes - start < g.size for g in groups for start in g.starts)].append(warp)
    return list(roles.values())


def _looping_groups(block: Block) -> Iterator[Group]:
    for statement in block:
        if isinstance(statement, Scope) and any(isinstance(inner, For) for inner in walk(statement.body)):
            yield statement.group
        for nested in () if isinstance(statement, For | Loop) else statement.blocks:
            yield from _looping_groups(nested)


def distinct_names(memories: Sequence[SharedMemory]) -> dict[SharedMemory, str]:
    """Namesakes, such as the `full` of two rings, each get the innermost line that made it and not the others."""
    namesakes: dict[str, list[SharedMemory]] = defaultdict(list)
    for memory in memories:
        namesakes[memory.name or "unnamed"].append(memory)
    names = {}
    for name, alike in namesakes.items():
        places = {memory: dict.fromkeys(link.place for link in call_chain(memory.span)) for memory in alike}
        uses = Counter(place for own in places.values() for place in own)
        for number, memory in enumerate(alike, 1):
            mark = next((place for place in places[memory] if uses[place] == 1), f"#{number}")
            names[memory] = f"{name} ({mark})" if len(alike) > 1 else name
    return names
