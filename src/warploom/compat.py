"""Other libraries' products, under their own names and with their own conventions."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from warploom.errors import ArgumentError
from warploom.gemm.flatmm import Flatmm, flatmm_tile
from warploom.gemm.problem import Operand
from warploom.ops import checks, matmul
from warploom.quant.fp8 import BLOCK
from warploom.runtime.arguments import check_tensor, common_device, target_of

__all__ = ["flatmm_a8w8_blockscale", "gemm_batched_fp16"]

_flatmm_kernel: Any = cache(Flatmm)


def gemm_batched_fp16(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Nunchaku's batched product: `a` [..., M, K] by `b` [..., N, K], both fp16, to fp32 [..., M, N]."""
    _check_matrices(a=a, b=b)
    for name, operand in ("a", a), ("b", b):
        checks.check_dtype(name, operand.dtype, [torch.float16])
    if a.shape[-1] != b.shape[-1]:
        raise ArgumentError(f"`a` has shape {list(a.shape)} and `b` {list(b.shape)}: their last sizes must agree")
    return matmul(a, b.mT, out=out, out_dtype=torch.float32)


def flatmm_a8w8_blockscale(xq: Tensor, wq: Tensor, x_scale: Tensor, w_scale: Tensor, out: Tensor) -> Tensor:
    """AITER's block-scaled FP8 product, `xq` [M, K] by `wq` [N, K], into the fp16 `out` [M, N].

    `wq` is shuffled into patches of 16 by 16. The scales are fp32 [K/128, M] and [K/128, N/128]. All are contiguous.
    The operands are e4m3fnuz on gfx942, and e4m3fn elsewhere.
    """
    operands = {"xq": xq, "wq": wq, "x_scale": x_scale, "w_scale": w_scale}
    _check_matrices(**operands, out=out)
    target, (m, k), n = target_of(common_device({**operands, "out": out})), xq.shape[-2:], out.shape[-1]
    if n % BLOCK or k % BLOCK or k == 0:
        raise ArgumentError(f"N and K must be multiples of {BLOCK}, and K not 0, but N is {n} and K is {k}")
    fp8 = [torch.float8_e4m3fnuz if target.has("fp8_fnuz") else torch.float8_e4m3fn]
    checks.check_packed("xq", xq, fp8, (m, k))
    checks.check_packed("wq", wq, fp8, wq.shape if wq.numel() == n * k else (n, k))  # it comes in several shapes
    checks.check_packed("x_scale", x_scale, [torch.float32], (k // BLOCK, m))
    checks.check_packed("w_scale", w_scale, [torch.float32], (k // BLOCK, n // BLOCK))
    checks.check_packed("out", out, [torch.float16], (m, n))
    checks.check_all_apart(operands, out)
    if out.numel():
        kernel = _flatmm_kernel(*flatmm_tile(m, n, target))
        kernel(Operand._make((xq, x_scale, None)), Operand._make((wq.view(n, k), w_scale, None)), out)
    return out


def _check_matrices(**arguments: Tensor) -> None:
    for name, tensor in arguments.items():
        if check_tensor(name, tensor).dim() < 2:
            raise ArgumentError(f"`{name}` must have at least two axes, not shape {list(tensor.shape)}")
