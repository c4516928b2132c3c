"""Block-scaled FP8 products: the choice of kernel, and the quantisation of activations."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from warploom.kernels.fp8_hopper import HopperFp8Gemm
from warploom.kernels.fp8_operands import Fp8Operands
from warploom.kernels.fp8_portable import PortableFp8Gemm, Tiling
from warploom.kernels.fp8_quantize import QuantizeActivations
from warploom.kernels.persistent import Tiling as HopperTiling
from warploom.lang.values import cdiv
from warploom.ops.choices import pick
from warploom.ops.fp8_tilings import menu
from warploom.ops.matrices import aligned, strides
from warploom.ops.persistent import schedule
from warploom.ops.replay import temporary
from warploom.quant.fp8 import BLOCK
from warploom.runtime.arguments import FROM_TORCH, target_of

TILINGS = (
    Tiling(16, 64, 4, 6),
    Tiling(32, 64, 4, 6),
    Tiling(64, 64, 4, 4),
    Tiling(64, 128, 4, 3),
    Tiling(128, 128, 8, 3),
)
UNALIGNED_TILINGS = (Tiling(16, 64, 8, 2), Tiling(64, 64, 8, 2))  # a byte on its way takes a whole register

_portable_kernel = cache(PortableFp8Gemm)
_hopper_kernel = cache(HopperFp8Gemm)
_quantizer = cache(QuantizeActivations)


def _portable_cost(t: Tiling, m: int, n: int, sms: int) -> float:
    """The busiest multiprocessor's work for a block of K, in rows loaded. A product of 64 by 1 costs as much as one."""
    return cdiv(cdiv(m, t.tile_m) * cdiv(n, t.tile_n), sms) * (t.tile_m + t.tile_n + t.tile_m * t.tile_n / 64)


def describe(
    x: Tensor, x_scale: Tensor, w: Tensor, bias: Tensor | None, out: Tensor, activation: str | None
) -> Fp8Operands:
    along_m, along_k = x_scale.stride()
    by_columns = (along_m == 1 or len(x) == 1) and along_k > 0 and math.gcd(x_scale.data_ptr(), 4 * along_k) % 16 == 0
    bias_type = None if bias is None else FROM_TORCH[bias.dtype]
    return Fp8Operands(FROM_TORCH[out.dtype], aligned(x), aligned(w), aligned(out), by_columns, bias_type, activation)


def fp8_product(
    x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None, out: Tensor, activation: str | None,
    tiling: HopperTiling | None = None,
) -> None:  # fmt: skip
    """`out = activation(x @ w.T + bias)`, for arguments that have been checked and are not empty."""
    target, (m, n), k = target_of(x.device), out.shape, x.shape[1]
    operands = describe(x, x_scale, w, bias, out, activation)
    arguments = [
        m, n, k, x, *strides(x), x_scale, *x_scale.stride(), w, *strides(w), w_scale, *w_scale.stride(),
        out, *strides(out), out if bias is None else bias,
    ]  # fmt: skip
    loadable = operands.x_aligned and operands.w_aligned
    if loadable and target.has("wgmma"):
        tiling = tiling or pick(menu(operands).ranked(1, m, n, k, target.sms))
        _hopper_kernel(tiling, operands)(*schedule(tiling, 1, m, n, 1, target.sms), *arguments)
    else:
        ranked = sorted(TILINGS if loadable else UNALIGNED_TILINGS, key=lambda t: _portable_cost(t, m, n, target.sms))
        _portable_kernel(pick(ranked), replace(operands, x_scale_aligned=False))(*arguments)


def quantize_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3fn codes [M, K] and fp32 scales [M, K / 128] for a non-empty fp16 or bf16 matrix."""
    m, k = x.shape
    codes = temporary((m, cdiv(k, 16) * 16), torch.float8_e4m3fn, x.device)
    scales = temporary((cdiv(k, BLOCK), cdiv(m, 4) * 4), torch.float32, x.device)
    _quantizer(FROM_TORCH[x.dtype], aligned(x))(m, k, codes.shape[1], x, *strides(x), codes, scales)
    return codes[:, :k], scales.T[:m]
