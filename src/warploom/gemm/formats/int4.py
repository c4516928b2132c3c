"""4-bit codes with a scale and a zero point for each group.

No layout is named here. `gemm` says which lane needs which weight, and that flows backward through the reshapes to
the loads. The packed order makes the outcome cheap on NVIDIA: a 16-byte load feeds four instructions, and a register
costs one `lop3` and one subtraction of pairs.
"""

from __future__ import annotations

from dataclasses import dataclass

from warploom.dtypes import DataType, float16, uint32
from warploom.gemm.formats.packed import PIECE, Codes, Packed
from warploom.lang.values import Operand, RegisterTensor
from warploom.lang.views import SharedTensor
from warploom.quant.packing import TILE_K, TILE_N

BOTH_HALVES = 0x0001_0001


@dataclass(frozen=True, kw_only=True)
class Int4(Packed):
    scale_dtype: DataType
    bits: int = 4

    def decode(self, words: SharedTensor, scales: SharedTensor, dtype: DataType) -> Codes:
        return Nibbles(words, scales, dtype, self.scale_dtype)


class Nibbles(Codes):
    """`words` is [..., tiles, 256], and `scales` is [..., steps, words of pairs]."""

    def __init__(self, words: SharedTensor, scales: SharedTensor, dtype: DataType, scale_dtype: DataType) -> None:
        *self.batch, self.tiles, _ = words.shape
        self.dtype, self.rows = dtype, self.tiles * TILE_N
        self.words = self.load_shared(words).reshape(*self.batch, self.tiles, 2, 8, 4, 4)  # axes as in `packing`

        # A nibble dropped into the mantissa of a power of two reads as that power plus the code. float16 has room for
        # two nibbles, which saves shifts: 1024 counts bits 0-3 in ones, and 64 counts bits 4-7.
        c, r = self.arange(2).to(uint32).reshape(2, 1, 1), self.arange(2).to(uint32).reshape(2, 1)
        self.mask: Operand
        self.exponent: Operand
        power: Operand
        row_half = self.arange(2).reshape(2, 1, 1)
        if dtype is float16:
            self.shift, self.mask = 8 * c, 0xF * BOTH_HALVES << 4 * r
            self.exponent, power = (0x6400 - 0x1000 * r) * BOTH_HALVES, (1024 >> 4 * row_half).to(dtype)
        else:
            self.shift, self.mask, self.exponent, power = 8 * c + 4 * r, 0xF * BOTH_HALVES, 0x4300 * BOTH_HALVES, 128

        self.scales, self.offsets = [], []
        *batch, tile = self.static_range(len(self.batch) + 1)
        for step in self.static_range(scales.shape[-2]):
            pairs = self.view(self.load_shared(scales[..., step, :]), dtype=scale_dtype)
            pairs = pairs.reshape(*self.batch, self.tiles, 8, 2, 2).permute(*batch, tile, tile + 2, tile + 1, tile + 3)
            self.scales.append(pairs[..., :1].reshape(*self.batch, self.rows, 1))
            self.offsets.append((pairs[..., 1:].to(dtype) + power).reshape(*self.batch, self.rows, 1))

    def centred(self, k: int) -> RegisterTensor:
        half, first = divmod(k // 16, 4)
        words = self.words[..., half : half + 1, :, :, first : first + PIECE // 16]
        words = words.reshape(*self.batch, self.tiles, 8, 4, PIECE // 16, 1, 1, 1)
        biased = self.view(words >> self.shift & self.mask | self.exponent, dtype=self.dtype)
        *batch, tile, g, t, s, c, r, e = self.static_range(len(biased.shape))
        ordered = biased.permute(*batch, tile, r, g, s, c, t, e).reshape(*self.batch, self.rows, PIECE)
        return ordered - self.offsets[k * len(self.offsets) // TILE_K]
