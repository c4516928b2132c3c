"""Tile operations on Blackwell's tensor memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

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
class TensorGemm(TileOp):
    """One thread starts `total = a @ b`, plus the total if `accumulate`."""

    total: TensorWindow
    a: Window | TensorWindow
    b: Window
    accumulate: Expr
    raw: bool  # the author, and not the compiler, fences what threads wrote to the operands
