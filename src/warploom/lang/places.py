"""The part of a global view that a move names: a box, rows chosen by a tile, or single elements, under a mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from warploom import dtypes as t
from warploom.errors import CompileError
from warploom.ir.expr import TRUE, Expr, as_expr, cast
from warploom.ir.memory import Window
from warploom.lang.context import expect, listed
from warploom.lang.values import Bool, Int, Operand, RegisterTensor, common_shape, common_type, index_expr, to_expr
from warploom.lang.views import GlobalTensor
from warploom.layout.register import NO_AXIS

Mask = RegisterTensor | Bool


def must_broadcast(value: Operand, shape: Sequence[int], name: str) -> None:
    own = common_shape(value)
    if len(own) > len(shape) or any(size not in (1, full) for size, full in zip(own[::-1], shape[::-1], strict=False)):
        raise CompileError(f"`{name}` has the shape {list(own)}, which does not broadcast to {list(shape)}")


def _condition(mask: Mask | None, shape: Sequence[int]) -> Expr:
    if mask is None:
        return TRUE
    if common_type(mask) is not t.boolean:
        raise CompileError(f"`mask` must be boolean, not {mask!r}: compare it, as in `mask != 0`")
    must_broadcast(mask, shape, "mask")
    return to_expr(mask)


def _indices(value: RegisterTensor | Int, name: str) -> Expr:
    if not isinstance(value, RegisterTensor):
        return index_expr(value, wide=True)
    if value.dtype.is_float or value.dtype is t.boolean:
        raise CompileError(f"`{name}` must be integers, not {value!r}")
    return cast(value.expr, t.int32 if value.dtype.limits[1] <= t.int32.limits[1] else t.int64)


def box(
    view: GlobalTensor,
    shape: Sequence[int],
    offsets: Sequence[Int],
    dims: Sequence[int] | None = None,
    rows: RegisterTensor | None = None,
    mask: Mask | None = None,
) -> Window:
    window = replace(view.window(offsets, shape, dims), where=_condition(mask, shape))
    if rows is None:
        return window
    column = (*shape[:1], *[1] * (len(shape) - 1))
    if not shape or expect(rows, RegisterTensor, "rows").shape not in (column[:1], column):
        raise CompileError(f"`rows` needs an index for each row of a tile of shape {list(shape)}, and is {rows!r}")
    chosen, origin = _indices(rows.reshape(*column), "rows"), list(window.origin)
    start = origin[window.axes[0]]
    # In 32 bits, a wild index could wrap round into the view.
    origin[window.axes[0]] = chosen if start == as_expr(0) else cast(start, t.int64) + cast(chosen, t.int64)
    return replace(window, origin=tuple(origin), axes=(NO_AXIS, *window.axes[1:]))


def elements(
    view: GlobalTensor, indices: Sequence[RegisterTensor | Int], mask: Mask | None, shape: Sequence[int] | None = None
) -> Window:
    """Without `shape`, the tile has the one that the indices and the mask broadcast to."""
    if len(listed(indices, "`indices`")) != len(view.axes):
        raise CompileError(f"the view has {len(view.axes)} axes, so it needs as many indices, not {list(indices)}")
    shape = common_shape(*indices, mask) if shape is None else tuple(shape)
    origin = list(view.origin)
    for axis, at in zip(view.axes, indices, strict=True):
        must_broadcast(at, shape, "indices")
        origin[axis] = _indices(at, "indices")
    return Window(view.memory, tuple(origin), (NO_AXIS,) * len(shape), shape, where=_condition(mask, shape))
