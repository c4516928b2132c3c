"""Block-scaled FP8 products: the choice of kernel, and the quantisation of activations."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

from warploom.kernels.fp8_operands import BLOCK, Fp8Operands
from warploom.kernels.fp8_portable import PortableFp8Gemm, Tiling
from warploom.kernels.fp8_quantize import QuantizeActivations
from warploom.lang.values import cdiv
from warploom.ops.replay import temporary
from warploom.runtime.arguments import FROM_TORCH, target_of

TILINGS = (Tiling(16, 64, 4, 6), Tiling(32, 64, 4, 6), Tiling(64, 64, 4, 4), Tiling(64, 128, 4, 3), Tiling(128, 128, 8, 3))
UNALIGNED_TILINGS = (Tiling(16, 64, 8, 2), Tiling(64, 64, 8, 2))  # a byte on its way takes a whole register

_portable_kernel = cache(PortableFp8Gemm)
_quantizer = cache(QuantizeActivations)


def _aligned(matrix: Tensor) -> bool:
    row_bytes = (count * matrix.element_size() for count in (matrix.shape[1], matrix.stride(0)))
    return matrix.stride(1) == 1 and matrix.stride(0) > 0 and math.gcd(matrix.data_ptr(), *row_bytes) % 16 == 0


def _portable_cost(t: Tiling, m: int, n: int, sms: int) -> float:
    """The busiest multiprocessor's work for a block of K, in rows loaded. A product of 64 by 1 costs as much as one."""
    return cdiv(cdiv(m, t.tile_m) * cdiv(n, t.tile_n), sms) * (t.tile_m + t.tile_n + t.tile_m * t.tile_n / 64)


def fp8_product(
    x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None, out: Tensor, activation: str | None
) -> None:
    """`out = activation(x @ w.T + bias)`, for arguments that have been checked and are not empty."""
    target, (m, n), k = target_of(x.device), out.shape, x.shape[1]
    bias_type = None if bias is None else FROM_TORCH[bias.dtype]
    operands = Fp8Operands(FROM_TORCH[out.dtype], _aligned(x), _aligned(w), _aligned(out), False, bias_type, activation)
    arguments = [m, n, k]
    for tensor in x, x_scale, w, w_scale, out:
        arguments += [tensor, *tensor.stride()]
    arguments.append(out if bias is None else bias)

    aligned = operands.x_aligned and operands.w_aligned
    tiling = min(TILINGS if aligned else UNALIGNED_TILINGS, key=lambda t: _portable_cost(t, m, n, target.sms))
    _portable_kernel(tiling, operands)(*arguments)


def quantize_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3fn codes [M, K] and fp32 scales [M, K / 128] for a non-empty fp16 or bf16 matrix."""
    m, k = x.shape
    codes = temporary((m, cdiv(k, 16) * 16), torch.float8_e4m3fn, x.device)
    scales = temporary((cdiv(k, BLOCK), m), torch.float32, x.device)
    _quantizer(FROM_TORCH[x.dtype], _aligned(x))(m, k, codes.shape[1], x, *x.stride(), codes, scales)
    return codes[:, :k], scales.T
