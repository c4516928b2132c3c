"""Lowers the operations from register tiles to register tiles."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from warploom.compiler import transfers
from warploom.compiler.context import Held, Lowering
from warploom.compiler.transfers import convert, element_at
from warploom.dtypes import DataType, float64, int32, int64, uint32, uint64, unsigned
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.core import Let, Map
from warploom.ir.expr import Element, Expr, Registers, apply, as_expr, bitcast, cast, index, substitute
from warploom.ir.memory import Window
from warploom.ir.operators import AND, NEG, OR, SHL, SHR, XOR, Operator
from warploom.isa.debug import Print
from warploom.isa.memory import ShuffleXor
from warploom.layout.register import NO_AXIS, Digit, RegisterLayout, local


def compute(b: Lowering, op: tiles.Compute) -> None:
    target = (
        Held(b.arrays[op.target], op.target.layout) if op.target.layout and tiles.is_fill(op) else b.held(op.target)
    )
    layout, i = target.layout, index(target.registers.size)

    def coordinate(part: Expr) -> Expr | None:
        if isinstance(part, tiles.Coordinate):
            return as_expr(layout.position(b.group.thread, i)[part.axis], int32)
        return None

    value = transfers.reader(b, substitute(op.value, coordinate), layout)
    b.fill(target.registers, value(np.arange(layout.num_registers)))


def _gather(
    b: Lowering, op: tiles.Permute | tiles.Reshape | tiles.Slice, wanted: np.ndarray, view: Callable[[Window], Window]
) -> None:
    """`wanted` is the target's table in the source's coordinates; `view` does the same to a copy in shared memory."""
    source, target = b.held(op.source), b.held(op.target)
    if value := element_at(source, wanted):
        return b.fill(target.registers, value)
    b.remark(f"{op.target} is gathered from other threads through shared memory")
    window = transfers.spill(b, source, swizzle=not isinstance(op, tiles.Reshape))
    convert(b, transfers.load(b, view(window), target.layout, target), target.layout, target)


def permute(b: Lowering, op: tiles.Permute) -> None:
    _gather(b, op, b.held(op.target).layout.table[np.argsort(op.order)], lambda window: window.permute(op.order))


def reshape(b: Lowering, op: tiles.Reshape) -> None:
    layout = b.held(op.target).layout
    flat = np.ravel_multi_index(tuple(layout.table), layout.shape) if layout.shape else layout.table.sum(axis=0)
    wanted = np.array(np.unravel_index(flat, op.source.shape)) if op.source.shape else layout.table[:0]
    _gather(b, op, wanted, lambda window: b.scratch(window.dtype, layout.shape, swizzle=False))  # the same bytes


def slice_(b: Lowering, op: tiles.Slice) -> None:
    wanted = b.held(op.target).layout.table + np.reshape(op.offsets, (-1, 1, 1))
    _gather(b, op, wanted, lambda window: window.part(op.offsets, op.target.shape))


def insert(b: Lowering, op: tiles.Insert) -> None:
    source, target = b.held(op.source), b.held(op.target)
    part = target.layout.resize(op.source.shape)
    if part and (slot := element_at(target, part.table + np.array(op.offsets, int).reshape(-1, 1, 1))):
        source = convert(b, source, part)
        return b.emit(Map(slot, source.registers[index(part.num_registers)], part.num_registers))
    b.remark(f"{op.source} is put into {op.target} through shared memory")
    window = transfers.spill(b, target)
    transfers.store(b, window.part(op.offsets, op.source.shape), transfers.recast(b, source, window.dtype))
    b.sync()
    convert(b, transfers.load(b, window, target.layout, target), target.layout, target)


def reinterpret(b: Lowering, op: tiles.Reinterpret) -> None:
    source, target = b.held(op.source), b.held(op.target)
    result = target
    if op.repack:
        # Both sides follow from the layout of the wider elements, each of which is a run of narrow ones.
        wide = op.source if op.source.dtype.bits > op.target.dtype.bits else op.target
        coarse = target.layout.repack(wide.shape[-1]) or source.layout
        before, after = (coarse * local(tile.shape[-1] // wide.shape[-1]) for tile in (op.source, op.target))
        source = convert(b, source, before)
        result = target if after == target.layout else b.declare("bits", op.target.dtype, after)
    elif source.registers.size * op.source.dtype.bits != target.registers.size * op.target.dtype.bits:
        raise CompileError(
            f"each thread holds {source.registers.size} {op.source.dtype} values, which are not the bits of the "
            f"{target.registers.size} {op.target.dtype} values in this layout: pin the source with `annotate_layout`"
        )
    word = uint32 if result.registers.word_bits == 32 else op.target.dtype
    i = index(result.registers.words)
    b.emit(Map(Element(result.registers, i, word), Element(source.registers, i, word), result.registers.words))
    convert(b, result, target.layout, target)


def _fold(b: Lowering, held: Held, shape: tuple[int, ...], operator: Operator) -> Held:
    """Combines each thread's own elements, in a tree. Threads that shared a row now each hold a partial result."""
    kept = tuple(d for d in held.layout.registers if shape[d.axis] > 1)
    folded = tuple(d for d in held.layout.registers if shape[d.axis] == 1)
    order = RegisterLayout(held.layout.shape, held.layout.threads, kept + folded)
    work = convert(b, held, order, b.declare("partial", held.registers.dtype, order)).registers
    results, parts = (math.prod(d.size for d in digits) for digits in (kept, folded))
    while parts > 1:
        pairs = parts // 2
        parts -= pairs
        i = index(pairs * results)
        b.emit(Map(work[i], apply(operator, work[i], work[i + parts * results]), pairs * results))
    return Held(work, held.layout.collapse(shape))


