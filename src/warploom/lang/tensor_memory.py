"""Blackwell's tensor memory, and the builtins on it: `self.tcgen05`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from warploom.dtypes import DataType, boolean, int32
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.builder import Builder
from warploom.ir.core import walk
from warploom.ir.expr import Expr, Var
from warploom.ir.tensor_memory import TensorAlloc, TensorFree, TensorGemm, TensorLoad, TensorStore, TensorWindow
from warploom.isa import tcgen05
from warploom.lang.context import builder, constant_shape, data_type, emit, expect
from warploom.lang.hardware import Barrier, check_cta_group, local_barrier
from warploom.lang.products import check_product
from warploom.lang.values import Bool, Float, Int, RegisterTensor, expand_key, index_expr, resolve_index, to_expr
from warploom.lang.views import SharedTensor, same_type, spanned_key


@dataclass(frozen=True, repr=False)
class TMemoryTensor:
    """A tile in tensor memory, or a part of one. Its rows lie along the lanes, and its other axes along the columns."""

    base: Var  # the allocation's address
    allocated: int  # columns
    dtype: DataType
    address: Expr
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in columns; 0 for the rows
    pitch: int

    def __repr__(self) -> str:
        return f"a {self.dtype}{list(self.shape)} tile in tensor memory"

    def __getitem__(self, key: Any) -> TMemoryTensor:
        address, shape, strides = self.address, [], []
        for item, extent, stride in zip(expand_key(key, len(self.shape)), self.shape, self.strides, strict=True):
            start, size = resolve_index(item, extent)
            if stride == 0 and size != extent:
                raise CompileError(f"the rows of {self!r} are tied to warps: take all {extent}, and slice its columns")
            address += start * stride
            if size is not None:
                shape.append(size)
                strides.append(stride)
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    @property
    def matrix(self) -> TensorWindow:
        if self.strides != (0, 1):
            raise CompileError(f"expected rows and columns, but this is {self!r}: index its stage")
        return TensorWindow(self.address, (self.shape[0], self.shape[1]), self.pitch)


class _Halves:
    """The `b` of a pair's product, as a whole."""

    def __init__(self, half: SharedTensor) -> None:
        self.half, self.dtype, self.shape = half, half.dtype, (*half.shape[:-1], *(2 * n for n in half.shape[-1:]))

    def __repr__(self) -> str:
        return f"{self.half!r} in each block of a pair"


def _builder(cta_group: int | None = None) -> Builder:
    """The kernel's first call settles its `cta_group`, which later ones must repeat."""
    b = builder()
    b.require("tcgen05", "tensor memory")
    if cta_group is not None and check_cta_group(cta_group) != b.kernel.cta_group:
        if cta_group == 1 or any(isinstance(done, TensorAlloc | tcgen05.Spanning) for done in walk(b.kernel.body)):
            raise CompileError(f"a kernel has one `cta_group`, and this one began with {b.kernel.cta_group}")
        b.kernel.cta_group = cta_group
    return b


def _whole_warps(cta_group: int | None = None) -> Builder:
    b = _builder(cta_group)
    if not b.group.is_whole(b.target.warp_size):
        raise CompileError(f"this needs whole warps, not {b.group}")
    return b


