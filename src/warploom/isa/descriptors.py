"""The 64-bit descriptor by which wgmma and tcgen05 find an operand in shared memory.

Bits 0-13 hold the start address, 16-29 the leading offset and 32-45 the stride offset, all in units of 16 bytes, and
bits 62-63 the swizzle. An operand is `rows` (M or N) by 32 bytes of K, and either K or the rows run along memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from warploom.dtypes import DataType
from warploom.ir.core import Composite
from warploom.ir.expr import Expr
from warploom.isa.machine import Machine, Stamp, Writer
from warploom.isa.mma import sum_type
from warploom.layout.shared import apply_swizzle

SWIZZLE_CODES = (0, 128, 64, 32)


def encode(start: int, leading: int, stride: int, swizzle: int) -> int:
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | SWIZZLE_CODES.index(swizzle) << 62


@lru_cache(maxsize=4096)
def piece_addresses(bits: int, rows: int, element_bytes: int, k_major: bool) -> np.ndarray:
    """The address of each 16 bytes of an operand: [row, piece of K] if K-major, else [k, piece of the rows]."""
    start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = SWIZZLE_CODES[bits >> 62]
    width = swizzle or 16
    lines, length = (rows, 32) if k_major else (32 // element_bytes, rows * element_bytes)
    line, byte = np.arange(lines)[:, None], np.arange(0, length, 16)
    across_lines, along_line = (stride, leading) if swizzle or k_major else (leading, stride)
    offsets = line // 8 * across_lines + line % 8 * width + byte // width * along_line + byte % width
    return apply_swizzle(start + offsets, swizzle)


@dataclass(frozen=True)
class Descriptor(Composite):
    start: Expr  # in units of 16 bytes from the start of shared memory
    rest: int  # every other bit
    k_major: bool

    def text(self, c: Writer) -> str:
        # Within a cluster an address carries its block's rank above bit 18, which a descriptor must not.
        define = (
            "DEVICE u64 $name(u32 shared, u32 start, u64 rest) {\n"
            "  u64 bits;\n"
            "  u32 low = (shared & 0x3ffff) / 16 + start + u32(rest);\n"
            '  asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(low), "r"(u32(rest >> 32)));\n'
            "  return bits;\n}"
        )
        return f"{c.define('descriptor', define)}(shared, {c(self.start)}, {self.rest:#x})"

    def pieces(self, warp: Machine, rows: int, element_bytes: int) -> np.ndarray:
        return piece_addresses(self.rest + warp.uniform(self.start), rows, element_bytes, self.k_major)

    def read(self, warp: Machine, dtype: DataType, rows: int, by: Stamp, rank: int | None = None) -> np.ndarray:
        """The operand as [rows, k], in the type that it is summed in."""
        pieces = self.pieces(warp, rows, dtype.nbytes)
        lines = warp.load(warp.shared(rank), pieces.ravel(), 16, by=by).reshape(len(pieces), -1)
        matrix = lines.view(dtype.numpy).astype(sum_type(dtype).numpy)
        return matrix if self.k_major else matrix.T
