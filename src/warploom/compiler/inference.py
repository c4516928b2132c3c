"""Chooses every register tile's layout.

Annotations come first, then what the tensor cores demand. Those spread along the operations that move no data between
threads. What is still open gets a default, coalesced for the memory that it meets, and that spreads in turn. Nothing
here can fail: where two demands meet, lowering converts between them.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from warploom.compiler.products import plan_product
from warploom.compiler.tensor_memory import transfer_demand
from warploom.compiler.transfers import coalesced_for, fastest_first, plan_copy
from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.core import Group, walk
from warploom.ir.kernel import Kernel
from warploom.ir.memory import GlobalMemory, Window
from warploom.ir.tensor_memory import TensorLoad, TensorStore
from warploom.ir.tiles import Tile, TileOp, is_fill
from warploom.layout.register import NO_AXIS, RegisterLayout, coalesced, local, replicated, widely_coalesced

MAX_WORDS_A_THREAD = 1024
MAX_PRIVATE_ELEMENTS = 256

Rule = Callable[[RegisterLayout], RegisterLayout | None]


def _links(op: TileOp) -> Iterator[tuple[Tile, Tile, Rule]]:
    """Triples (known, unknown, how the first's layout gives the second's)."""
    match op:
        case (
            tiles.Compute(target)
            | tiles.LoadTile(target)
            | tiles.StoreTile(source=target)
            | tiles.AtomicTile(values=(*_, target))
        ):
            for tile in op.tiles():
                yield target, tile, partial(RegisterLayout.collapse, shape=tile.shape)
                if tile.shape == target.shape:
                    yield tile, target, lambda layout: layout
        case tiles.Permute(target, source, order):
            yield source, target, lambda layout: layout.permute(order)
            yield target, source, lambda layout: layout.permute(np.argsort(order).tolist())
        case tiles.Reshape(target, source):
            yield source, target, lambda layout: layout.reshape(target.shape)
            yield target, source, lambda layout: layout.reshape(source.shape)
        case tiles.Slice(target, source) | tiles.Insert(target, source):
            yield source, target, lambda layout: layout.resize(target.shape)
            yield target, source, lambda layout: layout.resize(source.shape)
        case tiles.Localize(target, source, axis):
            yield source, target, lambda layout: layout.localized(axis)
        case tiles.Reinterpret(target, source, True):
            yield source, target, lambda layout: layout.repack(target.shape[-1])
            yield target, source, lambda layout: layout.repack(source.shape[-1])
        case tiles.Reduce(target, source):
            yield source, target, lambda layout: layout.collapse(target.shape)
        case tiles.Scan(target, source):
            yield source, target, lambda layout: layout
            yield target, source, lambda layout: layout


def _owners(operations: list[TileOp]) -> tuple[dict[Tile, Group], set[Tile]]:
    """The group that uses each tile, and the tiles that several groups use: every thread holds those whole."""
    owners: dict[Tile, Group] = {}
    private: set[Tile] = set()
    for op in sorted(operations, key=lambda op: isinstance(op, tiles.NewTile) or is_fill(op)):
        for tile in op.tiles():
            owner = owners.setdefault(tile, op.group)
            if owner.key != op.group.key and not (isinstance(op, tiles.NewTile) or is_fill(op)):
                if math.prod(tile.shape) > MAX_PRIVATE_ELEMENTS or tile.layout is not None:
                    raise CompileError(
                        f"`{tile.name or tile}` lives in the registers of {owner}, so {op.group} cannot use it: "
                        "pass it through shared memory",
                        op.span,
                    )
                private.add(tile)
    return owners, private


def _move(op: TileOp) -> tuple[Tile, Window] | None:
    match op:
        case tiles.LoadTile(tile, window) | tiles.StoreTile(window, tile) | tiles.AtomicTile(_, window, (*_, tile)):
            return tile, window
    return None


def _default(kernel: Kernel, tile: Tile, group: Group, window: Window | None) -> RegisterLayout:
    threads, lanes = group.size, kernel.target.warp_size
    can_sync = group.is_whole(lanes) and (kernel.target.has("named_barriers") or threads in (lanes, kernel.threads))
    if window is not None and isinstance(window.memory, GlobalMemory) and can_sync:  # spare threads may need barriers
        return widely_coalesced(window.shape, threads, window.vector_length(), fastest_first(window))
    if window is not None:
        return coalesced_for(window, threads)
    spread = [axis for axis in reversed(range(len(tile.shape))) if axis not in tile.private_axes]
    return coalesced(tile.shape, threads, max(1, 32 // tile.dtype.bits), spread)


def infer_layouts(kernel: Kernel) -> None:
    operations = [statement for statement in walk(kernel.body) if isinstance(statement, TileOp)]
    owners, private = _owners(operations)
    births = {op.tile: op.span for op in operations if isinstance(op, tiles.NewTile)}
    links: dict[Tile, list[tuple[Tile, Rule]]] = defaultdict(list)
    for op in operations:
        for known, unknown, rule in _links(op):
            if owners[known].key == owners[unknown].key:
                links[known].append((unknown, rule))

    def settle(choices: list[tuple[Tile, RegisterLayout | None]]) -> None:
        queue = deque(choices)
        settled = set()
        while queue:
            tile, layout = queue.popleft()
            if layout is not None and tile not in settled and tile.layout in (None, layout):
                tile.layout = layout
                settled.add(tile)
                queue += [(other, rule(layout)) for other, rule in links[tile] if other.layout is None]

    pinned = [(tile, tile.layout) for tile in owners if tile.layout is not None]
    for tile, layout in pinned:
        if layout.num_threads != owners[tile].size:
            raise CompileError(
                f"the layout is for {layout.num_threads} threads, but the tile is used by {owners[tile]}", births[tile]
            )
    pinned += [(tile, replicated(owners[tile].size) * local(*tile.shape)) for tile in owners if tile in private]
    sums = {op.target for op in operations if isinstance(op, tiles.Gemm)}
    sums = tiles.made_from(sums, 2 * operations)  # twice, for what a loop carries round
    for op in operations:
        if isinstance(op, tiles.Gemm):
            op.chained = not sums.isdisjoint((op.a, op.b))
            pinned += plan_product(op, kernel.target).demands()
        elif isinstance(op, TensorLoad | TensorStore):
            pinned.append(transfer_demand(op))
    settle(list(pinned))
    for op in operations:
        if isinstance(op, tiles.CopyTile) and (indices := list(op.tiles())):
            layout, _ = plan_copy(op, kernel.target)
            settle([(tile, layout.collapse(tile.shape)) for tile in indices if tile.layout is None])

    moves = [move for op in operations if (move := _move(op))]
    windows: list[tuple[Tile, Window | None]] = [move for move in moves if set(move[1].axes) != {NO_AXIS}]

    def urgency(candidate: tuple[Tile, Window | None]) -> tuple[int, int, int]:
        tile, window = candidate
        memory = 0 if window is None else 2 if isinstance(window.memory, GlobalMemory) else 1
        return math.prod(tile.shape), memory, tile.dtype.bits

    for tile, window in sorted([*windows, *((tile, None) for tile in owners)], key=urgency, reverse=True):
        if tile.layout is None:
            settle([(tile, _default(kernel, tile, owners[tile], window))])

    for tile, span in births.items():
        assert tile.layout is not None
        if (words := tile.layout.num_registers * tile.dtype.bits // 32) > MAX_WORDS_A_THREAD:
            raise CompileError(
                f"a {tile} tile would take {words} registers in each thread: use a smaller tile, more warps, "
                "or sides that share more factors with the number of threads",
                span,
            )
    kernel.tiles = list(births.items())
