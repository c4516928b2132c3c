"""e4m3 and e2m1 weights, beside 16-bit activations.

Put into the fields of a wider float, a code reads as its value times a power of two, subnormals included. The one
multiplication that undoes this applies a block's scale too, and is exact.
"""

from __future__ import annotations

from dataclasses import dataclass

from warploom.dtypes import DataType, bfloat16, float16, float32, uint32
from warploom.gemm.formats.packed import BOTH_HALVES, PIECE, Codes, Packed
from warploom.lang.values import RegisterTensor
from warploom.lang.views import SharedTensor
from warploom.quant.fp4 import FIELDS, PLACES
from warploom.quant.packing import TILE_K


@dataclass(frozen=True, kw_only=True)
class E4m3(Packed):
    bits: int = 8

    @property
    def instructions(self) -> float:
        return 4.5

    def decode(self, dtype: DataType, words: SharedTensor) -> Codes:
        return E4m3Codes(dtype, words, self.bits)


class E4m3Codes(Codes):
    def scaled(self, k: int) -> RegisterTensor:
        codes = self.words_of(k) << 8 - 8 * self.arange(2).to(uint32).reshape(2, 1)
        shift, power = (1, 2.0**8) if self.dtype is float16 else (4, 2.0**120)
        halves = codes & 0x8000 * BOTH_HALVES | codes >> shift & (0x7F00 >> shift) * BOTH_HALVES
        return self.as_matrix(self.exact_product(self.view(halves, dtype=self.dtype), power))


@dataclass(frozen=True, kw_only=True)
class E2m1(Packed):
    """A row has a byte of scale for each block. `quant/fp4.py` says how codes and scales lie."""

    bits: int = 4

    @property
    def instructions(self) -> float:
        return 3.25 + self.scale_words / 4 + 2 * (self.dtype is float16)

    def decode(self, dtype: DataType, words: SharedTensor, scales: SharedTensor) -> Codes:
        return E2m1Codes(dtype, words, scales, TILE_K // (4 * self.scale_words))


class E2m1Codes(Codes):
    def __init__(self, dtype: DataType, words: SharedTensor, scales: SharedTensor, block: int) -> None:
        Codes.__init__(self, dtype, words, 4)
        self.block, self.scales = (
            block,
            self.load_shared(scales).reshape(*self.batch, self.tiles, 8, TILE_K // block // 2),
        )
        slot = self.arange(4).reshape(2, 2, 1)
        self.shift, self.mask, self.spread = (
            sum((slot == at).to(uint32) * value for at, value in enumerate(column)) for column in zip(*PLACES)
        )

    def scaled(self, k: int) -> RegisterTensor:
        halves = (self.words_of(k) >> self.shift & self.mask * BOTH_HALVES) * self.spread & FIELDS * BOTH_HALVES
        if self.dtype is float16:  # whose exponent ends three bits higher
            halves = halves * 0b1001 & 0x8E00 * BOTH_HALVES
        return self.as_matrix(self.exact_product(self.view(halves, dtype=self.dtype), self.scales_of(k)))

    def scales_of(self, k: int) -> RegisterTensor:
        """To broadcast over the piece's values, with a row's largest at the top of the type's range."""
        (word, byte), blocks = divmod(k // self.block, 2), PIECE // self.block
        e5m3 = self.block == 16 and self.dtype is bfloat16  # goes low in the exponent, under ones. Others go at its top
        place, ones = (4, 0x7000) if e5m3 else (7, 0)
        upper = byte + self.arange(blocks).to(uint32).reshape(blocks, 1)
        moved = self.scales[..., word : word + 1].unsqueeze(-1) << place * (1 - upper) >> (8 - place) * upper
        fields = moved & (0xFF << place) * BOTH_HALVES | ones * BOTH_HALVES
        if self.target.vendor == "amd":  # a lane has one of the two rows, and so takes that half twice
            fields = (fields.unsqueeze(-1) >> 16 * self.arange(2).to(uint32).reshape(2, 1) & 0xFFFF) * BOTH_HALVES
        if self.block == 32 and self.dtype is float16:  # e8m0
            scales = (self.view(fields, dtype=bfloat16).to(float32) * 2.0**-112).to(float16)
        else:
            scales = self.view(fields, dtype=self.dtype)
        return scales.reshape(
            *self.batch, self.tiles, 8, 1, blocks, 1, 2, scales.shape[-1] if self.target.vendor == "amd" else 1
        )
