"""4-bit and 8-bit unsigned integers, with a scale and a zero point for each group, or with only their rows' factors.

A code dropped into the mantissa of a power of two reads as that power plus the code. So a register of two weights costs
one `lop3` and one subtraction of pairs, and a shift if its codes lie too high.

bfloat16's mantissa is a bit short of a byte. But its subnormals and first normal numbers count evenly up to 255, and
one exact `fma` both lifts those and takes off the zero point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warploom.dtypes import DataType, bfloat16, float16, float32, uint32
from warploom.gemm.formats.packed import BOTH_HALVES, PIECE, Codes, Packed
from warploom.lang.builtins import Class
from warploom.lang.values import Operand, RegisterTensor
from warploom.lang.views import SharedTensor
from warploom.quant.packing import TILE_K, TILE_N
from warploom.targets import Target

MOST_TOKENS_TO_SCALE_SUMS = 32
LIFT, UNIT = 2.0**127, 2.0**-6  # bfloat16's largest power of two, and what that makes of its least subnormal


def lifts(dtype: DataType, target: Target) -> bool:
    """Whether codes are read as subnormals, which AMD cannot lift: it has no `fma` in bfloat16."""
    return dtype is bfloat16 and target.vendor == "nvidia"


def odd_rows(rows: int) -> RegisterTensor:
    """As [rows, 1], in a product's order."""
    odd = Class().arange(2).reshape(2, 1).broadcast_to(rows // TILE_N, 2, 8)
    return odd.reshape(rows, 1) == 1


@dataclass(frozen=True, kw_only=True)
class Integers(Packed):
    @property
    def instructions(self) -> float:
        return 2 + self.bits / 16 + (self.steps > 0)

    def decode(self, dtype: DataType, words: SharedTensor, scales: SharedTensor | None = None) -> Codes:
        halves = Nibbles if self.bits == 4 else Bytes
        codes = halves if dtype is float16 else Lifted if lifts(dtype, self.target) else Widened
        return codes(dtype, words, self.bits, scales, self.scale_dtype)

    def turned(self, sums: RegisterTensor) -> RegisterTensor:
        if lifts(self.dtype, self.target):
            sums = sums * (self.where(odd_rows(len(sums)) & (self.bits == 4), 1 / 16, 1.0) / UNIT)
        return Packed.turned(self, sums)


@dataclass(frozen=True, kw_only=True)
class Int4(Integers):
    bits: int = 4


@dataclass(frozen=True, kw_only=True)
class Int8(Integers):
    bits: int = 8


class IntegerCodes(Codes):
    """`table` is [..., steps, words of pairs]. Without one, the zero point is the middle code."""

    def __init__(
        self, dtype: DataType, words: SharedTensor, bits: int, table: SharedTensor | None, scale_dtype: DataType | None
    ) -> None:
        Codes.__init__(self, dtype, words, bits)
        self.c, self.r = self.arange(2).to(uint32).reshape(2, 1, 1), self.arange(2).to(uint32).reshape(2, 1)
        self.odd = odd_rows(self.rows)
        self.scales: list[RegisterTensor] = []  # [..., rows, 1] for each equal part of the tile's K
        self.zeros: list[Operand] = [1 << bits - 1] if table is None else []
        if table is None:
            return
        *batch, tile = self.static_range(len(self.batch) + 1)
        for step in self.static_range(table.shape[-2]):
            pairs = self.view(self.load_shared(table[..., step, :]), dtype=scale_dtype)
            pairs = pairs.reshape(*self.batch, self.tiles, 8, 2, 2).permute(*batch, tile, tile + 2, tile + 1, tile + 3)
            self.scales.append(pairs[..., :1].reshape(*self.batch, self.rows, 1))
            self.zeros.append(pairs[..., 1:].to(dtype).reshape(*self.batch, self.rows, 1))

    def floats(self, bits: RegisterTensor) -> RegisterTensor:
        return self.as_matrix(self.view(bits, dtype=self.dtype))

    def less(self, words: RegisterTensor, zeros: Operand) -> RegisterTensor:
        """The codes less their zero points, exactly."""
        raise NotImplementedError

    def centred(self, k: int) -> RegisterTensor:
        return self.less(self.words_of(k), self.zeros[k * len(self.zeros) // TILE_K])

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


class Lifted(IntegerCodes):
    """Codes count in `UNIT`s, and a byte's upper nibble, an odd row's, in 16 of them. `turned` undoes both."""

    def less(self, words: RegisterTensor, zeros: Operand) -> RegisterTensor:
        if self.bits == 8:
            return self.fma(self.floats(words >> 8 * self.r & 0xFF * BOTH_HALVES), LIFT, zeros * -UNIT)
        codes = self.floats(words >> 8 * self.c & 0xF * BOTH_HALVES << 4 * self.r)
        return self.fma(codes, LIFT, zeros * self.where(self.odd, -16 * UNIT, -UNIT).to(self.dtype))


class Nibbles(IntegerCodes):
    def less(self, words: RegisterTensor, zeros: Operand) -> RegisterTensor:
        # float16 has room for two nibbles, which saves shifts: 1024 counts bits 0-3 in ones, and 64 counts bits 4-7.
        mask, exponent = 0xF * BOTH_HALVES << 4 * self.r, (0x6400 - 0x1000 * self.r) * BOTH_HALVES
        return self.floats(words >> 8 * self.c & mask | exponent) - (
            zeros + self.where(self.odd, 64, 1024).to(self.dtype)
        )


class Bytes(IntegerCodes):
    def less(self, words: RegisterTensor, zeros: Operand) -> RegisterTensor:
        return self.floats(words >> 8 * self.r & 0xFF * BOTH_HALVES | 0x6400 * BOTH_HALVES) - (zeros + 1024)


class Widened(IntegerCodes):
    """AMD has no arithmetic in bfloat16. So codes become fp32, where all is exact, and are narrowed once."""

    def wide(self, k: int) -> RegisterTensor:
        """One instruction converts any byte, so an odd row's nibbles stay where they count 16 times."""
        words, zeros = self.words_of(k), self.zeros[k * len(self.zeros) // TILE_K]
        codes = words >> 8 * self.c & 0xF * BOTH_HALVES << 4 * self.r if self.bits == 4 else words >> 8 * self.r
        values = self.as_matrix((codes >> 16 * self.arange(2).to(uint32) & 0xFF).to(float32))
        unit = self.where(self.odd & (self.bits == 4), 1 / 16, 1.0)
        return self.fma(values, unit, -(zeros.to(float32) if isinstance(zeros, RegisterTensor) else zeros))

    def centred(self, k: int) -> RegisterTensor:
        return self.truncated(self.wide(k))  # whole numbers below 256 lose nothing

    def scaled(self, k: int) -> RegisterTensor:
        if not self.scales:
            return self.centred(k)
        values = self.wide(k) * self.scales[k * len(self.scales) // TILE_K].to(bfloat16).to(float32)
        if self.target.has("bf16_rounding"):
            return values.to(bfloat16)
        bits = self.view(values, dtype=uint32)  # a conversion would also test for a NaN
        return self.truncated(bits + 0x7FFF + (bits >> 16 & 1))
