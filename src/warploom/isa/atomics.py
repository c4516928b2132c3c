"""Atomic updates of global memory, which every block of the grid sees in one order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.ir.expr import TRUE, Element, Expr
from warploom.ir.operators import flushed
from warploom.isa.machine import Address, Blocked, Instruction, Machine, Writer

ORDERS = ("relaxed", "acquire", "release", "acq_rel")
ACQUIRING, RELEASING = ("acquire", "acq_rel"), ("release", "acq_rel")

# In PTX and in HIP.
_TYPES = {
    t.int32: ("s32", "int"),
    t.uint32: ("u32", "u32"),
    t.int64: ("s64", "i64"),
    t.uint64: ("u64", "u64"),
    t.float32: ("f32", "float"),
    t.float64: ("f64", "double"),
    t.float16: ("noftz.f16", "_Float16"),
    t.bfloat16: ("noftz.bf16", "u16"),
}
TYPES = tuple(_TYPES)

_MEANINGS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, value: value,
    "cas": lambda old, expected, value: np.where(old == expected, value, old),
}


@dataclass(eq=False)
class Atomic(Instruction):
    """Operands are unsigned bits, which hold one `dtype` or a pair. Where the mask is false, `old` keeps its value."""

    kind: str
    dtype: DataType
    old: Element | None
    address: Address
    values: tuple[Element, ...]  # for "cas", the expected one first
    mask: Expr
    order: str
    flushes: bool = False  # takes subnormals for zero

    @property
    def bits(self) -> DataType:
        return self.values[0].dtype

    @property
    def _named(self) -> dict[str, Any]:
        return dict(zip(("expected", "value")[-len(self.values) :], self.values, strict=True))

    def text(self, c: Writer) -> str:
        if c.target.vendor == "amd":
            call = self._hip(c)
        elif self.dtype is t.bfloat16 and not c.target.has("bf16_atomics"):
            call = self._add_by_swapping(c)
        elif self.old is None and self.kind in ("add", "min", "max") and self.order not in ACQUIRING:
            reduce = f"@p red.{self._form} [$target], $value;"
            return c.ptx(f"atomic_{self.kind}", reduce, when=self.mask, target=self.address, value=self.values[0])
        else:
            atom = f"atom.{self._form} $result, [$target], {', '.join('$' + name for name in self._named)};"
            call = c.ptx(f"atomic_fetch_{self.kind}", atom, returns=self.bits, target=self.address, **self._named)
        statement = call if self.old is None else c.assign(self.old, call)
        return statement if self.mask == TRUE else f"if ({c(self.mask)}) {statement}"

    @property
    def _form(self) -> str:
        kind = _TYPES[self.dtype][0] + "x2" * (self.bits.bits > self.dtype.bits)
        if self.kind in ("exch", "cas"):
            kind = f"b{self.bits.bits}"
        elif self.kind == "add" and self.dtype is t.int64:
            kind = "u64"
        return f"{self.order}.gpu.global.{self.kind}.{kind}"

    def _add_by_swapping(self, c: Writer) -> str:
        """Before sm_90, bfloat16 has neither an atomic nor an addition."""
        bits = self.bits.bits
        kind, one = ("bf16", 0x3F80) if bits == 16 else ("bf16x2", 0x3F803F80)
        loop = (
            f".reg .b{bits} seen, sum, one; .reg .pred lost; mov.b{bits} one, {one:#x}; "
            f"ld.relaxed.gpu.global.b{bits} $result, [$target]; "
            f"again: mov.b{bits} seen, $result; fma.rn.{kind} sum, seen, one, $value; "
            f"atom.{self.order}.gpu.global.cas.b{bits} $result, [$target], seen, sum; "
            f"setp.ne.b{bits} lost, $result, seen; @lost bra again;"
        )
        return c.ptx(f"atomic_add_{kind}", loop, returns=self.bits, target=self.address, value=self.values[0])

    def _hip(self, c: Writer) -> str:
        bits, kind, order = f"u{self.bits.bits}", _TYPES[self.dtype][1], f"__ATOMIC_{self.order.upper()}"
        failing = "__ATOMIC_ACQUIRE" if self.order in ACQUIRING else "__ATOMIC_RELAXED"
        swap = f"__atomic_compare_exchange_n(({bits}*)to, &expected, value, false, {order}, {failing})"
        if self.kind == "cas":
            lines = [f"{swap};", "return expected;"]
        elif self.dtype is t.bfloat16:
            lines = [
                "const float addend = bit_cast<float>(u32(value) << 16);",
                "u16 expected = __atomic_load_n((u16*)to, __ATOMIC_RELAXED);",
                "do {",
                "  const u32 sum = bit_cast<u32>(bit_cast<float>(u32(expected) << 16) + addend);",
                "  value = (sum + 0x7fff + (sum >> 16 & 1)) >> 16;",
                f"}} while (!{swap});",
                "return expected;",
            ]
        else:
            function = "exchange_n" if self.kind == "exch" else f"fetch_{self.kind}"
            lines = [f"return bit_cast<{bits}>(__atomic_{function}(({kind}*)to, bit_cast<{kind}>(value), {order}));"]
        parameters = ", ".join(f"{bits} {name}" for name in self._named)
        definition = "\n  ".join([f"DEVICE {bits} $name(char* to, {parameters}) {{", *lines]) + "\n}"
        return f"{c.define(f'atomic_{self.kind}', definition)}({', '.join(map(c, (self.address, *self.values)))})"

    def _combine(self, *operands: np.ndarray) -> np.ndarray:
        meaning, numbers = _MEANINGS[self.kind], [data.view(self.dtype.numpy) for data in operands]
        result = flushed(meaning(*map(flushed, numbers))) if self.flushes else meaning(*numbers)
        return result.view(np.uint8)

    def run(self, warp: Machine) -> Iterator[Blocked]:
        offsets, mask = (warp.spread(operand, self.count) for operand in (self.address.offset, self.mask))
        values = [warp.get(value, self.count) for value in self.values]
        orders = self.order in ACQUIRING, self.order in RELEASING
        old = yield from warp.update(warp.memory(self.address), offsets, values, mask, self._combine, *orders)
        if self.old is not None:
            warp.put(self.old, self.count, np.where(mask[..., None], old, warp.get(self.old, self.count)))
