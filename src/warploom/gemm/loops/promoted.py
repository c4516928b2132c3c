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
from warploom.pipeline.epilogue import RUN
from warploom.pipeline.ring import Cursor
from warploom.quant.fp8 import BLOCK
from warploom.targets import Target


class Promoted(MainLoop):
    rates = Rates.fitted("promoted")

    def other_warps(self) -> int:
        return self.producer_warps(is_wide(self.tiling))

    def run(self) -> None:
        self.feed = Feed(self, self.tiling.warps)
        self.stages = self.feed.stages
        for group in self.feed.warpgroups():
            self.consume(group)

    @property
    def shape(self) -> list[int]:
        """Of a slab's sums, in runs of columns that share b's scale wherever a tile lies."""
        t = self.tiling
        run = t.y if t.swap else RUN if self.format.gated else math.gcd(t.y, BLOCK)
        return [SLAB, t.y // run, run]

    def take(self, cursor: Cursor) -> Int:
        return self.feed.ring.take(cursor)

    def factors(self, stage: Int, block: int, row: Int, column: Int) -> RegisterTensor | int:
        """The scales of a slab from that row of the tile's X on. They broadcast over `self.shape`."""
        if not isinstance(self.format, BlockFp8):
            return 1
        of_a, of_b = (scales[stage, block] for scales in self.stages[2:])
        several = of_b.shape[0] > 1
        if self.format.gated:
            up = (
                self.arange(SLAB).reshape(SLAB, 1, 1) // RUN
                if self.tiling.swap
                else self.arange(self.shape[1])[:, None]
            )
            of_rows = (
                self.load_shared(of_a) if self.tiling.swap else self.load_shared(of_a[row : row + SLAB])[:, None, None]
            )
            return of_rows * self.where(up % 2 == 1, of_b[1].item(), of_b[0].item())
        if self.tiling.swap:
            return self.load_shared(of_a) * of_b[(column % BLOCK + row) // BLOCK if several else 0].item()
        of_rows = self.load_shared(of_a[row : row + SLAB]).reshape(SLAB, 1, 1)
        if not several:
            return of_rows * of_b[0].item()
        _, runs, run = self.shape
        second = column % BLOCK + self.arange(runs).unsqueeze(1) * run >= BLOCK
        return of_rows * self.where(second, of_b[1].item(), of_b[0].item())

    def consume(self, group: Int) -> None:
        t, ring = self.tiling, self.feed.ring
        y_tiles, x_tiles = t.oriented(*self.stages[:2])
        outlet = Outlet(t, self.out, self.epilogue, t.oriented(SLAB, t.piece), t.warpgroups, group)
        blocks, each = self.static_range(t.k // BLOCK), self.static_range(t.x // t.warpgroups // SLAB)
        rows, parts = [(group * len(each) + slab) * SLAB for slab in each], list(itertools.product(blocks, each))
        dtype = self.format.sum_dtype
        totals = [self.register_tensor(dtype=dtype, shape=self.shape, init=0) for _ in each]
        # With several blocks in a stage, one is multiplied while the one before it is promoted.
        products = [self.accumulator([SLAB, t.y], dtype=dtype) for _ in blocks[:2]]
        ahead, cursor = len(products) - 1, ring.cursor()

        def start(part: int, stage: Int) -> None:
            block, slab = parts[part]
            along_k = slice(block * BLOCK, (block + 1) * BLOCK)
            x, y = x_tiles[stage, rows[slab] : rows[slab] + SLAB, along_k], y_tiles[stage, :, along_k]
            self.gemm(x, y.transpose(), products[part % len(products)], accumulate=False)

        for job in self.schedule:
            stage = self.take(cursor)
            factors = self.factors(stage, 0, rows[0], job.column)
            for step in self.range(job.first, job.end, unroll=1):
                for part in self.static_range(ahead):
                    start(part, stage)
                for part, (_, slab) in enumerate(parts):
                    last, current = part + 1 == len(parts), stage
                    if part + ahead < len(parts):
                        start(part + ahead, stage)
                    # The wait for the next product's stage, and the reading of its scales, hide under this product.
                    if last and step + 1 < job.end:
                        stage = self.take(cursor)
                    next_block, next_slab = parts[(part + 1) % len(parts)]
                    upcoming = self.factors(stage, next_block, rows[next_slab], job.column)
                    self.gemm_wait(0 if last else ahead)
                    if last:
                        ring.release(current)
                    product = products[part % len(products)].read().reshape(*self.shape)
                    totals[slab].assign(product * factors + totals[slab])
                    if isinstance(upcoming, RegisterTensor):
                        factors = upcoming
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
                # A shallow ring streams better, and half of the memory lets the next kernel in.
                room = SHARED_BYTES if t.y > 16 or not t.swap else SHARED_BYTES // 2 if t.k <= 256 else 170 << 10
                yield filled(t, problem, room, wide=not problem.has_long_epilogue, enough=3)

    @staticmethod
    def gates(t: Tiling, format: Format) -> bool:
        """With block scales, the gate's rows in a tile must share one, and so must the up rows."""
        return Wgmma.gates(t, format) and (2 * BLOCK % t.n == 0 or not isinstance(format, BlockFp8))

    @staticmethod
    def work(t: Tiling, format: Format) -> Work:
        return Wgmma.work(t, format)._replace(arithmetic=t.m * t.n * t.k / BLOCK / 1024)


def _shapes() -> Iterator[Tiling]:
    for splits in 1, 2:
        yield slabs(1, 8, 4 * BLOCK, swap=True)._replace(splits=splits)
        for groups, width in itertools.product((1, 2), (8, 16, 32, 48, 64, 96)):
            yield slabs(groups, width, 2 * BLOCK, swap=True)._replace(splits=splits)
    for width in 32, 56, 64, 96, 128:
        t = slabs(1, width, 2 * BLOCK)
        yield from (t, t._replace(peers=2), t._replace(splits=2)) if width % 16 == 0 else [t]
    for groups, each, width in (2, 1, 96), (2, 1, 128), (2, 1, 160), (2, 1, 192), (2, 2, 128), (3, 1, 128):
        yield slabs(groups, width, BLOCK, each=each)
