"""e2m1 weights: MXFP4, with a power of two for each 32, and NVFP4, with an e4m3 scale for each 16 and one for all.

In memory a block's scale is a byte that is the top of a 16-bit float, and a row's fp32 factor makes up the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from warploom.errors import ArgumentError, CheckpointError
from warploom.quant.base import QuantizedWeight, check_part, only_value
from warploom.quant.config import GPT_OSS, Scheme
from warploom.quant.packing import TILE_K, TILE_N, TILE_WORDS, pack_tiles, pad_to_multiples, unpack_tiles
from warploom.quant.stored import Tensors, finite, positive_scalar, take

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
SIGN = 8

# The bits of the four codes in half a word are mingled, so that it is cheap to put each into the FIELDS of a bfloat16:
# `(half >> shift & mask) * spread & FIELDS`. PLACES has those three for each code.
FIELDS = 0x81C0
PLACES = (0, 0x81C0, 1), (0, 0x1038, 8), (0, 0x0207, 64), (7, 0x00D8, 0x821)


@cache
def _mingling(device: torch.device) -> tuple[Tensor, Tensor]:
    """Two tables of int16: from half a word of nibbles to its mingled bits, and back."""
    mingled, nibbles = torch.arange(1 << 16, device=device), torch.zeros(1 << 16, dtype=torch.int64, device=device)
    for at, (shift, mask, spread) in enumerate(PLACES):
        fields = (mingled >> shift & mask) * spread & FIELDS
        nibbles |= (fields >> 6 & 7 | fields >> 12) << 4 * at
    return nibbles.argsort().to(torch.int16), nibbles.to(torch.int16)


def _translated(words: Tensor, table: Tensor) -> Tensor:
    return table[words.view(torch.uint16).int()].view(torch.int32)


def nearest_codes(values: Tensor) -> Tensor:
    """Ties go to the even code, and what lies beyond 6 to 6."""
    sizes, codes = values.abs(), values.signbit().to(torch.uint8) * SIGN
    for code in range(1, len(SIZES)):
        middle = (SIZES[code - 1] + SIZES[code]) / 2
        codes += sizes > middle if code % 2 else sizes >= middle
    return codes


@dataclass(frozen=True, eq=False, repr=False)
class Fp4Weight(QuantizedWeight):
    """Np is N rounded up to 16, and Kp is K rounded up to 128.

    With an `activation_scale`, x is quantised like the weight where tensor cores take FP4. It is the scale of all x.
    """

    words: Tensor  # int32 [Kp/128, Np/16, 256], ordered as `packing` describes, and mingled
    scales: Tensor  # uint8 [Kp/128, Np, 128/block]. Two rows' bytes lie as [pair of blocks, row, block]
    factors: Tensor  # float32 [N]
    shape: tuple[int, int]
    reads_as: torch.dtype | None = field(default=None, kw_only=True)
    activation_scale: Tensor | None = field(default=None, kw_only=True)  # float32 [1]

    block: ClassVar[int]
    row_axes, row_unit, columns = {"words": 1, "scales": 1, "factors": 0, "activation_scale": None}, TILE_N, None

    def __post_init__(self) -> None:
        (n, k), words = self.shape, self.words
        k_tiles, n_tiles = -(-k // TILE_K), -(-n // TILE_N)
        check_part("words", words, (torch.int32,), (k_tiles, n_tiles, TILE_WORDS), words)
        check_part("scales", self.scales, (torch.uint8,), (k_tiles, n_tiles * TILE_N, TILE_K // self.block), words)
        check_part("factors", self.factors, (torch.float32,), (n,), words)
        if self.activation_scale is not None:
            check_part("activation_scale", self.activation_scale, (torch.float32,), (1,), words)

    @property
    def divides(self) -> bool:
        """Whether values are divided by their tensor's scale, and not multiplied."""
        return False

    @classmethod
    def _packed(cls, codes: Tensor, scales: Tensor, factors: Tensor, **others: Any) -> Self:
        words = _translated(pack_tiles(codes), _mingling(codes.device)[0])
        blocks = TILE_K // cls.block
        pairs = pad_to_multiples(scales, TILE_N, blocks).reshape(-1, 2, len(words), blocks // 2, 2)
        scales = pairs.permute(2, 0, 3, 1, 4).contiguous().view(len(words), -1, blocks)
        return cls(words, scales, factors.contiguous(), (codes.shape[0], codes.shape[1]), **others)

    def _unpacked(self) -> tuple[Tensor, Tensor]:
        """The codes [N, K] and the bytes of scale [N, blocks]."""
        (n, k), (tiles, rows, blocks) = self.shape, self.scales.shape
        codes = unpack_tiles(_translated(self.words, _mingling(self.device)[1]))
        scales = self.scales.reshape(tiles, rows // 2, blocks // 2, 2, 2).permute(1, 3, 0, 2, 4).reshape(rows, -1)
        return codes[:n, :k], scales[:n, : -(-k // self.block)]

    def _block_scales(self, scales: Tensor) -> Tensor:
        """What those bytes multiply their blocks by, in fp32."""
        raise NotImplementedError

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix [N, K], computed in fp32 and rounded once to `dtype`, by default fp32."""
        codes, scales = self._unpacked()
        sizes = torch.tensor(SIZES, device=self.device)
        values = _as_blocks(torch.cat([sizes, -sizes])[codes.int()], self.block)
        values *= self._block_scales(scales)[..., None]
        return values.flatten(1)[:, : self.shape[1]].to(dtype or torch.float32).contiguous()

    def section(self, rows: slice, columns: slice) -> Self:
        """The same values as `self.dequantize()[rows, columns]`. The cut must start on the edge of a block."""
        (codes, scales), (start, stop, _) = self._unpacked(), columns.indices(self.shape[1])
        if start % self.block:
            raise ArgumentError(f"a cut at column {start} passes through a block of {self.block}")
        own = {name: part[rows].clone() for name, part in self.tensors().items() if self.row_axes[name] == 0}
        blocks = slice(start // self.block, -(-stop // self.block))
        part = self._packed(codes[rows, columns], scales[rows, blocks], **own, reads_as=self.reads_as)
        return part.replace(activation_scale=self.activation_scale)

    def _stored_codes(self) -> Tensor:
        if self.shape[1] % 2:
            raise ArgumentError(f"{self} cannot be saved: checkpoints hold two codes in a byte, so K must be even")
        codes = self._unpacked()[0]
        return torch.add(codes[:, 0::2], codes[:, 1::2], alpha=16)

    @classmethod
    def _read_blocks(cls, tensors: Tensors, key: str, scales_key: str, dtypes: list[Any]) -> tuple[Tensor, Tensor]:
        pairs = take(tensors, key, [torch.uint8], None, None)
        n, k = len(pairs), 2 * pairs.shape[1]
        why = f"{key!r} gives N = {n} and K = {k}, in blocks of {cls.block}"
        scales = take(tensors, scales_key, dtypes, n, -(-k // cls.block), why=why).to(pairs.device)
        return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1), scales


class Mxfp4Weight(Fp4Weight):
    """A byte of scale is an exponent, shifted so that its row's largest is 254. Kernels then see `code * 2` there."""

    kind = encoding = "mxfp4"
    block = 32

    @classmethod
    def of(cls, codes: Tensor, exponents: Tensor) -> Self:
        """`exponents` are uint8, with a bias of 127."""
        largest = exponents.amax(1)
        return cls._packed(codes, 254 - (largest[:, None] - exponents), largest.view(E8M0).float() / 2)

    def _exponents(self, scales: Tensor) -> Tensor:
        largest = torch.frexp(self.factors.double()).exponent + 127
        return (largest[:, None] - (254 - scales)).to(torch.uint8)

    def _block_scales(self, scales: Tensor) -> Tensor:
        return self._exponents(scales).view(E8M0).float()

    @classmethod
    def quantize(cls, matrix: Tensor, kind: str) -> Self:
        """A block's largest size comes to lie from 3.5 to 7."""
        blocks = _as_blocks(matrix, cls.block)
        exponents = ((blocks.abs().amax(-1).view(torch.int32) + (1 << 21) >> 23) - 2).clamp(0, 252).to(torch.uint8)
        codes = nearest_codes(blocks * (254 - exponents).view(E8M0).float()[..., None])
        return cls.of(codes.flatten(1)[:, : matrix.shape[1]], exponents)

    @classmethod
    def read(cls, tensors: Tensors, scheme: Scheme) -> Self:
        key, scales_key = scheme.tensor_names
        if scheme == GPT_OSS:
            tensors = {**tensors, key: take(tensors, key, [torch.uint8], None, None, cls.block // 2).flatten(1)}
        codes, exponents = cls._read_blocks(tensors, key, scales_key, [torch.uint8, E8M0])
        finite(scales_key, exponents.view(E8M0).float())
        weight = cls.of(codes, exponents.view(torch.uint8))
        return weight.replace(activation_scale=weight.factors.new_ones(1)) if scheme.activations else weight

    @property
    def scheme(self) -> Scheme:
        activations = "" if self.activation_scale is None else "block"
        return Scheme("mxfp4-pack-quantized", self.block, symmetric=True, activations=activations)

    def write(self, scheme: Scheme) -> dict[str, Tensor]:
        pairs = self._stored_codes()
        if scheme == GPT_OSS:
            if self.shape[1] % self.block:
                raise ArgumentError(f"{self} cannot be saved as {scheme.layout!r}: K must be a multiple of 32")
            pairs = pairs.unflatten(1, (-1, self.block // 2))
        return dict(zip(scheme.tensor_names, (pairs, self._exponents(self._unpacked()[1])), strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class Nvfp4Weight(Fp4Weight):
    """A byte of scale is the exponent and three more bits of the float16 `scale * 128`. Kernels see 1/128 of `scale`.

    compressed-tensors divides by the tensor's scale, where ModelOpt multiplies. Those round differently.
    """

    divisors: Tensor | None = None  # float32 [N]

    kind = encoding = "nvfp4"
    block = 16
    row_axes = Fp4Weight.row_axes | {"divisors": 0}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.divisors is not None:
            check_part("divisors", self.divisors, (torch.float32,), self.shape[:1], self.words)

    @property
    def divides(self) -> bool:
        return self.divisors is not None

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, overall: Tensor, divides: bool) -> Self:
        halves, overall = (scales.float() * 128).half().view(torch.int16), overall.expand(len(codes)).clone()
        if (halves <= 0).any():  # a byte has no sign and no zero, so the codes take those
            each = halves.repeat_interleave(cls.block, 1)[:, : codes.shape[1]]
            codes = (codes ^ (each < 0).to(torch.uint8) * SIGN).masked_fill(each & 0x7FFF == 0, 0)
        factors = 128 / overall if divides else 128 * overall
        return cls._packed(codes, (halves >> 7).to(torch.uint8), factors, divisors=overall if divides else None)

    def _e4m3_scales(self, scales: Tensor) -> Tensor:
        return (scales.to(torch.int16) << 7).view(torch.float16).float() / 128

    def _block_scales(self, scales: Tensor) -> Tensor:
        scales = self._e4m3_scales(scales)
        return scales * (self.factors[:, None] / 128) if self.divisors is None else scales / self.divisors[:, None]

    @classmethod
    def quantize(cls, matrix: Tensor, kind: str) -> Self:
        blocks = _as_blocks(matrix, cls.block)
        peaks = blocks.abs().amax(-1)
        divisor = (6 * 448 / peaks.max()).clamp(max=2.0**100)
        scales = (peaks / 6 * divisor).clamp(2.0**-9, 448).to(E4M3)
        codes = nearest_codes(blocks / (scales.float() / divisor)[..., None])
        return cls.of(codes.flatten(1)[:, : matrix.shape[1]], scales, divisor, divides=True)

    @classmethod
    def read(cls, tensors: Tensors, scheme: Scheme) -> Self:
        key, scales_key, overall, *static = scheme.tensor_names
        codes, scales = cls._read_blocks(tensors, key, scales_key, [E4M3])
        scalar = positive_scalar(tensors, overall).to(codes.device)
        weight = cls.of(codes, finite("weight_scale", scales.float()), scalar, overall == "weight_global_scale")
        if not weight.factors.isfinite().all():
            raise CheckpointError(f"tensor {overall!r} is {scalar.item()}, which takes the weight out of fp32's range")
        if static and static[0] in tensors:  # ModelOpt's config reads the same without it
            return weight.replace(activation_scale=positive_scalar(tensors, static[0]).to(codes.device))
        return weight

    @property
    def scheme(self) -> Scheme:
        layout = "nvfp4-pack-quantized" if self.divides else "modelopt-nvfp4"
        return Scheme(layout, self.block, symmetric=True, activations="" if self.activation_scale is None else "static")

    def write(self, scheme: Scheme) -> dict[str, Tensor]:
        if scheme.layout != self.scheme.layout:
            raise ArgumentError(f"{self} cannot be saved as {scheme.layout!r}: inverting its scale would change values")
        overall = only_value(self, self.factors / 128)[0] if self.divisors is None else only_value(self, self.divisors)
        scales = self._e4m3_scales(self._unpacked()[1]).to(E4M3)
        static = [] if self.activation_scale is None else [self.activation_scale.reshape(overall.shape).clone()]
        return dict(zip(scheme.tensor_names, (self._stored_codes(), scales, overall, *static)))


def _as_blocks(matrix: Tensor, block: int) -> Tensor:
    return pad_to_multiples(matrix.float(), 1, block).reshape(len(matrix), -1, block)
