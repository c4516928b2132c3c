"""Checks that can be made only once the whole kernel is known."""

from __future__ import annotations

from typing import Any

from warploom.errors import CompileError
from warploom.ir.core import Block, Declare, For, Let, Statement
from warploom.ir.expr import Special, Var
from warploom.ir.kernel import Kernel
from warploom.ir.tensor_memory import TensorAlloc
from warploom.ir.tiles import Item, NewTile, Tile


def _declared(statement: Statement) -> Any:
    match statement:
        case Let(var=thing) | Item(var=thing) | TensorAlloc(var=thing) | NewTile(tile=thing) | Declare(array=thing):
            return thing
    return None


def verify_scopes(kernel: Kernel) -> None:
    """A value can leave its block through an attribute or a closure, where the front end does not see it."""

    def visit(block: Block, visible: set[Any]) -> None:
        for statement in block:
            visible.add(_declared(statement))
            inner = visible | {statement.var} if isinstance(statement, For) else visible
            for used in (*statement.operands(), *statement.registers()):
                if isinstance(used, Var | Tile) and not isinstance(used, Special) and used not in inner:
                    raise CompileError(
                        f"`{used.name or 'a tile'}` is used after the run-time block that defined it: "
                        "give it a value before that block",
                        statement.span,
                    )
            for nested in statement.blocks:
                visit(nested, set(inner))

    visit(kernel.body, {*kernel.scalars, *kernel.pointers, *(memory.base for memory in kernel.shared_memories)})
