"""Chooses a tiling for the multistage kernel by a cost model, and launches it."""

from __future__ import annotations

import math
from functools import cache, lru_cache

import torch

from warploom.kernels.multistage import COMPACT, Matrix, MultistageGemm, Operands, Tiling
from warploom.lang.values import cdiv
from warploom.runtime.arguments import FROM_TORCH
from warploom.targets import Target

# Tiles as (M, N, K, threads). Unaligned operands pass through registers an element at a time, so theirs are small.
ALIGNED = (
    (16, 32, 128, 128), (32, 32, 64, 64), (32, 32, 128, 128), (64, 32, 64, 128), (64, 64, 64, 128),
    (64, 128, 64, 128), (128, 128, 64, 256),
)  # fmt: skip
CDNA = ((256, 128, 64, 512), (256, 256, 32, 512))  # two waves on each SIMD, so one loads while the other multiplies
UNALIGNED = ((16, 32, 64, 128), (32, 32, 32, 128), (64, 64, 32, 256))


def tilings(operands: Operands, k: int, target: Target) -> list[Tiling]:
    aligned = ALIGNED + CDNA if target.vendor == "amd" else ALIGNED
    tiles = aligned if operands.a.aligned and operands.b.aligned else UNALIGNED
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


def _geometry(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """Its shape, with 1 for a broadcast batch, and its strides. An axis of size 1 gets a stride that suits TMA."""
    batches = [size if stride else 1 for size, stride in zip(tensor.shape[:-2], tensor.stride(), strict=False)]
    shape = [*batches, *tensor.shape[-2:]]
    return shape, [stride if size != 1 else 16 for size, stride in zip(shape, tensor.stride(), strict=True)]


def _matrix(tensor: torch.Tensor) -> Matrix:
    dtype, (shape, sizes) = FROM_TORCH[tensor.dtype], _geometry(tensor)
    contiguous = next((axis for axis in (-1, -2) if sizes[axis] == 1), None)
    compact = max(sizes[-2:]) < COMPACT
    if contiguous is None or not tensor.numel() or not all(sizes) or tensor.data_ptr() % 16:
        return Matrix(dtype, contiguous, 1, compact)
    sizes[contiguous] = shape[contiguous]
    return Matrix(dtype, contiguous, math.gcd(16 // dtype.nbytes, *sizes), compact)


def describe(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None
) -> Operands:
    return Operands(_matrix(a), _matrix(b), _matrix(out), None if bias is None else FROM_TORCH[bias.dtype], activation)


def portable_product(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, activation: str | None,
    target: Target, tiling: Tiling | None = None,
) -> None:  # fmt: skip
    """`a` is [..., M, K], `b` is [..., N, K] and `out` is [..., M, N], with the same leading axes and any strides."""
    (*batches, m, n), k = out.shape, a.shape[-1]
    operands = describe(a, b, bias, out, activation)
    kernel = _kernel(tiling or choose(operands, math.prod(batches), m, n, k, target), operands)
    kernel(a, *_geometry(a), b, *_geometry(b), out, *_geometry(out), out if bias is None else bias)
