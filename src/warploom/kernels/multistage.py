"""Dense and batched products on every target, with any strides: one block for each tile of the output.

The pipelined loop makes it TMA, cp.async or, on AMD and for unaligned operands, loads staged in registers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from warploom.dtypes import DataType, int32, int64, void_p
from warploom.lang.values import RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.pipeline import Epilogue, Load, banded_tile, chiplet_order, pipelined
from warploom.runtime.script import Script

BAND = 8


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    store: str = "direct"


@dataclass(frozen=True)
class Matrix:
    """What is known of a batch of matrices when compiling."""

    dtype: DataType
    contiguous: int | None  # the axis of stride 1: 0 or 1
    aligned: bool  # that axis is whole pieces of 16 bytes, and the other strides are too


@dataclass(frozen=True)
class Operands:
    a: Matrix
    b: Matrix
    out: Matrix
    bias: DataType | None = None
    activation: str | None = None


class MultistageGemm(Script):
    """`out[i, j, M, N] = a[i, j, M, K] @ b[i, j, N, K].T`. An operand's batch axis of size 1 serves all."""

    strict = True

    def __init__(self, tiling: Tiling, operands: Operands) -> None:
        self.tiling, self.operands = tiling, operands

    def __call__(
        self, outer: int32, inner: int32, m: int32, n: int32, k: int32,
        a_ptr: void_p, a_outer: int32, a_inner: int32, a0: int64, a1: int64, a2: int64, a3: int64,
        b_ptr: void_p, b_outer: int32, b_inner: int32, b0: int64, b1: int64, b2: int64, b3: int64,
        out_ptr: void_p, out0: int64, out1: int64, out2: int64, out3: int64,
        bias_ptr: void_p,
    ) -> None:  # fmt: skip
        t, known = self.tiling, self.operands
        for size in outer, inner, m, n, a_outer, a_inner, b_outer, b_inner:
            self.assume(size > 0)
        a = self.matrices(a_ptr, known.a, [a_outer, a_inner, m, k], [a0, a1, a2, a3])
        b = self.matrices(b_ptr, known.b, [b_outer, b_inner, n, k], [b0, b1, b2, b3])
        out = self.matrices(out_ptr, known.out, [outer, inner, m, n], [out0, out1, out2, out3])
        bias = self.global_view(bias_ptr, dtype=known.bias, shape=[n]) if known.bias else None

        rows, columns = cdiv(m, t.m), cdiv(n, t.n)
        self.attrs.blocks = outer.to(int64) * inner * rows * columns
        self.attrs.warps = t.warps
        job = chiplet_order(self.blockIdx.x, outer * inner * rows * columns, self.target.chiplets)
        batch, tile = self.fast_divmod(job, rows * columns)
        i, j = self.fast_divmod(batch, inner)
        row, column = banded_tile(tile, rows, columns, BAND)
        top, left = row * t.m, column * t.n

        def along_k(view: GlobalTensor, first: Any, height: int) -> Load:
            corner = [min(i, view.shape[0] - 1), min(j, view.shape[1] - 1), first]
            return Load(view, [height, t.k], lambda step: [*corner, step * t.k])

        total = self.accumulator([t.m, t.n])
        loads = along_k(a, top, t.m), along_k(b, left, t.n)
        for a_tile, b_tile in pipelined(cdiv(k, t.k), *loads, stages=t.stages, dependent=True):
            self.gemm(a_tile, b_tile.transpose(), total)
        self.write(out, Epilogue(out.dtype, bias, known.activation)(total.read(), left), [i, j, top, left])

    def matrices(self, pointer: Any, known: Matrix, shape: list[Any], strides: list[Any]) -> GlobalTensor:
        if known.contiguous is not None:
            axis = 2 + known.contiguous
            if known.aligned:
                for size in shape[axis], *strides[:axis], *strides[axis + 1 :]:
                    self.assume(size % (16 // known.dtype.nbytes) == 0)
            strides = [*strides[:axis], 1, *strides[axis + 1 :]]
        return self.global_view(pointer, dtype=known.dtype, shape=shape, strides=strides)

    def write(self, out: GlobalTensor, tile: RegisterTensor, offsets: list[Any]) -> None:
        """The tensor cores leave a thread with scraps of many rows. Shared memory can join them into whole lines."""
        if self.tiling.store == "direct":
            self.store_global(out, tile, offsets=offsets)
            return
        staging = self.shared_tensor(dtype=tile.dtype, shape=tile.shape)
        self.store_shared(staging, tile)
        if self.tiling.store == "bulk":
            self.fence.proxy_async()
            self.sync()
            self.tma.shared_to_global(staging, out, offsets)
            self.tma.commit_group()
            self.tma.wait_group(0, read=True)
        else:
            self.sync()
            self.store_global(out, self.load_shared(staging), offsets=offsets)
