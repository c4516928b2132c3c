"""Decides which products are fused with the sums that take them.

That changes the rounding, so it is settled here, alike for the simulator and every GPU. The printer then keeps the
vendors' compilers from fusing any more.
"""

from __future__ import annotations

from warploom.compiler.tidy import count_mentions
from warploom.dtypes import float32, float64
from warploom.ir import operators as op
from warploom.ir.core import Statement, all_blocks, walk
from warploom.ir.expr import Apply, Expr, apply
from warploom.ir.kernel import Kernel
from warploom.ir.tiles import Compute, NewTile, Producer, Tile


def contract_products(kernel: Kernel) -> None:
    """Makes an FMA of `a * b + c` on tiles of float32 or float64, unless the product has a name or another use."""
    mentions = count_mentions(kernel, Tile)
    for block in all_blocks(kernel.body):
        products: dict[Expr, Compute] = {}
        fused: set[Expr] = set()
        for statement in block:
            if isinstance(statement, Compute) and (tile := _fuse(statement, products)):
                fused.add(tile)
            written = {part.target for part in walk([statement]) if isinstance(part, Producer)}
            products = {tile: product for tile, product in products.items() if written.isdisjoint(product.tiles())}
            match statement:
                case Compute(Tile(name="", layout=None) as tile, Apply(op.MUL)) if tile.dtype in (float32, float64):
                    if mentions[tile] == 3:  # its declaration, this, and one use
                        products[tile] = statement
        block[:] = [statement for statement in block if _subject(statement) not in fused]


def _fuse(statement: Compute, products: dict[Expr, Compute]) -> Tile | None:
    """Takes the first product that it can into a sum, and gives that product's tile."""
    match statement.value:
        case Apply(op.ADD | op.SUB as operator, (left, right)):
            for term, other in (left, right), (right, left):
                if (product := products.get(term)) and product.target.shape == statement.target.shape:
                    a, b = product.value.operands
                    if operator is op.SUB:
                        a, other = (a, apply(op.NEG, other)) if term is left else (apply(op.NEG, a), other)
                    statement.value = apply(op.FMA, a, b, other)
                    return product.target
    return None


def _subject(statement: Statement) -> Tile | None:
    if isinstance(statement, NewTile):
        return statement.tile
    return statement.target if isinstance(statement, Compute) else None
