"""Turn one layer of a checkpoint into a weight, checking every tensor against the config on the way."""

import torch
from torch import Tensor

from warploom.errors import CheckpointError
from warploom.lang.values import cdiv
from warploom.quant.base import FLOATS, QuantizedWeight
from warploom.quant.config import Scheme, layer_scheme
from warploom.quant.fp8 import BLOCK, Fp8Weight
from warploom.quant.int4 import Int4Codes, group_count, is_group_size
from warploom.quant.kinds import KINDS
from warploom.quant.packing import unpack_rows, unpack_rows_awq
from warploom.quant.rows import PackedRowsWeight, RowwiseWeight
from warploom.quant.settings import Config
from warploom.quant.stored import Tensors, finite, take

# By bits. It is subtracted from whole words, so a zero point of 0 borrows from the next.
GPTQ_V1_OFFSET = {4: 0x11111111, 8: 0x01010101}

_WORDS = (torch.int32,)
_INDICES = (torch.int32, torch.int64)
_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)


def load_weight(tensors: Tensors, quantization_config: Config, *, name: str | None = None) -> QuantizedWeight:
    """Read one layer of a quantised checkpoint, on the device of its tensors.

    `tensors` are keyed by bare name ("qweight", ...), and others are ignored. `name`, the layer's name in the model,
    selects per-layer settings in the config and appears in errors.
    """
    try:
        return read(tensors, layer_scheme(quantization_config, name).as_stored(tensors))
    except CheckpointError as error:
        raise CheckpointError(f"layer {name!r}: {error}" if name else str(error)) from None


