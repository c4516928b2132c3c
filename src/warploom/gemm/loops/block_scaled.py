"""Blackwell, with FP4 on both sides: the unpacking loop, whose slots hold nibbles and the scales of both operands.

Scales reach tensor memory by a copy that wants them in chunks of 128 rows. The warpgroup puts them in that order, so
those of x can be a plain matrix, in which a tile may start at any row, or gather its rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from warploom.dtypes import DataType, float32, uint8, uint16
from warploom.gemm.costs import Work
from warploom.gemm.formats.base import Stages
from warploom.gemm.formats.fp4 import STEP, Fp4Pairs
from warploom.gemm.loops.unpacking import ROWS, SLOTS, Unpacking, fitted
from warploom.gemm.problem import Problem, Tiling
from warploom.lang.values import Bool, Int, RegisterTensor, cdiv
from warploom.lang.views import SharedTensor
from warploom.layout import local, replicated, row_major, spatial
from warploom.targets import Target

# A chunk has 4 blocks of each of 128 rows. Those of row r are word r // 32 of line r % 32.
LINES, CHUNK_BLOCKS, LINE_BYTES = 32, 4, 16
SHAPES = (32, 1), (32, 2), (32, 4), (64, 1), (64, 2), (64, 4), (128, 1), (128, 2), (256, 1)  # as tokens and splits


class BlockScaled(Unpacking):
    def reserve(self, dtype: DataType) -> None:
        t, format, kind = self.tiling, self.format, self.format.scale_dtype
        heights = ROWS, cdiv(t.m, ROWS) * ROWS
        widest = max(t.m, SLOTS * t.k // 4)  # no allocation may be larger than the one before
        self.sums = self.tcgen05.alloc(float32, [1, ROWS, widest])[:, :, : t.m]
        self.slots = self.tcgen05.alloc(dtype, [SLOTS, ROWS, t.k])
        self.scales = [self.tcgen05.alloc_scales(kind, [rows, format.blocks]) for rows in heights]
        self.reserved = [self.slots, self.sums, *self.scales]
        shapes = [[SLOTS, rows // ROWS, format.blocks // CHUNK_BLOCKS, LINES, LINE_BYTES] for rows in heights]
        self.chunks = [self.shared_tensor(dtype=kind, shape=shape, layout=row_major(kind, shape)) for shape in shapes]

    def unpack(self, stages: Stages, stage: Int, slot: Int, group: Int) -> None:
        words, of_weights, of_x, _ = (tiles[stage] for tiles in stages)
        self.tcgen05.store(self.slots[slot], self.format.nibbles(words), form="16x256b")
        for chunks, scales in zip(self.chunks, (self.weight_chunks(of_weights), self.x_chunks(of_x)), strict=True):
            self.store_shared(chunks[slot], scales)
        self.fence.proxy_async()

    def weight_chunks(self, table: SharedTensor) -> RegisterTensor:
        """Two rows' bytes lie as [pair of blocks, row, block], and a tile's even rows come before its odd ones."""
        chunks = self.format.blocks // CHUNK_BLOCKS
        words = self.format.by_tiles(table).reshape(2, 4, 2, 1, 8, chunks // 2, 2)
        pairs = (words >> 16 * self.arange(2).reshape(2, 1, 1, 1)).to(uint16)
        tile_of_k, word, tile, r, g, chunk, pair = self.static_range(7)
        pairs = pairs.permute(tile_of_k, chunk, tile, r, g, word, pair).reshape(1, chunks, LINES, LINE_BYTES // 2)
        warp = replicated(4 // chunks).spatial(1, chunks // 2, 16, 1)
        self.annotate_layout(pairs, (spatial(1, 2, 2, 1) * warp).local(1, 1, 1, LINE_BYTES // 2))
        return self.format.plain_scales(self.view(pairs, dtype=uint8))

    def x_chunks(self, table: SharedTensor) -> RegisterTensor:
        tall, chunks = cdiv(table.shape[0], ROWS), self.format.blocks // CHUNK_BLOCKS
        words = self.load_shared(table[:, :chunks])
        words = words.broadcast_to(tall * ROWS // len(words), *words.shape)  # whole lines are stored without conflicts
        words = words.reshape(tall, 4, LINES, chunks).permute(0, 3, 2, 1)
        warp = replicated(4 // chunks).spatial(1, chunks, 8, 1)
        self.annotate_layout(words, (local(tall, 1, 1, 1).spatial(1, 1, 4, 1) * warp).local(1, 1, 1, 4))
        return self.view(words, dtype=self.format.scale_dtype)

    def start(self, stages: Stages, stage: Int, slot: Int, adding: Bool) -> None:
        for chunks, scales in zip(self.chunks, self.scales, strict=True):
            self.tcgen05.copy(chunks[slot], scales)
        x, (of_weights, of_x) = stages[-1][stage].transpose(), self.scales
        self.tcgen05.mma(self.slots[slot], x, self.sums[0], adding, a_scales=of_weights, b_scales=of_x)

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        if isinstance(problem.format, Fp4Pairs):
            for tokens, splits in SHAPES:
                chunks = SLOTS * (1 + cdiv(tokens, ROWS)) * ROWS * problem.format.blocks
                yield fitted(Tiling(tokens, ROWS, STEP // 2, 4, swap=True, splits=splits), problem, target, chunks)

    @staticmethod
    def work(t: Tiling, format: Any) -> Work:
        return Work(format.stage_bytes(t) / 1024, arithmetic=t.n * t.k / 1024)
