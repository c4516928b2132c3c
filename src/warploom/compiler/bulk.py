"""Lowers a copy by the copy engine: builds its tensor map, and cuts the tile into boxes that the engine can move."""

from __future__ import annotations

import itertools
import math

from warploom.compiler.context import Lowering
from warploom.dtypes import int32, int64
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.expr import Const, cast
from warploom.ir.kernel import MapParameter
from warploom.ir.memory import GlobalMemory, SharedMemory, Window
from warploom.isa import tma
from warploom.isa.mbarrier import BarrierExpect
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


def _tensor_map(b: Lowering, memory: GlobalMemory, order: list[int], box: list[int], swizzle: int) -> MapParameter:
    offset, *sizes = (
        b.kernel.host_value(value, "a view that TMA uses")
        for value in (memory.offset, *(memory.shape[a] for a in order), *(memory.strides[a] for a in order[1:]))
    )
    size = memory.dtype.nbytes
    shape, strides = tuple(sizes[: len(order)]), tuple(stride * size for stride in sizes[len(order) :])
    wanted = MapParameter(
        f"{memory.pointer.name}_map", memory.pointer, offset, size, shape, strides, tuple(box), swizzle
    )
    existing = next((known for known in b.kernel.maps if vars(known) == vars(wanted)), None)
    if existing is None:
        b.kernel.maps.append(wanted)
    return existing or wanted


def bulk_copy(b: Lowering, op: tiles.BulkCopy) -> None:
    by_address = sorted(range(len(op.shared.axes)), key=op.shared.axes.__getitem__)
    tile, view = op.shared.permute(by_address), op.remote.permute(by_address)
    assert isinstance(tile.memory, SharedMemory) and isinstance(view.memory, GlobalMemory)
    layout, rank = tile.memory.layout, len(view.origin)
    if not tile.axes or view.memory.strides[view.axes[-1]] != Const(1, int64):
        raise CompileError("TMA cannot transpose: the shared tile's rows must run along the view's contiguous axis")
    if rank > tma.MAX_RANK or tile.rank is not None:
        raise CompileError(f"TMA takes views of at most {tma.MAX_RANK} axes, and the block's own shared memory")
    box = _box(tile, layout)
    order = [*view.axes[::-1], *(axis for axis in reversed(range(rank)) if axis not in view.axes)]
    parameter = _tensor_map(b, view.memory, order, box[::-1] + [1] * (rank - len(box)), layout.swizzle)

    if op.barrier is not None and not op.barrier.memory.announced:
        if op.multicast is not None:
            raise CompileError(
                "with multicast, each block must announce the bytes it receives: call `arrive_and_expect_tx`"
            )
        b.emit(BarrierExpect(op.barrier, math.prod(tile.shape) * tile.dtype.nbytes))
    for corner in itertools.product(*(range(0, size, step) for size, step in zip(tile.shape, box, strict=True))):
        position = tuple(cast(view.locate(corner)[axis], int32) for axis in order)
        start = tile.memory.base + layout.unswizzled(tile.locate(corner))
        if op.barrier is not None:
            b.emit(tma.TmaLoad(parameter, position, start, op.barrier, op.multicast, op.evict))
        else:
            b.emit(
                tma.TmaStore(parameter, position, start) if op.kind == "store" else tma.TmaPrefetch(parameter, position)
            )
