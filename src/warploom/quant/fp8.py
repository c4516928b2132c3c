"""FP8 weights with a scale for each block of 128 by 128."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from warploom.errors import ArgumentError
from warploom.lang.values import cdiv
from warploom.quant.base import QuantizedWeight, check_part
from warploom.quant.packing import pad_to_multiples

BLOCK = 128  # the values of K, and the rows of a weight, that share a scale


def as_blocks(matrix: Tensor) -> Tensor:
    """An fp32 copy [ceil(N/128), 128, ceil(K/128), 128], padded with zeros."""
    padded = pad_to_multiples(matrix.to(torch.float32, copy=True), BLOCK, BLOCK)
    return padded.reshape(padded.shape[0] // BLOCK, BLOCK, -1, BLOCK)


def from_blocks(blocks: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]].to(dtype).contiguous()


@dataclass(frozen=True, eq=False, repr=False)
class Fp8Weight(QuantizedWeight):
    """A weight [N, K] whose elements are `values[n, k] * scales[n // 128, k // 128]`."""

    values: Tensor  # float8_e4m3fn [N, K], contiguous
    scales: Tensor  # float32 [ceil(N/128), ceil(K/128)]
    reads_as: torch.dtype | None = field(default=None, kw_only=True)

    kind, row_axes, row_unit = "fp8", {"values": 0, "scales": 0}, BLOCK

    def __post_init__(self) -> None:
        if not isinstance(self.values, Tensor) or self.values.ndim != 2:
            found = list(self.values.shape) if isinstance(self.values, Tensor) else type(self.values).__name__
            raise ArgumentError(f"the weight's `values` must be a matrix [N, K], not {found}")
        n, k = self.values.shape
        check_part("values", self.values, (torch.float8_e4m3fn,), (n, k), self.values)
        check_part("scales", self.scales, (torch.float32,), (-(-n // BLOCK), -(-k // BLOCK)), self.values)

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.values.shape[0], self.values.shape[1]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix [N, K], computed in fp32 and rounded once to `dtype`, by default fp32."""
        blocks = as_blocks(self.values).mul_(self.scales[:, None, :, None])
        return from_blocks(blocks, self.shape, dtype or torch.float32)

    def section(self, rows: slice, columns: slice) -> Fp8Weight:
        """The same values as `self.dequantize()[rows, columns]`. The cut must start on the edge of a block."""
        blocks = []
        for axis, part, size in zip(("row", "column"), (rows, columns), self.shape):
            start, stop, _ = part.indices(size)
            if start % BLOCK:
                raise ArgumentError(f"a cut at {axis} {start} passes through an FP8 block of {BLOCK} by {BLOCK}")
            blocks.append(slice(start // BLOCK, cdiv(stop, BLOCK)))
        values, scales = self.values[rows, columns], self.scales[tuple(blocks)]
        values, scales = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (values, scales))
        return replace(self, values=values, scales=scales)

    def __repr__(self) -> str:
        return f"Fp8Weight(shape={self.shape}, device='{self.device}')"
