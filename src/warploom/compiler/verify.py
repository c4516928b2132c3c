"""Checks that can be made only once the whole kernel is known."""

from __future__ import annotations

import warnings
from itertools import dropwhile
from typing import Any

from warploom.errors import CompileError
from warploom.ir import tiles
from warploom.ir.core import Block, Declare, For, Let, Statement, all_blocks, walk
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


def _is_excerpt(first_write: tiles.Producer) -> bool:
    """Whether its tile would be a view in torch. An index or a reshape that changes nothing makes a plain copy."""
    if isinstance(first_write, tiles.Compute):
        return isinstance(first_write.value, Tile) and not first_write.target.name
    return isinstance(first_write, tiles.Slice | tiles.Permute | tiles.Reshape | tiles.Reinterpret)


def _changes_to_excerpts(kernel: Kernel) -> set[tiles.Producer]:
    writes = [op for op in walk(kernel.body) if isinstance(op, tiles.Producer)]
    first = {op.target: op for op in reversed(writes)}
    later = (op for op in writes if op is not first[op.target] and not isinstance(op, tiles.Slice))
    return {op for op in later if _is_excerpt(first[op.target])}


def _is_read_after(write: tiles.Producer, kernel: Kernel) -> bool:
    """Within its tile's block, from the outermost statement around it, since that may be a loop."""
    tile = write.target
    block = next(block for block in all_blocks(kernel.body) if any(_declared(each) is tile for each in block))
    onward = walk(list(dropwhile(lambda statement: write not in walk([statement]), block)))
    return any(tile in op.tiles() for op in onward if isinstance(op, tiles.TileOp) and _written(op) is not tile)


def _written(op: tiles.TileOp) -> Tile | None:
    return op.target if isinstance(op, tiles.Producer) else None


def warn_of_lost_writes(kernel: Kernel) -> None:
    """Registers have no views, so `gemm(a, b, total[0])` or `x[0][1] = 2` changes only a copy."""
    for write in _changes_to_excerpts(kernel):
        if not _is_read_after(write, kernel):
            warnings.warn(
                "this write is lost: an index, a transpose or a reshape of a register tile is a copy, and nothing "
                f"reads this one. Give it a name and put it back, as in `x[i] = part`\n{write.span}",
                stacklevel=1,
            )
