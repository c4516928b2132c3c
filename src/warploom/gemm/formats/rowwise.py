"""Two 8-bit operands whose only scales are their rows' factors, and the kernel that quantises `a`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from warploom.dtypes import DataType, float32, int8, int32
from warploom.gemm.formats.base import Format
from warploom.gemm.formats.fp8 import RUN, SMALLEST_SCALE
from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.layout import local
from warploom.runtime.script import Script

LONGEST_INT8 = (1 << 17) - 1  # K, for which a sum of 128 * 128 stays within int32
MOST_THREADS, MOST_RUNS = 512, 4
_tiles = Class()


@dataclass(frozen=True)
class Int8Pairs(Format):
    size: int = 1
    sum_dtype: DataType = int32


def magnitudes(values: RegisterTensor) -> RegisterTensor:
    """As the bits of float32, among which a NaN is the largest."""
    return _tiles.view(values.to(float32), dtype=int32) & 0x7FFFFFFF


def row_scales(peaks: RegisterTensor, static: GlobalTensor | None, dtype: DataType) -> RegisterTensor:
    """From rows' largest `magnitudes`. A NaN or an infinity becomes the scale, since int8 has no code for them."""
    peaks = _tiles.view(peaks, dtype=float32)
    usual = _tiles.maximum(peaks / dtype.limits[1], SMALLEST_SCALE) if static is None else static[0].item()
    return _tiles.where(peaks < math.inf, usual, peaks)


def encoded(values: RegisterTensor, scales: RegisterTensor, dtype: DataType) -> RegisterTensor:
    values = values.to(float32) * (1 / scales)
    return (_tiles.round(_tiles.clip(values, -128.0, 127.0)) if dtype is int8 else values).to(dtype)


@dataclass
class QuantizeRows(Script):
    """`x[M, K] ~ codes[M, K] * scales[M]`, where a row's scale is `static`, or else fits its largest value."""

    k: int
    strict = True

    def __call__(self, x: GlobalTensor, static: GlobalTensor | None, codes: GlobalTensor, scales: GlobalTensor) -> None:
        threads = min(MOST_THREADS, cdiv(self.k, 128 * RUN) * 128)
        runs = cdiv(self.k, threads * RUN) if self.k <= threads * RUN * MOST_RUNS else 1
        self.attrs.blocks, self.attrs.warps = x.shape[0], threads // self.target.warp_size
        width, row = runs * threads * RUN, self.gridDim.x - 1 - self.blockIdx.x  # as in `QuantizeActivations`

        def read(first: Int) -> RegisterTensor:
            values = self.load_global(x[row], offsets=[first], shape=[width])
            self.annotate_layout(values, local(runs).spatial(threads).local(RUN))
            return values

        self.allow_next_kernel()  # the product that follows can already fetch its weights
        self.wait_for_previous_kernel()
        held = read(0)  # the whole row, unless it is very long
        peaks = magnitudes(held)
        for first in self.range(width, self.k, width, unroll=1):
            peaks = self.maximum(peaks, magnitudes(read(first)))
        scale = row_scales(self.max(peaks, dim=0, keepdim=True), static, codes.dtype)
        self.store_global(codes[row], encoded(held, scale, codes.dtype), offsets=[0])
        for first in self.range(width, self.k, width, unroll=1):
            self.store_global(codes[row], encoded(read(first), scale, codes.dtype), offsets=[first])
        self.store_global(scales, scale, offsets=[row])
