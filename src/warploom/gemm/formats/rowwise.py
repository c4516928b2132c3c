"""Two 8-bit operands whose only scales are their rows' factors, and the kernel that quantises `a`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from warploom.dtypes import DataType, float32, int8, int32
from warploom.gemm.formats.base import Format
from warploom.gemm.formats.fp8 import RUN, SMALLEST_SCALE
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.layout import local
from warploom.runtime.script import Script

LONGEST_INT8 = (1 << 17) - 1  # K, for which a sum of 128 * 128 stays within int32
MOST_THREADS, MOST_RUNS = 512, 4


@dataclass(frozen=True)
class Int8Pairs(Format):
    size: int = 1
    sum_dtype: DataType = int32


@dataclass
class QuantizeRows(Script):
    """`x[M, K] ~ codes[M, K] * scales[M]`, where a row's scale is `static`, or else fits its largest value.

    A row that holds a NaN or an infinity gets that as its scale, since int8 has no code for them.
    """

    k: int
    strict = True

    def __call__(self, x: GlobalTensor, static: GlobalTensor | None, codes: GlobalTensor, scales: GlobalTensor) -> None:
        threads = min(MOST_THREADS, cdiv(self.k, 128 * RUN) * 128)
        runs, row = cdiv(self.k, threads * RUN) if self.k <= threads * RUN * MOST_RUNS else 1, self.blockIdx.x
        self.attrs.blocks, self.attrs.warps = x.shape[0], threads // self.target.warp_size
        width, largest = runs * threads * RUN, codes.dtype.limits[1]

        def read(first: Int) -> RegisterTensor:
            values = self.load_global(x[row], offsets=[first], shape=[width])
            self.annotate_layout(values, local(runs).spatial(threads).local(RUN))
            return values

        def sizes(values: RegisterTensor) -> RegisterTensor:
            return self.view(values.to(float32), dtype=int32) & 0x7FFFFFFF  # as bits, where a NaN is the largest

        self.allow_next_kernel()  # the product that follows can already fetch its weights
        self.wait_for_previous_kernel()
        held = read(0)  # the whole row, unless it is very long
        peaks = sizes(held)
        for first in self.range(width, self.k, width, unroll=1):
            peaks = self.maximum(peaks, sizes(read(first)))
        peak = self.view(self.max(peaks, dim=0, keepdim=True), dtype=float32)
        usual = self.maximum(peak / largest, SMALLEST_SCALE) if static is None else static[0].item()
        scale = self.where(peak < math.inf, usual, peak)

        def write(values: RegisterTensor, first: Int) -> None:
            values = values.to(float32) * (1 / scale)
            if codes.dtype is int8:
                values = self.round(self.minimum(self.maximum(values, -128.0), 127.0))
            self.store_global(codes[row], values.to(codes.dtype), offsets=[first])

        write(held, 0)
        for first in self.range(width, self.k, width, unroll=1):
            write(read(first), first)
        self.store_global(scales, scale, offsets=[row])
