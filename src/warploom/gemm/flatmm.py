"""AITER's `flatmm_a8w8_blockscale`: a block-scaled FP8 product whose weights are stored in the matrix cores' order.

They go from global memory straight to the registers of the one warp that needs them. Only x passes through shared
memory.
"""

from __future__ import annotations

from warploom.dtypes import float32
from warploom.gemm.problem import Operand
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.pipeline import Load, Tiles, pipelined
from warploom.quant.fp8 import BLOCK
from warploom.runtime.script import Script
from warploom.targets import Target

PATCH = 16  # the weights are a row-major grid of row-major patches, each this many values square
TILES = (64, 64), (32, 64), (16, 64)
CDNA_TILES = (128, 256), (128, 128), (64, 128)  # a wave has twice the registers of a warp


def flatmm_tile(m: int, n: int, target: Target) -> tuple[int, int]:
    """Large tiles read the operands fewer times, but each multiprocessor should get one that is over half full."""
    for rows, columns in CDNA_TILES * (target.vendor == "amd") + TILES:
        if m > rows // 2 and n > columns // 2 and cdiv(m, rows) * cdiv(n, columns) >= target.sms:
            break
    return rows, columns


class Flatmm(Script):
    """`out[M, N] = x[M, K] @ w[N, K].T`, with scales `[K / 128, M]` and `[K / 128, N / 128]`."""

    strict = True

    def __init__(self, tile_m: int, tile_n: int) -> None:
        self.tile_m, self.tile_n = tile_m, tile_n

    def __call__(self, x: Operand, w: Operand, out: GlobalTensor) -> None:
        assert x.scales is not None and w.scales is not None
        n, k, x_scales, w_scales = out.shape[1], x.values.shape[1], x.scales, w.scales
        height, width, blocks = self.tile_m, self.tile_n, cdiv(self.tile_n, BLOCK)
        job = Tiles(out.shape, (height, width), k // BLOCK, swap=True).first()
        self.attrs.warps, self.attrs.tensor_memory = 8 if width >= BLOCK else 4, False
        amd = self.target.vendor == "amd"
        strides = [PATCH * w.values.strides[0], PATCH**2, PATCH, 1] if amd else None  # bounded, as buffer loads need
        patches = self.global_view(w.values.pointer, shape=[n // PATCH, k // PATCH, PATCH, PATCH], strides=strides)

        def weights(block: Int) -> RegisterTensor:
            offsets = [job.column // PATCH, block * (BLOCK // PATCH), 0, 0]
            shape = [width // PATCH, PATCH, BLOCK // PATCH, PATCH]
            return self.load_global(patches, offsets=offsets, shape=shape, dims=[0, 2, 1, 3]).reshape(width, BLOCK)

        def scales(block: Int) -> tuple[RegisterTensor, RegisterTensor]:
            of_x = self.load_global(x_scales, offsets=[block, job.row], shape=[height], dims=[1])
            of_w = self.load_global(w_scales, offsets=[block, job.column // BLOCK], shape=[blocks], dims=[1])
            return of_x.reshape(height, 1, 1), of_w.reshape(blocks, 1)

        total = self.register_tensor(dtype=float32, shape=[height, blocks, width // blocks], init=0)
        product = self.register_tensor(dtype=float32, shape=[height, width])
        self.wait_for_previous_kernel()
        upcoming, (of_x, of_w) = weights(0), scales(0)
        rows = Load(x.values, [height, BLOCK], lambda step: [job.row, step * BLOCK])
        if self.target.has("direct_loads"):  # clang does not see those, so its waits for the weights would drain them
            rows = rows._replace(convert=lambda values: values)
        for block, (x_tile,) in enumerate(pipelined(job.end, rows)):
            if amd:  # its loads return in order, so the scales come a step early too
                current, factors = upcoming, of_x * of_w
                upcoming, (of_x, of_w) = weights(block + 1), scales(block + 1)
                self.fence.scheduling()  # or clang would delay those loads
            else:
                factors = scales(block)[0] * w_scales[block, job.column // BLOCK].item()
                current, upcoming = upcoming, weights(block + 1)
            self.gemm(x_tile, current.transpose(), product, accumulate=False, policy="column")
            self.fma(product.reshape(*total.shape), factors, total, out=total)
        self.store_global(out, total.reshape(height, width).to(out.dtype), offsets=[job.row, job.column])
