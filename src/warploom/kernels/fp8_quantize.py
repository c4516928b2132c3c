"""Quantises activations to e4m3fn, with a scale for each 128 values of a row."""

from __future__ import annotations

import numpy as np

from warploom.dtypes import DataType, float8_e4m3fn, float32, int32, int64, void_p
from warploom.kernels.fp8_operands import matrix
from warploom.lang.values import cdiv
from warploom.layout import spatial
from warploom.quant.fp8 import BLOCK
from warploom.runtime.script import Script

LARGEST = float8_e4m3fn.limits[1]
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)  # keeps a block of zeros finite
WARPS = 4
RUN = 16  # values in each thread, which leave in one store


class QuantizeActivations(Script):
    """`x[M, K] ~ codes[M, K] * scales[K / 128, M]`. Rows of both are padded to 16 bytes, `codes` with zeros."""

    strict = True

    def __init__(self, dtype: DataType, aligned: bool) -> None:
        self.dtype, self.aligned = dtype, aligned

    def __call__(
        self, m: int32, k: int32, padded_k: int32, x_ptr: void_p, x_m: int64, x_k: int64,
        codes_ptr: ~float8_e4m3fn, scales_ptr: ~float32,
    ) -> None:  # fmt: skip
        self.assume(m > 0)
        self.assume(k > 0)
        rows, blocks = WARPS * self.target.warp_size * RUN // BLOCK, cdiv(k, BLOCK)
        self.attrs.blocks = cdiv(m, rows) * blocks
        self.attrs.warps = WARPS
        x = matrix(self, x_ptr, self.dtype, [m, k], [x_m, x_k], self.aligned)
        codes = matrix(self, codes_ptr, float8_e4m3fn, [m, padded_k], [padded_k, 1], aligned=True)
        scales = self.global_view(scales_ptr, shape=[blocks, m], strides=[cdiv(m, 4) * 4, 1])
        band, block = divmod(self.blockIdx.x, blocks)

        self.allow_next_kernel()  # the product that follows can already fetch its weights
        self.wait_for_previous_kernel()
        values = self.load_global(x, offsets=[band * rows, block * BLOCK], shape=[rows, BLOCK]).to(float32)
        self.annotate_layout(values, spatial(rows, BLOCK // RUN).local(1, RUN))
        scale = self.maximum(self.max(abs(values), dim=1, keepdim=True) / LARGEST, SMALLEST_SCALE)
        self.store_global(codes, (values * (1 / scale)).to(float8_e4m3fn), offsets=[band * rows, block * BLOCK])
        self.store_global(scales, scale, offsets=[block, band * rows], dims=[1, 0])
