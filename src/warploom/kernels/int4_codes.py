"""Turns packed 4-bit codes into the left operand of a product.

No layout is named here. `gemm` says which lane needs which weight, and that flows backward through the reshapes to
the loads. The packed order makes the outcome cheap on NVIDIA: a 16-byte load feeds four instructions, and a register
costs one `lop3` and one subtraction of pairs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from warploom.dtypes import DataType, float16, float32, uint32
from warploom.lang.builtins import Class
from warploom.lang.values import RegisterTensor
from warploom.lang.views import SharedTensor
from warploom.quant.packing import TILE_K, TILE_N

PIECE = 32  # of K, decoded at a time: the shortest run that shares a scale
BOTH_HALVES = 0x0001_0001
MOST_TOKENS_TO_SCALE_SUMS = 32


def by_token(sums: RegisterTensor) -> RegisterTensor:
    """From [rows, tokens] as products leave them, with a tile's even rows before its odd ones, to [tokens, rows]."""
    rows, tokens = sums.shape
    return sums.reshape(rows // TILE_N, 2, 8, tokens).permute(3, 0, 2, 1).reshape(tokens, rows)


class Codes(Class):
    """Tiles of weights in registers: `words` is [..., tiles, 256], and `scales` is [..., steps, words of pairs]."""

    def __init__(self, words: SharedTensor, scales: SharedTensor, dtype: DataType, scale_dtype: DataType) -> None:
        *self.batch, self.tiles, _ = words.shape
        self.dtype, self.rows, self.step = dtype, self.tiles * TILE_N, TILE_K // scales.shape[-2]
        self.words = self.load_shared(words).reshape(*self.batch, self.tiles, 2, 8, 4, 4)  # axes as in `packing`

        # A nibble dropped into the mantissa of a power of two reads as that power plus the code. float16 has room for
        # two nibbles, which saves shifts: 1024 counts bits 0-3 in ones, and 64 counts bits 4-7.
        c, r = self.arange(2).to(uint32).reshape(2, 1, 1), self.arange(2).to(uint32).reshape(2, 1)
        row_half = self.arange(2).reshape(2, 1, 1)
        if dtype is float16:
            self.shift, self.mask, self.exponent = (
                8 * c,
                0xF * BOTH_HALVES << 4 * r,
                (0x6400 - 0x1000 * r) * BOTH_HALVES,
            )
            power = (1024 >> 4 * row_half).to(dtype)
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
        """Code minus zero point, exactly, for the piece that starts at `k`."""
        half, first = divmod(k // 16, 4)
        words = self.words[..., half : half + 1, :, :, first : first + PIECE // 16]
        words = words.reshape(*self.batch, self.tiles, 8, 4, PIECE // 16, 1, 1, 1)
        biased = self.view(words >> self.shift & self.mask | self.exponent, dtype=self.dtype)
        *batch, tile, g, t, s, c, r, e = self.static_range(len(biased.shape))
        ordered = biased.permute(*batch, tile, r, g, s, c, t, e).reshape(*self.batch, self.rows, PIECE)
        return ordered - self.offsets[k // self.step]

    def scaled(self, k: int) -> RegisterTensor:
        """The weights of the piece that starts at `k`."""
        return self.centred(k) * self.scales[k // self.step].to(self.dtype)

    def multiply(self, x: Callable[[int], RegisterTensor], total: RegisterTensor) -> Iterator[int]:
        """Adds the product with `x(k)`, which is [..., tokens, PIECE], to `total`. Yields each piece's number."""
        # With few tokens there are fewer sums than weights to scale, and nothing is rounded to 16 bits.
        scale_sums = total.shape[-1] <= MOST_TOKENS_TO_SCALE_SUMS * self.step // TILE_K
        for first in self.static_range(0, TILE_K, self.step):
            sums = self.register_tensor(dtype=float32, shape=total.shape, init=0)
            for k in self.static_range(first, first + self.step, PIECE):
                if scale_sums:
                    self.gemm(self.centred(k), x(k).transpose(), sums, policy="row")
                else:
                    self.gemm(self.scaled(k), x(k).transpose(), total, policy="row")
                yield k // PIECE
            if scale_sums:
                self.fma(sums, self.scales[first // self.step].to(float32), total, out=total)
