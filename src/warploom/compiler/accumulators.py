"""Moves a kernel's accumulators from registers to tensor memory, where the target has it and all of them can go.

A group's first warp starts its products and commits each to the next of a few barriers. Only that warp waits on
them, and the rest of the group follows through a sync, so no warp can fall a phase behind. Nothing writes the zeros
that an accumulator starts with: its first product overwrites instead of adding.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warploom.compiler.tensor_memory import product_width, transfer_layout
from warploom.dtypes import boolean, float32, int32, uint32, uint64
from warploom.errors import CompileError
from warploom.ir import operators, tiles
from warploom.ir.builder import Builder
from warploom.ir.core import Assign, Block, Break, Group, If, Let, Loop, Return, Scope, Statement, all_blocks, walk
from warploom.ir.expr import FALSE, TRUE, Var, apply, as_expr, cast, const
from warploom.ir.kernel import Kernel
from warploom.ir.memory import BarrierMemory, BarrierRef, Window
from warploom.ir.tensor_memory import TensorAlloc, TensorFree, TensorGemm, TensorLoad, TensorWindow
from warploom.ir.tiles import Tile
from warploom.isa import tcgen05
from warploom.isa.mbarrier import BarrierWait
from warploom.isa.sync import ClusterArrive, SyncWarp
from warploom.layout.shared import row_major

IN_FLIGHT = 4  # products of one group; one more waits for the oldest


@dataclass
class Home:
    """An accumulator's allocation. If several equal groups run the same code, each has its part."""

    tile: Tile
    owner: Group

    def __post_init__(self) -> None:
        self.base, self.empty = Var(self.tile.name, int32), Var(f"{self.tile.name}_is_empty", boolean)

    def window(self, group: Group) -> TensorWindow:
        rows, columns = self.tile.shape
        first = TensorWindow(self.base, (rows, columns), columns)
        return first.columns(group.which * first.span, columns)

    @property
    def columns(self) -> int:
        return tcgen05.allocation_size(self.window(self.owner).span * len(self.owner.starts))

    def part_read(self, op: tiles.Producer) -> TensorWindow:
        return self.window(op.group).columns(op.offsets[1] if isinstance(op, tiles.Slice) else 0, op.target.shape[1])


