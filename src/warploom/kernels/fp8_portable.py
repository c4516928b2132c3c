"""Block-scaled FP8 products on any target, with any strides. A block of threads computes one tile."""

from __future__ import annotations

from dataclasses import dataclass

from warploom.dtypes import float8_e4m3fn, float8_e4m3fnuz, float32, int32, int64, uint32, void_p
from warploom.kernels.fp8_operands import Fp8Operands, matrix
from warploom.lang.values import RegisterTensor, cdiv
from warploom.pipeline import Epilogue, banded_tile
from warploom.pipeline.loop import Load, pipelined
from warploom.quant.fp8 import BLOCK
from warploom.runtime.script import Script

BAND = 8


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    tile_n: int  # divides BLOCK, so that a tile has one scale of w for each block of K
    warps: int
    stages: int


class PortableFp8Gemm(Script):
    """`out[M, N] = x[M, K] @ w[N, K].T`, where each block of K is multiplied alone, scaled, and added in fp32."""

    strict = True

    def __init__(self, tiling: Tiling, operands: Fp8Operands) -> None:
        self.tiling, self.operands = tiling, operands

    def __call__(
        self, m: int32, n: int32, k: int32,
        x_ptr: void_p, x_m: int64, x_k: int64, x_scale_ptr: ~float32, x_scale_m: int64, x_scale_k: int64,
        w_ptr: void_p, w_n: int64, w_k: int64, w_scale_ptr: ~float32, w_scale_n: int64, w_scale_k: int64,
        out_ptr: void_p, out_m: int64, out_n: int64, bias_ptr: void_p,
    ) -> None:  # fmt: skip
        t, types = self.tiling, self.operands
        for size in m, n, k:
            self.assume(size > 0)
        rows, columns, blocks = cdiv(m, t.tile_m), cdiv(n, t.tile_n), cdiv(k, BLOCK)
        self.attrs.blocks = rows * columns
        self.attrs.warps = t.warps

        x = matrix(self, x_ptr, float8_e4m3fn, [m, k], [x_m, x_k], types.x_aligned)
        w = matrix(self, w_ptr, float8_e4m3fn, [n, k], [w_n, w_k], types.w_aligned)
        out = matrix(self, out_ptr, types.out_dtype, [m, n], [out_m, out_n], types.out_aligned)
        x_scale = self.global_view(x_scale_ptr, shape=[m, blocks], strides=[x_scale_m, x_scale_k])
        w_scale = self.global_view(w_scale_ptr, shape=[cdiv(n, BLOCK), blocks], strides=[w_scale_n, w_scale_k])
        bias = self.global_view(bias_ptr, dtype=types.bias, shape=[n]) if types.bias else None

        tile_row, tile_column = banded_tile(self.blockIdx.x, rows, columns, BAND)
        row, column = tile_row * t.tile_m, tile_column * t.tile_n
        x_load = Load(x, [t.tile_m, BLOCK], lambda step: [row, step * BLOCK])
        w_load = Load(w, [t.tile_n, BLOCK], lambda step: [column, step * BLOCK])

        total = self.register_tensor(dtype=float32, shape=[t.tile_m, t.tile_n], init=0)
        product = self.accumulator(total.shape)
        block = 0
        for x_tile, w_tile in pipelined(blocks, x_load, w_load, stages=t.stages, dependent=True):
            scales = self.load_global(x_scale, offsets=[row, block], shape=[t.tile_m, 1])
            scales = scales * w_scale[column // BLOCK, block].item()
            if self.target.has("fp8_fnuz"):
                x_halves, w_halves = self.halved(self.load_shared(x_tile)), self.halved(self.load_shared(w_tile))
                self.gemm(x_halves, w_halves.transpose(), product, accumulate=False)
                scales = scales * 4
            else:
                self.gemm(x_tile, w_tile.transpose(), product, accumulate=False)
            product.wait()
            self.fma(product.read(), scales, total, out=total)
            block += 1
        self.store_global(out, Epilogue(types.out_dtype, bias, types.activation)(total, column), offsets=[row, column])

    def halved(self, tile: RegisterTensor) -> RegisterTensor:
        """Exactly half of each e4m3fn value, as e4m3fnuz, four at a time.

        The bits stay as they are, except that the NaNs 0x7f and 0xff become 0x80, and the negative zero 0x80 becomes 0.
        """
        words = self.view(tile, dtype=uint32)
        sizes = words & 0x7F7F7F7F
        nans = (sizes + 0x01010101) >> 7 & 0x01010101
        signs = words & (sizes + 0x7F7F7F7F) & 0x80808080  # the sum carries into the top bit unless the size is 0
        return self.view(sizes + nans | signs, dtype=float8_e4m3fnuz)
