"""4-bit and 8-bit integers, with a scale and a zero point for each group, or with only their rows' factors.

A code dropped into the mantissa of a power of two reads as that power plus the code. So a register of two 4-bit weights
costs one `lop3` and one subtraction of pairs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warploom.dtypes import DataType, float16, float32, uint32
from warploom.gemm.formats.packed import BOTH_HALVES, PIECE, Codes, Packed
from warploom.lang.values import Operand, RegisterTensor
from warploom.lang.views import SharedTensor
from warploom.quant.packing import TILE_K

MOST_TOKENS_TO_SCALE_SUMS = 32


@dataclass(frozen=True, kw_only=True)
class Int4(Packed):
    bits: int = 4

    def decode(self, dtype: DataType, words: SharedTensor, scales: SharedTensor) -> Codes:
        return Nibbles(dtype, words, scales, self.scale_dtype)


@dataclass(frozen=True, kw_only=True)
class Int8(Packed):
    bits: int = 8

    def decode(self, dtype: DataType, words: SharedTensor, scales: SharedTensor | None = None) -> Codes:
        return Bytes(dtype, words, scales, self.scale_dtype)


class Integers(Codes):
    scales: list[RegisterTensor]  # [..., rows, 1] for each equal part of the tile's K
    offsets: list[RegisterTensor]

    def read_scales(self, table: SharedTensor | None, dtype: DataType | None, bias: Operand) -> None:
        """`table` is [..., steps, words of pairs]. The offsets are the zero points plus `bias`."""
        self.scales, self.offsets = [], []
        if table is None:
            return
        *batch, tile = self.static_range(len(self.batch) + 1)
        for step in self.static_range(table.shape[-2]):
            pairs = self.view(self.load_shared(table[..., step, :]), dtype=dtype)
            pairs = pairs.reshape(*self.batch, self.tiles, 8, 2, 2).permute(*batch, tile, tile + 2, tile + 1, tile + 3)
            self.scales.append(pairs[..., :1].reshape(*self.batch, self.rows, 1))
            self.offsets.append((pairs[..., 1:].to(self.dtype) + bias).reshape(*self.batch, self.rows, 1))

    def biased(self, words: RegisterTensor) -> RegisterTensor:
        """The codes plus that `bias`, exactly."""
        raise NotImplementedError

    def centred(self, k: int) -> RegisterTensor:
        values = self.as_matrix(self.biased(self.words_of(k)))
        return values - self.offsets[k * len(self.offsets) // TILE_K] if self.offsets else values

    def scaled(self, k: int) -> RegisterTensor:
        values = self.centred(k)
        return values * self.scales[k * len(self.scales) // TILE_K].to(self.dtype) if self.scales else values

    def multiply(self, x: Callable[[int], RegisterTensor], total: RegisterTensor) -> Iterator[int]:
        """With few tokens there are fewer sums than weights to scale, and nothing is rounded to 16 bits."""
        dear = self.target.vendor == "amd" and self.dtype is not float16  # it has no arithmetic in bfloat16
        if (dear and len(self.scales) == 1) or 0 < total.shape[-1] * len(self.scales) <= MOST_TOKENS_TO_SCALE_SUMS:
            step = TILE_K // len(self.scales)
            for first in self.static_range(0, TILE_K, step):
                sums = self.register_tensor(dtype=float32, shape=total.shape, init=0)
                for k in self.static_range(first, first + step, PIECE):
                    self.gemm(self.centred(k), x(k).transpose(), sums, policy="row")
                    yield k // PIECE
                self.fma(sums, self.scales[first // step].to(float32), total, out=total)
        else:
            yield from Codes.multiply(self, x, total)


class Nibbles(Integers):
    def __init__(
        self, dtype: DataType, words: SharedTensor, scales: SharedTensor, scale_dtype: DataType | None
    ) -> None:
        Codes.__init__(self, dtype, words, 4)
        # float16 has room for two nibbles, which saves shifts: 1024 counts bits 0-3 in ones, and 64 counts bits 4-7.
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
        self.read_scales(scales, scale_dtype, power)

    def biased(self, words: RegisterTensor) -> RegisterTensor:
        return self.view(words >> self.shift & self.mask | self.exponent, dtype=self.dtype)


class Bytes(Integers):
    """Codes are in two's complement, and zero points are counted from -128."""

    def __init__(
        self, dtype: DataType, words: SharedTensor, scales: SharedTensor | None, scale_dtype: DataType | None
    ) -> None:
        Codes.__init__(self, dtype, words, 8)
        self.read_scales(scales, scale_dtype, -128)

    def biased(self, words: RegisterTensor) -> RegisterTensor:
        codes = words >> 8 * self.arange(2).to(uint32).reshape(2, 1)
        if self.dtype is float16:
            return self.view(codes & 0xFF * BOTH_HALVES ^ 0x6480 * BOTH_HALVES, dtype=float16) - (1024 + 128)
        # bfloat16 has room for seven bits. The eighth doubles the 128 that is taken from them.
        low, high = (codes & mask * BOTH_HALVES | 0x4300 * BOTH_HALVES for mask in (0x7F, 0x80))
        return self.view(low, dtype=self.dtype) - self.view(high, dtype=self.dtype)
