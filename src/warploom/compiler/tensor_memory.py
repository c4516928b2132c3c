"""Lowers the operations on tensor memory to tcgen05 instructions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from warploom.compiler import transfers
from warploom.compiler.context import Held, Lowering
from warploom.compiler.products import describable, describe, divisors
from warploom.dtypes import int8, int32
from warploom.errors import CompileError
from warploom.ir.core import Group, Let, Run
from warploom.ir.expr import TRUE, Expr, as_expr
from warploom.ir.memory import BarrierMemory, SharedMemory, Window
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
from warploom.ir.tiles import Tile
from warploom.isa import descriptors, tcgen05
from warploom.isa.block_scales import CHUNK_BLOCKS, CHUNK_BYTES, CHUNK_ROWS, E2M1_PAIRS
from warploom.isa.descriptors import Descriptor
from warploom.isa.machine import Address
from warploom.isa.wgmma import WARPGROUP
from warploom.layout.register import RegisterLayout, local, replicated, spatial
from warploom.layout.shared import row_major

WORDS_A_TRANSFER = 32
TRANSPOSABLE_BITS = (8, 16)


def allocate(b: Lowering, op: TensorAlloc) -> None:
    slots = BarrierMemory(int32, row_major(int32, [len(b.group.starts)]), b.span, "tensor_memory")  # never reused
    b.kernel.shared_events.append(("allocate", slots))
    slot = Window(slots, (b.group.which,), (0,), (1,))
    with b.subgroup(0, 32):
        b.emit(
            tcgen05.Alloc(Address(slot.address([0])), op.columns, op.var.name or "a tile", cta_group=b.kernel.cta_group)
        )
    b.sync()
    address = transfers.load(b, slot, replicated(b.group.size).local(1))
    b.emit(Let(op.var, address.registers[as_expr(0)]))


def free(b: Lowering, op: TensorFree) -> None:
    with b.subgroup(0, 32):
        b.emit(tcgen05.Dealloc(op.var, op.columns, cta_group=b.kernel.cta_group))


# ---- Loads and stores


def _form(window: TensorWindow) -> str:
    """With 16 lanes a warp, an operand's form leaves its pairs in the threads where a sum's form leaves them."""
    return window.form or ("32x32b" if window.height == 128 else "16x128b" if window.packed else "16x256b")


def _warpgroups(window: TensorWindow, group: Group) -> RegisterLayout:
    """A warp reaches only its own quarter of each slab, so further warpgroups take other slabs, or other columns."""
    if not group.is_whole(WARPGROUP):
        raise CompileError(f"tensor memory is read and written by whole warpgroups of 128 threads, not by {group}")
    down = math.gcd(group.size // WARPGROUP, window.slabs)
    across = group.size // WARPGROUP // down
    if window.shape[1] % (unit := across * tcgen05.FORMS[_form(window)].shape[1]):
        raise CompileError(
            f"{group} move these rows of tensor memory in steps of {unit} columns, not {window.shape[1]}"
        )
    return spatial(down, across)


def transfer_layout(window: TensorWindow, group: Group) -> RegisterLayout:
    groups, form = _warpgroups(window, group), _form(window)
    down, across = groups.shape
    lanes, columns = tcgen05.FORMS[form].shape
    quarter = local(window.height // 4 // lanes, 1) * tcgen05.fragment(form, window.shape[1] // across // columns)
    return groups.local(window.slabs // down, 1).spatial(4, 1) * quarter


def transfer_demand(op: TensorLoad | TensorStore) -> tuple[Tile, RegisterLayout]:
    """The layout in which it wants its register operand."""
    try:
        return next(op.tiles()), transfer_layout(op.window, op.group)
    except CompileError as error:
        error.span = op.span
        raise


def _transfers(b: Lowering, window: TensorWindow, held: Held) -> Iterator[tuple[Run, Expr, str]]:
    """The operands of each instruction."""
    groups, lanes = _warpgroups(window, b.group), tcgen05.FORMS[_form(window)].shape[0]
    slabs, columns = window.slabs // groups.shape[0], window.shape[1] // groups.shape[1]
    down, across = groups.thread_position(b.group.thread // WARPGROUP)
    corner = window.address + b.group.thread // 32 % 4 * (32 << 16) + down * slabs * window.pitch + across * columns
    width = math.gcd(columns, WORDS_A_TRANSFER * 32 // lanes)
    pieces = itertools.product(range(slabs), range(0, window.height // 4, lanes), range(0, columns, width))
    for number, (slab, lane, column) in enumerate(pieces):
        yield held.run(number, width * lanes // 32), corner + (lane << 16) + slab * window.pitch + column, _form(window)


def load(b: Lowering, op: TensorLoad) -> None:
    target, layout = b.held(op.target), transfer_layout(op.window, b.group)
    held = target if target.layout == layout else b.declare("loaded", op.target.dtype, layout)
    for operands in _transfers(b, op.window, held):
        b.emit(tcgen05.Load(*operands))
    transfers.convert(b, held, target.layout, target)


def store(b: Lowering, op: TensorStore) -> None:
    held = transfers.convert(b, b.held(op.source), transfer_layout(op.window, b.group))
    for operands in _transfers(b, op.window, held):
        b.emit(tcgen05.Store(*operands))


# ---- Products


def product_width(total: TensorWindow, a: Window | TensorWindow, b: Window, scaled: bool = False) -> int:
    """The columns of `b` that one instruction takes from a block."""
    transposable = () if b.dtype is E2M1_PAIRS else TRANSPOSABLE_BITS
    step = 16 if b.dtype is int8 else 8
    reachable = isinstance(a, TensorWindow) or describable(a, total.height, transposable)
    if reachable and (scaled or b.dtype in tcgen05.KIND_OF) and b.shape[0] * b.dtype.bits % 256 == 0:
        for width in reversed(divisors(b.shape[1])):
            if width <= tcgen05.MAX_N and width % step == 0 and describable(b.permute([1, 0]), width, transposable):
                return width
    raise CompileError(
        f"tcgen05 needs {'fp8 or K-major fp4' if scaled else 'fp16, bf16, fp8 or int8'} operands in swizzled shared "
        f"memory, N in steps of {step} and K in steps of 32 bytes"
    )


def _descriptor(operand: Window, row: int, k: int) -> Descriptor:
    descriptor = describe(operand, row, k)
    return replace(descriptor, rest=descriptor.rest | tcgen05.VERSION)


def _check_whole_width(op: TensorGemm, width: int, blocks: int) -> None:
    """Neither a pair's halves of `b`, nor its scales, can be cut among several instructions."""
    if op.total.height != 128 or op.total.shape[1] != blocks * width or blocks * width > tcgen05.MAX_N:
        raise CompileError(
            f"with a pair or with scales, a block sums rows in steps of 128 by up to {tcgen05.MAX_N} columns, "
            f"not {list(op.total.shape)}"
        )


