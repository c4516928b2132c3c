"""What names and attributes hold while a kernel is traced.

Most hold plain values: constants, or immutable run-time values. A name that is assigned inside a run-time loop, branch
or thread group, but was bound outside it, is first moved into a `Cell`: storage that the generated code assigns to.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from warploom.dtypes import DataType
from warploom.errors import CompileError
from warploom.ir.core import Assign, Check, Let
from warploom.ir.expr import Var
from warploom.ir.memory import BarrierRef
from warploom.lang.context import builder
from warploom.lang.hardware import Barrier, Barriers, Cluster
from warploom.lang.products import Accumulator
from warploom.lang.tensor_memory import TMemoryScales, TMemoryTensor
from warploom.lang.values import RegisterTensor, Scalar, coerce, common_shape, common_type, fits, wanted_as
from warploom.lang.views import SharedTensor


class Cell:
    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError


class ScalarCell(Cell):
    def __init__(self, name: str, value: Any, dtype: DataType | None = None) -> None:
        self.var, self.declared = Var(name, dtype or common_type(value)), dtype is not None
        builder().emit(Let(self.var, coerce(scalar(value), self.var.dtype)))

    def read(self) -> Scalar:
        """A snapshot, which later assignments do not change. Reads in a row share one, so that they can cancel."""
        b = builder()
        recent = takewhile(lambda done: isinstance(done, Let | Check) and done.span == b.span, reversed(b.block))
        for statement in recent:
            if isinstance(statement, Let) and statement.var.value is self.var:
                return Scalar(statement.var)
        snapshot = Var.naming(self.var.name, self.var)
        b.emit(Let(snapshot, self.var))
        return Scalar(snapshot)

    def write(self, value: Any) -> None:
        name, dtype = self.var.name, self.var.dtype
        value = wanted_as(dtype, value)
        converted, needed = coerce(scalar(value), dtype), common_type(value)
        is_lossy = isinstance(value, Scalar) and needed.bits > dtype.bits
        is_lossy |= type(value) in (int, float) and not fits(value, dtype)
        if is_lossy and not self.declared:
            raise CompileError(
                f"`{name}` began as {dtype}, and would lose bits of {value!r}: "
                f"declare it as `{name}: {needed} = ...`, or convert with `.to({dtype})`"
            )
        builder().emit(Assign(self.var, converted))


def zero_at_entry(name: str) -> ScalarCell:
    """An int32 variable that, like a barrier, starts at kernel entry even if it is declared inside a loop."""
    with builder().into([]) as declaration:
        cell = ScalarCell(name, 0)
    builder().kernel.body[:0] = declaration
    return cell


class TileCell(Cell):
    def __init__(self, name: str, tile: RegisterTensor) -> None:
        self.tile = tile if tile.references <= 1 and not tile.rebindable else named(name, tile.copy())
        self.tile.rebindable = True

    def read(self) -> RegisterTensor:
        return self.tile

    def write(self, value: Any) -> None:
        value = wanted_as(self.tile.dtype, value)
        if isinstance(value, RegisterTensor) and (value.dtype, value.shape) != (self.tile.dtype, self.tile.shape):
            raise CompileError(
                f"this was {self.tile!r} before the enclosing block, and cannot become {value!r} in it: use a new name"
            )
        self.tile.assign(value)


class BarrierCell(Cell):
    """One of an array's barriers. In a cluster it may come to be another block's, so it can only be signalled."""

    def __init__(self, name: str, barrier: Barrier) -> None:
        self.name, self.memory = name, barrier.ref.memory
        self.cells = [ScalarCell(name, part) for part in self._parts(barrier.ref)]

    def _parts(self, ref: BarrierRef) -> list[Scalar]:
        rank = Cluster().blockRank if ref.rank is None else Scalar(ref.rank)
        return [Scalar(ref.index), rank] if builder().kernel.cluster_size > 1 else [Scalar(ref.index)]

    def read(self) -> Barrier:
        return Barrier(BarrierRef(self.memory, *(cell.read().expr for cell in self.cells)))

    def write(self, value: Any) -> None:
        if not (isinstance(value, Barrier) and value.ref.memory is self.memory):
            raise CompileError(
                f"inside a run-time loop, branch or thread group, `{self.name}` can only become a barrier of the same "
                "array: use a new name"
            )
        for cell, part in zip(self.cells, self._parts(value.ref), strict=True):
            cell.write(part)


class CarriedList(list[Any]):
    """What reading a list out of its cell gives: a copy, so changing it would be in vain."""


class SequenceCell(Cell):
    def __init__(self, kind: type, cells: list[Cell]) -> None:
        self.kind, self.cells = CarriedList if kind is list else kind, cells

    def read(self) -> Any:
        return getattr(self.kind, "_make", self.kind)(cell.read() for cell in self.cells)

    def write(self, value: Any) -> None:
        if not isinstance(value, list | tuple) or len(value) != len(self.cells):
            raise CompileError(
                f"this held {len(self.cells)} items before the enclosing block, and must hold as many in it"
            )
        for cell, item in zip(self.cells, value, strict=True):
            cell.write(item)


def _is_assignable(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(_is_assignable(item) for item in value)
    return isinstance(value, Scalar | RegisterTensor | int | float)


def make_cell(name: str, value: Any, dtype: DataType | None = None) -> Any:
    """The value in a cell, or as it is if the generated code could not hold it."""
    if not _is_assignable(value):
        return value
    if isinstance(value, tuple | list):
        return SequenceCell(type(value), [make_cell(name, item) for item in value])
    return TileCell(name, value) if isinstance(value, RegisterTensor) else ScalarCell(name, value, dtype)


class _ChosenTile(Cell):
    def __init__(self, tile: RegisterTensor) -> None:
        self.tile = tile

    def read(self) -> RegisterTensor:
        return self.tile

    def write(self, value: Any) -> None:
        self.tile.assign(value)


def cell_for(choices: Sequence[Any], shape: tuple[int, ...]) -> Cell:
    """A cell that can take any one of these values, broadcast to a shape."""
    if all(isinstance(choice, tuple) for choice in choices):
        return SequenceCell(tuple, [cell_for(items, shape) for items in zip(*choices, strict=True)])
    dtype = common_type(*choices)
    if shape or any(isinstance(choice, RegisterTensor) for choice in choices):
        return _ChosenTile(RegisterTensor(dtype, np.broadcast_shapes(shape, common_shape(*choices))))
    return ScalarCell("chosen", False, dtype)


def scalar(value: Any) -> Any:
    return value.item() if isinstance(value, RegisterTensor) else value


def detached(value: Any) -> Any:
    """The value, safe from later assignments to the names that it was read from."""
    if isinstance(value, RegisterTensor) and value.rebindable:
        return value.copy()
    if isinstance(value, tuple | list):
        items = [detached(item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, dict) and (old := list(value.values())) is not (new := detached(old)):
        return dict(zip(value, new, strict=True))
    return value


def stored(value: Any) -> Any:
    """The value as a container may keep it."""
    return named("", detached(value)) if isinstance(value, RegisterTensor | tuple | list | dict) else value


def named(name: str, value: Any) -> Any:
    """Gives a value its name, for the generated code and for reports."""
    match value:
        case Scalar():
            return Scalar(builder().let(name, value.expr))
        case RegisterTensor():
            value.references += 1
            value.expr.name = value.expr.name or name
        case Accumulator():
            named(name, value.tile)
        case TMemoryTensor() | TMemoryScales():
            value.base.name = value.base.name or name
        case SharedTensor() | Barriers():
            value.memory.name = value.memory.name or name
        case Barrier():
            value.ref.memory.name = value.ref.memory.name or name
        case tuple() | list() | dict():
            for item in value.values() if isinstance(value, dict) else value:
                if not isinstance(item, Scalar):
                    named(name, item)
    return value


@dataclass
class Frame:
    """One inlined call. It has a scope for each run-time block that it is inside."""

    file: str
    outer: Any  # the frame that a nested function was defined in, or else a mapping of closure and globals
    scopes: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    types: dict[str, DataType] = field(default_factory=dict)  # from annotations
    ended: set[str] = field(default_factory=set)  # names whose block is over
    shadowed: set[str] = field(default_factory=set)  # where Python would now have a finished loop's last index
    loops: list[Any] = field(default_factory=list)
    on_yield: Any = None

    def scope_of(self, name: str) -> dict[str, Any] | None:
        return next((scope for scope in reversed(self.scopes) if name in scope), None)

    def read(self, name: str) -> Any:
        if name in self.shadowed:
            raise CompileError(f"`{name}` was reused as a loop's index, which has ended: give the index a new name")
        if (scope := self.scope_of(name)) is not None:
            return scope[name].read() if isinstance(scope[name], Cell) else scope[name]
        if name in self.ended:
            raise CompileError(f"`{name}` ended with the block that defined it: give it a value before that block")
        if isinstance(self.outer, Frame):
            return self.outer.read(name)
        if name not in self.outer:
            raise CompileError(f"name `{name}` is not defined")
        return self.outer[name]

    def write(self, name: str, value: Any, local: bool = False) -> None:
        scope = None if local else self.scope_of(name)
        self.shadowed.discard(name)
        if scope is None or scope is self.scopes[-1]:
            self.scopes[-1][name] = named(name, value)
        elif isinstance(scope[name], Cell):
            scope[name].write(value)
        elif name != "_":
            raise CompileError(
                f"`{name}` holds {scope[name]!r}, which cannot change inside a run-time loop, branch or thread group: "
                "use a new name, or keep an index in a variable"
            )

    def end_scope(self) -> None:
        for name in self.scopes.pop():
            if self.scope_of(name) is None:
                self.ended.add(name)
                self.shadowed.discard(name)
                self.types.pop(name, None)
            else:
                self.shadowed.add(name)

    def carry(self, names: list[str]) -> None:
        """Moves these names into cells, ahead of a run-time block that assigns them."""
        for name in names:
            if (scope := self.scope_of(name)) is not None:
                value, dtype = scope[name], self.types.get(name)
                scope[name] = BarrierCell(name, value) if isinstance(value, Barrier) else make_cell(name, value, dtype)
