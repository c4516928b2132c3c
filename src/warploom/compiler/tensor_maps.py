"""Describes a box of a view to the copy engine, as a tensor map and coordinates in it.

A map is made before the launch. If the view's start or sizes are known only to the kernel, the map is that of a
sliding view, and the coordinates carry the rest. Two added axes reach any multiple of 16 bytes, since addresses wrap
at 64 bits. An axis of unknown size is given a huge one, and the box is put as far from its end as from the true end.
"""

from __future__ import annotations

from collections.abc import Sequence

from warploom.compiler.context import Lowering
from warploom.dtypes import int32, int64
from warploom.errors import CompileError
from warploom.ir import operators as op
from warploom.ir.expr import TRUE, Expr, Var, apply, as_expr, cast, inlined
from warploom.ir.kernel import Kernel, MapParameter
from warploom.ir.memory import GlobalMemory, Window
from warploom.isa.tma import MAX_RANK, PIECE

HUGE = 0x7FFF0000  # a box at its end still has 32-bit coordinates
STEPS = 1 << 30  # of each added axis
MAX_SLIDING_RANK = MAX_RANK - 2

Description = tuple[MapParameter, tuple[Expr, ...]]  # coordinates go innermost first


def _known_before_launch(kernel: Kernel, *values: Expr) -> bool:
    return all(part in kernel.scalars for value in values for part in inlined(value).walk() if isinstance(part, Var))


def _obstacle(kernel: Kernel, box: Window) -> str | None:
    """Why a sliding view cannot stand for this one."""
    memory = box.memory
    assert isinstance(memory, GlobalMemory)
    length = memory.shape[box.axes[-1]]
    if not _known_before_launch(kernel, *(memory.strides[axis] for axis in box.axes)):
        return "the strides of the tile's axes must be made of parameters"
    if not _known_before_launch(kernel, length) and length.multiple * box.dtype.nbytes % PIECE:
        return f"its rows' length must be made of parameters, or be a known multiple of {PIECE} bytes"
    return f"the tile may have at most {MAX_SLIDING_RANK} axes" if len(box.axes) > MAX_SLIDING_RANK else None


def can_describe(kernel: Kernel, box: Window) -> bool:
    """For a matrix in an aligned view: whether enough of that view is known before the launch."""
    return _obstacle(kernel, box) is None


def _parameter(b: Lowering, memory: GlobalMemory, box: Sequence[int], swizzle: int) -> MapParameter:
    """The axes of `memory` go innermost first."""
    offset, size = inlined(memory.offset), memory.dtype.nbytes
    shape, strides = tuple(map(inlined, memory.shape)), tuple(inlined(stride) * size for stride in memory.strides[1:])
    sides = (*box, *[1] * (len(shape) - len(box)))
    wanted = MapParameter(f"{memory.pointer.name}_map", memory.pointer, offset, size, shape, strides, sides, swizzle)
    existing = next((known for known in b.kernel.maps if vars(known) == vars(wanted)), None)
    if existing is None:
        b.kernel.maps.append(wanted)
    return existing or wanted


def _slid(b: Lowering, start: Expr, side: int, size: Expr) -> Expr:
    """The coordinate at which a huge axis clips a box as an axis of `size` clips it at `start`."""
    before, fits = start < 0, size >= start + side
    b.check(
        apply(op.OR, apply(op.OR, start >= 0, fits), size < 1),
        "a TMA box cannot overhang both ends of an axis whose size is not made of parameters, "
        f"and this one of {side} starts at {{}} in {{}}",
        start,
        size,
    )
    from_start = apply(op.SELECT, fits, apply(op.MAX, start, -side), as_expr(HUGE, int64))
    from_end = as_expr(HUGE, int64) - apply(op.MIN, apply(op.MAX, size - start, 0), side)
    return b.let("coordinate", apply(op.SELECT, before, from_start, from_end))


def _sliding(b: Lowering, box: Window, swizzle: int) -> Description:
    memory = box.memory
    assert isinstance(memory, GlobalMemory)
    origin, sizes = ([cast(value, int64) for value in values] for values in (box.origin, memory.shape))
    position = [as_expr(0, int64)] * len(origin)
    inside: Expr = TRUE
    for axis, (start, size) in enumerate(zip(origin, sizes, strict=True)):
        if axis not in box.axes:
            inside &= (start >= 0) & (start < size)
        elif _known_before_launch(b.kernel, size):
            position[axis] = start
        else:
            position[axis], sizes[axis] = _slid(b, start, box.shape[box.axes.index(axis)], size), as_expr(HUGE)
    moved = memory.distance([start - at for start, at in zip(origin, position, strict=True)])
    pieces = b.let("pieces", (memory.offset + moved) // PIECE)
    near = apply(op.SELECT, inside, pieces % STEPS, as_expr(STEPS, int64))

    order, step = box.axes[::-1], as_expr(PIECE // box.dtype.nbytes, int64)
    shape = (*(sizes[axis] for axis in order), as_expr(STEPS), as_expr(STEPS))
    strides = (*(memory.strides[axis] for axis in order), step, step * STEPS)
    described = GlobalMemory(memory.pointer, as_expr(0, int64), box.dtype, shape, strides)
    coordinates = (*(position[axis] for axis in order), near, pieces // STEPS % STEPS)
    return _parameter(b, described, box.shape[::-1], swizzle), tuple(cast(at, int32) for at in coordinates)


def describe(b: Lowering, box: Window, swizzle: int) -> Description:
    """The box's last axis is the view's contiguous one."""
    memory = box.memory
    assert isinstance(memory, GlobalMemory)
    if _known_before_launch(b.kernel, memory.offset, *memory.shape, *memory.strides):
        order = [*box.axes[::-1], *(axis for axis in reversed(range(len(box.origin))) if axis not in box.axes)]
        shape, strides = (tuple(values[axis] for axis in order) for values in (memory.shape, memory.strides))
        described = GlobalMemory(memory.pointer, memory.offset, box.dtype, shape, strides)
        return _parameter(b, described, box.shape[::-1], swizzle), tuple(cast(box.origin[a], int32) for a in order)
    if obstacle := _obstacle(b.kernel, box):
        raise CompileError(f"for TMA on a view that the kernel itself works out, {obstacle}: or use `copy_async`")
    return _sliding(b, box, swizzle)
