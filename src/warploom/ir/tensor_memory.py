"""Tile operations on Blackwell's tensor memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from warploom.dtypes import DataType
from warploom.ir.core import Composite
from warploom.ir.expr import Expr, Var
from warploom.ir.memory import Window
from warploom.ir.tiles import Producer, Tile, TileOp


@dataclass(frozen=True)
class TensorWindow(Composite):
    """A matrix of 32-bit cells. Its rows are cut into slabs, one for each instruction, that lie side by side."""

    address: Expr
    shape: tuple[int, int]
    pitch: int  # columns from one slab to the next
    packed: bool = False  # its cells hold the narrow elements of a product's `a`
    form: str | None = None  # of the loads or stores that move it, if the author chose one

    @property
    def height(self) -> int:
        return 64 if self.shape[0] % 128 else 128

    @property
    def slabs(self) -> int:
        return self.shape[0] // self.height

    @property
    def span(self) -> int:
        """The columns that all its slabs take."""
        return self.slabs * self.pitch

    def columns(self, start: Expr | int, count: int) -> TensorWindow:
        return replace(self, address=self.address + start, shape=(self.shape[0], count))


@dataclass(frozen=True)
class TensorScales(Composite):
    """A byte for each block of K in each row of an operand. Rows come in steps of 128, and blocks in steps of 4."""

    address: Expr
    dtype: DataType
    shape: tuple[int, int]

    def cell(self, row: int, block: int) -> Expr:
        """A column holds 4 blocks of 32 rows, and a product finds its rows in neighbouring columns."""
        return self.address + (block // 4 * self.shape[0] + row) // 32


@dataclass(eq=False)
class TensorAlloc(TileOp):
    """The group's first warp allocates, the group syncs, and `var` is declared as the address."""

    var: Var
    columns: int


@dataclass(eq=False)
class TensorFree(TileOp):
    var: Var
    columns: int


@dataclass(eq=False)
class TensorLoad(Producer):
    window: TensorWindow


@dataclass(eq=False)
class TensorStore(TileOp):
    window: TensorWindow
    source: Tile


@dataclass(eq=False)
class TensorCopy(TileOp):
    """One thread starts a copy from shared memory."""

    target: TensorWindow | TensorScales
    source: Window


@dataclass(eq=False)
class TensorGemm(TileOp):
    """One thread starts `total = a @ b`, plus the total if `accumulate`."""

    total: TensorWindow
    a: Window | TensorWindow
    b: Window
    accumulate: Expr
    raw: bool  # the author, and not the compiler, fences what threads wrote to the operands
    scales: tuple[TensorScales, ...] = ()  # of `a` and `b`
