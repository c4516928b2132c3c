"""The W4A16 kernels' tilings, and the choice among them."""

from __future__ import annotations

from warploom.kernels.int4_common import Int4Kernel, Operands, Tiling
from warploom.kernels.int4_decode import Int4Decode
from warploom.kernels.int4_portable import Int4Portable
from warploom.kernels.int4_prefill import Int4Prefill
from warploom.targets import Target

Choice = tuple[type[Int4Kernel], Tiling]


def choose(operands: Operands, m: int, n: int, k: int, target: Target) -> Choice:
    if target.has("tma") and m <= 16:
        return Int4Decode, Tiling(8 if m <= 8 else 16, 2, 2, 4, slices=2)
    if target.has("wgmma"):
        return Int4Prefill, Tiling(64 if m <= 64 else 128, 1, 8, 4)
    return Int4Portable, Tiling(16 if m <= 16 else 64, 1, 4, 2)
