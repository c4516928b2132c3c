"""Tile operations: what a group of threads does together. Lowering turns them into thread instructions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from warploom.dtypes import DataType
from warploom.ir.core import Group, Statement
from warploom.ir.expr import Expr, Var
from warploom.ir.memory import BarrierRef, Window
from warploom.ir.operators import Operator
from warploom.layout.register import RegisterLayout


@dataclass(eq=False)
class Tile(Expr):
    """A tensor in the registers of a group. Inside an expression it stands for the element at hand."""

    dtype: DataType
    shape: tuple[int, ...]
    name: str = ""
    layout: RegisterLayout | None = None
    private_axes: set[int] = field(default_factory=set)  # indexed one element at a time, so best held whole

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Coordinate(Expr):
    """Inside a `Compute`, the position of the element at hand."""

    axis: int
    dtype: DataType


@dataclass(eq=False)
class TileOp(Statement):
    group: Group = field(kw_only=True, repr=False)

    def tiles(self) -> Iterator[Tile]:
        return (part for part in self.operands() if isinstance(part, Tile))


@dataclass(eq=False)
class NewTile(TileOp):
    tile: Tile


@dataclass(eq=False)
class Producer(TileOp):
    """An operation that writes the tile `target`."""

    target: Tile


@dataclass(eq=False)
class Compute(Producer):
    """An element-wise expression of scalars and of tiles that broadcast to the target."""

    value: Expr


@dataclass(eq=False)
class Permute(Producer):
    source: Tile
    order: tuple[int, ...]


@dataclass(eq=False)
class Reshape(Producer):
    source: Tile


@dataclass(eq=False)
class Slice(Producer):
    source: Tile
    offsets: tuple[int, ...]


@dataclass(eq=False)
class Localize(Producer):
    """The same values, with all of an axis in each thread's registers."""

    source: Tile
    axis: int


@dataclass(eq=False)
class Insert(Producer):
    """Overwrites a box of the target."""

    source: Tile
    offsets: tuple[int, ...]


@dataclass(eq=False)
class Reinterpret(Producer):
    """Reads each thread's bits as another type: along the last axis if `repack`, else in the target's pinned layout."""

    source: Tile
    repack: bool


@dataclass(eq=False)
class Reduce(Producer):
    """Combines along the axes where the target has size 1."""

    source: Tile
    operator: Operator


@dataclass(eq=False)
class Scan(Producer):
    """Gives each element the sum of those before it along an axis."""

    source: Tile
    axis: int


@dataclass(eq=False)
class Item(TileOp):
    """Declares `var` as the only element of a tile."""

    var: Var
    source: Tile


@dataclass(eq=False)
class LoadTile(Producer):
    window: Window


@dataclass(eq=False)
class StoreTile(TileOp):
    window: Window
    source: Tile
    barrier: BarrierRef | None = None  # counts the bytes of an asynchronous store to another block


@dataclass(eq=False)
class AtomicTile(TileOp):
    """Combines each element of the window with `values`, atomically, and gives what was there to `old`."""

    kind: str  # "add", "min", "max", "exch" or "cas"
    window: Window
    values: tuple[Tile, ...]  # for "cas", the expected ones first
    old: Tile | None
    order: str


@dataclass(eq=False)
class CopyTile(TileOp):
    """Starts a copy from global to shared memory by the group's own threads."""

    target: Window
    source: Window
    evict: str | None


@dataclass(eq=False)
class BulkCopy(TileOp):
    """A copy by the copy engine: a "load", a "store", or a "prefetch" of what a load would bring."""

    kind: str
    shared: Window
    remote: Window
    barrier: BarrierRef | None = None
    multicast: Expr | None = None
    evict: str | None = None
    cta_group: int = 1


@dataclass(eq=False)
class Gemm(Producer):
    """`target = a @ b`, plus the target if `accumulate`."""

    a: Tile | Window
    b: Tile | Window
    accumulate: Expr
    policy: str
    mode: str  # "complete" on return; "batch": one asynchronous batch; "raw": bare wgmma instructions
    chained: bool = False  # an operand is computed from a product's sum, and so lies in threads as that does


def made_from(sources: set[Tile], statements: Sequence[Statement]) -> set[Tile]:
    """Those, and the tiles that later statements compute from them, other than by products."""
    made = set(sources)
    for op in statements:
        if isinstance(op, Producer) and not isinstance(op, Gemm) and not made.isdisjoint(op.tiles()):
            made.add(op.target)
    return made


@dataclass(eq=False)
class GemmWait(TileOp):
    """Waits until at most `pending` of the group's batches are unfinished."""

    pending: int


@dataclass(eq=False)
class Sync(TileOp):
    pass


@dataclass(eq=False)
class PrintTile(TileOp):
    label: str
    source: Tile


def is_fill(op: TileOp) -> bool:
    """Whether it gives every element the same value, which any group can do for a tile in any layout."""
    return isinstance(op, Compute) and not any(isinstance(part, Tile | Coordinate) for part in op.value.walk())


def tiles_in(*values: Expr) -> list[Tile]:
    return list(dict.fromkeys(part for value in values for part in value.walk() if isinstance(part, Tile)))
