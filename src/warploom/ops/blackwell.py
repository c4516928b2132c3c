"""Chooses a tiling for the Blackwell kernel, and launches it.

The model counts cycles from nominal rates. It has never been fitted to a card: `tuning` measures the candidates on one.
"""

from __future__ import annotations

from functools import cache, lru_cache

import torch

from warploom.kernels.blackwell import BUFFERS, DEPTH, PIECE, TILE_X, BlackwellGemm, Tiling
from warploom.kernels.hopper import Operands
from warploom.lang.values import cdiv
from warploom.ops.choices import pick
from warploom.ops.hopper import describe, operand_rows
from warploom.targets import Target

SHARED_BYTES = 226 << 10  # what barriers and alignment leave
MOST_STAGES = 12

# Widths of Y as (width, swap, peers, split_k).
SHAPES = (
    *((width, False, 1, 1) for width in (64, 128, 192, 256)),
    *((width, False, 2, 1) for width in (128, 256)),
    *((width, True, 1, splits) for width in (16, 32, 64, 128) for splits in (1, 2, 4)),
)

# What a multiprocessor does in a cycle.
MULTIPLY_ADDS, LOADED_BYTES, STORED_VALUES = 4096, 48, 16
SPLIT_CYCLES = 1500  # for the meeting of a cluster that divided K

_kernel = cache(BlackwellGemm)


def tilings(operands: Operands) -> list[Tiling]:
    """Each with as many stages as fit beside what its output needs."""

    def stages(width: int, swap: bool, splits: int) -> int:
        staging = 4 * width if splits > 1 else 0 if swap else BUFFERS * PIECE * operands.out_dtype.nbytes
        return min(MOST_STAGES, (SHARED_BYTES - TILE_X * staging) // (2 * DEPTH * (TILE_X + width)))

    return [Tiling(width, stages(width, swap, splits), swap, peers, splits) for width, swap, peers, splits in SHAPES]


def _jobs(t: Tiling, batches: int, m: int, n: int) -> int:
    x, y = (n, m) if t.swap else (m, n)
    return batches * cdiv(x, TILE_X * t.peers) * cdiv(y, t.tile_y)


def cycles(t: Tiling, batches: int, m: int, n: int, k: int, sms: int) -> float:
    waves = cdiv(_jobs(t, batches, m, n), max(sms // t.cluster, 1))
    step = DEPTH * max(TILE_X * t.tile_y / MULTIPLY_ADDS, 2 * (TILE_X + t.tile_y / t.peers) / LOADED_BYTES)
    summing, storing = cdiv(k, DEPTH * t.split_k) * step, TILE_X * t.tile_y / STORED_VALUES
    if t.split_k > 1:
        return waves * (summing + storing + SPLIT_CYCLES)
    return summing + (waves - 1) * max(summing, storing) + storing


@lru_cache(maxsize=4096)
def ranked(operands: Operands, batches: int, m: int, n: int, k: int, sms: int) -> list[Tiling]:
    possible = (t for t in tilings(operands) if t.split_k <= cdiv(k, DEPTH))
    return sorted(possible, key=lambda t: cycles(t, batches, m, n, k, sms))


def blackwell_product(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None,
    target: Target, tiling: Tiling | None = None,
) -> None:  # fmt: skip
    """`a` is [batch, M, K] and `b` is [batch, N, K], both as TMA can load them."""
    (batches, m, n), k = out.shape, a.shape[2]
    operands = describe(a, b, bias, out, activation)
    t = tiling or pick(ranked(operands, batches, m, n, k, target.sms))
    jobs = _jobs(t, batches, m, n)
    clusters = jobs if t.split_k > 1 else min(jobs, max(target.sms // t.cluster, 1))
    _kernel(t, operands)(
        clusters, batches, m, n, k, a, *operand_rows(a), b, *operand_rows(b), out, *out.stride(),
        out if bias is None else bias,
    )  # fmt: skip
