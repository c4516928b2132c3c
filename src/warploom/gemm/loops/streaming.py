"""Packed weights and a few tokens, where reading the weights is all the cost: one warp streams them by TMA.

Each other warp works alone, on mma.sync. K is sliced over warps and split over a cluster, to give every multiprocessor
a share of a narrow layer.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from warploom.dtypes import float32
from warploom.gemm.costs import MMA_WIDTH, Rates, Work
from warploom.gemm.formats.packed import PIECE, Packed
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.loops.feed import Feed
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import Problem, Tiling
from warploom.lang.values import Int, RegisterTensor
from warploom.pipeline import Job, Persistent, Tiles
from warploom.pipeline.inbox import Inbox
from warploom.pipeline.ring import Cursor
from warploom.pipeline.schedule import Plane
from warploom.quant.packing import TILE_K, TILE_N
from warploom.targets import Target

RING_BYTES = 64 << 10  # of weights: a deeper ring streams worse

# Numbers of tokens, by tiles for each warp, warps along N, warps along K, splits, and blocks on a multiprocessor.
TOKENS = {
    (2, 1, 4, 1, 2): (1, 4, 8),
    (2, 1, 4, 2, 2): (1, 8, 16),
    (2, 2, 2, 2, 2): (16,),
    (2, 2, 4, 1, 2): (1, 8),
    (3, 2, 2, 1, 2): (8, 16),
    (3, 2, 2, 2, 2): (16,),
    (2, 4, 2, 1, 2): (1, 8, 16),
    (2, 7, 1, 1, 2): (1,),
    (3, 1, 4, 1, 1): (1, 4, 8),  # with room for two blocks, its time swings by half
    (2, 5, 2, 1, 1): (4, 16, 24),
    (2, 6, 1, 1, 1): (8,),
    (2, 7, 1, 1, 1): (1, 8, 16),
    (2, 9, 1, 1, 1): (8, 24),
}
GROUP_SHAPES = (4, 1, 2), (8, 1, 1), (4, 2, 2), (2, 4, 2)  # as (warps along N, warps along K, blocks)
GROUP_RING_BYTES = 96 << 10  # on a multiprocessor


class Streaming(MainLoop):
    rates = Rates.fitted("packed")
    persistent = False

    def other_warps(self) -> int:
        return 1

    def run(self) -> None:
        t = self.tiling
        slices, width, share = t.k // TILE_K, max(t.m, MMA_WIDTH), t.n // t.splits
        across, tiles = t.warps // slices, t.n * slices // t.warps // TILE_N
        # With room to spare, the next kernel would put two blocks on an idle multiprocessor, and those finish late.
        self.attrs.max_blocks_per_sm = t.blocks_per_sm
        if t.blocks_per_sm == 1:
            self.allow_next_kernel()
        feed, top, out = Feed(self, t.warps, evict="first"), self.schedule.first().row, self.out
        inbox = Inbox(slices * t.splits, share, width, t.splits) if slices * t.splits > 1 else None
        if t.m < width:  # tokens that are repeated to fill a product must not be stored over the next block's
            out = self.global_view(out.pointer, shape=[min(out.shape[0], top + t.m), out.shape[1]], strides=out.strides)
        outlet = Outlet(t, out, self.epilogue, (width, t.n))

        with self.single_warp(t.warps):
            feed.produce()
        with self.warp_group(0, t.warps):
            cursor = feed.ring.cursor()
            for job in self.schedule:
                with self.split_warps(1) as warp:
                    slice_, first_tile = warp // across, warp % across * tiles
                    total = self.multiply(feed, cursor, job, slice_, first_tile, [tiles * TILE_N, width])
                    if inbox is None:
                        self.put(outlet, total, job, first_tile * TILE_N, 0)
                    else:
                        source = self.cluster.blockRank * slices + slice_
                        for tile in self.static_range(tiles):
                            owner, place = divmod(first_tile + tile, share // TILE_N)
                            inbox.send(total[tile * TILE_N : (tile + 1) * TILE_N], owner, source, place)
                if inbox is not None:
                    self.put(outlet, inbox.total(width), job, self.cluster.blockRank * share, 0)
                    if self.persistent:
                        self.sync()  # before the next job's parts arrive

    def multiply(
        self, feed: Feed, cursor: Cursor, job: Job, slice_: Int, first_tile: Int, shape: list[int]
    ) -> RegisterTensor:
        total = self.register_tensor(dtype=float32, shape=shape, init=0)
        for step in self.range(job.first, job.end, unroll=1):
            stage = feed.ring.take(cursor)

            def x(k: int, stage: Int = stage) -> RegisterTensor:
                """Too few tokens are repeated here, since TMA is slow to fill rows that x lacks."""
                piece = self.load_shared(self.format.piece(feed.stages, stage, slice_, k))
                return piece.broadcast_to(shape[1] // len(piece), *piece.shape).reshape(shape[1], PIECE)

            for _ in self.format.codes(feed.stages, stage, slice_, first_tile, shape[0] // TILE_N).multiply(x, total):
                pass
            # Where nothing waits for it, its fence can be spared.
            if feed.copiers or self.persistent or step + self.tiling.stages < job.end:
                feed.ring.release(stage)
        return total

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        if not (target.has("tma") and isinstance(problem.format, Packed)) or problem.is_sorted:
            return
        format = problem.format
        for (tiles, across, slices, splits, blocks), counts in TOKENS.items():
            rows, depth, warps = tiles * across * TILE_N, slices * TILE_K, across * slices
            if blocks * warps >= 16 and format.steps * format.scale_words > 4:
                continue  # so many warps have too few registers for so many scales
            for tokens in counts:
                t = Tiling(tokens, rows, depth, warps, swap=True, splits=splits, blocks_per_sm=blocks)
                most = 2 if blocks == 2 and slices == 1 else round(RING_BYTES * 8 / (rows * depth * format.bits))
                parts = 4 * slices * rows * max(tokens, MMA_WIDTH) * (slices * splits > 1)
                yield t._replace(stages=format.stages(t, target, most, parts))

    @staticmethod
    def gates(t: Tiling, format: Packed) -> bool:
        """Each warp needs whole pairs of tiles."""
        return t.n * (t.k // TILE_K) // t.warps % (2 * TILE_N) == 0

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return [Plane]

    @staticmethod
    def work(t: Tiling, format: Packed) -> Work:
        return format.work(t, readers=t.warps * TILE_K / t.k)._replace(narrow=True)


class GroupStreaming(Streaming):
    """For sorted groups, whose jobs are many and short: a block goes on to the next without emptying its ring."""

    persistent = True

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        format = problem.format
        if target.has("tma") and isinstance(format, Packed) and problem.is_sorted:
            for tokens, (across, slices, blocks) in itertools.product((8, 16, 24), GROUP_SHAPES):
                rows, depth, warps = 2 * across * TILE_N, slices * TILE_K, across * slices
                light = tokens * slices <= 32 and format.steps * format.scale_words <= 4
                if blocks * warps < 16 or light:  # so many warps have few registers
                    t = Tiling(tokens, rows, depth, warps, swap=True, blocks_per_sm=blocks)
                    most = round(GROUP_RING_BYTES * 8 / (blocks * rows * depth * format.bits))
                    yield t._replace(stages=format.stages(t, target, most, 4 * slices * rows * tokens * (slices > 1)))

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return [Persistent]