def gemm(b: Lowering, op: TensorGemm) -> None:
    total, dtype, blocks = op.total, op.b.dtype, b.kernel.cta_group
    width = product_width(total, op.a, op.b, scaled=bool(op.scales))
    if blocks == 2 or op.scales:
        _check_whole_width(op, width, blocks)
    steps = range(0, op.b.shape[0], 256 // dtype.bits)
    corners = itertools.product(steps, range(total.slabs), range(0, op.b.shape[1], width))
    for number, (k, slab, column) in enumerate(corners):
        if isinstance(op.a, Window):
            left: Descriptor | Expr = _descriptor(op.a, slab * total.height, k)
        else:
            left = op.a.address + slab * op.a.pitch + k * dtype.bits // 32
        right, k_major = _descriptor(op.b.permute([1, 0]), column, k), not isinstance(left, Descriptor) or left.k_major
        shape = tcgen05.Shape(dtype, dtype, total.height * blocks, width * blocks, k_major, right.k_major)
        scales: tuple[Expr, ...] = ()
        if op.scales:
            a_scales, b_scales = op.scales
            block = k * a_scales.shape[1] // op.b.shape[0]
            shape = shape._replace(scales=a_scales.dtype, a_byte=block % 4, b_byte=block % 4)
            scales = a_scales.cell(slab * total.height, block), b_scales.cell(0, block)
        address, accumulate = total.address + slab * total.pitch + column, TRUE if k else op.accumulate
        operands = shape.kind, shape.encode(), left, right, address, accumulate
        b.emit(tcgen05.Mma(*operands, first=number == 0, scales=scales, cta_group=blocks))


# ---- Copies


def _matrix_pieces(source: Window, target: TensorWindow) -> Iterator[tuple[Descriptor, Expr]]:
    if target.height != 128 or target.shape[1] % tcgen05.OPERAND_COLUMNS or not describable(source, 128, ()):
        raise CompileError(
            "`tcgen05.copy` takes rows in steps of 128, each a multiple of 32 contiguous bytes in a swizzled tile"
        )
    for slab, column in itertools.product(range(target.slabs), range(0, target.shape[1], tcgen05.OPERAND_COLUMNS)):
        at = column * 32 // source.dtype.bits
        yield _descriptor(source, slab * target.height, at), target.address + slab * target.pitch + column


def _scale_pieces(source: Window, target: TensorScales) -> Iterator[tuple[Descriptor, Expr]]:
    assert isinstance(source.memory, SharedMemory)
    layout, start = source.memory.layout, source.address([0] * len(source.shape))
    dense = row_major(source.dtype, source.shape).strides
    gaps = any(layout.strides[axis] != step for axis, step, size in zip(source.axes, dense, source.shape) if size > 1)
    if gaps or layout.swizzle or start.multiple % 16 or source.rank is not None:
        raise CompileError(
            "scales are copied from one aligned run of this block's bytes: give their shared tile a row-major `layout`"
        )
    rest = descriptors.encode(0, 0, 8 * 16, swizzle=0) | tcgen05.VERSION  # 8 lines follow the 8 before
    rows, blocks = range(0, target.shape[0], CHUNK_ROWS), range(0, target.shape[1], CHUNK_BLOCKS)
    for chunk, (row, block) in enumerate(itertools.product(rows, blocks)):
        yield Descriptor((start + chunk * CHUNK_BYTES) // 16, rest, k_major=True), target.cell(row, block)


def copy(b: Lowering, op: TensorCopy) -> None:
    source, target = op.source, op.target
    pieces = _scale_pieces(source, target) if isinstance(target, TensorScales) else _matrix_pieces(source, target)
    for number, piece in enumerate(pieces):
        b.emit(tcgen05.Copy(*piece, isinstance(target, TensorScales), number == 0, cta_group=b.kernel.cta_group))
