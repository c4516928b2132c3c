"""AITER's `flatmm_a8w8_blockscale`: a block-scaled FP8 product whose weights are stored in the matrix cores' order.

They go from global memory straight to the registers of the one warp that needs them. Only x passes through shared
memory.
"""

from __future__ import annotations

from warploom.dtypes import float32
from warploom.gemm.problem import Operand
from warploom.lang.values import Int, RegisterTensor
from warploom.lang.views import GlobalTensor
from warploom.pipeline import Load, Tiles, pipelined
from warploom.quant.fp8 import BLOCK
from warploom.runtime.script import Script

PATCH = 16  # the weights are a row-major grid of row-major patches, each this many values square
TILE_N = 64


class Flatmm(Script):
    """`out[M, N] = x[M, K] @ w[N, K].T`, with scales `[K / 128, M]` and `[K / 128, N / 128]`."""

    strict = True

    def __init__(self, tile_m: int) -> None:
        self.tile_m = tile_m

    def __call__(self, x: Operand, w: Operand, out: GlobalTensor) -> None:
        assert x.scales is not None and w.scales is not None
        n, k = out.shape[1], x.values.shape[1]
        job = Tiles(out.shape, (self.tile_m, TILE_N), k // BLOCK, swap=True).first()
        self.attrs.warps, self.attrs.tensor_memory = 4, False
        patches = self.global_view(w.values.pointer, shape=[n // PATCH, k // PATCH, PATCH, PATCH])

        def weights(block: Int) -> RegisterTensor:
            offsets = [job.column // PATCH, block * (BLOCK // PATCH), 0, 0]
            shape = [TILE_N // PATCH, PATCH, BLOCK // PATCH, PATCH]
            return self.load_global(patches, offsets=offsets, shape=shape, dims=[0, 2, 1, 3]).reshape(TILE_N, BLOCK)

        total = self.register_tensor(dtype=float32, shape=[self.tile_m, TILE_N], init=0)
        product = self.register_tensor(dtype=float32, shape=total.shape)
        self.wait_for_previous_kernel()
        upcoming, rows = weights(0), Load(x.values, [self.tile_m, BLOCK], lambda step: [job.row, step * BLOCK])
        for block, (x_tile,) in enumerate(pipelined(job.end, rows)):
            scales = self.load_global(x.scales, offsets=[block, job.row], shape=[self.tile_m, 1], dims=[1, 0])
            scales = scales * w.scales[block, job.column // BLOCK].item()
            current, upcoming = upcoming, weights(block + 1)
            self.gemm(x_tile, current.transpose(), product, accumulate=False, policy="column")
            self.fma(product, scales, total, out=total)
        self.store_global(out, total.to(out.dtype), offsets=[job.row, job.column])
