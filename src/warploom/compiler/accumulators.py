"""Moves a kernel's accumulators from registers to tensor memory, where the target has it and all of them can go.

A group's first warp starts its products and commits each to the next of a few barriers. Only that warp waits on
them, and the rest of the group follows through a sync, so no warp can fall a phase behind. Nothing writes the zeros
that an accumulator starts with: its first product overwrites instead of adding. The tensor cores cannot read
registers, so an `a` that is there goes through tensor memory too.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warploom.compiler.tensor_memory import product_width, transfer_layout
from warploom.dtypes import boolean, float32, int32, uint32, uint64
from warploom.errors import CompileError, Span
from warploom.ir import operators, tiles
from warploom.ir.builder import Builder
from warploom.ir.core import Assign, Block, Break, Group, If, Let, Loop, Return, Scope, Statement, all_blocks, walk
from warploom.ir.expr import FALSE, TRUE, Expr, Var, apply, as_expr, cast, const, substitute
from warploom.ir.kernel import Kernel
from warploom.ir.memory import BarrierMemory, BarrierRef, Window
from warploom.ir.tensor_memory import TensorAlloc, TensorFree, TensorGemm, TensorLoad, TensorStore, TensorWindow
from warploom.ir.tiles import Tile
from warploom.isa import tcgen05
from warploom.isa.mbarrier import BarrierWait
from warploom.isa.sync import ClusterArrive, SyncWarp
from warploom.layout.shared import row_major

IN_FLIGHT = 4  # products of one group; one more waits for the oldest


@dataclass
class Home:
    """The allocation of an accumulator or an operand. If several equal groups run the same code, each has its part."""

    tile: Tile
    owner: Group
    span: Span | None

    def __post_init__(self) -> None:
        self.base, self.empty = Var(self.tile.name, int32), Var(f"{self.tile.name}_is_empty", boolean)

    def window(self, group: Group) -> TensorWindow:
        rows, columns = self.tile.shape[0], self.tile.shape[1] * self.tile.dtype.bits // 32
        first = TensorWindow(self.base, (rows, columns), columns, packed=self.tile.dtype.bits < 32)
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
                b.emit(SyncWarp(added="after a wait"))
                b.emit(Assign(self.finished, self.finished + 1))
            b.emit(Loop(body))
            yield


def _threads(group: Group) -> set[int]:
    return {thread for start in group.starts for thread in range(start, start + group.size)}


class Placement:
    """Where everything would lie in tensor memory. What stands in the way raises a `CompileError`."""

    def __init__(self, kernel: Kernel, products: list[tiles.Gemm]) -> None:
        statements = list(walk(kernel.body))
        births = {op.tile: op.span for op in statements if isinstance(op, tiles.NewTile)}
        self.sums = {op.target: Home(op.target, op.group, births[op.target]) for op in products}
        # Such tiles are already spread over the threads as tensor memory wants them.
        made = tiles.made_from(set(self.sums), statements)
        self.operands = {op: Home(op.a, op.group, op.span) for op in products if op.a in made}
        for statement in statements:
            try:
                self.check(statement)
            except CompileError as error:
                error.span = statement.span
                raise
        self.homes = sorted([*self.sums.values(), *self.operands.values()], key=lambda home: -home.columns)
        self.columns = sum(home.columns for home in self.homes)
        if self.columns * kernel.min_blocks_per_sm > tcgen05.COLUMNS:
            share = tcgen05.COLUMNS // kernel.min_blocks_per_sm
            raise CompileError(
                f"they take {self.columns} columns of tensor memory, and a block has {share}", self.homes[0].span
            )

    def check(self, statement: Statement) -> None:
        match statement:
            case Scope() if any(isinstance(inner, Return | ClusterArrive) for inner in walk(statement.body)):
                raise CompileError(
                    "the whole block must meet to free tensor memory, and this group returns or arrives at the "
                    "cluster's barrier"
                )
            case TensorAlloc():
                raise CompileError("the kernel allocates tensor memory itself")
            case tiles.GemmWait(group=group):
                for owner in (home.owner for home in self.sums.values()):
                    if owner.key != group.key and not _threads(group).isdisjoint(_threads(owner)):
                        raise CompileError(f"{group} wait for the products of {owner}")
            case tiles.Producer() if not tiles.is_fill(statement):
                for home in (self.sums[tile] for tile in statement.tiles() if tile in self.sums):
                    self.check_use(statement, home)

    def check_use(self, op: tiles.Producer, home: Home) -> None:
        shape = home.tile.shape
        if len(shape) != 2 or shape[0] % 64 or home.tile.dtype is not float32:
            raise CompileError(f"tcgen05 sums float32 matrices with rows in steps of 64, not {home.tile}")
        if op.group.key != home.owner.key:
            raise CompileError(f"{op.group} use an accumulator of {home.owner}")
        transfer_layout(home.part_read(op), op.group)
        if not isinstance(op, tiles.Gemm):
            return
        if not isinstance(op.b, Window):
            raise CompileError("`b` is in registers, and tcgen05 reads it from shared memory")
        if not isinstance(op.a, Window) and op not in self.operands:
            raise CompileError("`a` is in registers, where tcgen05 takes only what is computed from an accumulator")
        a = op.a if isinstance(op.a, Window) else self.operands[op].window(op.group)
        product_width(home.window(op.group), a, op.b)
        if isinstance(a, TensorWindow):
            transfer_layout(a, op.group)


def move_accumulators(kernel: Kernel) -> None:
    products = [op for op in walk(kernel.body) if isinstance(op, tiles.Gemm) and op.mode == "batch"]
    if not (products and kernel.target.has("tcgen05") and kernel.tensor_memory):
        return
    try:
        placement = Placement(kernel, products)
    except CompileError as obstacle:
        warnings.warn(
            f"on {kernel.target}, the accumulators of {kernel.name} stay in registers and use mma.sync, which is "
            f"slower than tcgen05: {obstacle}\nIf that is meant, set `self.attrs.tensor_memory = False`",
            stacklevel=1,
        )
        return
    # A resident block that waited for tensor memory could hang the blocks that wait for it.
    blocks_that_fit = tcgen05.COLUMNS // placement.columns
    kernel.max_blocks_per_sm = min(kernel.max_blocks_per_sm or blocks_that_fit, blocks_that_fit)
    _Mover(kernel, placement).run()


class _Mover(Builder):
    def __init__(self, kernel: Kernel, placement: Placement) -> None:
        super().__init__(kernel)
        self.homes, self.sums, self.operands = placement.homes, placement.sums, placement.operands
        self.queues: dict[object, Queue] = {}

    def run(self) -> None:
        with self.into([]) as entry:
            for home in self.homes:  # the largest first, since allocations may only shrink
                self.span = home.span
                self.emit(TensorAlloc(home.base, home.columns, group=self.group))
                if home.owner.key not in self.queues:
                    self.queues[home.owner.key] = Queue(self, home.owner)
            with self.subgroup(0, self.target.warp_size):
                self.emit(tcgen05.Relinquish())
        for block in all_blocks(self.kernel.body):
            self.rewrite(block)
        self.groups = []
        self.kernel.body[:0] = entry
        self.span = self.homes[0].span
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
            case tiles.NewTile(tile) if tile in self.sums:
                self.emit(Let(self.sums[tile].empty, TRUE))
            case tiles.Gemm(tile) if tile in self.sums:
                self.multiply(statement, self.sums[tile])
            case tiles.Compute(tile) if tile in self.sums:
                if not tiles.is_fill(statement):  # which would be the zeros
                    self.update(statement, self.sums[tile])
            case tiles.Compute(value=Tile() as tile) | tiles.Slice(source=tile) if tile in self.sums:
                self.read(statement.target, self.sums[tile], self.sums[tile].part_read(statement))
                self.sync("after reading tensor memory")  # the next product must not overtake a warp
            case tiles.GemmWait(pending) if self.group.key in self.queues:
                self.wait(pending)
            case Return():
                self.free()
                self.emit(statement)
            case _:
                self.block.append(statement)

    def multiply(self, op: tiles.Gemm, home: Home) -> None:
        assert isinstance(op.b, Window)
        a = op.a if isinstance(op.a, Window) else self.stage(self.operands[op])
        queue, accumulate = self.queues[op.group.key], op.accumulate & apply(operators.NOT, home.empty)
        with queue.leader(self, IN_FLIGHT - 1):
            with self.one_thread():
                self.emit(TensorGemm(home.window(op.group), a, op.b, accumulate, raw=False, group=self.group))
                self.emit(tcgen05.Commit(queue.barrier(op.group, queue.started)))
            self.emit(Assign(queue.started, queue.started + 1))
        self.emit(Assign(home.empty, FALSE))

    def stage(self, operand: Home) -> TensorWindow:
        window = operand.window(self.group)
        words = self.new_tile(Tile(uint32, window.shape, "words"))
        self.emit(tiles.Reinterpret(words, operand.tile, repack=True, group=self.group))
        self.wait(0)  # an earlier product may still be reading these columns
        self.write(words, window)
        return window

    def update(self, op: tiles.Compute, home: Home) -> None:
        """Each warp takes its own cells through its registers."""
        window = home.window(self.group)
        copy = self.new_tile(Tile(float32, window.shape, home.tile.name))
        in_registers: dict[Expr, Expr] = {home.tile: copy}
        self.read(copy, home, window)
        self.emit(tiles.Compute(copy, substitute(op.value, in_registers.get), group=self.group))
        self.write(copy, window)
        self.emit(Assign(home.empty, FALSE))

    def read(self, tile: Tile, home: Home, window: TensorWindow) -> None:
        zeros = tiles.Compute(tile, const(0, float32), group=self.group, span=self.span)
        self.emit(If(home.empty, [zeros], [TensorLoad(tile, window, group=self.group, span=self.span)]))

    def write(self, tile: Tile, window: TensorWindow) -> None:
        self.emit(TensorStore(window, tile, group=self.group))
        self.emit(tcgen05.WaitStore(added="after writing tensor memory"))
        self.sync("after writing tensor memory")

    def wait(self, pending: int) -> None:
        with self.queues[self.group.key].leader(self, pending):
            pass
        self.sync("after products")

    def free(self) -> None:
        self.sync("before freeing tensor memory")
        for home in self.homes:
            self.emit(TensorFree(home.base, home.columns, group=self.group))

    def new_tile(self, tile: Tile) -> Tile:
        self.emit(tiles.NewTile(tile, group=self.group))
        return tile

    def sync(self, added: str) -> None:
        self.emit(tiles.Sync(group=self.group, added=added))
