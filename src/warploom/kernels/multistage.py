"""Dense and batched products on every target, with any strides: one block for each tile of the output.

The pipelined loop makes it TMA, cp.async or, on AMD and for unaligned operands, loads staged in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warploom.dtypes import DataType, int32, int64, void_p
from warploom.lang.values import RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.layout.shared import row_major
from warploom.pipeline import Epilogue, Load, banded_tile, chiplet_order, pipelined
from warploom.runtime.script import Script

BAND = 8
COMPACT = 1 << 20  # with such strides a tile lies within the reach of 32-bit offsets


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    store: str = "direct"  # or through shared memory: "staged" by the threads, "bulk" by TMA
    tma: bool = False  # for the loads


@dataclass(frozen=True)
class Matrix:
    """What is known of a batch of matrices when compiling."""

    dtype: DataType
    contiguous: int | None  # the axis of stride 1: -2 or -1
    vector: int = 1  # divides that axis's size and the other strides
    compact: bool = True  # the strides within a matrix are below COMPACT

    @property
    def aligned(self) -> bool:
        return self.vector * self.dtype.nbytes == 16


@dataclass(frozen=True)
class Operands:
    a: Matrix
    b: Matrix
    out: Matrix
    bias: DataType | None = None
    activation: str | None = None


class MultistageGemm(Script):
    """`out[..., M, N] = a[..., M, K] @ b[..., N, K].T`. An operand's batch axis of size 1 serves all."""

    strict = True

    def __init__(self, tiling: Tiling, operands: Operands) -> None:
        self.tiling, self.operands = tiling, operands

    def __call__(
        self,
        a_ptr: void_p, a_shape: tuple[int32, ...], a_strides: tuple[int64, ...],
        b_ptr: void_p, b_shape: tuple[int32, ...], b_strides: tuple[int64, ...],
        out_ptr: void_p, out_shape: tuple[int32, ...], out_strides: tuple[int64, ...],
        bias_ptr: void_p,
    ) -> None:  # fmt: skip
        t, known = self.tiling, self.operands
        for size in *a_shape[:-1], *b_shape[:-1], *out_shape:
            self.assume(size > 0)
        (*batches, m, n), k = out_shape, a_shape[-1]
        a = self.matrices(a_ptr, known.a, a_shape, a_strides)
        b = self.matrices(b_ptr, known.b, b_shape, b_strides)
        out = self.matrices(out_ptr, known.out, out_shape, out_strides)
        bias = self.global_view(bias_ptr, dtype=known.bias, shape=[n]) if known.bias else None

        rows, columns = cdiv(m, t.m), cdiv(n, t.n)
        blocks = rows.to(int64) * columns
        for size in batches:
            blocks = blocks * size
        self.attrs.blocks, self.attrs.warps = blocks, t.warps
        job = chiplet_order(self.blockIdx.x, blocks.to(int32), self.target.chiplets)
        *batch, tile = self.digits(job, [*batches, rows * columns])
        row, column = banded_tile(tile, rows, columns, BAND)
        top, left = row * t.m, column * t.n

        def along_k(view: GlobalTensor, first: Any, height: int) -> Load:
            own = [min(at, size - 1) for at, size in zip(batch, view.shape, strict=False)]
            return Load(view, [height, t.k], lambda step: [*own, first, step * t.k])

        total = self.accumulator([t.m, t.n])
        loads = along_k(a, top, t.m), along_k(b, left, t.n)
        for a_tile, b_tile in pipelined(cdiv(k, t.k), *loads, stages=t.stages, dependent=True, tma=t.tma):
            self.gemm(a_tile, b_tile.transpose(), total)
        self.write(out, Epilogue(out.dtype, bias, known.activation)(total.read(), left), [*batch, top, left])

    def digits(self, number: Any, sizes: list[Any]) -> list[Any]:
        """The position of element `number` in a row-major array."""
        if len(sizes) == 1:
            return [number]
        rest, last = self.fast_divmod(number, sizes[-1])
        return [*self.digits(rest, sizes[:-1]), last]

    def matrices(self, pointer: Any, known: Matrix, shape: Sequence[Any], strides: Sequence[Any]) -> GlobalTensor:
        for stride in strides[-2:] if known.compact else ():
            self.assume(stride >= 0)
            self.assume(stride < COMPACT)
        if known.contiguous is not None:
            before, after = strides[: known.contiguous], strides[known.contiguous :][1:]
            for size in shape[known.contiguous], *before, *after:
                self.assume(size % known.vector == 0)
            strides = [*before, 1, *after]
        return self.global_view(pointer, dtype=known.dtype, shape=shape, strides=strides)

    def write(self, out: GlobalTensor, tile: RegisterTensor, offsets: list[Any]) -> None:
        """The tensor cores leave a thread with scraps of many rows. Shared memory can join them into whole lines."""
        if self.tiling.store == "direct":
            self.store_global(out, tile, offsets=offsets)
            return
        narrow_strips = tile.shape[1] * tile.dtype.nbytes % 64  # a swizzle would cut every line into pieces
        layout = row_major(tile.dtype, tile.shape) if narrow_strips else None
        staging = self.shared_tensor(dtype=tile.dtype, shape=tile.shape, layout=layout)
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
