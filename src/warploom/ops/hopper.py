"""Launches the Hopper kernel with the tiling that its cost model prefers."""

from __future__ import annotations

import math
from functools import cache, lru_cache

import torch

from warploom.kernels.dense_common import Operands, PersistentGemm
from warploom.kernels.hopper import HopperGemm
from warploom.kernels.persistent import Tiling
from warploom.lang.values import cdiv
from warploom.ops.choices import SHORTLIST, pick
from warploom.ops.hopper_tilings import clusters_at_once, microseconds, tilings
from warploom.runtime.arguments import FROM_TORCH
from warploom.targets import Target

PREFETCH_BYTES = 4e6


def count_jobs(t: Tiling, batches: int, m: int, n: int) -> int:
    x, y = (n, m) if t.swap else (m, n)
    return batches * cdiv(x, t.tile_x * t.cluster_x) * cdiv(y, t.tile_y * t.cluster_y)


@lru_cache(maxsize=4096)
def ranked(operands: Operands, batches: int, m: int, n: int, k: int, sms: int) -> list[Tiling]:
    return [tilings(operands)[at] for at in microseconds(operands, batches, m, n, k, sms).argsort()[:SHORTLIST]]


@cache
def _kernel(tiling: Tiling, operands: Operands) -> HopperGemm:
    return HopperGemm(tiling, operands)


def operand_rows(tensor: torch.Tensor) -> tuple[int, int, int]:
    """Its distinct batches, their stride, and the stride of the axis that is not contiguous."""
    stride = tensor.stride(1 if tensor.stride(2) == 1 else 2)
    return (len(tensor), tensor.stride(0), stride) if tensor.stride(0) else (1, stride, stride)


def describe(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None
) -> Operands:
    size = out.element_size()
    aligned = out.stride(2) == 1 and math.gcd(out.data_ptr(), out.stride(0) * size, out.stride(1) * size) % 16 == 0
    bias_type = None if bias is None else FROM_TORCH[bias.dtype]
    return Operands(
        FROM_TORCH[a.dtype], FROM_TORCH[out.dtype], a.stride(2) == 1, b.stride(2) == 1, aligned, bias_type, activation
    )


def hopper_product(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None, target: Target,
    tiling: Tiling | None = None,
) -> None:  # fmt: skip
    """`a` is [batch, M, K] and `b` is [batch, N, K], both as TMA can load them."""
    (batches, m, n), k = out.shape, a.shape[2]
    operands = describe(a, b, bias, out, activation)
    t = tiling or pick(ranked(operands, batches, m, n, k, target.sms))
    launch_persistent(_kernel(t, operands), int(clusters_at_once(t.cluster, target.sms)), a, b, bias, out)


def launch_persistent(
    kernel: PersistentGemm, room: int, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    """The chip holds `room` of the kernel's clusters at once."""
    t, (batches, m, n), k = kernel.tiling, out.shape, a.shape[2]
    jobs = count_jobs(t, batches, m, n)
    # The fewest clusters that finish in the fewest waves.
    clusters = jobs if t.split_k > 1 else cdiv(jobs, cdiv(jobs, room))
    # A wave should cover a square of the output. If M is small it covers all of M, and the weights are read once.
    tile_x, tile_y = t.tile_x * t.cluster_x, t.tile_y * t.cluster_y
    band = 1 if t.swap and m <= 2048 else max(1, round(math.sqrt(clusters * tile_y / tile_x)))
    # About 4 MB of weights come to L2 while the previous kernel ends.
    weight_rows = t.tile_x // t.cluster_y if t.swap else t.tile_y // t.cluster_x
    prefetch = min(1024 // t.depth, round(PREFETCH_BYTES / (clusters * t.cluster * weight_rows * t.depth * 2)))
    kernel(
        clusters,
        band,
        prefetch,
        batches,
        m,
        n,
        k,
        a,
        *operand_rows(a),
        b,
        *operand_rows(b),
        out,
        *out.stride(),
        out if bias is None else bias,
    )
