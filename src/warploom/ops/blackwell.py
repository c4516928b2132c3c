"""Chooses a tiling for the Blackwell kernel, and launches it.

The model counts cycles from nominal rates. It has never been fitted to a card: `tuning` measures the candidates on one.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, lru_cache, partial

import torch

from warploom.kernels.blackwell import BlackwellGemm
from warploom.kernels.dense_common import Operands
from warploom.kernels.persistent import Tiling
from warploom.lang.values import cdiv
from warploom.ops.choices import pick
from warploom.ops.persistent import MOST_STAGES, SHARED_BYTES, count_jobs, describe, launch_persistent
from warploom.targets import Target

_tile = partial(Tiling, consumers=1, slabs=2, depth=64)  # one warpgroup stores the 128 rows of a tcgen05 product
SHAPES = (
    *(_tile(tile_y=width) for width in (64, 128, 192, 256)),
    *(_tile(tile_y=width, peers=2) for width in (128, 256)),
    *(_tile(tile_y=width, swap=True, piece=16) for width in (16, 32, 64, 128)),
    # A block's share of a divided sum goes through the epilogue at once, so registers limit it.
    *(_tile(tile_y=width, swap=True, piece=16, split_k=splits) for width in (16, 32, 64) for splits in (2, 4)),
)

# What a multiprocessor does in a cycle.
MULTIPLY_ADDS, LOADED_BYTES, STORED_VALUES = 4096, 48, 16
SPLIT_CYCLES = 1500  # for the meeting of a cluster that divided K

_kernel = cache(BlackwellGemm)


def tilings(operands: Operands) -> list[Tiling]:
    """Each with as many stages as fit beside what its output needs."""

    def stages(t: Tiling) -> int:
        staging = 4 * t.tile_y if t.split_k > 1 else 0 if t.swap else t.buffers * t.piece * operands.out_dtype.nbytes
        return min(MOST_STAGES, (SHARED_BYTES - t.tile_x * staging) // (2 * t.depth * (t.tile_x + t.tile_y)))

    return [replace(t, stages=stages(t)) for t in SHAPES]


def cycles(t: Tiling, batches: int, m: int, n: int, k: int, sms: int) -> float:
    waves, area = cdiv(count_jobs(t, batches, m, n), max(sms // t.cluster, 1)), t.tile_x * t.tile_y
    step = t.depth * max(area / MULTIPLY_ADDS, 2 * (t.tile_x + t.tile_y / t.peers) / LOADED_BYTES)
    summing, storing = cdiv(k, t.depth * t.split_k) * step, area / STORED_VALUES
    if t.split_k > 1:
        return waves * (summing + storing + SPLIT_CYCLES)
    return summing + (waves - 1) * max(summing, storing) + storing


@lru_cache(maxsize=4096)
def ranked(operands: Operands, batches: int, m: int, n: int, k: int, sms: int) -> list[Tiling]:
    possible = (t for t in tilings(operands) if t.split_k <= cdiv(k, t.depth))
    return sorted(possible, key=lambda t: cycles(t, batches, m, n, k, sms))


def blackwell_product(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None,
    target: Target, tiling: Tiling | None = None,
) -> None:  # fmt: skip
    """`a` is [batch, M, K] and `b` is [batch, N, K], both as TMA can load them."""
    (batches, m, n), k = out.shape, a.shape[2]
    operands = describe(a, b, bias, out, activation)
    t = tiling or pick(ranked(operands, batches, m, n, k, target.sms))
    launch_persistent(_kernel(t, operands), target.sms, a, b, bias, out)
