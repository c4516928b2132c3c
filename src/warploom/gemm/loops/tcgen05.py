"""Blackwell: one warp loads, one multiplies and four store.

The sum lives in tensor memory, which holds two, so a tile leaves while the next is summed. Two peers work as a
pair: each loads half of the weights, and the first multiplies for both. Unlike Hopper's, these tensor cores sum
FP8 over all of K.
"""

from __future__ import annotations

from collections.abc import Iterator

from warploom.dtypes import float32
from warploom.gemm.costs import Rates, Work
from warploom.gemm.formats.base import Format
from warploom.gemm.formats.fp8 import Fp8Pairs
from warploom.gemm.formats.rowwise import Int8Pairs
from warploom.gemm.loops.base import MainLoop
from warploom.gemm.loops.feed import Feed
from warploom.gemm.loops.wgmma import MOST_STAGES, SHARED_BYTES, is_large, slabs
from warploom.gemm.outlet import Outlet
from warploom.gemm.problem import Problem, Tiling, suits_tma
from warploom.layout.register import coalesced
from warploom.pipeline import Ring, sum_over_cluster
from warploom.pipeline.ring import PairRing
from warploom.targets import Target

SUMS = 2


def _stage_bytes(t: Tiling, format: Format) -> int:
    return format.stage_bytes(t._replace(n=t.n // t.peers))


def fitted(t: Tiling, problem: Problem) -> Tiling:
    """With as many stages as fit beside its way out."""
    staging = 4 * t.y if t.splits > 1 else 2 * t.piece * problem.out.dtype.itemsize * (t.store == "bulk")
    return t._replace(stages=min(MOST_STAGES, (SHARED_BYTES - t.x * staging) // _stage_bytes(t, problem.format)))


class Tcgen05(MainLoop):
    """The tiling's four warps store, each from its quarter of tensor memory's lanes."""

    rates = Rates.fitted("wgmma")._replace(  # nominal
        multiply=0.0089, serial_multiply=0, read=0, load=0.002, l2=0.09, sharers=0, memory=0.13
    )

    def other_warps(self) -> int:
        return 2

    def run(self) -> None:
        t, paired = self.tiling, self.tiling.peers == 2
        self.feed = Feed(self, 1, paired=paired)
        self.sum_ring = PairRing(SUMS, 2 * t.warps) if paired else Ring(SUMS, t.warps)
        self.sums = self.tcgen05.alloc(self.format.sum_dtype, [SUMS, t.x, t.y], cta_group=t.peers)
        self.tcgen05.relinquish_alloc_permit(cta_group=t.peers)
        with self.single_warp(t.warps):
            self.feed.produce()
        with self.single_warp(t.warps + 1):
            if self.cluster.blockRank % t.peers == 0:
                self.multiply()
        with self.warp_group(0, t.warps):
            self.store()
            if paired:
                self.cluster.sync()
            else:
                self.sync()
            self.tcgen05.dealloc(self.sums)

    def multiply(self) -> None:
        """This warp never waits for a product: the tensor cores themselves pass stages and sums on."""
        ring, (y_tiles, x_tiles) = self.feed.ring, self.tiling.oriented(*self.feed.stages)
        stage_cursor, sum_cursor = ring.cursor(), self.sum_ring.cursor()
        for job in self.schedule:
            for which in self.sum_ring.fill_by_products(sum_cursor):
                for step in range(job.first, job.end):
                    stage = ring.take(stage_cursor)
                    x, y = x_tiles[stage], y_tiles[stage].transpose()
                    self.tcgen05.mma(x, y, self.sums[which], enable_input_d=step > job.first, cta_group=ring.cta_group)
                    ring.release_after_products(stage)

    def store(self) -> None:
        t, cursor = self.tiling, self.sum_ring.cursor()
        outlet = Outlet(t, self.out, self.epilogue, t.oriented(t.x, t.y if t.splits > 1 else t.piece))
        partial = self.shared_tensor(dtype=float32, shape=[t.m, t.n]) if t.splits > 1 else None
        for job in self.schedule:
            which = self.sum_ring.take(cursor)
            for first in range(0, t.y, t.piece):
                sums = self.tcgen05.load(self.sums[which, :, first : first + t.piece]).to(float32)
                if partial is None:
                    self.put(outlet, sums, job, 0, first)
                else:
                    self.store_shared(partial, sums.transpose(), offsets=[first, 0])
            self.sum_ring.release(which)
            if partial is not None:
                share, left = sum_over_cluster(self, partial, t.splits)
                self.annotate_layout(share, coalesced(share.shape, self.num_threads, 4, [1, 0]))  # 16-byte reads
                outlet.put(share, job, 0, left, scaled=self.scaled)
                self.cluster.wait()
        outlet.close()

    @staticmethod
    def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
        kinds = (Fp8Pairs, Int8Pairs) if target.has("tcgen05_int8") else (Fp8Pairs,)
        eight_bit = type(problem.format) in kinds and suits_tma(problem.a) and suits_tma(problem.b)
        if not (target.has("tcgen05") and (eight_bit or is_large(problem))):
            return
        # A thread holds a row of X. With the swap that is a column of the output, so direct stores are contiguous.
        wide = [slabs(1, y, 64, each=2) for y in (64, 128, 192, 256)]
        wide = [t._replace(store="bulk") if suits_tma(problem.out) else t for t in wide]
        narrow = [slabs(1, y, 64, swap=True, each=2)._replace(piece=16) for y in (16, 32, 64, 128)]
        # A block's share of a divided sum goes through the epilogue at once, so registers limit it.
        divided = [t._replace(splits=splits) for t in narrow[:3] for splits in (2, 4)]
        for t in *wide, *(t._replace(peers=2) for t in wide if t.y % 128 == 0), *narrow, *divided:
            yield fitted(t._replace(k=t.k * 2 // problem.format.size), problem)

    @staticmethod
    def gates(t: Tiling, format: Format) -> bool:
        return True

    @staticmethod
    def work(t: Tiling, format: Format) -> Work:
        return Work(_stage_bytes(t, format) / 1024, hidden_store=True)
