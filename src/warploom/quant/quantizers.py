"""Round a dense weight to the nearest quantised one. No calibration data is used."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from warploom.errors import ArgumentError, ArgumentTypeError
from warploom.quant.base import QuantizedWeight
from warploom.quant.fp8 import BLOCK, Fp8Weight, as_blocks, from_blocks
from warploom.quant.int4 import WHOLE_ROW, Int4Codes, Int4Weight, IntegerWeight, is_group_size
from warploom.quant.kinds import KINDS
from warploom.quant.packing import pad_to_multiples
from warploom.quant.stacked import StackedWeight

GROUPED = ("int4", "int8")  # the kinds whose group size is a choice
_DENSE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@overload
def quantize(weight: Tensor, kind: Literal["int4"], group_size: int = ...) -> Int4Weight: ...
@overload
def quantize(weight: Tensor, kind: Literal["fp8"], group_size: int = ...) -> Fp8Weight: ...
@overload
def quantize(weight: Tensor, kind: str, group_size: int = ...) -> QuantizedWeight: ...
def quantize(weight: Tensor, kind: str, group_size: int = 128) -> Any:
    """Quantise a matrix [N, K], on its own device. Experts [E, N, K] give a `StackedWeight`.

    "int4" and "int8" give each `group_size` columns of a row (a multiple of 32, or -1 for all) a scale and a zero
    point. "fp8" gives each block of 128 by 128 a scale, and "mxfp4" and "nvfp4" each 32 or 16 columns of a row.
    "fp8_rowwise", "int8_rowwise", "fp8_weight_only" and "int8_weight_only" give each row one.
    """
    check_recipe(kind, group_size)
    if isinstance(weight, Tensor) and weight.ndim == 3 and weight.numel():
        return StackedWeight([quantize(expert, kind, group_size) for expert in weight])
    weight = _checked(weight)
    if kind in GROUPED:
        return _to_integers(weight, group_size, KINDS[kind].bits)
    return _to_fp8(weight) if kind == "fp8" else KINDS[kind].quantize(weight, kind)


def quantize_symmetric(weight: Tensor, kind: str, group_size: int) -> IntegerWeight:
    """Integers whose zero point is the middle code. A scale's sign gives the largest size the lowest code."""
    weight, bits = _checked(weight), KINDS[kind].bits
    groups, middle = _as_groups(weight, group_size), 1 << bits - 1
    low, high = groups.aminmax(dim=-1)
    exact = torch.where(high > -low, high, low) / -middle
    scales = _stored_scales(exact.abs(), weight.dtype).copysign(exact.sign().to(torch.int8))
    codes = groups.div_(scales[..., None]).round_().add_(middle).clamp_(0, 2 * middle - 1).to(torch.uint8)
    zeros = torch.full_like(scales, middle, dtype=torch.uint8)
    return Int4Codes(codes.flatten(1)[:, : weight.shape[1]], scales, zeros, group_size, bits=bits).pack()


def _checked(weight: Tensor) -> Tensor:
    if not isinstance(weight, Tensor) or weight.dtype not in _DENSE:
        found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise ArgumentTypeError(f"weight must be a floating-point tensor of at least 16 bits, not {found}")
    if weight.ndim != 2 or weight.numel() == 0:
        raise ArgumentError(
            f"weight must be a non-empty matrix [N, K], or experts [E, N, K], but its shape is {list(weight.shape)}"
        )
    if weight.is_meta:
        raise ArgumentError("weight is on the meta device, so it has no values to quantise")
    weight = weight.detach()
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise ArgumentError("weight holds NaN or infinity")
    return weight


def check_recipe(kind: str, group_size: int) -> None:
    if not isinstance(kind, str) or kind not in KINDS:
        raise ArgumentError(f"kind must be one of {', '.join(map(repr, KINDS))}, not {kind!r}")
    if kind in GROUPED and not is_group_size(group_size):
        raise ArgumentError(f"group_size must be a positive multiple of 32, or -1 for all of K, not {group_size!r}")
    if kind == "fp8" and group_size != BLOCK:
        raise ArgumentError(f"FP8 blocks are always {BLOCK} by {BLOCK}, so group_size cannot be {group_size!r}")
    if kind not in GROUPED and group_size not in (BLOCK, own := getattr(KINDS[kind], "block", WHOLE_ROW)):
        raise ArgumentError(f"the group_size of {kind!r} is always {own}, so it cannot be {group_size!r}")


def _as_groups(weight: Tensor, group_size: int) -> Tensor:
    """An fp32 copy [N, groups, their size]."""
    n, k = weight.shape
    width = k if group_size == WHOLE_ROW else min(group_size, k)
    return pad_to_multiples(weight.to(torch.float32, copy=True), 1, width).reshape(n, -1, width)


def _stored_scales(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Codes are chosen for the scale as stored, and rounding it up keeps both ends of the range within reach."""
    scales = exact.to(torch.float16 if dtype == torch.float16 else torch.bfloat16)
    scales = torch.where(scales < exact, scales.nextafter(torch.full_like(scales, torch.inf)), scales)
    return scales.masked_fill(scales == 0, 1)


def _to_integers(weight: Tensor, group_size: int, bits: int) -> IntegerWeight:
    groups, k, top = _as_groups(weight, group_size), weight.shape[1], (1 << bits) - 1
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)  # a zero point is a code, so 0 is in range
    scales = _stored_scales(high / top - low / top, weight.dtype)
    zeros = (-low / scales).round().clamp(0, top)
    codes = groups.div_(scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, top).to(torch.uint8)
    return Int4Codes(codes.flatten(1)[:, :k], scales, zeros.to(torch.uint8), group_size, bits=bits).pack()


def _to_fp8(weight: Tensor) -> Fp8Weight:
    blocks = as_blocks(weight)
    peaks = torch.maximum(blocks.amax((1, 3)), -blocks.amin((1, 3)))
    scales = (peaks / torch.finfo(torch.float8_e4m3fn).max).clamp(min=torch.finfo(torch.float32).tiny).contiguous()
    n, k = weight.shape
    return Fp8Weight(from_blocks(blocks.div_(scales[:, None, :, None]), (n, k), torch.float8_e4m3fn), scales)
