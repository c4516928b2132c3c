"""Chooses a tiling for the multistage kernel by a cost model, and launches it."""

from __future__ import annotations

import math
from functools import cache

import torch

from warploom.kernels.multistage import COMPACT, Matrix, MultistageGemm, Operands, Tiling
from warploom.lang.values import cdiv
from warploom.ops.choices import pick
from warploom.runtime.arguments import FROM_TORCH
from warploom.targets import Target

# Tiles as (M, N, K, threads). Unaligned operands pass through registers an element at a time, so theirs are small.
ALIGNED = (
    (16, 32, 128, 128), (32, 32, 64, 64), (32, 32, 128, 128), (64, 32, 64, 128), (64, 64, 64, 128),
    (64, 128, 64, 128), (128, 128, 64, 256),
)  # fmt: skip
CDNA = ((256, 128, 64, 512), (256, 256, 32, 512))  # two waves on each SIMD, so one loads while the other multiplies
UNALIGNED = ((16, 32, 64, 128), (32, 32, 32, 128), (64, 64, 32, 256))


def tilings(operands: Operands, n: int, k: int, target: Target) -> list[Tiling]:
    """Tiles are cut down to a small N or K, since in a batch of small matrices padding is most of the work."""
    amd, aligned = target.vendor == "amd", operands.a.aligned and operands.b.aligned
    found = []
    for rows, columns, depth, threads in UNALIGNED if not aligned else ALIGNED + CDNA * amd:
        warps, store = threads // target.warp_size, "direct" if amd else "staged"
        if aligned and not amd:
            if k <= 128 and rows > 64:
                continue  # writing is most of the work, and many small blocks keep more of it in flight
            depth = min(depth, 32 if k <= 32 else 64 if k <= 64 else depth)
            if 32 < n <= 56 < columns and rows == 16 * warps:
                columns = cdiv(n, 8) * 8
                store = (
                    "bulk" if target.has("tma") and operands.out.aligned and operands.out.contiguous == -1 else store
                )
        tma = min(rows, columns, depth) >= 64 and target.has("tma")  # smaller tiles arrive sooner by cp.async
        stages = min(4 if rows <= 32 else 3, max(1 if tma else 2, cdiv(k, depth)))
        found.append(Tiling(rows, columns, depth, warps, stages, store, tma))
    return list(dict.fromkeys(found))


def _traffic(t: Tiling, batches: int, m: int, n: int, k: int, target: Target) -> int:
    """The bytes that the busiest multiprocessor moves."""
    blocks = batches * cdiv(m, t.m) * cdiv(n, t.n)
    return cdiv(blocks, target.sms) * (cdiv(k, t.k) * t.k * (t.m + t.n) * 2 + 4 * t.m * t.n)


@cache
def _kernel(tiling: Tiling, operands: Operands) -> MultistageGemm:
    return MultistageGemm(tiling, operands)


def _geometry(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Its shape, with 1 for a broadcast batch, and its strides. An axis of size 1 gets a stride that suits TMA."""
    batches = [size if stride else 1 for size, stride in zip(tensor.shape[:-2], tensor.stride(), strict=False)]
    shape = *batches, *tensor.shape[-2:]
    return shape, tuple(stride if size != 1 else 16 for size, stride in zip(shape, tensor.stride(), strict=True))


def _matrix(tensor: torch.Tensor) -> Matrix:
    dtype, (shape, sizes) = FROM_TORCH[tensor.dtype], _geometry(tensor)
    contiguous = next((axis for axis in (-1, -2) if sizes[axis] == 1), None)
    compact = max(sizes[-2:]) < COMPACT
    if contiguous is None or not tensor.numel() or not all(sizes) or tensor.data_ptr() % 16:
        return Matrix(dtype, contiguous, 1, compact)
    others = *sizes[:contiguous], *sizes[contiguous:][1:]
    return Matrix(dtype, contiguous, math.gcd(16 // dtype.nbytes, shape[contiguous], *others), compact)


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
    ranked = sorted(tilings(operands, n, k, target), key=lambda t: _traffic(t, math.prod(batches), m, n, k, target))
    kernel = _kernel(tiling or pick(ranked), operands)
    kernel(a, *_geometry(a), b, *_geometry(b), out, *_geometry(out), out if bias is None else bias)
