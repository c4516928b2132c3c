"""Dense products on Hopper: a persistent grid in which one warp loads by TMA and one to three warpgroups multiply.

wgmma has a side of 64 rows, called X here, and a side of any multiple of 8, called Y. Usually X is `a`; with `swap` it
is `b`, so that a small or ragged M costs no padding. The blocks of a cluster either share an operand by multicast, or
divide K and add their parts in a fixed order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from warploom.dtypes import DataType, float32, int32, int64, void_p
from warploom.lang.values import cdiv
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.pipeline import Epilogue, Outbox, Ring, banded_tile, sum_over_cluster
from warploom.runtime.script import Script


@dataclass(frozen=True)
class Tiling:
    consumers: int  # warpgroups, each with 64 rows of X
    tile_y: int
    depth: int  # of K in one stage
    stages: int
    swap: bool = False
    cluster_x: int = 1  # blocks along X, which share Y
    cluster_y: int = 1  # blocks along Y, which share X
    split_k: int = 1
    piece: int = 32  # extent along Y of one output store
    buffers: int = 2  # for those stores, in each consumer
    defer: bool = False  # a tile leaves during the next one's main loop

    @property
    def tile_x(self) -> int:
        return 64 * self.consumers

    @property
    def cluster(self) -> int:
        return self.cluster_x * self.cluster_y * self.split_k


@dataclass(frozen=True)
class Operands:
    dtype: DataType
    out_dtype: DataType
    a_along_k: bool = True  # K is the contiguous axis
    b_along_k: bool = True
    out_aligned: bool = True  # TMA can store it
    bias: DataType | None = None
    activation: str | None = None


class HopperGemm(Script):
    """`out[batch, M, N] = a[batch, M, K] @ b[batch, N, K].T`. An operand with one batch serves all."""

    strict = True

    def __init__(self, tiling: Tiling, operands: Operands) -> None:
        self.tiling, self.operands = tiling, operands

    def __call__(
        self, clusters: int32, band: int32, prefetch_steps: int32, batches: int32, m: int32, n: int32, k: int32,
        a_ptr: void_p, a_batches: int32, a_batch_stride: int64, a_stride: int64,
        b_ptr: void_p, b_batches: int32, b_batch_stride: int64, b_stride: int64,
        out_ptr: void_p, out_batch_stride: int64, out_row_stride: int64, out_column_stride: int64,
        bias_ptr: void_p,
    ) -> None:  # fmt: skip
        t, types = self.tiling, self.operands
        for size in clusters, band, batches, m, n, k:
            self.assume(size > 0)
        self.attrs.blocks = clusters * t.cluster
        self.attrs.cluster_blocks = t.cluster
        # Registers move between whole warpgroups, so with several consumers the producer brings three idle warps.
        self.attrs.warps = 4 * t.consumers + (4 if t.consumers > 1 else 1)

        a = self.operand(a_ptr, [a_batches, m, k], a_batch_stride, a_stride, types.a_along_k)
        b = self.operand(b_ptr, [b_batches, n, k], b_batch_stride, b_stride, types.b_along_k)
        if types.out_aligned:
            self.assume(out_batch_stride % (16 // types.out_dtype.nbytes) == 0)
            self.assume(out_row_stride % (16 // types.out_dtype.nbytes) == 0)
        out_strides = [out_batch_stride, out_row_stride, 1 if types.out_aligned else out_column_stride]
        self.out = self.global_view(out_ptr, dtype=types.out_dtype, shape=[batches, m, n], strides=out_strides)
        bias = self.global_view(bias_ptr, dtype=types.bias, shape=[n]) if types.bias else None
        self.epilogue = Epilogue(types.out_dtype, bias, types.activation)

        self.x, self.y = self.oriented(a, b)
        self.ring = Ring(t.stages, 4 * t.consumers, t.cluster_x * t.cluster_y)
        x_along_k, y_along_k = self.oriented(types.a_along_k, types.b_along_k)
        self.x_tiles, self.y_tiles = self.stages(t.tile_x, x_along_k), self.stages(t.tile_y, y_along_k)

        rank = self.cluster.blockRank
        self.rank_x, self.rank_y = rank % t.cluster_x, rank // t.cluster_x % t.cluster_y
        steps, split = cdiv(k, t.depth), rank % t.split_k
        self.first_step, self.end_step = steps * split // t.split_k, steps * (split + 1) // t.split_k
        self.band = band
        self.rows = cdiv(self.x.shape[1], t.tile_x * t.cluster_x)
        self.columns = cdiv(self.y.shape[1], t.tile_y * t.cluster_y)
        self.first_job = self.blockIdx.x // t.cluster
        self.jobs = self.range(self.first_job, batches * self.rows * self.columns, clusters)

        with self.warp_group(4 * t.consumers, self.attrs.warps - 4 * t.consumers):
            if t.consumers > 1:
                self.set_registers(40 if t.consumers == 2 else 32)
            with self.single_warp():
                self.produce(prefetch_steps)
        with self.warp_group(0, 4 * t.consumers):
            if t.consumers > 1:
                self.set_registers(232 if t.consumers == 2 else 160)
            with self.split_warps(4) as consumer:
                self.consume(consumer)

    def oriented(self, first: Any, second: Any) -> tuple[Any, Any]:
        """From (M, N) order to (X, Y) order, or back."""
        return (second, first) if self.tiling.swap else (first, second)

    def operand(self, pointer: Any, shape: list[Any], batch_stride: Any, stride: Any, along_k: bool) -> GlobalTensor:
        self.assume(batch_stride % 8 == 0)
        self.assume(stride % 8 == 0)
        strides = [batch_stride, stride, 1] if along_k else [batch_stride, 1, stride]
        return self.global_view(pointer, dtype=self.operands.dtype, shape=shape, strides=strides)

    def stages(self, rows: int, along_k: bool) -> SharedTensor:
        """Tiles of [rows, depth], laid out as their operand is."""
        if along_k:
            return self.ring.tiles(self.operands.dtype, [rows, self.tiling.depth])
        return self.ring.tiles(self.operands.dtype, [self.tiling.depth, rows]).transpose()

    def place(self, job: Any) -> tuple[Any, Any, Any]:
        """The batch, and the first rows of X and Y, of this block's tile."""
        t = self.tiling
        batch, index = divmod(job, self.rows * self.columns)
        row, column = banded_tile(index, self.rows, self.columns, self.band)
        return batch, (row * t.cluster_x + self.rank_x) * t.tile_x, (column * t.cluster_y + self.rank_y) * t.tile_y

    def shares(self, job: Any) -> list[tuple[GlobalTensor, SharedTensor, list[Any], Any]]:
        """For X and for Y: the view, and the tiles, offsets and multicast mask of the rows that this block loads."""
        t, (batch, x, y) = self.tiling, self.place(job)
        sides = [
            (self.x, self.x_tiles, x, t.cluster_y, self.rank_y),
            (self.y, self.y_tiles, y, t.cluster_x, self.rank_x),
        ]
        shares = []
        for view, tiles, first, sharers, rank in sides:
            rows = tiles.shape[1] // sharers
            offsets = [min(batch, view.shape[0] - 1), first + rank * rows]
            mask = (1 << sharers) - 1 if sharers > 1 else None
            shares.append((view, tiles[:, rank * rows : (rank + 1) * rows], offsets, mask))
        return shares

    def produce(self, prefetch_steps: Any) -> None:
        t = self.tiling
        weights, tiles, offsets, _ = self.shares(self.first_job)[0 if t.swap else 1]
        for step in range(self.first_step, min(self.first_step + prefetch_steps, self.end_step)):
            self.tma.prefetch(src=weights, like=tiles[0], offsets=[*offsets, step * t.depth])
        self.wait_for_previous_kernel()  # the consumers' stores depend on these loads, so they need no wait of their own

        cursor = self.ring.cursor()
        for job in self.jobs:
            shares = self.shares(job)
            for step in range(self.first_step, self.end_step):
                for stage, full in self.ring.fill(cursor):
                    for view, share, at, mask in shares:
                        self.tma.global_to_shared(
                            src=view,
                            dst=share[stage],
                            offsets=[*at, step * t.depth],
                            mbarrier=full,
                            multicast_mask=mask,
                        )
        self.allow_next_kernel()
        self.ring.drain(cursor)

    def consume(self, consumer: Any) -> None:
        t, types = self.tiling, self.operands
        shape = self.oriented(64, t.tile_y)
        staged = types.out_aligned and t.split_k == 1
        if staged:
            piece = self.oriented(64, t.piece)
            staging = self.shared_tensor(dtype=types.out_dtype, shape=[t.consumers, t.buffers, *piece])
            outbox = Outbox(self.out, staging[consumer], shape)
        elif t.split_k > 1:
            partial = self.shared_tensor(dtype=float32, shape=[t.consumers, *shape])[consumer]

        acc, cursor = self.accumulator([64, t.tile_y]), self.ring.cursor()
        for job in self.jobs:
            previous: int32 = 0
            for step in range(self.first_step, self.end_step):
                stage = self.ring.take(cursor)
                rows = self.x_tiles[stage, consumer * 64 : (consumer + 1) * 64]
                self.gemm(rows, self.y_tiles[stage].transpose(), acc, accumulate=step > self.first_step)
                acc.wait(1)  # this step stays in flight while the next is issued
                if step > self.first_step:
                    self.ring.release(previous)
                previous = stage
                if t.defer:
                    outbox.send_next()
            acc.wait()
            self.ring.release(previous)

            batch, x, y = self.place(job)
            row, column = self.oriented(x + consumer * 64, y)
            if t.defer:
                outbox.send_rest()
            total = acc.read().transpose() if t.swap else acc.read()
            if staged:
                outbox.put(self.epilogue(total, column), row, column, batch)
                if not t.defer:
                    outbox.send_rest()
            elif t.split_k == 1:
                self.store_global(self.out, self.epilogue(total, column), offsets=[batch, row, column])
            else:
                self.store_shared(partial, total)
                share, first = sum_over_cluster(self, partial, t.split_k)
                self.store_global(self.out, self.epilogue(share, column + first), offsets=[batch, row, column + first])
                self.cluster.wait()
        if staged:
            outbox.close()
