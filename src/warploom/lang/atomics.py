"""The builtins that update global memory atomically."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack

from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.isa.atomics import ORDERS, TYPES
from warploom.lang.context import emit, expect, one_of
from warploom.lang.places import Mask, Offsets, box
from warploom.lang.values import Operand, RegisterTensor, Scalar, common_shape, wanted_as
from warploom.lang.views import GlobalTensor, same_type

Order = Literal["relaxed", "acquire", "release", "acq_rel"]
Dims = Sequence[int] | None
Old = RegisterTensor | Scalar


class How(TypedDict, total=False):
    rows: RegisterTensor | None
    mask: Mask | None
    order: Order


def _update(
    kind: str,
    dst: GlobalTensor,
    values: Sequence[Operand],
    offsets: Offsets,
    dims: Dims,
    how: How,
) -> Old:
    for name in how:
        one_of(name, "an atomic's keyword", ("offsets", "dims", *How.__annotations__))
    rows, mask, order = how.get("rows"), how.get("mask"), how.get("order", "relaxed")
    types = [dtype for dtype in TYPES if kind == "add" or dtype.bits >= 32]
    if expect(dst, GlobalTensor, "dst").dtype not in types:
        raise CompileError(f"this atomic takes {', '.join(map(str, types))}, not {dst.dtype}")
    tiled = any(isinstance(value, RegisterTensor) for value in values)
    shape = common_shape(*values) if tiled or rows is None else expect(rows, RegisterTensor, "rows").shape
    window = box(dst, shape, offsets, dims, rows, mask)

    def as_tile(value: Operand) -> RegisterTensor:
        if isinstance(value, RegisterTensor):
            same_type(wanted_as(dst.dtype, value), dst)
        tile = RegisterTensor(dst.dtype, shape)
        tile.assign(value)
        return tile

    operands = tuple(as_tile(value).expr for value in values)
    old = RegisterTensor(dst.dtype, shape)
    emit(tiles.AtomicTile, kind, window, operands, old.expr, one_of(order, "`order`", ORDERS))
    return old if tiled or rows is not None else old.item()


class Atomics:
    """Each updates the elements that `store_global` would write, one at a time, and returns what they held.

    `src` is a tile, or a number for one element (or for one in each of `rows`), and the group does the update once.
    Outside the view and the `mask` the result is 0. `order`, by default "relaxed", holds for the whole group: "release"
    publishes all that it did before, and "acquire" lets it see all that was published to those elements.
    """

    def atomic_add(
        self, dst: GlobalTensor, src: Operand, *, offsets: Offsets, dims: Dims = None, **how: Unpack[How]
    ) -> Old:
        """Adds `src` to global memory, and returns the old values. It also takes 16-bit floats."""
        return _update("add", dst, [src], offsets, dims, how)

    def atomic_min(
        self, dst: GlobalTensor, src: Operand, *, offsets: Offsets, dims: Dims = None, **how: Unpack[How]
    ) -> Old:
        """Keeps the smaller of each element and `src`, and returns the old values."""
        return _update("min", dst, [src], offsets, dims, how)

    def atomic_max(
        self, dst: GlobalTensor, src: Operand, *, offsets: Offsets, dims: Dims = None, **how: Unpack[How]
    ) -> Old:
        """Keeps the larger of each element and `src`, and returns the old values."""
        return _update("max", dst, [src], offsets, dims, how)

    def atomic_exchange(
        self, dst: GlobalTensor, src: Operand, *, offsets: Offsets, dims: Dims = None, **how: Unpack[How]
    ) -> Old:
        """Writes `src`, and returns the old values."""
        return _update("exch", dst, [src], offsets, dims, how)

    def atomic_cas(
        self,
        dst: GlobalTensor,
        expected: Operand,
        src: Operand,
        *,
        offsets: Offsets,
        dims: Dims = None,
        **how: Unpack[How],
    ) -> Old:
        """Writes `src` where memory has the bits of `expected`, and returns the old values."""
        return _update("cas", dst, [expected, src], offsets, dims, how)
