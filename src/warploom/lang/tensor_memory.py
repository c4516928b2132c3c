"""Blackwell's tensor memory, and the builtins on it: `self.tcgen05`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from warploom.dtypes import DataType, boolean, float32, int8, int32, uint32
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.builder import Builder
from warploom.ir.core import walk
from warploom.ir.expr import Expr, Var
from warploom.ir.tensor_memory import (
    TensorAlloc,
    TensorCopy,
    TensorFree,
    TensorGemm,
    TensorLoad,
    TensorScales,
    TensorStore,
    TensorWindow,
)
from warploom.isa import tcgen05
from warploom.isa.block_scales import CHUNK_BLOCKS, CHUNK_ROWS, LINES, SCALINGS
from warploom.lang.context import builder, constant_shape, data_type, emit, expect
from warploom.lang.hardware import Barrier, check_cta_group, local_barrier
from warploom.lang.products import check_operands, check_product
from warploom.lang.values import Bool, Float, Int, RegisterTensor, expand_key, index_expr, resolve_index, to_expr
from warploom.lang.views import Shaped, SharedTensor, same_type, spanned_key


@dataclass(frozen=True, repr=False)
class TMemoryTensor:
    """A tile in tensor memory, or a part of one. Its rows lie along the lanes, and its other axes along the columns.

    Neighbours along the last axis share a cell if they are narrower than its 32 bits.
    """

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
        packing = [*[1] * len(self.shape[1:]), 32 // self.dtype.bits]
        for item, extent, stride, per_cell in zip(expand_key(key, len(packing)), self.shape, self.strides, packing):
            start, size = resolve_index(item, extent)
            if stride == 0 and size != extent:
                raise CompileError(f"the rows of {self!r} are tied to warps: take all {extent}, and slice its columns")
            if start.multiple % per_cell or (size or 1) % per_cell:
                raise CompileError(f"a cell of {self!r} holds {per_cell} columns: slice them in steps of that")
            address += start // per_cell * stride
            if size is not None:
                shape.append(size)
                strides.append(stride)
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    @property
    def matrix(self) -> TensorWindow:
        if self.strides != (0, 1):
            raise CompileError(f"expected rows and columns, but this is {self!r}: index its stage")
        cells = self.shape[0], self.shape[1] * self.dtype.bits // 32
        return TensorWindow(self.address, cells, self.pitch, packed=self.dtype.bits < 32)


@dataclass(frozen=True, repr=False)
class TMemoryScales:
    """The scales of a product's operand in tensor memory, as [rows, blocks of K]. Only `tcgen05.copy` writes them."""

    base: Var
    allocated: int
    dtype: DataType
    shape: tuple[int, int]

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} scales in tensor memory"

    @property
    def matrix(self) -> TensorScales:
        return TensorScales(self.base, self.dtype, self.shape)


class _Halves:
    """The `b` of a pair's product, as a whole."""

    def __init__(self, half: SharedTensor) -> None:
        self.half, self.dtype, self.shape = half, half.dtype, (*half.shape[:-1], *(2 * n for n in half.shape[-1:]))

    def __repr__(self) -> str:
        return f"{self.half!r} in each block of a pair"


def _check_scaled_product(a: Shaped, b: Shaped, d: Shaped, a_scales: TMemoryScales, b_scales: TMemoryScales) -> None:
    check_operands(a, b, d)
    if (a.dtype, a_scales.dtype) not in SCALINGS or b_scales.dtype is not a_scales.dtype or d.dtype is not float32:
        raise CompileError(
            "a product with scales sums in float32, and takes fp8 or pairs of fp4 in uint8, with uint8 exponents as "
            f"scales, or for fp4 float8_e4m3fn ones: not {a!r} with {a_scales!r} and {b_scales!r} into {d!r}"
        )
    blocks = a.shape[1] / SCALINGS[a.dtype, a_scales.dtype].block_bytes
    for name, scales, rows in ("a_scales", a_scales, d.shape[0]), ("b_scales", b_scales, d.shape[1]):
        if scales.shape != (wanted := (rows + -rows % CHUNK_ROWS, blocks)):
            raise CompileError(f"this product needs `{name}` of shape [{wanted[0]}, {blocks:g}], not {scales!r}")


