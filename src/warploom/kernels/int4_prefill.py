"""W4A16 on wgmma: decoded weights are the register operand, and x stays in shared memory, where TMA puts it.

The grid is persistent, unless a cluster splits K. One piece of weights is decoded while the piece before it runs.
"""

from __future__ import annotations

import math
from typing import Any

from warploom.dtypes import int32
from warploom.kernels.int4_codes import PIECE
from warploom.kernels.int4_common import Int4Kernel, Stages
from warploom.kernels.int4_inbox import Inbox
from warploom.lang.products import Accumulator
from warploom.lang.values import cdiv
from warploom.lang.views import SharedTensor
from warploom.pipeline import Cursor
from warploom.quant.packing import TILE_K

STAGING_LINE = 64  # bytes of each row's tokens that leave at a time
MOST_TOKENS_TO_STREAM = 64  # with more, other blocks are likely to want the same weights from L2
TOKEN_UNIT = 8  # the accumulator divides into runs of this many tokens without moving


class Int4Prefill(Int4Kernel):
    def run(self) -> None:
        t = self.tiling
        cluster = t.splits * t.peers
        self.token_blocks = cdiv(self.m, t.tokens)
        jobs = self.token_blocks * cdiv(self.n, t.rows * t.peers)
        clusters = jobs if t.splits > 1 else min(jobs, max(self.target.sms * t.blocks_per_sm // cluster, 1))
        self.attrs.blocks = clusters * cluster
        self.attrs.cluster_blocks = cluster
        self.attrs.min_blocks_per_sm = self.attrs.max_blocks_per_sm = t.blocks_per_sm
        # Large accumulators need the producer's registers, which move only between whole warpgroups.
        lend = t.warps > 4 and t.tiles * t.tokens * t.warps > 1536
        self.attrs.warps = t.warps + (4 if lend else 1)

        self.stages = Stages(self, evict="first" if t.tokens <= MOST_TOKENS_TO_STREAM else None)
        ring, first_job = self.stages.ring, self.blockIdx.x // cluster
        own_jobs = [first_job] if t.splits > 1 else self.range(first_job, jobs, clusters)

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
                ring.drain(filling)

        with self.warp_group(0, t.warps):
            if lend:
                self.set_registers(232 if t.warps == 8 else 160)
            cursor = ring.cursor()
            if t.splits > 1:
                self.finish_split(self.multiply(cursor), *self.place(first_job))
            else:
                dtype = self.operands.out_dtype
                staging = self.shared_tensor(
                    dtype=dtype, shape=[math.gcd(STAGING_LINE // dtype.nbytes, t.tokens), t.rows]
                )
                for job in own_jobs:
                    self.finish_staged(self.multiply(cursor), staging, *self.place(job))

    def place(self, job: Any) -> tuple[Any, Any]:
        """The first token and row. Neighbouring jobs take the same weights."""
        t = self.tiling
        row_block, token_block = divmod(job, self.token_blocks)
        return token_block * t.tokens, (row_block * t.peers + self.cluster.blockRank % t.peers) * t.rows

    def multiply(self, cursor: Cursor) -> Accumulator:
        t, stages = self.tiling, self.stages
        acc = self.accumulator([t.rows, t.tokens])
        previous: int32 = 0
        for chunk in self.range(stages.first, stages.end, unroll=1):
            stage = stages.ring.take(cursor)
            codes = stages.codes(stage, 0, 0, t.warps * t.tiles)
            for k in self.static_range(0, TILE_K, PIECE):
                self.gemm(codes.scaled(k), stages.piece(stage, 0, k).transpose(), acc)
                acc.wait(1)
                if k == 0:
                    stages.ring.release(previous, when=chunk > stages.first)
            previous = stage
        acc.wait()
        if t.splits == 1:
            stages.ring.release(previous)
        return acc

    def finish_staged(self, acc: Accumulator, staging: SharedTensor, token: Any, row: Any) -> None:
        """Shared memory turns the sums round, so that each thread stores 16 bytes of a token."""
        width = staging.shape[0]
        for at in self.static_range(0, self.tiling.tokens, width):
            part = self.epilogue(acc.read(slice(at, at + width)).transpose(), row)
            self.sync()
            self.store_shared(staging, part)
            self.sync()
            self.store_global(self.out, self.load_shared(staging), offsets=[token + at, row])

    def finish_split(self, acc: Accumulator, token: Any, row: Any) -> None:
        """Each block sums a share of the tokens, in the memory that was its ring."""
        t, rank = self.tiling, self.cluster.blockRank
        for tiles in self.stages.x, self.stages.words, self.stages.scales:
            self.free_shared(tiles)
        share = cdiv(t.tokens, TOKEN_UNIT * t.splits) * TOKEN_UNIT
        inbox, drained = Inbox(t.splits, t.rows, share, t.splits), self.mbarrier.alloc(counts=t.splits)
        self.sync()
        with self.single_thread():
            for peer in self.static_range(t.splits):
                self.mbarrier.arrive(self.cluster.map_shared_addr(drained, peer))
        self.mbarrier.wait(drained, 0)

        for at in self.static_range(0, t.tokens, TOKEN_UNIT):
            inbox.send(acc.read(slice(at, at + TOKEN_UNIT)), at // share, rank, token=at % share)
        owned = min(t.tokens - rank * share, share)
        if owned > 0:
            total = inbox.total(owned)
            for at in self.static_range(0, share, TOKEN_UNIT):
                if at < owned:
                    self.finish(total[:, at : at + TOKEN_UNIT], token + rank * share + at, row)
