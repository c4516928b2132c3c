"""Block-scaled FP8 products on Hopper: the dense kernel's design, with a promotion after each block of K.

wgmma sums FP8 products with few bits, so each block is multiplied alone, and then scaled into fp32 registers while
another product has the tensor cores. Scales have a ring of their own. Two spare warps fill it by cp.async, several
blocks at a time, so that they may have any strides.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from warploom.dtypes import float8_e4m3fn, float32, int32, int64, void_p
from warploom.kernels.fp8_operands import BLOCK, Fp8Operands, matrix
from warploom.lang.values import RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.layout import spatial
from warploom.layout.shared import strided
from warploom.pipeline import Epilogue, Outbox, Ring, banded_tile, sum_over_cluster
from warploom.runtime.script import Script

SCALE_STAGES = 2


@dataclass(frozen=True)
class Tiling:
    """X is the operand on wgmma's side of 64 rows, and Y the other: x and w, or with `swap` w and x."""

    consumers: int  # warpgroups
    tile_y: int
    slabs: int = 1  # of 64 rows of X, in each consumer
    blocks: int = 1  # of K in one stage
    in_flight: int = 1  # products that a consumer has started and not yet promoted
    swap: bool = False
    cluster_x: int = 1  # blocks along X, which share Y
    cluster_y: int = 1  # blocks along Y, which share X
    split_k: int = 1
    stages: int = 0
    piece: int = 0  # extent along Y of one output store
    buffers: int = 2  # for those stores, in each consumer
    defer: bool = False  # a tile leaves during the next one's main loop
    lookahead: bool = False
    evict: bool = False
    push: bool = False
    noscale: bool = False

    @property
    def tile_x(self) -> int:
        return 64 * self.slabs * self.consumers

    @property
    def tile_m(self) -> int:
        return self.tile_y if self.swap else self.tile_x

    @property
    def tile_n(self) -> int:
        return self.tile_x if self.swap else self.tile_y

    @property
    def cluster(self) -> int:
        return self.cluster_x * self.cluster_y * self.split_k

    @property
    def span(self) -> int:
        """Blocks of K in one stage of scales: enough work to hide the loading of the next."""
        return 16 if self.tile_m <= 64 else 8 if self.tile_m + self.tile_n <= 224 else 4

    @property
    def run(self) -> int:
        """Rows of w that share a scale, wherever the tile lies."""
        return 64 if self.swap else math.gcd(self.tile_y, BLOCK)

    @property
    def takes_registers(self) -> bool:
        """Whether consumers need more than their even share, and take the producers'."""
        sums = (self.slabs + self.in_flight + self.swap) * self.tile_y // 2
        return self.consumers > 1 and sums > (112 if self.consumers == 2 else 64)


