"""Copies x into the form that the W4A16 kernels read: contiguous, padded with zeros, and in the weight's order of K."""

from __future__ import annotations

from warploom.dtypes import int32, int64, uint16, void_p
from warploom.lang.values import cdiv
from warploom.quant.packing import TILE_K
from warploom.runtime.script import Script

WIDTH = 8 * TILE_K


class Int4Gather(Script):
    """`out[i, j] = x[i, columns[j]]`, or `x[i, j]` unless `permuted`. Columns outside x give 0."""

    strict = True

    def __init__(self, tokens: int, permuted: bool) -> None:
        self.tokens, self.permuted = tokens, permuted

    def __call__(
        self, m: int32, k: int32, padded_k: int32,
        x_ptr: void_p, row_stride: int64, column_stride: int64, columns_ptr: void_p, out_ptr: void_p,
    ) -> None:  # fmt: skip
        self.assume(padded_k % TILE_K == 0)
        self.attrs.blocks = cdiv(m, self.tokens), cdiv(padded_k, WIDTH)
        self.attrs.warps = 4
        token, first = self.blockIdx.x * self.tokens, self.blockIdx.y * WIDTH
        x = self.global_view(x_ptr, dtype=uint16, shape=[m, k], strides=[row_stride, column_stride])
        out = self.global_view(out_ptr, dtype=uint16, shape=[m, padded_k])

        self.allow_next_kernel()  # the product can prefetch its weights meanwhile
        self.wait_for_previous_kernel()
        if self.permuted:
            order = self.global_view(columns_ptr, dtype=int32, shape=[m, padded_k], strides=[0, 1])
            columns = self.load_global(order, offsets=[token, first], shape=[self.tokens, WIDTH])
        else:
            columns = first + self.arange(WIDTH)
        tile = self.gather(x, [token + self.arange(self.tokens).unsqueeze(1), columns])
        self.store_global(out, tile, offsets=[token, first])
