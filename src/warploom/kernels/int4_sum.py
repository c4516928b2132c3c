"""Finishes a product whose K was divided over the grid: adds the parts in a fixed order, and rounds once."""

from __future__ import annotations

from warploom.dtypes import DataType, float32, int32, int64, void_p
from warploom.lang.values import cdiv
from warploom.pipeline import Epilogue
from warploom.runtime.script import Script

WIDTH = 1024
AT_ONCE = 4  # parts, whose loads overlap


class Int4Sum(Script):
    """`out[M, N] = activation(sum(partial[parts, M, N]) + bias)`. The rows of `partial` are padded to 16 bytes."""

    strict = True

    def __init__(self, dtype: DataType, aligned: bool, bias: DataType | None, activation: str | None) -> None:
        self.dtype, self.aligned, self.bias, self.activation = dtype, aligned, bias, activation

    def __call__(
        self, m: int32, n: int32, parts: int32, partial_ptr: void_p, bias_ptr: void_p,
        out_ptr: void_p, row_stride: int64, column_stride: int64,
    ) -> None:  # fmt: skip
        if self.aligned:
            self.assume(n % (16 // self.dtype.nbytes) == 0)
            self.assume(row_stride % (16 // self.dtype.nbytes) == 0)
        self.attrs.blocks = cdiv(n, WIDTH), m
        self.attrs.warps = 128 // self.target.warp_size
        token, first = self.blockIdx.y, self.blockIdx.x * WIDTH
        partial = self.global_view(partial_ptr, dtype=float32, shape=[parts, m, cdiv(n, 4) * 4])
        strides = [row_stride, 1 if self.aligned else column_stride]
        out = self.global_view(out_ptr, dtype=self.dtype, shape=[m, n], strides=strides)
        bias = self.global_view(bias_ptr, dtype=self.bias, shape=[n]) if self.bias else None

        self.allow_next_kernel()
        self.wait_for_previous_kernel()
        total = self.register_tensor(dtype=float32, shape=[WIDTH], init=0)
        for part in range(0, parts, AT_ONCE):
            for more in self.static_range(AT_ONCE):
                total += self.load_global(partial, offsets=[part + more, token, first], shape=[WIDTH])
        self.store_global(out, Epilogue(self.dtype, bias, self.activation)(total, first), offsets=[token, first])
