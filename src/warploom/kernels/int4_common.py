"""What the W4A16 kernels share: their parameters, their views of the operands, and the stages that TMA fills.

All compute the transpose, `weights @ x.T`, because the tensor cores take their left operand from registers and allow
a narrow right one. So a "row" here is one of N, and a "token" is one of M.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from warploom.dtypes import DataType, int32, int64, uint32, void_p
from warploom.kernels.int4_codes import PIECE, Codes, by_token
from warploom.lang.builtins import Class
from warploom.lang.values import RegisterTensor, cdiv
from warploom.lang.views import SharedTensor
from warploom.layout import swizzled
from warploom.pipeline import Cursor, Epilogue, Ring
from warploom.quant.packing import TILE_K, TILE_N, TILE_WORDS
from warploom.runtime.script import Script

MMA_TOKENS = 8  # the narrowest product
STRIP = 64  # of K: one swizzled line of x


@dataclass(frozen=True)
class Tiling:
    tokens: int
    tiles: int  # of 16 rows, for each warp
    warps: int  # along N
    stages: int
    slices: int = 1  # warps along K, each with 128 of a stage
    splits: int = 1  # blocks of a cluster along K
    blocks_per_sm: int = 1
    staged: bool = False  # results leave through shared memory

    @property
    def rows(self) -> int:
        return self.warps * self.tiles * TILE_N


@dataclass(frozen=True)
class Operands:
    dtype: DataType
    scale_dtype: DataType
    step: int
    out_dtype: DataType
    out_aligned: bool = True  # its rows are whole, contiguous runs of 16 bytes
    bias: DataType | None = None
    activation: str | None = None

    @property
    def steps(self) -> int:
        """Changes of scale in one tile."""
        return TILE_K // self.step

    @property
    def pair_words(self) -> int:
        """Words in a scale and its zero point."""
        return self.scale_dtype.nbytes // 2


class Int4Kernel(Script):
    """`out[M, N] = activation(x[M, K] @ weights[N, K].T + bias)`. The rows of x start on 16 bytes."""

    strict = True

    def __init__(self, tiling: Tiling, operands: Operands) -> None:
        self.tiling, self.operands = tiling, operands

    def __call__(
        self, m: int32, n: int32, k: int32, clusters: int32, prefetch_stages: int32,
        x_ptr: void_p, x_stride: int64, words_ptr: void_p, scales_ptr: void_p, bias_ptr: void_p,
        out_ptr: void_p, out_row_stride: int64, out_column_stride: int64,
    ) -> None:  # fmt: skip
        types = self.operands
        for size in m, n, k, clusters:
            self.assume(size > 0)
        self.assume(k % 8 == 0)
        self.assume(x_stride % 8 == 0)
        if types.out_aligned:
            self.assume(n % (16 // types.out_dtype.nbytes) == 0)
            self.assume(out_row_stride % (16 // types.out_dtype.nbytes) == 0)
        self.m, self.n, self.k, self.prefetch_stages = m, n, k, prefetch_stages
        self.clusters, self.row_blocks = clusters, cdiv(n, self.tiling.rows)
        self.x_ptr, self.x_stride = x_ptr, x_stride

        groups, tiles = cdiv(k, TILE_K), cdiv(n, TILE_N)
        self.words = self.global_view(words_ptr, dtype=uint32, shape=[groups, tiles, TILE_WORDS])
        pair_words = tiles * TILE_N * types.pair_words
        self.scales = self.global_view(scales_ptr, dtype=uint32, shape=[groups, types.steps, pair_words])
        out_strides = [out_row_stride, 1 if types.out_aligned else out_column_stride]
        # Tokens that are repeated to fill an MMA must not be stored over the next block's.
        rows = m if self.tiling.tokens >= MMA_TOKENS else min(m, (self.blockIdx.y + 1) * self.tiling.tokens)
        self.out = self.global_view(out_ptr, dtype=types.out_dtype, shape=[rows, n], strides=out_strides)
        bias = self.global_view(bias_ptr, dtype=types.bias, shape=[n]) if types.bias else None
        self.epilogue = Epilogue(types.out_dtype, bias, types.activation)
        self.run()

    def run(self) -> None:
        raise NotImplementedError

    def finish(self, total: RegisterTensor, token: Any, row: Any) -> None:
        """Stores sums [rows, tokens] straight from their registers."""
        self.store_global(self.out, self.epilogue(by_token(total), row), offsets=[token, row])


class Stages(Class):
    """A ring of words, scales and x. A "chunk" is the part of K that fills one stage."""

    def __init__(self, kernel: Int4Kernel, evict: str | None) -> None:
        t, types = kernel.tiling, kernel.operands
        self.kernel, self.evict = kernel, evict
        assert kernel.k % STRIP == 0, "TMA reads x in whole strips"
        shape, strides = [kernel.k // STRIP, kernel.m, STRIP], [STRIP, kernel.x_stride, 1]
        self.strips = self.global_view(kernel.x_ptr, dtype=types.dtype, shape=shape, strides=strides)

        self.ring = Ring(t.stages, t.warps * t.slices)
        x_shape = [t.slices * TILE_K // STRIP, t.tokens, STRIP]
        x_layout = swizzled(types.dtype, [t.stages, *x_shape], 128) if t.tokens > 1 else None
        self.x = self.ring.tiles(types.dtype, x_shape, x_layout)
        self.words = self.ring.table(uint32, [t.slices, t.warps * t.tiles, TILE_WORDS])
        self.scales = self.ring.table(uint32, [t.slices, types.steps, t.rows * types.pair_words])

        chunks, split = cdiv(kernel.k, TILE_K * t.slices), self.cluster.blockRank % t.splits
        self.first, self.end = chunks * split // t.splits, chunks * (split + 1) // t.splits

    def _weights(self, chunk: Any, row: Any) -> list[tuple[Any, SharedTensor, list[Any]]]:
        kernel, depth = self.kernel, chunk * self.kernel.tiling.slices
        return [
            (kernel.words, self.words, [depth, row // TILE_N, 0]),
            (kernel.scales, self.scales, [depth, 0, row * kernel.operands.pair_words]),
        ]

    def prefetch(self, row: Any) -> None:
        """Brings the first weights into L2 while the previous kernel ends."""
        for chunk in range(self.first, min(self.first + self.kernel.prefetch_stages, self.end)):
            for view, tiles, offsets in self._weights(chunk, row):
                self.tma.prefetch(src=view, like=tiles[0], offsets=offsets)

    def load(self, cursor: Cursor, token: Any, row: Any) -> None:
        """Fills a stage for each of this block's chunks."""
        for chunk in range(self.first, self.end):
            for stage, full in self.ring.fill(cursor):
                for view, tiles, at in self._weights(chunk, row):
                    self.tma.global_to_shared(src=view, dst=tiles[stage], offsets=at, mbarrier=full, evict=self.evict)
                at = [chunk * self.x.shape[1], token, 0]
                self.tma.global_to_shared(src=self.strips, dst=self.x[stage], offsets=at, mbarrier=full)

    def codes(self, stage: Any, slice_: Any, first_tile: Any, tiles: int) -> Codes:
        types = self.kernel.operands
        unit = TILE_N * types.pair_words
        words = self.words[stage, slice_, first_tile : first_tile + tiles]
        scales = self.scales[stage, slice_, :, first_tile * unit : (first_tile + tiles) * unit]
        return Codes(words, scales, types.dtype, types.scale_dtype)

    def piece(self, stage: Any, slice_: Any, k: int) -> SharedTensor:
        """x as [tokens, PIECE]."""
        return self.x[stage, slice_ * (TILE_K // STRIP) + k // STRIP, :, k % STRIP : k % STRIP + PIECE]
