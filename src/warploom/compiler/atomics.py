"""Lowers an atomic update of a tile. Its order holds for the whole group, and every thread learns the old values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from warploom import dtypes as t
from warploom.compiler import transfers
from warploom.compiler.context import Held, Lowering
from warploom.dtypes import DataType
from warploom.ir.core import all_blocks, walk
from warploom.ir.expr import TRUE, Element, Expr, const, index
from warploom.ir.kernel import Kernel
from warploom.ir.memory import Window
from warploom.ir.tiles import AtomicTile, Item
from warploom.isa.atomics import ACQUIRING, RELEASING, Atomic
from warploom.layout.register import RegisterLayout


def drop_unread_results(kernel: Kernel) -> None:
    """An atomic whose old values nobody reads need not wait for them."""
    atomics = {op.old: op for op in walk(kernel.body) if isinstance(op, AtomicTile)}
    if not atomics:
        return
    mentions = Counter(
        part for statement in walk(kernel.body) for part in statement.operands() if isinstance(part, Expr)
    )
    unread = {s for s in walk(kernel.body) if isinstance(s, Item) and s.source in atomics and mentions[s.var] == 1}
    mentions.subtract(item.source for item in unread)
    for block in all_blocks(kernel.body):
        block[:] = [statement for statement in block if statement not in unread]
    for old, op in atomics.items():
        op.old = old if old and mentions[old] > 2 else None  # its birth, and the atomic


def _cases(kind: str, held: Held, i: Expr) -> Iterator[tuple[str, DataType, Expr]]:
    """The instructions that make up the operation, and the values for which each serves."""
    dtype = held.registers.dtype
    signed, unsigned = t.int32 if dtype.bits == 32 else t.int64, t.unsigned(dtype.bits)
    if kind in ("exch", "cas"):
        yield kind, unsigned, TRUE
    elif kind == "add" or not dtype.is_float:
        yield kind, dtype, TRUE
    else:  # a float's bits rise with it if it is positive, and otherwise fall
        bits = Element(held.registers, i, signed)
        yield kind, signed, bits >= 0
        yield "max" if kind == "min" else "min", unsigned, bits < 0


def _in_pairs(b: Lowering, window: Window, layout: RegisterLayout) -> RegisterLayout | None:
    """The order in which a thread can add 16-bit floats two at a time, if there is one."""
    axis = window.contiguous_axis
    if b.target.vendor != "nvidia" or window.dtype.bits != 16 or axis is None or transfers.splits_vectors(window):
        return None
    return layout.with_vector(axis, 2) if window.vector_length() > 1 else None


def _update(b: Lowering, op: AtomicTile, layout: RegisterLayout, length: int, old: Held | None) -> None:
    count, bits = layout.num_registers // length, t.unsigned(op.window.dtype.bits * length)
    i = index(count)
    values = [transfers.convert(b, b.held(value), layout) for value in op.values]
    operands = tuple(Element(held.registers, i, bits) for held in values)
    result = Element(old.registers, i, bits) if old else None
    address, inside = transfers.Places(b, op.window, layout).vectors(length)
    for kind, dtype, serves in _cases(op.kind, values[-1], i):
        mask = transfers.first_copy(b, layout) & inside & serves
        flushes = b.target.vendor == "nvidia" and dtype is t.float32
        b.emit(Atomic(kind, dtype, result, address, operands, mask, op.order, flushes, count=count))


def atomic(b: Lowering, op: AtomicTile) -> None:
    layout, dtype = b.held(op.values[-1]).layout, op.window.dtype
    layout, length = (paired, 2) if (paired := _in_pairs(b, op.window, layout)) else (layout, 1)
    old = b.declare("old", dtype, layout) if op.old else None
    if old:
        b.fill(old.registers, const(0, dtype))
    if op.order in RELEASING:
        b.sync()
    _update(b, op, layout, length, old)
    if old and layout.whole_copies > 1:  # only the first copy has them; passing them on is a barrier too
        old = transfers.load(b, transfers.spill(b, old), layout)
    elif op.order in ACQUIRING:
        b.sync()
    if op.old and old:
        target = b.held(op.old)
        transfers.convert(b, old, target.layout, target)
