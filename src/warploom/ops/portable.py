"""Chooses a tiling for the multistage kernel by a cost model, and launches it."""

from __future__ import annotations

import math
from functools import cache, lru_cache

import torch

from warploom.kernels.multistage import Matrix, MultistageGemm, Operands, Tiling
from warploom.lang.values import cdiv
from warploom.runtime.arguments import FROM_TORCH
from warploom.targets import Target

# Tiles as (M, N, K, threads). Unaligned operands pass through registers an element at a time, so theirs are small.
ALIGNED = (
    (16, 32, 128, 128), (32, 32, 64, 64), (32, 32, 128, 128), (64, 32, 64, 128), (64, 64, 64, 128),
    (64, 128, 64, 128), (128, 128, 64, 256),
)  # fmt: skip
UNALIGNED = ((16, 32, 64, 128), (32, 32, 32, 128), (64, 64, 32, 256))


def tilings(operands: Operands, k: int, target: Target) -> list[Tiling]:
    tiles = ALIGNED if operands.a.aligned and operands.b.aligned else UNALIGNED
    store = "direct" if target.vendor == "amd" else "staged"
    return [Tiling(m, n, depth, threads // target.warp_size, 3, store) for m, n, depth, threads in tiles]


def microseconds(t: Tiling, batches: int, m: int, n: int, k: int, target: Target) -> float:
    blocks = batches * cdiv(m, t.m) * cdiv(n, t.n)
    return cdiv(blocks, target.sms) * (cdiv(k, t.k) * t.k * (t.m + t.n) * 2 + 4 * t.m * t.n) / 50e3


@lru_cache(maxsize=4096)
def choose(operands: Operands, batches: int, m: int, n: int, k: int, target: Target) -> Tiling:
    return min(tilings(operands, k, target), key=lambda tiling: microseconds(tiling, batches, m, n, k, target))


@cache
def _kernel(tiling: Tiling, operands: Operands) -> MultistageGemm:
    return MultistageGemm(tiling, operands)


def _strides(tensor: torch.Tensor) -> list[int]:
    """An axis with one element, or a broadcast batch, is never stepped along: it gets a stride that suits TMA."""
    unused = [size == 1 or (axis < 2 and tensor.stride(axis) == 0) for axis, size in enumerate(tensor.shape)]
    return [16 if idle else stride for idle, stride in zip(unused, tensor.stride(), strict=True)]


def _batches(tensor: torch.Tensor) -> list[int]:
    return [tensor.shape[axis] if tensor.stride(axis) else 1 for axis in (0, 1)]


def _matrix(tensor: torch.Tensor) -> Matrix:
    dtype, sizes = FROM_TORCH[tensor.dtype], _strides(tensor)
    contiguous = next((axis for axis in (1, 0) if sizes[2 + axis] == 1), None)
    if contiguous is None or not tensor.numel():
        return Matrix(dtype, contiguous, False)
    sizes[2 + contiguous] = tensor.shape[2 + contiguous]
    aligned = all(sizes) and math.gcd(tensor.data_ptr(), *(size * dtype.nbytes for size in sizes)) % 16 == 0
    return Matrix(dtype, contiguous, aligned)


def describe(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None
) -> Operands:
    return Operands(_matrix(a), _matrix(b), _matrix(out), None if bias is None else FROM_TORCH[bias.dtype], activation)


def portable_product(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None,
    target: Target, tiling: Tiling | None = None,
) -> None:  # fmt: skip
    """`a` is [i, j, M, K], `b` is [i, j, N, K] and `out` is [i, j, M, N], with any strides."""
    (outer, inner, m, n), k = out.shape, a.shape[3]
    operands = describe(a, b, bias, out, activation)
    tiling = tiling or choose(operands, outer * inner, m, n, k, target)
    _kernel(tiling, operands)(
        outer, inner, m, n, k, a, *_batches(a), *_strides(a), b, *_batches(b), *_strides(b), out, *_strides(out),
        out if bias is None else bias,
    )  # fmt: skip
