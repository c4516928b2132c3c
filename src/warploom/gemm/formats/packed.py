"""Weights that are decoded in registers, beside 16-bit activations, and the kernel that puts those in order.

The product is transposed, `weights @ x.T`, because tensor cores take their left operand from registers and allow a
narrow right one. So a "row" here is one of N, and a "token" is one of M.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warploom.dtypes import DataType, float32
from warploom.gemm.costs import MMA_WIDTH, Work
from warploom.gemm.formats.base import PREFETCH_BYTES, Format, Part, Stages
from warploom.gemm.problem import Operand, Tiling
from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.quant.packing import TILE_K, TILE_N
from warploom.runtime.script import Script
from warploom.targets import Target

PIECE = 32  # of K, decoded at a time: the shortest run that shares a scale
STRIP = 64  # of K: one swizzled line of x
MOST_TOKENS_TO_SCALE_SUMS = 32
RESERVED_BYTES = 1536  # of a block's shared memory: the driver's part, barriers and alignment


class Codes(Class):
    """Tiles of weights in registers. A format's subclass decodes them."""

    dtype: DataType  # of x
    scales: list[RegisterTensor]  # [..., rows, 1] for each equal part of the tile's K

    def centred(self, k: int) -> RegisterTensor:
        """The weights of the piece that starts at `k`, exactly, before they are scaled."""
        raise NotImplementedError

    def scaled(self, k: int) -> RegisterTensor:
        return self.centred(k) * self.scales[k * len(self.scales) // TILE_K].to(self.dtype)

    def multiply(self, x: Callable[[int], RegisterTensor], total: RegisterTensor) -> Iterator[int]:
        """Adds the product with `x(k)`, which is [..., tokens, PIECE], to `total`. Yields each piece's number."""
        # With few tokens there are fewer sums than weights to scale, and nothing is rounded to 16 bits.
        step, scale_sums = TILE_K // len(self.scales), total.shape[-1] * len(self.scales) <= MOST_TOKENS_TO_SCALE_SUMS
        for first in self.static_range(0, TILE_K, step):
            sums = self.register_tensor(dtype=float32, shape=total.shape, init=0)
            for k in self.static_range(first, first + step, PIECE):
                if scale_sums:
                    self.gemm(self.centred(k), x(k).transpose(), sums, policy="row")
                else:
                    self.gemm(self.scaled(k), x(k).transpose(), total, policy="row")
                yield k // PIECE
            if scale_sums:
                self.fma(sums, self.scales[first // step].to(float32), total, out=total)


@dataclass(frozen=True, kw_only=True)
class Packed(Format):
    """`b` is 32-bit words [K / 128, N / 16, words of a tile], and its scales are [K / 128, steps, N * scale_words].

    A stage holds `t.k / 128` "slices" of K, for as many warps. The rows of `a` are whole, aligned strips.
    """

    bits: int
    steps: int  # changes of scale in a tile
    scale_words: int

    def decode(self, words: SharedTensor, scales: SharedTensor, dtype: DataType) -> Codes:
        raise NotImplementedError

    @property
    def weight_size(self) -> float:
        return self.bits / 8 + 4 * self.scale_words * self.steps / TILE_K

    def stage_bytes(self, t: Tiling) -> int:
        return round(t.k * (self.size * t.m + self.weight_size * t.n))

    def stages(self, t: Tiling, target: Target, most: int, taken: int) -> int:
        """How many fit beside what is `taken`."""
        return min(
            most, ((target.shared_bytes + 1024) // t.blocks_per_sm - RESERVED_BYTES - taken) // self.stage_bytes(t)
        )

    def work(self, t: Tiling, readers: float) -> Work:
        """x is read by that many warps or warpgroups."""
        reads = t.k * (self.size * max(t.m, MMA_WIDTH) * readers + t.n * self.bits / 8) / 1024
        return Work(reads, arithmetic=t.n * t.k / 1024, fits=t.blocks_per_sm, resident=t.blocks_per_sm)

    def parts(self, t: Tiling, a: Operand, b: Operand) -> list[Part]:
        assert b.scales is not None
        x, slices, strips, unit = a.values, t.k // TILE_K, t.k // STRIP, self.scale_words
        (m, k), pitch = x.shape, x.strides[0]
        x = self.global_view(x.pointer, shape=[k // STRIP, m, STRIP], strides=[STRIP, pitch, 1])
        words, scales = [slices, t.n // TILE_N, TILE_N * TILE_K * self.bits // 32], [slices, self.steps, t.n * unit]
        return [
            Part(b.values, words, lambda job, step: [step * slices, job.column // TILE_N, 0], weights=True, table=True),
            Part(b.scales, scales, lambda job, step: [step * slices, 0, job.column * unit], weights=True, table=True),
            Part(x, [strips, t.m, STRIP], lambda job, step: [step * strips, job.row, 0], swizzle=128 * (t.m > 1)),
        ]

    def prefetch_steps(self, t: Tiling, blocks: Int, out: GlobalTensor) -> Int:
        """The more tokens, the more of the gap between kernels the last one's own work fills."""
        (m, n), room = out.shape, self.target.sms * t.blocks_per_sm
        step_bytes = min(cdiv(n, t.n) * t.splits, room) * (t.n * t.k * self.bits // 8)
        return cdiv(PREFETCH_BYTES if m <= 16 else PREFETCH_BYTES // 2, step_bytes)

    def codes(self, stages: Stages, stage: Int, slice_: Int, first_tile: Int, tiles: int) -> Codes:
        (words, scales, x), unit = stages, TILE_N * self.scale_words
        columns = slice(first_tile * unit, (first_tile + tiles) * unit)
        return self.decode(
            words[stage, slice_, first_tile : first_tile + tiles], scales[stage, slice_, :, columns], x.dtype
        )

    def piece(self, stages: Stages, stage: Int, slice_: Int, k: int) -> SharedTensor:
        """x as [tokens, PIECE]."""
        return stages[2][stage, slice_ * (TILE_K // STRIP) + k // STRIP, :, k % STRIP : k % STRIP + PIECE]

    def turned(self, sums: RegisterTensor) -> RegisterTensor:
        """Products leave a tile's even rows before its odd ones."""
        rows, tokens = sums.shape
        return sums.reshape(rows // TILE_N, 2, 8, tokens).permute(3, 0, 2, 1).reshape(tokens, rows)


class ArrangeActivations(Script):
    """`out[i, j] = x[i, columns[j]]`, or without `columns`, `x[i, j]`. Columns outside x give 0."""

    strict = True

    def __call__(self, x: GlobalTensor, columns: GlobalTensor | None, out: GlobalTensor) -> None:
        (m, k), width = out.shape, 8 * TILE_K
        self.attrs.blocks, self.attrs.warps = (min(m, 4 * self.target.sms), cdiv(k, width)), 4
        first = self.blockIdx.y * width

        self.allow_next_kernel()  # the product can prefetch its weights meanwhile
        self.wait_for_previous_kernel()
        order = first + self.arange(width)
        if columns is not None:
            order = self.load_global(columns, offsets=[first], shape=[width])
        for token in range(self.blockIdx.x, m, self.gridDim.x):
            self.store_global(out, self.gather(x[token], [order]), offsets=[token, first])
