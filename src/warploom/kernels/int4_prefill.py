"""W4A16 on wgmma: decoded weights are the register operand, and x stays in shared memory, where TMA puts it.

The grid is persistent, unless a cluster splits K. One piece of weights is decoded while those before it run.
"""

from __future__ import annotations

import math
from typing import Any

from warploom.dtypes import int32
from warploom.kernels.inbox import Inbox
from warploom.kernels.int4_codes import PIECE, by_token
from warploom.kernels.int4_common import Int4Kernel, Stages
from warploom.lang.products import Accumulator
from warploom.lang.values import RegisterTensor, cdiv
from warploom.pipeline import Cursor, Outbox
from warploom.quant.packing import TILE_K, TILE_N

IN_FLIGHT = 2  # products
STAGING_BYTES = 4096  # leave a warpgroup at a time
MOST_TOKENS_TO_STREAM = 64  # with more, other blocks are likely to want the same weights from L2


class Int4Prefill(Int4Kernel):
    def run(self) -> None:
        t = self.tiling
        self.token_blocks = cdiv(self.m, t.tokens)
        jobs = self.token_blocks * self.row_blocks
        self.attrs.blocks = self.clusters * t.splits
        self.attrs.cluster_blocks = t.splits
        self.attrs.min_blocks_per_sm = self.attrs.max_blocks_per_sm = t.blocks_per_sm
        # Large accumulators need the producer's registers, which move only between whole warpgroups.
        lend = t.warps in (8, 12) and t.tiles * (t.tokens // 2 + 36) > {8: 140, 12: 104}[t.warps]
        self.attrs.warps = t.warps + (4 if lend else 1)

        self.stages = Stages(self, evict="first" if t.tokens <= MOST_TOKENS_TO_STREAM else None)
        ring, first_job = self.stages.ring, self.blockIdx.x // t.splits
        own_jobs = [first_job] if t.splits > 1 else self.range(first_job, jobs, self.clusters)

        with self.warp_group(t.warps, self.attrs.warps - t.warps):
            if lend:
                self.set_registers(40 if t.warps == 8 else 32)
            with self.single_warp():
                self.stages.prefetch(self.place(first_job)[1])
                self.wait_for_previous_kernel()  # all that the consumers do follows these loads
                filling = ring.cursor()
                for job in own_jobs:
                    self.stages.load(filling, *self.place(job))
                self.allow_next_kernel()

        with self.warp_group(0, t.warps):
            if lend:
                self.set_registers(232 if t.warps == 8 else 160)
            if t.splits > 1:
                self.finish_split(self.multiply(ring.cursor(), 0), *self.place(first_job))
            else:
                with self.split_warps(4) as warpgroup:
                    self.consume(own_jobs, warpgroup)

    def place(self, job: Any) -> tuple[Any, Any]:
        """The first token and row. Neighbouring jobs take the same weights."""
        t = self.tiling
        row_block, token_block = divmod(job, self.token_blocks)
        return token_block * t.tokens, row_block * t.rows

    def consume(self, jobs: Any, warpgroup: Any) -> None:
        """Each warpgroup stores by itself, so that another can keep the tensor cores busy meanwhile."""
        t, dtype = self.tiling, self.operands.out_dtype
        rows, cursor, outbox = 4 * t.tiles * TILE_N, self.stages.ring.cursor(), None
        if self.operands.out_aligned and t.staged:
            piece = [math.gcd(STAGING_BYTES // (64 * dtype.nbytes), t.tokens), 64]
            staging = self.shared_tensor(dtype=dtype, shape=[t.warps // 4, 2, *piece])
            outbox = Outbox(self.out, staging[warpgroup], [t.tokens, rows])
        for job in jobs:
            total = self.multiply(cursor, warpgroup * 4 * t.tiles).read()
            token, row = self.place(job)
            row += warpgroup * rows
            if outbox is None:
                self.finish(total, token, row)
            else:
                outbox.send(by_token(total), self.epilogue, token, row)
        if outbox is not None:
            outbox.close()

    def finish(self, total: RegisterTensor, token: Any, row: Any) -> None:
        """A branch round each piece stops ptxas from starting on all of them at once, and spilling."""
        for first in self.static_range(0, total.shape[1], 16):
            if token + first < self.m:
                Int4Kernel.finish(self, total[:, first : min(first + 16, total.shape[1])], token + first, row)

    def multiply(self, cursor: Cursor, first_tile: Any) -> Accumulator:
        t, stages = self.tiling, self.stages
        tiles = self.num_threads // self.target.warp_size * t.tiles
        acc = self.accumulator([tiles * TILE_N, t.tokens])
        previous: int32 = 0
        for chunk in self.range(stages.first, stages.end, unroll=1):
            stage = stages.ring.take(cursor)
            codes = stages.codes(stage, 0, first_tile, tiles)
            for k in self.static_range(0, TILE_K, PIECE):
                self.gemm(codes.scaled(k), stages.piece(stage, 0, k).transpose(), acc)
                acc.wait(IN_FLIGHT)
                if k == (IN_FLIGHT - 1) * PIECE:  # now the last stage's products are complete
                    stages.ring.release(previous, when=chunk > stages.first)
            previous = stage
        acc.wait()
        if t.splits == 1:
            stages.ring.release(previous)
        return acc

    def finish_split(self, acc: Accumulator, token: Any, row: Any) -> None:
        """Each block sums a share of the tokens, in the memory that was its ring."""
        t = self.tiling
        for tiles in self.stages.x, self.stages.words, self.stages.scales:
            self.free_shared(tiles)
        inbox = Inbox(t.splits - 1, t.rows, cdiv(t.tokens, t.splits), t.splits)
        drained = self.mbarrier.alloc(counts=t.splits)
        self.sync()
        with self.single_thread():
            for peer in self.static_range(t.splits):
                self.mbarrier.arrive(self.cluster.map_shared_addr(drained, peer))
        self.mbarrier.wait(drained, 0)
        for total, first in inbox.exchange(acc.read()):
            self.finish(total, token + first, row)
