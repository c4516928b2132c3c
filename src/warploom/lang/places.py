"""The part of a global view that a move names: a box, rows chosen by a tile, or single elements, under a mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from warploom import dtypes as t
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.expr import TRUE, Expr, as_expr, cast
from warploom.ir.memory import Window
from warploom.lang.context import emit, expect, listed
from warploom.lang.values import Bool, Int, Operand, RegisterTensor, common_shape, common_type, index_expr, to_expr
from warploom.lang.views import GlobalTensor
from warploom.layout.register import NO_AXIS

Mask = RegisterTensor | Bool
Offsets = Sequence[Int | RegisterTensor]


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


def _for_each_row(indices: RegisterTensor, shape: Sequence[int], name: str) -> Expr:
    column = (*shape[:1], *[1] * (len(shape) - 1))
    if not shape or expect(indices, RegisterTensor, name).shape not in (column[:1], column):
        raise CompileError(f"`{name}` needs an index for each row of a tile of shape {list(shape)}, not {indices!r}")
    return _indices(indices.reshape(*column), name)


def box(
    view: GlobalTensor,
    shape: Sequence[int],
    offsets: Offsets,
    dims: Sequence[int] | None = None,
    rows: RegisterTensor | None = None,
    mask: Mask | None = None,
) -> Window:
    """An offset that is a tile differs from row to row."""
    given = dict(enumerate(listed(offsets, "`offsets`")))
    varying = {dim: at for dim, at in given.items() if isinstance(at, RegisterTensor) and math.prod(at.shape) > 1}
    window = view.window([0 if dim in varying else at for dim, at in given.items()], shape, dims)
    origin, axes = list(window.origin), window.axes
    for dim, indices in varying.items():
        if view.axes[dim] in axes:
            raise CompileError("a tile of offsets is for an axis that the moved tile does not span: use `rows=`")
        origin[view.axes[dim]] = _for_each_row(indices, shape, "offsets")
    if varying and rows is None:  # neighbouring rows are no longer neighbours in memory
        rows = RegisterTensor(t.int32, shape[:1])
        emit(tiles.Compute, rows.expr, tiles.Coordinate(0, t.int32))
    if rows is not None:
        chosen = _for_each_row(rows, shape, "rows")
        start = origin[axes[0]]  # in 32 bits, its sum with a wild index could wrap round into the view
        origin[axes[0]] = chosen if start == as_expr(0) else cast(start, t.int64) + cast(chosen, t.int64)
        axes = (NO_AXIS, *axes[1:])
    return replace(window, origin=tuple(origin), axes=axes, where=_condition(mask, shape))


def elements(view: GlobalTensor, indices: Offsets, mask: Mask | None, shape: Sequence[int] | None = None) -> Window:
    """Without `shape`, the tile has the one that the indices and the mask broadcast to."""
    if len(listed(indices, "`indices`")) != len(view.axes):
        raise CompileError(f"the view has {len(view.axes)} axes, so it needs as many indices, not {list(indices)}")
    shape = common_shape(*indices, mask) if shape is None else tuple(shape)
    origin = list(view.origin)
    for axis, at in zip(view.axes, indices, strict=True):
        must_broadcast(at, shape, "indices")
        origin[axis] = _indices(at, "indices")
    return Window(view.memory, tuple(origin), (NO_AXIS,) * len(shape), shape, where=_condition(mask, shape))
