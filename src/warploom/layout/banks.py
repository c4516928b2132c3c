"""Counts shared-memory bank conflicts by enumeration.

A warp's access is served in passes, each for a fixed set of lanes. A bank gives one 4-byte word a cycle, to as many
lanes as want it, so a pass takes as many cycles as the busiest bank has different words: its number of ways.
"""

from __future__ import annotations

import numpy as np

from warploom.targets import Target

WORD = 4

# AMD's 16-byte reads do not serve neighbouring lanes together. Each row is a pass, by the first of each four lanes.
_CDNA3_READS = ((0, 20), (4, 16), (8, 28), (12, 24))
_CDNA4_READS = ((0, 12, 20, 24), (4, 8, 16, 28))


def _passes(target: Target, width: int, reading: bool) -> tuple[int, np.ndarray]:
    """The number of banks, and the lanes of each pass."""
    banks = 64 if target.name == "gfx950" and reading and width >= 8 else 32
    if target.vendor == "amd" and reading and width == 16:
        fours = np.array(_CDNA4_READS if banks == 64 else _CDNA3_READS)
        half_wave = (fours[..., None] + np.arange(4)).reshape(len(fours), -1)
        return banks, np.concatenate([half_wave, half_wave + 32])
    return banks, np.arange(target.warp_size).reshape(-1, banks * WORD // max(width, WORD))


def pass_ways(target: Target, addresses: np.ndarray, width: int, reading: bool) -> np.ndarray:
    """The ways of each pass; 1 means no conflict. `addresses` is [..., lane], in bytes, negative for idle lanes.

    Accesses are aligned to their width, so their first words meet exactly when the others do.
    """
    banks, lanes = _passes(target, width, reading)
    words = np.sort(addresses[..., lanes] // WORD)
    counted = np.diff(words, prepend=-1).astype(bool) & (words >= 0)
    by_bank = counted[..., None] & (words[..., None] % banks == np.arange(banks))
    return by_bank.sum(axis=-2).max(axis=-1)


def conflict_ways(target: Target, addresses: np.ndarray, width: int, reading: bool) -> int:
    """Those of the worst pass."""
    return max(1, int(pass_ways(target, addresses, width, reading).max()))
