"""wgmma: four warps multiply 64 rows asynchronously, with `b` in shared memory and the sum in their registers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from warploom.dtypes import DataType, float32
from warploom.errors import RaceError
from warploom.ir.core import Run
from warploom.ir.expr import Expr, Registers, as_expr
from warploom.isa.descriptors import Descriptor
from warploom.isa.machine import Blocked, Instruction, Machine, Out, Writer
from warploom.isa.mma import ACCUMULATOR_16X8, PTX_TYPES, gather, operand_a, scatter, sum_type
from warploom.layout.register import RegisterLayout, local

WARPGROUP = 128


@cache
def warp_accumulator(n: int) -> RegisterLayout:
    """One warp's 16 rows of the sum."""
    return local(1, n // 8) * ACCUMULATOR_16X8


@dataclass(eq=False)
class Wgmma(Instruction):
    dtype: DataType
    n: int
    a: Run | Descriptor
    b: Descriptor
    total: Run
    accumulate: Expr
    operation = "a wgmma"

    def text(self, c: Writer) -> str:
        kind, shape = PTX_TYPES[self.dtype], f"m64n{self.n}k{256 // self.dtype.bits}"
        immediates = [1, 1] * self.dtype.is_float
        if self.dtype.bits == 16:
            immediates += [int(not side.k_major) for side in (self.a, self.b) if isinstance(side, Descriptor)]
        a = "{$a}" if isinstance(self.a, Run) else "$a"
        operands: dict[str, Any] = {"sum": Out(self.total, also_read=True), "a": self.a, "b": self.b}
        return c.ptx(
            f"wgmma_{shape}",
            ".reg .pred keep; setp.ne.b32 keep, $accumulate, 0; "
            f"wgmma.mma_async.sync.aligned.{shape}.{PTX_TYPES[sum_type(self.dtype)]}.{kind}.{kind} "
            f"{{$sum}}, {a}, $b, keep{''.join(f', {value}' for value in immediates)};",
            **operands,
            accumulate=self.accumulate,
        )

    @cached_property
    def used(self) -> frozenset[Registers]:
        return self.registers()

    def claims(self) -> frozenset[Registers]:
        return frozenset()  # products may follow one another on the same registers

    def run(self, warp: Machine) -> None:
        batches, used = warp.batches("wgmma", warps=4), self.used
        if unfenced := used & warp.unfenced.keys():
            registers = min(unfenced, key=lambda registers: registers.name)
            touch = f"race on the registers of `{registers.name}`, last touched at\n{warp.unfenced[registers].span}"
            raise warp.fault(RaceError, f"{touch}\nMissing between that and the product: `wgmma.fence()`")
        stamp, layout = batches.stamp(), warp_accumulator(self.n)
        if isinstance(self.a, Run):
            a = gather(warp.get(self.a, 1), self.dtype, operand_a(self.dtype))
        else:
            a = self.a.read(warp, self.dtype, 64, stamp).reshape(4, 1, 16, -1)[warp.index % 4]
        product = a @ self.b.read(warp, self.dtype, self.n, stamp).T
        if warp.uniform(self.accumulate):
            product += gather(warp.get(self.total, 1), sum_type(self.dtype), layout)
        warp.put(self.total, 1, scatter(product, layout))
        warp.in_flight.update(dict.fromkeys(used, (stamp, self)))


class WgmmaFence(Instruction):
    def text(self, c: Writer) -> str:
        return c.ptx("wgmma_fence", "wgmma.fence.sync.aligned;")

    def run(self, warp: Machine) -> None:
        warp.unfenced.clear()


class WgmmaCommit(Instruction):
    def text(self, c: Writer) -> str:
        return c.ptx("wgmma_commit", "wgmma.commit_group.sync.aligned;")

    def run(self, warp: Machine) -> None:
        warp.batches("wgmma", warps=4).commit()


@dataclass(eq=False)
class WgmmaWait(Instruction):
    pending: int

    def text(self, c: Writer) -> str:
        return c.ptx(f"wgmma_wait_{self.pending}", f"wgmma.wait_group.sync.aligned {self.pending};")

    def run(self, warp: Machine) -> Iterator[Blocked]:
        return warp.batches("wgmma", warps=4).wait(self.pending)


@dataclass(eq=False)
class Pin(Instruction):
    """Keeps the C++ compiler from moving work on these registers across a fence or a wait."""

    array: Registers

    def text(self, c: Writer) -> str:
        constraint = "f" if self.array.dtype is float32 else "r"
        define = (
            "template <class T> DEVICE void $name(T* words, int count) {\n"
            f'  UNROLL for (int i = 0; i < count; ++i) asm volatile("" : "+{constraint}"(words[i]) :: "memory");\n}}'
        )
        return f"{c.define('pin', define)}({c(Run(self.array, as_expr(0), self.array.words))}, {self.array.words})"
