"""W4A16 for any M on any target: all warps copy and all multiply, over a ring of `copy_async` stages.

Warps lie along N, so that each weight is decoded once, and along K, so that a narrow layer still fills a block.
"""

from __future__ import annotations

from typing import Any

from warploom.dtypes import float32, uint32
from warploom.kernels.int4_codes import PIECE, Codes
from warploom.kernels.int4_common import Int4Kernel
from warploom.lang.values import RegisterTensor, cdiv
from warploom.layout import strided
from warploom.quant.packing import TILE_K, TILE_N, TILE_WORDS


class Int4Portable(Int4Kernel):
    def run(self) -> None:
        t, types = self.tiling, self.operands
        token_blocks = cdiv(self.m, t.tokens)
        self.attrs.blocks = token_blocks * self.row_blocks
        self.attrs.warps = t.warps * t.slices
        token, row = self.blockIdx.x % token_blocks * t.tokens, self.blockIdx.x // token_blocks * t.rows

        x_view = self.global_view(self.x_ptr, dtype=types.dtype, shape=[self.m, self.k], strides=[self.x_stride, 1])
        # MFMA reads x 8 bytes at a time, which on 32 banks conflicts under any swizzle of 16-byte pieces.
        x_shape, pitch = [t.stages, t.slices, t.tokens, TILE_K], TILE_K + 4
        padded = strided(types.dtype, x_shape, [t.slices * t.tokens * pitch, t.tokens * pitch, pitch, 1])
        x_layout = padded if self.target.name in ("gfx90a", "gfx942") else None
        x_tiles = self.shared_tensor(dtype=types.dtype, shape=x_shape, layout=x_layout)
        words = self.shared_tensor(dtype=uint32, shape=[t.stages, t.slices, t.warps * t.tiles, TILE_WORDS])
        scales = self.shared_tensor(dtype=uint32, shape=[t.stages, t.slices, types.steps, t.rows * types.pair_words])
        evict = "first" if t.tokens <= 16 else None  # one block of tokens reads each weight once

        def copy(chunk: Any, stage: Any, part: int) -> None:
            """One of four parts of a stage. Past the end of K it reads nothing."""
            depth = chunk * t.slices
            if part == 0:
                self.copy_async(self.words, words[stage], [depth, row // TILE_N, 0], evict=evict)
            elif part == 1:
                self.copy_async(self.scales, scales[stage], [depth, 0, row * types.pair_words], evict=evict)
            else:
                k = (part - 2) * TILE_K // 2
                for slice_ in self.static_range(t.slices):
                    half = x_tiles[stage, slice_, :, k : k + TILE_K // 2]
                    self.copy_async(x_view, half, [token, (depth + slice_) * TILE_K + k])
            if part == 3:
                self.copy_async_commit_group()

        self.wait_for_previous_kernel()
        ahead = t.stages - 1
        for early in range(ahead):
            for part in self.static_range(4):
                copy(early, early, part)

        total = self.register_tensor(dtype=float32, shape=[t.slices, t.rows, t.tokens], init=0)
        for chunk in self.range(cdiv(self.k, TILE_K * t.slices), unroll=1):
            stage = chunk % t.stages
            self.copy_async_wait_group(ahead - 1)
            self.sync()  # this stage has landed for all, and all have left the one that is refilled

            def x(k: int, stage: Any = stage) -> RegisterTensor:
                return self.load_shared(x_tiles[stage, :, :, k : k + PIECE])

            for part in Codes(words[stage], scales[stage], types.dtype, types.scale_dtype).multiply(x, total):
                copy(chunk + ahead, (chunk + ahead) % t.stages, part)
        self.allow_next_kernel()
        self.finish(self.sum(total, dim=0), token, row)
