"""Lowers a copy by the copy engine: cuts the tile into boxes that the engine can move, and keeps stores in bounds."""

from __future__ import annotations

import itertools
import math

from warploom.compiler import transfers
from warploom.compiler.context import Lowering
from warploom.compiler.tensor_maps import describe
from warploom.dtypes import int32, int64
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.core import For, Let
from warploom.ir.expr import Const, Expr, Var, apply, as_expr, cast
from warploom.ir.memory import GlobalMemory, SharedMemory, Window
from warploom.ir.operators import MAX
from warploom.isa import tma
from warploom.isa.mbarrier import BarrierExpect
from warploom.isa.sync import FenceProxy
from warploom.layout.register import local
from warploom.layout.shared import SharedLayout


def _box(tile: Window, layout: SharedLayout) -> list[int]:
    """The largest part of the tile that is dense in shared memory. Its axes are in the memory's order."""
    last = len(layout.shape) - 1
    if tile.axes[-1] != last or layout.strides[last] != layout.element_bytes:
        raise CompileError("TMA needs a shared tile whose rows are contiguous")
    if layout.swizzle and (tile.shape[-1] % layout.strip or tile.origin[last].multiple % layout.strip):
        raise CompileError(f"TMA moves whole strips of a swizzled tile: slice its columns in steps of {layout.strip}")
    box = [1] * len(tile.shape)
    dense = layout.element_bytes
    for d in reversed(range(len(box))):
        if layout.strides[tile.axes[d]] != dense and tile.shape[d] > 1:
            break
        whole = layout.strip if layout.swizzle and tile.axes[d] == last else tile.shape[d]
        sizes = [size for size in range(min(whole, tma.MAX_BOX), 0, -1) if whole % size == 0]
        box[d] = next((size for size in sizes if size == whole or dense * size % tma.ALIGNMENT == 0), 0)
        if not box[d]:
            raise CompileError(
                f"TMA moves at most {tma.MAX_BOX} elements along an axis, in pieces that start on {tma.ALIGNMENT} "
                f"bytes, and a side of {whole} cannot be cut so: choose a rounder size"
            )
        dense *= box[d]
    if box[-1] * layout.element_bytes % 16:
        raise CompileError(f"TMA needs rows of a multiple of 16 bytes, and these have {box[-1] * layout.element_bytes}")
    return box


def _move_boxes(b: Lowering, op: tiles.BulkCopy, tile: Window, view: Window) -> None:
    assert isinstance(tile.memory, SharedMemory)
    layout = tile.memory.layout
    box = _box(tile, layout)
    for corner in itertools.product(*(range(0, size, step) for size, step in zip(tile.shape, box, strict=True))):
        parameter, position = describe(b, view.part(corner, box), layout.swizzle)
        start = tile.memory.base + layout.unswizzled(tile.locate(corner))
        if op.barrier is not None:
            b.emit(tma.TmaLoad(parameter, position, start, op.barrier, op.multicast, op.evict, op.cta_group))
        elif op.kind == "store":
            b.emit(tma.TmaStore(parameter, position, start))
        else:
            b.emit(tma.TmaPrefetch(parameter, position))


def _store_piece(b: Lowering, tile: Window, view: Window, column: Expr) -> None:
    """The thread itself stores 16 bytes of each row, from this column of the tile, as far as the view goes."""
    *heights, width = tile.shape
    piece = tma.PIECE // tile.dtype.nbytes
    row = Var("row", int32, (0, math.prod(heights) - 1))
    start = Var("column", int32, (0, width - piece), piece)
    corner = [*local(*heights).register_position(row), start]
    shape = [*[1] * len(heights), piece]
    rows = For([], row, as_expr(0), as_expr(math.prod(heights)), as_expr(1))
    b.emit(Let(start, cast(column, int32)))
    b.emit(rows)
    with b.into(rows.body), b.only_if(view.contains(corner)):
        transfers.store(b, view.part(corner, shape), transfers.load(b, tile.part(corner, shape), local(*shape)))
    b.emit(FenceProxy("global"))  # the author takes these for the engine's stores, which a TMA load may simply follow


def _store_ragged_rows(b: Lowering, op: tiles.BulkCopy, tile: Window, view: Window) -> None:
    """The engine would fill out each row's last 16 bytes, so it gets a view that stops before them."""
    axis, piece = view.axes[-1], tma.PIECE // tile.dtype.nbytes
    length = view.memory.shape[axis]
    whole = length // piece * piece
    with b.only_if(whole >= piece):
        _move_boxes(b, op, tile, view.with_extent(axis, apply(MAX, whole, piece)))  # a tensor map cannot be empty
    column = cast(whole, int64) - cast(view.origin[axis], int64)
    with b.only_if((whole < length) & (column >= 0) & (column < tile.shape[-1])):
        _store_piece(b, tile, view, column)


def bulk_copy(b: Lowering, op: tiles.BulkCopy) -> None:
    by_address = sorted(range(len(op.shared.axes)), key=op.shared.axes.__getitem__)
    tile, view = op.shared.permute(by_address), op.remote.permute(by_address)
    assert isinstance(view.memory, GlobalMemory)
    if not tile.axes or view.memory.strides[view.axes[-1]] != Const(1, int64):
        raise CompileError("TMA cannot transpose: the shared tile's rows must run along the view's contiguous axis")
    if len(view.origin) > tma.MAX_RANK or tile.rank is not None:
        raise CompileError(f"TMA takes views of at most {tma.MAX_RANK} axes, and the block's own shared memory")

    if op.barrier is not None and not op.barrier.memory.announced:
        if op.multicast is not None:
            raise CompileError(
                "with multicast, each block must announce the bytes it receives: call `arrive_and_expect_tx`"
            )
        if op.barrier.rank is not None:
            raise CompileError("the block that owns this barrier must announce the bytes: call `arrive_and_expect_tx`")
        b.emit(BarrierExpect(op.barrier, math.prod(tile.shape) * tile.dtype.nbytes))
    if op.kind == "store" and view.memory.shape[view.axes[-1]].multiple * view.dtype.nbytes % tma.PIECE:
        _store_ragged_rows(b, op, tile, view)
    else:
        _move_boxes(b, op, tile, view)
