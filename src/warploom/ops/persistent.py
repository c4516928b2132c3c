"""Sizes the shared memory and the grid of a persistent kernel, and launches the 16-bit ones."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from warploom.kernels.dense_common import Operands, PersistentGemm
from warploom.kernels.persistent import SLAB, Tiling
from warploom.lang.values import cdiv
from warploom.ops.costs import UNIT, Work, clusters_at_once
from warploom.runtime.arguments import FROM_TORCH

SHARED_BYTES = 226 << 10  # what barriers and alignment leave
MOST_STAGES = 12
PREFETCH_BYTES = 4e6  # of weights, which come to L2 while the previous kernel ends


def filled(t: Tiling, stage_bytes: int, out_size: int, room: int, wide: bool, enough: int = MOST_STAGES) -> Tiling:
    """The tiling with the size of its output's pieces chosen, and as many stages as then fit. Smaller pieces leave
    more slowly, so they are taken only for the sake of stages, and only until there are `enough` of those. A
    `wide` piece of two strips halves the fences that the tensor cores wait through, but is not worth a stage."""

    def stages(piece: int) -> int:
        staging = 4 * t.tile_y if t.split_k > 1 else t.buffers * piece * out_size
        return min(MOST_STAGES, (room - t.consumers * SLAB * staging) // stage_bytes)

    # A piece of rows may be cut short at the end of the tile. One of columns is swizzled, and may not.
    lengths = [nbytes // out_size for nbytes in (128, 64, 32, 16)]
    pieces = [min(p, t.tile_y) for p in lengths if t.swap or t.tile_y % p == 0][:2]
    piece, double = max(pieces, key=lambda p: min(stages(p), enough)), 2 * lengths[0]
    if wide and t.tile_y % double == 0 and stages(double) == stages(piece):
        piece = double
    return replace(t, stages=stages(piece), piece=piece)


def work(t: Tiling, size: int, scaled: float = 0) -> Work:
    """Operands have elements of `size` bytes, and a step scales that many sums."""
    x, y = t.tile_x, t.tile_y
    fits = 2 if t.stages * t.depth * size * (x + y) <= SHARED_BYTES // 2 else 1
    return Work(
        *t.oriented(x, y), t.depth, t.stages,
        multiplies=x * y * t.depth / UNIT, arithmetic=scaled / 1024, reads=(x + y * x / SLAB) * t.depth * size / 1024,
        warps=4 * t.consumers, peers=t.peers, splits=t.split_k,
        fits=fits, resident=fits if t.split_k > 1 else 1, hidden_store=t.defer,
    )  # fmt: skip


def count_jobs(t: Tiling, batches: int, m: int, n: int) -> int:
    (x, y), (height, width) = t.oriented(m, n), t.cluster_tile
    return batches * cdiv(x, height) * cdiv(y, width)


def schedule(t: Tiling, batches: int, m: int, n: int, size: int, sms: int) -> tuple[int, int, int]:
    """How many clusters to launch, the height of a band of tiles, and how many steps to prefetch."""
    jobs, (height, width) = count_jobs(t, batches, m, n), t.cluster_tile
    # The fewest clusters that finish in the fewest waves.
    clusters = jobs if t.split_k > 1 else cdiv(jobs, cdiv(jobs, int(clusters_at_once(t.cluster, sms))))
    # A wave should cover a square of the output. If M is small it covers all of M, and the weights are read once.
    band = 1 if t.swap and m <= 2048 else max(1, round(math.sqrt(clusters * width / height)))
    _, tile_n = t.oriented(t.tile_x, t.tile_y)
    step_bytes = min(clusters * t.cluster, sms) * tile_n // t.peers * t.depth * size
    return clusters, band, min(2048 // (t.depth * size), round(PREFETCH_BYTES / step_bytes))


def describe(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, activation: str | None) -> Operands:
    size = out.element_size()
    aligned = out.stride(2) == 1 and math.gcd(out.data_ptr(), out.stride(0) * size, out.stride(1) * size) % 16 == 0
    bias_type = None if bias is None else FROM_TORCH[bias.dtype]
    return Operands(
        FROM_TORCH[a.dtype], FROM_TORCH[out.dtype], a.stride(2) == 1, b.stride(2) == 1, aligned, bias_type, activation
    )


def _rows(tensor: torch.Tensor) -> tuple[int, int, int]:
    """Its distinct batches, their stride, and the stride of the axis that is not contiguous."""
    stride = tensor.stride(1 if tensor.stride(2) == 1 else 2)
    return (len(tensor), tensor.stride(0), stride) if tensor.stride(0) else (1, stride, stride)


def launch_persistent(kernel: PersistentGemm, sms: int, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`a` is [batch, M, K] and `b` is [batch, N, K], both as TMA can load them."""
    (batches, m, n), k = out.shape, a.shape[2]
    kernel(
        *schedule(kernel.tiling, batches, m, n, a.element_size(), sms), batches, m, n, k,
        a, *_rows(a), b, *_rows(b), out, out.stride(0), out.stride(1), out.stride(2), out if bias is None else bias,
    )  # fmt: skip
