"""Settles whether each `set_registers` takes registers or gives them, and refuses budgets that cannot all be met."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from warploom.errors import CompileError
from warploom.ir.core import Block, If, Scope, walk
from warploom.ir.kernel import Kernel
from warploom.isa.sync import SetRegisters, registers_at_entry


def settle_register_budgets(kernel: Kernel) -> None:
    changes = [statement for statement in walk(kernel.body) if isinstance(statement, SetRegisters)]
    if not changes:
        return
    lanes, entry = kernel.target.warp_size, registers_at_entry(kernel)
    asked: dict[int, list[int]] = defaultdict(list)

    def follow(block: Block, warps: Sequence[int], held: dict[int, int]) -> None:
        for statement in block:
            match statement:
                case SetRegisters(number):
                    statement.grow = any(number > held[warp] for warp in warps)
                    for warp in warps:
                        held[warp] = number
                        asked[warp].append(number)
                case Scope(body, group):
                    follow(body, group.warps(lanes), held)
                case If(_, then, otherwise):
                    before = dict(held)
                    follow(then, warps, held)
                    follow(otherwise, warps, before)
                case _:
                    for body in statement.blocks:
                        follow(body, warps, held)

    everyone = range(kernel.warps)
    follow(kernel.body, everyone, dict.fromkeys(everyone, entry))
    needed, pool = lanes * sum(min(asked[warp], default=entry) for warp in everyone), entry * kernel.threads
    if needed > pool:
        raise CompileError(
            f"these budgets come to {needed} registers, and the block has {pool} ({entry} for each of its "
            f"{kernel.threads} threads), so it would wait for ever: ask for fewer, or have other warpgroups give more",
            max(changes, key=lambda change: change.number).span,
        )
