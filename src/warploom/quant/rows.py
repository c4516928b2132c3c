"""e4m3 or int8 weights with a scale for each row, of which a scale for the whole tensor is a case."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from warploom.errors import ArgumentError, CheckpointError
from warploom.quant.base import FLOATS, QuantizedWeight, check_part, only_value
from warploom.quant.config import Scheme
from warploom.quant.int4 import WHOLE_ROW
from warploom.quant.packing import TILE_K, TILE_N, TILE_WORDS, pack_tiles, unpack_tiles
from warploom.quant.stored import Tensors, finite, positive_scalar, take

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True, eq=False, repr=False)
class RowwiseWeight(QuantizedWeight):
    """`values[n, k] * scales[n]`. Activations are quantised to the same type: by `input_scale`, or else per token."""

    values: Tensor  # float8_e4m3fn or int8 [N, K]
    scales: Tensor  # float32 [N]
    input_scale: Tensor | None  # float32 [1]
    shape: tuple[int, int]
    reads_as: torch.dtype | None = field(default=None, kw_only=True)

    row_axes, row_unit = {"values": 0, "scales": 0, "input_scale": None}, 8

    def __post_init__(self) -> None:
        check_part("values", self.values, (E4M3, torch.int8), self.shape, self.values)
        check_part("scales", self.scales, (torch.float32,), self.shape[:1], self.values)
        if self.input_scale is not None:
            check_part("input_scale", self.input_scale, (torch.float32,), (1,), self.values)

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "fp8_rowwise" if self.values.dtype == E4M3 else "int8_rowwise"

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix [N, K], computed in fp32 and rounded once to `dtype`, by default fp32."""
        return self.values.float().mul_(self.scales[:, None]).to(dtype or torch.float32)

    def section(self, rows: slice, columns: slice) -> Self:
        values = self.values[rows, columns].clone(memory_format=torch.contiguous_format)
        return replace(self, values=values, scales=self.scales[rows].clone(), shape=(len(values), values.shape[1]))

    @classmethod
    def quantize(cls, matrix: Tensor, kind: str) -> Self:
        dtype, largest = (E4M3, 448) if kind.startswith("fp8") else (torch.int8, 127)
        values = matrix.to(torch.float32, copy=True)
        scales = (values.abs().amax(1) / largest).clamp(min=torch.finfo(torch.float32).tiny)
        values /= scales[:, None]
        codes = (values if dtype == E4M3 else values.round_()).to(dtype).contiguous()
        return cls(codes, scales, None, (len(codes), codes.shape[1]))

    @classmethod
    def read(cls, tensors: Tensors, scheme: Scheme) -> Self:
        values = take(tensors, "weight", [E4M3 if scheme.kind.startswith("fp8") else torch.int8], None, None)
        (n, k), device, (_, key, *static) = values.shape, values.device, scheme.tensor_names
        if values.dtype == E4M3 and (values.view(torch.uint8) | 0x80).max() == 0xFF:
            raise CheckpointError("tensor 'weight' holds NaN")
        if scheme.per_tensor:
            scales = positive_scalar(tensors, key).expand(n)
        else:
            scales = finite(key, take(tensors, key, FLOATS, *_shape_of_scales(scheme, n), why=f"'weight' has {n} rows"))
        of_input = positive_scalar(tensors, *static).to(device) if static else None
        return cls(values.contiguous(), scales.to(device, torch.float32).flatten().contiguous(), of_input, (n, k))

    @property
    def scheme(self) -> Scheme:
        layout = "float-quantized" if self.values.dtype == E4M3 else "int-quantized"
        return Scheme(layout, WHOLE_ROW, True, bits=8, activations="token" if self.input_scale is None else "static")

    def write(self, scheme: Scheme) -> dict[str, Tensor]:
        if (scheme.activations == "static") != (self.input_scale is not None):
            raise ArgumentError(f"{self} and the config disagree on whether activations have a static scale")
        rows = only_value(self, self.scales) if scheme.per_tensor else self.scales.view(_shape_of_scales(scheme, -1))
        scales = [each for each in (rows, self.input_scale) if each is not None]
        scales = [each.reshape(()) for each in scales] if scheme.layout.endswith("scalar-fp8") else scales
        return dict(zip(scheme.tensor_names, (self.values, *scales), strict=True))


def _shape_of_scales(scheme: Scheme, rows: int) -> tuple[int, ...]:
    return (rows,) if scheme.layout.startswith("vector") else (rows, 1)


@dataclass(frozen=True, eq=False, repr=False)
class PackedRowsWeight(QuantizedWeight):
    """The same values, in the order in which kernels decode them beside 16-bit activations."""

    words: Tensor  # int32 [Kp/128, Np/8, 256], ordered as `packing` describes. Integers count from -128
    factors: Tensor  # float32 [N]
    shape: tuple[int, int]
    encoding: str  # "fp8_rows" or "int8_rows"
    reads_as: torch.dtype | None = field(default=None, kw_only=True)

    row_axes, row_unit, settings = {"words": 1, "factors": 0}, TILE_N, ("encoding",)
    scales = columns = None

    def __post_init__(self) -> None:
        n, k = self.shape
        check_part("words", self.words, (torch.int32,), (-(-k // TILE_K), -(-n // TILE_N) * 2, TILE_WORDS), self.words)
        check_part("factors", self.factors, (torch.float32,), (n,), self.words)

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "fp8_weight_only" if self.encoding == "fp8_rows" else "int8_weight_only"

    @classmethod
    def of(cls, plain: RowwiseWeight) -> Self:
        codes, encoding = plain.values.view(torch.uint8), plain.kind.replace("rowwise", "rows")
        words = pack_tiles(codes ^ 0x80 if encoding == "int8_rows" else codes, 8)
        return cls(words, plain.scales, plain.shape, encoding, reads_as=plain.reads_as)

    def unpack(self) -> RowwiseWeight:
        codes = unpack_tiles(self.words, 8)[: self.shape[0], : self.shape[1]].contiguous()
        values = codes.view(E4M3) if self.encoding == "fp8_rows" else (codes ^ 0x80).view(torch.int8)
        return RowwiseWeight(values, self.factors, None, self.shape, reads_as=self.reads_as)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.unpack().dequantize(dtype)

    def section(self, rows: slice, columns: slice) -> Self:
        return self.of(self.unpack().section(rows, columns))

    @classmethod
    def quantize(cls, matrix: Tensor, kind: str) -> Self:
        return cls.of(RowwiseWeight.quantize(matrix, kind))

    @classmethod
    def read(cls, tensors: Tensors, scheme: Scheme) -> Self:
        return cls.of(RowwiseWeight.read(tensors, scheme))

    @property
    def scheme(self) -> Scheme:
        return Scheme("float-quantized" if self.encoding == "fp8_rows" else "pack-quantized", WHOLE_ROW, True, bits=8)

    def write(self, scheme: Scheme) -> dict[str, Tensor]:
        return self.unpack().write(scheme)
