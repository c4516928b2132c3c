"""Checks that can be made only once the whole kernel is known."""

from __future__ import annotations

from typing import Any

from warploom.errors import CompileError, Span
from warploom.ir.core import Block, Declare, For, Let, Statement
from warploom.ir.expr import Expr, Special, Var, inlined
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
                        f"`{used.name or 'a tile'}` is used after the run-time block that defined it: give it a value before that block",
                        statement.span,
                    )
            for nested in statement.blocks:
                visit(nested, set(inner))

    visit(kernel.body, {*kernel.scalars, *kernel.pointers, *(memory.base for memory in kernel.shared_memories)})


def require_host_value(kernel: Kernel, value: Expr, what: str, span: Span | None = None) -> Expr:
    """The value in terms of the parameters alone, so that the launcher can compute it."""
    value = inlined(value)
    for part in value.walk():
        if isinstance(part, Var) and part not in kernel.scalars:
            raise CompileError(
                f"{what} is computed before the launch, so it may use parameters but not `{part.name}`", span
            )
    return value


def verify_launch(kernel: Kernel) -> None:
    for size in kernel.grid:
        require_host_value(kernel, size, "the grid")
    for scratch in kernel.scratch:
        require_host_value(kernel, scratch.nbytes, "the size of a `global_tensor`")
