"""What the simulator works out once for a kernel, and keeps for all its warps, blocks and launches."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

import numpy as np

from warploom.ir.core import Loop, Run, Statement, walk
from warploom.ir.expr import Element, Expr, Registers
from warploom.ir.kernel import Kernel
from warploom.isa.atomics import Atomic
from warploom.isa.machine import Instruction
from warploom.isa.memory import Store
from warploom.isa.sync import Release
from warploom.isa.tma import TmaStore
from warploom.sim.memory import Access, Atlas
from warploom.sim.values import Closure, compile_value


class Program:
    def __init__(self, kernel: Kernel) -> None:
        self.shared_atlas = Atlas()
        self.shared_accesses: dict[Any, Access] = {}
        self.claims = cache(_claims)
        # Hashing an expression walks all of it, so these go by identity, and hold on to what they were made for.
        self._closures: dict[int, tuple[Expr, Closure]] = {}
        self._slots: dict[tuple[int, int], tuple[Run | Element, np.dtype, np.ndarray]] = {}

        statements = list(walk(kernel.body))
        self.outputs = {s.address.pointer for s in statements if isinstance(s, Store | Atomic | Release)}
        self.outputs |= {s.map.pointer for s in statements if isinstance(s, TmaStore)}
        looped = (s for loop in statements if isinstance(loop, Loop) for s in walk(loop.body))
        self.polls = {s for s in looped if isinstance(s, Atomic) and s.old is not None}

    def closure(self, value: Expr) -> Closure:
        if id(value) not in self._closures:
            self._closures[id(value)] = value, compile_value(value)
        return self._closures[id(value)][1]

    def slots(self, operand: Run | Element, count: int, warp: Any) -> tuple[np.dtype, np.ndarray]:
        """The unit in which an operand reads its register array, and the units that it covers for each `i`."""
        if (id(operand), count) not in self._slots:
            if isinstance(operand, Element):
                nbytes, first, length = operand.dtype.nbytes, operand.index, 1
            else:
                nbytes, first, length = operand.registers.word_bits // 8, operand.start, operand.words
            slots = np.broadcast_to(warp.value(first).reshape(-1, 1), (count, 1)) + np.arange(length)
            self._slots[id(operand), count] = operand, np.dtype(f"u{nbytes}"), slots
        return self._slots[id(operand), count][1:]


program_of = lru_cache(maxsize=8)(Program)


def _claims(statement: Statement) -> frozenset[Registers]:
    return statement.claims() if isinstance(statement, Instruction) else statement.registers()
