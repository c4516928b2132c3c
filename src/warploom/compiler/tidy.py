"""Clean-ups. The C++ compiler would do most of them; here they keep the source readable and the simulator quick."""

from __future__ import annotations

from collections import Counter, defaultdict

from warploom.ir.core import Assign, Block, For, If, Let, Loop, Scope, Statement, all_blocks, walk
from warploom.ir.expr import MAX_DEPTH, Expr, Var, substitute
from warploom.ir.kernel import Kernel
from warploom.ir.tiles import Compute, Gemm, Insert, NewTile, Producer, Tile, TileOp


def count_mentions(kernel: Kernel, kind: type[Expr]) -> Counter[Expr]:
    return Counter(part for statement in walk(kernel.body) for part in statement.operands() if isinstance(part, kind))


def _remove(kernel: Kernel, doomed: set[Statement]) -> None:
    for block in reversed(all_blocks(kernel.body)):
        block[:] = [s for s in block if s not in doomed and not (isinstance(s, If | Scope) and not any(s.blocks))]


def remove_dead_tiles(kernel: Kernel) -> None:
    while True:
        operations = [statement for statement in walk(kernel.body) if isinstance(statement, TileOp)]
        writes: dict[TileOp, Tile] = {op: op.tile for op in operations if isinstance(op, NewTile)}
        writes |= {op: op.target for op in operations if isinstance(op, Producer) and not isinstance(op, Gemm | Insert)}
        read = {tile for op in operations for tile in op.tiles() if tile is not writes.get(op)}
        doomed: set[Statement] = {op for op, tile in writes.items() if tile not in read}
        if not doomed:
            return
        _remove(kernel, doomed)


def fuse_elementwise(kernel: Kernel) -> None:
    """Puts an unnamed element-wise result into the one expression that uses it."""
    mentions = count_mentions(kernel, Tile)
    for block in all_blocks(kernel.body):
        fresh: dict[Expr, NewTile] = {}
        pending: dict[Expr, Compute] = {}
        doomed: set[Statement] = set()
        for statement in block:
            if isinstance(statement, NewTile):
                fresh[statement.tile] = statement
            elif isinstance(statement, Compute):
                for tile in [t for t in statement.tiles() if t in pending and t.shape == statement.target.shape]:
                    producer = pending.pop(tile)
                    definition: dict[Expr, Expr] = {tile: producer.value}
                    statement.value = substitute(statement.value, definition.get)
                    doomed |= {producer, fresh[tile]}
            if isinstance(statement, Producer) and statement.target in fresh and mentions[statement.target] == 3:
                if isinstance(statement, Compute) and not (statement.target.name or statement.target.layout):
                    if statement.value.depth < MAX_DEPTH:
                        pending[statement.target] = statement
            elif not isinstance(statement, NewTile | Let):
                pending.clear()  # it may overwrite an operand
        block[:] = [statement for statement in block if statement not in doomed]


def forward_copies(kernel: Kernel) -> None:
    """Reads a variable in place of a snapshot of it, wherever no assignment can come between."""
    uses: dict[Expr, list[tuple[int, tuple[Statement, ...]]]] = defaultdict(list)
    assignments: dict[Expr, list[int]] = defaultdict(list)
    starts: dict[Statement, int] = {}
    ends: dict[Statement, int] = {}

    def number(block: Block, loops: tuple[Statement, ...]) -> None:
        for statement in block:
            starts[statement] = len(starts)
            inner = (*loops, statement) if isinstance(statement, For | Loop) else loops
            for part in statement.operands():
                if isinstance(part, Var):
                    uses[part].append((starts[statement], inner))
            if isinstance(statement, Assign):
                assignments[statement.var].append(starts[statement])
            for nested in statement.blocks:
                number(nested, inner)
            ends[statement] = len(starts)

    number(kernel.body, ())
    originals: dict[Expr, Expr] = {}
    for let, position in starts.items():
        if isinstance(let, Let) and isinstance(let.value, Var) and let.var.value is not None:
            # A use inside a loop that began after the snapshot lasts until that loop ends.
            last = max(
                max([at, *(ends[loop] for loop in loops if starts[loop] > position)]) for at, loops in uses[let.var]
            )
            if let.var.known == let.value.bounds and not any(position < at < last for at in assignments[let.value]):
                originals[let.var] = let.value
    _remove(kernel, {s for s in starts if isinstance(s, Let) and s.var in originals})
    for statement in walk(kernel.body):
        statement.rewrite(lambda value: substitute(value, originals.get))


def remove_dead_variables(kernel: Kernel) -> None:
    while True:
        mentions = count_mentions(kernel, Var)
        doomed: set[Statement] = {s for s in walk(kernel.body) if isinstance(s, Let) and mentions[s.var] == 1}
        if not doomed:
            return
        _remove(kernel, doomed)