class Queue:
    """The products that one group has started."""

    def __init__(self, b: Builder, group: Group) -> None:
        count = IN_FLIGHT * len(group.starts)
        self.barriers = BarrierMemory(uint64, row_major(uint64, [count]), b.span, "products", counts=(1,) * count)
        b.kernel.shared_events.append(("allocate", self.barriers))
        self.started, self.finished = Var("started", uint32), Var("finished", uint32)
        for counter in self.started, self.finished:
            b.emit(Let(counter, as_expr(0, uint32)))

    def barrier(self, group: Group, product: Var) -> BarrierRef:
        return BarrierRef(self.barriers, group.which * IN_FLIGHT + cast(product % IN_FLIGHT, int32))

    @contextmanager
    def leader(self, b: Builder, pending: int) -> Iterator[None]:
        """The group's first warp, once at most `pending` products are unfinished."""
        oldest, parity = self.barrier(b.group, self.finished), cast(self.finished // IN_FLIGHT % 2, int32)
        with b.subgroup(0, b.target.warp_size):
            with b.into([]) as body:
                b.emit(If(self.started - self.finished < pending + 1, [Break()]))
                b.emit(BarrierWait(oldest, parity))
                b.emit(SyncWarp())
                b.emit(Assign(self.finished, self.finished + 1))
            b.emit(Loop(body))
            yield


def _threads(group: Group) -> set[int]:
    return {thread for start in group.starts for thread in range(start, start + group.size)}


def _can_move(kernel: Kernel, statement: Statement, homes: dict[Tile, Home]) -> bool:
    if isinstance(statement, Scope):  # the whole block meets to free the memory, so no part of it may count on exiting
        return not any(isinstance(inner, Return | ClusterArrive) for inner in walk(statement.body))
    if isinstance(statement, tiles.GemmWait):
        others = (home.owner for home in homes.values() if home.owner.key != statement.group.key)
        return all(_threads(statement.group).isdisjoint(_threads(other)) for other in others)
    if not isinstance(statement, tiles.TileOp) or isinstance(statement, tiles.NewTile) or tiles.is_fill(statement):
        return True
    home = next((homes[tile] for tile in statement.tiles() if tile in homes), None)
    if home is None:
        return not isinstance(statement, TensorAlloc)  # the author manages tensor memory
    assert isinstance(statement, tiles.Producer)
    if isinstance(statement, tiles.Compute) and statement.target is home.tile:
        return False
    shape = home.tile.shape
    if len(shape) != 2 or shape[0] % 64 or home.tile.dtype is not float32 or statement.group.key != home.owner.key:
        return False
    try:
        transfer_layout(home.part_read(statement), statement.group)
        if isinstance(statement, tiles.Gemm):
            if not (isinstance(statement.a, Window) and isinstance(statement.b, Window)):
                return False
            product_width(home.window(home.owner), statement.a, statement.b)
    except CompileError:
        return False
    return True


def move_accumulators(kernel: Kernel) -> None:
    statements = list(walk(kernel.body))
    products = [op for op in statements if isinstance(op, tiles.Gemm) and op.mode == "batch"]
    homes = {op.target: Home(op.target, op.group) for op in products}
    if not (kernel.target.has("tcgen05") and homes and all(_can_move(kernel, s, homes) for s in statements)):
        return
    blocks_that_fit = tcgen05.COLUMNS // sum(home.columns for home in homes.values())
    if blocks_that_fit < kernel.min_blocks_per_sm:
        return
    # A resident block that waited for tensor memory could hang the blocks that wait for it.
    kernel.max_blocks_per_sm = min(kernel.max_blocks_per_sm or blocks_that_fit, blocks_that_fit)
    _Mover(kernel, homes).run()


class _Mover(Builder):
    def __init__(self, kernel: Kernel, homes: dict[Tile, Home]) -> None:
        super().__init__(kernel)
        self.homes, self.queues = homes, dict[object, Queue]()

    def run(self) -> None:
        statements = list(walk(self.kernel.body))
        births = {op.tile: op.span for op in statements if isinstance(op, tiles.NewTile)}
        with self.into([]) as entry:
            for home in sorted(self.homes.values(), key=lambda home: -home.columns):  # allocations may only shrink
                self.span = births[home.tile]
                self.emit(TensorAlloc(home.base, home.columns, group=self.group))
                if home.owner.key not in self.queues:
                    self.queues[home.owner.key] = Queue(self, home.owner)
            with self.subgroup(0, self.target.warp_size):
                self.emit(tcgen05.Relinquish())
        for block in all_blocks(self.kernel.body):
            self.rewrite(block)
        self.groups = []
        self.kernel.body[:0] = entry
        self.span = births[next(iter(self.homes))]
        if not isinstance(self.kernel.body[-1], Return):
            self.free()

    def rewrite(self, block: Block) -> None:
        original, block[:] = list(block), []
        with self.into(block):
            for statement in original:
                self.span = statement.span
                self.groups = [statement.group] if isinstance(statement, tiles.TileOp) else []
                self.replace(statement)

    def replace(self, statement: Statement) -> None:
        match statement:
            case tiles.NewTile(tile) if tile in self.homes:
                self.emit(Let(self.homes[tile].empty, TRUE))
            case tiles.Gemm(tile) if tile in self.homes:
                self.multiply(statement, self.homes[tile])
            case tiles.Compute(tile) if tile in self.homes:
                pass  # the zeros
            case tiles.Compute(value=Tile() as tile) | tiles.Slice(source=tile) if tile in self.homes:
                self.read(statement, self.homes[tile])
            case tiles.GemmWait(pending) if self.group.key in self.queues:
                with self.queues[self.group.key].leader(self, pending):
                    pass
                self.emit(tiles.Sync(group=self.group))
            case Return():
                self.free()
                self.emit(statement)
            case _:
                self.block.append(statement)

    def multiply(self, op: tiles.Gemm, home: Home) -> None:
        assert isinstance(op.a, Window) and isinstance(op.b, Window)
        queue, accumulate = self.queues[op.group.key], op.accumulate & apply(operators.NOT, home.empty)
        with queue.leader(self, IN_FLIGHT - 1):
            with self.one_thread():
                self.emit(TensorGemm(home.window(op.group), op.a, op.b, accumulate, raw=False, group=self.group))
                self.emit(tcgen05.Commit(queue.barrier(op.group, queue.started)))
            self.emit(Assign(queue.started, queue.started + 1))
        self.emit(Assign(home.empty, FALSE))

    def read(self, op: tiles.Producer, home: Home) -> None:
        zeros = tiles.Compute(op.target, const(0, float32), group=op.group, span=op.span)
        self.emit(If(home.empty, [zeros], [TensorLoad(op.target, home.part_read(op), group=op.group, span=op.span)]))
        self.emit(tiles.Sync(group=op.group))  # the next product must not overtake another warp's read

    def free(self) -> None:
        self.emit(tiles.Sync(group=self.group))
        for home in self.homes.values():
            self.emit(TensorFree(home.base, home.columns, group=self.group))
