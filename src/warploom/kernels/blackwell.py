"""Dense products on Blackwell: a persistent grid in which one warp loads, one multiplies and four store.

The sum lives in tensor memory, which holds two, so a tile leaves while the next is summed. tcgen05 has a side of 128
rows, called X here, and a narrow or wide one, called Y. Usually X is `a`; with `swap` it is `b`, so that a small M
costs no padding. The blocks of a cluster either share Y by multicast, or divide K and add their parts in a fixed order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from warploom.dtypes import float32, int32, int64, void_p
from warploom.kernels.hopper import Operands
from warploom.lang.values import RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.pipeline import Epilogue, Outbox, Ring, banded_tile, sum_over_cluster
from warploom.runtime.script import Script

TILE_X, DEPTH = 128, 64
PIECE = 32  # columns of tensor memory that leave together
STORING_WARPS = 4  # each reaches a quarter of the rows
BUFFERS = 2  # for sums, and for pieces on their way out
BAND = 16


@dataclass(frozen=True)
class Tiling:
    tile_y: int
    stages: int
    swap: bool = False
    peers: int = 1  # blocks along X, which share Y
    split_k: int = 1

    @property
    def cluster(self) -> int:
        return self.peers * self.split_k


class BlackwellGemm(Script):
    """`out[batch, M, N] = a[batch, M, K] @ b[batch, N, K].T`. An operand with one batch serves all."""

    strict = True

    def __init__(self, tiling: Tiling, operands: Operands) -> None:
        self.tiling, self.operands = tiling, operands

    def __call__(
        self, clusters: int32, batches: int32, m: int32, n: int32, k: int32,
        a_ptr: void_p, a_batches: int32, a_batch_stride: int64, a_stride: int64,
        b_ptr: void_p, b_batches: int32, b_batch_stride: int64, b_stride: int64,
        out_ptr: void_p, out_batch_stride: int64, out_row_stride: int64, out_column_stride: int64,
        bias_ptr: void_p,
    ) -> None:  # fmt: skip
        t, types = self.tiling, self.operands
        for size in clusters, batches, m, n, k:
            self.assume(size > 0)
        self.attrs.blocks, self.attrs.cluster_blocks = clusters * t.cluster, t.cluster
        self.attrs.warps = STORING_WARPS + 2

        a = self.operand(a_ptr, [a_batches, m, k], a_batch_stride, a_stride, types.a_along_k)
        b = self.operand(b_ptr, [b_batches, n, k], b_batch_stride, b_stride, types.b_along_k)
        for stride in (out_batch_stride, out_row_stride) if types.out_aligned else ():
            self.assume(stride % (16 // types.out_dtype.nbytes) == 0)
        out_strides = [out_batch_stride, out_row_stride, 1 if types.out_aligned else out_column_stride]
        self.out = self.global_view(out_ptr, dtype=types.out_dtype, shape=[batches, m, n], strides=out_strides)
        bias = self.global_view(bias_ptr, dtype=types.bias, shape=[n]) if types.bias else None
        self.epilogue = Epilogue(types.out_dtype, bias, types.activation)

        self.x, self.y = self.oriented(a, b)
        self.tile_ring, self.sum_ring = Ring(t.stages, 1, t.peers), Ring(BUFFERS, STORING_WARPS)
        self.x_tiles, self.y_tiles = self.stages(self.x, TILE_X), self.stages(self.y, t.tile_y)
        self.sums = self.tcgen05.alloc(float32, [BUFFERS, TILE_X, t.tile_y])
        self.tcgen05.relinquish_alloc_permit()

        self.peer, split = self.cluster.blockRank % t.peers, self.cluster.blockRank % t.split_k
        self.first_step = cdiv(k, DEPTH) * split // t.split_k
        self.steps = self.range(self.first_step, cdiv(k, DEPTH) * (split + 1) // t.split_k)
        self.rows, self.columns = cdiv(self.x.shape[1], TILE_X * t.peers), cdiv(self.y.shape[1], t.tile_y)
        self.jobs = self.range(self.blockIdx.x // t.cluster, batches * self.rows * self.columns, clusters)

        with self.single_warp(STORING_WARPS):
            self.load()
        with self.single_warp(STORING_WARPS + 1):
            self.multiply()
        with self.warp_group(0, STORING_WARPS):
            self.store()
            self.sync()
            self.tcgen05.dealloc(self.sums)

    def oriented(self, first: Any, second: Any) -> tuple[Any, Any]:
        """From (M, N) order to (X, Y) order, or back."""
        return (second, first) if self.tiling.swap else (first, second)

    def operand(self, pointer: Any, shape: list[Any], batch_stride: Any, stride: Any, along_k: bool) -> GlobalTensor:
        self.assume(batch_stride % 8 == 0)
        self.assume(stride % 8 == 0)
        strides = [batch_stride, stride, 1] if along_k else [batch_stride, 1, stride]
        return self.global_view(pointer, dtype=self.operands.dtype, shape=shape, strides=strides)

    def stages(self, view: GlobalTensor, rows: int) -> SharedTensor:
        """Tiles of [rows, DEPTH], laid out as their operand is."""
        if view.contiguous_axis == 2:
            return self.tile_ring.tiles(view.dtype, [rows, DEPTH])
        return self.tile_ring.tiles(view.dtype, [DEPTH, rows]).transpose()

    def place(self, job: Any) -> tuple[Any, Any, Any]:
        """The batch, and the first rows of X and Y, of this block's tile."""
        t = self.tiling
        batch, index = divmod(job, self.rows * self.columns)
        row, column = banded_tile(index, self.rows, self.columns, BAND // t.peers)
        return batch, (row * t.peers + self.peer) * TILE_X, column * t.tile_y

    def load(self) -> None:
        t, cursor = self.tiling, self.tile_ring.cursor()
        share, mask = t.tile_y // t.peers, (1 << t.peers) - 1 if t.peers > 1 else None
        own_y_tiles = self.y_tiles[:, self.peer * share : (self.peer + 1) * share]
        self.wait_for_previous_kernel()  # the stores depend on these loads, so they need no wait of their own
        for job in self.jobs:
            batch, x, y = self.place(job)
            sides = (self.x, self.x_tiles, x, None), (self.y, own_y_tiles, y + self.peer * share, mask)
            for step in self.steps:
                for stage, full in self.tile_ring.fill(cursor):
                    for view, tiles, row, to in sides:
                        at = [min(batch, view.shape[0] - 1), row, step * DEPTH]
                        self.tma.global_to_shared(
                            src=view, dst=tiles[stage], offsets=at, mbarrier=full, multicast_mask=to
                        )
        self.allow_next_kernel()
        self.tile_ring.drain(cursor)

    def multiply(self) -> None:
        """This warp never waits for a product: the tensor cores themselves pass stages and sums on."""
        tile_cursor, sum_cursor = self.tile_ring.cursor(), self.sum_ring.cursor()
        for _ in self.jobs:
            for buffer in self.sum_ring.fill_by_products(sum_cursor):
                for step in self.steps:
                    stage = self.tile_ring.take(tile_cursor)
                    x, y = self.x_tiles[stage], self.y_tiles[stage].transpose()
                    self.tcgen05.mma(x, y, self.sums[buffer], enable_input_d=step > self.first_step)
                    self.tile_ring.release_after_products(stage)

    def piece(self, buffer: Any, first: Any) -> RegisterTensor:
        """Part of a sum, from that place along Y, with the output's axes."""
        total = self.tcgen05.load(self.sums[buffer, :, first : first + math.gcd(PIECE, self.tiling.tile_y)])
        return total.transpose() if self.tiling.swap else total

    def store(self) -> None:
        t, cursor = self.tiling, self.sum_ring.cursor()
        # A thread holds a row of X. With the swap that is a column of the output, so a warp's stores are contiguous.
        staged = self.operands.out_aligned and not t.swap and t.split_k == 1
        if staged:
            staging = self.shared_tensor(dtype=self.out.dtype, shape=[BUFFERS, TILE_X, PIECE])
            outbox = Outbox(self.out, staging, [TILE_X, PIECE])
        elif t.split_k > 1:
            partial = self.shared_tensor(dtype=float32, shape=self.oriented(TILE_X, t.tile_y))

        for job in self.jobs:
            batch, x, y = self.place(job)
            buffer = self.sum_ring.take(cursor)
            for first in range(0, t.tile_y, PIECE):
                total, (row, column) = self.piece(buffer, first), self.oriented(x, y + first)
                if staged:
                    outbox.put(self.epilogue(total, column), row, column, batch)
                    outbox.send_rest()
                elif t.split_k == 1:
                    self.store_global(self.out, self.epilogue(total, column), offsets=[batch, row, column])
                else:
                    self.store_shared(partial, total, offsets=self.oriented(0, first))
            self.sum_ring.release(buffer)
            if t.split_k > 1:  # such a cluster has one job
                share, left = sum_over_cluster(self, partial, t.split_k)
                row, column = self.oriented(x, y)
                self.store_global(self.out, self.epilogue(share, column + left), offsets=[batch, row, column + left])
                self.cluster.wait()
        if staged:
            outbox.close()
