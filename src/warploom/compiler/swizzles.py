"""On AMD, fits each shared tile's swizzle to the way in which threads really access it.

Only threads reach LDS, so no copy engine or tensor core dictates the swizzle. The default suits 16-byte reads along
rows. Where other accesses conflict, a greedy search lets higher address bits flip those that select the banks.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from warploom.compiler.banks import SharedAccess, shared_accesses
from warploom.compiler.direct_loads import reading_lane
from warploom.ir.core import walk
from warploom.ir.expr import Expr, substitute
from warploom.ir.kernel import Kernel
from warploom.ir.memory import SharedMemory
from warploom.isa.buffer import WAVE, DirectLoad
from warploom.isa.memory import Load, Store
from warploom.layout.banks import pass_ways
from warploom.layout.shared import Flips, apply_flips
from warploom.targets import Target

BANK_BITS = range(4, 8)  # lower ones would split a 16-byte access
SOURCE_BITS = range(7, 13)


def _best_flips(target: Target, memory: SharedMemory, accesses: list[SharedAccess]) -> Flips:
    by_kind = defaultdict(list)
    for access in accesses:
        addresses = access.addresses(sample=0)[0]
        by_kind[access.width, access.reading].append(addresses[addresses.max(axis=1).argmax()])  # one warp is typical

    def cycles(flips: Flips) -> int:
        total = 0
        for (width, reading), rows in by_kind.items():
            addresses = np.where(np.array(rows) < 0, -1, apply_flips(np.array(rows), flips))
            total += int(pass_ways(target, addresses, width, reading).sum())
        return total

    room = math.gcd(memory.layout.alignment, memory.layout.nbytes)  # no byte may leave the tile
    options = [(source, bit) for source, bit in itertools.product(SOURCE_BITS, BANK_BITS) if bit < source]
    options = [(source, bit) for source, bit in options if 2 << bit <= room]
    flips: Flips = ()
    while (best := min([flips, *((*flips, option) for option in options)], key=cycles)) != flips:
        flips = best
    return flips


def fit_swizzles(kernel: Kernel) -> None:
    if kernel.target.vendor != "amd":
        return
    overlaid = {side for memory in kernel.shared_memories if memory.alias_of for side in (memory, memory.alias_of)}
    everything = list(shared_accesses(kernel))
    for memory in kernel.shared_memories:
        accesses = [access for access in everything if memory.base in access.offset.walk()]
        loads = [s for s in walk(kernel.body) if isinstance(s, DirectLoad) and memory.base in s.target.offset.walk()]
        whole = all((load.target.offset - memory.base).multiple % (WAVE * load.width) == 0 for load in loads)
        if memory.pinned or memory in overlaid or not whole:
            continue
        if not (flips := _best_flips(kernel.target, memory, accesses)):
            continue
        memory.layout = replace(memory.layout, flips=flips)
        for access in accesses:
            assert isinstance(access.statement, Load | Store)
            offset = memory.base + apply_flips(access.offset - memory.base, flips)
            access.statement.address = replace(access.statement.address, offset=offset)
        for load in loads:  # its lanes cannot land elsewhere, so they trade what they read
            start, unflip = load.target.offset - memory.base, partial(apply_flips, flips=flips[::-1])
            lanes: dict[Expr, Expr] = {kernel.lane: reading_lane(start, kernel.lane, load.width, unflip)}
            load.offset, load.inside = (substitute(value, lanes.get) for value in (load.offset, load.inside))
