"""Blackwell, for FP8 with an fp32 scale for each block of K, which tcgen05 cannot apply.

So the ring of sums in tensor memory turns at every step. The tiling's warps scale each step's product into their
registers, while the tensor cores are at the next ones.
"""

from __future__ import annotations

from collections.abc import Iterator

from warploom.dtypes import float32
from warploom.gemm.costs import Work
from warploom.gemm.formats.base import Format
from warploom.gemm.formats.fp8 import BlockFp8
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.loops.feed import Feed
from warploom.gemm.loops.tcgen05 import Tcgen05, fitted
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import Problem, Tiling, suits_tma
from warploom.isa.tcgen05 import COLUMNS, LANES
from warploom.lang.values import Int, RegisterTensor
from warploom.pipeline import Ring, StreamK, Tiles
from warploom.pipeline.epilogue import RUN
from warploom.quant.fp8 import BLOCK
from warploom.targets import Target

MOST_SUMS = 4
WIDTH = 32  # along Y, of what is read from tensor memory at a time. More would spill


class Rescaling(MainLoop):
    rates = Tcgen05.rates

    def other_warps(self) -> int:
        return 2

    def run(self) -> None:
        t = self.tiling
        self.feed = Feed(self, t.warps + 1)
        self.sum_ring = Ring(min(MOST_SUMS, COLUMNS // t.y), t.warps)
        self.sums = self.tcgen05.alloc(float32, [self.sum_ring.stages, t.x, t.y])
        self.tcgen05.relinquish_alloc_permit()
        with self.single_warp(t.warps):
            self.feed.produce()
        with self.single_warp(t.warps + 1):
            self.multiply()
        with self.warp_group(0, t.warps):
            self.scale_and_store()
            self.sync()
            self.tcgen05.dealloc(self.sums)

    def multiply(self) -> None:
        ring, (y_tiles, x_tiles) = self.feed.ring, self.tiling.oriented(*self.feed.stages[:2])
        stages, sums = ring.cursor(), self.sum_ring.cursor()
        for job in self.schedule:
            for _ in self.range(job.first, job.end, unroll=1):
                for which in self.sum_ring.fill_by_products(sums):
                    stage = ring.take(stages)
                    self.tcgen05.mma(x_tiles[stage], y_tiles[stage].transpose(), self.sums[which], enable_input_d=False)
                    ring.release_after_products(stage)

    def scale_and_store(self) -> None:
        t, ring, width = self.tiling, self.feed.ring, self.tiling.y if self.tiling.swap else WIDTH
        outlet = Outlet(t, self.out, self.epilogue, t.oriented(t.x, t.piece))
        stages, sums, firsts = ring.cursor(), self.sum_ring.cursor(), self.static_range(0, t.y, width)
        for job in self.schedule:
            totals = [self.register_tensor(dtype=float32, shape=[t.x, width], init=0) for _ in firsts]
            for _ in self.range(job.first, job.end, unroll=1):
                stage, which = ring.take(stages), self.sum_ring.take(sums)
                for first, total in zip(firsts, totals, strict=True):
                    product = self.tcgen05.load(self.sums[which, :, first : first + width], form="16x256b")
                    self.fma(product, self.factors(stage, first, width), total, out=total)
                self.sum_ring.release(which)
                ring.release(stage)
            for first, total in zip(firsts, totals, strict=True):
                for summed, y in self.schedule.summed(total):
                    self.put(outlet, summed, job, 0, first + y)
        outlet.close()

    def factors(self, stage: Int, first: int, width: int) -> RegisterTensor:
        """Of the sums from `first` along Y. They broadcast over [X, width]."""
        t, (of_a, of_b) = self.tiling, (scales[stage, 0] for scales in self.feed.stages[2:])
        tokens = self.load_shared(of_a) if t.swap else self.load_shared(of_a)[:, None]
        if not self.format.gated:
            return tokens * of_b[0 if t.swap else first // BLOCK].item()
        rows = self.arange(t.x)[:, None] if t.swap else self.arange(width)
        return tokens * self.where(rows // RUN % 2 == 1, of_b[1].item(), of_b[0].item())

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        loadable = suits_tma(problem.a) and suits_tma(problem.b)
        if target.has("tcgen05") and isinstance(problem.format, BlockFp8) and loadable:
            wide = [Tiling(LANES, n, BLOCK, 8, piece=WIDTH) for n in (BLOCK, 2 * BLOCK)]
            wide = [t._replace(store="bulk") if suits_tma(problem.out) else t for t in wide]
            narrow = [Tiling(m, LANES, BLOCK, 4, swap=True, piece=16) for m in (16, 32, 64)]
            for t in *wide, *narrow, *(t._replace(splits=2) for t in narrow):
                yield fitted(t, problem)

    @staticmethod
    def schedules(t: Tiling) -> list[type[Tiles]]:
        return MainLoop.schedules(t) + [StreamK] * (t.swap and t.splits == 1)

    @staticmethod
    def gates(t: Tiling, format: Format) -> bool:
        return True

    @staticmethod
    def work(t: Tiling, format: Format) -> Work:
        return Work(format.stage_bytes(t) / 1024, arithmetic=t.m * t.n / 1024)
