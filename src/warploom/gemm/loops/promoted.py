"""Hopper, with a promotion after each block of K.

wgmma sums FP8 products with few bits, so each block is multiplied alone, and then scaled into fp32 registers while
another product has the tensor cores. Scales ride the operands' ring.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from warploom.dtypes import float32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.base import Format
from warploom.gemm.formats.fp8 import BlockFp8, Fp8Pairs
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.loops.feed import Feed
from warploom.gemm.loops.wgmma import SHARED_BYTES, Wgmma, filled, is_wide, slabs
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import SLAB, Problem, Tiling, suits_tma
from warploom.lang.values import Int, RegisterTensor
from warploom.pipeline.epilogue import RUN, is_up
from warploom.pipeline.ring import Cursor
from warploom.quant.fp8 import BLOCK
from warploom.targets import Target

WIDEST = 192  # of one product, whose sums need registers beside the totals

# Widths of Y: with the swap, by warpgroups and splits; and of large tiles, by warpgroups and the slabs of each.
SWAPPED = {
    (1, 1): (8, 16, 32, 48, 64, 96),
    (2, 1): (8, 16, 32, 48, 64, 80, 96),
    (1, 2): (8, 16, 32, 48, 96),
    (2, 2): (96,),
    (1, 4): (32, 64),
}
LARGE = {(2, 1): (96, 128, 160, 192, 256), (2, 2): (128,), (3, 1): (96, 128)}


class Promoted(MainLoop):
    rates = Rates.fitted("promoted")
    advances = overlaps = True

    def other_warps(self) -> int:
        return self.producer_warps(is_wide(self.tiling))

    def run(self) -> None:
        self.feed = Feed(self, self.tiling.warps)
        self.stages = self.feed.stages
        for group in self.feed.warpgroups():
            self.consume(group)

    @property
    def shape(self) -> list[int]:
        """Of one product's sums, in runs of columns that share b's scale wherever a tile lies."""
        t = self.tiling
        width = t.y if t.y <= WIDEST else t.y // 2
        run = width if t.swap else RUN if self.format.gated else math.gcd(width, BLOCK)
        return [SLAB, width // run, run]

    def take(self, cursor: Cursor) -> Int:
        return self.feed.ring.take(cursor)

    def factors(self, stage: Int, block: int, row: Int, column: Int, across: int) -> RegisterTensor | int:
        """The scales of a product from that row of the tile's X on, and `across` its Y. They broadcast over `shape`."""
        if not isinstance(self.format, BlockFp8):
            return 1
        of_a, of_b = (scales[stage, block] for scales in self.stages[2:])
        several = of_b.shape[0] > 1
        if self.tiling.swap and self.format.gated:
            return self.load_shared(of_a) * self.where(is_up(SLAB)[:, None, None], of_b[1].item(), of_b[0].item())
        if self.tiling.swap:
            return self.load_shared(of_a) * of_b[(column % BLOCK + row) // BLOCK if several else 0].item()
        of_rows = self.load_shared(of_a[row : row + SLAB]).reshape(SLAB, 1, 1)
        if not several:
            return of_rows * of_b[0].item()
        _, runs, run = self.shape
        starts = across + self.arange(runs).unsqueeze(1) * run
        second = starts // RUN % 2 == 1 if self.format.gated else column % BLOCK + starts >= BLOCK
        return of_rows * self.where(second, of_b[1].item(), of_b[0].item())

    def consume(self, group: Int) -> None:
        t, ring = self.tiling, self.feed.ring
        y_tiles, x_tiles = t.oriented(*self.stages[:2])
        outlet = Outlet(t, self.out, self.epilogue, t.oriented(SLAB, t.piece), t.warpgroups, group)
        blocks, each = self.static_range(t.k // BLOCK), self.static_range(t.x // t.warpgroups // SLAB)
        rows = [(group * len(each) + slab) * SLAB for slab in each]
        dtype, (_, runs, run) = self.format.sum_dtype, self.shape
        parts = list(itertools.product(blocks, each, self.static_range(0, t.y, runs * run)))
        totals = [self.register_tensor(dtype=dtype, shape=[SLAB, t.y // run, run], init=0) for _ in each]
        # With several blocks in a stage, one is multiplied while the one before it is promoted.
        products = [self.accumulator([SLAB, runs * run], dtype=dtype) for _ in blocks[:2]]
        ahead, cursor = len(products) - 1, ring.cursor()

        def start(part: int, stage: Int) -> None:
            block, slab, across = parts[part]
            along_k = slice(block * BLOCK, (block + 1) * BLOCK)
            x = x_tiles[stage, rows[slab] : rows[slab] + SLAB, along_k]
            y = y_tiles[stage, across : across + runs * run, along_k]
            self.gemm(x, y.transpose(), products[part % len(products)], accumulate=False)

        for job in self.schedule:
            stage = self.take(cursor)
            for step in self.range(job.first, job.end, unroll=1):
                for part in self.static_range(ahead):
                    start(part, stage)
                for part, (_, slab, across) in enumerate(parts):
                    last, current = part + 1 == len(parts), stage
                    if part + ahead < len(parts):
                        start(part + ahead, stage)
                    # A stage's scales are read under its first product, and the next stage is awaited under its last.
                    if part == 0:
                        factors = [self.factors(stage, block, rows[s], job.column, y) for block, s, y in parts]
                    if last and step + 1 < job.end:
                        stage = self.take(cursor)
                    if part == 0:
                        self.advance(outlet, job, step, rows[0])
                    self.gemm_wait(0 if last else ahead)
                    if last:
                        ring.release(current)
                    product = products[part % len(products)].read().reshape(*self.shape)
                    total, columns = totals[slab], slice(across // run, across // run + runs)
                    total[:, columns] = product * factors[part] + total[:, columns]
            for total, row in zip(totals, rows, strict=True):
                for sums, y in self.schedule.summed(total.reshape(SLAB, t.y).to(float32), t.warpgroups, group):
                    self.put(outlet, sums, job, row, y)
                total.assign(0)
        outlet.close()

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        if target.has("wgmma") and isinstance(problem.format, Fp8Pairs) and all(map(suits_tma, (problem.a, problem.b))):
            for t in _shapes():
                if problem.routing and problem.routing.sources and t.swap and t.m > 64 and t.warpgroups > 1:
                    continue  # the producer's registers cannot hold the addresses of so many long rows
                yield filled(t, problem, _room(t), wide=not problem.has_long_epilogue, enough=3)

    @staticmethod
    def gates(t: Tiling, format: Format) -> bool:
        """With block scales, the gate's rows in a tile must share one, and so must the up rows."""
        return Wgmma.gates(t, format) and (2 * BLOCK % t.n == 0 or not isinstance(format, BlockFp8))

    @staticmethod
    def work(t: Tiling, format: Format) -> Work:
        return Wgmma.work(t, format)._replace(arithmetic=t.m * t.n * t.k / BLOCK / 1024)


def _room(t: Tiling) -> int:
    """For few rows a shallow ring streams better, and half of the memory lets the next kernel in."""
    if not t.swap or t.y * t.warpgroups > 16:
        return SHARED_BYTES
    return SHARED_BYTES // 2 if t.k <= 256 else 170 << 10


def _shapes() -> Iterator[Tiling]:
    for (groups, splits), widths in SWAPPED.items():
        yield from (slabs(groups, width, 2 * BLOCK, swap=True)._replace(splits=splits) for width in widths)
    yield from (slabs(1, 8, 4 * BLOCK, swap=True)._replace(splits=splits) for splits in (1, 2))
    for width in 32, 64, 96, 128:
        t = slabs(1, width, 2 * BLOCK)
        yield from (t, t._replace(peers=2), t._replace(splits=2))
    for (groups, each), widths in LARGE.items():
        yield from (slabs(groups, width, BLOCK, each=each) for width in widths)
