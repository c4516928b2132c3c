"""AITER's `flatmm_a8w8_blockscale`: a block-scaled FP8 product whose weights are stored in the matrix cores' order.

They go from global memory straight to the registers of the one warp that needs them. Only x passes through shared
memory.
"""

from __future__ import annotations

from typing import Any

from warploom.dtypes import DataType, float16, float32, int32, void_p
from warploom.lang.values import RegisterTensor, cdiv
from warploom.pipeline.loop import Load, pipelined
from warploom.quant.fp8 import BLOCK
from warploom.runtime.script import Script

PATCH = 16  # the weights are a row-major grid of row-major patches, each this many values square


class Flatmm(Script):
    """`out[M, N] = x[M, K] @ w[N, K].T` in fp16, with scales `[K / 128, M]` and `[K / 128, N / 128]`."""

    strict = True

    def __init__(self, dtype: DataType, tile_m: int, tile_n: int) -> None:
        self.dtype, self.tile_m, self.tile_n = dtype, tile_m, tile_n

    def __call__(
        self, m: int32, n: int32, k: int32,
        x_ptr: void_p, w_ptr: void_p, x_scale_ptr: ~float32, w_scale_ptr: ~float32, out_ptr: ~float16,
    ) -> None:  # fmt: skip
        for size in m, n, k:
            self.assume(size > 0)
        self.assume(n % BLOCK == 0)
        self.assume(k % BLOCK == 0)
        rows, blocks = cdiv(m, self.tile_m), k // BLOCK
        self.attrs.blocks = rows * (n // self.tile_n)
        self.attrs.warps = 4

        x = self.global_view(x_ptr, dtype=self.dtype, shape=[m, k])
        w = self.global_view(w_ptr, dtype=self.dtype, shape=[n // PATCH, k // PATCH, PATCH, PATCH])
        x_scale = self.global_view(x_scale_ptr, shape=[blocks, m])
        w_scale = self.global_view(w_scale_ptr, shape=[blocks, n // BLOCK])
        out = self.global_view(out_ptr, shape=[m, n])
        row, column = self.blockIdx.x % rows * self.tile_m, self.blockIdx.x // rows * self.tile_n

        def weights(block: Any) -> RegisterTensor:
            offsets = [column // PATCH, block * (BLOCK // PATCH), 0, 0]
            shape = [self.tile_n // PATCH, PATCH, BLOCK // PATCH, PATCH]
            return self.load_global(w, offsets=offsets, shape=shape, dims=[0, 2, 1, 3]).reshape(self.tile_n, BLOCK)

        total = self.register_tensor(dtype=float32, shape=[self.tile_m, self.tile_n], init=0)
        product = self.register_tensor(dtype=float32, shape=total.shape)
        self.wait_for_previous_kernel()
        block, upcoming = 0, weights(0)
        for (x_tile,) in pipelined(blocks, Load(x, [self.tile_m, BLOCK], lambda step: [row, step * BLOCK])):
            scales = self.load_global(x_scale, offsets=[block, row], shape=[self.tile_m, 1], dims=[1, 0])
            scales = scales * w_scale[block, column // BLOCK].item()
            block += 1
            current, upcoming = upcoming, weights(block)
            self.gemm(x_tile, current.transpose(), product, accumulate=False, policy="column")
            self.fma(product, scales, total, out=total)
        self.store_global(out, total.to(float16), offsets=[row, column])
