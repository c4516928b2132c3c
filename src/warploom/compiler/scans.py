"""Lowers running sums along an axis, in any layout.

The axis is a number in mixed radix, each digit of which runs over registers or over threads. What comes before an
element is what comes before it within the lowest digit, plus what comes before that digit's total within the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warploom.compiler import transfers
from warploom.compiler.context import Held, Lowering
from warploom.compiler.registers import shuffled, within_shuffles
from warploom.dtypes import DataType
from warploom.ir import operators as op
from warploom.ir import tiles
from warploom.ir.core import Map
from warploom.ir.expr import Registers, apply, const, index
from warploom.layout.register import NO_AXIS, RegisterLayout, local, replicated, spatial

MAX_PARTS = 16  # that a thread reads from shared memory in one step, if the digit can be divided so


class Step(NamedTuple):
    stride: int
    size: int
    place: int | None = None  # in a thread's number; None for a digit of registers
    by_shuffle: bool = False


def _thread_steps(b: Lowering, layout: RegisterLayout, axis: int, dtype: DataType) -> Iterator[Step]:
    place = 1
    for along, left, stride in layout.threads:
        while along == axis and left > 1:
            near = within_shuffles(b, dtype, place, left) > 1
            size = 2 if near else next((size for size in range(MAX_PARTS, 1, -1) if left % size == 0), left)
            yield Step(stride, size, place, near)
            left, stride, place = left // size, stride * size, place * size
        place *= left


def _from_others(b: Lowering, totals: Registers, size: int, place: int, copies: int) -> Registers:
    """The totals of each of the threads that differ from this one in a digit, one thread's after another's."""
    outer = replicated(copies) * spatial(1, b.group.size // (copies * size * place), 1, 1)
    own = spatial(place) * local(totals.size, 1, 1, 1)
    window = transfers.spill(b, Held(totals, outer * spatial(size, 1) * own), swizzle=False)
    layout = outer * replicated(size) * local(size, 1) * own
    return transfers.convert(b, transfers.load(b, window, layout), layout).registers


def _sums_before(b: Lowering, totals: Registers, steps: Sequence[Step], copies: int) -> Registers:
    """The digits of registers are the lowest of `totals`, in the order of their steps."""
    zero = const(-0.0 if totals.dtype.is_float else 0, totals.dtype)  # adding -0.0 changes nothing, so it costs nothing
    before = b.declare("before", totals.dtype, local(totals.size)).registers
    b.fill(before, zero)
    if not steps:
        return before
    _, size, place, by_shuffle = steps[0]
    sums = b.declare("sums", totals.dtype, local(totals.size if place else totals.size // size)).registers
    b.fill(sums, zero)
    i = index(sums.size)
    if place is None:
        for part in range(size):
            b.emit(Map(before[i * size + part], sums[i], sums.size))
            b.fill(sums, sums[i] + totals[i * size + part])
    elif by_shuffle:
        other = shuffled(b, totals, totals.size, place)
        b.fill(before, apply(op.SELECT, (b.group.thread // place % 2).equals(1), other[i], zero))
        b.fill(sums, totals[i] + other[i])
    else:
        others = _from_others(b, totals, size, place, copies)
        for part in range(size):
            b.fill(before, apply(op.SELECT, (b.group.thread // place % size).equals(part), sums[i], before[i]))
            b.fill(sums, sums[i] + others[i + part * sums.size])
    outer, i = _sums_before(b, sums, steps[1:], copies), index(before.size)
    b.fill(before, before[i] + outer[i // (before.size // sums.size)])
    return before


def scan(b: Lowering, scan: tiles.Scan) -> None:
    source, target = b.held(scan.source), b.held(scan.target)
    layout = source.layout
    along = sorted((digit for digit in layout.registers if digit.axis == scan.axis), key=lambda digit: digit.stride)
    order = RegisterLayout(layout.shape, layout.threads, (*along, *(d for d in layout.registers if d not in along)))
    steps = [*(Step(d.stride, d.size) for d in along), *_thread_steps(b, layout, scan.axis, scan.source.dtype)]
    copies = next((digit.size for digit in layout.threads[-1:] if digit.axis == NO_AXIS), 1)  # it may be a fraction
    before = _sums_before(b, transfers.convert(b, source, order).registers, sorted(steps), copies)
    transfers.convert(b, Held(before, order), target.layout, target)
