"""Dense products on Blackwell: a persistent grid in which one warp loads, one multiplies and four store.

The sum lives in tensor memory, which holds two, so a tile leaves while the next is summed.
"""

from __future__ import annotations

from typing import Any

from warploom.dtypes import float32
from warploom.kernels.dense_common import PersistentGemm
from warploom.lang.values import RegisterTensor
from warploom.pipeline import Outbox, Ring, sum_over_cluster

STORING_WARPS = 4  # each reaches a quarter of tensor memory's lanes
SUMS = 2


class BlackwellGemm(PersistentGemm):
    warps, reading_warps = STORING_WARPS + 2, 1

    def run(self) -> None:
        self.sum_ring = Ring(SUMS, STORING_WARPS)
        self.sums = self.tcgen05.alloc(float32, [SUMS, self.tiling.tile_x, self.tiling.tile_y])
        self.tcgen05.relinquish_alloc_permit()
        with self.single_warp(STORING_WARPS):
            self.produce()
        with self.single_warp(STORING_WARPS + 1):
            self.multiply()
        with self.warp_group(0, STORING_WARPS):
            self.store()
            self.sync()
            self.tcgen05.dealloc(self.sums)

    def multiply(self) -> None:
        """This warp never waits for a product: the tensor cores themselves pass stages and sums on."""
        feed, stage_cursor, sum_cursor = self.feed, self.ring.cursor(), self.sum_ring.cursor()
        for _ in feed.jobs:
            for which in self.sum_ring.fill_by_products(sum_cursor):
                for step in feed.steps:
                    stage = self.ring.take(stage_cursor)
                    x, y = feed.x_tiles[stage], feed.y_tiles[stage].transpose()
                    self.tcgen05.mma(x, y, self.sums[which], enable_input_d=step > feed.first_step)
                    self.ring.release_after_products(stage)

    def piece(self, which: Any, first: Any) -> RegisterTensor:
        """Part of a sum, from that place along Y, with the output's axes."""
        total = self.tcgen05.load(self.sums[which, :, first : first + self.tiling.piece])
        return total.transpose() if self.tiling.swap else total

    def store(self) -> None:
        t, cursor = self.tiling, self.sum_ring.cursor()
        # A thread holds a row of X. With the swap that is a column of the output, so a warp's stores are contiguous.
        staged = self.operands.out_aligned and not t.swap and t.split_k == 1
        if staged:
            staging = self.shared_tensor(dtype=self.out.dtype, shape=[t.buffers, t.tile_x, t.piece])
            outbox = Outbox(self.out, staging, [t.tile_x, t.piece])
        elif t.split_k > 1:
            partial = self.shared_tensor(dtype=float32, shape=t.oriented(t.tile_x, t.tile_y))

        for job in self.feed.jobs:
            batch, x, y = self.feed.place(job)
            which = self.sum_ring.take(cursor)
            for first in range(0, t.tile_y, t.piece):
                total, (row, column) = self.piece(which, first), t.oriented(x, y + first)
                if staged:
                    outbox.send(total, self.epilogue, row, column, batch)
                elif t.split_k == 1:
                    self.store_global(self.out, self.epilogue(total, column), offsets=[batch, row, column])
                else:
                    self.store_shared(partial, total, offsets=t.oriented(0, first))
            self.sum_ring.release(which)
            if t.split_k > 1:  # such a cluster has one job
                share, left = sum_over_cluster(self, partial, t.split_k)
                row, column = t.oriented(x, y)
                self.store_global(self.out, self.epilogue(share, column + left), offsets=[batch, row, column + left])
                self.cluster.wait()
        if staged:
            outbox.close()
