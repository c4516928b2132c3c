"""What the lowering of every tile operation needs: registers for tiles, barriers, and scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from warploom.dtypes import DataType
from warploom.errors import CompileError
from warploom.ir.builder import Builder
from warploom.ir.core import Declare, If, Map, Run
from warploom.ir.expr import Const, Expr, Registers, as_expr, index
from warploom.ir.kernel import Kernel, Remark
from warploom.ir.memory import SharedMemory, Window
from warploom.ir.tiles import Tile
from warploom.isa.machine import Address
from warploom.isa.sync import SyncWarp, SyncWarps
from warploom.layout.register import RegisterLayout, replicated
from warploom.layout.shared import default_shared_layout, row_major

NAMED_BARRIERS = 16


class Held(NamedTuple):
    """A tile as each thread holds it."""

    registers: Registers
    layout: RegisterLayout

    def run(self, number: Expr | int, elements: int) -> Run:
        """The `number`-th stretch of that many elements."""
        words = elements * self.registers.dtype.bits // self.registers.word_bits
        return Run(self.registers, as_expr(number) * words, words)


class Lowering(Builder):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.arrays: dict[Tile, Registers] = {}
        self.barrier_names: dict[object, int] = {}
        self.free_barrier_name = 1  # 0 is the whole block's
        self.arenas: dict[object, SharedMemory] = {}
        self.read_by_copies: set[Address] = set()  # where tiles with copies were loaded from since the last barrier

    def held(self, tile: Tile) -> Held:
        layout = tile.layout
        assert layout is not None
        if layout.num_threads != self.group.size:  # another group's, which every thread holds whole
            layout = RegisterLayout(layout.shape, replicated(self.group.size).threads, layout.registers)
        return Held(self.arrays[tile], layout)

    def declare(self, name: str, dtype: DataType, layout: RegisterLayout) -> Held:
        registers = Registers(name, dtype, layout.num_registers)
        self.emit(Declare(registers))
        return Held(registers, layout)

    def fill(self, registers: Registers, value: Expr) -> None:
        """Sets every element to an expression of `index(registers.size)`."""
        self.emit(Map(registers[index(registers.size)], value, registers.size))

    @contextmanager
    def only_if(self, condition: Expr) -> Iterator[None]:
        """The condition agrees across a warp."""
        with self.into([]) as block:
            yield
        if not isinstance(condition, Const):
            self.emit(If(condition, block))
        elif condition.value:
            self.block += block

    def remark(self, text: str) -> None:
        self.kernel.conversions.append(Remark(text, self.span))

    def sync(self, added: str = "") -> None:
        group, lanes = self.group, self.target.warp_size
        self.read_by_copies.clear()
        if group.size == 1:
            return
        if group.is_whole(lanes) and group.size == lanes:
            self.emit(SyncWarp(added=added))
        elif group.size == self.kernel.threads:
            self.emit(SyncWarps(group, None, added=added))
        elif len({start % lanes for start in group.starts}) == 1 and group.starts[0] % lanes + group.size <= lanes:
            self.emit(SyncWarp((1 << group.size) - 1 << group.starts[0] % lanes, added=added))
        elif not group.is_whole(lanes):
            raise CompileError(f"this needs a barrier, and there is none for {group}: use whole warps, or part of one")
        else:
            self.require("named_barriers", f"barrier for part of a block, which {group} need here")
            if group.key not in self.barrier_names:
                self.barrier_names[group.key] = self.free_barrier_name
                self.free_barrier_name += len(group.starts)
            if self.free_barrier_name > NAMED_BARRIERS:
                raise CompileError(
                    f"at most {NAMED_BARRIERS - 1} different groups of warps can synchronise in one kernel"
                )
            self.emit(SyncWarps(group, group.which + self.barrier_names[group.key], added=added))

    def scratch(self, dtype: DataType, shape: Sequence[int], swizzle: bool = True) -> Window:
        """Shared memory for the group alone, until its next call. Sync before writing it."""
        copies = len(self.group.starts)
        layout = (default_shared_layout if swizzle and len(shape) > 1 else row_major)(dtype, [copies, *shape])
        memory = SharedMemory(dtype, layout, self.span, "scratch")
        self.kernel.shared_events.insert(0, ("allocate", memory))  # it must not lie over what the kernel has freed
        arena = self.arenas.setdefault((self.group.key, layout.nbytes if copies > 1 else None), memory)
        memory.alias_of = None if arena is memory else arena
        origin = (self.group.which, *[as_expr(0)] * len(shape))
        return Window(memory, origin, tuple(range(1, len(origin))), tuple(shape))
