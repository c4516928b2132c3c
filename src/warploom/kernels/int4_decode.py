"""W4A16 for a few tokens, where reading the weights is all the cost: one warp streams them by TMA, the rest multiply.

Each consumer warp works alone, on mma.sync. K is sliced over warps and split over a cluster, to give every
multiprocessor a share of a narrow layer.
"""

from __future__ import annotations

from typing import Any

from warploom.dtypes import float32
from warploom.kernels.inbox import Inbox
from warploom.kernels.int4_codes import PIECE
from warploom.kernels.int4_common import MMA_TOKENS, Int4Kernel, Stages
from warploom.lang.values import RegisterTensor, cdiv
from warploom.quant.packing import TILE_N


class Int4Decode(Int4Kernel):
    def run(self) -> None:
        t = self.tiling
        consumers, width = t.warps * t.slices, max(t.tokens, MMA_TOKENS)
        self.attrs.blocks = self.row_blocks * t.splits, cdiv(self.m, t.tokens)
        self.attrs.cluster_blocks = t.splits
        self.attrs.warps = consumers + 1
        # With room to spare, the next kernel would put two blocks on an idle multiprocessor, and those finish late.
        self.attrs.min_blocks_per_sm = self.attrs.max_blocks_per_sm = t.blocks_per_sm
        if t.blocks_per_sm == 1:
            self.allow_next_kernel()

        self.stages = Stages(self, evict="first")
        token, row = self.blockIdx.y * t.tokens, self.blockIdx.x // t.splits * t.rows
        sources, share = t.slices * t.splits, t.rows // t.splits
        inbox = Inbox(sources, share, width, t.splits) if sources > 1 else None

        with self.single_warp(consumers):
            self.stages.prefetch(row)
            self.wait_for_previous_kernel()  # all that the consumers do follows these loads
            self.stages.load(self.stages.ring.cursor(), token, row)
            self.allow_next_kernel()

        with self.warp_group(0, consumers):
            with self.split_warps(1) as warp:
                slice_, first_tile = warp // t.warps, warp % t.warps * t.tiles
                total = self.multiply(slice_, first_tile, width)
                if inbox is None:
                    self.finish(total, token, row + first_tile * TILE_N)
                else:
                    source = self.cluster.blockRank * t.slices + slice_
                    for tile in self.static_range(t.tiles):
                        owner, place = divmod(first_tile + tile, share // TILE_N)
                        inbox.send(total[tile * TILE_N : (tile + 1) * TILE_N], owner, source, place)
            if inbox is not None:
                self.finish(inbox.total(width), token, row + self.cluster.blockRank * share)

    def multiply(self, slice_: Any, first_tile: Any, width: int) -> RegisterTensor:
        stages, tiles = self.stages, self.tiling.tiles
        total = self.register_tensor(dtype=float32, shape=[tiles * TILE_N, width], init=0)
        cursor = stages.ring.cursor()
        for _ in self.range(stages.first, stages.end, unroll=1):
            stage = stages.ring.take(cursor)

            def x(k: int, stage: Any = stage) -> RegisterTensor:
                """Too few tokens are repeated here, since TMA is slow to fill rows that x lacks."""
                piece = self.load_shared(stages.piece(stage, slice_, k))
                return piece.broadcast_to(width // len(piece), *piece.shape).reshape(width, PIECE)

            for _ in stages.codes(stage, slice_, first_tile, tiles).multiply(x, total):
                pass
            stages.ring.release(stage)
        return total