class Tcgen05:
    """Blackwell's tensor cores, bare. The compiler adds their fences; the barriers are the author's."""

    def alloc(
        self, dtype: DataType, shape: Sequence[int], cta_group: int = 1, init: Float | None = None
    ) -> TMemoryTensor:
        """Reserves `[rows, columns]`, perhaps with an axis of stages before or after the rows, and syncs the group.

        With `cta_group=2`, both blocks of a pair do so, and the kernel's products are the pair's.
        """
        _whole_warps(cta_group)
        sizes = constant_shape(shape)
        row_axis = next((axis for axis, size in enumerate(sizes[:-1]) if size % 64 == 0), None)
        if data_type(dtype).bits != 32 or row_axis is None or len(sizes) > 3:
            raise CompileError(
                f"tensor memory holds 32-bit values as [rows, columns] or [stages, rows, columns], with rows in steps "
                f"of 64, not {dtype}{list(sizes)}"
            )
        rows, along_columns = sizes[row_axis], [1 if axis == row_axis else size for axis, size in enumerate(sizes)]
        strides = tuple(math.prod(along_columns[axis + 1 :]) * (axis != row_axis) for axis in range(len(sizes)))
        base, pitch = Var("", int32), math.prod(along_columns)
        everything = TensorWindow(base, (rows, pitch), pitch)
        if everything.span > tcgen05.COLUMNS:
            raise CompileError(
                f"a {dtype}{list(sizes)} tile takes {everything.span} columns of tensor memory, and there are "
                f"{tcgen05.COLUMNS}: use a smaller tile or fewer stages"
            )
        allocated = tcgen05.allocation_size(everything.span)
        emit(TensorAlloc, base, allocated)
        if init is not None:
            width = math.gcd(pitch, 64)
            filling = RegisterTensor(dtype, (rows, width))
            filling.assign(init)
            for column in range(0, pitch, width):
                emit(TensorStore, everything.columns(column, width), filling.expr)
            self.wait_store()
            emit(tiles.Sync)
        return TMemoryTensor(base, allocated, dtype, base, sizes, strides, pitch)

    def dealloc(self, tensor: TMemoryTensor) -> None:
        """The group's first warp frees the whole allocation. Every access must be over: `sync()` first."""
        _whole_warps()
        emit(TensorFree, expect(tensor, TMemoryTensor, "tensor").base, tensor.allocated)

    def relinquish_alloc_permit(self, cta_group: int = 1) -> None:
        """Promises that the block allocates no more, so that others on its multiprocessor may."""
        b = _whole_warps(cta_group)
        with b.subgroup(0, b.target.warp_size):
            b.emit(tcgen05.Relinquish(cta_group=b.kernel.cta_group))

    def slice(
        self, tensor: TMemoryTensor, offsets: Sequence[Int], dims: Sequence[int] | None, shape: Sequence[int]
    ) -> TMemoryTensor:
        """What indexing gives too: `tensor[stage, :, first : first + 32]`."""
        rank = len(expect(tensor, TMemoryTensor, "tensor").shape)
        return tensor[spanned_key(rank, offsets, constant_shape(shape), dims)]

    def mma(
        self,
        a: SharedTensor,
        b: SharedTensor,
        d: TMemoryTensor,
        enable_input_d: Bool = True,
        cta_group: int = 1,
    ) -> None:
        """The group's first thread starts `d += a @ b`, or `d = a @ b` without `enable_input_d`.

        In a pair one block calls it for both. Each has its own rows of `a` and `d`, and half the columns of `b`.
        """
        paired = _builder(cta_group).kernel.cta_group == 2
        right = expect(b, SharedTensor, "b")
        check_product(expect(a, SharedTensor, "a"), _Halves(right) if paired else right, expect(d, TMemoryTensor, "d"))
        with builder().one_thread():
            emit(TensorGemm, d.matrix, a.whole, b.whole, to_expr(enable_input_d, boolean), raw=True)

    def commit(
        self,
        mbarrier: Barrier,
        cta_group: int = 1,
        multicast_mask: Int | None = None,
        *,
        cta_mask: Int | None = None,
    ) -> None:
        """One arrival, here or in each block of the mask, once the first thread's earlier products are complete."""
        b, mask = _builder(cta_group), cta_mask if multicast_mask is None else multicast_mask
        with b.one_thread():
            blocks = None if mask is None else index_expr(mask)
            b.emit(tcgen05.Commit(local_barrier(mbarrier), blocks, cta_group=b.kernel.cta_group))

    def load(
        self, tensor: TMemoryTensor, offsets: Sequence[Int] | None = None, shape: Sequence[int] | None = None
    ) -> RegisterTensor:
        """Whole warpgroups read a matrix, or its part at `offsets`. The read is over on return."""
        part = self._part(tensor, offsets, shape)
        tile = RegisterTensor(part.dtype, part.shape)
        emit(TensorLoad, tile.expr, part.matrix)
        return tile

    def store(self, tensor: TMemoryTensor, src: RegisterTensor, offsets: Sequence[Int] | None = None) -> None:
        """Whole warpgroups start a write. `wait_store()` and a barrier must come before the next access."""
        part = self._part(tensor, offsets, expect(src, RegisterTensor, "src").shape if offsets else None)
        same_type(src, part)
        if src.shape != part.shape:
            raise CompileError(f"cannot store {src!r} to {part!r}: slice the tensor memory, or give `offsets`")
        emit(TensorStore, part.matrix, src.expr)

    def wait_load(self) -> None:
        """Does nothing, since `load` waits."""

    def wait_store(self) -> None:
        """Waits until this group's stores to tensor memory are complete."""
        _whole_warps().emit(tcgen05.WaitStore())

    def _part(self, tensor: TMemoryTensor, offsets: Sequence[Int] | None, shape: Sequence[int] | None) -> TMemoryTensor:
        if offsets is None and shape is None:
            return expect(tensor, TMemoryTensor, "tensor")
        rows = expect(tensor, TMemoryTensor, "tensor").strides.index(0)
        return self.slice(tensor, offsets or [0] * len(tensor.shape), [rows, -1], shape or tensor.matrix.shape)
