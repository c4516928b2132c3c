"""Printing from the device."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from warploom.ir.expr import TRUE, Expr
from warploom.isa.machine import Instruction, Machine, Writer

MAX_PRINTED = 32  # CUDA's printf drops any further values
CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(?:ll|l|h)?([diuxXfFeEgG%])")


@dataclass(eq=False)
class Print(Instruction):
    """C's printf, for 64-bit values. AMD code is built without a device library, so there it is dropped."""

    format: str
    values: tuple[Expr, ...]
    mask: Expr = TRUE

    def text(self, c: Writer) -> str:
        if c.target.vendor == "amd":
            return ""
        wide = CONVERSION.sub(lambda found: f"%{found[1]}{'ll' * (found[2] in 'diuxX')}{found[2]}", self.format)
        literal = "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in wide.encode())
        call = f'printf("{literal}"{"".join(", " + c(value) for value in self.values)})'
        return call if self.mask == TRUE else f"if ({c(self.mask)}) {call}"

    def run(self, warp: Machine) -> None:
        plain = CONVERSION.sub(r"%\1\2", self.format)
        values = [warp.spread(value, self.count) for value in self.values]
        for lane, i in np.argwhere(warp.spread(self.mask, self.count) & warp.active[:, None]):
            warp.print(plain % tuple(value[lane, i] for value in values))
