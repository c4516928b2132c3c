"""Lowers `copy_async` to gfx950's direct loads to LDS, and its batches to counts of those loads.

A load's lanes land side by side, whatever they read. So a tile is filled in the order of its bytes, and each lane reads
the piece that the tile's swizzle puts in its place.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from warploom.compiler import transfers
from warploom.compiler.context import Lowering
from warploom.compiler.transfers import buffer_offset, corner, within_reach
from warploom.ir import core
from warploom.ir.core import Block, all_blocks, walk
from warploom.ir.expr import TRUE, Expr, index
from warploom.ir.kernel import Kernel
from warploom.ir.memory import SharedMemory, Window
from warploom.ir.tiles import CopyTile, tiles_in
from warploom.isa.buffer import MOST_PENDING, WAVE, DirectLoad, DirectWait
from warploom.isa.cp_async import CopyCommit, CopyWait
from warploom.isa.machine import Address
from warploom.layout.register import Digit, RegisterLayout
from warploom.layout.shared import apply_swizzle

WIDTHS = 16, 4  # bytes of a lane

Counts = tuple[int, ...]  # the fewest loads since each of the latest commits, the last one first


def reading_lane(start: Expr, lane: Expr, width: int, unscramble: Callable[[Expr], Expr]) -> Expr:
    """Which of a load's pieces belongs in this lane's place. `start` counts from that of the tile."""
    return unscramble(start + lane * width) // width % WAVE


def _in_order(tile: Window, length: int) -> tuple[RegisterLayout, int] | None:
    """Numbers the vectors of a shared tile as they lie before the swizzle, and counts the first that leave no gap."""
    assert isinstance(tile.memory, SharedMemory)
    layout, steps = tile.memory.layout, []
    for axis, (along, size) in enumerate(zip(tile.axes, tile.shape, strict=True)):
        unit = length if axis == tile.contiguous_axis else 1
        if layout.swizzle and along == len(layout.shape) - 1:
            if size % layout.strip or tile.origin[along].multiple % layout.strip:
                return None
            steps.append((layout.strip_bytes, Digit(axis, size // layout.strip, layout.strip)))
            size = layout.strip
        steps.append((layout.strides[along] * unit, Digit(axis, size // unit, unit)))
    steps, dense = sorted(step for step in steps if step[1].size > 1), 1
    for stride, digit in steps:
        dense *= digit.size if stride == dense * length * tile.dtype.nbytes else 1
    return RegisterLayout(tile.shape, threads=tuple(digit for _, digit in steps)), dense


def _load(b: Lowering, op: CopyTile, width: int) -> list[DirectLoad] | None:
    """Rounds in which every wave loads, and one for what is left."""
    source, tile, length = op.source, op.target, width // op.source.dtype.nbytes
    alike = source.contiguous_axis == tile.contiguous_axis
    if not 0 < length <= (min(source.vector_length(), tile.vector_length()) if alike else 1):
        return None
    if (found := _in_order(tile, length)) is None or (found[1] % WAVE and found[1] < found[0].num_threads):
        return None
    assert isinstance(tile.memory, SharedMemory)
    vectors, layout, lane = found[0], tile.memory.layout, b.kernel.lane
    rounds, left = divmod(vectors.num_threads, b.group.size)
    loads = []
    for first, count, mask in (0, rounds, TRUE), (rounds, min(left, 1), b.group.thread < left):
        if count:
            number = (first + index(count)) * b.group.size + b.group.thread - lane
            start = layout.unswizzled(tile.locate(vectors.thread_position(number)))
            if layout.swizzle and start.multiple % (WAVE * width):
                return None
            swizzle = partial(apply_swizzle, width=layout.swizzle)
            at = vectors.thread_position(
                number + (reading_lane(start, lane, width, swizzle) if layout.swizzle else lane)
            )
            reading = corner(source), buffer_offset(source, at), source.contains(at)
            loads.append(DirectLoad(Address(tile.memory.base + start), *reading, mask, width, count=count))
    return loads


def copy(b: Lowering, op: CopyTile) -> None:
    """Directly if it can be, and otherwise as on any target."""
    plain = not tiles_in(op.source.where) and within_reach(op.source)
    if b.target.has("direct_loads") and b.group.is_whole(WAVE) and plain:
        for width in WIDTHS:
            if loads := _load(b, op, width):
                for load in loads:
                    b.emit(load)
                return
    transfers.copy(b, op)


def count_direct_loads(kernel: Kernel) -> None:
    """The hardware knows no batches: it counts a wave's unfinished loads, which end in order.

    So a wait may leave as many as have been issued since its batch was closed, on the path that issues the fewest.
    """
    if not kernel.target.has("direct_loads"):
        return
    waits = {wait: MOST_PENDING for wait in walk(kernel.body) if isinstance(wait, CopyWait)}
    never = (MOST_PENDING,) * (1 + max((wait.pending for wait in waits), default=0))

    def least(*paths: Counts) -> Counts:
        return tuple(map(min, zip(*paths, strict=True)))

    def follow(block: Block, counts: Counts, jumps: list[Counts]) -> Counts:
        for statement in block:
            match statement:
                case DirectLoad(mask=mask) if mask == TRUE:
                    counts = tuple(min(count + statement.count, MOST_PENDING) for count in counts)
                case CopyCommit():
                    counts = (0, *counts[:-1])
                case CopyWait(pending):
                    waits[statement] = min(waits[statement], counts[pending])
                case core.If(_, then, otherwise):
                    counts = least(follow(then, counts, jumps), follow(otherwise, counts, jumps))
                case core.Scope(body):
                    counts = least(counts, follow(body, counts, jumps))
                case core.For(body) | core.Loop(body):
                    inner: list[Counts] = []
                    while (after := least(counts, follow(body, counts, inner), *inner)) != counts:
                        counts = after
                case core.Break() | core.Continue():
                    jumps.append(counts)
        return counts

    follow(kernel.body, never, [])
    loads = any(isinstance(statement, DirectLoad) for statement in walk(kernel.body))
    for block in all_blocks(kernel.body):
        block[:] = [
            DirectWait(waits[statement], span=statement.span) if isinstance(statement, CopyWait) else statement
            for statement in block
            if not isinstance(statement, CopyCommit) and (loads or not isinstance(statement, CopyWait))
        ]
