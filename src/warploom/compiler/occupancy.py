"""How many of a kernel's blocks a multiprocessor holds at once, and what keeps it from holding more."""

from __future__ import annotations

from typing import NamedTuple

from warploom.compiler.placement import RESERVED_A_BLOCK
from warploom.ir.kernel import Kernel

PARTITIONS = 4  # of a multiprocessor; a warp's registers lie in one
REGISTERS_A_LANE = 512  # in a partition
REGISTER_GRAIN = 8
SHARED_GRAIN = {"nvidia": 128, "amd": 512}


class Occupancy(NamedTuple):
    blocks: int
    limits: list[str]  # each that allows no more


def occupancy(kernel: Kernel, registers: int) -> Occupancy:
    target = kernel.target
    reserved = RESERVED_A_BLOCK if target.vendor == "nvidia" else 0
    shared = _rounded(kernel.shared_bytes + reserved, SHARED_GRAIN[target.vendor])
    allowed = {
        "registers": REGISTERS_A_LANE // _rounded(registers, REGISTER_GRAIN) * PARTITIONS // kernel.warps,
        "shared memory": (target.shared_bytes + reserved) // shared,
        "warps": target.warps_per_sm // kernel.warps,
        "blocks": target.blocks_per_sm,
    }
    blocks = min(allowed.values())
    return Occupancy(blocks, [limit for limit, most in allowed.items() if most == blocks])


def _rounded(size: int, grain: int) -> int:
    return max(1, -(-size // grain)) * grain
