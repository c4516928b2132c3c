"""What a toolchain makes of a kernel's source."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Binary:
    image: bytes = field(repr=False)  # a cubin, PTX, or an AMD code object
    registers: int  # of one thread
    spill_bytes: int  # of one thread; an array left in local memory counts, being as slow as a spill
    notices: tuple[str, ...] = ()  # ptxas's remarks that it gave up speed: serialised wgmma, ignored setmaxnreg
    listing: str = field(default="", repr=False)  # AMD assembly or PTX; a cubin is disassembled on demand
