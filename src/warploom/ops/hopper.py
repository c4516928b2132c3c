"""Chooses a tiling for the Hopper kernel by a cost model, and launches it."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import cache, lru_cache

import torch

from warploom.kernels.hopper import HopperGemm, Operands, Tiling
from warploom.lang.values import cdiv
from warploom.runtime.arguments import FROM_TORCH
from warploom.targets import Target

SHARED_BYTES = 227 << 10

# Widths of Y for one, two and three consumers, without and with the swap.
WIDTHS = {
    False: {1: (32, 64, 96, 128), 2: (64, 96, 112, 128, 160, 192, 224, 256)},
    True: {1: (8, 16, 32, 48, 64, 96), 2: (16, 32, 64, 96, 128, 160, 176, 192, 200, 224, 256), 3: (128, 160, 192, 200)},
}


def _filled(tiling: Tiling, operands: Operands) -> Tiling:
    """The tiling with its output staging chosen, and as many stages as then fit."""
    size = operands.out_dtype.nbytes
    piece = max(p for p in range(8, 128 // size + 1, 8) if tiling.tile_y % p == 0)
    staging = 64 * tiling.consumers * (4 * tiling.tile_y if tiling.split_k > 1 else tiling.buffers * piece * size)
    stage = 2 * tiling.depth * (tiling.tile_x + tiling.tile_y)
    room = (
        SHARED_BYTES if stage > 20 << 10 or tiling.tile_y > 16 else SHARED_BYTES // 2
    )  # lets the next kernel in early
    # A tile held back takes half as many registers again, and an activation needs some too.
    plain = operands.bias is None and operands.activation is None
    defer = (
        tiling.consumers == 2
        and size == 2
        and operands.out_aligned
        and tiling.split_k == 1
        and (plain or tiling.tile_y <= 192)
    )
    return replace(tiling, stages=min(12, (room - staging - 1024) // stage), piece=piece, defer=defer)


@cache
def tilings(operands: Operands) -> list[Tiling]:
    found = []
    for swap, by_consumers in WIDTHS.items():
        x_along_k, y_along_k = (operands.a_along_k, operands.b_along_k)[:: -1 if swap else 1]
        for consumers, widths in by_consumers.items():
            for width, (along_x, along_y, split) in itertools.product(
                widths, [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4)]
            ):
                area = 64 * consumers * width
                if (split > 1 and (area > 128 * 128 or consumers > 2)) or (along_x * along_y > 1 and width < 64):
                    continue
                if (not y_along_k and width % (64 * along_x)) or (not x_along_k and consumers % along_y):
                    continue  # such an operand is loaded in strips of 64 rows
                if consumers == 3 and (operands.activation or operands.bias or not operands.out_aligned):
                    continue  # too few registers
                depths = (128, 256) if consumers == 1 and width <= 16 else (128,) if area <= 64 * 64 else (64,)
                found += [
                    _filled(Tiling(consumers, width, d, 0, swap, along_x, along_y, split), operands) for d in depths
                ]
    return found


def _jobs(t: Tiling, batches: int, m: int, n: int) -> int:
    x, y = (n, m) if t.swap else (m, n)
    return batches * cdiv(x, t.tile_x * t.cluster_x) * cdiv(y, t.tile_y * t.cluster_y)


def _room(t: Tiling, sms: int) -> int:
    """Clusters that run at once. Those of four strand some multiprocessors, which come in groups of 16 or 18."""
    return max(1, (sms if t.cluster <= 2 else sms * 10 // 11) // t.cluster)


def microseconds(t: Tiling, batches: int, m: int, n: int, k: int, sms: int) -> float:
    jobs, steps = _jobs(t, batches, m, n), cdiv(cdiv(k, t.depth), t.split_k)
    if cdiv(k, t.depth) < t.split_k:
        return math.inf
    waves = cdiv(jobs, _room(t, sms))
    multiply = t.consumers * max(t.tile_y, 64 + t.tile_y / 2) * t.depth / 32 / 1650
    load = 2 * t.depth * (t.tile_x + t.tile_y) / 70e3
    memory = 2 * batches * (m * k + n * k + m * n) / 3.1e6
    return (
        2
        + max(memory, waves * steps * max(multiply, load))
        + 0.02 * waves * steps * max(multiply, load)
        + (t.split_k > 1) * 0.7 * waves
    )


@lru_cache(maxsize=4096)
def choose(operands: Operands, batches: int, m: int, n: int, k: int, sms: int) -> Tiling:
    return min(tilings(operands), key=lambda tiling: microseconds(tiling, batches, m, n, k, sms))


@cache
def _kernel(tiling: Tiling, operands: Operands) -> HopperGemm:
    return HopperGemm(tiling, operands)


def _rows(tensor: torch.Tensor) -> tuple[int, int, int]:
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
    t = tiling or choose(operands, batches, m, n, k, target.sms)
    jobs = _jobs(t, batches, m, n)
    # The fewest clusters that finish in the fewest waves.
    clusters = jobs if t.split_k > 1 else cdiv(jobs, cdiv(jobs, _room(t, target.sms)))
    # A wave should cover a square of the output. If M is small it covers all of M, and the weights are read once.
    tile_x, tile_y = t.tile_x * t.cluster_x, t.tile_y * t.cluster_y
    band = 1 if t.swap and m <= 2048 else max(1, round(math.sqrt(clusters * tile_y / tile_x)))
    # About 4 MB of weights come to L2 while the previous kernel ends.
    weight_rows = t.tile_x // t.cluster_y if t.swap else t.tile_y // t.cluster_x
    prefetch = min(512 // t.depth, round(4e6 / (clusters * t.cluster * weight_rows * t.depth * 2)))
    _kernel(t, operands)(
        clusters,
        band,
        prefetch,
        batches,
        m,
        n,
        k,
        a,
        *_rows(a),
        b,
        *_rows(b),
        out,
        *out.stride(),
        out if bias is None else bias,
    )
