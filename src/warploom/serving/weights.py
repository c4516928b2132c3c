"""From the tensors that vLLM's loaders fill to our weights, and back into its layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import replace_parameter

from warploom.quant import Fp8Weight, StackedWeight
from warploom.quant.base import QuantizedWeight
from warploom.quant.fp4 import Mxfp4Weight, Nvfp4Weight
from warploom.quant.int4 import Int4Codes, IntegerWeight, is_group_size
from warploom.quant.packing import unpack_rows
from warploom.quant.rows import RowwiseWeight


def by_row(scales: Tensor, widths: Sequence[int]) -> Tensor:
    """fp32 [N], from a scale for each row, for each part of a fused layer, or for all of it."""
    scales = scales.detach().flatten().float()
    if len(scales) == len(widths):
        return torch.cat([scale.expand(width) for scale, width in zip(scales, widths)])
    return scales.expand(sum(widths)).clone()


def integers_objection(bits: int, group_size: int, k: int) -> str | None:
    if bits not in (4, 8):
        return f"the weights have {bits} bits, not 4 or 8"
    if not is_group_size(group_size):
        return f"groups of {group_size} are not a multiple of 32"
    return f"a shard of {k} columns ends within a group of {group_size}" if k % group_size else None


def integers(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int) -> IntegerWeight:
    """Bytes [N, K], with `scales` and `zeros` [N, groups]. Without those, zero is the middle code."""
    if zeros is None:
        zeros = torch.full_like(scales, 1 << bits - 1, dtype=torch.uint8)
    return Int4Codes(codes, scales, zeros, group_size, bits=bits).pack()


def unpack_columns(words: Tensor, bits: int) -> Tensor:
    return unpack_rows(words.T, bits).T


def rowwise(values: Tensor, scales: Tensor, input_scale: Tensor | None = None) -> RowwiseWeight:
    return RowwiseWeight(values, scales, input_scale, (values.shape[0], values.shape[1]))


def blocks(values: Tensor, scales: Tensor) -> Fp8Weight:
    return Fp8Weight(values, scales.float())


def mxfp4(pairs: Tensor, exponents: Tensor) -> Mxfp4Weight:
    return Mxfp4Weight.of(unpack_rows(pairs), exponents.view(torch.uint8))


def nvfp4(pairs: Tensor, scales: Tensor, overall: Tensor, divides: bool) -> Nvfp4Weight:
    return Nvfp4Weight.of(unpack_rows(pairs), scales, overall, divides)


class Held:
    """A weight whose tensors are parameters of a layer. vLLM may offload, shuffle or refill them, so none is kept here.

    Its codes and its scales take the places of the checkpoint's, which frees those. The others get new names.
    """

    def __init__(
        self, layer: nn.Module, weight: QuantizedWeight | StackedWeight, codes: str, scales: str, prefix: str = ""
    ) -> None:
        parts = weight.parts if isinstance(weight, StackedWeight) else weight.tensors()
        places = {"words": codes, "values": codes, "scales": scales}
        self.form, self.names = weight.to("meta"), {field: prefix + places.get(field, field) for field in parts}
        for field, name in self.names.items():
            replace_parameter(layer, name, parts[field])

    def __call__(self, layer: nn.Module) -> Any:
        parts = {field: getattr(layer, name) for field, name in self.names.items()}
        return self.form.over(parts) if isinstance(self.form, StackedWeight) else self.form.replace(**parts)