class HopperFp8Gemm(Script):
    """`out[M, N] = x[M, K] @ w[N, K].T`, for aligned x and w."""

    strict = True

    def __init__(self, tiling: Tiling, operands: Fp8Operands) -> None:
        self.tiling, self.operands = tiling, operands

    def __call__(
        self, clusters: int32, band: int32, prefetch_steps: int32, early: int32, m: int32, n: int32, k: int32,
        x_ptr: void_p, x_m: int64, x_k: int64, x_scale_ptr: ~float32, x_scale_m: int64, x_scale_k: int64,
        w_ptr: void_p, w_n: int64, w_k: int64, w_scale_ptr: ~float32, w_scale_n: int64, w_scale_k: int64,
        out_ptr: void_p, out_m: int64, out_n: int64, bias_ptr: void_p,
    ) -> None:  # fmt: skip
        t, types = self.tiling, self.operands
        for size in clusters, band, m, n, k:
            self.assume(size > 0)
        self.attrs.blocks = clusters * t.cluster
        self.attrs.cluster_blocks = t.cluster
        producers = 4 if t.takes_registers else 3  # registers move between whole warpgroups
        self.attrs.warps = 4 * t.consumers + producers

        x = matrix(self, x_ptr, float8_e4m3fn, [m, k], [x_m, x_k], aligned=True)
        w = matrix(self, w_ptr, float8_e4m3fn, [n, k], [w_n, w_k], aligned=True)
        self.out = matrix(self, out_ptr, types.out_dtype, [m, n], [out_m, out_n], types.out_aligned)
        blocks = cdiv(k, BLOCK)
        x_scale = self.global_view(x_scale_ptr, shape=[m, blocks], strides=[x_scale_m, x_scale_k])
        w_scale = self.global_view(w_scale_ptr, shape=[cdiv(n, BLOCK), blocks], strides=[w_scale_n, w_scale_k])
        bias = self.global_view(bias_ptr, dtype=types.bias, shape=[n]) if types.bias else None
        self.epilogue = Epilogue(types.out_dtype, bias, types.activation)

        self.x, self.y = self.oriented(x, w)
        self.ring = Ring(t.stages, 4 * t.consumers, t.cluster_x * t.cluster_y)
        self.x_tiles = self.ring.tiles(float8_e4m3fn, [t.tile_x, t.blocks * BLOCK])
        self.y_tiles = self.ring.tiles(float8_e4m3fn, [t.tile_y, t.blocks * BLOCK])
        self.scale_ring = Ring(SCALE_STAGES, 4 * t.consumers)
        self.x_scales, self.w_scales = self.scale_stages(t.tile_m), self.scale_stages(t.tile_n // t.run)

        rank = self.cluster.blockRank
        self.rank_x, self.rank_y = rank % t.cluster_x, rank // t.cluster_x % t.cluster_y
        steps, split = cdiv(blocks, t.blocks), rank % t.split_k
        self.first_step, self.end_step = steps * split // t.split_k, steps * (split + 1) // t.split_k
        self.spans = self.range(self.first_step, self.end_step, t.span // t.blocks)
        self.band, self.early = band, early
        self.rows = cdiv(self.x.shape[0], t.tile_x * t.cluster_x)
        self.columns = cdiv(self.y.shape[0], t.tile_y * t.cluster_y)
        self.first_job = self.blockIdx.x // t.cluster
        self.jobs = self.range(self.first_job, self.rows * self.columns, clusters)

        with self.warp_group(4 * t.consumers, producers):
            if t.takes_registers:
                self.set_registers(40 if t.consumers == 2 else 32)
            with self.single_warp(2):
                self.produce(prefetch_steps)
            with self.warp_group(0, 2):
                self.fetch_scales(x_scale, w_scale)
        with self.warp_group(0, 4 * t.consumers):
            if t.takes_registers:
                self.set_registers(232 if t.consumers == 2 else 160)
            with self.split_warps(4) as consumer:
                self.consume(consumer)

    def oriented(self, first: Any, second: Any) -> tuple[Any, Any]:
        """From (M, N) order to (X, Y) order, or back."""
        return (second, first) if self.tiling.swap else (first, second)

    def scale_stages(self, count: int) -> SharedTensor:
        shape = [SCALE_STAGES, self.tiling.span, count]
        pitch = count + 8 * (count % 16 == 0)  # spreads four blocks over the banks
        return self.shared_tensor(dtype=float32, shape=shape, layout=strided(float32, shape, [shape[1] * pitch, pitch, 1]))

    def place(self, job: Any) -> tuple[Any, Any]:
        """The first rows of X and Y in this block's tile."""
        t = self.tiling
        row, column = banded_tile(job, self.rows, self.columns, self.band)
        return (row * t.cluster_x + self.rank_x) * t.tile_x, (column * t.cluster_y + self.rank_y) * t.tile_y

    def shares(self, job: Any) -> list[tuple[GlobalTensor, SharedTensor, Any, Any]]:
        """For X and for Y: the view, and the tiles, first row and multicast mask of the rows that this block loads."""
        t, (x, y) = self.tiling, self.place(job)
        sides = [(self.x, self.x_tiles, x, t.cluster_y, self.rank_y), (self.y, self.y_tiles, y, t.cluster_x, self.rank_x)]
        shares = []
        for view, tiles, first, sharers, rank in sides:
            rows = tiles.shape[1] // sharers
            mask = (1 << sharers) - 1 if sharers > 1 else None
            shares.append((view, tiles[:, rank * rows : (rank + 1) * rows], first + rank * rows, mask))
        return shares

    def produce(self, prefetch_steps: Any) -> None:
        t = self.tiling
        left: int32 = prefetch_steps
        for job in self.jobs:
            if left > 0:
                weights, tiles, first, _ = self.shares(job)[0 if t.swap else 1]
                for step in range(self.first_step, min(self.first_step + left, self.end_step)):
                    self.tma.prefetch(src=weights, like=tiles[0], offsets=[first, step * t.blocks * BLOCK])
                left -= self.end_step - self.first_step
        self.wait_for_previous_kernel()  # the consumers' stores depend on these loads, so they need no wait of their own
        if self.early > 0:
            self.allow_next_kernel()

        cursor = self.ring.cursor()
        for job in self.jobs:
            shares = self.shares(job)
            for step in range(self.first_step, self.end_step):
                for stage, full in self.ring.fill(cursor):
                    for view, share, row, mask in shares:
                        offsets = [row, step * t.blocks * BLOCK]
                        self.tma.global_to_shared(src=view, dst=share[stage], offsets=offsets, mbarrier=full, multicast_mask=mask, evict='first' if t.evict and view is (self.x if t.swap else self.y) else None)
        self.allow_next_kernel()
        self.ring.drain(cursor)

    def fetch_scales(self, x_scale: GlobalTensor, w_scale: GlobalTensor) -> None:
        t, cursor = self.tiling, self.scale_ring.cursor()
        self.wait_for_previous_kernel()
        for job in self.jobs:
            row, column = self.oriented(*self.place(job))
            for step in self.spans:
                first = step * t.blocks
                for stage in self.scale_ring.fill_by_copies(cursor):
                    for run in self.static_range(0 if t.noscale else t.tile_n // t.run):
                        self.copy_async(w_scale, self.w_scales[stage, :, run], [(column + run * t.run) // BLOCK, first])
                    # A warp takes four blocks of eight rows, which lie close together whichever axis is contiguous.
                    rows = math.gcd(t.tile_m, 64)
                    for block in self.static_range(0, 0 if t.noscale else t.span, 4):
                        for i in self.range(0, t.tile_m, rows, unroll=1):
                            piece = self.x_scales[stage, block : block + 4, i : i + rows]
                            self.copy_async(x_scale, piece.transpose(), [row + i, first + block])

    def factors(self, stage: Any, block: Any, slab: Any) -> RegisterTensor:
        """The scales of a slab's product, which broadcast over [64, runs along Y, the length of one]."""
        x_scales, w_scales = self.x_scales[stage, block], self.w_scales[stage, block]
        if self.tiling.swap:
            return self.load_shared(x_scales) * w_scales[slab].item()
        of_rows = self.load_shared(x_scales[slab * 64 : (slab + 1) * 64])
        return of_rows.reshape(64, 1, 1) * self.load_shared(w_scales).unsqueeze(1)

    def consume(self, consumer: Any) -> None:
        t = self.tiling
        self.prepare_output(consumer)
        shape = [64, 1, t.tile_y] if t.swap else [64, t.tile_y // t.run, t.run]
        totals = [self.register_tensor(dtype=float32, shape=shape, init=0) for _ in self.static_range(t.slabs)]
        products = [self.accumulator([64, t.tile_y]) for _ in self.static_range(t.in_flight)]
        parts = [(block, slab) for block in self.static_range(t.blocks) for slab in self.static_range(t.slabs)]

        def start(part: int, stage: Any) -> None:
            block, slab = parts[part]
            row, along_k = (consumer * t.slabs + slab) * 64, slice(block * BLOCK, (block + 1) * BLOCK)
            x, y = self.x_tiles[stage, row : row + 64, along_k], self.y_tiles[stage, :, along_k]
            self.gemm(x, y.transpose(), products[part % t.in_flight], accumulate=False)

        def finish(slab: int, x: Any, y: Any) -> None:
            self.write(totals[slab].reshape(64, t.tile_y), x + (consumer * t.slabs + slab) * 64, y)
            totals[slab].assign(0)

        cursor, scale_cursor = self.ring.cursor(), self.scale_ring.cursor()
        x: int32 = 0
        y: int32 = 0
        for job in self.jobs:
            upcoming = self.ring.take(cursor) if t.lookahead else 0
            for first in self.spans:
                scale_stage = self.scale_ring.take(scale_cursor)
                for step in self.range(first, min(first + t.span // t.blocks, self.end_step), unroll=1):
                    stage = upcoming if t.lookahead else self.ring.take(cursor)
                    for part in self.static_range(t.in_flight - 1):
                        start(part, stage)
                    for part, (block, slab) in enumerate(parts):
                        later = len(parts) - 1 - part
                        if later >= t.in_flight - 1:
                            start(part + t.in_flight - 1, stage)
                        if t.defer and block == 0 and step == self.first_step and job > self.first_job:
                            finish(slab, x, y)
                        if not later and step + 1 == self.end_step:
                            x, y = self.place(job)  # its divisions are slow
                        factors = self.factors(scale_stage, (step - first) * t.blocks + block, consumer * t.slabs + slab)
                        if t.lookahead and not later and step + 1 < self.end_step:
                            upcoming = self.ring.take(cursor)
                        self.gemm_wait(min(later, t.in_flight - 1))
                        if not later:
                            self.ring.release(stage)
                        product = products[part % t.in_flight].read().reshape(*shape)
                        self.fma(product, factors, totals[slab], out=totals[slab])
                self.scale_ring.release(scale_stage)
            if not t.defer:
                for slab in self.static_range(t.slabs):
                    finish(slab, x, y)
        if t.defer:
            for slab in self.static_range(t.slabs):
                finish(slab, x, y)
        if self.outbox is not None:
            self.outbox.close()

    def prepare_output(self, consumer: Any) -> None:
        t, types = self.tiling, self.operands
        shape, self.outbox = self.oriented(64, t.tile_y), None
        if t.push:
            self.owners = min(t.split_k, t.tile_y // 8)
            width = t.tile_y // self.owners
            shape, pitch = [t.consumers, t.split_k, 64, width], width + 8 * (width % 16 == 0)
            layout = strided(float32, shape, [t.split_k * 64 * pitch, 64 * pitch, pitch, 1])
            self.parts = self.shared_tensor(dtype=float32, shape=shape, layout=layout)[consumer]
            self.delivered = self.mbarrier.alloc(counts=[1] * t.consumers)[consumer]
        elif t.split_k > 1:
            self.partial = self.shared_tensor(dtype=float32, shape=[t.consumers, *shape])[consumer]
        elif types.out_aligned:
            staging = self.shared_tensor(dtype=types.out_dtype, shape=[t.consumers, t.buffers, *self.oriented(64, t.piece)])
            self.outbox = Outbox(self.out, staging[consumer], shape)

    def write(self, sums: RegisterTensor, x: Any, y: Any) -> None:
        t, (row, column) = self.tiling, self.oriented(x, y)
        total = sums.transpose() if t.swap else sums
        if self.outbox is not None:
            self.outbox.put(self.epilogue(total, column), row, column)
            self.outbox.send_rest()
        elif t.split_k == 1:
            self.store_global(self.out, self.epilogue(total, column), offsets=[row, column])
        elif t.push:
            rank, width = self.cluster.blockRank, t.tile_y // self.owners
            for owner in self.static_range(self.owners):
                theirs = self.cluster.map_shared_addr(self.parts, owner)
                self.store_shared(theirs[rank], sums[:, owner * width : (owner + 1) * width], mbarrier=self.delivered)
            if rank < self.owners:
                with self.single_thread():
                    self.mbarrier.arrive_and_expect_tx(self.delivered, t.split_k * 64 * width * 4)
                self.mbarrier.wait(self.delivered, 0)
                layout = spatial(4, 1).local(1, width // 8).local(2, 1).spatial(8, 4).local(1, 2)
                parts = [self.load_shared(self.parts[source], layout=layout) for source in self.static_range(t.split_k)]
                share = sum(parts[1:], parts[0])
                row, column = self.oriented(x, y + rank * width)
                self.store_global(self.out, self.epilogue(share.transpose() if t.swap else share, column), offsets=[row, column])
        else:
            self.store_shared(self.partial, total)
            share, first = sum_over_cluster(self, self.partial, t.split_k)
            self.store_global(self.out, self.epilogue(share, column + first), offsets=[row, column + first])
            self.cluster.wait()
