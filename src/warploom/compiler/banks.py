"""Finds the bank conflicts of a lowered kernel from the addresses that its threads really use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from warploom.ir.core import Block, For, Loop, Scope, Statement
from warploom.ir.expr import TRUE, Expr, Special, Var, evaluate
from warploom.ir.kernel import Kernel
from warploom.isa.cp_async import CopyAsync
from warploom.isa.machine import Address, Instruction
from warploom.isa.memory import Load, LoadMatrix, MatrixMove, Store, width_of
from warploom.layout.banks import conflict_ways


class Conflicts(NamedTuple):
    statement: Statement
    ways: int  # 1 means none
    in_loop: bool


class _Threads(dict[Var, Any]):
    """Values over [i, warp, lane]. What is known only at run time, such as a stage, is the same in all lanes and
    matters little: it gets its `sample`th possible value."""

    def __init__(self, kernel: Kernel, count: int, sample: int) -> None:
        i, warp, lane = np.ogrid[:count, : kernel.warps, : kernel.target.warp_size]
        self.specials, self.sample = {"i": i, "warp": warp, "lane": lane, "elected": lane == 0}, sample
        self.shape = count, kernel.warps, kernel.target.warp_size

    def __missing__(self, var: Var) -> Any:
        if isinstance(var, Special) and var.name in self.specials:
            return self.specials[var.name]
        return min(max(var.bounds[0], self.sample * var.multiple), var.bounds[1])


class SharedAccess(NamedTuple):
    kernel: Kernel
    statement: Instruction
    offset: Expr
    width: int  # in bytes
    active: Expr  # the lanes that take part
    in_loop: bool

    @property
    def reading(self) -> bool:
        return isinstance(self.statement, Load | LoadMatrix)

    def addresses(self, sample: int) -> np.ndarray:
        """As [i, warp, lane], and negative for idle lanes."""
        threads = _Threads(self.kernel, self.statement.count, sample)
        addresses = np.where(evaluate(self.active, threads), evaluate(self.offset, threads), -1)
        return np.broadcast_to(addresses, threads.shape)

    def ways(self) -> int:
        samples = (self.addresses(sample) for sample in (0, 1))
        return max(conflict_ways(self.kernel.target, addresses, self.width, self.reading) for addresses in samples)


def _access(statement: Statement, lane: Expr) -> tuple[Address, int, Expr] | None:
    """Its address, its width in bytes, and the lanes that take part."""
    match statement:
        case Load(data, address, mask) | Store(data, address, mask):
            return address, width_of(data), mask
        case MatrixMove(data, address):
            return address, 16, lane < 8 * data.words
        case CopyAsync(target=address, width=width, mask=mask):
            return address, width, mask
    return None


def shared_accesses(kernel: Kernel) -> Iterator[SharedAccess]:
    """Those that threads make. Copy engines and tensor cores have no conflicts."""

    def search(block: Block, member: Expr, in_loop: bool) -> Iterator[SharedAccess]:
        for statement in block:
            access = _access(statement, kernel.lane)
            if isinstance(statement, Instruction) and access and access[0].pointer is None:
                address, width, mask = access
                yield SharedAccess(kernel, statement, address.offset, width, member & mask, in_loop)
            inside = member & statement.member if isinstance(statement, Scope) else member
            for nested in statement.blocks:
                yield from search(nested, inside, in_loop or isinstance(statement, For | Loop))

    return search(kernel.body, TRUE, False)


def bank_conflicts(kernel: Kernel) -> list[Conflicts]:
    return [Conflicts(access.statement, access.ways(), access.in_loop) for access in shared_accesses(kernel)]
