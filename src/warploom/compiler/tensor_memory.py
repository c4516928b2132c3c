"""Lowers the operations on tensor memory to tcgen05 instructions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from warploom.compiler import transfers
from warploom.compiler.context import Held, Lowering
from warploom.compiler.products import describable, describe, divisors
from warploom.dtypes import int32
from warploom.errors import CompileError
from warploom.ir.core import Group, Let, Run
from warploom.ir.expr import TRUE, Expr, as_expr
from warploom.ir.memory import BarrierMemory, Window
from warploom.ir.tensor_memory import TensorAlloc, TensorFree, TensorGemm, TensorLoad, TensorStore, TensorWindow
from warploom.ir.tiles import Tile
from warploom.isa import tcgen05
from warploom.isa.descriptors import Descriptor
from warploom.isa.machine import Address
from warploom.isa.wgmma import WARPGROUP
from warploom.layout.register import RegisterLayout, replicated, spatial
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
    return "32x32b" if window.height == 128 else "16x128b" if window.packed else "16x256b"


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
    quarter = tcgen05.fragment(form, window.shape[1] // across // tcgen05.FORMS[form].shape[1])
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
    groups, lanes = _warpgroups(window, b.group), window.height // 4
    slabs, columns = window.slabs // groups.shape[0], window.shape[1] // groups.shape[1]
    down, across = groups.thread_position(b.group.thread // WARPGROUP)
    corner = window.address + b.group.thread // 32 % 4 * (32 << 16) + down * slabs * window.pitch + across * columns
    width = math.gcd(columns, WORDS_A_TRANSFER * 32 // lanes)
    for number, (slab, column) in enumerate(itertools.product(range(slabs), range(0, columns, width))):
        yield held.run(number, width * lanes // 32), corner + slab * window.pitch + column, _form(window)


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


def product_width(total: TensorWindow, a: Window | TensorWindow, b: Window) -> int:
    """The columns of `b` that one instruction takes from a block."""
    reachable = isinstance(a, TensorWindow) or describable(a, total.height, TRANSPOSABLE_BITS)
    if reachable and b.dtype in tcgen05.KIND_OF and b.shape[0] * b.dtype.bits % 256 == 0:
        for width in reversed(divisors(b.shape[1])):
            if width <= tcgen05.MAX_N and width % 8 == 0 and describable(b.permute([1, 0]), width, TRANSPOSABLE_BITS):
                return width
    raise CompileError(
        "tcgen05 needs fp16, bf16 or fp8 operands in swizzled shared memory, N in steps of 8 and K in steps of 32 bytes"
    )


def _descriptor(operand: Window, row: int, k: int) -> Descriptor:
    descriptor = describe(operand, row, k)
    return replace(descriptor, rest=descriptor.rest | tcgen05.VERSION)


def gemm(b: Lowering, op: TensorGemm) -> None:
    total, dtype, width = op.total, op.b.dtype, product_width(op.total, op.a, op.b)
    blocks = b.kernel.cta_group
    if blocks == 2 and (total.height != 128 or total.shape[1] != 2 * width or 2 * width > tcgen05.MAX_N):
        raise CompileError(
            f"a block of a pair sums rows in steps of 128 by up to {tcgen05.MAX_N} columns, not {list(total.shape)}"
        )
    steps = range(0, op.b.shape[0], 256 // dtype.bits)
    corners = itertools.product(steps, range(total.slabs), range(0, op.b.shape[1], width))
    for number, (k, slab, column) in enumerate(corners):
        if isinstance(op.a, Window):
            left: Descriptor | Expr = _descriptor(op.a, slab * total.height, k)
        else:
            left = op.a.address + slab * op.a.pitch + k * dtype.bits // 32
        right, k_major = _descriptor(op.b.permute([1, 0]), column, k), not isinstance(left, Descriptor) or left.k_major
        shape = tcgen05.Shape(dtype, dtype, total.height * blocks, width * blocks, k_major, right.k_major).encode()
        address, accumulate = total.address + slab * total.pitch + column, TRUE if k else op.accumulate
        kind = tcgen05.KIND_OF[dtype]
        b.emit(tcgen05.Mma(kind, shape, left, right, address, accumulate, number == 0, cta_group=blocks))