def within_shuffles(b: Lowering, dtype: DataType, place: int, size: int) -> int:
    """How many values of a digit of the thread's number, from its low end, are lanes that can exchange this type."""
    lanes = b.target.warp_size if b.group.is_whole(b.target.warp_size) and dtype.bits >= 32 else 1
    return math.gcd(size, lanes // place) if lanes % place == 0 else 1


def shuffled(b: Lowering, source: Registers, count: int, flip: int) -> Registers:
    """The first `count` elements of the lane whose number differs in the bits of `flip`."""
    other, i = b.declare("other", source.dtype, local(count)).registers, index(count)
    if source.dtype.bits == 32:
        b.emit(ShuffleXor(Element(other, i, uint32), Element(source, i, uint32), flip, count=count))
        return other
    halves, j = b.declare("halves", uint32, local(2 * count)).registers, index(2 * count)
    b.fill(halves, cast(apply(SHR, bitcast(source[j // 2], uint64), cast(j % 2 * 32, uint64)), uint32))
    theirs = shuffled(b, halves, 2 * count, flip)
    low, high = (cast(theirs[i * 2 + half], uint64) for half in range(2))
    b.fill(other, bitcast(apply(OR, low, apply(SHL, high, 32)), source.dtype))
    return other


def _blended(bit: Expr, one: Expr, zero: Expr) -> Expr:
    """By masks: clang would turn a choice between elements into one of addresses, and keep the array in memory."""
    words = unsigned(one.dtype.bits)
    first, second, mask = bitcast(one, words), bitcast(zero, words), apply(NEG, cast(bit, words))
    return bitcast(apply(XOR, second, apply(AND, apply(XOR, first, second), mask)), one.dtype)


def localize(b: Lowering, op: tiles.Localize) -> None:
    held, target = b.held(op.source), b.held(op.target)
    while (step := held.layout.trade(op.axis)) and within_shuffles(b, op.source.dtype, step[0], 2) == 2:
        (bit, before, after), half = step, held.layout.num_registers // 2
        own, i, upper = convert(b, held, before).registers, index(half), b.group.thread // bit % 2
        sent, held = b.declare("sent", own.dtype, local(half)).registers, b.declare("traded", own.dtype, after)
        b.fill(sent, _blended(upper, own[i], own[i + half]))
        received = shuffled(b, sent, half, bit)
        b.emit(Map(held.registers[i], _blended(upper, received[i], own[i]), half))
        b.emit(Map(held.registers[i + half], _blended(upper, own[i + half], received[i]), half))
    convert(b, held, target.layout, target)


def reduce(b: Lowering, op: tiles.Reduce) -> None:
    source, target, shape = b.held(op.source), b.held(op.target), op.target.shape
    partial = _fold(b, source, shape, op.operator)
    work, count = partial.registers, partial.layout.num_registers

    # Lanes combine by shuffles. What they cannot reach becomes a new first axis, of partial results.
    threads, place, parts = [], 1, 1
    for digit in source.layout.threads:
        if digit.axis == NO_AXIS or shape[digit.axis] > 1:
            threads.append(digit if digit.axis == NO_AXIS else digit._replace(axis=digit.axis + 1))
        else:
            near = within_shuffles(b, work.dtype, place, digit.size)
            for bit in range(near.bit_length() - 1):
                other, i = shuffled(b, work, count, place << bit), index(count)
                b.emit(Map(work[i], apply(op.operator, work[i], other[i]), count))
            threads += [Digit(NO_AXIS, near, 0), Digit(0, digit.size // near, parts)]
            parts *= digit.size // near
        place *= digit.size
    if parts > 1:
        spread = RegisterLayout((parts, *shape), tuple(threads), partial.layout.with_rank(len(shape) + 1).registers)
        window = transfers.spill(b, Held(work, spread))
        everyone = transfers.load(b, window, local(parts, *[1] * len(shape)) * target.layout)
        total = _fold(b, everyone, (1, *shape), op.operator)
        partial = Held(total.registers, total.layout.with_rank(len(shape)))
    convert(b, partial, target.layout, target)


def item(b: Lowering, op: tiles.Item) -> None:
    b.emit(Let(op.var, b.held(op.source).registers[0]))


def print_tile(b: Lowering, op: tiles.PrintTile) -> None:
    held = b.held(op.source)
    i, real = index(held.registers.size), op.source.dtype.is_float
    position = [cast(as_expr(at), int64) for at in held.layout.position(b.group.thread, i)]
    line = f"{op.label.replace('%', '%%')}[{', '.join(['%d'] * len(position))}] = {'%g' if real else '%d'}\n"
    value = cast(held.registers[i], float64 if real else int64)
    b.emit(Print(line, (*position, value), transfers.first_copy(b, held.layout), count=held.registers.size))
