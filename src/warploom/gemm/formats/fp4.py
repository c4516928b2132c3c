"""e2m1 weights beside e2m1 activations, each with a scale for a block of K, and the kernel that quantises `a`.

Weights stay in the form of `quant/fp4.py`, which suits 16-bit products, and are turned back into nibbles on their way
to the tensor cores. That is cheapest if each 16 of K come out shuffled, so the quantiser shuffles `a` in the same way.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce

import torch

from warploom.dtypes import (
    DataType,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e8m0fnu,
    float16,
    float32,
    int32,
    uint8,
    uint16,
    uint32,
)
from warploom.gemm.formats.base import Format, Part
from warploom.gemm.formats.floats import E2m1
from warploom.gemm.formats.packed import BOTH_HALVES
from warploom.gemm.problem import Operand, Problem, Tiling
from warploom.lang.values import RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.layout import spatial
from warploom.quant.packing import TILE_K, TILE_N, TILE_WORDS
from warploom.runtime.program import Step, Temporary, View
from warploom.runtime.script import Script
from warploom.targets import Target

STEP = 2 * TILE_K  # values of K in a stage, which fill a swizzled line of `a`
TILES = 8  # of weights along N in a stage
LINE_WORDS = 32
SCALE_BYTES = 16  # that a row of `a` has for each step: the least that TMA moves. MXFP4 uses the first half
RUN = 32  # values in each thread of the quantiser, which leave in one store
EVERY_BYTE = 0x0101_0101


@dataclass(frozen=True, kw_only=True)
class Fp4Pairs(Format):
    """K counts bytes, of two values each.

    `b` is words [K / 64, halves, lines, 32], and its scales [K / 64, halves, words]. Only if gated has it two halves.
    """

    size: int = 1
    block: int  # values that share a scale

    @property
    def blocks(self) -> int:
        """In a step."""
        return STEP // self.block

    @property
    def scale_dtype(self) -> DataType:
        return float8_e4m3fn if self.block == 16 else uint8

    @property
    def weight_size(self) -> float:
        return 1 + 2 / self.block

    def stage_bytes(self, t: Tiling) -> int:
        return Format.stage_bytes(self, t) + t.m * SCALE_BYTES + t.n * self.blocks

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    def parts(self, t: Tiling, a: Operand, b: Operand) -> list[Part]:
        assert a.scales is not None and b.scales is not None
        lines, unit, rows = TILE_WORDS // LINE_WORDS, self.blocks // 8, t.n // self.halves
        words, scales = [2, self.halves, rows // TILE_N * lines, LINE_WORDS], [2, self.halves, rows * unit]
        return [
            Part(b.values, words, lambda job, step: [2 * step, 0, job.column // TILE_N * lines, 0], True, swizzle=128),
            Part(b.scales, scales, lambda job, step: [2 * step, 0, job.column * unit], True, table=True),
            Part(a.scales, [t.m, SCALE_BYTES // 4], lambda job, step: [job.row, step * SCALE_BYTES // 4], table=True),
            Part(a.values, [t.m, t.k], lambda job, step: [job.row, step * t.k]),
        ]

    def by_tiles(self, stored: SharedTensor) -> RegisterTensor:
        """A stage's words or scales as [tiles of K, tiles of N, rest]. Gate and up tiles take turns."""
        values = self.load_shared(stored)
        values = values.reshape(2, self.halves, TILES // self.halves, math.prod(values.shape) // (2 * TILES))
        return values.permute(0, 2, 1, 3).reshape(2, TILES, values.shape[-1])

    def nibbles(self, lines: SharedTensor) -> RegisterTensor:
        """A stage's weights as [rows, bytes], with a tile's even rows before its odd ones.

        A word has a quarter of a block for each of two rows. The low and the high bytes of two words are gathered, so
        that each shift and mask then moves a field of `fp4.PLACES` for four codes.
        """
        words = self.by_tiles(lines).reshape(2, TILES, 2, 8, 2, 2, 4)
        first, second = words[..., :1, :], words[..., 1:, :]
        low = first & 0xFF * BOTH_HALVES | second << 8 & 0xFF00 * BOTH_HALVES
        high = first >> 8 & 0xFF * BOTH_HALVES | second & 0xFF00 * BOTH_HALVES
        even = _merged((low, 0x07), (high << 2, 0x08), (low >> 2, 0x30), (high << 6, 0x40), (high, 0x80))
        odd = _merged((high >> 5, 0x03), (high, 0x0C), (low << 1, 0x70), (high << 3, 0x80))
        cells = self.where(self.arange(2).reshape(2, 1) == 0, even, odd)
        tile_of_k, tile, s_high, g, t_high, r, s_low = self.static_range(7)
        cells = cells.permute(tile, r, g, tile_of_k, s_high, s_low, t_high).reshape(TILES * TILE_N, STEP // 8)
        return self.view(cells, dtype=uint8)

    def plain_scales(self, stored: RegisterTensor) -> RegisterTensor:
        """From a weight's bytes of scale to those that tensor cores read. The quantiser's factors make up the rest."""
        if self.block == 16:
            return (self.view(stored.to(uint16) << 7, dtype=float16).to(float32) * 2.0**-7).to(float8_e4m3fn)
        return self.maximum(stored.to(int32) - 126, 0).to(uint8)

    def turned(self, sums: RegisterTensor) -> RegisterTensor:
        (rows, tokens), halves = sums.shape, self.halves
        sums = sums.reshape(TILES // halves, halves, 2, 2, 4, tokens)  # as [tile, half, r, run, pair of rows, token]
        return sums.permute(5, 0, 3, 1, 4, 2).reshape(tokens, rows)


def _merged(*fields: tuple[RegisterTensor, int]) -> RegisterTensor:
    """Takes from each tile those bits of every byte that its mask names."""
    return reduce(operator.or_, [words & mask * EVERY_BYTE for words, mask in fields])


@dataclass(frozen=True, kw_only=True)
class Fp4Request(E2m1):
    """The format of a problem that has x in 16 bits, and as `a_scales` the scale with which it asks to be quantised."""

    divides: bool

    def settled(self, before: Sequence[Step], p: Problem, target: Target) -> tuple[Sequence[Step], Problem]:
        """The steps and the problem for this target."""
        if not target.has("tcgen05"):
            return before, p._replace(a_scales=None)
        assert p.a_scales is not None and p.b_scales is not None
        (m, k), (*groups, tiles, lines, _) = p.a.shape, p.b.shape
        format = Fp4Pairs(block=TILE_K // (4 * self.scale_words), gated=self.gated)
        steps, overall = cdiv(k, STEP), p.a_scales._replace(shape=(math.prod(groups),), strides=(1,))
        codes, scales = (View.temporary(torch.uint8, m, steps * width) for width in (STEP // 2, SCALE_BYTES))
        factors = View(Temporary(m, torch.float32), torch.float32, (m,), (1,))
        quantize = Step(_quantizer(format.block, self.divides, overall.shape[0]), p.a, overall, codes, scales, factors)

        def in_halves(view: View, *sizes: int) -> View:
            shape = (format.halves, sizes[0] // format.halves, *sizes[1:])
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            return view._replace(shape=(*groups, tiles, *shape), strides=(*view.strides[:-2], *strides))

        b = in_halves(p.b, lines * TILE_WORDS // LINE_WORDS, LINE_WORDS)
        p = p._replace(format=format, b=b, b_scales=in_halves(p.b_scales, p.b_scales.shape[-1]))
        width = steps * SCALE_BYTES // 4
        words = View(scales.source, torch.uint32, (m, width), (width, 1))
        return [*before, quantize], p._replace(a=codes, a_scales=words, a_factors=factors)


@dataclass
class QuantizeBlocks(Script):
    """`x[M, K] ~ codes[M, K] * scales[M, K / block] * overall`, rounded as the weights' own quantisers round.

    `overall` has a scale for each expert, or if it `divides` a divisor, and the one with the widest range serves all.
    A block that holds a NaN or an infinity gets a NaN as its scale.
    """

    block: int
    divides: bool
    experts: int
    strict = True

    def __call__(
        self, x: GlobalTensor, overall: GlobalTensor, codes: GlobalTensor, scales: GlobalTensor, factors: GlobalTensor
    ) -> None:
        self.attrs.warps = 4
        rows, steps, blocks = self.num_threads * RUN // STEP, scales.shape[1] // SCALE_BYTES, STEP // self.block
        self.attrs.blocks = cdiv(x.shape[0], rows) * steps
        band, step = divmod(self.blockIdx.x, steps)

        self.allow_next_kernel()  # the product that follows can already fetch its weights
        self.wait_for_previous_kernel()
        values = self.load_global(x, offsets=[band * rows, step * STEP], shape=[rows, STEP]).to(float32)
        self.annotate_layout(values, spatial(rows, STEP // RUN).local(1, RUN))
        values, unit = values.reshape(rows, blocks, self.block), self.widest(overall)
        sizes = self.max(self.view(values, dtype=int32) & 0x7FFFFFFF, dim=2, keepdim=True)  # a NaN is the largest
        peaks = self.view(sizes, dtype=float32) / unit
        if self.block == 16:
            chosen = self.where(peaks < math.inf, peaks / 6, math.nan).to(float8_e4m3fn)
        else:  # a block's largest size comes to lie from 3.5 to 7
            exponents = self.maximum((self.view(peaks, dtype=int32) + (1 << 21) >> 23) - 2, 0)
            chosen = self.view(self.where(peaks < math.inf, exponents, 255).to(uint8), dtype=float8_e8m0fnu)
        scale = chosen.to(float32) * unit
        values = values * self.where(scale > 0, 1 / scale, 0.0)

        # k = 8c + 2t + e goes to byte 4(t // 2) + 2e + t % 2, in the low nibble if c is 1.
        shuffled = values.reshape(rows, STEP // 16, 2, 2, 2, 2).permute(0, 1, 3, 5, 4, 2).reshape(rows, STEP)
        words = self.view(shuffled.to(float4_e2m1fn), dtype=uint32)
        words = _merged((words >> 4, 0x0F), (words << 4, 0xF0))
        self.store_global(codes, self.view(words, dtype=uint8), offsets=[band * rows, step * STEP // 2])
        stored = self.view(chosen.reshape(rows, blocks), dtype=uint8)
        self.store_global(scales, stored, offsets=[band * rows, step * SCALE_BYTES])
        if step == 0:  # NVFP4's own factors are 128 times its scale
            factor = unit.reshape(1).broadcast_to(rows) * (2.0**-7 if self.block == 16 else 1.0)
            self.store_global(factors, factor, offsets=[band * rows])

    def widest(self, overall: GlobalTensor) -> RegisterTensor:
        count = 1 << (self.experts - 1).bit_length()
        given = self.load_global(overall, offsets=[0], shape=[count], fill=math.inf if self.divides else 0)
        return self.max(1 / given if self.divides else given, dim=0, keepdim=True)


_quantizer = cache(QuantizeBlocks)
