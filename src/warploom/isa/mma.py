"""Products that one warp does in its registers: the general form, NVIDIA's mma.sync, and plain fp32 arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from warploom import dtypes as t
from warploom.dtypes import DataType
from warploom.ir.core import Run
from warploom.isa.machine import Instruction, Machine, Out, Writer
from warploom.layout.register import RegisterLayout, column_local, local, replicated, spatial
from warploom.targets import Target

PTX_TYPES = {
    t.float16: "f16",
    t.bfloat16: "bf16",
    t.float8_e4m3fn: "e4m3",
    t.float8_e5m2: "e5m2",
    t.int8: "s8",
    t.int32: "s32",
    t.float32: "f32",
}


def sum_type(dtype: DataType) -> DataType:
    return t.float32 if dtype.is_float else t.int32


@cache
def _places(layout: RegisterLayout) -> tuple[np.ndarray, np.ndarray]:
    """The element that each [lane, register] holds, and a holder of each element, all numbered in row-major order."""
    elements = np.ravel_multi_index(tuple(layout.table), layout.shape)
    return elements, np.unique(elements, return_index=True)[1]


def gather(data: np.ndarray, dtype: DataType, layout: RegisterLayout) -> np.ndarray:
    """From bytes by [lane, i] to matrices by [i], in the type that they are summed in."""
    values = data.view(dtype.numpy).swapaxes(0, 1).reshape(data.shape[1], -1).take(_places(layout)[1], axis=1)
    return values.astype(sum_type(dtype).numpy, copy=False).reshape(-1, *layout.shape)


def scatter(matrices: np.ndarray, layout: RegisterLayout) -> np.ndarray:
    values = matrices.reshape(len(matrices), -1).take(_places(layout)[0], axis=1)
    return np.ascontiguousarray(values.swapaxes(0, 1)).view(np.uint8)


@dataclass(frozen=True)
class Atom:
    """One instruction, `c[m, n] += a[m, k] @ b[k, n]`, and how a warp holds its operands."""

    name: str
    dtype: DataType
    a: RegisterLayout
    b: RegisterLayout
    c: RegisterLayout

    def text(self, c: Writer, a: Run, b: Run, total: Run) -> str:
        raise NotImplementedError


class MmaSync(Atom):
    def text(self, c: Writer, a: Run, b: Run, total: Run) -> str:
        kind, out = PTX_TYPES[self.dtype], PTX_TYPES[sum_type(self.dtype)]
        mma = f"mma.sync.aligned.{self.name}.row.col.{out}.{kind}.{kind}.{out} {{$c}}, {{$a}}, {{$b}}, {{$c}};"
        return c.ptx(f"mma_{self.name}", mma, c=Out(total, also_read=True), a=a, b=b)


class Fma(Atom):
    """NVIDIA's tensor cores would round fp32 operands to 10 bits, so each lane multiplies for itself."""

    def text(self, c: Writer, a: Run, b: Run, total: Run) -> str:
        return c.ptx("multiply_add", "fma.rn.f32 $c, $a, $b, $c;", pure=True, c=Out(total, also_read=True), a=a, b=b)


ACCUMULATOR_16X8 = local(2, 1).spatial(8, 4).local(1, 2)


def operand_a(dtype: DataType) -> RegisterLayout:
    """Sixteen rows by 32 bytes, for mma.sync and for each warp of a wgmma alike."""
    return column_local(2, 2).spatial(8, 4).local(1, 32 // dtype.bits)


def nvidia_atom(target: Target, dtype: DataType) -> Atom | None:
    if dtype is t.float32:
        return Fma("fma", dtype, spatial(4, 1).replicated(8), replicated(4).spatial(1, 8), spatial(4, 8))
    if dtype not in PTX_TYPES or dtype is t.int32 or (dtype.is_float and dtype.bits == 8 and not target.has("fp8")):
        return None
    b = local(2, 1).column_spatial(4, 8).local(32 // dtype.bits, 1)
    return MmaSync(f"m16n8k{256 // dtype.bits}", dtype, operand_a(dtype), b, ACCUMULATOR_16X8)


@dataclass(eq=False)
class Mma(Instruction):
    atom: Atom
    a: Run
    b: Run
    c: Run

    def text(self, c: Writer) -> str:
        return self.atom.text(c, self.a, self.b, self.c)

    def run(self, warp: Machine) -> None:
        atom, count = self.atom, self.count
        a, b = gather(warp.get(self.a, count), atom.dtype, atom.a), gather(warp.get(self.b, count), atom.dtype, atom.b)
        c = gather(warp.get(self.c, count), sum_type(atom.dtype), atom.c)
        warp.put(self.c, count, scatter(c + a @ b, atom.c))
