"""Replaces every tile operation by thread instructions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from warploom.compiler import atomics, bulk, direct_loads, registers, scans, tensor_memory, transfers
from warploom.compiler.context import Lowering
from warploom.compiler.products import WarpgroupPlan, plan_product
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.core import Block, Scope, Statement, walk
from warploom.ir.expr import Expr, as_expr, substitute
from warploom.ir.kernel import Kernel
from warploom.ir.memory import GlobalMemory, Window
from warploom.ir.tensor_memory import TensorAlloc, TensorCopy, TensorFree, TensorGemm, TensorLoad, TensorStore
from warploom.isa import wgmma
from warploom.isa.machine import Address


def _new_tile(b: Lowering, op: tiles.NewTile) -> None:
    assert op.tile.layout is not None
    b.arrays[op.tile] = b.declare(op.tile.name or "tile", op.tile.dtype, op.tile.layout).registers


def _spot(window: Window) -> Address:
    """The window's corner, taking any indices that it is gathered by to be the same."""
    corner = transfers.corner(window)
    zeros: dict[Expr, Expr] = {tile: as_expr(0, tile.dtype) for tile in tiles.tiles_in(corner.offset)}
    return replace(corner, offset=substitute(corner.offset, zeros.get))


def _load(b: Lowering, op: tiles.LoadTile) -> None:
    target = b.held(op.target)
    if target.layout.whole_copies > 1 and isinstance(op.window.memory, GlobalMemory):
        b.read_by_copies.add(_spot(op.window))
    transfers.convert(b, transfers.load(b, op.window, target.layout, target), target.layout, target)


def _store(b: Lowering, op: tiles.StoreTile | tiles.AtomicTile) -> None:
    if _spot(op.window) in b.read_by_copies:  # an update in place must not overtake the copies' reads
        b.sync()
    if isinstance(op, tiles.AtomicTile):
        atomics.atomic(b, op)
    else:
        transfers.store(b, op.window, b.held(op.source), op.barrier)


def _gemm_wait(b: Lowering, op: tiles.GemmWait) -> None:
    if b.target.has("wgmma") and b.group.is_whole(wgmma.WARPGROUP):  # other products are complete when issued
        b.emit(wgmma.WgmmaWait(op.pending))


LOWERINGS: dict[type, Callable[[Lowering, Any], None]] = {
    tiles.NewTile: _new_tile,
    tiles.Compute: registers.compute,
    tiles.Permute: registers.permute,
    tiles.Reshape: registers.reshape,
    tiles.Slice: registers.slice_,
    tiles.Localize: registers.localize,
    tiles.Insert: registers.insert,
    tiles.Reinterpret: registers.reinterpret,
    tiles.Reduce: registers.reduce,
    tiles.Scan: scans.scan,
    tiles.Item: registers.item,
    tiles.PrintTile: registers.print_tile,
    tiles.LoadTile: _load,
    tiles.StoreTile: _store,
    tiles.AtomicTile: _store,
    tiles.CopyTile: direct_loads.copy,
    tiles.BulkCopy: bulk.bulk_copy,
    tiles.Gemm: lambda b, op: plan_product(op, b.target).lower(b),
    tiles.GemmWait: _gemm_wait,
    tiles.Sync: lambda b, op: b.sync(op.added),
    TensorAlloc: tensor_memory.allocate,
    TensorFree: tensor_memory.free,
    TensorLoad: tensor_memory.load,
    TensorStore: tensor_memory.store,
    TensorCopy: tensor_memory.copy,
    TensorGemm: tensor_memory.gemm,
}


def lower_tiles(kernel: Kernel) -> None:
    statements = list(walk(kernel.body))
    products = [op for op in statements if isinstance(op, tiles.Gemm)]
    products = [op for op in products if isinstance(plan_product(op, kernel.target), WarpgroupPlan)]

    written = {op.window.memory for op in statements if isinstance(op, tiles.StoreTile)}
    written |= {op.target.memory for op in statements if isinstance(op, tiles.CopyTile)}
    operands = [x for op in products if op.mode != "raw" for x in (op.a, op.b) if isinstance(x, Window)]
    sides = (x for op in statements if isinstance(op, TensorGemm) and not op.raw for x in (op.a, op.b))
    operands += [x for x in sides if isinstance(x, Window)]
    kernel.threads_feed_gemm = any(operand.memory in written for operand in operands)

    # Other work on the registers of an asynchronous product must stay on its own side of the fence and the wait.
    asynchronous = {tile for op in products for tile in op.tiles()}

    b = Lowering(kernel)

    def lower(statement: Statement) -> None:
        if not isinstance(statement, tiles.TileOp):
            b.emit(statement)
            b.groups += [statement.group] if isinstance(statement, Scope) else []
            for block in statement.blocks:
                lower_block(block)
            if isinstance(statement, Scope):
                b.groups.pop()
            return
        pinned = [] if isinstance(statement, tiles.Gemm | tiles.NewTile) else list(statement.tiles())
        written = pinned[:1] if isinstance(statement, tiles.Producer) else []
        for tile in dict.fromkeys(tile for tile in pinned[len(written) :] if tile in asynchronous):
            b.emit(wgmma.Pin(b.arrays[tile]))
        LOWERINGS[type(statement)](b, statement)
        for tile in asynchronous.intersection(written):
            b.emit(wgmma.Pin(b.arrays[tile]))

    def lower_block(block: Block) -> None:
        original, block[:] = list(block), []
        with b.into(block):
            for statement in original:
                b.span = statement.span
                try:
                    lower(statement)
                except CompileError as error:
                    error.span = error.span or statement.span
                    raise

    lower_block(kernel.body)
