"""Block-scaled FP8 products on Hopper: the dense kernel's design, with a promotion after each block of K.

wgmma sums FP8 products with few bits, so each block is multiplied alone, and then scaled into fp32 registers while
another product has the tensor cores. Scales ride the operands' ring.
"""

from __future__ import annotations

import math
from typing import Any

from warploom.dtypes import float8_e4m3fn, float32, int32, int64, void_p
from warploom.kernels.fp8_operands import Fp8Operands, matrix
from warploom.kernels.hopper_roles import Results, producer_warps, run_roles
from warploom.kernels.persistent import SLAB, Feed, Tiling
from warploom.lang.values import RegisterTensor, cdiv
from warploom.layout import row_major
from warploom.pipeline import Epilogue, Ring
from warploom.quant.fp8 import BLOCK
from warploom.runtime.script import Script


class HopperFp8Gemm(Script):
    """`out[M, N] = x[M, K] @ w[N, K].T`, for aligned x and w. A tile touches at most two of w's blocks of rows."""

    strict = True

    def __init__(self, tiling: Tiling, operands: Fp8Operands) -> None:
        self.tiling, self.operands = tiling, operands
        self.tile_m, self.tile_n = tiling.oriented(tiling.tile_x, tiling.tile_y)
        self.blocks = tiling.depth // BLOCK  # of K in one stage

    def __call__(
        self, clusters: int32, band: int32, prefetch_steps: int32, m: int32, n: int32, k: int32,
        x_ptr: void_p, x_m: int64, x_k: int64, x_scale_ptr: ~float32, x_scale_m: int64, x_scale_k: int64,
        w_ptr: void_p, w_n: int64, w_k: int64, w_scale_ptr: ~float32, w_scale_n: int64, w_scale_k: int64,
        out_ptr: void_p, out_m: int64, out_n: int64, bias_ptr: void_p,
    ) -> None:  # fmt: skip
        t, types = self.tiling, self.operands
        for size in clusters, band, m, n, k:
            self.assume(size > 0)
        self.attrs.blocks, self.attrs.cluster_blocks = clusters * t.cluster, t.cluster
        self.attrs.warps = 4 * t.consumers + producer_warps(t)

        x = matrix(self, x_ptr, float8_e4m3fn, [m, k], [x_m, x_k], aligned=True)
        w = matrix(self, w_ptr, float8_e4m3fn, [n, k], [w_n, w_k], aligned=True)
        self.out = matrix(self, out_ptr, types.out_dtype, [m, n], [out_m, out_n], types.out_aligned)
        if types.x_scale_aligned:
            self.assume(x_scale_k % 4 == 0)
        blocks, along_m = cdiv(k, BLOCK), 1 if types.x_scale_aligned else x_scale_m
        self.x_scale = self.global_view(x_scale_ptr, shape=[blocks, m], strides=[x_scale_k, along_m])
        self.w_scale = self.global_view(w_scale_ptr, shape=[blocks, cdiv(n, BLOCK)], strides=[w_scale_k, w_scale_n])
        bias = self.global_view(bias_ptr, dtype=types.bias, shape=[n]) if types.bias else None
        self.epilogue = Epilogue(types.out_dtype, bias, types.activation)

        copiers = 1 if types.x_scale_aligned else self.target.warp_size
        self.ring = Ring(t.stages, 4 * t.consumers, t.peers, copiers)
        self.feed, self.prefetch_steps = Feed(t, self.ring, x, w, 1, clusters, band), prefetch_steps
        if types.x_scale_aligned:
            self.x_scales = self.ring.table(float32, [self.blocks, self.tile_m])
        else:
            self.x_scales = self.copied_scales(self.tile_m)
        self.w_scales = self.copied_scales(1 if BLOCK % self.tile_n == 0 else 2)
        run_roles(self, t, self.produce, self.consume)

    def copied_scales(self, count: int) -> Any:
        shape = [self.tiling.stages, self.blocks, count]
        return self.shared_tensor(dtype=float32, shape=shape, layout=row_major(float32, shape))

    def produce(self) -> None:
        for stage, step, row, column in self.feed.load(self.prefetch_steps):
            block, full = step * self.blocks, self.ring.full[stage]
            if self.operands.x_scale_aligned:
                with self.single_thread():
                    self.tma.global_to_shared(
                        src=self.x_scale, dst=self.x_scales[stage], offsets=[block, row], mbarrier=full
                    )
                    self.copy_async(self.w_scale, self.w_scales[stage], [block, column // BLOCK])
                    self.mbarrier.arrive_after_copies(full)
            else:
                rows = math.gcd(self.tile_m, 32)  # at a time: this warp has few registers
                for first in self.range(0, self.tile_m, rows, unroll=1):
                    self.copy_async(self.x_scale, self.x_scales[stage, :, first : first + rows], [block, row + first])
                self.copy_async(self.w_scale, self.w_scales[stage], [block, column // BLOCK])
                self.mbarrier.arrive_after_copies(full)

    def factors(self, stage: Any, block: int, row: Any, column: Any) -> RegisterTensor:
        """The scales of a slab from that row of the tile's X on. They broadcast over `self.shape`."""
        x_scales, w_scales = self.x_scales[stage, block], self.w_scales[stage, block]
        several = w_scales.shape[0] > 1
        if self.tiling.swap:
            return self.load_shared(x_scales) * w_scales[(column % BLOCK + row) // BLOCK if several else 0].item()
        of_rows = self.load_shared(x_scales[row : row + SLAB]).reshape(SLAB, 1, 1)
        if not several:
            return of_rows * w_scales[0].item()
        _, runs, run = self.shape
        second = column % BLOCK + self.arange(runs).unsqueeze(1) * run >= BLOCK
        return of_rows * self.where(second, w_scales[1].item(), w_scales[0].item())

    def consume(self, consumer: Any) -> None:
        t, feed, ring = self.tiling, self.feed, self.ring
        results = Results(t, self.out, self.operands.out_aligned, self.epilogue, consumer)
        run = t.tile_y if t.swap else math.gcd(t.tile_y, BLOCK)  # columns that share w's scale wherever a tile lies
        self.shape = [SLAB, t.tile_y // run, run]
        totals = [self.register_tensor(dtype=float32, shape=self.shape, init=0) for _ in self.static_range(t.slabs)]
        # With several blocks in a stage, one is multiplied while the one before it is promoted.
        products = [self.accumulator([SLAB, t.tile_y]) for _ in self.static_range(min(self.blocks, 2))]
        ahead = len(products) - 1
        rows = [(consumer * t.slabs + slab) * SLAB for slab in self.static_range(t.slabs)]
        parts = [(block, slab) for block in self.static_range(self.blocks) for slab in self.static_range(t.slabs)]

        def start(part: int, stage: Any) -> None:
            block, slab = parts[part]
            along_k = slice(block * BLOCK, (block + 1) * BLOCK)
            x, y = feed.x_tiles[stage, rows[slab] : rows[slab] + SLAB, along_k], feed.y_tiles[stage, :, along_k]
            self.gemm(x, y.transpose(), products[part % len(products)], accumulate=False)

        cursor = ring.cursor()
        for job in feed.jobs:
            _, x, y = feed.place(job)
            _, column = t.oriented(x, y)
            stage = ring.take(cursor)
            factors = self.factors(stage, 0, rows[0], column)
            for step in self.range(feed.first_step, feed.end_step, unroll=1):
                for part in self.static_range(ahead):
                    start(part, stage)
                for part, (_, slab) in enumerate(parts):
                    last, current = part + 1 == len(parts), stage
                    if part + ahead < len(parts):
                        start(part + ahead, stage)
                    # The wait for the next product's stage, and the reading of its scales, hide under this product.
                    if last and step + 1 < feed.end_step:
                        stage = ring.take(cursor)
                    next_block, next_slab = parts[(part + 1) % len(parts)]
                    upcoming = self.factors(stage, next_block, rows[next_slab], column)
                    self.gemm_wait(0 if last else ahead)
                    if last:
                        ring.release(current)
                    product = products[part % len(products)].read().reshape(*self.shape)
                    self.fma(product, factors, totals[slab], out=totals[slab])
                    factors = upcoming
            for total, row in zip(totals, rows, strict=True):
                results.put(total.reshape(SLAB, t.tile_y), 0, x + row, y)
                total.assign(0)
        results.close()
