"""Hopper, with decoded weights as wgmma's register operand. One piece is decoded while those before it run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from warploom.dtypes import int32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.packed import PIECE, Packed
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.loops.feed import Feed
from warploom.gemm.loops.wgmma import inbox_bytes, staging_bytes
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import SLAB, Problem, Tiling, suits_tma
from warploom.lang.values import cdiv
from warploom.pipeline import StreamK, Tiles
from warploom.quant.packing import TILE_K, TILE_N
from warploom.targets import Target

IN_FLIGHT = 2  # products
MOST_STAGES = 6
SWIZZLE_BYTES = 1024
LONG_STEP = 160 * 128  # with that many sums, two steps outlast a load from memory
MOST_DIRECT = 32  # rows of results that a warpgroup stores from its registers, if K is divided
MOST_TOKENS_TO_STREAM = 64  # with more, other blocks are likely to want the same weights from L2

# Numbers of tokens, by rows, splits and blocks on a multiprocessor. With room for two, the next kernel starts early.
TOKENS: dict[tuple[int, int, int], Sequence[int]] = {
    (64, 1, 2): (40, 48, 56, 64, 72),
    (64, 2, 2): (32, 40, 48, 56, 64, 72, 88),
    (64, 3, 2): (24, 48, 64, 80),
    (64, 4, 2): (32, 48, 64),
    (64, 1, 1): (72, 80, 88, 104, 120, 128, 144),
    (64, 2, 1): (64, 72, 80, 88, 96, 112, 128),
    (128, 1, 2): (24, 32, 40, 48),
    (128, 2, 2): (24, 32, 64),
    (128, 3, 2): (24, 40, 64),
    (128, 1, 1): range(72, 209, 8),
    (128, 2, 1): (64, 96, 112, 128, 144, 152, 176, 192),
    (128, 3, 1): (104, 128, 160, 192),
    (128, 4, 1): (160,),
    (192, 1, 1): (32, 48, 64, *range(80, 129, 8), 144, 152, 160),
    (192, 2, 1): (48, 64, 80, 88, 104, 128, 144, 160),
    (256, 1, 1): (48, 64, 80, *range(96, 129, 8)),
}
STREAMED = 72, 88, 104, 112, 120, 128  # numbers of tokens. With more, adding the parts spills
WARPS = {64: 4, 128: 8, 192: 12, 256: 8}


class Decoding(MainLoop):
    rates = Rates.fitted("packed")
    overlaps = advances = True

    def other_warps(self) -> int:
        t = self.tiling
        registers = t.n // t.warpgroups // SLAB * (t.m // 2 + 36)
        return self.producer_warps(registers > {1: math.inf, 2: 140, 3: 96}[t.warpgroups])

    def run(self) -> None:
        t, format = self.tiling, self.format
        rows = t.n // t.warpgroups
        self.attrs.max_blocks_per_sm = t.blocks_per_sm
        feed = Feed(self, t.warps, evict="first" if t.m <= MOST_TOKENS_TO_STREAM else None)
        taken = way_out_bytes(t, self.out.dtype.nbytes) + inbox_bytes(t)
        over = feed.stages if format.stages(t, self.target, t.stages, taken) < t.stages else ()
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
                for sums, token in self.schedule.summed(acc.read(), t.warpgroups, group, over):
                    self.put(outlet, sums, job, group * rows, token)
            outlet.close()

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        if not (target.has("wgmma") and isinstance(problem.format, Packed)):
            return
        for (rows, splits, blocks), counts in TOKENS.items():
            for tokens in counts:
                t = Tiling(tokens, rows, TILE_K, WARPS[rows], swap=True, splits=splits, blocks_per_sm=blocks)
                yield fitted(t, problem, target)

    @staticmethod
    def gates(t: Tiling, format: Packed) -> bool:
        return True

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        """On an H100, stream-K's largest gains were all with tiles of 128 rows."""
        streams = (t.n, t.splits, t.blocks_per_sm) == (128, 1, 1) and t.m in STREAMED
        return MainLoop.schedules(t) + [StreamK] * streams

    @staticmethod
    def work(t: Tiling, format: Packed) -> Work:
        return format.work(t, readers=t.n / SLAB)


def way_out_bytes(t: Tiling, size: int) -> int:
    """Staging starts on a whole pattern of its swizzle, which the stages' scales may not end on."""
    return staging_bytes(t, size) + SWIZZLE_BYTES * (t.store == "bulk")


def fitted(t: Tiling, problem: Problem, target: Target) -> Tiling:
    """With its way out, and its stages. A piece of results takes 0.2 us to leave whatever its size, so spare stages
    give way: to staging for a warpgroup's results in only two pieces, and then to an inbox that need not wait for them.
    """
    format, size = problem.format, problem.out.dtype.itemsize
    results = cdiv(t.m, 8 * t.splits) * 8 * (t.n // t.warpgroups // SLAB)  # of a warpgroup, in rows of one slab
    in_bulk = suits_tma(problem.out) and (t.splits == 1 or results > MOST_DIRECT)
    pieces = [max(16, cdiv(results, 8 * count) * 8) for count in (2, 4, 8)]
    ways = [t._replace(store="bulk", piece=piece) for piece in pieces if in_bulk] + [t._replace(piece=16)]
    options = [
        way._replace(stages=format.stages(t, target, MOST_STAGES, way_out_bytes(way, size) + inbox))
        for way in ways
        for inbox in (inbox_bytes(t), 0)
    ]
    enough = 3 if t.m * t.n >= LONG_STEP else 4
    return max(options, key=lambda option: (min(option.stages, 3), option.store == "bulk", min(option.stages, enough)))
