"""AMD's buffer loads: one base for the wave, a 32-bit offset for each lane, and zeros in place of a branch."""

from __future__ import annotations

from dataclasses import dataclass

from warploom.ir.core import Run
from warploom.ir.expr import Element, Expr
from warploom.isa.machine import Address, Instruction, Machine, Writer
from warploom.isa.memory import hip_type, width_of

REACH = 1 << 31  # the buffer's size in bytes, and so an offset that reads as zero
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
