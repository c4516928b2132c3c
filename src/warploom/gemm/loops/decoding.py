"""Hopper, with decoded weights as wgmma's register operand. One piece is decoded while those before it run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from warploom.dtypes import int32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.packed import PIECE, Packed
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.loops.feed import Feed
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import SLAB, Problem, Tiling, suits_tma
from warploom.quant.packing import TILE_K, TILE_N
from warploom.targets import Target

IN_FLIGHT = 2  # products
STAGING_BYTES = 4096  # leave a warpgroup at a time
MOST_TOKENS_TO_STREAM = 64  # with more, other blocks are likely to want the same weights from L2

# As tokens, (rows, warps), splits, and blocks on a multiprocessor.
SHAPES = (
    *itertools.product((32, 48, 64, 80, 96, 112, 128), [(64, 4), (128, 8), (192, 12), (256, 8)], (1, 2, 3, 4), [1]),
    *itertools.product((32, 48, 64), [(64, 4), (128, 8)], (1, 2, 4), [2]),
    *itertools.product((144, 160), [(128, 8), (192, 12)], (1, 2, 3, 4), [1]),
    *itertools.product([192], [(128, 8)], (1, 2, 4), [1]),
)


class Decoding(MainLoop):
    rates = Rates.fitted("packed")
    overlaps = advances = True

    def other_warps(self) -> int:
        t = self.tiling
        registers = t.n // t.warpgroups // SLAB * (t.m // 2 + 36)
        return self.producer_warps(registers > {1: math.inf, 2: 140, 3: 104}[t.warpgroups])

    def run(self) -> None:
        t, format = self.tiling, self.format
        rows = t.n // t.warpgroups
        self.attrs.max_blocks_per_sm = t.blocks_per_sm
        feed = Feed(self, t.warps, evict="first" if t.m <= MOST_TOKENS_TO_STREAM else None)
        for group in feed.warpgroups():  # each stores by itself, so that another keeps the tensor cores busy meanwhile
            outlet = Outlet(t, self.out, self.epilogue, (t.piece, SLAB), t.warpgroups, group)
            ring, cursor = feed.ring, feed.ring.cursor()
            for job in self.schedule:
                acc = self.accumulator([rows, t.m])
                previous: int32 = 0
                for step in self.range(job.first, job.end, unroll=1):
                    stage = ring.take(cursor)
                    self.advance(outlet, job, step, group * rows)
                    codes = format.codes(feed.stages, stage, 0, group * (rows // TILE_N), rows // TILE_N)
                    for k in self.static_range(0, TILE_K, PIECE):
                        self.gemm(codes.scaled(k), format.piece(feed.stages, stage, 0, k).transpose(), acc)
                        acc.wait(IN_FLIGHT)
                        if k == (IN_FLIGHT - 1) * PIECE:  # now the last stage's products are complete
                            ring.release(previous, when=step > job.first)
                    previous = stage
                acc.wait()
                ring.release(previous)
                for sums, token in self.schedule.summed(acc.read(), t.warpgroups, group, over=feed.stages):
                    self.put(outlet, sums, job, group * rows, token)
            outlet.close()

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        if not (target.has("wgmma") and isinstance(problem.format, Packed)):
            return
        for tokens, (rows, warps), splits, blocks in SHAPES:
            if splits <= 2 or rows <= 128:
                t = Tiling(tokens, rows, TILE_K, warps, swap=True, splits=splits, blocks_per_sm=blocks, piece=16)
                alone, beside = (problem.format.stages(t, target, 6, n * t.warpgroups * STAGING_BYTES) for n in (0, 2))
                if splits == 1 and suits_tma(problem.out) and beside >= min(alone, 3):
                    piece = math.gcd(STAGING_BYTES // (SLAB * problem.out.dtype.itemsize), tokens)
                    yield t._replace(stages=beside, store="bulk", piece=piece)
                else:
                    yield t._replace(stages=alone)

    @staticmethod
    def gates(t: Tiling, format: Packed) -> bool:
        return True

    @staticmethod
    def work(t: Tiling, format: Packed) -> Work:
        return format.work(t, readers=t.n / SLAB)
