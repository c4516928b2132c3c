"""Dense products on Hopper: a persistent grid in which one warp loads by TMA and one to three warpgroups multiply."""

from __future__ import annotations

from typing import Any

from warploom.dtypes import int32
from warploom.kernels.dense_common import Operands, PersistentGemm
from warploom.kernels.hopper_roles import Results, producer_warps, run_roles
from warploom.kernels.persistent import SLAB, Tiling


class HopperGemm(PersistentGemm):
    def __init__(self, tiling: Tiling, operands: Operands) -> None:
        super().__init__(tiling, operands)
        self.reading_warps = 4 * tiling.consumers
        self.warps = self.reading_warps + producer_warps(tiling)

    def run(self) -> None:
        run_roles(self, self.tiling, self.produce, self.consume)

    def consume(self, consumer: Any) -> None:
        t, feed, ring = self.tiling, self.feed, self.ring
        results = Results(t, self.out, self.operands.out_aligned, self.epilogue, consumer)
        acc, cursor = self.accumulator([SLAB, t.tile_y]), ring.cursor()
        for job in feed.jobs:
            batch, x, y = feed.place(job)
            previous: int32 = 0
            for step in feed.steps:
                stage = ring.take(cursor)
                rows = feed.x_tiles[stage, consumer * SLAB : (consumer + 1) * SLAB]
                self.gemm(rows, feed.y_tiles[stage].transpose(), acc, accumulate=step > feed.first_step)
                acc.wait(1)  # this step stays in flight while the next is issued
                if step > feed.first_step:
                    ring.release(previous)
                previous = stage
                results.send_deferred_piece()
            acc.wait()
            ring.release(previous)
            results.put(acc.read(), batch, x + consumer * SLAB, y)
        results.close()