def read(tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
    if scheme.kind == "fp8":
        return _fp8(tensors, scheme)
    reader = {"awq": _awq, "gptq": _gptq, "gptq_v2": _gptq, "pack-quantized": _pack_quantized}.get(scheme.layout)
    if reader is None:
        return KINDS[scheme.kind].read(tensors, scheme)
    plain = reader(tensors, scheme)
    if scheme.kind != "int8_weight_only":
        return plain.pack()
    values, scales = (plain.codes ^ 0x80).view(torch.int8), plain.scales.float().flatten().contiguous()
    return PackedRowsWeight.of(RowwiseWeight(values, scales, None, (len(values), values.shape[1])))


def _awq(tensors: Tensors, scheme: Scheme) -> Int4Codes:
    words = take(tensors, "qweight", _WORDS, None, None)
    k, n = words.shape[0], 8 * words.shape[1]
    count, why = group_count(k, scheme.group_size), _because("qweight", n, k, scheme)
    scales = finite("scales", take(tensors, "scales", FLOATS, count, n, why=why))
    zeros = take(tensors, "qzeros", _WORDS, count, n // 8, why=why)
    device = words.device
    return Int4Codes(
        unpack_rows_awq(words).T, scales.to(device).T, unpack_rows_awq(zeros.to(device)).T, scheme.group_size
    )


def _gptq(tensors: Tensors, scheme: Scheme) -> Int4Codes:
    words = take(tensors, "qweight", _WORDS, None, None)
    bits, per_word = scheme.bits, 32 // scheme.bits
    k, n = per_word * words.shape[0], words.shape[1]
    if "g_idx" in tensors and cdiv(tensors["g_idx"].numel(), per_word) == len(words):
        k = tensors["g_idx"].numel()  # the last word may be partly used
    why = _because("qweight", n, k, scheme)
    groups, count = _groups(tensors, "g_idx", k, scheme, len(take(tensors, "scales", FLOATS, None, n, why=why)))
    scales = finite("scales", take(tensors, "scales", FLOATS, count, n, why=why))
    zero_words = take(tensors, "qzeros", _WORDS, count, cdiv(n, per_word), why=why).to(words.device)
    zeros = unpack_rows(zero_words + GPTQ_V1_OFFSET[bits] if scheme.layout == "gptq" else zero_words, bits)[:, :n]
    if scheme.symmetric and (zeros != scheme.middle).any():
        raise CheckpointError(
            f"config key 'sym' is true, but read as {scheme.layout!r}, tensor 'qzeros' holds zero points "
            f"{zeros.unique().tolist()} and not only {scheme.middle}; "
            "is 'checkpoint_format' ('gptq' or 'gptq_v2') wrong?"
        )
    codes = unpack_rows(words.T, bits)[:, :k]
    return Int4Codes(codes, scales.to(words.device).T, zeros.T, scheme.group_size, groups, bits)


def _pack_quantized(tensors: Tensors, scheme: Scheme) -> Int4Codes:
    n, k = take(tensors, "weight_shape", _INDICES, 2).tolist()
    why, bits = _because("weight_shape", n, k, scheme), scheme.bits
    words = take(tensors, "weight_packed", _WORDS, n, cdiv(k * bits, 32), why=why)
    stored = take(tensors, "weight_scale", FLOATS, n, None, why=why).shape[1]
    groups, count = _groups(tensors, "weight_g_idx", k, scheme, stored)
    scales = finite("weight_scale", take(tensors, "weight_scale", FLOATS, n, count, why=why)).to(words.device)
    if scheme.symmetric and "weight_zero_point" not in tensors:
        zeros = torch.full_like(scales, scheme.middle, dtype=torch.uint8)
    else:
        zero_words = take(tensors, "weight_zero_point", _WORDS, cdiv(n * bits, 32), count, why=why)
        zeros = unpack_rows(zero_words.to(words.device).T, bits).T[:n]
        if scheme.symmetric and (zeros != scheme.middle).any():
            raise CheckpointError("config key 'symmetric' is true, but tensor 'weight_zero_point' is not all zero")
    return Int4Codes(unpack_rows(words, bits)[:, :k], scales, zeros, scheme.group_size, groups, bits)


def _fp8(tensors: Tensors, scheme: Scheme) -> Fp8Weight:
    values = take(tensors, "weight", [torch.float8_e4m3fn], None, None)
    n, k = values.shape
    _, *spellings = scheme.tensor_names
    key = next((key for key in spellings if key in tensors), spellings[0])
    why = f"'weight' is {[n, k]}, in blocks of {BLOCK} by {BLOCK}"
    if scheme.layout == "modelopt-blocks" and key in tensors:  # [N/128, 1, K/128, 1], or for a lone block no axes
        tensors = {key: torch.atleast_2d(tensors[key].squeeze((1, 3)) if tensors[key].dim() == 4 else tensors[key])}
    scales = take(tensors, key, FLOATS + _EXPONENTS, cdiv(n, BLOCK), cdiv(k, BLOCK), why=why)
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return Fp8Weight(values.contiguous(), finite(key, scales.float()).to(values.device).contiguous())


def _groups(tensors: Tensors, key: str, k: int, scheme: Scheme, stored: int) -> tuple[Tensor | None, int]:
    """The group of each column, if they are listed, and how many groups the other tensors must have."""
    count = group_count(k, scheme.group_size)
    if key not in tensors and not scheme.reordered:
        return None, count
    groups = take(tensors, key, _INDICES, k, why=f"the weight has {k} columns").cpu().long()
    first, last = int(groups.min()), int(groups.max())
    if first < 0 or last >= stored:
        raise CheckpointError(f"tensor {key!r} names groups {first} to {last}, but there are scales for {stored}")
    # A shard of a reordered K holds parts of more groups than it could fill. Whole groups of another size are no shard.
    largest = int(groups.bincount().max())
    regular = is_group_size(largest) and torch.equal(groups, torch.arange(k, device=groups.device) // largest)
    return groups, stored if largest <= scheme.group_size and not regular else count


def _because(key: str, n: int, k: int, scheme: Scheme) -> str:
    return f"{key!r} gives N = {n} and K = {k}, and 'group_size' is {scheme.group_size}"