def _repacked(tile: RegisterTensor, dtype: DataType) -> RegisterTensor:
    """The same bits, as cells or as their elements."""
    if tile.dtype.bits == dtype.bits:
        return tile
    result = RegisterTensor(dtype, (tile.shape[0], tile.shape[1] * tile.dtype.bits // dtype.bits))
    emit(tiles.Reinterpret, result.expr, tile.expr, repack=True)
    return result


def _in_form(window: TensorWindow, form: str | None) -> TensorWindow:
    forms = [name for name, warp in tcgen05.FORMS.items() if 4 * warp.shape[0] <= window.height]
    if form is not None and form not in forms:
        raise CompileError(f"{window.shape[0]} rows of tensor memory move as {' or '.join(forms)}, not as {form!r}")
    return replace(window, form=form)


def _allocate(what: str, columns: int) -> tuple[Var, int]:
    if columns > tcgen05.COLUMNS:
        raise CompileError(
            f"a {what} tile takes {columns} columns of tensor memory, and there are {tcgen05.COLUMNS}: "
            "use a smaller tile or fewer stages"
        )
    base, allocated = Var("", int32), tcgen05.allocation_size(columns)
    emit(TensorAlloc, base, allocated)
    return base, allocated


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
        bits = data_type(dtype).bits
        if bits not in (8, 16, 32) or row_axis is None or len(sizes) > 3 or sizes[-1] * bits % 32:
            raise CompileError(
                "tensor memory holds values of 8 to 32 bits as [rows, columns] or [stages, rows, columns], with rows "
                f"in steps of 64 and columns that fill cells of 32 bits, not {dtype}{list(sizes)}"
            )
        rows, cells = sizes[row_axis], [*sizes[:-1], sizes[-1] * bits // 32]
        cells[row_axis] = 1
        strides = tuple(math.prod(cells[axis + 1 :]) * (axis != row_axis) for axis in range(len(sizes)))
        pitch = math.prod(cells)
        base, allocated = _allocate(f"{dtype}{list(sizes)}", rows // math.gcd(rows, tcgen05.LANES) * pitch)
        if init is not None:
            everything = TMemoryTensor(base, allocated, dtype, base, (rows, pitch * 32 // bits), (0, 1), pitch)
            filling = RegisterTensor(dtype, (rows, math.gcd(pitch, 64) * 32 // bits))
            filling.assign(init)
            for column in range(0, everything.shape[1], filling.shape[1]):
                self.store(everything, filling, [0, column])
            self.wait_store()
            emit(tiles.Sync)
        return TMemoryTensor(base, allocated, dtype, base, sizes, strides, pitch)

    def alloc_scales(self, dtype: DataType, shape: Sequence[int], cta_group: int = 1) -> TMemoryScales:
        """Like `alloc`, for the `[rows, blocks of K]` scales of one operand of a block-scaled product."""
        _whole_warps(cta_group)
        sizes = constant_shape(shape)
        if data_type(dtype).bits != 8 or len(sizes) != 2 or sizes[0] % CHUNK_ROWS or sizes[1] % CHUNK_BLOCKS:
            raise CompileError(
                f"scales are bytes, with rows in steps of {CHUNK_ROWS} and blocks in steps of {CHUNK_BLOCKS}, "
                f"not {dtype}{list(sizes)}"
            )
        base, allocated = _allocate(f"{dtype}{list(sizes)}", sizes[0] // LINES * sizes[1] // CHUNK_BLOCKS)
        return TMemoryScales(base, allocated, dtype, (sizes[0], sizes[1]))

    def dealloc(self, tensor: TMemoryTensor | TMemoryScales) -> None:
        """The group's first warp frees the whole allocation. Every access must be over: `sync()` first."""
        _whole_warps()
        emit(TensorFree, expect(tensor, (TMemoryTensor, TMemoryScales), "tensor").base, tensor.allocated)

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

    def copy(self, src: SharedTensor, dst: TMemoryTensor | TMemoryScales) -> None:
        """The group's first thread starts a copy, in both blocks of a pair. Its later products come after it.

        Scales lie in `src` as chunks of 128 rows by 4 blocks, as cuBLAS takes them.
        """
        same_type(expect(src, SharedTensor, "src"), expect(dst, (TMemoryTensor, TMemoryScales), "dst"))
        if not (src.shape == dst.shape if isinstance(dst, TMemoryTensor) else src.nbytes == math.prod(dst.shape)):
            raise CompileError(f"cannot copy {src!r} to {dst!r}: their sizes differ")
        with _builder().one_thread():
            emit(TensorCopy, dst.matrix, src.whole)

    def mma(
        self,
        a: SharedTensor | TMemoryTensor,
        b: SharedTensor,
        d: TMemoryTensor,
        enable_input_d: Bool = True,
        cta_group: int = 1,
        *,
        a_scales: TMemoryScales | None = None,
        b_scales: TMemoryScales | None = None,
    ) -> None:
        """The group's first thread starts `d += a @ b`, or `d = a @ b` without `enable_input_d`.

        In a pair one block calls it for both. Each has its own rows of `a` and `d`, and half the columns of `b`.
        With scales, the operands are fp8, or uint8 that holds pairs of fp4.
        """
        paired = _builder(cta_group).kernel.cta_group == 2
        left, right = expect(a, (SharedTensor, TMemoryTensor), "a"), expect(b, SharedTensor, "b")
        operands = left, _Halves(right) if paired else right, expect(d, TMemoryTensor, "d")
        if a_scales is None and b_scales is None:
            check_product(*operands)
            if left.dtype is int8:
                builder().require("tcgen05_int8", "a product of int8 in tensor memory")
            scales: tuple[TensorScales, ...] = ()
        else:
            both = expect(a_scales, TMemoryScales, "a_scales"), expect(b_scales, TMemoryScales, "b_scales")
            _check_scaled_product(*operands, *both)
            scales = tuple(one.matrix for one in both)
        source = a.whole if isinstance(a, SharedTensor) else a.matrix
        with builder().one_thread():
            emit(TensorGemm, d.matrix, source, b.whole, to_expr(enable_input_d, boolean), raw=True, scales=scales)

    def commit(
        self, mbarrier: Barrier, cta_group: int = 1, multicast_mask: Int | None = None, *, cta_mask: Int | None = None
    ) -> None:
        """One arrival, here or in each block of the mask, once the first thread's products and copies are complete."""
        b, mask = _builder(cta_group), cta_mask if multicast_mask is None else multicast_mask
        with b.one_thread():
            blocks = None if mask is None else index_expr(mask)
            b.emit(tcgen05.Commit(local_barrier(mbarrier), blocks, cta_group=b.kernel.cta_group))

    def load(
        self,
        tensor: TMemoryTensor,
        offsets: Sequence[Int] | None = None,
        shape: Sequence[int] | None = None,
        *,
        form: str | None = None,
    ) -> RegisterTensor:
        """Whole warpgroups read a matrix, or its part at `offsets`. The read is over on return.

        The `form` says what each thread holds: a row in "32x32b", what it does of mma.sync's sum in "16x256b", and what
        it does of mma.sync's `a` in "16x128b".
        """
        part = self._part(tensor, offsets, shape)
        cells = RegisterTensor(uint32 if part.matrix.packed else part.dtype, part.matrix.shape)
        emit(TensorLoad, cells.expr, _in_form(part.matrix, form))
        return _repacked(cells, part.dtype)

    def store(
        self,
        tensor: TMemoryTensor,
        src: RegisterTensor,
        offsets: Sequence[Int] | None = None,
        *,
        form: str | None = None,
    ) -> None:
        """Whole warpgroups start a write. `wait_store()` and a barrier must come before the next access."""
        part = self._part(tensor, offsets, expect(src, RegisterTensor, "src").shape if offsets else None)
        same_type(src, part)
        if src.shape != part.shape:
            raise CompileError(f"cannot store {src!r} to {part!r}: slice the tensor memory, or give `offsets`")
        emit(TensorStore, _in_form(part.matrix, form), _repacked(src, uint32).expr)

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
