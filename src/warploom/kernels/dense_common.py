"""What the persistent 16-bit kernels share: their parameters, and their views of the operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from warploom.dtypes import DataType, int32, int64, void_p
from warploom.kernels.persistent import Feed, Tiling
from warploom.lang.views import GlobalTensor
from warploom.pipeline import Epilogue, Ring
from warploom.runtime.script import Script


@dataclass(frozen=True)
class Operands:
    dtype: DataType
    out_dtype: DataType
    a_along_k: bool = True  # K is the contiguous axis
    b_along_k: bool = True
    out_aligned: bool = True  # TMA can store it
    bias: DataType | None = None
    activation: str | None = None


class PersistentGemm(Script):
    """`out[batch, M, N] = a[batch, M, K] @ b[batch, N, K].T`. An operand with one batch serves all."""

    strict = True
    warps: int
    reading_warps: int  # which release each stage

    def __init__(self, tiling: Tiling, operands: Operands) -> None:
        self.tiling, self.operands = tiling, operands

    def __call__(
        self, clusters: int32, band: int32, prefetch_steps: int32, batches: int32, m: int32, n: int32, k: int32,
        a_ptr: void_p, a_batches: int32, a_batch_stride: int64, a_stride: int64,
        b_ptr: void_p, b_batches: int32, b_batch_stride: int64, b_stride: int64,
        out_ptr: void_p, out_batch_stride: int64, out_row_stride: int64, out_column_stride: int64,
        bias_ptr: void_p,
    ) -> None:  # fmt: skip
        t, types = self.tiling, self.operands
        for size in clusters, band, batches, m, n, k:
            self.assume(size > 0)
        self.attrs.blocks, self.attrs.cluster_blocks, self.attrs.warps = clusters * t.cluster, t.cluster, self.warps

        a = self.operand(a_ptr, [a_batches, m, k], a_batch_stride, a_stride, types.a_along_k)
        b = self.operand(b_ptr, [b_batches, n, k], b_batch_stride, b_stride, types.b_along_k)
        for stride in (out_batch_stride, out_row_stride) if types.out_aligned else ():
            self.assume(stride % (16 // types.out_dtype.nbytes) == 0)
        out_strides = [out_batch_stride, out_row_stride, 1 if types.out_aligned else out_column_stride]
        self.out = self.global_view(out_ptr, dtype=types.out_dtype, shape=[batches, m, n], strides=out_strides)
        bias = self.global_view(bias_ptr, dtype=types.bias, shape=[n]) if types.bias else None
        self.epilogue = Epilogue(types.out_dtype, bias, types.activation)
        self.ring = Ring(t.stages, self.reading_warps, t.peers)
        self.feed, self.prefetch_steps = Feed(t, self.ring, a, b, batches, clusters, band), prefetch_steps
        self.run()

    def operand(self, pointer: Any, shape: list[Any], batch_stride: Any, stride: Any, along_k: bool) -> GlobalTensor:
        self.assume(batch_stride % 8 == 0)
        self.assume(stride % 8 == 0)
        strides = [batch_stride, stride, 1] if along_k else [batch_stride, 1, stride]
        return self.global_view(pointer, dtype=self.operands.dtype, shape=shape, strides=strides)

    def produce(self) -> None:
        for _ in self.feed.load(self.prefetch_steps):
            pass

    def run(self) -> None:
        raise NotImplementedError
