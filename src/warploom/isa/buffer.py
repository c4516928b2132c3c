"""AMD's buffer loads: one base for the wave, a 32-bit offset for each lane, and zeros in place of a branch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from warploom.ir.core import Run
from warploom.ir.expr import Element, Expr
from warploom.isa.cp_async import CopyWait
from warploom.isa.machine import Address, Instruction, Machine, Writer
from warploom.isa.memory import hip_type, width_of

REACH = 1 << 31  # the buffer's size in bytes, and so an offset that reads as zero
WAVE = 64
MOST_PENDING = 63  # that a wait can name
_RAW_WORDS = 0x20000  # the descriptor's last word: no swizzle, and a 32-bit data format


@dataclass(eq=False)
class BufferLoad(Instruction):
    """Gives zero where the mask is false."""

    target: Run | Element
    base: Address
    offset: Expr
    mask: Expr

    def text(self, c: Writer) -> str:
        width = width_of(self.target)
        definition = (
            f"DEVICE {hip_type(self.target)} $name(char* base, u32 offset, bool inside) {{\n"
            f"  auto buffer = __builtin_amdgcn_make_buffer_rsrc(base, 0, {REACH:#x}, {_RAW_WORDS:#x});\n"
            f"  return __builtin_amdgcn_raw_buffer_load_b{8 * width}(buffer, inside ? offset : {REACH:#x}, 0, 0);\n}}"
        )
        value = f"{c.define(f'buffer_load_{width}', definition)}({c(self.base)}, {c(self.offset)}, {c(self.mask)})"
        if isinstance(self.target, Element):
            return c.assign(self.target, value)
        return f"unpack({c(self.target)}, {value})"

    def run(self, warp: Machine) -> None:
        offsets = warp.spread(self.base.offset, self.count) + warp.spread(self.offset, self.count)
        data = warp.load(warp.memory(self.base), offsets, width_of(self.target), warp.value(self.mask))
        warp.put(self.target, self.count, data)


@dataclass(eq=False)
class DirectLoad(Instruction):
    """Into LDS, where lane `l` lands `l * width` bytes past `target`. It gives zeros unless `inside`, and does nothing
    where `mask` is false.

    It is assembly, since after the builtin clang would wait for all loads before each read of LDS. So the hazards are
    ours: a load must be five cycles after a vector instruction that wrote its descriptor, and one after M0 is set.
    """

    target: Address
    base: Address
    offset: Expr
    inside: Expr
    mask: Expr
    width: int
    operation = "a `copy_async`"

    def text(self, c: Writer) -> str:
        load = f"buffer_load_dword{'x4' * (self.width == 16)} %1, %2, 0 offen lds"
        definition = (
            "DEVICE void $name(LDS char* target, char* base, u32 offset, bool inside, bool mask) {\n"
            "  auto same = [](u32 x) -> u32 { return __builtin_amdgcn_readfirstlane(x); };\n"
            "  u32 low = same(u64(base)), high = same(u64(base) >> 32 & 0xffff);\n"
            f"  vector<u32, 4> buffer = {{low, high, {REACH:#x}, {_RAW_WORDS:#x}}};\n"
            f'  if (mask) asm volatile("s_mov_b32 m0, %0\\n\\ts_nop 3\\n\\t{load}"\n'
            f'    :: "s"(same(u64(target))), "v"(inside ? offset : {REACH:#x}), "s"(buffer) : "memory", "m0");\n}}'
        )
        operands = ", ".join(map(c, (self.target, self.base, self.offset, self.inside, self.mask)))
        return f"{c.define(f'direct_load_{self.width}', definition)}({operands})"

    def run(self, warp: Machine) -> None:
        """Each load is a batch of its own, since waits count them. A wave with no lane to load skips it."""
        batches, mask = warp.batches("cp.async"), warp.value(self.mask)
        if not np.any(mask):
            return
        for _ in range(self.count - 1):
            batches.commit()
        sources = warp.spread(self.base.offset, self.count) + warp.spread(self.offset, self.count)
        targets = warp.spread(self.target.offset, self.count)[:1] + np.arange(WAVE)[:, None] * self.width
        stamp = batches.stamp(engine=False)
        data = warp.load(warp.memory(self.base), sources, self.width, mask & warp.value(self.inside), stamp)
        warp.store(warp.shared(), targets, data, mask, stamp)
        batches.commit()


class DirectWait(CopyWait):
    """Until at most that many of the wave's loads are unfinished. Other accesses count too, and only make it longer."""

    def text(self, c: Writer) -> str:
        return f'asm volatile("s_waitcnt vmcnt({self.pending})" ::: "memory")'
