"""The GPUs that warploom compiles for. A target is data: sizes and a set of instruction families."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from warploom.errors import ArgumentError


@dataclass(frozen=True, repr=False)
class Target:
    name: str
    vendor: Literal["nvidia", "amd"]
    warp_size: int
    shared_bytes: int  # the most that one block may use
    sms: int  # multiprocessors of the usual card; a real or simulated device may have another count
    features: frozenset[str]
    chiplets: int = 1  # each has an L2 of its own
    warps_per_sm: int = 64  # the most that a multiprocessor holds at once
    blocks_per_sm: int = 32

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def copies_asynchronously(self) -> bool:
        return self.has("cp.async") or self.has("direct_loads")

    def __repr__(self) -> str:
        return self.name


_AMPERE = frozenset({"cp.async", "ldmatrix", "mma", "mbarrier", "named_barriers"})
_ADA = _AMPERE | {"fp8"}
_BULK = _ADA | {"stmatrix", "tma", "cluster", "dependent_launch", "elect", "bf16_atomics"}
_BLACKWELL = _BULK | {"tcgen05", "launch_control", "setmaxnreg", "multicast"}
_CDNA = frozenset({"mfma", "buffer_loads"})
_CDNA4 = _CDNA | {"fp8", "bf16_rounding", "direct_loads"}

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "nvidia", 32, 163 << 10, 108, _AMPERE),
        Target("sm_86", "nvidia", 32, 99 << 10, 84, _AMPERE, warps_per_sm=48, blocks_per_sm=16),
        Target("sm_87", "nvidia", 32, 163 << 10, 16, _AMPERE, warps_per_sm=48, blocks_per_sm=16),
        Target("sm_89", "nvidia", 32, 99 << 10, 128, _ADA, warps_per_sm=48, blocks_per_sm=24),
        Target("sm_90a", "nvidia", 32, 227 << 10, 132, _BULK | {"wgmma", "setmaxnreg", "multicast"}),
        Target("sm_100a", "nvidia", 32, 227 << 10, 148, _BLACKWELL | {"tcgen05_int8"}),
        Target("sm_103a", "nvidia", 32, 227 << 10, 148, _BLACKWELL),
        Target(
            "sm_110a", "nvidia", 32, 227 << 10, 20, _BLACKWELL | {"tcgen05_int8"}, warps_per_sm=48, blocks_per_sm=24
        ),
        Target("sm_120", "nvidia", 32, 99 << 10, 170, _BULK, warps_per_sm=48, blocks_per_sm=24),
        Target("sm_121", "nvidia", 32, 99 << 10, 48, _BULK, warps_per_sm=48, blocks_per_sm=24),
        Target("gfx90a", "amd", 64, 64 << 10, 104, _CDNA, warps_per_sm=32),
        Target("gfx942", "amd", 64, 64 << 10, 304, _CDNA | {"fp8_fnuz"}, 8, warps_per_sm=32),
        Target("gfx950", "amd", 64, 160 << 10, 256, _CDNA4, 8, warps_per_sm=32),
    )
}
MAIN_TARGETS = ("sm_80", "sm_90a", "sm_100a", "gfx942")


def find_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if target not in TARGETS:
        raise ArgumentError(f"unknown target {target!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[target]
