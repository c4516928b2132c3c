"""W4A16 products: brings x into a form that the kernels read, and launches the kernel that the cost model prefers."""

from __future__ import annotations

import math
from functools import cache

import torch

from warploom.kernels.int4_common import STRIP, Int4Kernel, Operands, Tiling
from warploom.kernels.int4_gather import Int4Gather
from warploom.lang.values import cdiv
from warploom.ops.choices import pick
from warploom.ops.int4_tilings import Choice, menu
from warploom.ops.matrices import aligned, strides
from warploom.ops.persistent import PREFETCH_BYTES
from warploom.ops.replay import temporary
from warploom.quant.packing import TILE_K
from warploom.runtime.arguments import FROM_TORCH, target_of

Tensor = torch.Tensor

_gather = cache(Int4Gather)


@cache
def _kernel(kind: type[Int4Kernel], tiling: Tiling, operands: Operands) -> Int4Kernel:
    return kind(tiling, operands)


def _readable(x: Tensor, columns: Tensor | None, packed_k: int) -> Tensor:
    """x itself if the kernels can read it in place, or else a copy in the weight's order of K."""
    m, k = x.shape
    if columns is None and k % STRIP == 0 and aligned(x):
        return x
    copy = temporary((m, packed_k), x.dtype, x.device)
    gather = _gather(1 if m <= 64 else 8, columns is not None)
    gather(m, k, packed_k, x, x.stride(0), x.stride(1), copy if columns is None else columns, copy)
    return copy


def describe(
    x: Tensor, words: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor, activation: str | None
) -> Operands:
    step = TILE_K * len(words) // len(scales)
    bias_type = None if bias is None else FROM_TORCH[bias.dtype]
    dtype, scale_dtype, out_dtype = (FROM_TORCH[tensor.dtype] for tensor in (x, scales, out))
    return Operands(dtype, scale_dtype, step, out_dtype, aligned(out), bias_type, activation)


def int4_product(
    x: Tensor, words: Tensor, scales: Tensor, columns: Tensor | None, bias: Tensor | None, out: Tensor,
    activation: str | None, choice: Choice | None = None,
) -> None:  # fmt: skip
    """`x` is [M, K] and `out` is [M, N], with any strides. The weight's fields are those of an `Int4Weight`."""
    target = target_of(x.device)
    x = _readable(x, columns, TILE_K * len(words))
    (m, k), n = x.shape, out.shape[1]
    operands = describe(x, words, scales, bias, out, activation)
    kind, t = choice or pick(menu(operands, target).ranked(1, m, n, k, target.sms))
    row_blocks, room = cdiv(n, t.rows), target.sms * t.blocks_per_sm
    jobs = row_blocks * cdiv(m, t.tokens)
    clusters = jobs if t.splits > 1 else cdiv(jobs, cdiv(jobs, room))
    step_bytes = min(row_blocks * t.splits, room) * t.rows * t.slices * TILE_K // 2
    # The more tokens, the more of the gap between kernels the last one's own work fills.
    prefetch_stages = math.ceil(PREFETCH_BYTES / (1 if m <= 16 else 2) / step_bytes)
    _kernel(kind, t, operands)(
        m, n, k, clusters, prefetch_stages, x, strides(x)[0], words, scales,
        out if bias is None else bias, out, *strides(out),
    )  # fmt: skip
